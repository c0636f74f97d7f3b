"""Fitting a specification to data: validation, the mode search, then the chosen method."""

import secrets
from collections.abc import Callable, Sequence
from functools import partial
from itertools import batched
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, enforce_limit, format_truncated_list
from gapmed_bayes.core.jit import get_thread_count, map_in_threads, with_one_blas_thread
from gapmed_bayes.core.parallel import Progress, ignore_progress
from gapmed_bayes.data.follow_up import ASSUMED_BASELINE, FollowUp
from gapmed_bayes.data.layouts.rows import ENTRY_TIME, PRIOR_RECURRENCES
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.inference import approximations, sampling
from gapmed_bayes.inference.log_posterior import LogPosterior, build_log_posterior
from gapmed_bayes.inference.missing_covariates import impute_datasets
from gapmed_bayes.inference.modes import Mode, find_modes, refine_modes
from gapmed_bayes.inference.posterior import Diagnostics, FitOptions, ModeRecord, Posterior
from gapmed_bayes.likelihood.kernel import (
    MAX_QUADRATURE_LEVEL,
    QUADRATURE_TOLERANCE,
    estimate_quadrature_error,
    fill_pointwise_log_likelihood,
    refine_quadrature,
)
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, pack_likelihood_data
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.design_builder import list_model_columns
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals, resolve_model
from gapmed_bayes.model.specification import Spec

# With at least this many subjects, a covariate does not equal an outcome by chance.
_MIN_OUTCOME_MATCH_SUBJECTS = 30
_MIN_EQUIVALENT_CORRELATION = 0.99
# If this fraction of the subjects enter at one time, the rest are too few to confound the effects.
_MIN_COMMON_ENTRY_FRACTION = 0.99

_NEGLIGIBLE_MODE_WEIGHT, _SUBJECT_DRAWS_PER_BATCH = 1e-4, 2**19


class _SamplingResult(NamedTuple):
    """The draws of one inference method, with its point estimate and diagnostics."""

    parameter_vectors: np.ndarray  # (chains, draws, entries)
    point_estimate: np.ndarray
    mode_indices: np.ndarray  # each draw's mode
    stats: dict[str, np.ndarray]
    diagnostics: dict[str, Any]  # specific to the method


def fit_imputations(
    spec: Spec, datasets: Sequence[FollowUp], options: FitOptions, progress: Progress = ignore_progress
) -> list[Posterior]:
    """Fit one model, resolved on the first data set, to each of several imputations of the same events."""
    if options.seed is None:
        options = options.replace(seed=secrets.randbelow(2**31))
    model, datasets = prepare_fit(spec, datasets, options)
    first_posterior = fit_posterior(model, datasets[0], options, progress)
    seeds = np.random.default_rng(first_posterior.options.seed).integers(2**31, size=len(datasets) - 1)
    pairs = zip(datasets[1:], seeds, strict=True)
    return [
        first_posterior,
        *(fit_posterior(model, data, options.replace(seed=seed), progress) for data, seed in pairs),
    ]


def fit_preferring_laplace(
    fit: Callable[[FitOptions], Sequence[Posterior]], options: FitOptions
) -> Sequence[Posterior]:
    """Return `fit(options)`, but with the Laplace approximation in place of MCMC if that passes its sampling check."""
    if options.method == "nuts":
        posteriors = fit(options.replace(method="laplace"))
        if have_converged(posteriors):
            return posteriors
    return fit(options)


def have_converged(posteriors: Sequence[Posterior]) -> bool:
    return all(posterior.diagnostics.is_reliable for posterior in posteriors)


@with_one_blas_thread
def fit_posterior(
    model: ResolvedModel, data: FollowUp, options: FitOptions, progress: Progress = ignore_progress
) -> Posterior:
    """Find the modes and draw from the posterior, refining the quadrature until its error is within tolerance."""
    rng = np.random.default_rng(options.seed)
    progress("Searching for modes (the first run also compiles)", 0)
    log_posterior = build_log_posterior(model, pack_likelihood_data(model, data), force_pymc=options.engine == "pymc")
    modes = find_modes(log_posterior)
    for level in range(MAX_QUADRATURE_LEVEL + 1):
        if level:
            log_posterior = log_posterior.with_packed(refine_quadrature(model, data, log_posterior.packed, level))
            modes = refine_modes(log_posterior, modes)
        estimate_error = partial(estimate_quadrature_error, model, data, log_posterior.packed, level)
        mode_weights = sampling.estimate_mode_weights(log_posterior, modes, rng)
        normal_draws = approximations.draw_normal_mixture(modes, mode_weights, 4, rng)
        test_vectors = log_posterior.to_parameter_vectors(np.r_[[modes[0].position], normal_draws])
        if level < MAX_QUADRATURE_LEVEL and estimate_error(test_vectors) > QUADRATURE_TOLERANCE / 2:
            continue
        result = _draw_posterior(log_posterior, modes, mode_weights, options, rng, progress)
        flat_draws = result.parameter_vectors.reshape(-1, len(result.point_estimate))
        thinned_draws = flat_draws[np.linspace(0, len(flat_draws) - 1, 8).astype(int)]
        error = estimate_error(np.r_[[result.point_estimate], thinned_draws])
        if error <= QUADRATURE_TOLERANCE:
            break
    mode_records = describe_modes(log_posterior, modes, mode_weights, result.mode_indices)
    diagnostics = Diagnostics(quadrature_level=level, integral_error=error, modes=mode_records, **result.diagnostics)
    posterior = Posterior(
        model, data, options, result.parameter_vectors, result.point_estimate, result.stats, diagnostics
    )
    vars(posterior)["packed"] = log_posterior.packed  # in place of the cached property, which would pack it again
    return posterior


def prepare_fit(
    spec: Spec, datasets: Sequence[FollowUp], options: FitOptions
) -> tuple[ResolvedModel, Sequence[FollowUp]]:
    """Validate `datasets` and `options`, and return the model resolved on the first data set, and the data sets."""
    if options.missing == "drop":
        datasets = [data.drop_missing(list_model_columns(spec, data.covariates.columns)) for data in datasets]
    if options.missing == "impute":
        datasets = impute_datasets(spec, datasets, options)
    if not all(data.is_imputation_of(datasets[0]) for data in datasets[1:]):
        raise DataError("Imputed data sets must hold the same subjects and events, and differ only in covariates.")
    if len({data.weights is None for data in datasets}) > 1:
        raise DataError("Only some of the imputed data sets have weights. Read them all with weights=, or none.")
    if len(datasets) > 1 and options.method == "ml":
        raise ModelError(f"method='ml' cannot pool {len(datasets)} imputed data sets. Use method='nuts' or 'laplace'.")
    enforce_limit("posterior draws", len(datasets) * options.chains * options.draws)
    model = resolve_model(spec, datasets[0])
    validate_entry_adjustment(model.design, datasets[0])
    validate_no_outcome_covariates(model.design, datasets[0])
    if options.method == "ml" and (model.design.sites or model.priors.hyperpriors):
        feature = f"(1 | {spec.site})" if spec.site else "a nested prior"
        raise ModelError(f"method='ml' with {feature} is not supported. Use 'nuts' or 'laplace'.")
    for data in datasets[1:]:
        model.design.build_matrix(build_covariate_intervals(model.design, data).table)
    return model, datasets


def validate_entry_adjustment(design: Design, data: FollowUp) -> None:
    """Raise a `ModelError` if subjects entered late, and a hazard does not depend on when they did."""
    constant = data.covariates.constant
    if not {ENTRY_TIME, PRIOR_RECURRENCES} <= set(constant):
        return
    if constant[ENTRY_TIME].value_counts(normalize=True).max() >= _MIN_COMMON_ENTRY_FRACTION:
        return
    # A column such as the age at entry may be the same time under another name.
    resolve_name = data.covariates.resolve_name
    numeric = [name for name in design.columns if is_numeric(constant.get(resolve_name(name), pd.Series()))]
    correlations = data.covariates.select_columns(numeric).table.corrwith(constant[ENTRY_TIME])
    equivalents = set(correlations.index[correlations.abs() > _MIN_EQUIVALENT_CORRELATION])
    unadjusted = [
        hazard.event
        for hazard in design.hazards
        if not equivalents & {*design.list_source_columns(hazard), hazard.spec.strata}
    ]
    if unadjusted:
        raise ModelError(
            "Subjects entered at different times, and each one's clock restarts at entry, so the time of entry can "
            f"confound every effect. Add {ENTRY_TIME}, or a curve such as bs({ENTRY_TIME}, df=4), to the formula for "
            f"{format_truncated_list(unadjusted)}."
        )


def validate_no_outcome_covariates(design: Design, data: FollowUp) -> None:
    """Raise a `ModelError` if a covariate equals each subject's recurrence count, length of follow-up or terminal flag.

    Files often hold these outcomes beside the baseline columns.
    """
    if any(note.startswith(ASSUMED_BASELINE) for note in data.notes):  # drop_missing adds a suffix
        return
    outcomes = {
        "number of recurrences": data.recurrence_counts,
        "length of follow-up": data.exit,
        "terminal flag": data.died,
    }
    for name in design.columns if len(data) >= _MIN_OUTCOME_MATCH_SUBJECTS else ():
        column = data.covariates.constant.get(data.covariates.resolve_name(name))
        for description, outcome in outcomes.items():
            if column is not None and is_numeric(column) and np.array_equal(column, outcome):
                raise ModelError(
                    f"{name!r} is each subject's {description}, so it is probably an outcome. Take it out of the "
                    "formula. If it was known at entry, read the data with assume='baseline_covariates'."
                )


def describe_modes(
    log_posterior: LogPosterior, modes: list[Mode], mode_weights: np.ndarray, mode_indices: np.ndarray
) -> list[ModeRecord]:
    """Return a record of each mode. `mode_indices` has the mode that each draw is assigned to."""
    design = log_posterior.model.design
    main_mode = modes[mode_weights.argmax()]
    records = []
    for index, mode in enumerate(modes):
        parameter_vector = log_posterior.to_parameter_vectors(mode.position)
        scale, loading = (
            parameter_vector[design.find_parameter_indices(group)][:1].sum() for group in ("frailty_scale", "loading")
        )
        record = ModeRecord(
            log_density=mode.log_density,
            mass=mode_weights[index],
            draw_fraction=np.mean(mode_indices == index),
            frailty_scale=scale,
            loading=loading,
        )
        if mode_weights[index] > _NEGLIGIBLE_MODE_WEIGHT:
            record = record.replace(barrier_height=_compute_barrier_height(log_posterior, main_mode, mode))
        records.append(record)
    return records


def _compute_barrier_height(log_posterior: LogPosterior, main_mode: Mode, mode: Mode) -> float:
    """Return how far the log density falls below its lower endpoint, on the line from `main_mode` to `mode`."""
    line = np.linspace(main_mode.position, mode.position, 2 if mode is main_mode else 13)
    log_densities = [log_density for log_density, _ in map(log_posterior.with_site_average(main_mode.site_roots), line)]
    return min(log_densities[0], log_densities[-1]) - min(log_densities)


def compute_log_likelihood_matrix(
    packed: PackedLikelihoodData, draws: np.ndarray, progress: Progress = ignore_progress
) -> np.ndarray:
    """Return the (draws, subjects) pointwise log-likelihood."""
    draws = np.require(draws, float, ["C", "W"])
    packed = packed._replace(with_gradient=0)
    result = np.empty((len(draws), len(packed.order)))
    batch_size = max(_SUBJECT_DRAWS_PER_BATCH // len(packed.order), 1)
    batches = [slice(start, start + batch_size) for start in range(0, len(draws), batch_size)]
    for batch_group in batched(batches, 16 * get_thread_count(), strict=False):
        progress("Each subject's log-likelihood", batch_group[0].start / len(draws))
        map_in_threads(lambda rows: fill_pointwise_log_likelihood(draws[rows], packed, result[rows]), batch_group)
    return result


def compute_subset_log_likelihood(posterior: Posterior, subjects: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """Return the (draws, subjects) pointwise log-likelihood of only these `subjects`."""
    data = posterior.data.select_subjects(subjects)
    packed = pack_likelihood_data(posterior.model, data, posterior.diagnostics.quadrature_level)
    return compute_log_likelihood_matrix(packed, draws)


def _draw_posterior(
    log_posterior: LogPosterior,
    modes: list[Mode],
    mode_weights: np.ndarray,
    options: FitOptions,
    rng: np.random.Generator,
    progress: Progress,
) -> _SamplingResult:
    """Draw parameter vectors by `options.method`."""
    point_estimate = log_posterior.to_parameter_vectors(modes[mode_weights.argmax()].position)
    draw_count = options.chains * options.draws
    shape = (options.chains, options.draws, -1) if options.method == "nuts" else (1, draw_count, -1)
    if options.method == "ml":
        parameter_vectors, point_estimate, diagnostics = approximations.draw_asymptotic_normal(
            log_posterior, point_estimate, draw_count, rng
        )
        mode_indices = np.full(draw_count, mode_weights.argmax())
        return _SamplingResult(parameter_vectors.reshape(shape), point_estimate, mode_indices, {}, diagnostics)
    record: dict[str, Any]
    if options.method == "nuts":
        chains = sampling.sample_modes(log_posterior, modes, mode_weights, options, rng, progress)
        positions, stats, record = chains.positions, chains.stats, {"convergence": chains.convergence}
    else:
        progress("Checking the approximation", 0.5)
        positions, record = approximations.draw_laplace(log_posterior, modes, mode_weights, draw_count, rng)
        stats = {}
    parameter_vectors = log_posterior.to_parameter_vectors(
        approximations.rescale_draws(log_posterior, modes, positions)
    )
    mode_indices = sampling.assign_modes(modes, log_posterior.fold_signs(positions))
    return _SamplingResult(parameter_vectors.reshape(shape), point_estimate, mode_indices, stats, record)
