"""Summaries of effects, and the estimands that are derived from them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product
from typing import Literal, get_args

import numpy as np
import pandas as pd
import xarray as xr

from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.core.formatting import NEGLIGIBLE, SCALES
from gapmed_bayes.data.follow_up import DEATH, FollowUp
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.estimands import EFFECTS, compute_mediated_fraction
from gapmed_bayes.effects.population import mark_subset
from gapmed_bayes.effects.request import Request, get_null_value
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.cuts import find_piece_index, format_piece_labels
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.resolved_model import average_columns
from gapmed_bayes.model.terms.frailty import compute_log_moment
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.simulation.inputs import WEIGHT_COLUMN

Bands = Literal["pointwise", "simultaneous"]
SAMPLE_DIMS = ["chain", "draw"]
EFFECT_KEYS = ["effect", "via", "cause", "time"]  # the columns that identify an effect

_CURVE_STEPS = 24
# Noise of this fraction of a contrast's SD would widen its interval by about a tenth.
_MAX_NOISE_FRACTION = 0.45


def compute_interval(draws: xr.DataArray, level: float, bands: Bands = "pointwise") -> xr.Dataset:
    """Return the lower and upper limits of equal-tailed intervals.

    Simultaneous bands are widened until a fraction `level` of the curves lie inside them at every time.
    """
    if bands not in get_args(Bands):
        raise ModelError(format_unknown_name("bands", bands, get_args(Bands)))
    draws = draws.transpose(..., "time", *SAMPLE_DIMS)
    template = draws.isel(dict.fromkeys(SAMPLE_DIMS, 0), drop=True)
    values, tail = draws.values.reshape(*template.shape, -1), (1 - level) / 2
    limits = np.quantile(values, [tail, 1 - tail], axis=-1)
    if bands == "simultaneous":
        ordered = np.sort(values)
        rank = values.argsort().argsort()
        max_rank = rank.max()
        # A draw's depth is its rank from the nearer end. Times at which all draws are equal do not constrain it.
        varies = np.ptp(values, axis=-1, keepdims=True) > 0
        depth = np.where(varies, np.minimum(rank, max_rank - rank), max_rank // 2)
        cutoff = np.quantile(depth.min(axis=-2), 1 - level, axis=-1, method="lower")[..., None, None]
        lower, upper = (np.take_along_axis(ordered, index, -1)[..., 0] for index in (cutoff, max_rank - cutoff))
        limits = np.array([np.minimum(lower, limits[0]), np.maximum(upper, limits[1])])
    return xr.Dataset({"lower": template.copy(data=limits[0]), "upper": template.copy(data=limits[1])})


def tabulate_draws(
    draws: xr.DataArray, estimate: xr.DataArray, level: float, bands: Bands = "pointwise", **extra_columns: xr.DataArray
) -> pd.DataFrame:
    """Return the estimate, its interval and `extra_columns`, with a row for each label and time."""
    statistics = xr.Dataset({"estimate": estimate, **compute_interval(draws, level, bands), **extra_columns})
    order = [*(dim for dim in estimate.dims if dim != "time"), "time"]
    return statistics.to_dataframe(dim_order=order).reset_index()


def tabulate_effects(
    effects: EffectDraws, level: float, bands: Bands = "pointwise", names: tuple[str, ...] = EFFECTS
) -> pd.DataFrame:
    """Return a table of the effects, with a row for each effect and time.

    With several mediating processes, `via` is "all" for the totals, and otherwise names the one with that NIE share.
    """
    estimate, parts = effects.estimate, []
    has_mechanisms = "NIE" in names and "NIE_via" in effects.draws
    for name in (*names, *(["NIE_via"] if has_mechanisms else [])):
        draws = effects.draws[name]
        null = get_null_value(effects.request.scale)
        extra_columns = {
            "mc_error": effects.error[name],
            "sd": draws.std(SAMPLE_DIMS),
            "positive": (draws > null).mean(SAMPLE_DIMS),
        }
        part = tabulate_draws(draws, estimate[name], level, bands, **extra_columns)
        parts.append(part.assign(effect=name.removesuffix("_via")))
    rows = pd.concat(parts, ignore_index=True)
    if has_mechanisms:
        rows["via"] = rows["via"].fillna("all")
    if effects.competing and "cause" not in rows:
        rows["cause"] = "all"
    return rows.filter([*EFFECT_KEYS, "estimate", "lower", "upper", *extra_columns])


def select_key_columns(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the columns that identify each row of an effect table."""
    return rows.filter(EFFECT_KEYS)


def tabulate_estimates(effects: EffectDraws) -> pd.DataFrame:
    """Return the effect table with only its key columns, estimates and intervals."""
    rows = tabulate_effects(effects, effects.request.level)
    return select_key_columns(rows).join(rows[["estimate", "lower", "upper"]])


def tabulate_with_benefit(effects: EffectDraws) -> pd.DataFrame:
    """Return the effect table with the probability of a `benefit`, which is NaN where the model fixes the effect.

    A competing cause may be desirable, as a discharge is. With competing causes it is the probability of an increase.
    """
    rows = tabulate_effects(effects, effects.request.level)
    counts_increase = effects.competing or SCALES[effects.request.scale].higher_is_better
    benefit = rows.positive if counts_increase else 1 - rows.positive
    return rows.assign(benefit=benefit.where(rows.sd > NEGLIGIBLE))


def select_last_time(rows: pd.DataFrame) -> pd.DataFrame:
    """Return an effect table's totals at its last time."""
    totals = rows[rows.via == "all"] if "via" in rows else rows
    return totals[totals.time == totals.time.max()]


def tabulate_survival(effects: EffectDraws) -> pd.DataFrame:
    """Return a table of S[a,b], where recurrences and markers follow exposure a and death follows exposure b.

    0 is the reference and 1 the comparison.
    """
    draws, estimate, curves = effects.draws["survival"], effects.estimate["survival"], []
    exposures = (effects.request.reference, effects.request.comparison)
    for a, b in product((0, 1), repeat=2):
        assignment = {"recurrent_exposure": a, "terminal_exposure": b}
        rows = tabulate_draws(
            draws.isel(assignment, drop=True), estimate.isel(assignment, drop=True), effects.request.level
        )
        curves.append(rows.assign(curve=f"S[{a},{b}]", recurrent_exposure=exposures[a], terminal_exposure=exposures[b]))
    columns = ["curve", "recurrent_exposure", "terminal_exposure", "time", "estimate", "lower", "upper"]
    return pd.concat(curves, ignore_index=True)[columns]


def compute_proportion_mediated(effects: EffectDraws, level: float, *, by_process: bool = False) -> pd.DataFrame:
    """Return the median and interval of NIE / TE, on the log scale for ratios.

    Where the proportion is unstable, it is NaN and `note` gives the reason. `by_process` adds the column `via`, and
    rows for each mediating process's share of the NIE over the TE.
    """
    totals = _tabulate_proportion(effects, level, "NDE and NIE")
    if not by_process:
        return totals
    tables = {"all": totals}
    for via in effects.draws.via.values.tolist():
        share = replace(effects, draws=_select_share(effects, effects.draws, via))
        share = replace(share, point=_select_share(effects, effects.estimate, via))
        tables[via] = _tabulate_proportion(share, level, "this share and the rest of the TE")
    return pd.concat(tables, names=["via"]).reset_index("via").reset_index(drop=True)


def _select_share(effects: EffectDraws, results: xr.Dataset, via: str) -> xr.Dataset:
    """Return `results` with the share of process `via` as the NIE, and the rest of the TE as the NDE."""
    share = results.NIE_via.sel(via=via, drop=True)
    rest = results.TE / share if SCALES[effects.request.scale].is_ratio else results.TE - share
    return results.assign(NIE=share, NDE=rest)


def _tabulate_proportion(effects: EffectDraws, level: float, part_names: str) -> pd.DataFrame:
    null, estimate = get_null_value(effects.request.scale), effects.estimate
    total = compute_interval(effects.draws.TE, level)
    includes_null = (total.lower <= null) & (total.upper >= null)
    signs_differ = (estimate.NDE - null) * (estimate.NIE - null) < 0
    fraction = compute_mediated_fraction(effects.draws, effects.request.scale)
    median = fraction.fillna(0).median(SAMPLE_DIMS)
    rows = tabulate_draws(fraction, median, level, includes_null=includes_null, signs_differ=signs_differ)
    reasons = ["unstable: the total effect's interval includes the null", f"unstable: {part_names} differ in sign"]
    rows["note"] = np.select([rows.pop("includes_null"), rows.pop("signs_differ")], reasons, "")
    rows.loc[rows.note != "", ["estimate", "lower", "upper"]] = np.nan
    return rows


def extend_to_grid(effects: EffectDraws, simulate: Callable[[Request], EffectDraws]) -> EffectDraws:
    """Return the effects on a fine time grid. The original times keep their draws, so the curves match the table."""
    original_times = effects.draws.time.values
    grid, step = np.linspace(0, original_times[-1], _CURVE_STEPS + 1, retstep=True)
    # A grid time very close to an original time would show the two simulations' noise as a jump.
    distance = np.abs(grid[:, None] - original_times).min(axis=1)
    added_times = grid[(distance > step / 2) | ((grid == 0) & (distance > 0))]
    if not len(added_times):
        return effects
    # With the last time among them, the same subjects are followed along the same paths.
    added = simulate(effects.request.replace(times=[*added_times, original_times[-1]]))

    def merge_times(original: xr.Dataset, additional: xr.Dataset) -> xr.Dataset:
        return xr.concat([original, additional.sel(time=added_times)], "time").sortby("time")

    return replace(
        effects,
        request=effects.request.replace(times=np.union1d(original_times, added_times)),
        draws=merge_times(effects.draws, added.draws),
        point=None if effects.point is None else merge_times(effects.point, added.estimate),
        error=merge_times(effects.error, added.error),
    )


def compute_contrast(first: EffectDraws, second: EffectDraws) -> EffectDraws:
    """Return the effects of `first` minus those of `second`, by draw, at their common times. Ratios are divided."""
    times = np.intersect1d(first.draws.time, second.draws.time)
    if not len(times):
        raise ModelError("A contrast needs effects with a time in common. Give both the same times.")
    names = [name for name in (*EFFECTS, "NIE_via") if name in first.draws]
    is_ratio = SCALES[first.request.scale].is_ratio

    def select_common(results: xr.Dataset) -> xr.Dataset:
        return results[names].sel(time=times)

    def compare_effects(one: xr.Dataset, other: xr.Dataset) -> xr.Dataset:
        return select_common(one) / select_common(other) if is_ratio else select_common(one) - select_common(other)

    def compute_sd(draws: xr.Dataset) -> xr.Dataset:
        return (select_common(draws).map(np.log) if is_ratio else select_common(draws)).std(SAMPLE_DIMS)

    draws = compare_effects(first.draws, second.draws)
    notes = [*first.notes, *second.notes]
    # Much of the posterior variance cancels in a contrast, and the simulations' noise need not.
    noise = np.hypot(first.draw_error * compute_sd(first.draws), second.draw_error * compute_sd(second.draws))
    is_noisy = (noise > _MAX_NOISE_FRACTION * compute_sd(draws)) & (compute_sd(draws) > NEGLIGIBLE)
    if any(is_noisy[name].any() for name in names):
        notes.append("These effects are so alike that simulation noise may widen the intervals of their contrast.")
    return replace(
        first,
        request=first.request.replace(times=times),
        draws=draws,
        point=None if first.point is None else compare_effects(first.point, second.estimate),
        error=xr.full_like(select_common(first.error), np.nan),  # unknown: the simulations share random numbers
        notes=tuple(dict.fromkeys(notes)),
    )


def get_loading_draws(posteriors: Sequence[Posterior]) -> np.ndarray | None:
    """Return the draws of the frailty's loading on the first cause of death that has one, or None."""
    indices = posteriors[0].design.find_parameter_indices("loading")
    return np.concatenate([posterior.draws[:, indices[0]] for posterior in posteriors]) if len(indices) else None


def mark_request_subset(data: FollowUp, request: Request) -> np.ndarray:
    """Mark the fitted subjects who are in the request's subset."""
    return mark_subset(data.covariates, request.subset or {})


def get_population_weights(population: pd.DataFrame) -> np.ndarray:
    """Return the weight of each row of a request's population, or ones if it has no weights."""
    return population[WEIGHT_COLUMN].to_numpy() if WEIGHT_COLUMN in population else np.ones(len(population))


def summarize_quantiles(draws: np.ndarray, level: float) -> dict[str, float]:
    """Return the median and an equal-tailed interval of `draws`."""
    quantiles = np.quantile(draws, [0.5, (1 - level) / 2, (1 + level) / 2], method="inverted_cdf")
    return dict(zip(("estimate", "lower", "upper"), quantiles, strict=True))


def are_both_at_risk(hazard: Hazard, exposure: str, reference: object, comparison: object) -> bool:
    """Return whether both values of `exposure` are at risk of `hazard`. Otherwise they have no hazard ratio."""
    arms = hazard.arms
    return arms is None or arms.exposure.casefold() != exposure.casefold() or {reference, comparison} <= {*arms.levels}


def tabulate_hazard_ratios(posterior: Posterior, draws: np.ndarray, effects: EffectDraws) -> pd.DataFrame:
    """Return the exposure's conditional hazard ratio for each hazard, and its marginal one for death by period."""
    design, request, level, rows = posterior.design, effects.request, effects.request.level, []
    _, arms = prepare_request(design, posterior.data, effects.request)
    weights = get_population_weights(arms[0].table)
    reference, comparison = (np.average(design.build_matrix(arm.table), axis=0, weights=weights) for arm in arms)
    for hazard in design.hazards:
        if hazard.spec.strata == effects.request.exposure or posterior.has_offset_of(effects.request.exposure, hazard):
            continue
        if not are_both_at_risk(hazard, request.exposure, request.reference, request.comparison):
            continue
        set_index = hazard.covariates.set_index  # (classes, periods)
        for coefficient_set, first_use in zip(*np.unique(set_index, return_index=True), strict=True):
            gap_class, period = np.unravel_index(first_use, set_index.shape)
            qualifiers = {
                f"class {gap_class + 1}": len(np.unique(set_index[:, 0])) > 1,
                format_piece_labels(hazard.covariates.periods)[period]: hazard.spec.periods,
                "mean over the periods": any((comparison - reference)[hazard.time_varying.list_time_varying_columns()]),
                "before any recurrence": any(mediator.column != NO_COLUMN for mediator in hazard.mediators),
            }
            when = ", ".join(text for text, applies in qualifiers.items() if applies) or "always"
            ratio = np.exp(draws[:, design.coefficients[coefficient_set]] @ (comparison - reference))
            rows.append(
                {"kind": "conditional", "event": hazard.event, "when": when} | summarize_quantiles(ratio, level)
            )
    survival = effects.draws["survival"].isel(time=effects.draws.time > 0)
    times = survival.time.values
    cumulative_hazards = -np.log(np.maximum(survival.values[..., [0, 1], [0, 1]], 1e-300))
    increments = np.diff(cumulative_hazards, axis=2, prepend=0)
    for j, span in enumerate(format_piece_labels(times)[:-1]):
        ratio = increments[:, :, j, 1] / increments[:, :, j, 0]  # (chains, draws, times, arms)
        rows.append({"kind": "marginal", "event": DEATH, "when": span} | summarize_quantiles(ratio, level))
    return pd.DataFrame(rows)


def compute_rate_association(posterior: Posterior, draws: np.ndarray, time: float, level: float) -> pd.DataFrame:
    """Return the covariance and the correlation of each recurrent rate with each terminal rate.

    They are between subjects with average covariates, in the first stratum, who have had no recurrence by `time`.
    Any markers are at their values at entry, and no intercurrent event has happened.
    Rates that share no frailty have no rows.
    """
    design, rows = posterior.design, []
    average = average_columns(design, posterior.data)
    shapes = design.extract_frailty_parameters(draws)

    def compute_log_moments(power: np.ndarray) -> np.ndarray:
        """Return log E exp(power × frailty) for each draw. The log scale avoids overflow."""
        return np.array(
            [compute_log_moment(design.family.code, shape, each) for shape, each in zip(shapes, power, strict=True)]
        )

    def compute_rate(hazard: Hazard) -> np.ndarray:
        period = find_piece_index(hazard.covariates.periods, np.array(time))
        coefficient_set_index = hazard.covariates.set_index[0, period]
        piece = hazard.baseline.first_piece[0, 0] + find_piece_index(hazard.baseline.cuts[0], np.array(time))
        baseline = draws[:, piece] + draws[:, design.intercepts[coefficient_set_index]]
        for term in hazard.time_varying.step_terms:
            multiplier = 1.0 if term.column == NO_COLUMN else average[term.column]
            baseline += multiplier * draws[:, term.parameters] @ term.evaluate_basis(np.array(time), np.array(0))
        return np.exp(baseline + draws[:, design.coefficients[coefficient_set_index]] @ average)

    for recurrent_hazard, terminal_hazard in product(design.recurrent, design.terminal):
        a = draws[:, recurrent_hazard.frailty.loading[0]]
        b = draws[:, terminal_hazard.frailty.loading[0]]
        independent_loading = draws[:, terminal_hazard.frailty.independent_loading]
        if not (a * b).any():  # a loading is absent, or fixed at 0
            continue
        # The covariance is over the product of the two means, and each variance over the square of its own.
        with np.errstate(invalid="ignore", over="ignore"):
            log_mean_a, log_mean_b = compute_log_moments(a), compute_log_moments(b)
            rates = compute_rate(recurrent_hazard) * compute_rate(terminal_hazard)
            means = rates * np.exp(log_mean_a + log_mean_b + independent_loading**2 / 2)
            covariance = np.expm1(compute_log_moments(a + b) - log_mean_a - log_mean_b)
            variances = np.expm1(compute_log_moments(2 * a) - 2 * log_mean_a)
            variances *= np.expm1(compute_log_moments(2 * b) - 2 * log_mean_b + independent_loading**2)
            # A gamma frailty with a negative loading can have infinite moments. Such draws count as their limits.
            statistics = {
                "covariance": np.where(np.isfinite(means), means * covariance, np.sign(a * b) * np.inf),
                "correlation": np.where(np.isfinite(variances), covariance / variances**0.5, 0),
            }
        for quantity, each in statistics.items():
            rows.append(
                {"quantity": quantity, "recurrent": recurrent_hazard.event, "terminal": terminal_hazard.event}
                | summarize_quantiles(each, level)
            )
    if not rows:
        raise ModelError("The two rates share no frailty in this model, so they are independent.")
    return pd.DataFrame(rows)
