"""Tests of site random intercepts, `(1 | site)`."""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood, evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.parameter_transforms import from_named_parameters, to_named_parameters
from gapmed_bayes.model.resolved_model import resolve_model
from tests.cases import CASES, make_recurrent, make_terminal
from tests.helpers import compute_numerical_gradient, fit_model, read_event_frame

SITE_COUNT = 24
SUBJECT_COVARIATES = pd.DataFrame(
    {"centre": np.arange(20 * SITE_COUNT) % SITE_COUNT, "x": np.random.default_rng(0).random(20 * SITE_COUNT)}
)
MODEL = gm.JointModel(make_recurrent("z + x + (1 | centre)"), make_terminal("(1|centre) + z + x"))
SETTING = CASES["model I"].setting.replace(
    model=MODEL,
    covariates=SUBJECT_COVARIATES.assign(z=SUBJECT_COVARIATES.centre % 2),
    values={"site_sd": 0.6, "site_correlation": 0.5},
)


def test_site_effect_equals_offset_of_log_hazards():
    data = SETTING.simulate(200, seed=1)._data
    model, base_model = resolve_model(MODEL, data), resolve_model(CASES["model I"].model, data)
    design = model.design
    true_parameters = to_named_parameters(SETTING.design, SETTING.vector)
    parameter_vector = prior_draws.sample_prior(model, 1, np.random.default_rng(1))[0]
    parameter_vector[: len(design.parameters)] = from_named_parameters(design, true_parameters)
    named = to_named_parameters(design, parameter_vector)
    table = pack_likelihood_data(model, data, quadrature_level=3)
    base_table = pack_likelihood_data(base_model, data, quadrature_level=3)
    actual = compute_pointwise_log_likelihood(parameter_vector, table)

    site_offsets = parameter_vector[design.sites.indices]
    for level, (recurrent_offset, terminal_offset) in zip(design.sites.levels, site_offsets, strict=True):
        shifted_rates = {
            "recurrent_log_rate": named["recurrent_log_rate"] + recurrent_offset,
            "terminal_log_rate": named["terminal_log_rate"] + terminal_offset,
        }
        shifted_vector = from_named_parameters(base_model.design, named | shifted_rates)
        expected = compute_pointwise_log_likelihood(shifted_vector, base_table)
        in_site = data.covariates.constant.centre.to_numpy() == level
        assert actual[in_site] == pytest.approx(expected[in_site])

    gradient = evaluate_likelihood(parameter_vector, table).gradient
    assert gradient[1:] == pytest.approx(compute_numerical_gradient(parameter_vector, table), abs=2e-3)


@pytest.mark.slow
def test_site_model_fits_predicts_and_reports_cluster_randomised_trial(tmp_path):
    """The steps are in one test because they share a compilation."""
    events = SETTING.simulate(480, seed=2)
    fit, fit_without_sites = (model.fit(events, seed=1, progress=False) for model in (MODEL, CASES["model I"].model))
    assert not fit.checks.failed
    site_sd = fit.summary().loc["site_sd[recurrence]"]
    assert site_sd.lower < 0.6 < site_sd.upper
    assert fit.summary().sd["recurrent_coef[z]"] > 1.8 * fit_without_sites.summary().sd["recurrent_coef[z]"]

    site_effects = fit.site_effects().summary()
    table = site_effects.query("event == 'recurrence'").set_index("site")
    rows = events.to_frame()
    assert table.events.tolist() == (rows.event == "recurrence").groupby(rows.centre).sum().tolist()
    crude_rates = table.events / (rows.stop - rows.start).groupby(rows.centre).sum()
    assert np.corrcoef(np.log(crude_rates[::2]), np.log(table.estimate[::2]))[0, 1] > 0.8

    def compute_survival(**options):
        return fit.effects("z", 0, 1, times=[1], **options).draws.survival.isel(time=0)[..., 0, 0].values.ravel()

    death_effects = site_effects.query("event == 'death'").set_index("site")
    highest_risk_site = int(death_effects.estimate.idxmax())
    known_site_draws, new_site_draws = (
        compute_survival(population=pd.DataFrame({"centre": [site], "x": 0.5})) for site in (highest_risk_site, 999)
    )
    assert known_site_draws.mean() == pytest.approx(
        compute_survival(at={"centre": highest_risk_site, "x": 0.5}).mean(), abs=0.005
    )
    assert known_site_draws.mean() < new_site_draws.mean() - 0.05
    assert new_site_draws.std() > 2 * compute_survival().std()
    with pytest.raises(gm.ModelError, match="Unknown level 999"):
        compute_survival(at={"centre": 999})

    history = pd.DataFrame(
        {"id": [1, 2], "stop": 0.1, "event": "censored", "z": 0, "x": 0.5, "centre": [highest_risk_site, 999]}
    )
    highest_risk_survival, new_site_survival = (
        fit.predict(read_event_frame(history, start=None), times=[1]).query("quantity == 'survival'").estimate
    )
    assert highest_risk_survival < new_site_survival - 0.05

    effects = fit.effects("z", 0, 1, times=[2])
    checks = fit.check(effects)
    assert [check.name for check in checks if check.verdict in ("fail", "skipped")] == []
    fit.report(tmp_path / "report.html", effects, checks=checks)
    fit.save(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(gm.load_fit(tmp_path / "fit.nc").site_effects().summary(), site_effects)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("z + (z | centre)", "intercept"),
        ("z + (1 | centre) + (1 | x)", "more than one kind of site"),
        ("z + (1 | center)", "centre"),
        ("z + (1 | centre/x)", "intercept"),
    ],
)
def test_fit_raises_for_unsupported_random_effects(formula, message):
    with pytest.raises(gm.ModelError, match=message):
        fit_model(formula, SETTING.simulate(50, seed=1))


def test_site_model_raises_for_ml_weights_and_time_varying_site():
    rows = SETTING.simulate(100, seed=1).to_frame()
    with pytest.raises(gm.ModelError, match=r"'ml' with \(1 \| centre\)"):
        fit_model(MODEL, read_event_frame(rows), "ml")
    with pytest.raises(gm.ModelError, match="with weights"):
        fit_model(MODEL, read_event_frame(rows.assign(w=1 + rows.z), weights="w"))
    with pytest.raises(gm.DataError, match="changes within subjects"):
        fit_model(MODEL, read_event_frame(rows.assign(centre=np.arange(len(rows)) % 5)))
