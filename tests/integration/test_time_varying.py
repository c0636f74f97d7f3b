"""Tests of the default model's time-varying terms, on trials from `benchmarks/heart_failure.py`."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from benchmarks.heart_failure import compute_true_effects, simulate_trial
from benchmarks.time_varying_truths import TUNING
from gapmed_bayes.diagnostics import suites
from gapmed_bayes.diagnostics.sensitivity import SensitivityRequest, build_mechanism_variants, build_variants
from gapmed_bayes.diagnostics.total_effect import check_total_effect
from gapmed_bayes.model.terms.time_varying import GROUPS
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

SAMPLING = {"method": "nuts", "chains": 2, "draws": 150}
TIME_CONSTANT_MODEL = gm.JointModel("z + x", time_varying=False)


def list_groups(table):
    return set(table.index.str.partition("[").get_level_values(0)) & set(GROUPS)


@pytest.fixture(scope="module")
def default_fit(trial):
    return fit_model("z + x", trial, **SAMPLING)


@pytest.fixture(scope="module")
def delayed_trial():
    return simulate_trial(TUNING["delayed effect"], 4000, seed=1)


@pytest.fixture(scope="module")
def delayed_fit(delayed_trial):
    return fit_model("z + x", delayed_trial, **SAMPLING)


@allow_fit_warning
@pytest.mark.parametrize("name", ["decreasing trend", "increasing trend", "event dependence"])
def test_default_model_covers_true_nie_when_renewal_model_does_not(name):
    events = simulate_trial(TUNING[name], 3000, seed=1)
    expected = compute_true_effects(TUNING[name], [30], path_count=20_000)["NIE"].item()
    default, time_constant = (fit_model(model, events, **SAMPLING) for model in ("z + x", TIME_CONSTANT_MODEL))
    default_nie, time_constant_nie = (
        fit.effects("z", 0, 1, times=[30]).summary().iloc[1] for fit in (default, time_constant)
    )
    assert default_nie.lower < expected < default_nie.upper
    assert not time_constant_nie.lower < expected < time_constant_nie.upper
    assert time_constant.checks["trend in recurrences"].failed
    assert "time_varying=True" in time_constant.checks["trend in recurrences"].advice


@allow_fit_warning
def test_check_recommends_time_varying_terms_for_event_dependence():
    fit = fit_model(TIME_CONSTANT_MODEL, simulate_trial(TUNING["event dependence"], 1000, seed=1), "laplace", draws=100)
    checks = fit.check()
    assert "time_varying=True" in checks.next_step
    assert "association=" not in " ".join(check.advice for check in checks)


@allow_fit_warning
def test_predicted_rates_check_fails_only_without_trend_terms():
    events = simulate_trial(TUNING["decreasing trend"], 1000, seed=1)
    time_constant, default = (fit_model(model, events, **SAMPLING).check() for model in (TIME_CONSTANT_MODEL, "z + x"))
    assert time_constant["predicted recurrence rates"].failed
    assert set(time_constant["predicted recurrence rates"].table.panel) == {"gap 1", "gap 2 and later"}
    assert [check.name for check in default.failed if check.name != "sampling"] == []


@allow_fit_warning
def test_total_effect_check_fails_only_model_without_delayed_effect(delayed_trial, delayed_fit):
    time_constant_fit = fit_model(TIME_CONSTANT_MODEL, delayed_trial, **SAMPLING)
    for fit, verdict in ((time_constant_fit, "fail"), (delayed_fit, "pass")):
        effects = fit.effects("z", 0, 1, times=[12, 30])
        assert check_total_effect(fit._first_posterior, effects._effect_draws).verdict == verdict


def test_exposure_curves_recover_delayed_effect(delayed_fit):
    table = delayed_fit.exposure_curves().summary()
    death = table[table.history == "before any recurrence"]
    early, late = death[death["to"] < 10], death[death["from"] > 16]
    assert ((early.lower < 1) & (early.upper > 1)).all()
    assert ((late.lower < np.exp(-0.6)) & (np.exp(-0.6) < late.upper)).all()
    assert late.upper.iloc[0] < early.estimate.min()


def test_exposure_and_recurrence_curves_match_fitted_coefficients():
    case = CASES["changing exposure effects"]
    fit = fit_model(case.model, case.setting.simulate(1000, seed=1), "ml")
    values = fit.summary().estimate
    main, step = values["recurrent_coef[z]"], values["exposure_time_coef[recurrence, z, step at 1]"]
    later = values["exposure_history_coef[recurrence, z, later]"]
    table = fit.exposure_curves().summary().query("event == 'recurrence'")
    assert table[["history", "from"]].values.tolist() == [
        [history, t] for history in ("first event", "later events") for t in (0, 1)
    ]
    expected = [main + order * later + period * step for order in (-0.5, 0.5) for period in (-0.5, 0.5)]
    assert np.log(table.estimate).tolist() == pytest.approx(expected)

    slope, bend = values["dependence_coef[slope]"], values["dependence_coef[after 1]"]
    by_count = fit.recurrence_curves().summary().query("curve == 'count'")
    assert np.log(by_count.estimate).tolist() == pytest.approx([0, slope, 2 * slope + bend, 3 * slope + 2 * bend])


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (gm.JointModel("z + x"), set(GROUPS)),
        (gm.JointModel("z + x", gm.Terminal("z + x", mediator="count + bend(count) + aftermath + any")), set(GROUPS)),
        (gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"), time_varying=True), set(GROUPS)),
        (gm.JointModel("z + x", gm.Terminal("z + x", mediator="count")), set()),
        (TIME_CONSTANT_MODEL, set()),
        (gm.JointModel("1"), {"trend_coef", "dependence_coef"}),
        (gm.JointModel(gm.Recurrent("z", clock="total")), set(GROUPS) - {"trend_coef"}),
    ],
)
def test_prior_table_has_expected_time_varying_groups(model, expected, trial):
    assert list_groups(model.prior_table(trial)) == expected


def test_default_exposure_skips_numeric_factor_with_many_levels(trial):
    rows = trial.to_frame()
    table = gm.JointModel("C(site) + z").prior_table(read_event_frame(rows.assign(site=rows.id.astype(int) % 30)))
    assert table.filter(like="exposure_", axis=0).index.str.contains(", z, ").all()


@allow_fit_warning
def test_to_setting_refits_for_another_exposure(trial):
    fit = fit_model("x + z", trial, "ml")
    with pytest.warns(gm.FitWarning, match=r"to_setting\(exposure='z'\)"):
        fit.to_setting().effects("z", 0, 1, times=[0.2])
    expected = fit_model(gm.JointModel("x + z", exposure="z"), trial, "ml").to_setting()
    assert fit.to_setting(exposure="z").values == expected.values


def test_nde_is_zero_when_terminal_formula_omits_exposure(trial):
    effects = fit_model(gm.JointModel("z + x", "x"), trial).effects("z", 0, 1, times=[1])
    assert np.abs(effects.draws.NDE).max() < 1e-12


@allow_fit_warning
@pytest.mark.slow
def test_effects_refit_once_and_warn_for_another_exposure(trial, monkeypatch):
    monkeypatch.setattr(suites, "_REPLICA_COUNT", 39)  # the checks must be equal for any number of replicas
    fit = fit_model("x + z", trial, **SAMPLING)
    with pytest.warns(gm.FitWarning) as caught:
        effects = fit.effects("z", 0, 1, times=[1])
    assert any("refitted with exposure='z'" in str(warning.message) for warning in caught)
    assert "refitted with exposure='z'" in " ".join(effects.warnings)
    fit_with_exposure = fit_model(gm.JointModel("x + z", exposure="z"), trial, **SAMPLING)
    expected = fit_with_exposure.effects("z", 0, 1, times=[1])
    pd.testing.assert_frame_equal(effects.summary(), expected.summary())

    reversed_effects = fit.effects("z", 1, 0, times=[1])
    assert reversed_effects._posteriors is effects._posteriors
    assert len(effects.contrast(reversed_effects).summary()) == 3
    assert str(fit.check(effects)) == str(fit_with_exposure.check(expected))
    with pytest.raises(gm.ModelError, match="each has its own fit"):
        effects.contrast(fit.effects("x", 0.2, 0.8, times=[1]))


def test_exposure_curves_are_invariant_to_level_order(trial):
    rows = trial.to_frame()
    arm = np.where(rows.z == 0, "a", np.where(rows.id.astype(int) % 2, "b", "c"))
    ratios = []
    for levels in ("abc", "cab"):
        fit = fit_model("arm + x", read_event_frame(rows.assign(arm=pd.Categorical(arm, list(levels)))), "ml")
        ratios.append(fit.exposure_curves("arm", "a", "b").summary().estimate.tolist())
    assert ratios[0] == pytest.approx(ratios[1], rel=1e-3)


def test_exposure_curves_are_invariant_to_exposure_unit_and_origin(trial):
    rows = trial.to_frame()
    unscaled, scaled = (
        fit_model("x + z", read_event_frame(rows.assign(x=x)), "ml") for x in (rows.x, 50 + 10 * rows.x)
    )
    expected = unscaled.exposure_curves("x", 0.2, 0.8).summary().estimate.tolist()
    assert scaled.exposure_curves("x", 52, 58).summary().estimate.tolist() == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("model", [gm.JointModel("z + x"), gm.paper_setting("I").model], ids=["default", "paper"])
def test_mediator_variants_preserve_time_varying_terms(model):
    specs = [
        *build_variants(model, SensitivityRequest(to="mediator")).values(),
        *build_mechanism_variants(model).values(),
    ]
    assert {spec.has_time_varying_terms for spec in specs} == {model.has_time_varying_terms}


@allow_fit_warning
def test_setting_defaults_time_varying_coefficients_to_zero(default_fit):
    setting = default_fit.to_setting()
    time_constant_values = {name: value for name, value in setting.values.items() if name not in GROUPS}
    implicit = gm.Setting(setting.model, time_constant_values, setting.covariates, 3)
    time_constant = gm.Setting(setting.model.replace(time_varying=False), time_constant_values, setting.covariates, 3)
    actual, expected = (
        variant.effects("z", 0, 1, times=[2]).summary().estimate.tolist() for variant in (implicit, time_constant)
    )
    assert set(GROUPS) <= set(setting.values)
    assert actual == pytest.approx(expected, abs=3e-4)


@pytest.mark.parametrize("version", [2, 3])
def test_load_fit_adds_no_time_varying_terms_to_older_fit(version, root):
    fit = gm.load_fit(root / f"tests/reference/fit_v{version}.nc")
    request = json.loads((root / f"tests/reference/fit_v{version}.json").read_text())["request"]
    with warnings.catch_warnings(action="ignore"):
        effects = fit.effects(**request)
    assert effects._posteriors is fit._posteriors
    assert list_groups(fit.model.prior_table(fit.events)) == set()
    assert not fit._first_posterior.model.user_spec.has_time_varying_terms


@allow_fit_warning
def test_report_includes_curves_and_model_free_total(default_fit, tmp_path):
    effects = default_fit.effects("z", 0, 1, times=[1])
    default_fit.report(tmp_path / "report.html", effects, checks=default_fit.checks, randomised=True)
    page = (tmp_path / "report.html").read_text("utf-8")
    total = effects.model_free_total(randomised=True).iloc[0]
    assert f"{100 * total.estimate:.1f} ({100 * total.lower:.1f} to {100 * total.upper:.1f})" in page
    assert "hazard ratios over follow-up" in page
    assert "could change in steps over time" in page


@pytest.mark.parametrize(
    ("build_model", "message"),
    [
        (lambda: gm.JointModel("z + x", exposure="w"), "exposure is in no formula"),
        (lambda: gm.JointModel(gm.Recurrent("z", count_knots=[1.5])), "count_knots"),
        (lambda: gm.JointModel(gm.Recurrent("z", trend_knots=[2, 1])), "trend_knots.*increasing"),
        (lambda: gm.JointModel(gm.Recurrent("z", count_knots=[1000])), "limit on recurrences in a count knot"),
    ],
)
def test_invalid_time_varying_options_raise_model_error(build_model, message, trial):
    with pytest.raises(gm.ModelError, match=message):
        build_model().prior_table(trial)
