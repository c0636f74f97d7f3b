from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.inference.posterior import SPLIT_HMC
from gapmed_bayes.reporting.report import methods
from tests.helpers import fit_model, read_event_frame


@pytest.mark.parametrize("missing_count", [0, 4])
def test_methods_describe_reading_rules_after_dropping_subjects_and_saving(missing_count, trial, tmp_path):
    rows = trial.to_frame()
    index_events = rows.drop_duplicates("id").head(7).assign(stop=0.0, event="recurrence")
    ties = rows[rows.event == "death"].head(3).assign(event="recurrence")
    rows = pd.concat([index_events, ties, rows]).drop(columns="start")
    rows["x"] = np.where(rows.id < missing_count, np.nan, rows.x)
    events = read_event_frame(rows, start=None, index_event="drop", ties="terminal_only")
    fit_model(gm.paper_setting("I").model, events, missing="drop").save(tmp_path / "fit.nc")
    fit = gm.load_fit(tmp_path / "fit.nc")

    fit.report(tmp_path / "report.html", fit.effects("z", 0, 1, times=[1]), checks=fit.checks)

    text = (tmp_path / "report.html").read_text("utf-8")
    assert "We did not count 7 index events at time 0, which brought subjects in." in text
    assert "Any recurrence at the time of death (3 in all) was left out." in text
    assert ("We counted these before leaving out" in text) == bool(missing_count)


def test_methods_describe_each_history_term_with_its_constant(events, tmp_path):
    fit = fit_model(gm.JointModel("z", gm.Terminal("z", mediator="capped(3) + recent(0.5)")), events)

    fit.report(tmp_path / "report.html", fit.effects("z", 0, 1, times=[1]), checks=fit.checks)

    expected = "the number of earlier recurrences, up to 3 and whether the last recurrence was within 0.5 years."
    assert expected in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    ("sampler", "rounds", "expected"),
    [
        (SPLIT_HMC, 1, "in 4 chains of 1,000 draws."),
        (SPLIT_HMC, 3, "in 4 chains of 1,000 draws, thinned from runs up to 3 times as long."),
        ("NUTS", 2, "in 4 chains of 1,000 draws."),  # its earlier rounds are discarded
    ],
)
def test_methods_state_the_thinning_of_extended_chains(sampler, rounds, expected, fit):
    diagnostics = fit._first_posterior.diagnostics
    convergence = diagnostics.convergence.replace(sampler=sampler, rounds=rounds)
    posterior = replace(fit._first_posterior, diagnostics=diagnostics.replace(convergence=convergence))
    context = SimpleNamespace(first_posterior=posterior, posteriors=[posterior])
    assert methods.describe_computation(context).text.endswith(expected)
