"""A model with true parameter values, from which trials are simulated."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from scipy.stats import qmc

from gapmed_bayes.core.errors import FitWarning, ModelError, enforce_limit, format_truncated_list, format_unknown_name
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates, mark_group_starts
from gapmed_bayes.data.follow_up import FollowUp, Labels
from gapmed_bayes.data.measurements import format_entry_column
from gapmed_bayes.effects import population
from gapmed_bayes.effects.effect_draws import EffectDraws, simulate_effects
from gapmed_bayes.effects.request import Request, make_round_grid
from gapmed_bayes.model import parameter_transforms, prior_draws
from gapmed_bayes.model.design import SUBJECT_ID, Design
from gapmed_bayes.model.design_builder import list_model_columns, make_design
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.resolved_model import validate_mediator_terms
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS
from gapmed_bayes.simulation.datasets import simulate_dataset
from gapmed_bayes.simulation.inputs import WEIGHT_COLUMN

_RATES = {
    f"{kind}_log_rate": f"{kind}_rate" for kind in ("recurrent", "episode", "terminal", "intercurrent", "dropout")
}
_DELTAS = {group: delta for delta, group in parameter_transforms.DELTA_GROUPS.items()}
# For each group that users give on another scale: that name, its upper bound, and the transform to the group.
_TRANSFORMS: dict[str, tuple[str, float, Callable]] = {
    **{group: (name, np.inf, np.log) for group, name in _RATES.items()},
    "frailty_scale": ("frailty_variance", np.inf, np.sqrt),
    "marker_log_sd": ("marker_sd", np.inf, np.log),
    "marker_log_decay": ("marker_autocorrelation", 1, lambda autocorrelation: np.log(-np.log(autocorrelation))),
}
# The user-facing name of each parameter group, where it differs from the group's name.
_USER_NAMES = _DELTAS | {group: name for group, (name, _, _) in _TRANSFORMS.items()}

# The size of a population that represents a distribution, of covariates or of site effects.
_POPULATION_SIZE = 2**16


def to_vector(design: Design, values: Mapping[str, Any]) -> np.ndarray:
    """Convert a setting's values to a parameter vector. A learned curve defaults to 0; all else is required."""
    labels = parameter_transforms.get_group_labels(design)
    groups = _map_parameter_groups(design)
    for name in values:
        if name not in groups:
            raise ModelError(format_unknown_name("value", name, groups))
    given = dict.fromkeys(SHRINKAGE_GROUPS, 0) | {"marker_spacing_power": 1} | dict(values)
    named = {group: _parse_group_values(name, given.get(name), labels[group]) for name, group in groups.items()}
    for group in sorted(named.keys() & _TRANSFORMS.keys()):
        name, upper_bound, transform = _TRANSFORMS[group]
        if not np.all((named[group] > 0) & (named[group] < upper_bound)):
            bound = "" if upper_bound == np.inf else f" and below {upper_bound}"
            raise ModelError(f"{name} must be positive{bound}; got {named[group]}.")
        named[group] = transform(named[group])
    if np.any(named.get("site_sd", 0) < 0) or np.any(np.abs(named.get("site_correlation", 0)) > 1):
        raise ModelError("site_sd must not be negative, and site_correlation must lie between -1 and 1.")
    for group in named.keys() & _DELTAS.keys():
        named[group] = named[group] * named["frailty_scale"]
    return parameter_transforms.from_named_parameters(design, named)


def from_vector(design: Design, vector: np.ndarray) -> dict[str, Any]:
    """Convert a parameter vector to a setting's values. Each value is one number, or a mapping by label."""
    labels = parameter_transforms.get_group_labels(design)
    named = parameter_transforms.to_named_parameters(design, vector)
    values = {}
    for name, group in _map_parameter_groups(design).items():
        numbers = (np.exp(named[group]) if group in _RATES else named[name]).tolist()
        values[name] = numbers if labels[group] == [""] else dict(zip(labels[group], numbers, strict=True))
    return values


def find_parameter_indices(design: Design, values: Mapping[str, Any]) -> list[int]:
    """Return the indices in the parameter vector of some of a setting's values."""
    indices = []
    for index, (group, label) in enumerate(design.parameters):
        given = values.get(_USER_NAMES.get(group, group), {})
        if not isinstance(given, Mapping) or label in given:
            indices.append(index)
    return indices


def _map_parameter_groups(design: Design) -> dict[str, str]:
    """Return the design's parameter groups, keyed by their user-facing names."""
    return {_USER_NAMES.get(group, group): group for group in parameter_transforms.get_group_labels(design)}


def _parse_group_values(key: str, given: Any, labels: list[str]) -> np.ndarray:
    """Parse one group's values from a mapping by label, an ordered list (nested or not), or one number for all."""
    if isinstance(given, Mapping):
        for label in given:
            if label not in labels:
                raise ModelError(f"{key}: {format_unknown_name('label', label, labels)}")
        given = [given.get(label) for label in labels]
    try:
        is_sequence = isinstance(given, list | tuple | np.ndarray)
        numbers = np.hstack(list(given)) if is_sequence else np.full(len(labels), given)
        numbers = numbers.astype(float).reshape(() if labels == [""] else len(labels))
    except TypeError, ValueError:
        numbers = np.array(np.nan)
    if not np.isfinite(numbers).all():
        label_suffix = f" for each of: {format_truncated_list(labels, 30)}" if any(labels) else ""
        raise ModelError(f"The setting needs a number for {key}{label_suffix}.")
    return numbers


@dataclass(frozen=True, eq=False)
class SourceFit:
    """The information that a setting retains from the fit that it was made from."""

    table: pd.DataFrame  # the covariates on which the formulas learnt their levels, knots and scales
    deviations: np.ndarray | None  # (draws, parameters): each posterior draw minus the setting's vector


@dataclass(frozen=True, eq=False)
class DataGeneratingProcess:
    """A model with known parameter values, covariates and censoring.

    `covariates` is a table to resample, or a distribution for each column. `censoring` is one distribution.
    A distribution is a number, a quantile function, or any object with a `ppf` method.
    """

    model: Spec
    values: Mapping[str, Any]
    covariates: pd.DataFrame | Mapping[str, Any]
    censoring: Any
    time_unit: str | None = None
    labels: Labels = field(default_factory=Labels)
    origin: SourceFit | None = None

    def __post_init__(self) -> None:
        validate_mediator_terms(self.model)
        for _, hazard in self.model.hazard_specs:
            if hazard.baseline == "spline" and not hazard.boundary:
                raise ModelError("A setting's spline baseline needs an explicit boundary. Pass boundary=.")
            if not isinstance(hazard.cuts, tuple):
                raise ModelError(
                    f"A setting needs explicit cut points; got cuts={hazard.cuts!r}. Use cuts=[] for a constant rate."
                )
        for name, marker in self.model.markers.items():
            if marker.spacing is None:
                raise ModelError(f"A setting needs the time between the visits of {name!r}. Pass Marker(spacing=...).")
            if (entry_column := format_entry_column(name)) not in self.population.table:
                raise ModelError(f"A setting needs the value of {name!r} at entry. Add {entry_column} to covariates.")
        extremes = compute_quantiles(self.censoring, np.array([1e-6, 1 - 1e-6]))
        if not np.all(np.isfinite(extremes) & (extremes > 0)):
            raise ModelError(f"Censoring times must be positive and finite; censoring spans {extremes}.")
        if self.weights is not None and not np.all(np.isfinite(self.weights) & (self.weights > 0)):
            raise ModelError(f"The column {WEIGHT_COLUMN!r} must hold positive numbers.")
        if not isinstance(self.labels, Labels):
            object.__setattr__(self, "labels", Labels(**self.labels))
        self.vector  # noqa: B018 - validate the values now, not at first use

    def __reduce__(self) -> tuple:
        """Pickle only the fields, so that workers do not receive the large cached tables."""
        return type(self), tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def population(self) -> CovariateIntervals:
        weighted = self._weighted_population
        return replace(weighted, table=weighted.table.drop(columns=WEIGHT_COLUMN, errors="ignore"))

    @cached_property
    def weights(self) -> np.ndarray | None:
        """The weights of the population's subjects, or None if the covariate table has none."""
        table, subject = self._weighted_population.table, self._weighted_population.subject
        if WEIGHT_COLUMN not in table:
            return None
        return pd.to_numeric(table[WEIGHT_COLUMN], errors="coerce").to_numpy(float)[mark_group_starts(subject)]

    @cached_property
    def design(self) -> Design:
        table = self.population.table
        columns = list_model_columns(self.model, list(table))
        if self.origin is None:
            return make_design(self.model, table[columns])
        # A fitted coefficient of scale(age) or of a spline keeps its meaning only on the fit's own basis.
        if new_columns := format_truncated_list(name for name in columns if name not in self.origin.table):
            raise ModelError(f"The setting's source fit did not use {new_columns}. Write a new Setting to add it.")
        design = make_design(self.model, self.origin.table[columns])
        if self.model.site is None:
            return design
        return _replace_sites(design, self.model.site, pd.Index(list_levels(table[self.model.site]), dtype=object))

    @cached_property
    def vector(self) -> np.ndarray:
        return to_vector(self.design, self.values)

    def draw_parameter_vector(self, rng: np.random.Generator) -> np.ndarray:
        """Return one draw from the posterior of the source fit."""
        assert self.origin is not None and self.origin.deviations is not None
        return self.vector + rng.choice(self.origin.deviations)

    def sample_trial(self, n: int, rng: np.random.Generator, vector: np.ndarray | None = None) -> FollowUp:
        """Simulate a trial of `n` subjects under the setting's parameters, or under `vector` if it is given.

        Site effects are drawn unless the parameter vector includes them.
        """
        if not isinstance(n, int | np.integer) or n < 1:
            raise ModelError(f"The number of subjects must be a positive whole number, not {n!r}.")
        enforce_limit("simulated subjects", n)
        covariate_intervals = self._sample_subjects(n, rng)
        censoring = compute_quantiles(self.censoring, rng.random(n))
        parameter_vector = self.vector if vector is None else vector
        if len(parameter_vector) < self.design.size:
            parameter_vector = prior_draws.resample_site_effects(self.design, parameter_vector, rng)
        data = simulate_dataset(self.design, parameter_vector, covariate_intervals, censoring, rng)
        return replace(data, time_unit=self.time_unit, labels=self.labels)

    def compute_true_effects(self, request: Request, vector: np.ndarray | None = None) -> EffectDraws:
        """Return the true effects under the setting's parameters, or under `vector` if it is given."""
        if self.origin is not None and self.model.exposure not in (None, request.exposure):
            message = (
                f"In this setting the effects of {request.exposure} are constant over time. To let them change, make "
                f"it with fit.to_setting(exposure={request.exposure!r})."
            )
            warnings.warn(message, FitWarning, stacklevel=3)
        times = np.unique(request.times or make_round_grid(compute_quantiles(self.censoring, np.array([0.5]))[0]))
        request = request.replace(times=times, carry_forward=True, extrapolate=True)
        design, parameter_vector = self.design, self.vector if vector is None else vector
        covariates = Covariates.from_intervals(self.population, has_start_times=True)
        ids = np.arange(self.population.n_subjects)
        arms = population.select_population(design, covariates, ids, request, self.weights).build_arms(times[-1])
        if design.sites:
            design, parameter_vector, arms = _expand_over_sites(design, parameter_vector, arms)
        result = simulate_effects(design, arms, request, parameter_vector, None, [request.seed or 0], "truth")
        return replace(result, time_unit=self.time_unit)

    @cached_property
    def _weighted_population(self) -> CovariateIntervals:
        """The population's covariate intervals, including any weight column."""
        if not isinstance(self.covariates, pd.DataFrame):
            points = qmc.Sobol(max(1, len(self.covariates)), rng=0).random(_POPULATION_SIZE)
            return self._make_covariates(points + 2.0**-31)  # half the points' spacing, so that none is 0
        if not {"id", "start"} <= set(self.covariates):
            return CovariateIntervals.from_constant(self.covariates)
        rows = self.covariates.sort_values(["id", "start"], ignore_index=True)
        return CovariateIntervals(
            rows.drop(columns=["id", "start"]), pd.factorize(rows["id"])[0], rows["start"].to_numpy(float)
        )

    def _sample_subjects(self, n: int, rng: np.random.Generator) -> CovariateIntervals:
        if self.weights is not None:
            indices = rng.choice(len(self.weights), n, p=self.weights / self.weights.sum())
            return self.population.select_subjects(indices)
        if isinstance(self.covariates, pd.DataFrame):
            return self.population.select_subjects(rng.integers(self.population.n_subjects, size=n))
        return self._make_covariates(rng.random((n, len(self.covariates))))

    def _make_covariates(self, uniforms: np.ndarray) -> CovariateIntervals:
        """Return constant covariates from the quantiles of each column's distribution at `uniforms`."""
        columns = {
            name: compute_quantiles(distribution, uniforms[:, k])
            for k, (name, distribution) in enumerate(self.covariates.items())
        }
        return CovariateIntervals.from_constant(pd.DataFrame(columns, index=range(len(uniforms))))


def compute_quantiles(distribution: Any, probabilities: np.ndarray) -> np.ndarray:
    """Return the quantiles of `distribution`: a number, a quantile function or a SciPy distribution."""
    if isinstance(distribution, Real):
        return np.full(len(probabilities), distribution)
    if not callable(function := getattr(distribution, "ppf", distribution)):
        raise ModelError(f"{distribution!r} is not a number, a quantile function or a SciPy distribution.")
    values = np.asarray(function(probabilities))
    return values.astype(int) if hasattr(distribution, "pmf") and np.isfinite(values).all() else values


def _replace_sites(design: Design, column: str, levels: pd.Index) -> Design:
    """Return the design with the sites `levels`. Their effects follow the parameters in the vector, site by site."""
    assert design.sites is not None
    shape = (len(levels), len(design.sites.hazards))
    indices = len(design.parameters) + np.arange(np.prod(shape)).reshape(shape)
    return replace(design, sites=replace(design.sites, column=column, levels=levels, indices=indices))


def _expand_over_sites(
    design: Design, vector: np.ndarray, arms: list[CovariateIntervals]
) -> tuple[Design, np.ndarray, list[CovariateIntervals]]:
    """Replicate the subjects, giving each copy a new site, and return the design, parameter vector and arms.

    Each trial draws its own site effects, so the true effects must average over them.
    """
    assert design.sites is not None
    subject_count = arms[0].n_subjects
    source_indices = np.repeat(np.arange(subject_count), max(1, _POPULATION_SIZE // subject_count))
    normals = special.ndtri(qmc.Halton(len(design.sites.hazards), rng=0).random(len(source_indices)))
    effects = prior_draws.transform_to_site_effects(design, vector, normals)
    copies = [arm.select_subjects(source_indices) for arm in arms]
    copies = [replace(arm, table=arm.table.assign(**{SUBJECT_ID: arm.subject})) for arm in copies]
    return _replace_sites(design, SUBJECT_ID, pd.RangeIndex(len(normals))), np.r_[vector, effects.ravel()], copies
