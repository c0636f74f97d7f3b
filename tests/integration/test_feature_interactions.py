"""Regression tests for bugs that random combinations of features revealed."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.diagnostics import computation, model_expansion, predictive, results
from gapmed_bayes.diagnostics.sensitivity import SensitivityRequest, build_variants
from gapmed_bayes.effects.summaries import compute_rate_association
from gapmed_bayes.model.cuts import choose_default_cuts, shift_to_midpoints
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.model.risk_intervals import build_episode_intervals
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.integration.combinations import CAUSES, TYPES, Combination

ROWS = Combination(0).simulate_base_rows()
POOLED_CODES = {"recurrent": TYPES, "terminal": CAUSES, "censored": "none", "index_event": "keep"}
EVENTS = read_event_frame(ROWS, **POOLED_CODES)
TYPED_EVENTS = read_event_frame(
    ROWS, **POOLED_CODES | {"recurrent": {name: name for name in TYPES}, "terminal": {name: name for name in CAUSES}}
)
FORMULAS_BY_TYPE = dict.fromkeys(TYPES, "z")
EPISODE_SETTING = gm.Setting(
    gm.JointModel(
        gm.Recurrent("z", classes=1, cuts=[]),
        gm.Terminal("z", cuts=[], mediator="count"),
        episode=gm.Episode("z", cuts=[]),
    ),
    {
        "recurrent_rate": 1 / 600,
        "recurrent_coef": -0.4,
        "episode_rate": 1.5,
        "episode_coef": 0.3,
        "terminal_rate": 1 / 2000,
        "terminal_coef": -0.2,
        "mediator_coef": 0.2,
        "frailty_variance": 0.5,
        "episode_delta": 0,
        "delta1": 0.8,
    },
    pd.DataFrame({"z": [0, 1]}),
    censoring=700,
)


def compute_prior_covariance(model, names, events=EVENTS):
    resolved_model = resolve_model(model, events._data)
    parameter_names = list(map(str, resolved_model.design.parameters))
    indices = [parameter_names.index(name) for name in names]
    matrix = resolved_model.priors.affine_transform[0][indices]
    return matrix @ matrix.T


def make_mediator_model(mediator, **options):
    return gm.JointModel("z", gm.Terminal("z", mediator=mediator, **options))


@pytest.mark.parametrize(
    ("model", "prefix", "sd"),
    [
        (gm.JointModel("site"), "terminal_coef[", 2.5),
        (make_mediator_model("aftermath(2):site"), "aftermath_coef[within 2:", 1.5),
    ],
)
def test_prior_variance_is_equal_for_all_level_contrasts(model, prefix, sd):
    covariance = compute_prior_covariance(model, [f"{prefix}site[T.{level}]]" for level in ("north", "south")])
    for first, second in combinations(np.array([[0, 0], [1, 0], [0, 1]]), 2):
        assert (first - second) @ covariance @ (first - second) == pytest.approx(sd**2)


@pytest.mark.parametrize("mediator", ["any:x + any", "at_least(1):x + any"])
def test_main_effect_prior_is_invariant_to_interaction_syntax(mediator):
    events = read_event_frame(ROWS.assign(x=60 + ROWS.x), **POOLED_CODES)
    interaction = mediator.partition(" ")[0]
    expected = compute_prior_covariance(
        make_mediator_model("any + any:x"), ["mediator_coef[any]", "mediator_coef[any:x]"], events
    )
    names = ["mediator_coef[any]", f"mediator_coef[{interaction}]"]
    assert compute_prior_covariance(make_mediator_model(mediator), names, events) == pytest.approx(expected)


def test_count_prior_with_bend_is_invariant_to_covariate_origin():
    model = make_mediator_model("count + count:x + bend(count, 1) + bend(count, 1):x")
    names = ["mediator_coef[count]", "mediator_coef[count:x]"]
    shifted_covariance = compute_prior_covariance(
        model, names, read_event_frame(ROWS.assign(x=60 + ROWS.x), **POOLED_CODES)
    )
    to_origin_60 = np.array([[1, 60], [0, 1]])
    assert to_origin_60 @ shifted_covariance @ to_origin_60.T == pytest.approx(compute_prior_covariance(model, names))


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_default_cuts_treat_rounding_differences_as_ties(dtype):
    start, gap = np.arange(100), np.repeat([1, 2, 3], [45, 40, 15])
    in_years = ((start + gap) / 12).astype(dtype) - (start / 12).astype(dtype)
    assert choose_default_cuts(in_years.astype(float), 2) == pytest.approx([1.5 / 12], rel=1e-4)


def test_cut_placement_treats_point_rounded_below_a_time_as_equal():
    assert shift_to_midpoints(np.array([3 - 1e-12]), np.array([1.0, 2, 3, 4])) == (3.5,)


def test_multitype_default_mediator_accepts_extra_terms_in_any_order():
    def list_parameters(mediator):
        return set(gm.JointModel(FORMULAS_BY_TYPE, gm.Terminal("z", mediator=mediator)).prior_table(TYPED_EVENTS).index)

    actual = list_parameters("aftermath + recent(2, hf) + count + bend(count)")
    assert actual == list_parameters("count + bend(count) + aftermath") | {"mediator_coef[recent(2, hf)]"}


def test_rate_association_includes_only_causes_sharing_the_frailty():
    deaths = {CAUSES[0]: "z", CAUSES[1]: gm.Terminal("z", association="none")}
    assert fit_model(gm.JointModel("z", deaths), TYPED_EVENTS).rate_association().terminal.tolist() == [CAUSES[0]] * 2


def test_rate_association_raises_when_loading_is_fixed_at_zero():
    fit = fit_model(gm.JointModel("z", priors={"loading": gm.Prior("Fixed", value=0)}), EVENTS)
    with pytest.raises(gm.ModelError, match="independent"):
        fit.rate_association()


def test_rate_association_is_unchanged_by_one_infinite_rate_draw():
    posterior = fit_model(gm.JointModel("z", frailty="gamma"), EVENTS)._first_posterior
    draws = np.tile(posterior.mode, (100, 1))
    expected = compute_rate_association(posterior, draws, 0, 0.95)
    draws[0, posterior.design.find_parameter_indices("loading")] = -50
    assert compute_rate_association(posterior, draws, 0, 0.95).equals(expected)


def test_advice_adds_a_curve_only_where_it_is_missing():
    deaths = {
        CAUSES[0]: "z",
        CAUSES[1]: gm.Terminal("z", mediator="count(hf) + aftermath(hf) + aftermath(`other stay`):z"),
    }
    model = gm.JointModel(FORMULAS_BY_TYPE, deaths)
    assert results.suggest_aftermath(model).startswith("Add aftermath(`other stay`) to the mediator of 'the rest',")
    assert results.suggest_bend(model).startswith("Add bend(count(hf)) + bend(count(`other stay`)) to the mediator of")


@allow_fit_warning
def test_advice_adds_interaction_only_for_cause_with_the_term(monkeypatch):
    monkeypatch.setattr(model_expansion, "FALSE_POSITIVE_RATE", np.inf)
    deaths = {CAUSES[0]: gm.Terminal("z", mediator=None), CAUSES[1]: gm.Terminal("z", mediator="any")}
    fit = fit_model(gm.JointModel("z", deaths), TYPED_EVENTS)
    actual = model_expansion.check_interactions(fit._first_posterior, "z")
    assert actual.advice == "Add any:z to the mediator of 'the rest'."


def test_advice_omits_classes_and_pieces_without_events():
    data = EVENTS._data
    single_recurrence_data = replace(
        data, recurrences=data.recurrences[np.diff(data.recurrences.subject, prepend=-1) > 0]
    )
    spec = resolve_model(gm.JointModel("z"), data).design.spec
    assert results.suggest_more_classes(spec, data).endswith("classes=4, cuts=None.")
    assert "finer baseline" in results.suggest_more_classes(spec, single_recurrence_data)
    coarse_data = replace(data, exit=np.where(data.exit > 12, 30.0, 12.0))
    assert results.suggest_finer_baseline(spec.with_terminal(cuts=[20]), coarse_data, "terminal").startswith("Report")


def test_advice_warns_of_priors_on_removed_parameters():
    model = make_mediator_model("count", association="interaction").replace(
        priors={"count_loading": gm.Prior(mu=0, sigma=1)}
    )
    assert results.suggest_simpler_frailty(model).startswith("Fit association='shared'. Drop any prior")


def test_advice_keeps_model_two_mediator_and_omits_absent_loading():
    def build_test_design(model):
        return resolve_model(model, EVENTS._data).design

    model_two = build_test_design(make_mediator_model("rate(1)", association="interaction"))
    assert computation._suggest_easier_integral(model_two) == "Fit association='shared'."
    no_association = build_test_design(make_mediator_model("count", association="none"))
    assert "loading" not in computation._suggest_multimodality_remedy(no_association, False)


@pytest.mark.parametrize(
    ("model", "column", "expected"),
    [
        (gm.JointModel(gm.Recurrent("z", strata="site"), "z"), "site", "Put site in the formula for 'death'."),
        (gm.JointModel("z + x"), "x", "Model x with a spline: put bs(x, df=4) in its place."),
        (gm.JointModel("z + bs(x, df=4)"), "x", "Add interactions of x with z."),
        (gm.JointModel("z * site"), "site", "Fit frailty='mixture'."),
    ],
)
def test_residual_advice_omits_terms_already_in_model(model, column, expected):
    assert predictive._choose_remedy(resolve_model(model, EVENTS._data).design, EVENTS._data, ROWS[column]) == expected


@allow_fit_warning
def test_likelihood_has_a_maximum_with_zero_length_episodes():
    rows = EPISODE_SETTING.simulate(500, seed=1).to_frame()
    daily_rows = rows.assign(stop=np.ceil(rows.stop), end=np.ceil(rows.end)).drop_duplicates(["id", "stop", "event"])
    assert (daily_rows.end == daily_rows.stop).sum() > daily_rows.end.count() / 2
    events = read_event_frame(daily_rows, start=None, end="end", ties="separate", overlaps="merge")
    fit = fit_model(EPISODE_SETTING.model.replace(episode="z"), events, draws=100)
    assert fit.model.episode.zero_length == 0.25
    actual = fit.summary().estimate[["episode_coef[z]", "episode_loading", "frailty_scale"]]
    assert actual.tolist() == pytest.approx([0.3, 0, 0.5**0.5], abs=0.15)

    constant_rate_fit = fit_model(
        EPISODE_SETTING.model.replace(episode=gm.Episode("1", cuts=[]), frailty="none"), events, "ml"
    )
    intervals = build_episode_intervals(events._data)
    time_at_risk = intervals.length.sum() + 0.25 * np.sum(intervals.has_event & (intervals.length == 0))
    rate = constant_rate_fit.summary().estimate["episode_rate[after 0]"]
    assert rate == pytest.approx(intervals.has_event.sum() / time_at_risk, rel=1e-4)


def test_effects_raise_when_covariate_changes_only_at_episode_ends():
    rows = EPISODE_SETTING.simulate(200, seed=1).to_frame()
    rows["start"] = rows.groupby("id").end.shift(fill_value=0)
    rows = rows.dropna(subset="start").assign(dose=lambda frame: frame.groupby("id").cumcount())
    rows = rows[rows.end.notna() | (rows.event != "recurrence")].drop(columns="end")
    fit = fit_model(gm.JointModel("z + dose", "z"), read_event_frame(rows, holes="episodes"))
    with pytest.raises(gm.ModelError, match="'dose' changes only at recurrences or their ends"):
        fit.effects("z", 0, 1, times=[300], carry_forward=True)


def test_effects_raise_when_population_lacks_entry_episode_state():
    setting = EPISODE_SETTING.replace(covariates=pd.DataFrame({"z": [0, 1] * 2, "entered_in_episode": [0, 0, 1, 1]}))
    fit, population = fit_model(EPISODE_SETTING.model, setting.simulate(200, seed=1)), pd.DataFrame({"z": [0]})
    with pytest.raises(gm.ModelError, match="say how the population starts"):
        fit.effects("z", 0, 1, times=[300], population=population)
    fit.effects("z", 0, 1, times=[300], population=population, at={"entered_in_episode": 0})


def test_baselines_and_rate_association_use_weighted_covariate_means():
    rows = ROWS.assign(weight=1 + 2 * (ROWS.x > 0))
    duplicated_rows = pd.concat([rows[rows.weight > copy].eval(f"id = id + {1000 * copy}") for copy in range(3)])
    death = gm.Terminal("z + x", cuts=[], mediator="count", by_period="x", periods=[7.5])
    model = gm.JointModel(gm.Recurrent("z + x", cuts=[]), death)
    weighted = fit_model(model, read_event_frame(rows, weights="weight", **POOLED_CODES), "ml")
    unweighted = fit_model(model, read_event_frame(duplicated_rows, **POOLED_CODES), "ml")
    actual, expected = (fit.baselines().summary().estimate.tolist() for fit in (weighted, unweighted))
    assert actual == pytest.approx(expected, rel=1e-3)
    actual, expected = (
        compute_rate_association(fit._first_posterior, fit._first_posterior.mode[None], 9, 0.95).estimate
        for fit in (weighted, unweighted)
    )
    assert actual.tolist() == pytest.approx(expected.tolist(), rel=1e-3)


def test_fit_keeps_separate_weights_for_each_imputed_data_set(tmp_path):
    imputed_events = [
        read_event_frame(ROWS.assign(weight=1 + 4 * is_upweighted), weights="weight", **POOLED_CODES)
        for is_upweighted in (ROWS.x > 0, ROWS.x < 0)
    ]
    fit = fit_model("z + x", imputed_events)
    fit.save(tmp_path / "fit.nc")
    expected = fit.effects("z", 0, 1, times=[12]).curves()
    actual = gm.load_fit(tmp_path / "fit.nc").effects("z", 0, 1, times=[12]).curves()
    pd.testing.assert_frame_equal(actual, expected)
    with pytest.raises(gm.DataError, match="Only some of the imputed data sets have weights"):
        fit_model("z + x", [imputed_events[0], EVENTS])


def test_fit_accepts_event_type_and_cause_with_same_name():
    names = {
        "recurrent": dict(zip(["cardiac", "other"], TYPES, strict=True)),
        "terminal": {name: name for name in CAUSES},
    }
    model = gm.JointModel(dict.fromkeys(names["recurrent"], "z"), dict.fromkeys(CAUSES, "z"))
    fit = fit_model(model, read_event_frame(ROWS, **POOLED_CODES | names))
    assert {"multiplier_per_sd[cardiac]", "multiplier_per_sd[death from cardiac]"} <= set(fit.summary().index)
    assert fit.baselines().summary().event.nunique() == 4


def test_one_piece_variant_drops_step_priors_except_for_splines():
    priors = dict.fromkeys(["recurrent_step", "terminal_step"], gm.Prior("Normal", sigma=0.3))
    model = gm.JointModel(gm.Recurrent("z", baseline="spline"), "z", priors=priors)
    variants = build_variants(model, SensitivityRequest(to="cuts"))
    assert list(variants["1 pieces"].priors) == ["recurrent_step"]
    assert variants["2 pieces"].priors == priors


@allow_fit_warning
def test_events_summary_labels_counts_made_before_dropping_subjects():
    events = read_event_frame(ROWS.assign(x=ROWS.x.where(ROWS.id < 30)), **POOLED_CODES)
    counts = fit_model("z + x", events, missing="drop").events.summary().value
    assert "subjects with no recurrence" not in counts
    assert counts["subjects with no recurrence, before subjects were dropped"] > counts["subjects"]


def test_effects_raise_for_cumulative_incidence_of_pooled_causes():
    with pytest.raises(gm.ModelError, match="the model pools"):
        fit_model("z", TYPED_EVENTS).effects("z", 0, 1, times=[12], scale="cumulative_incidence")
