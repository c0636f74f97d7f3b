import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, softmax

import gapmed_bayes as gm
from benchmarks.marker_trials import MarkerProcess, read_trial, simulate_tables
from gapmed_bayes.inference.fitting import prepare_fit
from gapmed_bayes.inference.posterior import FitOptions
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

COUNT_MODEL = gm.JointModel("z + x", gm.Terminal("z + x", mediator="count"))


@pytest.fixture(scope="module")
def complete():
    return gm.paper_setting("I").simulate(2000, seed=1)


def replace_covariates(events, read_options=None, **columns):
    """Return `events` with these columns, each with one value for each subject."""
    frame = events.to_frame()
    subject = pd.Index(events.ids).get_indexer(frame.id)
    columns = {name: pd.Series(values).array[subject] for name, values in columns.items()}
    return read_event_frame(frame.assign(**columns), **read_options or {})


def mask_by_outcome(events, values):
    """Return `values`, missing far more often in the exposed who died, and the mask."""
    probability = expit(-1.5 + 2.5 * events._data.died * events.covariates.z.to_numpy())
    is_missing = np.random.default_rng(0).random(len(values)) < probability
    return pd.Series(np.asarray(values)).mask(is_missing), is_missing


def impute_tables(model, events, imputations=3, seed=1):
    options = FitOptions(missing="impute", imputations=imputations, seed=seed)
    _, datasets = prepare_fit(model, [events._data], options)
    return [data.get_entry_covariates().reset_index(drop=True) for data in datasets]


@allow_fit_warning
def test_imputation_recovers_the_full_data_coefficients_where_complete_cases_do_not(complete):
    events = replace_covariates(complete, x=mask_by_outcome(complete, complete.covariates.x)[0])
    names = ["terminal_coef[z]", "terminal_coef[x]", "recurrent_coef[x]"]
    expected = fit_model(COUNT_MODEL, complete).summary().loc[names]
    imputed = fit_model(COUNT_MODEL, events, missing="impute", imputations=6).summary().loc[names]
    dropped = fit_model(COUNT_MODEL, events, missing="drop").summary().loc[names]
    assert (abs(imputed.estimate - expected.estimate) < 2 * imputed.sd).all()
    assert abs(dropped.estimate - expected.estimate)["terminal_coef[z]"] > 3 * expected.sd["terminal_coef[z]"]
    assert imputed.sd["terminal_coef[x]"] > expected.sd["terminal_coef[x]"]


def test_imputations_vary_as_much_as_the_uncertainty_of_their_regression(complete):
    """With values missing completely at random, a pooled mean has the variance of the observed mean."""
    noise = pd.Series(np.random.default_rng(4).normal(size=2000)).mask(np.arange(2000) % 4 > 0)
    tables = impute_tables(gm.JointModel("z + noise"), replace_covariates(complete, noise=noise), imputations=200)
    pooled_variance = np.var([table.noise.mean() for table in tables]) + noise.var() / 2000
    assert pooled_variance == pytest.approx(noise.var() / noise.count(), rel=0.25)


def test_imputed_levels_follow_an_unordered_factor_s_true_probabilities(complete):
    x = complete.covariates.x.to_numpy()
    levels = np.array(["b", "a", "d", "c"])
    probabilities = softmax(np.outer(x - 0.5, [3, -3, 0, 1]) + np.array([0, 0.5, 1, -1]), axis=1)
    rng = np.random.default_rng(1)
    group, is_missing = mask_by_outcome(complete, [rng.choice(levels, p=row) for row in probabilities])
    tables = impute_tables(gm.JointModel("z + x + group"), replace_covariates(complete, group=group), imputations=5)
    for is_member in (is_missing & (x < 0.5), is_missing & (x >= 0.5)):
        imputed = pd.concat([table.group[is_member] for table in tables]).value_counts(normalize=True)
        assert imputed[levels].to_numpy() == pytest.approx(probabilities[is_member].mean(axis=0), abs=0.06)


def test_imputation_keeps_observed_values_and_types_and_depends_only_on_the_seed(complete):
    rng = np.random.default_rng(2)
    columns = {
        "x": pd.Series(1e9 + 1e6 * complete.covariates.x.to_numpy()),
        "stage": pd.Series(rng.integers(1, 4, 2000), dtype="Int64"),
        "smoker": pd.Series(rng.random(2000) < 0.3, dtype="boolean"),
        "Grade": pd.Series(pd.Categorical(rng.choice(["low", "high"], 2000), ["low", "high"])),
    }
    columns = {name: column.mask(rng.random(2000) < 0.2) for name, column in columns.items()}
    events = replace_covariates(complete, **columns, unused=columns["x"])
    model = gm.JointModel("z + log(x) + C(stage) + smoker + grade")
    first, second = impute_tables(model, events, imputations=2)
    for name, column in columns.items():
        assert (first[name][column.notna()] == column.dropna()).all()
        assert first[name].isin(column.dropna()).all()
        assert not first[name].equals(second[name])
    assert list(first.Grade.cat.categories) == ["low", "high"]
    assert first.unused.hasnans
    pd.testing.assert_frame_equal(impute_tables(model, events, imputations=2)[0], first)


def test_imputation_uses_the_other_subjects_of_a_matched_set(complete):
    site = np.arange(2000) // 4
    rng = np.random.default_rng(3)
    age = rng.normal(size=500)[site] + 0.1 * rng.normal(size=2000)
    masked, is_missing = mask_by_outcome(complete, age)
    events = replace_covariates(complete, site=site, age=masked)
    table, _ = impute_tables(gm.JointModel("z + age + (1 | site)"), events, imputations=2)
    assert np.corrcoef(table.age[is_missing], age[is_missing])[0, 1] > 0.85


def test_imputation_conditions_on_markers_beside_switching_and_dropout():
    process = MarkerProcess(switch_probability=0.3, switch_rate=0.02, dropout_hazard=lambda z, frailty: 0.008 + 0 * z)
    rows, measurements = simulate_tables(process, 400, 5)
    (entry_values,) = (each.entry_values for each in read_trial(rows, measurements)._data.markers.values())
    is_missing = np.arange(400) % 3 == 0
    proxy = pd.Series(entry_values + 0.1 * np.random.default_rng(0).normal(size=400)).mask(is_missing)
    events = read_trial(rows.assign(proxy=proxy.to_numpy()[rows.id]), measurements, switch=True, dropout=True)
    table, _ = impute_tables(gm.JointModel("z + proxy"), events, imputations=2)
    assert np.corrcoef(table.proxy[is_missing], entry_values[is_missing])[0, 1] > 0.9


def test_complete_data_are_fitted_once(complete):
    assert len(impute_tables(COUNT_MODEL, complete)) == 1


@pytest.mark.parametrize(
    ("formula", "build_columns", "message"),
    [
        ("z + x", lambda table: {"z": table.z.mask(table.index < 3)}, "exposure 'z' is missing for subjects"),
        ("z + x", lambda table: {"x": table.x.mask(table.z == 1)}, "every subject with z = 1"),
        ("z + x", lambda table: {"x": table.x.mask(table.died)}, "every subject with a terminal event"),
        ("z + x", lambda table: {"x": table.x.mask(table.index >= 20)}, "observed values; got 20"),
        ("z + w", lambda table: {"w": pd.Series("yes", table.index).mask(table.x < 0.5)}, "2 distinct observed values"),
        ("z + (1 | w)", lambda table: {"w": (table.x // 0.1).mask(table.index < 3)}, "a site is never imputed"),
    ],
)
def test_unimputable_columns_are_refused(complete, formula, build_columns, message):
    table = complete.covariates.reset_index(drop=True).assign(died=complete._data.died)
    with pytest.raises(gm.DataError, match=message):
        impute_tables(gm.JointModel(formula), replace_covariates(complete, **build_columns(table)))


def test_time_varying_columns_are_not_imputed(complete):
    frame = complete.to_frame()
    events = read_event_frame(frame.assign(dose=frame.start.mask(frame.index == 1)))
    with pytest.raises(gm.DataError, match="changes within subjects"):
        impute_tables(gm.JointModel("z + dose"), events)


@allow_fit_warning
def test_saved_fit_states_what_was_imputed_and_refuses_an_imputed_exposure(tmp_path):
    complete = gm.paper_setting("I").simulate(200, seed=2)
    x, is_missing = mask_by_outcome(complete, complete.covariates.x)
    fit_model(COUNT_MODEL, replace_covariates(complete, x=x), missing="impute", imputations=2).save(tmp_path / "fit.nc")
    fit = gm.load_fit(tmp_path / "fit.nc")
    note = f"Imputed: x, for {is_missing.sum()} of 200 subjects."
    assert note in str(fit)
    assert note in fit.effects("z", 0, 1, times=[1], progress=False).describe()
    pd.testing.assert_series_equal(fit.events._data.remove_imputed_values().covariates.constant.x, x, check_names=False)
    with pytest.raises(gm.ModelError, match="'x' has imputed values"):
        fit.effects("x", 0.3, 0.6, times=[1])
