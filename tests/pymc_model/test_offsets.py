from contextlib import nullcontext

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest

import gapmed_bayes as gm
from gapmed_bayes.effects.population import validate_offsets
from gapmed_bayes.effects.request import Request
from tests.helpers import allow_fit_warning, read_event_frame
from tests.pymc_model.helpers import EVENTS, MODEL, X, Z, build_mock_trace, replace_posterior

EXPONENTIAL_MODEL = gm.JointModel("z", gm.Terminal("z", cuts=[], mediator="count"), frailty="none")


@allow_fit_warning
def test_effects_detects_exposure_within_sum_of_offsets(offset_trace):
    with pytest.raises(gm.ModelError, match=r"differs by 'z'.*lambda covariates"):
        MODEL.from_trace(EVENTS, offset_trace).effects("z", 0, 1)


@allow_fit_warning
@pytest.mark.parametrize(
    ("columns", "is_rejected"),
    [
        (np.eye(12)[np.arange(120) // 10], False),
        (np.eye(12)[np.arange(120) % 6 + 6 * Z.astype(int)], True),  # whole sites are randomised
        (np.c_[np.eye(12)[np.arange(120) // 10], Z], True),
        (np.c_[Z * X, X], True),
        (np.c_[X, X**2], False),
    ],
)
def test_array_offset_is_rejected_if_it_differs_between_arms(offset_trace, columns, is_rejected):
    posterior = offset_trace["posterior"].to_dataset().copy(deep=True)
    posterior["offset[death]"][0] = np.random.default_rng(0).normal(size=(40, columns.shape[1])) @ columns.T
    fit = MODEL.from_trace(EVENTS, replace_posterior(offset_trace, posterior))
    with pytest.raises(gm.ModelError, match="differs by") if is_rejected else nullcontext():
        validate_offsets(fit._first_posterior, Request(exposure="z", reference=0, comparison=1))


def fit_with_offset(make_offset, model=MODEL, events=EVENTS):
    """Return a fit of the prior's draws, and those draws. `make_offset` takes a variable and the covariates."""
    with pm.Model("named") as pymc_model:
        slope = pm.Normal("slope", -1, 0.2)
        priors = {group: gm.Prior("Normal", mu=0, sigma=0.1) for group in ("recurrent_level", "mediator_coef")}
        model.build(events, offsets={"terminal": lambda covariates: make_offset(slope, covariates)}, priors=priors)
    trace = build_mock_trace(pymc_model)
    draws = trace["posterior"].to_dataset()
    return model.from_trace(events, trace), draws.rename({name: name.removeprefix("named::") for name in draws})


@allow_fit_warning
@pytest.mark.parametrize("at", [None, {"x": 0.8}])
def test_offset_function_is_evaluated_under_each_exposure(at, tmp_path):
    """Without recurrences or a frailty, survival is the mean of exp(-hazard * time)."""
    fit, draws = fit_with_offset(
        lambda slope, table: slope * (table.z * table.x + table.z).to_numpy(), EXPONENTIAL_MODEL
    )
    effects = fit.effects("z", 0, 1, times=[0.5], at=at)
    rate = np.exp(draws.terminal_log_rate.values[0])
    ratio = np.exp(draws.terminal_coef.values[0] + np.outer(draws.slope, 1 + (X if at is None else at["x"])))
    expected = np.exp(-0.5 * rate * ratio).mean(axis=1) - np.exp(-0.5 * rate[:, 0])
    assert effects.draws.CDE.values.ravel() == pytest.approx(expected, abs=0.01)
    assert "death" not in effects.hazard_ratios().query("kind == 'conditional'").event.tolist()
    fit.save(tmp_path / "fit.nc", columns=["x"])
    loaded = gm.load_fit(tmp_path / "fit.nc")
    pd.testing.assert_frame_equal(loaded.effects("z", 0, 1, times=[0.5], at=at).summary(), effects.summary())
    with pytest.raises(gm.ModelError, match="offset functions are not saved"):
        loaded.effects("z", 0, 1, at={"x": 0.3})


@allow_fit_warning
def test_offset_function_that_centres_exposure_is_rejected():
    fit, _ = fit_with_offset(lambda slope, table: slope * (table.z - table.z.mean()).to_numpy())
    with pytest.raises(gm.ModelError, match="other subjects' z"):
        fit.effects("z", 0, 1)
    with pytest.raises(gm.ModelError, match="creates the variables"):
        fit_with_offset(lambda _, table: pm.Normal("inner") * table.z.to_numpy())


@allow_fit_warning
def test_offset_function_depends_on_every_column_that_it_reads():
    rows = EVENTS.to_frame()
    events = read_event_frame(rows.assign(id=rows.id + 1000 * rows.z, arm=rows.z.map({0: "placebo", 1: "drug"})))
    fit, _ = fit_with_offset(lambda slope, table: slope * (table.z * (table.x > 0.9)).to_numpy(), events=events)
    assert set(fit._first_posterior.offset_functions.dependents) == {"x", "z"}
    fit, _ = fit_with_offset(lambda slope, table: slope * (table.arm == "drug").to_numpy(), events=events)
    with pytest.raises(gm.ModelError, match="'arm', which is a recoding of 'z'"):
        fit.effects("z", 0, 1)


@allow_fit_warning
def test_trace_keeps_offset_function_of_its_own_build():
    with pm.Model() as pymc_model:
        slope = pm.Normal("slope", -1, 0.2)
        MODEL.build(EVENTS, offsets={"terminal": lambda table: slope * table.z.to_numpy()})
    with pm.Model():
        other_slope = pm.Normal("slope", -1, 0.2)
        MODEL.build(EVENTS, offsets={"terminal": lambda _: other_slope * Z})
    assert list(
        MODEL.from_trace(EVENTS, build_mock_trace(pymc_model))._first_posterior.offset_functions.dependents
    ) == ["z"]


def test_build_aligns_offsets_by_id_and_rejects_missing_values():
    by_id = pd.Series(X, pd.Index(EVENTS.ids, name="id"))
    pymc_model = MODEL.build(EVENTS, offsets={"terminal": by_id.sample(frac=1, random_state=1)})
    assert pymc_model["offset[death]"].eval(mode="FAST_COMPILE") == pytest.approx(X)
    descending = pd.Series(X[::-1], pd.RangeIndex(EVENTS.ids[-1], EVENTS.ids[0] - 1, -1, name="id"))
    pymc_model = MODEL.build(EVENTS, offsets={"terminal": descending})
    assert pymc_model["offset[death]"].eval(mode="FAST_COMPILE") == pytest.approx(X)
    zero_padded = by_id.rename("{:04d}".format).iloc[::-1]
    assert MODEL.build(EVENTS, offsets={"terminal": zero_padded})["offset[death]"].eval(
        mode="FAST_COMPILE"
    ) == pytest.approx(X)
    for by_row in (pd.Series(X), pd.Series(X).sort_values()):
        with pytest.raises(gm.ModelError, match="set_index"):
            MODEL.build(EVENTS, offsets={"terminal": by_row})
    with pm.Model() as imputing:
        MODEL.build(EVENTS, offsets={"terminal": pt.as_tensor(np.r_[np.nan, X[1:]])[0].set(pm.Normal("first"))})
    assert "offset[death]" in imputing.named_vars
    with pm.Model(), pytest.raises(gm.DataError, match="missing values"):
        MODEL.build(EVENTS, offsets={"terminal": pm.Normal("slope") * np.r_[np.nan, X[1:]]})


@allow_fit_warning
def test_array_offset_with_weak_dependence_is_rejected_or_warns():
    """The exposure's term is a hazard ratio of 0.74, and is small beside the other term."""

    def fit_offset(offset):
        with pm.Model() as pymc_model:
            priors = {group: gm.Prior("Normal", mu=0, sigma=0.1) for group in ("recurrent_level", "mediator_coef")}
            EXPONENTIAL_MODEL.build(EVENTS, offsets={"terminal": offset}, priors=priors)
        return EXPONENTIAL_MODEL.from_trace(EVENTS, build_mock_trace(pymc_model))

    with pytest.raises(gm.ModelError, match="differs by 'z'"):
        fit_offset(4 * (X - 0.5) - 0.3 * Z).effects("z", 0, 1, times=[0.5])
    unrecorded = np.random.default_rng(0).normal(size=len(Z))
    effects = fit_offset(unrecorded - 0.3 * Z).effects("z", 0, 1, times=[0.5])
    assert "plain array, which effects hold fixed. If it was computed from 'z'" in " ".join(effects.warnings)
    effects = fit_offset(lambda table: unrecorded - 0.3 * table.z.to_numpy()).effects("z", 0, 1, times=[0.5])
    assert "plain array" not in " ".join(effects.warnings)
