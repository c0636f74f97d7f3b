"""The user's offsets: as tensors for `build`, and as functions that effects evaluate on a trace's draws."""

import uuid
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import xarray as xr
from pytensor.graph.traversal import ancestors
from pytensor.tensor.sharedvar import TensorSharedVariable
from pytensor.tensor.variable import TensorConstant

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list, format_unknown_name
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.data.value_parsing import NO_MATCH, match_keys
from gapmed_bayes.inference.posterior import OffsetFunctions
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.priors.distributions import UNCOMPILED_MODE

# By hazard: the user's keys, each with its offset.
type OffsetsByHazard = dict[int, dict[str, Any]]


class _BuildRecord(NamedTuple):
    """The offset functions of one call to `build`."""

    token: str  # a unique id, which is stored in the build's traces
    fingerprint: str  # of the model and the data
    functions: OffsetsByHazard


# A trace cannot hold a function, so `from_trace` looks among those of the latest builds.
_RECENT_BUILDS: deque[_BuildRecord] = deque(maxlen=100)
_PROBE_DRAW_COUNT = 3


def group_by_hazard(design: Design, offsets: Mapping[str, Any]) -> OffsetsByHazard:
    """Return each hazard's offsets. A key is a kind of hazard, an event type or a cause."""
    valid_keys = [{hazard.role, hazard.event} for hazard in design.hazards]
    for key in offsets:
        if not any(key in keys for keys in valid_keys):
            raise ModelError(f"offsets: {format_unknown_name('hazard', key, sorted(set().union(*valid_keys)))}")
    grouped = {h: {key: offsets[key] for key in offsets if key in keys} for h, keys in enumerate(valid_keys)}
    for group in grouped.values():
        if len({callable(offset) for offset in group.values()}) > 1:
            raise ModelError(
                f"offsets: {format_truncated_list(group)} apply to the same hazard, so all or none must be functions."
            )
    return {h: group for h, group in grouped.items() if group}


def register_functions(fingerprint: str, offsets: OffsetsByHazard) -> dict[str, Any] | None:
    """Keep the offsets that are functions for `from_trace`, and return the trace's record of them."""
    functions = {h: group for h, group in offsets.items() if all(map(callable, group.values()))}
    if not functions:
        return None
    token = uuid.uuid4().hex
    _RECENT_BUILDS.appendleft(_BuildRecord(token, fingerprint, functions))
    return {"token": token, "fingerprint": fingerprint, "hazards": list(functions)}


def declare_offset(offsets: Mapping[str, Any], covariates: pd.DataFrame) -> Any:
    """Return the sum of one hazard's offsets, in the active model."""
    model = pm.modelcontext(None)
    names_before = set(model.named_vars)
    total = _sum_offsets(offsets, covariates)
    if created := set(model.named_vars) - names_before:
        raise ModelError(
            f"offsets: a function creates the variables {format_truncated_list(sorted(created))}. "
            "It is called again to compute effects, so create them outside it."
        )
    if _has_missing_data(total):
        raise DataError(
            f"offsets: {format_truncated_list(offsets)} depends on missing values. Impute them, or drop those subjects."
        )
    return total


def recover_functions(
    record: dict[str, Any], data: FollowUp, trace: xr.Dataset, observed: np.ndarray
) -> OffsetFunctions:
    """Return the functions of the trace's build. They must reproduce the `observed` (chains, draws, hazards, subjects).

    A trace from another process takes those of any builds of the same model, if they all read the same columns.
    """
    covariates = data.get_entry_covariates()
    trace = trace.transpose("chain", "draw", ...)
    probe = np.linspace(0, trace.sizes["draw"] - 1, _PROBE_DRAW_COUNT).astype(int)
    builds = [build for build in _RECENT_BUILDS if build.token == record["token"]]
    builds = builds or [build for build in _RECENT_BUILDS if build.fingerprint == record["fingerprint"]]
    candidates = []
    for build in builds:
        evaluator = _OffsetEvaluator(build.functions, covariates, trace, trace.isel(draw=probe))
        if list(build.functions) == record["hazards"] and evaluator.matches_draws(observed[:, probe]):
            dependents = evaluator.find_dependents()
            candidates.append(OffsetFunctions(tuple(build.functions), dependents, evaluator.evaluate_assignment))
    if not candidates or any(each.dependents != candidates[0].dependents for each in candidates):
        raise ModelError(
            "An offset of this trace is a function, and no single function in this process reproduces its draws. A "
            "value that it uses may have changed. In a new process, run only the code that built this model, without "
            "sampling, and pass the trace with all its variables."
        )
    return candidates[0]


@dataclass(frozen=True, eq=False)
class _OffsetEvaluator:
    """Evaluates the offset functions on the draws of `trace`. `probe` has a few of them, for quick comparisons."""

    functions: OffsetsByHazard
    covariates: pd.DataFrame
    trace: xr.Dataset
    probe: xr.Dataset

    def matches_draws(self, observed: np.ndarray) -> bool:
        """Return whether the functions reproduce the `observed` offsets on the draws of `probe`."""
        try:
            return np.allclose(self._evaluate_offsets(self.covariates, self.probe), observed)
        except ModelError:
            return False

    def find_dependents(self) -> dict[str, list[int]]:
        """Return, for each column that a function reads, the hazards whose offset fails or changes without it."""
        dependents: dict[str, list[int]] = {}
        for hazard, group in self.functions.items():
            evaluator = replace(self, functions={hazard: group})
            observed = evaluator._evaluate_offsets(self.covariates, self.probe)
            for name in self.covariates:
                if not replace(evaluator, covariates=self.covariates.drop(columns=name)).matches_draws(observed):
                    dependents.setdefault(name, []).append(hazard)
        return dependents

    def evaluate_assignment(self, values: Mapping[str, Any]) -> np.ndarray:
        """Return the offsets' draws with these covariate `values` for all subjects.

        Raise a `ModelError` if a subject's offset depends on other subjects' values.
        """
        all_subjects = np.ones(len(self.covariates), bool)
        expected = self._evaluate_offsets(self._assign_covariates(values, all_subjects), self.probe)
        half = np.random.default_rng(0).random(len(all_subjects)) < 0.5
        for subjects in (half, ~half):
            actual = self._evaluate_offsets(self._assign_covariates(values, subjects), self.probe)
            if not np.allclose(actual[..., subjects], expected[..., subjects]):
                raise ModelError(
                    f"offsets: a subject's offset depends on other subjects' {format_truncated_list(values)}, "
                    "as when the function subtracts that column's mean. Compute such constants outside the function."
                )
        return self._evaluate_offsets(self._assign_covariates(values, all_subjects), self.trace)

    def _assign_covariates(self, values: Mapping[str, Any], subjects: np.ndarray) -> pd.DataFrame:
        columns = {}
        for name, value in values.items():
            column = self.covariates[name]
            if column.dtype.kind in "iub" and value % 1:
                column = column.astype(float)
            columns[name] = column.mask(subjects, bool(value) if column.dtype.kind == "b" else value)
        return self.covariates.assign(**columns)

    def _evaluate_offsets(self, covariates: pd.DataFrame, draws: xr.Dataset) -> np.ndarray:
        """Return the (chains, draws, hazards, subjects) offsets for `covariates`."""
        offsets = pt.stack([_sum_offsets(group, covariates) for group in self.functions.values()])
        named = [variable for variable in ancestors([offsets]) if variable.name in draws]
        inputs = [variable for variable in ancestors([offsets], blockers=named) if variable.name in draws]
        evaluate = pytensor.function(inputs, offsets, mode=UNCOMPILED_MODE, allow_input_downcast=True)
        arrays = [draws[variable.name].values for variable in inputs]
        result = np.empty((draws.sizes["chain"], draws.sizes["draw"], len(self.functions), len(covariates)))
        for index in np.ndindex(result.shape[:2]):
            result[index] = evaluate(*(array[index] for array in arrays))
        if not np.isfinite(result).all():
            raise ModelError("offsets: a function returns missing or infinite values for these covariates.")
        return result


def _sum_offsets(offsets: Mapping[str, Any], covariates: pd.DataFrame) -> Any:
    values = {
        key: _call_offset_function(offset, covariates, key) if callable(offset) else offset
        for key, offset in offsets.items()
    }
    return pt.add(*(_convert_to_tensor(offset, covariates.index, key) for key, offset in values.items()))


def _call_offset_function(function: Callable[[pd.DataFrame], Any], covariates: pd.DataFrame, key: str) -> Any:
    try:
        return function(covariates.copy())
    except (LookupError, AttributeError, NameError, TypeError, ValueError) as error:
        raise ModelError(f"offsets: the function for {key} fails on the covariates: {error!r}") from error


def _convert_to_tensor(offset: Any, ids: pd.Index, key: str) -> Any:
    if isinstance(offset, pd.Series):
        offset = _align_series(offset, ids, key)
    offset = pt.as_tensor(offset).astype("float64")
    if offset.ndim != 1 or offset.type.shape[0] not in (None, len(ids)):
        raise ModelError(
            f"offsets: {key} must have one value for each of the {len(ids):,} subjects, in the order of events.ids; "
            f"got shape {offset.type.shape}."
        )
    return pt.specify_shape(offset, len(ids))


def _align_series(offset: pd.Series, ids: pd.Index, key: str) -> np.ndarray:
    """Return the values of `offset` in the order of `ids`. An index of row numbers does not identify subjects."""
    index = offset.index
    may_be_row_numbers = index.name is None and index.dtype.kind in "iu" and (0 in index or len(index) != len(ids))
    is_in_order = not isinstance(index, pd.RangeIndex) and index.equals(ids)  # then ids and row order agree
    rows = np.array([NO_MATCH])
    if index.is_unique and (is_in_order or not may_be_row_numbers):
        rows = match_keys(ids, index, f"offsets: some ids in the index of {key}")
    if (rows == NO_MATCH).any():
        raise ModelError(
            f"offsets: the index of {key} must be named, and hold each of events.ids once. Set it with set_index, "
            "take the column from events.covariates, or pass an array in the order of events.ids."
        )
    return offset.to_numpy(float, na_value=np.nan)[rows]


def _has_missing_data(tensor: Any) -> bool:
    """Return whether `tensor` is computed from data with NaNs that the model does not impute."""
    sources = list(ancestors([tensor]))
    arrays = [source.data for source in sources if isinstance(source, TensorConstant)]
    arrays += [source.get_value() for source in sources if isinstance(source, TensorSharedVariable)]
    if not any(np.isnan(array).any() for array in arrays):
        return False
    try:  # the user's model may impute them
        return bool(np.isnan(pm.draw(tensor, random_seed=0, mode=UNCOMPILED_MODE)).any())
    except NotImplementedError:  # nothing can be drawn from a flat prior
        return False
