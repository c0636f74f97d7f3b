"""Simulation of curves for posterior draws, in runs of quasi-random paths."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import batched
from typing import NamedTuple

import numpy as np
from scipy import special

from gapmed_bayes.core.jit import get_thread_count, map_in_threads
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.terms.frailty import NORMAL
from gapmed_bayes.simulation import terminal_events
from gapmed_bayes.simulation.config import (
    DURATION,
    RECURRENCES,
    SURVIVAL,
    OutputKind,
    SimulationConfig,
    make_simulation_config,
)
from gapmed_bayes.simulation.inputs import PathBatch, PopulationArrays, RandomInputs, SobolSampler, make_path_batch
from gapmed_bayes.simulation.path_kernel import simulate_paths, validate_truncation
from gapmed_bayes.simulation.processes import (
    MediatingProcess,
    find_process_index,
    list_mediating_processes,
    list_process_subsets,
    make_assignment,
)

TIME_AXIS = -3  # the time axis of an array of curves
REFERENCE_RANDOMIZATIONS = 32
_SOBOL_GAPS = 24
# The approximate Sobol point count and path count of one kernel call. Neither depends on the thread count.
_POINTS_PER_BATCH, _PATHS_PER_BATCH = 2**12, 2**15
_BATCHES_PER_REPORT, _TYPICAL_PATH_COUNT = 16, 500_000
# Most of the noise comes from frail subjects and early first recurrences, so these get more paths, of lower weight.
_MAX_VARIATE_TILT, _TARGET_RECURRENCE_FRACTION = 5.0, 0.3
# Keyed by a typical subject's expected recurrences by the horizon. With many, frail paths cost too much to oversample.
_FRAILTY_TILTS = {0.05: 2.0, 0.3: 1.5, 4.0: 1.5, 10.0: 1.15}
# A subject is sampled in proportion to this power of their hazard ratio of death, whose log is clipped.
_RISK_TILT, _MAX_TILTED_LOG_RISK = 0.5, 2.5

_MAX_DOUBLING_GAIN = 1.7  # the largest factor by which doubling the paths reduces an error
_MAX_HALF_STEP_ERROR_RATIO = 1.15  # an error within this factor of its tolerance gets half as many new paths


class SubjectSampling(NamedTuple):
    """An order of the subjects, and their cumulative sampling probabilities and importance weights in that order."""

    order: np.ndarray
    cumulative_probability: np.ndarray
    importance_weight: np.ndarray


@dataclass
class RunStatistics:
    """Totals over all the runs for one set of effects."""

    report: Callable[[float], None]
    path_count: int = 0
    truncated_survival: float = 0.0  # the maximum, over runs, of the survival on paths truncated at the event limit

    def record_paths(self, path_count: int) -> None:
        """Add to the path count and report progress. The total is unknown, so the fraction only approaches 1."""
        self.path_count += path_count
        self.report(self.path_count / (self.path_count + _TYPICAL_PATH_COUNT))


@dataclass(frozen=True, eq=False)
class Simulator:
    """A simulator of mean curves, of shape (..., assignments, times, arms, quantities). See `make_simulator`."""

    design: Design
    population: PopulationArrays
    reference_parameters: np.ndarray  # a central parameter vector, such as the posterior mean
    times: np.ndarray
    output_kind: OutputKind
    lag: float
    dropout_ratios: tuple[float, float]  # by arm: what multiplies the hazards of death after dropout
    processes: list[MediatingProcess]
    exposure_assignments: np.ndarray  # (assignments, processes)
    equivalent_assignments: list[int]
    sampling: SubjectSampling
    sobol: SobolSampler
    statistics: RunStatistics

    @cached_property
    def config(self) -> SimulationConfig:
        needs_grid = self.lag and self.output_kind != "survival"
        times = terminal_events.make_integration_grid(self.times) if needs_grid else self.times
        return make_simulation_config(self.design, times, self.output_kind, self.lag, self.dropout_ratios)

    @cached_property
    def _expected_counts(self) -> np.ndarray:
        return _approximate_expected_counts(self.design, self.reference_parameters, self.times[-1])

    @cached_property
    def _tilts(self) -> tuple[float, float]:
        return _choose_tilts(self.design, self._expected_counts.sum())

    def select_times(self, time_indices: np.ndarray) -> Simulator:
        """Return the simulator for a subset of the times. It shares `sobol` and `statistics` with this one."""
        return replace(self, times=self.times[time_indices])

    def simulate_reference(self, path_count: int) -> np.ndarray:
        """Return the curves at the reference parameters on each of several new QMC randomizations."""
        return simulate_reference_runs(self, path_count).reference_curves

    def run_jobs(
        self,
        draws: np.ndarray,
        job_draws: np.ndarray,
        randomizations: np.ndarray,
        job_randomizations: np.ndarray,
        points: range,
    ) -> np.ndarray:
        """Return the curves of each job: one draw, simulated on these Sobol `points` of one QMC randomization.

        `job_draws` and `job_randomizations` hold each job's row in `draws` and in `randomizations`.
        """
        size = min(len(points), _POINTS_PER_BATCH)
        batches = _split_jobs(job_randomizations, _POINTS_PER_BATCH // size, _PATHS_PER_BATCH // size)
        arm_count = self.population.matrix.shape[1]
        quantity_count = self.config.quantity_count
        curves = np.zeros((len(job_draws), len(self.exposure_assignments), len(self.times), arm_count, quantity_count))
        truncated_survival = np.zeros(len(job_draws))

        def add_batch(start: int, sobol_points: np.ndarray, jobs: np.ndarray) -> None:
            first, last = job_randomizations[jobs][[0, -1]]
            inputs = self.sobol.make_inputs(randomizations[first : last + 1], sobol_points, start)
            path_batch = self._make_path_batch(draws, job_draws[jobs], inputs, job_randomizations[jobs] - first)
            result = simulate_paths(draws, self.config, self.population, path_batch, self.exposure_assignments)
            curves[jobs] += result.curves.take(np.searchsorted(self.config.times, self.times), axis=TIME_AXIS)
            truncated_survival[jobs] += result.truncated_survival * size / len(points)

        for start in points[::size]:
            simulate_batch = partial(add_batch, start, self.sobol.generate_points(start, size))
            for batch_group in batched(batches, _BATCHES_PER_REPORT * get_thread_count(), strict=False):
                map_in_threads(simulate_batch, batch_group)
                self.statistics.record_paths(size * sum(map(len, batch_group)))
                validate_truncation(truncated_survival.mean())
        self.statistics.truncated_survival = max(self.statistics.truncated_survival, truncated_survival.mean())
        curves *= size / len(points)
        return self._finalize_curves(curves)

    def copy_equivalent_curves(self, curves: np.ndarray) -> np.ndarray:
        """Give identical death curves to assignments that differ only in recurrences on which death does not depend."""
        copied_quantities = [SURVIVAL, *range(RECURRENCES + self.config.type_count, curves.shape[-1])]
        if not self.config.out_of_episodes:
            copied_quantities.append(DURATION)
        for assignment, equivalent in enumerate(self.equivalent_assignments):
            if equivalent != assignment:
                curves[..., assignment, :, :, copied_quantities] = curves[..., equivalent, :, :, copied_quantities]
        return curves

    def _make_path_batch(
        self, draws: np.ndarray, draw_indices: np.ndarray, inputs: RandomInputs, randomization_indices: np.ndarray
    ) -> PathBatch:
        """Return the jobs' paths, importance-sampled towards high risks and frailties, and early recurrences."""
        frailty_tilt, variate_tilt = self._tilts
        inputs = inputs.sort_paths(self._approximate_event_counts(inputs))
        index = np.searchsorted(self.sampling.cumulative_probability, inputs.subject)
        tilted_frailty, frailty_weight = _apply_tilt(1 - inputs.frailty, frailty_tilt)
        first_variate = inputs.exponential_variates[..., 0, 0]  # a view of the first type's first gap
        tilted_uniform, variate_weight = _apply_tilt(-np.expm1(-first_variate), variate_tilt)
        first_variate[:] = -np.log1p(-tilted_uniform)
        weight = self.sampling.importance_weight[index] * frailty_weight * variate_weight
        weight /= weight.sum(axis=1, keepdims=True)
        return make_path_batch(
            self.config,
            draw=draw_indices,
            variate_row=randomization_indices,
            exponential_variates=inputs.exponential_variates,
            process_variates=inputs.process_variates,
            seeds=inputs.seeds,
            subject=self.sampling.order[index][randomization_indices],
            weight=weight[randomization_indices],
            frailty=self._compute_frailties(draws, draw_indices, 1 - tilted_frailty, randomization_indices),
            independent_frailty=inputs.independent_frailty[randomization_indices],
        )

    def _approximate_event_counts(self, inputs: RandomInputs) -> np.ndarray:
        """Return roughly how many events each path will have. A block of paths takes as many steps as its longest."""
        frailty_tilt, _ = self._tilts
        upper_tail, _ = _apply_tilt(1 - inputs.frailty, frailty_tilt)
        scale = self.reference_parameters[self.design.find_parameter_indices("frailty_scale")].sum()
        intensity = np.exp(-scale * special.ndtri(upper_tail))[..., None] * self._expected_counts
        return (inputs.exponential_variates.cumsum(axis=-1) < intensity[..., None]).sum(axis=(-2, -1))

    def _compute_frailties(
        self, draws: np.ndarray, draw_indices: np.ndarray, probability: np.ndarray, randomization_indices: np.ndarray
    ) -> np.ndarray:
        """Return each job's frailties: the quantiles of its draw's frailty distribution at `probability`."""
        if self.design.family.code == NORMAL:  # the same for every draw
            return special.ndtri(probability)[randomization_indices]
        by_randomization = [
            self.design.compute_frailty_quantiles(draws[draw_indices[randomization_indices == k]], each)
            for k, each in enumerate(probability)
        ]
        return np.concatenate(by_randomization)

    def _finalize_curves(self, curves: np.ndarray) -> np.ndarray:
        """Clip survival to 1, and fill in the deaths and recurrence counts that the kernel does not accumulate."""
        first_cause = RECURRENCES + self.config.type_count
        # The weights sum to 1 only up to rounding error, which must not count as deaths.
        curves[..., SURVIVAL] = np.where(self.times[:, None] > 0, np.minimum(curves[..., SURVIVAL], 1), 1)
        if not self.config.has_detailed_output:  # causes are not separated, so the first holds all deaths
            curves[..., first_cause] = 1 - curves[..., SURVIVAL]
        for quantity in range(RECURRENCES, first_cause):  # one arm has counted them, and both get that count
            curves[..., quantity] = curves[..., quantity].sum(axis=-1, keepdims=True)
        return self.copy_equivalent_curves(curves)


def make_simulator(
    design: Design,
    population: PopulationArrays,
    reference_parameters: np.ndarray,
    times: np.ndarray,
    output_kind: OutputKind,
    lag: float,
    seed: list[int],
    report: Callable[[float], None],
    dropout_ratios: tuple[float, float] = (1.0, 1.0),
) -> Simulator:
    """Return a simulator of all the exposure assignments that `effects.estimands` defines.

    Dropout is prevented, unless one of `dropout_ratios` is not 1. It then follows that arm, in which alone it matters.
    """
    processes = list_mediating_processes(design, bool(population.mark_in_episode().any()))
    arms_by_assignment = [
        {process.process_index: bits >> bit & 1 for bit, process in enumerate(processes)}
        for bits in list_process_subsets(len(processes))
    ]
    dropout = {}
    if design.dropout and dropout_ratios != (1, 1):
        (shifted_arm,) = (arm for arm, ratio in enumerate(dropout_ratios) if ratio != 1)
        dropout[find_process_index(design, design.dropout)] = shifted_arm
    assignments = np.array([make_assignment(design, arms | dropout) for arms in [*arms_by_assignment, {}]])
    relevant = _find_relevant_processes(design, reference_parameters, bool(dropout))
    keys = [tuple(assignment[relevant]) for assignment in assignments]
    return Simulator(
        design=design,
        population=population,
        reference_parameters=reference_parameters,
        times=times,
        output_kind=output_kind,
        lag=lag,
        dropout_ratios=dropout_ratios,
        processes=processes,
        exposure_assignments=assignments,
        equivalent_assignments=[keys.index(key) for key in keys],
        sampling=_build_subject_sampling(design, population, reference_parameters),
        sobol=SobolSampler(design, times[-1], _SOBOL_GAPS, np.random.default_rng(seed)),
        statistics=RunStatistics(report),
    )


def _approximate_expected_counts(design: Design, reference_parameters: np.ndarray, horizon: float) -> np.ndarray:
    """Return, for each mediating hazard, the cumulative baseline of its first gap at `horizon`."""
    counts = []
    for hazard in design.mediating_hazards:
        lengths = np.diff(np.minimum(np.r_[0, hazard.baseline.cuts[0], np.inf], horizon))
        counts.append(np.exp(reference_parameters[hazard.baseline.get_piece_indices(0, 0)]) @ lengths)
    return np.array(counts)


def _choose_tilts(design: Design, expected_count: float) -> tuple[float, float]:
    """Return the importance-sampling exponents for the frailty and for the first exponential variate.

    They give a sufficient fraction of the paths a recurrence, if a typical subject has `expected_count` of them.
    """
    frailty = 1.0
    if design.frailty.parameter_indices.size:
        frailty = np.interp(expected_count, list(_FRAILTY_TILTS), list(_FRAILTY_TILTS.values()))
    variate = np.log(max(expected_count, 1e-300)) / np.log(_TARGET_RECURRENCE_FRACTION)
    return float(frailty), float(np.clip(variate, 1, _MAX_VARIATE_TILT))


def _apply_tilt(uniform: np.ndarray, power: float) -> tuple[np.ndarray, np.ndarray]:
    """Return uniform variates shifted towards 0, and the importance weights that compensate for the shift."""
    weight = uniform ** (power - 1)
    return np.maximum(uniform * weight, 1e-15), weight  # below 1e-15, 1 − variate would round to 1


def _split_jobs(job_randomizations: np.ndarray, max_randomizations: int, max_jobs: int) -> list[np.ndarray]:
    """Split the job indices, sorted by randomization, into batches of at most `max_randomizations` and `max_jobs`."""
    order = np.argsort(job_randomizations, kind="stable")
    ordered = job_randomizations[order]
    batches, start = [], 0
    while start < len(order):
        stop = min(start + max_jobs, int(np.searchsorted(ordered, ordered[start] + max_randomizations)))
        batches.append(order[start:stop])
        start = stop
    return batches


def _find_relevant_processes(design: Design, reference_parameters: np.ndarray, has_dropout: bool) -> list[int] | slice:
    """Return an index of the processes on which death depends."""
    sources = {
        mediator.source
        for death in design.terminal
        for mediator in death.mediators
        if reference_parameters[mediator.parameter] or reference_parameters[death.frailty.count_loading]
    }
    # An episode's length shifts the later onsets. Recurrences may act on death through a marker or through dropout.
    return slice(None) if (sources and design.episode) or design.markers or has_dropout else sorted(sources)


def _build_subject_sampling(
    design: Design, population: PopulationArrays, reference_parameters: np.ndarray
) -> SubjectSampling:
    # Sobol points cover a population best when adjacent subjects have similar risks under the reference arm.
    risks = population.matrix[population.first_interval[:-1], 0] @ reference_parameters[design.coefficients].T
    group_effect_indices = population.group_effect_indices[:, 0].T
    for hazard, indices in zip(design.list_group_effect_hazards(), group_effect_indices, strict=True):
        risks[:, design.hazards[hazard].covariates.set_index[0, 0]] += reference_parameters[indices]
    terminal_risk = risks[:, design.terminal[-1].covariates.set_index.max()]
    order = np.lexsort((risks[:, 0], terminal_risk, population.mark_in_episode()))
    # Each covariate interval costs the whole block a step, so subjects with very many get fewer paths of higher weight.
    interval_counts = np.diff(population.first_interval)[order]
    importance_weight = np.sqrt(np.maximum(interval_counts / (2 * np.quantile(interval_counts, 0.9) + 2), 1))
    # Subjects with a higher hazard of death add more noise, so they get more paths of lower weight.
    relative_risk = terminal_risk[order] - np.average(terminal_risk, weights=population.weights)
    importance_weight /= np.exp(_RISK_TILT * relative_risk.clip(-_MAX_TILTED_LOG_RISK, _MAX_TILTED_LOG_RISK))
    sampling_weight = population.weights[order] / importance_weight
    return SubjectSampling(order, np.cumsum(sampling_weight)[:-1] / sampling_weight.sum(), importance_weight)


@dataclass(frozen=True, eq=False)
class Runs:
    """The mean curves of some draws, each on one QMC randomization, and of the reference parameters on all of them."""

    simulator: Simulator
    draws: np.ndarray
    randomization_indices: np.ndarray  # by draw
    randomizations: np.ndarray
    job_curves: np.ndarray  # of each draw, then of the reference parameters on each randomization
    path_counts: np.ndarray  # by time
    next_point: int  # the index of the first unused Sobol point

    @property
    def curves(self) -> np.ndarray:
        return self.job_curves[: len(self.draws)]

    @property
    def reference_curves(self) -> np.ndarray:
        return self.job_curves[len(self.draws) :]

    def select_times(self, time_indices: np.ndarray) -> Runs:
        simulator, curves = self.simulator.select_times(time_indices), self.job_curves.take(time_indices, TIME_AXIS)
        return replace(self, simulator=simulator, job_curves=curves, path_counts=self.path_counts[time_indices])

    def add_paths(self, error_ratio: np.ndarray, max_paths: int) -> tuple[Runs, int]:
        """Return the runs with more paths where `error_ratio`, each time's error over its tolerance, exceeds 1.

        Also return the number of leading times that received more paths.
        """
        runs, extended_count = self, 0
        while time_count := _count_through_last((error_ratio > 1) & (runs.path_counts[: len(error_ratio)] < max_paths)):
            uses_half_step = error_ratio[time_count - 1] < _MAX_HALF_STEP_ERROR_RATIO
            runs = runs.add_leading_paths(time_count, 0.5 if uses_half_step else 1)
            extended_count = max(extended_count, time_count)
            # An error that exceeds its tolerance even after the largest possible gain need not be measured again.
            error_ratio = error_ratio / (_MAX_DOUBLING_GAIN**0.5 if uses_half_step else _MAX_DOUBLING_GAIN)
        return runs, extended_count

    def add_leading_paths(self, time_count: int, fraction: float = 1) -> Runs:
        """Return the runs with more paths at the first `time_count` times.

        The number added is `fraction` times the path count at the last of them, rounded down to a power of 2.
        """
        size = 2 ** int(np.log2(fraction * self.path_counts[time_count - 1]))
        start = -(-self.next_point // size) * size  # rounded up, so that the Sobol points are balanced
        simulator, points = self.simulator.select_times(np.arange(time_count)), range(start, start + size)
        added = _simulate_points(simulator, self.draws, self.randomization_indices, self.randomizations, points)
        curves, path_counts = self.job_curves.copy(), self.path_counts.copy()
        path_counts[:time_count] += size
        added -= curves[:, :, :time_count]
        added *= (size / path_counts[:time_count])[:, None, None]
        curves[:, :, :time_count] += added
        return replace(self, job_curves=curves, path_counts=path_counts, next_point=points.stop)

    def count_paths(self, time_index: int) -> int:
        """Return the total number of paths, over all jobs, that were simulated up to this time."""
        return len(self.job_curves) * int(self.path_counts[time_index])

    def average_reference(self) -> np.ndarray:
        """Return the mean of `reference_curves`, with a leading axis of length 1."""
        return self.reference_curves.mean(axis=0, keepdims=True)

    def estimate_error(self, function: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return the Monte Carlo SD of `function` of the mean curves at the reference parameters."""
        return function(self.reference_curves).std(axis=0, ddof=1) / len(self.randomizations) ** 0.5

    def average_by_randomization(self, by_draw: np.ndarray) -> np.ndarray:
        indices = self.randomization_indices
        return np.array([by_draw[indices == k].mean(axis=0) for k in range(len(self.randomizations))])


def simulate_runs(
    simulator: Simulator, draws: np.ndarray, indices: np.ndarray, path_count: int, count: int = REFERENCE_RANDOMIZATIONS
) -> Runs:
    """Simulate `path_count` paths on `count` new randomizations. Draw k uses randomization `indices[k] % count`."""
    randomizations, indices = simulator.sobol.draw_randomizations(count), indices % count
    curves = _simulate_points(simulator, draws, indices, randomizations, range(path_count))
    path_counts = np.full(len(simulator.times), path_count)
    return Runs(simulator, draws, indices, randomizations, curves, path_counts, next_point=path_count)


def simulate_reference_runs(simulator: Simulator, path_count: int) -> Runs:
    """Return runs of the reference parameters only."""
    return simulate_runs(simulator, np.empty((0, len(simulator.reference_parameters))), np.empty(0, int), path_count)


def _simulate_points(
    simulator: Simulator, draws: np.ndarray, indices: np.ndarray, randomizations: np.ndarray, points: range
) -> np.ndarray:
    """Return `Runs.job_curves` on these Sobol `points`."""
    parameter_vectors = np.vstack([draws, simulator.reference_parameters])
    job_draws = np.r_[np.arange(len(draws)), np.full(len(randomizations), len(draws))]
    job_randomizations = np.r_[indices, np.arange(len(randomizations))]
    return simulator.run_jobs(parameter_vectors, job_draws, randomizations, job_randomizations, points)


def _count_through_last(mask: np.ndarray) -> int:
    """Return the length of the shortest prefix of `mask` that contains all its true elements."""
    return int(np.flatnonzero(mask).max(initial=-1)) + 1
