"""Posterior predictive checks and residuals."""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import compress

import numpy as np
import pandas as pd
from scipy import stats

from gapmed_bayes.core.errors import format_truncated_list
from gapmed_bayes.core.formatting import format_duration, format_significant
from gapmed_bayes.data.follow_up import FollowUp, Recurrences
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.results import FALSE_POSITIVE_RATE, CheckResult, PlotSpec, format_p_value, make_result
from gapmed_bayes.model.cuts import find_piece_index, shift_to_midpoints
from gapmed_bayes.model.design import SUBJECT_ID, Design
from gapmed_bayes.model.formulas.formula_parser import quote_column
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, capitalize_text
from gapmed_bayes.model.resolved_model import build_covariate_intervals
from gapmed_bayes.model.risk_intervals import RiskIntervals, build_episode_intervals
from gapmed_bayes.simulation.datasets import estimate_kaplan_meier

_GRID_POINT_COUNT, _RATE_PERIOD_COUNT, _BIN_COUNT = 12, 8, 5

Arms = Collection[np.ndarray]
Panels = dict[str, list[np.ndarray]]


@dataclass(frozen=True, eq=False)
class Statistic:
    """A test statistic of a predictive check.

    `measure` returns a data set's values for each panel, with shape (arms, `at`). An arm is a mask of the subjects.
    `x` and `y` are the axis labels, and `magnitude` is the order of magnitude of the values. A deviation is
    standardised by at least `resolution` times that. A value that cannot be measured is NaN.
    """

    name: str
    x: str
    y: str
    at: np.ndarray
    measure: Callable[[FollowUp, Arms], Panels]
    remedy: str
    magnitude: float = 1.0
    resolution: float = 1e-3
    pools_arms: bool = False
    label: str = ""  # replaces the name in sentences

    def select_arms(self, arms: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the groups of subjects to measure, by their labels."""
        return {"all subjects": np.any(list(arms.values()), axis=0)} if self.pools_arms else arms


def group_subjects(column: pd.Series, bin_count: int) -> dict[str, np.ndarray]:
    """Return a mask for each level of `column`, by label.

    A numeric column with more than max(`bin_count`, 4) distinct values is split into `bin_count` quantile bins.
    """
    if is_numeric(column) and column.nunique() > max(bin_count, 4):
        edges = np.unique(column.quantile(np.arange(1, bin_count) / bin_count))
        bin_index = np.searchsorted(edges, column)
        labels = [*(f"<= {edge:.3g}" for edge in edges), f"> {edges[-1]:.3g}"]
        return {f"{column.name} {label}": bin_index == k for k, label in enumerate(labels) if (bin_index == k).any()}
    level_indices, levels = pd.factorize(column, sort=True)
    return {f"{column.name} = {level}": level_indices == k for k, level in enumerate(levels)}


def split_arms(design: Design, data: FollowUp, exposure: str | None) -> dict[str, np.ndarray]:
    """Return a mask for each arm of `exposure` at entry, or one of all subjects if it is None."""
    if not exposure:
        return {"all": np.ones(len(data), bool)}
    return group_subjects(build_covariate_intervals(design, data).get_entry_values()[exposure], 2)


def build_statistics(design: Design, data: FollowUp) -> list[Statistic]:
    """Return the statistics of the predictive checks.

    Replicas keep the subjects' weights, so the data and the replicas are weighted alike.
    """
    unit, weights = f" ({data.time_unit})" if data.time_unit else "", data.relative_weights
    labels = DisplayLabels.from_data(data)
    times = np.linspace(0, np.quantile(data.exit, 0.9), _GRID_POINT_COUNT + 1)[1:]
    gaps = _choose_length_grid(data.recurrences.gaps)
    counts = np.unique(np.r_[0, 1, np.quantile(data.recurrence_counts, [0.25, 0.5, 0.75, 0.9, 0.97], method="lower")])
    windows = np.unique(np.quantile(data.recurrences.gaps, [0.05, 0.1, 0.25, 0.5]))

    period_edges = np.r_[0, _choose_period_ends(data, times[-1])]
    midpoints = (period_edges[:-1] + period_edges[1:]) / 2
    crude_rate = len(data.recurrences) / data.exit.sum()
    min_time_at_risk = 1 / crude_rate  # an event after almost no time at risk must not decide the test

    # Two statistics measure a replica's gaps before the next replica is made. Both arguments hash by identity.
    @lru_cache(maxsize=len(design.recurrent))
    def build_gaps(hazard: Hazard, trial: FollowUp) -> RiskIntervals:
        return hazard.build_risk_intervals(trial)

    def estimate_survival_by_arm(
        intervals: RiskIntervals, arms: Arms, at: np.ndarray, row_mask: np.ndarray | bool = True
    ) -> list[np.ndarray]:
        length = intervals.length
        by_arm = [np.flatnonzero(arm[intervals.subject] & row_mask) for arm in arms]
        return [
            estimate_kaplan_meier(length[rows], intervals.has_event[rows], weights[intervals.subject[rows]], at)
            for rows in by_arm
        ]

    def measure_survival(trial: FollowUp, arms: Arms) -> Panels:
        return {
            death.name: estimate_survival_by_arm(death.build_risk_intervals(trial), arms, times)
            for death in design.terminal
        }

    def estimate_cumulative_recurrences(trial: FollowUp, events: Recurrences, arm: np.ndarray) -> np.ndarray:
        order = np.argsort(trial.exit[arm])
        in_arm = arm[events.subject]
        exits = trial.exit[arm][order]
        weight_at_risk = weights[arm][order][::-1].cumsum()[::-1]
        steps = weights[events.subject[in_arm]] / weight_at_risk[np.searchsorted(exits, events.time[in_arm])]
        return np.bincount(np.searchsorted(times, events.time[in_arm]), steps, len(times) + 1).cumsum()[:-1]

    def measure_recurrences(trial: FollowUp, arms: Arms) -> Panels:
        by_type = {name: trial.select_recurrences(name) for name in design.spec.recurrent}
        return {
            name: [estimate_cumulative_recurrences(trial, events, arm) for arm in arms]
            for name, events in by_type.items()
        }

    def measure_rates(trial: FollowUp, arms: Arms) -> Panels:
        """Return the recurrences for each unit of time at risk, in each period since entry."""
        panels = {}
        for hazard in design.recurrent:
            intervals = build_gaps(hazard, trial)
            time_at_risk = np.diff(period_edges.clip(intervals.start[:, None], intervals.stop[:, None]))
            period = find_piece_index(period_edges[1:], intervals.stop)
            events = intervals.has_event[:, None] & (period[:, None] == np.arange(len(midpoints)))
            for label, row_mask in (("gap 1", intervals.ordinal == 0), ("gap 2 and later", intervals.ordinal > 0)):
                by_arm = [(weights * arm)[intervals.subject] * row_mask for arm in arms]
                rates = [
                    (row_weights @ events) / np.maximum(row_weights @ time_at_risk, min_time_at_risk)
                    for row_weights in by_arm
                ]
                panels[f"{hazard.name} {label}".strip()] = rates
        return panels

    def measure_count_fractions(trial: FollowUp, arms: Arms) -> Panels:
        exceeds_count = trial.recurrence_counts > counts[:, None]
        return {"": [exceeds_count @ (weights * arm) / (weights @ arm) for arm in arms]}

    def measure_gap_lengths(trial: FollowUp, arms: Arms) -> Panels:
        panels = {}
        for hazard in design.recurrent:
            intervals = build_gaps(hazard, trial)
            last = max(hazard.baseline.class_count, 3) - 1
            for k in range(last + 1):
                label = f"{hazard.name} gap {k + 1}{' and later' if k == last else ''}".strip()
                in_class = np.minimum(intervals.ordinal, last) == k
                panels[label] = estimate_survival_by_arm(intervals, arms, gaps, in_class)
        return panels

    def measure_early_deaths(trial: FollowUp, arms: Arms) -> Panels:
        subjects = np.flatnonzero(trial.died)
        count, last_time = trial.recurrences.compute_history(subjects, trial.exit[subjects])
        within = trial.exit[subjects] - last_time <= windows[:, None]
        by_arm = [weights[subjects] * arm[subjects] * (count > 0) for arm in arms]
        return {"": [within @ arm_weights / (arm_weights.sum() or 1) for arm_weights in by_arm]}

    def measure_episode_lengths(trial: FollowUp, arms: Arms) -> Panels:
        return {"": estimate_survival_by_arm(build_episode_intervals(trial), arms, lengths)}

    def measure_incidence(hazard: Hazard, trial: FollowUp, arms: Arms) -> Panels:
        return {"": [1 - each for each in estimate_survival_by_arm(hazard.build_risk_intervals(trial), arms, times)]}

    spec = design.spec
    test_statistics = [
        Statistic(
            "survival",
            f"Time{unit}",
            f"{capitalize_text(labels.survival)} (Kaplan-Meier probability)",
            times,
            measure_survival,
            results.suggest_finer_baseline(spec, data, "terminal"),
            label=labels.survival,
        ),
        Statistic(
            "recurrences",
            f"Time{unit}",
            f"Cumulative {labels.recurrences} per subject at risk",
            times,
            measure_recurrences,
            results.suggest_finer_trend(spec, data),
            label=f"cumulative number of {labels.recurrences}",
        ),
        Statistic(
            "recurrence rates",
            f"Time since entry{unit}",
            f"{capitalize_text(labels.recurrences)} per {(data.time_unit or 'time unit').removesuffix('s')} at risk",
            midpoints,
            measure_rates,
            results.suggest_finer_trend(spec, data),
            magnitude=crude_rate,
            label=f"rates of {labels.recurrences}",
            pools_arms=True,  # early later events are too few to split
        ),
        Statistic(
            "counts",
            f"Number of {labels.recurrences}, k",
            "Proportion of subjects with more than k",
            counts,
            measure_count_fractions,
            results.suggest_flexible_frailty(spec, data),
            label=f"counts of {labels.recurrences} per subject",
        ),
        Statistic(
            "gap times",
            f"Gap time{unit}",
            "Proportion of gaps that are longer",
            gaps,
            measure_gap_lengths,
            results.suggest_finer_baseline(spec, data, "recurrent"),
        ),
        Statistic(
            "early deaths",
            f"Time since the last {labels.recurrence}{unit}",
            f"Cumulative proportion of {labels.deaths}",
            windows,
            measure_early_deaths,
            results.suggest_more_windows(spec),
            label=f"timing of {labels.deaths} after the last {labels.recurrence}",
        ),
    ]
    if design.episode:
        episodes = build_episode_intervals(data)
        lengths = _choose_length_grid(episodes.length[episodes.has_event])
        remedy = results.suggest_finer_baseline(spec, data, "episode")
        axes = (f"Time in the episode{unit}", "Proportion of episodes that are longer")
        test_statistics.append(Statistic("episode lengths", *axes, lengths, measure_episode_lengths, remedy))
    for hazard in design.intercurrent:
        remedy = results.suggest_finer_baseline(spec, data, hazard.role)
        axes = (f"Time{unit}", "One minus the Kaplan-Meier curve")
        measure = partial(measure_incidence, hazard)
        name, label = (f"incidence of {event}" for event in (hazard.event, labels.format_event(hazard.event)))
        test_statistics.append(Statistic(name, *axes, times, measure, remedy, label=label))
    return test_statistics


def _choose_period_ends(data: FollowUp, horizon: float) -> np.ndarray:
    """Return the ends of periods that grow longer up to `horizon`, between distinct times."""
    ends = horizon * np.linspace(0, 1, _RATE_PERIOD_COUNT + 1)[1:] ** 1.5
    return np.array(shift_to_midpoints(ends, np.r_[data.recurrences.time, data.exit]) or [data.exit.max()])


def _choose_length_grid(lengths: np.ndarray) -> np.ndarray:
    """Return grid points between distinct `lengths`, so that rounding to whole days does not count as a misfit."""
    quantiles = np.quantile(lengths, np.linspace(0.03, 0.95, _GRID_POINT_COUNT))
    return np.array(shift_to_midpoints(quantiles, lengths) or quantiles[:1])


def check_statistic(
    statistic: Statistic, measured: list[Panels], arms: Collection[str], time_unit: str | None
) -> CheckResult:
    """Check the data's values of `statistic` against the replicas'. `measured` has the data's first.

    The test ranks the data's largest standardised deviation, over all panels, arms and points, among the replicas'.
    """
    cells = [(panel, arm, x) for arm in arms for panel in measured[0] for x in statistic.at]
    values = np.array([list(panels.values()) for panels in measured])  # (data sets, panels, arms, points)
    values = values.swapaxes(1, 2).reshape(len(measured), len(cells))
    is_measured = np.isfinite(values[0]) & (np.isfinite(values).mean(axis=0) > 0.5)
    if not is_measured.any():
        return results.make_skipped_result(f"predicted {statistic.name}", "Too few subjects were measured at any time.")
    cells, values = list(compress(cells, is_measured)), values[:, is_measured]
    observed, replicated = values[0], values[1:]
    sd = np.maximum(np.nanstd(values, axis=0), statistic.resolution * statistic.magnitude)
    deviation = np.nan_to_num(np.abs(values - np.nanmean(values, axis=0)) / sd)
    p = np.mean(deviation.max(axis=1) >= deviation[0].max())
    low, expected, high = np.nanquantile(replicated, [0.025, 0.5, 0.975], axis=0)
    table = pd.DataFrame(cells, columns=["panel", "arm", "at"])
    table = table.assign(observed=observed, expected=expected, lower=low, upper=high)
    worst = table.iloc[deviation[0].argmax()]
    observed_quantity = f"observed {statistic.label or statistic.name} ({format_p_value(p)})"
    points = table.set_axis(["panel", "group", "x", "y", "expected", "low", "high"], axis=1)
    result = make_result(
        f"predicted {statistic.name}",
        p > FALSE_POSITIVE_RATE,
        f"The model is consistent with the {observed_quantity}.",
        f"The model does not reproduce the {observed_quantity}. "
        + _describe_discrepancy(statistic, worst, len(arms) > 1, time_unit),
        statistic.remedy,
        table,
        PlotSpec(points, statistic.x, statistic.y, band="95% of replicas"),
    )
    if 1 / len(values) > FALSE_POSITIVE_RATE:
        reason = f"With {len(replicated)} replicas the test cannot fail, so inspect the plot."
        return replace(result, verdict="skipped", observation=f"{reason} Ask for at least 100 draws.")
    return result


def _describe_discrepancy(statistic: Statistic, cell: pd.Series, has_arms: bool, time_unit: str | None) -> str:
    """Describe the location and the values of `cell`, the row of a check's table with the largest deviation."""
    x_name = statistic.x.removesuffix(f" ({time_unit})")
    position = format_significant(cell["at"]) if x_name == statistic.x else format_duration(cell["at"], time_unit)
    x_name, y_name = (text[0].lower() + text[1:] for text in (x_name, statistic.y))
    subjects = f" in subjects with {cell.arm}," if has_arms else ""
    panel = f" for {cell.panel}," if cell.panel else ""
    return (
        f"The largest discrepancy is{subjects}{panel} where the {x_name} is {position}. There the data give "
        f"{cell.observed:.3g} for the {y_name}. The model expects {cell.expected:.3g}."
    )


class RankAccumulator:
    """The ranks of each subject's count and survival time among the replicas added so far."""

    def __init__(self, data: FollowUp) -> None:
        self.ids = data.ids
        self.observed = _stack_outcomes(data)
        self.replica_count = 0
        self.below, self.equal = np.zeros((2, *self.observed.shape))

    def add_replica(self, replica: FollowUp) -> None:
        simulated = _stack_outcomes(replica)
        self.below += simulated < self.observed
        self.equal += simulated == self.observed
        self.replica_count += 1

    def compute_scores(self, rng: np.random.Generator) -> pd.DataFrame:
        """Return the ranks as normal scores. Ties are broken at random."""
        uniform_scores = (self.below + rng.random(self.below.shape) * (self.equal + 1)) / (self.replica_count + 1)
        return pd.DataFrame(
            stats.norm.ppf(uniform_scores).T, pd.Index(self.ids, name="id"), ["quantile_count", "quantile_survival"]
        )


def _stack_outcomes(data: FollowUp) -> np.ndarray:
    """Return the recurrence counts and the death times (inf if censored), with shape (2, subjects)."""
    return np.array([data.recurrence_counts, np.where(data.died, data.exit, np.inf)])


def check_residuals(design: Design, data: FollowUp, scores: pd.DataFrame) -> CheckResult:
    """Check that `scores` are standard normal, and alike across the bins of every covariate."""
    if data.weights is not None:  # keeping each subject in proportion to their weight gives a simple random sample
        kept = np.flatnonzero(np.random.default_rng(0).random(len(data)) * data.weights.max() <= data.weights)
        data = data.select_subjects(kept)
        scores = scores.iloc[kept]
    intervals = build_covariate_intervals(design, data)
    covariates = intervals.get_entry_values().drop(columns=[SUBJECT_ID, design.spec.site], errors="ignore")
    bins = {column: group_subjects(values, _BIN_COUNT) for column, values in covariates.items()}
    by_outcome = {str(name).removeprefix("quantile_"): score.to_numpy() for name, score in scores.items()}
    table = _test_scores(by_outcome, bins)
    worst = table.loc[table.p.idxmin()]
    passed = worst.p * len(table) > FALSE_POSITIVE_RATE
    all_subjects = {"": np.ones(len(data), bool)}
    labels = DisplayLabels.from_data(data)
    outcomes = {"count": f"number of {labels.recurrences}", "survival": f"time to {labels.death}"}
    by_label = {capitalize_text(outcomes[outcome]): score for outcome, score in by_outcome.items()}
    return make_result(
        "residuals",
        passed,
        "The quantile residuals are consistent with a normal distribution, and show no pattern in any covariate.",
        f"The residuals of the {outcomes[worst.residual]} show a pattern against {worst.against} "
        f"({format_p_value(worst.p)}).",
        _choose_remedy(design, data, intervals.table.get(worst.against)),
        table,
        _build_qq_plot(by_label, all_subjects if passed else bins.get(worst.against, all_subjects)),
    )


def _test_scores(by_outcome: dict[str, np.ndarray], bins: dict[Hashable, dict[str, np.ndarray]]) -> pd.DataFrame:
    """Return the p-values of a normality test of each outcome, and of a Kruskal-Wallis test for each covariate."""
    rows: list[tuple[str, Hashable, float]] = []
    for outcome, score in by_outcome.items():
        rows.append((outcome, "the normal distribution", stats.kstest(score, "norm").pvalue))
        for column, groups in bins.items():
            if len(groups) > 1:
                samples = [score[members] for members in groups.values()]
                rows.append((outcome, column, stats.kruskal(*samples).pvalue))
    return pd.DataFrame(rows, columns=["residual", "against", "p"])


def _build_qq_plot(by_outcome: dict[str, np.ndarray], groups: dict[str, np.ndarray]) -> PlotSpec:
    """Return a Q-Q plot with a panel for each outcome and a series for each group."""
    series = []
    for outcome, score in by_outcome.items():
        for label, members in groups.items():
            ordered = np.sort(score[members])
            expected = stats.norm.ppf((np.arange(len(ordered)) + 0.5) / len(ordered))
            series.append(pd.DataFrame({"panel": outcome, "group": label, "x": expected, "y": ordered}))
    return PlotSpec(pd.concat(series, ignore_index=True), "Normal quantile", "Quantile residual", "qq")


def _choose_remedy(design: Design, data: FollowUp, column: pd.Series | None) -> str:
    """Return the remedy for a pattern against `column`, or for non-normal residuals if it is None."""
    if column is None:
        return results.suggest_flexible_frailty(design.spec, data)
    name = str(column.name)
    if remedy := results.suggest_adjustment(design, data, (*design.mediating_hazards, *design.terminal), name):
        return remedy
    column_terms = {label: uses for label, uses in design.source_columns.items() if name in uses}
    has_spline = any("bs(" in label for label in column_terms)
    if is_numeric(column) and column.nunique() > 6 and column_terms and not has_spline:
        return results.append_prior_warning(
            design.spec, f"Model {name} with a spline: put bs({quote_column(name)}, df=4) in its place."
        )
    all_columns = set().union(*design.source_columns.values())
    if non_interacting_columns := sorted(all_columns.difference([name], *column_terms.values())):
        return f"Add interactions of {name} with {format_truncated_list(non_interacting_columns)}."
    return results.suggest_flexible_frailty(design.spec, data)
