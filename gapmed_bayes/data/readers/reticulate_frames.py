"""Detection of the missing values that reticulate loses when it converts an R data frame without `gapmed_bayes.r`."""

import sys
import warnings

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, format_truncated_list

_R_INTEGER_NA = np.iinfo(np.int32).min
_ADVICE = 'In R, call the package through the gm that source(reticulate::import("gapmed_bayes.r")$SCRIPT) defines.'


def validate_missing_values(frame: pd.DataFrame) -> None:
    """Raise a `DataError` for R's integer NA, and warn of logical columns, in which NA has already become False."""
    integers = [(name, column) for name, column in frame.items() if column.dtype == np.int32]
    if names := [repr(name) for name, column in integers if (column == _R_INTEGER_NA).any()]:
        raise DataError(
            f"Column {format_truncated_list(names)} has the value {_R_INTEGER_NA}, which is how reticulate converts "
            f"an integer NA. {_ADVICE}"
        )
    # reticulate's embedded interpreter has the module rpycall.
    is_unconverted = "rpycall" in sys.modules and "gapmed_bayes.r" not in sys.modules
    if is_unconverted and (names := [repr(name) for name, column in frame.items() if column.dtype == bool]):
        warnings.warn(
            f"If the logical column {format_truncated_list(names)} came from R, reticulate has replaced any NA in it "
            f"by FALSE. {_ADVICE}",
            stacklevel=2,
        )
