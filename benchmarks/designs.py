"""Coverage and cost for sites, episodes and weights: python -m benchmarks.designs [TRIALS] [BENCHMARK ...]."""

import sys
import time
import warnings
from functools import partial
from itertools import product

import numpy as np
import pandas as pd

import gapmed_bayes as gm
from gapmed_bayes.core.parallel import open_process_pool
from tests.cases import CASES
from tests.helpers import read_event_frame
from tests.settings import FULL_EPISODE_SETTING, RARE_DEATH_SETTING, simulate_case_cohort

EFFECT_OPTIONS = {"exposure": "z", "reference": 0, "comparison": 1, "times": [2]}
SHORT_SAMPLING = {"chains": 2, "draws": 250, "progress": False}
WITH_SITES, WITHOUT_SITES = (
    gm.JointModel("z + x + (1 | site)", time_varying=False),
    gm.JointModel("z + x", time_varying=False),
)
# Like `FULL_EPISODE_SETTING`, but its recurrences have no duration.
POINT_EVENT_SETTING = gm.Setting(
    gm.JointModel(gm.Recurrent("z", cuts=[0.4]), gm.Terminal("z", cuts=[1], mediator="count + aftermath(0.2)")),
    {name: value for name, value in FULL_EPISODE_SETTING.values.items() if not name.startswith("episode")}
    | {"mediator_coef": 0.15},
    pd.DataFrame({"z": [0, 1]}),
    censoring=3,
)


def make_cluster_setting(site_count, site_size):
    """Return a cluster-randomised setting. Site effects have an SD of 0.5 in both hazards, and a correlation of 0.5."""
    site, base_setting = np.repeat(np.arange(site_count), site_size), CASES["model I"].setting
    subjects = pd.DataFrame({"site": site, "z": site % 2, "x": np.random.default_rng(0).random(len(site))})
    model = base_setting.model.map_hazard_specs(lambda _, spec: spec.replace(formula="z + x + (1 | site)"))
    return base_setting.replace(model=model, covariates=subjects, values={"site_sd": 0.5, "site_correlation": 0.5})


def simulate_cluster_trial(site_count, site_size, seed):
    """Simulate a trial with `site_size` subjects per site. A setting resamples subjects, so this keeps a subset."""
    rows = make_cluster_setting(site_count, site_size).simulate(4 * site_count * site_size, seed=seed).to_frame()
    subjects = rows.drop_duplicates("id")
    return read_event_frame(rows[rows.id.isin(subjects.groupby("site").head(site_size).id)])


def simulate_sites_trial(seed):
    events = simulate_cluster_trial(30, 20, seed)
    return {"with (1 | site)": (WITH_SITES, events), "without": (WITHOUT_SITES, events)}


def simulate_episodes_trial(seed):
    events = FULL_EPISODE_SETTING.simulate(600, seed=seed)
    rows = events.to_frame().query("event != 'episode at entry'").drop(columns=["start", "end"])
    return {
        "as episodes": (gm.JointModel("z", time_varying=False), events),
        "as point events": (gm.JointModel("z", time_varying=False), read_event_frame(rows, start=None)),
    }


def simulate_weights_trial(seed):
    rows = simulate_case_cohort(1800, seed)
    return {
        "weighted": (WITHOUT_SITES, read_event_frame(rows, weights="w")),
        "unweighted": (WITHOUT_SITES, read_event_frame(rows)),
    }


def estimate_effects(simulate_trial, seed):
    """Return the effects of each model and data set that `simulate_trial(seed)` returns."""
    warnings.simplefilter("ignore", gm.FitWarning)
    tables = []
    for name, (model, events) in simulate_trial(seed).items():
        table = model.fit(events, seed=seed, **SHORT_SAMPLING).effects(**EFFECT_OPTIONS, progress=False).summary()
        tables.append(label_nie_components(table).assign(model=name))
    return pd.concat(tables)


def label_nie_components(table):
    """Return `table` with each component of the NIE labelled as a separate effect."""
    if "via" not in table:
        return table
    is_total = table.via.isin(["all", *table.effect])
    return table.assign(effect=table.effect.where(is_total, table.via))


def print_coverage(label, setting, simulate_trial, trial_count):
    """Print each model's bias, SD and coverage over simulated trials."""
    truth = label_nie_components(setting.effects(**EFFECT_OPTIONS).summary()).set_index("effect").estimate
    with open_process_pool() as pool:
        rows = pd.concat(pool.map(partial(estimate_effects, simulate_trial), range(trial_count)), ignore_index=True)
    rows["true"] = truth[rows.effect].to_numpy()
    rows = rows.assign(error=rows.estimate - rows.true, covered=rows.true.between(rows.lower, rows.upper))
    aggregations = {
        "true": ("true", "first"),
        "bias": ("error", "mean"),
        "sd": ("estimate", "std"),
        "coverage": ("covered", "mean"),
    }
    table = rows.groupby(["model", "effect"], sort=False).agg(**aggregations)
    print(f"{label}, {trial_count} trials\n{table.round(4)}")


def measure_fit_time(model, events):
    """Return the CPU seconds of a default fit after compilation, and the verdict of its sampling check."""
    model.fit(events, method="laplace", draws=10, progress=False)
    start_time = time.process_time()
    fit = model.fit(events, seed=1, progress=False)
    return time.process_time() - start_time, fit.checks["sampling"].verdict


def print_time_ratio(label, candidate, baseline):
    """Print the ratio of the fit times of two (model, events) pairs."""
    seconds, verdict = measure_fit_time(*candidate)
    baseline_seconds, _ = measure_fit_time(*baseline)
    print(
        f"{label}: {seconds / baseline_seconds:.2f} times ({seconds:.1f} against {baseline_seconds:.1f} CPU s); "
        f"sampling: {verdict}"
    )


def simulate_matched_point_events(episodes):
    """Simulate point events with about as many subjects and recurrences as `episodes`.

    Subjects are always at risk of a point event, so the rates must be lower to give the same count.
    """
    setting = POINT_EVENT_SETTING
    for _ in range(5):
        events = setting.simulate(episodes.n_subjects, seed=0)
        factor = (episodes.n_recurrences / events.n_recurrences) ** 0.8
        setting = setting.replace(values={"recurrent_rate": factor * np.array(setting.values["recurrent_rate"])})
    return events


def print_fit_time_ratios():
    """Print the fit times with sites, episodes and weights, relative to those without."""
    events = simulate_cluster_trial(200, 20, 0)
    print_time_ratio("200 sites and 4,000 subjects", (WITH_SITES, events), (WITHOUT_SITES, events))
    episodes, model = FULL_EPISODE_SETTING.simulate(2000, seed=0), gm.JointModel("z", time_varying=False)
    n = round(2000 * episodes.n_recurrences / POINT_EVENT_SETTING.simulate(2000, seed=0).n_recurrences)
    print_time_ratio(
        "episodes, against as many point events in fewer subjects",
        (model, episodes),
        (model, POINT_EVENT_SETTING.simulate(n, seed=0)),
    )
    print_time_ratio(
        "episodes, against as many point events and subjects",
        (model, episodes),
        (model, simulate_matched_point_events(episodes)),
    )
    rows = simulate_case_cohort(6000, 0)
    print_time_ratio(
        "weights", (WITHOUT_SITES, read_event_frame(rows, weights="w")), (WITHOUT_SITES, read_event_frame(rows))
    )


def compute_max_standardized_difference(summary, reference):
    """Return the largest difference of the means or SDs in two ArviZ summaries, in Monte Carlo errors."""
    differences = []
    for statistic in ("mean", "sd"):
        standard_error = np.hypot(summary[f"mcse_{statistic}"], reference[f"mcse_{statistic}"])
        differences.append((summary[statistic] - reference[statistic]) / standard_error)
    return np.abs(differences).max()


def compare_backends():
    """Print the effects from each backend, and their largest difference from engine="auto" in Monte Carlo errors."""
    import arviz as az
    import pymc as pm

    def sample_with_pymc(model, events, latent, draws):
        with model.build(events, latent=latent):
            trace = pm.sample(draws, chains=2, cores=2, random_seed=1, target_accept=0.9, progressbar=False, quiet=True)
        return model.from_trace(events, trace)

    for name, frailty in product(("model I", "model II"), ("normal", "gamma")):
        model = CASES[name].model.replace(frailty=frailty)
        events = CASES[name].setting.replace(model=model).simulate(300, seed=1)
        fits = {engine: model.fit(events, seed=1, engine=engine, progress=False) for engine in ("auto", "pymc")}
        fits |= {
            "build": sample_with_pymc(model, events, latent=False, draws=1500),
            "latent": sample_with_pymc(model, events, latent=True, draws=3000),
        }
        draws = {
            backend: fit.effects(**EFFECT_OPTIONS, progress=False).draws[["NDE", "NIE"]]
            for backend, fit in fits.items()
        }
        tables = {backend: az.summary(effect_draws, round_to="none") for backend, effect_draws in draws.items()}
        for backend, table in tables.items():
            difference = compute_max_standardized_difference(table, tables["auto"])
            means = table["mean"].round(4).tolist()
            print(f"{name}, {frailty}, {backend}: {means}, {difference:.1f} Monte Carlo errors")


# Each function takes the number of trials.
BENCHMARKS = {
    "sites": lambda count: print_coverage("Sites", make_cluster_setting(30, 20), simulate_sites_trial, count),
    "episodes": lambda count: print_coverage("Episodes", FULL_EPISODE_SETTING, simulate_episodes_trial, count),
    "weights": lambda count: print_coverage("Weights", RARE_DEATH_SETTING, simulate_weights_trial, count),
    "costs": lambda _: print_fit_time_ratios(),
    "routes": lambda _: compare_backends(),
}

if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.FitWarning)
    sys.stdout.reconfigure(line_buffering=True)
    trial_count = next((int(argument) for argument in sys.argv[1:] if argument.isdigit()), 100)
    names = [argument for argument in sys.argv[1:] if not argument.isdigit()]
    for name in names or BENCHMARKS:
        BENCHMARKS[name](trial_count)
