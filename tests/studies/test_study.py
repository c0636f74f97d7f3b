"""A study's plan, replicates and performance measures."""

import tomllib

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import gapmed_bayes as gm
from benchmarks.calibration import RANK_COUNT, compute_ranks
from gapmed_bayes.cli.config import read_toml
from gapmed_bayes.cli.study import build_study
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.studies import data_generating_process
from tests.cases import CASES
from tests.helpers import fit_model
from tests.studies.helpers import STUDY_EFFECTS, STUDY_OPTIONS, run_study

SETTING = CASES["no frailty"].setting
STUDY = """
truth = "I"
n = 300
replicates = 16
seed = 3
fit = { method = "laplace", draws = 100 }
effects = { exposure = "z", reference = 0, comparison = 1, times = [1] }
models.right = { recurrent = { formula = "z + x", classes = 3, by_class = "z" }, time_varying = false }
"""


def build_study_result(true, intervals, scale="survival"):
    """Return a study result of the NIE whose replicates have these `intervals`. None denotes a failed fit."""
    truth = {"effect": ["NIE"], "time": [1.0], "estimate": [true]}
    records = []
    for index, interval in enumerate(intervals):
        record = {"replicate": index, "n": 100, "model": "a", "status": "converged" if interval else "failed"}
        if interval:
            record |= {"estimate": [np.mean(interval)], "lower": [interval[0]], "upper": [interval[1]], "sd": [1.0]}
        records.append(record)
    return gm.StudyResult({"n": [100], "scale": scale, "truth": truth}, records)


@pytest.fixture(scope="module")
def pilot_fit():
    return fit_model(SETTING.model, SETTING.simulate(80, seed=1))


@pytest.mark.parametrize(
    ("true", "side", "power", "wrong_side"),
    [(0.1, "above", 0.5, 0.25), (-0.1, "below", 0.25, 0.5), (0, "either", 0.75, 0)],
)
def test_power_counts_intervals_on_side_of_true_effect(true, side, power, wrong_side):
    intervals = [(1, 2), (0.1, 2), (-2, -1), (-1, 1)]
    for result in (
        build_study_result(true, [*intervals, None]),
        build_study_result(np.exp(true), np.exp(intervals).tolist(), "risk_ratio"),
    ):
        row = result.power().iloc[0]
        assert (row.side, row.power, row.wrong_side) == (side, power, wrong_side)


@pytest.mark.parametrize("detected_count", [0, 2, 3])
def test_power_monte_carlo_error_is_never_zero(detected_count):
    result = build_study_result(0.1, [(0.05, 1)] * detected_count + [(-1, 1)] * (3 - detected_count) + [None])
    row, expected = result.power().iloc[0], stats.binomtest(detected_count, 3).proportion_ci(method="wilson")
    assert (row.lower, row.upper) == pytest.approx(expected)
    assert row.mc_error == pytest.approx((expected.high - expected.low) / 2 / 1.96, rel=1e-3)
    assert result.summary().coverage_error.item() > 0.1


def test_power_is_nan_when_all_fits_fail():
    assert build_study_result(0.1, [None, None]).power()[["power", "mc_error", "lower", "upper"]].isna().all(axis=None)


def test_multi_size_study_matches_single_size_study(tmp_path):
    result = run_study(gm.Study(SETTING, n=np.array([600, 100]), replicates=2, **STUDY_OPTIONS), tmp_path)
    single_size = run_study(gm.Study(SETTING, n=600, replicates=2, **STUDY_OPTIONS))
    pd.testing.assert_frame_equal(result.estimates().query("n == 600").reset_index(drop=True), single_size.estimates())
    pd.testing.assert_frame_equal(gm.load_study(tmp_path).summary(), result.summary())
    small, large = result.summary().query("effect == 'NDE'").median_posterior_sd
    assert small / large == pytest.approx(6**0.5, rel=0.3)
    assert result.power().n.tolist() == [100, 600]
    assert (len(result.plot().axes), len(result.plot(n=100).axes)) == (1, 9)


def test_study_matches_effects_by_name_when_model_pools_types():
    setting = CASES["types and causes"].setting
    models = {"pooled": gm.JointModel("z", gm.Terminal("z", mediator="count"), frailty="none")}
    table = run_study(gm.Study(setting, n=150, replicates=1, models=models, **STUDY_OPTIONS)).summary()
    assert (table.coverage.notna() == (table.via == "all")).all()


def test_assurance_compares_each_replicate_with_its_own_true_effect(pilot_fit, tmp_path):
    pilot_fit.save(tmp_path / "fit.nc")
    options = {"n": [100, 20_000], "replicates": 3, "assurance": True, **STUDY_OPTIONS}
    study = build_study({"truth": {"fit": "fit.nc"}, **options}, tmp_path)
    assert study.fingerprint() == gm.Study(pilot_fit.to_setting(), **options).fingerprint()
    result = run_study(study, tmp_path / "out")
    estimates = result.estimates().query("n == 20_000 and effect == 'NDE'")
    assert estimates.true.std() > 3 * estimates.sd.max()
    assert (abs(estimates.estimate - estimates.true) < 3.5 * estimates.sd).all()
    row = result.summary().query("n == 20_000 and effect == 'NDE'").iloc[0]
    assert (row.true, row.bias) == pytest.approx((estimates.true.mean(), (estimates.estimate - estimates.true).mean()))
    vector = study.truth.draw_parameter_vector(np.random.default_rng([3, 0, 1]))
    drawn = study.truth.replace(values=data_generating_process.from_vector(study.truth.design, vector))
    assert estimates.true.iloc[0] == pytest.approx(drawn.effects(**STUDY_EFFECTS).summary().estimate[0])
    with pytest.raises(gm.ModelError, match="a different study"):
        run_study(study.replace(assurance=False), tmp_path / "out")


def test_study_rejects_invalid_options(pilot_fit):
    for n in ([], [100, 1], 10.5, "100", True, [100, 10**8], float("inf")):
        with pytest.raises(gm.ModelError, match="subjects"):
            gm.Study(SETTING, n=n, **STUDY_OPTIONS)
    with pytest.raises(gm.ModelError, match="study replicates"):
        gm.Study(SETTING, n=range(100, 1000), **STUDY_OPTIONS)
    for setting in (SETTING, pilot_fit.to_setting().replace(model=pilot_fit.model)):
        with pytest.raises(gm.ModelError, match="to_setting"):
            gm.Study(setting, n=100, assurance=True, **STUDY_OPTIONS)
    with pytest.raises(gm.ModelError, match="not both"):
        build_study({"truth": {"fit": "fit.nc", "setting": "I"}})


@pytest.mark.slow
def test_study_summary_matches_replicate_estimates():
    result = run_study(build_study(tomllib.loads(STUDY)))
    row = result.summary().query("model == 'right' and effect == 'NIE'").iloc[0]
    estimates = result.estimates().query("model == 'right' and effect == 'NIE'")
    assert row.true == pytest.approx(0.04501, abs=3e-4)
    assert row.bias == pytest.approx(estimates.estimate.mean() - row.true)
    assert row.coverage == ((estimates.lower <= row.true) & (row.true <= estimates.upper)).mean() >= 0.75
    assert row.power == (estimates.lower > 0).mean()
    assert row.median_posterior_sd == pytest.approx(row.empirical_sd, rel=0.5)


def test_study_counts_failed_and_unconverged_replicates():
    setting = CASES["model I"].setting.replace(values={"terminal_rate": 0.02})
    study = gm.Study(
        setting,
        n=12,
        replicates=8,
        fit={"draws": 20},
        effects={"exposure": "z", "reference": 0, "comparison": 1, "times": [1]},
    )
    result = run_study(study)
    row = result.summary().iloc[0]
    assert row.replicates == row.failed + row.unconverged == 8
    assert min(row.failed, row.unconverged) > 0
    assert "no deaths" in str(result)


def test_shipped_study_files_have_distinct_fingerprints(root):
    studies = [build_study(read_toml(path)) for path in (root / "models/studies").glob("*.toml")]
    assert len({study.fingerprint() for study in studies}) == len(studies) >= 6


def test_calibration_ranks_have_uniform_mean_and_sd():
    groups = [
        "recurrent_level",
        "terminal_level",
        "recurrent_step",
        "terminal_step",
        "recurrent_coef",
        "terminal_coef",
        "mediator_coef",
        "loading",
    ]
    priors = dict.fromkeys(groups, gm.Prior(mu=0, sigma=0.3)) | {"frailty_scale": gm.Prior("HalfNormal", sigma=0.5)}
    truth = CASES["model I"].setting.replace(model=CASES["model I"].model.replace(priors=priors))
    request = Request(exposure="z", reference=0, comparison=1, times=[1])
    table = (
        pd.DataFrame(
            [compute_ranks(truth, 60, request, FitOptions(seed=1, chains=1, draws=200), index) for index in range(20)]
        )
        / RANK_COUNT
    )
    assert table.to_numpy().mean() == pytest.approx(0.5, abs=0.08)
    assert table.to_numpy().std() == pytest.approx(np.sqrt(1 / 12), abs=0.04)
