"""Requests outside the support of the data, and covariates that the exposure affects."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.cli import main
from tests.effects.helpers import fit_count_model
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.public_data import load_dataset


@pytest.fixture(scope="module")
def dialysis_fit(rows):
    """Half of the unexposed are on dialysis, and none of the exposed."""
    return fit_count_model(
        "z + group", rows.assign(group=np.where((rows.z == 0) & (rows.id % 2 == 0), "dialysis", "no"))
    )


def add_marker(rows, change):
    """Split each subject's rows at times 0.05 and 0.5, and give them a marker with this change from entry."""
    rows = rows.drop(columns="start")
    exits = rows.groupby("id").tail(1)
    splits = [exits[exits.stop > time].assign(stop=time, event="censored") for time in (0.05, 0.5)]
    rows = pd.concat([rows, *splits]).sort_values(["id", "stop"], ignore_index=True)
    rows = rows.assign(
        start=rows.groupby("id").stop.shift(fill_value=0.0), visit=np.searchsorted([0.05, 0.5], rows.stop)
    )
    return rows.assign(marker=np.sin(rows.id) + change(rows))


@allow_fit_warning
@pytest.mark.parametrize(
    "target",
    [
        {"subset": {"group": "dialysis"}},
        {"at": {"group": "dialysis"}},
        {"population": pd.DataFrame({"group": ["dialysis"]})},
    ],
    ids=["subset", "at", "population"],
)
def test_group_missing_one_arm_requires_extrapolate(dialysis_fit, target):
    with pytest.raises(gm.ModelError, match=r"No subject has z = 1 and group = dialysis.*extrapolate=True"):
        dialysis_fit.effects("z", 0, 1, times=[1], **target)
    assert dialysis_fit.effects("z", 0, 1, times=[1], extrapolate=True, **target).summary().estimate.notna().all()


@allow_fit_warning
def test_overlap_check_counts_subjects_without_counterpart(dialysis_fit, effects, tmp_path):
    with pytest.warns(gm.FitWarning, match="Failed check, overlap"):
        overall = dialysis_fit.effects("z", 0, 1, times=[1])
    table = dialysis_fit._get_default_checks(overall)["overlap"].table.set_index("arm")
    assert table.lacking_overlap["z = 1"] == pytest.approx((dialysis_fit.events.covariates.group == "dialysis").mean())
    others = dialysis_fit.effects("z", 0, 1, times=[1], subset={"group": "no"})
    assert "overlap" not in " ".join([*others.warnings, *effects.warnings])
    mostly_dialysis = pd.DataFrame({"group": ["dialysis"] * 9 + ["no"]})
    assert "90% of the subjects" in dialysis_fit.effects("z", 0, 1, times=[1], population=mostly_dialysis).warnings[0]
    dialysis_fit.report(tmp_path / "report.html", overall, checks=dialysis_fit._get_default_checks(others))
    assert "Failed check, overlap" in (tmp_path / "report.html").read_text("utf-8")


def test_subset_of_the_exposed_is_supported(dialysis_fit):
    assert len(dialysis_fit.effects("z", 0, 1, times=[1], subset={"z": 1}).summary()) == 3


def test_value_unobserved_in_one_arm_requires_extrapolate(rows):
    fit = fit_count_model("z + age", rows.assign(age=50 + rows.id % 10 + 20 * (1 - rows.z) * (rows.id % 2)))
    with pytest.raises(gm.ModelError, match="z = 1 has age near"):
        fit.effects("z", 0, 1, times=[1], at={"age": 78})


def test_time_beyond_follow_up_of_one_arm_requires_extrapolate(rows):
    short = rows.query("z == 0 or start < 1")
    is_cut = (short.z == 1) & (short.stop > 1)
    fit = fit_count_model(
        "z", short.assign(stop=short.stop.mask(is_cut, 1), event=short.event.mask(is_cut, "censored"))
    )
    with pytest.raises(gm.ModelError, match=r"subjects with z = 1, which ends at 1\. Pass extrapolate"):
        fit.effects("z", 0, 1, times=[2])
    assert fit.effects("z", 0, 1).summary().time.max() <= 1.2


@allow_fit_warning
def test_arm_without_deaths_is_detected_before_fit(rows, tmp_path, capsys):
    rows = rows.assign(arm=rows.id % 3)
    rows = rows.assign(event=rows.event.mask((rows.arm == 2) & (rows.event == "death"), "censored"))
    rows.to_csv(tmp_path / "trial.csv", index=False)
    (tmp_path / "trial.toml").write_text("""
        data = { file = "trial.csv", id = "id", time = "stop", status = "event", recurrent = "recurrence", terminal = "death", censored = "censored" }
        model = { recurrent = "C(arm)" }
        effects = { exposure = "arm", reference = 0, comparison = 2 }
    """)  # noqa: E501
    assert main(["check", str(tmp_path / "trial.toml")]) == 2
    assert "133 subjects with arm = 2 have no terminal events" in capsys.readouterr().err
    assert "Merge" not in fit_count_model("C(arm)", rows).checks["events in every level"].sentence
    with pytest.raises(gm.ModelError, match="arm = 2 have no terminal events"):
        fit_count_model("arm", rows).effects("arm", 0, 2)


@allow_fit_warning
def test_interaction_cell_without_deaths_fails_its_check(rows):
    rows = rows.assign(sex=rows.id % 2)
    rows = rows.assign(event=rows.event.mask((rows.z * rows.sex == 1) & (rows.event == "death"), "censored"))
    assert not fit_count_model("z + sex", rows).checks["events in every level"].failed
    assert (
        "no death with z = 1 and sex = 1" in fit_count_model("z * sex", rows).checks["events in every level"].sentence
    )


@pytest.mark.parametrize(
    "change",
    [
        lambda rows: (rows.visit > 0) * (np.cos(rows.id) - rows.z),
        lambda rows: (rows.visit > 1) * rows.z * (rows.id % 2),
    ],
    ids=["early", "late in half"],
)
def test_effects_rejects_covariate_affected_by_exposure(rows, change):
    fit = fit_count_model("z + marker", add_marker(rows, change))
    with pytest.raises(gm.ModelError, match=r"exposure probably affects it.*external='marker'"):
        fit.effects("z", 0, 1, times=[1], carry_forward=True)
    assert len(fit.effects("z", 0, 1, times=[1], carry_forward=True, external="marker").summary()) == 3


def test_effects_accepts_covariate_with_same_trend_in_both_arms(rows):
    """The exposed live longer, so their marker's mean over follow-up is higher."""
    fit = fit_count_model("z + marker", add_marker(rows, lambda rows: rows.visit * (1 + 0.2 * np.cos(rows.id))))
    assert len(fit.effects("z", 0, 1, times=[1], carry_forward=True).summary()) == 3


def test_late_entry_requires_entry_time_in_every_hazard(rows):
    age = 50 + rows.id % 20
    events = read_event_frame(rows.assign(start=rows.start + age, stop=rows.stop + age, age=age), late_entry="restart")
    with pytest.raises(gm.ModelError, match=r"Add entry_time.* for death\."):
        fit_model(gm.JointModel("z + entry_time", "z"), events)
    with pytest.raises(gm.ModelError, match="entry_time"):
        gm.JointModel("z").build(events)
    assert fit_model(gm.JointModel("z + age", time_varying=False), events).events.n_subjects == 400


@allow_fit_warning
def test_dominant_weight_fails_its_check(rows):
    check = fit_count_model("z", rows.assign(w=np.where(rows.id == 0, 601, 1)), weights="w").checks["weights"]
    assert check.failed
    assert check.table.effective[0] == pytest.approx(1000**2 / (601**2 + 399))
    assert fit_count_model("z", rows.assign(w=1 + rows.id % 3), weights="w").checks["weights"].verdict == "pass"
    first_exposed = rows.query("z == 1").id.min()
    one_arm = rows.assign(w=np.where((rows.z == 0) | (rows.id == first_exposed), 1, 0.001))
    effects = fit_count_model("z", one_arm, weights="w").effects("z", 0, 1, times=[1])
    assert "Failed check, weights" in effects.warnings[0]


def test_default_times_are_round_with_enough_subjects_at_risk(laplace_fit, trial):
    times = laplace_fit.effects("z", 0, 1).draws.time.values
    assert times * 20 == pytest.approx(np.round(times * 20))
    assert (trial.to_frame().groupby("id").stop.max() >= times[-1]).mean() >= 0.1


@allow_fit_warning
def test_effects_rejects_covariate_that_changes_only_at_recurrences():
    fit = fit_model("chemo + C(charlson)", load_dataset("readmission"))
    with pytest.raises(gm.ModelError, match="'charlson' changes only at recurrences"):
        fit.effects("chemo", "NonTreated", "Treated", carry_forward=True)
