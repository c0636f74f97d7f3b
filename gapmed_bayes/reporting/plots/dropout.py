"""The tipping-point plot of the sensitivity to dropout."""

from gapmed_bayes.diagnostics.dropout import TippingPoint
from gapmed_bayes.diagnostics.sensitivity import Sensitivity
from gapmed_bayes.effects.estimands import EFFECTS
from gapmed_bayes.effects.summaries import select_last_time
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting import narrative
from gapmed_bayes.reporting.plots.style import (
    GREY,
    Figure,
    add_legend,
    configure_effect_axis,
    configure_ratio_axis,
    create_panels,
    draw_band,
    get_effect_colour,
    wrap_text,
)
from gapmed_bayes.reporting.tables import get_first_variant


def plot_dropout_ratios(result: Sensitivity, labels: DisplayLabels) -> Figure:
    """Plot each effect at the last time against the ratio, with a row of panels for each arm."""
    request = get_first_variant(result).request
    rows = select_last_time(result.table).drop_duplicates(["arm", "dropout", "effect"])
    figure, axes = create_panels(2 * len(EFFECTS), height=2.5, sharex=True, sharey=True)
    for row_axes, arm in zip(axes.reshape(2, -1), (request.reference, request.comparison), strict=True):
        for ax, effect in zip(row_axes, EFFECTS, strict=True):
            curve = rows[(rows.arm == arm) & (rows.effect == effect)]
            draw_band(ax, curve.dropout, curve, get_effect_colour(effect))
            ax.set_xlabel(wrap_text(f"Hazard ratio after dropout under {labels.format_arm(request.exposure, arm)}", 32))
            ax.tick_params(labelbottom=True)
            for point in result.tipping_points:
                if isinstance(point, TippingPoint) and (point.effect, point.arm) == (effect, arm):
                    label = "The interval reaches the null value"
                    ax.axvline(point.ratio, color=GREY, linestyle="--", linewidth=0.8, label=label)
    for ax, effect in zip(axes, EFFECTS, strict=False):
        ax.set_title(wrap_text(narrative.format_effect_name(effect, labels), 30))
    for ax in axes:
        configure_ratio_axis(ax, "x")
        configure_effect_axis(ax, "y", request.scale)
    figure.supylabel(wrap_text(labels.format_measure(request.scale), 60))
    add_legend(figure)
    return figure
