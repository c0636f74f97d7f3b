"""Settings made from fits."""

import pickle
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gapmed_bayes as gm
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.studies import data_generating_process
from gapmed_bayes.studies.settings import ObservedCensoring
from tests.cases import CASES
from tests.helpers import allow_fit_warning, fit_model, read_event_frame
from tests.settings import MARKOV_SETTING
from tests.studies.helpers import compute_effect_estimates

SMALL_MODEL = gm.JointModel(gm.Recurrent("z + x", cuts=[]), gm.Terminal("z + x", cuts=[], mediator="count"))


def fit_maximum_likelihood(model, events):
    return fit_model(model, events, "ml", chains=1, draws=10)


@pytest.fixture(scope="module")
def rows():
    return CASES["model I"].setting.simulate(400, seed=1).to_frame()


@pytest.fixture(scope="module")
def small_fit(rows):
    return fit_model(SMALL_MODEL, read_event_frame(rows, time_unit="years"))


def test_to_setting_preserves_transforms_levels_strata_and_splines(rows):
    grade = pd.Categorical(np.array(["low", "mid", "high"])[rows.id % 3], ["mid", "low", "high"])
    events = read_event_frame(rows.assign(age=50 + 30 * rows.x, grade=grade))
    recurrent = gm.Recurrent("z + scale(age) + grade", strata="site", cuts=[0.3])
    terminal = gm.Terminal("z + bs(age, df=3)", mediator="count", baseline="spline", cuts=[1])
    fit = fit_maximum_likelihood(gm.JointModel(recurrent, terminal), events)
    setting = fit.to_setting()
    np.testing.assert_allclose(compute_effect_estimates(setting), compute_effect_estimates(fit), atol=3e-4)
    assert list(setting.values["recurrent_coef"]) == ["z", "scale(age)", "grade[T.low]", "grade[T.high]"]
    # Refitting the transforms on this subset would give it the mean risk of the whole trial.
    oldest = setting.covariates.query("age > 70 and grade != 'mid'")
    planned = pickle.loads(pickle.dumps(setting.replace(covariates=oldest)))
    np.testing.assert_allclose(
        compute_effect_estimates(planned), compute_effect_estimates(fit, population=oldest), atol=3e-4
    )


@pytest.mark.parametrize(
    "source", [MARKOV_SETTING, CASES["types and causes"].setting], ids=["episodes", "types and causes"]
)
def test_to_setting_reproduces_fitted_effects_and_event_rates(source):
    events = source.simulate(500, seed=2)
    fit = fit_maximum_likelihood(source.model, events)
    setting = fit.to_setting()
    np.testing.assert_allclose(compute_effect_estimates(setting), compute_effect_estimates(fit), atol=3e-4)
    trial = setting.simulate(10_000, seed=1)
    assert trial.n_terminal / 10_000 == pytest.approx(events.n_terminal / 500, rel=0.07)
    assert trial.n_recurrences / 10_000 == pytest.approx(events.n_recurrences / 500, rel=0.07)


def test_to_setting_warns_and_carries_time_varying_covariates_forward():
    case = CASES["time-varying"]
    fit = fit_maximum_likelihood(case.model, case.setting.simulate(300, seed=1))
    with pytest.warns(gm.FitWarning, match="last value of .*w"):
        setting = fit.to_setting()
    np.testing.assert_allclose(
        compute_effect_estimates(setting), compute_effect_estimates(fit, carry_forward=True), atol=3e-4
    )


def test_to_setting_of_weighted_fit_uses_weighted_population(rows):
    rows = rows.assign(weight=np.where(rows.x > 0.7, 8.0, 1.0))
    fit = fit_maximum_likelihood(SMALL_MODEL, read_event_frame(rows, weights="weight"))
    setting, subjects = fit.to_setting(), rows.groupby("id").first()
    np.testing.assert_allclose(compute_effect_estimates(setting), compute_effect_estimates(fit), atol=3e-4)
    trial = setting.simulate(5000, seed=1)._data
    assert trial.weights is None
    assert trial.covariates.columns == ["x", "z"]
    assert trial.covariates.constant.x.mean() == pytest.approx(
        np.average(subjects.x, weights=subjects.weight), abs=0.01
    )


def test_to_setting_pools_imputed_data_sets(rows):
    fit = fit_model(SMALL_MODEL, [read_event_frame(rows), read_event_frame(rows.assign(x=1 - rows.x**2))])
    setting, posterior = fit.to_setting(), fit.idata.posterior
    assert setting.values["recurrent_coef"]["x"] == pytest.approx(
        posterior.recurrent_coef.sel(recurrent_term="x").mean().item()
    )
    assert len(setting.covariates) == 800
    assert setting.values["delta1"] == pytest.approx(float(posterior.loading.mean() / posterior.frailty_scale.mean()))


def test_to_setting_drops_hyperparameters_and_site_effects(small_fit):
    """The draws are synthetic, since only their layout matters."""
    data = CASES["model I"].setting.simulate(100, seed=1)._data
    nested = {"terminal_coef": gm.Prior("Normal", mu=0, sigma=gm.Prior("HalfNormal", sigma=1))}
    model = resolve_model(gm.JointModel("z + (1 | site)", priors=nested), data)
    values = np.random.default_rng(0).uniform(0.1, 0.3, (1, 20, len(model.names)))
    values[..., 0] = 0
    setting = gm.Fit(
        (replace(small_fit._first_posterior, model=model, data=data, parameter_vectors=values),)
    ).to_setting()
    np.testing.assert_allclose(setting.vector, values.mean(axis=(0, 1))[: len(model.design.parameters)])
    more_sites = setting.replace(covariates={"z": stats.bernoulli(0.5), "site": stats.randint(0, 30)})
    assert more_sites.simulate(600, seed=1).to_frame().site.nunique() == 30


def test_to_setting_rejects_fit_with_offsets(small_fit):
    posterior = small_fit._first_posterior
    model = replace(posterior.model, design=posterior.design.with_offsets(posterior.data.ids, [1]))
    with pytest.raises(gm.ModelError, match="offsets"):
        gm.Fit((replace(posterior, model=model),)).to_setting()


@allow_fit_warning
@pytest.mark.parametrize("name", ["fit_v1", "fit_v1_conditions", "fit_v2"])
def test_to_setting_preserves_design_of_saved_fit(root, name):
    fit = gm.load_fit(root / f"tests/reference/{name}.nc")
    setting, posterior = fit.to_setting(), fit._first_posterior
    table = posterior.covariate_intervals.table
    np.testing.assert_allclose(setting.design.build_matrix(table), posterior.design.build_matrix(table), atol=1e-12)
    assert setting.design.parameters == posterior.design.parameters


def test_to_setting_passes_units_and_labels_to_simulated_trials(small_fit):
    labels = small_fit._first_posterior.data.labels.replace(columns={"z": "drug"}, events={"stay": "hospital stay"})
    data = replace(small_fit._first_posterior.data, labels=labels, types=("stay",))
    trial = gm.Fit((replace(small_fit._first_posterior, data=data),)).to_setting().simulate(20, seed=1)._data
    assert (trial.time_unit, trial.labels.get_column_label("z")) == ("years", "drug")
    assert trial.labels.get_event_label(trial.types[0]) == "hospital stay"


def test_observed_censoring_matches_reverse_kaplan_meier(small_fit):
    """One of 5 is censored at 1. At 2, one death leaves 3 at risk, and 1 is censored. The last one dies."""
    exit, cause = np.array([0, 1, 2, 2, 3, 4.0]), np.array([-1, -1, 0, -1, -1, 0])
    censoring = ObservedCensoring.from_data(
        replace(small_fit._first_posterior.data.select_subjects(np.arange(6)), exit=exit, cause=cause)
    )
    times, counts = np.unique(censoring.ppf((np.arange(1500) + 0.5) / 1500), return_counts=True)
    assert times.tolist() == [1, 2, 3, 4]
    np.testing.assert_allclose(counts / 1500, [1 / 5, 4 / 15, 4 / 15, 4 / 15])


def test_setting_fixes_replaced_value_and_draws_the_others(small_fit):
    setting = small_fit.to_setting()
    planned = setting.replace(values={"recurrent_coef": {"z": -0.1}}, censoring=1.0)
    assert planned.values["recurrent_coef"] == {"z": -0.1, "x": setting.values["recurrent_coef"]["x"]}
    assert planned.simulate(50, seed=1)._data.exit.max() == 1
    rng = np.random.default_rng(0)
    drawn = [
        data_generating_process.from_vector(planned.design, planned.draw_parameter_vector(rng)) for _ in range(400)
    ]
    coefficients = pd.DataFrame([values["recurrent_coef"] for values in drawn])
    np.testing.assert_allclose(coefficients.z, -0.1)
    assert coefficients.x.std() == pytest.approx(
        small_fit.idata.posterior.recurrent_coef.sel(recurrent_term="x").std().item(), 0.15
    )
    with pytest.raises(gm.ModelError, match="censoring"):
        setting.replace(censorng=2)


def test_replace_covariates_keeps_the_centre_of_terms_that_multiply_the_exposure():
    recurrent = gm.Recurrent("z", cuts=[], classes=1, exposure_knots=[1], trend_knots=[], count_knots=[])
    model = gm.JointModel(recurrent, gm.Terminal("z", cuts=[], mediator="count"), frailty="none", exposure="z")
    values = {"recurrent_rate": 1, "recurrent_coef": 0, "terminal_rate": 0.2, "terminal_coef": 0, "mediator_coef": 0}
    balanced = gm.Setting(model, values | {"exposure_time_coef": 1}, {"z": stats.bernoulli(0.5)}, 2)
    assert balanced.design.list_centred_groups() == {"exposure_time_coef"}
    assert balanced.replace(covariates={"z": stats.bernoulli(0.9)}).design.center == pytest.approx([0.5], abs=1e-3)
