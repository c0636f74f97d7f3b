"""Simulation studies: their plan, replicates, performance measures and saved format.

A *record* holds one model's results in one trial, as built-in types. Each of its `ESTIMATE_COLUMNS` has an entry for
each true effect.
"""

import hashlib
import json
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import pandas as pd
from pydantic import BeforeValidator, Field, InstanceOf, model_validator
from pydantic_core import to_json
from scipy import special

from gapmed_bayes.core import atomic_io
from gapmed_bayes.core.errors import DataError, ModelError, enforce_limit, format_unknown_name
from gapmed_bayes.core.options import Names, Options, Seed, ensure_list
from gapmed_bayes.core.parallel import Progress, iter_completed
from gapmed_bayes.data.follow_up import ENTERED_IN_EPISODE, FollowUp
from gapmed_bayes.diagnostics.comparison import Weighting, compute_model_weights, compute_psis_scores
from gapmed_bayes.diagnostics.sensitivity import replace_exposure
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects, sample_model_mixture
from gapmed_bayes.effects.estimands import EFFECTS
from gapmed_bayes.effects.request import Request, get_null_value
from gapmed_bayes.effects.summaries import EFFECT_KEYS, tabulate_effects
from gapmed_bayes.inference.fitting import fit_posterior
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.model.design_builder import list_model_columns
from gapmed_bayes.model.process_defaults import add_declared_processes
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess, compute_quantiles

ESTIMATE_COLUMNS = ["estimate", "lower", "upper", "sd"]
_TRUTH_STREAM = 1

type Record = dict[str, Any]

_Z_95 = special.ndtri(0.975)
# A true effect this close to the null value differs from it only by rounding.
_NULL_TOLERANCE = 1e-12
_COUNT_COLUMNS = ["replicates", "failed", "unconverged"]

# A prior is hashed with these fields first, in this order.
_PRIOR_FIELDS = dict.fromkeys(["family", "mu", "sigma", "nu", "alpha", "beta", "value"])

FORMAT_VERSION = 2


def _parse_sample_sizes(value: Any) -> int | tuple[int, ...]:
    """Validate the sample sizes, and return the only one or a sorted tuple of the distinct ones."""
    sizes = ensure_list(value)
    if not sizes or not all(isinstance(n, int | float) and n >= 2 and n % 1 == 0 for n in sizes):
        raise ModelError(f"Give a whole number of subjects from 2 up, or a list of them, not {value!r:.80}.")
    distinct = sorted({int(n) for n in sizes})
    return distinct[0] if len(distinct) == 1 else tuple(distinct)


class ModelAverage(Options):
    """The names of the models to average, and the weighting method."""

    models: Annotated[Names, Field(min_length=2)]
    weights: Weighting = "stacking"


class StudyPlan(Options):
    """A study's data-generating process, sample sizes, models and effects."""

    truth: InstanceOf[DataGeneratingProcess]
    n: Annotated[int | tuple[int, ...], BeforeValidator(_parse_sample_sizes)]
    models: Annotated[dict[str, Spec], Field(min_length=1)]
    effects: Request
    averages: dict[str, ModelAverage] = Field(default_factory=dict)
    fit: FitOptions = Field(default_factory=FitOptions)
    replicates: Annotated[int, Field(ge=1)] = 200
    seed: Seed = 0
    assurance: bool = False

    @property
    def sizes(self) -> list[int]:
        return ensure_list(self.n)

    @property
    def defaults_version(self) -> int:
        """The version of the defaults, which increases when a default changes this study's results.

        A saved study without one has version 1. Version 3 added the time-varying terms, default cuts around an interval
        without events, and the part of the NIE through an episode at entry.
        """
        has_default_cuts = any(hazard.cuts is None for spec in self.models.values() for _, hazard in spec.hazard_specs)
        has_time_varying_terms = any(spec.has_time_varying_terms for spec in self.models.values())
        return 3 if has_default_cuts or has_time_varying_terms or ENTERED_IN_EPISODE in self.truth.design.columns else 2

    @model_validator(mode="after")
    def _validate_consistency(self) -> Self:
        enforce_limit("study replicates", self.replicates * len(self.sizes))
        enforce_limit("simulated subjects", max(self.sizes))
        if self.effects.times is None or self.effects.population is not None or self.effects.paths is not None:
            raise ModelError("effects must set times, and must not set population or paths, in a study.")
        if self.fit.seed is not None or self.effects.seed is not None:
            raise ModelError(
                "Set the study's seed instead of fit.seed or effects.seed. Each replicate's seeds derive from it."
            )
        if self.assurance and (self.truth.origin is None or self.truth.origin.deviations is None):
            raise ModelError(
                "assurance draws each truth from a posterior, so it needs fit.to_setting() with the fit's own model, "
                'or fit = "fit.nc" under [truth].'
            )
        for name, average in self.averages.items():
            if name in self.models:
                raise ModelError(f"The name {name!r} is in both models and averages. Rename one of them.")
            for model in set(average.models) - set(self.models):
                raise ModelError(format_unknown_name("model", model, self.models))
        simulated = self.truth.model
        for spec in self.models.values():
            columns = list_model_columns(spec, list(self.truth.population.table))
            for name in {*spec.markers, *spec.intercurrent} - {*simulated.markers, *simulated.intercurrent}:
                raise ModelError(f"A model has the process {name!r}, which the setting does not simulate. Remove it.")
            if spec.exposure not in (None, *columns):
                raise ModelError(f"exposure: {format_unknown_name('model column', spec.exposure, columns)}")
        return self


def tabulate_true_effects(plan: StudyPlan, parameter_vector: np.ndarray | None = None) -> pd.DataFrame:
    """Return a row for each true effect, under `parameter_vector` or by default the setting's parameters."""
    effects = plan.truth.compute_true_effects(plan.effects, parameter_vector)
    return tabulate_effects(effects, plan.effects.level).filter([*EFFECT_KEYS, "estimate"])


def run_replicate(plan: StudyPlan, effect_keys: pd.DataFrame, index: int) -> list[Record]:
    """Return the records of replicate `index`, which depend only on `plan` and `index`.

    `effect_keys` has the key columns of the true effects.
    """
    if not plan.assurance:
        return _collect_records(plan, effect_keys, index, None)
    # All sizes share the draw, so its true effects are computed once, and the curve is smoother.
    parameter_vector = plan.truth.draw_parameter_vector(np.random.default_rng([plan.seed, index, _TRUTH_STREAM]))
    try:
        replicate_truth = {"true": tabulate_true_effects(plan, parameter_vector).estimate.tolist()}
        return [record | replicate_truth for record in _collect_records(plan, effect_keys, index, parameter_vector)]
    except ModelError as error:  # under a rare draw, the recurrence process may explode
        failure = _make_failure_record(error) | {"true": [np.nan] * len(effect_keys)}
        names = [*plan.models, *plan.averages]
        return [{"replicate": index, "n": n, "model": name} | failure for n in plan.sizes for name in names]


def simulate_trial(
    plan: StudyPlan, n: int, index: int, parameter_vector: np.ndarray | None = None
) -> tuple[FollowUp, FitOptions]:
    """Return the data of replicate `index` with `n` subjects, and the fit options with its seed."""
    rng = np.random.default_rng([plan.seed, index])
    data = plan.truth.sample_trial(n, rng, parameter_vector)
    return data, plan.fit.replace(seed=rng.integers(2**31))


def _collect_records(
    plan: StudyPlan, effect_keys: pd.DataFrame, index: int, parameter_vector: np.ndarray | None
) -> list[Record]:
    """Simulate and fit a trial of each sample size, and return a record for each size and model."""
    records = []
    for n in plan.sizes:
        data, options = simulate_trial(plan, n, index, parameter_vector)
        for name, results in _fit_models(plan, data, options, effect_keys, index).items():
            records.append({"replicate": index, "n": n, "model": name} | results)
    return records


def _fit_models(
    plan: StudyPlan, data: FollowUp, options: FitOptions, effect_keys: pd.DataFrame, index: int
) -> dict[str, Record]:
    """Return the results of each model and each model average on `data`, by name."""
    averaged = {name for average in plan.averages.values() for name in average.models}
    results, effects, elpd = {}, {}, {}
    for name, spec in plan.models.items():
        try:
            model = resolve_model(replace_exposure(add_declared_processes(spec, data), plan.effects.exposure), data)
            posterior = fit_posterior(model, data, options)
            effects[name] = compute_posterior_effects([posterior], plan.effects)
            if name in averaged:
                elpd[name] = compute_psis_scores(posterior).elpd
            results[name] = _extract_estimates(effects[name], effect_keys, posterior.diagnostics.is_reliable)
        except (ValueError, ArithmeticError) as error:
            results[name] = _make_failure_record(error)
    for name, average in plan.averages.items():
        statuses = {results[model]["status"] for model in average.models}
        if "failed" in statuses:
            results[name] = _make_failure_record("One of the averaged models failed.")
            continue
        weights = compute_model_weights(np.column_stack([elpd[model] for model in average.models]), average.weights)
        mixed = sample_model_mixture([effects[model] for model in average.models], weights, index)
        results[name] = _extract_estimates(mixed, effect_keys, statuses == {"converged"})
        results[name]["weights"] = weights.tolist()
    return results


def _extract_estimates(effects: EffectDraws, effect_keys: pd.DataFrame, converged: bool) -> Record:
    """Return a record with the estimates of the effects in `effect_keys`.

    Rows are matched by key, since a model may pool the true event types or causes, or list them in another order.
    """
    table = tabulate_effects(effects, effects.request.level)
    for key in ("via", "cause"):
        if key not in table:
            table[key] = "all"
        if key not in effect_keys:
            table = table[table[key] == "all"]
    estimates = effect_keys.merge(table, on=list(effect_keys), how="left")[ESTIMATE_COLUMNS]
    return {"status": "converged" if converged else "unconverged", **estimates.to_dict("list")}


def _make_failure_record(reason: object) -> Record:
    return {"status": "failed", "error": str(reason)}


def tabulate_estimates(metadata: dict, records: list[dict]) -> pd.DataFrame:
    """Return a row for each replicate, sample size, model, effect and time. A failed fit's estimates are NaN."""
    truth = pd.DataFrame(metadata["truth"]).rename(columns={"estimate": "true"})
    size_columns = ["n"] if "n" in metadata else []  # format 1 did not save it
    table = pd.DataFrame(records, columns=["replicate", *size_columns, "model", "status", "error"])
    table = table.merge(truth, how="cross")
    for column in [*ESTIMATE_COLUMNS, "true"] if metadata.get("assurance") else ESTIMATE_COLUMNS:
        table[column] = np.ravel([record.get(column, [np.nan] * len(truth)) for record in records])
    return table


def summarize_performance(metadata: dict, records: list[dict]) -> pd.DataFrame:
    """Return the bias, coverage and power for each sample size, model, effect and time."""
    accuracy_columns = ["true", "bias", "empirical_sd", "median_posterior_sd", "coverage", "coverage_error", "width"]
    return _aggregate_performance(metadata, records).filter(
        ["n", "model", *EFFECT_KEYS, *accuracy_columns, "power", "power_error", *_COUNT_COLUMNS]
    )


def tabulate_power(metadata: dict, records: list[dict], effect: str) -> pd.DataFrame:
    """Return the power for `effect`, with the sample sizes of each curve in consecutive rows."""
    if effect not in EFFECTS:
        raise ModelError(format_unknown_name("effect", effect, EFFECTS))
    table = _aggregate_performance(metadata, records)
    table = table[table.effect == effect]
    curve = table.groupby(list(table.filter(["model", *EFFECT_KEYS])), sort=False).ngroup()
    table = table.iloc[np.argsort(curve, kind="stable")].reset_index(drop=True)
    table = table.join(compute_wilson_interval(table.power, table.fitted_count))
    power_columns = ["true", "side", "power", "mc_error", "lower", "upper", "wrong_side"]
    return table.filter(["model", *EFFECT_KEYS, "n", *power_columns, *_COUNT_COLUMNS])


def compute_wilson_interval(proportion: pd.Series, trial_count: pd.Series) -> pd.DataFrame:
    """Return Wilson's 95% interval, and its half-width divided by the normal quantile as `mc_error`.

    Unlike the usual standard error, that is not 0 at a `proportion` of 0 or 1.
    """
    trial_count = trial_count.where(trial_count > 0)
    centre = (proportion * trial_count + _Z_95**2 / 2) / (trial_count + _Z_95**2)
    error = (trial_count * proportion * (1 - proportion) + _Z_95**2 / 4) ** 0.5 / (trial_count + _Z_95**2)
    lower = (centre - _Z_95 * error).clip(0, proportion)
    upper = (centre + _Z_95 * error).clip(proportion, 1)
    return pd.DataFrame({"mc_error": error, "lower": lower, "upper": upper})


def _aggregate_performance(metadata: dict, records: list[dict]) -> pd.DataFrame:
    """Return every performance measure, aggregated over the replicates."""
    rows = tabulate_estimates(metadata, records)
    null = get_null_value(metadata["scale"])
    # The hypothesised side is that of the setting's effect, even where each replicate draws its own true effect.
    planned = np.tile(metadata["truth"]["estimate"], len(records)) - null
    side = np.select([planned > _NULL_TOLERANCE, planned < -_NULL_TOLERANCE], ["above", "below"], "either")
    above, below = rows.lower > null, rows.upper < null
    indicators = {
        "covered": (rows.lower <= rows.true) & (rows.true <= rows.upper),
        "detected": (above & (side != "below")) | (below & (side != "above")),
        "contradicted": (above & (side == "below")) | (below & (side == "above")),
    }
    rows = rows.assign(
        **{name: indicator.astype(float).where(rows.estimate.notna()) for name, indicator in indicators.items()},
        side=side,
        deviation=rows.estimate - rows.true,
        width=rows.upper - rows.lower,
        failed=rows.status == "failed",
        unconverged=rows.status == "unconverged",
    )
    table = rows.groupby(list(rows.filter(["n", "model", *EFFECT_KEYS])), sort=False).agg(
        true=("true", "mean" if metadata.get("assurance") else "first"),
        side=("side", "first"),
        bias=("deviation", "mean"),
        empirical_sd=("deviation", "std"),
        median_posterior_sd=("sd", "median"),
        coverage=("covered", "mean"),
        width=("width", "mean"),
        power=("detected", "mean"),
        wrong_side=("contradicted", "mean"),
        fitted_count=("estimate", "count"),
        replicates=("status", "size"),
        failed=("failed", "sum"),
        unconverged=("unconverged", "sum"),
    )
    table = table.reset_index()
    table["coverage_error"] = compute_wilson_interval(table.coverage, table.fitted_count).mc_error
    table["power_error"] = compute_wilson_interval(table.power, table.fitted_count).mc_error
    return table


def compute_fingerprint(plan: StudyPlan) -> str:
    """Return the SHA-256 of `plan`. It omits the number of replicates, so that a study can be extended."""
    options = plan.model_dump(exclude={"truth", "replicates"}, exclude_defaults=True)
    for model in options["models"].values():
        for name, prior in model.get("priors", {}).items():
            model["priors"][name] = {field: prior[field] for field in _PRIOR_FIELDS if field in prior} | prior
    payload = [options, _serialize_truth(plan.truth)]
    if plan.assurance:
        assert plan.truth.origin is not None and plan.truth.origin.deviations is not None
        payload.append(plan.truth.origin.deviations.round(9).tolist())
    return hashlib.sha256(json.dumps(payload).encode()).hexdigest()


def _serialize_truth(truth: DataGeneratingProcess) -> list[Any]:
    """Return the data-generating process as JSON-compatible values, rounded for hashing."""
    model = truth.model.model_dump(mode="json")
    model["priors"] = {name: _PRIOR_FIELDS | prior for name, prior in model["priors"].items()}
    table = truth.population.table
    sampled_rows = table.round(9).iloc[:: max(1, len(table) // 100)]
    covariates = [sampled_rows.to_csv(), table.describe().round(6).to_csv()]
    censoring = compute_quantiles(truth.censoring, np.linspace(0.01, 0.99, 50))
    payload = [to_json(model).decode(), truth.vector.round(9).tolist(), covariates, censoring.round(9).tolist()]
    if truth.origin is not None:
        payload.append(truth.origin.table.round(9).to_csv())
    if isinstance(truth.covariates, pd.DataFrame) and (truth.origin is not None or truth.weights is not None):
        payload.append(truth.covariates.round(9).to_csv())
    return payload


def read_study(directory: Path) -> tuple[dict, list[dict]]:
    """Return the metadata and the records of the study in `directory`."""
    metadata = _read_json(directory / "study.json")
    if metadata["format_version"] > FORMAT_VERSION:
        raise DataError(f"{directory} was written by a newer gapmed_bayes. Upgrade to open it.")
    records = [record for path in sorted(directory.glob("replicates/*.json")) for record in _read_json(path)]
    if metadata["format_version"] == 1 and "n" in metadata:  # format 1 has one size, and states it only once resumed
        (n,) = metadata["n"]
        records = [{"n": n} | record for record in records]
    return metadata, records


def open_study(directory: Path, metadata: dict) -> tuple[dict, list[dict]]:
    """Create or resume the study that `metadata` describes, and return the result of `read_study`.

    Raise a `ModelError` if `directory` holds a different study.
    """
    if not (directory / "study.json").exists() and not list(directory.glob("replicates/*.json")):
        _write_json(directory / "study.json", metadata)
    saved = _read_json(directory / "study.json")
    if saved["format_version"] <= FORMAT_VERSION:
        _validate_same_study(directory, saved, metadata)
        if "n" not in saved:
            _write_json(directory / "study.json", saved | {"n": metadata["n"]})
    return read_study(directory)


def save_replicate(directory: Path, index: int, records: list[dict]) -> None:
    _write_json(directory / "replicates" / f"{index:06d}.json", records)


def _validate_same_study(directory: Path, saved: dict, metadata: dict) -> None:
    """Raise a `ModelError` if `saved` and `metadata` differ in their defaults version or fingerprint."""
    if saved.get("defaults", 1) != metadata["defaults"]:
        raise ModelError(
            f"{directory} holds results from other default priors, terms or cuts, so it cannot be resumed. "
            "Open it with load_study, or run the study in another directory."
        )
    if saved["fingerprint"] != metadata["fingerprint"]:
        raise ModelError(f"{directory} holds the results of a different study. Delete it or choose another directory.")


def _write_json(path: Path, content: Any) -> None:
    atomic_io.write_bytes(path, json.dumps(content).encode())


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise DataError(f"{path} is missing or damaged ({error}).") from None


def run_replicates(
    plan: StudyPlan, directory: Path | None, executor: Executor | None, progress: Progress
) -> tuple[dict, list[dict]]:
    """Return the study's metadata and records. Replicates already saved in `directory` are not run again."""
    truth = tabulate_true_effects(plan)
    metadata = {
        "format_version": FORMAT_VERSION,
        "fingerprint": compute_fingerprint(plan),
        "defaults": plan.defaults_version,
        "n": plan.sizes,
        "assurance": plan.assurance,
        "level": plan.effects.level,
        "scale": plan.effects.scale,
        "time_unit": plan.truth.time_unit,
        "truth": truth.to_dict("list"),
    }
    completed: list[dict] = []
    if directory is not None:
        metadata, completed = open_study(directory, metadata)
    pending = sorted(set(range(plan.replicates)) - {record["replicate"] for record in completed})
    run_one = partial(run_replicate, plan, truth.drop(columns="estimate"))
    for index, records in iter_completed(run_one, pending, executor, progress, "Replicates"):
        completed += records
        if directory is not None:
            save_replicate(directory, pending[index], records)
    requested = [record for record in completed if record["replicate"] < plan.replicates]
    return metadata, sorted(requested, key=lambda record: record["replicate"])
