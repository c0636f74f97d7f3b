"""Mediator formulas, such as `count + aftermath`: their parsing, and their learned curves.

`aftermath` is the log hazard ratio by time since the last recurrence. Its basis is nested windows, so a coefficient is
the step down at one window's end, and the curve is 0 after the last. The prior is a random walk in log time.

`bend` is the count's departure from a straight line. A coefficient is the change in slope after that many recurrences.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import pairwise

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_unknown_name
from gapmed_bayes.model.cuts import format_distinct_labels
from gapmed_bayes.model.formulas.formula_parser import split_outside_brackets
from gapmed_bayes.model.terms.history import AT_LEAST, KINDS, PAST_KNOT, SINCE_LAST, HistoryTerm

AFTERMATH, BEND = "aftermath", "bend"
GROUPS = (f"{BEND}_coef", f"{AFTERMATH}_coef")

# Prior SDs of the step at the end of the first window, which must allow a large jump, and of a step per tripling.
_FIRST_STEP_SD, _STEP_SD = 1.5, 0.6
# Prior SD of the change in slope after one recurrence. Later changes act on more recurrences, so they are smaller.
_BEND_SD, _BEND_DECAY = 0.25, 0.7

DEFAULT_MEDIATOR = "count + bend(count) + aftermath"
IN_EPISODE = "in_episode"
_TERM_NAMES = (*KINDS, BEND, AFTERMATH)
_NUMBER_PATTERN = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


@dataclass(frozen=True)
class LearnedCurve:
    """A learned curve in a mediator.

    `knots` are the windows' ends, or the counts at which the slope changes. Without knots, the curve is 0.
    """

    kind: str
    knots: tuple[float, ...]
    source: str | None
    multiplier: str | None

    @property
    def name(self) -> str:
        """The curve as it is written in a mediator formula."""
        knots = [str(knot).removesuffix(".0") for knot in self.knots]
        source = [] if self.source is None else [quote_event_type(self.source)]
        arguments = [format_call("count", source), *knots] if self.kind == BEND else [*knots, *source]
        return format_call(self.kind, arguments)

    def build_basis_terms(self) -> list[HistoryTerm]:
        """Return the curve's basis: one history term for each knot."""
        kind, preposition = (PAST_KNOT, "after") if self.kind == BEND else (KINDS["recent"], "within")
        prefix = "" if self.source is None else f"{self.source}, "
        labels = format_distinct_labels(self.knots, 3)
        return [
            HistoryTerm(f"{prefix}{preposition} {label}", kind, knot, self.source, self.multiplier, self.kind, sd)
            for knot, label, sd in zip(self.knots, labels, self._compute_prior_sds(), strict=True)
        ]

    def _compute_prior_sds(self) -> list[float]:
        """Return the SD of the smoothing prior at each knot."""
        if self.kind == BEND:
            return [_BEND_SD / knot**_BEND_DECAY for knot in self.knots]
        triplings = [math.log(end / start, 3) for start, end in pairwise(self.knots)]
        return [_FIRST_STEP_SD, *(_STEP_SD * math.sqrt(width) for width in triplings)][: len(self.knots)]


def expand_curves(mediator: Iterable[HistoryTerm | LearnedCurve]) -> list[HistoryTerm]:
    """Return a mediator's terms, with each learned curve replaced by its basis."""
    return [
        term for item in mediator for term in (item.build_basis_terms() if isinstance(item, LearnedCurve) else [item])
    ]


def format_call(name: str, arguments: list[str]) -> str:
    """Return `name(arguments)`, or `name` alone if there are no arguments."""
    return f"{name}({', '.join(arguments)})" if arguments else name


def quote_event_type(source: str) -> str:
    """Return an event type's name for a mediator formula: in backticks unless it is an identifier."""
    return source if source.isidentifier() else f"`{source}`"


def parse_mediator(mediator: str | None) -> tuple[HistoryTerm | LearnedCurve, ...]:
    """Return the distinct terms and learned curves of a mediator formula."""
    if mediator is None:
        return ()
    enforce_limit("characters in a formula", len(mediator))
    summands = split_outside_brackets(mediator, "+")
    parsed = tuple(dict.fromkeys(term for text in summands for term in _parse_product(text)))
    enforce_limit("mediator terms", len(parsed))
    terms = [term for term in parsed if isinstance(term, HistoryTerm)]
    for term in terms:
        has_any_term = any((other.code, other.constant, other.source) == (AT_LEAST, 1, term.source) for other in terms)
        if term.code == SINCE_LAST and not has_any_term:
            raise ModelError(
                "since_last is 0 before the first recurrence, so it requires any. Write 'any + since_last'."
            )
    curves = [(term.kind, term.source, term.multiplier) for term in parsed if isinstance(term, LearnedCurve)]
    if len(set(curves)) < len(curves):
        raise ModelError(f"The mediator {mediator!r} has the same curve twice. Remove one of them.")
    return parsed


def format_mediator(terms: Iterable[HistoryTerm | LearnedCurve]) -> str:
    """Return the mediator formula of `terms`. This is the inverse of `parse_mediator`."""
    return " + ".join(term.name if term.multiplier is None else f"{term.name}:{term.multiplier}" for term in terms)


def expand_event_types(mediator: str, types: Iterable[str]) -> str:
    """Return a mediator of `count`, `any` and `aftermath` terms, repeated for each named event type."""

    def apply_event_type(name: str) -> str:
        return re.sub(
            r"\b(count|any|aftermath)\b", lambda match: format_call(match[0], [quote_event_type(name)]), mediator
        )

    return " + ".join(apply_event_type(name) if name else mediator for name in types)


def _parse_product(text: str) -> list[HistoryTerm] | list[LearnedCurve]:
    """Parse one summand of a mediator formula: a history term or curve, and any factors that multiply it."""
    if len(split_outside_brackets(text, "*")) > 1:
        raise ModelError(f"A mediator does not support '*'; got {text!r}. Use ':', as in 'count + count:trt'.")
    factors = split_outside_brackets(text, ":")
    term_text = next((factor for factor in factors if factor.partition("(")[0].strip() in _TERM_NAMES), None)
    if term_text is None:
        raise ModelError(format_unknown_name("mediator term", factors[0].partition("(")[0], _TERM_NAMES))
    factors.remove(term_text)
    if "" in factors:
        raise ModelError(f"The mediator term {text!r} has an empty factor. Write a product as 'count:trt'.")
    multiplier = ":".join(factors) or None
    name, arguments = _parse_call(term_text)
    if name == BEND or (name in KINDS and KINDS[name].wraps_count):
        inner_name, type_arguments = _parse_call(arguments.pop(0)) if arguments else ("", [])
        if inner_name != "count":
            raise ModelError(f"The argument of {name} must be count, as in '{name}(count)'; got {term_text!r}.")
        arguments += type_arguments
    if name in (BEND, AFTERMATH):
        return [_parse_curve(term_text, name, arguments, multiplier)]
    kind = KINDS[name]
    constant = 1.0
    if kind.constant_name:
        constant = _parse_constant(term_text, kind.constant_name, arguments.pop(0) if arguments else "")
    source = _parse_event_type(term_text, arguments)
    if name != "steps":
        return [HistoryTerm(term_text, kind, constant, source, multiplier)]
    enforce_limit("mediator terms", constant)
    counts = range(1, math.ceil(constant) + 1)
    type_arguments = [quote_event_type(source)] if source else []
    return [
        HistoryTerm(format_call("at_least", [str(k), *type_arguments]), KINDS["at_least"], float(k), source, multiplier)
        for k in counts
    ]


def _parse_call(term_text: str) -> tuple[str, list[str]]:
    match = re.fullmatch(r"(\w+)\s*(?:\((.*)\))?", term_text)
    if match is None:
        raise ModelError(f"The mediator term {term_text!r} cannot be parsed. Use the form 'count' or 'recent(30)'.")
    name, argument_text = match.groups(default="")
    return name, split_outside_brackets(argument_text, ",") if argument_text.strip() else []


def _parse_curve(term_text: str, kind: str, arguments: list[str], multiplier: str | None) -> LearnedCurve:
    knots = []
    while arguments and re.fullmatch(_NUMBER_PATTERN, arguments[0]):
        knots.append(_parse_constant(term_text, "knot", arguments.pop(0)))
    enforce_limit("mediator terms", len(knots))
    if any(later <= earlier for earlier, later in pairwise(knots)):
        raise ModelError(f"The knots of {term_text!r} must increase.")
    return LearnedCurve(kind, tuple(knots), _parse_event_type(term_text, arguments), multiplier)


def _parse_event_type(term_text: str, arguments: list[str]) -> str | None:
    if len(arguments) > 1:
        raise ModelError(f"The mediator term {term_text!r} has too many arguments. At most one may be an event type.")
    return arguments[0].strip("`'\"") if arguments else None


def _parse_constant(term_text: str, meaning: str, text: str) -> float:
    if not re.fullmatch(_NUMBER_PATTERN, text) or not 1e-12 < float(text) < 1e15:
        raise ModelError(
            f"The first argument of the mediator term {term_text!r}, its {meaning}, must be a positive number."
        )
    return float(text)
