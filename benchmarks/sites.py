"""The cost of site effects and of PyMC priors, with the default model: python -m benchmarks.sites."""

import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import gapmed_bayes as gm
from benchmarks.designs import simulate_cluster_trial

SUBJECT_COUNT = 2000
WITH_SITES, WITHOUT_SITES = "z + x + (1 | site)", "z + x"


def measure_laplace_time(model, events):
    """Return the CPU seconds of a Laplace fit with its default checks, and the verdict of its sampling check."""
    warnings.simplefilter("ignore", gm.FitWarning)
    start_time = time.process_time()
    fit = model.fit(events, method="laplace", seed=1, progress=False)
    return time.process_time() - start_time, fit.checks["sampling"].verdict


def print_site_ratios():
    """Print the fit time with 100 sites against none, and with 1,000 against 100."""
    few, many = (simulate_cluster_trial(count, SUBJECT_COUNT // count, seed=0) for count in (100, 1000))
    measure_laplace_time(gm.JointModel(WITH_SITES), simulate_cluster_trial(10, 20, seed=0))  # loads the kernels
    cases = {"no sites": (WITHOUT_SITES, few), "100 sites": (WITH_SITES, few), "1,000 sites": (WITH_SITES, many)}
    seconds = {}
    for label, (formula, events) in cases.items():
        seconds[label], verdict = measure_laplace_time(gm.JointModel(formula), events)
        print(f"{label}: {seconds[label]:.1f} CPU s; sampling: {verdict}")
    print(f"100 sites against none: {seconds['100 sites'] / seconds['no sites']:.2f} times")
    print(f"1,000 sites against 100: {seconds['1,000 sites'] / seconds['100 sites']:.2f} times")


def measure_first_and_later_fits(formula, priors):
    """Return the CPU seconds of a model's first fit in this process, and the median of three later ones.

    A plain fit first loads the kernels, as every process must.
    """
    events = simulate_cluster_trial(10, 30, seed=0)
    measure_laplace_time(gm.JointModel(WITHOUT_SITES), events)
    model = gm.JointModel(formula, priors=priors)
    first_seconds, *later_seconds = (measure_laplace_time(model, events)[0] for _ in range(4))
    return first_seconds, np.median(later_seconds)


def print_startup_costs():
    """Print what a first fit adds in a new process, after another process has filled the compile caches."""
    student_prior = {"family": "StudentT", "nu": 4, "mu": 0, "sigma": 1}
    cases = {"sites": (WITH_SITES, {}), "a PyMC prior": (WITHOUT_SITES, {"terminal_coef": student_prior})}
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for label, case in cases.items():
            pool.submit(measure_first_and_later_fits, *case).result()
            first, later = pool.submit(measure_first_and_later_fits, *case).result()
            print(f"{label}, in a new process: {first / later:.2f} times a later fit ({first - later:+.2f} CPU s)")


if __name__ == "__main__":
    print_site_ratios()
    print_startup_costs()
