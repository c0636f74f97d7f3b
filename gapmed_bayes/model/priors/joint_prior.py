"""All the priors of a model on data, and the builder on which each term sets its defaults.

Priors are independent on the *prior parameters*, which are linear in the parameter vector: each baseline's mean log
rate and its steps, the coefficients, and the frailty's parameters. Prior parameter i corresponds to entry i of the
vector. Samplers use the *free* ones: those that are not fixed, in units of their default prior's SD.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list
from gapmed_bayes.model.parameters import ALWAYS_ZERO, Parameter
from gapmed_bayes.model.priors.prior import Prior

# Prior SD of a log hazard ratio across a two-valued column, or across two SDs of any other.
COEFFICIENT_SD = 2.5
# For each bounded group: the lower bound, the upper bound, and the requirement to quote in the error message.
_RANGES = {
    "frailty_scale": (0, np.inf, "be positive. To omit it, set frailty='none'"),
    "own_loading": (0, np.inf, "be positive. To omit it, set association='shared'"),
    "marker_subject_sd": (0, np.inf, "be positive"),
    "site_sd": (0, np.inf, "be positive. To omit it, remove (1 | site) from the formula"),
    "site_correlation": (-1, 1, "lie between -1 and 1"),
}


@dataclass(frozen=True, eq=False)
class PriorBlock:
    """Prior parameters of one group that form one PyMC variable. They share a family and any hyperparameters."""

    name: str
    indices: np.ndarray
    priors: tuple[Prior, ...]

    @property
    def prior(self) -> Prior:
        return self.priors[0]

    @property
    def numeric_arguments(self) -> dict[str, np.ndarray]:
        """The prior's numeric arguments, each with an entry for every member of the block."""
        names = [name for name in self.prior.arguments if name not in self.prior.nested_priors]
        return {name: np.array([prior.arguments[name] for prior in self.priors]) for name in names}


@dataclass(frozen=True, eq=False)
class Priors:
    """The priors of a model, with an entry for each parameter.

    prior parameters = `contrast_matrix` @ parameter vector = `origin` + `unit` · free parameters.
    """

    names: tuple[Parameter, ...]
    priors: tuple[Prior, ...]
    contrast_matrix: np.ndarray
    origin: np.ndarray
    unit: np.ndarray
    is_sign_symmetric: np.ndarray  # marks the parameters that change sign with the frailty

    @cached_property
    def free_indices(self) -> np.ndarray:
        """The indices of the prior parameters that are not fixed."""
        return np.array([index for index, prior in enumerate(self.priors) if not prior.is_fixed])

    @cached_property
    def values_at_origin(self) -> np.ndarray:
        """The prior parameters when every free parameter is 0."""
        fixed_values = [prior.arguments["value"] if prior.is_fixed else np.nan for prior in self.priors]
        return np.where(np.isnan(fixed_values), self.origin, fixed_values)

    @cached_property
    def affine_transform(self) -> tuple[np.ndarray, np.ndarray]:
        """The (matrix, offset) for which parameter vector = matrix @ free parameters + offset."""
        inverse = np.linalg.inv(self.contrast_matrix)
        return np.ascontiguousarray((inverse * self.unit)[:, self.free_indices]), inverse @ self.values_at_origin

    def to_parameter_vector(self, free: np.ndarray) -> np.ndarray:
        """Convert standardised free parameters to the parameter vector."""
        matrix, offset = self.affine_transform
        return free @ matrix.T + offset

    def to_prior_parameters(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Convert a parameter vector to prior parameters."""
        return parameter_vector[..., : len(self.names)] @ self.contrast_matrix.T

    def to_free_parameters(self, parameter_vector: np.ndarray) -> np.ndarray:
        """Convert a parameter vector to standardised free parameters."""
        return ((self.to_prior_parameters(parameter_vector) - self.origin) / self.unit)[..., self.free_indices]

    def build_blocks(self, indices: Iterable[int] | None = None) -> list[PriorBlock]:
        """Group the free prior parameters at `indices`, or all of them, into blocks.

        A block that is not its whole group is named after its members.
        """
        members: dict[tuple, list[int]] = {}
        for index in self.free_indices if indices is None else indices:
            prior = self.priors[index]
            family_key = prior if prior.nested_priors else (prior.family, frozenset(prior.arguments))
            members.setdefault((self.names[index].group, family_key), []).append(index)
        blocks = []
        for (group, _), member_indices in members.items():
            is_whole_group = len(member_indices) == sum(name.group == group for name in self.names)
            labels = "; ".join(self.names[index].label for index in member_indices)
            block_name = group if is_whole_group else format_variable_name(group, labels)
            priors = tuple(self.priors[index] for index in member_indices)
            blocks.append(PriorBlock(block_name, np.array(member_indices), priors))
        return blocks

    @cached_property
    def hyperpriors(self) -> dict[str, Prior]:
        """The prior of each hyperparameter, by the hyperparameter's name."""
        return {
            name: prior for block in self.build_blocks() for name, prior in block.prior.iterate_hyperpriors(block.name)
        }

    def compute_panel_spans(self, quadrature_level: int) -> np.ndarray:
        """Return how far each coefficient's column may change within one quadrature panel: about one of its SDs."""
        return COEFFICIENT_SD / self.unit / 2 ** (quadrature_level + 1)

    def to_frame(self) -> pd.DataFrame:
        """Return a table of each prior parameter's prior, as text."""
        descriptions = {str(name): str(prior) for name, prior in zip(self.names, self.priors, strict=True)}
        del descriptions[str(ALWAYS_ZERO)]
        return pd.DataFrame({"prior": descriptions}).rename_axis("parameter")


def format_variable_name(group: str, label: str) -> str:
    """Return the name of the PyMC variable for some members of `group`. netCDF forbids a / in a name."""
    return f"{group}[{label}]".replace("/", "÷")


def get_parameter_bounds(group: str) -> tuple[float, float]:
    """Return the bounds that the model imposes on a group, regardless of its prior."""
    lower_bound, upper_bound, _ = _RANGES.get(group, (-np.inf, np.inf, ""))
    return lower_bound, upper_bound


def validate_prior_support(name: Parameter, prior: Prior) -> None:
    """Raise a `ModelError` if the prior's support exceeds the parameter's bounds, or if it is fixed at a bound."""
    if name.group not in _RANGES:
        return
    lower_bound, upper_bound, requirement = _RANGES[name.group]
    low, high = prior.get_support()
    if low < lower_bound or high > upper_bound or (prior.is_fixed and low in (lower_bound, upper_bound)):
        raise ModelError(f"The prior {prior} is invalid for {name}, which must {requirement}.")


class PriorBuilder:
    """The priors of a model under construction, with an entry for each parameter.

    Prior parameter i is `contrast_matrix[i] @ parameter vector`. Its prior is normal with mean `origin[i]` and SD
    `unit[i]`, unless `distributions` has another. Each starts as the parameter itself, with a standard normal prior.
    """

    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self.names = list(parameters)
        self.contrast_matrix = np.eye(len(parameters))
        self.origin = np.zeros(len(parameters))
        self.unit = np.ones(len(parameters))
        self.is_sign_symmetric = np.zeros(len(parameters), bool)  # whether it changes sign with the frailty
        self.distributions: dict[int, Prior] = {}

    def build_priors(self) -> Priors:
        priors = []
        for index, name in enumerate(self.names):
            if name == ALWAYS_ZERO:
                priors.append(Prior("Fixed", value=0))
            else:
                priors.append(self.distributions.get(index) or Prior(mu=self.origin[index], sigma=self.unit[index]))
        return Priors(
            tuple(self.names), tuple(priors), self.contrast_matrix, self.origin, self.unit, self.is_sign_symmetric
        )

    def set_random_walk(
        self, steps: np.ndarray, step_sds: np.ndarray | float, columns: np.ndarray | None = None
    ) -> None:
        """Give a curve the smoothing prior: independent normal `steps`, with mean 0 and `step_sds`.

        If the curve multiplies the (rows, k) design `columns`, `steps` has a row for each column. The SDs are then
        for a change of one column scale.
        """
        self.unit[steps] = step_sds
        if columns is not None:
            for column_steps, column in zip(steps, columns.T, strict=True):
                self.unit[column_steps] /= compute_column_scale(column)
            self.symmetrize_factor(columns, list(steps))

    def symmetrize_factor(self, columns: np.ndarray, indices: list[np.ndarray]) -> None:
        """If `columns` are indicators of a factor's levels, give the contrast of any two levels the same prior.

        Independent priors on contrasts with the first level would treat that level differently. Each level's prior is
        therefore on its contrast with the mean of the levels before it.
        """
        is_maximum = columns == columns.max(axis=0)
        if not (is_maximum | (columns == columns.min(axis=0))).all() or is_maximum.sum(axis=1).max() > 1:
            return
        reference_contrasts = [self.contrast_matrix[index].copy() for index in indices]
        for earlier_count, index in enumerate(indices, start=1):
            self.contrast_matrix[index] -= sum(reference_contrasts[: earlier_count - 1]) / earlier_count
            self.unit[index] *= ((1 + 1 / earlier_count) / 2) ** 0.5

    def scale_to_columns(
        self,
        names: list[str],
        columns: np.ndarray,
        column_scales: list[float],
        parents: list[list[int]],
        indices: list[np.ndarray],
        allow_collinear: bool = False,
    ) -> None:
        """Scale the priors of centred columns, and raise a `DataError` for constant or collinear ones.

        A column is first orthogonalised against its `parents`, such as an interaction's main effects. Their priors
        are then on average effects, and do not depend on a covariate's origin.
        """
        column_count = len(names)
        r_factor = np.linalg.qr(np.r_[columns, np.zeros((column_count, column_count))], mode="r")
        residual_sds = np.abs(np.diag(r_factor)) / len(columns) ** 0.5
        degenerate_names = [
            name
            for name, residual_sd, column_scale in zip(names, residual_sds, column_scales, strict=True)
            if column_scale == 0 or (residual_sd <= 1e-9 * column_scale and not allow_collinear)
        ]
        if degenerate_names:
            raise DataError(
                f"The terms {format_truncated_list(degenerate_names)} are constant, "
                "or collinear with the terms or strata before them. Remove them from the model."
            )
        for j, parent_indices in enumerate(parents):
            column_scale = column_scales[j]
            if parent_indices:
                slopes = np.linalg.lstsq(r_factor[:, parent_indices], r_factor[:, j], rcond=1e-14)[0]
                r_factor[:, j] -= r_factor[:, parent_indices] @ slopes
                column_scale = 2 * float(np.linalg.norm(r_factor[:, j])) / len(columns) ** 0.5
                for i, slope in zip(parent_indices, slopes, strict=True):
                    has_same_size = len(indices[i]) == len(indices[j])
                    weight = np.eye(len(indices[j])) if has_same_size else 1 / len(indices[j])
                    self.contrast_matrix[np.ix_(indices[i], indices[j])] = slope * weight
            self.unit[indices[j]] = COEFFICIENT_SD / column_scale


def compute_column_scale(column: np.ndarray) -> float:
    """Return the range of a column with at most two values, or two SDs of any other."""
    low = column.min()
    high = column.max()
    return high - low if ((column == low) | (column == high)).all() else 2 * column.std()
