"""The time of the public calls, with the default model: python -m benchmarks.calls [BENCHMARK ...]."""

import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from benchmarks.heart_failure import TrialProcess, read_rows, simulate_trial_rows
from benchmarks.marker_trials import MarkerProcess, read_trial, simulate_tables
from benchmarks.timing import run_benchmarks, time_call

MODEL, TIMES = gm.JointModel("z + x"), [12, 24, 36]
READ_OPTIONS = {"id": "id", "time": "time", "status": "status", "recurrent": 1, "terminal": 2, "progress": False}


def make_model_calls(events, path):
    """Return the calls that need no fit, by label."""
    return {
        "read_events": lambda: gm.read_events(path, **READ_OPTIONS),
        "events.summary, to_frame": lambda: (events.summary(by="z"), events.to_frame()),
        "events.plot": lambda: events.plot().to_png(),
        "prior_table": lambda: MODEL.prior_table(events),
        "prior_predictive": lambda: MODEL.prior_predictive(events, seed=1),
        "fit, ml": lambda: MODEL.fit(events, method="ml", seed=1, progress=False),
        "fit, laplace": lambda: MODEL.fit(events, method="laplace", seed=1, progress=False),
        "fit, engine='pymc'": lambda: MODEL.fit(events, engine="pymc", seed=1, progress=False),
        "build": lambda: MODEL.build(events),
    }


def make_fit_calls(fit, effects, path):
    """Return the methods of a fit, by label."""
    rows = fit.events.to_frame().drop_duplicates("id").head(50)
    histories = read_rows(rows[["id", "z", "x"]].assign(time=6.0, status=0))
    curve_methods = (fit.mediator_curves, fit.exposure_curves, fit.recurrence_curves, fit.baselines)
    return {
        "summary, frailties, rate_association": lambda: (fit.summary(), fit.frailties(), fit.rate_association()),
        "four tables of curves": lambda: [method().summary() for method in curve_methods],
        "check": lambda: fit.check(effects, progress=False),
        "residuals": lambda: fit.residuals(progress=False),
        "predict, 50 subjects": lambda: fit.predict(histories, times=[24], progress=False),
        "idata": lambda: fit.idata,
        "log_likelihood": fit.log_likelihood,
        "to_arviz": fit.to_arviz,
        "compare": lambda: gm.compare([fit, fit], progress=False),
        "compare_mechanisms": lambda: fit.compare_mechanisms(progress=False),
        "to_setting, simulate": lambda: fit.to_setting().simulate(fit.events.n_subjects, seed=1),
        "report, HTML": lambda: fit.report(path.with_suffix(".html"), effects, checks=fit.checks),
        "report, Word": lambda: fit.report(path.with_suffix(".docx"), effects, checks=fit.checks),
        "save, load_fit": lambda: (fit.save(path.with_suffix(".nc")), gm.load_fit(path.with_suffix(".nc"))),
    }


def make_effects_calls(fit, effects):
    """Return other requests, and the methods of effects, by label. Calls share their cached simulations."""
    compute_effects = partial(fit.effects, "z", 0, 1, times=TIMES, progress=False)
    tables = (effects.summary, effects.proportion_mediated, effects.controlled_direct, effects.recurrences)
    calls = {
        "effects, RMST": lambda: compute_effects(scale="rmst"),
        "effects with at=, contrast": lambda: effects.contrast(compute_effects(at={"x": 0.5})).summary(),
        "four tables of effects": lambda: [method() for method in tables],
        "model_free_total, hazard_ratios": lambda: (effects.model_free_total(), effects.hazard_ratios()),
        "describe": effects.describe,
        "zero_loading": effects.zero_loading,
        "the first effects.plot": lambda: effects.plot().to_png(),
        "effects.plot(cox=True)": lambda: effects.plot(cox=True).to_png(),
        "plot_curves": lambda: effects.plot_curves().to_png(),
    }
    for assumption in ("acute", "cuts", "mediator", "confounding", "frailty"):
        calls[f"sensitivity to {assumption}"] = partial(effects.sensitivity, assumption, progress=False)
    return calls


def time_public_calls(subject_count):
    """Print the CPU time of each call, and its ratio to that of the fit."""
    rows = simulate_trial_rows(TrialProcess(), subject_count, seed=51)
    events = read_rows(rows)
    fit, fit_seconds, _ = time_call(lambda: MODEL.fit(events, seed=1, progress=False))
    effects, seconds, _ = time_call(lambda: fit.effects("z", 0, 1, times=TIMES, progress=False))
    print(f"n = {subject_count}: fit {fit_seconds:.1f} s\neffects: {seconds:.1f} s, {seconds / fit_seconds:.2f} fits")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "trial.csv")
        rows.to_csv(path, index=False)
        calls = make_model_calls(events, path) | make_effects_calls(fit, effects) | make_fit_calls(fit, effects, path)
        for label, function in calls.items():
            seconds = time_call(function).cpu_seconds
            print(f"{label}: {seconds:.1f} s, {seconds / fit_seconds:.2f} fits")


def make_covariate_analysis(covariate_count):
    rows, rng = simulate_trial_rows(TrialProcess(), 1000, seed=52), np.random.default_rng(52)
    noise = pd.DataFrame(rng.normal(size=(1000, covariate_count - 1))).add_prefix("w")
    return gm.JointModel(" + ".join(["z", "x", *noise])), read_rows(rows.join(noise, on="id")), {}


def make_imputation_analysis(imputation_count):
    rows = simulate_trial_rows(TrialProcess(), 400, seed=53)
    options = {"missing": "impute", "imputations": imputation_count, "chains": 2, "draws": 250}
    return MODEL, read_rows(rows.assign(x=rows.x.mask(rows.id % 5 == 0))), options


def make_visit_analysis(visits_per_year):
    process = replace(MarkerProcess(), spacing=12 / visits_per_year)
    return MODEL, read_trial(*simulate_tables(process, 500, seed=54)), {"chains": 2, "draws": 250}


def make_marker_analysis(marker_count):
    """Only the first marker affects the hazards. The others are independent noise."""
    rows, measurements = simulate_tables(MarkerProcess(), 500, seed=55)
    rng = np.random.default_rng(55)
    noise = {f"marker_{k}": rng.normal(size=len(measurements)) for k in range(1, marker_count)}
    options = {"measurements": measurements.assign(**noise), "measurement_time": "time", "markers": ["marker", *noise]}
    return MODEL, gm.read_events(rows, **READ_OPTIONS, **options), {"chains": 2, "draws": 250}


# By quantity: its analysis, its usual number, and ten times that or the limit.
SIZES = {
    "covariates": (make_covariate_analysis, 5, 50),
    "imputations": (make_imputation_analysis, 10, 100),
    "visits": (make_visit_analysis, 4, 40),
    "markers": (make_marker_analysis, 1, 6),
}


def time_tenfold_input(quantity):
    """Print the CPU time of a fit and of its effects, with the usual and a large number of `quantity`."""
    make_analysis, *counts = SIZES[quantity]
    for count in counts:
        model, events, options = make_analysis(count)
        fit, fit_seconds, _ = time_call(lambda: model.fit(events, seed=1, progress=False, **options))
        seconds = time_call(lambda: fit.effects("z", 0, 1, times=TIMES, progress=False)).cpu_seconds
        print(f"{count} {quantity}: fit {fit_seconds:.1f} s, effects {seconds:.1f} s")


BENCHMARKS = {
    "small": partial(time_public_calls, 400),
    "large": partial(time_public_calls, 6000),
    **{quantity: partial(time_tenfold_input, quantity) for quantity in SIZES},
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
