"""Natural and controlled effects, their scales and their decompositions."""

import math
from dataclasses import replace
from itertools import permutations
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.effects.effect_draws import sample_model_mixture
from gapmed_bayes.effects.estimands import split_nie
from gapmed_bayes.simulation.processes import list_process_subsets
from tests import oracle
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.effects.helpers import (
    ORACLE_COVARIATES,
    TIMES,
    assert_mean,
)
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

TRUE_EFFECTS = pd.read_csv(Path(__file__).parents[1] / "reference/true_effects.csv", index_col=[0, 1]).iloc[:, :3]


def estimate_with_coding(formula, events, contrast):
    # With time-varying terms these draws would be resampled, and so differ by more. Those terms have their own tests.
    fit = fit_model(gm.JointModel(formula, time_varying=False), events, draws=500)
    return fit.effects(*contrast, times=[2]).summary().estimate.tolist()


@pytest.fixture(scope="module")
def original_estimates(trial):
    return estimate_with_coding("z * x", trial, ("z", 0, 1))


@pytest.mark.parametrize("name", ["I", "II", "III", "IV", "V"])
def test_paper_settings_match_reference_effects(name):
    expected, setting = TRUE_EFFECTS.loc["II" if name == "IV" else name], gm.paper_setting(name)
    pairs = {"pure_direct": ["nde_pure", "nie_total"], "total_direct": ["nde_total", "nie_pure"]}
    expected_effects = {key: expected.loc[rows].to_numpy() for key, rows in pairs.items()}
    expected_effects["average"] = (expected_effects["pure_direct"] + expected_effects["total_direct"]) / 2
    for decomposition, components in expected_effects.items():
        effects = setting.effects("z", 0, 1, times=[1, 2, 3], decomposition=decomposition)
        assert effects.summary().estimate.to_numpy().reshape(3, 3) == pytest.approx(
            np.r_[components, [components.sum(0)]], abs=5e-4
        )
    for a, b in np.ndindex(2, 2):
        curve = effects.draws["survival"].sel(recurrent_exposure=a, terminal_exposure=b).values.ravel()
        assert curve == pytest.approx(expected.loc[f"S_m{a}_d{b}"].to_numpy(), abs=5e-4)


def test_nie_splits_by_shapley_values_and_causes_sum_to_one():
    case, rng = CASES["types and causes"], np.random.default_rng(3)
    histories = {
        assignment: oracle.simulate_histories(case.law, ORACLE_COVARIATES, assignment, 1, 2, rng)
        for assignment in np.ndindex(2, 2)
    }
    alive = {assignment: (history.death > 2) * 1.0 for assignment, history in histories.items()}
    table = case.setting.effects("z", 0, 1, times=[2]).summary().set_index(["effect", "via"]).estimate
    assert_mean(table["NIE", "hf"], (alive[1, 0] - alive[0, 0] + alive[1, 1] - alive[0, 1]) / 2)
    assert table["NIE", "hf"] + table["NIE", "other"] == pytest.approx(table["NIE", "all"])
    effects = case.setting.effects("z", 0, 1, times=[2], scale="cumulative_incidence")
    assert_mean(
        effects.draws["cumulative_incidence"].values[0, 0, 0, 0, 1], histories[0, 0].cause == np.arange(2)[:, None]
    )
    assert set(effects.summary().cause) == {"cardiac", "rest"}
    draws = (
        fit_model(case.model, case.setting.simulate(300, seed=1))
        .effects("z", 0, 1, times=TIMES, scale="cumulative_incidence")
        .draws
    )
    assert (draws["cumulative_incidence"].sum("cause") + draws["survival"]).values == pytest.approx(1)


def test_controlled_direct_effect_matches_closed_form():
    table = CASES["no frailty"].setting.effects("z", 0, 1, times=[2], at={"x": 0.5}).controlled_direct()
    assert table.estimate[0] == pytest.approx(np.exp(-0.6 * np.exp(-0.3)) - np.exp(-0.6 * np.exp(0.2)))


def test_risk_ratio_estimates_multiply_and_invert():
    fit = fit_model(CASES["model I"].model, CASES["model I"].setting.simulate(40, seed=1))
    forward, reverse = (fit.effects("z", *arms, times=[1], scale="risk_ratio") for arms in ((0, 1), (1, 0)))
    nde, nie, te = forward.summary().estimate
    assert nde * nie == pytest.approx(te)
    assert te * reverse.summary().estimate[2] == pytest.approx(1, abs=0.005)
    assert "That is the product of" in " ".join(str(forward).split())


def test_average_risk_ratios_match_counterfactual_risks():
    effects = CASES["model I"].setting.effects("z", 0, 1, times=[0, 1], scale="risk_ratio", decomposition="average")
    risk = 1 - effects.draws["survival"].values[0, 0, 1]
    nde, nie, te = effects.summary().query("time == 1").estimate
    assert nde == pytest.approx((risk[0, 1] / risk[0, 0] * risk[1, 1] / risk[1, 0]) ** 0.5)
    assert nde * nie == pytest.approx(te) == risk[1, 1] / risk[0, 0]
    assert "Values above 1 indicate an increase under z = 1" in str(effects)


@allow_fit_warning
@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("coarse_true_effects")
def test_fit_recovers_true_effects(name):
    case = CASES[name]
    fit = fit_model(case.model, case.setting.simulate(1500, seed=4))
    draws = fit.effects(
        "z", 0, 1, times=[2], carry_forward=True, population=SUBJECT_COVARIATES.assign(w=SUBJECT_COVARIATES.w0)
    ).draws
    truth = case.setting.effects(
        "z", 0, 1, times=[2], population=SUBJECT_COVARIATES.assign(w=SUBJECT_COVARIATES.w0)
    ).draws
    for effect in ("NDE", "NIE"):
        assert abs(draws[effect].mean() - truth[effect].item()) < 3.5 * draws[effect].std()


def test_sample_model_mixture_selects_whole_draws(effects, fit):
    other = fit.effects("z", 1, 0, times=[1, 2, 3])._effect_draws
    other = replace(other, draws=other.draws.assign_coords(effects.draws.coords))
    mixed = sample_model_mixture([effects._effect_draws, other], np.array([0.25, 0.75]), seed=1).draws["NDE"]
    first = (mixed == effects.draws["NDE"]).all("time")
    assert first.mean() == 0.25
    assert (first | (mixed == other.draws["NDE"]).all("time")).all()


@allow_fit_warning
@pytest.mark.parametrize(
    "model", [gm.JointModel("x", "z + x"), gm.JointModel("z + x", gm.Terminal("z + x", mediator=None))]
)
def test_nie_is_exactly_zero_without_mediating_path(model, trial):
    effects = fit_model(model, trial).effects("z", 0, 1, times=[1, 3])
    assert (effects.draws["NIE"] == 0).all()
    assert (effects.draws["NDE"].sel(time=1) > 0).all()


@pytest.mark.parametrize(
    ("recode", "formula", "contrast"),
    [
        (lambda rows: {"z": rows.z.map({0: "usual care", 1: "drug"})}, "z * x", ("z", "usual care", "drug")),
        (lambda rows: {"z": rows.z == 1}, "z * x", ("z", False, True)),
        (lambda rows: {"trial arm": rows.z, "x.1": rows.x}, "trial arm * x.1", ("trial arm", 0, 1)),
        (lambda rows: {"x": rows.x * 1000}, "C(z) * x", ("z", 0, 1)),
        (lambda rows: {"x": rows.x + 1e6}, "z * x", ("z", 0, 1)),
        (lambda rows: {"x": np.exp(rows.x)}, "z * log(x)", ("z", 0, 1)),
    ],
)
def test_effects_are_invariant_to_covariate_coding(trial, original_estimates, recode, formula, contrast):
    rows = trial.to_frame()
    actual = estimate_with_coding(formula, read_event_frame(rows.assign(**recode(rows))), contrast)
    assert actual == pytest.approx(original_estimates, abs=5e-4)


@allow_fit_warning
def test_effects_grow_with_contrast_of_continuous_exposure(laplace_fit):
    small, large = (
        laplace_fit.effects("x", 0.2, comparison, times=[1]).summary().estimate[2] for comparison in (0.4, 0.9)
    )
    assert large < small < 0


@pytest.mark.parametrize("log_ratios", [[-0.3, -0.25, -0.2, -0.1, -0.05, 0], [-0.5, 0.4, -0.2, 0.1, -0.3]])
def test_shares_of_many_processes_are_close_to_the_average_over_all_orders(log_ratios):
    def compute_survival(processes):
        return np.exp(-0.7 * np.exp(sum(log_ratios[r] for r in processes)))

    count = len(log_ratios)
    expected = np.zeros(count)
    for order in permutations(range(count)):
        expected[list(order)] += np.diff([compute_survival(order[:size]) for size in range(count + 1)])
    expected /= math.factorial(count)
    survival = [
        compute_survival([r for r in range(count) if subset >> r & 1]) for subset in list_process_subsets(count)
    ]
    y = np.repeat([*survival, 1.0], 2).reshape(-1, 2, 1)
    shares = np.ravel(split_nie(y, 1.0, count))
    assert shares == pytest.approx(expected, rel=0.02, abs=1e-12)
    assert shares.sum() == pytest.approx(expected.sum())
