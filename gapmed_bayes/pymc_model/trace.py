"""Conversion of a built model's trace to a `Posterior`.

`build` stores metadata in the model's data, which PyMC copies to the trace. It identifies the model and the data.
"""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from gapmed_bayes.core.errors import DataError, ModelError, format_truncated_list
from gapmed_bayes.core.jit import with_one_blas_thread
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.inference import sampling
from gapmed_bayes.inference.fitting import describe_modes
from gapmed_bayes.inference.log_posterior import build_log_posterior
from gapmed_bayes.inference.modes import find_modes
from gapmed_bayes.inference.nutpie_adapter import NUTPIE_STAT_NAMES
from gapmed_bayes.inference.posterior import CustomModelInfo, Diagnostics, FitOptions, ModeRecord, Posterior
from gapmed_bayes.inference.sampling import compute_convergence_diagnostics, select_monitored_draws
from gapmed_bayes.likelihood.kernel import estimate_quadrature_error
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, pack_likelihood_data
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.design_builder import list_model_columns
from gapmed_bayes.model.priors.joint_prior import format_variable_name, get_parameter_bounds
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.priors.pymc_variables import format_site_effect_name
from gapmed_bayes.model.resolved_model import ResolvedModel, resolve_cuts, resolve_episode_spec, resolve_model
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.pymc_model.offsets import OffsetsByHazard, recover_functions, register_functions

METADATA_NAME = "gapmed_bayes_record"
# A built model cannot refine its quadrature during sampling, so it starts at a finer level.
QUADRATURE_LEVEL = 1
_LATENT_VARIABLE_NAMES = ("frailty", "standardised_frailty", "own_frailty")


def format_offset_name(event: str) -> str:
    return format_variable_name("offset", event)


def validate_unweighted(data: FollowUp, method_name: str) -> None:
    """Raise a `ModelError` that names `method_name` if `data` has weights."""
    if data.weights is not None:
        raise ModelError(
            f"{method_name} with weights is not supported: the weighted posterior has the wrong covariance. "
            "Use fit(engine='pymc'), which applies the sandwich correction."
        )


def encode_metadata(
    spec: Spec, data: FollowUp, priors: Mapping[str, Prior], custom_indices: list[int], offsets: OffsetsByHazard
) -> np.ndarray:
    """Return a build's metadata as an array of JSON bytes.

    `priors` has all the chosen priors, and `custom_indices` the prior parameters that the user's variables replace.
    """
    serialized_priors = {key: prior.model_dump() for key, prior in priors.items()}
    fingerprint = _compute_fingerprint(spec, data)
    metadata: dict[str, Any] = {
        "fingerprint": fingerprint,
        "priors": serialized_priors,
        "own": custom_indices,
        "offsets": list(offsets),
        "offset_functions": register_functions(fingerprint, offsets),
        "time_varying": spec.has_time_varying_terms,
    }
    return np.frombuffer(json.dumps(metadata).encode(), np.uint8).astype(np.int32)


def _compute_fingerprint(spec: Spec, data: FollowUp) -> str:
    """Return a SHA-256 hash of `spec`, the events, the measurements and the covariates that it uses."""
    covariate_intervals = data.covariates.select_columns(list_model_columns(spec, data.covariates.columns))
    digest = hashlib.sha256(json.dumps(spec.model_dump(), sort_keys=True).encode())
    for array in (data.exit, data.cause, covariate_intervals.start, *vars(data.recurrences).values()):
        digest.update(np.asarray(array, float).tobytes())
    for name, times in data.intercurrent.items():
        digest.update(name.encode() + np.asarray(times, float).tobytes())
    for name, marker in data.markers.items():
        digest.update(name.encode() + np.array([marker.subject, marker.time, marker.value], float).tobytes())
    if data.dropped_out is not None:
        digest.update(data.dropped_out.tobytes())
    digest.update(covariate_intervals.table.to_csv().encode())
    return digest.hexdigest()


@with_one_blas_thread
def convert_trace(spec: Spec, data: FollowUp, trace: Any, seed: int) -> Posterior:
    """Validate `trace` against `spec` and `data`, and return its draws and diagnostics as a `Posterior`."""
    validate_unweighted(data, "from_trace")
    metadata, prefix = _read_metadata(trace, _compute_fingerprint(spec, data))
    if "time_varying" not in metadata:  # the trace is from a release before 0.4
        spec = resolve_cuts(resolve_episode_spec(spec, data), data, quantiles_only=True).with_time_varying(False)
    model = resolve_model(spec.replace(priors=metadata["priors"]), data)
    if metadata["offsets"]:
        model = replace(model, design=model.design.with_offsets(data.ids, metadata["offsets"]))
    _validate_no_interventions(model, trace, prefix)
    draws = _align_draws(model, data, trace["posterior"].to_dataset(), prefix)
    parameter_vectors = _extract_parameter_vectors(model, draws)
    options = FitOptions(seed=seed, chains=draws.sizes["chain"], draws=draws.sizes["draw"], engine="pymc")
    functions = None
    if functions_record := metadata.get("offset_functions"):
        names = [format_offset_name(model.design.hazards[h].event) for h in functions_record["hazards"]]
        observed = np.stack([draws[name].values for name in names], axis=-2)
        functions = recover_functions(functions_record, data, trace["posterior"].to_dataset(), observed)
    custom_model = CustomModelInfo(tuple(metadata["own"]), _select_custom_variables(model, draws), functions)

    packed = pack_likelihood_data(model, data, QUADRATURE_LEVEL)
    flat_draws = parameter_vectors.reshape(-1, parameter_vectors.shape[-1])
    stats = _extract_sampler_statistics(trace)
    monitored_draws = select_monitored_draws(model, parameter_vectors) | _split_into_scalars(custom_model.variables)
    convergence = compute_convergence_diagnostics(monitored_draws, stats.get("diverging", np.zeros(1)))
    test_vectors = flat_draws[:: len(flat_draws) // 8]
    diagnostics = Diagnostics(
        quadrature_level=QUADRATURE_LEVEL,
        integral_error=estimate_quadrature_error(model, data, packed, QUADRATURE_LEVEL, test_vectors),
        modes=[] if custom_model.priors else _find_mode_records(model, packed, flat_draws),
        convergence=convergence.replace(sampler="your own"),
    )
    return Posterior(model, data, options, parameter_vectors, flat_draws.mean(axis=0), stats, diagnostics, custom_model)


def _read_metadata(trace: Any, fingerprint: str) -> tuple[dict[str, Any], str]:
    """Return the metadata that matches `fingerprint`, and the prefix that a named `pm.Model` gives its variables."""
    if not isinstance(trace, xr.DataTree) or "posterior" not in trace:
        raise ModelError(f"trace must be the DataTree from pm.sample, with its posterior; got {type(trace).__name__}.")
    if not {"chain", "draw"} <= set(trace["posterior"].dims):
        raise ModelError("The trace must have chain and draw dimensions. Select with a list, as in sel(chain=[0]).")
    constants = trace["constant_data"].data_vars if "constant_data" in trace else {}
    records = {str(name): array for name, array in constants.items() if str(name).endswith(METADATA_NAME)}
    if not records:
        raise ModelError(
            f"The trace's constant_data has no {METADATA_NAME}. Run pm.sample on the result of model.build."
        )
    if "sample_stats" not in trace:
        raise ModelError(
            "The trace has no sample_stats, so its draws are not from MCMC. The accuracy of a variational "
            "approximation cannot be diagnosed. Use pm.sample."
        )
    for name, array in records.items():
        metadata = json.loads(array.values.astype(np.uint8).tobytes())
        if metadata["fingerprint"] == fingerprint:
            return metadata, name.removesuffix(METADATA_NAME)
    raise DataError("The trace was built from another model or other events. Use those that were passed to build.")


def _validate_no_interventions(model: ResolvedModel, trace: xr.DataTree, prefix: str) -> None:
    """Raise a `ModelError` if `pm.do` turned one of the model's variables into data.

    On a deterministic that only reports others, such as delta1, that would change nothing.
    """
    if intervened := [name for name in _get_model_variable_names(model) if prefix + name in trace["constant_data"]]:
        raise ModelError(
            f"{format_truncated_list(intervened)} was set by pm.do. Fix a parameter with gm.Prior('Fixed', value=...)."
        )


def _align_draws(model: ResolvedModel, data: FollowUp, draws: xr.Dataset, prefix: str) -> xr.Dataset:
    """Return `draws` without `prefix` in their names, and with terms, sites and subjects in the model's order."""
    design = model.design
    expected_coords: dict[str, Any] = parameter_transforms.get_coords(design)
    if design.sites is not None:
        expected_coords["site"] = list(map(str, design.sites.levels))
    if design.offsets is not None:
        expected_coords["subject"] = data.ids
    for dimension in expected_coords.keys() & draws.indexes.keys():
        if absent := [label for label in expected_coords[dimension] if label not in draws.indexes[dimension]]:
            raise ModelError(
                f"The trace lacks {format_truncated_list(absent)} in {dimension}. Subset only chain and draw."
            )
        draws = draws.sel({dimension: expected_coords[dimension]})
    for dimension in expected_coords:
        if dimension in draws.coords and not draws[dimension].ndim:
            raise ModelError(f"The trace lacks the dimension {dimension}. Subset only chain and draw.")
    names = {name: str(name).removeprefix(prefix) for name in draws.data_vars}
    return draws.transpose("chain", "draw", ...).rename_vars(names)


def _extract_parameter_vectors(model: ResolvedModel, draws: xr.Dataset) -> np.ndarray:
    """Validate `draws`, and return them as a (chains, draws, parameter vector) array."""
    design = model.design
    group_effect_indices: dict[str, Any] = {}
    for format_name, group_effects in ((format_site_effect_name, design.sites), (format_offset_name, design.offsets)):
        if group_effects is not None:
            names = map(format_name, design.list_events(group_effects))
            group_effect_indices |= zip(names, group_effects.indices.T, strict=True)
    hyperparameters = {name: design.size + k for k, name in enumerate(model.priors.hyperpriors)}
    required_names = [*parameter_transforms.get_group_labels(design), *group_effect_indices, *hyperparameters]
    if missing := [name for name in required_names if name not in draws]:
        raise ModelError(f"The trace lacks {format_truncated_list(missing)}. Sample without var_names.")

    for group in parameter_transforms.get_group_labels(design):
        lower, upper = get_parameter_bounds(group)
        if (draws[group] < lower).any() or (draws[group] > upper).any():
            raise ModelError(f"The trace has {group} outside {lower:g} to {upper:g}. Use a bounded variable.")

    parameter_vectors = np.zeros((draws.sizes["chain"], draws.sizes["draw"], len(model.names)))
    named = {name: draws[name].values for name in required_names}
    parameter_vectors[..., : len(design.parameters)] = parameter_transforms.from_named_parameters(design, named)
    for name, indices in (group_effect_indices | hyperparameters).items():
        parameter_vectors[..., indices] = draws[name].values
    if not np.isfinite(parameter_vectors).all():
        raise DataError("The trace has missing or infinite draws, as after an interrupted run. Sample it again.")
    return parameter_vectors


def _get_model_variable_names(model: ResolvedModel) -> set[str]:
    named = parameter_transforms.to_named_parameters(model.design, np.ones(len(model.names)))
    return {*(name.group for name in model.priors.names), *named, *model.priors.hyperpriors}


def _select_custom_variables(model: ResolvedModel, draws: xr.Dataset) -> xr.Dataset:
    """Return the user's variables: those that are neither in the parameter vector nor derived from it."""
    model_names = _get_model_variable_names(model)
    if "standardised_frailty" in draws:
        model_names.update(_LATENT_VARIABLE_NAMES)
    member_prefixes = tuple(f"{group}[" for group in (*model_names, "site_effect", "offset"))
    custom_names = [
        name for name in draws.data_vars if name not in model_names and not str(name).startswith(member_prefixes)
    ]
    chain_indices = np.arange(draws.sizes["chain"])
    draw_indices = np.arange(draws.sizes["draw"])
    return draws[custom_names].drop_attrs().assign_coords(chain=chain_indices, draw=draw_indices)


def _split_into_scalars(variables: xr.Dataset) -> dict[str, np.ndarray]:
    """Return the draws of each entry of `variables` that varies.

    Variables with over 100 entries, such as one for each subject, are skipped: their convergence shows in the others.
    """
    scalars = {}
    for name, variable in variables.items():
        entries = variable.values.reshape(*variable.shape[:2], -1).astype(float)
        for k in range(entries.shape[-1] if entries.shape[-1] <= 100 else 0):
            scalars[f"{name}[{k}]" if variable.ndim > 2 else str(name)] = entries[..., k]
    return {name: draws for name, draws in scalars.items() if np.ptp(draws) > 0}


def _extract_sampler_statistics(trace: xr.DataTree) -> dict[str, np.ndarray]:
    """Return the sampler's statistics under ArviZ's names, which nutpie does not use."""
    sample_stats = trace["sample_stats"].data_vars
    return {
        name: sample_stats[key].values
        for name, nutpie_name in NUTPIE_STAT_NAMES.items()
        for key in (nutpie_name, name)
        if key in sample_stats
    }


def _find_mode_records(model: ResolvedModel, packed: PackedLikelihoodData, draws: np.ndarray) -> list[ModeRecord]:
    """Return the modes of the model without the user's additions, with any offsets at their posterior means."""
    log_posterior = build_log_posterior(model, packed, offsets=model.design.extract_offsets(draws.mean(axis=0)))
    modes = find_modes(log_posterior)
    thinned_draws = draws[:: max(1, len(draws) // 400)]
    positions = np.array([log_posterior.to_position(parameter_vector) for parameter_vector in thinned_draws])
    mode_weights = sampling.estimate_mode_weights(log_posterior, modes, np.random.default_rng(0))
    return describe_modes(log_posterior, modes, mode_weights, sampling.assign_modes(modes, positions))
