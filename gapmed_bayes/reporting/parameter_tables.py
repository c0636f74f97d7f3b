"""The table of a fit's parameters, and the notes on how to read it."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, join_items
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.terms.states import INTERCURRENT_EFFECT
from gapmed_bayes.model.terms.time_varying import MARKER_EXPOSURE_BY_TIME, MARKER_TREND

_RATIO_COLUMNS = ["hazard_ratio", "hazard_ratio_lower", "hazard_ratio_upper"]
_MARKER_COEFFICIENT_GROUPS = ("marker_coef", MARKER_TREND, MARKER_EXPOSURE_BY_TIME)
MARKER_UNITS_NOTE = (
    "The coefficients of a marker's own model are in its units, and have no hazard ratio. The effect of a marker is "
    "the log hazard ratio for one unit of its change from entry."
)


def summarize_parameters(posteriors: Sequence[Posterior], level: float) -> pd.DataFrame:
    """Return each parameter's estimate, SD and interval.

    Estimates are posterior medians, since δ1 and δ2 are ratios that may have no mean. Under "ml" they are the maximum
    likelihood estimates.
    """
    first_posterior, design = posteriors[0], posteriors[0].design
    parameter_vectors = np.concatenate([posterior.draws for posterior in posteriors])
    with np.errstate(over="ignore", invalid="ignore"):
        draws = pd.DataFrame(_compute_reported_parameters(design, parameter_vectors))
        estimate = draws.median()
        if first_posterior.options.method == "ml":
            estimate = pd.Series(_compute_reported_parameters(design, first_posterior.mode), dtype=float)
    table = summarize_draws(draws, estimate, level)
    for hazard in design.intercurrent:
        table.loc[_list_aliased_coefficients(first_posterior, hazard), _RATIO_COLUMNS] = np.nan
    return table


def summarize_draws(draws: pd.DataFrame, estimate: pd.Series, level: float) -> pd.DataFrame:
    """Return each column's estimate, SD and equal-tailed interval, and the hazard ratios where they exist."""
    with np.errstate(over="ignore", invalid="ignore"):
        limits = draws.quantile([(1 - level) / 2, (1 + level) / 2])
        # A maximum may lie on a boundary, such as a loading of 0, with all the draws to one side of it.
        lower = np.minimum(limits.iloc[0], estimate)
        upper = np.maximum(limits.iloc[1], estimate)
        table = pd.DataFrame({"estimate": estimate, "sd": draws.std(), "lower": lower, "upper": upper})
        coefficients = table.loc[_mark_log_hazard_ratios(table.index), ["estimate", "lower", "upper"]]
        ratios = np.exp(coefficients).set_axis(_RATIO_COLUMNS, axis=1)
    return table.join(ratios).rename_axis("parameter")


def _compute_reported_parameters(design: Design, parameter_vector: np.ndarray) -> dict[str, np.ndarray]:
    """Return the named parameters, with rates in place of log rates, and the hazard ratios per SD of the frailty."""
    named = parameter_transforms.to_named_parameters(design, parameter_vector)
    flat = parameter_transforms.flatten_named_parameters(design, named)
    rates = {
        name.replace("log_rate", "rate", 1): np.exp(flat.pop(name))
        for name in list(flat)
        if name.partition("[")[0].endswith("log_rate")
    }
    if design.spec.frailty != "none":
        scale = parameter_vector[..., design.frailty.parameter_indices[0]]
        per_sd = design.family.compute_sd(scale) / scale
        for hazard in design.hazards:
            frailty = hazard.frailty
            for class_index, loading in enumerate(dict.fromkeys(frailty.loading[frailty.loading != ZERO])):
                slope = parameter_vector[..., loading]
                if frailty.independent_loading:
                    slope = np.hypot(slope, parameter_vector[..., frailty.independent_loading])
                label = f"{hazard.event}, class {class_index + 1}" if class_index else hazard.event
                flat[f"multiplier_per_sd[{label}]"] = np.exp(slope * per_sd)
    return flat | rates


def _mark_log_hazard_ratios(names: pd.Index) -> np.ndarray:
    """Mark the parameter `names` that are coefficients of a log hazard. The others include those of a marker's mean."""
    markers = names.str.extract(r"^marker_sd\[(.*)\]$", expand=False).dropna()
    prefixes = [f"{group}[" for group in _MARKER_COEFFICIENT_GROUPS]
    prefixes += [f"{INTERCURRENT_EFFECT}[{marker}, " for marker in markers]
    return names.str.match(r"\w+_coef") & ~names.str.startswith(tuple(prefixes))


def _list_aliased_coefficients(posterior: Posterior, hazard: Hazard) -> list[str]:
    """Return the exposure's coefficients in `hazard` if its reference level is not at risk, and otherwise none.

    The hazard then drops a redundant column, so these coefficients are contrasts with another level.
    """
    design, arms = posterior.design, hazard.arms
    if arms is None or arms.exposure not in design.factors:
        return []
    levels = posterior.covariate_intervals.table.drop_duplicates(arms.exposure)
    is_at_risk = levels[arms.exposure].astype(object).isin(arms.levels).to_numpy()
    uses_exposure = design.mark_columns_using(arms.exposure)
    is_main_effect = uses_exposure & [len(design.source_columns[name]) == 1 for name in design.names]
    is_reference = np.isclose(design.build_matrix(levels), -design.center)[:, is_main_effect].all(axis=1)
    if is_at_risk.all() or (is_at_risk & is_reference).any():
        return []
    indices = np.unique(hazard.covariates.coefficients[:, uses_exposure])
    return [str(design.parameters[index]) for index in indices if index != ZERO]


def describe_aliased_coefficients(posterior: Posterior) -> list[str]:
    """Return a note for each hazard in which the exposure's coefficients are not contrasts with its reference."""
    labels = DisplayLabels.from_data(posterior.data)
    return [
        f"The reference arm is not at risk of {labels.format_event(hazard.event)}. So {join_items(names)} can only "
        "compare the arms at risk, and no hazard ratio is given. The exposure curves compare any two of those arms."
        for hazard in posterior.design.intercurrent
        if (names := _list_aliased_coefficients(posterior, hazard))
    ]


def list_process_notes(posterior: Posterior) -> list[str]:
    """Return the notes on the parameters of markers, intercurrent events and dropout."""
    return [*([MARKER_UNITS_NOTE] if posterior.design.markers else []), *describe_aliased_coefficients(posterior)]
