"""A check of whether a few influential subjects determine the NIE."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from scipy import special

from gapmed_bayes.core.formatting import SCALES, format_time_point
from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.influence_candidates import MAX_GROUP_SIZE, CandidateSearch, SubjectGroup
from gapmed_bayes.diagnostics.results import (
    CheckResult,
    PlotSpec,
    make_skipped_result,
    select_worst_result,
)
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.effects.request import Request, get_null_value
from gapmed_bayes.inference.approximations import compute_importance_ess, smooth_importance_weights
from gapmed_bayes.inference.fitting import compute_subset_log_likelihood, fit_posterior
from gapmed_bayes.inference.leave_out import LeaveOutOptimizer
from gapmed_bayes.inference.posterior import MAX_PARETO_K, Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.terms.history import COUNT
from gapmed_bayes.model.terms.mediator_formula import BEND

# Shifts in posterior SDs of the NIE: the failure threshold, times sqrt(group size), and the note threshold.
_LARGE_SHIFT, _NOTABLE_SHIFT = 1.0, 0.5
# In posterior SDs. A predicted shift has an error of about a fifth of its size.
_MAX_PREDICTED_SHIFT, _NEAR_NULL_DISTANCE = 0.35, 1.5
_MAX_CURVATURE_ERROR = 0.5  # the standard error of a prediction's quadratic part, in SDs of the regression's residuals
_MIN_DRAWS_PER_PARAMETER = 5
_MIN_EFFICIENCY = 0.15  # of importance weights that need no smoothing: their ESS as a fraction of the draws
_REFIT_CHAIN_COUNT, _REFIT_DRAW_COUNT = 2, 150


class _NieSummary(NamedTuple):
    """The estimate of the NIE and the limits of its interval."""

    estimate: float
    lower: float
    upper: float


def check_influence(posterior: Posterior, effects: EffectDraws) -> CheckResult:
    """Check whether a few subjects determine the NIE at the last time. With several causes, return the worst result."""
    causes = effects.draws.cause.values.tolist() if "cause" in effects.draws.dims else [None]
    search, optimizer = CandidateSearch(posterior), LeaveOutOptimizer(posterior)
    return select_worst_result([_check_cause(posterior, effects, cause, search, optimizer) for cause in causes])


def _check_cause(
    posterior: Posterior, effects: EffectDraws, cause: str | None, search: CandidateSearch, optimizer: LeaveOutOptimizer
) -> CheckResult:
    """Leave out candidate groups of up to three subjects in turn, until one shifts the NIE enough to fail."""
    request = effects.request
    pooled = _get_last_nie(effects.draws, request, cause)
    nie = pooled[: len(posterior.draws)]  # of the first imputed data set
    if nie.std() < 1e-9:
        return make_skipped_result("influence", "The NIE is exactly 0.")
    estimate = _get_last_nie(effects.estimate, request, cause).item()
    reported = _summarize_nie(pooled, request.level)._replace(estimate=estimate)
    full_sample = _summarize_nie(nie, request.level)
    leave_out_summaries = {}
    groups = search.find_groups(nie)
    candidates = np.unique(np.concatenate(groups))
    log_likelihood = compute_subset_log_likelihood(posterior, candidates, posterior.draws)
    for group in groups:
        weights = _compute_leave_out_weights(log_likelihood[:, np.isin(candidates, group)].sum(axis=1))
        # Weighted draws were rescaled, so importance sampling does not hold for them.
        if weights is not None and posterior.data.weights is None:
            reduced_sample = _summarize_nie(nie, request.level, weights)
        else:
            posterior.validate_refittable("Leaving out subjects too influential for importance sampling")
            shift = _predict_shift(optimizer, nie, group)
            if abs(shift) < _choose_max_predicted_shift(reported, nie.std(), group):
                reduced_nie = nie + shift
            else:
                reduced_nie = _get_last_nie(_refit_without(posterior, request, group), request, cause)
            reduced_sample = _summarize_nie(reduced_nie, request.level)
        leave_out_summaries[group] = _NieSummary(*np.add(reported, reduced_sample) - full_sample)
        if abs(reduced_sample.estimate - full_sample.estimate) > _LARGE_SHIFT * len(group) ** 0.5 * nie.std():
            break
    name = "NIE" if cause is None else f"NIE on {DisplayLabels.from_data(posterior.data).format_cause(cause)}"
    return _build_result(posterior, request, name, reported, nie.std(), leave_out_summaries)


def _compute_leave_out_weights(log_likelihood: np.ndarray) -> np.ndarray | None:
    """Return the importance weights that remove `log_likelihood` from each draw, or None if a refit is needed.

    Inefficient weights are Pareto-smoothed, and accepted if Pareto k is low and their ESS is a refit's draw count.
    """
    weights = special.softmax(-log_likelihood)
    if compute_importance_ess(weights) >= _MIN_EFFICIENCY * len(weights):
        return weights
    refit_draw_count = _REFIT_CHAIN_COUNT * _REFIT_DRAW_COUNT
    if len(weights) <= refit_draw_count:
        return None
    weights, pareto_k = smooth_importance_weights(-log_likelihood)
    return weights if pareto_k <= MAX_PARETO_K and compute_importance_ess(weights) >= refit_draw_count else None


def _predict_shift(optimizer: LeaveOutOptimizer, nie: np.ndarray, group: SubjectGroup) -> float:
    """Return the change in the mean of `nie` if all draws moved as the mode does without `group`.

    It comes from a regression that is linear in the parameters, and quadratic in the direction of that movement. It is
    infinite if the regression cannot be relied on.
    """
    draws = optimizer.posterior.draws
    has_enough_draws = len(draws) >= _MIN_DRAWS_PER_PARAMETER * draws.shape[1]
    if not has_enough_draws or (mode_shift := optimizer.compute_mode_shift(group)) is None:
        return np.inf
    offsets = draws - draws.mean(axis=0)
    draw_weights, *_ = np.linalg.lstsq(offsets.T, mode_shift)  # the shortest solution of offsetsᵀ·w = mode_shift
    distance = np.linalg.norm(draw_weights) * len(draws) ** 0.5  # Mahalanobis
    if not 0 < distance**2 / (2 * len(draws)) ** 0.5 <= _MAX_CURVATURE_ERROR:
        return np.inf
    squares = (draw_weights * len(draws) / distance) ** 2  # of each draw's standardised offset in that direction
    coefficients, *_ = np.linalg.lstsq(np.column_stack([offsets, squares - 1]), nie - nie.mean())
    return coefficients @ np.r_[mode_shift, distance**2]


def _choose_max_predicted_shift(reported: _NieSummary, sd: float, group: SubjectGroup) -> float:
    """Return the largest shift that needs no refit, since even with its error it cannot change the verdict."""
    is_limit_near_null = min(abs(reported.lower), abs(reported.upper)) < _NEAR_NULL_DISTANCE * sd
    return _MAX_PREDICTED_SHIFT * sd * (1 if is_limit_near_null else len(group) ** 0.5)


def _get_last_nie(effects: xr.Dataset, request: Request, cause: str | None) -> np.ndarray:
    """Return the NIE at the last time as a flat array, on the log scale for a risk ratio."""
    nie = effects.NIE.isel(time=-1).sel({} if cause is None else {"cause": cause}).values.ravel()
    return np.log(nie) if request.scale == "risk_ratio" else nie


def _summarize_nie(nie: np.ndarray, level: float, weights: np.ndarray | None = None) -> _NieSummary:
    """Return the mean and the central `level` interval of the draws `nie`, with optional `weights`."""
    lower, upper = np.quantile(nie, [(1 - level) / 2, (1 + level) / 2], weights=weights, method="inverted_cdf")
    return _NieSummary(np.average(nie, weights=weights), lower, upper)


def _refit_without(posterior: Posterior, request: Request, group: SubjectGroup) -> xr.Dataset:
    """Return the effect draws from a short refit without `group`. The effects are still for the whole sample."""
    remaining_data = posterior.data.select_subjects(np.delete(np.arange(len(posterior.data)), group))
    options = posterior.options.replace(chains=_REFIT_CHAIN_COUNT, draws=_REFIT_DRAW_COUNT)
    refitted = fit_posterior(posterior.model, remaining_data, options)
    last_time_request = request.replace(times=max(request.times or ()))
    return compute_posterior_effects([replace(refitted, data=posterior.data)], last_time_request).draws


def _build_result(
    posterior: Posterior,
    request: Request,
    name: str,
    full_sample: _NieSummary,
    sd: float,
    leave_out_summaries: dict[SubjectGroup, _NieSummary],
) -> CheckResult:
    """Return the check's result from the NIE's summaries with and without each group."""
    groups = list(leave_out_summaries)
    table = pd.DataFrame(leave_out_summaries.values())
    group_sizes = np.array([len(group) for group in groups])
    shift = (table.estimate - full_sample.estimate) / sd
    scaled_shift = shift.abs() / np.sqrt(group_sizes)
    full_sample_sign = _classify_interval(full_sample.lower, full_sample.upper)
    changes_sign = _classify_interval(table.lower, table.upper) != full_sample_sign
    changes_conclusion = changes_sign & (shift.abs() > _NOTABLE_SHIFT)
    has_failed = scaled_shift.max() > _LARGE_SHIFT
    if has_failed:
        chosen = scaled_shift.idxmax()
    else:
        chosen = changes_conclusion.idxmax() if changes_conclusion.any() else shift.abs().idxmax()

    to_effect_scale: Any = np.exp if request.scale == "risk_ratio" else np.float64
    table = table.map(to_effect_scale).assign(shift_in_sds=shift)
    table.insert(0, "subjects", [tuple(posterior.data.ids[list(group)].tolist()) for group in groups])
    worst = table.loc[chosen]
    subjects_text = "1 subject" if group_sizes[chosen] == 1 else f"{group_sizes[chosen]} subjects"
    scale, time_unit = SCALES[request.scale], posterior.data.time_unit
    before = scale.format_number(to_effect_scale(full_sample.estimate), (worst.upper - worst.lower) / 2)
    after = scale.format_estimate(worst.estimate, worst.lower, worst.upper, scale.get_unit(time_unit))
    shift_text = (
        f"Leaving out {subjects_text} changes the {name} at {format_time_point(max(request.times or ()), time_unit)} "
        f"from {before} to about {after}, or by {abs(worst.shift_in_sds):.1f} posterior SDs."
    )
    labels = ["all subjects", *(f"without set {k} (n = {size})" for k, size in enumerate(group_sizes, start=1))]
    summaries = to_effect_scale([full_sample, *leave_out_summaries.values()])
    points = pd.DataFrame(summaries, columns=["y", "low", "high"]).assign(x=labels)
    plot_spec = PlotSpec(points, "", "NIE", "dots", get_null_value(request.scale), scale=request.scale)
    if has_failed:
        observation = f"The NIE is sensitive to a few influential subjects. {shift_text}"
        remedy = _choose_remedy(posterior, groups[chosen])
        return CheckResult("influence", "fail", observation, table, plot_spec, remedy, worst.subjects)
    if changes_conclusion.any():
        observation = f"Whether the NIE's interval includes the null value depends on a few subjects. {shift_text}"
        remedy = "Report the interval, without a claim of statistical significance."
        return CheckResult("influence", "note", observation, table, plot_spec, remedy, worst.subjects)
    observation = (
        f"No tested set of up to {MAX_GROUP_SIZE} subjects shifts the NIE by more than the limit, which is "
        f"{_LARGE_SHIFT:g} posterior SD times the square root of their number. {shift_text} That is the largest change "
        "among those tested."
    )
    return CheckResult("influence", "pass", observation, table, plot_spec)


def _classify_interval(lower: float | pd.Series, upper: float | pd.Series) -> np.ndarray:
    """Return 1 for an interval above 0, −1 for one below 0, and otherwise 0."""
    return np.sign(lower) * (np.sign(lower) == np.sign(upper))


def _choose_remedy(posterior: Posterior, group: SubjectGroup) -> str:
    """Return the advice to bend a linear count term if `group` has extreme counts, or else to check its records."""
    design, counts = posterior.design, posterior.data.recurrence_counts
    has_count = any(mediator.term.code == COUNT for mediator in design.mediators)
    if has_count and not results.has_curve(design.spec, BEND) and counts[list(group)].max() > np.quantile(counts, 0.99):
        return results.suggest_bend(design.spec)
    return "Check their records, and report the NIE with and without them."
