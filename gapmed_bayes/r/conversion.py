"""The Python side of `interface.R`: calls that record their warnings, and tables in a form that R reads exactly."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from gapmed_bayes.core.errors import DataError, FitWarning, ModelError
from gapmed_bayes.data.readers.r_files import read_r_file
from gapmed_bayes.data.readers.table import FileOptions

_MAX_EXACT_INTEGER = 2**53


def call_recording_conditions(function: Callable, arguments: list, options: dict[str, Any]) -> dict[str, Any]:
    """Return the `result` of `function`, with the messages of its `warnings` and of any `error` for R to signal."""
    result = error_message = None
    with warnings.catch_warnings(record=True) as records:
        warnings.simplefilter("always", FitWarning)
        try:
            result = function(*arguments, **options)
        except (DataError, ModelError, TypeError) as error:  # Python raises the last for a missing argument
            error_message = str(error)
    return {"result": result, "warnings": [str(record.message) for record in records], "error": error_message}


def read_frame(path: str) -> pd.DataFrame:
    """Return the data frame that R saved to the .rds file `path`."""
    return read_r_file(Path(path), FileOptions(), id=None).frame.reset_index(drop=True)


def encode_table(table: pd.DataFrame | pd.Series) -> dict[str, Any]:
    """Return the columns and `attrs` of `table`. An index becomes the first columns, unless it only numbers rows."""
    frame = pd.DataFrame(table)
    is_row_numbers = frame.index.names == [None] and frame.index.dtype.kind == "i"
    if frame.index.names == [None]:
        frame = frame.rename_axis("name")
    frame = frame.reset_index(drop=is_row_numbers, allow_duplicates=True)
    return {"columns": [_encode_column(name, column) for name, column in frame.items()], "attrs": table.attrs}


def _encode_column(name: object, column: pd.Series) -> dict[str, Any]:
    """Return a column's name, mask of missing values, other values and any levels, in types that reticulate keeps."""
    if column.dtype == object:
        column = column.infer_objects()
    present = column.dropna()
    encoded = {"name": str(name), "is_present": column.notna().to_numpy()}
    if isinstance(column.dtype, pd.CategoricalDtype):
        encoded["levels"] = [str(level) for level in column.cat.categories]
    # R's integers have only 32 bits, so integers become doubles, or text if a double would round them.
    if column.dtype.kind == "f" or (column.dtype.kind in "iu" and (present.abs() <= _MAX_EXACT_INTEGER).all()):
        return encoded | {"mode": "double", "values": present.to_numpy(float)}
    if pd.api.types.infer_dtype(present) == "boolean":
        return encoded | {"mode": "logical", "values": present.to_numpy(bool)}
    return encoded | {"mode": "character", "values": [str(value) for value in present]}
