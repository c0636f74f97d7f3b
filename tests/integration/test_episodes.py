"""Tests of recurrences with a duration (episodes), from the likelihood to the effects."""

from itertools import pairwise, permutations

import numpy as np
import pandas as pd
import pytest
from scipy import linalg, stats

import gapmed_bayes as gm
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.parameter_transforms import flatten_named_parameters, from_named_parameters, to_named_parameters
from gapmed_bayes.model.resolved_model import resolve_model
from tests.helpers import compute_numerical_gradient, fit_model, read_event_frame
from tests.oracle import evaluate_step_function
from tests.settings import FULL_EPISODE_SETTING, MARKOV_SETTING


def compute_reference_log_likelihood(z, episodes, exit_time, died):
    """Return one subject's log-likelihood under `FULL_EPISODE_SETTING`.

    Each of `episodes` is (start, end, whether it began as a recurrence).
    """
    nu = np.linspace(-6, 6, 601)

    def compute_hazards(t):
        """Return the hazards of an onset, of an episode's end and of death, just before `t`."""
        past = [episode for episode in episodes if episode[0] < t]
        start, end, _ = past[-1] if past else (0, 0, False)
        count, in_episode = sum(is_recurrence for *_, is_recurrence in past), t <= end
        onset = evaluate_step_function(t - end, [0.4], [1.6, 1.1] if count else [1.0, 0.7]) * np.exp(-0.5 * z + nu)
        ending = evaluate_step_function(t - start, [0.1], [2.0, 4.0]) * np.exp(0.6 * z - 0.4 * nu)
        mediator = 0.15 * count + (1.4 if in_episode else 0.7 * (count > 0 and t - end <= 0.2))
        return (
            onset * (not in_episode),
            ending * in_episode,
            evaluate_step_function(t, [1], [0.1, 0.15]) * np.exp(-0.3 * z + mediator + 0.8 * nu),
        )

    times = np.array([0, *(time for episode in episodes for time in episode[:2])])
    edges = np.unique(np.r_[np.add.outer(times, [0, 0.1, 0.2, 0.4]).ravel(), 1, exit_time].clip(0, exit_time))
    total = -sum((high - low) * sum(compute_hazards((low + high) / 2)) for low, high in pairwise(edges))
    for start, end, is_recurrence in episodes:
        total += np.log(compute_hazards(start)[0]) if is_recurrence else 0
        total += np.log(compute_hazards(end)[1]) if end < exit_time else 0
    total += np.log(compute_hazards(exit_time)[2]) if died else 0
    return np.log(np.trapezoid(np.exp(total) * stats.norm.pdf(nu, 0, 0.5**0.5), nu))


def test_episode_likelihood_and_gradient_match_reference():
    data = FULL_EPISODE_SETTING.simulate(60, seed=1)._data
    model, events = resolve_model(FULL_EPISODE_SETTING.model, data), data.recurrences
    true_parameters = to_named_parameters(FULL_EPISODE_SETTING.design, FULL_EPISODE_SETTING.vector)
    parameter_vector = from_named_parameters(model.design, true_parameters)
    table = pack_likelihood_data(model, data, quadrature_level=3)
    expected = []
    for subject, z in enumerate(data.covariates.constant.z):
        episodes = [(0, events.entry_end[subject], False)] if events.entry_end[subject] else []
        episodes += [(events.time[k], events.end[k], True) for k in np.flatnonzero(events.subject == subject)]
        expected.append(compute_reference_log_likelihood(z, episodes, data.exit[subject], data.died[subject]))
    assert np.isinf(events.end).any()
    assert (events.entry_end > 0).any()
    assert compute_pointwise_log_likelihood(parameter_vector, table) == pytest.approx(expected, abs=1e-6)
    gradient = evaluate_likelihood(parameter_vector, table).gradient
    assert gradient[1:] == pytest.approx(compute_numerical_gradient(parameter_vector, table), abs=1e-3)


def solve_markov_chain(onset_z, end_z, death_z, t, start=(0.75, 0.25), onset=1.2, entry_z=None):
    """Return the probabilities of being out of and in an episode at `t`, and the expected time in each state.

    The model is `MARKOV_SETTING`. The episode at entry is a third state, whose end depends on `entry_z`.
    """
    onset = onset * np.exp(-0.5 * onset_z)
    end, entry_end = 2 * np.exp(0.6 * np.array([end_z, end_z if entry_z is None else entry_z]))
    rates = np.array([[-onset, onset, 0], [end, -end, 0], [entry_end, 0, -entry_end]])
    rates -= np.diag(0.1 * np.exp(-0.3 * death_z + np.array([0, 1.8, 1.8])))
    initial = np.insert(start, 1, 0)
    transition_matrix = linalg.expm(rates * t)
    occupancy_matrix = np.linalg.solve(rates, transition_matrix - np.eye(3))
    merge_episode_states = np.array([[1, 0], [0, 1], [0, 1]])
    return initial @ transition_matrix @ merge_episode_states, initial @ occupancy_matrix @ merge_episode_states


@pytest.mark.parametrize(
    ("scale", "compute_outcome"),
    [
        ("survival", lambda probabilities, occupancy_times: probabilities.sum()),
        ("rmst", lambda probabilities, occupancy_times: occupancy_times.sum()),
        ("time_out_of_episode", lambda probabilities, occupancy_times: occupancy_times[0]),
    ],
)
def test_effects_match_matrix_exponential_of_two_state_chain(scale, compute_outcome):
    actual = MARKOV_SETTING.effects("z", 0, 1, times=[0.5, 2], scale=scale).draws.squeeze(["chain", "draw"])
    for t in (0.5, 2):
        outcomes = {
            assignment: compute_outcome(*solve_markov_chain(*assignment, t)) for assignment in np.ndindex(2, 2, 2)
        }
        prevented = [compute_outcome(*solve_markov_chain(0, 0, z, t, start=(1, 0), onset=0)) for z in (0, 1)]
        contributions = np.zeros(3)  # each mechanism's Shapley value
        for order in permutations(range(3)):
            arms, previous = [0, 0, 0], outcomes[0, 0, 1]
            for mechanism in order:
                arms[mechanism] = 1
                current = compute_outcome(*solve_markov_chain(arms[0], arms[1], 1, t, entry_z=arms[2]))
                contributions[mechanism] += (current - previous) / 6
                previous = current
        nie, at_time = outcomes[1, 1, 1] - outcomes[0, 0, 1], actual.sel(time=t)
        assert pytest.approx([outcomes[0, 0, 1] - outcomes[0, 0, 0], nie], abs=4e-4) == [at_time.NDE, at_time.NIE]
        assert at_time.NIE_via.sel(via=["onset", "duration", "entry episode"]).values == pytest.approx(
            contributions, abs=4e-4
        )
        assert float(at_time.CDE) == pytest.approx(prevented[1] - prevented[0], abs=4e-4)


def test_fit_recovers_episode_parameters_from_simulated_trial():
    fit = fit_model(FULL_EPISODE_SETTING.model, FULL_EPISODE_SETTING.simulate(6000, seed=2), "ml", draws=200)
    design = FULL_EPISODE_SETTING.design
    truth = flatten_named_parameters(design, to_named_parameters(design, FULL_EPISODE_SETTING.vector))
    table = fit.summary().filter(regex="coef|delta|variance", axis=0)
    assert len(table) == 9
    assert (abs(table.estimate - pd.Series(truth)[table.index]) < 3.5 * table.sd).all()


def test_predict_starts_from_episode_state_at_exit():
    priors = {"recurrent_coef": -0.5, "episode_coef": 0.6, "terminal_coef": -0.3, "mediator_coef": 1.8}
    model = MARKOV_SETTING.model.replace(
        priors={name: gm.Prior("Fixed", value=value) for name, value in priors.items()}
    )
    fit = fit_model(model, MARKOV_SETTING.simulate(40_000, seed=1), "ml", draws=10)
    rows = [
        (1, 0.2, "recurrence", 0.5),
        (1, 1, "censored", None),
        (2, 0.7, "recurrence", None),
        (2, 1, "censored", None),
    ]
    frame = pd.DataFrame(rows, columns=["id", "stop", "event", "end"]).assign(z=1)
    histories = read_event_frame(frame, start=None, end="end")
    actual = fit.predict(histories, times=[1.5]).set_index(["quantity", "id"]).estimate
    expected_survival = [solve_markov_chain(1, 1, 1, 0.5, start)[0].sum() for start in np.eye(2)]
    assert actual["survival"].tolist() == pytest.approx(expected_survival, abs=0.004)
    onset, death = 1.2 * np.exp(-0.5), 0.1 * np.exp(-0.3)
    assert actual["next_recurrence", 1] == pytest.approx(
        onset / (onset + death) * -np.expm1(-0.5 * (onset + death)), abs=0.005
    )


def test_fit_with_zero_length_episodes_equals_point_event_fit(trial):
    rows = trial.to_frame()
    with_ends = read_event_frame(rows.assign(out=rows.stop.where(rows.event == "recurrence")), start=None, end="out")
    episode_fit, point_event_fit = (fit_model("z + x", events) for events in (with_ends, trial))
    pd.testing.assert_frame_equal(episode_fit.summary(), point_event_fit.summary())
    pd.testing.assert_frame_equal(
        *(fit.effects("z", 0, 1, times=[2]).summary() for fit in (episode_fit, point_event_fit))
    )


def test_default_model_detects_in_episode_effect_and_passes_checks():
    fit = fit_model("z", FULL_EPISODE_SETTING.simulate(500, seed=3), draws=40)
    assert fit.model.episode.formula == "z"
    assert fit.summary().lower["mediator_coef[in_episode]"] > 0.5
    effects = fit.effects("z", 0, 1, times=[2])
    checks = fit.check(effects)
    assert checks["predicted episode lengths"].verdict == "pass"
    assert [check.name for check in checks if check.verdict in ("fail", "skipped")] == []
    acute = effects.sensitivity("acute", values=[0, np.inf], progress=False).summary()
    full_nie, persistent_nie = acute.query("effect == 'NIE' and via == 'all'").estimate
    assert abs(persistent_nie) < 0.5 * full_nie


def test_unsupported_episode_options_raise_model_error(trial):
    with pytest.raises(gm.ModelError, match="part for each event type"):
        gm.JointModel({"a": "z", "b": "z"}, "z", episode="z")
    with pytest.raises(gm.ModelError, match="cumulative mediator with episodes"):
        fit_model(
            gm.JointModel("z", gm.Terminal("z", mediator="cumulative")), FULL_EPISODE_SETTING.simulate(50, seed=1)
        )
    with pytest.raises(gm.ModelError, match="no recurrence has a length"):
        fit_model(gm.JointModel("z", episode="z"), trial)
    with pytest.raises(gm.ModelError, match="in_episode needs"):
        fit_model(gm.JointModel("z", gm.Terminal("z", mediator="in_episode")), trial)
    with pytest.raises(gm.ModelError, match="time_out_of_episode"):
        fit_model("z", trial).effects("z", 0, 1, scale="time_out_of_episode")
