"""Validation of the covariates that a model uses."""

import numpy as np
import pytest

import gapmed_bayes as gm
from tests.helpers import fit_model, read_event_frame


@pytest.fixture(scope="module")
def invalid_column_events(trial):
    """Return the trial with one extra column for each way in which a covariate can be invalid."""
    rows = trial.to_frame()
    rows = rows.assign(
        incomplete=rows.x.mask(rows.id == 3),
        varying=rows.stop,
        percent=(rows.x * 100).map("{:.1f}%".format),
        constant=1,
        y=2 * rows.x - rows.z,
        mixed=rows.x.astype(str).mask(rows.id == 3, "about 1"),
        sex=np.where(rows.id % 2, "Male", "male"),
        centred=rows.x - 0.5,
    )
    return read_event_frame(rows, start=None)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("z + incomplete", "'incomplete' is missing for subjects 3.*missing='drop'"),
        ("z + varying", "'varying' changes within subjects.*start="),
        ("z + percent", "mostly numbers"),
        ("z + constant", "'constant' is constant"),
        ("z + x + y", "y are constant, or collinear"),
        ("z + mixed", "mostly numbers.*'about 1'"),
        ("z + sex", "differ only in letter case"),
        ("z + log(centred)", r"log\(centred\) are infinite or undefined"),
    ],
)
def test_fit_rejects_invalid_column_in_formula(invalid_column_events, formula, message):
    with pytest.raises(gm.DataError, match=message):
        fit_model(formula, invalid_column_events)


def test_fit_ignores_invalid_columns_outside_formula(invalid_column_events):
    assert fit_model("z", invalid_column_events).events.n_subjects == 400
