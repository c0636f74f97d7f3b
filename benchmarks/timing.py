"""Timers and measures that the benchmarks share."""

import subprocess
import sys
import time
import warnings
from typing import Any, NamedTuple

import arviz as az

import gapmed_bayes as gm


class TimedResult(NamedTuple):
    result: Any
    cpu_seconds: float
    wall_seconds: float


def time_call(function):
    cpu_start, wall_start = time.process_time(), time.perf_counter()
    result = function()
    return TimedResult(result, time.process_time() - cpu_start, time.perf_counter() - wall_start)


def time_subprocess(*arguments, env=None):
    """Run Python with `arguments`, and return the wall seconds."""
    command = [sys.executable, *arguments]
    return time_call(lambda: subprocess.run(command, check=True, capture_output=True, env=env)).wall_seconds


def fill_compile_caches():
    """Compile the kernels before timing. A mixture frailty uses NUTS, which has additional compiled code."""
    setting = gm.paper_setting("I")
    model = setting.model.replace(frailty="mixture")
    with warnings.catch_warnings(action="ignore", category=gm.FitWarning):
        model.fit(setting.simulate(100, seed=0), draws=50, progress=False).effects("z", 0, 1, times=[1])


def compute_min_ess(draws, method="bulk"):
    return min(float(ess.min()) for ess in az.ess(draws, method=method).values())


def run_benchmarks(benchmarks):
    """Run the functions that the command line names, or else all of them, with warm compile caches."""
    warnings.simplefilter("ignore", gm.FitWarning)
    sys.stdout.reconfigure(line_buffering=True)
    fill_compile_caches()
    for name in sys.argv[1:] or benchmarks:
        benchmarks[name]()
