"""The default mediator and priors against known truths: python -m benchmarks.mediator [TRIALS] [BENCHMARK ...].

The true mediator curves are smooth. The trials and the true effects come from `tests/oracle.py`, which shares no code
with the package.
"""

import sys
import warnings
from functools import partial

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from gapmed_bayes.core.parallel import open_process_pool
from tests import oracle
from tests.helpers import read_event_frame

SUBJECT_COUNT, TIME, SAMPLING = 800, 2.0, {"chains": 2, "draws": 250}
MEDIATORS = {"default": "count + bend(count) + aftermath", "count": "count"}

# The log hazard ratio of death after m recurrences, of which the last was g ago. The typical gap is 0.8.
# A curve's index is part of its trials' seeds, so the order matters.
TRUE_CURVES = {
    "fast decay": lambda m, g: 2.5 * np.exp(-g / 0.08),
    "slow decay": lambda m, g: 1.5 * np.exp(-g / 0.7),
    "delayed peak": lambda m, g: 0.05 * m + 1.5 * (g / 0.3) ** 2 * np.exp(2 - 2 * g / 0.3),
    "linear in count": lambda m, g: 0.2 * m,
    "saturating in count": lambda m, g: 1.5 * np.tanh(m / 2.5),
}
TRANSIENT_CURVES = ("fast decay", "slow decay")


def make_oracle_model(curve_name):
    def compute_gap_hazard(s):
        return np.where(s.count[0] > 0, 1.2, 0.9) * np.exp(-0.6 * s.z + 0.5 * s.x + s.nu)

    def compute_death_hazard(s):
        mediated = (s.count[0] > 0) * TRUE_CURVES[curve_name](s.count[0], s.t - s.last[0])
        return 0.08 * np.exp(0.15 * s.t - 0.4 * s.z + 0.5 * s.x + 0.7 * s.nu + mediated)

    return oracle.OracleModel([compute_gap_hazard], [compute_death_hazard], oracle.Normal(0.6), max_growth_factor=6)


def sample_covariates(n, rng):
    return {"x": rng.random(n)} | dict.fromkeys(["w0", "w1", "change"], np.zeros(n))


def compute_true_effects(curve_name, n=2_000_000):
    """Return the true NDE and NIE, to a Monte Carlo error of 5e-4."""
    rng = np.random.default_rng(0)
    oracle_model = make_oracle_model(curve_name)
    survival = []
    for recurrent_z, terminal_z in ((0, 0), (0, 1), (1, 1)):
        covariates = sample_covariates(n, rng)
        histories = oracle.simulate_histories(oracle_model, covariates, [recurrent_z], terminal_z, TIME, rng)
        survival.append((histories.death > TIME).mean())
    return dict(zip(("NDE", "NIE"), np.diff(survival), strict=True))


def simulate_trial(curve_name, rng):
    rows = []
    for z in (0, 1):
        covariates = sample_covariates(SUBJECT_COUNT // 2, rng)
        censoring = rng.uniform(2, 4, SUBJECT_COUNT // 2)
        paths = oracle.simulate_histories(make_oracle_model(curve_name), covariates, [z], z, 4.0, rng)
        exits = pd.DataFrame({"time": np.minimum(paths.death, censoring), "status": 2 * (paths.death < censoring)})
        recurrences = pd.DataFrame({"time": paths.recurrence_time, "status": 1}, index=paths.recurrence_subject)
        is_observed = paths.recurrence_time < censoring[paths.recurrence_subject]
        arm_rows = pd.concat([recurrences[is_observed], exits])
        rows.append(arm_rows.assign(id=arm_rows.index + z * SUBJECT_COUNT, z=z, x=covariates["x"][arm_rows.index]))
    return gm.read_events(pd.concat(rows), id="id", time="time", status="status", recurrent=1, terminal=2)


def estimate_effects(curve_name, index):
    """Return the NDE and NIE of one trial under each mediator, and the persistent NIE where its true value is 0."""
    rng = np.random.default_rng([list(TRUE_CURVES).index(curve_name), index])
    events = simulate_trial(curve_name, rng)
    tables = []
    for name, mediator in MEDIATORS.items():
        model = gm.JointModel("z + x").with_terminal(mediator=mediator)
        with warnings.catch_warnings(action="ignore", category=gm.FitWarning):
            fit = model.fit(events, seed=index, progress=False, **SAMPLING)
            effects = fit.effects("z", 0, 1, times=[TIME])
        tables.append(effects.summary().assign(model=name))
        if name == "default" and curve_name in TRANSIENT_CURVES:
            persistent = effects.sensitivity("acute", values=[np.inf], progress=False).summary()
            tables.append(persistent.query("effect == 'NIE'").assign(model=name, effect="persistent NIE"))
    return pd.concat(tables).query("effect != 'TE'")


def print_coverage_by_curve(trial_count):
    """Print the bias, interval width and coverage under each true curve."""
    with open_process_pool() as pool:
        true_effects = dict(zip(TRUE_CURVES, pool.map(compute_true_effects, TRUE_CURVES), strict=True))
        for curve_name in TRUE_CURVES:
            rows = pd.concat(pool.map(partial(estimate_effects, curve_name), range(trial_count)))
            rows["true"] = rows.effect.map(true_effects[curve_name] | {"persistent NIE": 0.0})
            rows["bias"] = rows.estimate - rows["true"]
            rows["width"] = rows.upper - rows.lower
            rows["coverage"] = rows["true"].between(rows.lower, rows.upper)
            table = rows.groupby(["effect", "model"])[["true", "bias", "width", "coverage"]].mean()
            print(f"{curve_name}\n{table.round(4).to_string()}", flush=True)


def run_study(title, setting, n, effects, trial_count, mediators):
    """Print a simulation study of the setting's model, under each mediator and with default cuts."""
    model = setting.model.with_terminal(cuts=None).replace(recurrent=setting.model.recurrent[""].replace(cuts=None))
    models = {name: model.with_terminal(mediator=mediator) for name, mediator in mediators.items()}
    study = gm.Study(setting, n=n, models=models, effects=effects, fit=SAMPLING, replicates=trial_count, seed=1)
    table = study.run(progress=False).summary().query("effect != 'TE'")
    columns = ["model", "effect", "time", "true", "bias", "empirical_sd", "width", "coverage", "failed"]
    print(f"{title}\n{table[columns].round(4).to_string(index=False)}", flush=True)


def compare_interval_widths(trial_count):
    """Compare the interval widths of the two mediators in Setting I."""
    effects = {"exposure": "z", "reference": 0, "comparison": 1, "times": [1, 2, 3]}
    run_study("Setting I", gm.paper_setting("I"), 400, effects, trial_count, MEDIATORS)


def run_few_events_studies(trial_count):
    """Run the CPCRA setting, which has few events, with its own loading and with a negative one."""
    cpcra = gm.paper_setting("CPCRA")
    effects = {"exposure": "cd4", "reference": 11, "comparison": 109, "times": [15], "decomposition": "average"}
    negative_loading = cpcra.replace(values={"delta1": -0.6 / cpcra.values["frailty_variance"] ** 0.5})
    for title, setting in (("CPCRA", cpcra), ("CPCRA with a loading of -0.6", negative_loading)):
        run_study(title, setting, 467, effects, 2 * trial_count, {"default": MEDIATORS["default"]})


def print_outlier_influence():
    """Print the NIE in Setting I without and with one survivor who has 50 recurrences."""
    rows = gm.paper_setting("I").simulate(300, seed=1).to_frame()
    outlier_rows = pd.DataFrame({"id": 999, "stop": np.linspace(0.05, 3, 51), "event": "recurrence", "z": 1, "x": 0.5})
    outlier_rows.loc[50, "event"] = "censored"
    for title, table in (("without", rows), ("with", pd.concat([rows, outlier_rows]))):
        for name, mediator in MEDIATORS.items():
            model = gm.JointModel("z + x").with_terminal(mediator=mediator)
            fit = model.fit(read_event_frame(table, start=None), seed=1, progress=False)
            nie = fit.effects("z", 0, 1, times=[1]).summary().set_index("effect").loc["NIE"]
            print(f"{name}, {title} the survivor: {nie.estimate:.3f} ({nie.lower:.3f}, {nie.upper:.3f})", flush=True)


# Each function takes the number of trials.
BENCHMARKS = {
    "curves": print_coverage_by_curve,
    "widths": compare_interval_widths,
    "few_events": run_few_events_studies,
    "outlier": lambda _: print_outlier_influence(),
}

if __name__ == "__main__":
    trial_count = int(sys.argv[1]) if sys.argv[1:] else 100
    for name in sys.argv[2:] or BENCHMARKS:
        BENCHMARKS[name](trial_count)
