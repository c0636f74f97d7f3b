"""Data-generating processes with time-varying risk.

The priors were chosen on `TUNING`, and the docs report `VALIDATION`. A process's index is part of its trials' seeds, so
the order matters.
"""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from benchmarks.heart_failure import TrialProcess

_TUNING_BASE = TrialProcess(
    recurrence_rate=0.055,
    death_rate=0.005,
    mediator=lambda m, g, z: 0.15 * np.minimum(m, 10) + 1.4 * np.exp(-g / 2),
)
_TUNING_CHANGES = {
    "time-constant": {},
    "decreasing trend": {"recurrence_rate": 0.04, "trend": lambda t: np.log1p(3 * np.exp(-t / 4))},
    "increasing trend": {"recurrence_rate": 0.03, "trend": lambda t: 0.035 * t},
    "event dependence": {"recurrence_rate": 0.033, "count_dependence": lambda m: 0.3 * np.minimum(m, 5)},
    "waning effect": {"exposure_on_recurrence": lambda t, m: -0.8 * np.exp(-t / 12)},
    "delayed effect": {"exposure_on_death": lambda t: -0.6 * (t > 12)},
    "exposure-mediator interaction": {
        "mediator": lambda m, g, z: (1 - 0.6 * z) * (0.15 * np.minimum(m, 10) + 1.4 * np.exp(-g / 2))
    },
    "effect on first recurrence only": {"exposure_on_recurrence": lambda t, m: -0.6 * (m == 0)},
    "no loading": {"loading": 0.0},
    "decreasing trend and delayed effect": {
        "recurrence_rate": 0.04,
        "trend": lambda t: np.log1p(3 * np.exp(-t / 4)),
        "exposure_on_death": lambda t: -0.5 * expit((t - 10) / 2),
    },
}
TUNING = {name: replace(_TUNING_BASE, **changes) for name, changes in _TUNING_CHANGES.items()}

_VALIDATION_BASE = TrialProcess(
    recurrence_rate=0.06,
    death_rate=0.0048,
    frailty_sd=0.7,
    loading=0.9,
    gap_effect=lambda g: 0.4 / (1 + g / 2),
    exposure_on_recurrence=lambda t, m: -0.45,
    exposure_on_death=lambda t: -0.2,
    mediator=lambda m, g, z: 0.55 * np.log1p(m) + 1.3 * np.exp(-g / 1.5),
)
_VALIDATION_CHANGES = {
    "Nothing changes with time": {},
    "Recurrences start 4.5 times as frequent, and settle": {
        "recurrence_rate": 0.042,
        "trend": lambda t: 1.5 * np.exp(-t / 5),
    },
    "Recurrences become ever more frequent": {"recurrence_rate": 0.036, "trend": lambda t: 2 * (t / 48) ** 1.3},
    "Each recurrence raises the hazard of the next": {
        "recurrence_rate": 0.036,
        "count_dependence": lambda m: 1.4 * np.tanh(m / 4),
    },
    "The effect on recurrences wanes": {"exposure_on_recurrence": lambda t, m: -0.75 * expit((14 - t) / 4)},
    "The effect on death starts at month 12": {"exposure_on_death": lambda t: -0.5 * (t > 12)},
    "Treated subjects' recurrences are milder": {
        "mediator": lambda m, g, z: (0.55 - 0.25 * z) * np.log1p(m) + (1.3 - 0.7 * z) * np.exp(-g / 1.5)
    },
    "Only the first recurrence is delayed": {"exposure_on_recurrence": lambda t, m: -0.55 * (m == 0)},
    "The frailty does not affect death": {"loading": 0.0},
    "Recurrences settle, and the effect on death wanes": {
        "recurrence_rate": 0.045,
        "trend": lambda t: np.log1p(2.5 / (1 + t / 3) ** 2),
        "exposure_on_death": lambda t: -0.6 * np.exp(-t / 12),
    },
    "Recurrences grow with time and count, and the effect on them wanes": {
        "recurrence_rate": 0.033,
        "trend": lambda t: 0.02 * t,
        "count_dependence": lambda m: 0.3 * np.log1p(m),
        "exposure_on_recurrence": lambda t, m: -0.7 + 0.015 * t,
    },
}
VALIDATION = {name: replace(_VALIDATION_BASE, **changes) for name, changes in _VALIDATION_CHANGES.items()}

# No model in the package has a frailty that changes with time.
DRIFTING_FRAILTY = {
    "The frailty drifts, and recurrences do no harm": replace(
        _VALIDATION_BASE, frailty_sd=0.9, death_rate=0.008, frailty_half_life=18, mediator=lambda m, g, z: 0.0
    ),
}
