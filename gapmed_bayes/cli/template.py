"""`gapmed init`: a commented analysis file, from a data file's columns."""

import re
from pathlib import Path, PurePath

import pandas as pd

from gapmed_bayes.api.inspection import Suggestion, describe_columns, read_frame, suggest_options
from gapmed_bayes.core.errors import ModelError, escape_controls
from gapmed_bayes.core.formatting import format_toml_value

_TEMPLATE = """\
# Fill in each commented line that you need, then run `gapmed check` and `gapmed run` on this file.
{tables}

seed = 1

[data]
{files}

# The data look like {layout}.
{times}

# Codes are never guessed.
{codes}

# Row filters. A row must meet every condition: a value, a list, or a range such as {{ at_least = 18, below = 65 }}.
{filters}

# Intercurrent events and dropout. The effects are then those had neither happened.
{processes}

# Markers, which are continuous values that are measured at visits.
{markers}

# `gapmed check` asks for these if the data need them.
{extra_options}

# A factor's reference is its first level, unless it is set here.
# reference_levels = {{ "?" = "?" }}

# The words for tables and plots: of an event, of a column, or of a column and its levels.
# [data.labels]
# recurrence = "?"    # a singular noun, such as "hospitalisation"
# "?" = {{ label = "treatment", 0 = "placebo", 1 = "drug" }}

[model]
# recurrent = "?"    # the exposure and its confounders, such as "treatment + age"
# terminal = "?"     # if the hazard of death has other covariates. Competing exits: {{ death = "?", discharge = "?" }}
# markers.NAME = "?"         # the covariates of a marker, if they differ from those of the hazards
# intercurrent.NAME = "?"    # the same for an intercurrent event
# dropout = "?"              # the same for dropout

[fit]
{fit_options}

[effects]
# exposure = "?"
# reference = "?"    # a level or a number, as in the column
# comparison = "?"   # or a list of them
# times = "?"        # a list of times since entry, such as [12, 24, 36]; by default, round times over follow-up
# scale = "?"        # by default "survival"; with competing exits, "cumulative_incidence"
# subgroups = "?"    # columns with a few levels, and numbers to cut, such as ["sex", {{ age = 65 }}]

[sensitivity]
# frailty = true        # other distributions of the frailty
# mediator = true       # other ways for recurrences to act on death
# confounding = true    # more or less confounding by the frailty
# cuts = true           # other baseline hazards
# acute = true          # a decline that causes both a recurrence and a death soon after it
# dropout = true        # other hazards of death after dropout, if [data] declares dropout

[report]
# title = "?"
# randomised = true     # if the exposure was
# supplement = true     # also writes supplement.html and supplement.docx, with the plots of the checks that passed
"""
_TABLE_TITLES = {"file": "The file", "subjects": "The table of subjects", "measurements": "The table of measurements"}
_OTHER_LAYOUTS = """
# Other layouts use gap (the rows' lengths), end (of episodes), or exit (one row for each subject).
# For a table of events beside one of subjects: gapmed init EVENTS --subjects SUBJECTS"""


def write_template(
    data_path: Path, output_path: Path, subjects_path: Path | None = None, measurements_path: Path | None = None
) -> None:
    """Write an analysis file with the options inferred from the data and any tables of subjects and measurements."""
    if output_path.exists():
        raise ModelError(f"{output_path} exists. Delete it, or name another file with --out.")
    paths = {"file": data_path, "subjects": subjects_path, "measurements": measurements_path}
    frames, tables, files = {}, [], []
    for option, path in paths.items():
        if path:
            frames[option] = read_frame(path)
            tables.append(_describe_table(_TABLE_TITLES[option], frames[option]))
            files.append(f"{option} = {_format_relative_path(path, output_path)}")
    layout, suggestions = suggest_options(frames["file"], frames.get("subjects"), frames.get("measurements"))
    groups = {name: _format_suggestions(group) for name, group in suggestions.items()}
    groups["times"] += "" if subjects_path else _OTHER_LAYOUTS
    text = _TEMPLATE.format(tables="\n".join(tables), files="\n".join(files), layout=layout, **groups)
    output_path.write_text(text, "utf-8")


def _describe_table(title: str, frame: pd.DataFrame) -> str:
    columns = [f"#   {line}" for line in describe_columns(frame)]
    return "\n".join(["#", f"# {title} has {len(frame):,} rows and these columns:", *columns])


def _format_suggestions(suggestions: list[Suggestion]) -> str:
    """Return a TOML line for each suggestion. Uncertain suggestions are commented out."""
    lines = []
    for suggestion in suggestions:
        line = f"{suggestion.option} = {_format_value(suggestion.value)}    # {escape_controls(suggestion.description)}"
        lines.append(line if suggestion.is_confident else f"# {line}")
    return "\n".join(lines)


def _format_value(value: object) -> str:
    """Return `value` as a TOML literal. A dict is an inline table."""
    if not isinstance(value, dict):
        return format_toml_value(value)
    keys = [key if re.fullmatch(r"[A-Za-z0-9_-]+", key) else format_toml_value(key) for key in value]
    pairs = [f"{key} = {format_toml_value(item)}" for key, item in zip(keys, value.values(), strict=True)]
    return f"{{ {', '.join(pairs)} }}"


def _format_relative_path(path: Path, output_path: Path) -> str:
    return format_toml_value(make_relative(path.resolve(), output_path.resolve().parent).as_posix())


def make_relative(path: PurePath, directory: PurePath) -> PurePath:
    """Return `path` relative to the absolute `directory`, or `path` itself if it is on another Windows drive."""
    return path.relative_to(directory, walk_up=True) if path.drive.casefold() == directory.drive.casefold() else path
