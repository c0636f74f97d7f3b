"""Random intercepts of sites, and subjects' offsets. They follow the parameters in the parameter vector."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import enforce_limit
from gapmed_bayes.core.jit import jit_kernel
from gapmed_bayes.model.parameters import ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.terms.term import HazardData, Points, Term, Variables, find_level_indices


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """Random intercepts or offsets: a value for each level of a column, added to some log hazards."""

    column: str
    levels: pd.Index
    hazards: tuple[int, ...]
    indices: np.ndarray  # (levels, hazards)
    sd_indices: tuple[int, ...] = ()  # offsets have no distribution of their own
    correlation_indices: tuple[int, ...] = ()

    def find_indices(self, table: pd.DataFrame) -> np.ndarray:
        """Return the (rows, hazards) indices of each row's effects in the parameter vector."""
        return self.indices[find_level_indices(self.levels, table[self.column])]


@dataclass(frozen=True, eq=False)
class GroupIntercepts(Term):
    """The term that one hazard has from `effects`: the value of the subject's site, or the subject's offset."""

    effects: GroupEffects
    hazard_index: int

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        indices = self.effects.find_indices(points.data.covariate_intervals.table)
        column = self.effects.hazards.index(self.hazard_index)
        return variables.parameter_vector[indices[points.covariate_interval, column]]

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        for index in self.effects.sd_indices:
            priors.distributions[index] = Prior("HalfNormal", sigma=1)
        for index in self.effects.correlation_indices:
            priors.distributions[index] = Prior("Uniform", lower=-1, upper=1)


@jit_kernel
def factorize_site_covariance(sds: np.ndarray, correlations: np.ndarray) -> np.ndarray:
    """Return the lower Cholesky factor of the covariance of one site's effects. `correlations` are partial ones."""
    factor = np.zeros((len(sds), len(sds)))
    pair = 0
    for later in range(len(sds)):
        residual_sd = sds[later]
        for earlier in range(later):
            factor[later, earlier] = residual_sd * correlations[pair]
            residual_sd *= np.sqrt(1 - correlations[pair] ** 2)
            pair += 1
        factor[later, later] = residual_sd
    return factor


def arrange_indices(first_index: int, level_count: int, hazard_count: int) -> np.ndarray:
    """Return the (levels, hazards) indices of group effects that are stored hazard by hazard from `first_index`."""
    return first_index + np.arange(level_count * hazard_count).reshape(hazard_count, level_count).T


def build_site_effects(
    allocator: ParameterAllocator, column: str, levels: list, events_by_hazard: Mapping[int, str]
) -> GroupEffects:
    """Allocate the sites' SDs and correlations, which must be the last parameters.

    Each correlation is partial, given the hazards that precede both of its hazards.
    """
    enforce_limit("sites", len(levels))
    events = list(events_by_hazard.values())
    sd_indices = tuple(allocator.allocate_index("site_sd", event) for event in events)
    correlation_indices = []
    for later, event in enumerate(events):
        for earlier, other in enumerate(events[:later]):
            given = earlier and f"given {' and '.join(events[:earlier])}"
            correlation_indices.append(allocator.allocate_index("site_correlation", f"{other} with {event}", given))
    indices = arrange_indices(len(allocator), len(levels), len(events))
    return GroupEffects(
        column, pd.Index(levels, dtype=object), tuple(events_by_hazard), indices, sd_indices, tuple(correlation_indices)
    )
