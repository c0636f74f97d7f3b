"""Simulation settings with episodes or weights, which the tests and the benchmarks share."""

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from tests.cases import CASES

_EPISODE_COVARIATES = pd.DataFrame({"z": [0, 1] * 4, "entered_in_episode": [0] * 6 + [1] * 2})
FULL_EPISODE_SETTING = gm.Setting(
    gm.JointModel(
        gm.Recurrent("z", cuts=[0.4]),
        gm.Terminal("z", cuts=[1], mediator="count + in_episode + aftermath(0.2)"),
        episode=gm.Episode("z", cuts=[0.1]),
        time_varying=False,
    ),
    {
        "recurrent_rate": [1.0, 0.7, 1.6, 1.1],
        "recurrent_coef": -0.5,
        "episode_rate": [2.0, 4.0],
        "episode_coef": 0.6,
        "terminal_rate": [0.1, 0.15],
        "terminal_coef": -0.3,
        "mediator_coef": [0.15, 1.4],
        "aftermath_coef": 0.7,
        "frailty_variance": 0.5,
        "episode_delta": -0.4,
        "delta1": 0.8,
    },
    _EPISODE_COVARIATES,
    censoring=3,
)
MARKOV_SETTING = gm.Setting(
    gm.JointModel(
        gm.Recurrent("z", classes=1, cuts=[]),
        gm.Terminal("z", cuts=[], mediator="in_episode"),
        episode=gm.Episode("z", cuts=[]),
        frailty="none",
    ),
    {
        "recurrent_rate": 1.2,
        "recurrent_coef": -0.5,
        "episode_rate": 2.0,
        "episode_coef": 0.6,
        "terminal_rate": 0.1,
        "terminal_coef": -0.3,
        "mediator_coef": 1.8,
    },
    _EPISODE_COVARIATES,
    censoring=3,
)
RARE_DEATH_SETTING = CASES["model I"].setting.replace(values={"terminal_rate": [0.04, 0.05]})


def simulate_case_cohort(n, seed):
    """Simulate a case-cohort sample: every subject who died, and a sixth of the others, with a weight of 6."""
    rows = RARE_DEATH_SETTING.simulate(n, seed=seed).to_frame()
    died = (rows.event == "death").groupby(rows.id).transform("any")
    return rows.assign(w=np.where(died, 1, 6))[died | (rows.id % 6 == 0)]
