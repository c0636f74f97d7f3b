"""Checks of the data: the arms' overlap, the weights, and spikes of events at one time."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special, stats

from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.time_tolerance import FLOAT64_TOLERANCE, SHORT_DURATION_TOLERANCE, merge_close_durations
from gapmed_bayes.diagnostics.predictive import group_subjects
from gapmed_bayes.diagnostics.results import (
    FALSE_POSITIVE_RATE,
    CheckResult,
    PlotSpec,
    make_dot_plot,
    make_result,
    make_skipped_result,
    run_check,
    select_worst_result,
)
from gapmed_bayes.effects.data_support import prepare_request
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.resolved_model import compute_post_recurrence_durations

OVERLAP, WEIGHTS, SPIKE = "overlap", "weights", "spike after a recurrence"
# A subject lacks overlap if their propensity for an arm is below this fraction of that arm's prevalence.
MIN_RELATIVE_PROPENSITY = 0.1
# The fractions of subjects who lack overlap, above which the check gives a note and fails.
NOTE_FRACTION, FAIL_FRACTION = 0.02, 0.1
PRIOR_SD, MAX_SUBJECT_COUNT, HISTOGRAM_BIN_COUNT = 2.5, 20_000, 20
# Weights fail if they cut an effective number to under this fraction of the count, and to under its minimum.
MIN_EFFICIENCY = 0.25
MIN_SUBJECT_COUNT, MIN_ARM_COUNT, MIN_DEATH_COUNT = 100, 50, 10

# On coarse times a real rise also fills the first step. A spike has over this many times the deaths of a step near it.
_MIN_SPIKE_RATIO, _NEIGHBOUR_STEP_COUNT = 5, 3
_MIN_DEATH_FRACTION = 0.05  # of the deaths after a recurrence


def check_request(posteriors: Sequence[Posterior], request: Request) -> list[CheckResult]:
    """Return the checks of a request's arms, each with its worst verdict over the imputed data sets."""
    checks = {OVERLAP: check_overlap} | ({} if posteriors[0].data.weights is None else {WEIGHTS: check_weights})
    return [
        select_worst_result([run_check(name, check, each, request) for each in posteriors])
        for name, check in checks.items()
    ]


def check_overlap(posterior: Posterior, request: Request) -> CheckResult:
    """Check by logistic regression that the covariates at entry give the request's subjects a chance of both arms."""
    design = posterior.design
    _, (target_intervals, _) = prepare_request(design, posterior.data, request)
    fitted, targets = (
        _sample_rows(intervals.get_entry_values()) for intervals in (posterior.covariate_intervals, target_intervals)
    )
    arms = _select_arms(fitted[request.exposure], request)
    if len(arms) < 2:
        return make_skipped_result(OVERLAP, "Too few subjects are in one of the exposure groups.")
    is_covariate = ~design.mark_columns_using(request.exposure)
    predictors = np.concatenate([design.build_matrix(table)[:, is_covariate] for table in (fitted, targets)])

    rows = []
    lacks_overlap = np.zeros(len(targets), bool)
    for label, in_arm in arms.items():
        fitted_propensity, target_propensity = np.split(_fit_propensity(predictors, in_arm), [len(fitted)])
        is_low = target_propensity < MIN_RELATIVE_PROPENSITY * in_arm.mean()
        lacks_overlap |= is_low
        summary = {"lowest_propensity": target_propensity.min(), "lacking_overlap": is_low.mean()}
        rows.append({"arm": label, "share": in_arm.mean(), **summary})
    fraction = lacks_overlap.mean()
    observed = f"{fraction:.0%} of the subjects have a propensity score for one group below a tenth of its prevalence"
    return make_result(
        OVERLAP,
        fraction <= NOTE_FRACTION,
        f"The exposure groups overlap: {observed}.",
        f"The exposure groups overlap poorly: {observed}. Their effects rely on extrapolation.",
        "Ask for the effects in a subset whose covariates occur in both groups.",
        pd.DataFrame(rows),
        PlotSpec(
            _tabulate_propensities(fitted_propensity, arms),
            f"Propensity score for {label}",
            "Proportion of the group",
            "dots",
        ),
        failure_verdict="fail" if fraction > FAIL_FRACTION else "note",
    )


def check_weights(posterior: Posterior, request: Request | None = None) -> CheckResult:
    """Check Kish's effective sample size: of all subjects, of those with a terminal event, and of a request's arms."""
    weights, died = posterior.data.relative_weights, posterior.data.died
    groups = [("subjects", weights, MIN_SUBJECT_COUNT), ("terminal events", weights[died], MIN_DEATH_COUNT)]
    if request is not None:
        arms = _select_arms(posterior.covariate_intervals.get_entry_values()[request.exposure], request)
        groups += [(f"subjects with {label}", weights[in_arm], MIN_ARM_COUNT) for label, in_arm in arms.items()]
    table = pd.DataFrame(
        {"group": name, "total": len(each), "effective": each.sum() ** 2 / (each @ each), "minimum": minimum}
        for name, each, minimum in groups
    )
    is_inefficient = table.effective < MIN_EFFICIENCY * table.total
    sizes = "; ".join(f"{row.effective:,.0f} of {row.total:,} {row.group}" for row in table.itertuples())
    return make_result(
        WEIGHTS,
        not is_inefficient.any(),
        f"With the weights, the effective sample size is {sizes}.",
        f"A few large weights dominate. The effective sample size is {sizes}.",
        "Truncate or stabilise the weights, and report the effective sample size.",
        table,
        make_dot_plot(table.group, table.effective, "Effective sample size"),
        failure_verdict="fail" if (is_inefficient & (table.effective < table.minimum)).any() else "note",
    )


def _sample_rows(table: pd.DataFrame) -> pd.DataFrame:
    return table.sample(MAX_SUBJECT_COUNT, random_state=0) if len(table) > MAX_SUBJECT_COUNT else table


def _select_arms(exposure: pd.Series, request: Request) -> dict[str, np.ndarray]:
    """Return the two compared levels' subjects, or the halves of a continuous exposure."""
    groups = group_subjects(exposure, 2)
    by_level = [(exposure == value).to_numpy(bool) for value in (request.reference, request.comparison)]
    compared = {name: each for name, each in groups.items() if any(np.array_equal(each, arm) for arm in by_level)}
    return compared if len(compared) == 2 else groups


def _fit_propensity(predictors: np.ndarray, in_arm: np.ndarray) -> np.ndarray:
    """Return each row's probability of the arm. The first rows of `predictors` are those of the subjects in `in_arm`.

    A normal prior on the effect of an indicator, or of two SDs, keeps the slopes finite under separation.
    """
    fitted = predictors[: len(in_arm)]
    is_indicator = ((fitted == fitted.min(axis=0)) | (fitted == fitted.max(axis=0))).all(axis=0)
    unit = np.where(is_indicator, np.ptp(fitted, axis=0), 2 * fitted.std(axis=0))
    standardized = (predictors - fitted.mean(axis=0)) / np.where(unit > 0, unit, np.inf)
    full_matrix = np.column_stack([np.ones(len(predictors)), standardized])
    matrix = full_matrix[: len(in_arm)]
    precision = np.r_[0, np.full(predictors.shape[1], PRIOR_SD**-2)]

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits = matrix @ coefficients
        loss = np.logaddexp(0, logits).sum() - logits[in_arm].sum() + precision @ coefficients**2 / 2
        return loss, (special.expit(logits) - in_arm) @ matrix + precision * coefficients

    optimum = optimize.minimize(compute_loss, np.zeros(len(precision)), jac=True, method="L-BFGS-B")
    return special.expit(full_matrix @ optimum.x)


def _tabulate_propensities(propensity: np.ndarray, arms: dict[str, np.ndarray]) -> pd.DataFrame:
    edges = np.linspace(0, 1, HISTOGRAM_BIN_COUNT + 1)
    midpoints = (edges[:-1] + edges[1:]) / 2
    fractions = {label: np.histogram(propensity[in_arm], edges)[0] / in_arm.sum() for label, in_arm in arms.items()}
    return pd.concat(pd.DataFrame({"x": midpoints, "y": y, "group": label}) for label, y in fractions.items())


class _Spike(NamedTuple):
    """The deaths at one lag, or at two neighbouring lags. The fields are the columns of the check's table."""

    shortest: float
    longest: float
    deaths: int
    deaths_near: int
    p: float


def check_spike_after_recurrence(posterior: Posterior) -> CheckResult:
    """Check whether deaths concentrate at one exact lag after a recurrence."""
    data = posterior.data
    durations, ends_in_death = compute_post_recurrence_durations(data, "")
    durations = merge_close_durations(durations, data.exit.max())
    deaths = pd.Series(durations[ends_in_death & (durations > 0)]).value_counts().sort_index()
    labels = DisplayLabels.from_data(data)
    if deaths.empty:
        return CheckResult(
            SPIKE, "pass", f"No {labels.death} follows any {labels.recurrence}.", pd.DataFrame({"deaths": [0]})
        )
    spike = _find_largest_spike(deaths, durations)
    plotted_deaths = deaths.loc[: 12 * spike.longest]
    points = pd.DataFrame({"x": plotted_deaths.index, "y": plotted_deaths.array})
    x_label = labels.append_time_unit(f"Time since the last {labels.recurrence}")
    plot_spec = PlotSpec(points, x_label, f"Number of {labels.deaths}", "dots", 0)
    make_spike_result = partial(CheckResult, SPIKE, table=pd.DataFrame([spike]), picture=plot_spec)
    if spike.p > FALSE_POSITIVE_RATE or spike.deaths < _MIN_DEATH_FRACTION * deaths.sum():
        message = f"There is no excess of {labels.deaths} at one exact time after the last {labels.recurrence}."
        return make_spike_result("pass", message)

    description = _describe_spike(spike, data)
    if deaths[deaths.index < spike.shortest].sum() >= spike.deaths:  # a tie window would include real deaths
        remedy = "Find out how those times were recorded, and correct them."
        return make_spike_result("fail", f"{description} They look imputed.", advice=remedy)
    if data.ties == "recurrence_first":
        description += f" Under ties='recurrence_first', the model attributes them to the {labels.recurrence}."
        return make_spike_result("note", description, advice="Report the NIE under ties='terminal_only' too.")
    description += f" They look like ties broken by a rule, and the model attributes them to the {labels.recurrence}."
    tie_window = _format_tie_window(spike.longest)
    remedy = f"Read the data with tie_window={tie_window} and ties='terminal_only', or another rule for ties."
    return make_spike_result("fail", description, advice=remedy)


def _find_largest_spike(deaths: pd.Series, durations: np.ndarray) -> _Spike:
    """Return the spike at the most frequent lag, alone or with a neighbouring lag.

    Times rounded in another unit, such as weeks to two decimals, split one day between two lags.
    """
    lag = deaths.idxmax()
    max_lag = (1 + _NEIGHBOUR_STEP_COUNT) * lag
    is_in_range = (durations > 0) & (durations < max_lag * (1 + SHORT_DURATION_TOLERANCE))
    step = max_lag / len(np.unique(durations[is_in_range]))
    neighbours = deaths.loc[lag - 1.5 * step : lag + 1.5 * step].drop(lag)
    candidates = [[lag]]
    if len(neighbours) and neighbours.max() > deaths[lag] / _MIN_SPIKE_RATIO:
        candidates.append(sorted([lag, neighbours.idxmax()]))
    spikes = [_test_spike(deaths, lags, step) for lags in candidates]
    return next((spike for spike in reversed(spikes) if spike.p <= FALSE_POSITIVE_RATE), spikes[0])


def _test_spike(deaths: pd.Series, lags: list[float], step: float) -> _Spike:
    """Return the spike at `lags`, with a binomial test of its deaths against those at nearby lags."""
    shortest, longest, margin = lags[0], lags[-1], (_NEIGHBOUR_STEP_COUNT + 0.5) * step
    spike_count = deaths[lags].sum()
    nearby_count = deaths.loc[shortest - margin : longest + margin].sum() - spike_count
    nearby_step_count = _NEIGHBOUR_STEP_COUNT + np.clip(round(shortest / step) - 1, 0, _NEIGHBOUR_STEP_COUNT)
    null_fraction = _MIN_SPIKE_RATIO * len(lags) / (_MIN_SPIKE_RATIO * len(lags) + nearby_step_count)
    p = stats.binom.sf(spike_count - 1, spike_count + nearby_count, null_fraction)
    return _Spike(shortest, longest, spike_count, nearby_count, p)


def _describe_spike(spike: _Spike, data: FollowUp) -> str:
    labels = DisplayLabels.from_data(data)
    lags = " or ".join(dict.fromkeys(f"{lag:.4g}" for lag in (spike.shortest, spike.longest)))
    unit = (data.time_unit or "time units").removesuffix("s" if lags == "1" else "")
    return (
        f"{spike.deaths} of {data.died.sum()} {labels.deaths} occur exactly {lags} {unit} "
        f"after the last {labels.recurrence}, and only {spike.deaths_near} near that time."
    )


def _format_tie_window(lag: float) -> str:
    """Format `lag` to four significant digits, rounded up: a window that is rounded down would miss the spike."""
    is_exact = np.isclose(lag, float(f"{lag:.4g}"), rtol=FLOAT64_TOLERANCE, atol=0)
    return f"{lag if is_exact else 1.002 * lag:.4g}"
