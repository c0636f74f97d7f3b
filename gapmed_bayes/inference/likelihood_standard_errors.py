"""The approximate standard errors that scale the coordinates of partly centred variables."""

import numpy as np

from gapmed_bayes.likelihood.kernel import evaluate_likelihood
from gapmed_bayes.likelihood.packing import PackedLikelihoodData
from gapmed_bayes.model.resolved_model import ResolvedModel

# The frailty's scale and the site SD at which the mode search starts and the likelihood standard errors are computed.
TYPICAL_SCALES = {"frailty_scale": 0.7, "own_loading": 0.5, "site_sd": 0.3}


def estimate_likelihood_standard_errors(
    model: ResolvedModel, packed: PackedLikelihoodData, offsets: np.ndarray
) -> np.ndarray:
    """Return an approximate likelihood standard error for each entry of the parameter vector.

    Only entries with a nested prior and site effects are estimated. The result only scales the sampler's coordinates,
    so the curvature at one typical point is sufficient.
    """
    design, priors = model.design, model.priors
    prior_parameters = priors.values_at_origin.copy()
    for group, typical in TYPICAL_SCALES.items():
        prior_parameters[design.find_parameter_indices(group)] = typical
    inverse_contrasts = np.linalg.inv(priors.contrast_matrix)
    parameter_vector = np.zeros(design.size)
    parameter_vector[: len(prior_parameters)] = inverse_contrasts @ prior_parameters
    parameter_vector[design.size - len(offsets) :] = offsets
    gradient = evaluate_likelihood(parameter_vector, packed).gradient
    step = 1e-4
    information = np.zeros(len(model.names))

    for index in (index for index in priors.free_indices if priors.priors[index].is_partly_centred):
        direction = np.zeros(design.size)
        direction[: len(prior_parameters)] = inverse_contrasts[:, index] * priors.unit[index]
        change = gradient - evaluate_likelihood(parameter_vector + step * direction, packed).gradient
        information[index] = change @ direction / step / priors.unit[index] ** 2
    # Sites share no subject, so all of one hazard's site effects are perturbed at once.
    for site_indices in design.sites.indices.T if design.sites else ():
        perturbed = parameter_vector.copy()
        perturbed[site_indices] += step
        information[site_indices] = (gradient - evaluate_likelihood(perturbed, packed).gradient)[site_indices] / step
    return np.maximum(np.abs(information), 1e-12) ** -0.5
