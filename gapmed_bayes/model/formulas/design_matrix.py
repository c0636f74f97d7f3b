"""Formulas fixed on their training data, and the design columns that they produce for any table."""

import ast
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from formulaic import ModelSpec, SimpleFormula
from formulaic.parser import types

from gapmed_bayes.core.errors import DataError, ModelError, enforce_limit, format_truncated_list
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.model.formulas import expressions
from gapmed_bayes.model.formulas.formula_parser import Term, Variable, parse_terms, validate_term_operators


class VariableColumn(NamedTuple):
    """One column of a variable. `key` selects a factor's level or a basis column, and is None for a numeric one."""

    variable: Variable
    key: int | None
    name: str


@dataclass(frozen=True, eq=False)
class FormulaEncoding:
    """A formula fixed on its training data. Each design column is a product of `VariableColumn`s."""

    columns: list[str]  # column names in the user's table
    levels: dict[str, list]  # the levels of each non-numeric column
    factors: frozenset[str]  # the columns that are used as factors: those with `levels`, and x in C(x)
    state: expressions.TransformState
    products: tuple[tuple[VariableColumn, ...], ...]
    names: tuple[str, ...]
    terms: tuple[frozenset[str], ...]  # each design column's term
    source_columns: tuple[frozenset[str], ...]  # the user's columns that each design column depends on

    def build_matrix(self, table: pd.DataFrame) -> np.ndarray:
        """Return the uncentred design matrix of `table`."""
        variables = dict.fromkeys(factor.variable for factors in self.products for factor in factors)
        values = _evaluate_variables(variables, _convert_columns(table, self.columns, self.levels), self.state)
        return self._multiply_columns(values, len(table))

    def select_columns(self, indices: Sequence[int]) -> FormulaEncoding:
        """Return the encoding of only the design columns at `indices`."""
        by_column = ("products", "names", "terms", "source_columns")
        changes: dict[str, Any] = {field: tuple(getattr(self, field)[i] for i in indices) for field in by_column}
        return replace(self, **changes)

    def _multiply_columns(self, values: Mapping[Variable, Any], row_count: int) -> np.ndarray:
        """Return the design matrix from the variables' `values`. Raise a `DataError` if an entry is not finite."""
        matrix = np.ones((row_count, len(self.names)), order="F")
        with np.errstate(all="ignore"):
            for column, factors in zip(matrix.T, self.products, strict=True):
                for factor in factors:
                    column *= _select_column(values[factor.variable], factor.key)
        if not (finite := np.isfinite(matrix).all(axis=0)).all():
            raise _make_undefined_error(np.array(self.names)[~finite])
        return matrix


def list_levels(column: pd.Series) -> list:
    """Return the levels that occur: sorted, or in a categorical column's own order."""
    return pd.Categorical(column).remove_unused_categories().categories.tolist()


def parse_formula(formula: str, columns: Sequence[str]) -> dict[frozenset[str], frozenset[str]]:
    """Map each term's variables to the columns that it uses. Raise a `ModelError` if it would be misinterpreted."""
    terms = parse_terms(formula, columns)
    validate_term_operators(formula, columns)
    return {_get_term_key(term): _collect_source_columns(term) for term in terms}


def fit_encoding(formulas: Iterable[str], table: pd.DataFrame) -> FormulaEncoding:
    """Return the encoding of the union of `formulas`, fitted on `table`.

    The baseline hazard is the intercept, so factors drop their first level.
    """
    terms = {_get_term_key(term): term for formula in formulas for term in parse_terms(formula, list(table))}
    enforce_limit("design columns", len(terms))
    variables = {variable.label: variable for term in terms.values() for variable in term}
    used_columns = sorted(_collect_source_columns(variables.values()))
    levels = {name: list_levels(table[name]) for name in used_columns if not is_numeric(table[name])}
    state: expressions.TransformState = {}
    values = _evaluate_variables(variables.values(), _convert_columns(table, used_columns, levels), state)

    spec = _build_model_spec(terms.values(), values)
    products, keys = [], []
    for key, factors in _iterate_products(spec, variables, values):
        products.append(factors)
        keys.append(key)
        enforce_limit("design columns", len(products))
    encoding = FormulaEncoding(
        columns=used_columns,
        levels=levels,
        factors=frozenset([*levels, *list_declared_factors(variables.values())]),
        state=state,
        products=tuple(products),
        names=tuple(":".join(factor.name for factor in factors) for factors in products),
        terms=tuple(keys),
        source_columns=tuple(_collect_source_columns(terms[key]) for key in keys),
    )
    _validate_column_names(encoding, table)
    _validate_row_independence(encoding, table, encoding._multiply_columns(values, len(table)))
    return encoding


def _get_term_key(term: Term) -> frozenset[str]:
    return frozenset(variable.label for variable in term)


def _collect_source_columns(variables: Iterable[Variable]) -> frozenset[str]:
    return frozenset(column for variable in variables for column in variable.columns)


def list_declared_factors(variables: Iterable[Variable]) -> Iterator[str]:
    """Yield each column x that is written as C(x)."""
    for variable in variables:
        match variable.tree:
            case ast.Call(ast.Name("C"), [ast.Name(column)]):
                yield column


def _convert_columns(table: pd.DataFrame, names: list[str], levels: dict[str, list]) -> dict[str, Any]:
    """Return the named columns as factors or as numbers, whichever they were in the fit."""
    columns: dict[str, Any] = {}
    for name in names:
        column = table[name]
        if name in levels:
            try:
                columns[name] = expressions.to_categorical(column, levels[name])
            except ModelError as error:
                raise ModelError(f"Column {name!r}: {error}") from None
        elif not is_numeric(column):
            raise DataError(f"Column {name!r} must hold numbers, as it did in the fit; got dtype {column.dtype}.")
        elif column.dtype.kind in "iu":
            columns[name] = column.to_numpy()  # as floats, long codes could merge into one level
        else:
            columns[name] = column.to_numpy(float, na_value=np.nan)
    return columns


def _evaluate_variables(
    variables: Iterable[Variable], columns: dict[str, Any], state: expressions.TransformState
) -> dict[Variable, Any]:
    values = {}
    for variable in variables:
        try:
            with np.errstate(all="ignore"):
                values[variable] = expressions.evaluate_expression(variable.tree, columns, state)
        except FloatingPointError:
            raise _make_undefined_error([variable.label]) from None
        except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
            reason = re.sub(r"(?<![.?])$", ".", str(error))
            raise ModelError(f"The term {variable.label!r} cannot be applied to these data: {reason}") from None
    return values


def _make_undefined_error(names: Iterable[str]) -> DataError:
    return DataError(
        f"The terms {format_truncated_list(names)} are infinite or undefined for some subjects. Check their columns."
    )


def _build_model_spec(terms: Iterable[Term], values: Mapping[Variable, Any]) -> ModelSpec:
    """Return formulaic's `ModelSpec`, which determines the factors that drop a level.

    formulaic needs only each variable's kind, so it is given one dummy row.
    """
    row = {
        variable.label: pd.Categorical([0]) if _contains_intercept(value) else [0.0]
        for variable, value in values.items()
    }
    formula = [types.Term([types.Factor("1", eval_method="literal")])]
    formula += [types.Term(types.Factor(variable.label, eval_method="lookup") for variable in term) for term in terms]
    return ModelSpec(SimpleFormula(formula)).get_model_matrix(pd.DataFrame(row, index=[0])).model_spec


def _contains_intercept(value: Any) -> bool:
    """Return whether a variable's columns span the intercept: true of a factor, or a spline with its first column."""
    return isinstance(value, pd.Categorical) or (isinstance(value, dict) and 0 in value)


def _iterate_products(
    spec: ModelSpec, variables: Mapping[str, Variable], values: Mapping[Variable, Any]
) -> Iterator[tuple[frozenset[str], tuple[VariableColumn, ...]]]:
    """Yield each design column's term and variable columns. As in R, a term's first variable changes fastest."""
    for entry in spec.structure or ():
        if not entry.term.degree:  # the intercept
            continue
        key = frozenset(factor.expr for factor in entry.term.factors)
        for scoped in entry.scoped_terms:
            choices = []
            for factor in reversed(scoped.factors):
                variable = variables[factor.factor.expr]
                choices.append(_list_variable_columns(variable, values[variable], factor.reduced))
            enforce_limit("design columns", math.prod(map(len, choices)))
            for combination in product(*choices):
                yield key, combination[::-1]


def _list_variable_columns(variable: Variable, value: Any, drop_first: bool) -> list[VariableColumn]:
    if isinstance(value, pd.Categorical):
        if len(value.categories) < 2:
            raise DataError(f"The term {variable.label!r} is constant. Remove it from the model.")
        prefix = "T." if drop_first else ""
        labels = {code: prefix + label for code, label in enumerate(_format_level_labels(value.categories.tolist()))}
    elif isinstance(value, dict):
        labels = {key: str(key) for key in value}
    elif value.ndim == 2:
        metadata = getattr(value, "__formulaic_metadata__", None)  # poly numbers its columns by degree
        labels = dict(enumerate(metadata.column_names if metadata else map(str, range(value.shape[1]))))
    else:
        return [VariableColumn(variable, None, variable.label)]
    columns = [VariableColumn(variable, key, f"{variable.label}[{label}]") for key, label in labels.items()]
    return columns[1:] if drop_first else columns


def _format_level_labels(levels: list) -> list[str]:
    """Return the levels as strings. 2.0 is written as 2, unless two levels would then have the same label."""
    short = [str(level).removesuffix(".0") for level in levels]
    return short if len(set(short)) == len(levels) else [str(level) for level in levels]


def _select_column(value: Any, key: int | None) -> np.ndarray:
    if key is None:
        return value
    if isinstance(value, pd.Categorical):
        return value.codes == key
    return value[key] if isinstance(value, dict) else value[:, key]


def _validate_column_names(encoding: FormulaEncoding, table: pd.DataFrame) -> None:
    """Raise a `ModelError` if a design column's name is ambiguous: the hazards share design columns by name."""
    for name, source_columns in zip(encoding.names, encoding.source_columns, strict=True):
        if encoding.names.count(name) > 1 or (name in table and source_columns != {name}):
            raise ModelError(f"Two design columns would be named {name!r}. Rename a column or a level.")


def _validate_row_independence(encoding: FormulaEncoding, table: pd.DataFrame, matrix: np.ndarray) -> None:
    """Raise a `ModelError` if the first or last row's design depends on the other rows.

    Effects apply the formula to modified tables, so each row must be encoded independently.
    """
    for row in (0, len(table) - 1):
        single_row = encoding.build_matrix(table.iloc[[row]])[0]
        if not (is_close := np.isclose(single_row, matrix[row], rtol=1e-9, atol=1e-12)).all():
            names = format_truncated_list(np.array(encoding.names)[~is_close])
            raise ModelError(f"The terms {names} depend on other subjects' values. Make them columns of the data.")
