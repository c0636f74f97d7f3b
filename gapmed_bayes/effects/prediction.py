"""Predictions of each subject's survival and recurrences, given the history so far.

A history changes the distribution of a subject's frailty. It is importance-sampled from a logistic proposal with the
same mean and about the same SD, and each path is weighted by the true density over the proposal density.

Each draw is simulated twice. The *reference parameters*, the draws' mean, are a control variate: they are simulated on
the same paths, and once on many paths, which removes much of the error. The two runs' covariance over the draws is the
posterior variance without the remaining noise, so the draws are rescaled to it. Subjects whose noise is too large for
that get more paths.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from gapmed_bayes.core.jit import jit_inline, jit_kernel, map_in_threads, with_one_blas_thread
from gapmed_bayes.core.parallel import Progress, ignore_progress
from gapmed_bayes.core.simd import WIDTH, broadcast, exp, get, load, log, put, reduce_max, reduce_sum
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.effects.forecast import Forecast, prepare_histories
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.likelihood.kernel import LikelihoodResult, evaluate_likelihood, unpack_by_subject
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, pack_likelihood_data
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.resolved_model import (
    ResolvedModel,
    build_covariate_intervals,
)
from gapmed_bayes.model.risk_intervals import find_gap_class
from gapmed_bayes.model.terms.frailty import CONSTANT, LINEAR, QUADRATIC, TAIL, TAIL_SLOPE, compute_components
from gapmed_bayes.simulation.config import RECURRENCES, SURVIVAL, make_simulation_config
from gapmed_bayes.simulation.inputs import (
    MARKER_INTERCEPT,
    RandomInputs,
    SobolSampler,
    advance_to_exit,
    make_path_batch,
    make_population_arrays,
)
from gapmed_bayes.simulation.path_kernel import simulate_paths, validate_truncation
from gapmed_bayes.simulation.processes import make_natural_course

_LOGISTIC_SCALE = 0.6

_DRAWS_PER_RANDOMIZATION, _REFERENCE_RANDOMIZATIONS, _SOBOL_GAPS, _PATHS_PER_BATCH = 4, 8, 8, 2**15
_MIN_PATHS, _MAX_PATHS, _MIN_REFERENCE_PATHS, _MAX_REFERENCE_PATHS = 2**4, 2**9, 2**9, 2**15
# Bounds on the reference run's error over the posterior SD, and on the noise's fraction of the variance. Noise also
# hides skewness, which grows with the SD over the distance to 0 or 1, so its fraction times that is also bounded.
_REFERENCE_ERROR, _MAX_NOISE_FRACTION, _MAX_NOISE_TIMES_SKEW = 0.1, 0.2, 0.06
_ABSOLUTE_TOLERANCE = 1e-4  # no probability is estimated more precisely than this

_DRAW_COUNT = 400
_PREDICTIONS_PER_BATCH = 2**9  # subjects × times


class _FrailtyLikelihoods(NamedTuple):
    """Each history's likelihood as a function of the frailty. `likelihood.packing` defines the summands."""

    draws: np.ndarray
    family: np.ndarray  # (draws, components, ·)
    mean: np.ndarray  # (draws, subjects): of the frailty given the history, as is `sd`
    sd: np.ndarray
    marker_linear: np.ndarray  # (draws, subjects): the markers add linear·u − quadratic·u²/2
    marker_quadratic: np.ndarray
    marker_intercepts: np.ndarray  # (draws, subjects, markers)
    summands: np.ndarray
    events: np.ndarray  # (summands, WIDTH)
    cumulative: np.ndarray  # (draws, summands, WIDTH)
    first_summand: np.ndarray  # by block of the packed likelihood data, plus an end index
    packed_index: np.ndarray  # by subject: their block × WIDTH + their lane


class _Proposal(NamedTuple):
    """Draws from the frailty's proposal distribution. Each array is (randomizations, blocks, WIDTH)."""

    standard: np.ndarray  # logistic, with an SD near 1
    log_density: np.ndarray
    independent_frailty: np.ndarray


class Risks(NamedTuple):
    """Predicted probabilities, and the survival remaining on paths that were truncated at the event limit."""

    probabilities: np.ndarray  # (draws, subjects, 2, times): of death, and of another recurrence before it
    truncated_survival: float  # summed over the draws and subjects


class ConditionalSimulator:
    """A simulator of subjects' future events, conditional on their histories."""

    def __init__(
        self, model: ResolvedModel, histories: FollowUp, draws: np.ndarray, times: np.ndarray, quadrature_level: int
    ):
        self.design = design = model.design
        self.config = make_simulation_config(design, times, "first recurrence")
        at_entry = make_population_arrays(design, [build_covariate_intervals(design, histories)])
        self.population = advance_to_exit(at_entry, design, histories)
        self.draws = draws
        self.past_intensity = _compute_past_intensity(design, histories, draws)
        self.likelihoods = _compute_likelihoods(model, histories, draws, quadrature_level)

    def simulate_risks(
        self, draws: np.ndarray, inputs: RandomInputs, randomization_indices: np.ndarray, subjects: np.ndarray
    ) -> Risks:
        """Return the risks of each of `subjects` under each of `draws`, on that draw's randomization of `inputs`."""
        draw = np.repeat(draws, len(subjects))
        subject = np.tile(subjects, len(draws))
        variate_row = np.repeat(randomization_indices, len(subjects))
        path_batch = make_path_batch(
            self.config, draw, variate_row, inputs.exponential_variates, inputs.process_variates, inputs.seeds
        )
        path_batch = path_batch._replace(
            past_intensity=self.past_intensity[draw, subject],
            marker_intercepts=self.likelihoods.marker_intercepts[draw, subject],
        )
        uniform = inputs.frailty.reshape(len(inputs.seeds), -1, WIDTH)
        proposal = _Proposal(
            standard=_LOGISTIC_SCALE * special.logit(uniform),
            log_density=np.log(uniform * (1 - uniform)),
            independent_frailty=inputs.independent_frailty.reshape(uniform.shape),
        )
        _set_paths(path_batch.jobs, path_batch.paths, subject, self.likelihoods, proposal)
        assignment = make_natural_course(self.design, with_dropout=False)
        result = simulate_paths(self.draws, self.config, self.population, path_batch, assignment)
        curves = result.curves[:, 0, :, 0].reshape(len(draws), len(subjects), len(self.config.times), -1)
        recurrence = sum(curves[..., RECURRENCES + r] for r in range(self.config.type_count))
        return Risks(np.stack([1 - curves[..., SURVIVAL], recurrence], axis=2), float(result.truncated_survival.sum()))


def _compute_likelihoods(
    model: ResolvedModel, histories: FollowUp, draws: np.ndarray, quadrature_level: int
) -> _FrailtyLikelihoods:
    """Return each history's likelihood terms and conditional frailty moments under each draw."""
    design = model.design
    table = pack_likelihood_data(model, histories, quadrature_level)
    results = [evaluate_likelihood(parameter_vector, table) for parameter_vector in draws]
    mean = np.array([unpack_by_subject(table, result.frailty_mean) for result in results])
    second_moment = np.array([unpack_by_subject(table, result.frailty_square) for result in results])
    shapes = design.extract_frailty_parameters(draws)
    return _FrailtyLikelihoods(
        draws=draws,
        **_condition_on_markers(design, draws, table, results),
        family=np.array([compute_components(design.family.code, shape).real for shape in shapes]),
        mean=mean,
        sd=np.sqrt(np.maximum(second_moment - mean**2, 1e-12)),
        summands=table.summands,
        events=results[0].totals.events,
        cumulative=np.array([result.totals.cumulative for result in results]),
        first_summand=table.starts["summands"].copy(),
        packed_index=np.argsort(table.order),
    )


def _condition_on_markers(
    design: Design, draws: np.ndarray, packed: PackedLikelihoodData, results: list[LikelihoodResult]
) -> dict[str, np.ndarray]:
    """Return the markers' fields of `_FrailtyLikelihoods`. `likelihood.marker_kernel` defines the terms."""
    shape = (len(draws), len(packed.order))
    linear, quadratic = np.zeros(shape), np.zeros(shape)
    intercepts = np.zeros((*shape, len(design.markers)), MARKER_INTERCEPT)
    for k, marker in enumerate(design.markers):
        precision = np.array([unpack_by_subject(packed, result.marker_precision[:, k]) for result in results])
        score = np.array([unpack_by_subject(packed, result.marker_score[:, k]) for result in results])
        loading = draws[:, marker.loading, None]
        subject_variance = draws[:, marker.parameters.subject_sd, None] ** 2
        shrinkage = 1 / (1 + subject_variance * precision)
        linear += loading * shrinkage * score
        quadratic += loading**2 * shrinkage * precision
        intercepts["mean"][..., k] = subject_variance * shrinkage * score
        intercepts["slope"][..., k] = -subject_variance * shrinkage * precision * loading
        intercepts["relative_sd"][..., k] = np.sqrt(shrinkage)
    return {"marker_linear": linear, "marker_quadratic": quadratic, "marker_intercepts": intercepts}


def _compute_past_intensity(design: Design, histories: FollowUp, draws: np.ndarray) -> np.ndarray:
    """Return the baseline's integral over the closed gaps, as (draws, subjects, types).

    It is computed only for the event types whose mediators need it.
    """
    result = np.zeros((len(draws), len(histories), len(design.mediating_hazards)))
    for r in {mediator.source for mediator in design.mediators if mediator.term.kind.depends_on_baseline}:
        hazard = design.hazards[r]
        gaps = hazard.build_risk_intervals(histories)
        for k, cuts in enumerate(hazard.baseline.cuts):
            chosen = gaps.has_event & (find_gap_class(gaps.ordinal, hazard.baseline.class_count) == k)
            by_piece = np.diff(np.minimum(gaps.length[chosen, None], np.r_[0, cuts, np.inf]))
            time_in_piece = np.zeros((len(histories), len(cuts) + 1))
            np.add.at(time_in_piece, gaps.subject[chosen], by_piece)
            result[..., r] += np.exp(draws[:, hazard.baseline.get_piece_indices(0, k)]) @ time_in_piece.T
    return result


@jit_kernel
def _set_paths(
    jobs: np.ndarray, paths: np.ndarray, subjects: np.ndarray, likelihoods: _FrailtyLikelihoods, proposal: _Proposal
) -> None:
    """Set the subjects, frailties and importance weights of every job's paths."""
    for job in range(len(jobs)):
        _set_job_paths(paths[job], jobs[job].draw, jobs[job].variate_row, subjects[job], likelihoods, proposal)


@jit_inline
def _set_job_paths(
    paths: np.ndarray, draw: int, row: int, subject: int, likelihoods: _FrailtyLikelihoods, proposal: _Proposal
) -> None:
    """Set the subject, frailties and normalised importance weights of one job's paths."""
    max_log_weight, total = -np.inf, 0.0
    for block in range(len(paths)):
        path = paths[block]
        log_weight = broadcast(0.0)
        for lane in range(WIDTH):
            path.subject[lane] = subject
        standard = load(proposal.standard, (row, block))
        put(path.frailty, likelihoods.mean[draw, subject] + likelihoods.sd[draw, subject] * standard)
        put(path.independent_frailty, load(proposal.independent_frailty, (row, block)))
        if likelihoods.family.shape[1]:  # there is a frailty
            log_density = _compute_log_density(likelihoods, draw, subject, path)
            log_weight = log_density - load(proposal.log_density, (row, block))
        put(path.weight, log_weight)
        max_log_weight = max(max_log_weight, reduce_max(log_weight))
    for path in paths:
        put(path.weight, exp(get(path.weight) - max_log_weight))
        total += reduce_sum(get(path.weight))
    for path in paths:
        put(path.weight, get(path.weight) * (1 / total))


@jit_inline
def _compute_log_density(likelihoods: _FrailtyLikelihoods, draw: int, subject: int, path: Any) -> Any:
    """Return the frailty's log density given the history, up to a constant. The second frailty is from its prior."""
    u = get(path.frailty)
    parameter_vector = likelihoods.draws[draw]
    prior = broadcast(0.0)
    for k in range(likelihoods.family.shape[1]):
        component = likelihoods.family[draw, k]
        exponent = component[CONSTANT] + u * (component[LINEAR] - 0.5 * component[QUADRATIC] * u)
        if component[TAIL]:
            exponent -= component[TAIL] * exp(component[TAIL_SLOPE] * u)
        prior += exp(exponent)
    result = log(prior)
    result += u * (likelihoods.marker_linear[draw, subject] - 0.5 * likelihoods.marker_quadratic[draw, subject] * u)
    (block, lane) = divmod(likelihoods.packed_index[subject], WIDTH)
    for j in range(likelihoods.first_summand[block], likelihoods.first_summand[block + 1]):
        summand = likelihoods.summands[j]
        events = likelihoods.events[j, lane]
        cumulative = likelihoods.cumulative[draw, j, lane]
        if events or cumulative:
            slope = parameter_vector[summand.loading] + parameter_vector[summand.count_loading] * summand.count
            log_ratio = slope * u + parameter_vector[summand.own_loading] * get(path.independent_frailty)
            result += events * log_ratio - cumulative * exp(log_ratio)
    return result


def estimate_risks(simulator: ConditionalSimulator, rng: np.random.Generator) -> np.ndarray:
    """Return `Risks.probabilities` for each of the simulator's draws except the last, the reference parameters."""
    reference_draws = np.full(_REFERENCE_RANDOMIZATIONS, len(simulator.draws) - 1)
    sobol = SobolSampler(simulator.design, simulator.config.times[-1], _SOBOL_GAPS, rng)
    reference_runs = _RiskRuns(simulator, sobol, reference_draws, np.arange(len(reference_draws)), _MIN_REFERENCE_PATHS)
    deviations, variance = _estimate_deviations(simulator, sobol, reference_runs.probabilities.mean(axis=0))

    subjects = np.arange(len(variance))
    while len(subjects):
        error = reference_runs.probabilities[:, subjects].std(axis=0, ddof=1) / _REFERENCE_RANDOMIZATIONS**0.5
        tolerance = np.maximum(_REFERENCE_ERROR * np.sqrt(variance[subjects]), _ABSOLUTE_TOLERANCE)
        subjects = reference_runs.add_paths(subjects, error > tolerance, _MAX_REFERENCE_PATHS)

    mean = deviations.mean(axis=0)
    scale = np.sqrt(variance / np.maximum(deviations.var(axis=0), 1e-300))
    probabilities = reference_runs.probabilities.mean(axis=0) + mean + scale * (deviations - mean)
    return np.maximum.accumulate(probabilities.clip(0, 1), axis=-1)


def _estimate_deviations(
    simulator: ConditionalSimulator, sobol: SobolSampler, reference_probabilities: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each draw's probabilities minus those at the reference parameters, and their variance without noise."""
    reference_index = len(simulator.draws) - 1
    randomization_indices = np.arange(2 * reference_index) // _DRAWS_PER_RANDOMIZATION
    randomizations = np.unique(randomization_indices)
    draws = np.r_[np.arange(2 * reference_index) % reference_index, np.full(len(randomizations), reference_index)]
    runs = _RiskRuns(simulator, sobol, draws, np.r_[randomization_indices, randomizations], _MIN_PATHS)
    deviations = np.empty((reference_index, *reference_probabilities.shape))
    variance = np.empty(reference_probabilities.shape)
    distance_to_bound = np.minimum(reference_probabilities, 1 - reference_probabilities).clip(_ABSOLUTE_TOLERANCE)

    subjects = np.arange(len(reference_probabilities))
    while len(subjects):
        draw_results, reference_results = np.split(runs.probabilities[:, subjects], [len(randomization_indices)])
        first, second = np.split(draw_results - reference_results[randomization_indices], 2)
        deviations[:, subjects] = (first + second) / 2
        total = deviations[:, subjects].var(axis=0)
        noise = np.mean((first - second) ** 2, axis=0) / 4
        variance[subjects] = np.maximum(total - noise, 0)
        skew = np.sqrt(variance[subjects]) / distance_to_bound[subjects]
        is_too_noisy = (noise > _MAX_NOISE_FRACTION * total) | (noise * skew > _MAX_NOISE_TIMES_SKEW * total)
        subjects = runs.add_paths(subjects, is_too_noisy & (noise > _ABSOLUTE_TOLERANCE**2), _MAX_PATHS)
    return deviations, variance


class _RiskRuns:
    """The running mean probabilities of some draws, each simulated on one of several new QMC randomizations."""

    def __init__(
        self,
        simulator: ConditionalSimulator,
        sobol: SobolSampler,
        draws: np.ndarray,
        randomization_indices: np.ndarray,
        path_count: int,
    ) -> None:
        self.simulator = simulator
        self.sobol = sobol
        self.draws = draws
        self.randomization_indices = randomization_indices
        self.path_count = path_count
        self.randomizations = sobol.draw_randomizations(randomization_indices.max() + 1)
        self.probabilities = self._simulate_subjects(np.arange(len(simulator.population.entry)), start=0)

    def add_paths(self, subjects: np.ndarray, needs_paths: np.ndarray, max_paths: int) -> np.ndarray:
        """Double the paths of the subjects for whom `needs_paths` marks any probability, and return those subjects."""
        subjects = subjects[needs_paths.any(axis=(1, 2)) & (self.path_count < max_paths)]
        if len(subjects):
            added = self._simulate_subjects(subjects, start=self.path_count)
            self.probabilities[:, subjects] = (self.probabilities[:, subjects] + added) / 2
            self.path_count *= 2
        return subjects

    def _simulate_subjects(self, subjects: np.ndarray, start: int) -> np.ndarray:
        """Return these subjects' probabilities from `path_count` Sobol points, beginning at index `start`."""
        points = self.sobol.generate_points(start, self.path_count)

        def simulate_rows(rows: np.ndarray) -> Risks:
            randomizations, randomization_indices = np.unique(self.randomization_indices[rows], return_inverse=True)
            inputs = self.sobol.make_inputs(self.randomizations[randomizations], points, start)
            return self.simulator.simulate_risks(self.draws[rows], inputs, randomization_indices, subjects)

        job_count = len(self.draws) * len(subjects)
        batch_count = min(-(-job_count * self.path_count // _PATHS_PER_BATCH), len(self.draws))
        results = map_in_threads(simulate_rows, np.array_split(np.arange(len(self.draws)), batch_count))
        validate_truncation(sum(result.truncated_survival for result in results) / job_count)
        return np.concatenate([result.probabilities for result in results])


@with_one_blas_thread
def predict_risks(
    posteriors: tuple[Posterior, ...], histories: FollowUp, forecast: Forecast, progress: Progress = ignore_progress
) -> pd.DataFrame:
    """Return each subject's predicted survival and probability of a next recurrence, with intervals.

    Times are measured from entry. A subject is known to be alive, with no further recurrence, up to their exit.
    """
    first = posteriors[0]
    times = np.unique(forecast.times)
    histories = prepare_histories(first, histories, forecast)
    draws = np.concatenate([posterior.thin_draws(_DRAW_COUNT // len(posteriors)) for posterior in posteriors])
    rng = np.random.default_rng(first.options.seed if forecast.seed is None else forecast.seed)
    new_sites = prior_draws.find_new_sites(first.design, build_covariate_intervals(first.design, histories).table)
    design, draws = prior_draws.add_sites(first.design, draws, new_sites, rng)
    model = replace(first.model, design=design)
    draws = np.r_[draws, [draws.mean(axis=0)]]
    tail = (1 - forecast.level) / 2

    rows = []
    batch_size = max(_PREDICTIONS_PER_BATCH // len(times), 1)
    for start in range(0, len(histories), batch_size):
        progress("Predicting", start / len(histories))
        batch = histories.select_subjects(np.arange(start, min(start + batch_size, len(histories))))
        simulator = ConditionalSimulator(model, batch, draws, times, first.diagnostics.quadrature_level + 1)
        probabilities = estimate_risks(simulator, rng)
        probabilities *= times > batch.exit[:, None, None]
        probabilities[:, :, 0] = 1 - probabilities[:, :, 0]  # the risk of death becomes survival
        statistics = [probabilities.mean(axis=0), *np.quantile(probabilities, [tail, 1 - tail], axis=0)]
        rows.append(np.stack(statistics, axis=-1).reshape(-1, 3))
    progress("Predicting", 1)
    labels = [histories.ids, ["survival", "next_recurrence"], times]
    index = pd.MultiIndex.from_product(labels, names=["id", "quantity", "time"])
    return pd.DataFrame(np.concatenate(rows), index, ["estimate", "lower", "upper"]).reset_index()
