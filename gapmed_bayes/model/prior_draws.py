"""Draws from a model's priors and of new sites' effects, and the log prior density of given draws."""

from dataclasses import replace

import numpy as np
import pandas as pd

from gapmed_bayes.model.design import Design
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.model.terms.group_effects import factorize_site_covariance


def transform_to_site_effects(design: Design, parameter_vector: np.ndarray, normals: np.ndarray) -> np.ndarray:
    """Convert (..., sites, hazards) standard normals to site effects, by the SDs and correlations in the vector."""
    sds = parameter_vector[..., design.find_parameter_indices("site_sd")]
    correlations = parameter_vector[..., design.find_parameter_indices("site_correlation")]
    factors = np.vectorize(factorize_site_covariance, signature="(h),(c)->(h,h)")(sds, correlations)
    return normals @ factors.mT


def resample_site_effects(design: Design, parameter_vector: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the (..., parameters) of `parameter_vector`, followed by newly drawn effects for the design's sites."""
    if design.sites is None:
        return parameter_vector
    result = np.zeros((*parameter_vector.shape[:-1], design.size))
    result[..., : len(design.parameters)] = parameter_vector[..., : len(design.parameters)]
    normals = rng.normal(size=(*parameter_vector.shape[:-1], *design.sites.indices.shape))
    result[..., design.sites.indices] = transform_to_site_effects(design, parameter_vector, normals)
    return result


def find_new_sites(design: Design, table: pd.DataFrame) -> pd.Index:
    """Return the sites in `table` that the design lacks."""
    if design.sites is None:
        return pd.Index([])
    levels = pd.Index(table[design.sites.column].astype(object)).unique()
    return levels[~levels.isin(design.sites.levels)]


def add_sites(
    design: Design, parameter_vector: np.ndarray, levels: pd.Index, rng: np.random.Generator
) -> tuple[Design, np.ndarray]:
    """Return the design with the sites in `levels` added, and the parameter vector with new effects for them."""
    if design.sites is None or levels.empty:
        return design, parameter_vector
    shape = (len(levels), len(design.sites.hazards))
    leading_shape = parameter_vector.shape[:-1]
    normals = rng.normal(size=(*leading_shape, *shape))
    new_effects = transform_to_site_effects(design, parameter_vector, normals).reshape(*leading_shape, -1)
    indices = np.r_[design.sites.indices, parameter_vector.shape[-1] + np.arange(new_effects.shape[-1]).reshape(shape)]
    sites = replace(design.sites, levels=design.sites.levels.append(levels), indices=indices)
    return replace(design, sites=sites), np.concatenate([parameter_vector, new_effects], axis=-1)


def sample_prior(model: ResolvedModel, draw_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return (draw_count, vector size) parameter vectors drawn from the prior. Any offsets are 0."""
    priors, design = model.priors, model.design
    prior_parameters = np.tile(priors.values_at_origin, (draw_count, 1))
    hyperparameters: dict[str, np.ndarray] = {}
    for block in priors.build_blocks():
        if block.prior.has_compiled_density:
            arguments = block.numeric_arguments
            normal = rng.normal(arguments.get("mu", 0), arguments["sigma"], (draw_count, len(block.indices)))
            prior_parameters[:, block.indices] = normal if block.prior.family == "Normal" else np.abs(normal)
        else:
            from gapmed_bayes.model.priors import pymc_variables

            block_draws = pymc_variables.sample_block(block, draw_count, rng)
            prior_parameters[:, block.indices] = block_draws.pop(block.name)
            hyperparameters |= block_draws
    parameters = np.linalg.solve(priors.contrast_matrix, prior_parameters.T).T
    parameter_vectors = resample_site_effects(design, parameters, rng)
    offsets = np.zeros((draw_count, design.size - parameter_vectors.shape[1]))
    return np.hstack([parameter_vectors, offsets, *hyperparameters.values()])


def compute_log_densities(model: ResolvedModel, parameter_vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Return the log prior density of each group and hyperparameter, summed over its members.

    `parameter_vectors` may have leading axes. A nested prior is part of the model's structure, as the frailty's
    distribution is, so only its hyperpriors are included.
    """
    priors = model.priors
    prior_parameters = model.priors.to_prior_parameters(parameter_vectors)
    log_densities: dict[str, np.ndarray] = {}
    for block in priors.build_blocks():
        if not block.prior.nested_priors:
            group = priors.names[block.indices[0]].group
            by_member = _compute_log_density(block.prior, block.numeric_arguments, prior_parameters[..., block.indices])
            log_densities[group] = log_densities.get(group, 0) + by_member.sum(axis=-1)
    for name, draws in model.extract_hyperparameters(parameter_vectors).items():
        if not (prior := priors.hyperpriors[name]).nested_priors:
            log_densities[name] = _compute_log_density(prior, prior.arguments, draws)
    return log_densities


def _compute_log_density(prior: Prior, arguments: dict, values: np.ndarray) -> np.ndarray:
    if not prior.has_compiled_density:
        from gapmed_bayes.model.priors import distributions

        return distributions.compute_log_density(prior.family, arguments, values)
    z = (values - arguments.get("mu", 0)) / arguments["sigma"]
    tail_count = 1 if prior.family == "HalfNormal" else 2
    return -0.5 * z**2 - np.log(tail_count * arguments["sigma"] * np.sqrt(np.pi / 2))
