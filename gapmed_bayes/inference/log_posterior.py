"""The log posterior over unconstrained positions, which the mode search and every inference method use.

It is the likelihood kernel plus a `LogPrior`: the compiled one for normal and half-normal priors, one that adds site
effects to those, and otherwise PyMC's.

A joint mode of many site effects is a biased estimate of their SDs and of the frailty. So the mode search averages the
log density over a normal distribution of each site's coordinates, and adds that distribution's entropy. The result is
a variational lower bound on the marginal density of the other, *shared*, coordinates.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gapmed_bayes.core.jit import map_in_threads
from gapmed_bayes.inference import compiled_log_posterior
from gapmed_bayes.inference.likelihood_standard_errors import estimate_likelihood_standard_errors
from gapmed_bayes.inference.log_prior import CompiledLogPrior, KernelResult, LogPrior, PriorPartition
from gapmed_bayes.inference.site_log_prior import SiteLayout, SiteLogPrior
from gapmed_bayes.likelihood.packing import PackedLikelihoodData
from gapmed_bayes.model.resolved_model import ResolvedModel


class EvaluatedPositions(NamedTuple):
    """Positions with their log densities and gradients, one row for each."""

    positions: np.ndarray
    log_densities: np.ndarray
    gradients: np.ndarray

    def restore_rows(self, previous: EvaluatedPositions, mask: np.ndarray) -> EvaluatedPositions:
        """Overwrite the rows in `mask` with those of `previous`, as for rejected proposals, and return this object."""
        if mask.any():
            for field, previous_field in zip(self, previous, strict=True):
                field[mask] = previous_field[mask]
        return self


@dataclass(frozen=True, eq=False)
class LogPosterior:
    """The log posterior density of a model on packed data. `offsets` are fixed."""

    model: ResolvedModel
    packed: PackedLikelihoodData
    partition: PriorPartition
    prior: LogPrior
    offsets: np.ndarray
    use_smoothed_prior: bool = False
    site_roots: np.ndarray | None = None  # see `with_site_average`

    @property
    def size(self) -> int:
        return self.prior.size

    @property
    def shared_size(self) -> int:
        """The number of coordinates that precede the sites'."""
        sites = self.model.design.sites
        return self.size - (sites.indices.size if sites else 0)

    @property
    def is_compiled(self) -> bool:
        """Whether the kernel evaluates the whole density."""
        return isinstance(self.prior, CompiledLogPrior)

    def get_group_indices(self, *groups: str) -> np.ndarray:
        """Return the indices, in a position, of the free prior parameters of `groups`."""
        return self.partition.get_group_indices(*groups)

    def __call__(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the log density and its gradient at `position`."""
        if self.site_roots is None:
            return self._evaluate_position(position)
        offsets, entropy = self.site_cubature
        log_densities, gradients = zip(*map(self._evaluate_position, position + offsets), strict=True)
        return sum(log_densities) / len(offsets) + entropy, np.mean(gradients, axis=0)

    @cached_property
    def site_cubature(self) -> tuple[np.ndarray, float]:
        """The offsets of a third-degree cubature rule for the sites' normals, and their entropy up to a constant.

        The log density is a sum over the sites, so each offset moves all of them at once.
        """
        assert self.site_roots is not None
        hazard_count = len(self.site_roots)
        offsets = np.zeros((hazard_count, self.size))
        offsets[:, self.shared_size :] = hazard_count**0.5 * self.site_roots.reshape(hazard_count, -1)
        return np.r_[offsets, -offsets], np.linalg.slogdet(self.site_roots.T).logabsdet.sum()

    def _evaluate_position(self, position: np.ndarray) -> tuple[float, np.ndarray]:
        free, site_effects, _ = self.prior.unpack_positions(position)
        group_effects = np.concatenate([site_effects, self.offsets])
        (log_density,), (free_gradient,), (group_effect_gradient,) = compiled_log_posterior.compute_log_densities(
            np.array([free]), group_effects, self.partition.normal_priors, self.packed
        )
        result = KernelResult(log_density, free_gradient, group_effect_gradient)
        return self.prior.complete_density(position, result, self.use_smoothed_prior)

    def with_packed(self, packed: PackedLikelihoodData) -> LogPosterior:
        """Return a copy with the same priors and coordinates on `packed`, such as one with a finer quadrature."""
        return replace(self, packed=packed)

    def without_gradient(self) -> LogPosterior:
        """Return a faster copy whose log densities are the same, and whose gradients must not be used."""
        return self.with_packed(self.packed._replace(with_gradient=0))

    def with_smoothed_prior(self) -> LogPosterior:
        """Return a copy for modes and Hessians, whose priors have their kinks smoothed and their funnels removed."""
        return replace(self, use_smoothed_prior=True)

    def with_site_average(self, site_roots: np.ndarray | None) -> LogPosterior:
        """Return a copy that averages over normal site coordinates around each position, or is exact for None.

        `site_roots` has the symmetric (hazards, hazards, sites) square roots of their covariances.
        """
        return replace(self, site_roots=site_roots)

    def evaluate_batch(self, positions: np.ndarray) -> EvaluatedPositions:
        """Return the log density and its gradient at each of the (count, size) `positions`."""
        if len(positions) and (self._is_large or not self.is_compiled):
            log_densities, gradients = zip(*self.map_evaluations(self, positions), strict=True)
            return EvaluatedPositions(positions, np.array(log_densities), np.array(gradients))
        log_densities, gradients, _ = compiled_log_posterior.compute_log_densities(
            np.ascontiguousarray(positions), self.offsets, self.partition.normal_priors, self.packed
        )
        return EvaluatedPositions(positions, log_densities, gradients)

    def map_evaluations[T](self, function: Callable[[np.ndarray], T], positions: np.ndarray) -> list[T]:
        """Apply `function`, which evaluates the likelihood, to each of `positions`, in threads for large data."""
        return map_in_threads(function, positions) if self._is_large else list(map(function, positions))

    @property
    def _is_large(self) -> bool:
        """Whether an evaluation takes longer than a transfer of the GIL, so that threads are faster."""
        return len(self.packed.rows) > 10_000

    def to_parameter_vectors(self, positions: np.ndarray) -> np.ndarray:
        """Return the parameter vector of each unconstrained position in `positions`."""
        free, sites, hyperparameters = self.prior.unpack_positions(self.fold_signs(positions))
        positive = self.partition.normal_priors.positive
        free[..., positive] = compiled_log_posterior.apply_softplus(free[..., positive])
        offsets = np.broadcast_to(self.offsets, (*free.shape[:-1], len(self.offsets)))
        return np.concatenate([self.model.priors.to_parameter_vector(free), sites, offsets, hyperparameters], axis=-1)

    def compute_jacobian(self, position: np.ndarray, step: float) -> np.ndarray:
        """Return the (shared size, parameter vector) derivatives of `to_parameter_vectors`, by forward differences."""
        stepped = self.to_parameter_vectors(position + step * np.eye(self.shared_size, self.size))
        return (stepped - self.to_parameter_vectors(position)) / step

    def to_position(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Return the position of one parameter vector. This is the inverse of `to_parameter_vectors`."""
        free = self.model.priors.to_free_parameters(parameter_vector)
        positive = self.partition.normal_priors.positive
        free[positive] = compiled_log_posterior.invert_softplus(free[positive])
        return self.prior.to_position(free, parameter_vector)

    def make_initial_position(self, free: np.ndarray) -> np.ndarray:
        """Return a position at about the free prior parameters `free`, or as near as their priors allow."""
        return self.prior.make_initial_position(free)

    def flip_signs(self, positions: np.ndarray) -> np.ndarray:
        """Return `positions` with the signs of the frailty's scale and loadings reversed."""
        symmetric_indices = np.flatnonzero(self.model.priors.is_sign_symmetric[self.model.priors.free_indices])
        flipped = positions.copy()
        flipped[..., symmetric_indices] *= -1
        return flipped

    def fold_signs(self, positions: np.ndarray) -> np.ndarray:
        """Return the equivalent positions in which the scales of all random effects are positive."""
        is_negative = (positions[..., self.partition.signed_scale_indices] < 0).any(axis=-1, keepdims=True)
        folded = np.where(is_negative, self.flip_signs(positions), positions)
        loading_indices = self.partition.independent_loading_indices
        folded[..., loading_indices] = np.abs(folded[..., loading_indices])
        return folded


def build_log_posterior(
    model: ResolvedModel,
    packed: PackedLikelihoodData,
    *,
    penalized_indices: np.ndarray | None = None,
    force_pymc: bool = False,
    offsets: np.ndarray | None = None,
) -> LogPosterior:
    """Return the log posterior of `model` on `packed`, with the compiled prior wherever that can be used.

    If `penalized_indices` is given, only the priors of the prior parameters at those indices are included.
    """
    offsets = np.empty(0) if offsets is None else offsets
    partition = PriorPartition(model, penalized_indices, force_pymc)
    prior: LogPrior = CompiledLogPrior(len(model.priors.free_indices))
    if partition.needs_pymc:
        from gapmed_bayes.inference.pymc_log_prior import build_pymc_log_prior

        prior = build_pymc_log_prior(model, np.flatnonzero(partition.is_in_pymc), packed, offsets)
    elif model.design.sites is not None:
        standard_errors = estimate_likelihood_standard_errors(model, packed, offsets)
        layout = SiteLayout(
            sd_indices=partition.get_group_indices("site_sd"),
            correlation_indices=partition.get_group_indices("site_correlation"),
            shared_size=len(model.priors.free_indices),
            information=np.ascontiguousarray(standard_errors[model.design.sites.indices.T] ** -2),
        )
        prior = SiteLogPrior(model.design, layout)
    return LogPosterior(model, packed, partition, prior, offsets)
