"""Labels from the file and from the user, validated against the data."""

from collections import Counter
from typing import Any

import pandas as pd

from gapmed_bayes.core.errors import ModelError, collect_errors, format_truncated_list, format_unknown_name
from gapmed_bayes.data.follow_up import DROPOUT, FollowUp, Labels, format_level
from gapmed_bayes.data.measurements import format_entry_column
from gapmed_bayes.data.readers.table import Table, make_labels_distinct
from gapmed_bayes.data.value_parsing import find_column, normalize_value

# In a mapping of level labels, the key that holds the label of the column itself.
_COLUMN_LABEL_KEY = "label"


def build_labels(data: FollowUp, table: Table, user_labels: dict[str, Any]) -> Labels:
    """Return the file's labels, overridden by `user_labels`.

    `user_labels` maps an event, a marker or a column to its label, or a column to the labels of its levels.
    """
    names = data.covariates.columns
    columns = {name: label for name, label in table.column_labels.items() if name in names}
    # Where every value has a label, the labels are already the levels.
    partly_labelled = [name for name in names if name in table.value_labels and name not in table.codes]
    levels = {
        name: _index_by_level_text(make_labels_distinct(table.value_labels[name], table.frame[name].dropna().unique()))
        for name in partly_labelled
    }
    events: dict[str, str] = {}
    all_events = [*data.types, *data.causes, *data.intercurrent, *([] if data.dropped_out is None else [DROPOUT])]

    def add_label(name: str, label: str | dict) -> None:
        event = find_column(name, all_events)
        column = find_column(name, names)
        marker = find_column(name, data.markers)
        if event is None and column is None and marker is None:
            raise ModelError(format_unknown_name("covariate or event", name, [*all_events, *data.markers, *names]))
        if isinstance(label, str):
            if event is not None:
                events[event] = _require_label(label, name)
            if column is not None:
                columns[column] = _require_label(label, name)
            if marker is not None:
                columns[marker] = _require_label(label, name)
                columns.setdefault(format_entry_column(marker), f"{label} at entry")
        elif column is None:
            raise ModelError(
                f"{name!r} is {'an event' if event else 'a marker'}, and has no levels. Give its label as text."
            )
        else:
            if _COLUMN_LABEL_KEY in label:
                columns[column] = _require_label(label[_COLUMN_LABEL_KEY], name)
            values = table.frame[column] if column in table.frame else data.covariates.constant[column]
            by_level = {level: level_label for level, level_label in label.items() if level != _COLUMN_LABEL_KEY}
            resolved = _resolve_level_labels(values, by_level, table.value_labels.get(column, {}))
            levels[column] = levels.get(column, {}) | resolved
            observed_levels = map(format_level, values.dropna().unique())
            displayed = {level: levels[column].get(level, level) for level in observed_levels}
            _validate_distinct(displayed, f"level of {column!r}")

    with collect_errors("labels: ") as attempt:
        for name, label in user_labels.items():
            attempt(add_label, name, label)
        event_groups = {"event type": data.types, "cause": data.causes, "intercurrent event": data.intercurrent}
        for kind, event_names in event_groups.items():
            attempt(_validate_distinct, {name: events.get(name, name) for name in event_names}, kind)
        attempt(_validate_distinct, {name: columns.get(name, name) for name in data.markers}, "marker")
    levels = {name: level_labels for name, level_labels in levels.items() if level_labels}
    return Labels(columns=columns, levels=levels, events=events)


def _validate_distinct(labels: dict[str, str], description: str) -> None:
    """Raise a `ModelError` if two keys of `labels` have the same label."""
    counts = Counter(labels.values())
    if repeated := [f"{name} as {label!r}" for name, label in labels.items() if counts[label] > 1]:
        raise ModelError(f"Each {description} needs a distinct label; got {format_truncated_list(repeated)}.")


def _require_label(label: str, name: object) -> str:
    """Return `label`, or raise a `ModelError` if it is blank."""
    if not label.strip():
        raise ModelError(f"The label of {name!r} is empty. Omit it to display the name.")
    return label


def _index_by_level_text(labels: dict[Any, str]) -> dict[str, str]:
    """Return the non-empty labels, keyed by the text of their levels."""
    return {format_level(level): label for level, label in labels.items() if label}


def _resolve_level_labels(
    column: pd.Series, user_labels: dict[Any, str], file_labels: dict[Any, str]
) -> dict[str, str]:
    """Return `user_labels` keyed by level text. Raise a `ModelError` for an unknown level or a duplicate."""
    is_factor = isinstance(column.dtype, pd.CategoricalDtype)
    levels = (column.cat.categories if is_factor else column.dropna().drop_duplicates()).tolist()
    resolved: dict[Any, str] = {}
    for name, label in user_labels.items():
        level = find_level(name, levels, file_labels)
        if level is None:
            raise ModelError(format_unknown_name(f"level of {column.name!r}", name, levels))
        if level in resolved or label in resolved.values():
            raise ModelError(
                f"Each level of {column.name!r} needs exactly one distinct label; got "
                f"{format_truncated_list(user_labels.items())}."
            )
        resolved[level] = _require_label(label, name)
    # A boolean's levels may also be looked up as 0 and 1.
    as_numbers = {int(level): label for level, label in resolved.items() if isinstance(level, bool)}
    return _index_by_level_text(resolved) | _index_by_level_text(as_numbers)


def find_level(name: object, levels: list, file_labels: dict[Any, str]) -> Any:
    """Return the level that `name` refers to, or None.

    That is an exact match, else the only level with the same normalised code, else the only one with that file code.
    """
    if isinstance(name, str) and name in levels:
        return name
    codes = {normalize_value(name)}
    # The keys of a TOML table are always text.
    codes |= {number for word, number in (("false", "0"), ("true", "1")) if word in codes}
    by_value = [level for level in levels if normalize_value(level) in codes]
    by_code = [label for code, label in file_labels.items() if normalize_value(code) in codes and label in levels]
    matches = by_value or by_code
    return matches[0] if len(matches) == 1 else None
