"""The total effect from Kaplan-Meier curves or a standardised Cox model. It adjusts only for values at entry."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.data.follow_up import DROPOUT, FollowUp
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import get_population_weights, mark_request_subset
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model_free.cox import CoxFit, Estimate, Population, fit_cox, standardize_outcome

# A numeric exposure with more distinct values is a covariate of the Cox model, not its strata.
MAX_NUMERIC_LEVELS = 4
# Subjects × times in memory at once.
MAX_INFLUENCE_SIZE = 2**22


@dataclass(frozen=True, eq=False)
class TotalEffectProblem:
    """The subjects to fit, and the population to average over under the reference and under the comparison."""

    posterior: Posterior
    scale: str
    times: np.ndarray
    rows: np.ndarray  # the fitted subjects' indices in the data
    fitted: Population
    arms: list[Population]
    is_stratified_by_exposure: bool

    @property
    def causes(self) -> list[str]:
        """The names of the causes to fit. The empty string stands for all causes together."""
        return list(self.posterior.design.spec.terminal) if self.scale == "cumulative_incidence" else [""]

    def fit_causes(self, end: float = np.inf) -> list[CoxFit]:
        """Return a Cox model of each cause, on the follow-up until `end`."""
        data, (matrix, stratum, weights) = self.posterior.data, self.fitted
        exit = data.exit[self.rows]
        return [
            fit_cox(exit, data.mark_deaths(cause)[self.rows] & (exit <= end), weights, matrix, stratum)
            for cause in self.causes
        ]

    def compute_arm_contrast(self, fits: Sequence[CoxFit], times: np.ndarray) -> Estimate:
        """Return the total effect. A risk ratio is given as its log."""
        reference, comparison = (self._standardize_arm(fits, arm, times) for arm in self.arms)
        sign = -1 if self.scale == "survival" else 1
        return Estimate(*(sign * (second - first) for first, second in zip(reference, comparison, strict=True)))

    def iterate_estimates(self) -> Iterator[Estimate]:
        """Yield the total effect at each time in turn. Each has one entry on its axis of times.

        Without strata for the exposure, each time has a fit to the deaths until then, so that no hazard ratio is
        assumed to hold for the whole follow-up.
        """
        if not self.is_stratified_by_exposure:
            yield from (self.compute_arm_contrast(self.fit_causes(time), np.array([time])) for time in self.times)
            return
        fits = self.fit_causes()
        batch_count = min(math.ceil(len(self.times) * len(self.rows) / MAX_INFLUENCE_SIZE), len(self.times))
        for times in np.array_split(self.times, batch_count):
            values, influence = self.compute_arm_contrast(fits, times)
            yield from (Estimate(values[..., [j]], influence[..., [j]]) for j in range(len(times)))

    def measure_variance(self, influence: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the variance that the fitted subjects' `influence` implies, and its degrees of freedom.

        With sites it is the larger of the variances between subjects and between sites.
        """
        variance = (influence**2).sum(axis=0)
        sites = self.posterior.design.sites
        if sites is None:
            return variance, np.full(variance.shape, np.inf)
        site, levels = pd.factorize(self.posterior.covariate_intervals.get_entry_values()[sites.column].iloc[self.rows])
        by_site = np.zeros((len(levels), *variance.shape))
        degrees_of_freedom = max(len(levels) - 1, 1)
        np.add.at(by_site, site, influence)
        between_sites = (by_site**2).sum(axis=0) * len(levels) / degrees_of_freedom
        return np.maximum(variance, between_sites), np.where(between_sites > variance, degrees_of_freedom, np.inf)

    def _standardize_arm(self, fits: Sequence[CoxFit], arm: Population, times: np.ndarray) -> Estimate:
        """Return one arm's standardised outcome, or its log on the risk ratio scale."""
        values, influence = standardize_outcome(fits, arm, times, is_rmst=self.scale == "rmst")
        if self.scale != "risk_ratio":
            return Estimate(values, influence)
        risk = np.where(values > 0, values, np.nan)  # before the first death there is no ratio
        return Estimate(np.log(risk), influence / risk)


class TotalEffect(NamedTuple):
    """A table of total effects with their intervals, and a description of the method."""

    table: pd.DataFrame
    method: str  # a noun phrase


def make_problem(posterior: Posterior, request: Request, randomised: bool = False) -> TotalEffectProblem:
    """Return the subjects to fit and the populations to average over for `request`.

    The fit is stratified by the exposure if that has levels. The covariates are the model's, unless the arms need no
    adjustment.
    """
    if request.scale == "time_out_of_episode":
        raise ModelError("scale='time_out_of_episode' has no model-free estimate. Choose another scale.")
    design, data, exposure = posterior.design, posterior.data, request.exposure
    times, arms = prepare_request(design, data, request)
    rows = np.flatnonzero(mark_request_subset(data, request)) if request.population is None else np.arange(len(data))
    subjects = posterior.covariate_intervals.get_entry_values().iloc[rows]
    arm_tables = [arm.get_entry_values() for arm in arms]
    column = subjects[exposure]
    levels = pd.Index(column.unique(), dtype=object)
    has_levels = (
        not is_numeric(column)
        or len(levels) <= MAX_NUMERIC_LEVELS
        or any(exposure in coding.factors for coding in design.encodings)
    )
    is_stratified = has_levels and all(table[exposure].iloc[0] in levels for table in arm_tables)
    if has_levels and not is_stratified and len(levels) < posterior.covariate_intervals.table[exposure].nunique():
        raise ModelError(
            f"subset={request.subset} must have subjects with both {exposure}={request.reference!r} and "
            f"{exposure}={request.comparison!r}. Widen the subset."
        )
    is_unadjusted = randomised and is_stratified and not request.at and request.population is None

    site_exposures = _average_exposure_by_site(design, subjects, exposure, is_stratified)

    def make_population(table: pd.DataFrame, weights: np.ndarray) -> Population:
        columns = [design.build_matrix(table), *(_code_strata(hazard, table) for hazard in _list_stratified(design))]
        if site_exposures is not None:
            sites = table[site_exposures.index.name].astype(object)
            columns.append(site_exposures.reindex(sites).fillna(site_exposures.mean()).to_numpy())
        matrix = np.hstack(columns)
        stratum = levels.get_indexer(table[exposure].astype(object)) if is_stratified else np.zeros(len(table), int)
        return Population(matrix[:, :0] if is_unadjusted else matrix, stratum, weights)

    fitted = make_population(subjects, data.relative_weights[rows])
    populations = [make_population(table, get_population_weights(table)) for table in arm_tables]
    return TotalEffectProblem(posterior, request.scale, times, rows, fitted, populations, is_stratified)


def estimate_total_effect(posteriors: Sequence[Posterior], request: Request, randomised: bool) -> TotalEffect:
    """Return the total effect with Wald intervals. Imputed data sets are pooled by Rubin's rules."""
    by_dataset = []
    for posterior in posteriors:
        problem = make_problem(posterior, request, randomised)
        by_time = [(values, *problem.measure_variance(influence)) for values, influence in problem.iterate_estimates()]
        by_dataset.append(np.concatenate(by_time, axis=-1))
    values, variances, degrees_by_dataset = np.swapaxes(by_dataset, 0, 1)
    estimate = values.mean(axis=0)
    variance = variances.mean(axis=0)
    degrees_of_freedom = degrees_by_dataset.min(axis=0)
    if len(posteriors) > 1:
        variance += (1 + 1 / len(posteriors)) * values.var(axis=0, ddof=1)
    half_width = stats.t.ppf((1 + request.level) / 2, degrees_of_freedom) * np.sqrt(variance)
    half_width[(variance == 0) & (problem.times > 0)] = np.nan  # before the first death, the data give no interval
    limits = {"estimate": estimate, "lower": estimate - half_width, "upper": estimate + half_width}

    causes = [cause or "all" for cause in problem.causes]
    index = pd.MultiIndex.from_product([["TE"], causes, problem.times], names=["effect", "cause", "time"])
    table = pd.DataFrame({name: limit.ravel() for name, limit in limits.items()}, index)
    table = (np.exp(table) if request.scale == "risk_ratio" else table).reset_index()
    is_competing = list(posteriors[0].design.spec.terminal) != [""]
    return TotalEffect(table if is_competing else table.drop(columns="cause"), describe_method(problem))


def describe_method(problem: TotalEffectProblem) -> str:
    if not problem.is_stratified_by_exposure:
        return "a Cox model of the follow-up to each time, standardised over the covariates at entry"
    matrix, stratum, _ = problem.fitted
    if (pd.DataFrame(matrix).groupby(stratum).nunique() > 1).any(axis=None):
        return "a Cox model stratified by the exposure, standardised over the covariates at entry"
    return f"the {'Aalen-Johansen' if len(problem.causes) > 1 else 'Kaplan-Meier'} curves"


def describe_other_estimand(data: FollowUp) -> str:
    """Return why a model-free total effect need not agree with the model's, or "" if both have one estimand."""
    reasons = []
    if data.intercurrent:
        events = " and ".join(map(data.labels.get_event_label, data.intercurrent))
        reasons.append(f"includes the effects of {events} (treatment policy), which the model's prevents")
    if data.dropped_out is not None:
        reasons.append(
            f"takes {data.labels.get_event_label(DROPOUT)} as independent censoring, which the model does not"
        )
    return f"The model-free total effect {', and '.join(reasons)}. So the two need not agree." if reasons else ""


def estimate_cox_overlay(posterior: Posterior, request: Request) -> xr.DataArray:
    """Return the total effect by the usual Cox model: all deaths on the model's covariates, within its strata."""
    if request.scale not in ("survival", "rmst", "risk_ratio"):
        raise ModelError(f"The Cox overlay needs scale='survival', 'rmst' or 'risk_ratio'; got {request.scale!r}.")
    design, data = posterior.design, posterior.data
    times, arms = prepare_request(design, data, request)
    tables = [intervals.get_entry_values() for intervals in (posterior.covariate_intervals, *arms)]
    fitted, *populations = (
        Population(design.build_matrix(table), _cross_strata(design, table), get_population_weights(table))
        for table in tables
    )
    fitted = fitted._replace(weights=data.relative_weights)
    problem = TotalEffectProblem(posterior, request.scale, times, np.arange(len(data)), fitted, populations, False)
    (effect,) = problem.compute_arm_contrast(problem.fit_causes(), times).values
    return xr.DataArray(np.exp(effect) if request.scale == "risk_ratio" else effect, {"time": times})


def _average_exposure_by_site(
    design: Design, table: pd.DataFrame, exposure: str, has_levels: bool
) -> pd.DataFrame | None:
    """Return each site's mean exposure, or its fraction at each level, if the model has site effects.

    As a covariate it removes confounding by site, without a coefficient for each site.
    """
    if design.sites is None:
        return None
    column = table[exposure]
    values = pd.get_dummies(column.astype(object), dtype=float) if has_levels else column.astype(float).to_frame()
    return values.groupby(table[design.sites.column].astype(object)).mean()


def _list_stratified(design: Design) -> list[Hazard]:
    """Return a hazard for each column of strata. Those of recurrences count too: they act on death through them."""
    return list({hazard.spec.strata: hazard for hazard in design.hazards if hazard.spec.strata}.values())


def _code_strata(hazard: Hazard, table: pd.DataFrame) -> np.ndarray:
    """Return an indicator column for each of the hazard's strata but the first."""
    return hazard.baseline.find_stratum_indices(table)[:, None] == np.arange(1, len(hazard.baseline.strata))


def _cross_strata(design: Design, table: pd.DataFrame) -> np.ndarray:
    """Return a number for each row's combination of strata."""
    crossed = np.zeros(len(table), int)
    for hazard in _list_stratified(design):
        crossed = crossed * len(hazard.baseline.strata) + hazard.baseline.find_stratum_indices(table)
    return crossed
