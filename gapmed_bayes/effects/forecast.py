"""A request for predictions, and the validation of its histories against a fit."""

from dataclasses import replace

import numpy as np

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list
from gapmed_bayes.core.options import Options, Probability, Seed
from gapmed_bayes.data.covariates import Covariates
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.effects import request
from gapmed_bayes.effects.request import Times
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.resolved_model import (
    validate_event_names,
    validate_grouping_columns,
)
from gapmed_bayes.model.risk_intervals import Role

# A new subject's marker may leave the fitted range by this fraction of its width.
_MARKER_RANGE_MARGIN = 0.1


class Forecast(Options):
    """The options of a dynamic prediction."""

    times: Times
    level: Probability = 0.95
    carry_forward: bool = False
    extrapolate: bool = False
    seed: Seed | None = None


def prepare_histories(posterior: Posterior, histories: FollowUp, forecast: Forecast) -> FollowUp:
    """Validate `histories`, and return them with the fit's events, processes and covariates."""
    histories = _align_episodes(histories, posterior)
    _validate_histories(posterior, histories)
    histories = _align_processes(posterior.design, histories)
    if not forecast.extrapolate:
        _validate_marker_ranges(posterior.data, histories)
    return _align_covariates(posterior, histories, forecast)


def _align_episodes(histories: FollowUp, posterior: Posterior) -> FollowUp:
    """Return the histories with the fit's causes and episode structure, and without weights.

    A few histories need not show every feature of the fitted episodes.
    """
    histories, events = replace(histories, causes=posterior.data.causes, weights=None), histories.recurrences
    if posterior.design.episode is None:
        return histories
    if not histories.has_episodes:
        if len(events):
            raise DataError("The fit has episodes, and histories has no episode end times. Read it with end=.")
        histories = replace(histories, recurrences=replace(events, end=events.time, entry_end=np.zeros(len(histories))))
    entered_in_episode = histories.recurrences.get_first_risk_times(np.arange(len(histories))) > 0
    constant = histories.covariates.constant.assign(**{ENTERED_IN_EPISODE: entered_in_episode.astype(int)})
    return replace(histories, covariates=replace(histories.covariates, constant=constant))


def _validate_histories(posterior: Posterior, histories: FollowUp) -> None:
    """Raise a `DataError` or a `ModelError` if the fit cannot predict from these histories."""
    design, data = posterior.design, posterior.data
    validate_event_names(design.spec.recurrent, histories.types, "event type")
    if design.offsets:
        raise ModelError("Offsets are known only for the fitted subjects, so predict is not supported with them.")
    if histories.has_episodes and not design.episode:
        raise DataError("histories has episodes, and the fit does not. Read histories without end=.")
    if histories.died.any():
        dead_ids = format_truncated_list(histories.ids[histories.died])
        raise DataError(f"histories: Subjects {dead_ids} have died, so there is nothing to predict. Remove them.")
    if None not in (units := {histories.time_unit, data.time_unit}) and len(units) > 1:
        raise DataError(
            f"histories is in {histories.time_unit}, and the fit is in {data.time_unit}. Convert its times."
        )


def _align_processes(design: Design, histories: FollowUp) -> FollowUp:
    """Return the histories with the fit's dropout, or raise a `DataError` if they lack one of its other processes."""
    spec = design.spec
    for option, fitted, declared in (
        ("markers", spec.markers, histories.markers),
        ("intercurrent", spec.intercurrent, histories.intercurrent),
    ):
        if missing := format_truncated_list(repr(name) for name in fitted if name not in declared):
            raise DataError(f"The fit models {missing}, and histories does not have it. Read them with {option}=.")
    if design.dropout and histories.dropped_out is None:
        histories = replace(histories, dropped_out=np.zeros(len(histories), bool))
    return histories


def _validate_marker_ranges(fitted: FollowUp, histories: FollowUp) -> None:
    """Raise a `ModelError` if a marker has a value far outside those that were fitted."""
    for name, measurements in fitted.markers.items():
        low, high = measurements.value.min(), measurements.value.max()
        margin, values = _MARKER_RANGE_MARGIN * (high - low), histories.markers[name].value
        if len(outside := values[(values < low - margin) | (values > high + margin)]):
            raise ModelError(
                f"histories: {name} = {outside[0]:g} is outside the observed range, {low:g} to {high:g}. "
                f"{request.ALLOW_EXTRAPOLATION}"
            )


def _align_covariates(posterior: Posterior, histories: FollowUp, forecast: Forecast) -> FollowUp:
    """Return the histories with only the model's columns, validated, and with levels as in the fit."""
    design, data = posterior.design, posterior.data
    support = request.CovariateSupport(design, posterior.covariate_intervals.table, forecast.extrapolate)
    intervals = support.align_subjects(histories.covariates.select_columns(design.columns), histories.ids, "histories")
    validate_grouping_columns(design.spec, intervals)
    varying = format_truncated_list([*posterior.covariate_intervals.varying_columns, *intervals.varying_columns])
    if varying and not forecast.carry_forward:
        raise ModelError(f"Prediction needs future values of {varying}. Pass carry_forward=True.")
    request.compute_horizon(design, data, [intervals.table]).validate_time(max(forecast.times), forecast.extrapolate)
    histories = replace(
        histories, covariates=Covariates.from_intervals(intervals, histories.covariates.has_start_times)
    )
    for hazard in design.select_hazards(Role.INTERCURRENT):
        unexpected = np.setdiff1d(
            np.flatnonzero(np.isfinite(histories.intercurrent[hazard.name])), hazard.find_events(histories)[0]
        )
        if len(unexpected):
            raise DataError(
                f"histories: Subjects {format_truncated_list(histories.ids[unexpected])} have {hazard.name!r}, but no "
                "fitted subject in their arm does, so its effect is unknown. Remove them."
            )
    return histories
