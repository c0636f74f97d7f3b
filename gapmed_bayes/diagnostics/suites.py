"""The checks that run with every fit, and the full set that `check` runs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.core.parallel import Progress, ignore_progress, scale_progress
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.diagnostics import computation, data_checks, information, model_expansion, predictive, total_effect
from gapmed_bayes.diagnostics.influence import check_influence
from gapmed_bayes.diagnostics.marker_course import MarkerCourse, build_marker_statistic
from gapmed_bayes.diagnostics.results import (
    TREND_CHECK,
    VALIDATION_ERRORS,
    CheckResult,
    call_capturing_error,
    label_results,
    make_skipped_result,
    run_check,
    select_worst_result,
)
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import Posterior, compute_martingale_residuals
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.simulation.datasets import Replicator

_CHECKS = {
    "sampling": computation.check_sampling,
    "integral": computation.check_integral,
    "modes": computation.check_modes,
    "events in every level": information.check_events_in_every_level,
    "deaths after a recurrence": model_expansion.check_deaths_after_recurrence,
    data_checks.SPIKE: data_checks.check_spike_after_recurrence,
}

# A replica has at most _MAX_SUBJECT_COUNT subjects, and fewer if they would exceed _MAX_RECURRENCE_COUNT.
_REPLICA_COUNT, _MAX_SUBJECT_COUNT, _MAX_RECURRENCE_COUNT, _MIN_SUBJECT_COUNT = 399, 5000, 50_000, 200
_NO_COVARIATES = "The model has no covariates."


@with_one_blas_thread
def run_default_checks(posteriors: Sequence[Posterior]) -> list[CheckResult]:
    """Run the default checks. Each returns its first worst result over the imputed data sets."""
    has_trend = posteriors[0].design.spec.has_time_varying_terms
    checks = _CHECKS if has_trend else _CHECKS | {TREND_CHECK: model_expansion.check_trend}
    if posteriors[0].data.weights is not None:
        checks = checks | {data_checks.WEIGHTS: data_checks.check_weights}
    results = [
        select_worst_result([run_check(name, check, posterior) for posterior in posteriors])
        for name, check in checks.items()
    ]
    return label_results(results, posteriors[0].data)


@with_one_blas_thread
def run_all_checks(
    posterior: Posterior, exposure: str | None, effects: EffectDraws | None, progress: Progress = ignore_progress
) -> list[CheckResult]:
    """Run the predictive, model expansion and effect checks. If `effects` is None, use a default contrast."""
    exposure = _resolve_exposure(posterior.design, exposure)
    results = run_replica_checks(posterior, exposure, scale_progress(progress, 0, 2))
    report_progress = scale_progress(progress, 1, 2)

    def append_check(name: str, check: Callable[..., CheckResult], *arguments: object, done: float) -> None:
        report_progress(f"Checking {name}", done)
        results.append(run_check(name, check, posterior, *arguments))

    append_check("other windows", model_expansion.check_other_windows, done=0)
    exposure_checks = {
        "proportional hazards": model_expansion.check_proportional_hazards,
        "interactions": model_expansion.check_interactions,
    }
    design = posterior.design
    is_time_varying = design.spec.has_time_varying_terms
    if exposure and is_time_varying and not model_expansion.list_proportional_hazards(design, exposure):
        del exposure_checks["proportional hazards"]  # the model does not assume them
    for name, check in exposure_checks.items():
        if exposure:
            append_check(name, check, exposure, done=0.1)
        else:
            results.append(make_skipped_result(name, _NO_COVARIATES))
    append_check("identification", information.check_identification, done=0.2)
    effect_checks: dict[str, Callable[..., CheckResult]] = {
        total_effect.NAME: total_effect.check_total_effect,
        "prior sensitivity": information.check_prior_sensitivity,
        "influence": check_influence,
    }
    outcome = effects or call_capturing_error(_compute_default_effects, posterior, exposure, errors=VALIDATION_ERRORS)
    if isinstance(outcome, str):
        reason = f"It needs effects: pass them to check(). {outcome}"
        results += [make_skipped_result(name, reason) for name in effect_checks]
    else:
        results += data_checks.check_request([posterior], outcome.request)
        for name, effect_check in effect_checks.items():
            append_check(name, effect_check, outcome, done=0.4)
    report_progress("Checking", 1)
    return label_results(results, posterior.data)


def run_replica_checks(
    posterior: Posterior, exposure: str | None, progress: Progress = ignore_progress
) -> list[CheckResult]:
    """Run the predictive and residual checks. Each replica is measured and discarded, so only one is in memory."""
    design = posterior.design
    rng = np.random.default_rng(posterior.options.seed)
    data = model_expansion.sample_subjects(posterior.data, _choose_batch_size(posterior.data))
    arms = predictive.split_arms(design, data, exposure)
    courses = [MarkerCourse(marker, data, arms.values(), rng) for marker in design.markers]
    marker_statistics = [build_marker_statistic(design, course) for course in courses]
    all_statistics = [*predictive.build_statistics(design, data), *marker_statistics]
    statistics = {f"predicted {each.name}": each for each in all_statistics}
    ranks = predictive.RankAccumulator(data)
    groups = {name: each.select_arms(arms) for name, each in statistics.items()}
    measured = {name: [each.measure(data, groups[name].values())] for name, each in statistics.items()}
    draws = np.resize(posterior.thin_draws(_REPLICA_COUNT), (_REPLICA_COUNT, len(posterior.mode)))

    def measure_replicas() -> pd.DataFrame:
        for replica in Replicator(design, data).simulate_trials(draws, rng):
            progress("Simulating replicas", ranks.replica_count / _REPLICA_COUNT)
            ranks.add_replica(replica)
            for name, each in statistics.items():
                measured[name].append(each.measure(replica, groups[name].values()))
        return ranks.compute_scores(rng)

    scores = call_capturing_error(measure_replicas)
    if isinstance(scores, str):
        reason = f"No replicas could be simulated: {scores}"
        return [make_skipped_result(name, reason, crashed=True) for name in (*statistics, "residuals")]
    results = [
        run_check(name, predictive.check_statistic, each, measured[name], groups[name], data.time_unit)
        for name, each in statistics.items()
    ]
    return [*results, run_check("residuals", predictive.check_residuals, design, data, scores)]


def tabulate_residuals(posterior: Posterior, progress: Progress = ignore_progress) -> pd.DataFrame:
    """Return each subject's martingale and quantile residuals. The latter are simulated in batches to bound memory."""
    data = posterior.data
    rng = np.random.default_rng(posterior.options.seed)
    batches = np.array_split(rng.permutation(len(data)), math.ceil(len(data) / _choose_batch_size(data)))
    draws = posterior.thin_draws(_REPLICA_COUNT)
    scores = []
    for index, subjects in enumerate(batches):
        batch = data.select_subjects(subjects)
        ranks = predictive.RankAccumulator(batch)
        for replica in Replicator(posterior.design, batch).simulate_trials(draws, rng):
            ranks.add_replica(replica)
            scale_progress(progress, index, len(batches))("Simulating replicas", ranks.replica_count / len(draws))
        scores.append(ranks.compute_scores(rng))
    return compute_martingale_residuals(posterior).join(pd.concat(scores))


def run_prior_predictive_checks(
    model: ResolvedModel, data: FollowUp, exposure: str | None, draw_count: int, seed: int | None
) -> list[CheckResult]:
    """Check survival and counts under the priors. These allow thousands of recurrences, so few subjects are used."""
    design = model.design
    data = model_expansion.sample_subjects(data, 100)
    rng = np.random.default_rng(seed)
    arms = predictive.split_arms(design, data, _resolve_exposure(design, exposure))
    statistics = [each for each in predictive.build_statistics(design, data) if each.name in ("survival", "counts")]
    draws = prior_draws.sample_prior(model, draw_count, rng)
    trials = chain([data], Replicator(design, data).simulate_trials(draws, rng))
    by_trial = [[each.measure(trial, arms.values()) for each in statistics] for trial in trials]
    results = []
    for statistic, *measured in zip(statistics, *by_trial, strict=True):
        statistic = replace(statistic, remedy="Widen the priors, or change their location.")
        result = predictive.check_statistic(statistic, measured, arms, data.time_unit)
        observation = result.observation.replace("The model", "The prior")
        results.append(replace(result, name=f"prior {result.name}", observation=observation))
    return label_results(results, data)


def _choose_batch_size(data: FollowUp) -> int:
    """Return the number of subjects to simulate in one replica."""
    subject_budget = _MAX_RECURRENCE_COUNT * len(data) // max(len(data.recurrences), 1)
    return min(max(subject_budget, _MIN_SUBJECT_COUNT), _MAX_SUBJECT_COUNT)


def _resolve_exposure(design: Design, exposure: str | None) -> str | None:
    """Validate and return `exposure`. The default is the model's, or else the first column in the terminal formula."""
    if exposure is not None and exposure not in design.columns:
        raise ModelError(format_unknown_name("model column", exposure, design.columns))
    columns = [*design.list_source_columns(design.terminal[0]), *design.columns]
    candidates = (name for name in columns if name not in (design.spec.site, ENTERED_IN_EPISODE))
    return exposure or design.spec.exposure or next(candidates, None)


def _compute_default_effects(posterior: Posterior, exposure: str | None) -> EffectDraws:
    """Return effects at three times, comparing the first and last levels of `exposure`, or its quartiles."""
    if exposure is None:
        raise ModelError(_NO_COVARIATES)
    column = posterior.covariate_intervals.table[exposure]
    is_continuous = is_numeric(column) and column.nunique() > 4
    levels = column.quantile([0.25, 0.75]).tolist() if is_continuous else list_levels(column)
    request = Request(exposure=exposure, reference=levels[0], comparison=levels[-1])
    grid, _ = prepare_request(posterior.design, posterior.data, request)
    times = [chunk[-1] for chunk in np.array_split(grid, 3)]
    return compute_posterior_effects([posterior], request.replace(times=times))
