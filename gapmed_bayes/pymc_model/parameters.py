"""Declaration of a model's parameters as PyMC variables, with their initial values.

With `initval`, PyMC cannot copy the model, which `compute_log_likelihood` and `pm.do` need. So the mode is made the
variable's support point, which is PyMC's default initial value.

The *model variables* are the parameters as `fit.summary` reports them, except that each baseline has a level and steps.
Model variable i corresponds to entry i of the parameter vector, which is linear in the model variables.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.distribution import _support_point
from pymc.logprob.transforms import Transform

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.parameters import ALWAYS_ZERO
from gapmed_bayes.model.priors.distributions import get_default_transform
from gapmed_bayes.model.priors.joint_prior import PriorBlock
from gapmed_bayes.model.priors.pymc_variables import (
    PartlyCentred,
    declare_site_effects,
    declare_variable,
    format_site_effect_name,
)
from gapmed_bayes.model.resolved_model import ResolvedModel, find_prior_indices
from gapmed_bayes.model.terms.time_varying import SHRINKAGE_GROUPS

# How far a bounded variable's start is jittered, on the log or logit scale.
_BOUNDED_JITTER = 0.2


class _HasSupportPoint:
    """A mixin for a random variable's Op whose support point is `start`."""

    start: np.ndarray


@_support_point.register(_HasSupportPoint)
def _get_support_point(op: _HasSupportPoint, variable: Any, *inputs: Any) -> Any:
    return pt.zeros(variable.shape) + op.start


def with_support_point(variable: Any, start: np.ndarray) -> Any:
    """Return a copy of the unnamed `variable` whose support point is `start`."""
    op_class = type(variable.owner.op)
    op: Any = object.__new__(type(op_class.__name__, (_HasSupportPoint, op_class), {"start": start}))
    vars(op).update(vars(variable.owner.op))
    return op.make_node(*variable.owner.inputs).default_output()


class ScaleTransform(Transform):
    """A transform that divides a variable by `unit`.

    Samplers jitter each initial value by up to 1. In these units that is under a posterior SD, on any data.
    """

    name = "scaled"

    def __init__(self, unit: np.ndarray, ndim_supp: int = 0) -> None:
        self.unit, self.ndim_supp = unit, ndim_supp

    def forward(self, value: Any, *inputs: Any) -> Any:
        return value / self.unit

    def backward(self, value: Any, *inputs: Any) -> Any:
        return value * self.unit

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        by_entry = pt.zeros_like(value) + np.log(self.unit)
        return by_entry.sum(axis=-1) if self.ndim_supp else by_entry


@dataclass(frozen=True, eq=False)
class InitializationInfo:
    """The parameter vector at the mode, draws near it, and the likelihood standard errors for `PartlyCentred`."""

    mode: np.ndarray
    nearby_draws: np.ndarray
    likelihood_standard_error: np.ndarray


class ParameterDeclarer:
    """Declares a model's parameters in the active `pm.Model`."""

    def __init__(self, model: ResolvedModel, initialization: InitializationInfo) -> None:
        self.model = model
        self.pymc = pm.modelcontext(None)
        self.initialization = initialization
        offsets, self.log_factors = parameter_transforms.compute_centring_matrices(model.design)
        self.identity = np.eye(len(offsets))
        is_baseline = [name.group.endswith("_log_rate") for name in model.design.parameters]
        self.to_model_variables = np.where(np.c_[is_baseline], model.priors.contrast_matrix, self.identity - offsets)
        self.to_parameter_vector = np.linalg.inv(self.to_model_variables)
        self.to_prior_parameters = model.priors.contrast_matrix @ self.to_parameter_vector
        self.indices_by_name: dict[str, Any] = {str(name): index for index, name in enumerate(model.names)}
        self.declared: list[tuple[np.ndarray, Any]] = []  # indices, and the vector of their model variables
        self.registered_names: set[str] = set()

    def declare_all(self, custom_variables: Mapping[str, Any], custom_indices: list[int]) -> Any:
        """Declare the variables, and return the parameters and the site effects as one vector.

        `custom_variables` has the user's variables by key, and `custom_indices` the parameters that they replace.
        """
        priors = self.model.priors
        # One parameter's variable overrides its group's, so it is added first.
        for key in sorted(custom_variables, key=lambda key: "[" not in key):
            available_indices = np.intersect1d(custom_indices, self._find_undeclared())
            self._add_custom_variable(key, custom_variables[key], available_indices)
        fixed = np.setdiff1d(self._find_undeclared(), priors.free_indices)
        self.declared.append((fixed, priors.values_at_origin[fixed]))
        for block in sorted(priors.build_blocks(self._find_undeclared()), key=self._get_declaration_order):
            self.declared.append((block.indices, pt.atleast_1d(self._declare_block(block))))
        self._declare_deterministics()
        centring_factors = self._compute_centring_factors(self.identity)
        parameter_vector = self._combine_variables(self.to_parameter_vector) / centring_factors
        return pt.concatenate([parameter_vector, *self._declare_site_effects()])

    def _find_undeclared(self) -> np.ndarray:
        declared_indices = [index for indices, _ in self.declared for index in indices]
        return np.setdiff1d(np.arange(len(self.identity)), declared_indices)

    def _combine_variables(self, matrix: np.ndarray) -> Any:
        """Return matrix @ model variables, in terms of only the declared variables that it depends on."""
        weights = np.where(self._mark_nonzero(matrix), matrix, 0)
        used = [(indices, variables) for indices, variables in self.declared if weights[:, indices].any()]
        if not used:
            return pt.zeros(len(matrix))
        indices, variables = zip(*used, strict=True)
        return pt.dot(weights[:, np.concatenate(indices)], pt.concatenate(variables))

    def _mark_nonzero(self, matrix: np.ndarray) -> np.ndarray:
        """Mark the entries of `matrix` that exceed rounding error, whatever the model variables' units."""
        magnitudes = np.abs(matrix) * self.model.priors.unit
        return magnitudes > 1e-11 * magnitudes.max(axis=1, keepdims=True)

    def _compute_centring_factors(self, rows: np.ndarray) -> Any:
        """Return the factors that centring applies to `rows`: 1 for all but the coefficient of `cumulative`."""
        log_factors = rows @ self.log_factors
        return pt.exp(self._combine_variables(log_factors)) if log_factors.any() else np.ones(len(rows))

    def _add_custom_variable(self, key: str, variable: Any, available_indices: np.ndarray) -> None:
        """Use the user's `variable` for the parameters of `key` that are among `available_indices`."""
        indices = np.array(find_prior_indices(key, self.model.priors.names), int)
        tensor = pt.as_tensor(variable)
        if tensor.ndim > 1 or (tensor.ndim == 1 and tensor.type.shape[0] not in (None, len(indices))):
            raise ModelError(f"priors: {key} must have shape () or ({len(indices)},); got {tensor.type.shape}.")
        is_available = np.isin(indices, available_indices)
        members = pt.broadcast_to(tensor, (len(indices),))
        self.declared.append((indices[is_available], members[np.flatnonzero(is_available)]))
        is_whole_group = (
            "[" not in key and is_available.all() and tensor.ndim == (self._register_dimension(key) is not None)
        )
        if is_whole_group and self.pymc.named_vars.get(self.pymc.name_for(key)) is variable:
            self.registered_names.add(key)

    def _get_declaration_order(self, block: PriorBlock) -> tuple[bool, bool]:
        """Return a sort key that declares a prior on a sum, such as an average effect, after the sum's terms."""
        return self._is_prior_on_sums(block), self._get_group(block) not in SHRINKAGE_GROUPS

    def _is_prior_on_sums(self, block: PriorBlock) -> bool:
        term_count = self._mark_nonzero(self.to_prior_parameters[block.indices]).sum()
        return bool(term_count > len(block.indices) or self.log_factors[block.indices].any())

    def _get_group(self, block: PriorBlock) -> str:
        return self.model.priors.names[block.indices[0]].group

    def _declare_block(self, block: PriorBlock) -> Any:
        """Declare and return the variable of one block of priors."""
        dims = self._register_dimension(block.name) if block.name == self._get_group(block) else None
        is_scalar = len(block.indices) == 1 and dims is None
        self.indices_by_name[block.name] = block.indices[0] if is_scalar else block.indices

        def register_variable(name: str, variable: Any, partly_centred: bool) -> Any:
            standard_errors = self.initialization.likelihood_standard_error if partly_centred else None
            return self._register_variable(name, variable, dims if name == block.name else None, standard_errors)

        if self._is_prior_on_sums(block):
            return self._declare_conditional_normal(block, is_scalar, dims)
        arguments = {name: _collapse_if_constant(array) for name, array in block.numeric_arguments.items()}
        shape = () if is_scalar else (len(block.indices),)
        return declare_variable(block.name, block.prior, arguments, shape, register_variable)

    def _declare_conditional_normal(self, block: PriorBlock, is_scalar: bool, dims: str | None) -> Any:
        """Declare coefficients whose sums, with each other and with declared ones, have independent normal priors."""
        sums = self.to_prior_parameters[block.indices]
        factors = self._compute_centring_factors(self.identity[block.indices])
        inverse = np.linalg.inv(sums[:, block.indices])
        mean = factors * (inverse @ block.numeric_arguments["mu"] - self._combine_variables(inverse @ sums))
        if self._mark_nonzero(sums)[:, block.indices].sum() > len(block.indices):
            root = inverse * block.numeric_arguments["sigma"]
            variable = pm.MvNormal.dist(mean, chol=factors[:, None] * np.linalg.cholesky(root @ root.T))
            return self._register_variable(block.name, variable, dims)
        sd = factors * block.numeric_arguments["sigma"]
        variable = pm.Normal.dist(mean[0], sd[0]) if is_scalar else pm.Normal.dist(mean, sd)
        standard_errors = self.model.priors.to_prior_parameters(self.initialization.nearby_draws).std(axis=0)
        return self._register_variable(block.name, variable, dims, standard_errors)

    def _register_variable(
        self, name: str, variable: Any, dims: str | None, standard_errors: np.ndarray | None = None
    ) -> Any:
        """Register `variable` in the PyMC model, with its transform and its initial value at the mode."""
        indices = self.indices_by_name[name]
        if standard_errors is not None:
            transforms: dict[str, Any] = {"default_transform": PartlyCentred(standard_errors[indices])}
        elif bounding_transform := get_default_transform(variable):
            jitter_transform = ScaleTransform(np.array(_BOUNDED_JITTER))
            transforms = {"default_transform": bounding_transform, "transform": jitter_transform}
        else:
            sd = self._compute_model_variables(self.initialization.nearby_draws).std(axis=0)[indices]
            transforms = {"transform": ScaleTransform(sd, variable.owner.op.ndim_supp)}
        self.registered_names.add(name)
        variable = with_support_point(variable, self._compute_model_variables(self.initialization.mode)[indices])
        return self.pymc.register_rv(variable, name, dims=dims and (dims,), **transforms)

    def _compute_model_variables(self, parameter_vectors: np.ndarray) -> np.ndarray:
        """Convert `parameter_vectors` to model variables. Group effects and hyperparameters are unchanged."""
        parameters, remainder = np.split(parameter_vectors, [len(self.identity)], axis=-1)
        model_variables = parameters @ self.to_model_variables.T * np.exp(parameters @ self.log_factors.T)
        return np.concatenate([model_variables, remainder], axis=-1)

    def _register_dimension(self, group: str) -> str | None:
        """Add the coordinate of `group` to the PyMC model and return its name, or return None for a scalar."""
        labels = [name.label for name in self.model.priors.names if name.group == group]
        if labels == [""]:
            return None
        dims = parameter_transforms.DIMS.get(group) or f"{group}_of"
        self.pymc.add_coord(dims, labels)
        return dims

    def _declare_deterministics(self) -> None:
        """Declare the groups whose members' priors differ, the baselines' log rates, and derived ones such as δ."""
        design, names = self.model.design, self.model.priors.names
        groups = dict.fromkeys(name.group for name in names if name != ALWAYS_ZERO)
        for group in (group for group in groups if group not in self.registered_names):
            members = self._combine_variables(self.identity[find_prior_indices(group, names)])
            dims = self._register_dimension(group)
            pm.Deterministic(group, members if dims else members[0], dims=dims)
        dims_of = parameter_transforms.get_dims(design)
        offsets, _ = parameter_transforms.compute_centring_matrices(design)
        for group in (group for group in parameter_transforms.get_group_labels(design) if group.endswith("_log_rate")):
            uncentred = ((self.identity - offsets) @ self.to_parameter_vector)[design.find_parameter_indices(group)]
            pm.Deterministic(group, self._combine_variables(uncentred), dims=dims_of[group])
        named = {group: self.pymc[group] for group in parameter_transforms.get_group_labels(design)}
        for name, quantity in parameter_transforms.compute_derived_parameters(design, named, pt).items():
            if self.pymc.name_for(name) not in self.pymc.named_vars:  # the user may have set the priors through it
                pm.Deterministic(name, quantity, dims=dims_of.get(name))

    def _declare_site_effects(self) -> list[Any]:
        design = self.model.design
        if design.sites is None:
            return []
        events = design.list_events(design.sites)
        self.indices_by_name |= zip(map(format_site_effect_name, events), design.sites.indices.T, strict=True)
        self.pymc.add_coord("site", list(map(str, design.sites.levels)))
        correlations = self.pymc["site_correlation"] if len(events) > 1 else None

        def register_variable(name: str, variable: Any, partly_centred: bool) -> Any:
            return self._register_variable(name, variable, "site", self.initialization.likelihood_standard_error)

        site_count = len(design.sites.levels)
        return declare_site_effects(events, site_count, self.pymc["site_sd"], correlations, register_variable)


def _collapse_if_constant(numbers: np.ndarray) -> Any:
    """Return a scalar, which PyMC can print, if all `numbers` are equal, and otherwise the array."""
    return numbers[0].item() if np.ptp(numbers) == 0 else numbers
