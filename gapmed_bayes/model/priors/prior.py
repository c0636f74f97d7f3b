"""The specification of one prior, as printable and serialisable data."""

import math
from collections.abc import Iterator
from functools import cache
from typing import Any, Self

import numpy as np
from pydantic import model_serializer, model_validator

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.options import Options, to_builtin

# The families that the compiled log posterior supports, with PyMC's default arguments. PyMC defines all the others.
_COMPILED_FAMILY_DEFAULTS = {"Normal": {"mu": 0.0, "sigma": 1.0}, "HalfNormal": {"sigma": 1.0}}
# The families whose last two parameters are a location and a scale.
_LOCATION_SCALE_FAMILIES = ("Normal", "StudentT", "Laplace", "Cauchy", "Logistic", "Gumbel", "Moyal")


class Prior(Options):
    """Any continuous PyMC distribution by name, or "Fixed" to hold a parameter at a `value`.

    Parameters
    ----------
    family : str, default "Normal"
        The distribution's name in PyMC, or "Fixed".
    **arguments : float or Prior
        The distribution's arguments, by their names in PyMC. The group's parameters share one that is a prior.

    Examples
    --------
    >>> prior = Prior("TruncatedNormal", mu=0.5, sigma=0.7, lower=0)
    >>> prior = Prior("Normal", mu=0, sigma=Prior("HalfNormal", sigma=1))
    >>> prior = Prior("Fixed", value=0)
    """

    family: str
    arguments: dict[str, Any]

    def __init__(self, family: str = "Normal", **arguments: Any) -> None:
        parsed_arguments = {
            name: _parse_argument(name, value) for name, value in arguments.items() if not _is_absent(name, value)
        }
        defaults = _COMPILED_FAMILY_DEFAULTS.get(family, {}) if isinstance(family, str) else {}
        if parsed_arguments.keys() <= defaults.keys():
            parsed_arguments = defaults | parsed_arguments
        super().__init__(family=family, arguments=parsed_arguments)

    @property
    def is_fixed(self) -> bool:
        return self.family == "Fixed"

    @property
    def nested_priors(self) -> dict[str, Prior]:
        """The arguments that are priors themselves."""
        return {name: value for name, value in self.arguments.items() if isinstance(value, Prior)}

    @property
    def has_compiled_density(self) -> bool:
        """Whether it is a normal or half-normal without hyperpriors, which the compiled log posterior supports."""
        return (
            self.family in _COMPILED_FAMILY_DEFAULTS
            and self.arguments.keys() == _COMPILED_FAMILY_DEFAULTS[self.family].keys()
            and not self.nested_priors
        )

    @property
    def is_partly_centred(self) -> bool:
        """Whether it is a location-scale family with a hyperprior, which is sampled partly centred."""
        return bool(self.nested_priors) and self.family in _LOCATION_SCALE_FAMILIES

    @property
    def is_uniform_correlation(self) -> bool:
        """Whether it is Uniform(-1, 1), the default prior of a correlation, which needs no PyMC."""
        return self.family == "Uniform" and self.arguments == {"lower": -1, "upper": 1}

    def iterate_hyperpriors(self, name: str) -> Iterator[tuple[str, Prior]]:
        """Yield the name and prior of each hyperparameter, innermost first. Each name has the prefix `name`."""
        for argument, prior in self.nested_priors.items():
            yield from prior.iterate_hyperpriors(f"{name}_{argument}")
            yield f"{name}_{argument}", prior

    def get_support(self) -> tuple[float, float]:
        """Return the lower and upper bounds of the support."""
        if self.is_fixed:
            return self.arguments["value"], self.arguments["value"]
        if self.has_compiled_density:
            return -math.inf if self.family == "Normal" else 0.0, math.inf
        if self.is_uniform_correlation:
            return -1.0, 1.0
        return _compute_support(self)

    @model_validator(mode="after")
    def _validate_arguments(self) -> Self:
        if self.is_fixed and (list(self.arguments) != ["value"] or self.nested_priors):
            raise ModelError(f"A Fixed prior takes one number, as in Prior('Fixed', value=0); got {self}.")
        if self.has_compiled_density and self.arguments["sigma"] <= 0:
            raise ModelError(f"sigma must be greater than 0; got {self.arguments['sigma']:g}.")
        self.get_support()  # PyMC validates its own families
        return self

    @model_serializer
    def _serialize_flat(self) -> dict[str, Any]:
        """Return the family and the arguments in one dictionary, as they are written in an analysis file."""
        return (
            {"family": self.family}
            | self.arguments
            | {name: prior._serialize_flat() for name, prior in self.nested_priors.items()}
        )

    def __hash__(self) -> int:
        return hash((self.family, frozenset(self.arguments.items())))

    def __str__(self) -> str:
        formatted = {
            name: value if name in self.nested_priors else f"{value:.3g}" for name, value in self.arguments.items()
        }
        return f"{self.family}({', '.join(f'{name}={value}' for name, value in formatted.items())})"

    __repr__ = __str__


def _is_absent(name: str, value: Any) -> bool:
    """Return whether an argument is None or an infinite bound, which both mean that it is omitted."""
    return value is None or (isinstance(value, float) and (name, value) in (("lower", -math.inf), ("upper", math.inf)))


def _parse_argument(name: str, value: Any) -> float | Prior:
    """Return a prior's argument as a finite float or a nested `Prior`. A fixed prior becomes its value."""
    value = Prior(**value) if isinstance(value, dict) else to_builtin(value)
    if isinstance(value, Prior):
        return value.arguments["value"] if value.is_fixed else value
    if isinstance(value, bool) or not isinstance(value, int | float) or not math.isfinite(value):
        raise ModelError(f"A prior's {name} must be a finite number or another Prior; got {value!r:.60}.")
    return float(value)


@cache
def _compute_support(prior: Prior) -> tuple[float, float]:
    """Return the lower and upper bounds of a prior's support, from PyMC.

    Raise a `ModelError` for a family or argument that PyMC lacks, or a hyperprior that allows invalid arguments.
    """
    from gapmed_bayes.model.priors import distributions

    distributions.validate_family(prior.family, prior.arguments)
    bounds = []
    for arguments in _list_extreme_arguments(prior):
        try:
            bounds += distributions.compute_bounds(prior.family, arguments)
        except ModelError as reason:
            hyperprior_note = " This must hold on the hyperpriors' whole support." if prior.nested_priors else ""
            raise ModelError(f"PyMC rejects the prior {prior}: {reason}{hyperprior_note}") from None
    return min(bounds), max(bounds)


def _list_extreme_arguments(prior: Prior) -> list[dict[str, float]]:
    """Return arguments with each hyperparameter near each bound of its support, and the others inside theirs."""
    bounds = {}
    interior_arguments = dict(prior.arguments)
    for name, hyperprior in prior.nested_priors.items():
        low, high = np.clip(hyperprior.get_support(), -1e3, 1e3)
        bounds[name] = (low + 1e-9, high - 1e-9)
        interior_arguments[name] = np.clip(1.0, low + 1e-3 * (high - low), high - 1e-3 * (high - low))
    return [interior_arguments | {name: bound} for name in bounds for bound in bounds[name]] or [interior_arguments]
