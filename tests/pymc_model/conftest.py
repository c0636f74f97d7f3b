import pymc as pm
import pytest

from tests.pymc_model.helpers import EVENTS, MODEL, X, Z, build_mock_trace


@pytest.fixture(scope="session")
def offset_trace():
    with pm.Model() as pymc_model:
        offset = pm.Normal("offset", sigma=0.3) * (Z - 0.5) + pm.Normal("b", sigma=0.3) * (X - 0.5)
        MODEL.build(EVENTS, offsets={"terminal": offset})
    return build_mock_trace(pymc_model)
