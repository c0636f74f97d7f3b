"""Plots of effects: their curves, the counterfactual survival curves, and forest plots."""

from collections.abc import Mapping, Sequence
from functools import partial
from itertools import count, cycle

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import ticker
from matplotlib.axes import Axes

from gapmed_bayes.core.formatting import SCALES
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.effects.effect_draws import EffectDraws
from gapmed_bayes.effects.estimands import EFFECTS
from gapmed_bayes.effects.summaries import Bands, tabulate_effects, tabulate_survival
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text
from gapmed_bayes.reporting import arms, narrative, tables
from gapmed_bayes.reporting.plots.style import (
    FIGURE_WIDTH,
    GREY,
    Figure,
    add_legend,
    configure_effect_axis,
    create_panels,
    draw_band,
    format_scaled_tick,
    get_colour,
    get_effect_colour,
    set_figure_title,
    with_plot_style,
    wrap_text,
)
from gapmed_bayes.simulation.datasets import estimate_kaplan_meier

# A curve has the colour of the exposure that its hazard of death follows.
_ARM_COLOURS = (get_colour(4), get_colour(0))
_LINE_STYLES = {"S[0,0]": (0, "-"), "S[1,0]": (0, "--"), "S[1,1]": (1, "-"), "S[0,1]": (1, "--")}

# A marker's share is often most of the NIE, so the first colours contrast with the NIE's own.
_MARKER_SHARE_COLOUR_INDICES = (3, 6, 5, 2, 0, 4)

_LABEL_WIDTH, _MAX_ROW_COUNT = 40, 18


@with_plot_style
def plot_effects(
    curves: EffectDraws,
    times: Sequence[float],
    labels: DisplayLabels,
    bands: Bands,
    cox: xr.DataArray | None,
    warning: str,
) -> Figure:
    """Plot NDE, NIE and TE over time, with a row of panels for each cause and markers at the reported `times`."""
    request = curves.request
    table = tabulate_effects(curves, request.level, bands)
    if SCALES[request.scale].is_ratio and table.time.max() > 0:  # at time 0 there is no risk to divide by
        table = table[table.time > 0]
    causes = list(table.groupby("cause", sort=False)) if "cause" in table else [("all", table)]
    figure, axes = create_panels(len(EFFECTS) * len(causes), height=3.0, sharey="row", sharex=True)
    for row_axes, (cause, rows) in zip(axes.reshape(len(causes), -1), causes, strict=True):
        for ax, effect in zip(row_axes, EFFECTS, strict=True):
            _draw_effect(ax, rows[rows.effect == effect], times, labels)
            name = wrap_text(narrative.format_effect_name(effect, labels), 32)
            ax.set_title(name if cause == "all" else f"{name}\n{wrap_text(labels.format_cause(cause), 32)}")
        for ax in row_axes:
            configure_effect_axis(ax, "y", request.scale)
        row_axes[0].set_ylabel(wrap_text(labels.format_measure(request.scale), 34))
    for ax in axes[-len(EFFECTS) :]:
        ax.set_xlabel(labels.append_time_unit("Time"))
    if cox is not None:
        _draw_cox(axes[EFFECTS.index("TE")], cox, times, labels)

    band_note = "" if curves.method == "truth" else f"Shading: {bands} {narrative.format_interval_name(curves)}s."
    set_figure_title(
        figure,
        f"Effects of {narrative.describe_estimand(request, labels)}",
        narrative.describe_direction(curves, labels),
        band_note,
        warning,
    )
    add_legend(figure)
    return figure


def _draw_effect(ax: Axes, rows: pd.DataFrame, times: Sequence[float], labels: DisplayLabels) -> None:
    """Draw one effect with its band, and a dashed line for each of its components."""
    components = dict(list(rows.groupby("via", sort=False))) if "via" in rows else {"all": rows}
    total = components.pop("all")
    colour = get_effect_colour(rows.effect.iloc[0])
    draw_band(ax, total.time, total, colour)
    reported_rows = total[total.time.isin(times)]
    ax.plot(reported_rows.time, reported_rows.estimate, "o", color=colour, markersize=3.5)
    colour_indices = cycle(_MARKER_SHARE_COLOUR_INDICES) if labels.markers else count(len(EFFECTS))
    for index, (via, component) in zip(colour_indices, components.items(), strict=False):
        ax.plot(
            component.time, component.estimate, "--", color=get_colour(index), label=f"via {labels.format_via(via)}"
        )


def _draw_cox(ax: Axes, cox: xr.DataArray, times: Sequence[float], labels: DisplayLabels) -> None:
    ax.plot(cox.time, cox, "--", color="black", linewidth=1)
    label = "Total effect from a standardised Cox model"
    if labels.prevented:
        label += f" of observed {labels.survival}, with no event prevented"
    ax.plot(times, cox.sel(time=list(times)), "D", color="black", markersize=3, label=label)


@with_plot_style
def plot_survival(curves: EffectDraws, data: FollowUp | None, labels: DisplayLabels) -> Figure:
    """Plot the counterfactual survival curves.

    Kaplan-Meier curves and numbers at risk are added if `data` has subjects of the requested population in both arms.
    """
    request = curves.request
    table = tabulate_survival(curves)
    arm_masks = [] if data is None else arms.mark_observed_arms(data, request)
    arm_names = [
        wrap_text(labels.format_arm(request.exposure, level), 24) for level in (request.reference, request.comparison)
    ]
    figure = Figure(figsize=(FIGURE_WIDTH, 4.8), layout="constrained")
    if arm_masks:
        height = 0.1 + 0.36 * max(len(name.splitlines()) for name in arm_names)
        figure.set_figheight(5.2 + height)
        ax, at_risk_ax = figure.subplots(2, height_ratios=[3.0, height], sharex=True)
    else:
        ax = figure.subplots()

    for name, (arm, line_style) in _LINE_STYLES.items():
        rows = table[table.curve == name]
        label = wrap_text(f"{name}: {tables.format_exposure_assignment(rows.iloc[0], request.exposure, labels)}", 90)
        ax.plot(rows.time, rows.estimate, line_style, color=_ARM_COLOURS[arm], linewidth=1.8, label=label, zorder=3)
        if line_style == "-":
            ax.fill_between(rows.time, rows.lower, rows.upper, color=_ARM_COLOURS[arm], alpha=0.13, linewidth=0)
    last_time = table.time.max()
    if last_time > 0:
        ax.set_xlim(0, last_time)
    ax.set(xlabel=labels.append_time_unit("Time"), ylabel=wrap_text(f"{capitalize_text(labels.survival)} (%)", 40))
    ax.yaxis.set_major_formatter(partial(format_scaled_tick, 100))
    steps = [1, 2, 3, 6, 10] if last_time % 6 == 0 else [1, 2, 5, 10]  # use multiples of 6 for months
    ax.xaxis.set_major_locator(ticker.MaxNLocator(7, steps=steps))

    if data is not None and arm_masks:
        for arm_mask, colour in zip(arm_masks, _ARM_COLOURS, strict=True):
            _draw_kaplan_meier(ax, data, arm_mask, last_time, colour)
        label = "Kaplan-Meier steps" if data.weights is None else "Weighted Kaplan-Meier steps"
        if labels.prevented:
            strategy = narrative.describe_observed_strategy(labels)
            label = wrap_text(f"{label}, which need not match the curves: observed {labels.survival} {strategy}", 90)
        ax.plot([], [], color="black", linewidth=0.8, label=label)
        ticks = [tick for tick in ax.get_xticks() if 0 <= tick <= last_time]
        _draw_at_risk(at_risk_ax, [data.exit[arm_mask] for arm_mask in arm_masks], arm_names, ticks)
        at_risk_ax.set_title("Number at risk" if data.weights is None else "Number at risk (unweighted)", loc="left")
        ax.tick_params(labelbottom=True)

    band_note = "" if curves.method == "truth" else f"Shading: pointwise {narrative.format_interval_name(curves)}s."
    set_figure_title(
        figure, f"{capitalize_text(labels.survival)} under {narrative.describe_estimand(request, labels)}", band_note
    )
    figure.legend(loc="outside lower center")
    return figure


def _draw_kaplan_meier(ax: Axes, data: FollowUp, arm_mask: np.ndarray, last_time: float, colour: str) -> None:
    """Draw one arm's weighted Kaplan-Meier curve, up to `last_time` or the arm's last exit."""
    exit = data.exit[arm_mask]
    times = np.unique(np.minimum(exit, last_time))
    survival = estimate_kaplan_meier(exit, data.died[arm_mask], data.relative_weights[arm_mask], times)
    ax.step(np.r_[0, times], np.r_[1, survival], where="post", color=colour, linewidth=0.8)


def _draw_at_risk(ax: Axes, exit_times_by_arm: list[np.ndarray], arm_names: list[str], times: list[float]) -> None:
    """Draw the table of each arm's number at risk at `times`."""
    for row, exit_times in enumerate(exit_times_by_arm):
        for time in times:
            ax.text(time, row, f"{np.sum(exit_times >= time):,}", ha="center", va="center")
    ax.set_yticks(range(len(arm_names)), arm_names)
    for label, colour in zip(ax.get_yticklabels(), _ARM_COLOURS, strict=True):
        label.set_color(colour)
    ax.set_ylim(len(arm_names) - 0.5, -0.5)
    ax.tick_params(length=0, labelbottom=False, pad=22)
    ax.spines[:].set_visible(False)
    ax.grid(False)


@with_plot_style
def plot_effect_forest(effects_by_name: Mapping[str, EffectDraws], time: float, labels: DisplayLabels) -> Figure:
    """Draw a forest plot of several sets of effects, on one scale and at one `time`."""
    first_effects = next(iter(effects_by_name.values()))
    rows = _stack_effect_tables(effects_by_name, labels)
    figure = plot_forest(rows[rows.time == time], first_effects.request.scale, labels)
    interval_name = narrative.format_interval_name(first_effects)
    title = labels.append_hypothetical_clause(f"Effects at {labels.format_time(time)}")
    set_figure_title(figure, f"{title}, with {interval_name}s")
    return figure


@with_plot_style
def plot_contrasts(effects_by_name: Mapping[str, EffectDraws], labels: DisplayLabels) -> Figure:
    """Draw a forest plot of each contrast at each of its times, or only at its last if the rows exceed a page."""
    first_effects = next(iter(effects_by_name.values()))
    rows = _stack_effect_tables(effects_by_name, labels)
    if len(rows) > _MAX_ROW_COUNT * rows.effect.nunique():
        rows = rows[rows.time == rows.groupby("label").time.transform("max")]
    rows["section"] = [": ".join(filter(None, names)) for names in zip(rows.label, rows.section, strict=True)]
    rows["label"] = rows.time.map(labels.format_time)
    kind = "Ratio" if SCALES[first_effects.request.scale].is_ratio else "Difference"
    figure = plot_forest(rows, first_effects.request.scale, labels, f"{kind} between the effects. ")
    title = labels.append_hypothetical_clause("Contrasts")
    set_figure_title(figure, f"{title}, with {narrative.format_interval_name(first_effects)}s")
    return figure


def plot_forest(rows: pd.DataFrame, scale: str, labels: DisplayLabels, axis_prefix: str = "") -> Figure:
    """Draw a forest plot of `rows`. The axis label is `axis_prefix` and the name of the effect measure.

    `rows` has the columns effect, estimate, lower, upper, label, section (which may be empty) and panel. Rows whose
    optional is_unreliable is true are grey and hollow. With one panel, the optional text column is shown at the right.
    """
    layout = _compute_row_layout(rows)
    panel_groups = list(rows.merge(layout, on=["section", "label"]).groupby("panel", sort=False))
    height = 1.1 + 0.23 * layout.height.sum()
    figure, axes = create_panels(len(panel_groups), len(panel_groups), height, sharey=True)
    for ax, (panel, points) in zip(axes, panel_groups, strict=True):
        _draw_intervals(ax, points)
        ax.set_title(wrap_text(panel, 66 // len(panel_groups)))
        ax.grid(False, axis="y")
        ax.tick_params(axis="y", length=0)
    for ax in axes:
        configure_effect_axis(ax, "x", scale)

    axes[0].set_yticks(layout.position, layout.shown)
    axes[0].set_ylim(layout.height.sum() + 0.2, -0.2)
    for label, is_heading in zip(axes[0].get_yticklabels(), layout.is_heading, strict=True):
        label.set_fontweight("bold" if is_heading else "normal")
    measure = axis_prefix + labels.format_measure(scale)
    if len(panel_groups) > 1:
        figure.supxlabel(wrap_text(measure, 100))
    else:
        axes[0].set_xlabel(wrap_text(measure, 50))
        if "text" in rows:
            _draw_right_labels(axes[0], points.position, points.text)
    return figure


def _stack_effect_tables(effects_by_name: Mapping[str, EffectDraws], labels: DisplayLabels) -> pd.DataFrame:
    """Concatenate the tables of the effects, without their components, with a section for each cause."""
    rows = pd.concat(
        tabulate_effects(effects, effects.request.level).assign(label=name) for name, effects in effects_by_name.items()
    )
    rows = rows[rows.via == "all"] if "via" in rows else rows
    by_cause = "cause" in rows and rows.cause.nunique() > 1
    return rows.assign(
        section=rows.cause.map(labels.format_cause).map(capitalize_text) if by_cause else "",
        panel=[narrative.format_effect_name(effect, labels) for effect in rows.effect],
    )


def _compute_row_layout(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the section headings and row labels from the top, each with its height and y position."""
    entries = []
    for section, section_rows in rows.groupby("section", sort=False):
        if section:
            entries.append((section, None, wrap_text(section, _LABEL_WIDTH - 4), True))
        entries += [(section, label, wrap_text(label, _LABEL_WIDTH), False) for label in section_rows.label.unique()]
    layout = pd.DataFrame(entries, columns=["section", "label", "shown", "is_heading"])
    height = 1 + 0.7 * layout.shown.str.count("\n")
    space_above = np.where(layout.is_heading, 0.4, 0)
    return layout.assign(height=height + space_above, position=(height + space_above).cumsum() - height / 2)


def _draw_intervals(ax: Axes, points: pd.DataFrame) -> None:
    is_unreliable = points.get("is_unreliable", pd.Series(False, points.index)).to_numpy(bool)
    colours = points.effect.map(get_effect_colour).mask(is_unreliable, GREY)
    ax.hlines(points.position, points.lower, points.upper, color=colours)
    ax.scatter(
        points.estimate, points.position, s=26, c=colours.mask(is_unreliable, "white"), edgecolors=colours, zorder=3
    )


def _draw_right_labels(ax: Axes, y_positions: pd.Series, texts: pd.Series) -> None:
    right_axis = ax.secondary_yaxis("right")
    right_axis.set_ticks(y_positions, texts)
    right_axis.tick_params(length=0)
    right_axis.spines["right"].set_visible(False)
