"""Reader for R's .rds and .rda files. Columns are converted separately, so an unsupported one blocks no others."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rdata.conversion import convert
from rdata.parser import RObject, RObjectType, parse_file

from gapmed_bayes.data.dates import UNKNOWN_ZONE
from gapmed_bayes.data.readers.table import (
    FileOptions,
    Table,
    build_labelled_table,
    select_table_name,
    translate_parser_errors,
    validate_unique_names,
)
from gapmed_bayes.data.value_parsing import convert_epoch_counts, find_column, make_unreadable_column, normalize_dtype

_ATOMIC_TYPES = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL, RObjectType.STR)
_DAYS_PER_UNIT = {"secs": 1 / 86400, "mins": 1 / 1440, "hours": 1 / 24, "days": 1.0, "weeks": 7.0}
# R classes whose stored values need no conversion.
_PLAIN_CLASSES = {
    "AsIs", "array", "avector", "character", "difftime", "double", "haven_labelled", "impute", "integer", "labelled",
    "logical", "matrix", "numeric", "ts", "units",
}  # fmt: skip


@dataclass(frozen=True)
class RValue:
    """An object in an R file, with the encoding of the file's text."""

    node: RObject
    encoding: str

    @property
    def values(self) -> Any:
        return convert(replace(self.node, attributes=None), default_encoding=self.encoding)

    @property
    def attributes(self) -> dict[str, RValue]:
        return RValue(self.node.attributes, self.encoding).members if self.node.attributes else {}

    @property
    def members(self) -> dict[str, RValue]:
        """The entries of a pairlist, which is how R stores attributes and workspaces."""
        members, node = {}, self.node
        while node.info.type is RObjectType.LIST and node.tag:
            value, rest = node.value
            members[RValue(node.tag, self.encoding).values] = RValue(value, self.encoding)
            node = rest
        return members

    def get_attribute(self, name: str) -> list:
        """Return the values of the R attribute `name`, or an empty list if it is absent."""
        attribute = self.attributes.get(name)
        return attribute.values.tolist() if attribute else []


def read_r_file(path: Path, options: FileOptions, id: str | None) -> Table:
    """Read the data frame that `options.sheet` names, or else the only one, or the only one with the column `id`."""
    is_rds = path.suffix.lower() == ".rds"
    with translate_parser_errors(path):
        parsed = parse_file(path, extension=".rds" if is_rds else ".rda")
    content = RValue(parsed.object, options.encoding or parsed.extra.encoding or "utf-8")
    objects = {path.stem: content} if is_rds else content.members
    frames = {name: value for name, value in objects.items() if "data.frame" in value.get_attribute("class")}
    names_with_id = [name for name, value in frames.items() if id and find_column(id, value.get_attribute("names"))]
    with translate_parser_errors(path):  # rdata converts each vector as it is read
        name = select_table_name(names_with_id, list(frames), None if is_rds else options.sheet)
        return _convert_data_frame(frames[name])


def _convert_data_frame(source: RValue) -> Table:
    """Convert an R data frame to a `Table`, with its labels and the units of its durations."""
    names = source.get_attribute("names")
    row_names = source.get_attribute("row.names")
    validate_unique_names(names)
    # R abbreviates the row names 1 to n as (NA, ±n).
    row_count = abs(row_names[-1]) if len(row_names) == 2 and row_names[0] is None else len(row_names)
    template = pd.DataFrame(index=range(1, row_count + 1))
    columns, labels, column_labels, units = {}, {}, {}, {}
    for name, node in zip(names, source.node.value, strict=True):
        vector = RValue(node, source.encoding)
        columns[name] = _convert_vector(vector, template)
        value_labels = vector.attributes.get("labels")
        if value_labels and value_labels.get_attribute("names") and columns[name].dtype.name != "category":
            labels[name] = dict(zip(value_labels.values.tolist(), value_labels.get_attribute("names"), strict=True))
        if (label := vector.attributes.get("label")) and label.node.info.type is RObjectType.STR:
            column_labels[name] = " ".join(filter(None, label.values.tolist()))
        if "difftime" in vector.get_attribute("class"):
            units[name] = _DAYS_PER_UNIT[vector.get_attribute("units")[0]]
    return replace(build_labelled_table(pd.DataFrame(columns), labels, column_labels), units=units)


def _convert_vector(vector: RValue, template: pd.DataFrame) -> pd.Series:
    """Convert an R vector to a column with the index of `template`, or to an unreadable placeholder."""
    if vector.node.info.type not in _ATOMIC_TYPES or len(vector.node.value) != len(template):
        return make_unreadable_column("it is an R list or matrix", template)
    classes = vector.get_attribute("class")
    values = vector.values
    if "integer64" in classes:
        # The bytes of each double are those of an integer, and the smallest integer is NA.
        values = np.ma.masked_equal(np.asarray(values, np.float64).view(np.int64), np.iinfo(np.int64).min)
    cells = values.tolist() if np.ma.is_masked(values) else np.asarray(values)
    column = normalize_dtype(pd.Series(cells, template.index))
    if "factor" in classes:
        levels = pd.Series(vector.get_attribute("levels"), dtype="str").rename(lambda index: index + 1).dropna()
        return column.map(levels).astype(pd.CategoricalDtype(levels.unique(), ordered="ordered" in classes))
    if "Date" in classes:
        return convert_epoch_counts(column, "1970-01-01", 86400)
    if "POSIXct" in classes:
        return _convert_time_zone(convert_epoch_counts(column, "1970-01-01", 1), vector.get_attribute("tzone"))
    if classes and not {"integer64", *_PLAIN_CLASSES} & set(classes):
        return make_unreadable_column(f"its R class is {classes[0]}", template)
    is_missing = column.isin(vector.get_attribute("na_values"))
    if bounds := vector.get_attribute("na_range"):
        is_missing |= column.between(*bounds)
    return column.mask(is_missing)


def _convert_time_zone(utc: pd.Series, zones: list[str]) -> pd.Series:
    """Convert UTC timestamps to the first of `zones`, or to `UNKNOWN_ZONE` if there is none.

    Without a zone, R displays times in the local zone of the machine that it runs on.
    """
    if utc.dtype.kind != "M":
        return utc
    try:
        return utc.dt.tz_localize("UTC").dt.tz_convert(next(iter(zones), "") or UNKNOWN_ZONE)
    except KeyError, ValueError:
        return make_unreadable_column(f"its time zone {zones[0]!r} is not in the time zone database", utc)
