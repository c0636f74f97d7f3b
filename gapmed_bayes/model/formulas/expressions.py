"""Validation and evaluation of one factor of a formula, such as `age` or `log(age / 10)`.

Python parses an expression but never runs it. `evaluate_expression` traverses the syntax tree, and supports only the
operators and transforms that are listed here.
"""

import ast
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from formulaic import transforms
from scipy.interpolate import BSpline

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_unknown_name

# The state that each transform call estimated from the training data, such as a mean or knots, by the call's text.
TransformState = dict[str, dict]


def _evaluate_spline(x: np.ndarray, *options: Any, _state: dict, **keyword_options: Any) -> Any:
    """Return B-splines that are extrapolated linearly past the fitted range, where their polynomials would diverge."""
    if np.ndim(x) != 1:
        raise ValueError("a spline takes one column")
    clipped = np.clip(x, _state["lower_bound"], _state["upper_bound"]) if _state else x
    basis = transforms.basis_spline(clipped, *options, _state=_state, **keyword_options)
    if np.any(clipped != x):
        knots = _state["knots"]
        size = max(basis) + 1
        slopes = BSpline(knots, np.eye(size), len(knots) - size - 1)(clipped, nu=1)
        for index in basis:
            basis[index] = basis[index] + slopes[:, index] * (x - clipped)
    return basis


_ARITHMETIC_OPERATORS = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.Pow: np.power,
}
_ORDERING_OPERATORS = {ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal}
_STATELESS_TRANSFORMS = {name: getattr(np, name) for name in ("abs", "exp", "log", "log10", "log1p", "log2", "sqrt")}
_STATEFUL_TRANSFORMS: dict[str, Callable] = {
    "bs": _evaluate_spline,
    "center": transforms.center,
    "poly": transforms.poly,
    "scale": transforms.scale,
}
_TRANSFORM_OPTIONS = {
    "bs": ("df", "knots", "degree", "include_intercept", "lower_bound", "upper_bound"),
    "poly": ("degree", "raw"),
    "scale": ("center", "scale", "ddof"),
}
TRANSFORMS = tuple(sorted(["C", "I", *_STATELESS_TRANSFORMS, *_STATEFUL_TRANSFORMS]))


class UnsupportedSyntaxError(Exception):
    """An expression contains syntax that formulas do not support."""


def list_columns(node: ast.expr) -> list[str]:
    """Return the columns in an expression. Raise an error if `evaluate_expression` does not support all of it."""
    match node:
        case ast.Name(name):
            return [name]
        case ast.Constant(int() | float()):
            return []
        case ast.UnaryOp(ast.USub(), operand):
            return list_columns(operand)
        case ast.BinOp(left, operator, right) if type(operator) in _ARITHMETIC_OPERATORS:
            return list_columns(left) + list_columns(right)
        case ast.Compare(left, [ast.Eq() | ast.NotEq()], [ast.Constant(str())]):
            return list_columns(left)
        case ast.Compare(left, [operator], [right]) if type(operator) in (ast.Eq, ast.NotEq, *_ORDERING_OPERATORS):
            return list_columns(left) + list_columns(right)
        case ast.Call():
            _validate_transform(node)
            return list_columns(node.args[0])
    raise UnsupportedSyntaxError


def _validate_transform(call: ast.Call) -> None:
    function = ast.unparse(call.func)
    if function not in TRANSFORMS:
        raise ModelError(format_unknown_name("transform", function, TRANSFORMS))
    for option, value in _parse_options(call).items():
        if option in ("df", "degree"):
            enforce_limit("design columns", value)


def _parse_options(call: ast.Call) -> dict[str, Any]:
    """Return a transform's arguments after the first, by name. Each must be a number, True or False."""
    option_names = _TRANSFORM_OPTIONS.get(ast.unparse(call.func), ())
    has_unknown_keyword = any(keyword.arg not in option_names for keyword in call.keywords)
    if has_unknown_keyword or not 1 <= len(call.args) <= 1 + len(option_names):
        raise UnsupportedSyntaxError
    option_nodes = dict(zip(option_names, call.args[1:], strict=False))
    option_nodes |= {str(keyword.arg): keyword.value for keyword in call.keywords}
    for node in option_nodes.values():
        match node:
            case ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant(int() | float())):
                continue
        raise UnsupportedSyntaxError
    return {name: ast.literal_eval(node) for name, node in option_nodes.items()}


def evaluate_expression(node: ast.expr, columns: Mapping[str, Any], state: TransformState) -> Any:
    """Return an expression's value: numbers, a `Categorical` or a basis.

    A transform sets its entry of `state` at first use, and reuses it afterwards.
    """

    def evaluate_child(child: ast.expr) -> Any:
        return evaluate_expression(child, columns, state)

    match node:
        case ast.Name(name):
            return columns[name]
        case ast.Constant(str(level)):
            return level
        case ast.Constant(int(number) | float(number)):
            return np.float64(number)
        case ast.UnaryOp(_, operand):
            return -_to_floats(evaluate_child(operand))
        case ast.BinOp(left, operator, right):
            return _apply_arithmetic(evaluate_child(left), operator, evaluate_child(right))
        case ast.Compare(left, [operator], [right]) if type(operator) in _ORDERING_OPERATORS:
            compare = _ORDERING_OPERATORS[type(operator)]
            return compare(_to_floats(evaluate_child(left)), _to_floats(evaluate_child(right)))
        case ast.Compare(left, [operator], [right]):
            equal = _compare_equal(evaluate_child(left), evaluate_child(right))
            return equal if isinstance(operator, ast.Eq) else ~equal
        case ast.Call(ast.Name("I"), [argument]):
            return evaluate_child(argument)
        case ast.Call(ast.Name("C"), [argument]):
            return _as_factor(evaluate_child(argument), state.setdefault(ast.unparse(node), {}))
        case ast.Call(ast.Name(function), [argument]) if function in _STATELESS_TRANSFORMS:
            return _STATELESS_TRANSFORMS[function](_to_floats(evaluate_child(argument)))
        case ast.Call(ast.Name(function), [argument, *_]):
            call_state = state.setdefault(ast.unparse(node), {})
            transform = _STATEFUL_TRANSFORMS[function]
            return transform(_to_floats(evaluate_child(argument)), _state=call_state, **_parse_options(node))
    raise UnsupportedSyntaxError


def to_categorical(values: Any, levels: list) -> pd.Categorical:
    """Return `values` as a factor with the fitted `levels`.

    Raise a `ModelError` for any other value, which would otherwise be coded as the reference level.
    """
    indices, distinct = pd.factorize(values, use_na_sentinel=False)
    codes = pd.Index(levels, dtype=object).get_indexer(distinct.astype(object))
    if (codes < 0).any():
        raise ModelError(format_unknown_name("level", distinct[codes < 0].tolist()[0], levels))
    return pd.Categorical.from_codes(codes[indices], levels)


def _as_factor(values: Any, call_state: dict) -> pd.Categorical:
    if "levels" not in call_state:
        call_state["levels"] = pd.Categorical(values).categories.tolist()
    return to_categorical(values, call_state["levels"])


def _to_floats(values: Any) -> Any:
    """Convert `values` to floats, so that booleans can be summed and integers do not overflow."""
    if isinstance(values, dict):  # a spline's basis
        return values
    if isinstance(values, pd.Categorical) and values.categories.dtype.kind not in "iufb":
        raise ValueError("it applies arithmetic to text. Compare text with a level, as in I(sex == 'F')")
    numbers = np.asarray(values, float)
    if np.isnan(numbers).any():  # a comparison would read these as false
        raise FloatingPointError
    return numbers


def _apply_arithmetic(left: Any, operator: ast.operator, right: Any) -> np.ndarray:
    if isinstance(operator, ast.Mult) and np.asarray(left).dtype == np.asarray(right).dtype == bool:
        return left & right  # a product of conditions is a condition, so C() names its levels False and True
    return _ARITHMETIC_OPERATORS[type(operator)](_to_floats(left), _to_floats(right))


def _compare_equal(left: Any, right: Any) -> np.ndarray:
    if isinstance(left, pd.Categorical) and np.ndim(right) == 0:
        if right not in left.categories.tolist():
            raise ModelError(format_unknown_name("level", np.asarray(right).item(), left.categories.tolist()))
        return left == right
    if isinstance(right, str):
        raise ValueError(f"it compares numbers with the text {right!r}")
    if isinstance(left, pd.Categorical) and isinstance(right, pd.Categorical):
        return np.asarray(left) == np.asarray(right)
    return _to_floats(left) == _to_floats(right)
