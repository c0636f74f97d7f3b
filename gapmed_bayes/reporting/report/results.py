"""The report's sections on the effects, their sensitivity, the data and the checks."""

import re
from collections.abc import Iterator
from functools import partial

import pandas as pd

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.formatting import SCALES, format_significant
from gapmed_bayes.data.follow_up import NO_RECURRENCE
from gapmed_bayes.diagnostics.results import (
    CheckResult,
    call_capturing_error,
    get_next_step,
    list_failures,
    remove_subject_ids,
)
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.summaries import get_loading_draws, mark_request_subset
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, join_items, substitute_labels
from gapmed_bayes.model_free.total_effect import describe_other_estimand, estimate_total_effect
from gapmed_bayes.reporting import arms, narrative, plots, refit_tables
from gapmed_bayes.reporting.report import process_blocks
from gapmed_bayes.reporting.report.document import (
    Heading,
    Illustration,
    Items,
    Paragraph,
    ReportBlock,
    ReportContext,
    Table,
)
from gapmed_bayes.reporting.tables import (
    ASSUMPTION_LABELS,
    compute_contrasts,
    describe_shared_attributes,
    describe_simulation_error,
    find_last_shared_time,
    format_contrast_table,
    format_effect_rows,
    format_effect_table,
    format_intervals,
    format_proportion_mediated,
    format_sensitivity_heading,
    format_sensitivity_table,
    format_survival_table,
    get_first_variant,
    is_same_estimand,
    label_effects,
    list_interaction_warnings,
)

# When these checks pass, their plots add no information to their text.
_PLOTTED_ONLY_IF_FAILED = (
    *("sampling", "integral", "modes"),
    *("events in every level", "spike after a recurrence", "overlap", "weights"),
)


def build_results_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the interpretation of the main effects, any warnings, and the effects' tables and figures."""
    effects, labels = context.effects, context.labels
    comparisons = [refit_tables.describe_refit(refit, effects, labels) for refit in context.refits]
    for paragraph in narrative.describe_effects(effects, labels, context.design, context.lasting, comparisons):
        yield Paragraph(paragraph, "answer")
    if warnings := _list_warnings(context):
        yield Items(warnings, heading="Warnings", tone="warning")
    if notes := [_format_observation(each, labels) for each in context.check_results if each.verdict == "note"]:
        yield Items(notes, heading="Findings to report", tone="finding")

    times = effects.draws.time.values
    failed = narrative.format_failed_checks(context.check_results)
    yield context.make_illustration(
        "effects",
        f"The natural direct effect (NDE) changes the exposure, but leaves {labels.mediators} as they would have "
        f"been. The natural indirect effect (NIE) changes only the {labels.mediators}. Together they form the total "
        "effect (TE). Dots mark the times in the table.",
        partial(plots.plot_effects, context.curves, times, labels, "pointwise", None, failed),
    )
    caption, method = narrative.format_table_heading(effects, labels).rsplit("\n", 1)
    yield Table(caption, format_effect_table(effects, labels), f"{method} {describe_simulation_error(effects, labels)}")
    if refitted := refit_tables.select_distinct_refits(context.refits, effects):
        caption = f"The main analysis beside its refits. {refit_tables.format_refit_heading(effects, labels)}"
        cells = refit_tables.format_refit_table(effects, refitted, labels)
        yield Table(caption, cells, f"{narrative.describe_estimates(effects)}.")
    yield _compare_total_effects(context)
    yield _build_proportion_mediated_table(context)
    yield context.make_illustration(
        "survival",
        _format_survival_caption(context),
        partial(plots.plot_survival, context.curves, context.data, labels),
    )
    caption = labels.append_hypothetical_clause(f"{capitalize_text(labels.survival)} under each pair of exposures")
    caption += f", in percent, with {narrative.format_interval_name(effects)}s."
    yield Table(caption, format_survival_table(effects, labels))
    yield from process_blocks.build_marker_illustration(context)


def build_sensitivity_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the overview of the main effects' sensitivity. Analyses of other effects appear only in the details."""
    labels, request = context.labels, context.request
    results = [each for each in context.sensitivities if is_same_estimand(get_first_variant(each).request, request)]
    lasting = context.lasting if narrative.has_distinct_lasting_part(context.effects, context.design) else None
    refitted = refit_tables.select_distinct_refits(context.refits, context.effects)
    if context.has_pending_analyses:
        yield Paragraph("The sensitivity analyses had not finished when this report was written.", "note")
        return
    if results or refitted or lasting is not None:
        hollow_note = " Any hollow points are variants that the data reject, or whose fit failed its sampling check."
        yield context.make_illustration(
            "sensitivity",
            f"The effect through {labels.mediators} under other assumptions.{hollow_note if results else ''}",
            partial(plots.plot_sensitivity_overview, context.effects, refitted, lasting, results, labels),
            key=tuple(results),
        )
    if results:
        topics = [capitalize_text(ASSUMPTION_LABELS[result.to].removeprefix("an ")) for result in results]
        yield Items(
            [f"{topic}. {remove_subject_ids(result.sentence)}" for topic, result in zip(topics, results, strict=True)]
        )
    covered = {result.to for result in results} | ({"acute"} if lasting is not None else set())
    covered |= set() if context.design.dropout else {"dropout"}
    if missing := [topic for assumption, topic in ASSUMPTION_LABELS.items() if assumption not in covered]:
        yield Paragraph(f"No full sensitivity analysis was run for {join_items(missing, 'or')}.", "note")


def build_data_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the descriptive tables of the data, and the subjects' timelines if they were requested."""
    data, labels, exposure = context.data, context.labels, context.request.exposure
    if data.about:
        yield Paragraph(data.about)
    notes = ["Covariates are at entry.", *map(labels.relabel_death, data.exclusion_notes)]
    if data.weights is not None:
        notes.append(arms.WEIGHTING_NOTE)
    if data.imputed:
        notes += ["This table has the observed values.", *data.imputation_notes]
        notes.append(f"The predictive checks use the first of {len(context.posteriors)} imputed data sets.")
    elif len(context.posteriors) > 1:
        notes.append(
            f"This table and the predictive checks use the first of {len(context.posteriors)} imputed data sets."
        )
    table = arms.format_arm_table(data, exposure, context.summary_columns)
    yield Table(f"Subjects, events and covariates, by {labels.format_column(exposure)}.", table, " ".join(notes))
    if context.show_timelines:
        yield context.make_illustration("events", "Subjects' follow-up.", partial(plots.plot_follow_up, data))
    counts = arms.summarize_data(data).value
    values = [f"{value:,}" if isinstance(value, int) else format_significant(value) for value in counts]
    quantities = [_format_quantity(name, labels) for name in counts.index]
    yield Table("The data as they were read.", pd.DataFrame({"Quantity": quantities, "Value": values}))


def _format_quantity(name: str, labels: DisplayLabels) -> str:
    """Return a row name of `summarize_data`, such as "recurrences: hf", with the events' labels."""
    name = name.replace(NO_RECURRENCE, f"{NO_RECURRENCE} after entry")
    name = name.replace("median follow-up", f"median time to {labels.death} or censoring")
    quantity, separator, event = name.partition(": ")
    nouns = {"terminal events": labels.deaths, "recurrences": labels.recurrences, "recurrence": labels.recurrence}
    quantity = re.sub("|".join(nouns), lambda regex_match: nouns[regex_match[0]], labels.relabel_death(quantity))
    return capitalize_text(quantity) + separator + labels.format_event(event)


def build_checks_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield a table of all the checks, and then the details of each failure."""
    check_results = list(context.check_results)
    labels = context.labels
    cells = {
        "Check": [capitalize_text(check_result.title) for check_result in check_results],
        "Verdict": [check_result.verdict for check_result in check_results],
        "Finding": [_format_observation_with_advice(check_result, labels) for check_result in check_results],
    }
    yield Table(
        "The checks of the computation and of the model.",
        pd.DataFrame(cells),
        "A note marks weak information in the data, not a misfit. No check can test the causal assumptions.",
        flagged=tuple(row for row, check_result in enumerate(check_results) if check_result.failed),
    )
    for check_result in list_failures(check_results):
        yield Heading(f"Failed: {check_result.title}")
        yield Paragraph(f"{_format_observation(check_result, labels)} {check_result.advice}", "warning")
        if check_result.picture is not None:
            caption = f"{capitalize_text(check_result.title)}: the evidence on which this check failed."
            yield _make_check_illustration(context, "checks", check_result, caption)


def build_check_plots_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the plots of the checks that did not fail, except those in `_PLOTTED_ONLY_IF_FAILED`."""
    plotted = [
        each
        for each in context.check_results
        if each.picture is not None and not each.failed and each.name not in _PLOTTED_ONLY_IF_FAILED
    ]
    for each in plotted:
        caption = f"{capitalize_text(each.title)} ({each.verdict}). {_format_observation(each, context.labels)}"
        yield _make_check_illustration(context, "supplement_checks", each, caption)
    if not plotted:
        yield Paragraph("None of these checks has a plot.")


def _format_observation(check_result: CheckResult, labels: DisplayLabels) -> str:
    """Return a check's observation with display labels and without subject ids."""
    return substitute_labels(remove_subject_ids(check_result.observation), labels)


def _format_observation_with_advice(check_result: CheckResult, labels: DisplayLabels) -> str:
    """Return a check's observation and advice. A failed check's advice is omitted, as it follows the table."""
    return f"{_format_observation(check_result, labels)} {'' if check_result.failed else check_result.advice}".strip()


def _make_check_illustration(
    context: ReportContext, name: str, check_result: CheckResult, caption: str
) -> Illustration:
    draw = partial(plots.plot_check, check_result.title, check_result.picture, context.labels)
    return context.make_illustration(name, caption, draw, key=check_result.name)


def build_other_effects_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the subgroup effects and other comparisons, grouped by scale."""
    if not context.other_effects:
        return
    all_effects = [context.effects, *context.other_effects]
    warnings = [list_interaction_warnings(context.design, effects.request, context.labels) for effects in all_effects]
    warnings += [list(map(context.labels.relabel_death, effects.notes)) for effects in context.other_effects]
    if lines := list(dict.fromkeys(line for group in warnings for line in group)):
        yield Items(lines, tone="warning")
    for scale in dict.fromkeys(effects.request.scale for effects in all_effects):
        same_scale = [effects for effects in all_effects if effects.request.scale == scale]
        if same_scale != [context.effects]:
            yield Heading(context.labels.format_measure(scale))
            yield from _build_scale_blocks(context, same_scale)


def build_sensitivity_details_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield a figure and a table for each sensitivity analysis."""
    labels = context.labels
    for result in context.sensitivities:
        draw = partial(plots.plot_sensitivity, result, get_loading_draws(context.posteriors), labels)
        yield Heading(f"Sensitivity to {ASSUMPTION_LABELS[result.to]}")
        yield context.make_illustration(
            f"sensitivity_{result.to}", remove_subject_ids(result.sentence), draw, key=result
        )
        yield Table(format_sensitivity_heading(result, labels), format_sensitivity_table(result, labels))


def _list_warnings(context: ReportContext) -> list[str]:
    failures = list_failures(context.check_results)
    lines = [f"Failed check, {each.title}: {_format_observation(each, context.labels)}" for each in failures]
    if failures:
        lines.append(f"Next step: {get_next_step(failures)}")
    notes = map(context.labels.relabel_death, context.effects.notes)
    return [*lines, *notes, *list_interaction_warnings(context.design, context.request, context.labels)]


def _compare_total_effects(context: ReportContext) -> ReportBlock:
    """Return the model's total effect beside the model-free one, or the reason why there is none."""
    labels, request = context.labels, context.request
    estimate = partial(estimate_total_effect, context.posteriors, request, context.randomised)
    outcome = call_capturing_error(estimate, errors=(ModelError,))
    if isinstance(outcome, str):
        return Paragraph(f"There is no model-free total effect to compare. {outcome}", "note")
    model_free, method = outcome
    rows = narrative.tabulate_with_probability(context.effects, labels).query("effect == 'TE'").reset_index(drop=True)
    table = format_effect_rows(rows, context.effects, labels).filter(["Cause", labels.append_time_unit("Time")])
    table[f"Model-based ({narrative.format_interval_name(context.effects)})"] = format_intervals(rows, request.scale)
    is_known = model_free.notna().all(axis=1)
    intervals = pd.Series(format_intervals(model_free[is_known], request.scale), model_free.index[is_known])
    table[f"Model-free ({100 * request.level:g}% confidence interval)"] = intervals.reindex(table.index, fill_value="")
    caption = f"The total effect, with and without the model. {labels.format_measure(request.scale)}."
    note = f"The model-free estimate is from {method}. It uses no {labels.recurrences} and no frailty."
    return Table(caption, table, f"{note} {describe_other_estimand(context.first_posterior.data)}".strip())


def _build_proportion_mediated_table(context: ReportContext) -> Table:
    note = "The median of NIE / TE, as a percentage"
    note += ", on the log scale." if SCALES[context.request.scale].is_ratio else "."
    caption = narrative.describe_proportion_mediated(context.labels)
    return Table(caption, format_proportion_mediated(context.effects, context.labels), note)


def _format_survival_caption(context: ReportContext) -> str:
    labels = context.labels
    caption = f"{narrative.describe_counterfactual_curves(labels)} The dashed curves can never be observed."
    has_steps = bool(arms.mark_observed_arms(context.data, context.request))
    if has_steps and labels.prevented:
        strategy = narrative.describe_observed_strategy(labels)
        caption += (
            f" The steps are observed {labels.survival}, which {strategy}, so they need not match the solid curves."
        )
    if has_steps and context.covariates:
        caption += " The curves are standardised to the covariates of all these subjects, and the steps are unadjusted."
    return caption


def _build_scale_blocks(context: ReportContext, same_scale: list[EffectDraws]) -> Iterator[ReportBlock]:
    """Yield the forest plots and tables of effects that share a scale, and of their contrasts."""
    labels, first = context.labels, same_scale[0]
    scale = first.request.scale
    effects_by_name = label_effects(same_scale, labels)
    description = f"{labels.format_measure(scale)}, {describe_shared_attributes(same_scale, labels)}".removesuffix(", ")
    description = labels.append_hypothetical_clause(description)
    time = find_last_shared_time(same_scale)
    if len(same_scale) > 1 and time is not None:
        yield context.make_illustration(
            f"forest_{scale}", f"{description}.", partial(plots.plot_effect_forest, effects_by_name, time, labels)
        )
    tables = {name: format_effect_table(effects, labels) for name, effects in effects_by_name.items()}
    cells = pd.concat(tables, names=["Analysis"]).fillna("").reset_index("Analysis", drop=len(same_scale) == 1)
    note = f"{narrative.describe_estimates(first)}. {_describe_subgroup_sizes(context, same_scale)}".strip()
    yield Table(f"{description}.", cells, note)

    if contrasts := compute_contrasts(same_scale, labels):
        caption = f"Contrasts between the effects. {description}."
        yield context.make_illustration(f"contrasts_{scale}", caption, partial(plots.plot_contrasts, contrasts, labels))
        tables = {name: format_contrast_table(contrast, labels) for name, contrast in contrasts.items()}
        notes = dict.fromkeys(note for contrast in contrasts.values() for note in contrast.notes)
        yield Table(caption, pd.concat(tables, names=["Contrast"]).fillna("").reset_index("Contrast"), " ".join(notes))


def _describe_subgroup_sizes(context: ReportContext, same_scale: list[EffectDraws]) -> str:
    sizes = {}
    for request in (effects.request for effects in same_scale):
        if request.subset and request.population is None:
            groups = [context.labels.format_group(column, *levels) for column, levels in request.subset.items()]
            sizes[join_items(groups)] = mark_request_subset(context.data, request).sum()
    return f"Subjects: {'; '.join(f'{count:,} with {name}' for name, count in sizes.items())}." if sizes else ""
