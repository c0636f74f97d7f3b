"""Simulated heart-failure trials whose hazards are smooth functions, and their true effects.

It shares no code and no basis with the package. Time is in months, t is the time since entry, m is the count of
recurrences, and g is the time since the last one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

import gapmed_bayes as gm

# The midpoint rule integrates each hazard over steps of at most this length.
STEP = 0.25


def get_zero(*_):
    return 0.0


@dataclass(frozen=True)
class TrialProcess:
    """A data-generating process whose functions are added to the log hazards.

    With a finite `frailty_half_life`, the frailty is autoregressive.
    """

    recurrence_rate: float = 0.05
    death_rate: float = 0.0055
    frailty_sd: float = 0.8
    loading: float = 0.7  # on death, per unit of the frailty
    frailty_half_life: float = np.inf
    trend: Callable = get_zero  # of t
    count_dependence: Callable = get_zero  # of m
    gap_effect: Callable = lambda g: 0.5 * np.exp(-g / 3)  # after a recurrence
    exposure_on_recurrence: Callable = lambda t, m: -0.4
    exposure_on_death: Callable = lambda t: -0.25
    mediator: Callable = lambda m, g, z: 0.1 * np.minimum(m, 10) + 1.2 * np.exp(-g / 2)  # after a recurrence

    def compute_recurrence_hazard(self, t, m, g, z, x, frailty):
        history = self.count_dependence(m) + (m > 0) * self.gap_effect(g)
        exposure = z * self.exposure_on_recurrence(t, m)
        return self.recurrence_rate * np.exp(self.trend(t) + history + exposure + 0.3 * x + frailty)

    def compute_death_hazard(self, t, m, g, z, x, frailty):
        history = (m > 0) * self.mediator(m, g, z)
        exposure = z * self.exposure_on_death(t)
        return self.death_rate * np.exp(0.005 * t + history + exposure + 0.4 * x + self.loading * frailty)


class Paths(NamedTuple):
    """Simulated recurrences, cumulative hazards of death, and death times."""

    subject: np.ndarray  # of each recurrence
    time: np.ndarray
    cumulative_hazard: np.ndarray  # of death: (step ends, exposures of death, subjects)
    death_time: np.ndarray  # under the first exposure of death


def simulate_paths(process, x, recurrence_exposure, death_exposures, horizon, seed):
    """Simulate each subject's path up to `horizon`, continuing after death.

    The same `seed` gives the same frailties and variates under every exposure.
    """
    rng, size = np.random.default_rng(seed), len(x)
    frailty = process.frailty_sd * rng.normal(size=size)
    gap_variates = rng.exponential(size=(64, size))
    death_threshold = rng.exponential(size=size)
    count, last_recurrence = np.zeros(size, int), np.zeros(size)
    remaining_hazard = gap_variates[0].copy()  # the cumulative hazard that is left until the next recurrence
    cumulative_hazard, death_time = np.zeros(death_exposures.shape), np.full(size, np.inf)
    autocorrelation = 0.5 ** (STEP / process.frailty_half_life)
    subjects, times, hazard_by_step = [], [], []
    for end in np.arange(STEP, horizon + STEP / 2, STEP):
        active, start = np.arange(size), np.full(size, end - STEP)
        while len(active):
            midpoint = (start + end) / 2
            state = (midpoint, count[active], midpoint - last_recurrence[active])
            rate = process.compute_recurrence_hazard(*state, recurrence_exposure[active], x[active], frailty[active])
            recurs = remaining_hazard[active] < rate * (end - start)
            length = np.where(recurs, remaining_hazard[active] / rate, end - start)
            remaining_hazard[active] -= rate * length

            midpoint = start + length / 2
            state = (midpoint, count[active], midpoint - last_recurrence[active])
            hazard = process.compute_death_hazard(*state, death_exposures[:, active], x[active], frailty[active])
            time_to_death = (death_threshold[active] - cumulative_hazard[0, active]) / hazard[0]
            dies = (time_to_death >= 0) & (time_to_death < length)
            death_time[active[dies]] = (start + time_to_death)[dies]
            cumulative_hazard[:, active] += hazard * length

            active, start = active[recurs], (start + length)[recurs]
            subjects.append(active)
            times.append(start)
            count[active] += 1
            last_recurrence[active] = start
            remaining_hazard[active] = gap_variates[count[active] % len(gap_variates), active]
        hazard_by_step.append(cumulative_hazard.astype(np.float32))
        if autocorrelation < 1:
            innovation_sd = process.frailty_sd * (1 - autocorrelation**2) ** 0.5
            frailty = autocorrelation * frailty + innovation_sd * rng.normal(size=size)
    return Paths(np.concatenate(subjects), np.concatenate(times), np.array(hazard_by_step), death_time)


def simulate_trial(process, subject_count, seed):
    return read_rows(simulate_trial_rows(process, subject_count, seed))


def simulate_trial_rows(process, subject_count, seed):
    """Simulate a randomised trial with one covariate, censored uniformly between months 24 and 48."""
    rng = np.random.default_rng(seed)
    z, x = np.arange(subject_count) % 2, rng.normal(size=subject_count)
    return simulate_rows(process, z, x, rng)


def simulate_rows(process, z, x, rng):
    """Return a row for each recurrence and exit of subjects with the exposures `z` and the covariate `x`."""
    subject_count = len(z)
    censoring = rng.uniform(24, 48, subject_count)
    paths = simulate_paths(process, x, z, z[None], 48, rng.integers(2**62))
    exit_time = np.minimum(paths.death_time, censoring)
    observed = paths.time < exit_time[paths.subject]
    recurrences = pd.DataFrame({"id": paths.subject[observed], "time": paths.time[observed], "status": 1})
    exits = pd.DataFrame({"id": np.arange(subject_count), "time": exit_time, "status": 2 * (exit_time < censoring)})
    rows = pd.concat([recurrences, exits], ignore_index=True)
    return rows.assign(z=z[rows.id], x=x[rows.id])


def read_rows(rows):
    options = {"recurrent": 1, "terminal": 2, "time_unit": "months", "progress": False}
    return gm.read_events(rows, id="id", time="time", status="status", **options)


def compute_true_effects(process, times, path_count=200_000):
    """Return the true NDE and NIE by effect and time. The Monte Carlo error of the NIE is about 2e-4."""
    x = np.random.default_rng(0).normal(size=path_count)
    exposures = np.repeat([[0], [1]], path_count, axis=1)
    steps = np.rint(np.array(times) / STEP).astype(int) - 1
    survival = {}
    for arm in (0, 1):
        paths = simulate_paths(process, x, exposures[arm], exposures, max(times), seed=1)
        mean_survival = np.exp(-paths.cumulative_hazard[steps]).mean(axis=-1, dtype=float)
        survival[arm, 0], survival[arm, 1] = mean_survival.T
    effects = {"NDE": survival[0, 1] - survival[0, 0], "NIE": survival[1, 1] - survival[0, 1]}
    return pd.DataFrame(effects, pd.Index(times, float, name="time")).rename_axis(columns="effect").unstack()
