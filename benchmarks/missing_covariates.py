"""Coverage with a missing confounder: python -m benchmarks.missing_covariates [TRIALS].

The confounder is missing at random given the outcome. Each study is analysed three times by the default model:
with all its data, imputed, and by its complete cases.
"""

import sys
import warnings

import numpy as np
import pandas as pd
from scipy.special import expit

import gapmed_bayes as gm
from benchmarks.heart_failure import TrialProcess, compute_true_effects, read_rows, simulate_rows
from gapmed_bayes.core.parallel import open_process_pool

PROCESS, SUBJECT_COUNT, TIMES = TrialProcess(), 1000, [12, 30]


def simulate_study(seed):
    """Return a study's rows, complete and with missing values of x, which confounds the exposure z.

    x is missing more often after a death, above all in the exposed, and less often after many recurrences.
    """
    rng = np.random.default_rng([24, seed])
    x = rng.normal(size=SUBJECT_COUNT)
    z = rng.binomial(1, expit(0.8 * x))
    rows = simulate_rows(PROCESS, z, x, rng)
    died = np.bincount(rows.id, rows.status == 2)
    recurrence_count = np.bincount(rows.id, rows.status == 1)
    is_missing = rng.random(SUBJECT_COUNT) < expit(-1 + died * (0.7 + 1.3 * z) - 0.3 * np.log1p(recurrence_count))
    return rows, rows.assign(x=rows.x.mask(is_missing[rows.id]))


def analyze_study(seed):
    complete, incomplete = map(read_rows, simulate_study(seed))
    tables = {}
    for missing, events in {"error": complete, "impute": incomplete, "drop": incomplete}.items():
        with warnings.catch_warnings(action="ignore", category=gm.FitWarning):
            fit = gm.JointModel("z + x").fit(events, missing=missing, seed=seed, chains=2, draws=250, progress=False)
            tables[missing] = fit.effects("z", 0, 1, times=TIMES, progress=False).summary()
    rows = pd.concat(tables, names=["missing", None]).reset_index("missing")
    return rows.assign(missing_fraction=incomplete.covariates.x.isna().mean())


if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 100
    truth = compute_true_effects(PROCESS, TIMES).unstack("effect").eval("TE = NDE + NIE").unstack().rename("true")
    with open_process_pool() as pool:
        rows = pd.concat(pool.map(analyze_study, range(trial_count))).join(truth, on=["effect", "time"])
    rows["bias"], rows["width"] = rows.estimate - rows["true"], rows.upper - rows.lower
    rows["coverage"] = rows["true"].between(rows.lower, rows.upper)
    print(f"{trial_count} studies of {SUBJECT_COUNT} subjects, {rows.missing_fraction.mean():.0%} of whom lack x")
    print(rows.groupby(["missing", "effect", "time"])[["true", "bias", "width", "coverage"]].mean().round(4))
