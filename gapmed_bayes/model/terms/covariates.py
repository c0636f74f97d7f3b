"""The covariates' term, whose coefficients may differ by gap class and by period since entry."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from gapmed_bayes.model.cuts import find_piece_index, format_piece_labels
from gapmed_bayes.model.formulas.design_matrix import FormulaEncoding
from gapmed_bayes.model.parameters import ZERO, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder, compute_column_scale
from gapmed_bayes.model.terms.baseline import STEP_SD, Baseline, format_class_labels
from gapmed_bayes.model.terms.term import Breakpoints, HazardData, Points, Term, Variables


@dataclass(frozen=True, eq=False)
class CovariateEffects(Term):
    """The term β·x. A *coefficient set* is the β of one gap class and period.

    The sets of all hazards are the rows of `Design.coefficients`, where this term's begin at `first_set`.
    """

    baseline: Baseline
    encoding: FormulaEncoding
    columns: np.ndarray  # the design column of each of the encoding's columns
    periods: np.ndarray  # the times since entry at which the coefficients change
    first_set: int
    set_index: np.ndarray  # (classes, periods): rows of `Design.coefficients`
    coefficients: np.ndarray  # (sets, design columns): indices in the parameter vector
    intercepts: np.ndarray  # (sets,): the step in a gap-clock hazard at each new period

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        beta = variables.parameter_vector[self.coefficients]
        x_beta = points.data.matrix @ beta.T + variables.parameter_vector[self.intercepts]
        return x_beta[points.covariate_interval, self.find_coefficient_sets(points) - self.first_set]

    def find_coefficient_sets(self, points: Points) -> np.ndarray:
        """Return each point's row of `Design.coefficients`."""
        gap_class = points.find_gap_class(self.baseline.class_count)
        return self.set_index[gap_class, find_piece_index(self.periods, points.time)]

    def get_column_coefficients(self, column: int) -> np.ndarray:
        """Return the (classes, periods) parameter indices of one design column's coefficient."""
        return self.coefficients[self.set_index - self.first_set, column]

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        changes = Breakpoints(data.covariate_intervals.subject, data.covariate_intervals.start)
        return [changes, *data.broadcast_breakpoints(self.periods)]

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Scale each coefficient's prior to its column, centred within the baseline's strata."""
        priors.set_random_walk(self.intercepts[self.intercepts != ZERO], STEP_SD)
        if not len(self.columns):
            return
        # A baseline's level is at the columns' means, also where the design leaves a column uncentred.
        for column in self.columns[data.center[self.columns] == 0]:
            coefficient = self.coefficients[0, column]
            priors.contrast_matrix[self.baseline.first_piece, coefficient] = data.matrix[:, column].mean()

        order = np.argsort([len(sources) for sources in self.encoding.source_columns], kind="stable")
        columns = self.columns[order]
        names = [self.encoding.names[j] for j in order]
        terms = [self.encoding.terms[j] for j in order]
        sources = [self.encoding.source_columns[j] for j in order]
        parents = []
        for j, term in enumerate(terms):
            nested = [i for i in range(j) if sources[i] <= sources[j]]
            # An interaction's columns are also orthogonalised against each other, so the dropped level does not matter.
            parents.append(nested if any(terms[i] != term for i in nested) else [])

        stratum = self.baseline.find_stratum_indices(data.covariate_intervals.table)
        values = data.matrix[:, columns]
        values -= pd.DataFrame(values, copy=False).groupby(stratum).mean().to_numpy()[stratum]
        scales = [compute_column_scale(data.matrix[:, column]) for column in columns]
        indices = [np.unique(self.coefficients[:, column]) for column in columns]
        priors.scale_to_columns(names, values, scales, parents, indices)
        for main_effect in {term for term, term_parents in zip(terms, parents, strict=True) if not term_parents}:
            members = [j for j, term in enumerate(terms) if term == main_effect]
            priors.symmetrize_factor(data.matrix[:, columns[members]], [indices[j] for j in members])


def build_covariate_effects(
    allocator: ParameterAllocator,
    event_name: str,
    baseline: Baseline,
    *,
    encoding: FormulaEncoding,
    column_names: Sequence[str],
    by_class: Collection = (),
    by_period: Collection = (),
    periods: Sequence[float] = (),
    first_set: int = 0,
) -> CovariateEffects:
    """Allocate the coefficients. The formula terms in `by_class` and `by_period` get one for each class or period."""
    group = f"{baseline.role}_coef"
    class_labels = format_class_labels(baseline.class_count)
    period_labels = format_piece_labels(np.array(periods))
    sets = list(np.ndindex(baseline.class_count if by_class else 1, len(period_labels)))
    set_index = first_set + np.resize(np.arange(len(sets)), (baseline.class_count, len(period_labels)))
    columns = np.array([column_names.index(name) for name in encoding.names], int)
    coefficients = np.full((len(sets), len(column_names)), ZERO)
    for column, name, term in zip(columns, encoding.names, encoding.terms, strict=True):
        for row, (gap_class, period) in enumerate(sets):
            class_label = term in by_class and class_labels[gap_class]
            period_label = term in by_period and period_labels[period]
            coefficients[row, column] = allocator.allocate_index(group, event_name, name, class_label, period_label)
    intercepts = np.full(len(sets), ZERO)
    for row, (_, period) in enumerate(sets):
        if baseline.uses_gap_clock and period > 0:
            intercepts[row] = allocator.allocate_index(group, event_name, period_labels[period])
    return CovariateEffects(
        baseline, encoding, columns, np.array(periods, float), first_set, set_index, coefficients, intercepts
    )
