"""A check of the model's total effect on survival against an estimate that needs no frailty.

Both come from the same subjects, so their difference is judged by its own variance: that of the difference between
each subject's influence on the two, plus the part of the posterior variance that the priors supply.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import stats

from gapmed_bayes.core.formatting import SCALES, format_time_point
from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.results import (
    FALSE_POSITIVE_RATE,
    CheckResult,
    PlotSpec,
    format_p_value,
    make_result,
    make_skipped_result,
)
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.inference import approximations
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model_free.total_effect import (
    TotalEffectProblem,
    describe_method,
    describe_other_estimand,
    make_problem,
)

NAME = "total effect"
MAX_TIME_COUNT = 4
# A Wald test needs this many deaths in each arm by its time.
MIN_DEATH_COUNT = 5
# A difference below this fraction of the model-free standard error changes no conclusion, however clear it is.
MIN_RELATIVE_DIFFERENCE = 0.5
# The step of a numerical derivative, in posterior SDs.
FINITE_DIFFERENCE_STEP = 1e-2


def check_total_effect(posterior: Posterior, effects: EffectDraws) -> CheckResult:
    """Compare the model's and the model-free total effect at up to four times, on the first imputed data set."""
    labels = DisplayLabels.from_data(posterior.data)
    if posterior.design.offsets:
        return make_skipped_result(NAME, "A model-free estimate cannot adjust for your own model's offsets.")
    if reason := describe_other_estimand(posterior.data):
        return make_skipped_result(NAME, f"{reason} The check of predicted {labels.survival} allows for that.")
    problem = make_problem(posterior, effects.request.replace(scale="survival"))
    times = _choose_times(problem)
    if not len(times):
        return make_skipped_result(
            NAME, f"No requested time has {MIN_DEATH_COUNT} {labels.deaths} in each group, and follow-up in both."
        )
    survival = effects.draws["survival"].sel(time=times).values[: len(posterior.parameter_vectors)]
    draws = (survival[..., 1, 1] - survival[..., 0, 0]).reshape(-1, len(times))  # S[1,1] − S[0,0]

    rows = []
    estimates = replace(problem, times=times).iterate_estimates()
    for time, model_draws, (value, influence) in zip(times, draws.T, estimates, strict=True):
        model_influence = _measure_model_influence(posterior, model_draws)
        paired = influence.ravel() - model_influence[problem.rows]
        variance, degrees_of_freedom = problem.measure_variance(paired)
        # Subjects outside a subset, and the priors, move only the model's estimate.
        variance += max(model_draws.var() - np.sum(model_influence[problem.rows] ** 2), 0)
        difference = model_draws.mean() - value.item()
        rows.append(
            {
                "time": time,
                "model": model_draws.mean(),
                "model_free": value.item(),
                "model_free_se": np.sqrt(problem.measure_variance(influence)[0]).item(),
                "difference": difference,
                "difference_se": np.sqrt(variance),
                "p": 2 * stats.t.sf(abs(difference) / np.sqrt(variance), degrees_of_freedom),
            }
        )
    result = _build_result(posterior, effects.request.exposure, pd.DataFrame(rows), describe_method(problem))
    if len(effects.draws["survival"]) > len(survival):
        return replace(result, observation=f"{result.observation} Both estimates use only the first imputed data set.")
    return result


def _choose_times(problem: TotalEffectProblem) -> np.ndarray:
    """Return evenly spaced times among those by which each arm's stratum has enough deaths and is still followed."""
    data, usable = problem.posterior.data, problem.times
    exit, died = data.exit[problem.rows], data.died[problem.rows]
    min_count = MIN_DEATH_COUNT * (1 if problem.is_stratified_by_exposure else len(problem.arms))
    for arm in problem.arms:
        in_arm = np.isin(problem.fitted.stratum, arm.stratum)
        death_counts = np.searchsorted(np.sort(exit[in_arm & died]), usable, side="right")
        usable = usable[(death_counts >= min_count) & (usable <= exit[in_arm].max())]
    return np.array([chunk[-1] for chunk in np.array_split(usable, MAX_TIME_COUNT) if len(chunk)])


def _measure_model_influence(posterior: Posterior, effect_draws: np.ndarray) -> np.ndarray:
    """Return the change in the effect's posterior mean for each unit of a subject's log weight.

    That is the effect's posterior covariance with the subject's log-likelihood, linearised in the parameters.
    """
    sd = effect_draws.std()
    center = posterior.draws.mean(axis=0)
    if sd < 1e-12:
        return np.zeros(len(posterior.data))
    direction = (effect_draws - effect_draws.mean()) @ posterior.draws / len(effect_draws) / sd
    if posterior.data.weights is not None:
        log_posterior = build_log_posterior(posterior.model, posterior.packed)
        direction = approximations.undo_rescaling(log_posterior, posterior.mode, direction)
    above, below = (
        compute_pointwise_log_likelihood(center + sign * FINITE_DIFFERENCE_STEP * direction, posterior.packed)
        for sign in (1, -1)
    )
    return posterior.data.relative_weights * (above - below) / (2 * FINITE_DIFFERENCE_STEP) * sd


def _build_result(posterior: Posterior, exposure: str, table: pd.DataFrame, method: str) -> CheckResult:
    """Return a result that fails if the difference at some time is both large and significant."""
    is_large = table.difference.abs() > MIN_RELATIVE_DIFFERENCE * table.model_free_se
    is_significant = table.p * len(table) < FALSE_POSITIVE_RATE
    disagrees = is_large & is_significant
    worst = table.loc[table.p.where(disagrees | ~disagrees.any()).idxmin()]
    scale, time_unit = SCALES["survival"], posterior.data.time_unit
    model, model_free = (scale.format_number(value, worst.model_free_se) for value in (worst.model, worst.model_free))
    comparison_text = (
        f"At {format_time_point(worst.time, time_unit)} it is {model} {scale.get_unit(time_unit)} by the model, "
        f"and {model_free} {scale.get_unit(time_unit)} by {method} ({format_p_value(worst.p)})."
    )
    total_effect = f"The total effect on {DisplayLabels.from_data(posterior.data).survival}"
    pass_message = (
        f"{total_effect} was compared with a model-free estimate, and no difference beyond chance was detected at the "
        f"{100 * FALSE_POSITIVE_RATE:g}% level."
    )
    if is_significant.any():
        pass_message = (
            f"{total_effect} differs from a model-free estimate beyond chance, but by at most "
            f"{MIN_RELATIVE_DIFFERENCE:g} of that estimate's standard error."
        )
    half_width = stats.norm.ppf(0.975) * table.difference_se
    points = pd.DataFrame({"x": [format_time_point(time, time_unit) for time in table.time], "y": table.difference})
    points = points.assign(low=points.y - half_width, high=points.y + half_width)
    return make_result(
        NAME,
        not disagrees.any(),
        f"{pass_message} {comparison_text}",
        f"{total_effect} disagrees with a model-free estimate. {comparison_text}",
        results.choose_total_effect_remedy(posterior.design, posterior.data, exposure),
        table,
        PlotSpec(points, "", "Model-based minus model-free total effect", "dots", 0, scale="survival"),
    )
