"""Refits whose effects are always reported beside the main ones."""

from collections.abc import Sequence
from dataclasses import dataclass

from gapmed_bayes.core.parallel import Progress
from gapmed_bayes.diagnostics import sensitivity
from gapmed_bayes.diagnostics.results import call_capturing_error, remove_subject_ids
from gapmed_bayes.effects.data_support import resolve_request
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.inference.fitting import fit_imputations, have_converged
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.specification import Spec

ZERO_LOADING, COMPLETE_CASES = "zero_loading", "complete_cases"
_COMPLETE_CASES_LABEL = "in the complete cases"
_ZERO_LOADING_LABEL = "with the frailty loading held at 0"


@dataclass(frozen=True, eq=False)
class RefitResult:
    """The effects of the main request after a refit with one change.

    `name` is the suffix of the CSV file. `label` is a phrase that can follow "the NIE", such as "in complete cases".
    `explanation` says what the comparison means, and `method` is its sentence in the Methods. `effects` is None if
    there is no result, and the main effects themselves if the change makes no difference; `explanation` then says why.
    """

    name: str
    label: str
    explanation: str
    effects: EffectDraws | None = None
    converged: bool = True
    method: str = ""


def refit_with_zero_loading(
    posteriors: Sequence[Posterior], effects: EffectDraws, cache: sensitivity.VariantCache, progress: Progress
) -> RefitResult:
    """Return `effects` under a refit in which the frailty enters no terminal hazard."""
    first = posteriors[0]
    labels = DisplayLabels.from_data(first.data)
    if reason := _describe_redundant_refit(first, labels):
        converged = have_converged(posteriors)
        return RefitResult(ZERO_LOADING, _ZERO_LOADING_LABEL, reason, effects, converged)
    if first.custom_model is not None:
        reason = (
            f"The NIE {_ZERO_LOADING_LABEL} is not given, because a custom PyMC model cannot be refitted. To get it, "
            "sample that model again with association='none'."
        )
        return RefitResult(ZERO_LOADING, _ZERO_LOADING_LABEL, reason)

    spec = first.model.user_spec
    # The confounding analysis leaves Model II's count loading free, so its variant at 0 is another model.
    is_shared_variant = not len(first.design.find_parameter_indices("count_loading"))
    outcome = cache.get(sensitivity.ZERO_LOADING_KEY) if is_shared_variant else None
    if outcome is None:
        progress(f"Refitting {_ZERO_LOADING_LABEL}", 0)
        refit = call_capturing_error(sensitivity.run_zero_loading_variant, posteriors, effects, _fix_loadings(spec))
        progress(f"Refitting {_ZERO_LOADING_LABEL}", 1)
        if isinstance(refit, str):
            reason = f"The refit {_ZERO_LOADING_LABEL} gave no result: {remove_subject_ids(refit)}"
            return RefitResult(ZERO_LOADING, _ZERO_LOADING_LABEL, reason)
        outcome = refit
    if is_shared_variant:
        cache[sensitivity.ZERO_LOADING_KEY] = outcome
    explanation = (
        f"That is the conventional mediation analysis, which assumes no unmeasured common cause of {labels.mediators} "
        f"and {labels.death}, so the difference shows how much the NIE depends on the adjustment for frailty."
    )
    is_approximated = outcome.effects.method != effects.method
    approximation = ", by a Laplace approximation that was checked by importance sampling" if is_approximated else ""
    method = (
        f"To show how much the indirect effect depends on the frailty, we refitted the model with the frailty's "
        f"loading on {labels.death} held at 0{approximation}."
    )
    return RefitResult(ZERO_LOADING, _ZERO_LOADING_LABEL, explanation, outcome.effects, outcome.converged, method)


def _describe_redundant_refit(posterior: Posterior, labels: DisplayLabels) -> str:
    """Return why a loading of 0 cannot change the NIE, or "" if it can."""
    design = posterior.design
    if not posterior.draws[:, design.find_parameter_indices("loading", "count_loading")].any():
        return (
            f"The model shares no frailty between {labels.recurrences} and {labels.death}, so the NIE is already that "
            "of the conventional mediation analysis, with the frailty loading held at 0."
        )
    if not design.mediators and not design.markers:
        return f"The hazard of {labels.death} has no term for {labels.recurrences}, so no loading changes the NIE."
    return ""


def _fix_loadings(spec: Spec) -> Spec:
    """Return `spec` with every terminal loading fixed at 0, and without Model II's count loading."""
    without_count_loading = sensitivity.share_frailty(sensitivity.drop_priors(spec, "count_loading"), "interaction")
    request = sensitivity.SensitivityRequest(to="confounding", values=(0,))
    return sensitivity.build_variants(without_count_loading, request)[0]


def refit_complete_cases(posteriors: Sequence[Posterior], effects: EffectDraws, progress: Progress) -> RefitResult:
    """Return `effects` under a refit without the subjects who have an imputed value, as `missing="drop"` gives."""
    first = posteriors[0]
    if not first.data.imputed:
        reason = "The fit imputed no values, so its subjects are the complete cases."
        converged = have_converged(posteriors)
        return RefitResult(COMPLETE_CASES, _COMPLETE_CASES_LABEL, reason, effects, converged)

    def fit_complete_cases() -> tuple[Posterior, EffectDraws]:
        options = first.options.replace(missing="drop")
        (posterior,) = fit_imputations(first.model.user_spec, [first.data.remove_imputed_values()], options, progress)
        request = resolve_request(posterior.design, posterior.data, effects.request)
        return posterior, compute_posterior_effects([posterior], request, progress=progress)

    if isinstance(outcome := call_capturing_error(fit_complete_cases), str):
        reason = f"The refit {_COMPLETE_CASES_LABEL} gave no result: {remove_subject_ids(outcome)}"
        return RefitResult(COMPLETE_CASES, _COMPLETE_CASES_LABEL, reason)
    posterior, refitted_effects = outcome
    explanation = (
        f"That analysis uses {len(posterior.data):,} of the {len(first.data):,} subjects. Unlike the imputed one, it "
        "is biased if the chance of a missing value depends on the outcomes."
    )
    method = "We also analysed the complete cases alone."
    converged = posterior.diagnostics.is_reliable
    return RefitResult(COMPLETE_CASES, _COMPLETE_CASES_LABEL, explanation, refitted_effects, converged, method)
