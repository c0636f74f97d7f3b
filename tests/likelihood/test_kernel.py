import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference import fitting
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.resolved_model import resolve_model
from tests import oracle
from tests.cases import CASES
from tests.likelihood.helpers import resolve_case


@pytest.mark.parametrize("name", CASES)
def test_pointwise_likelihood_matches_oracle(name):
    data, model, parameter_vector = resolve_case(name, 80)
    actual = compute_pointwise_log_likelihood(parameter_vector, pack_likelihood_data(model, data))
    for subject_index in [*range(12), data.recurrence_counts.argmax()]:
        subject = data.select_subjects(np.array([subject_index]))
        times = [subject.select_recurrences(kind).time for kind in data.types]
        covariates = data.covariates.constant.iloc[subject_index].to_dict()
        covariates.pop("w", None)
        expected = np.log(
            oracle.compute_joint_density(CASES[name].law, covariates, times, subject.exit[0], subject.cause[0]).sum()
        )
        assert actual[subject_index] == pytest.approx(expected, abs=2e-4)


@pytest.mark.parametrize("name", CASES)
def test_gradient_matches_finite_differences(name):
    data, model, parameter_vector = resolve_case(name, 80)
    packed, rng = pack_likelihood_data(model, data, quadrature_level=3), np.random.default_rng(0)
    for _ in range(3):
        perturbed = parameter_vector + np.r_[0, rng.normal(0, 0.3, len(parameter_vector) - 1)]
        expected = [
            (evaluate_likelihood(perturbed + h, packed).total - evaluate_likelihood(perturbed - h, packed).total) / 2e-4
            for h in 1e-4 * np.eye(len(perturbed))[1:]
        ]
        assert evaluate_likelihood(perturbed, packed).gradient[1:] == pytest.approx(expected, rel=1e-4, abs=2e-3)


def test_likelihood_with_ties_matches_closed_form():
    """Without a frailty the likelihood is a product that can be written down."""
    rows = [(1, 0, 1), (1, 2, 1), (1, 2, 1), (1, 5, 0), (2, 3, 1), (2, 3, 2), (3, 0, 2), (4, 1, 1), (4, 3, 2)]
    frame = pd.DataFrame(rows, columns=["id", "t", "s"])
    data = gm.read_events(
        frame, id="id", time="t", status="s", recurrent=1, terminal=2, ties="separate", duplicates="keep"
    )._data
    model = resolve_model(
        gm.JointModel(
            gm.Recurrent("1", classes=1, cuts=[2]), gm.Terminal("1", cuts=[], mediator="recent(2)"), frailty="none"
        ),
        data,
    )
    early, late, base, ratio = 0.5, 0.2, 0.1, 3.0
    named = {
        "recurrent_log_rate": np.log([early, late]),
        "terminal_log_rate": np.log([base]),
        "mediator_coef": np.log([ratio]),
    }
    expected = [
        3 * np.log(early) - 4 * early - late - base * (4 * ratio + 1),  # a gap equal to the cut is in the first piece
        np.log(late * base) - 2 * early - late - 3 * base,  # the tied recurrence is not in the death's history
        np.log(base),
        np.log(early * base * ratio) - 3 * early - base * (1 + 2 * ratio),  # the window includes its end
    ]
    assert compute_pointwise_log_likelihood(
        parameter_transforms.from_named_parameters(model.design, named), pack_likelihood_data(model, data)
    ) == pytest.approx(expected)


@pytest.mark.parametrize("extreme_value", [-1e3, 1e3])
def test_likelihood_does_not_raise_on_extreme_mixture_shape(extreme_value):
    """A sampler's first steps can reach any parameter value, and a C callback cannot propagate an exception."""
    data, model, parameter_vector = resolve_case("mixture", 20)
    for index in model.design.find_parameter_indices("frailty_shape"):
        perturbed = np.where(np.arange(len(parameter_vector)) == index, extreme_value, parameter_vector)
        assert not evaluate_likelihood(perturbed, pack_likelihood_data(model, data)).total > 0


def test_batched_log_likelihood_matches_per_draw_evaluation(monkeypatch):
    monkeypatch.setattr(fitting, "_SUBJECT_DRAWS_PER_BATCH", 100)
    data, model, parameter_vector = resolve_case("model I", 35)
    packed, draws = pack_likelihood_data(model, data), parameter_vector * np.array([1, 1, 1, 0.9, 1.1, 1.1, 1])[:, None]
    assert fitting.compute_log_likelihood_matrix(packed, draws).tolist() == [
        compute_pointwise_log_likelihood(draw, packed).tolist() for draw in draws
    ]
