"""The report's Methods section, and its sentences about the analysis.

Each `describe_` function returns an empty string if its topic does not apply, and `PARAGRAPHS` orders them. One that
cites a work returns a `CitedText`, which adds that work to the reference list.
"""

from collections.abc import Callable, Iterator
from importlib.metadata import version

from gapmed_bayes.data.follow_up import (
    BEFORE_ENTRY,
    ENTERED_IN_EPISODE,
    MERGED_IN_FOLLOW_UP,
    MISSING_COVARIATES,
    OTHER_EVENTS,
)
from gapmed_bayes.data.layouts.rows import ENTRY_TIME, PRIOR_RECURRENCES
from gapmed_bayes.diagnostics.comparison import describe_acute_period
from gapmed_bayes.inference.posterior import SPLIT_HMC, ConvergenceDiagnostics
from gapmed_bayes.model.labels import join_items
from gapmed_bayes.reporting import narrative
from gapmed_bayes.reporting.report import model_sentences, process_sentences
from gapmed_bayes.reporting.report.document import Heading, Items, Paragraph, ReportBlock, ReportContext
from gapmed_bayes.reporting.report.references import CitedText, Reference
from gapmed_bayes.simulation.processes import DURATION_NAME, ENTRY_EPISODE, ONSET_NAME

_SAMPLERS = {
    "NUTS": ("the No-U-Turn sampler", Reference.NUTS),
    "split HMC": ("split Hamiltonian Monte Carlo", Reference.SPLIT_HMC),
}
_TIES = {
    "recurrence_first": "was taken to have come just before it",
    "separate": "was counted, but did not enter the hazard of {death}",
    "terminal_only": "was left out",
}
_EPISODE_PARTS = {
    ONSET_NAME: "the episodes' onset",
    DURATION_NAME: "their duration",
    ENTRY_EPISODE: "the duration of an episode under way at entry",
}
_DECOMPOSITIONS = {
    "pure_direct": "the pure natural direct effect and the total natural indirect effect",
    "total_direct": "the total natural direct effect and the pure natural indirect effect",
    "average": "natural direct and indirect effects, each averaged over its pure and total forms",
}


def describe_missing_data(context: ReportContext) -> str:
    sentences = [
        f"The analysis excluded {context.labels.relabel_death(exclusion)}." for exclusion in context.data.exclusions
    ]
    if context.data.imputed:
        sentences.append(_describe_imputation(context))
    if len(context.posteriors) > 1:
        sentences.append(f"We fitted each of {len(context.posteriors)} imputed data sets, and pooled their draws.")
    return " ".join(sentences)


def _describe_imputation(context: ReportContext) -> str:
    data, labels = context.data, context.labels
    columns = [
        f"{labels.format_column(name)} in {is_imputed.sum():,} of {len(data):,} subjects ({is_imputed.mean():.1%})"
        for name, is_imputed in data.imputed.items()
    ]
    markers = ", each marker's value at entry and mean change" if data.markers else ""
    return (
        f"Values were missing for {join_items(columns)}. Assuming that they were missing at random, we imputed them by "
        "chained equations with predictive mean matching. The imputation models included the exposure, the other "
        f"covariates{markers}, each hazard's number of events and Nelson-Aalen estimate at the subject's exit, and "
        "products of those outcomes with each other and with the exposure."
    )


def describe_preprocessing(context: ReportContext) -> str:
    """Describe the choices made in reading the data that can affect the results."""
    data, labels = context.data, context.labels
    sentences = []
    if other_count := data.get_note_count(OTHER_EVENTS):
        sentences.append(
            f"We did not count the other events in the records ({other_count:,} in all) as {labels.recurrences}."
        )
    if merged_count := data.get_note_count(MERGED_IN_FOLLOW_UP):
        same_type = " of one type" if len(data.types) > 1 else ""
        sentences.append(
            f"We counted a subject's simultaneous {labels.recurrences}{same_type} as one, which removed "
            f"{merged_count:,} from follow-up."
        )
    if prior_count := data.get_note_count(BEFORE_ENTRY):
        sentences.append(f"We did not count {labels.recurrences} that began before entry ({prior_count:,} in all).")
    if index := data.adjustments.get("index_event"):
        sentences.append(
            f"We did not count {index.event_count:,} index events {index.timing}, which brought subjects in."
        )
    if ties := data.adjustments.get("ties"):
        timing, rule = labels.relabel_death(ties.timing), _TIES[str(data.ties)].format(death=labels.death)
        sentences.append(f"Any {labels.recurrence} {timing} ({ties.event_count:,} in all) {rule}.")
    if censored := data.adjustments.get("deaths_at_end"):
        sentences.append(f"We censored {censored.event_count:,} subjects whose terminal code marked the study's end.")
    if sentences and MISSING_COVARIATES in data.notes:
        sentences.append("We counted these before leaving out the subjects with missing covariates.")
    if ENTERED_IN_EPISODE in data.covariates.columns:
        sentences.append(f"An episode that was under way at entry did not count among the {labels.recurrences}.")
    return " ".join(sentences)


def describe_prior_recurrences(context: ReportContext) -> str:
    """State which hazards adjust for the number of recurrences before entry, if there were any."""
    design, labels = context.design, context.labels
    if not context.data.get_note_count(BEFORE_ENTRY):
        return ""
    events = [
        labels.format_hazard_event(hazard.event)
        for hazard in design.hazards
        if PRIOR_RECURRENCES in map(str.casefold, [*design.list_source_columns(hazard), hazard.spec.strata or ""])
    ]
    count = f"A subject's number of {labels.recurrences} before entry"
    if not events:
        return f"{count} was not a covariate in any hazard."
    return f"{count} was adjusted for in the hazard of {join_items(events, 'and of')}."


def describe_late_entry(context: ReportContext) -> str:
    covariates = context.data.covariates.constant
    if ENTRY_TIME not in covariates or not covariates[ENTRY_TIME].any():
        return ""
    return (
        "Time was measured from each subject's own entry, so the effects apply to subjects who were "
        f"{context.labels.alive} at entry."
    )


def describe_weights(context: ReportContext) -> str | CitedText:
    if context.data.weights is None:
        return ""
    text = (
        "Subjects' weights multiplied their log-likelihoods, and the draws were rescaled to the sandwich covariance, "
        f"after {Reference.SURVEY_WEIGHTS.citation}. They estimate the scores' variance from replicate weights of the "
        "survey design. We summed the subjects' squared weighted scores at the posterior mode and added the prior's "
        "precision, which takes subjects as independent and the weights as known: it ignores sampling strata and "
        "clusters. Effects were averaged with the same weights."
    )
    return CitedText(text, (Reference.SURVEY_WEIGHTS,))


def describe_priors(context: ReportContext) -> str:
    if context.first_posterior.options.method == "ml":
        return ""
    if context.first_posterior.custom_model is not None:
        return "Priors are given in a table, except for any that we set in our own PyMC model."
    user_priors = list(context.first_posterior.model.user_spec.priors)
    exceptions = f", except for those that we chose for {join_items(user_priors)}" if user_priors else ""
    return (
        f"Priors were the software's defaults, which are scaled to the data{exceptions}; "
        "the table of priors lists them all."
    )


def describe_computation(context: ReportContext) -> str | CitedText:
    options, diagnostics = context.first_posterior.options, context.first_posterior.diagnostics
    chains, draws, _ = context.first_posterior.parameter_vectors.shape
    if context.first_posterior.custom_model is not None:
        return (
            f"We placed this likelihood in a PyMC model of our own, and took {chains * draws:,} posterior draws. "
            "[Author: describe that model's further terms and priors, and its sampler.]"
        )
    scope = " for each imputed data set" if len(context.posteriors) > 1 else ""
    if options.method == "ml":
        return (
            f"We maximised the likelihood{scope}, and took intervals from {chains * draws:,} draws of the estimates' "
            "normal approximation."
        )
    if options.method == "laplace":
        resampled = ", resampled by importance" if diagnostics.resampled_ess is not None else ""
        approximation = f"a normal (Laplace) approximation to the posterior{resampled}"
        return f"We took {chains * draws:,} draws{scope} from {approximation}."
    references = dict(_SAMPLERS[convergence.sampler] for convergence in _list_convergence(context))
    samplers = join_items([f"{sampler} ({reference.citation})" for sampler, reference in references.items()], "or")
    run = f"{chains} {'chain' if chains == 1 else 'chains'} of {draws:,} draws{scope}"
    thinning_intervals = [each.rounds for each in _list_convergence(context) if each.sampler == SPLIT_HMC]
    if max(thinning_intervals, default=1) > 1:
        run += f", thinned from runs up to {max(thinning_intervals)} times as long"
    return CitedText(f"We sampled the posterior with {samplers}, in {run}.", tuple(references.values()))


def _list_convergence(context: ReportContext) -> list[ConvergenceDiagnostics]:
    return [each.diagnostics.convergence for each in context.posteriors if each.diagnostics.convergence]


def describe_convergence(context: ReportContext) -> str:
    all_diagnostics = _list_convergence(context)
    if not all_diagnostics:
        return ""
    max_rhat = max(diagnostics.rhat for diagnostics in all_diagnostics)
    min_ess = min(min(diagnostics.bulk_ess, diagnostics.tail_ess) for diagnostics in all_diagnostics)
    nuts_diagnostics = [diagnostics for diagnostics in all_diagnostics if diagnostics.sampler != SPLIT_HMC]
    pooled = (nuts_diagnostics or all_diagnostics)[0].replace(
        divergences=sum(diagnostics.divergences for diagnostics in all_diagnostics)
    )
    return (
        f"The largest R-hat was {max_rhat:.3f}, the smallest effective sample size was {min_ess:,.0f}, and "
        f"{pooled.describe_divergences()}."
    )


def describe_effect_estimation(context: ReportContext) -> CitedText:
    request, labels = context.request, context.labels
    measure = _lowercase_first_letter(labels.format_measure(request.scale))
    estimand = narrative.describe_estimand(request, labels) + ("," if labels.prevented else "")
    text = (
        f"We decomposed the total effect of {estimand} into "
        f"{_DECOMPOSITIONS[request.decomposition]} "
        f"through {labels.mediators}, each as a {measure}. For each draw of the parameters, "
        f"we simulated paths of {labels.mediators} under one exposure, computed {labels.survival} along them under "
        "the same or the other, and averaged over subjects. The estimand is stated in the attributes of ICH E9(R1) "
        f"({Reference.ESTIMANDS.citation})."
    )
    return CitedText(text, (Reference.ESTIMANDS,))


def describe_other_effects(context: ReportContext) -> str:
    main, labels, others = context.request, context.labels, []
    for request in (effects.request for effects in context.other_effects):
        if request.comparison != main.comparison:
            others.append(f"for {narrative.format_comparison(request, labels)}")
        others += [
            f"by {labels.format_column(name)}" for name in request.subset or () if name not in (main.subset or ())
        ]
        if request.scale != main.scale:
            others.append(f"as a {_lowercase_first_letter(labels.format_measure(request.scale))}")
    return (
        f"From the same fit we also estimated the effects {join_items(list(dict.fromkeys(others)))}." if others else ""
    )


def _lowercase_first_letter(text: str) -> str:
    return text[0].lower() + text[1:]


def describe_nie_components(context: ReportContext) -> str:
    if "NIE_via" not in context.effects.draws:
        return ""
    if context.design.markers:
        vias = context.effects.draws.via.values.tolist()
        parts = {} if context.design.episode is None else _EPISODE_PARTS
        processes = [parts.get(via, context.labels.format_via(via)) for via in vias]
        return (
            f"We split the indirect effect between {join_items(processes)} by Shapley values: each share is the effect "
            "of changing the exposure of that process alone, averaged over the orders in which they can be changed."
        )
    components = "the event types" if context.design.episode is None else "the episodes' onset and their duration"
    if ENTRY_EPISODE in context.effects.draws.via:
        components = "the episodes' onset, their duration, and the duration of an episode under way at entry,"
    return f"We split the indirect effect between {components} by Shapley values."


def describe_covariate_paths(context: ReportContext) -> str:
    if not context.first_posterior.covariate_intervals.varying_columns:
        return ""
    if context.request.paths is not None:
        return "Time-varying covariates followed paths that we supplied."
    if context.request.carry_forward:
        return "Time-varying covariates kept their last value beyond a subject's exit."
    return ""


def describe_summaries(context: ReportContext) -> str:
    interval = narrative.format_interval_name(context.effects)
    if not narrative.has_posterior(context.effects):
        return f"We report the effects at the maximum, with equal-tailed {interval}s."
    mean = "geometric means" if context.request.scale == "risk_ratio" else "means"
    probability = f"the posterior probability of {narrative.get_direction_noun(context.effects, context.labels)}"
    return f"We report posterior {mean}, equal-tailed {interval}s, and {probability}."


def describe_lasting_part(context: ReportContext) -> str:
    if not narrative.has_distinct_lasting_part(context.effects, context.design):
        return ""
    labels = context.labels
    return (
        f"An acute decline could cause both events. We therefore also estimated the lasting part of the indirect "
        f"effect, by assuming that any transient change in the hazard of {labels.death} "
        f"{describe_acute_period(context.design, labels)} would have occurred regardless."
    )


def describe_refits(context: ReportContext) -> str:
    return narrative.join_sentences(*(refit.method for refit in context.refits))


def describe_sensitivity(context: ReportContext) -> str:
    variants = {
        "confounding": "the frailty's loading held at set values",
        "frailty": "other distributions of the frailty",
        "mediator": "other forms of the mediator",
        "cuts": "other numbers of baseline pieces",
    }
    requested = {result.to for result in context.sensitivities}
    refits = [variant for assumption, variant in variants.items() if assumption in requested]
    sentences = []
    if "acute" in requested:
        sentences.append("We varied the lag within which a rise in the hazard is attributed to an acute decline.")
    if refits:
        sentences.append(f"In sensitivity analyses we refitted the model with {join_items(refits)}.")
    return " ".join(sentences)


def describe_checks(context: ReportContext) -> str:
    completed = [check_result for check_result in context.check_results if check_result.verdict != "skipped"]
    failed = [check_result.title for check_result in completed if check_result.failed]
    has_predictive_checks = any(check_result.name.startswith("predicted") for check_result in completed)
    including = ", including comparisons with data simulated from the fit" if has_predictive_checks else ""
    outcome = f"these failed: {join_items(failed)}" if failed else "none failed"
    if crashed := [check_result.title for check_result in context.check_results if check_result.crashed]:
        outcome += f", and these could not run: {join_items(crashed)}"
    return f"We ran {len(completed)} checks of the computation and the model{including}; {outcome}."


def describe_software(context: ReportContext) -> CitedText:
    text = (
        f"We used gapmed-bayes {version('gapmed-bayes')} for Python. The report is cross-referenced to the topics of "
        f"the AGReMA guideline ({Reference.AGREMA.citation})."
    )
    return CitedText(text, (Reference.AGREMA,))


PARAGRAPHS: list[list[Callable[[ReportContext], str | CitedText]]] = [
    [
        model_sentences.describe_joint_model,
        model_sentences.describe_recurrent_hazards,
        model_sentences.describe_episodes,
        model_sentences.describe_terminal_hazards,
        model_sentences.describe_learned_curves,
        model_sentences.describe_time_varying_terms,
        model_sentences.describe_baselines,
        model_sentences.describe_frailty,
        model_sentences.describe_sites,
        model_sentences.describe_offsets,
    ],
    [process_sentences.describe_markers, process_sentences.describe_prevented_hazards],
    [
        describe_missing_data,
        describe_preprocessing,
        describe_prior_recurrences,
        describe_late_entry,
        describe_weights,
        describe_priors,
        process_sentences.describe_marker_priors,
        describe_computation,
        describe_convergence,
    ],
    [
        describe_effect_estimation,
        process_sentences.describe_visit_schedule,
        process_sentences.describe_hypothetical_strategy,
        describe_other_effects,
        describe_nie_components,
        describe_covariate_paths,
        describe_summaries,
    ],
    [describe_refits, describe_lasting_part, describe_sensitivity, describe_checks, describe_software],
]


def build_methods_section(context: ReportContext) -> Iterator[ReportBlock]:
    cited: set[Reference] = set()
    for functions in PARAGRAPHS:
        descriptions = [describe(context) for describe in functions]
        sentences = [CitedText(each) if isinstance(each, str) else each for each in descriptions if each]
        cited.update(reference for sentence in sentences for reference in sentence.references)
        if sentences:
            yield Paragraph(" ".join(sentence.text for sentence in sentences))
    yield Heading("References")
    yield Items([reference.entry for reference in Reference if reference in cited])
