"""The result of a check, the capture of errors in checks and refits, and the advice that a failed check gives."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.formulas.formula_parser import quote_column
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.resolved_model import resolve_cuts
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.mediator_formula import AFTERMATH, BEND, LearnedCurve

# Each statistical check's false positive rate. The predictive checks are well below it, so that all the checks
# together give a false positive in about 5% of correctly specified fits.
FALSE_POSITIVE_RATE = 0.01

# The errors that stop one check or refit, and not the others. Any other error propagates.
_CAPTURED_ERRORS = (ValueError, ArithmeticError, LookupError, MemoryError)
# Those that mean that a check does not apply to the model or the data. It is then skipped, without a warning.
VALIDATION_ERRORS = (DataError, ModelError)

# Matches the ids in an error about the data. A check or a refit that could not run quotes its error.
_SUBJECT_IDS_PATTERN = re.compile(r"\b(for|within) subjects .*?(?=\.(?: |$))")

# A "note" is not a misfit: the data are weakly informative on some point, which a paper should report.
Verdict = Literal["pass", "fail", "note", "skipped"]

TREND_CHECK = "trend in recurrences"
_TREND_RELATED_CHECKS = ("predicted counts", "predicted gap times", "residuals", "interactions")

# A cause comes before its symptoms: the data, then the misfit that can impair sampling, then the computation, then
# the checks with a specific remedy. The predictive checks, whose remedies are tentative, come last.
_CHECK_PRIORITY = (
    "weights",
    "overlap",
    "spike after a recurrence",
    "deaths after a recurrence",
    TREND_CHECK,
    "events in every level",
    "modes",
    "sampling",
    "integral",
    "other windows",
    "influence",
    "proportional hazards",
    "interactions",
    "total effect",
    "residuals",
)


@dataclass(frozen=True, eq=False)
class PlotSpec:
    """The specification of a check's plot.

    `points` has the columns x and y, and may have low and high (a band, or intervals), panel and group. If column x is
    text, each point has its own row. The fields `x` and `y` are the axis labels. `reference` is a value of y to mark.
    In the style "qq", x is the normal quantile of the residual y. `log` means that y is a ratio, and `scale` that y is
    an effect on that scale.
    """

    points: pd.DataFrame
    x: str
    y: str
    style: Literal["lines", "dots", "qq"] = "lines"
    reference: float | None = None
    band: str = "95% interval"
    log: bool = False
    scale: str | None = None


def make_dot_plot(labels: Iterable[str], values: Iterable, axis_label: str, reference: float = 0) -> PlotSpec:
    """Return a plot with a row for each of `labels`, and a line at `reference`."""
    return PlotSpec(pd.DataFrame({"x": labels, "y": values}), "", axis_label, "dots", reference)


@dataclass(frozen=True, eq=False)
class CheckResult:
    """The result of one check. `advice` is one remedy. The ids in `subjects` are left out of the report."""

    name: str
    verdict: Verdict
    observation: str
    table: pd.DataFrame
    picture: PlotSpec | None = None
    advice: str = ""
    subjects: tuple = ()
    crashed: bool = False
    label: str = ""  # replaces a name that mentions death, if the terminal event is another

    @property
    def title(self) -> str:
        """The name to display."""
        return self.label or self.name

    @property
    def failed(self) -> bool:
        return self.verdict == "fail"

    @property
    def details(self) -> str:
        """The observation, followed by the ids of its subjects."""
        ids = f" By id: {format_truncated_list(self.subjects)}." if self.subjects else ""
        return self.observation + ids

    @property
    def sentence(self) -> str:
        return f"{self.details} {self.advice}".strip()


def make_result(
    name: str,
    passed: object,
    pass_message: str,
    failure_message: str,
    advice: str,
    table: pd.DataFrame,
    plot_spec: PlotSpec,
    failure_verdict: Verdict = "fail",
) -> CheckResult:
    """Return a pass with `pass_message` if `passed`, or else `failure_verdict` with `failure_message` and `advice`."""
    if passed:
        return CheckResult(name, "pass", pass_message, table, plot_spec)
    return CheckResult(name, failure_verdict, failure_message, table, plot_spec, advice)


def label_results(results: Iterable[CheckResult], data: FollowUp) -> list[CheckResult]:
    """Return `results` with titles that use the label of the terminal event of `data`."""
    labels = DisplayLabels.from_data(data)
    titles = {
        "deaths after a recurrence": f"{labels.deaths} after a recurrence",
        "other windows": "other windows after a recurrence",
        "predicted early deaths": f"predicted early {labels.deaths}",
        "predicted survival": f"predicted {labels.survival}",
        "prior predicted survival": f"prior predicted {labels.survival}",
    }
    return [replace(result, label=titles.get(result.name, "")) for result in results]


def format_p_value(p: float) -> str:
    """Format `p` as "p = 0.23", "p = 0.004" or "p < 0.001"."""
    if p > 0.99:
        return "p > 0.99"
    return "p < 0.001" if p < 0.001 else f"p = {p:.{3 if p < 0.01 else 2}f}"


def make_skipped_result(name: str, reason: str, *, crashed: bool = False) -> CheckResult:
    return CheckResult(name, "skipped", reason, pd.DataFrame(), crashed=crashed)


def call_capturing_error[T](
    function: Callable[..., T], *arguments: object, errors: tuple[type[Exception], ...] = _CAPTURED_ERRORS
) -> T | str:
    """Return `function(*arguments)`, or the error's message if it raises one of `errors`."""
    try:
        return function(*arguments)
    except errors as error:
        return str(error)


def run_check(name: str, check: Callable[..., CheckResult], *arguments: object) -> CheckResult:
    """Return `check(*arguments)`, or a crashed result that quotes its error."""
    result = call_capturing_error(check, *arguments)
    return make_skipped_result(name, f"It could not run: {result}", crashed=True) if isinstance(result, str) else result


def select_worst_result(results: Sequence[CheckResult]) -> CheckResult:
    """Return the first result with the worst verdict. For equal verdicts, a crash takes precedence."""
    worst_first = ("fail", "skipped", "note", "pass")
    return min(results, key=lambda result: (worst_first.index(result.verdict), not result.crashed))


def list_failures[F: CheckResult](results: Iterable[F]) -> list[F]:
    """Return the failed checks, sorted by `_CHECK_PRIORITY`."""
    ranks = {name: rank for rank, name in enumerate(_CHECK_PRIORITY)}
    failed = [result for result in results if result.failed]
    return sorted(failed, key=lambda result: ranks.get(result.name, len(ranks)))


def redirect_to_trend(results: Sequence[CheckResult]) -> list[CheckResult]:
    """Return `results`. If the trend check failed, the failures that a missing trend can cause get its remedy."""
    trend = next((result for result in results if result.name == TREND_CHECK and result.failed), None)
    return [
        replace(result, advice=trend.advice)
        if trend and result.failed and result.name in _TREND_RELATED_CHECKS
        else result
        for result in results
    ]


def get_next_step(results: Iterable[CheckResult]) -> str | None:
    """Return the advice of the highest-priority failure, or None. Fixing that one often fixes the others."""
    return next((result.advice for result in list_failures(results)), None)


def format_warnings(results: Iterable[CheckResult], anonymous: bool = False) -> list[str]:
    """Return a line for each failure, one for the next step, and one for each check that crashed.

    With `anonymous`, a failure's line omits its list of subject ids.
    """
    results = list(results)
    failed = list_failures(results)
    lines = [
        f"Failed check, {result.title}: {result.observation if anonymous else result.details}" for result in failed
    ]
    return [*lines, *([f"Next step: {get_next_step(failed)}"] if failed else []), *describe_crashes(results)]


def remove_subject_ids(text: str) -> str:
    return _SUBJECT_IDS_PATTERN.sub(r"\1 some subjects", text)


def describe_crashes(results: Iterable[CheckResult]) -> list[str]:
    """Return a line for each check that crashed, without subject ids."""
    crashed = [result for result in results if result.crashed]
    return [f"Unchecked, {result.title}: {remove_subject_ids(result.observation)}" for result in crashed]


def has_association(spec: Spec, *associations: str) -> bool:
    return any(hazard_spec.association in associations for hazard_spec in spec.terminal.values())


def has_curve(spec: Spec, kind: str, source: int | None = None) -> bool:
    """Return whether every terminal hazard has a `kind` curve for event type `source` (all types if None)."""
    missing_types = {name for types in _list_types_without_curve(spec, kind).values() for name in types}
    return not missing_types if source is None else list(spec.recurrent)[source] not in missing_types


def _list_types_without_curve(spec: Spec, kind: str) -> dict[str, list[str]]:
    """Return the event types with no `kind` curve, by cause. A curve's product with a covariate does not count."""
    missing_types = {}
    for cause, hazard_spec in spec.terminal.items():
        sources = {
            spec.find_source_index(term)
            for term in spec.resolve_mediator_terms(hazard_spec)
            if isinstance(term, LearnedCurve) and term.kind == kind and term.multiplier is None
        }
        missing_types[cause] = [name for source, name in enumerate(spec.recurrent) if source not in sources]
    return missing_types


def _suggest_curve(spec: Spec, kind: str, term_text: str) -> str:
    """Return the advice to add `term_text`, a curve of this `kind`, for the event types that lack it.

    A mediator cannot contain a curve twice, so the advice names only causes that lack the same event types.
    """
    missing_types = _list_types_without_curve(spec, kind)
    types = next(filter(None, missing_types.values()))
    causes = [cause for cause in missing_types if missing_types[cause] == types]
    return f"Add {mediator_formula.expand_event_types(term_text, types)} to {describe_mediator(spec, causes)}"


def describe_mediator(spec: Spec, causes: list[str]) -> str:
    """Return the phrase for the mediator of `causes`. It names them unless they are all the causes."""
    return "the mediator" + ("" if len(causes) == len(spec.terminal) else f" of {' and of '.join(map(repr, causes))}")


def suggest_aftermath(spec: Spec) -> str:
    addition = _suggest_curve(spec, AFTERMATH, AFTERMATH)
    return f"{addition}, a term for the transient change in the hazard after a recurrence."


def suggest_bend(spec: Spec) -> str:
    addition = _suggest_curve(spec, BEND, f"{BEND}(count)")
    return f"{addition}, a nonlinear term, so that the highest counts do not determine the slope."


def append_prior_warning(spec: Spec, remedy: str) -> str:
    """Return `remedy`, with a reminder to drop the priors of removed parameters if `spec` has custom priors.

    Use it for a remedy that can remove parameters, since a prior on a nonexistent parameter is an error.
    """
    return f"{remedy} Drop any prior on a parameter that this removes." if spec.priors else remedy


def suggest_time_varying_terms(spec: Spec, exposure: str | None = None) -> str:
    """Return the advice to add time-varying terms, for a hazard or an effect of `exposure` that changes over time."""
    exposure_argument = f", exposure={exposure!r}" if exposure and exposure != spec.exposure else ""
    return (
        f"Fit time_varying=True{exposure_argument}, "
        "so that the hazards and the exposure's effects can change over follow-up."
    )


def suggest_finer_trend(spec: Spec, data: FollowUp) -> str:
    """Return the remedy for a misfit of the recurrence rate over time. `spec` must have explicit knots."""
    if not spec.has_time_varying_terms:
        return suggest_time_varying_terms(spec)
    if not any(hazard_spec.clock_restarts for hazard_spec in spec.recurrent.values()):
        return suggest_finer_baseline(spec, data, "recurrent")
    remedy = "Specify more trend_knots and exposure_knots in the recurrent part, at the times of the misfit."
    return append_prior_warning(spec, remedy)


def suggest_adjustment(design: Design, data: FollowUp, hazards: Iterable[Hazard], column: str) -> str:
    """Return the advice to add `column` to the `hazards` that lack it as a covariate or strata, or "" if none does."""
    labels = DisplayLabels.from_data(data)
    unadjusted = [each for each in hazards if column not in (*design.list_source_columns(each), each.spec.strata)]
    events = [each.name or labels.format_event(each.event) for each in unadjusted]
    return f"Put {quote_column(column)} in the formula for {' and for '.join(map(repr, events))}." if events else ""


def choose_total_effect_remedy(design: Design, data: FollowUp, exposure: str) -> str:
    """Return the remedy for a total effect that disagrees with the model-free estimate."""
    spec = design.spec
    if remedy := suggest_adjustment(design, data, design.terminal, exposure):
        return remedy
    if not spec.has_time_varying_terms:
        return suggest_time_varying_terms(spec)
    return append_prior_warning(spec, "Specify more exposure_knots in the terminal part, with one at that time.")


def suggest_more_windows(spec: Spec) -> str:
    """Return the advice to add an aftermath curve, or more windows if the model already has one."""
    if not has_curve(spec, AFTERMATH):
        return suggest_aftermath(spec)
    remedy = "Specify more windows in the term aftermath(...), near the time of the misfit."
    return append_prior_warning(spec, remedy)


def suggest_finer_baseline(spec: Spec, data: FollowUp, role: str) -> str:
    """Return the advice to add baseline pieces to the hazards with this `role`. `spec` must have explicit cuts.

    If the event times are too coarse for more pieces, the advice is to report the misfit.
    """

    def count_pieces(candidate: Spec) -> list[int]:
        hazard_specs = [each for _, each in candidate.hazard_specs if each.role == role]
        return [len(each.get_class_cuts(k)) + 1 for each in hazard_specs for k in range(getattr(each, "classes", 1))]

    suggested_count = 2 * max(count_pieces(spec)) + 2
    finer_spec = spec.map_hazard_specs(
        lambda _, hazard_spec: hazard_spec.replace(cuts=suggested_count) if hazard_spec.role == role else hazard_spec
    )
    if sum(count_pieces(resolve_cuts(finer_spec, data))) <= sum(count_pieces(spec)):
        return f"Report this misfit beside the effects: the times allow no finer {role} baseline."
    return append_prior_warning(spec, f"Give the {role} part a finer baseline: cuts={suggested_count}.")


def suggest_flexible_frailty(spec: Spec, data: FollowUp) -> str:
    """Return the advice to model the heterogeneity between subjects more flexibly."""
    if has_association(spec, "correlated") or spec.frailty == "mixture":
        return suggest_more_classes(spec, data)
    return f"Fit frailty={'normal' if spec.frailty == 'none' else 'mixture'!r}."


def suggest_more_classes(spec: Spec, data: FollowUp) -> str:
    """Return the advice to add gap classes, or to refine the baseline if no recurrence would fall in a new class."""
    hazard_specs = spec.recurrent.values()
    class_count = max(hazard_spec.classes for hazard_spec in hazard_specs)
    if all(np.bincount(data.select_recurrences(name).subject).max(initial=0) <= class_count for name in spec.recurrent):
        return suggest_finer_baseline(spec, data, "recurrent")
    changes = f"classes={class_count + 2}"
    if any(isinstance(hazard_spec.cuts, tuple) and len(hazard_spec.cuts) > 1 for hazard_spec in hazard_specs):
        changes += ", cuts=None"
    if any(len(hazard_spec.boundary) > 1 for hazard_spec in hazard_specs):
        changes += ", boundary=[]"
    return append_prior_warning(spec, f"Give the recurrent part more gap classes: {changes}.")


def suggest_simpler_frailty(spec: Spec) -> str:
    """Return the advice to simplify the frailty, priors or terms, for a posterior that is hard to compute."""
    if has_association(spec, "interaction", "correlated"):
        return append_prior_warning(spec, "Fit association='shared'.")
    if spec.frailty not in ("normal", "none"):
        return append_prior_warning(spec, "Fit frailty='normal'.")
    if spec.priors:
        return "Fit with the default priors, or with tighter ones."
    return "Remove the terms about which the data are least informative."
