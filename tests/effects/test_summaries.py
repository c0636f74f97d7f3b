"""Tables, bands and derived estimands."""

import numpy as np
import pytest

import gapmed_bayes as gm
from tests import oracle
from tests.cases import CASES, SUBJECT_COVARIATES
from tests.effects.helpers import build_fit_at_true_values
from tests.helpers import allow_fit_warning, fit_model


@pytest.mark.parametrize("name", ["model I", "gamma", "mixture", "correlated"])
def test_rate_association_matches_grid_integration(name):
    law = CASES[name].law
    nu, independent_frailty, weights = oracle.make_frailty_grid(law)
    fit = build_fit_at_true_values(name)
    average = fit.events.to_frame().drop_duplicates("id")[["z", "x"]].mean().to_dict()
    state = oracle.make_state(
        0.1, SUBJECT_COVARIATES.iloc[0].to_dict() | average, nu=nu, own=independent_frailty, count=[0], last=[0]
    )
    covariance = np.cov(law.gaps[0](state), law.deaths[0](state), aweights=weights, ddof=0)
    expected = [covariance[0, 1], covariance[0, 1] / (covariance[0, 0] * covariance[1, 1]) ** 0.5]
    assert fit.rate_association(time=0.1).estimate.tolist() == pytest.approx(expected, rel=1e-3)


def test_hazard_ratios_match_conditional_and_marginal_values():
    effects = build_fit_at_true_values("by class").effects("z", 0, 1, times=[1, 2])
    table, survival = effects.hazard_ratios(), effects.draws["survival"].values[0, 0]
    assert table[table.kind == "conditional"].estimate.tolist() == pytest.approx(np.exp([-0.6, -0.2, -0.5]))
    assert table[table.kind == "marginal"].estimate.iloc[0] == pytest.approx(
        np.log(survival[0, 1, 1]) / np.log(survival[0, 0, 0])
    )


@pytest.mark.parametrize("scale", ["survival", "rmst", "risk_ratio"])
def test_cox_overlay_matches_total_effect_when_cox_model_holds(scale):
    setting = CASES["no frailty"].setting.replace(values={"mediator_coef": 0})
    fit = fit_model(setting.model.with_terminal(mediator=None), setting.simulate(3000, seed=1), "ml")
    effects = fit.effects("z", 0, 1, times=[1, 2], scale=scale)
    line = effects.plot(cox=True).axes[2].lines[-1]
    assert "Cox" in line.get_label()
    assert np.asarray(line.get_ydata()) == pytest.approx(effects.summary().estimate[4:].to_numpy(), rel=0.03)


def test_per_sd_multipliers_use_true_frailty_sd():
    sd = CASES["gamma"].law.frailty.draw(1_000_000, np.random.default_rng(0)).std()
    table = build_fit_at_true_values("gamma").summary().estimate
    assert table.filter(like="multiplier").tolist() == pytest.approx(np.exp([sd, 0.8 * sd]), rel=0.005)


def test_effects_summary_has_documented_shape(effects):
    assert list(effects.summary()) == ["effect", "time", "estimate", "lower", "upper", "mc_error"]
    assert effects.draws["NIE"].sizes == {"chain": 4, "draw": 1000, "time": 3}
    assert effects.summary().estimate[:3].tolist() == pytest.approx(effects.draws["NDE"].mean(["chain", "draw"]).values)
    assert (effects.draws["NDE"] + effects.draws["NIE"]).values == pytest.approx(effects.draws["TE"].values)


def test_simultaneous_bands_cover_whole_curves(effects):
    def compute_coverage(bands):
        rows = effects.summary(bands=bands).query("effect == 'NDE'")
        return (
            ((effects.draws["NDE"] >= rows.lower.values) & (effects.draws["NDE"] <= rows.upper.values))
            .all("time")
            .mean()
        )

    assert compute_coverage("pointwise") < 0.94
    assert compute_coverage("simultaneous") == pytest.approx(0.95, abs=0.003)


@allow_fit_warning
def test_probability_positive_and_proportion_mediated_match_draws(effects, hfaction):
    draws = effects.draws.sel(time=1)
    assert effects.probability_positive().probability[3] == (draws["NIE"] > 0).mean()
    assert effects.proportion_mediated().estimate[0] == pytest.approx(np.median(draws["NIE"] / draws["TE"]))
    unstable = fit_model("trt_ab + age60", hfaction).effects("age60", 0, 1, times=[12]).proportion_mediated()
    assert unstable.estimate.isna().all()
    assert "unstable" in unstable.note[0]
    opposite_signs = gm.paper_setting("I").replace(values={"mediator_coef": -0.05}).effects("z", 0, 1, times=[1])
    assert "differ in sign" in opposite_signs.proportion_mediated().note[0]
