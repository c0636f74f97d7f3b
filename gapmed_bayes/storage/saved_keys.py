"""The keys of a saved fit, each mapped to the attribute that it holds. An attribute can be renamed; a key cannot.

Specifications, fit options and labels are saved under the names of their public options.
"""

from collections.abc import Mapping
from typing import Any

from gapmed_bayes.inference.posterior import ConvergenceDiagnostics, Diagnostics, ModeRecord

PRIOR_ARRAYS = {
    "prior_combinations": "contrast_matrix",
    "prior_origin": "origin",
    "prior_unit": "unit",
    "prior_mirrored": "is_sign_symmetric",
}
RECURRENCE_ARRAYS = {
    "recurrence_subject": "subject",
    "recurrence_time": "time",
    "recurrence_kind": "kind",
    "recurrence_end": "end",
    "recurrence_entry_end": "entry_end",
}
# The keys of a marker's arrays have the prefix "marker_INDEX_".
MEASUREMENT_ARRAYS = {"subject": "subject", "time": "time", "value": "value"}
FOLLOW_UP_FIELDS = {
    "types": "types",
    "causes": "causes",
    "time_unit": "time_unit",
    "notes": "notes",
    "about": "about",
    "ties": "ties",
    "weights_column": "weights_column",
    "adjustments": "adjustments",
    "randomised_columns": "randomised_columns",
}
_DIAGNOSTICS_FIELDS = {
    "precision": "quadrature_level",
    "integral_error": "integral_error",
    "modes": "modes",
    "health": "convergence",
    "pareto_k": "pareto_k",
    "importance_efficiency": "importance_efficiency",
    "resampled_ess": "resampled_ess",
    "max_log_likelihood": "max_log_likelihood",
    "effective_parameters": "effective_parameters",
}
_MODE_FIELDS = {
    "log_density": "log_density",
    "share": "mass",
    "drawn": "draw_fraction",
    "frailty_scale": "frailty_scale",
    "loading": "loading",
    "valley": "barrier_height",
}
_CONVERGENCE_FIELDS = {
    "rhat": "rhat",
    "bulk_ess": "bulk_ess",
    "tail_ess": "tail_ess",
    "divergences": "divergences",
    "worst": "worst",
    "rounds": "rounds",
    "sampler": "sampler",
}


def encode_attributes(instance: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the attributes of `instance` by saved key."""
    return {key: getattr(instance, attribute) for key, attribute in keys.items()}


def decode_attributes(record: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Return the values in `record` by attribute name. An older format lacks some keys."""
    return {attribute: record[key] for key, attribute in keys.items() if key in record}


def encode_diagnostics(diagnostics: Diagnostics) -> dict[str, Any]:
    record = encode_attributes(diagnostics, _DIAGNOSTICS_FIELDS)
    record["modes"] = [encode_attributes(mode, _MODE_FIELDS) for mode in diagnostics.modes]
    if diagnostics.convergence is not None:
        record["health"] = encode_attributes(diagnostics.convergence, _CONVERGENCE_FIELDS)
    return record


def decode_diagnostics(record: Mapping[str, Any]) -> Diagnostics:
    fields = decode_attributes(record, _DIAGNOSTICS_FIELDS)
    fields["modes"] = [ModeRecord(**decode_attributes(mode, _MODE_FIELDS)) for mode in record["modes"]]
    if record.get("health") is not None:
        fields["convergence"] = ConvergenceDiagnostics(**decode_attributes(record["health"], _CONVERGENCE_FIELDS))
    return Diagnostics(**fields)
