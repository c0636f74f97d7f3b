"""The cost of a marker, as ratios within one run: python -m benchmarks.marker_speed [overhead | scaling | pymc ...]."""

import sys
import time
import warnings

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from benchmarks.marker_trials import DEATH, RECURRENCE, MarkerProcess, read_trial, simulate_tables
from benchmarks.timing import compute_min_ess

SUBJECT_COUNT, GAP_CUTS, DEATH_CUTS = 2000, [3], [12, 24]
# The model that `build_pymc_model` writes by hand.
PLAIN_MODEL = gm.JointModel(
    gm.Recurrent("z + x", classes=1, cuts=GAP_CUTS),
    gm.Terminal("z + x", mediator="count", cuts=DEATH_CUTS),
    markers={"marker": gm.Marker("z + x", history="count", knots=[])},
)


def measure_analysis(events):
    """Return the CPU-seconds of a default fit, and those of its effects."""
    start = time.process_time()
    fit = gm.JointModel("z + x").fit(events, seed=1, progress=False)
    fitted = time.process_time()
    fit.effects("z", 0, 1, progress=False)
    return fitted - start, time.process_time() - fitted


def measure_overhead():
    """Print the cost with the marker over that without it, on three trials."""
    for seed in (11, 12, 13):
        rows, measurements = simulate_tables(MarkerProcess(), SUBJECT_COUNT, seed)
        without, with_marker = (measure_analysis(read_trial(rows, each)) for each in (None, measurements))
        print(
            f"{len(measurements) - SUBJECT_COUNT:,} visits: fit and effects {np.round(with_marker, 1)} s against "
            f"{np.round(without, 1)} s, ratio {sum(with_marker) / sum(without):.2f}"
        )


def measure_scaling():
    """Print the cost with more visits for each subject, and with more subjects."""
    for subject_count, spacing in ((2000, 3), (2000, 0.75), (8000, 3)):
        process = MarkerProcess(spacing=spacing)
        rows, measurements = simulate_tables(process, subject_count, seed=14)
        seconds = measure_analysis(read_trial(rows, measurements))
        print(f"{subject_count:,} subjects, {len(measurements) - subject_count:,} visits: {np.round(seconds, 1)} s")


def split_follow_up(rows, measurements):
    """Return a row for each interval between a subject's visits and recurrences."""
    table = pd.concat([measurements, rows]).sort_values(["id", "time"], ignore_index=True)
    by_subject = table.groupby("id")
    table["at_entry"] = by_subject.marker.transform("first")
    table[["z", "x"]] = by_subject[["z", "x"]].transform("first")
    table["change"] = table.marker - table.at_entry
    table["recurred"] = table.status == RECURRENCE
    table["recurrence_time"] = table.time.where(table.recurred)
    by_subject = table.groupby("id")
    table["start"] = by_subject.time.shift()
    table["count"] = by_subject.recurred.cumsum() - table.recurred
    table["last_change"] = by_subject.change.ffill().groupby(table.id).shift()
    table["gap_start"] = by_subject.recurrence_time.ffill().groupby(table.id).shift().fillna(0)
    return table.dropna(subset="start")


def build_pymc_model(table):
    """Return `PLAIN_MODEL` as a PyMC user would write it, with latent frailties and intercepts."""
    import pymc as pm

    subject, columns = table.id.to_numpy(), np.c_[table.z - 0.5, table.x, table.at_entry]
    start, stop, count, last_change = table[["start", "time", "count", "last_change"]].to_numpy(float).T
    is_visit = table.change.notna().to_numpy()

    def add_hazard(name, origin, cuts, has_event, predictor):
        edges = np.r_[0, cuts, np.inf]
        time_in_pieces = np.diff(np.clip(edges, (start - origin)[:, None], (stop - origin)[:, None]))
        log_rate = pm.Normal(f"{name}_log_rate", np.log(has_event.sum() / time_in_pieces.sum()), 2, shape=len(cuts) + 1)
        predictor += columns @ pm.Normal(f"{name}_coef", 0, 2, shape=3) + pm.Normal(f"{name}_marker") * last_change
        log_hazard = log_rate[np.searchsorted(cuts, (stop - origin)[has_event])] + predictor[has_event]
        pm.Potential(name, log_hazard.sum() - (time_in_pieces @ pm.math.exp(log_rate)) @ pm.math.exp(predictor))

    with pm.Model() as model:
        frailty = pm.Normal("frailty", shape=table.id.nunique())[subject]
        intercept = pm.Normal("intercept", shape=table.id.nunique())[subject[is_visit]]
        recurred, died = table.recurred.to_numpy(), (table.status == DEATH).to_numpy()
        add_hazard("gap", table.gap_start.to_numpy(), GAP_CUTS, recurred, pm.HalfNormal("scale", 1.5) * frailty)
        add_hazard("death", 0, DEATH_CUTS, died, pm.Normal("loading", 0.65, 0.7) * frailty + pm.Normal("count") * count)
        mean = np.c_[np.ones(len(table)), columns, count][is_visit] @ pm.Normal("marker_coef", shape=5)
        mean += pm.Beta("rho", 1, 1) * last_change[is_visit] + pm.Normal("marker_loading") * frailty[is_visit]
        mean += pm.HalfNormal("subject_sd") * intercept
        pm.Normal("change", mean, pm.HalfNormal("marker_sd"), observed=table.change[is_visit].to_numpy())
    return model


def compare_with_pymc():
    """Print the lowest bulk ESS per CPU-second. Ours counts the whole fit, and PyMC's only its sampling."""
    import nutpie

    rows, measurements = simulate_tables(MarkerProcess(), SUBJECT_COUNT, seed=15)
    start = time.process_time()
    fit = PLAIN_MODEL.fit(read_trial(rows, measurements), seed=1, progress=False)
    seconds = time.process_time() - start
    ours = compute_min_ess(fit.idata["posterior"].to_dataset()) / seconds

    compiled = nutpie.compile_pymc_model(build_pymc_model(split_follow_up(rows, measurements)))
    start = time.process_time()
    trace = nutpie.sample(compiled, chains=2, draws=1000, seed=1, progress_bar=False, save_warmup=False)
    seconds = time.process_time() - start
    draws = trace["posterior"].to_dataset().drop_vars(["frailty", "intercept"])
    theirs = compute_min_ess(draws) / seconds
    print(f"ESS per CPU-second: {ours:.0f} against {theirs:.2f}, ratio {ours / theirs:.0f}")
    ours_mean = fit.summary().estimate["marker_effect_coef[death, marker]"]
    print(f"The marker's log hazard ratio for death: {ours_mean:.3f} and {float(draws.death_marker.mean()):.3f}")


BENCHMARKS = {"overhead": measure_overhead, "scaling": measure_scaling, "pymc": compare_with_pymc}

if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.FitWarning)
    measure_analysis(read_trial(*simulate_tables(MarkerProcess(), 300, seed=0)))  # loads the kernels
    for name in sys.argv[1:] or BENCHMARKS:
        BENCHMARKS[name]()
