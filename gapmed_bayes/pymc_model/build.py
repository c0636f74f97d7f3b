"""Construction of a model as an ordinary `pm.Model`, with the likelihood kernel as an Op."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numba
import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.gradient import DisconnectedType, grad_not_implemented
from pytensor.graph import Apply, Op
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.inference.approximations import draw_antithetic_normal
from gapmed_bayes.inference.fitting import validate_entry_adjustment, validate_no_outcome_covariates
from gapmed_bayes.inference.likelihood_standard_errors import estimate_likelihood_standard_errors
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.inference.modes import find_modes
from gapmed_bayes.likelihood.kernel import evaluate_likelihood, unpack_by_subject
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, pack_likelihood_data, with_weights
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.resolved_model import ResolvedModel, resolve_model, resolve_user_priors
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms.term import Variables
from gapmed_bayes.pymc_model import hazards
from gapmed_bayes.pymc_model.offsets import declare_offset, group_by_hazard
from gapmed_bayes.pymc_model.parameters import InitializationInfo, ParameterDeclarer
from gapmed_bayes.pymc_model.trace import (
    METADATA_NAME,
    QUADRATURE_LEVEL,
    encode_metadata,
    format_offset_name,
    validate_unweighted,
)
from gapmed_bayes.simulation.datasets import Replicator


class SubjectLikelihoods(Op):
    """An Op from the parameter vector to each subject's log-likelihood and the gradient of their sum."""

    def __init__(self, packed: PackedLikelihoodData) -> None:
        self.packed = packed

    def compute_outputs(self, parameter_vector: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        result = evaluate_likelihood(np.array(parameter_vector, float), self.packed)
        return unpack_by_subject(self.packed, result.subjects), result.gradient

    def make_node(self, parameter_vector: Any) -> Apply:  # type: ignore[override]
        parameter_vector = pt.as_tensor(parameter_vector)
        return Apply(
            self,
            [parameter_vector],
            [pt.tensor(dtype="float64", shape=(len(self.packed.order),)), parameter_vector.type()],
        )

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        for output, result in zip(outputs, self.compute_outputs(*inputs), strict=True):
            output[0] = result

    def pullback(self, inputs: Any, outputs: Any, cotangents: Any) -> list:
        (parameter_vector,), (_, gradient), (weights, of_gradient) = inputs, outputs, cotangents
        if not isinstance(of_gradient.type, DisconnectedType):
            return [grad_not_implemented(self, 0, parameter_vector, "The likelihood has no second derivative.")]
        return [WeightedGradient(self.packed)(parameter_vector, weights, gradient)]


class WeightedGradient(Op):
    """An Op that returns the gradient of the weighted sum of the subjects' log-likelihoods.

    Its inputs are the parameter vector, a weight for each subject, and the gradient of the unweighted sum.
    """

    def __init__(self, packed: PackedLikelihoodData) -> None:
        self.packed = packed

    def compute_outputs(self, parameter_vector: np.ndarray, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        if (weights == 1).all():  # as in any model that does not weight the subjects itself
            return np.array(gradient)
        return evaluate_likelihood(np.array(parameter_vector, float), with_weights(self.packed, weights)).gradient

    def make_node(self, parameter_vector: Any, weights: Any, gradient: Any) -> Apply:  # type: ignore[override]
        return Apply(self, [parameter_vector, weights, gradient], [parameter_vector.type()])

    def perform(self, node: Any, inputs: Any, outputs: Any) -> None:
        (output,) = outputs
        output[0] = self.compute_outputs(*inputs)


# Both call the cached kernel in object mode, so that no model compiles it again.


@register_funcify_and_cache_key(SubjectLikelihoods)
def _funcify_subject_likelihoods(op: SubjectLikelihoods, **_: Any) -> tuple[Any, None]:
    evaluate = op.compute_outputs

    @numba_njit
    def call_kernel(parameter_vector: np.ndarray) -> tuple:
        with numba.objmode(subjects="float64[::1]", gradient="float64[::1]"):
            subjects, gradient = evaluate(parameter_vector)
        return subjects, gradient

    return call_kernel, None


@register_funcify_and_cache_key(WeightedGradient)
def _funcify_weighted_gradient(op: WeightedGradient, **_: Any) -> tuple[Any, None]:
    evaluate = op.compute_outputs

    @numba_njit
    def call_kernel(parameter_vector: np.ndarray, weights: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        with numba.objmode(weighted="float64[::1]"):
            weighted = evaluate(parameter_vector, weights, gradient)
        return weighted

    return call_kernel, None


def build_pymc_model(
    spec: Spec, data: FollowUp, latent: bool, offsets: Mapping[str, Any], priors: Mapping[str, Any]
) -> pm.Model:
    """Declare the priors and likelihood in the active `pm.Model`, or in a new one."""
    validate_unweighted(data, "build")
    custom_variables = {key: prior for key, prior in priors.items() if not isinstance(prior, Prior)}
    chosen_priors = {key: prior for key, prior in {**spec.priors, **priors}.items() if key not in custom_variables}
    model = resolve_model(spec.replace(priors=chosen_priors), data)
    custom_indices = _find_custom_indices(model, chosen_priors, custom_variables)
    validate_entry_adjustment(model.design, data)
    validate_no_outcome_covariates(model.design, data)
    by_hazard = group_by_hazard(model.design, offsets)
    initialization = _compute_initialization(model, pack_likelihood_data(model, data, QUADRATURE_LEVEL))

    with pm.Model.get_context(error_if_none=False) or pm.Model() as pymc_model:
        pymc_model.add_coords(parameter_transforms.get_coords(model.design) | {"subject": data.ids})
        parameter_vector = ParameterDeclarer(model, initialization).declare_all(custom_variables, custom_indices)
        for h, group in by_hazard.items():
            offset = declare_offset(group, data.get_entry_covariates())
            named_offset = pm.Deterministic(format_offset_name(model.design.hazards[h].event), offset, dims="subject")
            parameter_vector = pt.concatenate([parameter_vector, named_offset])
        if by_hazard:
            model = replace(model, design=model.design.with_offsets(data.ids, list(by_hazard)))
        _declare_likelihood(model, data, parameter_vector, latent)
        pm.Data(METADATA_NAME, encode_metadata(spec, data, chosen_priors, custom_indices, by_hazard))
    return pymc_model


def _find_custom_indices(
    model: ResolvedModel, chosen_priors: dict[str, Prior], custom_variables: dict[str, Any]
) -> list[int]:
    """Return the indices of the prior parameters that `custom_variables` replace.

    A prior for one parameter takes precedence over a variable for its group.
    """
    prior_by_index = resolve_user_priors(chosen_priors | custom_variables, model.priors.names)
    indices = sorted(index for index, prior in prior_by_index.items() if not isinstance(prior, Prior))
    if nested_names := [model.priors.names[index] for index in indices if model.priors.priors[index].nested_priors]:
        raise ModelError(
            f"priors: a custom variable for {format_truncated_list(nested_names)} with a nested prior on the rest "
            "of its group is not supported. Pass one variable for the whole group."
        )
    return indices


@with_one_blas_thread
def _compute_initialization(model: ResolvedModel, packed: PackedLikelihoodData) -> InitializationInfo:
    """Return initial values and scales at the posterior mode, ignoring offsets and custom priors."""
    log_posterior = build_log_posterior(model, packed)
    mode = find_modes(log_posterior)[0]
    draws = draw_antithetic_normal(mode.position, mode.joint_covariance, 40, np.random.default_rng(0))
    draws = (mode.position + draws) / 2  # half a posterior SD wide
    return InitializationInfo(
        log_posterior.to_parameter_vectors(mode.position),
        log_posterior.to_parameter_vectors(draws),
        estimate_likelihood_standard_errors(model, packed, np.empty(0)),
    )


def _declare_likelihood(model: ResolvedModel, data: FollowUp, parameter_vector: Any, latent: bool) -> None:
    """Declare the observed variable `events`: each subject's event count, with the density of the whole history."""
    replicator = Replicator(model.design, data)
    observed = data.recurrence_counts + data.died
    marginal = SubjectLikelihoods(pack_likelihood_data(model, data, QUADRATURE_LEVEL))
    frailties = [hazards.declare_random_effects(model.design, parameter_vector)] if latent else []

    def compute_logp(_: Any, parameter_vector: Any, *frailties: Any) -> Any:
        if latent:
            stacked = frailties[0].reshape((-1, len(data)))  # a tensor of unknown static shape cannot be unpacked
            variables = Variables(parameter_vector.ravel(), stacked[0], stacked[1], stacked[2:])
            return hazards.build_log_likelihoods(model, data, variables)
        log_likelihoods, _gradient = marginal(parameter_vector.ravel(), return_list=True)  # type: ignore[misc]
        return log_likelihoods

    def draw_event_counts(
        parameter_vector: np.ndarray, *frailties: np.ndarray, rng: np.random.Generator, size: Any
    ) -> np.ndarray:
        given_frailties = frailties[0].reshape(-1, len(data)) if latent else None
        return replicator.simulate_event_counts(parameter_vector.ravel(), rng, given_frailties)

    signature = "(v),(f,s)->()" if latent else "(v)->()"
    pm.CustomDist(
        "events",
        parameter_vector,
        *frailties,
        logp=compute_logp,
        random=draw_event_counts,
        signature=signature,
        observed=observed,
        dims="subject",
        dtype="int64",
    )
