"""Markers, intercurrent events and dropout, against an independent likelihood and simulator."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import gapmed_bayes as gm
from benchmarks import marker_trials
from benchmarks.marker_trials import DEATH, DROPOUT, RECURRENCE, SWITCH, MarkerProcess, read_trial, simulate_tables
from gapmed_bayes.effects.prediction import ConditionalSimulator, estimate_risks
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data, with_weights
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals, make_priors, resolve_model
from gapmed_bayes.model.terms.term import Variables
from gapmed_bayes.pymc_model.hazards import build_log_likelihoods
from tests.helpers import allow_fit_warning, compute_numerical_gradient, fit_model

RHO = 0.55
GRID, GRID_STEP = np.linspace(-6, 6, 49, retstep=True)
# The process of `marker_trials`, with a mean that `make_setting` can express.
PROCESS = MarkerProcess(
    count_on_death=lambda count: 0.2 * count,
    marker_mean=lambda t, count, z, x, at_entry: 0.1 + 0.1 * np.minimum(count, 8) - 0.8 * z + 0.1 * x + 0.6 * at_entry,
    switch_rate=0.1,
    dropout_hazard=lambda z, frailty: 0.006 * np.exp(0.7 * z + frailty),
)
FORMULA = "z + x + marker_at_entry"
COVARIATES = {"z": stats.bernoulli(0.5), "x": stats.norm(), "marker_at_entry": stats.norm()}


def make_setting(**values):
    """Return `PROCESS` as a setting. The marker's coefficients are those of its change from entry, for one visit."""
    model = gm.JointModel(
        gm.Recurrent(FORMULA, cuts=[], classes=1),
        gm.Terminal(FORMULA, cuts=[], mediator="count + recent(1)"),
        exposure="z",
        markers={"marker": gm.Marker(FORMULA, spacing=3, history="capped(8)")},
        intercurrent={"switch": gm.Intercurrent("z", cuts=[], history="any", arms=[0])},
        dropout=gm.Dropout("z", cuts=[]),
    )
    true_values = {
        "frailty_variance": 0.7**2,
        "recurrent_rate": 0.05,
        "recurrent_coef": [-0.4, 0.3, 0.2],
        "terminal_rate": 0.005,
        "terminal_coef": [-0.15, 0.4, 0.55],
        "mediator_coef": [0.2, 0.9],
        "delta1": 0.8,
        "marker_effect_coef": [0.2, 0.55, 0, 0],
        "marker_coef": (1 - RHO) * np.array([0.1, -0.8, 0.1, 0.6 - 1, 0.1]),
        "marker_delta": (1 - RHO) * 0.25,
        "marker_subject_sd": (1 - RHO) * 0.4,
        "marker_sd": 0.6 * np.sqrt(1 - RHO**2),
        "marker_autocorrelation": RHO,
        "intercurrent_rate": 0.1 * np.exp(-12),
        "history_coef": 12,
        "intercurrent_delta": 0.5,
        "intercurrent_effect_coef": [-0.4, -0.15, 0.7, (1 - RHO) * -0.8],
        "dropout_rate": 0.006,
        "dropout_coef": 0.7,
        "dropout_delta": 1,
    }
    return gm.Setting(model, true_values | values, COVARIATES, stats.uniform(24, 24))


def resolve_setting(setting, data):
    design = setting.design
    return ResolvedModel(setting.model, design, make_priors(design, data, build_covariate_intervals(design, data)))


def compute_latent_log_likelihood(rows, visits, frailty, intercept):
    """Return one subject's log-likelihood under `PROCESS`, given the frailty ν and the marker's intercept."""
    z, x, at_entry = rows.z.iloc[0], rows.x.iloc[0], visits.marker.iloc[0]
    recurrences = rows.time[rows.status == RECURRENCE].to_numpy()
    switch_time, exit_time = rows.time[rows.status == SWITCH].min(), rows.time.max()
    total = 0
    for (last_time, last), (time, value) in pairwise(visits[["time", "marker"]].to_numpy()):
        mean = PROCESS.marker_mean(time, (recurrences < time).sum(), z + (switch_time < time), x, at_entry)
        mean = mean + 0.25 * frailty + intercept
        rho = RHO ** ((time - last_time) / 3)
        total = total + stats.norm.logpdf(value, mean + rho * (last - mean), 0.6 * np.sqrt(1 - rho**2))
    jumps = np.unique(np.minimum(np.r_[rows.time, visits.time, recurrences + 1], exit_time))
    for start, stop in pairwise(jumps):
        earlier, marker = recurrences[recurrences <= start], visits.marker[visits.time <= start].iloc[-1]
        treated = z + (switch_time <= start)
        history = 0.2 * len(earlier) + 0.9 * (earlier + 1 > start).any()
        hazards = {
            RECURRENCE: 0.05 * np.exp(-0.4 * treated + 0.3 * x + 0.2 * marker + frailty),
            DEATH: 0.005 * np.exp(-0.15 * treated + 0.4 * x + 0.55 * marker + history + 0.8 * frailty),
            SWITCH: (1 - treated) * 0.1 * np.exp(-12 * (len(earlier) == 0) + 0.5 * frailty),
            DROPOUT: 0.006 * np.exp(0.7 * treated + frailty),
        }
        total = total - (stop - start) * sum(hazards.values())
        for status in set(rows.status[rows.time == stop]) - {0}:
            total = total + np.log(hazards[status])
    return total


@pytest.fixture(scope="module")
def irregular_tables():
    return simulate_tables(replace(PROCESS, has_irregular_visits=True), 36, seed=3)


@pytest.fixture(scope="module")
def irregular_data(irregular_tables):
    return read_trial(*irregular_tables, switch=True, dropout=True)._data


def test_kernel_matches_integral_of_latent_likelihood(irregular_tables, irregular_data):
    rows, measurements = irregular_tables
    assert set(rows.status) == {0, RECURRENCE, DEATH, SWITCH, DROPOUT}
    log_weights = stats.norm.logpdf(GRID) + np.log(GRID_STEP)
    expected = [
        special.logsumexp(
            compute_latent_log_likelihood(
                subject_rows, measurements[measurements.id == id], 0.7 * GRID[:, None], 0.4 * GRID
            )
            + log_weights[:, None]
            + log_weights
        )
        for id, subject_rows in rows.groupby("id")
    ]
    setting = make_setting()
    packed = pack_likelihood_data(resolve_setting(setting, irregular_data), irregular_data)
    assert compute_pointwise_log_likelihood(setting.vector, packed) == pytest.approx(expected, abs=5e-4)


def test_pymc_definition_matches_latent_likelihood(irregular_tables, irregular_data):
    rows, measurements = irregular_tables
    setting = make_setting()
    frailty, intercept = np.random.default_rng(0).normal(size=(2, len(irregular_data)))
    variables = Variables(pt.as_tensor(setting.vector), pt.as_tensor(frailty), None, pt.as_tensor(intercept[None]))
    definition = build_log_likelihoods(resolve_setting(setting, irregular_data), irregular_data, variables)
    expected = [
        compute_latent_log_likelihood(each, measurements[measurements.id == id], 0.7 * frailty[id], 0.4 * intercept[id])
        for id, each in rows.groupby("id")
    ]
    assert pytensor.function([], definition, mode=UNCOMPILED_MODE)() == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    "model",
    [
        gm.JointModel("z + x"),
        gm.JointModel("z", frailty="none", time_varying=False),
        gm.JointModel("z", frailty="mixture", time_varying=False),
        gm.JointModel("z", gm.Terminal("z", mediator="count", association="correlated")),
    ],
    ids=["default", "no frailty", "mixture", "correlated"],
)
def test_weighted_gradient_with_two_markers_matches_differences(model, irregular_data):
    marker = irregular_data.markers["marker"]
    is_kept = marker.is_entry | (np.arange(len(marker.time)) % 3 > 0)
    second = type(marker)(marker.subject[is_kept], marker.time[is_kept], np.sin(3 * marker.value[is_kept]))
    constant = irregular_data.covariates.constant.assign(second_at_entry=second.entry_values)
    covariates = replace(irregular_data.covariates, constant=constant)
    data = replace(irregular_data, markers={"marker": marker, "second": second}, covariates=covariates)
    resolved, rng = resolve_model(model, data), np.random.default_rng(1)
    packed = with_weights(pack_likelihood_data(resolved, data, quadrature_level=3), rng.uniform(0.5, 2, len(data)))
    vector = resolved.priors.to_parameter_vector(rng.normal(0.1, 0.1, len(resolved.priors.free_indices)))
    expected = compute_numerical_gradient(vector, packed)
    assert evaluate_likelihood(vector, packed).gradient[1:] == pytest.approx(expected, rel=1e-4, abs=2e-3)


def test_simulated_trials_have_zero_score_at_the_truth():
    setting = make_setting(intercurrent_rate=0.01, history_coef=2, marker_effect_coef=[0.2, 0.55, 0.4, -0.4])
    data = setting.simulate(8000, seed=1)._data
    packed = pack_likelihood_data(resolve_setting(setting, data), data)
    at_truth = compute_pointwise_log_likelihood(setting.vector, packed)
    steps = 1e-5 * np.eye(len(setting.vector))[1:]
    scores = np.array([compute_pointwise_log_likelihood(setting.vector + step, packed) - at_truth for step in steps])
    scores = scores[np.abs(scores).max(axis=1) > 1e-9]  # regular visits have no information on the spacing's power
    assert len(scores) == len(steps) - 1
    assert np.abs(scores.sum(axis=1) / np.linalg.norm(scores, axis=1)).max() < 3.7
    assert not np.isfinite(data.intercurrent["switch"][data.covariates.constant.z == 1]).any()


def test_effects_and_shares_match_plain_simulator():
    actual = make_setting().effects("z", 0, 1, times=[30]).summary().set_index(["effect", "via", "time"]).estimate
    expected = marker_trials.compute_true_effects(PROCESS, [30], path_count=100_000)
    assert len(actual) == len(expected)
    assert actual[expected.index].to_numpy() == pytest.approx(expected.to_numpy(), abs=1.2e-3)


def test_effects_of_one_visit_match_closed_form():
    """Without a frailty or a mediator, death depends on one normal change, measured at month 3."""
    model = gm.JointModel(
        gm.Recurrent("z", cuts=[]),
        gm.Terminal("z", cuts=[], mediator=None),
        frailty="none",
        markers={"cd4": gm.Marker("z", spacing=3)},
    )
    values = {"recurrent_rate": 0.1, "recurrent_coef": -1, "terminal_rate": 0.1, "terminal_coef": -0.3}
    values |= {"marker_effect_coef": [0, -0.01], "marker_coef": [-20, 70], "marker_autocorrelation": 0.5}
    values |= {"marker_sd": 40, "marker_subject_sd": 30}
    effects = gm.Setting(model, values, {"z": stats.bernoulli(0.5), "cd4_at_entry": 300}, 6).effects(
        "z", 0, 1, times=[5]
    )

    def compute_survival(marker_exposure, death_exposure):
        change = stats.norm(-20 + 70 * marker_exposure, np.hypot(40, 30))
        rate = 0.1 * np.exp(-0.3 * death_exposure)
        return change.expect(lambda value: np.exp(-rate * (3 + 2 * np.exp(-0.01 * np.maximum(value, -1e3)))))

    actual = effects.summary().set_index(["effect", "via"]).estimate
    assert actual["NDE", "all"] == pytest.approx(compute_survival(0, 1) - compute_survival(0, 0), abs=2e-4)
    assert actual["NIE", "cd4"] == pytest.approx(compute_survival(1, 1) - compute_survival(0, 1), abs=2e-4)
    assert actual["NIE", "recurrence"] == pytest.approx(0, abs=1e-12)
    assert effects.controlled_direct().estimate.item() == pytest.approx(np.exp(-0.5 * np.exp(-0.3)) - np.exp(-0.5))


@allow_fit_warning
def test_marker_that_does_nothing_gives_the_effects_without_it():
    process = MarkerProcess(marker_on_recurrence=0, marker_on_death=0, marker_loading=0, death_rate=0.008)
    process = replace(process, marker_mean=lambda t, count, z, x, at_entry: 0.6 * at_entry)
    rows, measurements = simulate_tables(process, 800, seed=2)
    model = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))
    with_marker, without = (
        fit_model(model, read_trial(rows, each), draws=100).effects("z", 0, 1, times=[30]).draws.isel(time=0)
        for each in (measurements, None)
    )
    for effect in ("NDE", "NIE"):
        assert abs(with_marker[effect].mean() - without[effect].mean()) < 0.25 * without[effect].std()
        assert with_marker[effect].std() / without[effect].std() == pytest.approx(1, abs=0.2)
    assert abs(with_marker.NIE_via.sel(via="marker").mean()) < 1e-3


def test_predictions_match_plain_simulator_given_the_history(irregular_tables):
    """The random effects are drawn from their posterior on a grid, and each path goes on from month 10."""
    rows, measurements = irregular_tables
    is_followed = rows.groupby("id").time.transform("max") > 10
    landmarks = rows[is_followed].drop_duplicates("id").assign(time=10.0, status=0)
    histories = pd.concat([rows[is_followed & (rows.time < 10)], landmarks])
    measurements = measurements[(measurements.time < 10) & measurements.id.isin(histories.id)]
    data = read_trial(histories, measurements, switch=True, dropout=True)._data
    setting, rng = make_setting(), np.random.default_rng(0)
    model = resolve_setting(setting, read_trial(*irregular_tables, switch=True, dropout=True)._data)
    simulator = ConditionalSimulator(model, data, np.tile(setting.vector, (2, 1)), np.array([30.0]), 0)
    predicted = estimate_risks(simulator, rng)[0, :, 0, 0]

    has_switched = np.isfinite(data.intercurrent["switch"])
    last_change = [each.iloc[-1] - each.iloc[0] for _, each in measurements.groupby("id").marker]
    frailty, intercept = (each.ravel() for each in np.meshgrid(0.7 * GRID, 0.4 * GRID))
    path_count, without_dropout = 40_000, replace(PROCESS, dropout_hazard=lambda z, frailty: 0 * z)
    for subject in (has_switched.argmax(), np.argmax(last_change)):
        history, visits = (
            histories[histories.id == data.ids[subject]],
            measurements[measurements.id == data.ids[subject]],
        )
        log_prior = stats.norm.logpdf(frailty, scale=0.7) + stats.norm.logpdf(intercept, scale=0.4)
        weights = special.softmax(log_prior + compute_latent_log_likelihood(history, visits, frailty, intercept))
        chosen = rng.choice(len(weights), path_count, p=weights)
        z, x, at_entry = (np.full(path_count, each.iloc[0]) for each in (history.z, history.x, visits.marker))
        recurrences = history.time[history.status == RECURRENCE].to_numpy()
        start = marker_trials.History(
            now=10.0,
            count=len(recurrences),
            window_end=recurrences.max(initial=0) + 1,
            last_visit=visits.time.max(),
            change=last_change[subject],
            has_switched=has_switched[subject],
        )
        cohort = marker_trials.Cohort(x, at_entry, frailty[chosen], intercept[chosen])
        events = marker_trials.simulate_paths(without_dropout, cohort, z, z, [30], rng, True, start).events
        expected = events.id[(events.status == DEATH) & (events.time < 30)].nunique() / path_count
        assert predicted[subject] == pytest.approx(expected, abs=0.007)
