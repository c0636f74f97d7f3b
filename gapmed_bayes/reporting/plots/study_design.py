"""Plots of a study's design: its causal diagram, and its subjects' follow-up."""

from itertools import cycle

import numpy as np

from gapmed_bayes.data.follow_up import DROPOUT, FollowUp
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text, join_items
from gapmed_bayes.reporting.plots.style import (
    FIGURE_WIDTH,
    Figure,
    add_legend,
    create_panels,
    get_colour,
    get_effect_colour,
    with_plot_style,
    wrap_text,
)

_NODE_POSITIONS = {
    "exposure": (0.13, 0.2),
    "recurrences": (0.5, 0.53),
    "death": (0.87, 0.2),
    "covariates": (0.3, 0.9),
    "frailty": (0.78, 0.9),
}
_NODE_POSITIONS_WITH_MARKERS = {
    "exposure": (0.12, 0.17),
    "recurrences": (0.3, 0.58),
    "markers": (0.64, 0.58),
    "death": (0.89, 0.17),
    "covariates": (0.22, 0.92),
    "frailty": (0.86, 0.92),
}
_COVARIATE_WIDTH, _LINE_HEIGHT = 38, 0.17  # in characters, and in inches
_DEFAULT_ARROW_STYLE = {"color": "#777777", "linewidth": 1}

_MAX_SUBJECT_COUNT = 80
_DEATH_MARKERS, _PREVENTED_EVENT_MARKERS = "x+*", "D^sv"


@with_plot_style
def plot_causal_diagram(design: Design, exposure: str, randomised: bool, labels: DisplayLabels) -> Figure:
    """Draw the model's causal diagram, with its covariates. A `randomised` exposure has no incoming arrow."""
    covariates = [labels.format_column(name) for name in design.columns if name != exposure]
    names = {
        "exposure": capitalize_text(labels.format_column(exposure)) + (" (randomised)" if randomised else ""),
        "recurrences": capitalize_text(labels.recurrences),
        "death": capitalize_text(labels.death),
        "covariates": f"Covariates: {', '.join(covariates)}",
        "frailty": "Frailty (unobserved)",
    }
    if not covariates:
        del names["covariates"]
    if design.spec.frailty == "none":
        del names["frailty"]
    if design.markers:
        names["markers"] = capitalize_text(join_items([labels.format_column(each.name) for each in design.markers]))
    positions = _NODE_POSITIONS_WITH_MARKERS if design.markers else _NODE_POSITIONS
    texts = {node: wrap_text(name, _COVARIATE_WIDTH if node == "covariates" else 20) for node, name in names.items()}

    # The list of covariates grows upwards from its position, into a margin above the axes.
    height = 4.0 if design.markers else 3.0
    margin = _LINE_HEIGHT * texts.get("covariates", "").count("\n")
    x, y = positions["covariates"]
    positions = positions | {"covariates": (x, y + margin / 2 / height)}
    figure = Figure(figsize=(FIGURE_WIDTH, height + margin))
    ax = figure.add_axes((0, 0, 1, height / (height + margin)))
    ax.set_axis_off()
    boxes = {}
    for node, text in texts.items():
        box = {"boxstyle": "round,pad=0.6", "facecolor": "white", "linestyle": "--" if node == "frailty" else "-"}
        boxes[node] = ax.text(*positions[node], text, ha="center", va="center", bbox=box, fontsize=10)
    for (source, target), arrow_style in _build_arrow_styles(design, randomised).items():
        if source in boxes and target in boxes:
            end_patches = {"patchA": boxes[source].get_bbox_patch(), "patchB": boxes[target].get_bbox_patch()}
            arrow = {"arrowstyle": "-|>", **end_patches, **arrow_style}
            ax.annotate("", positions[target], positions[source], arrowprops=arrow, annotation_clip=False)
    indirect_y, direct_y = (0.3, 0.125) if design.markers else (0.33, 0.14)
    if design.mediators or design.markers:
        ax.text(0.5, indirect_y, "indirect (NIE)", ha="center", va="center", color=get_effect_colour("NIE"))
    ax.text(0.5, direct_y, "direct (NDE)", ha="center", va="center", color=get_effect_colour("NDE"))
    if labels.prevented:
        ax.text(0.5, 0.01, wrap_text(capitalize_text(labels.hypothetical_clause), 110), ha="center", va="bottom")
    return figure


def _build_arrow_styles(design: Design, randomised: bool) -> dict[tuple[str, str], dict]:
    """Return the style of each (source, target) arrow in the model's diagram."""
    indirect_style = {"color": get_effect_colour("NIE"), "linewidth": 2}
    latent_style = _DEFAULT_ARROW_STYLE | {"linestyle": "--"}
    arrows = {
        ("exposure", "death"): {"color": get_effect_colour("NDE"), "linewidth": 2},
        ("exposure", "recurrences"): indirect_style,
        ("covariates", "recurrences"): _DEFAULT_ARROW_STYLE,
        ("covariates", "death"): _DEFAULT_ARROW_STYLE | {"connectionstyle": "arc3,rad=-0.2"},
        ("frailty", "recurrences"): latent_style,
    }
    if design.mediators:
        arrows["recurrences", "death"] = indirect_style
    if len(design.find_parameter_indices("loading")):
        arrows["frailty", "death"] = latent_style
    if not randomised:
        arrows["covariates", "exposure"] = _DEFAULT_ARROW_STYLE
    if design.markers:
        feedback_style = indirect_style | {"connectionstyle": "arc3,rad=-0.12"}
        arrows |= {
            ("exposure", "markers"): indirect_style,
            ("markers", "death"): indirect_style,
            ("markers", "recurrences"): feedback_style,
            ("covariates", "markers"): _DEFAULT_ARROW_STYLE,
            ("covariates", "death"): _DEFAULT_ARROW_STYLE | {"connectionstyle": "angle3,angleA=4,angleB=97"},
            ("frailty", "markers"): latent_style,
        }
        if any(marker.mediators for marker in design.markers):
            arrows["recurrences", "markers"] = feedback_style
    return arrows


@with_plot_style
def plot_follow_up(data: FollowUp) -> Figure:
    """Plot a timeline for each subject, or for a sample evenly spaced by rank of exit time. No ids are shown."""
    labels = DisplayLabels.from_data(data)
    exit_order = np.argsort(data.exit, kind="stable")
    sample = data.select_subjects(exit_order[np.unique(np.linspace(0, len(data) - 1, _MAX_SUBJECT_COUNT).astype(int))])
    figure, (ax,) = create_panels(1, height=4.0)
    ax.hlines(np.arange(len(sample)), 0, sample.exit, color="#BBBBBB", linewidth=0.8)
    if sample.has_episodes:
        episodes = sample.recurrences.to_episodes()
        ends = np.minimum(episodes.end, sample.exit[episodes.subject])
        ax.hlines(episodes.subject, episodes.start, ends, color="#333333", linewidth=2, label="in an episode")
    for index, name in enumerate(sample.types):
        onsets = sample.select_recurrences(name)
        label = labels.format_event(name)
        ax.plot(onsets.time, onsets.subject, "o", markersize=2.5, color=get_colour(2 * index), label=label)
    for index, name in enumerate(sample.causes):
        dead = np.flatnonzero(sample.mark_deaths(name))
        marker = _DEATH_MARKERS[index % len(_DEATH_MARKERS)]
        label = labels.format_event(name) if len(sample.causes) == 1 else labels.format_cause(name)
        ax.plot(sample.exit[dead], dead, marker, markersize=5, color=get_colour(2 * index + 1), label=label)
    times_by_event = dict(sample.intercurrent)
    if sample.dropped_out is not None:
        times_by_event[DROPOUT] = np.where(sample.dropped_out, sample.exit, np.inf)
    for (name, times), marker in zip(times_by_event.items(), cycle(_PREVENTED_EVENT_MARKERS)):
        subjects = np.flatnonzero(np.isfinite(times))
        ax.plot(
            times[subjects],
            subjects,
            marker,
            markersize=4,
            color="black",
            fillstyle="none",
            label=labels.format_event(name),
        )
    ax.set(xlabel=labels.append_time_unit("Time since entry"), yticks=[])
    ax.set_ylabel(f"{len(sample)} of {len(data):,} subjects, by length of follow-up")
    add_legend(figure)
    return figure
