"""Checks of the computation: sampler convergence, quadrature error and multimodality."""

import numpy as np
import pandas as pd

from gapmed_bayes.diagnostics import results
from gapmed_bayes.diagnostics.results import (
    CheckResult,
    Verdict,
    make_dot_plot,
    make_result,
    make_skipped_result,
)
from gapmed_bayes.inference.posterior import (
    MAX_PARETO_K,
    MAX_RHAT,
    MIN_ESS,
    ConvergenceDiagnostics,
    ModeRecord,
    Posterior,
)
from gapmed_bayes.inference.sampling import MIN_MODE_WEIGHT
from gapmed_bayes.likelihood.kernel import QUADRATURE_TOLERANCE
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model.term_labels import format_parameter
from gapmed_bayes.model.terms.mediator_formula import AFTERMATH

# In log density. Two modes with a lower barrier between them act as one wide mode, and chains cross freely.
_MIN_BARRIER_HEIGHT = 1.5


def check_sampling(posterior: Posterior) -> CheckResult:
    """Check the chains' convergence, or the accuracy of the normal approximation. Skip a maximum likelihood fit."""
    if posterior.diagnostics.convergence is not None:
        return _check_chains(posterior, posterior.diagnostics.convergence)
    if posterior.diagnostics.pareto_k is not None:
        return _check_approximation(posterior)
    return make_skipped_result("sampling", "Maximum likelihood uses no sampler. Intervals assume a normal estimator.")


def _check_chains(posterior: Posterior, convergence: ConvergenceDiagnostics) -> CheckResult:
    """Check R-hat, the effective sample sizes and the divergences."""
    statistics_text = (
        f"R-hat is at most {convergence.rhat:.3f}, the effective sample size at least "
        f"{min(convergence.bulk_ess, convergence.tail_ess):,.0f}, and {convergence.describe_divergences()}"
    )
    sample_sizes = [convergence.bulk_ess, convergence.tail_ess]
    worst_parameter = format_parameter(convergence.worst, DisplayLabels.from_data(posterior.data))
    # With enough draws, the sampler has already tried longer runs and smaller steps.
    remedy = results.suggest_simpler_frailty(posterior.design.spec)
    if posterior.options.skip_retries:
        remedy = "Ask for more draws: chains=4, draws=1000."
    if posterior.custom_model:
        remedy = "Run pm.sample with more draws, and with target_accept=0.95 if transitions diverged."
    return make_result(
        "sampling",
        convergence.passed,
        f"The chains converged: {statistics_text}.",
        f"The chains did not converge, worst for the {worst_parameter}. {statistics_text}. "
        f"The criteria are R-hat ≤ {MAX_RHAT}, an effective sample size ≥ {MIN_ESS} and no divergences.",
        remedy,
        pd.DataFrame([convergence.model_dump()]),
        make_dot_plot(["bulk", "tail"], sample_sizes, "Smallest effective sample size", MIN_ESS),
    )


def _check_approximation(posterior: Posterior) -> CheckResult:
    """Check the normal approximation by its importance sampling diagnostics."""
    diagnostics = posterior.diagnostics
    statistics_text = (
        f"Pareto k is {diagnostics.pareto_k:.2f}, "
        f"and reweighting keeps {diagnostics.importance_efficiency:.0%} of the draws"
    )
    pass_message = f"The normal approximation is close to the posterior: {statistics_text}."
    if diagnostics.resampled_ess is not None:
        effective_draw_count = 1 / (1 / diagnostics.resampled_ess + 1 / len(posterior.draws))
        statistics_text = (
            f"reweighting keeps {diagnostics.importance_efficiency:.0%} of its draws. "
            "The final draws were importance-resampled from a wider distribution "
            f"(Pareto k {diagnostics.pareto_k:.2f}), and are equivalent to about {effective_draw_count:,.0f} "
            "independent draws"
        )
        pass_message = f"The normal approximation is not close to the posterior, but was corrected: {statistics_text}."
    return make_result(
        "sampling",
        diagnostics.is_reliable,
        pass_message,
        f"The normal approximation is far from the posterior: {statistics_text}.",
        "Use method='nuts'.",
        pd.DataFrame([diagnostics.model_dump(include={"pareto_k", "importance_efficiency", "resampled_ess"})]),
        make_dot_plot(["approximation"], [diagnostics.pareto_k], "Pareto k", MAX_PARETO_K),
    )


def check_integral(posterior: Posterior) -> CheckResult:
    """Check that no subject's log-likelihood changes by over `QUADRATURE_TOLERANCE` under a finer rule."""
    error, level = posterior.diagnostics.integral_error, posterior.diagnostics.quadrature_level
    return make_result(
        "integral",
        error <= QUADRATURE_TOLERANCE,
        f"No subject's log-likelihood changes by more than {error:.0e} under a finer integration rule.",
        f"A subject's log-likelihood changes by {error:.0e} under a finer integration rule, above the tolerance of "
        f"{QUADRATURE_TOLERANCE:.0e}.",
        _suggest_easier_integral(posterior.design),
        pd.DataFrame([{"error": error, "tolerance": QUADRATURE_TOLERANCE, "refinements": level}]),
        make_dot_plot(["worst subject"], [error], "Error in the log-likelihood", QUADRATURE_TOLERANCE),
    )


def _suggest_easier_integral(design: Design) -> str:
    """Return the remedy for an inaccurate integral.

    Model II requires a mediator, so its interaction is removed before any mediator term.
    """
    time_varying_terms = [mediator.term.name for mediator in design.mediators if mediator.term.is_time_varying]
    if not time_varying_terms or results.has_association(design.spec, "interaction"):
        return results.suggest_simpler_frailty(design.spec)
    return results.append_prior_warning(design.spec, f"Take {time_varying_terms[0]} out of the mediator.")


def check_modes(posterior: Posterior) -> CheckResult:
    """Check for secondary modes, a bimodal loading, and a frailty that imitates the mediator."""
    # With priors from a custom model there was no mode search, so only the draws can show a problem.
    records = posterior.diagnostics.modes or (_make_mode_record(posterior),)
    spec, labels = posterior.design.spec, DisplayLabels.from_data(posterior.data)
    table = pd.DataFrame([mode.model_dump() for mode in records])
    secondary_mass = 1 - table.mass.max()
    loadings = posterior.draws[:, posterior.design.find_parameter_indices("loading")]
    bimodal_loadings = [draws for draws in loadings.T if _has_both_signs(draws)]
    loadings_agree = np.ptp(table.loading[table.mass > MIN_MODE_WEIGHT]) < 0.5 and not bimodal_loadings
    problem = ""
    remedy = _suggest_multimodality_remedy(posterior.design, loadings_agree)
    verdict: Verdict = "fail"
    secondary_modes = table.drop(table.mass.idxmax())
    secondary_draws = f"{secondary_modes.draw_fraction.sum():.0%} of the draws lie there"
    is_ml = posterior.options.method == "ml"  # it draws around one mode only, so it misses even a nearby one
    separated_modes = secondary_modes[(secondary_modes.barrier_height > _MIN_BARRIER_HEIGHT) | is_ml]
    if _has_frailty_imitating_mediator(posterior):
        problem = (
            f"In the highest mode, frail subjects have more {labels.recurrences} but a far lower hazard of "
            f"{labels.death}, which a very large mediator coefficient offsets. That pattern imitates a transient rise "
            f"in the hazard after each {labels.recurrence}. Do not report these effects."
        )
        remedy = remedy if results.has_curve(spec, AFTERMATH) else results.suggest_aftermath(spec)
    elif separated_modes.mass.sum() > MIN_MODE_WEIGHT:
        draws_clause = "" if is_ml else "; the draws include them"
        if posterior.custom_model:
            draws_clause = f"; {secondary_draws}"
        problem = (
            f"Other modes hold about {secondary_mass:.0%} of the posterior, "
            f"so the data fit more than one explanation{draws_clause}."
        )
    elif bimodal_loadings:
        problem = (
            f"The loading's posterior has a mode on each side of 0, with {np.mean(bimodal_loadings[0] < 0):.0%} below. "
            f"The data do not show whether subjects prone to {labels.recurrences} have a higher or a lower hazard of "
            f"{labels.death}."
        )
    elif secondary_mass > MIN_MODE_WEIGHT:
        draws_sentence = f"{secondary_draws}." if posterior.custom_model else "The draws include it."
        problem = (
            f"The loading is weakly identified: about {secondary_mass:.0%} of the posterior lies around a shallow "
            f"second mode, at {secondary_modes.loading[secondary_modes.mass.idxmax()]:.2f}. {draws_sentence}"
        )
        remedy, verdict = "Report the sensitivity to confounding beside the NIE.", "note"
    if not problem and not posterior.diagnostics.modes:
        return make_skipped_result(
            "modes", "Priors were set in your own model, so other modes could not be searched for."
        )
    mode_labels = [f"scale {mode.frailty_scale:.2f}, loading {mode.loading:.2f}" for mode in records]
    return make_result(
        "modes",
        not problem,
        "The search found no second mode with appreciable posterior mass.",
        problem,
        remedy,
        table,
        make_dot_plot(mode_labels, table.mass, "Posterior probability"),
        failure_verdict=verdict,
    )


def _make_mode_record(posterior: Posterior) -> ModeRecord:
    """Return a record of `posterior.mode` as the only mode, for a fit that had no mode search."""
    scale, loading = (
        posterior.mode[posterior.design.find_parameter_indices(group)][:1].sum()
        for group in ("frailty_scale", "loading")
    )
    return ModeRecord(log_density=np.nan, mass=1, draw_fraction=1, frailty_scale=scale, loading=loading)


def _suggest_multimodality_remedy(design: Design, loadings_agree: bool) -> str:
    """Return the remedy for several modes. They differ in a loading, if the model has one."""
    loading_priors = [prior for name, prior in design.spec.priors.items() if name.startswith("loading")]
    lacks_episode_prior = (
        len(design.find_parameter_indices("episode_loading")) and "episode_loading" not in design.spec.priors
    )
    if lacks_episode_prior and (loadings_agree or loading_priors):
        return "Give episode_loading a prior that says what is known of its sign. Below 0, frailty prolongs episodes."
    if not len(design.find_parameter_indices("loading")) or any(prior.is_fixed for prior in loading_priors):
        return results.suggest_simpler_frailty(design.spec)
    if loading_priors:
        return "Report the sensitivity to confounding, which gives the effects under each loading."
    return "Give the loading a prior that says what is known of its sign."


def _has_frailty_imitating_mediator(posterior: Posterior) -> bool:
    """Return whether the mode has a loading below −1.5 per SD and a mediator coefficient above 3 default prior SDs."""
    priors = posterior.model.priors
    loadings, mediators = (posterior.design.find_parameter_indices(group) for group in ("loading", "mediator_coef"))
    standardized_coefficients = priors.to_prior_parameters(posterior.mode)[mediators] / priors.unit[mediators]
    return bool((posterior.mode[loadings] < -1.5).any() and (standardized_coefficients > 3).any())


def _has_both_signs(loading: np.ndarray) -> bool:
    """Return whether a histogram bin on each side of 0 clearly has over twice the draws of the bin at 0.

    Near a frailty scale of 0 the mode search finds the two signs as one mode, so only the draws show them.
    """
    bins = np.rint(loading / 0.5)
    zero_count = np.sum(bins == 0)
    peak_counts = (np.unique(side, return_counts=True)[1].max(initial=0) for side in (bins[bins < 0], bins[bins > 0]))
    min_peak_count = min(peak_counts)
    noise_bound = zero_count + 3 * np.sqrt(min_peak_count + zero_count)  # three SDs of a difference of Poisson counts
    return bool(min_peak_count > max(0.02 * len(loading), 2 * zero_count, noise_bound))
