"""Display labels for a model's terms and parameters."""

import re
from collections.abc import Iterable

from gapmed_bayes.data.follow_up import RECURRENCE
from gapmed_bayes.model.labels import DisplayLabels, substitute_labels
from gapmed_bayes.model.terms import history, time_varying

# The label of each parameter group: a template with the fields recurrence, recurrences, recurrent_event and death.
_PARAMETER_LABELS = {
    "frailty_scale": "frailty scale",
    "frailty_shape": "frailty shape",
    "frailty_variance": "frailty variance",
    "multiplier_per_sd": "hazard ratio per SD of the frailty",
    "loading": "frailty loading on {death}",
    "delta1": "frailty coefficient (δ1) on {death}",
    "own_loading": "SD of the separate frailty of {death}",
    "count_loading": "frailty loading × number of {recurrences}",
    "delta2": "frailty coefficient (δ2) × number of {recurrences}",
    "site_sd": "SD between sites",
    "site_correlation": "correlation of site effects",
    "mediator_coef": "mediator coefficient",
    "bend_coef": "change of slope in the number of {recurrences}",
    "aftermath_coef": "transient effect of each {recurrence}",
    **time_varying.GROUPS,
    **{
        f"{role}_{suffix}": template.replace("{event}", event)
        for role, event in {
            "recurrent": "{recurrent_event}",
            "terminal": "{death}",
            "episode": "the end of an episode",
            "intercurrent": "an intercurrent event",
            "dropout": "dropout",
            "marker": "a marker",
        }.items()
        for suffix, template in {
            "rate": "baseline hazard of {event}",
            "level": "mean log baseline hazard of {event}",
            "step": "step in the log baseline hazard of {event}",
            "jump": "jump in the log baseline hazard of {event}",
            "coef": "covariate coefficient for {event}",
            "loading": "frailty loading on {event}",
            "delta": "frailty coefficient (δ) on {event}",
        }.items()
    },
    "marker_effect_coef": "effect of a marker",
    "marker_sd": "residual SD of a marker",
    "marker_subject_sd": "between-subject SD of a marker",
    "marker_autocorrelation": "autocorrelation of a marker",
    time_varying.MARKER_TREND: "time trend in a marker",
    time_varying.MARKER_EXPOSURE_BY_TIME: "exposure-by-time interaction for a marker",
    time_varying.INTERCURRENT_HISTORY: "effect of {recurrences} on another process",
    "intercurrent_effect_coef": "effect of an intercurrent event",
}
_HISTORY_TERM_LABELS = {name: kind.label for name, kind in history.KINDS.items() if kind.label}
# A factor's column, as formulaic names it: stage[T.B], or C(stage)[T.B].
_LEVEL_PATTERN = re.compile(r"(?:C\((?P<wrapped>[^,()]+)\)|(?P<bare>[^()\[\]]+))\[(?:T\.)?(?P<level>.*)\]")
_WINDOW_PATTERN = re.compile(r"recent\((?P<length>[\d.e+-]+)(?:, (?P<source>.+))?\)")
_TYPED_TERM_PATTERN = re.compile(r"(?P<term>count|any|since_last)\((?P<source>.+)\)")
_THRESHOLD_PATTERN = re.compile(r"I\((?P<column>[\w.]+|`[^`]+`) ?(?P<operator>[<>]=?) ?(?P<value>-?[\d.]+)\)")
# The symbols of a comparison and of its negation.
_INEQUALITY_SYMBOLS = {">=": ("≥", "<"), ">": (">", "≤"), "<=": ("≤", ">"), "<": ("<", "≥")}
# Commas and colons are separators only outside brackets.
_OUTSIDE_BRACKETS = r"(?![^(]*\))(?![^\[]*\])"


def format_parameter(name: str, labels: DisplayLabels) -> str:
    """Return a parameter's display name, such as "covariate coefficient for death: age" for terminal_coef[age]."""
    group_label = _format_token(name.partition("[")[0], labels, may_be_column=False)
    return ": ".join(filter(None, [group_label, format_parameter_index(name, labels)]))


def format_parameter_index(name: str, labels: DisplayLabels) -> str:
    """Return the display name of the part of a parameter's `name` in brackets, or "" if it has none."""
    group, _, index = name.removesuffix("]").partition("[")
    return index and format_term(name if group.endswith("_coef") else index, labels)


def format_term(name: str, labels: DisplayLabels) -> str:
    """Return a term's display name, such as "number of admissions × treatment: exercise" for count:trt.

    Unrecognized tokens are left unchanged.
    """
    is_history = name.startswith("mediator_coef[")
    if coefficient := re.fullmatch(r"\w+_coef\[(.*)\](: .*)?", name):
        name = coefficient.expand(r"\1\2")
    separators, text = {", ": ", ", ": ": ": ", ":": " × "}, ""
    for token in re.split(rf"(, |: |:){_OUTSIDE_BRACKETS}", name):
        # The data may have a column called "count" or "rate". In a mediator's term, a column follows the colon.
        is_history = is_history and token != ":"
        text += separators.get(token) or _format_token(token, labels, may_be_column=not is_history)
    return text


def format_threshold(variable: str, labels: DisplayLabels, *, negate: bool = False) -> str | None:
    """Return "age ≥ 60" for the `variable` I(age >= 60), or "age < 60" with `negate`, or None for another form."""
    if not (regex_match := _THRESHOLD_PATTERN.fullmatch(variable)):
        return None
    symbol, negated_symbol = _INEQUALITY_SYMBOLS[regex_match["operator"]]
    column = labels.format_column(regex_match["column"].strip("`"))
    return f"{column} {negated_symbol if negate else symbol} {regex_match['value']}"


def find_coded_levels(names: Iterable[str]) -> dict[str, set[str]]:
    """Return the levels that have a coefficient, for each factor in the terms `names`."""
    levels: dict[str, set[str]] = {}
    for name in names:
        for token in re.split(rf"(?:, |:){_OUTSIDE_BRACKETS}", name):
            if regex_match := _LEVEL_PATTERN.fullmatch(token):
                levels.setdefault(_get_factor_column(regex_match), set()).add(regex_match["level"])
    return levels


def _get_factor_column(level_match: re.Match) -> str:
    return (level_match["wrapped"] or level_match["bare"]).strip("`")


def _format_token(name: str, labels: DisplayLabels, may_be_column: bool) -> str:
    """Return the display name of one token of a term: a column, a parameter group, a history term or a level."""
    nouns = {"recurrence": labels.recurrence, "recurrences": labels.recurrences, "death": labels.death}
    nouns["recurrent_event"] = labels.format_hazard_event(RECURRENCE)
    column = name.strip("`")
    if may_be_column and column in labels.columns:
        is_indicator = set(labels.data_labels.levels.get(column, ())) == {"0", "1"}
        return labels.format_group(column, 1) if is_indicator else labels.format_column(column)
    if template := _PARAMETER_LABELS.get(name) or _HISTORY_TERM_LABELS.get(name):
        return template.format(**nouns)
    if regex_match := _TYPED_TERM_PATTERN.fullmatch(name):
        term_label = _HISTORY_TERM_LABELS[regex_match["term"]].format(**nouns)
        return f"{term_label} ({labels.format_event(regex_match['source'])})"
    if regex_match := _WINDOW_PATTERN.fullmatch(name):
        source = labels.format_event(regex_match["source"]) if regex_match["source"] else labels.recurrence
        return f"within {labels.format_duration(float(regex_match['length']))} of {source}"
    if threshold := format_threshold(name, labels):
        return threshold
    if regex_match := _LEVEL_PATTERN.fullmatch(name):
        return labels.format_group(_get_factor_column(regex_match), regex_match["level"])
    return substitute_labels(name, labels) if labels.format_event(name) == name else labels.format_event(name)
