import numpy as np
import pymc as pm
import pytest
from pymc.distributions import continuous

import gapmed_bayes as gm

ARGUMENTS = {
    "AsymmetricLaplace": "kappa mu b",
    "Beta": "alpha beta",
    "ChiSquared": "nu",
    "ExGaussian": "mu sigma nu",
    "Gumbel": "mu beta",
    "Kumaraswamy": "a b",
    "Laplace": "mu b",
    "Pareto": "alpha m",
    "Rice": "nu sigma",
    "SkewStudentT": "a b mu sigma",
    "VonMises": "mu kappa",
    "Wald": "mu lam",
    **dict.fromkeys(["Cauchy", "Gamma", "InverseGamma", "Weibull"], "alpha beta"),
    **dict.fromkeys(["StudentT", "HalfStudentT"], "nu sigma"),
    "HalfCauchy": "beta",
}


@pytest.mark.parametrize("family", sorted(set(continuous.__all__) - {"Interpolated", "PolyaGamma"}))
def test_prior_support_matches_pymc_for_each_continuous_family(family):
    arguments = dict.fromkeys(ARGUMENTS.get(family, "").split(), 2.0)
    low, high = gm.Prior(family, **arguments).get_support()
    if "Flat" not in family:
        draws = pm.draw(getattr(pm, family).dist(**arguments, shape=500), random_seed=1, mode="FAST_COMPILE")
        assert low <= draws.min() < draws.max() <= high
        assert (low >= 0) == (draws.min() >= 0) or family == "ExGaussian"


@pytest.mark.parametrize(
    ("family", "arguments", "message"),
    [
        ("Gama", {}, "Gamma"),
        ("Poisson", {"mu": 1}, "Unknown prior family"),
        ("Gamma", {"alpha": 1, "rate": 1}, "Unknown Gamma argument 'rate'"),
        ("Gamma", {"alpha": -1, "beta": 1}, "PyMC rejects"),
        ("Uniform", {"lower": 1, "upper": 0}, "PyMC rejects"),
        ("Normal", {"sigma": {"family": "Normal"}}, "hyperpriors' whole support"),
        ("Normal", {"sigma": "__import__('os')"}, "finite number"),
        ("Normal", {"sigma": 0}, "greater than 0"),
    ],
)
def test_prior_rejects_invalid_arguments(family, arguments, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.Prior(family, **arguments)


def test_prior_support_includes_wald_shift():
    assert gm.Prior("Wald", mu=0.5, lam=1, alpha=0.8).get_support() == (pytest.approx(0.8), np.inf)
