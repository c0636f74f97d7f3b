"""Comparison of fits by cross-validation, and of the conclusions that they reach."""

import math
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy import optimize, special

from gapmed_bayes.core.draw_statistics import array_stats
from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.core.formatting import SCALES, EffectScale, format_duration, format_time_point
from gapmed_bayes.core.parallel import Progress, ignore_progress, map_tasks
from gapmed_bayes.data.follow_up import DROPOUT, FollowUp
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.fitting import compute_subset_log_likelihood, fit_posterior, fit_preferring_laplace
from gapmed_bayes.inference.posterior import MAX_PARETO_K, Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels

Weighting = Literal["stacking", "pseudo_bma", "equal"]
_FOLD_COUNT, _MAX_DRAW_COUNT, _BATCH_SIZE = 10, 2000, 4096
_MIN_LAPLACE_SUBJECT_COUNT = 2000  # with fewer, its resampling can cost as much as MCMC
_UNIFORM_LOG_WEIGHT_RANGE = 0.7  # within this range, no weight is over twice another


@dataclass(frozen=True, eq=False)
class LooScores:
    """Each subject's log predictive density under a fit to the other subjects."""

    elpd: np.ndarray
    in_sample: float
    unreliable: np.ndarray  # the subjects for whom importance sampling failed
    refitted: int = 0


def compute_psis_scores(posterior: Posterior, progress: Progress = ignore_progress) -> LooScores:
    """Return the PSIS-LOO scores, computed in batches of subjects so that no draws × subjects array is kept."""
    data = posterior.data
    draws = posterior.thin_draws(_MAX_DRAW_COUNT)
    batch_results = []
    for batch in np.array_split(np.arange(len(data)), math.ceil(len(data) / _BATCH_SIZE)):
        progress("Leaving out each subject", batch[0] / len(data))
        pointwise = compute_subset_log_likelihood(posterior, batch, draws).T
        log_weights = -pointwise
        pareto_k = np.zeros(len(batch))
        # Nearly uniform weights have no tail to smooth. In a large study, that holds for most subjects.
        needs_smoothing = ~(np.ptp(pointwise, axis=1) < _UNIFORM_LOG_WEIGHT_RANGE)
        if needs_smoothing.any():
            with np.errstate(all="ignore"):
                log_weights[needs_smoothing], pareto_k[needs_smoothing] = array_stats.psislw(pointwise[needs_smoothing])
        elpd = special.logsumexp(special.log_softmax(log_weights, axis=1) + pointwise, axis=1)
        batch_results.append((elpd, special.logsumexp(pointwise, axis=1) - np.log(len(draws)), pareto_k))
    elpd, in_sample, pareto_k = map(np.concatenate, zip(*batch_results, strict=True))
    return LooScores(elpd, in_sample @ data.relative_weights, np.flatnonzero(~(pareto_k <= MAX_PARETO_K)))


def compute_loo_scores(
    posterior: Posterior, folds: int | None, executor: Executor | None, progress: Progress = ignore_progress
) -> LooScores:
    """Return the LOO scores, with refits in at most 10 groups for the subjects whose Pareto k is too high.

    With `folds`, all subjects are scored by refits. Weighted fits always use folds, because their draws were rescaled
    and importance sampling does not hold for them.
    """
    psis_scores = compute_psis_scores(posterior, progress)
    if folds:
        posterior.validate_refittable("Cross-validation by folds")
    if posterior.custom_model:
        return psis_scores
    folds = folds or (None if posterior.data.weights is None else _FOLD_COUNT)
    refit_subjects = np.random.default_rng(0).permutation(len(posterior.data)) if folds else psis_scores.unreliable
    if not len(refit_subjects):
        return psis_scores
    groups = np.array_split(refit_subjects, min(folds or _FOLD_COUNT, len(refit_subjects)))
    scores = map_tasks(partial(_score_held_out, posterior), groups, executor, progress, "Refitting without subjects")
    psis_scores.elpd[refit_subjects] = np.concatenate(scores)
    return LooScores(psis_scores.elpd, psis_scores.in_sample, np.empty(0, int), len(refit_subjects))


def _score_held_out(posterior: Posterior, subjects: np.ndarray) -> np.ndarray:
    """Refit without `subjects`, and return the log predictive density of each of them."""
    training_data = posterior.data.select_subjects(np.setdiff1d(np.arange(len(posterior.data)), subjects))
    draws = _refit_for_scoring(posterior, training_data).thin_draws(_MAX_DRAW_COUNT)
    return special.logsumexp(compute_subset_log_likelihood(posterior, subjects, draws), axis=0) - np.log(len(draws))


def _refit_for_scoring(posterior: Posterior, training_data: FollowUp) -> Posterior:
    """Fit `training_data`, by the Laplace approximation in place of MCMC where that is much faster.

    A weighted fit needs many folds, whose scores hardly depend on the posterior's exact shape. With many subjects,
    the approximation is used if it passes its sampling check.
    """
    options = posterior.options.limit_draws(_MAX_DRAW_COUNT)
    fit = partial(fit_posterior, posterior.model, training_data)
    if options.method == "nuts" and training_data.weights is not None:
        return fit(options.replace(method="laplace"))
    if len(training_data) < _MIN_LAPLACE_SUBJECT_COUNT:
        return fit(options)
    (refitted,) = fit_preferring_laplace(lambda fit_options: [fit(fit_options)], options)
    return refitted


def compute_model_weights(
    elpd: np.ndarray, weighting: Weighting = "stacking", subject_weights: Any = 1.0
) -> np.ndarray:
    """Return the model-averaging weights from `elpd`, which has shape (subjects, models)."""
    model_count = elpd.shape[1]
    if weighting == "equal":
        return np.full(model_count, 1 / model_count)
    if weighting == "pseudo_bma":
        rng = np.random.default_rng(0)
        totals = [len(elpd) * (subject_weights * rng.dirichlet(np.ones(len(elpd)))) @ elpd for _ in range(1000)]
        return special.softmax(totals, axis=1).mean(axis=0)
    densities = special.softmax(elpd, axis=1)

    def compute_loss(model_weights: np.ndarray) -> tuple[float, np.ndarray]:
        mixture_density = densities @ model_weights + 1e-300
        return -np.sum(subject_weights * np.log(mixture_density)), -(subject_weights / mixture_density) @ densities

    simplex = optimize.LinearConstraint(np.ones((1, model_count)), 1, 1)
    start = np.full(model_count, 1 / model_count)
    bounds = [(0, 1)] * model_count
    model_weights = optimize.minimize(
        compute_loss, start, jac=True, method="SLSQP", bounds=bounds, constraints=simplex, tol=1e-10
    ).x
    return model_weights.clip(0) / model_weights.clip(0).sum()


def tabulate_elpd_differences(elpd: pd.DataFrame, subject_weights: np.ndarray) -> pd.DataFrame:
    """Return each model's total ELPD and its difference from the best model's, with standard errors.

    `elpd` has a row for each subject and a column for each model.
    """

    def compute_standard_error(scores: pd.DataFrame) -> pd.Series:
        return (subject_weights**2 @ (scores - subject_weights @ scores / len(scores)) ** 2) ** 0.5

    total = subject_weights @ elpd
    difference_from_best = elpd.sub(elpd[total.idxmax()], axis=0)
    return pd.DataFrame(
        {
            "elpd": total,
            "se": compute_standard_error(elpd),
            "elpd_diff": subject_weights @ difference_from_best,
            "diff_se": compute_standard_error(difference_from_best),
        }
    )


def compare_posteriors(
    posteriors: Mapping[str, Posterior], folds: int | None, executor: Executor | None, progress: Progress
) -> pd.DataFrame:
    """Return a table that ranks fits of the same data by ELPD, with their stacking weights."""
    (first_name, first), *others = posteriors.items()
    subject_weights = first.data.relative_weights
    for name, other in others:
        message = f"Fits {first_name!r} and {name!r} cannot be compared. Refit both with the"
        if unshared := _list_processes(first.data) ^ _list_processes(other.data):
            reason = f"Only one has a likelihood for {format_truncated_list(sorted(unshared))}."
            raise ModelError(f"{message} same markers, intercurrent events and dropout. {reason}")
        if not first.data.has_same_events(other.data):
            raise ModelError(f"{message} same subjects and events.")
        if not np.allclose(subject_weights, other.data.relative_weights):
            raise ModelError(f"{message} same weights.")
    model_scores = [compute_loo_scores(posterior, folds, executor, progress) for posterior in posteriors.values()]
    elpd = pd.DataFrame({name: each.elpd for name, each in zip(posteriors, model_scores, strict=True)})
    table = tabulate_elpd_differences(elpd, subject_weights).rename_axis("model")
    table.insert(2, "p", [each.in_sample for each in model_scores] - table.elpd)
    table["weight"] = compute_model_weights(elpd.to_numpy(), subject_weights=subject_weights)
    table["refitted"] = [each.refitted for each in model_scores]
    if any(len(each.unreliable) for each in model_scores):  # a custom model cannot be refitted without them
        table["unreliable"] = [len(each.unreliable) for each in model_scores]
    table["converged"] = [posterior.diagnostics.is_reliable for posterior in posteriors.values()]
    if all(posterior.options.method == "ml" for posterior in posteriors.values()):
        table[["aic", "bic"]] = [compute_information_criteria(posterior) for posterior in posteriors.values()]
    return table.sort_values("elpd", ascending=False)


def _list_processes(data: FollowUp) -> set[str]:
    """Return the names of the markers, intercurrent events and dropout that `data` declare."""
    return {*data.markers, *data.intercurrent, *([] if data.dropped_out is None else [DROPOUT])}


def compute_information_criteria(posterior: Posterior) -> tuple[float, float]:
    """Return AIC, and BIC with the subject count as sample size. A penalised parameter counts as less than one."""
    deviance = -2 * (posterior.diagnostics.max_log_likelihood or 0)
    parameter_count = posterior.diagnostics.effective_parameters or len(posterior.model.priors.free_indices)
    return deviance + 2 * parameter_count, deviance + float(np.log(len(posterior.data))) * parameter_count


def summarize_sensitivity(
    table: pd.DataFrame,
    assumption: str,
    request: Request,
    design: Design,
    frailty_sds: Mapping[object, float],
    data: FollowUp,
) -> tuple[str, tuple[float, ...]]:
    """Return the concluding sentence and any tipping points.

    With several causes, it describes the first. `data` supplies the labels and the time unit.
    """
    scale = SCALES[request.scale]
    last_rows = table[(table.effect == "NIE") & (table.time == table.time.max())].drop_duplicates(assumption)
    opening = f"At {format_time_point(table.time.max(), data.time_unit)} the NIE"
    if (cause := last_rows.iloc[0].get("cause", "all")) != "all":
        opening += f" on {DisplayLabels.from_data(data).format_cause(cause)}"
    if assumption == "acute":
        return _describe_acute_sensitivity(opening, last_rows, design, scale, data), ()

    rejected = last_rows.get("rejected", pd.Series(False, last_rows.index))
    sentences = [f"{opening} {describe_range(last_rows[~rejected], scale, data.time_unit)}."]
    if rejected.any():
        sentences.append(
            "That excludes the variants with clearly worse cross-validated fit: "
            f"{'; '.join(last_rows[assumption][rejected])}."
        )
    if assumption != "confounding":
        return " ".join(sentences), ()

    loadings = last_rows[assumption].to_numpy(float)
    tipping_points = find_null_crossings(loadings, last_rows, scale.null)
    if tipping_points:
        sds = np.interp(tipping_points, loadings, [frailty_sds[label] for label in last_rows[assumption]])
        points_text = " and ".join(
            f"{point:.2f} (a hazard ratio of {math.exp(point * sd):.1f} per SD of frailty)"
            for point, sd in zip(tipping_points, sds, strict=True)
        )
        loading = f"the loading on {DisplayLabels.from_data(data).death}"
        sentences.append(f"Its interval just reaches the null value where {loading} is about {points_text}.")
    return " ".join(sentences), tuple(tipping_points)


def describe_lasting_part(design: Design, labels: DisplayLabels) -> str:
    """Describe what the lasting part of the NIE excludes, and which transient effects it cannot exclude."""
    if not design.has_acute_component(math.inf):
        return (
            f"The model has no term for a transient effect of each {labels.recurrence}, so it cannot separate a "
            f"transient rise in the hazard of {labels.death} from a lasting one."
        )
    period = describe_acute_period(design, labels)
    text = f"The lasting part excludes any transient change in the hazard of {labels.death} {period}."
    if names := dict.fromkeys(mediator.term.name for mediator in design.mediators if mediator.term.is_time_varying):
        text += f" All of {' and '.join(names)} counts as lasting too, although part of it may be transient."
    return text


def describe_acute_period(design: Design, labels: DisplayLabels) -> str:
    """Describe the period in which a rise in deaths could be acute. `design` must have an acute part."""
    time_unit, recurrence = labels.time_unit, labels.recurrence
    includes_episode = any(mediator.term.effect_duration == 0 for mediator in design.mediators)
    if not design.windows:
        return f"during each {recurrence}"
    within = f"within {format_duration(design.windows[-1], time_unit)} of"
    return f"during each {recurrence} and {within} its end" if includes_episode else f"{within} the last {recurrence}"


def describe_range(rows: pd.DataFrame, scale: EffectScale, time_unit: str | None) -> str:
    """Describe the range of the estimates and intervals in `rows`.

    It does not say which intervals exclude the null: a limit near the null falls on either side by chance.
    """
    unit = scale.get_unit(time_unit)
    if len(rows) == 1:
        return f"is {scale.format_estimate(rows.estimate.item(), rows.lower.item(), rows.upper.item(), unit)}"
    half_width = (rows.upper - rows.lower).median() / 2
    format_number = partial(scale.format_number, uncertainty=half_width)
    min_estimate, max_estimate = format_number(rows.estimate.min()), format_number(rows.estimate.max())
    min_lower, max_upper = (scale.format_limit(limit, half_width) for limit in (rows.lower.min(), rows.upper.max()))
    estimates = f"ranges from {min_estimate} to {max_estimate} {unit}"
    if min_estimate == max_estimate:
        estimates = f"stays at {min_estimate} {unit}"
    return f"{estimates.rstrip()}, and its intervals together span {min_lower} to {max_upper} {unit}".rstrip()


def _describe_acute_sensitivity(
    opening: str, last_rows: pd.DataFrame, design: Design, scale: EffectScale, data: FollowUp
) -> str:
    """Describe the NIE at the shortest and the longest lag of an acute decline."""
    time_unit, labels = data.time_unit, DisplayLabels.from_data(data)
    if not design.has_acute_component(math.inf):
        limitation = describe_lasting_part(design, labels)
        return f"{limitation} The NIE is the same at every lag, which says nothing about acute declines."

    def describe_lag(row: pd.Series) -> str:
        within_lag = f"the part within {format_duration(row.acute, time_unit)}"
        acute_rise = {0: "none of it", math.inf: "all of it"}.get(row.acute, within_lag)
        estimate = scale.format_estimate(row.estimate, row.lower, row.upper, scale.get_unit(time_unit))
        return f"{estimate} if it causes {acute_rise}"

    extreme_cases = dict.fromkeys([describe_lag(last_rows.iloc[0]), describe_lag(last_rows.iloc[-1])])
    rise = f"the change in the hazard of {labels.death} {describe_acute_period(design, labels)}"
    return f"An acute decline could cause {rise}. {opening} is {', and '.join(extreme_cases)}."


def find_null_crossings(grid: np.ndarray, rows: pd.DataFrame, null: float) -> list[float]:
    """Return the positions on `grid` at which the intervals in `rows` start or stop excluding `null`."""
    lower, upper = rows.lower.to_numpy() - null, rows.upper.to_numpy() - null
    return sorted([*_find_zero_crossings(grid, lower), *_find_zero_crossings(grid, -upper)])


def _find_zero_crossings(grid: np.ndarray, values: np.ndarray) -> list[float]:
    """Return the positions on `grid` at which `values` cross 0, by linear interpolation."""
    left_indices = np.flatnonzero(np.diff(values > 0))
    fractions = values[left_indices] / (values[left_indices] - values[left_indices + 1])
    return (grid[left_indices] + fractions * np.diff(grid)[left_indices]).tolist()
