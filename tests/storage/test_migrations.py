import json
import warnings

import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.storage.migrations import add_format_4_entries
from tests.helpers import allow_fit_warning


def test_version_1_fit_keeps_loading_prior_in_refits(root):
    with warnings.catch_warnings(action="error"):  # none of its formulas was misread
        fit = gm.load_fit(root / "tests/reference/fit_v1.nc")
    pd.testing.assert_frame_equal(fit.model.prior_table(fit.events), fit.priors)


@allow_fit_warning
@pytest.mark.parametrize("name", ["conditions", "levels"])
def test_load_fit_preserves_meaning_of_misread_version_1_formulas(name, root, tmp_path):
    expected = json.loads((root / f"tests/reference/fit_v1_{name}.json").read_text())
    with pytest.warns(gm.FitWarning, match="this fit keeps that meaning"):
        migrated = gm.load_fit(root / f"tests/reference/fit_v1_{name}.nc")
    migrated.save(tmp_path / "again.nc")
    for fit in (migrated, gm.load_fit(tmp_path / "again.nc")):
        assert fit.model == migrated.model
        assert fit.summary().estimate.tolist() == pytest.approx(list(expected["parameters"].values()))
        assert fit.priors.prior.tolist() == list(expected["priors"].values())
        by_subject = fit.log_likelihood().mean(["chain", "draw"]).values
        assert by_subject == pytest.approx(expected["log_likelihood"], abs=1e-6)
        effects = fit.effects(**expected["request"]).summary()
        assert effects.estimate.tolist()[:3] == pytest.approx(expected["effects"][:3], abs=3e-3)


@allow_fit_warning
@pytest.mark.slow
def test_migrated_fit_supports_checks_refits_and_report(root, tmp_path):
    fit = gm.load_fit(root / "tests/reference/fit_v1_conditions.nc")
    assert fit.model.recurrent[""].by_class == "x"
    assert fit.model.priors["terminal_coef[I((a > 0) == 0)]"].family == "StudentT"
    effects = fit.effects("z", 0, 1, times=[1])
    checks = fit.check(effects)
    assert [check.name for check in checks if check.verdict == "skipped"] == []
    refits = effects.sensitivity("confounding", values=[0.5], progress=False)
    fit.report(tmp_path / "report.html", effects, checks=checks, sensitivity=[refits])


def test_format_4_entries_are_recovered_from_older_notes_and_description():
    notes = {
        "index events up to time 1 dropped, before subjects were dropped": 7,
        "recurrences within 2 days of death (separate)": 3,
        "terminal events at the last time, read as the end of the study": 12,
        "recurrences after the exit": 5,
    }
    data = add_format_4_entries({"data": {"notes": notes, "about": "HF-ACTION: a randomised trial"}})["data"]
    assert data["adjustments"] == {
        "index_event": (7, "up to time 1"),
        "ties": (3, "within 2 days of death"),
        "deaths_at_end": (12, ""),
    }
    assert "trt_ab" in data["randomised_columns"]
