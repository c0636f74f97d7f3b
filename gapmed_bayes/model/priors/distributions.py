"""PyMC's distribution families by name: their variables, transforms, densities and supports."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import continuous
from pymc.distributions.transforms import Interval, _default_transform, logodds
from pymc.logprob.transforms import Transform
from pymc.logprob.utils import ParameterValueError
from pytensor.compile import Mode

from gapmed_bayes.core.errors import ModelError, format_unknown_name

# For graphs that run once or on whole arrays, where compiling would take longer than the work.
UNCOMPILED_MODE = Mode(linker="py", optimizer="None")
_VARIADIC_KINDS = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
# Functions of PyMC's parameters that return the location of a log density's kink, and the jump in its slope there.
_KINKS: dict[str, Callable[..., tuple[Any, Any]]] = {
    "Laplace": lambda mu, b: (mu, 2 / b),
    "AsymmetricLaplace": lambda b, kappa, mu: (mu, b * (kappa + 1 / kappa)),
    "Triangular": lambda lower, c, upper: (c, 1 / pt.maximum(c - lower, 1e-9) + 1 / pt.maximum(upper - c, 1e-9)),
}


def make_distribution(family: str, arguments: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Any:
    """Return an unnamed PyMC variable.

    Floats are passed as arrays: PyTensor would store a Python float such as 0.5, and its log, in 32 bits.
    """
    tensors = {name: np.array(value) if isinstance(value, float) else value for name, value in arguments.items()}
    if family == "TruncatedNormal":  # PyMC sees an absent bound only in a plain constant. Else its gradient is NaN.
        tensors = {"lower": np.full(shape, -np.inf), "upper": np.full(shape, np.inf)} | tensors
    return getattr(pm, family).dist(**tensors, shape=shape)


def get_default_transform(variable: Any) -> Transform | None:
    """Return the transform for sampling an unnamed variable, or None if its support is unbounded."""
    if "LogitNormal" in type(variable.owner.op).__name__:  # PyMC gives it no transform
        return logodds
    if "Wald" in type(variable.owner.op).__name__:  # PyMC's transform ignores the shift, the last parameter
        return Interval(bounds_fn=lambda *inputs: (inputs[-1], None))
    return _default_transform(variable.owner.op, variable)


def compute_kink_smoothing(family: str, variable: Any, value: Any) -> Any:
    """Return the term that smooths a kink when added to the log density, or 0 if the family has no kink.

    The sum has a finite curvature at the kink, and the same slopes far from it.
    """
    if family not in _KINKS:
        return pt.zeros_like(value)
    location, jump = _KINKS[family](*variable.owner.op.dist_params(variable.owner))
    return -2 * pt.softplus(-jump / 2 * pt.abs(value - location))


def compute_log_density(family: str, arguments: Mapping[str, Any], values: np.ndarray) -> np.ndarray:
    return pm.logp(make_distribution(family, arguments, values.shape), values).eval(mode=UNCOMPILED_MODE)


def validate_family(family: str, argument_names: Iterable[str]) -> None:
    """Raise a `ModelError` if PyMC lacks the family or one of its arguments."""
    if family not in continuous.__all__:
        raise ModelError(format_unknown_name("prior family", family, [*continuous.__all__, "Fixed"]))
    parameters = inspect.signature(getattr(pm, family).dist).parameters.values()
    known_names = [parameter.name for parameter in parameters if parameter.kind not in _VARIADIC_KINDS]
    for name in argument_names:
        if name not in known_names:
            raise ModelError(format_unknown_name(f"{family} argument", name, known_names))


@np.errstate(all="ignore")
def compute_bounds(family: str, arguments: Mapping[str, Any]) -> list[float]:
    """Return the bounds of a distribution's support. Raise a `ModelError` with PyMC's reason for invalid arguments."""
    try:
        variable = make_distribution(family, arguments)
        points = pt.as_tensor(np.array([-np.inf, 0.0, np.inf]))
        if (transform := get_default_transform(variable)) is not None:
            points = transform.backward(points, *variable.owner.inputs)
        lower_bound, interior_point, upper_bound = points.eval(mode=UNCOMPILED_MODE)
        pm.logp(variable, interior_point).eval(mode=UNCOMPILED_MODE)  # PyMC validates the arguments here
    except (ParameterValueError, ValueError, TypeError, NotImplementedError) as error:
        raise ModelError(f"{str(error).splitlines()[0].rstrip('.')}.") from None
    bounds = [float(lower_bound), float(upper_bound)]
    return [-np.inf, np.inf] if np.isnan(bounds).any() else bounds
