"""The report's sentences on markers, intercurrent events and dropout: their methods, assumptions and limits.

Each function returns an empty string or list if the model lacks the process that it describes.
"""

from gapmed_bayes.core.errors import format_truncated_list
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import capitalize_text, join_items
from gapmed_bayes.model.marker import MarkerModel
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.reporting.narrative import join_sentences
from gapmed_bayes.reporting.report.document import ReportContext
from gapmed_bayes.reporting.report.model_sentences import describe_covariates, describe_history_term


def describe_markers(context: ReportContext) -> str:
    design, labels = context.design, context.labels
    if not design.markers:
        return ""
    return join_sentences(
        f"We also modelled {join_items(labels.marker_labels)} at each visit, jointly with the events.",
        "A marker's change from entry was a normal autoregression on its previous value, whose correlation could fall "
        "with the time between visits, with a normal random intercept for each subject.",
        *(_describe_marker_mean(context, marker) for marker in design.markers),
        "The markers did not affect each other." if len(design.markers) > 1 else "",
        "Every log hazard was linear in a marker's change from entry, as last measured strictly before that time.",
    )


def _describe_marker_mean(context: ReportContext, marker: MarkerModel) -> str:
    labels = context.labels
    columns = [labels.format_column(name) for name in context.design.list_source_columns(marker)]
    predictors = [*columns, *_list_history_terms(context, marker)]
    predictors += ["the frailty"] if marker.loading else []
    name = labels.format_event(marker.name)
    dependence = f"depended on {join_items(predictors)}" if predictors else "had no covariates"
    sentence = f"The mean of {name} {dependence}."
    if not marker.time_varying.step_terms:
        return sentence
    has_exposure_steps = bool(marker.time_varying.list_time_varying_columns())
    curves = "Its trend and the exposure's effect on it" if has_exposure_steps else "Its trend"
    return f"{sentence} {curves} could change in steps over time, which were shrunk towards zero."


def _list_history_terms(context: ReportContext, process: Hazard | MarkerModel) -> list[str]:
    return list(dict.fromkeys(describe_history_term(context, mediator.term) for mediator in process.mediators))


def describe_prevented_hazards(context: ReportContext) -> str:
    return join_sentences(*(_describe_prevented_hazard(context, hazard) for hazard in context.design.intercurrent))


def _describe_prevented_hazard(context: ReportContext, hazard: Hazard) -> str:
    labels, arms = context.labels, hazard.arms
    event = labels.format_event(hazard.event)
    sentences = [
        f"The hazard of {event} was a function of the time since entry, and {describe_covariates(context, hazard)}."
    ]
    predictors = _list_history_terms(context, hazard)
    predictors += ["the frailty"] if hazard.frailty.loading.any() else []
    if predictors:
        sentences.append(f"It also depended on {join_items(predictors)}.")
    if arms is not None:
        arm_labels = [labels.format_arm(arms.exposure, level) for level in arms.levels]
        sentences.append(f"Subjects were at risk of it under {join_items(arm_labels, 'or')}.")
    if hazard.role is Role.DROPOUT:
        return join_sentences(*sentences, "The event ended follow-up.")
    processes = "each other log hazard" + (" and each marker's mean" if labels.markers else "")
    by_arm = "" if arms is None else " for each arm at risk"
    return join_sentences(
        *sentences, f"Follow-up continued after it, when {processes} changed by a coefficient{by_arm}."
    )


def describe_marker_priors(context: ReportContext) -> str:
    if not context.design.markers or context.first_posterior.options.method == "ml":
        return ""
    return "The default priors of a marker's coefficients and of its effects are scaled by the SD of its values."


def describe_visit_schedule(context: ReportContext) -> str:
    labels = context.labels
    schedules = []
    for marker in context.design.markers:
        schedule = f"every {labels.format_duration(marker.spacing)}"
        if visits := marker.spec.visits:
            times = format_truncated_list((f"{time:.4g}" for time in visits), 30)
            schedule = f"at each of {labels.append_time_unit('the times')} {times}"
        schedules.append(f"{schedule} for {labels.format_event(marker.name)}")
    if not schedules:
        return ""
    return (
        f"Simulated paths had a visit {join_items(schedules)}. We took the observed visit times as ignorable, given "
        "the observed history."
    )


def describe_hypothetical_strategy(context: ReportContext) -> str:
    if not context.labels.prevented:
        return ""
    return f"Simulated paths prevented {_join_prevented_events(context)}, which is the hypothetical strategy."


def list_assumptions(context: ReportContext) -> list[str]:
    """Return the causal assumptions that the markers, intercurrent events and dropout add."""
    labels, assumptions = context.labels, []
    frailty = [] if context.design.spec.frailty == "none" else ["the frailty"]
    if labels.markers:
        adjustment_set = join_items(["the exposure", "the covariates", "the observed history", *frailty])
        assumptions += [
            f"The effects of {join_items(labels.marker_labels)} on {labels.recurrences} and on {labels.death} are "
            f"unconfounded given {adjustment_set}. A marker's own random intercept affects the hazards only through "
            "its values. The shares of the NIE also need cross-world independence between the mediators.",
            "Visit times are ignorable: given the observed history, whether and when a marker is measured is "
            "independent of its value and of the hazards.",
            "The hazards follow a marker's last measured value, and not an underlying value measured with error.",
        ]
    if labels.prevented:
        adjustment_set = join_items(["The exposure", "the covariates", "the observed history", *frailty])
        assumptions.append(
            f"{adjustment_set} explain the risk of {_join_prevented_events(context)}, in the way that the model "
            "states. With any such history, some subjects remain free of the event (positivity)."
        )
    return assumptions


def list_limits(context: ReportContext) -> list[str]:
    """Return the limits of effects with markers, intercurrent events or dropout."""
    design, labels, limits = context.design, context.labels, []
    if labels.markers:
        limits += [
            "If the hazards follow an underlying value that is measured with error, or that moves between visits, the "
            "marker's share is understated. The rest of its effect is attributed to the other paths.",
            "A share is the effect of the exposure's action on that one process, with all that follows from it. So the "
            f"share of {labels.recurrences} includes what they go on to do to a marker, and the reverse.",
            "The effects are for the simulated visit schedule. A marker is continuous, with normal errors and no "
            "detection limit, and is linear in each log hazard.",
        ]
    if len(labels.markers) > 1:
        limits.append("The markers do not affect each other in the model. If they do in fact, their shares are biased.")
    if labels.prevented:
        limits.append(
            f"The effects are those {labels.hypothetical_clause}. They need not agree with the observed "
            "Kaplan-Meier curves or the model-free total effect."
        )
    if design.dropout is not None:
        event = labels.format_event(design.dropout.event)
        limits.append(
            f"{capitalize_text(event)} ends follow-up, so no data show what would have happened without it. Only a "
            "sensitivity analysis can show how much that matters."
        )
    return limits


def _join_prevented_events(context: ReportContext, conjunction: str = "and") -> str:
    return join_items([context.labels.format_event(name) for name in context.labels.prevented], conjunction)
