"""Sentences of the methods section on the model.

Each function returns an empty string if the model lacks the feature that it describes.
"""

from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import capitalize_text, join_items, pluralize_noun
from gapmed_bayes.model.terms import time_varying
from gapmed_bayes.model.terms.history import HistoryTerm
from gapmed_bayes.model.terms.mediator_formula import AFTERMATH, BEND
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.reporting.report.document import ReportContext
from gapmed_bayes.reporting.report.formula_terms import list_derived_terms
from gapmed_bayes.reporting.report.references import CitedText, Reference

_ASSOCIATIONS = {
    "shared": "It entered the hazard of {death} with a coefficient of its own, the loading.",
    "interaction": "It entered the hazard of {death} with a loading that changed with the number of {recurrences}.",
    "correlated": "The hazard of {death} had a second frailty, correlated with it.",
    "none": "It did not enter the hazard of {death}.",
}
# Keyed by a term's curve, or else by the first word of its name.
_CURVE_DESCRIPTIONS = {
    BEND: "a piecewise linear spline in the number of {recurrences}",
    AFTERMATH: "a step function of the time since the last {recurrence}",
}


def describe_joint_model(context: ReportContext) -> CitedText:
    labels = context.labels
    hazards = (
        "multiplicative hazards models" if context.design.spec.has_time_varying_terms else "proportional hazards models"
    )
    text = (
        f"We modelled {labels.recurrences} and {labels.death} jointly in {len(context.data):,} subjects, with "
        f"{hazards}, following a method for mediation by recurrent events ({Reference.GAP_TIME_MEDIATION.citation})."
    )
    return CitedText(text, (Reference.GAP_TIME_MEDIATION,))


def describe_recurrent_hazards(context: ReportContext) -> str:
    sentences = []
    for hazard in context.design.recurrent:
        event = context.labels.format_hazard_event(hazard.event)
        previous = "the previous one" if context.design.episode is None else "the end of the previous one"
        clock = (
            f"the time since {previous} (or since entry)" if hazard.baseline.uses_gap_clock else "the time since entry"
        )
        sentences.append(
            f"The hazard of {event} was a function of {clock}, and {describe_covariates(context, hazard)}."
        )
        if (class_count := hazard.baseline.class_count) > 1:
            earlier = "the first event" if class_count == 2 else f"each of the first {class_count - 1} events"
            sentences.append(f"It had one baseline for {earlier}, and one for all later events.")
        if by_class := getattr(hazard.spec, "by_class", None):
            sentences.append(f"The coefficients of {by_class} differed in the same way.")
        if getattr(hazard.spec, "loading_by_class", False):
            sentences.append("The frailty's coefficient differed in the same way.")
    return " ".join(sentences)


def describe_episodes(context: ReportContext) -> str:
    if (hazard := context.design.episode) is None:
        return ""
    return (
        f"Each {context.labels.recurrence} had a length, during which no other could start. "
        f"The hazard of its end was a function of the time since it began, and {describe_covariates(context, hazard)}."
    )


def describe_terminal_hazards(context: ReportContext) -> str:
    sentences = []
    for hazard in context.design.terminal:
        death = context.labels.format_cause(hazard.name)
        sentences.append(
            f"The hazard of {death} was a function of the time since entry, and {describe_covariates(context, hazard)}."
        )
        specified_terms = [
            mediator.term for mediator in hazard.mediators if mediator.term.group != time_varying.EXPOSURE_BY_HISTORY
        ]
        terms = list(dict.fromkeys(describe_history_term(context, term) for term in specified_terms))
        if terms:
            mediator = capitalize_text(context.labels.recurrences) if context.design.markers else "The mediator"
            sentences.append(f"{mediator} entered it as {join_items(terms)}.")
        else:
            sentences.append(f"It had no term for {context.labels.recurrences}.")
    return " ".join(sentences)


def describe_learned_curves(context: ReportContext) -> str:
    if not any(mediator.term.curve in (BEND, AFTERMATH) for mediator in context.design.mediators):
        return ""
    penalty = "A quadratic penalty" if context.first_posterior.options.method == "ml" else "A smoothing prior"
    return f"{penalty} shrank the mediator's nonlinear and transient terms towards zero."


def describe_time_varying_terms(context: ReportContext) -> str:
    design, labels, sentences = context.design, context.labels, []
    for hazard in design.hazards:
        event = labels.format_hazard_event(hazard.event)
        step_terms = hazard.time_varying.step_terms
        if terms := [term.curve.description for term in step_terms if term.column == NO_COLUMN]:
            sentences.append(f"The log hazard of {event} also had {join_items(terms)}.")
        changes = list(dict.fromkeys(term.curve.description for term in step_terms if term.column != NO_COLUMN))
        if any(mediator.term.group == time_varying.EXPOSURE_BY_HISTORY for mediator in hazard.mediators):
            changes.append(f"with the history of {labels.recurrences}")
        if changes:
            exposure = labels.format_column(str(design.spec.exposure))
            sentences.append(f"The effect of {exposure} on {event} could change {join_items(changes)}.")
    if not sentences:
        return ""
    penalty = "Quadratic penalties" if context.first_posterior.options.method == "ml" else "Normal priors"
    return " ".join([*sentences, f"{penalty} shrank all these changes towards zero."])


def describe_baselines(context: ReportContext) -> str:
    hazards = context.design.hazards
    piecewise_hazards = [hazard for hazard in hazards if hazard.spec.baseline != "spline"]
    spline_events = [
        context.labels.format_hazard_event(hazard.event) for hazard in hazards if hazard.spec.baseline == "spline"
    ]
    if not piecewise_hazards:
        return "The log baseline hazards were cubic B-splines, evaluated on a fine grid."
    piece_counts = sorted({len(cuts) + 1 for hazard in piecewise_hazards for cuts in hazard.baseline.cuts})
    count_range = f"{piece_counts[0]}" if len(piece_counts) == 1 else f"{piece_counts[0]} to {piece_counts[-1]}"
    form = "constant" if piece_counts == [1] else f"piecewise constant, with {count_range} pieces each"
    if spline_events:
        splines = (
            f"For {join_items(spline_events)}, the log baseline hazard was a cubic B-spline, evaluated on a fine grid."
        )
        return f"{splines} The other baselines were {form}."
    return f"Baseline hazards were {form}."


def describe_frailty(context: ReportContext) -> str:
    design, labels = context.design, context.labels
    if design.spec.frailty == "none":
        return "The model had no frailty, so only the covariates adjusted for confounding of the mediator."
    sentences = [f"Each subject's {labels.recurrences} shared {design.family.description}."]
    for association, sentence in _ASSOCIATIONS.items():
        deaths = [
            labels.format_cause(name)
            for name, hazard_spec in design.spec.terminal.items()
            if hazard_spec.association == association
        ]
        if deaths:
            sentences.append(sentence.format(death=join_items(deaths, "and of"), recurrences=labels.recurrences))
    if design.episode is not None:
        sentences.append("It had a loading of its own on the hazard of an episode's end.")
    if context.first_posterior.custom_model is None:  # a user's own model may have sampled it
        sentences.append("The frailty was integrated out numerically.")
    return " ".join(sentences)


def describe_sites(context: ReportContext) -> str:
    design, labels = context.design, context.labels
    if design.spec.site is None:
        return ""
    events = [labels.format_hazard_event(hazard.event) for hazard in design.hazards if hazard.spec.site]
    correlated = ", correlated across these hazards" if len(events) > 1 else ""
    return (
        f"Each level of {labels.format_column(design.spec.site)} had a normal random effect on the log hazard of "
        f"{join_items(events, 'and of')}{correlated}."
    )


def describe_offsets(context: ReportContext) -> str:
    design = context.design
    if design.offsets is None:
        return ""
    events = [
        context.labels.format_hazard_event(design.hazards[hazard_index].event)
        for hazard_index in design.offsets.hazards
    ]
    is_evaluated = any(
        context.first_posterior.has_offset_of(context.request.exposure, hazard) for hazard in design.hazards
    )
    treatment = "evaluated under each exposure" if is_evaluated else "kept as it was"
    return (
        f"The log hazard of {join_items(events, 'and of')} also had a term of our own for each subject, "
        f"which the effects {treatment}. [Author: describe that term.]"
    )


def describe_covariates(context: ReportContext, hazard: Hazard) -> str:
    """Return a clause on what a hazard depends on. It names any interactions and transformations."""
    labels = context.labels
    hazard_spec = hazard.spec
    columns = context.design.list_source_columns(hazard)
    column_labels = [labels.format_column(name) for name in columns]
    text = f"depended on {join_items(column_labels)}" if columns else "had no covariates"
    if derived_terms := list_derived_terms(context, hazard):
        text += f", with {join_items(derived_terms)}"
    if hazard_spec.strata:
        text += f", with a baseline for each level of {labels.format_column(hazard_spec.strata)}"
    if hazard_spec.by_period:
        change_times = join_items([labels.format_time(time) for time in hazard_spec.periods])
        text += f", with coefficients of {hazard_spec.by_period} that changed at {change_times}"
    return text


def describe_history_term(context: ReportContext, term: HistoryTerm) -> str:
    labels = context.labels
    noun = (
        labels.recurrence if term.source is None else labels.data_labels.events.get(term.source, f"{term.source} event")
    )
    is_duration = term.kind.is_window or term.kind.divides_by_time
    constant = labels.format_duration(term.constant) if is_duration else f"{term.constant:g}"
    template = _CURVE_DESCRIPTIONS.get(str(term.curve), term.kind.description)
    text = template.format(recurrence=noun, recurrences=pluralize_noun(noun), constant=constant)
    return f"{text} times {labels.format_column(term.multiplier)}" if term.multiplier else text
