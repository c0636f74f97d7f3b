"""The regression surrogate for curves, and the fully simulated validation draws that measure its error.

**Regression** (`Smoother`). The curves are smooth in the parameters, and the noise is not. The regression is linear in
every parameter. Along the *axes* in which the curves change most, it also has products of two and of three axes, with a
ridge penalty that is chosen for each output by generalised cross-validation.

**Transform** (`Link`). Each cause's deaths become log odds against survival, a duration becomes the logit of its
fraction of the time, and recurrences become a log. Exposure assignments and arms then become factorial contrasts, so
that an effect is one element, and a null effect is exactly 0.

**Control variate** (`ValidationRuns`). A central parameter vector, the *reference parameters*, is simulated on every
QMC randomization that a draw uses. It also has one long run, so its error on a randomization is known, and is
subtracted from the draws on that randomization. A narrow posterior therefore needs no more paths than a wide one.

**Interpolation** (`choose_nodes`). The *nodes* are the times at which every draw is simulated. Between them, the
difference of a draw's transformed curves from those at the reference parameters is linear.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np
from scipy import special

from gapmed_bayes.effects.monte_carlo.simulator import REFERENCE_RANDOMIZATIONS, TIME_AXIS, Runs, simulate_runs
from gapmed_bayes.simulation.config import DURATION, RECURRENCES, SURVIVAL, SimulationConfig
from gapmed_bayes.simulation.processes import MAX_EXHAUSTIVE_PROCESS_COUNT, list_process_subsets

_MAX_PRODUCTS, _DRAWS_PER_PRODUCT, _DRAWS_PER_PREDICTOR = 400, 10, 4
_TRIPLE_FRACTION, _MAX_TRIPLE_AXES, _MAX_PAIR_AXES = 0.25, 10, 60
# A product's prior scale is the product of its axes' scales. An axis's scale is this power of its relative variance.
_AXIS_POWER, _TRIPLE_SCALE = 0.15, 0.3
_PENALTIES = np.logspace(-6, 1, 29)

_EPSILON = 1e-15

_REFERENCE_ERROR = 0.02  # the Monte Carlo SD of the long reference run, as a fraction of the posterior SD
_MIN_PATHS, MAX_VALIDATION_PATHS, MAX_REFERENCE_PATHS = 2**8, 2**16, 2**19

# Maps curves, (..., assignments, times, arms, quantities), to (..., rows, times, columns).
Estimand = Callable[[np.ndarray], np.ndarray]

# Interpolation may add an error of this fraction of the posterior SD.
_MAX_INTERPOLATION_ERROR = 0.03
_MIN_TIME_COUNT, _ELEMENTS_PER_BATCH = 6, 2**15


def whiten_columns(values: np.ndarray) -> np.ndarray:
    """Convert (draws, columns) to uncorrelated columns with mean 0 and SD 1, limited in number by the draw count."""
    scores = _standardize_columns(values)
    variances, directions = np.linalg.eigh(scores.T @ scores / len(scores))
    kept = np.flatnonzero(variances > 1e-8)[::-1][: len(values) // _DRAWS_PER_PREDICTOR]
    return scores @ (directions[:, kept] / np.sqrt(variances[kept]))


def _standardize_columns(columns: np.ndarray) -> np.ndarray:
    """Return the non-constant columns, standardised to mean 0 and SD 1."""
    varying = columns[:, np.ptp(columns, axis=0) > 1e-12]
    return (varying - varying.mean(axis=0)) / varying.std(axis=0)


class RegressionFit(NamedTuple):
    """Fitted values, and the weight of each observation in its own fitted value. Both are (draws, outputs)."""

    fitted: np.ndarray
    leverage: np.ndarray


class Smoother:
    """A regression that maps noisy (draws, outputs) to fitted values.

    `scores` come from `whiten_columns`. `training_outputs` determine the axes, which then serve for similar outputs.
    """

    def __init__(self, scores: np.ndarray, training_outputs: np.ndarray, max_products: int = _MAX_PRODUCTS) -> None:
        # The scores are centred and whitened, so these columns are orthonormal.
        self._linear = np.column_stack([np.ones(len(scores)), scores]) / len(scores) ** 0.5
        slopes = scores.T @ _standardize_columns(training_outputs)
        products = _build_products(scores, slopes, min(max_products, len(scores) // _DRAWS_PER_PRODUCT))
        products -= self._linear @ (self._linear.T @ products)
        eigenvalues, eigenvectors = np.linalg.eigh(products.T @ products)
        largest = eigenvalues.max(initial=0)
        eigenvalues = np.maximum(eigenvalues, 1e-12 * largest + 1e-300)
        self._directions = products @ (eigenvectors / np.sqrt(eigenvalues))  # orthonormal too
        self._shrinkage = eigenvalues[:, None] / (eigenvalues[:, None] + largest * _PENALTIES)
        self._leverage = (self._linear**2).sum(axis=1, keepdims=True) + self._directions**2 @ self._shrinkage

    def fit(self, outputs: np.ndarray) -> RegressionFit:
        """Regress each output on the linear terms, and its residuals on the products with its best ridge penalty."""
        fitted = self._linear @ (self._linear.T @ outputs)
        residuals = outputs - fitted
        coefficients = self._directions.T @ residuals
        explained = (self._shrinkage * (2 - self._shrinkage)).T @ coefficients**2  # (penalties, outputs)
        # Counting each degree of freedom 1.4 times prevents cross-validation's occasional severe overfit.
        residual_dof_fraction = 1 - 1.4 * self._shrinkage.sum(axis=0) / len(outputs)
        best = (((residuals**2).sum(axis=0) - explained) / residual_dof_fraction[:, None] ** 2).argmin(axis=0)
        fitted += self._directions @ (self._shrinkage[:, best] * coefficients)
        return RegressionFit(fitted, self._leverage[:, best])


def _build_products(scores: np.ndarray, slopes: np.ndarray, count: int) -> np.ndarray:
    """Return the products of two and three axes that have the largest prior scales, multiplied by those scales."""
    if not slopes.size or not count:
        return np.empty((len(scores), 0))
    variances, directions = np.linalg.eigh(slopes @ slopes.T)
    scales = np.maximum(variances[::-1] / max(variances[-1], 1e-300), 1e-12) ** _AXIS_POWER
    axes = (directions[:, ::-1] * scales).T @ scores.T

    def select_largest(degree: int, axis_count: int, count: float) -> list[np.ndarray]:
        choices = np.array(list(combinations_with_replacement(range(min(axis_count, len(scales))), degree)))
        chosen = choices[np.argsort(-scales[choices].prod(axis=1), kind="stable")[: int(count)]]
        return [reduce(np.multiply, (axes[axis] for axis in factors)) for factors in chosen]

    pairs = select_largest(2, _MAX_PAIR_AXES, count * (1 - _TRIPLE_FRACTION))
    triples = select_largest(3, _MAX_TRIPLE_AXES, count * _TRIPLE_FRACTION)
    return np.array([*pairs, *(_TRIPLE_SCALE * triple for triple in triples)]).T


class Link:
    """The invertible map from curves to transformed curves.

    Curves are (draws, assignments, times, arms, quantities). Transformed curves have the same leading axes.
    """

    def __init__(
        self, config: SimulationConfig, process_count: int, times: np.ndarray, typical_curves: np.ndarray
    ) -> None:
        """Derive the shapes and the log offsets from `typical_curves`, which are one draw's curves."""
        self.config, self.times, self.typical_curves = config, times, typical_curves
        self._process_count = process_count
        self._causes = range(config.cause_count if config.has_detailed_output else 1)
        self._first_cause = RECURRENCES + config.type_count
        self._elapsed_time = np.maximum(times, 1e-300)[:, None]
        # A few paths may have no recurrence, so this is added before taking logs.
        recurrences = typical_curves[..., RECURRENCES : self._first_cause]
        self._log_offsets = np.moveaxis(recurrences.max(axis=0) + _EPSILON, -1, 0)

    def select_times(self, time_indices: np.ndarray) -> Link:
        return Link(self.config, self._process_count, self.times[time_indices], self.typical_curves[:, time_indices])

    def allocate_curves(self, draw_count: int) -> np.ndarray:
        """Return zero-filled curves in which each quantity is contiguous in memory, for fast access to one of them."""
        *shape, quantity_count = self.typical_curves.shape
        return np.moveaxis(np.zeros((quantity_count, draw_count, *shape)), 0, -1)

    def transform_curves(self, curves: np.ndarray) -> np.ndarray:
        survival = curves[..., SURVIVAL] + _EPSILON
        quantities = [(curves[..., self._first_cause + cause].clip(0) + _EPSILON) / survival for cause in self._causes]
        quantities += [curves[..., RECURRENCES + r] + log_offset for r, log_offset in enumerate(self._log_offsets)]
        if self.config.has_detailed_output:
            fraction = (curves[..., DURATION] / self._elapsed_time).clip(_EPSILON, 1 - _EPSILON)
            quantities.append(fraction / (1 - fraction))
        transformed_curves = np.log(np.stack(quantities, axis=-1))
        for reference, comparison in self._iter_factor_views(transformed_curves):
            comparison -= reference
        return transformed_curves

    def invert_transform(self, transformed_curves: np.ndarray) -> np.ndarray:
        logs = transformed_curves.copy()
        for reference, comparison in reversed(list(self._iter_factor_views(logs))):
            comparison += reference
        quantities = iter(np.moveaxis(logs.clip(-100, 100, out=logs), -1, 0))
        curves = self.allocate_curves(len(transformed_curves))
        odds = [np.exp(next(quantities)) for _ in self._causes]
        curves[..., SURVIVAL] = 1 / sum(odds, 1)
        for cause in self._causes:
            curves[..., self._first_cause + cause] = odds[cause] * curves[..., SURVIVAL]
        for r, log_offset in enumerate(self._log_offsets):
            curves[..., RECURRENCES + r] = np.maximum(np.exp(next(quantities)) - log_offset, 0)
        if self.config.has_detailed_output:
            curves[..., DURATION] = special.expit(next(quantities)) * self._elapsed_time
        return curves

    def _iter_factor_views(self, transformed_curves: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield pairs of views under the reference and the comparison exposure: for death, then for each process."""
        for quantity in np.moveaxis(transformed_curves, -1, 0):
            yield quantity[..., 0], quantity[..., 1]
        for base, other in _list_assignment_pairs(self._process_count):
            yield transformed_curves[:, base], transformed_curves[:, other]


def _list_assignment_pairs(process_count: int) -> list[tuple[int, int]]:
    """Return the (base, other) indices of the assignments to difference, in order. The differences are the smoother."""
    subsets = list_process_subsets(process_count)
    if process_count <= MAX_EXHAUSTIVE_PROCESS_COUNT:
        return [(subset - 2**r, subset) for r in range(process_count) for subset in subsets if subset >> r & 1]
    lacking_one = [index for index, subset in enumerate(subsets) if subset.bit_count() == process_count - 1]
    others = [index for index in range(1, len(subsets)) if index not in lacking_one]
    return [(len(subsets) - 1, index) for index in lacking_one] + [(0, index) for index in others]


@dataclass(frozen=True, eq=False)
class ValidationRuns:
    """Two independent full simulations of each of some draws. A leading axis of length 2 indexes the two runs."""

    runs: Runs  # every draw's first run, then every draw's second
    reference_runs: Runs  # the long run at the reference parameters
    link: Link
    estimand: Estimand
    weights: np.ndarray  # make the draws represent the posterior

    @cached_property
    def _control_variate(self) -> tuple[np.ndarray, np.ndarray]:
        """The slope of a draw's error on the error at the reference parameters, and the runs corrected with it."""
        first, second = np.split(self.link.transform_curves(self.runs.curves), 2)
        reference_errors = self.link.transform_curves(self.runs.reference_curves) - self.transformed_reference
        first_error, second_error = np.split(reference_errors[self.runs.randomization_indices], 2)
        slope = self.fit_slope(first - second, first_error - second_error)
        return slope, np.stack([first - slope * first_error, second - slope * second_error])

    @cached_property
    def transformed_reference(self) -> np.ndarray:
        return self.link.transform_curves(self.reference_runs.average_reference())

    @property
    def transformed_runs(self) -> np.ndarray:
        _, corrected_runs = self._control_variate
        return corrected_runs

    @property
    def transformed_curves(self) -> np.ndarray:
        return self.transformed_runs.mean(axis=0)

    @cached_property
    def _monitored_outputs(self) -> list[np.ndarray]:
        return [self.compute_monitored_outputs(self.link.invert_transform(run)) for run in self.transformed_runs]

    @cached_property
    def posterior_sd(self) -> np.ndarray:
        run_mean = np.mean(self._monitored_outputs, axis=0)
        return np.sqrt(self.average_draws((run_mean - self.average_draws(run_mean)) ** 2))

    @property
    def noise_sd(self) -> np.ndarray:
        first, second = self._monitored_outputs
        return np.sqrt(self.average_draws((first - second) ** 2) / 2)

    def select_times(self, time_indices: np.ndarray) -> ValidationRuns:
        runs, reference_runs = self.runs.select_times(time_indices), self.reference_runs.select_times(time_indices)
        return replace(self, runs=runs, reference_runs=reference_runs, link=self.link.select_times(time_indices))

    def add_paths(self, tolerance: float) -> ValidationRuns:
        """Return the runs with paths added until one run's Monte Carlo SD is at most `tolerance` posterior SDs.

        The reference run is extended to `_REFERENCE_ERROR`. Both stop at their maximum path counts.
        """
        reference_error = self.reference_runs.estimate_error(self.compute_monitored_outputs)
        reference_ratio = compute_relative_error(reference_error, self.posterior_sd) / _REFERENCE_ERROR
        run_ratio = compute_relative_error(self.noise_sd, self.posterior_sd) / tolerance
        runs, time_count = self.runs.add_paths(run_ratio, MAX_VALIDATION_PATHS)
        reference_runs, reference_time_count = self.reference_runs.add_paths(reference_ratio, MAX_REFERENCE_PATHS)
        if not time_count and not reference_time_count:
            return self
        return replace(self, runs=runs, reference_runs=reference_runs).add_paths(tolerance)

    def compute_monitored_outputs(self, curves: np.ndarray) -> np.ndarray:
        """Return the outputs whose error is bounded, as (draws, outputs, times, 1).

        They are the estimand, and survival in each exposure assignment and arm.
        """
        outputs = [np.moveaxis(each, -1, 1) for each in (self.estimand(curves), curves[..., SURVIVAL])]
        return np.concatenate([each.reshape(len(curves), -1, each.shape[-1], 1) for each in outputs], axis=1)

    def compute_correction(self, reference_curves: np.ndarray) -> np.ndarray:
        """Return the control-variate term to subtract from a draw's transformed curves.

        `reference_curves` are those of the reference parameters on the same QMC randomizations, at the leading times.
        """
        slope, _ = self._control_variate
        time_indices = np.arange(reference_curves.shape[TIME_AXIS])
        transformed = self.link.select_times(time_indices).transform_curves(reference_curves)
        return slope[:, time_indices] * (transformed - self.transformed_reference[:, :, time_indices])

    def multiply_errors(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Return, by draw, an unbiased estimate of the product of the errors of two sets of monitored outputs.

        Each is compared with another run, at the leading times. The runs' own errors are independent, and average out.
        """
        first_run, second_run = (each[:, :, : first.shape[2]] for each in self._monitored_outputs)
        return (first - first_run) * (second - second_run)

    def fit_slope(self, y: np.ndarray, x: np.ndarray) -> np.ndarray:
        """Return the elementwise slope of the weighted regression of `y` on `x` through 0, clipped to [0, 1]."""
        return (self.average_draws(x * y) / np.maximum(self.average_draws(x * x), 1e-300)).clip(0, 1)

    def average_draws(self, by_draw: np.ndarray, power: int = 1) -> np.ndarray:
        """Return the sum over the draws, weighted by `weights` raised to `power`."""
        return np.einsum("d,d...->...", self.weights**power, by_draw)


def simulate_validation_runs(
    reference_runs: Runs, estimand: Estimand, draws: np.ndarray, weights: np.ndarray, tolerance: float
) -> ValidationRuns:
    """Simulate each of `draws` twice, until one run's Monte Carlo SD is at most `tolerance` posterior SDs."""
    simulator, first = reference_runs.simulator, np.arange(len(draws))
    # A draw's two runs use different randomizations, and the pair of randomizations varies between draws.
    second = first + 1 + first // REFERENCE_RANDOMIZATIONS % (REFERENCE_RANDOMIZATIONS - 1)
    runs = simulate_runs(simulator, np.r_[draws, draws], np.r_[first, second], _MIN_PATHS)
    typical_curves = reference_runs.reference_curves.mean(axis=0)
    link = Link(simulator.config, len(simulator.processes), simulator.times, typical_curves)
    return ValidationRuns(runs, reference_runs, link, estimand, weights).add_paths(tolerance)


def compute_relative_error(error: np.ndarray, posterior_sd: np.ndarray) -> np.ndarray:
    """Return, by time, the largest ratio of `error` to `posterior_sd`. Both are (rows, times, columns)."""
    return np.divide(error, posterior_sd, out=np.zeros(error.shape), where=posterior_sd > 1e-9).max(axis=(0, 2))


def choose_nodes(validation: ValidationRuns) -> tuple[np.ndarray, float]:
    """Return the indices of the nodes, and the interpolation error.

    The time with the largest error between each two nodes is added until the validation runs are reproduced.
    """
    all_indices = np.arange(len(validation.link.times))
    if len(all_indices) < _MIN_TIME_COUNT:
        return all_indices, 0.0
    nodes = all_indices[[0, -1]]
    while True:
        first, second = (
            validation.compute_monitored_outputs(interpolate_curves(validation, run[:, :, nodes], nodes))
            for run in validation.transformed_runs
        )
        mean_square = validation.average_draws(validation.multiply_errors(first, second)).clip(0)
        error = compute_relative_error(np.sqrt(mean_square), validation.posterior_sd)
        error[nodes] = 0
        worst = [start + error[start:stop].argmax() for start, stop in pairwise(nodes)]
        if error.max() <= _MAX_INTERPOLATION_ERROR:
            return nodes, float(error.max())
        nodes = np.union1d(nodes, [index for index in worst if error[index] > _MAX_INTERPOLATION_ERROR])


def interpolate_curves(validation: ValidationRuns, transformed_curves: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Convert transformed curves at the nodes to curves at all times, in batches of draws that fit the CPU cache."""
    reference = validation.transformed_reference
    result = validation.link.allocate_curves(len(transformed_curves))
    deviations = transformed_curves - reference[:, :, nodes]
    batch_size = max(_ELEMENTS_PER_BATCH // reference.size, 1)
    for start in range(0, len(transformed_curves), batch_size):
        batch = slice(start, start + batch_size)
        interpolated = interpolate_linearly(deviations[batch], validation.link.times, nodes)
        result[batch] = validation.link.invert_transform(reference + interpolated)
    return result


def interpolate_linearly(values: np.ndarray, times: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Interpolate an array of shape (·, ·, nodes, ...) linearly to (·, ·, times, ...)."""
    fractional_index = np.interp(times, times[nodes], np.arange(len(nodes)))
    weights = np.maximum(1 - np.abs(fractional_index[:, None] - np.arange(len(nodes))), 0)
    flat = weights @ values.reshape(*values.shape[:3], -1)
    return flat.reshape(*values.shape[:2], len(times), *values.shape[3:])
