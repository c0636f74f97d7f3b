"""Declaration of priors and site effects as PyMC variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import Transform

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE, make_distribution
from gapmed_bayes.model.priors.joint_prior import PriorBlock, format_variable_name
from gapmed_bayes.model.priors.prior import Prior

# A callback that names a variable and adds it to the active model: register(name, variable, partly_centred).
type Register = Callable[[str, Any, bool], Any]


class PartlyCentred(Transform):
    """The transform value = location + width · unconstrained value, where the width is about the posterior SD.

    The width is the prior's scale where that is small, and `likelihood_standard_error` where that is small. So the
    posterior has no funnel in either case, and the mode is not pulled to a scale of 0.
    """

    name = "partlycentred"  # PyMC recovers a variable's name by splitting its value's name at an underscore
    ndim_supp = 0

    def __init__(self, likelihood_standard_error: Any) -> None:
        self.likelihood_standard_error = likelihood_standard_error

    def forward(self, value: Any, *inputs: Any) -> Any:
        *_, location, scale = inputs
        return (value - location) / self._compute_width(scale)

    def backward(self, value: Any, *inputs: Any) -> Any:
        *_, location, scale = inputs
        return location + value * self._compute_width(scale)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        *_, scale = inputs
        return pt.log(self._compute_width(scale)) + pt.zeros_like(value)

    def _compute_width(self, scale: Any) -> Any:
        return scale / pt.sqrt(1 + (scale / self.likelihood_standard_error) ** 2)


def sample_block(block: PriorBlock, draw_count: int, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Return prior draws by name: (draws, 1) for each hyperparameter, and (draws, members) for the block."""
    draws: dict[str, np.ndarray] = {}
    for name, prior in (*block.prior.iterate_hyperpriors(block.name), (block.name, block.prior)):
        is_block = name == block.name
        numeric_arguments, size = (block.numeric_arguments, len(block.indices)) if is_block else (prior.arguments, 1)
        arguments = numeric_arguments | {argument: draws[f"{name}_{argument}"] for argument in prior.nested_priors}
        try:
            distribution = make_distribution(prior.family, arguments, (draw_count, size))
            draws[name] = pm.draw(distribution, random_seed=rng, mode=UNCOMPILED_MODE)
        except NotImplementedError:
            raise ModelError(f"The improper prior {prior} of {name} cannot be sampled. Use a proper prior.") from None
    return draws


def declare_variable(
    name: str, prior: Prior, numeric_arguments: Mapping[str, Any], shape: tuple[int, ...], register: Register
) -> Any:
    """Declare and return a variable with this prior, after a variable for each of its hyperpriors.

    `numeric_arguments` has the prior's other arguments.
    """
    arguments = dict(numeric_arguments)
    for argument, hyperprior in prior.nested_priors.items():
        arguments[argument] = declare_variable(f"{name}_{argument}", hyperprior, hyperprior.arguments, (), register)
    return register(name, make_distribution(prior.family, arguments, shape), prior.is_partly_centred)


def format_site_effect_name(event: str) -> str:
    return format_variable_name("site_effect", event)


def declare_site_effects(
    events: Sequence[str], site_count: int, sds: Any, correlations: Any, register: Register
) -> list[Any]:
    """Declare and return each hazard's site effects, as a normal regression on those of the hazards before it.

    Together they are multivariate normal. `correlations` are partial ones, in the order of `site_correlation`.
    """
    effects: list[Any] = []
    residuals: list[Any] = []  # each hazard's standardised regression residuals
    correlation_indices = iter(range(len(events) ** 2))
    for k, event in enumerate(events):
        mean = pt.zeros(site_count)
        sd = sds[k]
        for residual in residuals:
            correlation = correlations[next(correlation_indices)]
            mean += correlation * sd * residual
            sd *= pt.sqrt(1 - correlation**2)
        distribution = make_distribution("Normal", {"mu": mean, "sigma": sd}, (site_count,))
        effect = register(format_site_effect_name(event), distribution, True)
        effects.append(effect)
        residuals.append((effect - mean) / sd)
    return effects
