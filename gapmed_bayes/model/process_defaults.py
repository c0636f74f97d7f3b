"""The default specifications of the markers, intercurrent events and dropout that the data declare."""

from collections.abc import Collection, Iterable
from typing import Any

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import LIMITS, DataError, ModelError, format_unknown_name
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.measurements import Measurements, format_entry_column
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.model.cuts import shift_to_midpoints
from gapmed_bayes.model.design_builder import list_declared_factors
from gapmed_bayes.model.formulas import design_matrix
from gapmed_bayes.model.formulas.formula_parser import quote_column
from gapmed_bayes.model.process_specs import Dropout, HazardSpec, Intercurrent, Marker
from gapmed_bayes.model.risk_intervals import (
    RiskIntervals,
    Role,
    build_risk_intervals,
    mark_events_at_visits,
    mark_instant_events,
)
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms.mediator_formula import IN_EPISODE, expand_curves, format_call, quote_event_type
from gapmed_bayes.model.terms.time_varying import MAX_MODIFIED_COUNT
from gapmed_bayes.model.visit_schedule import choose_visit_times, describe_schedule_misfit

_MAX_MARKER_KNOTS = 6
# The knots are at the quantiles u^power of the visits' times, for evenly spaced u: a response is steepest early.
_KNOT_QUANTILE_POWER = 1.5
# A marker's window, in spacings. It leaves out a recurrence that was recorded at the previous visit.
_MARKER_WINDOW = 0.99
# The windows of an intercurrent hazard end at these quantiles of the time from a recurrence to its event.
_WINDOW_QUANTILES = (0.25, 0.75)
_EXTENDED_WINDOW = 1.001  # moves an end past the lag that it may equal, so that rounding cannot change a count
_MIN_WINDOW_FRACTION = 0.002  # of the mean follow-up, since an event may be recorded at the time of a recurrence
# A numeric exposure with more values has no arms.
MAX_NUMERIC_ARM_COUNT = 6


def add_declared_processes(spec: Spec, data: FollowUp) -> Spec:
    """Return `spec` with a process for all that `data` declare, and the markers' values at entry in every formula."""
    _validate_declared(spec.markers, data.markers, "marker", "measurements= and markers=")
    _validate_declared(spec.intercurrent, data.intercurrent, "intercurrent event", "intercurrent=")
    if spec.dropout and data.dropped_out is None:
        raise ModelError("JointModel.dropout is set, but the data declare no dropout. Pass dropout= to read_events.")
    if not (data.markers or data.intercurrent or data.dropped_out is not None):
        return spec
    formula = _choose_default_formula(spec, data.covariates.columns)
    spec = spec.replace(
        markers={name: spec.markers.get(name, Marker(formula)) for name in data.markers},
        intercurrent={name: spec.intercurrent.get(name, Intercurrent(formula)) for name in data.intercurrent},
        dropout=None if data.dropped_out is None else spec.dropout or Dropout(formula),
    )

    entry_columns = _choose_entry_columns(spec, data)

    def add_entry_values(_: str, process_spec: HazardSpec | Marker) -> Any:
        used = {name.casefold() for name in _list_columns(process_spec.formulas, data.covariates.columns)}
        added = [quote_column(name) for name in entry_columns if name.casefold() not in used]
        return process_spec.replace(formula=" + ".join([process_spec.formula, *added]))

    markers = {name: add_entry_values(name, marker) for name, marker in spec.markers.items()}
    return spec.map_hazard_specs(add_entry_values).replace(markers=markers)


def _validate_declared(modelled: Collection[str], declared: Collection[str], kind: str, options: str) -> None:
    for name in modelled:
        if name not in declared:
            raise ModelError(f"{format_unknown_name(kind, name, declared)} read_events declares them, with {options}.")


def _choose_default_formula(spec: Spec, available: list[str]) -> str:
    """Return the first terminal formula, plus each other column that a recurrent or terminal hazard adjusts for.

    Those columns enter untransformed, since two formulas' functions of one column may be collinear.
    """
    formula = next(iter(spec.terminal.values())).covariates
    columns = set()
    for hazard_spec in (*spec.recurrent.values(), *spec.terminal.values()):
        columns |= _list_columns(hazard_spec.formulas, available)
        columns |= {hazard_spec.strata} if hazard_spec.strata else set()
    present = {name.casefold() for name in _list_columns([formula], available)}
    others = {name.casefold(): name for name in sorted(columns) if name.casefold() not in present}
    factors = list_declared_factors(spec, available)
    terms = [f"C({quote_column(name)})" if name in factors else quote_column(name) for name in others.values()]
    return " + ".join([formula, *terms])


def _list_columns(formulas: Iterable[str], available: list[str]) -> set[str]:
    by_term = [columns for text in formulas for columns in design_matrix.parse_formula(text, available).values()]
    return set().union(*by_term)


def _choose_entry_columns(spec: Spec, data: FollowUp) -> list[str]:
    """Return the column of each marker's value at entry, unless that is constant.

    If any formula has a column that is that value, on any linear scale, it is used in all of them.
    """
    covariates = data.covariates
    used = _list_columns((text for each in spec.process_specs for text in each.formulas), covariates.columns)
    constant = {name: covariates.constant.get(covariates.resolve_name(name)) for name in sorted(used)}
    numeric = {
        name: each for name, each in constant.items() if each is not None and is_numeric(each) and each.nunique() > 1
    }
    columns = []
    for marker, measurements in data.markers.items():
        if np.ptp(values := measurements.entry_values):
            equivalents = (name for name, each in numeric.items() if abs(each.corr(pd.Series(values))) > 1 - 1e-9)
            columns.append(next(equivalents, format_entry_column(marker)))
    return list(dict.fromkeys(columns))


def validate_process_data(data: FollowUp) -> None:
    """Raise a `DataError` if the data have no information on a process that they declare."""
    for name, measurements in data.markers.items():
        if not measurements.change.any():
            raise DataError(f"The marker {name!r} never differs from its value at entry. Use it as a covariate.")
    for name, times in data.intercurrent.items():
        if not np.isfinite(times).any():
            raise DataError(f"No subject has the intercurrent event {name!r}. Remove it from intercurrent=.")
    if data.dropped_out is not None and not data.dropped_out.any():
        raise DataError("No subject drops out. Remove dropout= from read_events.")


def resolve_processes(spec: Spec, data: FollowUp, intervals: CovariateIntervals) -> Spec:
    """Return `spec` with explicit spacings, knots, history terms and arms. Its exposure must be resolved."""
    spec = spec.replace(markers={name: _resolve_marker(spec, name, each, data) for name, each in spec.markers.items()})

    def resolve_hazard_spec(name: str, hazard_spec: HazardSpec) -> HazardSpec:
        if not isinstance(hazard_spec, Intercurrent):
            return hazard_spec
        risk_intervals = build_risk_intervals(hazard_spec.role, name, data)
        events = risk_intervals[risk_intervals.has_event]
        min_window = _choose_min_window(spec, data, events)
        hazard_spec = hazard_spec.replace(
            history=hazard_spec.history or _choose_event_history(spec, data, events, min_window),
            arms=_find_arms(spec, hazard_spec, intervals, events.subject),
        )
        if hazard_spec.zero_length or not mark_instant_events(hazard_spec.role, data, events).any():
            return hazard_spec
        windows = [term.window for term in expand_curves(hazard_spec.terms) if term.kind.is_window]
        return hazard_spec.replace(zero_length=min(windows, default=min_window) / 2)

    return spec.map_hazard_specs(resolve_hazard_spec)


def _resolve_marker(spec: Spec, name: str, marker: Marker, data: FollowUp) -> Marker:
    measurements = data.markers[name]
    spacing = marker.spacing or float(np.median(measurements.spacings))
    if data.exit.max() / spacing >= (max_count := LIMITS["simulated visits"]) - 1:
        raise ModelError(
            f"A visit every {spacing:g} gives a path of {name!r} more than {max_count:,} visits, which is not "
            "supported. Pass a longer Marker(spacing=...)."
        )
    knots = _choose_marker_knots(measurements) if marker.knots is None else marker.knots
    history = " + ".join(_format_history(spec, each, ["capped"], [_MARKER_WINDOW * spacing]) for each in spec.recurrent)
    resolved = marker.replace(spacing=spacing, knots=knots, history=marker.history or history)
    if marker.spacing is None and marker.visits is None and describe_schedule_misfit(resolved, data, name):
        return resolved.replace(visits=choose_visit_times(data, name))
    return resolved


def _choose_marker_knots(measurements: Measurements) -> tuple[float, ...]:
    """Return knots between distinct times of visits, closer together early."""
    times = measurements.time[measurements.visits]
    knot_count = min(round(len(times) ** 0.25), _MAX_MARKER_KNOTS)
    levels = (np.arange(1, knot_count + 1) / (knot_count + 1)) ** _KNOT_QUANTILE_POWER
    return tuple(sorted({float(f"{knot:.6g}") for knot in shift_to_midpoints(np.quantile(times, levels), times)}))


def _choose_min_window(spec: Spec, data: FollowUp, events: RiskIntervals) -> float:
    """Return the time to which `events` are resolved: a marker's spacing if most are at its visits."""
    spacings = [
        _MARKER_WINDOW * marker.spacing
        for name, marker in spec.markers.items()
        if marker.spacing and mark_events_at_visits(data.markers[name], events).mean() > 0.5
    ]
    return min(spacings, default=_MIN_WINDOW_FRACTION * data.exit.mean())


def _choose_event_history(spec: Spec, data: FollowUp, events: RiskIntervals, min_window: float) -> str:
    """Return the history terms of the hazard whose risk intervals that end in an event are `events`."""
    by_type = []
    for name in spec.recurrent:
        count, last_end = data.select_recurrences(name).compute_history(events.subject, events.stop)
        lags = (events.stop - last_end)[(count > 0) & np.isfinite(last_end)]
        ends = np.maximum(np.quantile(lags, _WINDOW_QUANTILES), min_window) if len(lags) else np.empty(0)
        windows = [end if end == min_window else _EXTENDED_WINDOW * end for end in ends]
        by_type.append(_format_history(spec, name, ["any", "capped"], windows))
    return " + ".join(by_type)


def _format_history(spec: Spec, event_type: str, count_terms: list[str], windows: list[float]) -> str:
    """Return the sum of `count_terms`, a term for each of `windows` and any `in_episode`, for one event type."""
    source = [quote_event_type(event_type)] if event_type else []
    constants = {"any": [], "capped": [str(MAX_MODIFIED_COUNT)]}
    terms = [format_call(name, [*constants[name], *source]) for name in count_terms]
    terms += dict.fromkeys(format_call("recent", [f"{window:.6g}", *source]) for window in windows)
    return " + ".join([*terms, IN_EPISODE] if spec.episode else terms)


def _find_arms(spec: Spec, hazard_spec: Intercurrent, intervals: CovariateIntervals, subjects: np.ndarray) -> Any:
    """Return the exposure's levels among the `subjects` who have the event, or None if it has no arms.

    Dropout has no coefficient by arm, so it needs its arms only if some arm is not at risk.
    """
    if spec.exposure is None:
        return None
    exposure = intervals.get_entry_values()[spec.exposure]
    levels, with_events = (design_matrix.list_levels(each) for each in (exposure, exposure.iloc[subjects]))
    if hazard_spec.arms is not None:
        if unknown := [level for level in hazard_spec.arms if level not in levels]:
            raise ModelError(f"arms: {format_unknown_name(f'level of {spec.exposure}', unknown[0], levels)}")
        if omitted := [level for level in with_events if level not in hazard_spec.arms]:
            raise ModelError(f"arms={list(hazard_spec.arms)} omits {spec.exposure} = {omitted[0]!r}, which has events.")
        return [level for level in levels if level in hazard_spec.arms]
    is_continuous = is_numeric(exposure) and len(levels) > MAX_NUMERIC_ARM_COUNT
    return None if is_continuous or (hazard_spec.role is Role.DROPOUT and with_events == levels) else with_events
