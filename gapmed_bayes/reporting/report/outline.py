"""A report's outline, with its estimand section and its AGReMA checklist."""

from collections.abc import Iterator
from functools import partial

import pandas as pd

from gapmed_bayes.data.follow_up import DROPOUT
from gapmed_bayes.model.labels import capitalize_text, join_items
from gapmed_bayes.reporting import narrative, plots
from gapmed_bayes.reporting.report import document, methods, model, process_blocks, process_sentences, results
from gapmed_bayes.reporting.report.document import (
    Document,
    Heading,
    Items,
    Paragraph,
    ReportBlock,
    ReportContext,
    Section,
    Table,
    number_captions,
)
from gapmed_bayes.reporting.report.references import Reference

_WHOLE_ITEM = "The whole item."
_SENSITIVITY_ITEMS = _SENSITIVITY_METHODS, _SENSITIVITY_RESULTS = (
    "The methods of the sensitivity analyses",
    "The results of the sensitivity analyses",
)
# Each AGReMA item: its description, the sections that answer it, and what only the author can add.
_GUIDELINE_ITEMS: list[tuple[str, list[str], str]] = [
    ("A title that names the mediation analysis", [], _WHOLE_ITEM),
    ("An abstract", [document.RESULTS_TITLE], "The abstract itself."),
    ("Why this mediator is worth studying", [], _WHOLE_ITEM),
    ("The question, and whether it was primary", [document.ESTIMAND_TITLE], "Its rank among the study's aims."),
    ("Any protocol or registration", [], _WHOLE_ITEM),
    ("The study's design and the data's source", [], _WHOLE_ITEM),
    ("Who was eligible, and where", [], _WHOLE_ITEM),
    ("How the sample size was chosen", [], _WHOLE_ITEM),
    ("Which effects are estimated", [document.ESTIMAND_TITLE], ""),
    ("A diagram of the causal model", [document.ESTIMAND_TITLE], ""),
    ("The causal assumptions", [document.ESTIMAND_TITLE], "Why it is plausible here."),
    ("How and when each variable was measured", [], _WHOLE_ITEM),
    ("The level at which each was measured", [document.METHODS_TITLE], "Any clustering in the design."),
    (
        "The statistical methods",
        [document.METHODS_TITLE, document.MODEL_TITLE],
        "How covariates were chosen, and any imputation.",
    ),
    (_SENSITIVITY_METHODS, [document.METHODS_TITLE], "Which were planned."),
    ("Ethical approval and consent", [], _WHOLE_ITEM),
    (
        "The number of subjects and their baseline characteristics",
        [document.DATA_TITLE],
        "Those screened, excluded or lost.",
    ),
    ("Estimates with their uncertainty", [document.RESULTS_TITLE, document.MODEL_TITLE], ""),
    (_SENSITIVITY_RESULTS, [document.SENSITIVITY_TITLE], ""),
    ("Limitations", [document.CHECKS_TITLE, document.ESTIMAND_TITLE], "Their discussion."),
    ("What the effects mean, in context", [], _WHOLE_ITEM),
    ("What follows for practice and research", [], _WHOLE_ITEM),
    ("Funding, and the funders' role", [], _WHOLE_ITEM),
    ("Conflicts of interest", [], _WHOLE_ITEM),
    ("Access to the data and the code", [document.VERSIONS_TITLE], "Where they are available."),
]

# The pairs of counterfactual exposure assignments that the NDE and the NIE compare.
_DECOMPOSITION_DESCRIPTIONS = {
    "pure_direct": "The NDE compares S[0,1] with S[0,0], and the NIE compares S[1,1] with S[0,1].",
    "total_direct": "The NDE compares S[1,1] with S[1,0], and the NIE compares S[1,0] with S[0,0].",
    "average": "The NDE and the NIE each average the two decompositions, through S[0,1] and through S[1,0].",
}


def build_estimand_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the table of the estimand's attributes, the causal diagram and the assumptions."""
    labels, request = context.labels, context.request
    comparison = narrative.format_comparison(request, labels)
    origin = "assigned" if context.randomised else "recorded"
    attributes = {
        "Treatment" if context.randomised else "Exposure": f"{capitalize_text(comparison)}, as {origin} at entry.",
        "Population": _describe_population(context),
        "Variable (endpoint)": _describe_endpoint(context),
        "Intercurrent events": _describe_intercurrent_events(context),
        "Population-level summary": _describe_summary_measure(context),
    }
    cells = pd.DataFrame({"Attribute": list(attributes), "In this analysis": list(attributes.values())})
    yield Table("The estimand, in the five attributes of ICH E9(R1).", cells)
    if labels.has_other_processes:
        yield process_blocks.build_strategy_table(context)

    draw = partial(plots.plot_causal_diagram, context.design, request.exposure, context.randomised, labels)
    caption = f"{labels.append_hypothetical_clause('The assumed causal model')}."
    if set(context.design.columns) == {request.exposure}:
        caption += " The model has no covariates."
    yield context.make_illustration("diagram", caption, draw)
    yield Heading("Assumptions for a causal interpretation")
    yield Items(_list_assumptions(context), numbered=True)
    if limits := process_sentences.list_limits(context):
        yield Heading("Limitations")
        yield Items(limits)
    yield Heading(f"{capitalize_text(labels.mediators)} after a counterfactual {labels.death}")
    marker_note = "A marker likewise continues under the model of its observed values." if labels.markers else ""
    definition = (
        f"A subject may stay {labels.alive} longer under one exposure than under the other. The decomposition "
        f"therefore needs the {labels.recurrences} that they would have had after the earlier {labels.death}. These "
        f"are assumed to continue with the hazard of subjects who are still at risk and have the same covariates, "
        f"frailty and history. A path of {labels.recurrences} is simulated without stopping at {labels.death}, and "
        f"{labels.survival} is computed along it. Such an event matters only under the exposure that would have kept "
        "the subject at risk. None can be observed, so this is part of the estimand's definition, and is untestable."
    )
    yield Paragraph(narrative.join_sentences(definition, marker_note))


def _describe_population(context: ReportContext) -> str:
    qualifiers = narrative.describe_population(context.request, context.labels)
    fitted = f"the {len(context.data):,} subjects analysed"
    if context.request.population is not None:
        return f"Subjects like those {', '.join(qualifiers)}, under a model fitted to {fitted}."
    weighted = "" if context.data.weights is None else ", with their weights"
    if qualifiers:
        return f"Of {fitted}{weighted}: those {', '.join(qualifiers)}."
    return f"Subjects with the covariates of {fitted}{weighted}."


def _describe_endpoint(context: ReportContext) -> str:
    labels, last_time = context.labels, context.effects.draws.time.values[-1]
    endpoints = {
        "time_out_of_episode": f"Time {labels.alive} and out of episodes",
        "cumulative_incidence": f"Time to {labels.death}" + (" and its cause" if context.effects.competing else ""),
    }
    endpoint = endpoints.get(context.request.scale, f"Time to {labels.death}")
    return f"{endpoint}, from entry up to {labels.format_time(last_time)}."


def _describe_intercurrent_events(context: ReportContext) -> str:
    labels = context.labels
    text = (
        f"{capitalize_text(labels.mediators)} are the mediator{'s' if labels.markers else ''}. "
        "The total effect lets them happen as they would under each exposure (a treatment policy strategy). "
        "The direct and indirect effects set them to what they would have been under the other exposure "
        "(a hypothetical strategy). "
    )
    if labels.prevented:
        text += f"All effects are those {labels.hypothetical_clause} (a hypothetical strategy). Other events "
    else:
        text += "Other events after entry "
    text += "are not in the model, so follow-up after them counts as it was recorded."
    if "cause" in context.effects.draws.dims:
        text += " The competing events are not eliminated: each precludes the others."
    return text


def _describe_summary_measure(context: ReportContext) -> str:
    request = context.request
    return (
        f"{context.labels.format_measure(request.scale)}, averaged over covariates and frailty. "
        f"The total effect compares S[1,1] with S[0,0]. {_DECOMPOSITION_DESCRIPTIONS[request.decomposition]}"
    )


def _list_assumptions(context: ReportContext) -> list[str]:
    labels = context.labels
    both_events, has_frailty = f"{labels.recurrences} and {labels.death}", context.design.spec.frailty != "none"
    confounders = ["the exposure", "the covariates", *(f"earlier values of {each}" for each in labels.marker_labels)]
    confounders += [f"any earlier {each}" for each in labels.intercurrent_labels]
    adjustment_set = join_items(confounders + ["a frailty that is constant over time"] * has_frailty)
    censoring = (
        "Censoring" if context.design.dropout is None else f"Censoring other than {labels.format_event(DROPOUT)}"
    )
    assumptions = [
        "The exposure is unconfounded. It was randomised, which ensures this."
        if context.randomised
        else "The exposure is unconfounded given the covariates. The data cannot verify this.",
        f"{capitalize_text(both_events)} are unconfounded given {adjustment_set}. "
        "Randomisation does not ensure this. A constant frailty "
        f"cannot adjust for an acute decline that causes both events in quick succession: the model attributes that "
        f"{labels.death} to the {labels.recurrence}. The lasting part of the NIE, where it is given, excludes those.",
        f"Cross-world independence: given the {'covariates and the frailty' if has_frailty else 'covariates'}, "
        f"a subject's {labels.mediators} under one exposure are independent of their time to {labels.death} under "
        f"the other, for any fixed path of {labels.mediators}. It fails if the exposure affects a common cause of "
        "both, and no trial can test it. Alternatively, Niu, Zheng and Liu (2026) interpret the exposure as two "
        "separable components, "
        f"of which one acts only on {labels.mediators}{',' if labels.markers else ''} and the other only on the "
        f"hazard of {labels.death}. "
        "The same numbers are then the effects of those components, which a trial could assign separately.",
        *process_sentences.list_assumptions(context),
        f"{censoring} is independent given the covariates.",
    ]
    if has_frailty:
        assumptions.append("The frailty is independent of the exposure and the covariates.")
    if context.first_posterior.covariate_intervals.varying_columns:
        assumptions.append(f"Neither the exposure nor the {labels.mediators} affect a time-varying covariate.")
    return [
        *assumptions,
        "Each level of the exposure is well defined (consistency), and possible for every subject (positivity). One "
        "subject's exposure does not affect another's outcomes (no interference).",
        "The hazard models are correctly specified. The checks test parts of this, and none of the points above.",
    ]


def build_guideline_section(context: ReportContext) -> Iterator[ReportBlock]:
    rows = []
    for description, sections, author_task in _GUIDELINE_ITEMS:
        if description in _SENSITIVITY_ITEMS and not context.sensitivities:
            author_task = "No further sensitivity analysis is included. Run those that apply."
        rows.append((description, "; ".join(sections), author_task))
    cells = pd.DataFrame(rows, columns=["Topic", "Answered in", "Left to the author"])
    note = "The topics are paraphrased. Take the items' numbers and wording from the guideline's own checklist."
    yield Table(f"Reporting topics, after the AGReMA guideline ({Reference.AGREMA.citation}).", cells, note)


_SECTION_BUILDERS = {
    document.RESULTS_TITLE: results.build_results_section,
    document.SENSITIVITY_TITLE: results.build_sensitivity_section,
    document.DATA_TITLE: results.build_data_section,
    document.CHECKS_TITLE: results.build_checks_section,
    document.OTHER_EFFECTS_TITLE: results.build_other_effects_section,
    document.ESTIMAND_TITLE: build_estimand_section,
    document.METHODS_TITLE: methods.build_methods_section,
    document.MODEL_TITLE: model.build_model_section,
    document.SENSITIVITY_DETAILS_TITLE: results.build_sensitivity_details_section,
    document.GUIDELINE_TITLE: build_guideline_section,
    document.VERSIONS_TITLE: model.build_versions_section,
}
# Every other section is the same with and without the sensitivity analyses.
_SECTIONS_WITH_SENSITIVITIES = (
    document.SENSITIVITY_TITLE,
    document.METHODS_TITLE,
    document.SENSITIVITY_DETAILS_TITLE,
    document.GUIDELINE_TITLE,
)


def build_document(context: ReportContext) -> Document:
    """Build the report's document, omitting empty sections."""
    for title, build_section in _SECTION_BUILDERS.items():
        if title in _SECTIONS_WITH_SENSITIVITIES or title not in context.sections:
            context.sections[title] = Section(title, list(build_section(context)))
    return Document(context.title, number_captions(each for each in context.sections.values() if each.blocks))


def build_supplement(context: ReportContext) -> Document:
    """Build the supplement's document, which has the plots of the checks that did not fail."""
    section = Section(document.CHECK_PLOTS_TITLE, list(results.build_check_plots_section(context)))
    return Document(f"Supplement: {context.title}", number_captions([section], prefix="S"))
