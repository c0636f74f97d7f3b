"""Plots of the fitted hazards: baselines, site effects, hazard ratios and mediator curves."""

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from gapmed_bayes.data.follow_up import DEATH, RECURRENCE
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, join_items
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.reporting.hazard_tables import BY_COUNT, BY_TIME
from gapmed_bayes.reporting.narrative import describe_baseline_state
from gapmed_bayes.reporting.plots.style import (
    Figure,
    configure_ratio_axis,
    create_panels,
    draw_band,
    draw_reference_line,
    get_colour,
    set_figure_title,
    set_log_ticks,
    with_plot_style,
    wrap_text,
)

# Above these counts, strata are drawn without bands and labels, and sites without labels.
_MAX_BAND_COUNT, _MAX_SITE_LABEL_COUNT = 6, 40


@with_plot_style
def plot_baselines(table: pd.DataFrame, design: Design, level: float, labels: DisplayLabels) -> Figure:
    """Plot the baseline hazards, with a panel for each hazard and gap class and a curve for each stratum."""
    table = table.assign(**{name: table.get(name) for name in ("stratum", "class")})
    panel_keys = [(hazard, gap_class) for hazard in design.hazards for gap_class in range(hazard.baseline.class_count)]
    figure, axes = create_panels(len(panel_keys), columns=2 if len(panel_keys) == 4 else 3, height=2.8)
    for ax, (hazard, gap_class) in zip(axes, panel_keys, strict=True):
        rows = table[(table.event == hazard.event) & (table["class"].astype(float).fillna(1) == gap_class + 1)]
        show_bands = len(hazard.baseline.strata) <= _MAX_BAND_COUNT
        for index, (stratum, curve) in enumerate(rows.groupby("stratum", sort=False, dropna=False)):
            name = labels.format_group(hazard.spec.strata, stratum) if hazard.spec.strata and show_bands else None
            colour = get_colour(index if show_bands else 0)
            _draw_baseline(ax, curve, hazard.spec.baseline == "spline", colour, show_bands, name)
        ax.set_title(wrap_text(_format_panel_title(hazard, gap_class, labels), 30))
        ax.set_xlabel(wrap_text(labels.append_time_unit(_get_time_axis_label(hazard)), 32))
        ax.set_ylabel(
            f"Hazard per {labels.time_unit.removesuffix('s')}" if labels.time_unit else "Hazard per time unit"
        )
        configure_ratio_axis(ax, "y")
        if hazard.spec.strata and show_bands:
            ax.legend(fontsize="small")
    set_figure_title(
        figure,
        f"Baseline hazards, at average covariates and a frailty of 0. Shading: {100 * level:g}% intervals.",
        describe_baseline_state(labels),
    )
    return figure


def _draw_baseline(
    ax: Axes, rows: pd.DataFrame, is_spline: bool, colour: str, show_band: bool, name: str | None
) -> None:
    """Draw one baseline as a step function, or through the midpoints of its steps if it is a spline."""
    starts, ends = rows["from"].to_numpy(), rows["to"].to_numpy()
    if is_spline:
        midpoints = (starts + ends) / 2
        # The last step runs to the end of follow-up, so it counts as no wider than the one before it.
        midpoints[-1] = min(midpoints[-1], starts[-1] + np.ptp(starts[-2:]) / 2)
        x, rows = np.r_[0, midpoints, ends[-1]], rows.iloc[[0, *range(len(rows)), -1]]
    else:
        x, rows = _expand_steps(rows)
    ax.plot(x, rows.estimate, color=colour, linewidth=1.5 if show_band else 0.5, label=name)
    if show_band:
        ax.fill_between(x, rows.lower, rows.upper, color=colour, alpha=0.2, linewidth=0)


def _format_panel_title(hazard: Hazard, gap_class: int, labels: DisplayLabels) -> str:
    name = labels.format_hazard(hazard)
    if (arms := hazard.arms) is not None:
        return f"{name} (at risk: {join_items([labels.format_arm(arms.exposure, each) for each in arms.levels])})"
    class_count = hazard.baseline.class_count
    if class_count == 1:
        return name
    return f"{name} {gap_class + 1}{' and later' if gap_class == class_count - 1 else ''}"


def _get_time_axis_label(hazard: Hazard) -> str:
    if hazard.role is Role.EPISODE_END:
        return "Time in the episode"
    return "Gap time" if hazard.baseline.uses_gap_clock else "Time since entry"


@with_plot_style
def plot_site_effects(table: pd.DataFrame, design: Design, level: float, labels: DisplayLabels) -> Figure:
    """Plot the site effects, with a panel for each hazard and the sites sorted by their effect on the last hazard."""
    assert design.sites is not None
    hazards = [design.hazards[index] for index in design.sites.hazards]
    column = design.sites.column
    order = np.argsort(table.estimate[table.event == hazards[-1].event].to_numpy())
    show_labels = len(order) <= _MAX_SITE_LABEL_COUNT
    figure, axes = create_panels(len(hazards), height=0.9 + 0.17 * min(len(order), _MAX_SITE_LABEL_COUNT), sharey=True)
    for index, (ax, hazard) in enumerate(zip(axes, hazards, strict=True)):
        rows = table[table.event == hazard.event].iloc[order]
        y_positions = np.arange(len(order))
        ax.hlines(y_positions, rows.lower, rows.upper, color=get_colour(index), linewidth=1 if show_labels else 0.4)
        ax.plot(rows.estimate, y_positions, "o", color=get_colour(index), markersize=4 if show_labels else 1.2)
        ax.set(title=wrap_text(labels.format_hazard(hazard), 30), xlabel="Hazard ratio", ylim=(-1, len(order)))
        tick_labels = [labels.format_value(column, site) for site in rows.site] if show_labels else []
        ax.set_yticks(range(len(tick_labels)), tick_labels)
        draw_reference_line(ax, "x", 1)
        configure_ratio_axis(ax, "x")
    axes[0].set_ylabel(capitalize_text(labels.format_column(column)))
    set_figure_title(figure, f"Each site's hazards against those of a typical site, with {100 * level:g}% intervals.")
    return figure


@with_plot_style
def plot_exposure_curves(table: pd.DataFrame, exposure: str, level: float, labels: DisplayLabels) -> Figure:
    """Draw a panel for each contrast and hazard, with a curve for each history."""
    groups = list(table.groupby(["comparison", "event"], sort=False))
    figure, axes = create_panels(len(groups), columns=2, height=3.0)
    reference = labels.format_value(exposure, table.reference.iloc[0])
    has_one_contrast = table.comparison.nunique() == 1
    for ax, ((comparison, event), rows) in zip(axes, groups, strict=True):
        for index, (history, steps) in enumerate(rows.groupby("history", sort=False)):
            _draw_steps(ax, steps, get_colour(index), history.replace("recurrence", labels.recurrence))
        heading = capitalize_text(labels.format_event(event))
        ax.set_title(
            wrap_text(heading if has_one_contrast else f"{heading}, {labels.format_arm(exposure, comparison)}", 45)
        )
        _label_axes(ax, labels.append_time_unit("Time since entry"))
        if rows.history.nunique() > 1:
            ax.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.22))
    arm = f"each level of {labels.format_column(exposure)}"
    if has_one_contrast:
        arm = labels.format_arm(exposure, table.comparison.iloc[0])
    heading = f"Hazard ratios of {arm} against {reference}, given {labels.format_conditions('the frailty')}."
    set_figure_title(figure, heading, f"Shading: {100 * level:g}% intervals.")
    return figure


@with_plot_style
def plot_recurrence_curves(table: pd.DataFrame, level: float, labels: DisplayLabels) -> Figure:
    """Draw a panel for each event type's trend, and one for its dependence on the count."""
    groups = list(table.groupby(["event", "curve"], sort=False))
    figure, axes = create_panels(len(groups), columns=2, height=2.8)
    for ax, ((event, curve), rows) in zip(axes, groups, strict=True):
        if curve == BY_TIME:
            _draw_steps(ax, rows, get_colour(0))
        else:
            draw_band(ax, rows["to"], rows, get_colour(1))
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        against = "against the mean over time" if curve == BY_TIME else "against no previous event"
        ax.set_title(wrap_text(f"{capitalize_text(labels.format_event(event))}, {against}", 45))
        _label_axes(
            ax, labels.append_time_unit("Time since entry") if curve == BY_TIME else "Number of previous events"
        )
    conditions = labels.format_conditions("the frailty")
    heading = (
        f"The hazard of {labels.format_hazard_event(RECURRENCE)} by time since entry and by count, given {conditions}."
    )
    set_figure_title(figure, heading, f"Shading: {100 * level:g}% intervals.")
    return figure


def _draw_steps(ax: Axes, rows: pd.DataFrame, line_colour: str, label: str | None = None) -> None:
    """Draw the estimates and intervals of `rows` as step functions over their periods."""
    times, repeated = _expand_steps(rows)
    ax.fill_between(times, repeated.lower, repeated.upper, color=line_colour, alpha=0.18, linewidth=0)
    ax.plot(times, repeated.estimate, color=line_colour, linewidth=1.5, label=label)


def _expand_steps(rows: pd.DataFrame) -> tuple[np.ndarray, pd.DataFrame]:
    """Return the start and the end of each row's period, and `rows` with each row repeated to match."""
    return rows[["from", "to"]].to_numpy().ravel(), rows.iloc[np.repeat(np.arange(len(rows)), 2)]


def _label_axes(ax: Axes, x_label: str) -> None:
    draw_reference_line(ax, "y", 1)
    ax.set(xlabel=x_label, ylabel="Hazard ratio")
    configure_ratio_axis(ax, "y")


@with_plot_style
def plot_mediator_curves(table: pd.DataFrame, level: float, labels: DisplayLabels) -> Figure:
    """Plot the mediator's hazard ratio curves, with a row of panels for each cause and event type."""
    table = table.assign(cause=table.get("cause", DEATH), type=table.get("type", RECURRENCE))
    panel_groups = list(table.groupby(["cause", "type", "curve"], sort=False))
    figure, axes = create_panels(len(panel_groups), columns=2, height=2.8)
    for ax, ((cause, event_type, curve), rows) in zip(axes, panel_groups, strict=True):
        if curve == BY_COUNT:
            draw_band(ax, rows["to"], rows, get_colour(0))
            heading = f"Lasting effect, against no {labels.recurrence}"
            ax.set_xlabel(wrap_text(f"Number of previous {labels.recurrences}", 45))
            ax.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        else:
            edges = np.r_[rows["to"].iloc[0] / 3, rows["to"]]  # a log axis cannot start at 0
            ax.stairs(rows.upper, edges, baseline=rows.lower, fill=True, color=get_colour(1), alpha=0.2, linewidth=0)
            ax.stairs(rows.estimate, edges, baseline=None, color=get_colour(1), linewidth=1.5)
            heading = "Transient effect, on top of the lasting one"
            ax.set(xscale="log", xlim=(edges[0], edges[-1]))
            ax.set_xlabel(wrap_text(labels.append_time_unit(f"Time since the last {labels.recurrence}"), 45))
            set_log_ticks(ax.xaxis)
        draw_reference_line(ax, "y", 1)
        ax.set_title(
            wrap_text(heading if event_type == RECURRENCE else f"{labels.format_event(event_type)}: {heading}", 45)
        )
        ax.set(yscale="log", ylabel=wrap_text(f"Hazard ratio of {labels.format_cause(cause)}", 32))
        ax.set_ylim(rows.lower.min() / 1.2, rows.upper.max() * 1.2)
        set_log_ticks(ax.yaxis)
    heading = (
        f"The hazard of {labels.death} after {labels.recurrences}, given {labels.format_conditions('the frailty')}."
    )
    set_figure_title(figure, heading, f"Shading: {100 * level:g}% intervals.")
    return figure
