"""The estimands, as functions of the counterfactual curves.

Y[m, d] is the mean outcome if the mediators follow exposure assignment m and the terminal hazard follows arm d, where
0 is the reference and 1 the comparison. The default decomposition is

    NDE = Y[0, 1] − Y[0, 0]        NIE = Y[1, 1] − Y[0, 1]        TE = NDE + NIE

The scale determines Y. For risk ratios it is the log risk of death, and the effects are exponentiated.

`simulation.processes` lists the mediating processes: the event types or the parts of episodes, and the markers.
Each assignment gives the comparison's exposure to one of `list_process_subsets`. One more, the last, prevents
recurrences, and holds the markers at their values at entry. Every assignment prevents intercurrent events.
"""

import math
from itertools import product

import numpy as np
import xarray as xr

from gapmed_bayes.effects.request import Request, Scale
from gapmed_bayes.simulation.config import DURATION, RECURRENCES, SURVIVAL
from gapmed_bayes.simulation.processes import MAX_EXHAUSTIVE_PROCESS_COUNT, list_process_subsets

EFFECTS = ("NDE", "NIE", "TE")
ALL_REFERENCE, ALL_COMPARISON, _NO_RECURRENCES = 0, -2, -1  # indices of exposure assignments
ASSIGNMENT_AXIS, TIME_AXIS, _ARM_AXIS = -4, -3, -2
# Each decomposition is a weighted mean of the pure-direct and the total-direct one.
_PURE_DIRECT_WEIGHTS = {"pure_direct": 1.0, "total_direct": 0.0, "average": 0.5}


def compute_outcome(curves: np.ndarray, type_count: int, scale: Scale) -> np.ndarray:
    """Return Y as (assignments, arms, ..., times, causes), from curves (..., assignments, times, arms, quantities)."""
    curves = np.moveaxis(curves, (ASSIGNMENT_AXIS, _ARM_AXIS), (0, 1))
    incidence = curves[..., RECURRENCES + type_count :]
    if scale == "cumulative_incidence":
        return incidence
    if scale == "risk_ratio":
        return np.log(np.maximum(incidence.sum(axis=-1, keepdims=True), 1e-300))
    return curves[..., SURVIVAL if scale == "survival" else DURATION, None]


def compute_direct_effect(y: np.ndarray, assignment: int) -> np.ndarray:
    """Return Y[m, 1] − Y[m, 0] for m = `assignment`. Without recurrences, this is the controlled direct effect."""
    return y[assignment, 1] - y[assignment, 0]


def compute_nde(y: np.ndarray, pure_weight: float) -> np.ndarray:
    """Return the weighted mean of the pure and the total natural direct effect."""
    pure, total = compute_direct_effect(y, ALL_REFERENCE), compute_direct_effect(y, ALL_COMPARISON)
    return pure_weight * pure + (1 - pure_weight) * total


def compute_nie(
    y: np.ndarray, pure_weight: float, before: int = ALL_REFERENCE, after: int = ALL_COMPARISON
) -> np.ndarray:
    """Return Y[after, d] − Y[before, d], averaged over d with the weight `pure_weight` on d = 1."""
    y_before, y_after = (pure_weight * y[m, 1] + (1 - pure_weight) * y[m, 0] for m in (before, after))
    return y_after - y_before


def split_nie(y: np.ndarray, pure_weight: float, count: int) -> list[np.ndarray]:
    """Return the Shapley value of each of `count` processes: its part of the NIE, averaged over their orders."""
    if count > MAX_EXHAUSTIVE_PROCESS_COUNT:
        return _approximate_shapley_values(y, pure_weight, count)
    parts = np.zeros((count, *y.shape[2:]))
    for r, m in product(range(count), list_process_subsets(count)):
        if not m & 2**r:  # process r follows the reference in assignment m
            parts[r] += compute_nie(y, pure_weight, m, m | 2**r) / (count * math.comb(count - 1, m.bit_count()))
    return list(parts)


def _approximate_shapley_values(y: np.ndarray, pure_weight: float, count: int) -> list[np.ndarray]:
    """Average each process's part when it switches first and when it switches last.

    That is exact if the processes interact only in pairs. The rest of the NIE comes from the curvature of the outcome
    in their total log hazard, so it is divided in proportion to the parts' sizes.
    """
    subsets = list_process_subsets(count)
    parts = np.empty((count, *y.shape[2:]))
    for r in range(count):
        only_r, all_but_r = subsets.index(2**r), subsets.index(max(subsets) - 2**r)
        parts[r] = (compute_nie(y, pure_weight, after=only_r) + compute_nie(y, pure_weight, before=all_but_r)) / 2
    remainder = compute_nie(y, pure_weight) - parts.sum(axis=0)
    sizes = np.abs(parts) + 1e-300
    return list(parts + remainder * (sizes / sizes.sum(axis=0)))


def compute_mediated_fraction(effects: xr.Dataset, scale: Scale) -> xr.DataArray:
    """Return NIE / TE, on the log scale for ratios. It is NaN where there is no total effect."""
    additive = effects[["NIE", "TE"]].map(np.log) if scale == "risk_ratio" else effects
    return additive.NIE / additive.TE.where(additive.TE != 0)


def compute_contrasts(curves: np.ndarray, type_count: int, process_count: int, request: Request) -> np.ndarray:
    """Return (..., rows, times, causes). The rows are NDE, NIE, TE, CDE and, if there are several, the NIE's parts."""
    y = compute_outcome(curves, type_count, request.scale)
    pure_weight = _PURE_DIRECT_WEIGHTS[request.decomposition]
    nde, nie = compute_nde(y, pure_weight), compute_nie(y, pure_weight)
    nie_parts = split_nie(y, pure_weight, process_count) if process_count > 1 else []
    rows = np.stack([nde, nie, nde + nie, compute_direct_effect(y, _NO_RECURRENCES), *nie_parts], axis=-3)
    return np.exp(rows) if request.scale == "risk_ratio" else rows
