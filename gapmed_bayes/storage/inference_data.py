"""Conversion of a fit to the `DataTree` that ArviZ expects."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import xarray as xr

from gapmed_bayes.core.jit import map_in_threads
from gapmed_bayes.core.parallel import Progress, ignore_progress, scale_progress
from gapmed_bayes.effects.summaries import SAMPLE_DIMS
from gapmed_bayes.inference.fitting import compute_log_likelihood_matrix
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model import parameter_transforms, prior_draws
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.model.terms.states import INTERCURRENT_EFFECT
from gapmed_bayes.model.terms.time_varying import MARKER_EXPOSURE_BY_TIME, MARKER_TREND
from gapmed_bayes.simulation.datasets import Replicator

# Draws × subjects. Above this, the pointwise log-likelihood is computed only on request, and replicates are thinned.
MAX_POINTWISE_SIZE = 20_000_000
_PRIOR_DRAW_COUNT = 2000
# The coefficients that are not all log hazard ratios against the reference level.
_DESCRIPTIONS = {
    **dict.fromkeys(["marker_coef", MARKER_TREND, MARKER_EXPOSURE_BY_TIME], "In the marker's units."),
    INTERCURRENT_EFFECT: "A log hazard ratio on a hazard, and in the marker's units on a marker.",
    **dict.fromkeys(["intercurrent_coef", "dropout_coef"], "Log hazard ratios within the arms at risk."),
}


def compute_pointwise_log_likelihood(
    posteriors: Sequence[Posterior], progress: Progress = ignore_progress
) -> xr.DataArray:
    """Return the log-likelihood by chain, draw and subject.

    It is NaN in the chains of an imputed data set that excludes the subject.
    """
    arrays = []
    for index, posterior in enumerate(posteriors):
        fit_progress = scale_progress(progress, index, len(posteriors))
        by_draw = compute_log_likelihood_matrix(posterior.packed, posterior.draws, fit_progress)
        by_chain = by_draw.reshape(*posterior.parameter_vectors.shape[:2], -1)
        arrays.append(xr.DataArray(by_chain, {"subject": posterior.data.ids}, [*SAMPLE_DIMS, "subject"], name="events"))
    pooled = arrays[0] if len(arrays) == 1 else xr.concat(arrays, "chain", join="outer")
    return pooled.assign_coords(_build_draw_coords(pooled.values))


def build_data_tree(posteriors: Sequence[Posterior]) -> xr.DataTree:
    """Return the fit as a `DataTree`, in which each imputed data set has its own chains.

    ArviZ does not support weights, so a weighted fit has no log-likelihood group.
    """
    first_posterior = posteriors[0]
    data = first_posterior.data
    vectors = np.concatenate([posterior.parameter_vectors for posterior in posteriors])
    groups = {
        "posterior": _build_parameter_dataset(first_posterior.model, vectors).assign(
            first_posterior.custom_model.variables if first_posterior.custom_model else {}
        ),
        "observed_data": xr.Dataset({"events": ("subject", data.recurrence_counts + data.died)}, {"subject": data.ids}),
    }
    groups["posterior"].attrs = _describe_draws(posteriors)
    if first_posterior.stats:
        stats = {
            name: (SAMPLE_DIMS, np.concatenate([posterior.stats[name] for posterior in posteriors]))
            for name in first_posterior.stats
        }
        groups["sample_stats"] = xr.Dataset(stats, _build_draw_coords(vectors))
        if vectors[..., 0].size * len(data) <= MAX_POINTWISE_SIZE and data.weights is None:
            groups["log_likelihood"] = compute_pointwise_log_likelihood(posteriors).to_dataset()
    return xr.DataTree.from_dict(groups)


def _describe_draws(posteriors: Sequence[Posterior]) -> dict[str, str]:
    """Return the attributes of the posterior group: the method, the sampler and any caveats."""
    method = "pm.sample" if posteriors[0].custom_model else posteriors[0].options.method
    samplers = ", ".join(dict.fromkeys(posterior.sampler or "none" for posterior in posteriors))
    attributes = {"inference_library": "gapmed_bayes", "method": method, "sampler": samplers}
    if posteriors[0].diagnostics.convergence is None:
        attributes["note"] = "Independent draws of a normal approximation. R-hat and ESS say nothing of its accuracy."
    if posteriors[0].data.weights is not None:
        attributes["adjustment"] = "The draws were rescaled to the sandwich covariance of the weighted posterior."
    return attributes


def add_prior_and_predictive_groups(
    posteriors: Sequence[Posterior], idata: xr.DataTree, progress: Progress
) -> xr.DataTree:
    """Return a copy of `idata` with the prior, log_prior and posterior_predictive groups.

    A maximum likelihood fit gets no prior groups, and a weighted fit no predictive group. A missing log-likelihood is
    added if the fit is unweighted and within `MAX_POINTWISE_SIZE`.
    """
    first_posterior = posteriors[0]
    result = idata.copy()
    rng = np.random.default_rng(first_posterior.options.seed)
    vectors = np.concatenate([each.parameter_vectors for each in posteriors])
    if first_posterior.options.method != "ml":
        model, custom_variables = first_posterior.model, _find_custom_prior_variables(first_posterior)
        prior = _build_parameter_dataset(model, prior_draws.sample_prior(model, _PRIOR_DRAW_COUNT, rng)[None])
        densities = prior_draws.compute_log_densities(model, vectors)
        log_prior = xr.Dataset(
            {name: (SAMPLE_DIMS, each) for name, each in densities.items()}, _build_draw_coords(vectors)
        )
        result["prior"] = prior.drop_vars(custom_variables, errors="ignore")
        result["log_prior"] = log_prior.drop_vars(custom_variables, errors="ignore")
    if first_posterior.data.weights is None:
        thinning_step = -(-vectors[..., 0].size * len(first_posterior.data) // MAX_POINTWISE_SIZE)
        result["posterior_predictive"] = _simulate_replicates(posteriors, thinning_step, rng, progress)
        if "log_likelihood" not in result and thinning_step == 1:
            result["log_likelihood"] = compute_pointwise_log_likelihood(posteriors).to_dataset()
    return result


def _find_custom_prior_variables(posterior: Posterior) -> set[str]:
    """Return the variables whose prior depends on one that was set in the user's PyMC model."""
    custom_indices = set(posterior.custom_model.priors if posterior.custom_model else ())
    if not custom_indices:
        return set()
    model = posterior.model
    rng = np.random.default_rng(0)
    vectors = prior_draws.sample_prior(model, 1, rng)
    perturbed = vectors.copy()
    custom_directions = np.linalg.inv(model.priors.contrast_matrix)[:, list(custom_indices)]
    perturbed[:, : len(model.priors.names)] += custom_directions.sum(axis=1)
    before, after = (parameter_transforms.to_named_parameters(model.design, each) for each in (vectors, perturbed))
    groups = {model.priors.names[index].group for index in custom_indices}
    groups |= {"site_effect"} if groups & set(parameter_transforms.SITE_GROUPS) else set()
    return groups | {name for name in before if not np.allclose(before[name], after[name], rtol=1e-9)}


def _simulate_replicates(
    posteriors: Sequence[Posterior], thinning_step: int, rng: np.random.Generator, progress: Progress
) -> xr.Dataset:
    """Simulate each subject's event count for every `thinning_step`-th draw of each chain."""
    draws = np.arange(posteriors[0].parameter_vectors.shape[1])[::thinning_step]
    chains: list[list[np.ndarray]] = []
    for posterior in posteriors:
        replicator = Replicator(posterior.design, posterior.data)
        for chain in posterior.parameter_vectors:
            progress("Simulating replicas", len(chains) / (len(posteriors) * len(posterior.parameter_vectors)))
            pairs = zip(chain[draws], rng.spawn(len(draws)), strict=True)
            chains.append(map_in_threads(partial(_simulate_counts, replicator), pairs))
    coords = {"chain": np.arange(len(chains)), "draw": draws, "subject": posterior.data.ids}
    return xr.DataArray(np.array(chains), coords, name="events").to_dataset()


def _simulate_counts(replicator: Replicator, vector_and_rng: tuple[np.ndarray, np.random.Generator]) -> np.ndarray:
    return replicator.simulate_event_counts(*vector_and_rng)


def _build_parameter_dataset(model: ResolvedModel, vectors: np.ndarray) -> xr.Dataset:
    """Convert parameter vectors, shaped (chain, draw, parameter), to a dataset of named variables."""
    design = model.design
    dims = parameter_transforms.get_dims(design)
    named = parameter_transforms.to_named_parameters(design, vectors) | model.extract_hyperparameters(vectors)
    variables = {name: ([*SAMPLE_DIMS, *dims.get(name, ())], draws) for name, draws in named.items()}
    coords = _build_draw_coords(vectors) | parameter_transforms.get_coords(design)
    if design.sites is not None:
        variables["site_effect"] = ([*SAMPLE_DIMS, "site_hazard", "site"], vectors[..., design.sites.indices.T])
        coords["site"] = list(map(str, design.sites.levels))
    dataset = xr.Dataset(variables, coords)
    for name in _DESCRIPTIONS.keys() & variables.keys():
        dataset[name].attrs["description"] = _DESCRIPTIONS[name]
    return dataset


def _build_draw_coords(array: np.ndarray) -> dict:
    chain_count, draw_count = array.shape[:2]
    return {"chain": np.arange(chain_count), "draw": np.arange(draw_count)}
