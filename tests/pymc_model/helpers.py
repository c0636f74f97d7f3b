"""Data and functions that these tests share."""

import numpy as np
import pymc as pm
import xarray as xr

from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE
from tests.cases import CASES

MODEL = CASES["model I"].model
EVENTS = CASES["model I"].setting.simulate(120, seed=2)
Z, X = (EVENTS.covariates[name].to_numpy(float) for name in ("z", "x"))


def evaluate_outputs(pymc_model, outputs, point):
    inputs = pymc_model.value_vars
    function = pymc_model.compile_fn(
        pymc_model.replace_rvs_by_values(outputs), inputs=inputs, mode=UNCOMPILED_MODE, on_unused_input="ignore"
    )
    return function(point)


def compute_parameter_vector(pymc_model, design, point):
    groups = list(parameter_transforms.get_group_labels(design))
    return parameter_transforms.from_named_parameters(
        design, dict(zip(groups, evaluate_outputs(pymc_model, [pymc_model[g] for g in groups], point), strict=True))
    )


def jitter_initial_point(pymc_model, seed):
    rng = np.random.default_rng(seed)
    return {name: start + rng.uniform(-1, 1, start.shape) for name, start in pymc_model.initial_point().items()}


def build_mock_trace(pymc_model):
    """Return prior draws structured as a trace, to test trace reading without compiling a sampler."""
    draws = pm.sample_prior_predictive(
        40,
        pymc_model,
        var_names=[item.name for item in (*pymc_model.free_RVs, *pymc_model.deterministics)],
        random_seed=1,
        compile_kwargs={"mode": "FAST_COMPILE"},
    )
    stats = xr.Dataset({"diverging": (("chain", "draw"), np.zeros((1, 40), bool))})
    groups = {"posterior": draws["prior"].dataset, "constant_data": draws["constant_data"].dataset}
    return xr.DataTree.from_dict(groups | {"sample_stats": stats})


def replace_posterior(trace, posterior):
    return xr.DataTree.from_dict(
        {name: node.dataset for name, node in trace.children.items()} | {"posterior": posterior}
    )
