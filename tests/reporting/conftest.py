"""Fixtures that the tests of tables and plots share."""

import pytest

import gapmed_bayes as gm
from tests.helpers import fit_model, read_event_frame


@pytest.fixture(scope="session")
def events(trial):
    rows = trial.to_frame()
    return read_event_frame(rows.assign(high=(rows.x > 0.5).astype(int)), time_unit="years")


@pytest.fixture(scope="session")
def count_fit(events):
    return fit_model(gm.JointModel("z + high", gm.Terminal("z + high", mediator="count")), events, draws=25)


@pytest.fixture(scope="session")
def count_effects(count_fit):
    return count_fit.effects("z", 0, 1, times=[1, 2])
