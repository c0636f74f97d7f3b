"""Validation of outcome columns, and of exits at the end of the study."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.data.datasets import locate_file
from gapmed_bayes.inference.fitting import prepare_fit
from gapmed_bayes.inference.posterior import FitOptions
from tests.helpers import fit_model, read_event_frame


def test_fit_rejects_outcome_as_covariate():
    codes = {"status": "status", "recurrent": 1, "terminal": [2, 3]}
    events = gm.read_events(locate_file("bladder1"), id="id", time="stop", **codes)
    with pytest.raises(gm.ModelError, match="'recur' is each subject's number of recurrences"):
        fit_model("treatment + recur", events)


@pytest.mark.parametrize("name", ["total", "last", "died"])
def test_assume_overrides_rejection_of_outcome_covariate(trial, name):
    rows = trial.to_frame()
    rows = rows.assign(total=rows.event == "recurrence", last=rows.stop, died=rows.event == "death")
    rows[name] = rows.groupby("id")[name].transform("sum" if name == "total" else "max")
    rows["x"] = rows.x.mask(rows.id == 0)
    model = gm.JointModel(f"z + {name}", time_varying=False)
    with pytest.raises(gm.ModelError, match="assume='baseline_covariates'"):
        model.build(read_event_frame(rows))
    data = read_event_frame(rows, assume="baseline_covariates")._data
    spec = gm.JointModel(f"z + x + {name}", time_varying=False)
    assert name in prepare_fit(spec, [data], FitOptions(missing="drop"))[0].design.columns


def test_assume_overrides_rejection_of_distant_dates():
    rows = pd.DataFrame({"id": [1], "entered": "1880-01-01", "date": "2010-01-01", "status": 2})
    options = {"id": "id", "time": "date", "entry": "entered", "time_unit": "years", "status": "status"}
    with pytest.raises(gm.DataError, match="assume='long_follow_up'"):
        gm.read_events(rows, **options, recurrent=1, terminal=2)
    events = gm.read_events(rows, **options, recurrent=1, terminal=2, assume="long_follow_up")
    assert events.to_frame().stop[0] == pytest.approx(130, abs=0.01)


def test_deaths_at_end_uses_restarted_clock():
    rng = np.random.default_rng(0)
    entry, follow_up = rng.uniform(50, 80, 60), np.minimum(rng.exponential(4, 60), 3)
    rows = pd.DataFrame({"id": range(60), "start": entry, "stop": entry + follow_up, "status": 2})
    codes = {"id": "id", "start": "start", "time": "stop", "status": "status", "recurrent": 1, "terminal": 2}
    events = gm.read_events(rows, **codes, late_entry="restart", deaths_at_end="censor")
    assert events.n_terminal == np.sum(follow_up < 3)
    rows.loc[follow_up.argmax(), "stop"] += 0.01
    with pytest.raises(gm.DataError, match=r"at least 10 terminal events .* found 1,"):
        gm.read_events(rows, **codes, late_entry="restart", deaths_at_end="censor")
    events = gm.read_events(rows, **codes, late_entry="restart", deaths_at_end="censor", assume="common_study_end")
    assert events.n_terminal == 59
