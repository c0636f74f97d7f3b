"""Serialization of a fit as one netCDF file. docs/saving.md describes the format."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list
from gapmed_bayes.data.covariates import CovariateIntervals, Covariates
from gapmed_bayes.data.follow_up import Adjustment, FollowUp, Labels, Recurrences
from gapmed_bayes.data.measurements import Measurements, format_entry_column
from gapmed_bayes.data.value_parsing import is_numeric
from gapmed_bayes.inference.posterior import CustomModelInfo, FitOptions, OffsetFunctions, Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.design_builder import make_design
from gapmed_bayes.model.formulas.design_matrix import list_levels
from gapmed_bayes.model.parameters import Parameter
from gapmed_bayes.model.priors.joint_prior import Priors
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.resolved_model import ResolvedModel
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.storage import inference_data, migrations, saved_keys

FORMAT_VERSION = 6
_MAX_TABULATED_LEVELS = 12


class StoredDraws(NamedTuple):
    """The readable content of a format 1 fit whose design cannot be reproduced, and the `reason` for that."""

    tree: xr.DataTree
    data: FollowUp
    options: FitOptions
    reason: str


def encode_fit(posteriors: Sequence[Posterior], extra_columns: Sequence[str]) -> bytes:
    """Serialize a fit as netCDF bytes.

    Only the model's columns, the markers' values at entry and `extra_columns` are stored, because other columns may
    identify subjects.
    """
    first_posterior = posteriors[0]
    model, data, custom = first_posterior.model, first_posterior.data, first_posterior.custom_model
    entry_columns = [name for name in map(format_entry_column, data.markers) if name in data.covariates.columns]
    columns = list(dict.fromkeys([*first_posterior.design.columns, *entry_columns, *extra_columns]))
    arrays = _encode_events(data) | {"center": model.design.center}
    source_names = {name: data.covariates.resolve_name(name) for name in columns}
    imputed = {name: data.imputed[source] for name, source in source_names.items() if source in data.imputed}
    arrays |= {f"imputed_{index}": is_imputed for index, is_imputed in enumerate(imputed.values())}
    offset_functions, offset_arrays = _encode_offset_functions(first_posterior)
    arrays |= offset_arrays
    arrays |= saved_keys.encode_attributes(model.priors, saved_keys.PRIOR_ARRAYS)
    fit_records = []
    for index, posterior in enumerate(posteriors):
        intervals = posterior.data.covariates.select_columns(columns)
        levels = []
        fit_arrays = {
            "values": posterior.parameter_vectors,
            "mode": posterior.mode,
            "fingerprint": _compute_fingerprint(model.design.build_matrix(posterior.covariate_intervals.table)),
            "spell_subject": intervals.subject,
            "spell_start": intervals.start,
        }
        if posterior.data.weights is not None:  # weights estimated from imputed covariates differ between data sets
            fit_arrays["weights"] = posterior.data.weights
        if not posterior.data.has_same_events(data):  # the subjects dropped for a weight of 0 can differ too
            fit_arrays |= _encode_events(posterior.data)
        for column_index, (_, column) in enumerate(intervals.table.items()):
            fit_arrays[f"column_{column_index}"], column_levels = _encode_column(column)
            levels.append(column_levels)
        fit_arrays |= {f"stat_{name}": stat for name, stat in posterior.stats.items()}
        arrays |= {f"fit_{index}_{name}": array for name, array in fit_arrays.items()}
        fit_records.append(
            {
                "options": posterior.options.model_dump(),
                "diagnostics": saved_keys.encode_diagnostics(posterior.diagnostics),
                "levels": levels,
                "stats": list(posterior.stats),
            }
        )
    metadata = json.dumps(
        {
            "asked": model.user_spec.model_dump(),
            "spec": model.design.spec.model_dump(),
            "parameters": model.design.parameters,
            "prior_names": model.priors.names,
            "priors": [prior.model_dump() for prior in model.priors.priors],
            "columns": columns,
            "model_columns": model.design.columns,
            "timed": data.covariates.has_start_times,
            "fits": fit_records,
            "data": saved_keys.encode_attributes(data, saved_keys.FOLLOW_UP_FIELDS),
            "markers": list(data.markers),
            "intercurrent": list(data.intercurrent),
            "imputed": list(imputed),
            "labels": data.labels.model_dump(),
            "offsets": model.design.offsets and model.design.offsets.hazards,
            "offset_functions": offset_functions,
            "own": custom and {"priors": custom.priors, "variables": list(custom.variables.data_vars)},
        }
    )
    tree = inference_data.build_data_tree(posteriors)
    variables = {name: ([f"{name}_{axis}" for axis in range(array.ndim)], array) for name, array in arrays.items()}
    tree["gapmed_bayes"] = xr.Dataset(variables | {"about": ("about_byte", np.frombuffer(metadata.encode(), np.uint8))})
    tree.attrs = {
        "format_version": FORMAT_VERSION,
        "gapmed_bayes_version": version("gapmed-bayes"),
        "checksum": _compute_checksum(tree),
    }
    return bytes(tree.to_netcdf(engine="h5netcdf"))


def _encode_column(column: pd.Series) -> tuple[np.ndarray, list | None]:
    """Return a numeric column's values and None, or any other column's level codes and levels."""
    if is_numeric(column):
        return (column.astype(float) if column.hasnans else column).to_numpy(), None
    factor = pd.Categorical(column.astype("str") if column.dtype.kind in "Mm" else column)
    return factor.codes, factor.categories.tolist()


def _encode_events(data: FollowUp) -> dict[str, np.ndarray]:
    arrays = {"ids": data.ids, "exit": data.exit, "cause": data.cause, "dropped_out": data.dropped_out}
    arrays |= saved_keys.encode_attributes(data.recurrences, saved_keys.RECURRENCE_ARRAYS)
    arrays |= {f"intercurrent_{index}": times for index, times in enumerate(data.intercurrent.values())}
    for index, measurements in enumerate(data.markers.values()):
        marker_arrays = saved_keys.encode_attributes(measurements, saved_keys.MEASUREMENT_ARRAYS)
        arrays |= {f"marker_{index}_{key}": array for key, array in marker_arrays.items()}
    return {key: array for key, array in arrays.items() if array is not None}


def _decode_measurements(arrays: dict[str, np.ndarray], index: int) -> Measurements:
    """Rebuild the measurements of the marker with this `index`."""
    keys = saved_keys.MEASUREMENT_ARRAYS
    return Measurements(**{attribute: arrays[f"marker_{index}_{key}"] for key, attribute in keys.items()})


def _encode_offset_functions(posterior: Posterior) -> tuple[dict[str, Any] | None, dict[str, np.ndarray]]:
    """Return the metadata and arrays of the offsets under each exposure level and each requested assignment."""
    if (functions := posterior.offset_functions) is None:
        return None, {}
    for name, column in posterior.covariate_intervals.table.items():
        for level in list_levels(column) if column.nunique() <= _MAX_TABULATED_LEVELS else ():
            with suppress(ModelError):  # effects reject this assignment both before and after saving
                functions.get_draws({name: level})
    record = {"hazards": functions.hazards, "dependents": functions.dependents, "assignments": list(functions.draws)}
    return record, {f"assigned_offsets_{index}": draws for index, draws in enumerate(functions.draws.values())}


def _decode_offset_functions(record: dict[str, Any] | None, arrays: dict[str, np.ndarray]) -> OffsetFunctions | None:
    if record is None:
        return None
    assignments = [tuple(map(tuple, assignment)) for assignment in record["assignments"]]
    draws = {assignment: arrays[f"assigned_offsets_{index}"] for index, assignment in enumerate(assignments)}
    return OffsetFunctions(tuple(record["hazards"]), record["dependents"], draws=draws)


def decode_fit(path: Path, spec_class: type[Spec] = Spec) -> list[Posterior] | StoredDraws:
    """Read the saved fit at `path`, and build its specifications as instances of `spec_class`."""
    try:
        with xr.open_datatree(path, engine="h5netcdf") as opened:
            tree = opened.load()
        if tree.attrs.get("format_version", 0) > FORMAT_VERSION:
            raise DataError(
                f"{path} has format version {tree.attrs['format_version']}, and this gapmed_bayes reads up to "
                f"{FORMAT_VERSION}. Upgrade to open it."
            )
        if tree.attrs.get("checksum") != _compute_checksum(tree):
            raise ValueError("its checksum does not match")
        arrays = {str(name): array.values for name, array in tree["gapmed_bayes"].data_vars.items()}
        return _decode_posteriors(arrays, tree, spec_class)
    except DataError, Warning:  # a warning is raised only if the user made it an error
        raise
    except Exception as error:  # HDF5 raises many exception types for a corrupt file
        raise DataError(f"{path} is missing, damaged or not a saved fit: {error}") from None


def _compute_checksum(tree: xr.DataTree) -> str:
    """Return the SHA-256 digest of the arrays of the fit, its posterior, log-likelihood and sampler statistics."""
    digest = hashlib.sha256()
    for group in ("gapmed_bayes", "posterior", "log_likelihood", "sample_stats"):
        for _, array in sorted(tree[group].data_vars.items()) if group in tree else ():
            values = array.values
            if values.dtype.kind in "OUT":
                digest.update(json.dumps(values.tolist()).encode())
            else:
                digest.update(np.ascontiguousarray(values, "<f8").tobytes())
    return digest.hexdigest()


def _compute_fingerprint(matrix: np.ndarray) -> np.ndarray:
    """Return a weighted mean of each column. The weights are irregular, so the result depends on the row order."""
    weights = 1 + np.sin(np.arange(len(matrix), dtype=float) ** 2)
    return weights @ matrix / len(matrix)


def _validate_design(design: Design, table: pd.DataFrame, fingerprint: np.ndarray) -> None:
    """Raise a `DataError` if the design matrix does not match the saved `fingerprint`.

    The design is rebuilt from its formulas, so this detects a change in how formulas are evaluated.
    """
    matrix = design.build_matrix(table)
    tolerance = 1e-7 * matrix.std(axis=0) + 1e-12 * np.abs(design.center)
    if (differs := np.abs(_compute_fingerprint(matrix) - fingerprint) > tolerance).any():
        raise DataError(
            f"The terms {format_truncated_list(np.array(design.names)[differs])} no longer have the values that "
            "they were fitted with. Open the fit with the release that saved it, or refit the model."
        )


def _decode_posteriors(
    arrays: dict[str, np.ndarray], tree: xr.DataTree, spec_class: type[Spec]
) -> list[Posterior] | StoredDraws:
    """Rebuild the posteriors of a saved fit, migrating older formats.

    Return `StoredDraws` for a format 1 fit whose design cannot be reproduced.
    """
    metadata = json.loads(arrays["about"].tobytes())
    format_version = tree.attrs["format_version"]
    if format_version < 3:
        metadata = migrations.add_format_3_entries(metadata)
    if format_version < 4:
        metadata = migrations.add_format_4_entries(metadata)
    if format_version < 5:
        metadata = migrations.add_format_5_entries(metadata)
    if format_version < 6:
        metadata = migrations.add_format_6_entries(metadata)
    datasets = [_decode_follow_up(arrays, metadata, index) for index in range(len(metadata["fits"]))]
    if format_version == 1:
        try:
            metadata, datasets, arrays["center"] = migrations.migrate_format_1(metadata, datasets, arrays["center"])
        except migrations.UnrecoverableDesignError as error:
            options = FitOptions(**metadata["fits"][0]["options"])
            return StoredDraws(tree.drop_nodes("gapmed_bayes"), datasets[0], options, str(error))
    tables = [data.covariates.select_columns(metadata["model_columns"]).table for data in datasets]
    user_spec = spec_class(**metadata["asked"])
    spec = spec_class(**metadata["spec"])
    if format_version < 4:  # no model had time-varying terms
        user_spec = user_spec.with_time_varying(False)
        spec = spec.with_time_varying(False)
    design = replace(make_design(spec, tables[0]), center=arrays["center"])
    if [list(name) for name in design.parameters] != metadata["parameters"]:
        raise ValueError("its parameter names do not match its specification")
    if metadata["offsets"]:
        design = design.with_offsets(datasets[0].ids, metadata["offsets"])
    if format_version > 1:
        for index, table in enumerate(tables):
            _validate_design(design, table, arrays[f"fit_{index}_fingerprint"])
    priors = Priors(
        tuple(Parameter(*name) for name in metadata["prior_names"]),
        tuple(Prior(**prior) for prior in metadata["priors"]),
        **saved_keys.decode_attributes(arrays, saved_keys.PRIOR_ARRAYS),
    )
    model = ResolvedModel(user_spec, design, priors)
    custom_model = None
    if metadata["own"]:
        variables = tree["posterior"].to_dataset()[metadata["own"]["variables"]]
        functions = _decode_offset_functions(metadata.get("offset_functions"), arrays)
        custom_model = CustomModelInfo(tuple(metadata["own"]["priors"]), variables, functions)
    posteriors = []
    for index, (data, fit_record) in enumerate(zip(datasets, metadata["fits"], strict=True)):
        options = FitOptions(**fit_record["options"])
        draws, mode = arrays[f"fit_{index}_values"], arrays[f"fit_{index}_mode"]
        if options.method != "nuts":  # formats before 4 split an approximation's draws into chains
            draws = draws.reshape(1, -1, draws.shape[-1])
        stats = {name: arrays[f"fit_{index}_stat_{name}"] for name in fit_record["stats"]}
        diagnostics = saved_keys.decode_diagnostics(fit_record["diagnostics"])
        posteriors.append(Posterior(model, data, options, draws, mode, stats, diagnostics, custom_model))
    return posteriors


def _decode_follow_up(arrays: dict[str, np.ndarray], metadata: dict[str, Any], index: int) -> FollowUp:
    """Rebuild the data set with this `index` from the saved arrays and metadata."""
    prefix = f"fit_{index}_"
    if "weights" in arrays:  # format 3 has a row for each data set
        arrays = arrays | {"weights": arrays["weights"].reshape(-1, len(arrays["ids"]))[index]}
    arrays = arrays | {name.removeprefix(prefix): array for name, array in arrays.items() if name.startswith(prefix)}
    subject, columns = arrays["spell_subject"], {}
    levels_by_column = zip(metadata["columns"], metadata["fits"][index]["levels"], strict=True)
    for column_index, (name, levels) in enumerate(levels_by_column):
        stored = arrays[f"column_{column_index}"]
        columns[name] = stored if levels is None else pd.Categorical.from_codes(stored, levels)
    intervals = CovariateIntervals(pd.DataFrame(columns, index=range(len(subject))), subject, arrays["spell_start"])
    events = Recurrences(**saved_keys.decode_attributes(arrays, saved_keys.RECURRENCE_ARRAYS))
    ids = arrays["ids"] if arrays["ids"].dtype.kind == "i" else arrays["ids"].astype(object)
    data_fields = saved_keys.decode_attributes(metadata["data"], saved_keys.FOLLOW_UP_FIELDS)
    data_fields |= {name: tuple(data_fields[name]) for name in ("types", "causes", "randomised_columns")}
    data_fields["adjustments"] = {option: Adjustment(*each) for option, each in data_fields["adjustments"].items()}
    data_fields["labels"] = Labels(**metadata["labels"])
    data_fields["weights"] = arrays.get("weights")
    data_fields["markers"] = {name: _decode_measurements(arrays, key) for key, name in enumerate(metadata["markers"])}
    data_fields["intercurrent"] = {
        name: arrays[f"intercurrent_{key}"] for key, name in enumerate(metadata["intercurrent"])
    }
    data_fields["dropped_out"] = arrays.get("dropped_out")
    data_fields["imputed"] = {name: arrays[f"imputed_{key}"] for key, name in enumerate(metadata["imputed"])}
    covariates = Covariates.from_intervals(intervals, metadata["timed"])
    return FollowUp(ids, arrays["exit"], arrays["cause"], events, covariates, **data_fields)
