import pickle

import numpy as np
import pandas as pd
import pytest
from scipy.interpolate import BSpline

from tests.model.formulas.helpers import TABLE, encode_formula

MODIFIED_TABLE = TABLE[5:9].assign(**{"x": 0.9, "a.b": 0.1})
MEAN, SD = TABLE.mean(numeric_only=True), TABLE.std(numeric_only=True)


@pytest.mark.parametrize(
    ("formula", "compute_expected"),
    [
        ("I(center(x) * center(x))", lambda t: (t.x - MEAN.x) ** 2),
        ("I(scale(x) * scale(x) * scale(y))", lambda t: ((t.x - MEAN.x) / SD.x) ** 2 * (t.y - MEAN.y) / SD.y),
        ("center(center(x)**2)", lambda t: (t.x - MEAN.x) ** 2 - TABLE.x.var(ddof=0)),
        ("I(center(a.b) * center(a.b))", lambda t: (t["a.b"] - MEAN["a.b"]) ** 2),
        ("I(center(a.b) * a_b)", lambda t: (t["a.b"] - MEAN["a.b"]) * t.a_b),
        ("I(a.b2 - a.b)", lambda t: t["a.b2"] - t["a.b"]),
        ("center:center(x)", lambda t: t.center * (t.x - MEAN.x)),
        ("log(log)", lambda t: np.log(t.log)),
        ("exp(`x`)", lambda t: np.exp(t.x)),
        ("I((x > .3) + (x > .6))", lambda t: np.digitize(t.x, [0.3, 0.6])),
        ("I((x > .3) - (y > .6))", lambda t: np.where(t.x > 0.3, 1, 0) - np.where(t.y > 0.6, 1, 0)),
        ("I(-(x > .3))", lambda t: np.where(t.x > 0.3, -1, 0)),
        ("I(flag + flag + (g == 'a'))", lambda t: np.where(t.flag, 2, 0) + np.where(t.g == "a", 1, 0)),
        ("I((x < .2) + (y < .2) > 0)", lambda t: (t.x < 0.2) | (t.y < 0.2)),
        ("I(g != 'usual care')", lambda t: t.g.isin(["a", "b"])),
        ("I(small * small / 10**2)", lambda t: [int(value) ** 2 / 100 for value in t.small]),
    ],
)
def test_encoding_matrix_evaluates_terms_with_fitted_state(formula, compute_expected):
    encoding = pickle.loads(pickle.dumps(encode_formula(formula)))
    for table in (TABLE, MODIFIED_TABLE):
        assert encoding.build_matrix(table)[:, 0] == pytest.approx(np.asarray(compute_expected(table), float))


@pytest.mark.parametrize("degree", [1, 2, 3])
def test_bs_extrapolates_linearly(degree):
    encoding, low, high = encode_formula(f"bs(x, df={degree + 1}, degree={degree})"), TABLE.x.min(), TABLE.x.max()
    knots = [low] * (degree + 1) + [TABLE.x.median()] + [high] * (degree + 1)
    basis = BSpline(knots, np.eye(degree + 2)[:, 1:], degree)

    def extrapolate_basis(end, inward, distance):
        return basis(end) + (basis(end) - basis(end + inward)) / abs(inward) * distance

    actual = encoding.build_matrix(pd.DataFrame({"x": [low - 2, 0.4, high + 3]}))
    assert actual == pytest.approx(
        np.array([extrapolate_basis(low, 1e-7, 2), basis(0.4), extrapolate_basis(high, -1e-7, 3)]), abs=1e-4
    )
