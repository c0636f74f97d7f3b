import _thread
import threading

import numpy as np
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference import coordinates, nutpie_adapter, sampling


def test_fit_raises_when_sampler_is_stuck(trial, monkeypatch):
    """A transform that inflates the variance in one direction forces a very small step size."""

    def make_ill_conditioned_transform(center, covariance):
        return coordinates.make_affine_transform(
            center, covariance + 1e4 * np.outer(*[np.sqrt(np.diag(covariance))] * 2)
        )

    monkeypatch.setattr(sampling, "_sample_split_hmc", lambda *arguments: None)
    monkeypatch.setattr(sampling, "make_affine_transform", make_ill_conditioned_transform)
    monkeypatch.setattr(nutpie_adapter, "_MAX_STEPS_PER_DRAW", 100)
    with pytest.raises(gm.ModelError, match="sampler is stuck"):
        gm.paper_setting("I").model.fit(trial, seed=1, draws=100_000, progress=False)


def test_fit_propagates_keyboard_interrupt(trial, fit):
    threading.Timer(1.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        fit.model.fit(trial, draws=200_000, progress=False)
