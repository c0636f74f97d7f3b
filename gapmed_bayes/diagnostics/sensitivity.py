"""Sensitivity analyses: variants of the model, and their refits."""

import math
import operator
import re
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal, Self

import numpy as np
import pandas as pd
from pydantic import ConfigDict, model_validator

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.options import Levels, Options, convert_whole_float
from gapmed_bayes.core.parallel import Progress, map_tasks
from gapmed_bayes.diagnostics import comparison, dropout
from gapmed_bayes.diagnostics.results import call_capturing_error
from gapmed_bayes.effects.effect_draws import (
    EffectDraws,
    compute_lagged_effects,
    compute_posterior_effects,
    sample_model_mixture,
)
from gapmed_bayes.effects.monte_carlo.error_control import BAND_DRAW_ERROR, DRAW_ERROR
from gapmed_bayes.effects.request import Request
from gapmed_bayes.effects.summaries import tabulate_effects
from gapmed_bayes.inference.fitting import fit_imputations, fit_preferring_laplace, have_converged
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.formulas.formula_parser import quote_column
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.process_specs import HazardSpec, Intercurrent
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.frailty import FAMILIES
from gapmed_bayes.model.terms.states import INTERCURRENT_EFFECT
from gapmed_bayes.model.terms.time_varying import (
    EXPOSURE_BY_HISTORY,
    SHRINKAGE_GROUPS,
)

Assumption = Literal["frailty", "mediator", "confounding", "cuts", "acute", "dropout"]
AS_FITTED = "as fitted"
_MEDIATORS = (
    "count",
    "count + aftermath",
    "any + aftermath",
    "log1p(count) + aftermath",
    mediator_formula.DEFAULT_MEDIATOR,
)
_MEDIATOR_GROUPS = ("mediator_coef", *mediator_formula.GROUPS, f"{EXPOSURE_BY_HISTORY}[")

_MAX_RATIO = 1000  # of the hazard of death after dropout

STACKED = "stacked"
# The data reject a variant that predicts worse than the best by this much, and by this many standard errors.
_REJECTED_ELPD, _REJECTED_STANDARD_ERRORS = 4, 2
# A refit's effects use this many of its draws, which puts an interval's limits within about a tenth of an SD.
_EFFECT_DRAW_COUNT = 1000
_MAX_REFIT_DRAW_COUNT = 2000  # enough for the sampling check, and for LOO


class SensitivityRequest(Options):
    """The assumption `to` that a sensitivity analysis varies, and the `values` to try (None for the defaults)."""

    to: Assumption
    values: Levels | None = None

    model_config = ConfigDict(allow_inf_nan=True)

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if self.values is not None and not self.values:
            raise ModelError(f"values is empty for to={self.to!r}. Give at least one value, or None for the defaults.")
        lags = self.values or () if self.to == "acute" else ()
        if not all(isinstance(lag, int | float) and lag >= 0 for lag in lags):
            raise ModelError(f"values must be non-negative lags or inf for to='acute'; got {list(lags)}.")
        ratios = self.values or () if self.to == "dropout" else ()
        if not all(isinstance(ratio, int | float) and 1 / _MAX_RATIO <= ratio <= _MAX_RATIO for ratio in ratios):
            limits = f"from {1 / _MAX_RATIO:g} to {_MAX_RATIO}"
            raise ModelError(f"values must be hazard ratios {limits} for to='dropout'; got {list(ratios)}.")
        return self


@dataclass(frozen=True, eq=False)
class Sensitivity:
    """The result of a sensitivity analysis. `table` has the effects of each variant, labelled in `key_columns`."""

    to: Assumption
    table: pd.DataFrame
    effects: dict[object, EffectDraws]
    sentence: str
    tipping_points: tuple[float, ...] | tuple[dropout.TippingPoint, ...] = ()

    @property
    def key_columns(self) -> list[str]:
        """The columns of `table` whose values are the keys of `effects`."""
        return _list_key_columns(self.to)


@dataclass(frozen=True, eq=False)
class VariantResult:
    """The results of one variant.

    `elpd` has each subject's LOO score, if it was requested. `frailty_sd` is SD(ν) divided by the frailty's scale.
    """

    effects: EffectDraws
    converged: bool
    elpd: np.ndarray = field(default_factory=lambda: np.empty(0))
    frailty_sd: float = 1.0


# The variants that every report needs, by assumption and label. An analysis that also has one reuses it.
ZERO_LOADING_KEY, LASTING_KEY = ("confounding", 0), ("acute", math.inf)
type VariantCache = dict[tuple[str, object], VariantResult]


def choose_lags(design: Design, request: SensitivityRequest) -> list[float]:
    """Return the requested lags, sorted. The default is 0, up to four of the model's windows, and infinity."""
    shorter = design.windows[:-1]
    stride = max(1, math.ceil(len(shorter) / 4))
    chosen = shorter[::-stride]
    return sorted({float(lag) for lag in request.values or (0, *chosen, math.inf)})


def build_variants(spec: Spec, request: SensitivityRequest) -> dict[object, Spec]:
    """Return the specifications to refit, by label."""
    values = request.values
    if request.to == "dropout":
        dropout.validate_dropout(spec)
    if request.to in ("acute", "dropout"):
        return {}
    if request.to == "frailty":
        return {family: _replace_frailty(spec, str(family)) for family in values or FAMILIES}
    if request.to == "mediator":
        forms = values or [_adapt_mediator(spec, form) for form in _MEDIATORS]
        changed = {form: _replace_mediator(spec, form) for form in forms}
        fitted = {hazard_spec.mediator for hazard_spec in spec.terminal.values()}
        return changed | {(fitted.pop() or "none") if len(fitted) == 1 else AS_FITTED: spec}
    if request.to == "cuts":
        without_step_priors = drop_priors(spec, *(f"{role}_step[" for role in Role))
        has_splines = any(hazard_spec.baseline == "spline" for _, hazard_spec in spec.hazard_specs)
        default_counts = (1, 2, 4, 6) if has_splines else (2, 5, 10, 20)
        piece_counts = map(convert_whole_float, values or default_counts)
        return {AS_FITTED: spec} | {f"{n} pieces": _replace_cuts(without_step_priors, n) for n in piece_counts}
    if spec.frailty == "none":
        raise ModelError("to='confounding' needs a model with a frailty; got frailty='none'. Fit frailty='normal'.")
    spec = share_frailty(drop_priors(spec, "loading"), replacing="none")
    fixed_priors = [Prior("Fixed", value=value) for value in values or (-0.5, 0, 0.5, 1, 1.5, 2, 2.5)]
    by_value = {prior.arguments["value"]: prior for prior in fixed_priors}
    return {value: spec.replace(priors=spec.priors | {"loading": by_value[value]}) for value in sorted(by_value)}


def build_mechanism_variants(spec: Spec) -> dict[str, Spec]:
    """Return the models in which recurrences predict death through shared frailty, a causal effect, or both."""
    if spec.frailty == "none":
        raise ModelError("compare_mechanisms needs a model with a frailty; got frailty='none'. Fit frailty='normal'.")
    if not all(hazard_spec.terms for hazard_spec in spec.terminal.values()):
        raise ModelError("compare_mechanisms needs a mediator for every cause; got mediator=None. Set a mediator.")
    both = drop_priors(spec, "count_loading", "own_loading").with_terminal(association="shared")
    specs = {
        "confounding only": _replace_mediator(both, None),
        "causal only": drop_priors(both, "loading").with_terminal(association="none"),
        "both": both,
    }
    if len(spec.recurrent) == 1:
        specs["both, with interaction"] = drop_priors(spec, "own_loading").with_terminal(association="interaction")
    return specs


def replace_exposure(spec: Spec, exposure: str) -> Spec:
    """Return `spec` for `exposure`, without the arms of any other exposure, or the priors on its single terms.

    That other exposure becomes a covariate of each hazard whose `arms` it defined.
    """
    if spec.exposure is None or spec.exposure == exposure:
        return spec.with_exposure(exposure)
    previous = quote_column(spec.exposure)

    def remove_arms(_: str, hazard_spec: HazardSpec) -> HazardSpec:
        if not isinstance(hazard_spec, Intercurrent) or hazard_spec.arms is None:
            return hazard_spec
        is_covariate = re.search(rf"(?<![\w.]){re.escape(previous)}(?![\w.])", hazard_spec.formula)
        return hazard_spec.replace(arms=None, formula=hazard_spec.formula + ("" if is_covariate else f" + {previous}"))

    groups = [*(group for group in SHRINKAGE_GROUPS if "exposure" in group), INTERCURRENT_EFFECT]
    return drop_priors(spec, *(f"{group}[" for group in groups)).map_hazard_specs(remove_arms).with_exposure(exposure)


def _replace_mediator(spec: Spec, mediator: object) -> Spec:
    """Return `spec` with another `mediator`. Whether it has time-varying terms is unchanged."""
    variant = drop_priors(spec, *_MEDIATOR_GROUPS).with_terminal(mediator=mediator)
    return variant.with_time_varying(spec.has_time_varying_terms)


def _replace_frailty(spec: Spec, family: str) -> Spec:
    """Return `spec` with the frailty `family`, without the priors and options that no longer apply."""
    if family == spec.frailty:
        return spec
    spec = drop_priors(spec, "frailty_shape", "own_loading")
    if family != "none":
        return share_frailty(spec, replacing="correlated").replace(frailty=family)
    spec = drop_priors(spec, "frailty", "loading", "count_loading", *(f"{role}_loading" for role in Role))
    recurrent = {name: hazard_spec.replace(loading_by_class=False) for name, hazard_spec in spec.recurrent.items()}
    return spec.with_terminal(association="none").replace(recurrent=recurrent).replace(frailty="none")


def share_frailty(spec: Spec, replacing: str) -> Spec:
    """Return `spec` with association="shared" for each cause whose association is `replacing`."""
    terminal = {
        name: hazard_spec.replace(association="shared") if hazard_spec.association == replacing else hazard_spec
        for name, hazard_spec in spec.terminal.items()
    }
    return spec.replace(terminal=terminal)


def _replace_cuts(spec: Spec, piece_count: object) -> Spec:
    if piece_count == 1:  # a spline still has steps between its coefficients, and a constant baseline has none
        stepless = {hazard_spec.role for _, hazard_spec in spec.hazard_specs}
        stepless -= {hazard_spec.role for _, hazard_spec in spec.hazard_specs if hazard_spec.baseline == "spline"}
        spec = drop_priors(spec, *(f"{role}_step" for role in stepless))
    return spec.map_hazard_specs(lambda _, hazard_spec: hazard_spec.replace(cuts=piece_count))


def drop_priors(spec: Spec, *prefixes: str) -> Spec:
    """Return `spec` without the priors whose names start with one of `prefixes`."""
    return spec.replace(priors={name: prior for name, prior in spec.priors.items() if not name.startswith(prefixes)})


def _adapt_mediator(spec: Spec, mediator: str) -> str:
    """Return the formula `mediator`, adapted to the episodes or event types of `spec`."""
    if mediator == mediator_formula.DEFAULT_MEDIATOR:
        return mediator
    if spec.episode:
        return f"{mediator} + {mediator_formula.IN_EPISODE}"
    return mediator_formula.expand_event_types(mediator, spec.recurrent)


def run_sensitivity(
    posteriors: Sequence[Posterior],
    effects: EffectDraws,
    sensitivity_request: SensitivityRequest,
    cache: VariantCache,
    executor: Executor | None,
    progress: Progress,
) -> Sensitivity:
    """Run the variants that are not in `cache`, on `executor` if one is given, and combine the outcomes."""
    assumption = sensitivity_request.to
    tasks = build_tasks(posteriors, effects, sensitivity_request)
    pending = {label: task for label, task in tasks.items() if (assumption, label) not in cache}
    computed = map_tasks(operator.call, list(pending.values()), executor, progress, f"Sensitivity to {assumption}")
    new_outcomes = dict(zip(pending, computed, strict=True))
    for label, outcome in new_outcomes.items():
        if (assumption, label) in (ZERO_LOADING_KEY, LASTING_KEY) and isinstance(outcome, VariantResult):
            cache[assumption, label] = outcome
    outcomes = {label: new_outcomes[label] if label in pending else cache[assumption, label] for label in tasks}
    return combine_outcomes(posteriors, effects, assumption, outcomes)


def compute_lasting_effects(
    posteriors: Sequence[Posterior], effects: EffectDraws, cache: VariantCache, progress: Progress
) -> EffectDraws:
    """Return `effects` without the transient excess hazard after each recurrence."""
    if LASTING_KEY not in cache:
        lasting = compute_lagged_effects(math.inf, posteriors, effects, progress)
        cache[LASTING_KEY] = VariantResult(lasting, have_converged(posteriors))
    return cache[LASTING_KEY].effects


def build_tasks(
    posteriors: Sequence[Posterior], effects: EffectDraws, sensitivity_request: SensitivityRequest
) -> dict[object, Callable[[], VariantResult | str]]:
    """Return the task of each variant, by label. Any process can run a task."""
    if sensitivity_request.to == "acute":
        run_lag = partial(call_capturing_error, _run_lag_variant, posteriors, effects)
        return {lag: partial(run_lag, lag) for lag in choose_lags(posteriors[0].design, sensitivity_request)}
    if sensitivity_request.to == "dropout":
        dropout.validate_dropout(posteriors[0].design.spec)
        run_ratio = partial(call_capturing_error, _run_dropout_variant, posteriors, effects)
        ratios = dropout.list_variants(effects.request, sensitivity_request.values)
        return {variant: partial(run_ratio, variant) for variant in ratios}
    posteriors[0].validate_refittable(f"Sensitivity to {sensitivity_request.to}")
    needs_scores = sensitivity_request.to in ("frailty", "mediator")
    run_refit = partial(call_capturing_error, _run_refit_variant, posteriors, effects, needs_scores)
    variants = build_variants(posteriors[0].model.user_spec, sensitivity_request)
    run_zero_loading = partial(call_capturing_error, run_zero_loading_variant, posteriors, effects)
    return {
        label: partial(run_zero_loading if (sensitivity_request.to, label) == ZERO_LOADING_KEY else run_refit, spec)
        for label, spec in variants.items()
    }


def combine_outcomes(
    posteriors: Sequence[Posterior],
    effects: EffectDraws,
    assumption: Assumption,
    outcomes: dict[object, VariantResult | str],
) -> Sensitivity:
    """Return the `Sensitivity` from the outcomes of `build_tasks`. Raise a `ModelError` if every task failed."""
    results, failures = partition_results(outcomes)
    if not results:
        raise ModelError(" ".join(failures))

    if assumption == "dropout":
        return _combine_dropout_variants(posteriors, effects.request, results, failures)
    variant_table = pd.DataFrame(index=list(results))
    subject_weights = posteriors[0].data.relative_weights
    if assumption == "mediator":
        variant_table = _tabulate_loo(results, subject_weights)
    elif assumption == "frailty" and len(results) > 1:
        elpd = np.column_stack([variant.elpd for variant in results.values()])
        weights = comparison.compute_model_weights(elpd, subject_weights=subject_weights)
        variant_table["weight"] = weights
        results[STACKED] = _stack_variants(list(results.values()), weights, posteriors[0].options.seed or 0)
    tables = [_tabulate_variant(assumption, label, variant) for label, variant in results.items()]
    table = pd.concat(tables, ignore_index=True).join(variant_table, on=assumption)

    sds = {label: variant.frailty_sd for label, variant in results.items()}
    sentence, tipping_points = comparison.summarize_sensitivity(
        table, assumption, effects.request, posteriors[0].design, sds, posteriors[0].data
    )
    if unconverged := [str(label) for label, variant in results.items() if not variant.converged]:
        sentence += f" These fits failed their sampling check: {', '.join(unconverged)}."
    effects_by_label = {label: variant.effects for label, variant in results.items()}
    return Sensitivity(assumption, table, effects_by_label, " ".join([sentence, *failures]), tipping_points)


def _combine_dropout_variants(
    posteriors: Sequence[Posterior], request: Request, results: dict[object, VariantResult], failures: list[str]
) -> Sensitivity:
    table = pd.concat([_tabulate_variant("dropout", *each) for each in results.items()], ignore_index=True)
    sentence, tipping_points = dropout.summarize_dropout(table, request, posteriors[0].data)
    if not have_converged(posteriors):
        sentence += " The fit failed its sampling check."
    effects_by_label = {label: variant.effects for label, variant in results.items()}
    return Sensitivity("dropout", table, effects_by_label, " ".join([sentence, *failures]), tipping_points)


def refit_posteriors(
    posteriors: Sequence[Posterior], spec: Spec, *, prefer_laplace: bool = False
) -> Sequence[Posterior]:
    """Fit `spec` to each posterior's data, with a capped draw count. Return `posteriors` if `spec` is unchanged.

    With `prefer_laplace`, MCMC runs only if the Laplace approximation fails its sampling check.
    """
    if dict(spec) == dict(posteriors[0].model.user_spec):
        return posteriors
    fit = partial(fit_imputations, spec, [posterior.data for posterior in posteriors])
    options = posteriors[0].options.limit_draws(_MAX_REFIT_DRAW_COUNT)
    return fit_preferring_laplace(fit, options) if prefer_laplace else fit(options)


def partition_results[L, T](outcomes: dict[L, T | str]) -> tuple[dict[L, T], list[str]]:
    """Return the successful results by label, and a sentence for each failure."""
    pairs = outcomes.items()
    failures = [f"{label} gave no result: {outcome}" for label, outcome in pairs if isinstance(outcome, str)]
    return {label: outcome for label, outcome in pairs if not isinstance(outcome, str)}, failures


def _run_lag_variant(posteriors: Sequence[Posterior], effects: EffectDraws, lag: float) -> VariantResult:
    """Return the variant whose effects exclude the acute part within `lag` of a recurrence."""
    return VariantResult(compute_lagged_effects(lag, posteriors, effects), have_converged(posteriors))


def _run_dropout_variant(
    posteriors: Sequence[Posterior], effects: EffectDraws, variant: dropout.DropoutVariant
) -> VariantResult:
    return VariantResult(dropout.compute_variant_effects(posteriors, effects, variant), have_converged(posteriors))


def _run_refit_variant(
    posteriors: Sequence[Posterior], effects: EffectDraws, needs_scores: bool, spec: Spec
) -> VariantResult:
    """Refit with `spec` and return its effects, with LOO scores if `needs_scores`."""
    return _summarize_refit(posteriors, effects, refit_posteriors(posteriors, spec), needs_scores)


def run_zero_loading_variant(posteriors: Sequence[Posterior], effects: EffectDraws, spec: Spec) -> VariantResult:
    """Refit with `spec`, whose loadings are 0, and return its effects.

    Such a posterior is usually close to normal, but slow to sample if the frailty's scale is near 0. The draws of the
    effects are not returned, so they need only the precision of a band.
    """
    refitted = refit_posteriors(posteriors, spec, prefer_laplace=True)
    return _summarize_refit(posteriors, effects, refitted, needs_scores=False, max_draw_error=BAND_DRAW_ERROR)


def _summarize_refit(
    posteriors: Sequence[Posterior],
    effects: EffectDraws,
    refitted: Sequence[Posterior],
    needs_scores: bool,
    max_draw_error: float = DRAW_ERROR,
) -> VariantResult:
    if refitted is not posteriors:
        effects = compute_posterior_effects(_thin_posteriors(refitted), effects.request, max_draw_error=max_draw_error)
    first = refitted[0]
    scale = first.mode[first.design.find_parameter_indices("frailty_scale")]
    return VariantResult(
        effects,
        have_converged(refitted),
        comparison.compute_loo_scores(first, None, None).elpd if needs_scores else np.empty(0),
        np.prod(first.design.family.compute_sd(scale) / scale),
    )


def _thin_posteriors(posteriors: Sequence[Posterior]) -> list[Posterior]:
    step = max(1, len(posteriors) * len(posteriors[0].draws) // _EFFECT_DRAW_COUNT)
    return [replace(each, parameter_vectors=each.parameter_vectors[:, ::step]) for each in posteriors]


def _stack_variants(models: list[VariantResult], weights: np.ndarray, seed: int) -> VariantResult:
    """Return the mixture of `models` with `weights`. A model with a weight under 0.01 need not have converged."""
    converged = all(variant.converged or weight < 0.01 for variant, weight in zip(models, weights, strict=True))
    return VariantResult(sample_model_mixture([variant.effects for variant in models], weights, seed), converged)


def _tabulate_loo(results: dict[object, VariantResult], subject_weights: np.ndarray) -> pd.DataFrame:
    """Return each variant's ELPD, its difference from the best, and whether the data reject the variant."""
    elpd = pd.DataFrame({label: variant.elpd for label, variant in results.items()})
    table = comparison.tabulate_elpd_differences(elpd, subject_weights)
    margin = np.maximum(_REJECTED_ELPD, _REJECTED_STANDARD_ERRORS * table.diff_se)
    return table[["elpd", "elpd_diff", "diff_se"]].assign(rejected=table.elpd_diff < -margin)


def _list_key_columns(assumption: str) -> list[str]:
    return ["arm", assumption] if assumption == "dropout" else [assumption]


def _tabulate_variant(assumption: str, label: object, variant: VariantResult) -> pd.DataFrame:
    rows = tabulate_effects(variant.effects, variant.effects.request.level).drop(columns=["sd", "positive"])
    keys = label if isinstance(label, tuple) else [label]
    for index, (column, key) in enumerate(zip(_list_key_columns(assumption), keys, strict=True)):
        rows.insert(index, column, key)
    return rows.assign(converged=variant.converged)
