"""A specification fixed on one table of covariates: its columns, levels, centres and parameters.

All parameters are in one parameter vector, and terms refer to them by index. Coefficients are on the user's scales.
Baseline log rates are those of a subject at the columns' centres. Loadings are per unit of u = ν / scale. After the
parameters come the *group effects*: what each site, or each subject's offset, adds to a log hazard.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.model.formulas import design_matrix
from gapmed_bayes.model.hazard import Hazard, LinearPredictor
from gapmed_bayes.model.marker import MarkerModel
from gapmed_bayes.model.parameters import ZERO, Parameter
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms.frailty import Family, Frailty, compute_quantiles
from gapmed_bayes.model.terms.group_effects import GroupEffects, GroupIntercepts, arrange_indices
from gapmed_bayes.model.terms.mediator import Mediator
from gapmed_bayes.model.terms.term import NO_COLUMN, HazardData, Term

# The column that is added to covariate tables if the model has offsets.
SUBJECT_ID = "(id)"
# Name prefixes of columns that hold the fitted values of a transform, in a fit migrated from format 1.
STORED_COLUMN = "(stored "
STORED_BASIS = "(stored basis "


@dataclass(frozen=True, eq=False)
class Design:
    """The design columns, hazards and parameter layout of a specification on one table of covariates."""

    spec: Spec
    columns: tuple[str, ...]  # column names in the user's table
    encodings: tuple[design_matrix.FormulaEncoding, ...]  # one for each hazard's formulas and each multiplier
    names: tuple[str, ...]  # of the design columns
    center: np.ndarray
    parameters: tuple[Parameter, ...]
    frailty: Frailty
    hazards: tuple[Hazard, ...]  # in the order of `Spec.hazard_specs`
    markers: tuple[MarkerModel, ...] = ()
    sites: GroupEffects | None = None
    offsets: GroupEffects | None = None

    @property
    def group_effects(self) -> list[GroupEffects]:
        return [effects for effects in (self.sites, self.offsets) if effects is not None]

    @property
    def size(self) -> int:
        """The number of parameters and group effects."""
        return len(self.parameters) + sum(effects.indices.size for effects in self.group_effects)

    @property
    def family(self) -> Family:
        return self.frailty.family

    def select_hazards(self, *roles: Role) -> tuple[Hazard, ...]:
        return tuple(hazard for hazard in self.hazards if hazard.role in roles)

    @property
    def recurrent(self) -> tuple[Hazard, ...]:
        return self.select_hazards(Role.MEDIATOR)

    @property
    def episode(self) -> Hazard | None:
        return next(iter(self.select_hazards(Role.EPISODE_END)), None)

    @property
    def mediating_hazards(self) -> tuple[Hazard, ...]:
        """The hazards of recurrences and of an episode's end, which together generate a path."""
        return self.select_hazards(Role.MEDIATOR, Role.EPISODE_END)

    @property
    def terminal(self) -> tuple[Hazard, ...]:
        return self.select_hazards(Role.TERMINAL)

    @property
    def intercurrent(self) -> tuple[Hazard, ...]:
        """The hazards that effects prevent: those of the intercurrent events, and then that of dropout."""
        return self.select_hazards(Role.INTERCURRENT, Role.DROPOUT)

    @property
    def dropout(self) -> Hazard | None:
        return next(iter(self.select_hazards(Role.DROPOUT)), None)

    def list_terms(self, hazard: Hazard) -> list[Term]:
        """Return the terms whose sum is the log of `hazard`."""
        index = self.hazards.index(hazard)
        intercepts = [GroupIntercepts(effects, index) for effects in self.group_effects if index in effects.hazards]
        return [*hazard.terms, *intercepts]

    def select_data(
        self, hazard: LinearPredictor, data: FollowUp, covariate_intervals: CovariateIntervals, matrix: np.ndarray
    ) -> HazardData:
        """Return the data that the terms of `hazard` read. `matrix` is the design matrix of `covariate_intervals`."""
        return HazardData(data, hazard.build_risk_intervals(data), covariate_intervals, matrix, self.center)

    @cached_property
    def coefficients(self) -> np.ndarray:
        """The (coefficient sets, design columns) parameter indices of all hazards' covariate effects."""
        return np.vstack([hazard.covariates.coefficients for hazard in self.hazards])

    @cached_property
    def intercepts(self) -> np.ndarray:
        """The parameter index of each coefficient set's intercept."""
        return np.concatenate([hazard.covariates.intercepts for hazard in self.hazards])

    @property
    def mediators(self) -> list[Mediator]:
        """The history terms of the terminal hazards."""
        return [mediator for hazard in self.terminal for mediator in hazard.mediators]

    @property
    def windows(self) -> list[float]:
        """The times after a recurrence at which a `recent` or `aftermath` term ends."""
        return sorted({mediator.term.window for mediator in self.mediators} - {np.inf})

    def has_acute_component(self, lag: float) -> bool:
        """Return whether the effect of any mediator term ends within `lag` of a recurrence's end."""
        return lag > 0 and any(
            mediator.term.effect_duration <= min(lag, np.finfo(float).max) for mediator in self.mediators
        )

    @property
    def source_columns(self) -> dict[str, frozenset[str]]:
        """The user's columns that each design column depends on."""
        return {
            name: columns
            for encoding in self.encodings
            for name, columns in zip(encoding.names, encoding.source_columns, strict=True)
        }

    @property
    def factors(self) -> set[str]:
        """The user's columns that the model reads as levels: factors in formulas, strata and sites."""
        return self.spec.grouping_columns.union(*(encoding.factors for encoding in self.encodings))

    def mark_columns_using(self, name: str) -> np.ndarray:
        """Mark the design columns that depend on the user's column `name`, in any letter case."""
        source_columns = self.source_columns
        return np.array([name.casefold() in map(str.casefold, source_columns[column]) for column in self.names], bool)

    def extract_frailty_parameters(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Return the frailty's scale and shape parameters as the contiguous complex array that its kernels take."""
        return np.ascontiguousarray(parameter_vector[..., self.frailty.parameter_indices], complex)

    def list_source_columns(self, hazard: LinearPredictor) -> list[str]:
        """Return the user's columns in the formulas of a hazard or a marker, in their order there."""
        coefficients = hazard.covariates.coefficients[0]
        names = [self.names[column] for column in np.argsort(coefficients) if coefficients[column] != ZERO]
        return list(dict.fromkeys(column for name in names for column in sorted(self.source_columns[name])))

    def compute_frailty_quantiles(self, draws: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the (draws, probabilities) quantiles of the standardised frailty."""
        order = np.argsort(probabilities)
        quantiles = np.empty((len(draws), len(probabilities)))
        shapes = self.extract_frailty_parameters(draws)
        quantiles[:, order] = compute_quantiles(self.family.code, shapes, probabilities[order])
        return quantiles

    def find_parameter_indices(self, *groups: str) -> np.ndarray:
        """Return the indices of the parameters in any of `groups`."""
        return np.array([index for index, (group, _) in enumerate(self.parameters) if group in groups], int)

    def list_centred_groups(self) -> set[str]:
        """Return the parameter groups whose terms multiply a centred design column, and so depend on its mean."""
        groups = set()
        for process in (*self.hazards, *self.markers):
            groups |= {term.curve.group for term in process.time_varying.step_terms if term.column != NO_COLUMN}
            groups |= {mediator.term.group for mediator in process.mediators if mediator.term.is_centred}
        return groups

    def list_events(self, effects: GroupEffects) -> list[str]:
        """Return the event name of each hazard that has these group `effects`."""
        return [self.hazards[index].event for index in effects.hazards]

    def list_group_effect_hazards(self) -> np.ndarray:
        """Return the hazard index of each column of `find_group_effect_indices`."""
        return np.array([hazard for effects in self.group_effects for hazard in effects.hazards], int)

    def find_group_effect_indices(self, table: pd.DataFrame) -> np.ndarray:
        """Return the (rows, hazards with group effects) indices of each row's effects in the parameter vector."""
        indices = [effects.find_indices(table) for effects in self.group_effects]
        return np.hstack([np.empty((len(table), 0), int), *indices])

    def extract_site_effects(self, parameter_vector: np.ndarray) -> np.ndarray:
        return parameter_vector[self.sites.indices.T.ravel()] if self.sites else np.empty(0)

    def extract_offsets(self, parameter_vector: np.ndarray) -> np.ndarray:
        return parameter_vector[self.offsets.indices.T.ravel()] if self.offsets else np.empty(0)

    def with_offsets(self, ids: np.ndarray, hazards: Sequence[int]) -> Design:
        """Return a copy in which each subject in `ids` has an offset in each of `hazards`."""
        indices = arrange_indices(self.size, len(ids), len(hazards))
        return replace(self, offsets=GroupEffects(SUBJECT_ID, pd.Index(ids, dtype=object), tuple(hazards), indices))

    def build_matrix(self, table: pd.DataFrame) -> np.ndarray:
        """Return the centred design matrix of `table`."""
        matrix = stack_columns(self.encodings, self.names, table)
        matrix -= self.center
        return matrix


def stack_columns(
    encodings: Sequence[design_matrix.FormulaEncoding], names: Sequence[str], table: pd.DataFrame
) -> np.ndarray:
    """Return the uncentred design matrix of `table`, with its columns in the order of `names`."""
    matrix = np.empty((len(table), len(names)))
    remaining = set(names)
    for encoding in encodings:
        if remaining & set(encoding.names):
            matrix[:, [names.index(name) for name in encoding.names]] = encoding.build_matrix(table)
            remaining -= set(encoding.names)
    return matrix
