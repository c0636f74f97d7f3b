import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.likelihood import packing
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.likelihood.helpers import resolve_case


@pytest.mark.parametrize("exposure", ["z", "x", None])
def test_tabulated_features_preserve_likelihood_and_gradient(exposure, monkeypatch):
    """Cover several batches, and two causes whose features are in adjacent columns."""
    data = CASES["types and causes"].setting.simulate(700, seed=1)._data
    hazards = {cause: gm.Terminal("z + x", mediator="count + bend(count) + aftermath") for cause in data.causes}
    model = resolve_model(gm.JointModel("z + x", hazards, exposure=exposure, time_varying=bool(exposure)), data)
    parameter_vector = np.r_[0, np.random.default_rng(0).normal(0, 0.2, model.design.size - 1)]
    monkeypatch.setattr(packing, "MIN_TABULATED_FEATURES", np.inf)
    untabulated = pack_likelihood_data(model, data)
    monkeypatch.undo()
    monkeypatch.setattr(packing, "_BATCH_SIZE", 256)
    monkeypatch.setattr(packing, "MIN_INTERVALS_PER_PATTERN", 1)
    tabulated = pack_likelihood_data(model, data)
    assert 3 * len(tabulated.row_data) < len(untabulated.row_data)
    assert compute_pointwise_log_likelihood(parameter_vector, tabulated) == pytest.approx(
        compute_pointwise_log_likelihood(parameter_vector, untabulated), abs=1e-8
    )
    # Entry 0 is the constant 0, not a parameter.
    actual, expected = (
        evaluate_likelihood(parameter_vector, packed).gradient[1:] for packed in (tabulated, untabulated)
    )
    assert actual == pytest.approx(expected, abs=1e-6)


def test_pointwise_likelihood_is_independent_of_subject_batches():
    data, model, parameter_vector = resolve_case("time-varying", 9000)
    indices = np.arange(0, 9000, 90)
    full, subset = (
        compute_pointwise_log_likelihood(parameter_vector, pack_likelihood_data(model, sample))
        for sample in (data, data.select_subjects(indices))
    )
    assert full[indices] == pytest.approx(subset, abs=1e-4)
