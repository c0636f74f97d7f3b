"""The part of the log prior that PyMC evaluates: priors that are not normal, and with them any site effects.

PyMC gives each variable an unconstrained coordinate. Variables and coordinates have the same order: the prior
parameters that PyMC evaluates, then the site effects, then the hyperparameters. Only `_compile_function` uses
PyTensor's internals.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from gapmed_bayes.inference.compiled_log_posterior import SOFTPLUS_SHARPNESS
from gapmed_bayes.inference.likelihood_standard_errors import TYPICAL_SCALES, estimate_likelihood_standard_errors
from gapmed_bayes.inference.log_prior import KernelResult, UnpackedPositions
from gapmed_bayes.likelihood.packing import PackedLikelihoodData
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE, compute_kink_smoothing, get_default_transform
from gapmed_bayes.model.priors.joint_prior import PriorBlock
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.priors.pymc_variables import (
    PartlyCentred,
    Register,
    declare_site_effects,
    declare_variable,
    format_site_effect_name,
)
from gapmed_bayes.model.resolved_model import ResolvedModel


class _Softplus(Transform):
    """The softplus transform, which keeps a parameter positive as in the compiled log posterior.

    Under a log transform, its dependence on the other parameters would be more nonlinear.
    """

    def __init__(self, unit: Any) -> None:
        self.unit = unit

    def forward(self, value: Any, *inputs: Any) -> Any:
        return value / self.unit + pt.log1mexp(-SOFTPLUS_SHARPNESS * value / self.unit) / SOFTPLUS_SHARPNESS

    def backward(self, value: Any, *inputs: Any) -> Any:
        return self.unit * pt.softplus(SOFTPLUS_SHARPNESS * value) / SOFTPLUS_SHARPNESS

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        return pt.log(self.unit) - pt.softplus(-SOFTPLUS_SHARPNESS * value)


class _VariableSpec(NamedTuple):
    """One PyMC variable: its name, its entries' priors, and their indices among the variables."""

    name: str
    priors: tuple[Prior, ...]
    indices: tuple[int, ...]


@dataclass(frozen=True)
class PriorGraph:
    """Functions of the coordinates or the variables, and of each variable's likelihood standard error.

    That is the standard error that `PartlyCentred` takes, or else the variable's unit. The fields hold no data, so that
    refits and the trials of a study share one compilation.
    """

    blocks: tuple[_VariableSpec, ...]
    site_events: tuple[str, ...]
    site_count: int
    site_sds: tuple[int | Prior, ...]  # an index among the variables, or a fixed prior
    site_correlations: tuple[int | Prior, ...]
    hyperparameters: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(np.size(indices) for indices in self._indices_by_name.values())

    @cached_property
    def variables_function(self) -> Callable:
        """The compiled function (coordinates, standard errors) → (variables,)."""
        coordinates, standard_errors = self._make_inputs(2)
        variables, _, _ = self._build_log_prior(coordinates, standard_errors)
        return _compile_function([coordinates, standard_errors], [variables])

    @cached_property
    def density_function(self) -> Callable:
        """The compiled function that returns the log prior and the log posterior's gradient in the coordinates.

        Its arguments are the coordinates, the standard errors, the other terms' gradient in the variables, and
        `use_smoothed_prior`, which is 1 for the mode search and 0 otherwise.
        """
        coordinates, standard_errors, remainder_gradient = self._make_inputs(3)
        use_smoothed_prior = pt.dscalar()
        variables, log_prior, smoothing_penalty = self._build_log_prior(coordinates, standard_errors)
        log_prior += use_smoothed_prior * smoothing_penalty
        gradient = pt.grad(log_prior + pt.sum(remainder_gradient * variables), coordinates)
        return _compile_function(
            [coordinates, standard_errors, remainder_gradient, use_smoothed_prior], [log_prior, gradient]
        )

    @cached_property
    def coordinates_function(self) -> Callable:
        """The function (variables, standard errors) → coordinates. It is seldom called, so it is not compiled."""
        variables, standard_errors = self._make_inputs(2)
        by_name = {}

        def register_variable(name: str, distribution: Any, partly_centred: bool) -> Any:
            value = variables[self._indices_by_name[name]]
            transform = self._choose_transform(name, distribution, partly_centred, standard_errors)
            by_name[name] = transform.forward(value, *distribution.owner.inputs) if transform else value
            return value

        self._declare_variables(register_variable)
        result = self._concatenate_in_order(by_name)
        return pytensor.function([variables, standard_errors], result, mode=UNCOMPILED_MODE, on_unused_input="ignore")

    def _build_log_prior(self, coordinates: Any, standard_errors: Any) -> tuple[Any, Any, Any]:
        """Return the variables, the log prior with its Jacobians, and the penalty that gives it a smooth mode."""
        by_name, terms, smoothing_penalties = {}, [], []
        families = {block.name: block.priors[0].family for block in self.blocks}

        def register_variable(name: str, distribution: Any, partly_centred: bool) -> Any:
            value, jacobian = coordinates[self._indices_by_name[name]], 0.0
            if transform := self._choose_transform(name, distribution, partly_centred, standard_errors):
                jacobian = transform.log_jac_det(value, *distribution.owner.inputs).sum()
                value = transform.backward(value, *distribution.owner.inputs)
            term = pm.logp(distribution, value).sum() + jacobian
            terms.append(term)
            smoothing_penalties.append(compute_kink_smoothing(families.get(name, ""), distribution, value).sum())
            if name in self._centred_hyperparameter_counts:
                smoothing_penalties.append(self._centred_hyperparameter_counts[name] * term)
            by_name[name] = value
            return value

        self._declare_variables(register_variable)
        return self._concatenate_in_order(by_name), pt.add(*terms), pt.add(*smoothing_penalties)

    @cached_property
    def _centred_hyperparameter_counts(self) -> dict[str, int]:
        """The number of prior parameters that share each hyperparameter of a prior that is not partly centred.

        Each of them moves the mode towards a scale of 0. Adding the log hyperprior once more for each counteracts that.
        """
        centred = [block for block in self.blocks if not block.priors[0].is_partly_centred]
        return {
            name: len(block.indices) for block in centred for name, _ in block.priors[0].iterate_hyperpriors(block.name)
        }

    def _declare_variables(self, register: Register) -> None:
        """Declare every variable through the callback `register`."""
        prior_parameters: dict[int, Any] = {}
        for name, priors, indices in self.blocks:
            arguments = PriorBlock(name, np.array(indices), priors).numeric_arguments
            variable = declare_variable(name, priors[0], arguments, (len(indices),), register)
            prior_parameters |= {index: variable[k] for k, index in enumerate(indices)}

        def get_value(source: int | Prior) -> Any:
            return np.array(source.arguments["value"]) if isinstance(source, Prior) else prior_parameters[source]

        sds, correlations = list(map(get_value, self.site_sds)), list(map(get_value, self.site_correlations))
        declare_site_effects(self.site_events, self.site_count, sds, correlations, register)

    def _choose_transform(self, name: str, distribution: Any, partly_centred: bool, standard_errors: Any) -> Any:
        if partly_centred:
            return PartlyCentred(standard_errors[self._indices_by_name[name]])
        priors = [prior for block in self.blocks if block.name == name for prior in block.priors]
        if priors and all(prior.get_support() == (0, np.inf) for prior in priors):
            return _Softplus(standard_errors[self._indices_by_name[name]])
        return get_default_transform(distribution)

    @cached_property
    def _indices_by_name(self) -> dict[str, np.ndarray]:
        indices = {block.name: np.array(block.indices) for block in self.blocks}
        next_index = sum(map(len, indices.values()))
        for event in self.site_events:
            indices[format_site_effect_name(event)] = next_index + np.arange(self.site_count)
            next_index += self.site_count
        return indices | {name: np.array(next_index + k) for k, name in enumerate(self.hyperparameters)}

    def _make_inputs(self, count: int) -> list[Any]:
        return [pt.tensor(dtype="float64", shape=(self.size,)) for _ in range(count)]

    def _concatenate_in_order(self, by_name: dict[str, Any]) -> Any:
        indices = np.hstack([self._indices_by_name[name] for name in by_name])
        return pt.concatenate([pt.atleast_1d(tensor) for tensor in by_name.values()])[np.argsort(indices)]


def get_prior_graph(model: ResolvedModel, prior_indices: np.ndarray) -> PriorGraph:
    """Return the graph of the prior parameters at `prior_indices`, which must be increasing."""
    design, priors = model.design, model.priors
    variable_indices = {index: k for k, index in enumerate(prior_indices.tolist())}

    def list_sources(group: str) -> tuple[int | Prior, ...]:
        indices = design.find_parameter_indices(group)
        return tuple(variable_indices.get(index, priors.priors[index]) for index in indices)

    graph = PriorGraph(
        blocks=tuple(
            _VariableSpec(block.name, block.priors, tuple(variable_indices[index] for index in block.indices))
            for block in priors.build_blocks(prior_indices)
        ),
        site_events=tuple(design.list_events(design.sites)) if design.sites else (),
        site_count=len(design.sites.levels) if design.sites else 0,
        site_sds=list_sources("site_sd"),
        site_correlations=list_sources("site_correlation"),
        hyperparameters=tuple(priors.hyperpriors),
    )
    return _get_cached_graph(graph)


@lru_cache(maxsize=32)
def _get_cached_graph(graph: PriorGraph) -> PriorGraph:
    """Return the first graph seen that equals `graph`, whose functions may already be compiled."""
    return graph


def _compile_function(inputs: list[Any], outputs: list[Any]) -> Callable:
    """Compile a graph to a bare numba function. PyTensor's wrapper is slower, and not thread-safe."""
    return pm.compile(inputs, outputs, mode="NUMBA", on_unused_input="ignore").vm.jit_fn


@dataclass(frozen=True, eq=False)
class PyMCLogPrior:
    """The `LogPrior` of a model with priors that the kernel cannot evaluate.

    PyMC's coordinates are `center + width · position[position_indices]`. Those after the first `len(prior_indices)` are
    the position's last entries.
    """

    model: ResolvedModel
    graph: PriorGraph
    prior_indices: np.ndarray  # the prior parameters that PyMC evaluates
    free_indices: np.ndarray  # their indices in a position
    position_indices: np.ndarray
    center: np.ndarray
    width: np.ndarray
    likelihood_standard_error: np.ndarray

    @property
    def size(self) -> int:
        return len(self.model.priors.free_indices) + len(self.position_indices) - len(self.prior_indices)

    def complete_density(self, position: np.ndarray, result: KernelResult, smooth: bool) -> tuple[float, np.ndarray]:
        """Add PyMC's log prior to `result`, and return the log posterior and its gradient in `position`."""
        variable_gradient = np.zeros(len(self.position_indices))
        by_prior_parameter, by_site, _ = self._split_variables(variable_gradient)
        by_prior_parameter[:] = result.free_gradient[self.free_indices] / self.model.priors.unit[self.prior_indices]
        by_site[:] = result.group_effect_gradient[: len(by_site)]  # any offsets follow the site effects
        log_prior, coordinate_gradient = self.graph.density_function(
            self._to_coordinates(position), self.likelihood_standard_error, variable_gradient, np.array(float(smooth))
        )
        gradient = np.empty(len(position))
        gradient[: len(result.free_gradient)] = result.free_gradient
        gradient[self.position_indices] = self.width * coordinate_gradient
        return result.log_density + float(log_prior), gradient

    def _to_coordinates(self, positions: np.ndarray) -> np.ndarray:
        return self.center + self.width * positions[..., self.position_indices]

    def unpack_positions(self, positions: np.ndarray) -> UnpackedPositions:
        """Return the free prior parameters, the site effects and the hyperparameters at `positions`."""
        variables = np.ascontiguousarray(self._to_coordinates(positions))
        for row in variables.reshape(-1, variables.shape[-1]):
            (row[:],) = self.graph.variables_function(row, self.likelihood_standard_error)
        prior_parameters, site_effects, hyperparameters = self._split_variables(variables)
        priors, indices = self.model.priors, self.prior_indices
        free = positions[..., : len(priors.free_indices)].copy()
        free[..., self.free_indices] = (prior_parameters - priors.origin[indices]) / priors.unit[indices]
        return UnpackedPositions(free, site_effects, hyperparameters)

    def to_position(self, free: np.ndarray, parameter_vector: np.ndarray) -> np.ndarray:
        """Return the position of `parameter_vector`, taking the entries that PyMC does not handle from `free`."""
        design = self.model.design
        prior_parameters = self.model.priors.to_prior_parameters(parameter_vector)[self.prior_indices]
        site_effects, hyperparameters = design.extract_site_effects(parameter_vector), parameter_vector[design.size :]
        return self._assemble_position(free, np.concatenate([prior_parameters, site_effects, hyperparameters]))

    def make_initial_position(self, free: np.ndarray) -> np.ndarray:
        """Return a position near the free prior parameters `free`, inside the support of each prior."""
        priors = self.model.priors
        variables = np.zeros(len(self.position_indices))
        for k, (index, free_index) in enumerate(zip(self.prior_indices, self.free_indices, strict=True)):
            requested = priors.origin[index] + priors.unit[index] * free[free_index]
            requested = TYPICAL_SCALES["site_sd"] if priors.names[index].group == "site_sd" else requested
            variables[k] = _clip_to_support(priors.priors[index], requested, priors.unit[index])
        hyperpriors = priors.hyperpriors.values()
        variables[len(variables) - len(hyperpriors) :] = [_clip_to_support(prior, 0.0, 10.0) for prior in hyperpriors]
        return self._assemble_position(free, variables)

    def _assemble_position(self, free: np.ndarray, variables: np.ndarray) -> np.ndarray:
        position = np.r_[free, np.zeros(self.size - len(free))]
        coordinates = self.graph.coordinates_function(variables, self.likelihood_standard_error)
        position[self.position_indices] = (coordinates - self.center) / self.width
        return position

    def _split_variables(self, variables: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return views of the prior parameters, the site effects and the hyperparameters in `variables`."""
        start, stop = len(self.prior_indices), variables.shape[-1] - len(self.graph.hyperparameters)
        return variables[..., :start], variables[..., start:stop], variables[..., stop:]


def build_pymc_log_prior(
    model: ResolvedModel, prior_indices: np.ndarray, packed: PackedLikelihoodData, offsets: np.ndarray
) -> PyMCLogPrior:
    """Build the log prior of the prior parameters at `prior_indices`, the site effects and the hyperparameters."""
    priors = model.priors
    graph = get_prior_graph(model, prior_indices)
    free_indices = np.searchsorted(priors.free_indices, prior_indices)
    later_indices = len(priors.free_indices) + np.arange(graph.size - len(prior_indices))
    hyperparameter_indices, site_indices = np.split(later_indices, [len(graph.hyperparameters)])
    position_indices = np.r_[free_indices, site_indices, hyperparameter_indices]
    center = np.zeros(graph.size)
    width = np.ones(graph.size)
    all_standard_errors = estimate_likelihood_standard_errors(model, packed, offsets)
    standard_errors = np.r_[
        all_standard_errors[prior_indices],
        model.design.extract_site_effects(all_standard_errors),
        all_standard_errors[model.design.size :],
    ]
    for k, index in enumerate(prior_indices):
        prior = priors.priors[index]
        if prior.is_partly_centred:
            continue
        standard_errors[k] = priors.unit[index]
        if np.isinf(prior.get_support()).all():  # PyMC applies no transform
            center[k], width[k] = priors.origin[index], priors.unit[index]
    return PyMCLogPrior(model, graph, prior_indices, free_indices, position_indices, center, width, standard_errors)


def _clip_to_support(prior: Prior, value: float, unit: float) -> float:
    """Return `value`, clipped to lie a margin inside the support of `prior`."""
    low, high = prior.get_support()
    margin = min(0.1 * unit, 0.25 * (high - low))
    return float(np.clip(value, low + margin, high - margin))
