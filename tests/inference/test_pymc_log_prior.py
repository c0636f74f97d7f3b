"""Priors that the compiled log posterior does not support, and that PyMC evaluates."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.cli.config import Analysis
from gapmed_bayes.diagnostics import information
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.likelihood.packing import drop_all_blocks, pack_likelihood_data
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES
from tests.helpers import allow_fit_warning, assert_same_effects, fit_model, read_event_frame

NESTED_PRIOR = gm.Prior("Normal", mu=0, sigma=gm.Prior("HalfNormal", sigma=gm.Prior("Gamma", alpha=8, beta=8)))
PRIORS = {
    "terminal_coef": NESTED_PRIOR,
    "loading": gm.Prior("TruncatedNormal", mu=0.5, sigma=0.7, lower=0),
    "frailty_scale": gm.Prior("LogNormal", mu=0, sigma=0.5),
    "recurrent_coef[z]": gm.Prior("Uniform", lower=-2, upper=-0.1),
    "recurrent_coef[x]": gm.Prior("StudentT", nu=4, mu=0, sigma=1),
    "mediator_coef": gm.Prior("HalfNormal", sigma=0.5),
}
MODEL = CASES["model I"].model.replace(priors=PRIORS)


@pytest.fixture(scope="module")
def events():
    return CASES["model I"].setting.simulate(300, seed=1)


@pytest.mark.slow
def test_pymc_priors_support_density_fit_checks_and_saving(events, tmp_path):
    """One test, since its steps share a compilation."""
    resolved = resolve_model(MODEL, events._data)
    log_posterior, rng = (
        build_log_posterior(resolved, pack_likelihood_data(resolved, events._data, 2)),
        np.random.default_rng(0),
    )
    prior_only, differences = log_posterior.with_packed(drop_all_blocks(log_posterior.packed)), []
    for position in rng.uniform(-0.6, 0.6, (3, log_posterior.size)):
        steps = 1e-5 * np.eye(log_posterior.size)
        slopes = [(log_posterior(position + h)[0] - log_posterior(position - h)[0]) / 2e-5 for h in steps]
        assert log_posterior(position)[1] == pytest.approx(slopes, rel=1e-3, abs=0.02)
        parameter_vector = log_posterior.to_parameter_vectors(position)
        assert log_posterior.to_position(parameter_vector) == pytest.approx(position)
        above, below = (
            log_posterior.to_parameter_vectors(position + steps),
            log_posterior.to_parameter_vectors(position - steps),
        )
        jacobian = (above - below)[:, 1:] / 2e-5  # entry 0 is the constant 0
        differences.append(
            prior_only(position)[0]
            - np.linalg.slogdet(jacobian)[1]
            - compute_scipy_log_prior(resolved, parameter_vector)
        )
    assert np.ptp(differences) < 1e-5

    fit = MODEL.fit(events, seed=1, progress=False)
    assert not fit.checks.failed
    assert (fit.idata.posterior["recurrent_coef"].sel(recurrent_term="z") < -0.1).all()
    assert (fit.idata.posterior["mediator_coef"] > 0).all()
    effects = fit.effects("z", 0, 1, times=[2])
    checks = fit.check(effects)
    assert [check.name for check in checks if check.verdict in ("fail", "skipped")] == []
    assert "terminal_coef_sigma_sigma" in set(checks["prior sensitivity"].table.prior)
    fit.save(tmp_path / "fit.nc")
    loaded = gm.load_fit(tmp_path / "fit.nc")
    assert loaded.model == fit.model
    assert loaded.idata.posterior["terminal_coef_sigma"].equals(fit.idata.posterior["terminal_coef_sigma"])
    laplace_summary = fit_model(MODEL, events, draws=500).summary()
    assert (abs(laplace_summary.estimate - fit.summary().estimate) < 0.3 * laplace_summary.sd).all()
    with pytest.raises(gm.ModelError, match="'ml' with a nested prior"):
        fit_model(MODEL, events, "ml")


def compute_scipy_log_prior(resolved, parameter_vector):
    parameters = dict(
        zip(map(str, resolved.priors.names), resolved.priors.to_prior_parameters(parameter_vector), strict=True)
    )
    scale, hyperscale = (
        resolved.extract_hyperparameters(parameter_vector)[name]
        for name in ("terminal_coef_sigma", "terminal_coef_sigma_sigma")
    )
    total = stats.gamma(8, scale=1 / 8).logpdf(hyperscale) + stats.halfnorm(0, hyperscale).logpdf(scale)
    total += stats.norm(0, scale).logpdf([parameters["terminal_coef[z]"], parameters["terminal_coef[x]"]]).sum()
    total += stats.norm(0.5, 0.7).logpdf(parameters["loading"]) + stats.lognorm(0.5).logpdf(parameters["frailty_scale"])
    total += stats.t(4).logpdf(parameters["recurrent_coef[x]"]) + stats.norm(0, 0.5).logpdf(
        parameters["mediator_coef[count]"]
    )
    for name, prior in zip(resolved.priors.names, resolved.priors.priors, strict=True):
        if name.group.endswith(("level", "step")):
            total += stats.norm(prior.arguments["mu"], prior.arguments["sigma"]).logpdf(parameters[str(name)])
    return total


def test_pymc_engine_matches_default_engine_effects():
    model, events = CASES["model II"].model.replace(frailty="gamma"), CASES["model II"].setting.simulate(300, seed=1)
    fits = [model.fit(events, seed=1, engine=engine, progress=False) for engine in ("auto", "pymc")]
    assert_same_effects(*(fit.effects("z", 0, 1, times=[1, 2]) for fit in fits))


def test_ml_ignores_lognormal_prior(events):
    model = CASES["model I"].model
    with_prior = model.replace(priors={"frailty_scale": gm.Prior("LogNormal", mu=0, sigma=0.5)})
    pd.testing.assert_series_equal(
        *(fit_model(candidate, events, "ml").summary().estimate for candidate in (model, with_prior)), atol=1e-3
    )


def test_normal_and_half_normal_priors_do_not_import_pytensor():
    script = (
        "import sys, gapmed_bayes as gm; priors = {'loading': gm.Prior('HalfNormal', sigma=1)};"
        "fit = gm.JointModel('trt', priors=priors).fit(gm.load_dataset('hfaction_cpx12'), draws=100, progress=False);"
        "print(float(fit.idata.posterior['loading'].min()) > 0, 'pytensor' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-W", "ignore", "-c", script], text=True) == "True False\n"


def test_analysis_file_parses_nested_priors():
    nested = {
        "family": "Normal",
        "mu": 0,
        "sigma": {"family": "HalfNormal", "sigma": {"family": "Gamma", "alpha": 8, "beta": 8}},
    }
    analysis = Analysis(
        data={"dataset": "hfaction"},
        model={"recurrent": "trt_ab", "priors": {"terminal_coef": nested}},
        effects={"exposure": "trt_ab", "reference": 0, "comparison": 1},
    )
    assert analysis.model.priors["terminal_coef"] == NESTED_PRIOR


@allow_fit_warning
@pytest.mark.slow
def test_near_equal_weights_preserve_posterior_sd_under_laplace_prior(events):
    """The mode is at the prior's non-differentiable point, and nearly equal weights must not change the SD."""
    model = CASES["model I"].model.replace(priors={"terminal_coef": gm.Prior("Laplace", mu=0, b=0.05)})
    weighted = read_event_frame(events.to_frame().assign(w=lambda rows: 1 + 1e-4 * rows.z), weights="w")
    # With under 400 draws per chain, NUTS runs once and does not retry.
    unweighted_draws, weighted_draws = (
        fit_model(model, source, "nuts", draws=399).idata["posterior"] for source in (events, weighted)
    )
    sds = [source["terminal_coef"].std(["chain", "draw"]).values for source in (unweighted_draws, weighted_draws)]
    assert sds[1] == pytest.approx(sds[0], rel=0.25)


def test_nested_prior_scale_is_nonzero_at_mode(events):
    prior = gm.Prior("TruncatedNormal", mu=0.5, sigma=gm.Prior("HalfNormal"), lower=0, upper=np.inf)
    fit = fit_model(CASES["model I"].model.replace(priors={"loading": prior}), events)
    assert 0.1 < fit._first_posterior.model.extract_hyperparameters(fit._first_posterior.mode)["loading_sigma"] < 3


@allow_fit_warning
@pytest.mark.parametrize(
    ("prior", "check", "expected_text"),
    [
        (gm.Prior("Uniform", lower=-1, upper=0), "prior sensitivity", "concentrates at a bound of the prior"),
        (
            gm.Prior("Cauchy", alpha=0.65, beta=0.05),
            "identification",
            "posterior precision of the frailty loading",
        ),
    ],
)
def test_checks_note_prior_that_dominates_loading(events, prior, check, expected_text):
    fit = fit_model(CASES["model I"].model.replace(priors={"loading": prior}), events, "nuts", draws=150)
    draws = fit.effects("z", 0, 1, times=[2])._effect_draws
    results = [
        information.check_identification(fit._first_posterior),
        information.check_prior_sensitivity(fit._first_posterior, draws),
    ]
    (result,) = (candidate for candidate in results if candidate.name == check)
    assert result.verdict == "note"
    assert expected_text in result.observation
