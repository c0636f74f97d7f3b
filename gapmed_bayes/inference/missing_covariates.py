"""`missing="impute"`: which of a model's columns may be imputed, and the imputed data sets."""

from collections.abc import Sequence
from itertools import islice

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, format_truncated_list
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.model.design_builder import list_model_columns
from gapmed_bayes.model.resolved_model import (
    MAX_DEFAULT_EXPOSURE_LEVELS,
    build_covariate_intervals,
    find_default_exposure,
    resolve_model,
)
from gapmed_bayes.model.specification import Spec

# Distinguishes the imputations' random stream from the sampler's, which has the same seed.
_STREAM_KEY = 1


@with_one_blas_thread
def impute_datasets(spec: Spec, datasets: Sequence[FollowUp], options: FitOptions) -> Sequence[FollowUp]:
    """Return `options.imputations` completed copies of the only data set, or `datasets` if nothing is missing."""
    columns = list_model_columns(spec, datasets[0].covariates.columns)
    if not any(data.covariates.select_columns(columns).table.isna().any(axis=None) for data in datasets):
        return datasets
    if len(datasets) > 1:
        raise DataError(
            f"missing='impute' takes one data set; got {len(datasets)} that still have missing values. Pass the "
            "original data, or complete each data set."
        )
    from gapmed_bayes.data.imputation import fill_missing, impute_covariates  # importing statsmodels takes a second

    (data,) = datasets
    intervals = data.covariates.select_columns(columns)
    incomplete = [name for name, column in intervals.table.items() if column.hasnans]
    for name in incomplete:
        _validate_imputable(name, intervals, spec, data)

    # Any observed values serve to validate the model against the data, before time is spent on imputation.
    table = intervals.get_entry_values()
    provisional = fill_missing(data, {name: table[name].ffill().bfill() for name in incomplete})
    design = resolve_model(spec, provisional).design
    exposure = design.spec.exposure or find_default_exposure(spec, build_covariate_intervals(design, provisional))
    if exposure and exposure in incomplete:
        raise DataError(
            f"The exposure {exposure!r} is missing for subjects {_list_missing_subjects(exposure, intervals, data)}, "
            "and an exposure is never imputed. Leave those subjects out. If the exposure is another column, give "
            "JointModel its name as exposure=."
        )
    for name in incomplete:
        _validate_observed_in_each_group(table[name], None if exposure is None else table[exposure], data)

    rng = np.random.default_rng(None if options.seed is None else [options.seed, _STREAM_KEY])
    return list(islice(impute_covariates(data, columns, design.factors, exposure, spec.site, rng), options.imputations))


def _list_missing_subjects(name: str, intervals: CovariateIntervals, data: FollowUp) -> str:
    return format_truncated_list(data.ids[intervals.subject[intervals.table[name].isna()]])


def _validate_imputable(name: str, intervals: CovariateIntervals, spec: Spec, data: FollowUp) -> None:
    """Raise a `DataError` if the incomplete column `name` is time-varying, is the site, or has under two values."""
    subjects = _list_missing_subjects(name, intervals, data)
    if name in intervals.varying_columns:
        raise DataError(
            f"Column {name!r} is missing for subjects {subjects}, and missing='impute' cannot complete a column that "
            "changes within subjects. Fill in its values, or use missing='drop'."
        )
    if name == spec.site:
        raise DataError(
            f"The site column {name!r} is missing for subjects {subjects}, and a site is never imputed. Supply the "
            "values, or leave those subjects out."
        )
    if (value_count := intervals.table[name].nunique()) < 2:
        raise DataError(
            f"Imputing {name!r} needs at least 2 distinct observed values; got {value_count}. If an empty cell means "
            "'no', fill it in. Otherwise remove the column from the model."
        )


def _validate_observed_in_each_group(column: pd.Series, exposure: pd.Series | None, data: FollowUp) -> None:
    """Raise a `DataError` if `column` is missing in a whole arm, or in all subjects with or without a terminal event.

    The data then say nothing of how the column differs between those groups, and imputation would assume it does not.
    """
    groups = {"with a terminal event": data.died, "without a terminal event": ~data.died}
    if exposure is not None and exposure.nunique() <= MAX_DEFAULT_EXPOSURE_LEVELS:
        groups |= {f"with {exposure.name} = {level}": (exposure == level).to_numpy() for level in exposure.unique()}
    for description, is_member in groups.items():
        if is_member.any() and column[is_member].isna().all():
            raise DataError(
                f"Column {column.name!r} is missing for every subject {description}, so it cannot be imputed. Remove "
                "it from the model."
            )
