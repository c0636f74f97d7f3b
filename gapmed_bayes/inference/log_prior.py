"""The log prior over unconstrained positions: its interface, and the compiled implementation for normal priors.

A position has an entry for each free prior parameter, then for each hyperparameter, and last for each site effect.

The likelihood is unchanged when the frailty's scale and loadings all change sign. If the priors are too, the scale
may pass through 0 and is folded to be positive afterwards, which avoids a funnel in the sampler.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from gapmed_bayes.inference.compiled_log_posterior import NormalPriors
from gapmed_bayes.model.parameter_transforms import SITE_GROUPS
from gapmed_bayes.model.resolved_model import ResolvedModel


class UnpackedPositions(NamedTuple):
    """The variables at some positions. `free` is before the softplus, which the kernel applies."""

    free: np.ndarray
    site_effects: np.ndarray
    hyperparameters: np.ndarray


class KernelResult(NamedTuple):
    """The log-likelihood plus the normal priors, and its gradients."""

    log_density: float
    free_gradient: np.ndarray
    group_effect_gradient: np.ndarray


class LogPrior(Protocol):
    """A log prior, as the log posterior uses it. The compiled kernel evaluates its normal and half-normal part."""

    @property
    def size(self) -> int:
        """The length of a position."""

    def unpack_positions(self, positions: np.ndarray) -> UnpackedPositions:
        """Return the values at `positions`, which may have leading axes."""

    def complete_density(self, position: np.ndarray, result: KernelResult, smooth: bool) -> tuple[float, np.ndarray]:
        """Add the rest of the prior to `result`, and return the log posterior and its gradient in `position`."""

    def to_position(self, free: np.ndarray, parameter_vector: np.ndarray) -> np.ndarray:
        """Return the position of `parameter_vector`, whose free prior parameters before the softplus are `free`."""

    def make_initial_position(self, free: np.ndarray) -> np.ndarray:
        """Return a position near the free prior parameters `free`, inside the support of each prior."""


@dataclass(frozen=True)
class CompiledLogPrior:
    """The log prior of the usual model, which the kernel evaluates whole. It imports no PyMC and compiles no graph."""

    size: int

    def unpack_positions(self, positions: np.ndarray) -> UnpackedPositions:
        return UnpackedPositions(positions, positions[..., :0], positions[..., :0])

    def complete_density(self, position: np.ndarray, result: KernelResult, smooth: bool) -> tuple[float, np.ndarray]:
        return result.log_density, result.free_gradient

    def to_position(self, free: np.ndarray, parameter_vector: np.ndarray) -> np.ndarray:
        return free

    def make_initial_position(self, free: np.ndarray) -> np.ndarray:
        return free


@dataclass(frozen=True, eq=False)
class PriorPartition:
    """The division of a model's priors between the kernel and PyMC, and the sign symmetry that results.

    If `penalized_indices` is given, only the priors of the prior parameters at those indices are included.
    """

    model: ResolvedModel
    penalized_indices: np.ndarray | None
    force_pymc: bool

    def get_group_indices(self, *groups: str) -> np.ndarray:
        """Return the indices, in a position, of the free prior parameters of `groups`."""
        group_indices = self.model.design.find_parameter_indices(*groups)
        return np.flatnonzero(np.isin(self.model.priors.free_indices, group_indices))

    @cached_property
    def signed_scale_indices(self) -> np.ndarray:
        """The index of the frailty's scale if it may pass through 0, and otherwise an empty array."""
        priors = self.model.priors
        scale = self.model.design.find_parameter_indices("frailty_scale")
        for index in np.flatnonzero(priors.is_sign_symmetric):
            prior = priors.priors[index]
            if prior.is_fixed:
                is_symmetric = prior.arguments["value"] == 0
            elif not self._is_prior_included[index]:
                is_symmetric = True
            elif self.is_in_pymc[index]:
                is_symmetric = False
            else:
                is_symmetric = index in scale or prior.arguments.get("mu") == 0
            if not is_symmetric:
                return np.empty(0, int)
        return self.get_group_indices("frailty_scale")

    @cached_property
    def normal_priors(self) -> NormalPriors:
        """The normal and half-normal priors that the compiled log posterior evaluates."""
        priors = self.model.priors
        mean, precision = np.zeros((2, len(priors.free_indices)))
        positive = np.zeros(len(priors.free_indices), bool)
        positive[self.get_group_indices("frailty_scale")] = True
        for k, index in enumerate(priors.free_indices):
            prior, unit = priors.priors[index], priors.unit[index]
            if self.is_in_pymc[index]:
                positive[k] = False
            elif self._is_prior_included[index] and prior.has_compiled_density:
                mean[k] = (prior.arguments.get("mu", 0) - priors.origin[index]) / unit
                precision[k] = (unit / prior.arguments["sigma"]) ** 2
                positive[k] = prior.family == "HalfNormal"
        positive[self.signed_scale_indices] = positive[self.independent_loading_indices] = False
        return NormalPriors(mean, precision, positive, *priors.affine_transform)

    @cached_property
    def _is_prior_included(self) -> np.ndarray:
        """Whether each prior parameter's prior is included in the density."""
        included = self.model.priors.free_indices
        if self.penalized_indices is not None:
            included = np.intersect1d(included, self.penalized_indices)
        return np.isin(np.arange(len(self.model.priors.priors)), included)

    @cached_property
    def is_in_pymc(self) -> np.ndarray:
        """Whether PyMC evaluates each prior parameter's prior.

        The compiled log posterior takes a half-normal only if it starts at the parameter's origin. PyMC evaluates the
        sites' priors too, unless they have their default families and no other prior needs it.
        """
        priors = self.model.priors
        is_compiled = np.zeros(len(priors.names), bool)
        for index, (name, prior) in enumerate(zip(priors.names, priors.priors, strict=True)):
            if name.group == "site_correlation":
                is_compiled[index] = prior.is_uniform_correlation
            elif prior.has_compiled_density:
                is_compiled[index] = prior.family == "Normal" or priors.origin[index] == 0
        is_in_pymc = self._is_prior_included & (self.force_pymc | ~is_compiled)
        site_indices = self.model.design.find_parameter_indices(*SITE_GROUPS)
        if is_in_pymc.any() or not is_compiled[site_indices].all():
            is_in_pymc[site_indices] = self._is_prior_included[site_indices]
        return is_in_pymc

    @property
    def needs_pymc(self) -> bool:
        """Whether PyMC evaluates any prior, or site effects that have a fixed SD or correlation."""
        site_indices = self.model.design.find_parameter_indices(*SITE_GROUPS)
        return bool(self.is_in_pymc.any() or not self._is_prior_included[site_indices].all())

    @cached_property
    def independent_loading_indices(self) -> np.ndarray:
        """The indices of the other random effects' scales that may pass through 0. The likelihood is even in them."""
        indices = self.get_group_indices("own_loading", "marker_subject_sd")
        return indices[~self.is_in_pymc[self.model.priors.free_indices[indices]]]
