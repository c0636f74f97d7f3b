"""Phrases for the interactions and transformations in a model's formulas."""

import re

from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.labels import DisplayLabels, join_items
from gapmed_bayes.model.term_labels import find_coded_levels, format_term, format_threshold
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.reporting.report.document import ReportContext

# A function of one column, with any further arguments, such as bs(age, df=3).
_CALL_PATTERN = re.compile(r"(?P<function>[\w.]+)\((?P<column>[\w.]+|`[^`]+`)(?:, .*)?\)")
_FUNCTION_PHRASES = {
    "C": "{} as a factor",
    "log": "the logarithm of {}",
    "bs": "a spline in {}",
    "cr": "a spline in {}",
}


def list_derived_terms(context: ReportContext, hazard: Hazard) -> list[str]:
    """Return a phrase for each term of the `hazard`'s formula that is an interaction or a function of a column."""
    labels, phrases = context.labels, []
    for variables in sorted((_list_variables(context, column) for column in hazard.covariates.columns), key=len):
        first, *others = (_describe_variable(variable, labels) for variable in variables)
        if others:
            phrases.append(f"the interaction of {first} with {join_items(others)}")
        elif format_threshold(variables[0], labels):
            phrases.append(f"an indicator of {first}")
        elif not _is_column(variables[0], labels):
            phrases.append(first)
    return list(dict.fromkeys(phrases))


def describe_coefficient_conditions(context: ReportContext) -> dict[str, str]:
    """Return a suffix such as ", given age < 60" for each coefficient whose term is part of an interaction.

    The keys are parameter names. Such a coefficient holds only where the interaction's other variables are 0.
    """
    design, labels, suffixes = context.design, context.labels, {}
    for hazard in design.hazards:
        # Each parameter's variables, by its index. A history term has a prefix, since a column may share its name.
        terms: dict[int, list[str]] = {}
        conditions: dict[str, str] = {}
        for column in hazard.covariates.columns:
            indices = design.coefficients[hazard.covariates.set_index, column]
            terms |= dict.fromkeys(indices.ravel().tolist(), _list_variables(context, column))
        for mediator in hazard.mediators:
            if not mediator.term.is_centred:
                history = f"history {mediator.source} {mediator.term.code} {mediator.term.constant}"
                history_name = mediator.term.name.partition(":")[0]
                conditions[history] = f"{format_term(f'mediator_coef[{history_name}]', labels)} = 0"
                multipliers = [] if mediator.column == NO_COLUMN else _list_variables(context, mediator.column)
                terms[mediator.parameter] = [history, *multipliers]
        for index, term in terms.items():
            others = [name for other in terms.values() if set(term) < set(other) for name in other if name not in term]
            phrases = dict.fromkeys(conditions.get(name) or _describe_zero(context, name) for name in others)
            if phrases:
                suffixes[str(design.parameters[index])] = f", given {join_items(list(phrases))}"
    return suffixes


def find_reference_levels(context: ReportContext) -> dict[str, str]:
    """Return the label of each factor's reference level, which is its only level without a coefficient, by column."""
    table, references = context.first_posterior.covariate_intervals.table, {}
    for column, coded_levels in find_coded_levels(context.design.names).items():
        levels = list_levels(table[column]) if column in table else []
        uncoded_levels = [level for level in levels if str(level) not in coded_levels]
        if len(uncoded_levels) == 1:
            references[column] = context.labels.format_group(column, *uncoded_levels)
    return references


def _list_variables(context: ReportContext, column: int) -> list[str]:
    """Return the variables whose product is the design column at the index `column`, in the order of its name."""
    name = context.design.names[column]
    encoding = next(each for each in context.design.encodings if name in each.names)
    return sorted(encoding.terms[encoding.names.index(name)], key=lambda variable: (name.find(variable), variable))


def _is_column(variable: str, labels: DisplayLabels) -> bool:
    return variable.strip("`").casefold() in map(str.casefold, labels.columns)


def _describe_variable(variable: str, labels: DisplayLabels) -> str:
    if _is_column(variable, labels):
        return labels.format_column(variable.strip("`"))
    call = _CALL_PATTERN.fullmatch(variable)
    if call and call["function"] in _FUNCTION_PHRASES:
        return _FUNCTION_PHRASES[call["function"]].format(labels.format_column(call["column"].strip("`")))
    return format_term(variable, labels)


def _describe_zero(context: ReportContext, variable: str) -> str:
    """Return the condition under which all the design columns of `variable` are 0."""
    labels, call = context.labels, _CALL_PATTERN.fullmatch(variable)
    is_wrapped = call is not None and call["function"] == "C"
    column = (call["column"] if call and is_wrapped else variable).strip("`")
    if is_wrapped or any(column in encoding.levels for encoding in context.design.encodings):
        return find_reference_levels(context).get(column, f"the reference level of {labels.format_column(column)}")
    if _is_column(variable, labels):
        return labels.format_group(column, 0)
    return format_threshold(variable, labels, negate=True) or f"{variable} = 0"
