"""Fixtures that several test modules in this directory share."""

import numpy as np
import pytest

import gapmed_bayes as gm
from tests.effects.helpers import TERMINAL_OPTIONS
from tests.helpers import fit_model, read_event_frame


@pytest.fixture(scope="session")
def rows(trial):
    return trial.to_frame()


@pytest.fixture(scope="session")
def coded_rows(rows):
    rows = rows.astype({"event": str, "id": int})
    return rows.assign(sex=np.where(rows.id % 2, "F", "M"), dose=rows.id % 3 * 10, site=rows.id % 5 // 3)


@pytest.fixture(scope="session")
def stratified_fit(coded_rows):
    """Site 0 is followed to time 0.5 only, and has its own baseline of recurrences."""
    coded_rows = coded_rows.query("site == 1 or start < 0.5").copy()
    coded_rows.loc[(coded_rows.site == 0) & (coded_rows.stop > 0.5), ["event", "stop"]] = ["censored", 0.5]
    model = gm.JointModel(
        gm.Recurrent("z + x + sex", strata="site", cuts=2), gm.Terminal("z + C(dose)", **TERMINAL_OPTIONS)
    )
    return fit_model(model, read_event_frame(coded_rows), draws=10)


@pytest.fixture(scope="session")
def laplace_fit(rows):
    return fit_model("z + x", read_event_frame(rows.assign(old=rows.x > 0.5)))
