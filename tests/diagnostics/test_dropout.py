"""The sensitivity to the hazard of death after dropout."""

import numpy as np
import pytest
from scipy import optimize, stats

import gapmed_bayes as gm
from gapmed_bayes.api.analysis import SensitivityOptions
from tests.helpers import fit_model

TIME = 2.0
MODEL = gm.JointModel(
    gm.Recurrent("z", cuts=[], classes=1),
    gm.Terminal("z", cuts=[], mediator=None, association="none"),
    frailty="none",
    dropout=gm.Dropout("z", cuts=[], history="none"),
)
VALUES = {"recurrent_rate": 0.5, "recurrent_coef": 0, "terminal_rate": 0.3, "terminal_coef": -0.7}
VALUES |= {"dropout_rate": 0.2, "dropout_coef": 0.6}


@pytest.fixture(scope="module")
def dropout_fit():
    return fit_model(MODEL, gm.Setting(MODEL, VALUES, {"z": stats.bernoulli(0.5)}, 3).simulate(500, seed=1))


@pytest.fixture(scope="module")
def dropout_effects(dropout_fit):
    return dropout_fit.effects("z", 0, 1, times=[TIME], progress=False)


@pytest.fixture(scope="module")
def analysis(dropout_effects):
    return dropout_effects.sensitivity("dropout", values=[2, 4, 8], progress=False)


def compute_total_effects(fit, arm, ratio):
    """Return each draw's total effect in closed form, from an illness-death model with constant hazards."""
    draws = {name: each.values.ravel() for name, each in fit.idata.posterior.data_vars.items()}
    survival = []
    for z in (0, 1):
        death, dropout = (np.exp(draws[f"{x}_log_rate"] + z * draws[f"{x}_coef"]) for x in ("terminal", "dropout"))
        later_death = death * (ratio if z == arm else 1)
        in_study = np.exp(-(death + dropout) * TIME)
        dropped_out = dropout * (np.exp(-later_death * TIME) - in_study) / (death + dropout - later_death)
        survival.append(in_study + dropped_out)
    return survival[1] - survival[0]


def test_effects_match_the_closed_form(dropout_fit, analysis):
    rows = analysis.summary().query("effect == 'TE'")
    assert list(zip(rows.arm, rows.dropout, strict=True)) == [(arm, ratio) for arm in (0, 1) for ratio in (1, 2, 4, 8)]
    for row in rows.itertuples():
        expected = compute_total_effects(dropout_fit, row.arm, row.dropout)
        assert row.estimate == pytest.approx(expected.mean(), abs=2e-3)
        assert [row.lower, row.upper] == pytest.approx(np.quantile(expected, [0.025, 0.975]), abs=5e-3)


def test_ratio_of_one_gives_exactly_the_usual_effects(dropout_effects, analysis):
    for _, rows in analysis.summary().query("dropout == 1").groupby("arm"):
        assert rows.estimate.tolist() == dropout_effects.summary().estimate.tolist()


def test_tipping_point_matches_the_closed_form(dropout_fit, analysis):
    expected = optimize.brentq(lambda ratio: np.quantile(compute_total_effects(dropout_fit, 1, ratio), 0.025), 1, 8)
    point = next(each for each in analysis.tipping_points if each.effect == "TE")
    assert (point.arm, point.ratio) == (1, pytest.approx(expected, rel=0.05))
    assert f"The TE's interval excludes the null value. That changes at a ratio of about {point.ratio:.2g}" in (
        analysis.sentence
    )
    assert [point.ratio] * 2 in [list(line.get_xdata()) for line in analysis.plot().axes[-1].lines]
    assert "× 4 under z = 1" in str(analysis)


def test_data_without_dropout_are_refused(effects):
    with pytest.raises(gm.ModelError, match="Pass dropout= to read_events"):
        effects.sensitivity("dropout")


@pytest.mark.parametrize("ratio", [0, -1, np.inf, np.nan, "high"])
def test_invalid_ratios_are_refused(dropout_effects, ratio):
    with pytest.raises(gm.ModelError, match="values"):
        dropout_effects.sensitivity("dropout", values=[ratio])


def test_analysis_file_requests_it():
    assert SensitivityOptions(dropout=[2, 4]).requested == {"dropout": (2, 4)}
