"""Simulated trials with a marker, treatment switching or dropout, and their true effects.

It shares no code with the package. Time is in months. Every hazard is constant between a subject's events, visits and
window ends, so each path is simulated exactly, one jump at a time.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

import gapmed_bayes as gm

RECURRENCE, DEATH, SWITCH, DROPOUT = 1, 2, 3, 4
WINDOW = 1.0  # for which the hazard of death is raised after a recurrence


@dataclass(frozen=True)
class MarkerProcess:
    """A data-generating process. The marker is an Ornstein-Uhlenbeck process that is observed at visits.

    The hazards follow its value at the last visit. Only controls switch, after which they are as treated subjects.
    """

    recurrence_rate: float = 0.05
    death_rate: float = 0.005
    frailty_sd: float = 0.7
    loading: float = 0.8  # on death, per unit of the frailty
    exposure_on_recurrence: float = -0.4
    exposure_on_death: float = -0.15
    count_on_death: Callable = lambda count: 0.45 * np.log1p(count)
    window_on_death: float = 0.9
    marker_on_recurrence: float = 0.2
    marker_on_death: float = 0.55
    # The value that the marker reverts to, less the frailty's and the subject's effects.
    marker_mean: Callable = lambda t, count, z, x, at_entry: (
        0.01 * t + 0.15 * np.log1p(count) - 0.8 * z * (1 - 0.3 * t / 48) + 0.1 * x + 0.6 * at_entry
    )
    marker_loading: float = 0.25
    subject_sd: float = 0.4
    marker_sd: float = 0.6  # stationary
    autocorrelation: float = 0.55  # over 3 months
    spacing: float = 3.0  # between scheduled visits
    has_irregular_visits: bool = False
    measurement_sd: float = 0.0  # of an error that is in the data only
    switch_rate: float = 0.0  # after a first recurrence
    switch_probability: float = 0.0  # at the time of each recurrence
    switch_threshold: float = np.inf  # of the marker, at a visit
    dropout_hazard: Callable = lambda z, frailty: 0.0 * z

    def draw_spacings(self, size, rng):
        """Draw times to the next visit. Irregular ones are lognormal, with a median of `spacing`."""
        return self.spacing * np.exp(0.5 * self.has_irregular_visits * rng.normal(size=size))


class Cohort(NamedTuple):
    """The subjects' covariates and random effects."""

    x: np.ndarray
    at_entry: np.ndarray
    frailty: np.ndarray
    intercept: np.ndarray


class History(NamedTuple):
    """The state from which paths start. `change` is the marker's change from entry, at the last visit."""

    now: float = 0.0
    count: float = 0.0
    window_end: float = 0.0
    last_visit: float = 0.0
    change: float = 0.0
    has_switched: bool = False


AT_ENTRY = History()


class Paths(NamedTuple):
    """Simulated events and visits, and the cumulative hazard of death."""

    events: pd.DataFrame  # id, time, status
    visits: pd.DataFrame  # id, time, marker
    cumulative_hazard: np.ndarray  # (times, subjects), without the exposure's direct effect


def draw_cohort(process, size, rng):
    x, at_entry, frailty, intercept = rng.normal(size=(4, size))
    return Cohort(x, at_entry, process.frailty_sd * frailty, process.subject_sd * intercept)


def simulate_paths(process, cohort, marker_exposure, recurrence_exposure, times, rng, is_trial, history=AT_ENTRY):
    """Simulate each path up to the last of `times`, continuing after death and dropout.

    Only a trial has deaths, switches and dropout. Both exposures are then the subject's arm.
    """
    size = len(cohort.x)
    now, count, window_end, last_visit, change, has_switched = (np.full(size, value) for value in history)
    marker = cohort.at_entry + change
    next_visit = now // process.spacing * process.spacing + process.draw_spacings(size, rng)
    cumulative_hazard = np.zeros((len(times), size))
    events, visits = [], []
    while len(i := np.flatnonzero(now < times[-1])):
        x, frailty, z = cohort.x[i], cohort.frailty[i], np.maximum(recurrence_exposure[i], has_switched[i])
        in_window = now[i] < window_end[i]
        log_recurrence = process.exposure_on_recurrence * z + 0.3 * x + process.marker_on_recurrence * marker[i]
        log_death = process.count_on_death(count[i]) + process.window_on_death * in_window + 0.4 * x
        death = process.death_rate * np.exp(log_death + process.marker_on_death * marker[i] + process.loading * frailty)
        can_switch = is_trial & (z == 0)
        hazards = np.array(
            [
                process.recurrence_rate * np.exp(log_recurrence + frailty),
                is_trial * death * np.exp(process.exposure_on_death * z),
                can_switch * (count[i] > 0) * process.switch_rate * np.exp(0.5 * frailty),
                is_trial * process.dropout_hazard(z, frailty),
            ]
        )
        with np.errstate(divide="ignore"):
            event_times = now[i] + rng.exponential(size=hazards.shape) / hazards
        scheduled = np.minimum(next_visit[i], np.where(in_window, window_end[i], np.inf))
        stop = np.minimum(event_times.min(axis=0), scheduled)
        status = np.where(stop < scheduled, event_times.argmin(axis=0) + 1, 0)
        cumulative_hazard[:, i] += death * (np.minimum(stop, np.c_[times]) - now[i]).clip(0)
        now[i] = stop

        recurs = i[status == RECURRENCE]
        count[recurs] += 1
        window_end[recurs] = now[recurs] + WINDOW
        switches_at_once = (status == RECURRENCE) & can_switch & (rng.random(len(i)) < process.switch_probability)
        has_switched[i[(status == SWITCH) | switches_at_once]] = True

        j = i[stop == next_visit[i]]
        z = np.maximum(marker_exposure[j], has_switched[j])
        mean = process.marker_mean(now[j], count[j], z, cohort.x[j], cohort.at_entry[j])
        mean += process.marker_loading * cohort.frailty[j] + cohort.intercept[j]
        rho = process.autocorrelation ** ((now[j] - last_visit[j]) / 3)
        marker[j] = mean + rho * (marker[j] - mean) + process.marker_sd * np.sqrt(1 - rho**2) * rng.normal(size=len(j))
        last_visit[j], next_visit[j] = now[j], now[j] + process.draw_spacings(len(j), rng)
        rescued = j[is_trial & (z == 0) & (marker[j] > process.switch_threshold)]
        has_switched[rescued] = True
        if is_trial:
            events.append(np.c_[rescued, now[rescued], np.full(len(rescued), SWITCH)])
            events.append(np.c_[i, stop, status][status > 0])
            events.append(np.c_[i, stop, np.full(len(i), SWITCH)][switches_at_once])
            visits.append(np.c_[j, now[j], marker[j]])

    def make_frame(rows, name):
        return pd.DataFrame(np.vstack([np.empty((0, 3)), *rows]), columns=["id", "time", name]).astype({"id": int})

    return Paths(make_frame(events, "status"), make_frame(visits, "marker"), cumulative_hazard)


def simulate_tables(process, subject_count, seed):
    """Return the events and the measurements of a randomised trial that is censored between months 24 and 48."""
    rng = np.random.default_rng(seed)
    ids = np.arange(subject_count)
    cohort, z = draw_cohort(process, subject_count, rng), ids % 2
    paths = simulate_paths(process, cohort, z, z, [48], rng, is_trial=True)
    censorings = pd.DataFrame({"id": ids, "time": rng.uniform(24, 48, subject_count), "status": 0})
    rows = pd.concat([paths.events, censorings]).astype({"status": int}).sort_values(["id", "time"], kind="stable")
    exit_time = rows[rows.status.isin([0, DEATH, DROPOUT])].groupby("id").time.min().to_numpy()
    rows = rows[rows.time <= exit_time[rows.id]]
    at_entry = pd.DataFrame({"id": ids, "time": 0.0, "marker": cohort.at_entry})
    measurements = pd.concat([at_entry, paths.visits[paths.visits.time < exit_time[paths.visits.id]]])
    measurements["marker"] += process.measurement_sd * rng.normal(size=len(measurements))
    return rows.assign(z=z[rows.id], x=cohort.x[rows.id]), measurements


def read_trial(rows, measurements=None, *, switch=False, dropout=False):
    """Read a trial, and declare only the processes that are given. Undeclared dropout is censoring."""
    options = {"recurrent": RECURRENCE, "terminal": DEATH, "time_unit": "months", "progress": False}
    if measurements is not None:
        options |= {"measurements": measurements, "measurement_time": "time", "markers": ["marker"]}
    options |= {"intercurrent": {"switch": SWITCH}} if switch else {}
    options |= {"dropout": DROPOUT} if dropout else {"censored": [0, *{DROPOUT} & {*rows.status}]}
    rows = rows if switch else rows[rows.status != SWITCH]
    return gm.read_events(rows, id="id", time="time", status="status", **options)


def compute_true_effects(process, times, path_count=400_000):
    """Return the true effects with no switching or dropout, by effect, `via` and time."""
    cohort = draw_cohort(process, path_count, np.random.default_rng(0))
    survival = {}  # by the exposures of the marker, of the recurrences and of death
    for arms in product((0, 1), repeat=2):
        exposures = (np.full(path_count, arm) for arm in arms)
        paths = simulate_paths(process, cohort, *exposures, times, np.random.default_rng(1), is_trial=False)
        for z in (0, 1):
            survival[*arms, z] = np.exp(-paths.cumulative_hazard * np.exp(process.exposure_on_death * z)).mean(axis=1)
    effects = {
        ("NDE", "all"): survival[0, 0, 1] - survival[0, 0, 0],
        ("NIE", "all"): survival[1, 1, 1] - survival[0, 0, 1],
        ("TE", "all"): survival[1, 1, 1] - survival[0, 0, 0],
        ("NIE", "recurrence"): sum(survival[arm, 1, 1] - survival[arm, 0, 1] for arm in (0, 1)) / 2,
        ("NIE", "marker"): sum(survival[1, arm, 1] - survival[0, arm, 1] for arm in (0, 1)) / 2,
    }
    return pd.DataFrame(effects, pd.Index(times, float)).unstack().rename_axis(["effect", "via", "time"])
