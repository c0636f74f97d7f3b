"""Speed relative to a hand-written PyMC model, in one run: python -m benchmarks.speed [BENCHMARK ...]."""

import json
import os
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from scipy import stats

import gapmed_bayes as gm
from benchmarks.timing import compute_min_ess, run_benchmarks, time_call, time_subprocess

ROOT = Path(__file__).parents[1]
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory()
OUTPUT_DIRECTORY = Path(TEMPORARY_DIRECTORY.name)
REPEAT_COUNT = 5  # a fit takes about a second, so its time is the median of several
SETTING = gm.paper_setting("I")
READ_OPTIONS = {"id": "id", "time": "stop", "status": "event", "recurrent": 1, "terminal": 2}
SPARSE_MODEL = gm.JointModel(
    gm.Recurrent("z + x", classes=3, by_class="z", cuts=[4]), gm.Terminal("z + x", mediator="count", cuts=[5, 10])
)
SPARSE_VALUES = {
    "recurrent_rate": [0.075, 0.075, 0.08, 0.08, 0.08, 0.08],
    "recurrent_coef": [0, 0, 0, -0.5],
    "terminal_rate": [0.02, 0.03, 0.05],
    "terminal_coef": [-0.4, -0.75],
    "mediator_coef": 0.31,
    "frailty_variance": 0.38**2,
    "delta1": 2.37,
}
SAMPLED_VARIABLES = [
    "recurrent_log_rate",
    "terminal_log_rate",
    "recurrent_coef",
    "terminal_coef",
    "mediator_coef",
    "frailty_scale",
    "loading",
]


@cache
def write_trial_csv(setting, n, seed):
    rows = setting.simulate(n, seed=seed).to_frame()
    path = OUTPUT_DIRECTORY / f"{id(setting)}_{n}_{seed}.csv"
    rows.assign(event=rows.event.map({"censored": 0, "recurrence": 1, "death": 2})).to_csv(path, index=False)
    return path


@cache
def run_baseline(path, options):
    """Run plain_pymc.py on the file `path`, and return its measurements."""
    command = [sys.executable, ROOT / "benchmarks/plain_pymc.py", path, *options.split()]
    return json.loads(subprocess.check_output(command, stderr=subprocess.DEVNULL).splitlines()[-1])


def compare_with_baseline(label, model, path, times, options=""):
    """Print the sampling efficiency and the time of the effects, relative to the baseline."""
    baseline = run_baseline(path, options)
    events = gm.read_events(path, **READ_OPTIONS)

    timings = [time_call(lambda: model.fit(events, seed=1, progress=False)) for _ in range(REPEAT_COUNT)]
    fit, fit_seconds, wall_seconds = sorted(timings, key=lambda timing: timing.cpu_seconds)[REPEAT_COUNT // 2]
    idata, idata_seconds, _ = time_call(lambda: fit.idata)
    draws, cpu_seconds = idata["posterior"].to_dataset()[SAMPLED_VARIABLES], fit_seconds + idata_seconds
    bulk_rate = compute_min_ess(draws) / cpu_seconds
    bulk_speedup = bulk_rate / baseline["min_ess_per_cpu_second"]
    tail_speedup = compute_min_ess(draws, "tail") / cpu_seconds / baseline["min_tail_ess_per_cpu_second"]
    divergence_count = int(idata.sample_stats["diverging"].sum())
    effects, effects_seconds, _ = time_call(lambda: fit.effects("z", 0, 1, times=times, progress=False))
    effects_speedup = baseline["effects_cpu_seconds"] / effects_seconds
    print(
        f"{label}: fit {wall_seconds:.1f} s; "
        f"bulk ESS {bulk_speedup:.0f}x ({bulk_rate:.0f}/s), or {bulk_speedup * cpu_seconds / fit_seconds:.0f}x "
        f"without idata, tail {tail_speedup:.1f}x, {divergence_count} divergences; "
        f"effects {effects_speedup:.0f}x ({effects_seconds:.1f} CPU s, draw error {effects.draw_error:.0%}); "
        f"baseline {baseline['seconds_to_posterior']:.0f} s to a posterior, "
        f"{baseline['sampling_cpu_seconds']:.0f} CPU s sampling"
    )


def compare_sampling():
    """Compare fits of Setting I with the baseline."""
    for n in (400, 4000):
        compare_with_baseline(f"Setting I, n = {n}", SETTING.model, write_trial_csv(SETTING, n, 11), [1, 2, 3])
    path = write_trial_csv(SETTING, 4000, 11)
    events = gm.read_events(path, **READ_OPTIONS)
    baseline_seconds = run_baseline(path, "")["sampling_cpu_seconds"]
    seconds = time_call(lambda: SETTING.model.fit(events, method="ml", seed=1, progress=False)).cpu_seconds
    print(f"ml, n = 4000: {seconds / baseline_seconds:.2%} of the baseline's sampling ({seconds:.2f} CPU s)")

    events = SETTING.simulate(8600, seed=12)
    timing = time_call(lambda: SETTING.model.fit(events, seed=1, progress=False).effects("z", 0, 1, times=[1, 2, 3]))
    row_count = events.n_subjects + events.n_recurrences
    print(
        f"NUTS and effects on {row_count:,} rows: "
        f"{timing.wall_seconds / baseline_seconds:.0%} of the baseline's sampling ({timing.wall_seconds:.0f} s)"
    )


def compare_sparse_data():
    """Compare fits of data with few recurrences with the baseline."""
    setting = gm.Setting(SPARSE_MODEL, SPARSE_VALUES, SETTING.covariates, stats.uniform(12, 8))
    for path in (
        ROOT / "tests/reference/sparse.csv",
        write_trial_csv(setting, 467, 21),
        write_trial_csv(setting, 467, 22),
    ):
        compare_with_baseline(
            "Sparse", SPARSE_MODEL, path, [5, 10, 15], "--gap-cuts 4 --death-cuts 5 10 --times 5 10 15"
        )


def time_commands():
    """Time each command in a new process."""
    path = write_trial_csv(SETTING, 400, 11)
    baseline_seconds = run_baseline(path, "")["seconds_to_posterior"]
    script = (
        f"import gapmed_bayes as gm; e = gm.read_events({str(path)!r}, **{READ_OPTIONS});"
        "gm.paper_setting('I').model.fit(e, seed=1).effects('z', 0, 1, times=[1, 2, 3]).summary()"
    )
    analysis, study = ROOT / "models/hfaction_sensitivity.toml", OUTPUT_DIRECTORY / "study.toml"
    study.write_text((ROOT / "models/studies/setting_1.toml").read_text().replace("replicates = 100", "replicates = 4"))
    gapmed = ["-m", "gapmed_bayes"]
    for label, arguments in {
        "new process: import, read, fit and effects": ["-c", script],
        "gapmed --help": [*gapmed, "--help"],
        "gapmed init": [*gapmed, "init", path],
        "gapmed check": [*gapmed, "check", analysis],
        "gapmed run, HF-ACTION": [*gapmed, "run", ROOT / "models/hfaction.toml", "--out", OUTPUT_DIRECTORY / "a"],
        "the same with every sensitivity analysis": [*gapmed, "run", analysis, "--out", OUTPUT_DIRECTORY / "b"],
        "gapmed study, 4 replicates of 2 models": [*gapmed, "study", study, "--out", OUTPUT_DIRECTORY / "c"],
    }.items():
        seconds = time_subprocess(*arguments)
        print(f"{label}: {seconds / baseline_seconds:.2f} of the baseline's time to a posterior ({seconds:.1f} s)")
    cold_cache_environment = os.environ | {"NUMBA_CACHE_DIR": str(OUTPUT_DIRECTORY / "empty cache")}
    cold_cache_seconds = time_subprocess("-c", script, env=cold_cache_environment)
    compile_seconds = cold_cache_seconds - time_subprocess("-c", script)
    print(f"the first run on a machine also compiles for {compile_seconds:.0f} s")


BENCHMARKS = {"sampling": compare_sampling, "sparse": compare_sparse_data, "commands": time_commands}

if __name__ == "__main__":
    run_baseline(write_trial_csv(SETTING, 400, 0), "")  # fills the baseline's compile cache
    run_benchmarks(BENCHMARKS)
