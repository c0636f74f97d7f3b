import arviz as az
import numpy as np
import pytest

import gapmed_bayes as gm
from tests.helpers import allow_fit_warning, fit_model
from tests.inference.helpers import DATASET_FORMULAS, fit_dataset


def assert_converged(fit):
    table = az.summary(fit.idata, round_to="none")
    assert table.r_hat.max() <= 1.01
    assert table.ess_bulk.min() >= 400
    assert not fit.idata.sample_stats["diverging"].any()


@allow_fit_warning
@pytest.mark.parametrize("name", DATASET_FORMULAS)
def test_default_fit_converges_to_positive_loading_on_real_data(name):
    fit = fit_dataset(name)
    assert_converged(fit)
    assert (fit.idata.posterior["loading"].median("draw") > 0.3).all()


@pytest.mark.slow
def test_fit_converges_with_sparse_events(root):
    events = gm.read_events(
        root / "tests/reference/sparse.csv", id="id", time="stop", status="event", recurrent=1, terminal=2
    )
    assert_converged(gm.JointModel("z + x", frailty="gamma").fit(events, seed=1, progress=False))


@allow_fit_warning
def test_sample_modes_weights_two_modes_by_posterior_mass(hfaction):
    """Under wide priors HF-ACTION has two distant modes. Shifting the loading's prior reweights them predictably."""
    wide = {name: gm.Prior(mu=0, sigma=sd) for name, sd in (("mediator_coef", 5), ("terminal_level", 20))}

    def sample_loadings(mu):
        model = gm.JointModel(DATASET_FORMULAS["hfaction"], priors=wide | {"loading": gm.Prior(mu=mu, sigma=5)})
        model = model.with_terminal(mediator="count")
        fit = model.fit(hfaction, seed=1, draws=300, progress=False)
        assert fit.checks["modes"].verdict == "fail"
        return fit.idata.posterior["loading"].values.ravel()

    before, after = sample_loadings(10), sample_loadings(12)
    assert 0.05 < (before > 0).mean() < 0.95
    assert (after > 0).mean() == pytest.approx(np.average(before > 0, weights=np.exp(2 * before / 25)), abs=0.05)


@allow_fit_warning
def test_fit_warns_of_nonconvergence_with_too_few_draws(trial):
    with pytest.warns(gm.FitWarning, match="did not converge"):
        fit = fit_model("z + x", trial, "nuts", chains=2)
    assert "did not converge" in str(fit.effects("z", 0, 1, times=[1]))
