"""Effects from the trace of a custom PyMC model."""

import json
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr

import gapmed_bayes as gm
from gapmed_bayes.api.events import get_follow_up
from gapmed_bayes.pymc_model.trace import METADATA_NAME, _compute_fingerprint, encode_metadata
from tests.cases import CASES, make_terminal
from tests.helpers import allow_fit_warning, assert_same_effects, fit_model, read_event_frame
from tests.pymc_model.helpers import EVENTS, MODEL, build_mock_trace, replace_posterior

CASE = CASES["model II"]


@allow_fit_warning
@pytest.mark.slow
def test_from_trace_with_offset_matches_equivalent_covariate_fit(tmp_path):
    events = CASE.setting.simulate(250, seed=2)
    x = events.covariates.x.to_numpy()
    model = CASE.model.replace(terminal=make_terminal("z", association="interaction"))
    with pm.Model():
        model.build(events, offsets={"terminal": pm.Normal("slope", sigma=0.7) * (x - x.mean())})
        trace = pm.sample(1000, chains=2, random_seed=1, target_accept=0.9, progressbar=False)
        pm.compute_log_likelihood(trace, progressbar=False, compile_kwargs={"mode": "FAST_COMPILE"})
    fit = model.from_trace(events, trace)
    reference_fit = CASE.model.replace(priors={"terminal_coef[x]": gm.Prior(sigma=0.7)}).fit(
        events, seed=1, progress=False
    )
    for options in ({}, {"subset": {"site": "north"}, "scale": "rmst"}):
        assert_same_effects(*(item.effects("z", 0, 1, times=[1, 2], **options) for item in (fit, reference_fit)))
    assert fit.log_likelihood().values == pytest.approx(trace.log_likelihood["events"].values)
    assert fit.summary().estimate["mediator_coef[count]"] == pytest.approx(trace.posterior["mediator_coef"].median())
    assert az.loo(trace).elpd == pytest.approx(
        gm.compare({"own": fit, "usual": reference_fit}, progress=False).elpd["usual"], abs=1
    )

    effects = fit.effects("z", 0, 1, times=[2])
    checks = fit.check(effects)
    assert {checks[name].verdict for name in ("modes", "proportional hazards", "predicted survival")} == {"pass"}
    fit.report(tmp_path / "report.html", effects, checks=checks)
    fit.save(tmp_path / "fit.nc")
    loaded = gm.load_fit(tmp_path / "fit.nc")
    xr.testing.assert_equal(loaded.idata.posterior["slope"], trace.posterior["slope"])
    pd.testing.assert_frame_equal(loaded.effects("z", 0, 1, times=[2]).summary(), effects.summary())
    for refit in (
        lambda: loaded.effects("z", 0, 1, times=[2]).sensitivity("frailty"),
        loaded.compare_mechanisms,
        lambda: gm.compare([loaded, reference_fit], folds=2),
    ):
        with pytest.raises(gm.ModelError, match="needs a refit"):
            refit()
    with pytest.raises(gm.ModelError, match="Offsets are known only"):
        fit.effects("z", 0, 1, population=pd.DataFrame({"x": [0.5]}))
    with pytest.raises(gm.ModelError, match="offset of death differs by 'x'"):
        fit.effects("x", 0.25, 0.75)
    with pytest.raises(gm.ModelError, match="offset of death differs by 'x'"):
        fit.effects("z", 0, 1, at={"x": 0.5})
    with pytest.raises(gm.DataError, match="another model or other events"):
        model.replace(frailty="gamma").from_trace(events, trace)


@allow_fit_warning
@pytest.mark.slow
def test_latent_form_matches_marginal_effects_and_frailties():
    case = CASES["gamma"]
    events = case.setting.simulate(200, seed=2)
    with pm.Model(name="trial"):
        case.model.build(events, latent=True, priors={"loading": pm.Normal("own", 0.65, 0.7)})
        trace = pm.sample(2000, chains=2, random_seed=1, target_accept=0.9, progressbar=False)
    fit, reference_fit = case.model.from_trace(events, trace), fit_model(case.model, events, "nuts", draws=1000)
    assert_same_effects(*(item.effects("z", 0, 1, times=[1, 2]) for item in (fit, reference_fit)))
    sampled = trace.posterior["trial::frailty"].mean(["chain", "draw"]).values
    assert np.abs(reference_fit.frailties()["mean"] - sampled).max() < 0.1
    assert fit.priors.prior["loading"] == "set in your PyMC model"
    assert {"loading", "delta1"}.isdisjoint(fit.to_arviz()["prior"].data_vars)


def test_from_trace_rejects_idata_of_a_fit(trial, fit):
    with pytest.raises(gm.ModelError, match=r"pm\.sample"):
        fit.model.from_trace(trial, fit.idata)


@allow_fit_warning
def test_from_trace_aligns_draws_by_coordinate_labels(offset_trace):
    posterior = offset_trace["posterior"].to_dataset()
    reordered = posterior.isel(terminal_term=slice(None, None, -1), subject=slice(None, None, -1))
    fits = [MODEL.from_trace(EVENTS, replace_posterior(offset_trace, item)) for item in (posterior, reordered)]
    assert fits[0]._first_posterior.parameter_vectors == pytest.approx(fits[1]._first_posterior.parameter_vectors)
    assert "offset" in fits[0].idata["posterior"]
    for invalid, message in (
        (posterior.sel(terminal_term=["z"]), "lacks x in terminal_term"),
        (posterior.sel(terminal_term="z"), "lacks the dimension terminal_term"),
        (posterior.sel(chain=0), "chain and draw"),
        (posterior.assign(frailty_scale=-posterior.frailty_scale), "frailty_scale outside 0"),
    ):
        with pytest.raises(gm.ModelError, match=message):
            MODEL.from_trace(EVENTS, replace_posterior(offset_trace, invalid))


def test_from_trace_rejects_weights_non_mcmc_draws_and_interventions(offset_trace):
    weighted = read_event_frame(EVENTS.to_frame().assign(w=lambda rows: 1 + rows.z), weights="w")
    with pytest.raises(gm.ModelError, match="from_trace with weights"):
        MODEL.from_trace(weighted, offset_trace)
    with pytest.raises(gm.ModelError, match="not from MCMC"):
        MODEL.from_trace(EVENTS, offset_trace.drop_nodes("sample_stats"))
    with pytest.raises(gm.ModelError, match=r"delta1 was set by pm\.do"):
        MODEL.from_trace(EVENTS, build_mock_trace(pm.do(MODEL.build(EVENTS), {"delta1": 0.0})))


@allow_fit_warning
def test_from_trace_restores_model_used_in_build():
    """Records written before 0.4 lack `time_varying`, and the default model then had no time-varying terms."""
    events, default = CASE.setting.simulate(60, seed=1), gm.JointModel("x + z")
    for spec, expected_exposure in ((default, "x"), (default.replace(time_varying=False), None)):
        with pytensor.config.change_flags(mode="FAST_COMPILE"), spec.build(events) as model:
            posterior = pm.sample_prior_predictive(20, var_names=[item.name for item in model.unobserved_RVs])["prior"]
        metadata = json.loads(encode_metadata(default, events._data, {}, [], {}).astype(np.uint8).tobytes())
        if expected_exposure is None:
            del metadata["time_varying"]
        constants = xr.Dataset({METADATA_NAME: ("byte", np.frombuffer(json.dumps(metadata).encode(), np.uint8))})
        groups = {"posterior": posterior.to_dataset(), "constant_data": constants, "sample_stats": xr.Dataset()}
        fit = default.from_trace(events, xr.DataTree.from_dict(groups))
        assert fit.model.exposure == expected_exposure
        assert fit.priors.equals(spec.prior_table(events))
        assert fit._refit_for_exposure("z", progress=False) is fit


def test_fingerprint_depends_on_markers_intercurrent_events_and_dropout():
    data = get_follow_up(gm.load_dataset("pbcseq"))
    marker = data.markers["log_bilirubin"]
    variants = [
        data,
        replace(data, markers={"log_bilirubin": replace(marker, value=marker.value + 1)}),
        replace(data, intercurrent={"switch": data.exit}),
        replace(data, intercurrent={"switch": data.exit / 2}),
        replace(data, dropped_out=~data.died),
    ]
    assert len({_compute_fingerprint(gm.JointModel("trt"), each) for each in variants}) == len(variants)
