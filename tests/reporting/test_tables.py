import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.reporting.tables import render_csv
from tests.helpers import fit_model


def fit_formula(events, formula="z + high", method="laplace", mediator="count"):
    return fit_model(gm.JointModel(formula, gm.Terminal(formula, mediator=mediator)), events, method, draws=25)


def test_curve_differences_equal_effects(count_effects):
    curves = count_effects.curves().pivot(index="time", columns="curve", values="estimate")
    effects = count_effects.summary().pivot(index="time", columns="effect", values="estimate")
    assert (curves["S[0,1]"] - curves["S[0,0]"]).tolist() == pytest.approx(effects.NDE.tolist())
    assert (curves["S[1,1]"] - curves["S[0,1]"]).tolist() == pytest.approx(effects.NIE.tolist())


def test_probability_of_benefit_follows_effect_scale(count_fit, events):
    harm = count_fit.effects("z", 1, 0, times=[1], scale="risk_ratio")
    below = [(harm.draws[name] < 1).mean().item() for name in ("NDE", "NIE", "TE")]
    assert harm.probability_of_benefit().probability.tolist() == pytest.approx(below)
    assert "of benefit is under 1% for the total effect" in " ".join(harm.describe(randomised=True).split())
    assert harm.plot().axes[0].get_yscale() == "log"

    no_mediator = fit_formula(events, mediator=None).effects("z", 0, 1, times=[1])
    assert no_mediator.probability_of_benefit().probability.isna().tolist() == [False, True, False]
    ml_effects = fit_formula(events, method="ml").effects("z", 0, 1, times=[1])
    assert "robability" not in str(ml_effects)
    with pytest.raises(gm.ModelError, match="needs a posterior"):
        ml_effects.probability_of_benefit()


@pytest.mark.parametrize(("scale", "contrast_function"), [("survival", np.subtract), ("risk_ratio", np.divide)])
def test_contrast_is_computed_per_draw(count_fit, scale, contrast_function):
    high = count_fit.effects("z", 0, 1, times=[0.5, 1], scale=scale, subset={"high": 1})
    low = count_fit.effects("z", 0, 1, times=[1, 2], scale=scale, subset={"high": 0})
    contrast = high.contrast(low)
    row = contrast.summary().set_index("effect").loc["NIE"]
    draws = contrast_function(high.draws.NIE.sel(time=1).values, low.draws.NIE.sel(time=1).values)
    estimates = (subgroup.summary().query("effect == 'NIE' and time == 1").estimate.item() for subgroup in (high, low))
    assert row.tolist() == pytest.approx([1, contrast_function(*estimates), *np.quantile(draws, [0.025, 0.975])])
    assert contrast.plot().axes[1].collections[-1].get_offsets()[0, 0] == pytest.approx(row.estimate)
    assert "(high = 1)" in str(contrast)
    assert "no interaction of z with high" in " ".join(contrast.warnings)
    assert [label.get_text() for label in high.plot_forest(low).axes[0].get_yticklabels()] == ["high = 1", "high = 0"]


def test_contrast_rejects_incompatible_effects(count_fit, count_effects, effects):
    others = {
        "same fit": effects,
        "two scales": count_fit.effects("z", 0, 1, times=[1], scale="rmst"),
        "time in common": count_fit.effects("z", 0, 1, times=[0.1]),
    }
    for message, other in others.items():
        with pytest.raises(gm.ModelError, match=message):
            count_effects.contrast(other)


@pytest.mark.parametrize("options", [{"formula": "z * high"}, {"mediator": "count + count:high"}])
def test_subgroup_effects_do_not_warn_when_model_has_interaction(events, options):
    subgroup = fit_formula(events, **options).effects("z", 0, 1, times=[0.2], at={"high": 1})
    assert "no interaction" not in " ".join(subgroup.warnings)


def test_csv_export_escapes_spreadsheet_formulas():
    assert render_csv(pd.DataFrame({"=a": ["=1+1", "@x", "-y", "ok"], "b": -1.5})).decode().split() == [
        "'=a,b",
        "'=1+1,-1.5",
        "'@x,-1.5",
        "'-y,-1.5",
        "ok,-1.5",
    ]
