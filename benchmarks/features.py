"""Each feature's time relative to Model I, and its coverage: python -m benchmarks.features [REPLICATES]."""

import sys
import warnings
from functools import partial

import pandas as pd

import gapmed_bayes as gm
from benchmarks.timing import fill_compile_caches, time_call
from tests.cases import CASES, SUBJECT_COVARIATES

EFFECT_OPTIONS = {"exposure": "z", "reference": 0, "comparison": 1, "times": [1, 2]}


def measure_cpu_seconds(case, n):
    """Return the CPU seconds of a default fit, and of its effects at three times and on the default grid."""
    events = case.setting.simulate(n, seed=n)
    fit, fit_seconds, _ = time_call(lambda: case.model.fit(events, seed=1, progress=False))
    compute_effects = partial(fit.effects, "z", 0, 1, carry_forward=True, progress=False)
    return {
        "fit": fit_seconds,
        "three_times": time_call(lambda: compute_effects(times=[0.5, 1, 2])).cpu_seconds,
        "grid": time_call(compute_effects).cpu_seconds,
    }


def print_timings(sizes=(400, 4000)):
    fill_compile_caches()
    for n in sizes:
        seconds = pd.DataFrame({name: measure_cpu_seconds(case, n) for name, case in CASES.items()}).T
        table = {
            "fit, over Model I's": seconds.fit / seconds.fit["model I"],
            "effects at three times, over the fit": seconds.three_times / seconds.fit,
            "on the default grid": seconds.grid / seconds.fit,
        }
        print(f"n = {n}: CPU time. Model I's fit takes {seconds.fit['model I']:.2f} s.")
        print(pd.DataFrame(table).round(2).to_string(), flush=True)


def print_coverage(replicates):
    """Print each case's coverage at time 2.

    Values after a subject's exit are unknown, so a time-varying covariate is held at one value.
    """
    for name, case in CASES.items():
        fixed_covariates = {"w": SUBJECT_COVARIATES.w0.mean()} if case.has_covariate_paths else None
        effects = EFFECT_OPTIONS | {"times": [2], "at": fixed_covariates}
        study = gm.Study(case.setting, n=400, replicates=replicates, effects=effects, fit={"chains": 2, "draws": 250})
        rows = study.run(progress=False).summary().drop_duplicates("effect").set_index("effect")
        print(
            f"{name}: NDE {rows.coverage['NDE']:.0%}, NIE {rows.coverage['NIE']:.0%}, failed {rows.failed['NIE']}",
            flush=True,
        )


def print_prior_sensitivity():
    """Print the effects under three priors on the loading of the death-only frailty, which is weakly identified."""
    case = CASES["correlated"]
    events = case.setting.simulate(400, seed=1)
    for sigma in (0.25, 1, 2):
        model = case.model.replace(priors={"own_loading": gm.Prior("HalfNormal", sigma=sigma)})
        fit = model.fit(events, seed=1, draws=300, progress=False)
        nde, nie = fit.effects(**EFFECT_OPTIONS | {"times": [2]}).summary().estimate[:2]
        median = fit.summary().estimate["own_loading"]
        print(f"own_loading ~ HalfNormal({sigma}): median {median:.2f}, NDE {nde:.4f}, NIE {nie:.4f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.FitWarning)
    print_timings()
    print_prior_sensitivity()
    print_coverage(int(sys.argv[1]) if sys.argv[1:] else 40)
