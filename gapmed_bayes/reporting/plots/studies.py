"""Plots of simulation studies and of power."""

import numpy as np
import pandas as pd
from matplotlib import ticker

from gapmed_bayes.effects.estimands import EFFECTS
from gapmed_bayes.model.labels import DisplayLabels, append_unit
from gapmed_bayes.reporting import narrative
from gapmed_bayes.reporting.plots.style import GREY, Figure, add_legend, create_panels, get_colour, with_plot_style
from gapmed_bayes.studies.study import compute_wilson_interval

_TARGET_POWER = 0.8
_PANEL_WIDTH = 3.2  # in inches
_MAX_TIME_COUNT, _MAX_TICK_COUNT = 4, 6


@with_plot_style
def plot_study(table: pd.DataFrame, metadata: dict) -> Figure:
    """Plot the coverage, bias and power of the estimates of NDE, NIE, TE and the NIE's parts, for the first cause."""
    if "via" in table:
        table = table.assign(effect=table.effect.where(table.via == "all", "NIE via " + table.via))
    table = table.drop_duplicates(["model", "effect", "time"])
    effects = list(dict.fromkeys([*EFFECTS, *table.effect]))
    width = len(effects) * _PANEL_WIDTH
    figure, axes = create_panels(3 * len(effects), len(effects), 2.4, width, sharex=True, sharey="row")
    x_offset = 0.015 * (np.ptp(table.time) or table.time.max())
    for column_axes, effect in zip(axes.reshape(3, -1).T, effects, strict=True):
        for index, (model, rows) in enumerate(table[table.effect == effect].groupby("model", sort=False)):
            fit_count = rows.replicates - rows.failed
            errors = (
                _compute_error_bars(rows.coverage, fit_count),
                1.96 * rows.empirical_sd / fit_count**0.5,
                _compute_error_bars(rows.power, fit_count),
            )
            for ax, metric, error in zip(column_axes, (rows.coverage, rows.bias, rows.power), errors, strict=True):
                x = rows.time + index * x_offset
                ax.errorbar(x, metric, error, fmt="o-", markersize=4, linewidth=1, color=get_colour(index), label=model)
        coverage_ax, bias_ax, power_ax = column_axes
        coverage_ax.set_title(effect if "via" in table else narrative.EFFECT_NAMES[effect])
        coverage_ax.axhline(metadata["level"], color=GREY, linewidth=0.8, linestyle="--")
        bias_ax.axhline(0, color=GREY, linewidth=0.8, linestyle="--")
        power_ax.set_xlabel(append_unit("Time", metadata["time_unit"]))
    for ax, label in zip(axes[:: len(effects)], ("Coverage", "Bias", "Power"), strict=True):
        ax.set_ylabel(label)
    measure_name = narrative.format_raw_measure(metadata["scale"], DisplayLabels(metadata["time_unit"]))
    figure.suptitle(f"{measure_name}. Bars: 95% Monte Carlo intervals.")
    add_legend(figure)
    return figure


def _compute_error_bars(proportion: pd.Series, trial_count: pd.Series) -> np.ndarray:
    """Return the distances from each `proportion` to the lower and upper limits of its Wilson interval."""
    interval = compute_wilson_interval(proportion, trial_count)
    return np.array([proportion - interval.lower, interval.upper - proportion])


@with_plot_style
def plot_power_curve(table: pd.DataFrame, metadata: dict) -> Figure:
    """Plot power against sample size, with a panel for each model and cause.

    `table` is `StudyResult.power()`. Each panel has one line for each of up to `_MAX_TIME_COUNT` times.
    """
    if "via" in table:
        table = table[table.via == "all"]
    sample_sizes = np.unique(table.n)
    times = np.unique(table.time)
    # Select evenly spaced indices, always including the last time.
    times = times[np.unique(np.linspace(len(times) - 1, 0, _MAX_TIME_COUNT).round().astype(int))]
    x_offsets = 0.012 * np.ptp(sample_sizes) * (np.arange(len(times)) - (len(times) - 1) / 2)
    by_panel = table.groupby(["model", "cause"] if "cause" in table else ["model"], sort=False)
    width = _PANEL_WIDTH * np.clip(by_panel.ngroups, 2, 3)
    figure, axes = create_panels(by_panel.ngroups, height=3.6, width=width, sharey=True)
    for ax, (names, rows) in zip(axes, by_panel, strict=True):
        for index, (time, x_offset) in enumerate(zip(times, x_offsets, strict=True)):
            curve = rows[rows.time == time]
            error_bars = [curve.power - curve.lower, curve.upper - curve.power]
            label = f"At {time:g} {metadata['time_unit']}" if metadata["time_unit"] else f"At time {time:g}"
            x = curve.n + x_offset
            ax.errorbar(x, curve.power, error_bars, fmt="o-", markersize=4, color=get_colour(index), label=label)
        ax.axhline(_TARGET_POWER, color=GREY, linewidth=0.8, linestyle="--")
        ax.set(title=", ".join(name for name in map(str, names) if name != "all"), ylim=(-0.03, 1.03))
        ax.set_xlabel("Subjects in the trial")
        ax.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,.0f}"))
        if len(sample_sizes) <= _MAX_TICK_COUNT and np.diff(sample_sizes).min() > np.ptp(sample_sizes) / 8:
            ax.set_xticks(sample_sizes)
        ax.yaxis.set_major_formatter(ticker.PercentFormatter(1))
    metric_name = "Assurance" if metadata["assurance"] else "Power"
    figure.supylabel(metric_name)
    measure_name = narrative.format_raw_measure(metadata["scale"], DisplayLabels(metadata["time_unit"]))
    figure.suptitle(
        f"{metric_name} for the {table.effect.iloc[0]}. {measure_name}.\n"
        f"Trials use {100 * metadata['level']:g}% intervals. Bars: 95% Monte Carlo intervals."
    )
    add_legend(figure)
    return figure
