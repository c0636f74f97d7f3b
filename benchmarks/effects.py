"""Simulation time relative to fit time, and error against long runs: python -m benchmarks.effects [BENCHMARK ...].

Times are CPU times, and errors are fractions of the posterior SD.
"""

import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from benchmarks.heart_failure import TrialProcess, simulate_trial_rows
from benchmarks.timing import run_benchmarks, time_call
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.effect_draws import make_estimand, make_request_simulator
from tests.cases import CASES
from tests.helpers import READ_OPTIONS

SETTING = gm.paper_setting("I")
REFERENCE_PATH_COUNT = 2**11


def build_analyses():
    """Return the model, events, contrast and three times of each analysis, by name."""

    def simulate_analysis(setting):
        return setting.model, setting.simulate(400, seed=11), ("z", 0, 1), [0.5, 1, 2]

    hfaction_model, loading_prior = gm.JointModel("trt_ab + age60"), gm.Prior("Normal", mu=0.8, sigma=0.4)
    hfaction_analysis = gm.load_dataset("hfaction"), ("trt_ab", 0, 1), [12, 24, 36]
    return {
        "hfaction": (hfaction_model, *hfaction_analysis),
        "hfaction, loading 2.5": (
            hfaction_model.replace(priors={"loading": gm.Prior("Fixed", value=2.5)}),
            *hfaction_analysis,
        ),
        "readmission": (
            gm.JointModel("dukes + chemo + sex", priors={"loading": loading_prior}),
            gm.load_dataset("readmission", ties="terminal_only", tie_window=1),
            ("dukes", "A-B", "D"),
            [365, 730, 1460],
        ),
        "colorectal": (
            gm.JointModel("treatment + prev.resection"),
            gm.load_dataset("colorectal"),
            ("treatment", "S", "C"),
            [0.5, 1, 2],
        ),
        "prothr": (
            gm.JointModel("treat"),
            gm.load_dataset("prothr"),
            ("treat", "Placebo", "Prednisone"),
            [365, 1095, 2920],
        ),
        "Setting I": simulate_analysis(SETTING),
        "gamma": simulate_analysis(CASES["gamma"].setting),
        "since last": simulate_analysis(CASES["since last"].setting),
        "types and causes": simulate_analysis(CASES["types and causes"].setting),
    }


@cache
def fit_analysis(name):
    """Return the fit of an analysis, its CPU seconds, its contrast and its times."""
    model, events, contrast, times = build_analyses()[name]
    fit, seconds, _ = time_call(lambda: model.fit(events, seed=1, progress=False))
    return fit, seconds, contrast, times


def measure_draw_error(fit, effects):
    """Return the largest error over the NDE, the NIE and the times, as a fraction of the posterior SD.

    The reference is two independent long simulations of every draw. Their noise cancels in the mean product of the
    two differences.
    """
    posterior, request = fit._first_posterior, effects._effect_draws.request
    design, draw_count = posterior.design, len(posterior.draws)
    _, arms = prepare_request(design, posterior.data, request)
    simulator = make_request_simulator(design, arms, request, posterior.mode, [2], lag=0)
    actual = np.stack([effects.draws[name].values.reshape(draw_count, -1) for name in ("NDE", "NIE")], axis=1)
    draw_indices = np.arange(draw_count)
    randomization_indices = draw_indices // 8
    differences = []
    for _ in range(2):
        randomizations = simulator.sobol.draw_randomizations(draw_count // 8)
        curves = simulator.run_jobs(
            posterior.draws, draw_indices, randomizations, randomization_indices, range(REFERENCE_PATH_COUNT)
        )
        contrasts = make_estimand(simulator, request)(curves)
        differences.append(actual - contrasts[:, :2].reshape(draw_count, 2, -1))
    mean_squared_error = np.mean(differences[0] * differences[1], axis=0).clip(0)
    return np.max(np.sqrt(mean_squared_error) / np.maximum(actual.std(axis=0), 1e-9))


def measure_effects():
    """Print the time and the simulation error of the effects of each analysis."""
    for name in build_analyses():
        fit, fit_seconds, contrast, times = fit_analysis(name)
        three_time_effects, seconds, _ = time_call(lambda: fit.effects(*contrast, times=times))
        grid_effects, grid_seconds, _ = time_call(lambda: fit.effects(*contrast))
        other_calls = {
            "rmst": lambda: fit.effects(*contrast, times=times, scale="rmst"),
            "risk ratio": lambda: fit.effects(*contrast, times=times, scale="risk_ratio"),
        }
        if fit._first_posterior.design.has_acute_component(np.inf):
            other_calls["persistent NIE"] = lambda: three_time_effects.sensitivity(
                "acute", values=[np.inf], progress=False
            )
        timings = {"three times": seconds, "default grid": grid_seconds}
        timings |= {label: time_call(function).cpu_seconds for label, function in other_calls.items()}
        ratios = ", ".join(f"{label} {cpu_seconds / fit_seconds:.2f}" for label, cpu_seconds in timings.items())
        measured_error = measure_draw_error(fit, grid_effects)
        print(
            f"{name}, relative to the fit's {fit_seconds:.1f} s: {ratios}; "
            f"on the grid, reported error {grid_effects.draw_error:.3f} and measured error {measured_error:.3f}"
        )


def measure_effects_at_many_times():
    """Print the time and the simulation error of effects at 200 times."""
    for name in ("hfaction", "colorectal", "Setting I"):
        fit, fit_seconds, contrast, times = fit_analysis(name)
        result, seconds, _ = time_call(lambda: fit.effects(*contrast, times=np.linspace(0, times[-1], 200)))
        print(
            f"{name}, 200 times from 0: {seconds / fit_seconds:.1f} times the fit; "
            f"reported error {result.draw_error:.3f} and measured error {measure_draw_error(fit, result):.3f}"
        )


def measure_predictions():
    """Print the time of predictions for 500 subjects."""
    events = SETTING.simulate(2000, seed=3)
    rows = SETTING.simulate(3000, seed=4).to_frame().drop(columns="start")
    rows = rows[rows.id.isin(rows.id[rows.stop > 1].unique()[:500])]
    censored_rows = pd.concat([rows[rows.stop < 1], rows.drop_duplicates("id").assign(stop=1.0, event="censored")])
    histories = gm.read_events(censored_rows.sort_values(["id", "stop"]), **READ_OPTIONS)
    for label, model in (("default mediator", gm.JointModel("z + x")), ("count", SETTING.model)):
        fit, fit_seconds, _ = time_call(lambda: model.fit(events, method="laplace", seed=1, progress=False))
        fit.predict(gm.Events(histories._data.select_subjects(np.arange(1))), times=[2])
        seconds = time_call(lambda: fit.predict(histories, times=[1.5, 2, 3])).cpu_seconds
        print(f"predict for 500 subjects, {label}: {seconds / fit_seconds:.1f} Laplace fits of 2,000 ({seconds:.1f} s)")


def measure_time_varying_covariate():
    """Print the slowdown of effects when one subject's covariate changes 1,000 times."""
    fit = fit_analysis("Setting I")[0]
    rows = fit.events.to_frame()
    exit_row = rows.drop_duplicates("id", keep="last").query("stop > 2").iloc[0]
    subject_rows = rows[rows.id == exit_row.id]
    change_rows = pd.DataFrame([exit_row] * 1000).assign(
        stop=np.linspace(0, exit_row.stop, 1002)[1:-1], event="censored"
    )
    subject_rows = pd.concat([subject_rows, change_rows]).sort_values("stop")
    subject_rows = subject_rows.assign(
        start=subject_rows.stop.shift(fill_value=0), x=np.random.default_rng(1).random(len(subject_rows))
    )
    events = gm.read_events(pd.concat([rows[rows.id != exit_row.id], subject_rows]), start="start", **READ_OPTIONS)
    time_varying_fit = gm.Fit((replace(fit._first_posterior, data=events._data),))
    options = {"times": [1, 2], "carry_forward": True}
    baseline_seconds = time_call(lambda: fit.effects("z", 0, 1, **options)).cpu_seconds
    seconds = time_call(lambda: time_varying_fit.effects("z", 0, 1, **options)).cpu_seconds
    print(f"effects when one subject's covariate changes 1,000 times: {seconds / baseline_seconds:.1f} times as long")


def measure_checks():
    """Print the time of the residuals and the peak memory of the checks."""
    fit, fit_seconds = fit_analysis("hfaction")[:2]
    residual_seconds = time_call(fit.residuals).cpu_seconds
    print(f"hfaction, residuals from 399 replicas: {residual_seconds / fit_seconds:.2f} times the fit")
    values = {"recurrent_rate": 90, "mediator_coef": 0.001, "terminal_rate": 0.1, "frailty_variance": 0.3}
    events = SETTING.replace(values=values).simulate(2000, seed=15)
    model = gm.JointModel("z + x").with_terminal(mediator="count")
    tracemalloc.start()
    fit = model.fit(events, method="laplace", draws=100, seed=1, progress=False)
    fit_peak_bytes = tracemalloc.get_traced_memory()[1]
    fit.check()
    check_peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    print(
        f"check, {events.n_recurrences // events.n_subjects} events for each of 2,000 subjects: "
        f"it adds {check_peak_bytes / fit_peak_bytes - 1:.0%} to the fit's peak of {fit_peak_bytes / 2**20:.0f} MB"
    )


def compare_event_types():
    """Print the time of a default fit with its effects, for the same events split at random into two and six types."""
    rng = np.random.default_rng(41)
    rows = simulate_trial_rows(TrialProcess(), 600, seed=rng)
    seconds = {}
    for type_count in (2, 6):
        codes = {f"type {k}": 10 + k for k in range(type_count)}
        status = rows.status.mask(rows.status == 1, rng.choice(list(codes.values()), len(rows)))
        events = gm.read_events(
            rows.assign(status=status), id="id", time="time", status="status", recurrent=codes, terminal=2
        )
        model = gm.JointModel(dict.fromkeys(codes, "z + x"), "z + x")
        fit, fit_seconds, _ = time_call(lambda: model.fit(events, seed=1, progress=False))
        effects_seconds = time_call(lambda: fit.effects("z", 0, 1, times=[12, 30], progress=False)).cpu_seconds
        seconds[type_count] = fit_seconds + effects_seconds
        print(f"{type_count} event types: fit {fit_seconds:.0f} s, effects {effects_seconds:.0f} s")
    print(f"six types against two: {seconds[6] / seconds[2]:.1f} times")


BENCHMARKS = {
    "types": compare_event_types,
    "effects": measure_effects,
    "many_times": measure_effects_at_many_times,
    "predictions": measure_predictions,
    "changing_covariate": measure_time_varying_covariate,
    "checks": measure_checks,
}

if __name__ == "__main__":
    run_benchmarks(BENCHMARKS)
