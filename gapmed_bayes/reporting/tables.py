"""Tables of effects and sensitivity analyses, their rendering, and the contrasts between subgroups."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import escape_controls
from gapmed_bayes.core.formatting import (
    NEGLIGIBLE,
    SCALES,
    format_probability,
    format_significant,
    format_with_interval,
)
from gapmed_bayes.diagnostics.sensitivity import Sensitivity
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import compute_contrast
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, join_items
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.reporting import narrative

ASSUMPTION_LABELS = {
    "acute": "an acute decline",
    "confounding": "confounding by the frailty",
    "frailty": "the frailty distribution",
    "mediator": "the form of the mediator",
    "cuts": "the number of baseline pieces",
    "dropout": "the hazard after dropout",
}

_ESTIMAND_OPTIONS = {"exposure", "reference", "comparison", "scale", "decomposition", "subset", "at"}


def render_text(table: pd.DataFrame) -> str:
    has_index = not isinstance(table.index, pd.RangeIndex)
    return escape_controls(table.to_string(index=has_index, float_format=format_significant, na_rep=""))


def render_html(table: pd.DataFrame) -> str:
    """Return `table` as HTML. pandas escapes the cells."""
    table = table if isinstance(table.index, pd.RangeIndex) else table.reset_index().rename(columns={"index": ""})
    with pd.option_context("display.max_colwidth", None):
        return table.to_html(index=False, float_format=format_significant, na_rep="", border=0, justify="left")


def render_csv(table: pd.DataFrame) -> bytes:
    """Return `table` as CSV, with an apostrophe before any text that a spreadsheet would evaluate as a formula."""

    def escape_formula(cell: object) -> object:
        return f"'{cell}" if isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    return table.map(escape_formula).rename(columns=escape_formula).to_csv(index=False).encode()


def format_effect_table(effects: EffectDraws, labels: DisplayLabels) -> pd.DataFrame:
    return format_effect_rows(narrative.tabulate_with_probability(effects, labels), effects, labels)


def format_contrast_table(effects: EffectDraws, labels: DisplayLabels) -> pd.DataFrame:
    probability_heading = (
        f"Probability that the first {'benefits more' if narrative.has_benefit(effects, labels) else 'is higher'}"
    )
    return format_effect_rows(
        narrative.tabulate_with_probability(effects, labels), effects, labels, probability_heading
    )


def format_effect_rows(
    rows: pd.DataFrame, effects: EffectDraws, labels: DisplayLabels, probability_heading: str = ""
) -> pd.DataFrame:
    """Format `rows` of `tabulate_with_probability` as a table of text with the same index."""
    table = format_effect_keys(rows, labels)
    table[labels.append_time_unit("Time")] = rows.time.map("{:g}".format)
    heading = "True value" if effects.method == "truth" else f"Estimate ({narrative.format_interval_name(effects)})"
    table[heading] = format_intervals(rows, effects.request.scale)
    if narrative.has_posterior(effects):
        heading = probability_heading or f"Probability of {narrative.get_direction_noun(effects, labels)}"
        table[heading] = format_probabilities(rows)
    return table


def format_effect_keys(rows: pd.DataFrame, labels: DisplayLabels) -> pd.DataFrame:
    """Return the columns of text that name each row's effect and any cause."""
    table = pd.DataFrame({"Effect": [_format_effect_label(row, labels) for _, row in rows.iterrows()]}, rows.index)
    if "cause" in rows and (rows.cause != "all").any():
        table["Cause"] = rows.cause.map(labels.format_event)
    return table


def label_event_column(table: pd.DataFrame, labels: DisplayLabels) -> pd.DataFrame:
    """Return `table` for display, with labels in place of the names in any column `event`."""
    return table.assign(event=table.event.map(labels.format_event)) if "event" in table else table


def format_intervals(rows: pd.DataFrame, scale: str) -> list[str]:
    return [SCALES[scale].format_estimate(row.estimate, row.lower, row.upper) for row in rows.itertuples()]


def format_probabilities(rows: pd.DataFrame) -> list[str]:
    return ["" if np.isnan(probability) else format_probability(probability) for probability in rows.probability]


def describe_simulation_error(effects: EffectDraws, labels: DisplayLabels) -> str:
    """Return a sentence that states the largest Monte Carlo error of the effects."""
    scale = SCALES[effects.request.scale]
    max_error = summaries.tabulate_effects(effects, effects.request.level).mc_error.max()
    size = np.format_float_positional(scale.factor * max_error, 1, fractional=False, trim="-")
    amount = f"{size if max_error > NEGLIGIBLE else 0} {scale.get_unit(labels.time_unit)}".rstrip()
    return f"The largest Monte Carlo error of the simulation is about {amount}."


def format_proportion_mediated(effects: EffectDraws, labels: DisplayLabels) -> pd.DataFrame:
    rows = summaries.compute_proportion_mediated(effects, effects.request.level, by_process=bool(labels.markers))
    table = pd.DataFrame({labels.append_time_unit("Time"): rows.time.map("{:g}".format)})
    if "cause" in rows:
        table.insert(0, "Cause", rows.cause.map(labels.format_event))
    if "via" in rows:
        table.insert(0, "Through", [labels.mediators if via == "all" else labels.format_via(via) for via in rows.via])
    percentages = [capitalize_text(row.note) or _format_percent(row) for _, row in rows.iterrows()]
    return table.assign(**{f"Percent mediated ({narrative.format_interval_name(effects)})": percentages})


def format_survival_table(effects: EffectDraws, labels: DisplayLabels) -> pd.DataFrame:
    """Return a table of text with a row for each time and a column for each counterfactual curve."""
    rows = summaries.tabulate_survival(effects)
    columns = {labels.append_time_unit("Time"): [f"{time:g}" for time in rows.time.unique()]}
    for curve, curve_rows in rows.groupby("curve"):
        heading = f"{curve}: {format_exposure_assignment(curve_rows.iloc[0], effects.request.exposure, labels)}"
        columns[heading] = [_format_percent(row) for _, row in curve_rows.iterrows()]
    return pd.DataFrame(columns)


def format_exposure_assignment(row: pd.Series, exposure: str, labels: DisplayLabels) -> str:
    """Return the label of the exposure assignment in a row of `tabulate_survival`."""
    recurrent_arm = labels.format_arm(exposure, row.recurrent_exposure)
    terminal_arm = labels.format_arm(exposure, row.terminal_exposure)
    if recurrent_arm == terminal_arm:
        return terminal_arm
    return f"{terminal_arm}, with {labels.mediators} as under {recurrent_arm}"


def build_variant_rows(result: Sensitivity, labels: DisplayLabels) -> pd.DataFrame:
    """Return each variant's NDE and NIE at the last time, with its label.

    The column is_unreliable marks the variants that were rejected or did not converge.
    """
    tables = []
    variants = result.table.drop_duplicates(result.key_columns).set_index(result.key_columns)
    for variant, variant_summary in variants.iterrows():
        rows = summaries.select_last_time(narrative.tabulate_with_probability(result.effects[variant], labels))
        name = variant
        if isinstance(variant, tuple):
            arm, ratio = variant
            name = f"× {ratio:g} under {labels.format_arm(get_first_variant(result).request.exposure, arm)}"
        label = _format_variant_label(result.to, name, variant_summary, labels)
        is_unreliable = variant_summary.get("rejected", False) or not variant_summary.converged
        tables.append(rows[rows.effect != "TE"].assign(variant=name, label=label, is_unreliable=is_unreliable))
    return pd.concat(tables, ignore_index=True)


def format_sensitivity_table(result: Sensitivity, labels: DisplayLabels) -> pd.DataFrame:
    rows = build_variant_rows(result, labels).sort_values("effect", kind="stable", ascending=False, ignore_index=True)
    table = format_effect_rows(rows, get_first_variant(result), labels).drop(columns=labels.append_time_unit("Time"))
    table.insert(1, "Variant", rows.label)
    return table


def format_sensitivity_heading(result: Sensitivity, labels: DisplayLabels) -> str:
    request = get_first_variant(result).request
    time_label = labels.format_time(result.table.time.max())
    effect = f"{labels.format_measure(request.scale)} at {time_label}, {narrative.describe_estimand(request, labels)}"
    return f"{effect}: sensitivity to {ASSUMPTION_LABELS[result.to]}."


def get_first_variant(result: Sensitivity) -> EffectDraws:
    """Return the first variant's effects, whose request and method all the variants share."""
    return next(iter(result.effects.values()))


def format_acute_label(lag: float, labels: DisplayLabels) -> str:
    return {0: "no acute part", np.inf: "lasting part only"}.get(lag, f"acute within {labels.format_duration(lag)}")


def _format_variant_label(assumption: str, variant: object, variant_summary: pd.Series, labels: DisplayLabels) -> str:
    """Return a variant's name, followed by any LOO difference, rejection, weight or sampling failure."""
    label = str(variant)
    remarks = []
    if isinstance(variant, int | float):
        label = format_acute_label(variant, labels) if assumption == "acute" else f"loading held at {variant:g}"
    if "elpd_diff" in variant_summary:
        remarks.append(f"ELPD difference {variant_summary.elpd_diff:z.1f}")
    if variant_summary.get("rejected"):
        remarks.append("rejected")
    if pd.notna(variant_summary.get("weight")):
        remarks.append(f"stacking weight {variant_summary.weight:.0%}")
    if not variant_summary.converged:
        remarks.append("failed its sampling check")
    return f"{label} ({', '.join(remarks)})" if remarks else label


def _format_effect_label(row: pd.Series, labels: DisplayLabels) -> str:
    via = row.get("via", "all")
    return narrative.format_effect_name(row.effect, labels) if via == "all" else f"NIE via {labels.format_via(via)}"


def _format_percent(row: pd.Series) -> str:
    return format_with_interval(100 * row.estimate, 100 * row.lower, 100 * row.upper)


def label_effects(all_effects: Sequence[EffectDraws], labels: DisplayLabels) -> dict[str, EffectDraws]:
    """Return the sets of effects by unique names that mention only the attributes in which they differ."""
    attributes = _list_attributes(all_effects, labels)
    comparisons, _, _ = attributes
    differing = [attribute for attribute in attributes if len(set(attribute)) > 1] or [comparisons]
    names = [", ".join(phrases) for phrases in zip(*differing, strict=True)]
    # Number duplicate names, such as those of two user-supplied populations.
    distinct = [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, start=1)]
    return dict(zip(distinct, all_effects, strict=True))


def describe_shared_attributes(all_effects: Sequence[EffectDraws], labels: DisplayLabels) -> str:
    """Return a phrase for the comparison and the population, each only if all the effects share it."""
    comparisons, populations, _ = _list_attributes(all_effects, labels)
    shared = [comparisons[0]] if len(set(comparisons)) == 1 else []
    if len(set(populations)) == 1:
        shared += narrative.describe_population(all_effects[0].request, labels)
    return ", ".join(shared)


def find_last_shared_time(all_effects: Sequence[EffectDraws]) -> float | None:
    return max(set.intersection(*(set(effects.draws.time.values) for effects in all_effects)), default=None)


def format_contrast_name(first: EffectDraws, second: EffectDraws, labels: DisplayLabels) -> str:
    first_name, second_name = label_effects([first, second], labels)
    return f"({first_name}) {'divided by' if SCALES[first.request.scale].is_ratio else 'minus'} ({second_name})"


def select_contrast_pairs(all_effects: Sequence[EffectDraws]) -> list[tuple[EffectDraws, EffectDraws]]:
    """Return the pairs to contrast: each arm with the first arm, and each subgroup with the first of its column."""
    pairs = []
    for index, later in enumerate(all_effects):
        for option in ("comparison", "subset", "at"):
            candidates = [
                earlier
                for earlier in all_effects[:index]
                if _is_only_difference(option, later.request, earlier.request)
            ]
            if candidates and find_last_shared_time([later, candidates[0]]) is not None:
                pairs.append((later, candidates[0]))
    return pairs


def compute_contrasts(all_effects: Sequence[EffectDraws], labels: DisplayLabels) -> dict[str, EffectDraws]:
    """Return the contrasts between effects on one scale, by name.

    A name also includes the attributes that the pair shares, unless all the effects share them.
    """
    contrasts_by_name = {}
    for pair in select_contrast_pairs(all_effects):
        name = format_contrast_name(*pair, labels)
        shared = describe_shared_attributes(pair, labels)
        if shared != describe_shared_attributes(all_effects, labels):
            name += f", {shared}"
        contrasts_by_name[name] = compute_contrast(*pair)
    return contrasts_by_name


def is_same_estimand(request: Request, other: Request) -> bool:
    """Return whether two requests specify the same effects at their last time."""
    same_last_time = max(request.times or [0]) == max(other.times or [0])
    return same_last_time and _are_options_equal(_ESTIMAND_OPTIONS | {"level"}, request, other)


def list_interaction_warnings(design: Design, request: Request, labels: DisplayLabels) -> list[str]:
    """Return a warning if the request is for a subgroup whose column has no interaction term in the model."""
    columns = [*(request.subset or ()), *(request.at or ())]
    missing = [
        labels.format_column(name)
        for name in columns
        if name != request.exposure and not _has_interaction(design, name, request.exposure)
    ]
    if not missing:
        return []
    return [
        f"The model has no interaction of {labels.format_column(request.exposure)} with {join_items(missing)}. "
        "So these subgroups' effects differ only through their underlying risk and their other covariates, and cannot "
        "show that the exposure works differently in them."
    ]


def _list_attributes(all_effects: Sequence[EffectDraws], labels: DisplayLabels) -> list[list[str]]:
    """Return three lists: the comparison, the population and the decomposition of each set of effects."""
    requests = [effects.request for effects in all_effects]
    populations = [", ".join(narrative.describe_population(request, labels)) for request in requests]
    return [
        [narrative.format_comparison(request, labels) for request in requests],
        [population.removeprefix("in the subgroup ") or "all subjects" for population in populations],
        [narrative.format_decomposition(request) for request in requests],
    ]


def _is_only_difference(option: str, request: Request, other: Request) -> bool:
    """Return whether two requests differ only in `option`. Subgroups must be defined by the same columns."""
    first = getattr(request, option)
    second = getattr(other, option)
    comparable = option == "comparison" or set(first or ()) == set(second or ())
    return first != second and comparable and _are_options_equal(_ESTIMAND_OPTIONS - {option}, request, other)


def _are_options_equal(options: set[str], request: Request, other: Request) -> bool:
    """Return whether two requests have the same population and the same values of `options`."""
    if request.population is None or other.population is None:
        same_population = request.population is other.population
    else:
        same_population = request.population.equals(other.population)
    return same_population and all(getattr(request, name) == getattr(other, name) for name in options)


def _has_interaction(design: Design, column: str, exposure: str) -> bool:
    """Return whether a term multiplies `column` by the exposure or by the mediator, in a process of the effects."""
    processes = [*design.mediating_hazards, *design.terminal, *design.markers]
    uses = {name: {used.casefold() for used in columns} for name, columns in design.source_columns.items()}
    with_mediator = [
        design.names[term.column] for each in processes for term in each.mediators if term.column != NO_COLUMN
    ]
    covariates = [design.names[index] for each in processes for index in each.covariates.columns]
    with_exposure = [name for name in covariates if exposure.casefold() in uses[name]]
    return any(column.casefold() in uses[name] for name in (*with_mediator, *with_exposure))
