"""The report's tables and figures on markers, intercurrent events and dropout."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from gapmed_bayes.core.formatting import format_significant, format_with_interval
from gapmed_bayes.data.follow_up import DROPOUT
from gapmed_bayes.model.hazard import LinearPredictor
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text
from gapmed_bayes.model.marker import MarkerModel
from gapmed_bayes.model.term_labels import format_term
from gapmed_bayes.model.terms.states import StateTerm
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.reporting import arms, plots
from gapmed_bayes.reporting.narrative import join_sentences
from gapmed_bayes.reporting.report.document import ReportBlock, ReportContext, Table
from gapmed_bayes.reporting.report.model_sentences import describe_history_term

_TRANSITION_LABELS = {
    "marker_sd": "SD of the error at a visit",
    "marker_subject_sd": "SD of the subjects' intercepts",
    "marker_autocorrelation": "autocorrelation between visits (no unit)",
    "marker_spacing_power": "power of the time between visits in its decay (no unit)",
}


def build_strategy_table(context: ReportContext) -> Table:
    """Return each event's strategy in the sense of ICH E9(R1), with its number of subjects by arm."""
    data, labels = context.data, context.labels
    hypothetical = "Hypothetical: the effects are those had it not happened."
    events = [
        (labels.death, "None: it is the outcome.", data.died),
        (
            labels.recurrence,
            "A mediator: treatment policy in the TE, hypothetical in its parts.",
            data.recurrence_counts > 0,
        ),
        *((labels.format_event(name), hypothetical, np.isfinite(times)) for name, times in data.intercurrent.items()),
    ]
    if data.dropped_out is not None:
        events.append((labels.format_event(DROPOUT), hypothetical, data.dropped_out))
    rows = [
        {"Event": capitalize_text(event), "Strategy": strategy}
        | arms.format_subject_counts(data, context.request.exposure, has_event)
        for event, strategy, has_event in events
    ]
    rows.append({"Event": "Any undeclared event", "Strategy": "Treatment policy: follow-up after it counts."})
    note = "Counts are of the subjects with the event, among all those analysed and over their whole follow-up."
    return Table(
        "The strategy for each event, in the sense of ICH E9(R1).",
        pd.DataFrame(rows).fillna("not recorded"),
        join_sentences(note, "" if data.weights is None else "Only the percentages use the weights."),
    )


def build_marker_illustration(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the figure of each marker's observed and fitted course, if there are markers."""
    if context.marker_curves is not None:
        yield context.make_illustration(
            "markers",
            "Each marker's mean change from entry, by arm, as observed and in trials simulated from the fit. Both are "
            "among the subjects still in follow-up, with no event prevented, so the arms' difference is not a "
            "causal effect.",
            partial(plots.plot_marker_curves, context.marker_curves, context.request.level, context.labels),
        )


def build_marker_tables(context: ReportContext, parameters: pd.DataFrame, estimates_note: str) -> Iterator[ReportBlock]:
    """Yield a table of each marker's rows of `parameters`, without the steps of its curves."""
    labels = context.labels
    for marker in context.design.markers:
        terms = _label_marker_parameters(context, marker)
        rows = parameters.loc[list(terms)].itertuples()
        intervals = [format_with_interval(row.estimate, row.lower, row.upper) for row in rows]
        knots = ", ".join(map(format_significant, marker.spec.knots or ())) or "none"
        yield Table(
            f"The model of {labels.format_event(marker.name)}, in its own units.",
            pd.DataFrame({"Term": list(terms.values()), "Estimate (interval)": intervals}),
            f"{estimates_note} They are for visits {labels.format_duration(marker.spacing)} apart. A coefficient is "
            "added at each visit, so a constant term's long-run effect is its coefficient / (1 − autocorrelation). "
            f"Formula: {marker.spec.formula}. History: {marker.spec.history}. "
            f"{labels.append_time_unit('Knots')}: {knots}.",
        )


def _label_marker_parameters(context: ReportContext, marker: MarkerModel) -> dict[str, str]:
    """Return the display label of each of the marker's parameters, by its name in the table of parameters."""
    design, labels = context.design, context.labels
    over_periods = ", mean over the periods" if marker.spec.knots else ""
    by_index = {marker.intercept: f"intercept, for covariates of 0{over_periods}"}
    for column in marker.covariates.columns:
        suffix = over_periods if column in marker.time_varying.list_time_varying_columns() else ""
        by_index[marker.covariates.coefficients[0, column]] = format_term(design.names[column], labels) + suffix
    by_index |= _label_history_terms(context, marker) | _label_state_terms(marker, labels)
    if marker.loading:
        by_index[marker.loading] = "frailty, per unit of its scale"
    by_name = {str(design.parameters[index]): label for index, label in by_index.items()}
    return by_name | {f"{group}[{marker.name}]": label for group, label in _TRANSITION_LABELS.items()}


def label_process_terms(context: ReportContext) -> dict[str, tuple[str, str]]:
    """Return the (hazard, term) labels, by parameter name, of the state terms and the intercurrent history terms."""
    design, labels, by_name = context.design, context.labels, {}
    for hazard in design.hazards:
        by_index = _label_history_terms(context, hazard) if hazard in design.intercurrent else {}
        for index, label in (by_index | _label_state_terms(hazard, labels)).items():
            by_name[str(design.parameters[index])] = (labels.format_hazard(hazard), label)
    return by_name


def _label_history_terms(context: ReportContext, process: LinearPredictor) -> dict[int, str]:
    by_index = {}
    for term, _, column, parameter in process.mediators:
        by_index[parameter] = describe_history_term(context, replace(term, multiplier=None))
        if column != NO_COLUMN:
            by_index[parameter] += f" × {format_term(context.design.names[column], context.labels)}"
    return by_index


def _label_state_terms(process: LinearPredictor, labels: DisplayLabels) -> dict[int, str]:
    return {term.parameter: _format_state_term(term, labels) for term in process.states.state_terms}


def _format_state_term(term: StateTerm, labels: DisplayLabels) -> str:
    """Return the label of a marker or an intercurrent event as a term of another process."""
    name = labels.format_event(term.name)
    if term.is_marker:
        return f"{name}, change from entry"
    arm = "" if term.arm is None else f" ({labels.format_arm(term.arm.exposure, term.arm.levels[0])})"
    return f"after {name}{arm}"
