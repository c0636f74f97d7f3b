"""The frailty's term, and its families as densities of the standardised frailty u = ν / scale.

A family is a sum of components, each of the form

    exp(constant + linear·u − quadratic·u²/2 − tail·exp(tail_slope·u))

The likelihood integrates these densities and the simulator inverts them, so the two cannot disagree. Every family is
unchanged when the signs of u, the scale and its sign-symmetric shape parameters all flip.

To add a family, give it a code, an entry in `FAMILIES` and its rows in `compute_components`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import special

from gapmed_bayes.core.jit import jit_allocating, jit_inline, jit_kernel
from gapmed_bayes.model.parameters import ZERO, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.terms.term import HazardData, Points, Term, Variables

NONE, NORMAL, GAMMA, MIXTURE = range(4)
CONSTANT, LINEAR, QUADRATIC, TAIL, TAIL_SLOPE = range(5)
_LOG_ROOT_2PI = 0.5 * math.log(2 * math.pi)

_SCALE_PRIOR = Prior("HalfNormal", sigma=1.5)
LOADING_SD = 1.0  # of the count loading and the second frailty's loading
# Subjects with a higher recurrence rate seldom have lower mortality. A prior centred on 0 would attribute some of that
# confounding to the recurrences where events are few, and would allow modes with an implausible frailty.
LOADING_PRIOR = Prior("Normal", mu=0.65, sigma=0.7)


@dataclass(frozen=True)
class Family:
    """A frailty family. `shapes` gives each shape parameter's prior SD, and whether it changes sign with u.

    `make_distribution(pm, size, scale, *shapes)` returns u's PyMC distribution, for `build(latent=True)`.
    `compute_sd` returns SD(ν) from the scale.
    """

    code: int
    description: str  # for the report's methods
    shapes: dict[str, tuple[float, bool]]
    make_distribution: Callable[..., Any] | None
    compute_sd: Callable[[np.ndarray], np.ndarray] = np.abs


def _make_normal_distribution(pm: Any, size: Any, scale: Any) -> Any:
    return pm.Normal.dist(size=size)


def _make_gamma_distribution(pm: Any, size: Any, scale: Any) -> Any:
    """Return the distribution of u for which exp(ν) is gamma with mean 1 and variance scale²."""
    return pm.math.log(pm.Gamma.dist(alpha=scale**-2, beta=scale**-2, size=size)) / scale


def _make_mixture_distribution(pm: Any, size: Any, scale: Any, *shapes: Any) -> Any:
    weights, means, variances = map(pm.math.stack, compute_mixture_parameters(*map(pm.math.exp, shapes)))
    return pm.NormalMixture.dist(weights, means, pm.math.sqrt(variances), size=size)


FAMILIES = {
    "normal": Family(NORMAL, "a normal random effect on the log hazard (a frailty)", {}, _make_normal_distribution),
    "gamma": Family(
        GAMMA,
        "a gamma-distributed multiplier of the hazard (a frailty)",
        {},
        _make_gamma_distribution,
        lambda scale: np.sqrt(special.polygamma(1, scale**-2.0)),
    ),
    "mixture": Family(
        MIXTURE,
        "a random effect on the log hazard (a frailty) from a mixture of normal distributions",
        {"weight": (0.5, True), "separation": (1.0, False), "sd_ratio": (0.5, True)},
        _make_mixture_distribution,
    ),
    "none": Family(NONE, "no frailty", {}, None),
}


@dataclass(frozen=True, eq=False)
class Frailty:
    """The frailty that all hazards share: its family, and the parameter indices of its scale and shapes."""

    family: Family
    scale: int
    shapes: tuple[int, ...]

    @property
    def parameter_indices(self) -> np.ndarray:
        """The indices of the scale and the shapes. It is empty if there is no frailty."""
        return np.array([] if self.scale == ZERO else [self.scale, *self.shapes], int)

    def set_prior(self, priors: PriorBuilder) -> None:
        if self.scale != ZERO:
            priors.distributions[self.scale] = _SCALE_PRIOR
            priors.is_sign_symmetric[self.scale] = True
        for index, shape in zip(self.shapes, self.family.shapes.values(), strict=True):
            priors.unit[index], priors.is_sign_symmetric[index] = shape


def build_frailty(allocator: ParameterAllocator, family_name: str) -> Frailty:
    family = FAMILIES[family_name]
    scale = ZERO if family.code == NONE else allocator.allocate_index("frailty_scale")
    return Frailty(family, scale, tuple(allocator.allocate_index("frailty_shape", shape) for shape in family.shapes))


@dataclass(frozen=True, eq=False)
class FrailtyEffects(Term):
    """The term δ1·ν + δ2·ν·m(t), where m counts the recurrences, plus any second frailty.

    Each field holds parameter indices. Loadings are per unit of u, so the first recurrent hazard's is the scale.
    """

    loading: np.ndarray  # (classes,)
    count_loading: int = ZERO
    independent_loading: int = ZERO

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        parameter_vector = variables.parameter_vector
        loading = parameter_vector[self.find_loadings(points)]
        if self.count_loading != ZERO:
            loading += parameter_vector[self.count_loading] * self.count_recurrences(points)
        log_hazard = loading * variables.frailty[points.subject]
        if self.independent_loading != ZERO:
            log_hazard += parameter_vector[self.independent_loading] * variables.independent_frailty[points.subject]
        return log_hazard

    def find_loadings(self, points: Points) -> np.ndarray:
        return self.loading[points.find_gap_class(len(self.loading))]

    def count_recurrences(self, points: Points) -> np.ndarray:
        """Return what multiplies the count loading at each point, which is 0 if there is no such loading."""
        if self.count_loading == ZERO:
            return np.zeros(len(points), int)
        count, _ = points.compute_history("")
        return count

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        for index in {*self.loading.tolist(), self.count_loading} - {ZERO}:
            priors.is_sign_symmetric[index] = True
            if priors.names[index].group in ("loading", "recurrent_loading"):
                priors.distributions[index] = LOADING_PRIOR
        if self.count_loading != ZERO:
            priors.unit[self.count_loading] = LOADING_SD / max(2.0, data.follow_up.recurrence_counts.std())
        if self.independent_loading != ZERO:
            priors.distributions[self.independent_loading] = Prior("HalfNormal", sigma=LOADING_SD)


def build_recurrent_loadings(
    allocator: ParameterAllocator,
    frailty: Frailty,
    event_type: str,
    *,
    is_first: bool,
    class_count: int,
    by_class: bool,
) -> FrailtyEffects:
    """Allocate a recurrent hazard's loadings. The first event type's first class defines the frailty's scale."""
    is_scale = is_first or frailty.scale == ZERO
    first_loading = frailty.scale if is_scale else allocator.allocate_index("recurrent_loading", event_type)
    loading = np.full(class_count, first_loading)
    for gap_class in range(1, class_count) if by_class else ():
        loading[gap_class] = allocator.allocate_index("recurrent_loading", event_type, f"class {gap_class + 1}")
    return FrailtyEffects(loading)


def build_single_loading(allocator: ParameterAllocator, frailty: Frailty, role: str, name: str) -> FrailtyEffects:
    """Allocate the loading of an episode's end, an intercurrent event, dropout or a marker."""
    index = ZERO if frailty.scale == ZERO else allocator.allocate_index(f"{role}_loading", name)
    return FrailtyEffects(np.array([index]))


def build_terminal_loadings(
    allocator: ParameterAllocator, frailty: Frailty, cause: str, association: str
) -> FrailtyEffects:
    if frailty.scale == ZERO or association == "none":
        return FrailtyEffects(np.array([ZERO]))
    return FrailtyEffects(
        np.array([allocator.allocate_index("loading", cause)]),
        count_loading=allocator.allocate_index("count_loading", cause) if association == "interaction" else ZERO,
        independent_loading=allocator.allocate_index("own_loading", cause) if association == "correlated" else ZERO,
    )


def compute_mixture_parameters(root_odds: Any, separation_odds: Any, sd_ratio: Any) -> tuple:
    """Return weights, ordered means and variances that give mean 0 and variance 1. A cap keeps both SDs above 0."""
    lower_weight, separation = 1 / (1 + root_odds * root_odds), 0.95 * separation_odds / (1 + separation_odds)
    variance = (1 - separation * separation) / (lower_weight + (1 - lower_weight) * sd_ratio * sd_ratio)
    means = (-separation * root_odds, separation / root_odds)
    return (lower_weight, 1 - lower_weight), means, (variance, variance * sd_ratio * sd_ratio)


_compute_mixture_parameters = jit_inline(compute_mixture_parameters)


@jit_inline
def _compute_odds(log_odds: complex) -> complex:
    """Return exp(log_odds), bounded away from 0 and infinity because a complex division by 0 is an error."""
    return np.exp(complex(min(max(log_odds.real, -15.0), 15.0), log_odds.imag))


@jit_inline
def _fill_normal_component(row: np.ndarray, weight: Any, mean: Any, variance: Any) -> None:
    row[CONSTANT] = np.log(weight) - 0.5 * (np.log(variance) + mean * mean / variance) - _LOG_ROOT_2PI
    row[LINEAR], row[QUADRATIC] = mean / variance, 1 / variance


@jit_inline
def _compute_stirling_error(k: Any) -> Any:
    """Return log Γ(k) minus Stirling's formula."""
    total = 0 * k
    while k.real < 12:
        total += (k + 0.5) * np.log(1 + 1 / k) - 1
        k += 1
    return total + (1 / 12 - (1 / 360 - 1 / (1260 * k * k)) / (k * k)) / k


@jit_kernel
def compute_components(code: int, shape: np.ndarray) -> np.ndarray:
    """Return a row of coefficients for each component. `shape` holds the scale and then the shape parameters.

    `shape` is complex, so that complex-step differentiation gives an exact derivative.
    """
    rows = np.zeros((0 if code == NONE else 2 if code == MIXTURE else 1, 5), np.complex128)
    # Below this scale the gamma's terms cancel to rounding error, and it is normal to three digits.
    if code == GAMMA and abs(shape[0].real) > 1e-3:
        k = 1 / (shape[0] * shape[0])
        rows[0, CONSTANT] = k - _compute_stirling_error(k) - _LOG_ROOT_2PI
        rows[0, LINEAR], rows[0, TAIL], rows[0, TAIL_SLOPE] = k * shape[0], k, shape[0]
    elif code == MIXTURE:
        weights, means, variances = _compute_mixture_parameters(
            _compute_odds(shape[1]), _compute_odds(shape[2]), _compute_odds(shape[3])
        )
        for i in range(2):
            _fill_normal_component(rows[i], weights[i], means[i], variances[i])
    elif code in (NORMAL, GAMMA):
        _fill_normal_component(rows[0], 1 + 0j, 0j, 1 + 0j)
    elif code != NONE:  # a code without a branch
        rows[0, CONSTANT] = np.nan
    return rows


@jit_inline
def _compute_density(rows: np.ndarray, u: float) -> float:
    total = 0.0
    for row in rows:
        tail = row[TAIL].real * math.exp(row[TAIL_SLOPE].real * u) if row[TAIL].real else 0.0
        total += math.exp(row[CONSTANT].real + u * (row[LINEAR].real - 0.5 * row[QUADRATIC].real * u) - tail)
    return total


@jit_allocating
def _compute_draw_quantiles(code: int, shape: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return u at sorted `probabilities`, by integrating the density on a grid that is densest near 0."""
    result = np.zeros(len(probabilities))
    if code == NONE:
        return result
    rows = compute_components(code, shape)
    cell_count = 512
    low = high = 1.0
    while _compute_density(rows, -low) > 1e-10:
        low *= 1.2
    while _compute_density(rows, high) > 1e-10:
        high *= 1.2
    step = (math.asinh(low) + math.asinh(high)) / cell_count
    grid = np.empty(cell_count + 1)
    density = np.empty(cell_count + 1)
    mass = np.zeros(cell_count + 1)
    for i in range(cell_count + 1):
        growth = math.exp(i * step - math.asinh(low))
        grid[i] = (growth - 1 / growth) / 2
        density[i] = _compute_density(rows, grid[i])
        if i:
            mass[i] = mass[i - 1] + (density[i] + density[i - 1]) * (grid[i] - grid[i - 1]) / 2
    cell = 0
    for i in range(len(result)):
        target_mass = probabilities[i] * mass[cell_count]
        while cell < cell_count - 1 and mass[cell + 1] < target_mass:
            cell += 1
        fraction = (target_mass - mass[cell]) / max(mass[cell + 1] - mass[cell], 1e-300)
        result[i] = grid[cell] + fraction * (grid[cell + 1] - grid[cell])
    return result


@jit_kernel
def compute_quantiles(code: int, shapes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Return the (draws, probabilities) quantiles of u at sorted `probabilities`. `shapes` has a row for each draw."""
    result = np.empty((len(shapes), len(probabilities)))
    for draw in range(len(shapes)):
        for i, u in enumerate(_compute_draw_quantiles(code, shapes[draw], probabilities)):
            result[draw, i] = u
    return result


@jit_kernel
def compute_densities(code: int, shape: np.ndarray, grid: np.ndarray) -> np.ndarray:
    """Return the density of u at each point of `grid`."""
    rows = compute_components(code, shape)
    result = np.empty(len(grid))
    for i in range(len(grid)):
        result[i] = _compute_density(rows, grid[i])
    return result


def compute_log_moment(code: int, shape: np.ndarray, power: float) -> float:
    """Return log E[exp(power · u)], which may be infinite for the gamma family."""
    terms = []
    for constant, linear, quadratic, tail, slope in compute_components(code, shape).real:
        if not tail:
            terms.append(constant + (linear + power) ** 2 / (2 * quadratic) + _LOG_ROOT_2PI - math.log(quadratic) / 2)
        elif (order := (linear + power) / slope) > 0:
            terms.append(constant + math.lgamma(order) - order * math.log(tail) - math.log(abs(slope)))
        else:
            return math.inf
    return float(np.logaddexp.reduce(terms or [0.0]))
