"""The plot of each marker's observed and fitted course."""

import numpy as np
import pandas as pd

from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, substitute_labels
from gapmed_bayes.reporting.plots.style import (
    Figure,
    add_legend,
    create_panels,
    draw_reference_line,
    get_colour,
    set_figure_title,
    with_plot_style,
    wrap_text,
)


@with_plot_style
def plot_marker_curves(table: pd.DataFrame, level: float, labels: DisplayLabels) -> Figure:
    """Plot the mean change from entry, with a panel for each marker and a colour for each arm."""
    markers, arms = list(table.marker.unique()), list(table.arm.unique())
    figure, axes = create_panels(max(len(markers), 1), columns=2)
    for ax, marker in zip(axes, markers, strict=False):
        for arm, rows in table[table.marker == marker].groupby("arm", sort=False):
            colour = get_colour(arms.index(arm))
            time, estimate, lower, upper = (np.r_[0, rows[name]] for name in ("time", "estimate", "lower", "upper"))
            ax.fill_between(time, lower, upper, color=colour, alpha=0.2, linewidth=0)
            ax.plot(time, estimate, color=colour, label=substitute_labels(str(arm), labels))
            ax.plot(rows.time, rows.observed, "o", color=colour, markersize=4)
        draw_reference_line(ax, "y", 0)
        ax.set_title(wrap_text(capitalize_text(labels.format_column(marker)), 40))
        ax.set(xlabel=labels.append_time_unit("Time since entry"), ylabel="Mean change from entry")
    set_figure_title(
        figure,
        "Markers among the subjects still in follow-up: observed (points) and fitted (lines)",
        f"Shading: the means of {100 * level:g}% of the trials simulated from the fit",
    )
    add_legend(figure)
    return figure
