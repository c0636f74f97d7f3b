import pytest

from tests.cli.helpers import write_analysis


@pytest.fixture
def directory(trial, tmp_path):
    return write_analysis(tmp_path, trial)
