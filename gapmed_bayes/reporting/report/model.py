"""Report sections on the model: its hazard ratios, curves and specification, and the software versions."""

import platform
import re
from collections.abc import Iterator
from functools import partial
from importlib.metadata import version
from typing import Any

import pandas as pd

from gapmed_bayes.core.formatting import format_significant, format_with_interval
from gapmed_bayes.data.follow_up import RECURRENCE
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, join_items
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.term_labels import format_parameter, format_parameter_index, format_term
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.history import HistoryTerm
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS
from gapmed_bayes.reporting import hazard_tables, narrative, plots
from gapmed_bayes.reporting.parameter_tables import (
    describe_aliased_coefficients,
    list_process_notes,
    summarize_parameters,
)
from gapmed_bayes.reporting.report import formula_terms, process_blocks
from gapmed_bayes.reporting.report.document import Paragraph, ReportBlock, ReportContext, Table

_LIBRARIES = ("gapmed-bayes", "pymc", "nutpie", "numba", "numpy", "arviz")


def build_model_section(context: ReportContext) -> Iterator[ReportBlock]:
    """Yield the tables and figures of the hazard ratios, curves, specification, priors and parameters."""
    labels, level = context.labels, context.request.level
    parameters = summarize_parameters(context.posteriors, level)
    names = parameters.index.to_series().str.extract(r"(?P<group>\w+)(?:\[(?P<label>.*)\])?").fillna("")
    parameters = parameters.join(names)
    is_rate = parameters.group.str.endswith("_rate")
    estimate_name = "Posterior medians" if narrative.has_posterior(context.effects) else "Estimates at the maximum"
    estimates_note = f"{estimate_name} and {narrative.format_interval_name(context.effects)}s."

    ratios = _tabulate_hazard_ratios(context, parameters)
    if len(ratios):
        note = f"{estimates_note} A numeric covariate's ratio is per unit, unless its term transforms it."
        if references := formula_terms.find_reference_levels(context):
            note += f" Reference levels: {'; '.join(references.values())}."
        note = narrative.join_sentences(note, *describe_aliased_coefficients(context.first_posterior))
        yield Table(f"Hazard ratios, conditional on {labels.format_conditions('any frailty')}.", ratios, note)
    yield from process_blocks.build_marker_tables(context, parameters, estimates_note)
    if hazard_tables.has_mediator_curves(context.design):
        curves = hazard_tables.tabulate_mediator_curves(context.posteriors, level)
        caption = f"How {labels.recurrences} change the hazard of {labels.death}."
        if curves.curve.nunique() > 1:
            caption += " The ratio for a count multiplies the one for the time since the last."
        yield context.make_illustration(
            "mediator_curves",
            caption,
            partial(plots.plot_mediator_curves, curves, level, labels),
        )
    yield from _build_time_varying_figures(context)
    yield from _build_hazard_figures(context)
    frailty_note = f"Frailty distribution: {context.design.spec.frailty}."
    yield Table("The hazards, as specified.", _tabulate_hazard_specs(context), frailty_note)
    yield _build_priors_block(context)
    has_learned_curves = any(mediator.term.curve for mediator in context.design.mediators)
    note = f"{estimates_note} {narrative.LEARNED_CURVES_NOTE}" if has_learned_curves else estimates_note
    if any(hazard.time_varying.step_terms for hazard in context.design.hazards):
        note += f" {narrative.TIME_VARYING_NOTE}"
    note = narrative.join_sentences(note, *list_process_notes(context.first_posterior))
    caption = f"Parameter estimates. Coefficients of a hazard are log hazard ratios. {_describe_time_unit(labels)}"
    yield Table(caption, _tabulate_intervals(parameters[~is_rate], context), note)
    rate_unit = (labels.time_unit or "time unit").removesuffix("s")
    caption = f"Baseline hazards per {rate_unit}, for covariates of 0. {_describe_time_unit(labels)}"
    yield Table(caption, _tabulate_intervals(parameters[is_rate], context), estimates_note)


def _describe_time_unit(labels: DisplayLabels) -> str:
    return f"Times are in {labels.time_unit or 'the time unit of the data'}."


def _build_time_varying_figures(context: ReportContext) -> Iterator[ReportBlock]:
    design, request, labels = context.design, context.request, context.labels
    contrast = (request.reference, request.comparison)
    if hazard_tables.list_exposed_hazards(context.first_posterior, request.exposure, contrast):
        table = hazard_tables.tabulate_exposure_curves(context.posteriors, request.exposure, [contrast], request.level)
        is_learned = any(hazard.time_varying.list_time_varying_columns() for hazard in design.hazards)
        caption = "The exposure's hazard ratios over follow-up. "
        caption += (
            "Their changes are shrunk towards zero." if is_learned else "The model estimates no smooth change in them."
        )
        fixed_events = [labels.format_event(name) for name in labels.prevented if name in set(table.event)]
        if is_learned and fixed_events:
            caption += f" The model estimates no change for {join_items(fixed_events, 'or')}."
        yield context.make_illustration(
            "exposure_curves",
            caption,
            partial(plots.plot_exposure_curves, table, request.exposure, request.level, labels),
        )
    if hazard_tables.has_recurrence_curves(design):
        table = hazard_tables.tabulate_recurrence_curves(context.posteriors, request.level)
        yield context.make_illustration(
            "recurrence_curves",
            f"How the hazard of {labels.format_hazard_event(RECURRENCE)} changes with time since entry and with the "
            "count. Both ratios multiply its baseline.",
            partial(plots.plot_recurrence_curves, table, request.level, labels),
        )


def _build_hazard_figures(context: ReportContext) -> Iterator[ReportBlock]:
    posteriors, design, level, labels = context.posteriors, context.design, context.request.level, context.labels
    yield context.make_illustration(
        "baselines",
        "The baseline hazards.",
        lambda: plots.plot_baselines(hazard_tables.tabulate_baselines(posteriors, level), design, level, labels),
    )
    if design.sites is not None:
        table = hazard_tables.tabulate_site_effects(posteriors, level)
        caption = "The sites' effects. Those of sites with few events are shrunk towards 1."
        draw = partial(plots.plot_site_effects, table, design, level, labels)
        yield context.make_illustration("site_effects", caption, draw)


def _tabulate_hazard_ratios(context: ReportContext, parameters: pd.DataFrame) -> pd.DataFrame:
    """Return the table of hazard ratios as text.

    It omits the coefficients that are not interpretable individually: those of learned curves, and that of a count
    that also has a bend term.
    """
    design, labels, rows = context.design, context.labels, []
    hazards = {"recurrent_coef": design.recurrent, "terminal_coef": design.terminal, "mediator_coef": design.terminal}
    hazards |= {
        f"{role}_coef": design.select_hazards(role) for role in (Role.EPISODE_END, Role.INTERCURRENT, Role.DROPOUT)
    }
    process_terms = process_blocks.label_process_terms(context)
    conditions = formula_terms.describe_coefficient_conditions(context)
    for row in parameters.dropna(subset="hazard_ratio").drop(index=list(process_terms)).itertuples():
        event, label = row.group, row.label
        for hazard in hazards.get(row.group, ()):
            if not hazard.name or row.label.startswith(f"{hazard.name}, "):
                event = labels.format_hazard(hazard)
                label = row.label.removeprefix(f"{hazard.name}, ")
        sibling_terms = _list_sibling_terms(design, str(row.Index))
        has_bend = any(term.curve == mediator_formula.BEND for term in sibling_terms)
        windows = [term.window for term in sibling_terms if term.curve == mediator_formula.AFTERMATH]
        is_count = row.group == "mediator_coef" and re.match(r"count\b", label)
        if row.group in SHRINKAGE_GROUPS or (has_bend and is_count):
            continue
        term = format_term(f"{row.group}[{label}]", labels)
        if windows and not label.startswith(("recent", "in_episode")):
            term += f", from {labels.format_duration(max(windows))} after the last"
        term += conditions.get(str(row.Index), "")
        rows.append((event, term + _qualify_exposure_term(context, str(row.Index)), _format_hazard_ratio(row)))
    for name, (event, term) in process_terms.items():
        rows.append((event, term + conditions.get(name, ""), _format_hazard_ratio(parameters.loc[name])))
    events = {hazard.event: labels.format_hazard(hazard) for hazard in design.hazards}
    for row in parameters[parameters.group == "multiplier_per_sd"].itertuples():
        event, comma, later_class = row.label.partition(", class ")
        ratio = format_with_interval(row.estimate, row.lower, row.upper, ratio=True)
        rows.append((events.get(event, event), f"frailty, per SD{comma}{later_class}", ratio))
    table = pd.DataFrame(
        rows, columns=["Hazard of", "Term", f"Hazard ratio ({narrative.format_interval_name(context.effects)})"]
    )
    order = list(table["Hazard of"].unique())
    return table.sort_values("Hazard of", key=lambda events: events.map(order.index), kind="stable")


def _format_hazard_ratio(row: Any) -> str:
    return format_with_interval(row.hazard_ratio, row.hazard_ratio_lower, row.hazard_ratio_upper, ratio=True)


def _qualify_exposure_term(context: ReportContext, parameter: str) -> str:
    """Return a suffix that says how to interpret `parameter`, if time-varying terms change its column's effect."""
    design = context.design
    for hazard in design.hazards:
        for column in hazard.time_varying.list_time_varying_columns():
            indices = design.coefficients[hazard.covariates.set_index, column]
            if any(str(design.parameters[index]) == parameter for index in indices.flat):
                has_products = any(mediator.column == column for mediator in hazard.mediators)
                return ", mean over the periods" + f", before any {context.labels.recurrence}" * has_products
    return ""


def _list_sibling_terms(design: Design, parameter: str) -> list[HistoryTerm]:
    """Return all the terms with the hazard and event type of the mediator coefficient `parameter`, if it is one."""
    for hazard in design.terminal:
        for candidate in hazard.mediators:
            if str(design.parameters[candidate.parameter]) == parameter:
                return [mediator.term for mediator in hazard.mediators if mediator.source == candidate.source]
    return []


def _tabulate_hazard_specs(context: ReportContext) -> pd.DataFrame:
    """Return a row for each hazard, with its formula, options and cut points as text."""

    def format_options(hazard: Hazard) -> str:
        lines = []
        for name, value in hazard.spec:
            if value and name not in ("formula", "cuts"):
                format_item = str if name == "arms" else format_significant
                text = ", ".join(map(format_item, value)) if isinstance(value, tuple) else value
                lines.append(f"{name}: {text}")
        return "\n".join(lines)

    def format_cut_points(hazard: Hazard) -> str:
        by_class = [hazard.spec.get_class_cuts(gap_class) for gap_class in range(hazard.baseline.class_count)]
        return "\n".join(", ".join(map(format_significant, cuts)) or "none" for cuts in by_class)

    rows = [
        (context.labels.format_hazard(hazard), hazard.spec.formula, format_options(hazard), format_cut_points(hazard))
        for hazard in context.design.hazards
    ]
    return pd.DataFrame(
        rows,
        columns=[
            "Hazard of",
            "Formula",
            "Options, as in the software",
            context.labels.append_time_unit("Cut points or knots"),
        ],
    )


def _build_priors_block(context: ReportContext) -> ReportBlock:
    """Return the table of priors, or a paragraph on their role in a maximum likelihood fit."""
    if context.first_posterior.options.method == "ml":
        return Paragraph(
            "The estimates maximise the likelihood. Priors only guided the search towards its regular maximum, but "
            "any nonlinear or time-varying term keeps its smoothing prior as a penalty."
        )
    priors = context.first_posterior.build_prior_table().reset_index()
    priors["group"] = priors.parameter.str.partition("[")[0]
    group_sizes = priors.group.value_counts()

    def describe_parameters(rows: pd.DataFrame) -> str:
        """Return a line for each group in `rows`, which names its parameters unless they are the whole group."""
        lines = []
        for group, names in rows.groupby("group", sort=False).parameter:
            indices = "; ".join(format_parameter_index(name, context.labels) for name in names)
            label = capitalize_text(format_parameter(str(group), context.labels))
            lines.append(label if len(names) == group_sizes[group] else f"{label}: {indices}")
        return "\n".join(lines)

    parameters_by_prior = {prior: describe_parameters(rows) for prior, rows in priors.groupby("prior", sort=False)}
    return Table(
        f"Priors. {_describe_time_unit(context.labels)}",
        pd.DataFrame({"Prior": list(parameters_by_prior), "Parameters": list(parameters_by_prior.values())}),
        "A mean log baseline hazard is for a subject with average covariates. A loading is a log hazard ratio per unit "
        "of the frailty's scale. A default prior on a factor's level is on its contrast with the mean of the earlier "
        "levels. One on a term with an interaction or a nonlinear part is on that term's average effect.",
    )


def _tabulate_intervals(parameters: pd.DataFrame, context: ReportContext) -> pd.DataFrame:
    texts = [
        format_with_interval(row.estimate, row.lower, row.upper, ratio=row.group.endswith(("_rate", "_per_sd")))
        for row in parameters.itertuples()
    ]
    conditions = formula_terms.describe_coefficient_conditions(context)
    names = [
        capitalize_text(format_parameter(name, context.labels)) + conditions.get(name, "") for name in parameters.index
    ]
    return pd.DataFrame({"Parameter": names, "Estimate (interval)": texts})


def build_versions_section(context: ReportContext) -> Iterator[ReportBlock]:
    posterior = context.first_posterior
    options, convergence = posterior.options, posterior.diagnostics.convergence
    chains, draws, _ = posterior.parameter_vectors.shape
    method = convergence.sampler if convergence else options.method
    if posterior.custom_model:
        method = "set in your PyMC model"
    seeds = f"seed {options.seed}"
    if context.request.seed is not None:
        seeds += f", effects' seed {context.request.seed}"
    scope = f" for each of {len(context.posteriors)} imputed data sets" if len(context.posteriors) > 1 else ""
    libraries = [f"Python {platform.python_version()}", *(f"{name} {version(name)}" for name in _LIBRARIES)]
    yield Paragraph(
        f"Method {method}, {chains} × {draws} draws{scope}, {seeds}, {context.effects.paths} simulated paths for "
        f"each draw. {', '.join(libraries)}."
    )
