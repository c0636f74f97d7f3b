"""Checks of misspecification, which test whether the data favour a term that the model lacks."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from gapmed_bayes.core.errors import DataError, ModelError
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.time_tolerance import TIME_TOLERANCE_FACTOR
from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.results import (
    FALSE_POSITIVE_RATE,
    TREND_CHECK,
    CheckResult,
    PlotSpec,
    format_p_value,
    make_result,
    make_skipped_result,
)
from gapmed_bayes.inference import approximations
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.inference.modes import maximize_newton
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.likelihood.kernel import evaluate_likelihood
from gapmed_bayes.likelihood.packing import pack_likelihood_data
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.formulas import design_matrix
from gapmed_bayes.model.formulas.formula_parser import quote_column
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, pluralize_noun
from gapmed_bayes.model.process_specs import HazardSpec, Recurrent
from gapmed_bayes.model.resolved_model import (
    ResolvedModel,
    choose_count_knots,
    choose_recurrence_knots,
    choose_time_knots,
    resolve_model,
    resolve_user_priors,
    thin_knots,
)
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.term_labels import format_term
from gapmed_bayes.model.terms import history
from gapmed_bayes.model.terms.mediator_formula import AFTERMATH, LearnedCurve, format_call, quote_event_type
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.model.terms.time_varying import GROUPS, TREND, KnotOptions

MAX_SUBJECT_COUNT = 20_000
_TREND_KNOT_COUNT = 3
_FINITE_DIFFERENCE_STEP = 1e-6

# Maps a test's label to a function that returns its rows: the term, its ratio, p and the advice.
type ExpansionTests = Mapping[str, Callable[[], list[dict]]]


@dataclass(frozen=True, eq=False)
class ExpandedModel:
    """The mode of an expanded model. `score` is its log-likelihood's gradient at the original fit's mode.

    `added_indices` indexes the added parameters, without any time-varying terms that came with them.
    """

    design: Design
    added_indices: np.ndarray
    parameter_vector: np.ndarray
    covariance: np.ndarray
    score: np.ndarray

    def test_contrast(self, contrast: np.ndarray) -> dict[str, float]:
        """Return the exponentiated `contrast` of the parameters, its 95% interval and its Wald p-value."""
        estimate, sd = contrast @ self.parameter_vector, (contrast @ self.covariance @ contrast) ** 0.5
        ratio, lower, upper = np.exp(estimate + 1.96 * sd * np.array([0, -1, 1]))
        return {"ratio": ratio, "lower": lower, "upper": upper, "p": 2 * stats.norm.sf(abs(estimate / sd))}

    def test_jointly(self, indices: np.ndarray, added: np.ndarray) -> float:
        """Return the p-value of a Wald test that these parameters are 0, with the rest of those `added` held at 0."""
        precision = np.linalg.inv(self.covariance[np.ix_(added, added)])
        tested = np.isin(added, indices)
        score = (precision @ self.parameter_vector[added])[tested]
        return stats.chi2.sf(score @ np.linalg.solve(precision[np.ix_(tested, tested)], score), len(indices))

    def test_parameter(self, index: int) -> dict[str, float]:
        return self.test_contrast((np.arange(len(self.parameter_vector)) == index).astype(float))


def _add_mediator_term(spec: Spec, term: str, causes: Collection[str]) -> Spec:
    """Return `spec` with `term` added to the mediator of each of `causes`."""
    terminal = dict(spec.terminal)
    for cause in causes:
        mediator = terminal[cause].mediator
        terminal[cause] = terminal[cause].replace(mediator=f"{mediator} + {term}" if mediator else term)
    return spec.replace(terminal=terminal)


def fit_expanded_model(posterior: Posterior, data: FollowUp, spec: Spec) -> ExpandedModel:
    """Find the mode of `spec` on `data`, starting from `posterior`'s. Offsets are held at their posterior means."""
    model = _resolve_with_fitted_priors(posterior.model, spec, data)
    fitted_design = posterior.design
    if fitted_design.offsets:
        model = replace(model, design=model.design.with_offsets(posterior.data.ids, fitted_design.offsets.hazards))
    offsets = fitted_design.extract_offsets(posterior.mode)
    log_posterior = build_log_posterior(model, pack_likelihood_data(model, data), offsets=offsets)
    fitted_values = dict(zip(posterior.model.names, posterior.mode, strict=True))
    default_position = log_posterior.make_initial_position(np.zeros(len(model.priors.free_indices)))
    defaults = log_posterior.to_parameter_vectors(default_position)
    start = np.array([fitted_values.get(name, default) for name, default in zip(model.names, defaults, strict=True)])
    mode = maximize_newton(log_posterior, log_posterior.to_position(start), tolerance=1e-3)
    if not mode.converged:
        raise ModelError("No mode was found with the added term: Newton's method did not converge.")
    parameter_count = len(model.design.parameters)
    jacobian = log_posterior.compute_jacobian(mode.position, _FINITE_DIFFERENCE_STEP)[:, :parameter_count]
    covariance = approximations.compute_sandwich_covariance(log_posterior, mode.position, mode.covariance)
    is_added = [name not in fitted_values and name.group not in GROUPS for name in model.design.parameters]
    return ExpandedModel(
        model.design,
        added_indices=np.flatnonzero(is_added),
        parameter_vector=log_posterior.to_parameter_vectors(mode.position)[:parameter_count],
        covariance=jacobian.T @ covariance @ jacobian,
        score=evaluate_likelihood(start, log_posterior.packed).gradient,
    )


def _resolve_with_fitted_priors(fitted: ResolvedModel, spec: Spec, data: FollowUp) -> ResolvedModel:
    """Resolve `spec` on `data`. The user's priors stay on their original parameters, and new ones get defaults."""
    default_model = resolve_model(spec.replace(priors={}), data)
    names = fitted.priors.names
    user_priors = resolve_user_priors(fitted.user_spec.priors, names)
    kept_priors = {
        str(names[index]): prior for index, prior in user_priors.items() if names[index] in default_model.priors.names
    }
    return resolve_model(spec.replace(priors=kept_priors), data) if kept_priors else default_model


def sample_subjects(data: FollowUp, max_count: int) -> FollowUp:
    """Return `data`, or a reproducible random sample of `max_count` subjects if it has more."""
    if len(data) <= max_count:
        return data
    return data.select_subjects(np.sort(np.random.default_rng(0).choice(len(data), max_count, replace=False)))


def _run_expansion_tests(
    name: str, tests: ExpansionTests, axis_label: str, pass_message: str, describe_failure: Callable[[pd.Series], str]
) -> CheckResult:
    """Run `tests`, and return one result from the smallest p-value, with a Bonferroni correction.

    The check passes only if every test ran.
    """
    if not tests:
        return make_skipped_result(name, "The model already has these terms, or cannot include them.")
    rows, error_messages = [], []
    for label, run_test in tests.items():
        outcome = results.call_capturing_error(run_test, errors=results.VALIDATION_ERRORS)
        if isinstance(outcome, str):
            error_messages.append(f"It could not test {label}: {outcome}")
        else:
            rows += outcome
    if not rows:
        return make_skipped_result(name, " ".join(error_messages))
    table = pd.DataFrame(rows)
    worst = table.loc[table.p.idxmin()]
    labels = table.term + ": " + table.event if "event" in table else table.term
    points = pd.DataFrame({"x": labels, "y": table.ratio, "low": table.lower, "high": table.upper})
    passed = worst.p * len(table) > FALSE_POSITIVE_RATE
    plot_spec = PlotSpec(points, "", axis_label, "dots", 1, log=True)
    result = make_result(
        name, passed, pass_message, describe_failure(worst), worst.advice, table.drop(columns="advice"), plot_spec
    )
    if error_messages and passed:
        return replace(result, verdict="skipped", observation=" ".join([*error_messages, "The other tests passed."]))
    return replace(result, observation=" ".join([result.observation, *error_messages]))


def check_deaths_after_recurrence(posterior: Posterior) -> CheckResult:
    """Check that the model predicts the number of deaths soon after a recurrence."""
    return _check_recent_terms("deaths after a recurrence", posterior, (0.25,))


def check_other_windows(posterior: Posterior) -> CheckResult:
    """Check whether the rise in deaths after a recurrence is sharper, or lasts longer, than in the model."""
    return _check_recent_terms("other windows", posterior, (0.1, 0.5))


def _check_recent_terms(name: str, posterior: Posterior, quantiles: tuple[float, ...]) -> CheckResult:
    """Test added `recent` terms, whose windows are these `quantiles` of the gaps to one significant digit."""
    design, labels = posterior.design, DisplayLabels.from_data(posterior.data)
    data = sample_subjects(posterior.data, MAX_SUBJECT_COUNT)
    tests = {}
    for source, hazard in enumerate(design.recurrent):
        gaps = data.select_recurrences(hazard.name).gaps
        if not gaps.any():
            raise DataError(
                f"Every gap before {hazard.event!r} has length 0, so no window exists. Check the time column."
            )
        existing_windows = [
            each.term.window for each in design.mediators if each.source == source and not each.term.curve
        ]
        for window in sorted({float(f"{gap:.1g}") for gap in np.quantile(gaps[gaps > 0], quantiles)}):
            if not any(0.6 < window / other < 1.6 for other in existing_windows):
                term = _format_recent_term(window, hazard.name)
                tests[term] = partial(_test_window, posterior, data, source, window, term)

    def describe_misfit(worst: pd.Series) -> str:
        deaths = pluralize_noun(labels.format_cause(worst.event))
        weighted = "" if data.weights is None else " (weighted)"
        origin = "the end of an episode" if design.episode else f"the last {labels.recurrence}"
        return (
            f"{worst.observed:.0f} {deaths}{weighted} occurred within {labels.format_duration(worst.window)} of "
            f"{origin}, where the model expects {worst.expected:.1f} (a hazard ratio of {worst.ratio:.1f} for the "
            f"added term {worst.term})."
        )

    pass_message = f"The number of {labels.deaths} soon after each {labels.recurrence} is consistent with the model."
    return _run_expansion_tests(name, tests, "Hazard ratio of the added term", pass_message, describe_misfit)


def _test_window(posterior: Posterior, data: FollowUp, source: int, window: float, term: str) -> list[dict]:
    """Add `term` to the mediator, and return a row for each cause with its test and the deaths within `window`."""
    design, rows = posterior.design, []
    expanded = fit_expanded_model(posterior, data, _add_mediator_term(design.spec, term, design.spec.terminal))
    recurrences = data.select_recurrences(design.recurrent[source].name)
    count, last_time = recurrences.compute_history(np.arange(len(data)), data.exit)
    is_in_window = (count > 0) & np.isfinite(last_time) & (data.exit - last_time <= window * TIME_TOLERANCE_FACTOR)
    has_aftermath = results.has_curve(design.spec, AFTERMATH, source)
    remedy = f"Add {term} to the mediator." if has_aftermath else results.suggest_aftermath(design.spec)
    for death, index in zip(design.terminal, expanded.added_indices, strict=True):
        observed = data.relative_weights[is_in_window & data.mark_deaths(death.name)].sum()
        row = {"term": term, "window": window, "event": death.event}
        row |= {"observed": observed, "expected": observed - expanded.score[index]}
        rows.append(row | expanded.test_parameter(index) | {"advice": remedy})
    return rows


def list_proportional_hazards(design: Design, exposure: str) -> list[int]:
    """Return the indices of the hazards on which the model holds the exposure's effect constant over time."""
    constant_hazards = []
    for hazard_index, hazard in enumerate(design.hazards):
        by_period = _get_coefficients_by_period(design, hazard)
        differs_by_period = (by_period != by_period[0]).any(axis=0)
        varying_columns = [*np.flatnonzero(differs_by_period), *hazard.time_varying.list_time_varying_columns()]
        is_varying = any(exposure in design.source_columns[design.names[column]] for column in varying_columns)
        if exposure in design.list_source_columns(hazard) and not is_varying:
            constant_hazards.append(hazard_index)
    return constant_hazards


def _get_coefficients_by_period(design: Design, hazard: Hazard) -> np.ndarray:
    """Return the parameter indices of the first gap class's coefficients, with shape (periods, design columns)."""
    return design.coefficients[hazard.covariates.set_index[0]]


def check_proportional_hazards(posterior: Posterior, exposure: str) -> CheckResult:
    """Check that the effect of `exposure` on each hazard is the same before and after its median event time."""
    design = posterior.design
    data = sample_subjects(posterior.data, MAX_SUBJECT_COUNT)
    events = {index: design.hazards[index].event for index in list_proportional_hazards(design, exposure)}
    test_hazard = partial(_test_periods, posterior, data, exposure)
    labels = DisplayLabels.from_data(data)
    tests = {
        f"the hazard of {labels.format_hazard_event(event)}": partial(test_hazard, index)
        for index, event in events.items()
    }
    tested_events = " or on ".join(map(labels.format_hazard_event, events.values()))
    effect = f"The effect of {labels.format_column(exposure)}"
    return _run_expansion_tests(
        "proportional hazards",
        tests,
        "Ratio of the later to the earlier hazard ratio",
        f"{effect} on {tested_events} shows no evidence of change over follow-up.",
        lambda worst: (
            f"{effect} on {labels.format_hazard_event(worst.event)} changes over follow-up: its hazard ratio is "
            f"multiplied by {worst.ratio:.2f}."
        ),
    )


def _test_periods(posterior: Posterior, data: FollowUp, exposure: str, hazard_index: int) -> list[dict]:
    """Let the exposure's effect on one hazard differ by period, and return tests of the last against the first."""
    design, hazard = posterior.design, posterior.design.hazards[hazard_index]
    terms = design_matrix.parse_formula(hazard.spec.covariates, design.columns)
    term = next((min(factors) for factors, uses in terms.items() if uses == {exposure}), exposure)
    term = quote_column(term) if term == exposure else term
    if hazard.spec.by_period:
        changes: dict = {"by_period": f"{hazard.spec.by_period} + {term}"}
    else:
        _, event_times = hazard.find_events(data)
        changes = {"by_period": term, "periods": [float(f"{np.median(event_times):.2g}")]}
    if getattr(hazard.spec, "by_class", None):  # a coefficient cannot differ both by class and by period
        changes["by_class"] = None
    spec = design.spec.map_hazard_specs(
        lambda name, each: each.replace(**changes) if (name, each.role) == (hazard.name, hazard.role) else each
    )
    expanded = fit_expanded_model(posterior, data, spec)

    settings = ", ".join(f"{name}={value!r}" for name, value in changes.items())
    hazard_suffix = f" of {hazard.name!r}" if hazard.name else ""
    remedy = results.append_prior_warning(design.spec, f"Set {settings} in the {hazard.role} part{hazard_suffix}.")
    if not design.spec.has_time_varying_terms and isinstance(hazard.spec, KnotOptions):
        remedy = results.suggest_time_varying_terms(design.spec, exposure)
    expanded_hazard = expanded.design.hazards[hazard_index]
    first, *_, last = _get_coefficients_by_period(expanded.design, expanded_hazard)
    rows = []
    for column in np.flatnonzero(first != last):
        name = expanded.design.names[column]
        contrast = np.zeros(len(expanded.parameter_vector))
        contrast[[first[column], last[column]]] = -1, 1
        if exposure in expanded.design.source_columns[name]:
            label = f"{name} after {expanded_hazard.covariates.periods[-1]:g}"
            rows.append({"term": label, "event": hazard.event} | expanded.test_contrast(contrast) | {"advice": remedy})
    return rows


def check_interactions(posterior: Posterior, exposure: str) -> CheckResult:
    """Check whether a recurrence's effect on death depends on the frailty, or on the exposure."""
    design, spec = posterior.design, posterior.design.spec
    data = sample_subjects(posterior.data, MAX_SUBJECT_COUNT)

    def test_added_terms(build_spec: Callable[[], Spec], remedy: str) -> list[dict]:
        expanded = fit_expanded_model(posterior, data, build_spec())
        names = expanded.design.parameters
        return [
            {"term": str(names[index])} | expanded.test_parameter(index) | {"advice": remedy}
            for index in expanded.added_indices
        ]

    tests, tested_modifiers = {}, []
    labels = DisplayLabels.from_data(data)
    is_model_one = all(each.association == "shared" and each.terms for each in spec.terminal.values())
    if spec.frailty != "none" and is_model_one and len(spec.recurrent) == 1:
        build_model_two = partial(spec.with_terminal, association="interaction")
        tests["Model II"] = partial(test_added_terms, build_model_two, "Fit association='interaction'.")
        tested_modifiers.append("the frailty")
    product_terms = [each for each in design.mediators if each.column != NO_COLUMN]
    if not any(exposure in design.source_columns[design.names[each.column]] for each in product_terms):
        for name, causes in _list_interaction_candidates(spec).items():
            term = f"{name}:{quote_event_type(exposure)}"
            remedy = f"Add {term} to {results.describe_mediator(spec, causes)}."
            tests[term] = partial(test_added_terms, partial(_add_mediator_term, spec, term, causes), remedy)
            tested_modifiers.append("the exposure")
    return _run_expansion_tests(
        "interactions",
        tests,
        "Hazard ratio of the added term",
        f"There is no evidence that the effect of {labels.recurrences} on {labels.death} depends on "
        f"{' or on '.join(dict.fromkeys(tested_modifiers))}.",
        lambda worst: (
            f"The data favour an interaction that the model lacks ({format_term(worst.term, labels)}; "
            f"{format_p_value(worst.p)}), so the intervals may be too narrow."
        ),
    )


def _list_interaction_candidates(spec: Spec) -> dict[str, list[str]]:
    """Map each mediator term without a covariate to the causes that have it. One window represents each aftermath."""
    causes: dict[str, list[str]] = {}
    for cause, hazard_spec in spec.terminal.items():
        for term in hazard_spec.terms:
            if isinstance(term, history.HistoryTerm) and not term.multiplier:
                causes.setdefault(term.name, []).append(cause)
            elif isinstance(term, LearnedCurve) and term.kind == AFTERMATH and term.knots and not term.multiplier:
                causes.setdefault(_format_recent_term(term.knots[len(term.knots) // 2], term.source), []).append(cause)
    return causes


def _format_recent_term(window: float, source: str | None) -> str:
    return format_call("recent", [f"{window:g}", *([quote_event_type(source)] if source else [])])


def check_trend(posterior: Posterior) -> CheckResult:
    """Add the trend and count terms at the posterior mode, and test each as if it were the only added term."""
    labels = DisplayLabels.from_data(posterior.data)

    def describe_misfit(worst: pd.Series) -> str:
        return (
            f"The hazard of {labels.format_hazard_event(worst.event)} changes with {worst.term} "
            f"({format_p_value(worst.p)}), which the model does not allow. It attributes that to the frailty, so the "
            "NDE and NIE may be biased."
        )

    data = sample_subjects(posterior.data, MAX_SUBJECT_COUNT)
    if not any(choose_count_knots(data, name) for name in posterior.design.spec.recurrent):
        reason = "No subject has a second recurrence, so the baseline is itself the trend."
        return make_skipped_result(TREND_CHECK, reason)
    tests = {"a trend": partial(_test_trend, posterior, data)}
    pass_message = (
        f"The {labels.recurrences} show no time trend, and no dependence on their count, that the model lacks."
    )
    return _run_expansion_tests(
        TREND_CHECK, tests, "Hazard ratio, the last level against the first", pass_message, describe_misfit
    )


def _test_trend(posterior: Posterior, data: FollowUp) -> list[dict]:
    """Return a row of test results for the trend term and the count term of each recurrent hazard."""
    spec = posterior.design.spec
    time_knots = thin_knots(choose_time_knots(data), _TREND_KNOT_COUNT)

    def add_knots(name: str, hazard_spec: HazardSpec) -> HazardSpec:
        if isinstance(hazard_spec, Recurrent):
            knots = choose_recurrence_knots(hazard_spec, time_knots, choose_count_knots(data, name))
            hazard_spec = hazard_spec.replace(**knots)
        return hazard_spec.replace(exposure_knots=()) if isinstance(hazard_spec, KnotOptions) else hazard_spec

    expanded = fit_expanded_model(posterior, data, spec.map_hazard_specs(add_knots).replace(time_varying=True))
    rows = []
    added = expanded.design.find_parameter_indices(*GROUPS)
    for hazard in expanded.design.recurrent:
        for curve, _, parameters in hazard.time_varying.step_terms:
            contrast = np.zeros(len(expanded.parameter_vector))
            contrast[parameters] = curve.basis[-1] - curve.basis[0]
            term = "the time since entry" if curve.group == TREND else "the number of earlier events"
            row = {"term": term, "event": hazard.event, "advice": results.suggest_time_varying_terms(spec)}
            rows.append(row | expanded.test_contrast(contrast) | {"p": expanded.test_jointly(parameters, added)})
    return rows
