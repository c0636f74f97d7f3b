"""The default model on truths that change with time: python -m benchmarks.time_varying [TRIALS] [STUDY ...].

The studies are `coverage`, `small`, `drift`, `constant` and `tuning`. All but the last run by default.
"""

import sys
import warnings
from functools import partial

import pandas as pd

import gapmed_bayes as gm
from benchmarks.heart_failure import compute_true_effects, simulate_trial
from benchmarks.time_varying_truths import DRIFTING_FRAILTY, TUNING, VALIDATION
from gapmed_bayes.core.parallel import open_process_pool
from gapmed_bayes.diagnostics.total_effect import check_total_effect

TIMES, SAMPLING = [12, 30], {"chains": 2, "draws": 250}
TRUTHS = VALIDATION | DRIFTING_FRAILTY | TUNING
TIME_CONSTANT = "Nothing changes with time"
DECREASING_TREND = "Recurrences start 4.5 times as frequent, and settle"
WANING_EFFECT = "The effect on recurrences wanes"
DELAYED_EFFECT = "The effect on death starts at month 12"


def analyze_trial(name, subject_count, time_varying, index):
    """Return the NDE and NIE of one trial, and which checks of the trend and of the total effect failed."""
    events = simulate_trial(TRUTHS[name], subject_count, [list(TRUTHS).index(name), subject_count, index])
    with warnings.catch_warnings(action="ignore", category=gm.FitWarning):
        fit = gm.JointModel("z + x", time_varying=time_varying).fit(events, seed=index, progress=False, **SAMPLING)
        effects = fit.effects("z", 0, 1, times=TIMES, progress=False)
    # fit.check() would also simulate replicas, which take ten times as long as the fit and the effects.
    check_results = [*fit.checks, check_total_effect(fit._first_posterior, effects._effect_draws)]
    failed = [result.name for result in check_results if result.failed]
    failures = {"trend_check_failed": "trend in recurrences" in failed, "total_check_failed": "total effect" in failed}
    return effects.summary().query("effect != 'TE'").assign(**failures)


def compute_truth(name):
    return compute_true_effects(TRUTHS[name], TIMES, path_count=100_000).rename("true")


def run_study(pool, names, trial_count, subject_count=2000, time_varying=True):
    """Print the bias, interval width and coverage under each data-generating process."""
    tables = {}
    for name, truth in zip(names, list(pool.map(compute_truth, names)), strict=True):
        rows = pd.concat(pool.map(partial(analyze_trial, name, subject_count, time_varying), range(trial_count)))
        rows = rows.join(truth, on=["effect", "time"])
        rows["bias"], rows["width"] = rows.estimate - rows["true"], rows.upper - rows.lower
        rows["coverage"] = rows["true"].between(rows.lower, rows.upper)
        columns = ["true", "bias", "width", "coverage", "trend_check_failed", "total_check_failed"]
        tables[name] = rows.groupby(["effect", "time"])[columns].mean()
        print(f"{name}: n = {subject_count}, time_varying={time_varying}")
        print(tables[name].round(4).to_string(), flush=True)
    coverage = pd.concat(tables).coverage
    print(f"Coverage: mean {coverage.mean():.3f}, lowest {coverage.min():.2f}\n", flush=True)


STUDIES = {
    "coverage": partial(run_study, names=list(VALIDATION)),
    "small": partial(run_study, names=[DECREASING_TREND, WANING_EFFECT, DELAYED_EFFECT], subject_count=500),
    "drift": partial(run_study, names=list(DRIFTING_FRAILTY)),
    "constant": partial(run_study, names=[TIME_CONSTANT, DECREASING_TREND, DELAYED_EFFECT], time_varying=False),
    "tuning": partial(run_study, names=list(TUNING)),
}
DEFAULT_STUDIES = ("coverage", "small", "drift", "constant")

if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 100
    with open_process_pool() as pool:
        for name in sys.argv[2:] or DEFAULT_STUDIES:
            STUDIES[name](pool, trial_count=trial_count)
