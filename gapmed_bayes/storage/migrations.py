"""Migration of saved fits to the current format.

The formulas of a format 1 fit are rewritten to keep the meaning that they had in release 0.1.0.
"""

import ast
import copy
import re
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, FitWarning, ModelError, format_truncated_list
from gapmed_bayes.data.covariates import Covariates
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.model.design import STORED_BASIS, STORED_COLUMN, Design, stack_columns
from gapmed_bayes.model.design_builder import make_design
from gapmed_bayes.model.formulas import design_matrix, expressions
from gapmed_bayes.model.formulas.formula_parser import Term, Variable, parse_terms, validate_term_operators
from gapmed_bayes.model.parameters import Parameter
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.mediator_formula import quote_event_type

MAX_SHARED_STATE_COLUMNS = 6
_OLD_LOADING_PRIOR = Prior("Normal", mu=0, sigma=1)
# Release 0.1.0 evaluated these functions of a boolean expression in half precision.
_HALF_PRECISION = {"exp": (ast.Pow(), 2.71875), "log1p": (ast.Mult(), 0.693359375)}
# The note of each adjustment in formats before 4.
_ADJUSTMENT_NOTES = {
    "index_event": r"index events (?P<timing>.*?) dropped",
    "ties": r"recurrences (?P<timing>.*) \((recurrence_first|separate|terminal_only)\)",
    "deaths_at_end": r"terminal events at the last time(?P<timing>)",
}
# The columns that each trial randomised, keyed by a substring of its description.
_RANDOMISED_COLUMNS = {
    "HF-ACTION": ("trt", "trt_ab"),
    "FFCD 2000-05": ("treatment",),
    "prednisone in liver cirrhosis": ("treat",),
}


def add_format_3_entries(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with the entries that format 3 added.

    Earlier formats had no labels, offsets or custom model, and recorded the rule for ties only in their notes.
    """
    notes = " ".join(metadata["data"]["notes"])
    ties = next((rule for rule in ("recurrence_first", "separate", "terminal_only") if rule in notes), None)
    return metadata | {"data": metadata["data"] | {"ties": ties}, "labels": {}, "offsets": None, "own": None}


def add_format_4_entries(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with the adjustments and randomised columns, which earlier formats recorded only as text."""
    data = metadata["data"]
    adjustments = {}
    for note, count in data["notes"].items():
        for option, pattern in _ADJUSTMENT_NOTES.items():
            if match := re.match(pattern, note):
                adjustments[option] = (count, match["timing"])
    description = data.get("about") or ""
    randomised = [name for trial, names in _RANDOMISED_COLUMNS.items() if trial in description for name in names]
    return metadata | {"data": data | {"adjustments": adjustments, "randomised_columns": randomised}}


def add_format_5_entries(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with no markers and no intercurrent events, which earlier formats could not hold."""
    return metadata | {"markers": [], "intercurrent": []}


def add_format_6_entries(metadata: dict[str, Any]) -> dict[str, Any]:
    """Return `metadata` with no imputed columns, since earlier releases did not impute."""
    return metadata | {"imputed": []}


class UnrecoverableDesignError(Exception):
    """The values of a fit's design columns cannot be reproduced from its formulas."""


def migrate_format_1(
    metadata: dict[str, Any], datasets: Sequence[FollowUp], center: np.ndarray
) -> tuple[dict[str, Any], list[FollowUp], np.ndarray]:
    """Return `metadata` in format 2 (without fingerprints), the data sets with any new columns, and the centres."""
    # Which of the transforms that shared a state fitted it was nondeterministic. The stored means identify it.
    for source_index in range(MAX_SHARED_STATE_COLUMNS):
        migrated = copy.deepcopy(metadata)
        tables = [data.covariates.select_columns(metadata["model_columns"]).table for data in datasets]
        try:
            changes = _rewrite_formulas(migrated["spec"], tables, source_index)
            _rewrite_formulas(migrated["asked"], tables, source_index)
            design = make_design(Spec(**migrated["spec"]), tables[0])
            new_center = _add_doubled_centers(design, center, str(metadata["parameters"]))
            _validate_column_means(design, tables[0], new_center)
            _rename_parameters(migrated, design)
            break
        except (DataError, ModelError) as error:
            reason = str(error)
    else:
        raise UnrecoverableDesignError(reason)
    _set_legacy_loading_priors(migrated, design)
    for original, rewritten in changes.items():
        message = (
            f"Release 0.1.0 read {original!r} as {rewritten!r}, and this fit keeps that meaning. Refit to change it."
        )
        warnings.warn(message, FitWarning, stacklevel=5)
    migrated["model_columns"] = list(tables[0])
    pairs = zip(datasets, tables, strict=True)
    return migrated, [_add_stored_columns(data, metadata["model_columns"], table) for data, table in pairs], new_center


def _add_stored_columns(data: FollowUp, columns: list[str], table: pd.DataFrame) -> FollowUp:
    """Return `data` with the stored columns of `table`, which has a row for each interval of these `columns`."""
    stored = table[[name for name in table if name.startswith(STORED_COLUMN)]]
    intervals = data.covariates.select_columns(data.covariates.columns)
    rows = data.covariates.select_columns(columns).find_rows(intervals.subject, np.nextafter(intervals.start, np.inf))
    intervals = replace(intervals, table=intervals.table.join(stored.iloc[rows].reset_index(drop=True)))
    return replace(data, covariates=Covariates.from_intervals(intervals, data.covariates.has_start_times))


def _rewrite_formulas(spec: dict[str, Any], tables: Sequence[pd.DataFrame], source_index: int) -> dict[str, str]:
    """Rewrite the formulas of `spec` in place, and return each changed one's new text. `tables` may gain columns."""
    changes = {}
    for hazard_spec in (*spec["recurrent"].values(), *spec["terminal"].values()):
        texts = {
            option: hazard_spec[option] for option in ("formula", "by_class", "by_period") if hazard_spec.get(option)
        }
        rewriter = _LegacyFormulaRewriter(list(texts.values()), tables, source_index)
        for option, text in texts.items():
            hazard_spec[option] = changes[text] = rewriter.rewrite_formula(text)
        if text := hazard_spec.get("mediator"):
            hazard_spec["mediator"] = changes[text] = _rewrite_mediator(text, tables, source_index)
    return {old: new for old, new in changes.items() if old != new}


def _rewrite_mediator(text: str, tables: Sequence[pd.DataFrame], source_index: int) -> str:
    """Return the mediator formula with each multiplier rewritten to keep its meaning in release 0.1.0."""
    terms = list(mediator_formula.parse_mediator(text))
    for index, term in enumerate(terms):
        if term.multiplier is None:
            continue
        rewriter = _LegacyFormulaRewriter([term.multiplier], tables, source_index, is_multiplier=True)
        if (multiplier := rewriter.rewrite_formula(term.multiplier)) != term.multiplier:
            terms[index] = replace(term, multiplier=f"({multiplier})")
    return text if tuple(terms) == mediator_formula.parse_mediator(text) else mediator_formula.format_mediator(terms)


class _LegacyFormulaRewriter:
    """A rewriter that reproduces how release 0.1.0 evaluated a group of formulas that were encoded together."""

    def __init__(
        self, texts: list[str], tables: Sequence[pd.DataFrame], source_index: int, is_multiplier: bool = False
    ) -> None:
        self.tables, self.source_index, self.is_multiplier = tables, source_index, is_multiplier
        self.known_names = [*tables[0], *map(_make_alias, tables[0])]
        terms = [term for text in texts for term in parse_terms(text, self.known_names)]
        self.terms = {frozenset(term) for term in terms}
        variables = [variable for term in terms for variable in term]
        self.used_columns = {
            name for variable in variables for name in variable.columns.difference(_map_aliases(variable))
        }
        self.transforms = {ast.unparse(call): call for each in variables for call in _list_transforms(each.tree)}

    def rewrite_formula(self, text: str) -> str:
        """Return the rewritten formula, or `text` itself if its meaning is unchanged since release 0.1.0."""
        terms = parse_terms(text, self.known_names)
        original_terms = [":".join(_format_variable(variable.tree) for variable in term) for term in terms]
        rewritten_terms = [new for term in terms for new in self.rewrite_term(term)]
        if rewritten_terms == original_terms and not self.has_ignored_arithmetic(text):
            return text
        return " + ".join(rewritten_terms) or "1"

    def has_ignored_arithmetic(self, text: str) -> bool:
        try:
            validate_term_operators(text, self.known_names)
        except ModelError:
            return True
        return False

    def rewrite_term(self, term: Term) -> list[str]:
        """Return the terms that replace `term`. As in a design matrix, the first variable changes fastest."""
        choices = [self.rewrite_variable(variable, term) for variable in reversed(term)]
        products = [":".join(filter(None, reversed(chosen))) for chosen in product(*choices)]
        return list(filter(None, products))

    def rewrite_variable(self, variable: Variable, term: Term) -> list[str]:
        """Return what replaces `variable`: its new text, the levels that had a column, or "" if constant."""
        match variable.tree:
            case ast.Call(ast.Name("bs" | "poly")) as call:
                if (source := self.find_source_call(call, [call], variable)) is not call:
                    return self.store_basis(call, source)
        tree = self.rewrite_scalings(variable)
        # In one expression, `a.b` shadowed a column a_b that no other term used.
        shadowed = {name: column for name, column in _map_aliases(variable).items() if name not in self.used_columns}
        tree = self.rewrite_expression(tree, shadowed)
        value = _evaluate_expression(tree, self.tables[0])
        if not isinstance(value, pd.Categorical):
            return [_format_variable(tree)]
        if len(value.categories) == 1:
            return [""]
        drops_first = len(term) == 1 or frozenset(term) - {variable} in self.terms
        levels = value.categories.tolist()[int(drops_first) :]
        # A level that starts with __ had no column, and of I50 and I50.0 only the later had one.
        visible = [level for level in levels if not str(level).startswith("__")]
        kept = {str(level).removesuffix(".0"): level for level in visible}
        if len(kept) == len(levels):
            return [_format_variable(tree)]
        # A mediator counted that column once for each of the levels.
        counts = Counter(str(level).removesuffix(".0") for level in visible) if self.is_multiplier else Counter()
        conditions = {label: f"{_format_variable(tree)} == {level!r}" for label, level in kept.items()}
        return [f"I(2 * I({text}))" if counts[key] > 1 else f"I({text})" for key, text in conditions.items()]

    def rewrite_expression(self, node: Any, shadowed: dict[str, str]) -> ast.expr:
        """Rewrite an expression tree bottom-up. `shadowed` maps column names to the columns that shadowed them."""
        match node:
            case ast.Name(name):
                return ast.Name(shadowed.get(name, name))
            case ast.UnaryOp():
                node.operand = self.rewrite_expression(node.operand, shadowed)
                if _is_boolean_expression(node.operand):  # - meant "not"
                    return ast.Compare(node.operand, [ast.Eq()], [ast.Constant(0)])
            case ast.BinOp():
                node.left = self.rewrite_expression(node.left, shadowed)
                node.right = self.rewrite_expression(node.right, shadowed)
                are_boolean = _is_boolean_expression(node.left) and _is_boolean_expression(node.right)
                if isinstance(node.op, ast.Add) and are_boolean:  # + meant "or"
                    return ast.Compare(node, [ast.Gt()], [ast.Constant(0)])
            case ast.Compare():
                node.left = self.rewrite_expression(node.left, shadowed)
                node.comparators = [self.rewrite_expression(node.comparators[0], shadowed)]
                return self.rewrite_comparison(node)
            case ast.Call(ast.Name(function)):
                node.args[0] = self.rewrite_expression(node.args[0], shadowed)
                if function in _HALF_PRECISION and _is_boolean_expression(node.args[0]):
                    operator, number = _HALF_PRECISION[function]
                    return _make_call("I", ast.BinOp(ast.Constant(number), operator, node.args[0]))
        return node

    def rewrite_comparison(self, node: ast.Compare) -> ast.expr:
        """Rewrite a comparison to give its result in release 0.1.0.

        An absent level was equal to no value. The log or root of a negative number was neither equal nor ordered.
        """
        is_not_equal = isinstance(node.ops[0], ast.NotEq)
        match node.comparators[0]:
            case ast.Constant(level) if self.is_level_absent(node.left, level):
                return ast.Compare(node.left, [ast.Eq() if is_not_equal else ast.NotEq()], [node.left])
        result: ast.expr = node
        for subnode in () if is_not_equal else list(ast.walk(node)):
            match subnode:
                case ast.Call(ast.Name("log" | "log2" | "log10" | "sqrt"), [number]) if self.has_negatives(number):
                    subnode.args = [_make_call("abs", number)]
                    result = ast.BinOp(result, ast.Mult(), ast.Compare(number, [ast.GtE()], [ast.Constant(0)]))
        return result

    def is_level_absent(self, node: ast.expr, level: object) -> bool:
        value = _evaluate_expression(node, self.tables[0])
        return level not in value.categories.tolist() if isinstance(value, pd.Categorical) else isinstance(level, str)

    def has_negatives(self, node: ast.expr) -> bool:
        return any(np.any(np.asarray(_evaluate_expression(node, table), float) < 0) for table in self.tables)

    def rewrite_scalings(self, variable: Variable) -> ast.expr:
        """Return the variable's expression with each `center` and `scale` call that used another state inlined."""
        tree = copy.deepcopy(variable.tree)
        calls = _list_transforms(tree)
        for call, source in [(call, self.find_source_call(call, calls, variable)) for call in calls]:
            if source is None:
                _inline_scaling(call, *self.store_scalings(call))
            elif source is not call:
                _inline_scaling(call, *map(ast.Constant, _fit_scaling(source, self.tables[0])))
        return tree

    def find_source_call(self, call: ast.Call, calls: list[ast.Call], variable: Variable) -> ast.Call | None:
        """Return the call that fitted the state of `call` on the first data set, or None if each set has its own."""
        # All but the last of equal calls, and any on a column whose alias was in use, were fitted on every table.
        last_equal = [each for each in calls if ast.unparse(each) == ast.unparse(call)][-1]
        if last_equal is not call or (self.used_columns & _map_aliases(variable).keys() and _has_alias(call)):
            first, *others = (table.filter(variable.columns) for table in self.tables)
            return call if all(other.equals(first) for other in others) else None
        same_key_calls = [each for each in self.transforms.values() if _get_state_key(each) == _get_state_key(call)]
        source_call = same_key_calls[self.source_index % len(same_key_calls)]
        return call if ast.unparse(source_call) == ast.unparse(call) else source_call

    def store_basis(self, call: ast.Call, source: ast.Call | None) -> list[str]:
        """Add the fitted columns of a `poly` or `bs` to each table, and return their quoted names."""
        for table in self.tables:
            state: expressions.TransformState = {}
            if source is not None:
                _evaluate_expression(source, self.tables[0], state)
                state[ast.unparse(call)] = state[ast.unparse(source)]
            basis = pd.DataFrame(_evaluate_expression(call, table, state))
            names = [f"{STORED_BASIS}{index} of {ast.unparse(call)})" for index in range(1, basis.shape[1] + 1)]
            table[names] = basis.to_numpy(float)
        return [quote_event_type(name) for name in names]

    def store_scalings(self, call: ast.Call) -> list[ast.expr]:
        """Add each data set's own centre and scale for a call to its table, and return those columns."""
        names = [f"{STORED_COLUMN}{part} in {ast.unparse(call)})" for part in ("centre", "scale")]
        for table in self.tables:
            table[names] = _fit_scaling(call, table)
        return [ast.Name(name) for name in names]


def _list_transforms(tree: ast.expr) -> list[ast.Call]:
    """Return the calls that fit a state to the data, in the order in which release 0.1.0 visited them."""
    calls = [node for node in ast.walk(tree) if isinstance(node, ast.Call)]
    return [call for call in calls if ast.unparse(call.func) in ("bs", "center", "poly", "scale")]


def _has_alias(call: ast.Call) -> bool:
    return not all(column.isidentifier() for column in expressions.list_columns(call))


def _get_state_key(call: ast.Call) -> str:
    """Return the key under which release 0.1.0 stored a call's state. `p.q` and `p q` had the same alias."""
    call = copy.deepcopy(call)
    for node in ast.walk(call):
        if isinstance(node, ast.Name) and not node.id.isidentifier():
            node.id = f"`{_make_alias(node.id)}`"
    return ast.unparse(call)


def _fit_scaling(call: ast.Call, table: pd.DataFrame) -> list[float]:
    """Return the centre and the divisor that a `center` or `scale` call applies to its argument in `table`."""
    argument = _evaluate_expression(call.args[0], table)
    result = _evaluate_expression(call, table)
    if ast.unparse(call.func) not in ("center", "scale") or result is None:
        raise ModelError(f"The term {_format_variable(call)!r} had a basis that its formula does not give.")
    divisor = np.std(argument) / np.std(result)
    return [float(np.mean(argument) - divisor * np.mean(result)), float(divisor)]


def _inline_scaling(call: ast.Call, center: ast.expr, scale: ast.expr) -> None:
    """Change the call in place to I((x - center) / scale)."""
    scaled = ast.BinOp(ast.BinOp(call.args[0], ast.Sub(), center), ast.Div(), scale)
    call.func = ast.Name("I")
    call.args = [scaled]
    call.keywords = []


def _evaluate_expression(node: ast.expr, table: pd.DataFrame, state: expressions.TransformState | None = None) -> Any:
    """Return the value of `node` in `table`, or None on failure. Building the design later reports the error."""
    columns = {name: _get_column_values(table[name]) for name in expressions.list_columns(node) if name in table}
    try:
        with np.errstate(all="ignore"):
            return expressions.evaluate_expression(node, columns, {} if state is None else state)
    except ValueError, TypeError, ArithmeticError, KeyError:
        return None


def _get_column_values(column: pd.Series) -> Any:
    if is_numeric(column):
        return column.to_numpy(float)
    return expressions.to_categorical(column, design_matrix.list_levels(column))


def _make_alias(column: str) -> str:
    """Return the identifier that release 0.1.0 used for a column: a_b for `a.b`."""
    return re.sub(r"\W|^(?=\d)", "_", column)


def _map_aliases(variable: Variable) -> dict[str, str]:
    """Return a mapping from alias to column, for the variable's columns whose names are not identifiers."""
    return {_make_alias(column): column for column in sorted(variable.columns) if not column.isidentifier()}


def _is_boolean_expression(node: ast.expr) -> bool:
    match node:
        case ast.Compare() | ast.Constant(bool()):
            return True
        case ast.Call(ast.Name("I" | "abs"), [argument]):
            return _is_boolean_expression(argument)
        case ast.BinOp(left, ast.Mult(), right):
            return _is_boolean_expression(left) and _is_boolean_expression(right)
    return False


def _make_call(function: str, argument: ast.expr) -> ast.Call:
    return ast.Call(ast.Name(function), [argument], [])


def _format_variable(tree: ast.expr) -> str:
    """Return a variable's expression tree as formula text."""
    tree = copy.deepcopy(tree)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = quote_event_type(node.id)
    return ast.unparse(tree if isinstance(tree, ast.Name | ast.Call) else _make_call("I", tree))


def _add_doubled_centers(design: Design, center: np.ndarray, stored_names: str) -> np.ndarray:
    """Return the stored centres for a design in which a column that a mediator counted twice is now I(2 * column)."""
    singles = [name if name in stored_names else re.sub(r"^I\(2 \* (I\(.*\))\)$", r"\1", name) for name in design.names]
    indices, stored = pd.factorize(np.array(singles))
    if len(center) != len(stored):
        raise ModelError(f"The saved design has {len(center)} columns, but its formulas now give {len(stored)}.")
    return center[indices] * np.where(np.array(singles) == np.array(design.names), 1, 2)


def _validate_column_means(design: Design, table: pd.DataFrame, center: np.ndarray) -> None:
    """Raise a `ModelError` if the design's column means differ from `center`, the only record of its fitted values."""
    matrix = stack_columns(design.encodings, design.names, table)
    differs = np.abs(matrix.mean(axis=0) - center) > 1e-9 * np.abs(matrix).mean(axis=0)
    if any(source.by_class for source in design.spec.list_cumulative_sources()):  # their columns were left uncentred
        differs &= center != 0
    if differs.any():
        raise ModelError(
            f"The terms {format_truncated_list(np.array(design.names)[differs])} differ from their saved means."
        )


def _rename_parameters(metadata: dict[str, Any], design: Design) -> None:
    """Rename the parameters and priors in `metadata` to match `design`. A rewritten term keeps its index."""
    stored = [Parameter(*name) for name in metadata["parameters"]]
    if [name.group for name in stored] != [name.group for name in design.parameters]:
        raise ModelError("The saved parameter groups differ from those that its formulas now give.")
    renamed = {old: new for old, new in zip(stored, design.parameters, strict=True) if old != new}
    if reordered := [old for old in renamed if old in design.parameters]:
        raise ModelError(f"The parameters {format_truncated_list(reordered)} were saved in a different order.")
    for key in ("parameters", "prior_names"):
        metadata[key] = [list(renamed.get(Parameter(*name), name)) for name in metadata[key]]
    keys = {str(old): str(new) for old, new in renamed.items()}
    for spec in (metadata["spec"], metadata["asked"]):
        spec["priors"] = {keys.get(key, key): prior for key, prior in spec["priors"].items()}


def _set_legacy_loading_priors(metadata: dict[str, Any], design: Design) -> None:
    """Set the loadings' default prior of release 0.1.0 explicitly in both specifications.

    The default has changed. An explicit prior also applies to the refits that are compared with this fit.
    """
    for group in ("loading", "recurrent_loading"):
        if len(design.find_parameter_indices(group)):
            for spec in (metadata["spec"], metadata["asked"]):
                spec["priors"].setdefault(group, _OLD_LOADING_PRIOR.model_dump())
