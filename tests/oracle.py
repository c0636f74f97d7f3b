"""Slow reference implementations that share no code with the package. Hazards are explicit functions."""

from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
from scipy import special, stats

NODES, WEIGHTS = np.polynomial.legendre.leggauss(10)
THINNING_STEP = 0.25


def evaluate_step_function(time, cuts, rates):
    return np.asarray(rates, float)[np.searchsorted(cuts, time)]


def integrate_step_function(time, cuts, rates):
    edges = np.r_[0, cuts, np.inf]
    return np.clip(np.asarray(time)[..., None] - edges[:-1], 0, np.diff(edges)) @ np.asarray(rates, float)


class Normal:
    """A normal frailty with mean 0."""

    def __init__(self, variance):
        self.distribution = stats.norm(0, variance**0.5)

    def compute_density(self, nu):
        return self.distribution.pdf(nu)

    def draw(self, n, rng):
        return self.distribution.rvs(n, random_state=rng)


class Gamma:
    """A frailty whose exponential is gamma-distributed with mean 1."""

    def __init__(self, variance):
        self.distribution = stats.gamma(1 / variance, scale=variance)

    def compute_density(self, nu):
        return self.distribution.pdf(np.exp(nu)) * np.exp(nu)

    def draw(self, n, rng):
        return np.log(self.distribution.rvs(n, random_state=rng))


class Mixture:
    """A mixture of two normals, shifted and scaled to mean 0 and the given variance."""

    def __init__(self, variance, weight, separation, sd_ratio):
        upper_weight = special.expit(2 * weight)
        self.weights = np.array([1 - upper_weight, upper_weight])
        between_fraction = (0.95 * special.expit(separation)) ** 2  # of the variance
        means = np.array([0.0, 1.0]) - upper_weight
        sds = np.array([1, np.exp(sd_ratio)])
        self.means = means * (variance * between_fraction / (self.weights @ means**2)) ** 0.5
        self.sds = sds * (variance * (1 - between_fraction) / (self.weights @ sds**2)) ** 0.5

    def compute_density(self, nu):
        return stats.norm.pdf(nu[..., None], self.means, self.sds) @ self.weights

    def draw(self, n, rng):
        component = rng.choice(2, n, p=self.weights)
        return rng.normal(self.means[component], self.sds[component])


@dataclass
class OracleModel:
    """A joint model defined by explicit hazard functions.

    Each hazard takes a state `s`, with the time `t`, the covariates, the shared frailty `nu`, the independent frailty
    `own`, and by event type `count`, `last` and `summed`. `summed` is the sum of `intensity(ordinal, length)` over the
    completed gaps. `knots` lists every cut and window. No hazard rises by more than `max_growth_factor` within
    `THINNING_STEP`.
    """

    gaps: list[Callable]
    deaths: list[Callable]
    frailty: object = None
    has_independent_frailty: bool = False
    intensity: Callable = lambda ordinal, length: 0 * length
    knots: list = field(default_factory=lambda: [0.3, 0.5, 0.8, 1.0])
    max_growth_factor: float = 4


def make_state(t, covariates, **history):
    """Return the state that a hazard function takes, with the covariate w evaluated at `t`."""
    w = np.where(t > covariates["change"], covariates["w1"], covariates["w0"])
    return SimpleNamespace(t=t, w=w, **covariates, **history)


def make_frailty_grid(oracle_model):
    """Return quadrature nodes for ν and for the independent frailty of death, and their weights."""
    if oracle_model.frailty is None:
        return np.zeros(1), np.zeros(1), np.ones(1)
    if oracle_model.has_independent_frailty:
        nu, independent_frailty = np.linspace(-6, 6, 161), np.linspace(-6, 6, 41)
    else:
        nu, independent_frailty = np.linspace(-30, 10, 1601), np.zeros(1)
    weights = np.outer(
        oracle_model.frailty.compute_density(nu) * (nu[1] - nu[0]), special.softmax(-(independent_frailty**2) / 2)
    )
    return np.repeat(nu, len(independent_frailty)), np.tile(independent_frailty, len(nu)), weights.ravel()


def compute_joint_density(oracle_model, covariates, recurrences, exit_time, cause):
    """Return one subject's likelihood times the weight of each frailty node. `recurrences` has times by event type."""
    nu, independent_frailty, weights = make_frailty_grid(oracle_model)

    def get_state(t):
        past = [np.r_[0, [time for time in times if time < t.min()]] for times in recurrences]
        summed = [sum(oracle_model.intensity(k, gap) for k, gap in enumerate(np.diff(times))) for times in past]
        count, last = [len(times) - 1 for times in past], [times[-1] for times in past]
        return make_state(t[:, None], covariates, nu=nu, own=independent_frailty, count=count, last=last, summed=summed)

    starts = np.concatenate([[0], *recurrences])
    breakpoints = np.r_[starts, np.add.outer(starts, oracle_model.knots).ravel(), covariates["change"], exit_time]
    edges = np.unique(breakpoints.clip(0, exit_time))
    log_likelihood = np.zeros(len(nu))
    for low, high in pairwise(edges):
        state = get_state(low + (high - low) * (NODES + 1) / 2)
        for hazard in (*oracle_model.gaps, *oracle_model.deaths):
            log_likelihood -= (high - low) / 2 * WEIGHTS @ np.broadcast_to(hazard(state), (len(NODES), len(nu)))
    events = [(hazard, time) for hazard, times in zip(oracle_model.gaps, recurrences, strict=True) for time in times]
    if cause >= 0:
        events.append((oracle_model.deaths[cause], exit_time))
    for hazard, time in events:
        log_likelihood += np.log(hazard(get_state(np.array([time])))).ravel()
    return np.exp(log_likelihood) * weights


def simulate_histories(oracle_model, covariates, recurrent_z, terminal_z, horizon, rng, start=None):
    """Simulate event histories by thinning.

    `recurrent_z` has each event type's exposure, or None to prevent that type. `start` is (time, past recurrences, ν,
    independent frailty). The result has each subject's `death` time, `cause`, recurrence `count` and `first`
    recurrence time, and the arrays `recurrence_subject` and `recurrence_time`.
    """
    n, type_count = len(covariates["x"]), len(oracle_model.gaps)
    nu = oracle_model.frailty.draw(n, rng) if oracle_model.frailty else np.zeros(n)
    independent_frailty = rng.normal(size=n)
    t = np.zeros(n)
    count = np.zeros((type_count, n), int)
    last, summed = np.zeros((2, type_count, n))
    if start:
        t[:], past, nu, independent_frailty = start
        count[0], last[0] = len(past), max(past, default=0)
    death, first = np.full((2, n), np.inf)
    cause = np.full(n, -1)
    active = np.arange(n)
    recurrences = []
    hazards_and_exposures = [
        *zip(oracle_model.gaps, recurrent_z, strict=True),
        *((hazard, terminal_z) for hazard in oracle_model.deaths),
    ]

    def compute_hazards(times):
        active_covariates = {name: values[active] for name, values in covariates.items()}
        history = {
            "nu": nu[active],
            "own": independent_frailty[active],
            "count": count[:, active],
            "last": last[:, active],
            "summed": summed[:, active],
        }
        return np.array(
            [
                0 * times if z is None else hazard(make_state(times, active_covariates | {"z": z}, **history))
                for hazard, z in hazards_and_exposures
            ]
        )

    no_event = len(hazards_and_exposures)
    while len(active):
        bound = oracle_model.max_growth_factor * compute_hazards(t[active] + 1e-12).sum(axis=0)
        waiting_time = rng.exponential(size=len(active)) / bound
        t[active] += np.minimum(waiting_time, THINNING_STEP)
        thresholds = compute_hazards(t[active]).cumsum(axis=0)
        assert (thresholds[-1] <= bound).all()
        hazard_index = (thresholds < rng.random(len(active)) * bound).sum(axis=0)
        hazard_index[(waiting_time > THINNING_STEP) | (t[active] > horizon)] = no_event
        for event_type in range(type_count):
            subjects = active[hazard_index == event_type]
            times = t[subjects]
            recurrences.append((subjects, times))
            gaps = times - last[event_type, subjects]
            summed[event_type, subjects] += oracle_model.intensity(count[event_type, subjects], gaps)
            count[event_type, subjects] += 1
            last[event_type, subjects] = times
            first[subjects] = np.minimum(first[subjects], times)
        dies = (hazard_index >= type_count) & (hazard_index < no_event)
        death[active[dies]] = t[active[dies]]
        cause[active[dies]] = hazard_index[dies] - type_count
        active = active[~dies & (t[active] < horizon)]
    subjects, times = map(np.concatenate, zip(*recurrences, strict=True))
    return SimpleNamespace(
        death=death, cause=cause, count=count, first=first, recurrence_subject=subjects, recurrence_time=times
    )
