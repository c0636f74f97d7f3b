"""The integral of each subject's likelihood over the frailty: its quadrature rules, value and gradient.

Given the frailty u, a subject's log-likelihood is a sum over the summands j:

    (terms free of u) + Σ events[j]·b[j]·u − Σ cumulative[j]·exp(b[j]·u)

The marginal likelihood is a sum of integrals over u, one for each component of the frailty family. Every derivative is
a posterior mean over u, so the components' moments give the gradient.

Each integrand is log-concave. The trapezoidal rule runs between the two points where its log is `log_integrand_cutoff`
below the maximum. Nodes are evenly spaced, so each exp(slope·u) follows from the last by one multiplication.

A second frailty v, with loading ω, acts only on death. Let t be the log cumulative hazard of death given u. Integrating
over v replaces the summand exp(t) with minus the log of marginal survival,

    cost(t) = −log E[exp(−exp(t + ω·v))]

A death multiplies the integrand by exp(ω·v), which only shifts v by ω. So one table of that function serves all
subjects: with d deaths, a subject's log-likelihood has  d·t + (d·ω)²/2 − cost(t + d·ω²).
"""

from typing import Any, NamedTuple

import numpy as np

from gapmed_bayes.core import simd
from gapmed_bayes.core.jit import jit_allocating, jit_inline
from gapmed_bayes.core.simd import WIDTH, add, broadcast, exp, load, log, reduce_max, sqrt, store, where
from gapmed_bayes.model.terms.frailty import CONSTANT, LINEAR, QUADRATIC, TAIL, TAIL_SLOPE

_MAX_LOADING = 20.0

_MAX_NODE_COUNT = 2000

# An event after no time at risk, such as a death at entry, would let the likelihood grow without bound with the
# loading. It is taken to have come within this much cumulative hazard.
_ZERO_TIME_CUMULATIVE_HAZARD = 1e-3


class SecondFrailty(NamedTuple):
    """The cost as a piecewise quintic on equally spaced cells. With no cells, there is no second frailty."""

    grid_start: float
    spacing: float
    cell_count: int
    quintics: np.ndarray  # (6, cells): the coefficients of the powers of the relative position within a cell
    slope: np.ndarray  # (1,): death's loading on u, so that t = log_size + slope·u
    log_size: np.ndarray  # one SIMD vector


@jit_allocating
def tabulate_second_frailty(loading: float, log_integrand_cutoff: float) -> SecondFrailty:
    """Tabulate the cost at `loading`. `log_integrand_cutoff` sets the accuracy, as in the integral over u."""
    loading = abs(loading) if abs(loading) < _MAX_LOADING else _MAX_LOADING
    grid_start, grid_end = -25 - 6 * loading, 12 + 10 * loading + loading**2
    spacing = 4 / log_integrand_cutoff * np.sqrt(1 + loading**2 / 4)
    cell_count = int((grid_end - grid_start) / spacing) if loading else 0
    quintics = np.empty((6, cell_count))
    if loading:
        log_weights, ratios = _make_trapezoid_rule(loading, log_integrand_cutoff + 8)
        left = _integrate_cost(grid_start, log_weights, ratios)
        for cell in range(cell_count):
            right = _integrate_cost(grid_start + (cell + 1) * spacing, log_weights, ratios)
            _fit_hermite_quintic(quintics[:, cell], left, right, spacing)
            left = right
    return SecondFrailty(grid_start, spacing, cell_count, quintics, np.empty(1), simd.allocate_zeros(1))


@jit_allocating
def _make_trapezoid_rule(loading: float, log_integrand_cutoff: float) -> tuple:
    """Return the log weights of the nodes of v, and exp(ω·v) at each.

    Survival under a high hazard implies a low v, so more nodes lie below 0.
    """
    spacing = 2 * np.pi / np.sqrt(2 * log_integrand_cutoff + (0.58 * log_integrand_cutoff * loading) ** 2)
    half_width = np.sqrt(2 * log_integrand_cutoff)
    count_below = int((half_width + loading + 6) / spacing)
    count_above = int(half_width / spacing) + 1
    log_weights = np.empty(count_below + count_above + 1)
    hazard_ratios = np.empty(count_below + count_above + 1)
    for i in range(len(hazard_ratios)):
        v = (i - count_below) * spacing
        log_weights[i] = np.log(spacing / np.sqrt(2 * np.pi)) - v * v / 2
        hazard_ratios[i] = np.exp(loading * v)
    return log_weights, hazard_ratios


@jit_inline
def _integrate_cost(t: float, log_weights: np.ndarray, hazard_ratios: np.ndarray) -> tuple:
    """Return the cost at `t` and its two derivatives, from the mean and variance of a survivor's hazard."""
    size = np.exp(t)
    max_log_weight = -np.inf
    for i in range(len(hazard_ratios)):
        max_log_weight = max(max_log_weight, log_weights[i] - size * hazard_ratios[i])
    mass = first_moment = second_moment = 0.0
    for i in range(len(hazard_ratios)):
        hazard = size * hazard_ratios[i]
        log_weight = log_weights[i] - hazard - max_log_weight
        if log_weight > -40:
            weight = np.exp(log_weight)
            mass = mass + weight
            first_moment = first_moment + weight * hazard
            second_moment = second_moment + weight * hazard**2
    mean = first_moment / mass
    return -max_log_weight - np.log(mass), mean, mean - (second_moment / mass - mean**2)


@jit_inline
def _fit_hermite_quintic(quintic: np.ndarray, left: tuple, right: tuple, spacing: float) -> None:
    """Fill `quintic` with the Hermite polynomial that matches the cost and two derivatives at both ends of a cell."""
    (left_cost, left_derivative, left_curvature), (right_cost, right_derivative, right_curvature) = left, right
    constant, linear, quadratic = left_cost, left_derivative * spacing, left_curvature * spacing**2 / 2
    # The residual of each at the right end, after those three terms.
    cost = right_cost - constant - linear - quadratic
    derivative = right_derivative * spacing - linear - 2 * quadratic
    curvature = right_curvature * spacing**2 - 2 * quadratic
    cubic = 10 * cost - 4 * derivative + curvature / 2
    quartic = -15 * cost + 7 * derivative - curvature
    for power, coefficient in enumerate((constant, linear, quadratic, cubic, quartic, cost - cubic - quartic)):
        quintic[power] = coefficient


@jit_inline
def interpolate_cost(second: SecondFrailty, u: Any) -> tuple:
    """Return the cost and its two derivatives in t, as SIMD vectors.

    Below the table the cost is 0, to 11 digits. Above it, where subjects are improbable, it is extrapolated as a
    parabola.
    """
    inverse_spacing = 1 / second.spacing
    grid_position = (load(second.log_size, 0) + second.slope[0] * u - second.grid_start) * inverse_spacing
    clipped = where(grid_position > 0.0, min(grid_position, second.cell_count - 1e-9), 0.0)
    cell = simd.floor(clipped)
    excess = max(grid_position - clipped, 0.0)
    x = clipped - cell
    cost = derivative = half_curvature = broadcast(0.0)
    for power in range(5, -1, -1):  # Horner's rule
        half_curvature = half_curvature * x + derivative
        derivative = derivative * x + cost
        cost = cost * x + simd.gather_elements(second.quintics[power], cell)
    half_curvature = max(half_curvature, 0.0)
    return (
        cost + excess * (derivative + excess * half_curvature),
        (derivative + 2.0 * excess * half_curvature) * inverse_spacing,
        half_curvature * (2 * inverse_spacing**2),
    )


class Quadratic(NamedTuple):
    """The function constant + linear·u − quadratic·u²/2, with SIMD vectors as its coefficients."""

    constant: Any
    linear: Any
    quadratic: Any


class Integrand(NamedTuple):
    """The summands. `integrate_frailty` reads `slope` and `size`, and overwrites `term` and `term_ratio`."""

    slope: np.ndarray  # (summands,)
    size: np.ndarray  # (summands, WIDTH), as are those below
    term: np.ndarray  # size·exp(slope·u) at the current node
    term_ratio: np.ndarray  # what multiplies it from one node to the next
    second: SecondFrailty


class Moments(NamedTuple):
    """The log integral and posterior moments, as SIMD vectors. The last three are 0 without a second frailty."""

    log_integral: Any
    mean: Any  # E[u]
    square: Any  # E[u²]
    deaths: Any  # E[the cost's derivative], the expected number of deaths
    deaths_times_u: Any
    deaths_squared: Any  # minus the cost's curvature


@jit_inline
def _evaluate_log_integrand(integrand: Integrand, summand_count: int, linear: Any, quadratic: Any, u: Any) -> tuple:
    """Return the log-integrand, its derivative and its curvature at `u`."""
    value = u * (linear - 0.5 * quadratic * u)
    derivative = linear - quadratic * u
    curvature = quadratic
    for j in range(summand_count):
        term = load(integrand.size, j) * exp(integrand.slope[j] * u)
        value -= term
        derivative -= integrand.slope[j] * term
        curvature += integrand.slope[j] ** 2 * term
    if integrand.second.cell_count:
        cost, deaths, cost_curvature = interpolate_cost(integrand.second, u)
        value -= cost
        derivative -= integrand.second.slope[0] * deaths
        curvature += integrand.second.slope[0] ** 2 * cost_curvature
    return value, derivative, curvature


@jit_inline
def _find_integration_limit(
    integrand: Integrand,
    summand_count: int,
    linear: Any,
    quadratic: Any,
    mode: Any,
    log_peak: Any,
    distance: Any,
    log_integrand_cutoff: float,
) -> tuple:
    """Return the distance from `mode` at which the log-integrand reaches the cutoff, and its curvature there."""
    curvature = broadcast(0.0)
    for _ in range(50):
        value, derivative, curvature = _evaluate_log_integrand(
            integrand, summand_count, linear, quadratic, mode + distance
        )
        decrease = max(log_peak - value, 1e-3)
        # Newton's method on the log of the decrease, which is nearly linear where an exponential term dominates.
        excess = log(decrease * (1 / log_integrand_cutoff))
        distance *= min(max(1.0 + excess * decrease / min(derivative * distance, -1e-3), 0.3), 4.0)
        if not reduce_max(excess * excess) > 0.5:
            return distance, curvature * log_integrand_cutoff / decrease
    return distance, curvature


@jit_inline
def integrate_frailty(
    integrand: Integrand,
    summand_count: int,
    linear: Any,
    quadratic: Any,
    log_integrand_cutoff: float,
    means: np.ndarray,
    means_times_u: np.ndarray,
) -> Moments:
    """Return the log integral and the moments of u.

    It also fills `means` and `means_times_u` with the posterior mean of each summand, and of the summand times u.
    """
    max_slope = 0.1
    for j in range(summand_count):
        max_slope = max(max_slope, abs(integrand.slope[j]))
    mode = log_peak = curvature = broadcast(0.0)
    for _ in range(2000):
        log_peak, derivative, curvature = _evaluate_log_integrand(integrand, summand_count, linear, quadratic, mode)
        step = derivative / curvature
        if not reduce_max(derivative * step) > 0.05:
            break
        mode += min(max(step, -1.5 / max_slope), 1.5 / max_slope)

    distance = sqrt(2 * log_integrand_cutoff / curvature)
    low, low_curvature = _find_integration_limit(
        integrand, summand_count, linear, quadratic, mode, log_peak, -distance, log_integrand_cutoff
    )
    high, high_curvature = _find_integration_limit(
        integrand, summand_count, linear, quadratic, mode, log_peak, distance, log_integrand_cutoff
    )
    # The trapezoid's error is the integrand's Fourier transform at 2π / spacing. This frequency puts it near
    # exp(−log_integrand_cutoff) for the normal and for every log-gamma shape.
    frequency = sqrt(log_integrand_cutoff * (1.7 * curvature + 0.3 * max(low_curvature, high_curvature)))
    required_node_count = reduce_max((high - low) * frequency) / (2 * np.pi)
    node_count = int(required_node_count) + 2 if 0 < required_node_count < _MAX_NODE_COUNT else _MAX_NODE_COUNT
    spacing, u = (high - low) * (1 / (node_count - 1)), mode + low

    for j in range(summand_count):
        store(integrand.term, j, load(integrand.size, j) * exp(integrand.slope[j] * u))
        store(integrand.term_ratio, j, exp(integrand.slope[j] * spacing))
        store(means, j, 0.0)
        store(means_times_u, j, 0.0)
    # A huge summand can defeat the mode search. The integral is then negligible, and the caps below keep it finite.
    mass = first_moment = second_moment = deaths = deaths_times_u = deaths_squared = broadcast(0.0)
    for _ in range(node_count):
        value = u * (linear - 0.5 * quadratic * u) - log_peak
        for j in range(summand_count):
            value -= load(integrand.term, j)
        expected = cost_curvature = broadcast(0.0)
        if integrand.second.cell_count:
            cost, expected, cost_curvature = interpolate_cost(integrand.second, u)
            value -= cost
        weight = exp(min(value, 10.0))
        weight_times_u = weight * u
        mass = mass + weight
        first_moment = first_moment + weight_times_u
        second_moment = second_moment + weight_times_u * u
        if integrand.second.cell_count:
            deaths += weight * expected
            deaths_times_u += weight_times_u * expected
            deaths_squared += weight * (expected * expected - cost_curvature)
        for j in range(summand_count):
            term = load(integrand.term, j)
            add(means, j, weight * term)
            add(means_times_u, j, weight_times_u * term)
            store(integrand.term, j, term * load(integrand.term_ratio, j))
        u += spacing
    inverse_mass = 1.0 / mass
    for j in range(summand_count):
        mean = load(means, j) * inverse_mass
        store(means, j, where(mean < 1e150, mean, 0.0))
        store(means_times_u, j, where(mean < 1e150, load(means_times_u, j) * inverse_mass, 0.0))
    log_integral = log_peak + log(mass * spacing)
    return Moments(
        log_integral,
        first_moment * inverse_mass,
        second_moment * inverse_mass,
        deaths * inverse_mass,
        deaths_times_u * inverse_mass,
        deaths_squared * inverse_mass,
    )


class SummandTotals(NamedTuple):
    """Event counts and cumulative hazards by summand, as SIMD vectors."""

    events: np.ndarray
    cumulative: np.ndarray  # the cumulative hazard at u = 0
    expected: np.ndarray  # its posterior mean over u


class FrailtyWorkspace(NamedTuple):
    """The quadrature settings of one evaluation, and SIMD working arrays that are reused for every block."""

    family: np.ndarray  # a row for each component
    log_integrand_cutoff: float
    integrand: Integrand
    mass: np.ndarray  # by component, as are the next five
    mean: np.ndarray  # E[u]
    square: np.ndarray  # E[u²]
    independent_loading_gradient: np.ndarray  # of the log integral, in the second frailty's loading
    expected: np.ndarray  # (components, summands): E[cumulative·exp(b·u)]. The family's tail term comes last.
    expected_times_u: np.ndarray
    family_gradient: np.ndarray  # (components, entries), summed over the blocks


@jit_allocating
def allocate_frailty_workspace(
    family: np.ndarray, independent_loading: float, log_integrand_cutoff: float, max_summand_count: int
) -> FrailtyWorkspace:
    component_count = len(family)
    size = max_summand_count + 1
    return FrailtyWorkspace(
        family,
        log_integrand_cutoff,
        Integrand(
            np.empty(size),
            simd.allocate_zeros(size),
            simd.allocate_zeros(size),
            simd.allocate_zeros(size),
            tabulate_second_frailty(independent_loading, log_integrand_cutoff),
        ),
        simd.allocate_zeros(component_count),
        simd.allocate_zeros(component_count),
        simd.allocate_zeros(component_count),
        simd.allocate_zeros(component_count),
        np.zeros((component_count, size, WIDTH)),
        np.zeros((component_count, size, WIDTH)),
        np.zeros((component_count, family.shape[1], WIDTH)),
    )


@jit_inline
def marginalize_frailty(
    parameter_vector: np.ndarray,
    summands: np.ndarray,
    totals: SummandTotals,
    markers: Quadratic,
    workspace: FrailtyWorkspace,
    weight: Any,
    gradient: np.ndarray,
) -> tuple:
    """Return the log marginal likelihood, E[u] and E[u²].

    `markers` is the markers' log-likelihood. It also fills `totals.expected`, and adds the hazards' loadings'
    derivatives to `gradient`.
    """
    if len(workspace.family) == 0:
        return markers.constant + _evaluate_without_frailty(totals), broadcast(0.0), broadcast(0.0)
    max_log_mass = broadcast(-np.inf)
    for component in range(len(workspace.mass)):
        log_mass = _integrate_component(parameter_vector, summands, totals, markers, workspace, component)
        store(workspace.mass, component, log_mass)
        max_log_mass = max(max_log_mass, log_mass)
    mass = broadcast(0.0)
    for component in range(len(workspace.mass)):
        store(workspace.mass, component, exp(load(workspace.mass, component) - max_log_mass))
        mass += load(workspace.mass, component)

    mean = square = broadcast(0.0)
    for component in range(len(workspace.mass)):
        fraction = load(workspace.mass, component) / mass
        mean += fraction * load(workspace.mean, component)
        square += fraction * load(workspace.square, component)
        _differentiate_family(workspace, component, len(summands), weight * fraction)
        for j in range(len(summands)):
            summand = summands[j]
            events = load(totals.events, j)
            expected = load(workspace.expected[component], j)
            add(totals.expected, j, fraction * expected)
            expected_times_u = load(workspace.expected_times_u[component], j)
            slope_gradient = weight * fraction * (events * load(workspace.mean, component) - expected_times_u)
            add(gradient, summand.loading, slope_gradient)
            add(gradient, summand.count_loading, summand.count * slope_gradient)
            independent_gradient = load(workspace.independent_loading_gradient, component)
            add(gradient, summand.own_loading, weight * fraction * independent_gradient)
    return max_log_mass + log(mass), mean, square


@jit_inline
def _evaluate_without_frailty(totals: SummandTotals) -> Any:
    """Return minus the total cumulative hazard, and fill `totals.expected`."""
    log_likelihood = broadcast(0.0)
    for j in range(len(totals.events)):
        store(totals.expected, j, load(totals.cumulative, j))
        log_likelihood -= load(totals.cumulative, j)
    return log_likelihood


@jit_inline
def _integrate_component(
    parameter_vector: np.ndarray,
    summands: np.ndarray,
    totals: SummandTotals,
    markers: Quadratic,
    workspace: FrailtyWorkspace,
    component: int,
) -> Any:
    """Return the log of one component's integral, and store its moments in `workspace`."""
    coefficients = workspace.family[component]
    integrand = workspace.integrand
    tail_index = len(summands)
    constant = markers.constant + coefficients[CONSTANT].real
    linear = markers.linear + coefficients[LINEAR].real
    store(integrand.second.log_size, 0, -1e300)
    integrand.second.slope[0] = 0
    for j in range(len(summands)):
        summand = summands[j]
        events = load(totals.events, j)
        cumulative = load(totals.cumulative, j)
        size = where(cumulative, cumulative, _ZERO_TIME_CUMULATIVE_HAZARD * events)
        integrand.slope[j] = parameter_vector[summand.loading] + parameter_vector[summand.count_loading] * summand.count
        linear += integrand.slope[j] * events
        independent_loading = parameter_vector[summand.own_loading]
        if independent_loading:  # one summand at most
            store(integrand.second.log_size, 0, log(max(size, 1e-300)) + independent_loading**2 * events)
            integrand.second.slope[0] = integrand.slope[j]
            constant += independent_loading**2 / 2 * events
            size = broadcast(0.0)
        store(integrand.size, j, size)
    integrand.slope[tail_index] = coefficients[TAIL_SLOPE].real
    store(integrand.size, tail_index, coefficients[TAIL].real)
    summand_count = len(summands) + (coefficients[TAIL].real > 0)
    expected, expected_times_u = workspace.expected[component], workspace.expected_times_u[component]
    quadratic, cutoff = markers.quadratic + coefficients[QUADRATIC].real, workspace.log_integrand_cutoff
    moments = integrate_frailty(integrand, summand_count, linear, quadratic, cutoff, expected, expected_times_u)
    store(workspace.mean, component, moments.mean)
    store(workspace.square, component, moments.square)
    for j in range(len(summands)):
        independent_loading = parameter_vector[summands[j].own_loading]
        if independent_loading:
            store(expected, j, moments.deaths)
            store(expected_times_u, j, moments.deaths_times_u)
            # By Stein's lemma it is ω·E[(d − deaths)² − curvature], and d² = d.
            squared = load(totals.events, j) * (1.0 - 2.0 * moments.deaths) + moments.deaths_squared
            store(workspace.independent_loading_gradient, component, independent_loading * squared)
    return constant + moments.log_integral


@jit_inline
def _differentiate_family(workspace: FrailtyWorkspace, component: int, tail_index: int, weight: Any) -> None:
    """Add one component's derivatives, times `weight`, to `workspace.family_gradient`."""
    gradient, tail_size = workspace.family_gradient[component], workspace.family[component, TAIL].real
    add(gradient, CONSTANT, weight)
    add(gradient, LINEAR, weight * load(workspace.mean, component))
    add(gradient, QUADRATIC, -0.5 * weight * load(workspace.square, component))
    if tail_size > 0:
        add(gradient, TAIL, weight * load(workspace.expected[component], tail_index) / -tail_size)
        add(gradient, TAIL_SLOPE, -weight * load(workspace.expected_times_u[component], tail_index))
