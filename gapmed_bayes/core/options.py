"""Frozen, validated options. Python arguments and analysis files pass through the same classes."""

import annotationlib
import inspect
import re
from collections.abc import Callable, Mapping
from functools import wraps
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from gapmed_bayes.core.errors import ModelError, format_unknown_name


def to_builtin(value: Any) -> Any:
    """Convert NumPy and pandas values to Python lists and scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def ensure_list(value: Any) -> Any:
    """Return `value` as a list of built-in values. A scalar becomes a list of one item."""
    value = to_builtin(value)
    return [to_builtin(item) for item in value] if isinstance(value, list | tuple | range | set) else [value]


def convert_whole_float(value: Any) -> Any:
    """Return a float that is a whole number as an int, and any other `value` unchanged. R's numbers are floats."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def omit_keys(mapping: Mapping[str, Any], *keys: str) -> dict[str, Any]:
    """Return a copy of `mapping` without `keys`. With `locals()`, it forwards a function's arguments as options."""
    return {key: value for key, value in mapping.items() if key not in keys}


Level = Annotated[bool | int | float | str, BeforeValidator(to_builtin)]
Levels = Annotated[tuple[Level, ...], BeforeValidator(ensure_list)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(ensure_list)]
Names = Annotated[tuple[str, ...], BeforeValidator(ensure_list)]
Seed = Annotated[int, BeforeValidator(to_builtin), Field(ge=0, lt=2**63)]
Probability = Annotated[float, Field(gt=0, lt=1)]


def make_optional_field(default: Any) -> Any:
    """Return a field that is serialised only if it is not `default`, so that other studies keep their fingerprints."""
    return Field(default, exclude_if=lambda value: value == default)


def reject_unknown_options[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Decorate `function` so that an unknown keyword raises a `ModelError` with close matches, not a `TypeError`."""
    # An annotation may name a module that is imported only for type checking, so it must not be evaluated.
    signature = inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)
    parameter_names = [name for name in signature.parameters if name != "self"]

    @wraps(function)
    def call_validated(*arguments: P.args, **options: P.kwargs) -> R:
        if problems := [
            format_unknown_name("option", name, parameter_names) for name in options if name not in parameter_names
        ]:
            raise ModelError("\n".join(problems))
        return function(*arguments, **options)

    return call_validated


def validate_level(level: float) -> float:
    """Return `level`, or raise a `ModelError` unless it is a float strictly between 0 and 1."""
    if not isinstance(level, float) or not 0 < level < 1:
        raise ModelError(f"level must be a float between 0 and 1, such as 0.95; got {level!r}.")
    return level


# Options take looser types than they hold, so type checkers must not derive their constructors from the fields.
_Model: Any = BaseModel


class Options(_Model):
    """The base class of frozen options. Every validation failure is a `ModelError` that names the option."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, arbitrary_types_allowed=True, defer_build=True)

    def __init__(self, /, **options: Any) -> None:
        fields = type(self).model_fields
        problems = [format_unknown_name("option", name, fields) for name in options if name not in fields]
        try:
            super().__init__(**{name: value for name, value in options.items() if name in fields})
        except ValidationError as error:
            problems.append(_format_validation_error(error))
        if problems:
            raise ModelError("\n".join(problems))

    def replace(self, **changes: Any) -> Any:
        """Return a validated copy with some options changed.

        Parameters
        ----------
        **changes
            The new values, by the names of the constructor's options.
        """
        return type(self)(**(dict(self) | changes))


def _format_validation_error(error: ValidationError) -> str:
    """Return one message for each invalid option. In a union, custom validators' errors take precedence."""
    lines: dict[str, str] = {}
    for problem in sorted(error.errors(), key=lambda problem: problem["type"] != "value_error"):
        option = str(problem["loc"][0]) if problem["loc"] else ""
        if problem["type"] == "value_error":
            text = str(problem["ctx"]["error"])
        elif problem["type"] == "literal_error":
            text = format_unknown_name("value", problem["input"], re.findall(r"'([^']*)'", problem["ctx"]["expected"]))
        elif problem["type"] == "default_factory_not_called":
            continue
        elif problem["type"] == "dict_type":
            text = f"Expected a mapping by name (a dict, or a named list in R); got {problem['input']!r:.80}."
        elif problem["type"] == "missing":
            text = "This is required."
        else:
            text = f"{problem['msg']}, not {problem['input']!r:.80}."
        lines.setdefault(option, "\n".join(f"{option}: {line}" if option else line for line in text.splitlines()))
    return "\n".join(lines.values())
