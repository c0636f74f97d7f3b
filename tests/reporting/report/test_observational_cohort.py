"""The report's statements on a cohort with events before entry, simultaneous events and a missing covariate."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.api import reporting
from gapmed_bayes.diagnostics.influence import check_influence
from gapmed_bayes.diagnostics.total_effect import check_total_effect
from gapmed_bayes.reporting.report import formula_terms, methods, model, outline, results
from gapmed_bayes.reporting.report.document import Paragraph, Table
from tests.helpers import allow_fit_warning, fit_model

pytestmark = allow_fit_warning

LABELS = {"recurrence": "admission", "z": {"label": "diabetes", 0: "no diabetes", 1: "diabetes"}}


@pytest.fixture(scope="module")
def subjects(trial):
    exits = trial.to_frame().drop_duplicates("id", keep="last").reset_index(drop=True)
    table = exits[["id", "z"]].assign(exit=365.25 * exits.stop, died=(exits.event == "death").astype(int))
    bmi = np.random.default_rng(1).normal(27, 4, len(table))
    return table.assign(age=40 + 40 * exits.x, bmi=np.where(table.index < 40, np.nan, bmi))


@pytest.fixture(scope="module")
def cohort(trial, subjects):
    rows = trial.to_frame().query("event == 'recurrence'")
    admissions = pd.DataFrame({"id": rows.id, "day": 365.25 * rows.stop, "code": "admission"})
    earlier = pd.DataFrame({"id": subjects.id[:9], "day": -30.0, "code": "admission"})
    other = earlier.head(5).assign(code="asthma")
    listed = pd.concat([admissions, admissions.head(2), earlier, earlier.head(3), other], ignore_index=True)
    columns = {"id": "id", "time": "day", "exit": "exit", "terminal": "died", "status": "code"}
    options = {"other_events": "drop", "simultaneous": "merge", "late_entry": "restart", "duplicates": "keep"}
    return gm.read_events(
        listed, subjects=subjects, recurrent="admission", time_unit="days", labels=LABELS, **columns, **options
    )


def build_context(cohort, recurrent, terminal, **options):
    fit = fit_model(gm.JointModel(recurrent, terminal, time_varying=False), cohort, draws=25, **options)
    return reporting.build_report_context([fit.effects("z", 0, 1, times=[365])], fit.checks, "", False)


@pytest.fixture(scope="module")
def context(cohort):
    terminal = gm.Terminal("z * I(age >= 60) + bmi", mediator="count")
    return build_context(cohort, "z * age", terminal, missing="impute", imputations=2)


def join_paragraphs(blocks):
    return " ".join(block.text for block in blocks if isinstance(block, Paragraph))


def list_rows(blocks):
    return [row for block in blocks if isinstance(block, Table) for row in block.rows]


def test_methods_describe_prior_merged_and_other_events(context):
    text = join_paragraphs(methods.build_methods_section(context))
    assert "We did not count admissions that began before entry (9 in all)." in text
    assert "number of admissions before entry was not a covariate in any hazard." in text
    assert "simultaneous admissions as one, which removed 2 from follow-up." in text
    assert "the other events in the records (5 in all)" in text
    assert "The hazard of admissions was" in text
    assert "with an indicator of age ≥ 60 and the interaction of diabetes with age ≥ 60." in text
    assert "own entry" not in text
    assert not any("Left out" in note for note in context.effects.notes)


def test_report_describes_adjustment_and_mediator_interaction(cohort):
    terminal = gm.Terminal("z + prior_recurrences", mediator="count + count:z")
    context = build_context(cohort, "C(z) * age", terminal)
    assert methods.describe_prior_recurrences(context).endswith("was adjusted for in the hazard of death.")
    conditions = formula_terms.describe_coefficient_conditions(context)
    assert conditions["mediator_coef[count]"] == conditions["recurrent_coef[age]"] == ", given no diabetes"
    assert conditions["terminal_coef[z]"] == ", given number of admissions = 0"


def test_data_tables_give_rates_in_years_and_counts_in_follow_up(context, subjects):
    totals = {row[0]: row[-1] for row in list_rows(results.build_data_section(context))}
    expected_rate = 100 * subjects.died.sum() / (subjects.exit.sum() / 365.25)
    assert float(totals["Deaths per 100 person-years"]) == pytest.approx(expected_rate, rel=0.02)
    assert totals["Bmi missing"] == "40 (10.0%)"
    assert totals["Admissions in follow-up merged with another at the same time"] == "2"
    assert totals["Admissions before entry merged with another at the same time"] == "3"
    assert "Subjects with no admission after entry" in totals


def test_main_effects_state_the_value_of_the_interacting_term(context):
    terms = {tuple(row[:2]) for row in list_rows(model.build_model_section(context))}
    assert terms >= {
        ("Admission", "diabetes, given age = 0"),
        ("Admission", "age, given no diabetes"),
        ("Death", "diabetes, given age < 60"),
        ("Death", "age ≥ 60, given no diabetes"),
        ("Death", "diabetes × age ≥ 60"),
        ("Death", "bmi"),
    }


def test_report_states_observed_exposure_and_imputed_data_sets(context):
    exposure_row = list_rows(outline.build_estimand_section(context))[0]
    assert exposure_row == ["Exposure", "Diabetes against no diabetes, as recorded at entry."]
    assert "for each of 2 imputed data sets" in join_paragraphs(model.build_versions_section(context))


def test_passed_checks_state_their_criteria(context):
    total_effect = check_total_effect(context.first_posterior, context.effects).observation
    assert "no difference beyond chance was detected" in total_effect
    assert "only the first imputed data set" in total_effect
    assert (
        "1 posterior SD times the square root" in check_influence(context.first_posterior, context.effects).observation
    )
