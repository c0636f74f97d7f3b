"""Ready-made data-generating processes: a fitted model's, and the paper's."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from gapmed_bayes.core.errors import FitWarning, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.data.follow_up import DEATH, RECURRENCE, FollowUp, Labels
from gapmed_bayes.data.measurements import format_entry_column
from gapmed_bayes.effects.data_support import validate_against_recurrences
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.process_specs import Recurrent, Terminal
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.simulation.datasets import estimate_kaplan_meier
from gapmed_bayes.simulation.inputs import WEIGHT_COLUMN
from gapmed_bayes.studies import data_generating_process
from gapmed_bayes.studies.data_generating_process import SourceFit

_MAX_STORED_DRAWS = 4000

SETTING_NAMES = ("I", "II", "III", "IV", "V", "CPCRA")


@dataclass(frozen=True, eq=False)
class ObservedCensoring:
    """The censoring distribution, from the reverse Kaplan-Meier curve. Its remaining mass is at the last exit time."""

    times: np.ndarray
    censored_by: np.ndarray  # the cumulative probability of censoring at each time

    @classmethod
    def from_data(cls, data: FollowUp) -> ObservedCensoring:
        has_follow_up = data.exit > 0
        exit, is_censored = data.exit[has_follow_up], data.reached_study_end[has_follow_up]
        # A death or dropout hides any censoring at the same time, so it leaves the risk set first.
        risk_set_exit = np.where(is_censored, exit, np.nextafter(exit, 0))
        times = np.unique(exit)
        return cls(
            times, 1 - estimate_kaplan_meier(risk_set_exit, is_censored, data.relative_weights[has_follow_up], times)
        )

    def ppf(self, probabilities: np.ndarray) -> np.ndarray:
        return self.times[np.searchsorted(self.censored_by[:-1], probabilities, side="right")]


def build_fitted_setting_fields(posteriors: Sequence[Posterior], external: Sequence[str] = ()) -> dict[str, Any]:
    """Return the fields of a `DataGeneratingProcess` for a fit. Imputed data sets pool their draws and subjects."""
    first = posteriors[0]
    design = first.design
    parameters = slice(len(first.design.parameters))
    if design.offsets is not None:
        raise ModelError(
            "to_setting is not supported for a fit with offsets, which are known only for the fitted subjects. "
            "Put their covariates in the formulas."
        )
    for posterior in posteriors:
        validate_against_recurrences(design, posterior.data, external)
    # The mean is of each loading per SD of frailty. delta1 is a ratio, whose own mean a few draws would dominate.
    centres = [each.mode if each.options.method == "ml" else each.draws.mean(axis=0) for each in posteriors]
    centre = np.mean(centres, axis=0)[parameters]
    if np.any(centre[design.find_parameter_indices("frailty_scale")] == 0):
        raise ModelError("The frailty's variance is 0, so its loadings have no values. Fit with frailty='none'.")
    draws = np.concatenate([each.thin_draws(max(1, _MAX_STORED_DRAWS // len(posteriors))) for each in posteriors])
    return {
        "model": design.spec,
        "values": data_generating_process.from_vector(design, centre),
        "covariates": _pool_covariates(posteriors),
        "censoring": ObservedCensoring.from_data(first.data),
        "time_unit": first.data.time_unit,
        "labels": _build_labels(design.spec, first.data),
        "origin": SourceFit(first.covariate_intervals.table, draws[:, parameters] - centre),
    }


def _pool_covariates(posteriors: Sequence[Posterior]) -> pd.DataFrame:
    """Return a row for each subject of each data set, or their covariate paths if a covariate is time-varying."""
    varying = sorted({name for posterior in posteriors for name in posterior.covariate_intervals.varying_columns})
    reserved = {"id", "start"} & set(posteriors[0].design.columns)
    if len(reserved) == 2 or (reserved and varying):
        names = format_truncated_list(sorted(reserved))
        raise ModelError(f"A setting reserves the column names id and start for covariate paths. Rename {names}.")
    tables = []
    for index, posterior in enumerate(posteriors):
        data, covariate_intervals = posterior.data, posterior.covariate_intervals
        table = covariate_intervals.table.copy()
        for name, measurements in data.markers.items():
            table[format_entry_column(name)] = measurements.entry_values[covariate_intervals.subject]
        if varying:
            table = table.assign(id=index * len(data) + covariate_intervals.subject, start=covariate_intervals.start)
        if data.weights is not None:
            table[WEIGHT_COLUMN] = data.relative_weights[covariate_intervals.subject]
        tables.append(table)
    if varying:
        warnings.warn(
            f"The setting keeps each subject's last value of {format_truncated_list(varying)} past their exit, so its "
            "values change less often than in the data. Give whole paths with setting.replace(covariates=...).",
            FitWarning,
            stacklevel=5,
        )
    return pd.concat(tables, ignore_index=True)


def _build_labels(spec: Spec, data: FollowUp) -> Labels:
    """Return the labels for simulated data.

    A hazard with no event name simulates a "recurrence" or a "death", which takes the label of the data's single event.
    """
    events = dict(data.labels.events)
    for hazard_specs, names, simulated in (
        (spec.recurrent, data.types, RECURRENCE),
        (spec.terminal, data.causes, DEATH),
    ):
        if list(hazard_specs) == [""] and len(names) == 1 and names[0] in events:
            events[simulated] = events.pop(names[0])
    return data.labels.replace(events=events)


def build_paper_setting_fields(name: str) -> dict[str, Any]:
    """Return the fields of the `DataGeneratingProcess` for a named setting.

    Setting IV has the same data as Setting II; the paper fits them with Model I.
    """
    if name not in SETTING_NAMES:
        raise ModelError(format_unknown_name("setting", name, SETTING_NAMES))
    if name == "CPCRA":
        return _build_cpcra_fields()
    has_interaction = name in ("II", "III", "IV")
    association = "interaction" if has_interaction else "shared"
    return {
        "model": Spec(
            recurrent=Recurrent("z + x", classes=3, by_class="z", cuts=[2 if name == "V" else 0.1]),
            terminal=Terminal("z + x", mediator="count", cuts=[1, 2], association=association),
            frailty="gamma" if name == "III" else "normal",
        ),
        "values": {
            "recurrent_rate": [[1, 3], [5, 2], [6, 1]] if name == "V" else [[3, 3.2], [3.6, 4.5], [4.2, 5]],
            "recurrent_coef": {"z, class 1": -0.5, "z, class 2": -0.4, "z, class 3": -0.3, "x": 0.5},
            "terminal_rate": [0.9, 1, 1.1],
            "terminal_coef": {"z": -1, "x": 1},
            "mediator_coef": {"count": 0.25},
            "frailty_variance": 1,
            "delta1": 1,
        }
        | ({"delta2": 0.15} if has_interaction else {}),
        "covariates": {"z": stats.bernoulli(0.5), "x": stats.uniform(0, 1)},
        "censoring": stats.uniform(2, 2),
    }


def _compute_cd4_quantiles(probability: np.ndarray) -> np.ndarray:
    return np.minimum(35 * np.exp(1.7 * special.ndtri(probability)), 300)


def _build_cpcra_fields() -> dict[str, Any]:
    """Return the CPCRA setting's fields. Treatment 1 is ddC, haemoglobin is centred at 12 g/dl, CD4 is in cells/mm³."""
    covariates = {
        "treatment": stats.bernoulli(0.5),
        "previous_infection": stats.bernoulli(0.65),
        "female": stats.bernoulli(0.1),
        "stratum": stats.bernoulli(0.6, loc=1),
        "haemoglobin": stats.norm(0, 1.5),
        "cd4": _compute_cd4_quantiles,
    }
    formula = " + ".join(covariates)
    cuts = [2.40, 3.63, 5.43, 7.30, 8.60, 10.23, 11.13, 12.27, 14.87]
    return {
        "model": Spec(recurrent=Recurrent(formula, cuts=[]), terminal=Terminal(formula, mediator="count", cuts=cuts)),
        "values": {
            "recurrent_rate": np.exp(-2.5),
            "recurrent_coef": dict(zip(covariates, [0, 0.29, -0.60, -0.10, -0.11, -0.48 / 100], strict=True)),
            "terminal_rate": np.exp([-4.77, -3.97, -4.20, -4.11, -3.69, -3.70, -3.18, -3.15, -3.46, -2.96]),
            "terminal_coef": dict(zip(covariates, [-0.40, 0.84, 0.21, -0.09, -0.34, -0.75 / 100], strict=True)),
            "mediator_coef": {"count": 0.31},
            "frailty_variance": np.exp(-1.94),
            "delta1": 2.37,
        },
        "covariates": covariates,
        "censoring": stats.uniform(12, 9),
        "time_unit": "months",
    }
