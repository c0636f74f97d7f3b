"""Dropping subjects, and pooling imputed data sets."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.helpers import fit_model, read_event_frame


@pytest.mark.parametrize(("event", "message"), [("death", "no deaths"), ("recurrence", "no recurrences")])
def test_fit_rejects_data_without_events(trial, event, message):
    events = read_event_frame(trial.to_frame().replace({"event": {event: "censored"}}), start=None)
    with pytest.raises(gm.DataError, match=message):
        fit_model("z", events)


def test_dropped_subjects_are_counted_in_summary_fit_and_effects(trial):
    rows = trial.to_frame()
    fit = fit_model("z + x", read_event_frame(rows.assign(x=rows.x.mask(rows.id < 7))), missing="drop")
    pd.testing.assert_frame_equal(fit.summary(), fit_model("z + x", read_event_frame(rows[rows.id >= 7])).summary())
    assert fit.events.summary().value["subjects dropped for missing covariates"] == 7
    for result in (fit, fit.effects("z", 0, 1, times=[1])):
        assert "7 subjects dropped" in str(result)


def test_pooled_imputations_include_between_imputation_variance(trial):
    rows = trial.to_frame()
    imputations = [read_event_frame(rows), read_event_frame(rows.assign(x=rows.x.where(rows.id % 4 > 0, 1 - rows.x)))]
    pooled, separate_fits = (
        fit_model("z + x", imputations, draws=500),
        [fit_model("z + x", each, draws=500) for each in imputations],
    )
    means, sds = np.transpose([each.summary().loc["terminal_coef[x]", ["estimate", "sd"]] for each in separate_fits])
    assert pooled.summary().sd["terminal_coef[x]"] == pytest.approx((np.mean(sds**2) + means.var()) ** 0.5, rel=0.05)
    assert pooled.effects("z", 0, 1, times=[1]).draws.sizes["chain"] == 2
    with pytest.raises(gm.DataError, match="same subjects and events"):
        fit_model("z + x", [imputations[0], read_event_frame(rows[rows.id > 0])])
