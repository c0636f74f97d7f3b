"""A stratified Cox model and its standardised survival curves, with each subject's influence.

The outcome O is each cause's cumulative incidence, or the restricted mean time alive. With S for survival, a small
hazard of cause c at time u changes O(T) by  S(u)·[O is the incidence of c] + O(u) − O(T),  for T from u on.
Without covariates, the estimates are those of Kaplan and Meier, and of Aalen and Johansen.

statsmodels' `PHReg` takes no subject weights and gives no influence on a standardised curve, so only the tests use it.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize

from gapmed_bayes.core.errors import ModelError

# Outcomes that need it are integrated over the death times, or over this many quantiles of them.
MAX_GRID_SIZE = 200
# Subjects × grid times in memory at once.
BATCH_SIZE = 2**20


@dataclass(frozen=True, eq=False)
class RiskSets:
    """The subjects of one stratum, in order of exit. `rows` are their indices in the data."""

    rows: np.ndarray
    exit: np.ndarray
    died: np.ndarray
    weight: np.ndarray

    @cached_property
    def death_times(self) -> np.ndarray:
        """The distinct times of death."""
        return np.unique(self.exit[self.died])

    @cached_property
    def death_time_index(self) -> np.ndarray:
        """The index in `death_times` of each death."""
        return np.searchsorted(self.death_times, self.exit[self.died])

    def sum_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Return, for each death time, the sum of the subjects' `values` over those at risk."""
        return np.cumsum(values[::-1], axis=0)[::-1][np.searchsorted(self.exit, self.death_times)]

    def sum_over_deaths(self, values: np.ndarray) -> np.ndarray:
        """Return, for each death time, the sum of `values` over its deaths. `values` has an entry for each death."""
        return np.bincount(self.death_time_index, values, len(self.death_times))

    def accumulate_steps(self, steps: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return the sum of the death times' `steps` up to and including each of `times`."""
        totals = np.cumulative_sum(steps, axis=0, include_initial=True)
        return totals[np.searchsorted(self.death_times, times, side="right")]

    def evaluate_partial_likelihood(self, matrix: np.ndarray, coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        """Return Efron's log partial likelihood and its gradient. Tied deaths leave the risk set in equal fractions."""
        covariates, tie = matrix[self.rows], self.death_time_index
        log_risk = covariates @ coefficients
        risk = self.weight * np.exp(log_risk)
        tie_size = np.bincount(tie)[tie]
        removed_fraction = (np.arange(len(tie)) - np.searchsorted(tie, tie)) / tie_size
        risk_set = self.sum_at_risk(risk)[tie] - removed_fraction * self.sum_over_deaths(risk[self.died])[tie]
        mean_weight = self.sum_over_deaths(self.weight[self.died])[tie] / tie_size
        value = self.weight[self.died] @ log_risk[self.died] - mean_weight @ np.log(risk_set)

        steps = mean_weight / risk_set
        baseline = self.accumulate_steps(self.sum_over_deaths(steps), self.exit)
        baseline[self.died] -= self.sum_over_deaths(removed_fraction * steps)[tie]
        return value, (self.weight * self.died - risk * baseline) @ covariates


@dataclass(frozen=True, eq=False)
class Baseline:
    """Breslow's estimate in one stratum. All but `risk` have an entry for each death time."""

    risk_sets: RiskSets
    risk: np.ndarray  # each subject's hazard ratio
    total_risk: np.ndarray
    steps: np.ndarray  # the increments of the cumulative hazard
    mean_covariates: np.ndarray  # over those at risk, weighted by their risk

    def integrate_residuals(self, integrand: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Return (subjects, times) integrals of `integrand`, given by death time, over each martingale residual."""
        risk_sets = self.risk_sets
        expected = risk_sets.accumulate_steps(integrand * self.steps, np.minimum(risk_sets.exit[:, None], times))
        integrals = -self.risk[:, None] * expected
        death_times = risk_sets.exit[risk_sets.died]
        at_death = integrand[risk_sets.death_time_index]
        integrals[risk_sets.died] += at_death[:, None] * (death_times[:, None] <= times)
        return integrals


@dataclass(frozen=True, eq=False)
class CoxFit:
    """A fitted Cox model of one cause."""

    columns: list[int]  # the design matrix columns that have a coefficient
    coefficients: np.ndarray
    baselines: dict[int, Baseline]  # by stratum
    influence: np.ndarray  # (subjects, coefficients): the change for each unit of a subject's log weight


def fit_cox(exit: np.ndarray, died: np.ndarray, weights: np.ndarray, matrix: np.ndarray, stratum: np.ndarray) -> CoxFit:
    """Fit the model. A column that the strata and the earlier columns explain gets no coefficient."""
    strata = {}
    for key, rows in _group_rows(stratum).items():
        rows = rows[np.argsort(exit[rows])]
        strata[key] = RiskSets(rows, exit[rows], died[rows], weights[rows])
    centred = matrix - pd.DataFrame(matrix).groupby(stratum).transform("mean").to_numpy()
    columns = _find_independent_columns(centred, np.linalg.norm(matrix, axis=0))
    sds = centred[:, columns].std(axis=0)
    matrix = matrix[:, columns]
    coefficients = _maximize_partial_likelihood(list(strata.values()), centred[:, columns] / sds) / sds

    baselines = {
        key: _estimate_baseline(risk_sets, matrix[risk_sets.rows], coefficients) for key, risk_sets in strata.items()
    }
    scores = np.empty(matrix.shape)
    information = np.zeros((len(columns), len(columns)))
    for baseline in baselines.values():
        rows = baseline.risk_sets.rows
        scores[rows], stratum_information = _compute_scores(baseline, matrix[rows])
        information += stratum_information
    covariance = np.linalg.pinv(information / np.outer(sds, sds), hermitian=True) / np.outer(sds, sds)
    return CoxFit(columns, coefficients, baselines, weights[:, None] * scores @ covariance)


def _group_rows(stratum: np.ndarray) -> dict[int, np.ndarray]:
    """Return the row indices of each stratum."""
    return pd.Series(stratum).groupby(stratum).indices


def _estimate_baseline(risk_sets: RiskSets, covariates: np.ndarray, coefficients: np.ndarray) -> Baseline:
    risk = np.exp(covariates @ coefficients)
    total_risk = risk_sets.sum_at_risk(risk_sets.weight * risk)
    steps = risk_sets.sum_over_deaths(risk_sets.weight[risk_sets.died]) / total_risk
    mean_covariates = risk_sets.sum_at_risk((risk_sets.weight * risk)[:, None] * covariates) / total_risk[:, None]
    return Baseline(risk_sets, risk, total_risk, steps, mean_covariates)


def _compute_scores(baseline: Baseline, covariates: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return one stratum's unweighted score residuals, and its information matrix."""
    risk_sets, means = baseline.risk_sets, baseline.mean_covariates
    expected = baseline.risk * risk_sets.accumulate_steps(baseline.steps, risk_sets.exit)
    scores = (risk_sets.died - expected)[:, None] * covariates
    scores += baseline.risk[:, None] * risk_sets.accumulate_steps(baseline.steps[:, None] * means, risk_sets.exit)
    scores[risk_sets.died] -= means[risk_sets.death_time_index]
    death_weights = baseline.steps * baseline.total_risk
    second_moment = (covariates.T * risk_sets.weight * expected) @ covariates
    return scores, second_moment - (means.T * death_weights) @ means


def _maximize_partial_likelihood(strata: list[RiskSets], matrix: np.ndarray) -> np.ndarray:
    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        by_stratum = [risk_sets.evaluate_partial_likelihood(matrix, coefficients) for risk_sets in strata]
        values, gradients = zip(*by_stratum, strict=True)
        return -sum(values) / len(matrix), -np.sum(gradients, axis=0) / len(matrix)

    start = np.zeros(matrix.shape[1])
    if not len(start):
        return start
    return optimize.minimize(compute_loss, start, jac=True, method="BFGS", options={"gtol": 1e-9}).x


def _find_independent_columns(matrix: np.ndarray, norms: np.ndarray) -> list[int]:
    """Return the columns that those before them do not explain, to within rounding of their `norms`."""
    r_factor = np.linalg.qr(matrix, mode="r")  # the same angles between columns, in few rows
    independent_columns: list[int] = []
    for index, column in enumerate(r_factor.T):
        basis = np.linalg.qr(r_factor[:, independent_columns])[0]
        if np.linalg.norm(column - basis @ (basis.T @ column)) > 1e-7 * norms[index]:
            independent_columns.append(index)
    return independent_columns


class Population(NamedTuple):
    """The design matrix, stratum and weight of each subject in a population."""

    matrix: np.ndarray  # (subjects, design columns)
    stratum: np.ndarray
    weights: np.ndarray


class Estimate(NamedTuple):
    """Estimated outcomes, with each fitted subject's influence on them."""

    values: np.ndarray  # (outcomes, times). They are missing past the follow-up of a stratum.
    influence: np.ndarray  # (fitted subjects, outcomes, times)


class _Sums(NamedTuple):
    """Weighted sums over subjects. The last three are the derivatives' terms for one outcome and one cause."""

    values: np.ndarray  # (outcomes, times)
    at_hazard: np.ndarray  # (outcomes, causes, grid): risk · (S(u)·[…] + O(u))
    at_end: np.ndarray  # (outcomes, causes, times): risk · O(T)
    by_coefficient: np.ndarray  # (outcomes, causes, times, coefficients), with the baselines fixed


def standardize_outcome(fits: Sequence[CoxFit], population: Population, times: np.ndarray, is_rmst: bool) -> Estimate:
    """Return the population's restricted mean if `is_rmst`, and else the cumulative incidence of each fit's cause."""
    shape = (1 if is_rmst else len(fits), len(times))
    values = np.zeros(shape)
    influence = np.zeros((len(fits[0].influence), *shape))
    by_coefficient = np.zeros((len(fits), *shape, len(fits[0].columns)))
    weights = population.weights / population.weights.sum()
    matrix = population.matrix[:, fits[0].columns]
    for key, rows in _group_rows(population.stratum).items():
        if key not in fits[0].baselines:
            raise ModelError(
                "The Cox model has no baseline for a combination of strata that is in the requested population but "
                "not in the data. Restrict the population, or use a column as a covariate in place of strata."
            )
        baselines = [fit.baselines[key] for fit in fits]
        grid = _make_grid(baselines, times) if is_rmst or len(fits) > 1 else times
        steps, step_slopes = zip(*_convert_steps(baselines, is_product_limit=not fits[0].columns), strict=True)
        pairs = zip(baselines, steps, strict=True)
        hazards = np.diff([baseline.risk_sets.accumulate_steps(step, grid) for baseline, step in pairs], prepend=0)
        batches = np.array_split(rows, math.ceil(len(rows) * len(grid) / BATCH_SIZE))
        batch_sums = [
            _sum_subjects(fits, matrix[batch], weights[batch], hazards, grid, times, is_rmst) for batch in batches
        ]
        sums = _Sums(*map(sum, zip(*batch_sums, strict=True)))  # type: ignore[arg-type]
        values += np.where(times <= baselines[0].risk_sets.exit[-1], sums.values, np.nan)

        for outcome, cause in product(range(len(values)), range(len(fits))):
            baseline, risk_sets = baselines[cause], baselines[cause].risk_sets
            grid_index = np.minimum(np.searchsorted(grid, risk_sets.death_times), len(grid) - 1)
            at_hazard, at_end = sums.at_hazard[outcome, cause, grid_index], sums.at_end[outcome, cause]
            per_death = step_slopes[cause] / baseline.total_risk
            direct = baseline.integrate_residuals(at_hazard * per_death, times)
            direct -= at_end * baseline.integrate_residuals(per_death, times)
            influence[risk_sets.rows, outcome] += risk_sets.weight[:, None] * direct
            # A larger coefficient also lowers the baseline.
            moments = baseline.steps[:, None] * baseline.mean_covariates
            through_baseline = risk_sets.accumulate_steps(at_hazard[:, None] * moments, times)
            through_baseline -= at_end[:, None] * risk_sets.accumulate_steps(moments, times)
            by_coefficient[cause, outcome] += sums.by_coefficient[outcome, cause] - through_baseline
    for fit, gradient in zip(fits, by_coefficient, strict=True):
        influence += np.tensordot(fit.influence, gradient, axes=(1, 2))
    return Estimate(values, influence)


def _make_grid(baselines: list[Baseline], times: np.ndarray) -> np.ndarray:
    """Return the integration grid: `times`, and the earlier death times or `MAX_GRID_SIZE` quantiles of them."""
    death_times = np.concatenate([baseline.risk_sets.death_times for baseline in baselines])
    death_times = np.unique(death_times[death_times < times[-1]])
    if len(death_times) > MAX_GRID_SIZE:
        death_times = np.quantile(death_times, np.linspace(0, 1, MAX_GRID_SIZE), method="nearest")
    return np.union1d(death_times, times)


def _convert_steps(baselines: list[Baseline], is_product_limit: bool) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each cause's steps in −log(survival), and their slopes in Breslow's steps."""
    converted = []
    for baseline in baselines:
        times = baseline.risk_sets.death_times
        if not is_product_limit:
            converted.append((baseline.steps, np.ones(len(times))))
            continue
        up_to = sum(other.risk_sets.accumulate_steps(other.steps, times) for other in baselines)
        just_before = sum(other.risk_sets.accumulate_steps(other.steps, np.nextafter(times, -1)) for other in baselines)
        total = np.clip(up_to - just_before, 1e-300, 1 - 1e-12)
        converted.append((-np.log1p(-total) * baseline.steps / total, 1 / (1 - total)))
    return converted


def _sum_subjects(
    fits: Sequence[CoxFit],
    matrix: np.ndarray,
    weights: np.ndarray,
    hazards: np.ndarray,
    grid: np.ndarray,
    times: np.ndarray,
    is_rmst: bool,
) -> _Sums:
    """Return the weighted sums of the outcomes, and of their derivatives' terms, over one batch of subjects.

    `hazards` has each cause's baseline hazard in each interval that ends at a time of the `grid`.
    """
    risks = np.exp([matrix @ fit.coefficients for fit in fits])  # (causes, subjects)
    by_cause = risks[:, :, None] * hazards[:, None]
    total = by_cause.sum(axis=0)
    survival = np.exp(-np.cumulative_sum(total, axis=1, include_initial=True))
    before, after = survival[:, :-1], survival[:, 1:]  # at the start and the end of each interval
    if is_rmst:
        outcomes = np.cumsum(before * np.diff(grid, prepend=0), axis=1)[None]
    else:
        outcomes = np.cumsum((before - after) * by_cause / np.maximum(total, 1e-300), axis=2)

    ends = np.searchsorted(grid, times)
    shape = (len(outcomes), len(fits))
    at_hazard = np.empty((*shape, len(grid)))
    at_end = np.empty((*shape, len(times)))
    by_coefficient = np.empty((*shape, len(times), matrix.shape[1]))
    for outcome, cause in np.ndindex(shape):
        final, weighted_risk = outcomes[outcome][:, ends], weights * risks[cause]
        current = outcomes[outcome] + after * (outcome == cause and not is_rmst)
        at_hazard[outcome, cause], at_end[outcome, cause] = weighted_risk @ current, weighted_risk @ final
        by_risk = np.cumsum(current * hazards[cause], axis=1)[:, ends] - final * np.cumsum(hazards[cause])[ends]
        by_coefficient[outcome, cause] = (weighted_risk * by_risk.T) @ matrix
    return _Sums(weights @ outcomes[:, :, ends], at_hazard, at_end, by_coefficient)
