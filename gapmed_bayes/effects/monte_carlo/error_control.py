"""Mean curves for every posterior draw, with a measured Monte Carlo error.

1. Some draws are *validation draws*: they are simulated in full, twice. Their first paths determine at which of
   the requested times all draws must be simulated.
2. At those times, every draw gets a *short* run. The curves are smooth in the parameters, so a regression removes most
   of the noise (`surrogate`). The validation draws determine what fraction of its own residual a draw should keep, and
   how large the error then is (`blend`).
3. Where that error is too large, the short runs get more paths, up to the last time that needs them. If the regression
   does not fit, the method therefore reduces to a direct simulation of every draw.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from gapmed_bayes.effects.monte_carlo import surrogate
from gapmed_bayes.effects.monte_carlo.blend import Blend
from gapmed_bayes.effects.monte_carlo.simulator import (
    REFERENCE_RANDOMIZATIONS,
    TIME_AXIS,
    Runs,
    Simulator,
    simulate_reference_runs,
    simulate_runs,
)
from gapmed_bayes.effects.monte_carlo.surrogate import Estimand, ValidationRuns, compute_relative_error
from gapmed_bayes.simulation.config import DURATION, RECURRENCES, SURVIVAL

DRAW_ERROR = 0.1  # one draw's Monte Carlo SD, as a fraction of the posterior SD
# The same at times used only for a plot, and for the refit with a loading of 0. It changes a band's width by under 2%.
BAND_DRAW_ERROR = 0.2
_POINT_ERROR = 5e-5  # the Monte Carlo SD of survival, where the estimate is at the reference parameters
# The error of each of two full runs, as a multiple of the error allowed for one draw: if they are the result, and if
# they validate the regression.
_DIRECT_RUN_FACTOR, _VALIDATION_RUN_FACTOR = 1.2, 1.6
_COARSE_RUN_ERROR = 0.25  # of the runs that select the times, as a fraction of the posterior SD
_MAX_VALIDATION_DRAWS, _DRAWS_PER_VALIDATION_DRAW, _MIN_REGRESSION_DRAWS, _DRAWS_PER_RANDOMIZATION = 192, 6, 400, 32
_MIN_PATHS, _MAX_PATHS, _MIN_REFERENCE_PATHS = 2**6, 2**15, 2**8
_PILOT_PATHS, _PILOT_PRODUCTS = 2**4, 60
_SHORT_RUN_DIVISOR = 8  # a full run's path count over the initial path count of a short run
_MIN_COST_RATIO = 4  # of the short runs to the validation runs, for the latter to get more paths
_MIN_RESIDUAL_FRACTION = 0.01  # 1 − leverage
_RISK_BIN_COUNT, _MARGIN_IN_STANDARD_ERRORS = 8, 2


@dataclass(frozen=True, eq=False)
class SimulatedCurves:
    """Curves of shape (assignments, times, arms, quantities), at the reference parameters and for each draw.

    Both errors are Monte Carlo errors of the estimand. `error` is that of the mean over the draws, and `draw_error` is
    that of one draw, as a fraction of the posterior SD.
    """

    reference_curves: np.ndarray
    draws: np.ndarray
    error: np.ndarray
    draw_error: float
    path_count: int


class _CurveEstimate(NamedTuple):
    """Each draw's estimated curves, with their Monte Carlo errors and the path count."""

    by_draw: np.ndarray  # curves, or transformed curves from `_regress_short_runs`
    mean_error: np.ndarray  # of the estimand, excluding the error of the long reference run
    draw_error: float
    path_count: int
    reference_runs: Runs  # with the paths that the estimation added


def simulate_curves(
    simulator: Simulator,
    draws: np.ndarray | None,
    estimand: Estimand,
    report_reference: bool,
    max_draw_error: float = DRAW_ERROR,
) -> SimulatedCurves:
    """Simulate each draw's curves, adding paths until `estimand`, a function of the curves, is precise enough.

    If `draws` is None, the only draw is the reference parameters. `report_reference` makes them the point estimate.
    """
    runs, was_extended = simulate_reference_runs(simulator, _MIN_REFERENCE_PATHS), int(report_reference)
    while was_extended:
        error_by_time = runs.estimate_error(_stack_survival_contrasts).max(axis=(0, 2))
        runs, was_extended = runs.add_paths(error_by_time / _POINT_ERROR, surrogate.MAX_REFERENCE_PATHS)
    if draws is None:
        path_count = int(runs.path_counts.max()) * REFERENCE_RANDOMIZATIONS
        estimate = _CurveEstimate(runs.average_reference(), np.zeros(()), 0.0, path_count, runs)
    elif len(draws) < _MIN_REGRESSION_DRAWS:
        estimate = _estimate_directly(runs, estimand, draws, max_draw_error)
    else:
        estimate = _estimate_by_regression(runs, estimand, draws, max_draw_error)
    (reference_curves,) = _enforce_curve_constraints(simulator, estimate.reference_runs.average_reference())
    curves = _enforce_curve_constraints(simulator, estimate.by_draw)
    error = np.hypot(estimate.reference_runs.estimate_error(estimand), 0 if report_reference else estimate.mean_error)
    return SimulatedCurves(reference_curves, curves, error, estimate.draw_error, estimate.path_count)


def _estimate_directly(
    reference_runs: Runs, estimand: Estimand, draws: np.ndarray, max_draw_error: float
) -> _CurveEstimate:
    """Estimate the curves by simulating every draw in full, twice."""
    weights = np.full(len(draws), 1 / len(draws))
    run_error = _DIRECT_RUN_FACTOR * max_draw_error
    validation = surrogate.simulate_validation_runs(reference_runs, estimand, draws, weights, run_error)
    first, second = (estimand(validation.link.invert_transform(run)) for run in validation.transformed_runs)
    noise = np.sqrt(np.mean((first - second) ** 2, axis=0)) / 2
    return _CurveEstimate(
        by_draw=validation.link.invert_transform(validation.transformed_curves),
        mean_error=noise / min(len(draws), REFERENCE_RANDOMIZATIONS) ** 0.5,
        draw_error=float(compute_relative_error(validation.noise_sd / 2**0.5, validation.posterior_sd).max()),
        path_count=2 * int(validation.runs.path_counts.max()),
        reference_runs=validation.reference_runs,
    )


def _estimate_by_regression(
    reference_runs: Runs, estimand: Estimand, draws: np.ndarray, max_draw_error: float
) -> _CurveEstimate:
    """Estimate the curves by regression on short runs at selected times, and by interpolation between them."""
    simulator = reference_runs.simulator
    scores = surrogate.whiten_columns(_build_predictors(simulator, draws))
    validation_indices, weights = _select_validation_draws(simulator, estimand, draws, scores)
    coarse = surrogate.simulate_validation_runs(
        reference_runs, estimand, draws[validation_indices], weights, _COARSE_RUN_ERROR
    )
    nodes, interpolation_error = surrogate.choose_nodes(coarse)
    tolerance = np.sqrt(max_draw_error**2 - interpolation_error**2)

    validation = coarse.select_times(nodes).add_paths(_VALIDATION_RUN_FACTOR * max_draw_error)
    at_nodes = _regress_short_runs(validation, draws, scores, validation_indices, tolerance)
    if len(nodes) < len(simulator.times):
        curves = surrogate.interpolate_curves(coarse, at_nodes.by_draw, nodes)
        mean_error = _add_interpolation_bias(coarse, at_nodes.mean_error, nodes)
    else:
        curves, mean_error = coarse.link.invert_transform(at_nodes.by_draw), at_nodes.mean_error
    draw_error = float(np.hypot(at_nodes.draw_error, interpolation_error))
    return _CurveEstimate(curves, mean_error, draw_error, at_nodes.path_count, coarse.reference_runs)


def _regress_short_runs(
    validation: ValidationRuns, draws: np.ndarray, scores: np.ndarray, validation_indices: np.ndarray, tolerance: float
) -> _CurveEstimate:
    """Estimate transformed curves from short runs at the validation runs' times.

    `validation_indices` indexes the validation draws. Paths are added until one draw's error is at most `tolerance`.
    """
    simulator = validation.runs.simulator
    time_count = len(simulator.times)
    randomization_count = max(len(draws) // _DRAWS_PER_RANDOMIZATION, REFERENCE_RANDOMIZATIONS)
    path_count = 2 ** int(np.log2(max(validation.runs.path_counts[-1] // _SHORT_RUN_DIVISOR, _MIN_PATHS)))
    short_runs = simulate_runs(simulator, draws, np.arange(len(draws)), path_count, randomization_count)
    # The frailty's scale and loadings barely affect the curves directly, but they interact with other parameters.
    frailty = draws[:, simulator.design.find_parameter_indices("frailty_scale", "loading")]
    outputs = _correct_short_runs(short_runs, validation, time_count).reshape(len(draws), -1)
    smoother = surrogate.Smoother(scores, np.column_stack([outputs, frailty]))
    fitted = np.empty((len(draws), *validation.transformed_reference.shape[1:]))
    mean_error = np.empty(validation.estimand(short_runs.curves[0]).shape)
    error = np.empty(time_count)
    while time_count > 0:  # the number of leading times that have just had paths added
        blend, mean_error[:, :time_count] = _smooth_short_runs(
            short_runs, validation, smoother, validation_indices, time_count
        )
        fitted[:, :, :time_count] = blend.estimate
        error[:time_count], validation = _measure_draw_error(
            short_runs, validation, blend, validation_indices, tolerance
        )
        short_runs, time_count = short_runs.add_paths(error[:time_count] / tolerance, _MAX_PATHS)
    # A validation draw's two estimates are about equally precise.
    fitted[validation_indices] = (fitted[validation_indices] + validation.transformed_curves) / 2
    return _CurveEstimate(fitted, mean_error, error.max(), int(short_runs.path_counts.max()), validation.reference_runs)


def _select_validation_draws(
    simulator: Simulator, estimand: Estimand, draws: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the validation draws, and weights that make them represent all draws.

    Outlying draws have the largest errors, so they are oversampled.
    """
    first = np.argmax(simulator.times > 0)
    last = len(simulator.times) - 1
    pilot_simulator = simulator.select_times(np.unique([first, (first + last) // 2, last]))
    pilot = simulate_runs(pilot_simulator, draws, np.arange(len(draws)), _PILOT_PATHS)
    pilot_estimates = estimand(pilot.curves).reshape(len(draws), -1)
    effects = surrogate.Smoother(scores, pilot_estimates, _PILOT_PRODUCTS).fit(pilot_estimates).fitted
    squares = (effects - effects.mean(axis=0)) ** 2
    selection_weight = 1 + (squares / np.maximum(squares.mean(axis=0), 1e-18)).max(axis=1)
    count = min(_MAX_VALIDATION_DRAWS, len(draws) // _DRAWS_PER_VALIDATION_DRAW)
    quantile_levels = (np.arange(count) + 0.5) / count
    chosen = np.searchsorted(np.cumsum(selection_weight) / selection_weight.sum(), quantile_levels)
    return chosen, 1 / selection_weight[chosen] / np.sum(1 / selection_weight[chosen])


def _build_predictors(simulator: Simulator, draws: np.ndarray) -> np.ndarray:
    """Return the regression's predictors: the parameters, and summaries of the group effects.

    There can be thousands of group effects, so they enter through their means in bins of risk, and their mean square.
    """
    population, order = simulator.population, simulator.sampling.order
    columns = [draws[:, : len(simulator.design.parameters)]]
    weights = population.weights[order] / population.weights.sum()
    risk_bin = np.minimum((np.cumsum(weights) * _RISK_BIN_COUNT).astype(int), _RISK_BIN_COUNT - 1)
    group_effect_indices = population.group_effect_indices[order].reshape(len(weights), -1)
    for indices in {each.tobytes(): each for each in group_effect_indices.T}.values():  # deduplicate across arms
        shape = (draws.shape[1], _RISK_BIN_COUNT)
        bin_weights = sparse.coo_array((weights, (indices, risk_bin)), shape=shape).toarray()
        columns += [draws @ bin_weights, np.einsum("dv,dv,v->d", draws, draws, bin_weights.sum(axis=1))]
    return np.column_stack(columns)


def _correct_short_runs(short_runs: Runs, validation: ValidationRuns, time_count: int) -> np.ndarray:
    """Return the short runs' transformed curves at the first `time_count` times, corrected by the control variate.

    The correction is the error of the reference parameters on the same QMC randomization.
    """
    link = validation.link.select_times(np.arange(time_count))
    corrections = validation.compute_correction(short_runs.reference_curves[:, :, :time_count])
    return link.transform_curves(short_runs.curves[:, :, :time_count]) - corrections[short_runs.randomization_indices]


def _smooth_short_runs(
    short_runs: Runs,
    validation: ValidationRuns,
    smoother: surrogate.Smoother,
    validation_indices: np.ndarray,
    time_count: int,
) -> tuple[Blend, np.ndarray]:
    """Return each draw's transformed curves, and the error of the estimand's mean, at the first `time_count` times."""
    noisy = _correct_short_runs(short_runs, validation, time_count)
    varies = (noisy != noisy[0]).any(axis=0)
    regression = smoother.fit(noisy[:, varies])
    fitted, leave_one_out = noisy.copy(), noisy.copy()
    fitted[:, varies] = regression.fitted
    residuals = noisy - fitted
    leave_one_out[:, varies] -= residuals[:, varies] / np.maximum(1 - regression.leverage, _MIN_RESIDUAL_FRACTION)
    validation_residuals = validation.transformed_curves[:, :, :time_count] - fitted[validation_indices]
    fitted += residuals * validation.fit_slope(validation_residuals, residuals[validation_indices])

    # Transforming a noisy curve adds bias. The mean of the short runs is unbiased, so the draws are recentred on it.
    link = validation.link.select_times(np.arange(time_count))
    draw_counts = np.bincount(short_runs.randomization_indices)
    reference_mean = np.average(short_runs.reference_curves[:, :, :time_count], 0, draw_counts, keepdims=True)
    draw_mean = short_runs.curves[:, :, :time_count].mean(axis=0, keepdims=True)
    centre = link.transform_curves(draw_mean) - validation.compute_correction(reference_mean)
    fitted += centre - link.transform_curves(link.invert_transform(fitted).mean(axis=0, keepdims=True))
    by_randomization = link.invert_transform(centre + short_runs.average_by_randomization(residuals))
    mean_error = validation.estimand(by_randomization).std(axis=0, ddof=1) / len(by_randomization) ** 0.5
    leverage = regression.leverage.sum(axis=1) / max(varies.sum(), 1)
    return Blend(fitted, noisy, leave_one_out, leverage), mean_error


def _measure_draw_error(
    short_runs: Runs, validation: ValidationRuns, blend: Blend, validation_indices: np.ndarray, tolerance: float
) -> tuple[np.ndarray, ValidationRuns]:
    """Return, by time, an upper bound on one draw's error as a fraction of the posterior SD, and the validation runs.

    The bound is the measured error plus a margin. Where the margin leaves it undecided whether the error is within
    `tolerance`, the validation runs get more paths, as long as the short runs cost `_MIN_COST_RATIO` times as much.
    """
    outputs = blend.compute_monitored_outputs(validation)
    posterior_sd = outputs.estimate.std(axis=0)
    while True:
        mean_square, standard_error = outputs.estimate_squared_error(validation, validation_indices)
        # Draws on one randomization share their noise, and so u·ε in `blend` has a small positive mean.
        mean_square *= 1 + 2 / len(short_runs.randomizations)
        margin = _MARGIN_IN_STANDARD_ERRORS * standard_error
        low = compute_relative_error(np.sqrt((mean_square - margin).clip(0)), posterior_sd)
        high = compute_relative_error(np.sqrt(mean_square + margin), posterior_sd)
        if (high <= tolerance).all():
            return high, validation
        last, runs = np.flatnonzero(high > tolerance)[-1], validation.runs
        is_cheaper = _MIN_COST_RATIO * runs.count_paths(last) <= short_runs.count_paths(last)
        if not (low[last] <= tolerance and is_cheaper and runs.path_counts[last] < surrogate.MAX_VALIDATION_PATHS):
            return high, validation
        validation = replace(validation, runs=runs.add_leading_paths(last + 1))


def _add_interpolation_bias(validation: ValidationRuns, mean_error: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Extend the error of the estimand's mean from the nodes to all times, adding the interpolation bias."""
    interpolated = surrogate.interpolate_curves(validation, validation.transformed_curves[:, :, nodes], nodes)
    simulated = validation.link.invert_transform(validation.transformed_curves)
    bias = validation.average_draws(validation.estimand(interpolated) - validation.estimand(simulated))
    return np.hypot(surrogate.interpolate_linearly(mean_error[None], validation.link.times, nodes)[0], bias)


def _stack_survival_contrasts(curves: np.ndarray) -> np.ndarray:
    """Return survival, stacked with its differences from the first exposure assignment and from the first arm."""
    survival = curves[..., SURVIVAL]
    return np.concatenate([survival, survival - survival[:, :1], survival - survival[..., :1]], axis=-1)


def _enforce_curve_constraints(simulator: Simulator, curves: np.ndarray) -> np.ndarray:
    """Enforce what holds exactly in a direct simulation: no events at time 0, and monotone cumulative quantities."""
    curves[:, :, simulator.times == 0] = 0
    if not simulator.config.lag:
        for quantity in range(DURATION if simulator.config.has_detailed_output else RECURRENCES, curves.shape[-1]):
            np.maximum.accumulate(curves[..., quantity], axis=TIME_AXIS + 1, out=curves[..., quantity])
    deaths = curves[..., RECURRENCES + simulator.config.type_count :]
    total = deaths.sum(axis=-1)
    if total.max() > 1:
        deaths /= np.maximum(total, 1)[..., None]
    curves[..., SURVIVAL] = np.maximum(1 - total, 0)
    return simulator.copy_equivalent_curves(curves)
