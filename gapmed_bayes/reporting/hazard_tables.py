"""Tables of the fitted hazards: baselines, hazard ratios, and their curves in time and in the history."""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.effects.summaries import are_both_at_risk
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.cuts import find_piece_index
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.resolved_model import average_columns, compute_post_recurrence_durations
from gapmed_bayes.model.risk_intervals import find_gap_class
from gapmed_bayes.model.terms.mediator import Mediator
from gapmed_bayes.model.terms.term import NO_COLUMN

BY_TIME, BY_COUNT, BY_TIME_SINCE_RECURRENCE = "time since entry", "count", "time since a recurrence"
# A numeric exposure with more distinct values is compared at its quartiles.
MAX_NUMERIC_LEVELS = 4
_MAX_COUNT_GRID_SIZE, _SMOOTH_STEP_COUNT = 60, 24


def _stack_parameter_vectors(posteriors: Sequence[Posterior]) -> np.ndarray:
    """Return the mode in the first row, followed by the draws of all the `posteriors`."""
    return np.vstack([posteriors[0].mode, *(posterior.draws for posterior in posteriors)])


def _summarize_ratios(posteriors: Sequence[Posterior], log_ratios: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Return the estimates and intervals of ratios. `log_ratios` has the rows of `_stack_parameter_vectors`.

    The estimate is the median, or under "ml" the value at the mode.
    """
    at_mode, by_draw = log_ratios[0], log_ratios[1:]
    median, lower, upper = np.quantile(by_draw, [0.5, (1 - level) / 2, (1 + level) / 2], axis=0)
    estimate = at_mode if posteriors[0].options.method == "ml" else median
    return {"estimate": np.exp(estimate), "lower": np.exp(lower), "upper": np.exp(upper)}


def _summarize_basis_ratios(posteriors: Sequence[Posterior], basis: np.ndarray, level: float) -> dict[str, np.ndarray]:
    """Return the estimates and intervals of the hazard ratios exp(`basis` @ parameters)."""
    draws = _stack_parameter_vectors(posteriors)[:, : basis.shape[1]]
    return _summarize_ratios(posteriors, draws @ basis.T, level)


def tabulate_baselines(posteriors: Sequence[Posterior], level: float) -> pd.DataFrame:
    """Return a row for each interval (from, to] of each baseline, at average covariates and a frailty of 0."""
    first_posterior, tables = posteriors[0], []
    design = first_posterior.design
    data, draws = first_posterior.data, _stack_parameter_vectors(posteriors)
    overall_average = average_columns(design, data)
    for hazard in design.hazards:
        baseline, average = hazard.baseline, overall_average
        if hazard.arms is not None:
            average = average_columns(design, data.select_subjects(np.flatnonzero(hazard.arms.mark_subjects(data))))
        for stratum, gap_class in np.ndindex(baseline.first_piece.shape):
            cuts = baseline.cuts[gap_class]
            starts = np.r_[0, cuts]
            ends = np.r_[cuts, max(_find_last_time_at_risk(hazard, first_posterior, gap_class), starts[-1])]
            period = 0 if baseline.uses_gap_clock else find_piece_index(hazard.covariates.periods, np.r_[cuts, np.inf])
            pieces = baseline.get_piece_indices(stratum, gap_class)
            coefficients = np.atleast_2d(design.coefficients[hazard.covariates.set_index[gap_class, period]])
            log_rates = draws[:, pieces] + draws[:, coefficients] @ average
            rows = {
                "event": hazard.event,
                "stratum": baseline.strata[stratum],
                "class": gap_class + 1 if baseline.class_count > 1 else None,
                "from": starts,
                "to": ends,
            }
            tables.append(pd.DataFrame(rows | _summarize_ratios(posteriors, log_rates, level)))
    table = pd.concat(tables, ignore_index=True)
    return table.astype({"class": "Int64"}).dropna(axis="columns", how="all")


def tabulate_site_effects(posteriors: Sequence[Posterior], level: float) -> pd.DataFrame:
    """Return a row for each hazard and site: its subject and event counts, and hazard ratio against a typical site."""
    design, data, tables = posteriors[0].design, posteriors[0].data, []
    if (sites := design.sites) is None:
        raise ModelError("The model has no site effects. Add (1 | site) to a formula.")
    site_column = data.covariates.select_columns([sites.column]).table[sites.column]
    site_indices = sites.levels.get_indexer(site_column.astype(object))
    draws = _stack_parameter_vectors(posteriors)
    for hazard_index, parameter_indices in zip(sites.hazards, sites.indices.T, strict=True):
        hazard = design.hazards[hazard_index]
        subjects, _ = hazard.find_events(data)
        sites_at_risk = site_indices if hazard.arms is None else site_indices[hazard.arms.mark_subjects(data)]
        rows = {
            "event": hazard.event,
            "site": sites.levels.tolist(),
            "subjects": np.bincount(sites_at_risk, minlength=len(parameter_indices)),
            "events": np.bincount(site_indices[subjects], minlength=len(parameter_indices)),
        }
        tables.append(pd.DataFrame(rows | _summarize_ratios(posteriors, draws[:, parameter_indices], level)))
    return pd.concat(tables, ignore_index=True)


def _find_last_time_at_risk(hazard: Hazard, posterior: Posterior, gap_class: int) -> float:
    """Return the last time on a baseline's time scale at which any subject was at risk."""
    intervals = hazard.build_risk_intervals(posterior.data)
    in_class = find_gap_class(intervals.ordinal, hazard.baseline.class_count) == gap_class
    return (intervals.length if hazard.baseline.uses_gap_clock else intervals.stop)[in_class].max(initial=0)


class History(NamedTuple):
    """An event history at which a hazard ratio is evaluated. The last event of each type has just ended."""

    label: str
    event_count: int


def list_default_contrasts(posterior: Posterior, exposure: str) -> list[tuple[Any, Any]]:
    """Return (reference, comparison) pairs: each level against the first, or the upper quartile against the lower."""
    column = posterior.covariate_intervals.table[exposure]
    is_factor = any(exposure in coding.factors for coding in posterior.design.encodings)
    if is_numeric(column) and not is_factor and column.nunique() > MAX_NUMERIC_LEVELS:
        lower, upper = column.quantile([0.25, 0.75])
        return [(lower, upper) if lower < upper else (column.min(), column.max())]
    reference, *others = list_levels(column)
    return [(reference, comparison) for comparison in others]


def list_exposed_hazards(posterior: Posterior, exposure: str, contrast: tuple[Any, Any]) -> list[Hazard]:
    """Return the hazards in which the exposure's two values in `contrast` have a hazard ratio.

    They have none as strata, in an offset, or if one of them is not at risk.
    """
    design = posterior.design
    exposed = [hazard for hazard in design.hazards if exposure in design.list_source_columns(hazard)]
    exposed = [hazard for hazard in exposed if are_both_at_risk(hazard, exposure, *contrast)]
    return [each for each in exposed if each.spec.strata != exposure and not posterior.has_offset_of(exposure, each)]


def tabulate_exposure_curves(
    posteriors: Sequence[Posterior], exposure: str, contrasts: Sequence[tuple[Any, Any]], level: float
) -> pd.DataFrame:
    """Return a row for each contrast, hazard, history and period (from, to]. Log ratios are averaged over subjects."""
    first_posterior, tables = posteriors[0], []
    design, intervals = first_posterior.design, first_posterior.covariate_intervals
    pairs = [(each, hazard) for each in contrasts for hazard in list_exposed_hazards(first_posterior, exposure, each)]
    if not pairs:
        raise ModelError(
            f"exposure={exposure!r} has no hazard ratio: it is in no formula, or it is strata or in an offset. "
            "Add it to a formula as a covariate."
        )
    weights = first_posterior.data.relative_weights[intervals.subject]
    for (reference, comparison), hazard in pairs:
        reference_matrix, comparison_matrix = (
            design.build_matrix(intervals.assign_columns({exposure: value}).table) for value in (reference, comparison)
        )
        difference = np.average(comparison_matrix - reference_matrix, axis=0, weights=weights)
        # A product with a term such as rate(c) changes smoothly, so it is given at the ends of short periods.
        is_smooth = any(mediator.term.is_time_varying and mediator.column != NO_COLUMN for mediator in hazard.mediators)
        grid = np.linspace(0, first_posterior.data.exit.max(), _SMOOTH_STEP_COUNT + 1)[1:]
        knots = np.r_[hazard.covariates.periods, hazard.time_varying.get_breakpoints("time"), grid if is_smooth else []]
        periods = _list_periods(np.unique(knots), first_posterior)
        for history in _list_histories(hazard):
            basis = _build_exposure_basis(design, hazard, history, periods["to"].to_numpy(), difference)
            labels = {"reference": reference, "comparison": comparison, "event": hazard.event, "history": history.label}
            rows = pd.DataFrame(labels | dict(periods) | _summarize_basis_ratios(posteriors, basis, level))
            tables.append(_merge_equal_periods(rows))
    return pd.concat(tables, ignore_index=True)


def has_recurrence_curves(design: Design) -> bool:
    return any(term.column == NO_COLUMN for hazard in design.recurrent for term in hazard.time_varying.step_terms)


def tabulate_recurrence_curves(posteriors: Sequence[Posterior], level: float) -> pd.DataFrame:
    """Return a row for each period of each trend, against its mean, and for each count, against none."""
    first_posterior, tables = posteriors[0], []
    if not has_recurrence_curves(first_posterior.design):
        raise ModelError(
            "The model has no trend and no dependence on the count. "
            "Fit time_varying=True, with knots, to data in which some subject has a second recurrence."
        )
    for hazard in first_posterior.design.recurrent:
        for argument, label in (("time", BY_TIME), ("count", BY_COUNT)):
            terms = [
                term
                for term in hazard.time_varying.step_terms
                if term.column == NO_COLUMN and term.curve.argument == argument
            ]
            if not terms:
                continue
            breakpoints = np.unique(np.concatenate([term.curve.breakpoints for term in terms]))
            if argument == "time":
                levels = _list_periods(breakpoints, first_posterior)
            else:
                counts = np.arange(np.floor(breakpoints[-1]) + 2)
                levels = pd.DataFrame({"from": counts, "to": counts})
            midpoints = (levels["from"] + levels["to"]).to_numpy() / 2
            basis = np.zeros((len(levels), len(first_posterior.design.parameters)))
            for term in terms:
                basis[:, term.parameters] = term.evaluate_basis(time=midpoints, count=midpoints)
            labels = {"event": hazard.event, "curve": label}
            tables.append(pd.DataFrame(labels | dict(levels) | _summarize_basis_ratios(posteriors, basis, level)))
    return pd.concat(tables, ignore_index=True)


def _list_periods(knots: np.ndarray, posterior: Posterior) -> pd.DataFrame:
    """Return the periods between the knots, as far as the follow-up reaches."""
    end = posterior.data.exit.max()
    edges = np.r_[0, knots[knots < end], end]
    return pd.DataFrame({"from": edges[:-1], "to": edges[1:]})


def _list_histories(hazard: Hazard) -> list[History]:
    """Return the histories between which the exposure's effect can differ."""
    if any(mediator.column != NO_COLUMN for mediator in hazard.mediators):
        return [History("before any recurrence", 0), History("just after the first recurrence", 1)]
    class_count = len(np.unique(hazard.covariates.set_index[:, 0]))
    if any(term.curve.argument == "count" and term.column != NO_COLUMN for term in hazard.time_varying.step_terms):
        class_count = max(class_count, 2)
    if class_count == 1:
        return [History("any", 0)]
    labels = ["first event", *(f"event {k}" for k in range(2, class_count)), "later events"]
    return [History(label, count) for count, label in enumerate(labels)]


def _build_exposure_basis(
    design: Design, hazard: Hazard, history: History, times: np.ndarray, difference: np.ndarray
) -> np.ndarray:
    """Return the (times, parameters) matrix that gives the log hazard ratio of a `difference` in the design columns."""
    basis = np.zeros((len(times), len(design.parameters)))
    counts = np.full(len(times), float(history.event_count))
    gap_class = min(history.event_count, hazard.baseline.class_count - 1)
    coefficient_sets = hazard.covariates.set_index[gap_class, find_piece_index(hazard.covariates.periods, times)]
    np.put_along_axis(basis, design.coefficients[coefficient_sets], difference, axis=1)
    for term in hazard.time_varying.step_terms:
        if term.column != NO_COLUMN:
            basis[:, term.parameters] = term.evaluate_basis(times, counts) * difference[term.column]
    for history_term, _, column, parameter in hazard.mediators:
        if column != NO_COLUMN:
            basis[:, parameter] = history_term.evaluate_at(times, counts, times) * difference[column]
    return basis


def _merge_equal_periods(rows: pd.DataFrame) -> pd.DataFrame:
    """Join neighbouring periods with one ratio, as where only the trend steps between them."""
    is_new_period = ~np.isclose(rows.estimate, rows.estimate.shift(), rtol=1e-12, atol=0)
    return rows[is_new_period].assign(to=rows["to"][np.roll(is_new_period, -1)].to_numpy())


def has_mediator_curves(design: Design) -> bool:
    return any(map(_get_curve_name, design.mediators))


def tabulate_mediator_curves(posteriors: Sequence[Posterior], level: float) -> pd.DataFrame:
    """Return a row for each count and for each time interval (from, to], with covariates at their means."""
    first_posterior, tables = posteriors[0], []
    design = first_posterior.design
    if not has_mediator_curves(design):
        raise ModelError(
            "The mediator has no term in the count alone, or in the time since a recurrence alone. "
            "Add one, such as count or aftermath."
        )
    means = design.build_matrix(first_posterior.covariate_intervals.table).mean(axis=0)
    grid_builders = {BY_COUNT: _build_count_grid, BY_TIME_SINCE_RECURRENCE: _build_time_grid}
    for terminal, (source, recurrent), curve in product(design.terminal, enumerate(design.recurrent), grid_builders):
        mediators = [each for each in terminal.mediators if each.source == source and _get_curve_name(each) == curve]
        if not mediators:
            continue
        rows, count, time_since_last = grid_builders[curve](first_posterior.data, recurrent.name, mediators)
        basis = np.zeros((len(rows), len(design.parameters)))
        for mediator in mediators:
            basis[:, mediator.parameter] = mediator.term.evaluate_at(time_since_last, count, np.zeros(len(rows)))
            if mediator.column != NO_COLUMN:
                basis[:, mediator.parameter] *= means[mediator.column] + mediator.get_column_offset(design.center)
        ratios = _summarize_basis_ratios(posteriors, basis, level)
        tables.append(rows.assign(cause=terminal.name, type=recurrent.name, curve=curve, **ratios))
    table = pd.concat(tables, ignore_index=True)
    events = [name for name in ("cause", "type") if table[name].any()]
    return table[[*events, "curve", "from", "to", "estimate", "lower", "upper"]]


def _get_curve_name(mediator: Mediator) -> str | None:
    """Return the curve to which a mediator term contributes, or None.

    `rate` and `cumulative` also depend on the time since entry, so they are in neither curve. Nor is `in_episode`.
    """
    return mediator.term.kind.argument if mediator.term.kind.argument in (BY_COUNT, BY_TIME_SINCE_RECURRENCE) else None


def _build_count_grid(
    data: FollowUp, event_type: str, _: list[Mediator]
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the rows of the curve by count, and each row's count and time since a recurrence."""
    max_count = np.bincount(data.select_recurrences(event_type).subject).max()
    counts = np.arange(max_count + 1.0)
    if max_count > _MAX_COUNT_GRID_SIZE:
        counts = np.unique(np.r_[0, np.geomspace(1, max_count, _MAX_COUNT_GRID_SIZE).round()])
    return pd.DataFrame({"from": counts, "to": counts}), counts, np.zeros(len(counts))


def _build_time_grid(
    data: FollowUp, event_type: str, mediators: list[Mediator]
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
    """Return the rows of the curve by time, and each row's count and time since a recurrence."""
    durations, _ = compute_post_recurrence_durations(data, event_type)
    max_time = durations.max()
    ends = [max_time, *(mediator.term.window for mediator in mediators if not mediator.term.is_time_varying)]
    if any(mediator.term.is_time_varying for mediator in mediators):
        ends += list(np.geomspace(max_time / 100, max_time, _SMOOTH_STEP_COUNT))
    edges = np.unique(np.r_[0, ends])
    rows = pd.DataFrame({"from": edges[:-1], "to": edges[1:]})
    return rows, np.ones(len(rows)), rows.mean(axis=1).to_numpy()
