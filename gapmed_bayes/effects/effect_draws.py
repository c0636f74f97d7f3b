"""Posterior draws of the effects: the estimands, applied to each draw's simulated curves."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import xarray as xr

from gapmed_bayes.core.errors import ModelError, format_truncated_list
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.core.parallel import Progress, ignore_progress, scale_progress
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.estimands import (
    ALL_COMPARISON,
    ALL_REFERENCE,
    ASSIGNMENT_AXIS,
    EFFECTS,
    TIME_AXIS,
    compute_contrasts,
)
from gapmed_bayes.effects.monte_carlo.error_control import DRAW_ERROR, simulate_curves
from gapmed_bayes.effects.monte_carlo.simulator import Simulator, make_simulator
from gapmed_bayes.effects.population import assign_offsets, describe_array_offsets, describe_exact_value_pairs
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.visit_schedule import describe_schedule_misfit
from gapmed_bayes.simulation.config import DURATION, RECURRENCES, SURVIVAL, OutputKind
from gapmed_bayes.simulation.inputs import make_population_arrays
from gapmed_bayes.simulation.path_kernel import MAX_EVENTS

_WEIGHT_NAME_PATTERN = re.compile(r"weight|(?<![a-z])(wg?t|ipt?w)(?![a-z])", re.IGNORECASE)
_PROGRESS_LABEL = "Simulating effects"
# The Monte Carlo SD of an estimate from a finite number of imputations, as a fraction of its posterior SD.
_MAX_IMPUTATION_ERROR = 0.15


@dataclass(frozen=True, eq=False)
class EffectDraws:
    """Posterior draws of the effects for one request.

    `point` is the estimate if that is not the draws' mean, and otherwise None. `error` is the estimate's Monte Carlo
    SD, and `draw_error` one draw's, as a fraction of the posterior SD. `paths` is the maximum path count of a draw.
    """

    request: Request
    draws: xr.Dataset
    point: xr.Dataset | None
    error: xr.Dataset
    draw_error: float
    paths: int
    method: str
    competing: bool
    time_unit: str | None = None
    notes: tuple[str, ...] = ()

    @property
    def estimate(self) -> xr.Dataset:
        if self.point is not None:
            return self.point
        return _average_effects(self.draws, self.request, lambda each: each.mean(["chain", "draw"]))


def _average_effects(results: xr.Dataset, request: Request, average: Callable[[xr.Dataset], xr.Dataset]) -> xr.Dataset:
    """Apply `average` to the results, on the log scale for ratios.

    The averaged ratios then still multiply to the total effect, and swapping the arms inverts them.
    """
    if request.scale != "risk_ratio":
        return average(results)
    ratios = results[[name for name in (*EFFECTS, "CDE", "NIE_via") if name in results]]
    return average(results).assign(average(ratios.map(np.log)).map(np.exp))


def compute_posterior_effects(
    posteriors: Sequence[Posterior],
    request: Request,
    lag: float = 0.0,
    progress: Progress = ignore_progress,
    max_draw_error: float = DRAW_ERROR,
    dropout_ratios: tuple[float, float] = (1.0, 1.0),
) -> EffectDraws:
    """Simulate the effects for each posterior, and pool them. Each imputed data set contributes its own chains."""
    results = []
    for index, posterior in enumerate(posteriors):
        times, arms = prepare_request(posterior.design, posterior.data, request)
        request = request.replace(times=times)
        method = posterior.options.method
        seed = [posterior.options.seed or 0, index] if request.seed is None else [request.seed, index]
        design, draws, arms = assign_offsets(posterior, request, arms)
        new_sites = prior_draws.find_new_sites(design, arms[0].table)
        design, draws = prior_draws.add_sites(design, draws, new_sites, np.random.default_rng(seed))
        reference = posterior.mode if method == "ml" else draws.mean(axis=(0, 1))
        report = scale_progress(progress, index, len(posteriors))
        result = simulate_effects(
            design, arms, request, reference, draws, seed, method, lag, report, max_draw_error, dropout_ratios
        )
        if len(new_sites):
            sites = format_truncated_list(new_sites)
            note = f"The fit has not seen the sites {sites}, so each draw gives them new effects."
            result = replace(result, notes=(*result.notes, note))
        results.append(result)
    progress(_PROGRESS_LABEL, 1)
    pooled = xr.concat([result.draws for result in results], "chain")
    pooled = pooled.assign_coords(chain=np.arange(pooled.sizes["chain"]))
    merged = _combine_results(results, pooled, np.full(len(results), 1 / len(results)))
    first = posteriors[0]
    misfits = [describe_schedule_misfit(marker.spec, first.data, marker.name) for marker in first.design.markers]
    unused_weights = _describe_unused_weights(first.design, request)
    notes = (*first.data.exclusion_notes, *first.data.imputation_notes, *_describe_imputation_error(results, pooled))
    notes += (*merged.notes, *filter(None, misfits), *unused_weights)
    notes += (*describe_array_offsets(first, request), *describe_exact_value_pairs(first.data.covariates, request))
    return replace(merged, time_unit=first.data.time_unit, notes=notes)


def _describe_imputation_error(results: Sequence[EffectDraws], pooled: xr.Dataset) -> list[str]:
    """Return a note if other imputations could move an effect's estimate by much of its posterior SD."""
    if len(results) < 2:
        return []
    means = xr.concat([result.draws[list(EFFECTS)].mean(["chain", "draw"]) for result in results], "imputation")
    posterior_sd = pooled[list(EFFECTS)].std(["chain", "draw"])
    relative_sd = means.std("imputation", ddof=1) / posterior_sd.where(posterior_sd > 0)
    error = float(relative_sd.to_dataarray().fillna(0).max()) / len(results) ** 0.5
    if error <= _MAX_IMPUTATION_ERROR:
        return []
    needed_count = 10 * math.ceil(len(results) * (error / _MAX_IMPUTATION_ERROR) ** 2 / 10)
    return [
        f"With {len(results)} imputations, an estimate has a Monte Carlo error of up to {error:.0%} of its posterior "
        f"SD. Use at least {needed_count} imputations for the final analysis."
    ]


def _describe_unused_weights(design: Design, request: Request) -> list[str]:
    """Return a note for each column of the request's population that is named like a weight but is not used."""
    if request.population is None or request.population_weights:
        return []
    columns = map(str, request.population)
    names = [name for name in columns if _WEIGHT_NAME_PATTERN.search(name) and name not in design.columns]
    return [f"The population's rows count equally. To weight them, pass population_weights={name!r}." for name in names]


def compute_lagged_effects(
    lag: float, posteriors: Sequence[Posterior], unlagged: EffectDraws, progress: Progress = ignore_progress
) -> EffectDraws:
    """Return the effects if the rise in deaths within `lag` of a recurrence would have occurred anyway.

    The total effect is that of `unlagged`.
    """
    if not posteriors[0].design.has_acute_component(lag):
        return unlagged
    if unlagged.request.scale == "time_out_of_episode":
        raise ModelError("An acute part is not defined for scale='time_out_of_episode'. Choose another scale.")
    result = compute_posterior_effects(posteriors, unlagged.request, lag, progress)

    def assign_total_effect(effects: xr.Dataset, total: xr.DataArray) -> xr.Dataset:
        direct = total / effects.NIE if unlagged.request.scale == "risk_ratio" else total - effects.NIE
        return effects.assign(NDE=direct, TE=total)

    return replace(
        result,
        draws=assign_total_effect(result.draws, unlagged.draws.TE),
        point=None if result.point is None else assign_total_effect(result.point, unlagged.estimate.TE),
        error=result.error.assign(NDE=np.hypot(unlagged.error.TE, result.error.NIE), TE=unlagged.error.TE),
    )


def sample_model_mixture(results: Sequence[EffectDraws], weights: np.ndarray, seed: int) -> EffectDraws:
    """Sample whole draws from each model in proportion to its weight. Averaging draws would narrow the bands."""
    shape = (results[0].draws.sizes["chain"], min(result.draws.sizes["draw"] for result in results))
    draw_count = math.prod(shape)
    quantile_levels = np.random.default_rng(seed).permutation(np.arange(0.5, draw_count)) / draw_count
    model_index = np.searchsorted(np.cumsum(weights)[:-1], quantile_levels).reshape(shape)
    by_model = xr.concat([result.draws for result in results], "model", join="inner")
    return _combine_results(results, by_model.isel(model=xr.DataArray(model_index, dims=["chain", "draw"])), weights)


def _combine_results(results: Sequence[EffectDraws], draws: xr.Dataset, weights: np.ndarray) -> EffectDraws:
    """Return one result with these `draws`, and with the estimates and errors of `results` combined by `weights`."""
    weight = xr.DataArray(weights, dims="model")
    points = [result.point for result in results if result.point is not None]
    errors = xr.concat([result.error for result in results], "model")
    point = None
    if points:
        point = _average_effects(xr.concat(points, "model"), results[0].request, lambda x: (x * weight).sum("model"))
    return replace(
        results[0],
        draws=draws,
        point=point,
        error=((errors * weight) ** 2).sum("model") ** 0.5,
        draw_error=max(result.draw_error for result in results),
        notes=tuple(dict.fromkeys(note for result in results for note in result.notes)),
    )


@with_one_blas_thread
def simulate_effects(
    design: Design,
    arms: list[CovariateIntervals],
    request: Request,
    reference_parameters: np.ndarray,
    parameter_draws: np.ndarray | None,
    seed: list[int],
    method: str,
    lag: float = 0.0,
    progress: Progress = ignore_progress,
    max_draw_error: float = DRAW_ERROR,
    dropout_ratios: tuple[float, float] = (1.0, 1.0),
) -> EffectDraws:
    """Simulate the effects of one model under each parameter draw.

    `parameter_draws` is (chains, draws, parameters), or None for the effects at `reference_parameters` only.
    `dropout_ratios` multiply each arm's hazards of death after dropout. At most one may differ from 1.
    """
    simulator = make_request_simulator(design, arms, request, reference_parameters, seed, lag, progress, dropout_ratios)
    estimand = make_estimand(simulator, request)
    draws = None if parameter_draws is None else parameter_draws.reshape(-1, len(reference_parameters))
    report_reference = parameter_draws is None or method == "ml"
    curves = simulate_curves(simulator, draws, estimand, report_reference, max_draw_error)

    notes = []
    if curves.draw_error > max_draw_error:
        notes.append(
            f"Simulation noise is up to {curves.draw_error:.0%} of an effect's SD, so bands are a little wide."
        )
    if (truncated_survival := simulator.statistics.truncated_survival) > 1e-6:
        notes.append(
            f"Paths stopped at {MAX_EVENTS:,} recurrences may raise survival by up to {truncated_survival:.1g}."
        )
    chain_count, draw_count = (1, 1) if parameter_draws is None else parameter_draws.shape[:2]
    by_chain = curves.draws.reshape(chain_count, draw_count, *curves.reference_curves.shape)
    dataset = _build_dataset(simulator, request, by_chain, ["chain", "draw"])
    return EffectDraws(
        request=request,
        draws=dataset.assign_coords(chain=np.arange(chain_count), draw=np.arange(draw_count)),
        point=_build_dataset(simulator, request, curves.reference_curves, []) if report_reference else None,
        error=_label_effects(simulator, request, curves.error, []),
        draw_error=curves.draw_error,
        paths=curves.path_count,
        method=method,
        competing=list(design.spec.terminal) != [""],
        notes=tuple(notes),
    )


def make_request_simulator(
    design: Design,
    arms: list[CovariateIntervals],
    request: Request,
    reference_parameters: np.ndarray,
    seed: list[int],
    lag: float,
    progress: Progress = ignore_progress,
    dropout_ratios: tuple[float, float] = (1.0, 1.0),
) -> Simulator:
    """Return a simulator that accumulates the outputs needed for the request's scale."""
    by_scale: dict[str, OutputKind] = {"rmst": "time alive", "time_out_of_episode": "time out of episodes"}
    if len(design.terminal) > 1:
        by_scale["cumulative_incidence"] = "causes"
    output_kind = by_scale.get(request.scale, "survival")
    population = make_population_arrays(design, arms)
    times = np.unique(request.times or ())
    report = partial(progress, _PROGRESS_LABEL)
    return make_simulator(
        design, population, reference_parameters, times, output_kind, lag, seed, report, dropout_ratios
    )


def make_estimand(simulator: Simulator, request: Request) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function from the simulator's curves to the rows of `compute_contrasts`."""
    type_count, process_count = simulator.config.type_count, len(simulator.processes)
    return partial(compute_contrasts, type_count=type_count, process_count=process_count, request=request)


def _label_effects(simulator: Simulator, request: Request, rows: np.ndarray, leading_dims: list[str]) -> xr.Dataset:
    """Convert the rows of `compute_contrasts` to a labelled data set."""
    dims = [*leading_dims, "via", "time", "cause"]
    array = xr.DataArray(rows, dims=dims, coords={"time": np.unique(request.times or ())})
    causes = list(simulator.design.spec.terminal)
    if causes != [""] and request.scale == "cumulative_incidence":
        array = array.assign_coords(cause=causes)
    else:
        array = array.isel(cause=0)
    result = xr.Dataset({name: array.isel(via=row) for row, name in enumerate([*EFFECTS, "CDE"])})
    if len(simulator.processes) > 1:
        by_process = array.isel(via=slice(len(result), None))
        result["NIE_via"] = by_process.assign_coords(via=[process.name for process in simulator.processes])
    return result


def _build_dataset(simulator: Simulator, request: Request, curves: np.ndarray, leading_dims: list[str]) -> xr.Dataset:
    """Return a data set of the effects, and of the counterfactual curves from which they are computed."""
    design, type_count = simulator.design, simulator.config.type_count
    exposures = [request.reference, request.comparison]
    result = _label_effects(simulator, request, make_estimand(simulator, request)(curves), leading_dims)
    natural_curves = curves[..., [ALL_REFERENCE, ALL_COMPARISON], :, :, :].swapaxes(ASSIGNMENT_AXIS, TIME_AXIS)
    dims = [*leading_dims, "time", "recurrent_exposure", "terminal_exposure"]
    result["survival"] = (dims, natural_curves[..., SURVIVAL])
    if request.scale in ("rmst", "time_out_of_episode"):
        result[request.scale] = (dims, natural_curves[..., DURATION])
    by_exposure = natural_curves[..., [0, 1], [0, 1], :]  # recurrences and death follow the same exposure
    recurrences = by_exposure[..., RECURRENCES : RECURRENCES + len(design.recurrent)]
    result["recurrences"] = ([*leading_dims, "time", "exposure", "type"], recurrences)
    result = result.assign_coords(
        recurrent_exposure=exposures, terminal_exposure=exposures, exposure=exposures, type=list(design.spec.recurrent)
    )
    if "cause" in result.dims:
        result["cumulative_incidence"] = ([*dims, "cause"], natural_curves[..., RECURRENCES + type_count :])
    return result if len(design.recurrent) > 1 else result.isel(type=0, drop=True)
