"""Data and functions that these tests share."""

import numpy as np
import pandas as pd

from gapmed_bayes.model.formulas import design_matrix

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        **{name: RNG.random(60) for name in ("x", "y", "a.b", "a.b2", "a_b", "center", "log")},
        "class": np.arange(60) % 3,
        "small": np.arange(60, 120).astype("int8"),
        "flag": np.arange(60) % 4 == 0,
        "g": np.resize(["a", "b", "usual care"], 60),
        "h": np.resize(["u", "v"], 60),
        "usual care": RNG.random(60),
    }
)


def encode_formula(formula, table=TABLE):
    design_matrix.parse_formula(formula, list(table))
    return design_matrix.fit_encoding([formula], table)
