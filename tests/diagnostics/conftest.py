"""Fixtures that the diagnostics tests share."""

import pytest

from tests.cases import CASES
from tests.helpers import fit_model


@pytest.fixture(scope="session")
def gamma_fit():
    return fit_model(CASES["gamma"].model, CASES["gamma"].setting.simulate(600, seed=1), draws=100)
