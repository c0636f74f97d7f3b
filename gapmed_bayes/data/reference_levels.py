"""The option `reference_levels`, which makes a column a factor with a chosen first level."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, collect_errors, format_unknown_name
from gapmed_bayes.data.covariates import Covariates
from gapmed_bayes.data.readers.table import Table
from gapmed_bayes.data.validation.labels import find_level
from gapmed_bayes.data.value_parsing import describe_column_problem


def set_reference_levels(covariates: Covariates, table: Table, reference_levels: Mapping[str, object]) -> Covariates:
    """Return `covariates` with each column in `reference_levels` as a factor whose first level is the given one.

    `table` is their source. Its value labels let a level be given by its code.
    """
    constant, varying = covariates.constant.copy(deep=False), covariates.time_varying.table.copy(deep=False)

    def set_reference_level(name: str, level: object) -> None:
        name = covariates.resolve_name(name)
        if message := table.merged_codes.get(name):
            raise DataError(message)
        frame = constant if name in constant else varying
        frame[name] = _move_level_first(frame[name], level, table.value_labels.get(name, {}))

    with collect_errors("reference_levels: ") as attempt:
        for name, level in reference_levels.items():
            attempt(set_reference_level, name, level)
    return replace(covariates, constant=constant, time_varying=replace(covariates.time_varying, table=varying))


def _move_level_first(column: pd.Series, level: object, file_labels: dict) -> pd.Series:
    """Return `column` as a factor that starts with `level`. The other levels keep their order."""
    # A categorical column is exempt from this check when the model is fitted.
    if problem := describe_column_problem(column, is_declared_factor=True):
        raise DataError(f"Column {column.name!r} {problem}")
    factor = column.astype("category").cat.remove_unused_categories()
    levels = factor.cat.categories.tolist()
    reference = find_level(level, levels, file_labels)
    if reference is None:
        raise ModelError(format_unknown_name(f"level of {column.name!r}", level, levels))
    return factor.cat.reorder_categories([reference, *(each for each in levels if each != reference)])
