"""Detection of time-varying covariates that the recurrences affect, on simulated data.

Run `python -m tests.effects.test_covariate_feedback` for the rejection rates in docs/estimands.md.
"""

import numpy as np
import pandas as pd
import pytest

import gapmed_bayes as gm
from gapmed_bayes.effects.data_support import validate_against_recurrences
from gapmed_bayes.model.resolved_model import resolve_model
from tests.helpers import allow_fit_warning, fit_model, read_event_frame

EXTERNAL_KINDS = ["visits", "irregular visits", "noisy visits", "coarse times", "season", "switch", "spells"]
AFFECTED_KINDS = ["jump", "delayed jump", "count at visits", "count at irregular visits", "early switch"]
DAY_COUNT = 360


def simulate_events(kind, subject_count, seed):
    """Simulate daily steps in which the covariate w raises both hazards, with a shared frailty."""
    rng = np.random.default_rng(seed)
    frailty, phase = rng.normal(0, 0.7, subject_count), rng.uniform(0, 2 * np.pi, subject_count)
    is_binary = "switch" in kind or kind == "spells"
    latent = np.zeros(subject_count) if is_binary else rng.normal(size=subject_count)
    value, count, last_day = latent.copy(), np.zeros(subject_count), np.full(subject_count, -np.inf)
    exit, days = rng.integers(DAY_COUNT // 2, DAY_COUNT, subject_count), []
    step = 30 if kind == "coarse times" else 1
    for day in range(step, DAY_COUNT + step, step):
        risk = step * np.exp(frailty + 0.5 * (latent if kind == "noisy visits" else value))
        recurred, died = rng.random((2, subject_count)) < [risk / 200, risk * np.exp(0.2 * count.clip(max=5)) / 1500]
        days.append((np.where(died, 2, recurred), value))
        count, last_day = count + recurred, np.where(recurred, day, last_day)
        uniform, noise = rng.random(subject_count), rng.normal(size=subject_count)
        is_visit = uniform < 1 / 60 if "irregular" in kind else np.full(subject_count, day % 60 == 0)
        latent = np.where(is_visit, 0.8 * latent + 0.6 * noise, latent)
        if kind == "season":
            value = np.sin(phase + day // 30 / 2)
        elif "switch" in kind:
            value = np.maximum(value, uniform < np.where((count > 0) & (kind == "early switch"), 3, 1) / 500)
        elif kind == "spells":
            value = np.where(uniform < np.where(value, 1 / 10, 1 / 100), 1 - value, value)
        elif "jump" in kind:
            latent = value = latent + 0.5 * (day - last_day == (2 if "delayed" in kind else 0))
        else:
            error = 0.5 * rng.normal(size=subject_count) * (kind == "noisy visits")
            value = np.where(is_visit, latent + error + 0.5 * np.log1p(count) * ("count" in kind), value)
    status, values = np.array(days).transpose(1, 2, 0)
    stops = step * np.arange(1, len(days) + 1)
    last = ((status == 2) | (stops >= exit[:, None])).argmax(axis=1)[:, None]
    steps = np.arange(len(days))
    subject, index = np.nonzero((steps <= last) & ((status > 0) | (np.diff(values, append=0) != 0) | (steps == last)))
    event = np.array(["censored", "recurrence", "death"])[status[subject, index].astype(int)]
    rows = pd.DataFrame({"id": subject, "stop": stops[index], "event": event, "w": values[subject, index]})
    rows = rows.assign(start=rows.groupby("id").stop.shift(fill_value=0), z=rows.id % 2)
    return read_event_frame(rows, happened=True, deaths_at_end="keep", index_event="keep", progress=False)


def is_rejected(events):
    design = resolve_model(gm.JointModel("z + w", time_varying=False), events._data).design
    try:
        validate_against_recurrences(design, events._data)
    except gm.ModelError:
        return True
    return False


@pytest.mark.parametrize("kind", EXTERNAL_KINDS + AFFECTED_KINDS)
def test_only_affected_covariates_are_rejected(kind):
    assert is_rejected(simulate_events(kind, 1000, seed=1)) == (kind in AFFECTED_KINDS)


@allow_fit_warning
def test_external_overrides_rejection_in_effects_and_setting():
    fit = fit_model(gm.JointModel("z + w", time_varying=False), simulate_events("jump", 200, seed=1))
    message = r"'w' changes at or just after recurrences.*external='w'.*markers=\['w'\]\)\.$"
    with pytest.raises(gm.ModelError, match=message):
        fit.effects("z", 0, 1, times=[100], carry_forward=True)
    with pytest.raises(gm.ModelError, match=message):
        fit.to_setting()
    assert len(fit.effects("z", 0, 1, times=[100], carry_forward=True, external="w").summary()) == 3
    assert "w" in fit.to_setting(external="w").covariates


if __name__ == "__main__":
    for kind in EXTERNAL_KINDS + AFFECTED_KINDS:
        rates = [
            np.mean([is_rejected(simulate_events(kind, size, seed)) for seed in range(50)]) for size in (200, 1000)
        ]
        print(kind, *rates, flush=True)
