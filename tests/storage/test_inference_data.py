import arviz as az
import pytest
from scipy import stats

import gapmed_bayes as gm
from tests.helpers import allow_fit_warning


@allow_fit_warning
def test_to_arviz_supports_prior_and_predictive_diagnostics(trial):
    tree = gm.paper_setting("I").model.fit(trial, seed=1, draws=100, progress=False).to_arviz()
    assert tree["prior"]["loading"].std().item() == pytest.approx(0.7, rel=0.1)
    assert tree["log_prior"]["loading"].values == pytest.approx(
        stats.norm(0.65, 0.7).logpdf(tree["posterior"]["loading"])
    )
    assert tree["posterior_predictive"]["events"].mean().item() == pytest.approx(
        tree["observed_data"]["events"].mean().item(), rel=0.05
    )
    table = az.psense_summary(tree, var_names=["loading", "terminal_coef"])
    assert table.prior["loading"] > table.prior["terminal_coef[z]"]
    assert az.plot_ppc_dist(tree, kind="ecdf", backend="matplotlib").viz
    assert az.plot_prior_posterior(tree, var_names=["loading"], backend="matplotlib").viz
