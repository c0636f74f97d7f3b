"""One test case per feature: the model, its parameter values, and its hazards as explicit reference functions."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from tests.oracle import Gamma, Mixture, Normal, OracleModel, evaluate_step_function, integrate_step_function

_RNG, _SUBJECT_COUNT = np.random.default_rng(0), 500
# w is an external covariate that changes from w0 to w1 at the time `change`.
SUBJECT_COVARIATES = pd.DataFrame(
    {
        "z": np.arange(_SUBJECT_COUNT) % 2,
        "x": _RNG.random(_SUBJECT_COUNT),
        "site": _RNG.choice(["north", "south"], _SUBJECT_COUNT),
        "w0": _RNG.random(_SUBJECT_COUNT),
        "w1": _RNG.random(_SUBJECT_COUNT),
        "change": _RNG.uniform(0.2, 1.8, _SUBJECT_COUNT),
    }
)
COVARIATE_PATHS = pd.concat(
    [
        SUBJECT_COVARIATES.assign(start=0.0, w=SUBJECT_COVARIATES.w0),
        SUBJECT_COVARIATES.assign(start=SUBJECT_COVARIATES.change, w=SUBJECT_COVARIATES.w1),
    ]
).reset_index(names="id")

GAP_RATES, DEATH_RATES = [[1.0, 0.7], [1.6, 1.1]], [0.25, 0.35]
# A log-cubic hazard, which a spline without knots represents exactly, at the midpoints of its five steps.
SPLINE_RATES = np.exp(np.polyval([0.1, -0.5, 0.8, -1.6], np.arange(0.25, 2.5, 0.5)))
VALUES = {
    "recurrent_rate": GAP_RATES,
    "recurrent_coef": {"z": -0.6, "x": 0.5},
    "terminal_rate": DEATH_RATES,
    "terminal_coef": {"z": -0.5, "x": 0.4},
    "mediator_coef": 0.3,
    "frailty_variance": 0.5,
    "delta1": 0.8,
}


def compute_gap_baseline(s, event_type=0):
    gap = s.t - s.last[event_type]
    return np.where(
        s.count[event_type] == 0,
        evaluate_step_function(gap, [0.3], GAP_RATES[0]),
        evaluate_step_function(gap, [0.3], GAP_RATES[1]),
    )


def compute_gap_hazard(s):
    return compute_gap_baseline(s) * np.exp(-0.6 * s.z + 0.5 * s.x + s.nu)


def compute_death_hazard(s, log_hazard_ratio):
    return evaluate_step_function(s.t, [1.0], DEATH_RATES) * np.exp(
        -0.5 * s.z + 0.4 * s.x + 0.8 * s.nu + log_hazard_ratio
    )


def compute_count_death_hazard(s):
    return compute_death_hazard(s, 0.3 * s.count[0])


def compute_aftermath_term(s):
    return (s.count[0] > 0) * evaluate_step_function(s.t - s.last[0], [0.3, 0.8], [1.0, 0.4, 0])


def compute_cumulative_intensity(ordinal, length):
    return np.where(
        ordinal == 0,
        integrate_step_function(length, [0.3], GAP_RATES[0]),
        integrate_step_function(length, [0.3], GAP_RATES[1]),
    )


def make_recurrent(formula="z + x", **options):
    return gm.Recurrent(formula, **{"cuts": [0.3]} | options)


def make_terminal(formula="z + x", **options):
    return gm.Terminal(formula, **{"cuts": [1.0], "mediator": "count"} | options)


@dataclass
class Case:
    """A model, its parameter values, and the equivalent oracle model in `law`."""

    model: gm.JointModel
    values: dict
    law: OracleModel
    has_covariate_paths: bool = False

    @cached_property
    def setting(self):
        covariates = COVARIATE_PATHS if self.has_covariate_paths else SUBJECT_COVARIATES
        return gm.Setting(self.model, self.values, covariates, censoring=2.5)


def make_case(
    gaps=None,
    deaths=None,
    frailty="normal",
    values=None,
    omitted_values=(),
    has_covariate_paths=False,
    **oracle_options,
):
    """Return Model I with the given changes.

    `oracle_options` overrides fields of the oracle model. The prefix "oracle_" is removed from each key.
    """
    values = {name: value for name, value in (VALUES | (values or {})).items() if name not in omitted_values}
    oracle_fields = {"gaps": [compute_gap_hazard], "deaths": [compute_count_death_hazard], "frailty": Normal(0.5)}
    oracle_fields |= {name.removeprefix("oracle_"): value for name, value in oracle_options.items()}
    model = gm.JointModel(gaps or make_recurrent(), deaths or make_terminal(), frailty=frailty)
    return Case(model, values, OracleModel(**oracle_fields), has_covariate_paths)


def make_mediator_case(mediator, coefficients, compute_mediator_term, **oracle_options):
    """Return a case with the formula `mediator`, which adds `compute_mediator_term(s)` to the log hazard of death."""
    return make_case(
        deaths=make_terminal(mediator=mediator),
        values={"mediator_coef": coefficients},
        oracle_deaths=[lambda s: compute_death_hazard(s, compute_mediator_term(s))],
        **oracle_options,
    )


def compute_recurrence_terms(s, exposure):
    """Return the sum of the trend, the dependence on the count, and the changing effect of the centred `exposure`."""
    dependence = np.interp(s.count[0], [0, 1, 3], [0, 0.2, 0.3])
    by_order = np.where(s.count[0] > 0, 0.15, -0.15)
    return (
        evaluate_step_function(s.t, [0.5, 1.0], [0.3, -0.3, 0.0])
        + dependence
        + exposure * (evaluate_step_function(s.t, [1.0], [-0.2, 0.2]) + by_order)
    )


def compute_death_terms(s, exposure):
    """Return the sum of the mediator term and the changing effect of the centred `exposure`."""
    mediator_interaction = 0.1 * np.minimum(s.count[0], 8) - 0.5 * (s.count[0] > 0) * (s.t - s.last[0] <= 0.8)
    return (
        0.3 * s.count[0]
        + compute_aftermath_term(s)
        + exposure * (evaluate_step_function(s.t, [0.8], [0.3, -0.3]) + mediator_interaction)
    )


def make_time_varying_case(exposure):
    mean = SUBJECT_COVARIATES[exposure].mean()
    base_case = make_case(
        make_recurrent(trend_knots=[0.5, 1.0], count_knots=[1, 3], exposure_knots=[1.0]),
        make_terminal(mediator="count + aftermath(0.3, 0.8)", exposure_knots=[0.8]),
        values={
            "aftermath_coef": [0.6, 0.4],
            "trend_coef": [-0.6, 0.3],
            "dependence_coef": [0.2, -0.15],
            "exposure_time_coef": [0.4, -0.6],
            "exposure_history_coef": [0.3, 0.1, -0.5],
        },
        oracle_gaps=[
            lambda s: compute_gap_hazard(s) * np.exp(compute_recurrence_terms(s, getattr(s, exposure) - mean))
        ],
        oracle_deaths=[lambda s: compute_death_hazard(s, compute_death_terms(s, getattr(s, exposure) - mean))],
    )
    return replace(base_case, model=base_case.model.replace(exposure=exposure))


CASES = {
    "changing exposure effects": make_time_varying_case("z"),
    "changing continuous effects": make_time_varying_case("x"),
    "model I": make_case(),
    "model II": make_case(
        deaths=make_terminal(association="interaction"),
        values={"delta2": 0.15},
        oracle_deaths=[lambda s: compute_death_hazard(s, np.minimum((0.3 + 0.15 * s.nu) * s.count[0], 500))],
    ),
    "gamma": make_case(frailty="gamma", oracle_frailty=Gamma(0.5)),
    "mixture": make_case(
        frailty="mixture", values={"frailty_shape": [0.5, 1.0, -0.4]}, oracle_frailty=Mixture(0.5, 0.5, 1.0, -0.4)
    ),
    "no frailty": make_case(frailty="none", omitted_values=("frailty_variance", "delta1"), oracle_frailty=None),
    "no association": make_case(
        deaths=make_terminal(association="none"),
        omitted_values=("delta1",),
        oracle_deaths=[lambda s: compute_death_hazard(s, 0.3 * s.count[0] - 0.8 * s.nu)],
    ),
    "correlated": make_case(
        deaths=make_terminal(association="correlated"),
        values={"own_loading": 0.6},
        oracle_deaths=[lambda s: compute_death_hazard(s, 0.3 * s.count[0] + 0.6 * s.own)],
        has_independent_frailty=True,
    ),
    "total clock": make_case(
        make_recurrent(clock="total"),
        values={"recurrent_rate": [1.5, 1.0]},
        oracle_gaps=[lambda s: evaluate_step_function(s.t, [0.3], [1.5, 1.0]) * np.exp(-0.6 * s.z + 0.5 * s.x + s.nu)],
    ),
    "by class": make_case(
        make_recurrent(by_class="z", loading_by_class=True),
        values={"recurrent_coef": {"z, class 1": -0.6, "z, class 2": -0.2, "x": 0.5}, "recurrent_delta": 0.5},
        oracle_gaps=[lambda s: compute_gap_hazard(s) * np.exp((s.count[0] > 0) * (0.4 * s.z - 0.5 * s.nu))],
    ),
    "strata": make_case(
        make_recurrent(strata="site"),
        make_terminal(strata="site"),
        values={"recurrent_rate": [1.0, 0.7, 1.6, 1.1, 0.5, 0.35, 0.8, 0.55], "terminal_rate": [0.25, 0.35, 0.5, 0.35]},
        oracle_gaps=[lambda s: compute_gap_hazard(s) * np.where(s.site == "south", 0.5, 1)],
        oracle_deaths=[lambda s: compute_count_death_hazard(s) * np.where((s.site == "south") & (s.t <= 1), 2, 1)],
    ),
    "by period": make_case(
        make_recurrent(by_period="z", periods=[0.8]),
        make_terminal(by_period="z", periods=[0.5]),
        values={
            "recurrent_coef": {"z, 0 to 0.8": -0.6, "z, after 0.8": -0.1, "x": 0.5, "after 0.8": 0.2},
            "terminal_coef": {"z, 0 to 0.5": -0.5, "z, after 0.5": 0.1, "x": 0.4},
            "terminal_rate": [0.25, 0.25, 0.35],
        },
        oracle_gaps=[lambda s: compute_gap_hazard(s) * np.exp((s.t > 0.8) * (0.2 + 0.5 * s.z))],
        oracle_deaths=[lambda s: compute_count_death_hazard(s) * np.exp((s.t > 0.5) * 0.6 * s.z)],
    ),
    "time-varying": make_case(
        make_recurrent("z + x + w"),
        make_terminal("z + x + w", mediator="count + any:w"),
        values={"recurrent_coef": [-0.6, 0.5, 0.7], "terminal_coef": [-0.5, 0.4, -0.6], "mediator_coef": [0.3, 0.2]},
        has_covariate_paths=True,
        oracle_gaps=[lambda s: compute_gap_hazard(s) * np.exp(0.7 * s.w)],
        oracle_deaths=[lambda s: compute_count_death_hazard(s) * np.exp((0.2 * (s.count[0] > 0) - 0.6) * s.w)],
    ),
    "spline": make_case(
        deaths=make_terminal(baseline="spline", cuts=[], boundary=2.5),
        values={"terminal_rate": SPLINE_RATES},
        oracle_deaths=[
            lambda s: (
                compute_count_death_hazard(s)
                * evaluate_step_function(s.t, [0.5, 1, 1.5, 2], SPLINE_RATES)
                / evaluate_step_function(s.t, [1.0], DEATH_RATES)
            )
        ],
        knots=[0.3, 0.5, 1.0, 1.5, 2.0],
    ),
    "recent": make_mediator_case(
        "log1p(count) + recent(0.5)",
        [0.4, 0.8],
        lambda s: 0.4 * np.log1p(s.count[0]) + 0.8 * (s.count[0] > 0) * (s.t - s.last[0] <= 0.5),
    ),
    "learned curves": make_case(
        deaths=make_terminal(mediator="count + bend(count, 1, 3) + aftermath(0.3, 0.8)"),
        values={"mediator_coef": 0.5, "bend_coef": [-0.2, -0.25], "aftermath_coef": [0.6, 0.4]},
        oracle_deaths=[
            lambda s: compute_death_hazard(
                s, np.interp(s.count[0], [0, 1, 3, 1003], [0, 0.5, 1.1, 51.1]) + compute_aftermath_term(s)
            )
        ],
    ),
    "steps": make_mediator_case(
        "steps(2) + capped(4)",
        [0.5, -0.2, 0.2],
        lambda s: 0.5 * (s.count[0] >= 1) - 0.2 * (s.count[0] >= 2) + 0.2 * np.minimum(s.count[0], 4),
    ),
    "exposure interaction": make_mediator_case("count + count:z", [0.3, 0.2], lambda s: (0.3 + 0.2 * s.z) * s.count[0]),
    "since last": make_mediator_case(
        "any + since_last", [1.0, -1.2], lambda s: (s.count[0] > 0) * (1.0 - 1.2 * (s.t - s.last[0]))
    ),
    "rate": make_mediator_case("rate(0.5)", 0.25, lambda s: 0.25 * s.count[0] / np.maximum(s.t, 0.5)),
    "cumulative": make_mediator_case(
        "cumulative",
        0.6,
        lambda s: 0.6 * (s.summed[0] + compute_cumulative_intensity(s.count[0], s.t - s.last[0])),
        intensity=compute_cumulative_intensity,
    ),
    "types and causes": make_case(
        {"hf": make_recurrent(), "other": make_recurrent("z", classes=1, cuts=[])},
        {
            "cardiac": make_terminal(mediator="count(hf) + recent(0.5, other)"),
            "rest": make_terminal("z", cuts=[], mediator="any(other)"),
        },
        values={
            "recurrent_rate": [1.0, 0.7, 1.6, 1.1, 0.8],
            "recurrent_coef": {"hf, z": -0.6, "hf, x": 0.5, "other, z": 0.4},
            "terminal_rate": [0.25, 0.35, 0.2],
            "terminal_coef": {"cardiac, z": -0.5, "cardiac, x": 0.4, "rest, z": 0.2},
            "mediator_coef": [0.3, 0.5, 0.4],
            "recurrent_delta": 0.5,
            "delta1": {"cardiac": 0.8, "rest": -0.3},
        },
        oracle_gaps=[compute_gap_hazard, lambda s: 0.8 * np.exp(0.4 * s.z + 0.5 * s.nu + 0 * s.t)],
        oracle_deaths=[
            lambda s: compute_count_death_hazard(s) * np.exp(0.5 * (s.count[1] > 0) * (s.t - s.last[1] <= 0.5)),
            lambda s: 0.2 * np.exp(0.2 * s.z + 0.4 * (s.count[1] > 0) - 0.3 * s.nu + 0 * s.t),
        ],
    ),
}
