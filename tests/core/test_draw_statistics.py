import warnings

import arviz_stats.base
import numpy as np
import pytest

from gapmed_bayes.core import draw_statistics


def test_draw_statistics_match_arviz_without_changing_warning_filters(monkeypatch):
    chains = np.random.default_rng(0).normal(size=(4, 101)).cumsum(axis=1).round(1)  # with ties

    def compute_statistics(statistics):
        tail = statistics.ess(chains, method="tail", prob=(0.05, 0.95))
        log_weights, pareto_k = statistics.power_scale_lw(chains[0], 0.99, prob=0.05)
        return np.r_[statistics.ess(chains), tail, statistics.rhat(chains), log_weights, pareto_k]

    expected = compute_statistics(arviz_stats.base.array_stats)
    with monkeypatch.context() as patch:
        patch.delattr(warnings, "catch_warnings")
        actual = compute_statistics(draw_statistics.array_stats)
    assert actual == pytest.approx(expected)
