"""Time and peak memory of `gapmed run` on large trials, on Linux: python -m benchmarks.scale [SUBJECTS [marker]]."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.marker_trials import MarkerProcess, simulate_tables
from benchmarks.timing import fill_compile_caches
from gapmed_bayes.core.parallel import open_process_pool

ANALYSIS = """
seed = 1
model = { recurrent = "z + x" }
fit = { method = "laplace" }
effects = { exposure = "z", reference = 0, comparison = 1, times = [12, 24, 36] }

[data]
file = "events.csv"
id = "id"
time = "time"
status = "status"
recurrent = 1
terminal = 2
"""
MARKER_OPTIONS = """
measurements = "measurements.csv"
measurement_time = "time"
markers = ["marker"]
"""


def write_analysis(directory, subject_count, has_marker):
    """Write a trial with a visit every 6 months, and return the path of its analysis file."""
    rows, measurements = simulate_tables(MarkerProcess(spacing=6), subject_count, seed=16)
    rows.to_csv(directory / "events.csv", index=False)
    if has_marker:
        measurements.to_csv(directory / "measurements.csv", index=False)
    path = directory / "analysis.toml"
    path.write_text(ANALYSIS + (MARKER_OPTIONS if has_marker else ""))
    return path


def measure_run(subject_count, has_marker):
    with tempfile.TemporaryDirectory() as directory:
        with open_process_pool() as pool:  # a child's peak memory starts at that of its parent, which must stay small
            pool.submit(fill_compile_caches).result()
            path = pool.submit(write_analysis, Path(directory), subject_count, has_marker).result()
        command = [sys.executable, "-m", "gapmed_bayes", "run", path, "--out", Path(directory, "results")]
        start_time = time.perf_counter()
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        wall_seconds = time.perf_counter() - start_time
    if status:
        sys.exit(f"gapmed run failed with wait status {status}.")
    print(
        f"n = {subject_count:,}, marker {has_marker}: {wall_seconds:.0f} s, "
        f"{usage.ru_utime + usage.ru_stime:.0f} CPU s, peak {usage.ru_maxrss / 2**20:.2f} GB"
    )


if __name__ == "__main__":
    measure_run(int(sys.argv[1]) if sys.argv[1:] else 1_000_000, has_marker="marker" in sys.argv[2:])
