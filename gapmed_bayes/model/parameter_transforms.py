"""Transforms between the parameter vector and the named parameters that users see."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gapmed_bayes.model.cuts import find_piece_index
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.marker import MarkerParameters
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.terms import time_varying
from gapmed_bayes.model.terms.frailty import compute_mixture_parameters
from gapmed_bayes.model.terms.states import INTERCURRENT_EFFECT, MARKER_EFFECT

DIMS = {
    "recurrent_coef": "recurrent_term",
    "episode_coef": "episode_term",
    "terminal_coef": "terminal_term",
    "mediator_coef": "mediator_term",
    "bend_coef": "bend_term",
    "aftermath_coef": "aftermath_term",
    **{group: group.replace("_coef", "_term") for group in time_varying.GROUPS},
    "frailty_scale": None,
    "frailty_shape": "shape_parameter",
    "recurrent_loading": "recurrent_process",
    "episode_loading": None,
    "loading": "cause",
    "count_loading": "interacting_cause",
    "own_loading": "cause",
    "site_sd": "site_hazard",
    "site_correlation": "site_hazards",
    "recurrent_log_rate": "recurrent_piece",
    "episode_log_rate": "episode_piece",
    "terminal_log_rate": "terminal_piece",
    MARKER_EFFECT: "marker_effect_term",
    "marker_coef": "marker_term",
    time_varying.MARKER_TREND: "marker_trend_term",
    time_varying.MARKER_EXPOSURE_BY_TIME: "marker_exposure_time_term",
    **dict.fromkeys(["marker_loading", *(f"marker_{name}" for name in MarkerParameters._fields)], "marker"),
    INTERCURRENT_EFFECT: "intercurrent_effect_term",
    "intercurrent_coef": "intercurrent_term",
    "intercurrent_loading": "intercurrent_event",
    "intercurrent_log_rate": "intercurrent_piece",
    "dropout_coef": "dropout_term",
    "dropout_loading": None,
    "dropout_log_rate": "dropout_piece",
    time_varying.INTERCURRENT_HISTORY: "history_term",
}
SITE_GROUPS = ("site_sd", "site_correlation")
# The paper's loadings are per unit of ν.
DELTA_GROUPS = {
    "delta1": "loading",
    "delta2": "count_loading",
    "recurrent_delta": "recurrent_loading",
    "episode_delta": "episode_loading",
    "marker_delta": "marker_loading",
    "intercurrent_delta": "intercurrent_loading",
    "dropout_delta": "dropout_loading",
}


def get_group_labels(design: Design) -> dict[str, list[str]]:
    """Return the labels in each parameter group that the design has. A scalar's only label is the empty string."""
    labels_by_group = {
        group: [design.parameters[index].label for index in design.find_parameter_indices(group)] for group in DIMS
    }
    return {group: names for group, names in labels_by_group.items() if names}


def get_dims(design: Design) -> dict[str, list[str]]:
    """Return the dimension names of each non-scalar named parameter."""
    dims_by_group = {group: [str(DIMS[group])] for group, names in get_group_labels(design).items() if names != [""]}
    delta_dims = {delta: dims_by_group[group] for delta, group in DELTA_GROUPS.items() if group in dims_by_group}
    marker_dims = {name: ["marker"] for name in ("marker_sd", "marker_autocorrelation") if design.markers}
    return dims_by_group | delta_dims | marker_dims


def get_coords(design: Design) -> dict[str, list[str]]:
    """Return the coordinate labels of each dimension."""
    return {str(DIMS[group]): names for group, names in get_group_labels(design).items() if names != [""]}


def to_named_parameters(design: Design, parameter_vector: np.ndarray) -> dict[str, np.ndarray]:
    """Convert parameter vectors, which may have leading axes, to named parameters, including the derived ones."""
    offsets, cumulative = compute_centring_matrices(design)
    parameter_vector = parameter_vector[..., : len(design.parameters)]
    uncentred = (parameter_vector - parameter_vector @ offsets.T) * np.exp(parameter_vector @ cumulative.T)
    named = {}
    for group, names in get_group_labels(design).items():
        indices = design.find_parameter_indices(group)
        named[group] = uncentred[..., indices[0] if names == [""] else indices]
    return named | compute_derived_parameters(design, named, np)


def compute_derived_parameters(design: Design, named: Mapping[str, Any], xp: Any) -> dict[str, Any]:
    """Return the parameters that are derived from the markers' and the frailty's. `xp` is NumPy or PyTensor."""
    derived = {}
    if design.markers:
        derived["marker_sd"] = xp.exp(named["marker_log_sd"])
        derived["marker_autocorrelation"] = xp.exp(-xp.exp(named["marker_log_decay"]))
    if "frailty_scale" not in named:
        return derived
    scale = named["frailty_scale"]
    derived["frailty_variance"] = scale**2
    for delta, group in DELTA_GROUPS.items():
        if group in named:
            derived[delta] = named[group] / (scale if named[group].ndim == scale.ndim else scale[..., None])
    if "own_loading" in named:
        derived["frailty_correlation"] = named["loading"] / xp.sqrt(named["loading"] ** 2 + named["own_loading"] ** 2)
    if design.spec.frailty == "mixture":
        mixture_parameters = compute_mixture_parameters(*(xp.exp(named["frailty_shape"][..., i]) for i in range(3)))
        derived["frailty_skewness"] = sum(
            w * mean * (mean**2 + 3 * var) for w, mean, var in zip(*mixture_parameters, strict=True)
        )
    return derived


def flatten_named_parameters(design: Design, named: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Return each scalar parameter under its full name, such as `group[label]`."""
    dims_by_group = get_dims(design)
    names = get_coords(design)
    flat: dict[str, np.ndarray] = {}
    for group, draws in named.items():
        if group in dims_by_group:
            (dimension,) = dims_by_group[group]
            flat |= {f"{group}[{label}]": draws[..., i] for i, label in enumerate(names[dimension])}
        else:
            flat[group] = draws
    return flat


def from_named_parameters(design: Design, named: Mapping[Any, Any]) -> np.ndarray:
    """Return the parameter vector, without group effects. This is the inverse of `to_named_parameters`."""
    parameter_vector = np.zeros((*np.shape(named["terminal_log_rate"])[:-1], len(design.parameters)))
    for group, names in get_group_labels(design).items():
        indices = design.find_parameter_indices(group)
        parameter_vector[..., indices[0] if names == [""] else indices] = named[group]
    offsets, cumulative = compute_centring_matrices(design)
    return (parameter_vector + parameter_vector @ offsets.T) * np.exp(-parameter_vector @ cumulative.T)


def compute_centring_matrices(design: Design) -> tuple[np.ndarray, np.ndarray]:
    """Return matrices for what centring adds to each intercept, and to the log of each `cumulative` coefficient."""
    parameter_count = len(design.parameters)
    by_coefficient_set = np.zeros((len(design.coefficients), parameter_count))
    np.put_along_axis(by_coefficient_set, design.coefficients, design.center, axis=1)
    by_coefficient_set[:, ZERO] = 0
    offsets = np.zeros((parameter_count, parameter_count))
    cumulative = np.zeros((parameter_count, parameter_count))
    for hazard in design.hazards:
        baseline, set_index = hazard.baseline, hazard.covariates.set_index
        for stratum, gap_class in np.ndindex(baseline.first_piece.shape):
            piece_ends = np.r_[baseline.cuts[gap_class], np.inf]
            period = 0 if baseline.uses_gap_clock else find_piece_index(hazard.covariates.periods, piece_ends)
            offsets[baseline.get_piece_indices(stratum, gap_class)] = by_coefficient_set[set_index[gap_class, period]]
        if baseline.uses_gap_clock:
            first_period, later_periods = set_index[0, 0], set_index[0, 1:]
            changes = by_coefficient_set[later_periods] - by_coefficient_set[first_period]
            offsets[design.intercepts[later_periods]] = changes
        for mediator in hazard.mediators:
            if mediator.term.kind.depends_on_baseline:
                source = design.hazards[mediator.source]
                cumulative[mediator.parameter] = by_coefficient_set[source.covariates.first_set]
    for marker in design.markers:
        (coefficients,) = marker.covariates.coefficients[:, marker.covariates.columns]
        offsets[marker.intercept, coefficients] = design.center[marker.covariates.columns]
    return offsets, cumulative
