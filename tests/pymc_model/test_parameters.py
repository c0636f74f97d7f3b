import numpy as np
import pymc as pm
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.helpers import allow_fit_warning, read_event_frame
from tests.pymc_model.helpers import (
    EVENTS,
    MODEL,
    build_mock_trace,
    compute_parameter_vector,
    jitter_initial_point,
)


def test_build_free_variables_match_prior_table(trial):
    model = gm.JointModel("z + x")
    pymc_model, table = model.build(trial), model.prior_table(trial)
    assert {variable.name for variable in pymc_model.free_RVs} == set(
        table.index.str.partition("[").get_level_values(0)
    )
    assert [variable.name for variable in pymc_model.observed_RVs] == ["events"]
    assert pymc_model.named_vars_to_dims["events"] == ("subject",)
    names = ["terminal_coef", "terminal_level", "loading", "frailty_scale"]
    draws = dict(
        zip(
            names, pm.draw([pymc_model[name] for name in names], 1500, random_seed=1, mode=UNCOMPILED_MODE), strict=True
        )
    )
    assert table.prior["terminal_coef[z]"] == "Normal(mu=0, sigma=2.5)"
    assert stats.kstest(draws["terminal_coef"][:, 0], stats.norm(0, 2.5).cdf).pvalue > 0.01
    assert stats.kstest(draws["loading"], stats.norm(0.65, 0.7).cdf).pvalue > 0.01
    assert stats.kstest(draws["frailty_scale"], stats.halfnorm(0, 1.5).cdf).pvalue > 0.01


def test_build_initial_point_is_mode_in_any_units(trial, fit):
    rows = trial.to_frame()
    events = read_event_frame(rows.assign(x=1e6 + 1000 * rows.x))
    pymc_model, resolved = fit.model.build(events), resolve_model(fit.model, events._data)
    start = compute_parameter_vector(pymc_model, resolved.design, pymc_model.initial_point())
    assert start[resolved.design.find_parameter_indices("loading")] == pytest.approx(
        fit._first_posterior.mode[resolved.design.find_parameter_indices("loading")], abs=1e-3
    )
    log_density = pymc_model.compile_logp(mode=UNCOMPILED_MODE)
    assert 0 < log_density(pymc_model.initial_point()) - log_density(jitter_initial_point(pymc_model, 1)) < 40
    remove_value_transforms(pymc_model)  # PyMC cannot copy a model that has an initval


def test_site_effects_have_specified_covariance_in_pymc_and_numpy():
    case = CASES["types and causes"]
    fixed = {"site_sd": 0.5, "site_sd[other]": 2, "site_correlation": 0.6}
    model = case.model.map_hazard_specs(
        lambda name, hazard_spec: hazard_spec.replace(formula="z + (1 | site)" if name != "rest" else "z")
    )
    model = model.replace(priors={key: gm.Prior("Fixed", value=value) for key, value in fixed.items()})
    events = case.setting.simulate(60, seed=1)
    pymc_model, resolved = model.build(events), resolve_model(model, events._data)
    variables = [pymc_model[f"site_effect[{event}]"] for event in ("hf", "other", "cardiac")]
    by_pymc = np.array(pm.draw(variables, 1000, random_seed=1, mode=UNCOMPILED_MODE)).reshape(3, -1)
    by_numpy = (
        prior_draws.sample_prior(resolved, 1000, np.random.default_rng(1))[:, resolved.design.sites.indices]
        .reshape(-1, 3)
        .T
    )
    given_hf = 0.6 * 0.6 + 0.6 * (1 - 0.6**2)  # from the partial correlation
    for effects in (by_pymc, by_numpy):
        assert effects.std(axis=1) == pytest.approx([0.5, 2, 0.5], rel=0.06)
        assert np.corrcoef(effects)[[0, 0, 1], [1, 2, 2]] == pytest.approx([0.6, 0.6, given_hf], abs=0.04)


def test_value_variable_names_match_random_variable_names(trial):
    """`pm.compute_log_likelihood` requires the names to match."""
    pymc_model = remove_value_transforms(
        gm.JointModel("z + x + (1 | site)").build(read_event_frame(trial.to_frame().eval("site = id % 9")))
    )
    assert [pymc_model.rvs_to_values[variable].name for variable in pymc_model.free_RVs] == [
        variable.name for variable in pymc_model.free_RVs
    ]


@allow_fit_warning
def test_element_prior_overrides_variable_for_its_group():
    model = MODEL.replace(priors={"terminal_coef[x]": gm.Prior("Fixed", value=0.25)})
    with pm.Model() as pymc_model:
        model.build(EVENTS, priors={"terminal_coef": pm.Normal("own", shape=2)})
    trace = build_mock_trace(pymc_model)
    coefficients = model.from_trace(EVENTS, trace).idata["posterior"]["terminal_coef"]
    assert coefficients.sel(terminal_term="x").values == pytest.approx(0.25)
    assert coefficients.sel(terminal_term="z").values == pytest.approx(trace["posterior"]["own"].values[..., 0])


@allow_fit_warning
def test_variable_must_replace_nested_prior_for_whole_group():
    model = MODEL.replace(priors={"terminal_coef": gm.Prior(sigma=gm.Prior("HalfNormal"))})
    with pm.Model() as pymc_model:
        model.build(EVENTS, priors={"terminal_coef": pm.Normal("own", shape=2)})
    assert "terminal_coef_sigma" not in model.from_trace(EVENTS, build_mock_trace(pymc_model)).idata["posterior"]
    with pm.Model(), pytest.raises(gm.ModelError, match="nested prior on the rest of its group"):
        model.build(EVENTS, priors={"terminal_coef[z]": pm.Normal("own")})
