from dataclasses import replace

import pandas as pd
import pytest

from gapmed_bayes.diagnostics.results import PlotSpec
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import plots


def test_tipping_point_plot_shows_loading_posterior(count_fit, count_effects):
    result = count_effects.sensitivity("confounding", values=[0.5, 1.5], progress=False)
    histogram = result.plot().axes[1].collections[-1]
    edges, loading = histogram.get_paths()[0].vertices[:, 0], count_fit.idata["posterior"]["loading"].values
    assert "posterior" in histogram.get_label()
    assert [edges.min(), edges.max()] == pytest.approx([loading.min(), loading.max()], abs=0.05)
    nie = 100 * result.summary().query("effect == 'NIE' and time == 2").estimate
    assert f"from {nie.min():.1f} to {nie.max():.1f} percentage points" in result.sentence


def test_check_plots_render_bands_ratios_and_qq():
    bands = pd.DataFrame({"x": [1, 2] * 2, "y": 1.0, "low": 0.5, "high": 2.0, "group": ["z = 0"] * 2 + ["z = 1"] * 2})
    by_arm = plots.plot_check("counts", PlotSpec(bands, "x", "y"), DisplayLabels())
    assert [ax.get_title() for ax in by_arm.axes] == ["z = 0", "z = 1"]
    ratios = PlotSpec(bands.assign(x=list("abcd")), "", "Ratio", "dots", 1, log=True)
    assert plots.plot_check("ratios", ratios, DisplayLabels()).axes[0].get_xscale() == "log"
    qq = replace(ratios, points=bands[["x", "y"]], style="qq", reference=None, log=False)
    assert plots.plot_check("residuals", qq, DisplayLabels()).axes[0].lines[-1].get_slope() == 1
