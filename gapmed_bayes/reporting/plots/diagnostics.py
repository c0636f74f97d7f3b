"""Plots of checks and of sensitivity analyses."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from gapmed_bayes.core.formatting import SCALES
from gapmed_bayes.diagnostics.results import PlotSpec
from gapmed_bayes.diagnostics.sensitivity import Sensitivity
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.summaries import select_last_time
from gapmed_bayes.model.labels import DisplayLabels, append_unit, capitalize_text, substitute_labels
from gapmed_bayes.model.term_labels import format_term
from gapmed_bayes.reporting import narrative
from gapmed_bayes.reporting.plots.dropout import plot_dropout_ratios
from gapmed_bayes.reporting.plots.effects import plot_forest
from gapmed_bayes.reporting.plots.style import (
    GREY,
    AxisName,
    Figure,
    add_legend,
    configure_effect_axis,
    configure_ratio_axis,
    create_panels,
    draw_band,
    draw_reference_line,
    get_colour,
    get_effect_colour,
    set_figure_title,
    with_plot_style,
    wrap_text,
)
from gapmed_bayes.reporting.tables import (
    ASSUMPTION_LABELS,
    build_variant_rows,
    format_acute_label,
    format_intervals,
    format_probabilities,
    get_first_variant,
)

_MAX_COLUMN_COUNT = 4

# The fraction of a panel's height that the loading's histogram fills, below the effect curve.
_HISTOGRAM_HEIGHT = 0.2


@with_plot_style
def plot_check(name: str, plot_spec: PlotSpec | None, labels: DisplayLabels) -> Figure:
    """Plot the `plot_spec` of the check called `name`, or a placeholder if it is None."""
    heading = capitalize_text(name)
    if plot_spec is None:
        figure = Figure(figsize=(6.4, 0.6))
        figure.suptitle(f"{heading}: nothing to plot", y=0.65)
        return figure
    points = plot_spec.points.assign(**{column: "" for column in ("panel", "group") if column not in plot_spec.points})
    points["panel"] = points.panel.map({panel: _format_panel_title(panel, labels) for panel in points.panel.unique()})
    points["group"] = points.group.map({group: substitute_labels(group, labels) for group in points.group.unique()})
    if points.x.dtype.kind not in "iuf":
        figure = _plot_categories(points, plot_spec, labels)
    elif plot_spec.style == "lines":
        figure = _plot_lines_with_bands(points, plot_spec)
        heading += f": observed (lines) and {plot_spec.band} (shading)"
    else:
        figure = _plot_scatter(points, plot_spec, labels)
    set_figure_title(figure, heading)
    add_legend(figure)
    return figure


def _plot_categories(points: pd.DataFrame, plot_spec: PlotSpec, labels: DisplayLabels) -> Figure:
    """Plot one row for each category in the x column of `points`."""
    names = list(points.x.unique())
    tick_labels = [wrap_text(format_term(name, labels), 44) for name in names]
    row_height = 0.1 + 0.15 * max(len(label.splitlines()) for label in tick_labels)
    panel_groups = list(points.assign(row=points.x.map(names.index)).groupby("panel", sort=False))
    figure, axes = create_panels(len(panel_groups), height=0.7 + row_height * len(names), sharey=True)
    for ax, (panel, rows) in zip(axes, panel_groups, strict=True):
        ax.plot(rows.y, rows.row, "o", color=get_colour(0))
        if "low" in rows:
            ax.hlines(rows.row, rows.low, rows.high, color=get_colour(0))
        ax.set_title(wrap_text(panel, 30))
        ax.set_xlabel(wrap_text(_format_value_label(plot_spec, labels), 60 // min(len(panel_groups), 3)))
        ax.locator_params(axis="x", nbins=4)
        _configure_value_axis(ax, "x", plot_spec)
    axes[0].set_yticks(range(len(names)), tick_labels)
    axes[0].set_ylim(len(names) - 0.5, -0.5)
    return figure


def _plot_lines_with_bands(points: pd.DataFrame, plot_spec: PlotSpec) -> Figure:
    """Plot observed lines over their bands, with a column of panels for each arm so that bands do not overlap."""
    arms = list(points.group.unique())
    by_panel = points.groupby("panel", sort=False)
    panel_groups = [group for _, rows in by_panel for group in rows.groupby(["panel", "group"], sort=False)]
    column_count = min(len(arms), _MAX_COLUMN_COUNT) if len(arms) > 1 else 3
    height = 2.5 if len(panel_groups) <= column_count else 2.0
    sharey = "row" if column_count == len(arms) else True
    figure, axes = create_panels(len(panel_groups), column_count, height, sharex=True, sharey=sharey)
    for ax, ((panel, arm), rows) in zip(axes, panel_groups, strict=True):
        colour = get_colour(arms.index(arm))
        ax.fill_between(rows.x, rows.low, rows.high, color=colour, alpha=0.25, linewidth=0)
        ax.plot(rows.x, rows.y, "o-", color="black", markersize=3, linewidth=1.1)
        ax.set_title(wrap_text(", ".join(filter(None, (panel, arm))), 90 // column_count))
    for ax in axes:
        _configure_value_axis(ax, "y", plot_spec)
        ax.set_xlabel(wrap_text(plot_spec.x, 90 // column_count))
        ax.tick_params(labelbottom=True)
    figure.supylabel(wrap_text(plot_spec.y, int(11 * figure.get_figheight())), ha="left", multialignment="center")
    return figure


def _plot_scatter(points: pd.DataFrame, plot_spec: PlotSpec, labels: DisplayLabels) -> Figure:
    """Draw a scatter plot for each panel, with the identity line if it is a Q-Q plot."""
    panel_groups = list(points.groupby("panel", sort=False))
    figure, axes = create_panels(len(panel_groups), height=2.8, sharey=True)
    for ax, (panel, rows) in zip(axes, panel_groups, strict=True):
        for index, (group, group_points) in enumerate(rows.groupby("group", sort=False)):
            size = 5 if len(group_points) < 100 else 1.5
            ax.plot(group_points.x, group_points.y, "o", markersize=size, color=get_colour(index), label=group)
        if plot_spec.style == "qq":
            ax.axline((0, 0), slope=1, color=GREY, linewidth=0.8, zorder=1)
        ax.set(title=wrap_text(panel, 90 // len(panel_groups)), xlabel=wrap_text(plot_spec.x, 90 // len(panel_groups)))
    for ax in axes:
        _configure_value_axis(ax, "y", plot_spec)
    axes[0].set_ylabel(wrap_text(_format_value_label(plot_spec, labels), 36))
    return figure


def _format_panel_title(panel: str, labels: DisplayLabels) -> str:
    """Replace the event name in a panel's title with its label. The name occurs alone or as in "hf gap 1"."""
    event, gap, rest = panel.partition(" gap ")
    return f"{labels.format_event(event)}{gap}{rest}"


def _format_value_label(plot_spec: PlotSpec, labels: DisplayLabels) -> str:
    return append_unit(plot_spec.y, SCALES[plot_spec.scale].get_unit(labels.time_unit) if plot_spec.scale else None)


def _configure_value_axis(ax: Axes, axis_name: AxisName, plot_spec: PlotSpec) -> None:
    """Set the scale and the reference line of the axis that shows the check's values."""
    if plot_spec.scale is not None:
        configure_effect_axis(ax, axis_name, plot_spec.scale)
        return
    if plot_spec.reference is not None:
        draw_reference_line(ax, axis_name, plot_spec.reference)
    if plot_spec.log:
        configure_ratio_axis(ax, axis_name)


@with_plot_style
def plot_sensitivity(result: Sensitivity, loading: np.ndarray | None, labels: DisplayLabels) -> Figure:
    """Plot each variant's NDE and NIE at the last time, for the first cause.

    `loading` holds the main fit's draws of the loading, or None if it has none.
    """
    first_effects = get_first_variant(result)
    rows = build_variant_rows(result, labels).drop_duplicates(["variant", "effect"])
    rows["panel"] = [narrative.format_effect_name(effect, labels) for effect in rows.effect]
    if result.to == "confounding":
        figure = _plot_tipping_points(rows, result.tipping_points, loading, first_effects, labels)
    elif result.to == "dropout":
        figure = plot_dropout_ratios(result, labels)
    else:
        figure = plot_forest(rows.assign(section=""), first_effects.request.scale, labels)
    cause = rows.iloc[0].get("cause", "all")
    outcome = "" if cause == "all" else f" on {labels.format_cause(cause)}"
    interval_name = narrative.format_interval_name(first_effects)
    subtitle = labels.append_hypothetical_clause(f"Effects{outcome} at {labels.format_time(rows.time.max())}")
    subtitle += f", with {interval_name}s"
    if result.to == "dropout":
        subtitle += f". The ratio multiplies the hazard of {labels.death} after dropout, in one arm."
    set_figure_title(figure, f"Sensitivity to {ASSUMPTION_LABELS[result.to]}", subtitle)
    return figure


@with_plot_style
def plot_sensitivity_overview(
    main: EffectDraws,
    refitted: Mapping[str, EffectDraws],
    lasting: EffectDraws | None,
    results: Sequence[Sensitivity],
    labels: DisplayLabels,
) -> Figure:
    """Plot the NIE at the last time under each refit and each analysis's variants, with a panel for each cause."""

    def tabulate_last_time(effects: EffectDraws, section: str, label: str) -> pd.DataFrame:
        rows = select_last_time(narrative.tabulate_with_probability(effects, labels))
        return rows.assign(section=section, label=label, is_unreliable=False)

    tables = [tabulate_last_time(main, "", "Main analysis")]
    variants = [effects for result in results for effects in result.effects.values()]
    tables += [tabulate_last_time(effects, "", label) for label, effects in refitted.items() if effects not in variants]
    if lasting is not None and not any(result.to == "acute" and np.inf in result.effects for result in results):
        tables.append(tabulate_last_time(lasting, _format_section_title("acute"), format_acute_label(np.inf, labels)))
    tables += [
        build_variant_rows(result, labels).assign(section=_format_section_title(result.to)) for result in results
    ]
    rows = pd.concat(tables, ignore_index=True).query("effect == 'NIE'")
    rows = rows.assign(panel=rows.cause.map(labels.format_cause) if "cause" in rows else labels.death)
    rows = rows.drop_duplicates(["section", "label", "panel"])
    rows["text"] = format_intervals(rows, main.request.scale)
    if narrative.has_posterior(main):
        probabilities = format_probabilities(rows)
        rows["text"] = [",  ".join(filter(None, texts)) for texts in zip(rows.text, probabilities, strict=True)]

    figure = plot_forest(rows, main.request.scale, labels)
    subtitle = f"Estimates with {narrative.format_interval_name(main)}s"
    if rows.panel.nunique() == 1:
        figure.axes[0].set_title("")
        figure.axes[0].axvline(rows.estimate.iloc[0], color=get_effect_colour("NIE"), linewidth=0.8, linestyle=":")
        if narrative.has_posterior(main):
            subtitle += f", and the probability of {narrative.get_direction_noun(main, labels)}"
    title = f"The effect through {labels.mediators} (NIE) at {labels.format_time(rows.time.max())}"
    set_figure_title(figure, labels.append_hypothetical_clause(title), subtitle)
    return figure


def _format_section_title(assumption: str) -> str:
    return capitalize_text(ASSUMPTION_LABELS[assumption].removeprefix("an ").removeprefix("the "))


def _plot_tipping_points(
    rows: pd.DataFrame,
    tipping_points: Sequence[Any],
    loading: np.ndarray | None,
    first_effects: EffectDraws,
    labels: DisplayLabels,
) -> Figure:
    """Plot NDE and NIE against the fixed loading, with the tipping points and a histogram of the fitted loading."""
    figure, (direct_ax, indirect_ax) = create_panels(2, height=3.6, sharex=True)
    for ax, effect in ((direct_ax, "NDE"), (indirect_ax, "NIE")):
        curve = rows[rows.effect == effect]
        draw_band(ax, curve.variant, curve, get_effect_colour(effect))
        ax.set_title(wrap_text(curve.panel.iloc[0], 45))
    for tipping_point in tipping_points:
        indirect_ax.axvline(
            tipping_point, color=GREY, linestyle="--", linewidth=0.8, label="The interval reaches the null value"
        )
    distribution_name = "posterior" if narrative.has_posterior(first_effects) else "sampling distribution"
    for ax in (direct_ax, indirect_ax):
        configure_effect_axis(ax, "y", first_effects.request.scale)
        ax.set_xlabel(wrap_text(f"Loading on {labels.death} (per unit of the frailty's scale)", 40))
        if loading is not None:
            _draw_histogram(ax, loading, f"The loading's {distribution_name} in the main fit")
    direct_ax.set_ylabel(wrap_text(labels.format_measure(first_effects.request.scale), 36))
    add_legend(figure)
    return figure


def _draw_histogram(ax: Axes, draws: np.ndarray, label: str) -> None:
    """Draw a histogram of `draws` along the bottom of `ax`, or a vertical line if they are constant."""
    if np.ptp(draws) == 0:  # the prior fixes the loading
        draw_reference_line(ax, "x", draws[0])
        return
    low, high = ax.get_ylim()
    padding = 1.3 * _HISTOGRAM_HEIGHT  # leaves space for the histogram below the curves
    ax.set_ylim(low * (low / high) ** padding if ax.get_yscale() == "log" else low - padding * (high - low), high)
    counts, edges = np.histogram(draws, 24, tuple(np.quantile(draws, [0.002, 0.998])))
    heights = _HISTOGRAM_HEIGHT * np.append(counts, 0) / counts.max()
    axis_transform = ax.get_xaxis_transform()
    ax.fill_between(edges, heights, step="post", color="#BBBBBB", linewidth=0, transform=axis_transform, label=label)
