"""The style of every figure, and the marks that figures share."""

import io
import math
import re
import textwrap
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib import figure, ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_pdf import PdfPages

from gapmed_bayes.core.formatting import SCALES
from gapmed_bayes.effects.estimands import EFFECTS

# Okabe and Ito's palette, which stays distinct under colour blindness.
COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000")
GREY = "#555555"
_UNLABELLED = re.compile(r"(_child\d+|_nolegend_)?")
_STYLE: Any = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.titlesize": 10,
    "grid.color": "#EBEBEB",
    "font.size": 9.5,
    "figure.titlesize": 10.5,
    "figure.labelsize": 9.5,
    "legend.frameon": False,
    "text.parse_math": False,  # users' names may hold dollar signs
    "pdf.fonttype": 42,  # journals reject Type 3 fonts, and editors cannot change their text
}

# In inches. A figure this wide keeps its text readable on a page, or across a journal's two columns.
FIGURE_WIDTH = 8.0
_CHARACTERS_PER_INCH, _LINE_HEIGHT = 12.5, 0.18

AxisName = Literal["x", "y"]


def with_plot_style[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that it runs under the package's Matplotlib style."""
    return mpl.rc_context(_STYLE)(function)


class Figure(figure.Figure):
    """A figure that is displayed once in a notebook, and needs neither pyplot nor a display."""

    @with_plot_style
    def draw(self, renderer: Any) -> None:
        super().draw(renderer)

    @with_plot_style
    def savefig(self, *arguments: Any, **options: Any) -> None:
        super().savefig(*arguments, **options)

    def to_png(self, dpi: int = 150) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=dpi)
        return buffer.getvalue()

    def _repr_png_(self) -> bytes:
        return self.to_png(100)


@with_plot_style
def render_pdf(pages: Iterable[Figure]) -> bytes:
    """Return a PDF with a page for each figure. It has no creation date, so that the file is reproducible."""
    with PdfPages(buffer := io.BytesIO(), metadata={"CreationDate": None}) as file:
        for page in pages:
            file.savefig(page)
    return buffer.getvalue()


def get_colour(index: int) -> str:
    return COLOURS[index % len(COLOURS)]


def create_panels(
    panel_count: int, columns: int = 3, height: float = 3.2, width: float = FIGURE_WIDTH, **subplot_options: Any
) -> tuple[Figure, np.ndarray]:
    """Return a new figure and a flat array of `panel_count` axes. Sizes are in inches, and `height` is of one row."""
    columns = min(panel_count, columns)
    row_count = math.ceil(panel_count / columns)
    figure = Figure(figsize=(width, 0.5 + height * row_count), layout="constrained")
    axes = figure.subplots(row_count, columns, squeeze=False, **subplot_options).ravel()
    for unused_ax in axes[panel_count:]:
        unused_ax.remove()
    return figure, axes[:panel_count]


def set_log_ticks(axis: Axis) -> None:
    """Set decimal tick labels on a log axis. Call it after the axis limits are set."""
    low, high = axis.get_view_interval()
    digits = (1, 1.5, 2, 3, 5, 7) if high < 7 * low else (1, 2, 5) if high < 300 * low else (1,)
    is_narrow = high < 2.5 * low  # too few of those digits would fall on the axis
    axis.set_major_locator(ticker.MaxNLocator(4, steps=[1, 2, 5, 10]) if is_narrow else ticker.LogLocator(subs=digits))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def add_legend(figure: Figure) -> None:
    """Add one legend below the figure for the labelled artists of all its axes.

    Matplotlib drops a label that starts with an underscore, as a user's may, so such labels are prefixed with a space.
    """
    artists = [artist for axes in figure.axes for artist in (*axes.collections, *axes.lines, *axes.patches)]
    labelled = {str(artist.get_label()): artist for artist in artists}
    entries = {label: artist for label, artist in labelled.items() if not _UNLABELLED.fullmatch(label)}
    if entries:
        column_count = min(len(entries), 4)
        labels = [textwrap.fill(re.sub("^_", " _", label), 110 // column_count) for label in entries]
        figure.legend(entries.values(), labels, loc="outside lower center", ncols=column_count)


def get_effect_colour(effect: str) -> str:
    return get_colour(EFFECTS.index(effect))


def draw_band(ax: Axes, x: pd.Series, rows: pd.DataFrame, colour: str) -> None:
    """Draw the estimates of `rows` as a line, and their intervals as a shaded band."""
    ax.fill_between(x, rows.lower, rows.upper, color=colour, alpha=0.2, linewidth=0)
    ax.plot(x, rows.estimate, color=colour, marker="o" if len(x) <= 15 else None, markersize=3)
    if len(x) == 1:
        ax.vlines(x, rows.lower, rows.upper, color=colour)


def configure_effect_axis(ax: Axes, axis_name: AxisName, scale: str) -> None:
    """Draw the null-effect line and format the ticks in display units. Call it after all the data are drawn."""
    effect_scale = SCALES[scale]
    draw_reference_line(ax, axis_name, effect_scale.null)
    if effect_scale.is_ratio:
        configure_ratio_axis(ax, axis_name)
    else:
        axis = ax.xaxis if axis_name == "x" else ax.yaxis
        axis.set_major_locator(ticker.MaxNLocator("auto", steps=[1, 2, 5, 10]))
        axis.set_major_formatter(partial(format_scaled_tick, effect_scale.factor))


def configure_ratio_axis(ax: Axes, axis_name: AxisName) -> None:
    """Give an axis a log scale with decimal tick labels."""
    ax.set(**{f"{axis_name}scale": "log"})
    set_log_ticks(ax.xaxis if axis_name == "x" else ax.yaxis)


def draw_reference_line(ax: Axes, axis_name: AxisName, value: float) -> None:
    draw = ax.axvline if axis_name == "x" else ax.axhline
    draw(value, color=GREY, linewidth=0.8, zorder=1)


def set_figure_title(figure: Figure, *paragraphs: str) -> None:
    """Set a wrapped title, and increase the figure's height for each line after the second."""
    max_line_length = int(_CHARACTERS_PER_INCH * figure.get_figwidth())
    text = "\n".join(wrap_text(paragraph, max_line_length) for paragraph in paragraphs if paragraph)
    figure.suptitle(text)
    figure.set_figheight(figure.get_figheight() + _LINE_HEIGHT * max(0, len(text.splitlines()) - 2))


def wrap_text(text: str, width: int) -> str:
    """Wrap `text` to `width` characters, keeping a trailing parenthesis, such as a unit, on one line if it fits."""
    before, bracket, inside = text.rpartition(" (")
    if len(text) > width and bracket and inside.endswith(")") and max(len(before), len(inside) + 1) <= width:
        return f"{before}\n({inside}"
    return textwrap.fill(text, width, break_on_hyphens=False)


def format_scaled_tick(factor: float, value: float, tick_index: int | None) -> str:
    """Return the tick label of `value` multiplied by `factor`."""
    return ticker.Formatter.fix_minus(f"{round(factor * value, 12):zg}")
