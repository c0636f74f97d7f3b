"""Parsing of covariate formulas into terms, with hints for syntax that is not supported."""

import ast
import keyword
import re
from collections.abc import Iterator, MutableMapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from formulaic import Formula, SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Token

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_unknown_name
from gapmed_bayes.data.value_parsing import find_column
from gapmed_bayes.model.formulas import expressions

_FACTOR_HINT = (
    "Write C(x). Its first level is the reference: to choose that, read the data with reference_levels={'x': LEVEL}."
)
_SPLINE_HINT = "Write a spline as bs(x, df=4)."
_FRAILTY_HINT = "Remove it: each subject of read_events(id=...) has a frailty. For groups of them, add (1 | site)."
_STRATA_HINT = "strata is an option of each hazard, as in Terminal('trt', strata='site')."
_CONDITION_HINT = "Write conditions as arithmetic: I((x > 1) * (x < 2)) for both, I((x < 1) + (x > 2) > 0) for either."
_POWER_HINT = "Write a power as I(x**2)."

# The keys are function names in lower case.
_HINTS_BY_FUNCTION = {
    **dict.fromkeys(("factor", "as.factor", "ordered", "as.ordered", "relevel", "class"), _FACTOR_HINT),
    **dict.fromkeys(("ns", "rcs", "pspline", "s", "cr", "spline"), _SPLINE_HINT),
    **dict.fromkeys(("cluster", "id", "frailty", "frailty.gamma", "frailty.gaussian"), _FRAILTY_HINT),
    **dict.fromkeys(("strata", "strat"), _STRATA_HINT),
    **dict.fromkeys(("ifelse", "if_else", "ifn", "cut"), _CONDITION_HINT),
    **dict.fromkeys(("tt", "timedep"), "For an effect that changes with time, use by_period='x', periods=[12]."),
    **dict.fromkeys(("surv", "terminal"), "Remove it: read_events names the times and the events."),
    **dict.fromkeys(("as.numeric", "as.integer"), "Make the column numeric in the data. I(x > 1) is already 0 or 1."),
    "interaction": "Write an interaction as a:b, or with its main effects as a * b.",
    "offset": "Add the column as a term, and give its coefficient Prior('Fixed', value=1).",
    "ln": "The natural logarithm is log(x).",
    "pow": _POWER_HINT,
}

# For text that cannot be parsed. The first pattern that matches gives the hint.
_HINTS_BY_PATTERN = {
    r"~": "It must list covariates only, as in 'trt + age'.",
    r"(^|[\s+*:(])\.($|[\s+*:)-])": "There is no . for all columns: list them.",
    r"\bknots\b": "Knots lie at quantiles. Set their number with df, as in bs(x, df=5).",
    r"\b1\s*\||\([^()<>=]*\|[^()<>=]*\)": "The only supported random effect is an intercept, as in 'trt + (1 | site)'.",
    r"\^|\*\*\s*\d*\.": _POWER_HINT,
    r"&|\)\s*\||[<>=].*\||\b(and|or|not)\b|!(?!=)|%in%|[<>]=?[^()<>]*[<>]": _CONDITION_HINT,
    r"\|": "It must list covariates only. For SAS's a|b, write a * b.",
    r"\b(TRUE|FALSE|T|F)\s*[,)]": "Write True and False.",
    r"\blog\([^()]*,": "For another base, write log2(x) or log10(x).",
    r"\bC\(.*,": _FACTOR_HINT,
    r"\w\s+\(": "Join terms with +, and write a transform with no space before its bracket.",
    r"[<>=]": "Write a comparison inside I(), as in I(age >= 60) or I(sex == 'F').",
    r"[*/]\s*\d|\b\d+\s*[*/]": "Write arithmetic inside I(), as in I(age / 10).",
    r"[\w)](\s+|\s*,\s*)\w": "Join terms with +.",
}

_MAX_PRODUCT_COUNT = 20_000  # products that formulaic may expand before it merges duplicates
_POWER_OPERATORS, _PRODUCT_OPERATORS = ("^", "**"), ("*", ":")
_SITE_PATTERN = re.compile(r"\(\s*1\s*\|\s*(?P<column>`[^`]+`|[\w. ]+?)\s*\)")
_ALIAS_PATTERN = re.compile(r"\b_column_([0-9a-f]+)_\b")


def validate_function_names(text: str) -> None:
    """Raise a `ModelError` with a hint if `text` calls a known R or SAS function."""
    outside_quotes = re.sub(r"""'[^']*'|"[^"]*\"""", "", text)
    for function in re.findall(r"(?<![\w.])([\w.]+)\s*\(", outside_quotes):
        if advice := _HINTS_BY_FUNCTION.get(function.lower()):
            raise ModelError(f"Formulas have no {function}(). {advice}")


def find_hint(text: str) -> str:
    """Return a sentence to append to the error message about `text`, or an empty string if no pattern matches."""
    return next((f" {advice}" for pattern, advice in _HINTS_BY_PATTERN.items() if re.search(pattern, text)), "")


@dataclass(frozen=True)
class Variable:
    """A column or an expression, which a term multiplies by others. `label` starts its design columns' names."""

    label: str
    tree: ast.expr = field(compare=False)
    columns: frozenset[str]


Term = tuple[Variable, ...]


class _Parser(DefaultFormulaParser):
    """A formula parser that treats x with and without backticks as one term."""

    def get_tokens_from_formula(self, formula: str, *, context: MutableMapping[str, Any]) -> Iterator[Token]:
        for token in super().get_tokens_from_formula(formula, context=context):
            if token.kind is Token.Kind.NAME and _is_identifier(name := _decode_alias(token.token)):
                token.token = name
            yield token


def split_outside_brackets(text: str, separator: str) -> list[str]:
    """Split `text` at each `separator` that is outside parentheses and backticks, and strip the substrings."""
    parts, depth = [""], 0
    for token in re.findall(r"`[^`]*`|.", text, flags=re.DOTALL):
        depth += (token == "(") - (token == ")")
        if token == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]


def quote_column(name: str) -> str:
    """Return a column's name for a formula: in backticks unless it is an identifier."""
    return name if _is_identifier(name) else f"`{name}`"


def split_site_term(formula: str) -> tuple[str, str | None]:
    """Return the formula without its `(1 | site)` term, and that term's column or None."""
    if "|" not in formula:
        return formula, None
    enforce_limit("characters in a formula", len(formula))
    summands = split_outside_brackets(formula, "+")
    sites = {summand: match["column"].strip("`") for summand in summands if (match := _SITE_PATTERN.fullmatch(summand))}
    if len(set(sites.values())) > 1:
        raise ModelError(f"{formula!r} has effects for more than one kind of site, which is not supported.")
    if not sites:
        return formula, None
    return " + ".join(summand for summand in summands if summand not in sites) or "1", sites.popitem()[1]


def parse_terms(formula: str, columns: Sequence[str]) -> list[Term]:
    """Return a formula's terms, with main effects first and without the intercept."""
    return list(_parse_terms_once(formula, tuple(columns)))


@lru_cache(maxsize=256)  # a fit and its checks read the same formula dozens of times
def _parse_terms_once(formula: str, columns: tuple[str, ...]) -> list[Term]:
    text = _encode_aliases(formula, columns)
    validate_function_names(text)
    try:
        if _count_products(_Parser().get_ast(text)) > _MAX_PRODUCT_COUNT:
            raise ModelError(f"The formula {formula!r} expands past the limit on design columns.")
        parsed = Formula(text, _parser=_Parser())
        if not isinstance(parsed, SimpleFormula):
            raise SyntaxError("it has more than one side")
    except ModelError:
        raise
    except Exception as error:  # formulaic lets Python's own parsing errors through
        reason = _restore_column_names(re.split(r"\n| This can be| \(tip:| \(<unknown>", str(error))[0]).rstrip(".")
        raise ModelError(f"The formula {formula!r} cannot be read: {reason}.{find_hint(text)}") from None
    return [tuple(_parse_variable(factor, columns) for factor in term.factors) for term in parsed if term.degree]


def validate_term_operators(formula: str, columns: Sequence[str]) -> None:
    """Raise a `ModelError` if an operator between terms was evidently meant as arithmetic.

    In a formula, `x^2`, `x*x` and `x - y` all reduce to x.
    """
    for node in _iterate_operations(_Parser().get_ast(_encode_aliases(formula, columns))):
        symbol = node.operator.symbol
        if symbol in _POWER_OPERATORS and _count_products(node.args[0]) == 1:
            raise ModelError(f"In {formula!r}, {symbol} crosses terms and does not exponentiate. {_POWER_HINT}")
        if symbol in _PRODUCT_OPERATORS and len(set(names := _list_multiplied_variables(node))) < len(names):
            raise ModelError(f"In {formula!r}, a term crossed with itself is that term. Write a square as I(x**2).")
        if symbol == "-":
            *before, removed = (set(side.to_terms()) for side in node.args)
            if any(term.degree for term in removed.difference(*before)):
                raise ModelError(f"In {formula!r}, - removes a term that is absent. To subtract, write I(x - y).")


def _encode_aliases(formula: str, columns: Sequence[str]) -> str:
    """Replace names in backticks, and names that Python cannot parse (t.start, class), with identifiers.

    Each identifier contains the name in hexadecimal.
    """
    enforce_limit("characters in a formula", len(formula))
    non_identifiers = [name for name in columns if not _is_identifier(name) and re.search(r"[^\W\d]", name)]
    longest_first = "|".join(map(re.escape, sorted(non_identifiers, key=len, reverse=True))) or "(?!)"
    pattern = rf"""`(?P<quoted>[^`]+)`|(?<![\w.])(?P<bare>{longest_first})(?![\w.])|'[^']*'|"[^"]*\""""

    def encode_match(match: re.Match) -> str:
        name = match["quoted"] or match["bare"]
        return f"_column_{name.encode().hex()}_" if name else match[0]  # a level in quotes stays as it is

    return re.sub(pattern, encode_match, formula, flags=re.IGNORECASE)


def _is_identifier(name: str) -> bool:
    return name.isidentifier() and not keyword.iskeyword(name)


def _decode_alias(identifier: str) -> str:
    return _ALIAS_PATTERN.sub(lambda match: bytes.fromhex(match[1]).decode(), identifier)


def _restore_column_names(text: str) -> str:
    """Replace each alias in `text` with its column name in backticks."""
    return _ALIAS_PATTERN.sub(lambda match: f"`{_decode_alias(match[0])}`", text)


def _parse_variable(factor: Factor, columns: Sequence[str]) -> Variable:
    """Convert a formulaic factor to a `Variable`. Raise a `ModelError` for invalid syntax or an unknown column."""
    tree: ast.expr
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        label = _decode_alias(factor.expr)
        tree = ast.Name(factor.expr)
    else:
        label = _restore_column_names(factor.expr)
        tree = ast.parse(factor.expr, mode="eval").body
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = _decode_alias(node.id)
    try:
        used_columns = expressions.list_columns(tree)
    except expressions.UnsupportedSyntaxError:
        allowed = f"use columns, arithmetic and {', '.join(expressions.TRANSFORMS)}"
        raise ModelError(f"{label!r} is not allowed: {allowed}.{find_hint(factor.expr)}") from None
    if not used_columns:
        raise ModelError(f"The term {label!r} uses no column. Write arithmetic inside I(), as in I(age / 10).")
    for name in used_columns:
        if find_column(name, columns) is None:
            raise ModelError(format_unknown_name("column", name, columns))
    return Variable(label, tree, frozenset(used_columns))


def _iterate_operations(tree: ASTNode | Token | None) -> Iterator[ASTNode]:
    stack = [tree]
    while stack:
        if isinstance(node := stack.pop(), ASTNode):
            yield node
            stack.extend(node.args)


def _count_products(node: ASTNode | Token | None) -> float:
    """Return an upper bound on the number of terms that a node expands to, without expanding it."""
    if not isinstance(node, ASTNode):
        return 1
    counts = [_count_products(side) for side in node.args]
    match node.operator.symbol, counts:
        case "*", [left, right]:
            return left + right + left * right
        case ":", [left, right]:
            return left * right
        case "^" | "**", [base, _]:
            power = str(node.args[1])
            if not power.isdecimal():
                raise SyntaxError("a power must be a whole number")
            return float("inf") if int(power) > 100 else base ** int(power)
    return sum(counts)


def _list_multiplied_variables(node: ASTNode | Token) -> list[str]:
    """Return the single variables in a chain of products, such as a, b and a in `a * b:a * (c + d)`."""
    if isinstance(node, Token):
        return [node.token]
    if node.operator.symbol not in _PRODUCT_OPERATORS:
        return []
    return [name for side in node.args for name in _list_multiplied_variables(side)]
