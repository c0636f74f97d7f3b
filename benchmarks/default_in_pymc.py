"""The default model against the same model written by hand in PyMC: python -m benchmarks.default_in_pymc.

The hand-written model has latent frailties, and takes its knots and priors from the package's fit. Our time is that of
the whole fit with its checks and its `idata`, and PyMC's only that of its sampling.
"""

import re
import warnings
from functools import partial
from itertools import zip_longest

import numpy as np
import nutpie
import pymc as pm
import pytensor.tensor as pt

import gapmed_bayes as gm
from benchmarks.heart_failure import TrialProcess, read_rows, simulate_trial_rows
from benchmarks.timing import compute_min_ess, fill_compile_caches, time_call

SUBJECT_COUNT, RECURRENCE, DEATH = 2000, 1, 2
# PyMC's ESS is the smallest over these, and the package's over all its variables.
SHARED_VARIABLES = ["frailty_scale", "loading"]


def split_gaps(gaps, time_cuts, gap_cuts):
    """Return a row for each part of each gap between the cuts. `gap_cuts` is (gaps, cuts), padded with infinity."""
    start, stop = gaps[["start"]].to_numpy(), gaps[["time"]].to_numpy()
    edges = np.c_[start, np.tile(time_cuts, (len(gaps), 1)), start + gap_cuts, stop]
    edges = np.sort(edges.clip(start, stop), axis=1)
    gap, part = np.nonzero(np.diff(edges) > 0)
    rows = gaps.iloc[gap].assign(low=edges[gap, part], high=edges[gap, part + 1])
    return rows.eval("t = (low + high) / 2 \n g = t - start \n is_last = high == time")


def make_variables(priors, prefix):
    """Return a vector with the normal priors in the fit's table whose names start with `prefix`."""
    texts = priors[priors.index.str.startswith(prefix)].astype(str)
    mu, sigma = texts.str.extract(r"mu=(.*), sigma=(.*)\)").astype(float).to_numpy().T
    return pm.Normal(re.sub(r"\W+", "_", prefix), mu, sigma)


def look_up_steps(steps, knots, at):
    """Return a step function that starts at 0, at the points `at`."""
    return pt.concatenate([[0], steps.cumsum()])[np.searchsorted(knots, at)]


def look_up_count_curve(slopes, knots, count):
    """Return a piecewise linear function of `count`, whose slope changes at `knots`."""
    counts = np.arange(count.max() + 1)
    return (np.maximum(counts[:, None] - np.r_[0, knots], 0) @ slopes)[count]


def add_hazard(name, rows, status, log_hazard):
    has_event = (rows.is_last & (rows.status == status)).to_numpy()
    pm.Potential(name, log_hazard[has_event].sum() - (rows.high - rows.low).to_numpy() @ pt.exp(log_hazard))


def add_recurrences(gaps, spec, make_vector, frailty):
    first_cuts, later_cuts = spec.cuts
    cuts_by_class = np.transpose(list(zip_longest(*spec.cuts, fillvalue=np.inf)))
    gap_cuts = cuts_by_class[np.minimum(gaps["count"], 1)]
    rows = split_gaps(gaps, spec.trend_knots, gap_cuts).sort_values("count", kind="stable")
    t, g, count, z = (rows[name].to_numpy() for name in ("t", "g", "count", "z"))
    baselines = [
        make_vector(f"recurrent_level[class {k}") + look_up_steps(make_vector(f"recurrent_step[class {k}"), cuts, gap)
        for k, cuts, gap in ((1, first_cuts, g[count == 0]), (2, later_cuts, g[count > 0]))
    ]
    *count_knots, count_cap = spec.count_knots
    exposure_effect = look_up_steps(make_vector("exposure_time_coef[recurrence"), spec.exposure_knots, t)
    exposure_effect += make_vector("exposure_history_coef[recurrence") * (count > 0)
    log_hazard = pt.concatenate(baselines) + rows[["z", "x"]].to_numpy() @ make_vector("recurrent_coef")
    log_hazard += look_up_steps(make_vector("trend_coef"), spec.trend_knots, t) + z * exposure_effect
    log_hazard += look_up_count_curve(make_vector("dependence_coef"), count_knots, np.minimum(count, count_cap))
    add_hazard("recurrences", rows, RECURRENCE, log_hazard + frailty[rows.id.to_numpy()])


def add_deaths(gaps, spec, make_vector, frailty):
    _, bend, aftermath = spec.terms
    (cuts,), windows = spec.cuts, np.array(aftermath.knots)
    rows = split_gaps(gaps, np.r_[cuts, spec.exposure_knots], np.where(gaps[["count"]] > 0, windows, np.inf))
    t, count, z = (rows[name].to_numpy() for name in ("t", "count", "z"))
    since_last = np.where(count > 0, rows.g, np.inf)
    history = np.c_[np.minimum(count, max(bend.knots)), since_last < windows[len(windows) // 2]]
    exposure_effect = look_up_steps(make_vector("exposure_time_coef[death"), spec.exposure_knots, t)
    exposure_effect += history @ make_vector("exposure_history_coef[death")
    log_hazard = make_vector("terminal_level") + look_up_steps(make_vector("terminal_step"), cuts, t)
    log_hazard += rows[["z", "x"]].to_numpy() @ make_vector("terminal_coef") + z * exposure_effect
    slopes = pt.concatenate([make_vector("mediator_coef"), make_vector("bend_coef")])
    log_hazard += look_up_count_curve(slopes, bend.knots, count)
    log_hazard += look_up_steps(make_vector("aftermath_coef")[::-1], -windows[::-1], -since_last)
    add_hazard("deaths", rows, DEATH, log_hazard + frailty[rows.id.to_numpy()])


def build_pymc_model(rows, fit):
    """Return the model of `fit` as a PyMC user would write it: a Poisson likelihood with table lookups."""
    gaps = rows.sort_values(["id", "time"]).assign(z=rows.z - 0.5)
    gaps = gaps.assign(start=gaps.groupby("id").time.shift(fill_value=0), count=gaps.groupby("id").cumcount())
    make_vector = partial(make_variables, fit.priors.prior)
    with pm.Model() as model:
        frailty = pm.Normal("frailty", shape=SUBJECT_COUNT)
        add_recurrences(gaps, fit.model.recurrent[""], make_vector, pm.HalfNormal("frailty_scale", 1.5) * frailty)
        add_deaths(gaps, fit.model.terminal[""], make_vector, make_vector("loading") * frailty)
    return model


def compare_with_pymc():
    """Print the smallest bulk ESS per CPU-second. One PyMC chain gives the same rate as four, in less time."""
    rows = simulate_trial_rows(TrialProcess(), SUBJECT_COUNT, seed=31)
    fit, seconds, _ = time_call(lambda: gm.JointModel("z + x").fit(read_rows(rows), seed=1, progress=False))
    package_draws, idata_seconds, _ = time_call(lambda: fit.idata["posterior"].to_dataset())
    seconds += idata_seconds
    package_rate = compute_min_ess(package_draws) / seconds
    print(f"The package: {seconds:.1f} CPU s, {package_rate:.0f} effective draws a second", flush=True)

    compiled = nutpie.compile_pymc_model(build_pymc_model(rows, fit))
    trace, seconds, _ = time_call(lambda: nutpie.sample(compiled, chains=1, seed=1, progress_bar=False))
    pymc_draws = trace["posterior"].to_dataset()[SHARED_VARIABLES]
    pymc_rate = compute_min_ess(pymc_draws) / seconds
    print(f"PyMC: {seconds:.0f} CPU s, {pymc_rate:.2f} effective draws a second. Ratio {package_rate / pymc_rate:.0f}")
    for name in SHARED_VARIABLES:
        summaries = (f"{each[name].mean():.3f} (SD {each[name].std():.3f})" for each in (package_draws, pymc_draws))
        print(f"{name}: {' and '.join(summaries)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore", gm.FitWarning)
    fill_compile_caches()
    compare_with_pymc()
