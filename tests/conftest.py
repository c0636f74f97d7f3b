"""Shared fixtures, and a deterministic Hypothesis profile."""

from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import gapmed_bayes as gm
from gapmed_bayes.effects.monte_carlo import error_control
from tests.public_data import load_dataset

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Run the notebooks and the other long top-level tests first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.parent != Path(__file__).parent)


@pytest.fixture(scope="session")
def root():
    return Path(__file__).parents[1]


@pytest.fixture
def coarse_true_effects(monkeypatch):
    """Simulate a setting's effects less precisely, for a comparison whose own error is ten times as large."""
    monkeypatch.setattr(error_control, "_POINT_ERROR", 2e-4)


@pytest.fixture(scope="session")
def hfaction():
    return load_dataset("hfaction")


@pytest.fixture(scope="session")
def trial():
    return gm.paper_setting("I").simulate(400, seed=1)


@pytest.fixture(scope="session")
def fit(trial):
    return gm.paper_setting("I").model.fit(trial, seed=1, progress=False)


@pytest.fixture(scope="session")
def effects(fit):
    return fit.effects("z", 0, 1, times=[1, 2, 3])
