"""The package's errors and warnings, the formatting of their messages, and the limits on input sizes."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches
from typing import Any, SupportsFloat

# All C0 and C1 controls but the line feed, and the characters that override the direction of text.
_CONTROL_CHARACTERS = re.compile("[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")

LIMITS = {
    "rows": 20_000_000,
    "recurrences for one subject": 10_000,
    "design columns": 300,
    "baseline pieces": 1_000,
    "sites": 10_000,
    "gap classes": 50,
    "event types": 6,
    "markers": 6,
    "intercurrent events": 6,
    "mediating processes": 8,
    "measurements for one subject": 10_000,
    "simulated visits": 2_000,
    "mediator terms": 50,
    "knots of a time-varying term": 50,
    "recurrences in a count knot": 100,
    "time-varying coefficients": 1_000,
    "characters in a formula": 10_000,
    "requested times": 1_000,
    "posterior draws": 1_000_000,
    "simulated subjects": 5_000_000,
    "simulated events": 20_000_000,
    "simulated measurements": 100_000_000,
    "study replicates": 100_000,
}


def escape_controls(text: str) -> str:
    """Return the text with each control character written as its Python escape."""
    return _CONTROL_CHARACTERS.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


class _EscapedMessage:
    """A mixin that escapes control characters, since an exception message quotes user input in a terminal."""

    def __str__(self) -> str:
        return escape_controls(super().__str__())


class DataError(_EscapedMessage, ValueError):
    """The data are invalid, or ambiguous without another option.

    It is a `ValueError`.
    """


class ModelError(_EscapedMessage, ValueError):
    """The model, an option or a request is invalid.

    It is a `ValueError`.
    """


class FitWarning(_EscapedMessage, UserWarning):
    """A check failed or could not run, or a result has a caveat, such as a refit for another exposure."""


@contextmanager
def collect_errors(prefix: str = "") -> Iterator[Callable[..., Any]]:
    """Yield `attempt(function, *arguments)`, which records a `DataError` or `ModelError` and then returns None.

    On exit, all recorded errors are raised as one, with `prefix` before each line.
    """
    errors: list[ValueError] = []

    def attempt(function: Callable, *arguments: Any) -> Any:
        try:
            return function(*arguments)
        except (DataError, ModelError) as error:
            errors.append(error)

    yield attempt
    if errors:
        lines = dict.fromkeys(prefix + line for error in errors for line in str(error).splitlines())
        raise type(errors[0])("\n".join(lines))


def format_truncated_list(items: Iterable[object], max_count: int = 5) -> str:
    """Join the first `max_count` distinct `items` with commas, and add the number of remaining ones."""
    distinct = list(dict.fromkeys(items))
    shown = ", ".join(str(item)[:80] for item in distinct[:max_count])
    return shown if len(distinct) <= max_count else f"{shown} and {len(distinct) - max_count:,} more"


def format_unknown_name(kind: str, name: object, valid_names: Iterable[object]) -> str:
    """Return the error message for an unknown `name`, with the closest matches among `valid_names`."""
    choices = {str(choice).casefold(): repr(choice) for choice in valid_names}
    close_matches = [choices[key] for key in get_close_matches(str(name).casefold(), choices)]
    if close_matches:
        return f"Unknown {kind} {name!r}. Did you mean {' or '.join(close_matches)}?"
    return f"Unknown {kind} {name!r}. The choices are: {format_truncated_list(choices.values(), 20) or 'none'}."


def enforce_limit(limit_name: str, size: SupportsFloat, error_type: type[ValueError] = ModelError) -> None:
    """Raise `error_type` if `size` exceeds `LIMITS[limit_name]`."""
    if float(size) > LIMITS[limit_name]:
        raise error_type(
            f"The limit on {limit_name} is {LIMITS[limit_name]:,}; got {float(size):,.0f}. See docs/limits.md."
        )
