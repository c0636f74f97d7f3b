import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference.log_posterior import LogPosterior, build_log_posterior
from gapmed_bayes.inference.modes import find_modes
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.helpers import fit_model


def test_find_modes_raises_when_gradient_is_nonzero(monkeypatch):
    events = CASES["model I"].setting.simulate(50, seed=1)
    monkeypatch.setattr(LogPosterior, "__call__", lambda _, position: (0.0, np.ones(len(position)) * 1e9))
    with pytest.raises(gm.ModelError, match="found no mode"):
        fit_model(CASES["model I"].model, events)


def test_mode_search_finds_the_mirror_image_of_a_markers_loadings():
    """All five starts lead to a negative loading on death, where the log density is lower by 5."""
    spec = gm.JointModel("trt + age", markers={"log_bilirubin": gm.Marker("trt + age", spacing=365)})
    data = gm.load_dataset("pbcseq")._data
    model = resolve_model(spec, data)
    log_posterior = build_log_posterior(model, pack_likelihood_data(model, data))
    best, mirror_image = find_modes(log_posterior)
    (loading,) = log_posterior.get_group_indices("loading")
    assert best.log_density > mirror_image.log_density + 4
    assert best.position[loading] > 0 > mirror_image.position[loading]
