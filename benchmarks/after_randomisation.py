"""Coverage with markers, switching and dropout: python -m benchmarks.after_randomisation [TRIALS] [STUDY ...].

Each trial is analysed with its process declared, and the first 40 also without it.
"""

import sys
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from benchmarks.marker_trials import MarkerProcess, compute_true_effects, read_trial, simulate_tables
from gapmed_bayes.core.parallel import open_process_pool

SUBJECT_COUNT, TIMES, SAMPLING = 1000, [12, 30], {"chains": 2, "draws": 250}
UNDECLARED_TRIAL_COUNT = 40
_BOTH = MarkerProcess()
_NO_MARKER = MarkerProcess(recurrence_rate=0.06, exposure_on_death=-0.4, marker_on_recurrence=0, marker_on_death=0)
_INFORMATIVE_DROPOUT = replace(
    _NO_MARKER, frailty_sd=1.0, loading=0.5, dropout_hazard=lambda z, frailty: 0.03 * np.exp(1.5 * frailty - 2 * z)
)
# By study: its truth, and what the analysis declares. A study's index is part of its trials' seeds.
STUDIES = {
    "both": (_BOTH, "marker"),
    "marker": (replace(_BOTH, count_on_death=lambda count: 0, window_on_death=0, death_rate=0.008), "marker"),
    "irregular": (replace(_BOTH, has_irregular_visits=True), "marker"),
    "error": (replace(_BOTH, measurement_sd=0.5), "marker"),
    "switching": (replace(_NO_MARKER, switch_rate=0.15, switch_probability=0.25), "switch"),
    "dropout": (_INFORMATIVE_DROPOUT, "dropout"),
    "rescue": (replace(_BOTH, switch_threshold=1.0), "marker switch"),
}


def analyze_trial(study, index):
    """Return one trial's effects, with and without its process declared."""
    process, declared = STUDIES[study]
    rows, measurements = simulate_tables(process, SUBJECT_COUNT, [list(STUDIES).index(study), index])
    options = {"measurements": measurements if "marker" in declared else None}
    options |= {name: name in declared for name in ("switch", "dropout")}
    tables = []
    analyses = {"declared": options} | ({"undeclared": {}} if index < UNDECLARED_TRIAL_COUNT else {})
    for analysis, read_options in analyses.items():
        events = read_trial(rows, **read_options)
        with warnings.catch_warnings(action="ignore", category=gm.FitWarning):
            fit = gm.JointModel("z + x").fit(events, seed=index, progress=False, **SAMPLING)
            table = fit.effects("z", 0, 1, times=TIMES, progress=False).summary()
        tables.append(table.assign(analysis=analysis, via=table.get("via", "all")))
    return pd.concat(tables)


def run_study(pool, study, trial_count):
    """Print the bias, interval width and coverage. The true effects are those of the scheduled visits."""
    process, _ = STUDIES[study]
    truth = compute_true_effects(replace(process, has_irregular_visits=False), TIMES, path_count=1_000_000)
    rows = pd.concat(pool.map(partial(analyze_trial, study), range(trial_count)))
    rows = rows.join(truth.rename("true"), on=["effect", "via", "time"])
    rows["bias"], rows["width"] = rows.estimate - rows["true"], rows.upper - rows.lower
    rows["coverage"] = rows["true"].between(rows.lower, rows.upper)
    table = rows.groupby(["analysis", "effect", "via", "time"])[["true", "bias", "width", "coverage"]].mean()
    print(f"{study}: {trial_count} trials\n{table.round(4).to_string()}\n", flush=True)


if __name__ == "__main__":
    with open_process_pool() as pool:
        for study in sys.argv[2:] or STUDIES:
            run_study(pool, study, int(sys.argv[1]) if sys.argv[1:] else 100)
