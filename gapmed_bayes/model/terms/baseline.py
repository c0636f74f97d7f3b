"""The baseline: a log hazard that is constant between cut points, for each stratum and gap class.

A spline baseline is a cubic B-spline, taken as constant on short steps between its knots.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import linalg
from scipy.interpolate import BSpline

from gapmed_bayes.core.errors import enforce_limit
from gapmed_bayes.model.cuts import find_empty_intervals, find_piece_index, format_piece_labels, split_by_class
from gapmed_bayes.model.parameters import ALWAYS_ZERO, Parameter, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.risk_intervals import RiskIntervals, Role, find_gap_class
from gapmed_bayes.model.terms.term import Breakpoints, HazardData, Points, Term, Variables, find_level_indices

# Prior SDs of a baseline's mean log rate, and of each step of its random walk.
LEVEL_SD, STEP_SD = 2.5, 1.0
# A jump is a step into or out of a piece in which the hazard is absent.
JUMP_SD = 2.5
_SPLINE_DEGREE, _STEPS_BETWEEN_KNOTS = 3, 5


class Spline(NamedTuple):
    """A spline's interior knots, and the boundary past which it is constant."""

    knots: np.ndarray
    boundary: float

    @property
    def edges(self) -> np.ndarray:
        return np.r_[0, self.knots[self.knots < self.boundary], self.boundary]

    def compute_cuts(self) -> np.ndarray:
        """Return the cut points between the spline's steps. The last step is open-ended."""
        starts = [np.linspace(low, high, _STEPS_BETWEEN_KNOTS, endpoint=False) for low, high in pairwise(self.edges)]
        return np.concatenate(starts)[1:]

    def compute_basis(self, cuts: np.ndarray) -> np.ndarray:
        """Return the (pieces, coefficients) B-splines at the midpoint of each piece. Each row sums to 1."""
        midpoints = np.minimum((np.r_[0, cuts] + np.r_[cuts, self.boundary]) / 2, self.boundary)
        padded_edges = np.pad(self.edges, _SPLINE_DEGREE, mode="edge")
        return BSpline.design_matrix(midpoints, padded_edges, _SPLINE_DEGREE).toarray()


@dataclass(frozen=True, eq=False)
class Baseline(Term):
    """The term log r0k(clock), at the design columns' centres. Only recurrent hazards have several classes k."""

    role: Role
    uses_gap_clock: bool  # otherwise its clock is the time since entry
    cuts: tuple[np.ndarray, ...]  # by class
    splines: tuple[Spline, ...]  # by class, or empty if it is piecewise constant
    period_cuts: np.ndarray  # the cuts that it has because coefficients change there
    strata_column: str | None
    strata: list  # the levels
    first_piece: np.ndarray  # (strata, classes): indices in the parameter vector

    @property
    def class_count(self) -> int:
        return len(self.cuts)

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        return variables.parameter_vector[self.find_pieces(points)]

    def find_pieces(self, points: Points) -> np.ndarray:
        """Return the parameter index of each point's piece."""
        clock = points.time
        if self.uses_gap_clock:
            clock = clock - points.data.risk_intervals.start[points.risk_interval]
        stratum = self.find_stratum_indices(points.data.covariate_intervals.table)[points.covariate_interval]
        gap_class = points.find_gap_class(self.class_count)
        pieces = self.first_piece[stratum, gap_class]
        for k, cuts in enumerate(self.cuts):
            pieces[gap_class == k] += find_piece_index(cuts, clock[gap_class == k])
        return pieces

    def get_piece_indices(self, stratum: int, gap_class: int) -> np.ndarray:
        """Return the parameter indices of the baseline pieces of one stratum and gap class."""
        return self.first_piece[stratum, gap_class] + np.arange(len(self.cuts[gap_class]) + 1)

    def find_stratum_indices(self, table: pd.DataFrame) -> np.ndarray:
        """Return each row's stratum index. Raise a `ModelError` for an unknown level."""
        if self.strata_column is None:
            return np.zeros(len(table), int)
        return find_level_indices(pd.Index(self.strata, dtype=object), table[self.strata_column])

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        if self.uses_gap_clock:
            return self.find_cut_crossings(data.risk_intervals)
        return data.broadcast_breakpoints(np.unique(np.concatenate(self.cuts)))

    def find_cut_crossings(self, risk_intervals: RiskIntervals) -> list[Breakpoints]:
        """Return the times since entry at which a risk interval's own clock passes a cut point."""
        gap_class = find_gap_class(risk_intervals.ordinal, self.class_count)
        length = risk_intervals.length
        crossings = []
        for k, cuts in enumerate(self.cuts):
            for cut in cuts:
                rows = (gap_class == k) & (length > cut)
                crossings.append(Breakpoints(risk_intervals.subject[rows], risk_intervals.start[rows] + cut))
        return crossings

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Centre each mean log rate on the crude rate, and give the steps a random-walk prior."""
        for stratum, gap_class in np.ndindex(self.first_piece.shape):
            pieces = self.get_piece_indices(stratum, gap_class)
            labels = [priors.names[piece].label for piece in pieces]
            baseline_label = labels[0].rpartition(", ")[0]  # a piece's label without its times
            if self.splines:
                step_rows, step_names = self._build_spline_steps(gap_class, baseline_label)
            else:
                step_rows = np.diff(np.eye(len(pieces)), axis=0)
                step_names = [Parameter(f"{self.role}_step", label) for label in labels[1:]]
            level_row = np.full(len(pieces), 1 / len(pieces))
            priors.contrast_matrix[np.ix_(pieces, pieces)] = np.vstack([level_row, step_rows])
            priors.names[pieces[0] : pieces[-1] + 1] = [Parameter(f"{self.role}_level", baseline_label), *step_names]
            priors.set_random_walk(pieces[1:], STEP_SD)
        crude_rate = data.risk_intervals.has_event.sum() / data.risk_intervals.length.sum()
        priors.origin[self.first_piece] = np.log(crude_rate)
        priors.unit[self.first_piece] = LEVEL_SD
        for index in self._find_jumps(data.risk_intervals):
            priors.names[index] = Parameter(f"{self.role}_jump", priors.names[index].label)
            priors.unit[index] = JUMP_SD

    def _build_spline_steps(self, gap_class: int, baseline_label: str) -> tuple[np.ndarray, list[Parameter]]:
        """Return the contrasts and names of a spline's prior parameters, apart from its mean log rate.

        They are the steps between adjacent coefficients, any jumps at the periods' starts, and the deviations from
        the spline, which are fixed at 0.
        """
        cuts = self.cuts[gap_class]
        basis = self.splines[gap_class].compute_basis(cuts)
        coefficient_count = basis.shape[1]
        jumps = np.r_[0, cuts][:, None] >= self.period_cuts
        coefficients = np.linalg.pinv(np.hstack([basis, jumps]))
        spline_rows, jump_rows = np.split(coefficients, [coefficient_count])
        deviation_rows = linalg.null_space(coefficients).T
        labels = [f"coefficient {k + 1}" for k in range(1, coefficient_count)]
        labels += [f"jump at {cut:g}" for cut in self.period_cuts]
        prefix = baseline_label and f"{baseline_label}, "
        names = [Parameter(f"{self.role}_step", prefix + label) for label in labels]
        rows = np.vstack([np.diff(spline_rows, axis=0), jump_rows, deviation_rows])
        return rows, names + [ALWAYS_ZERO] * len(deviation_rows)

    def _find_jumps(self, risk_intervals: RiskIntervals) -> list[int]:
        """Return the indices of the steps at the cuts that the default puts around an interval without events."""
        if self.splines:
            return []
        jumps = []
        for gap_class, intervals in enumerate(split_by_class(risk_intervals, self.uses_gap_clock, self.class_count)):
            is_jump = np.r_[False, np.isin(self.cuts[gap_class], find_empty_intervals(intervals))]
            for stratum in range(len(self.strata)):
                jumps += self.get_piece_indices(stratum, gap_class)[is_jump].tolist()
        return jumps


def format_class_labels(class_count: int) -> list[str]:
    """Return the label of each gap class. A hazard's only class has the empty string."""
    return [f"class {k + 1}" if class_count > 1 else "" for k in range(class_count)]


def build_intercept(allocator: ParameterAllocator, role: Role, name: str) -> Baseline:
    """Allocate a baseline with one piece, which is named as a coefficient."""
    index = allocator.allocate_index(f"{role}_coef", name, "intercept")
    return Baseline(role, False, (np.empty(0),), (), np.empty(0), None, [None], np.array([[index]]))


def build_baseline(
    allocator: ParameterAllocator,
    role: Role,
    event_name: str,
    *,
    uses_gap_clock: bool,
    shapes: Sequence[np.ndarray | Spline],
    periods: np.ndarray,
    strata_column: str | None,
    strata: list,
) -> Baseline:
    """Allocate a log rate for each piece. `shapes` holds each gap class's cut points, or its spline."""
    splines = tuple(shape for shape in shapes if isinstance(shape, Spline))
    # The baseline may step where the coefficients do. Otherwise a covariate's origin would change the model.
    period_cuts = np.empty(0) if uses_gap_clock else periods
    cuts = tuple(
        np.union1d(shape.compute_cuts() if isinstance(shape, Spline) else shape, period_cuts) for shape in shapes
    )
    enforce_limit("baseline pieces", len(strata) * sum(len(class_cuts) + 1 for class_cuts in cuts))
    class_labels = format_class_labels(len(cuts))
    first_piece = np.empty((len(strata), len(cuts)), int)
    for stratum, gap_class in np.ndindex(first_piece.shape):
        first_piece[stratum, gap_class] = len(allocator)
        stratum_label = strata_column and f"{strata_column} {strata[stratum]}"
        for label in format_piece_labels(cuts[gap_class]):
            allocator.allocate_index(f"{role}_log_rate", event_name, stratum_label, class_labels[gap_class], label)
    return Baseline(role, uses_gap_clock, cuts, splines, period_cuts, strata_column, strata, first_piece)
