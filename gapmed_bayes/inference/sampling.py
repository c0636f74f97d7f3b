"""MCMC from one mode or several, with its convergence diagnostics.

Split HMC runs first. If it does not apply or fails, NUTS is repeated with stricter settings until it converges.
"""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from scipy import special, stats

from gapmed_bayes.core.draw_statistics import array_stats
from gapmed_bayes.core.parallel import Progress
from gapmed_bayes.inference import split_hmc
from gapmed_bayes.inference.coordinates import CoordinateTransform, fit_nonlinear_transform, make_affine_transform
from gapmed_bayes.inference.log_posterior import LogPosterior
from gapmed_bayes.inference.modes import Mode
from gapmed_bayes.inference.posterior import SPLIT_HMC, ConvergenceDiagnostics, FitOptions
from gapmed_bayes.inference.ridge import fit_shear, measure_scale_in_sds, move_to_marginal_mode
from gapmed_bayes.inference.scale_jump import make_scale_jump
from gapmed_bayes.model import parameter_transforms
from gapmed_bayes.model.resolved_model import ResolvedModel

# The settings of each NUTS round: (target acceptance rate, thinning interval).
_INITIAL_ROUND, _INITIAL_ROUND_IF_CURVED = (0.8, 1), (0.9, 1)
_STRICT_ROUNDS = ((0.95, 1), (0.99, 1), (0.99, 2), (0.997, 4))
_PILOT_DRAW_COUNT, _IMPORTANCE_DRAW_COUNT = 150, 4000
# Above this mean step count, a round with still smaller steps would take minutes.
_MAX_STEPS_PER_DRAW = 150
# Split HMC mixes slowly in any region that is not normal, so its ESS must be this fraction of the draw count.
_MIN_RELATIVE_ESS = 0.25
# Split HMC needs the frailty's scale to be this many of its SDs above 0: without a shear, and with a shear but without
# the softplus, which lets the shear follow the ridge to a scale of 0.
_MIN_SCALE_IN_SDS, _MIN_SHEARED_SCALE_IN_SDS = 6, 2.5
_HIGH_DIMENSION = 80

MIN_MODE_WEIGHT, _MINOR_MODE_WEIGHT = 0.005, 0.025


def select_monitored_draws(model: ResolvedModel, parameter_vectors: np.ndarray) -> dict[str, np.ndarray]:
    """Return the draws that convergence is assessed on: of the parameters that are label-free and not fixed."""
    design = model.design
    named = parameter_transforms.to_named_parameters(design, parameter_vectors)
    for group in ("frailty_shape", "frailty_variance"):  # the variance has the scale's ranks
        named.pop(group, None)
    monitored_draws = parameter_transforms.flatten_named_parameters(design, named)
    monitored_draws |= model.extract_hyperparameters(parameter_vectors)
    for index in design.sites.indices.ravel() if design.sites else ():
        monitored_draws[str(model.names[index])] = parameter_vectors[..., index]
    return {name: draws for name, draws in monitored_draws.items() if np.ptp(draws) > 1e-12 * np.abs(draws).max()}


def compute_convergence_diagnostics(
    monitored_draws: dict[str, np.ndarray], diverging: np.ndarray
) -> ConvergenceDiagnostics:
    """Return the worst R-hat and ESS of the (chains, draws) arrays. For R-hat, a single chain is split in halves."""
    draws = np.array(list(monitored_draws.values()))
    parameter_count, chain_count, draw_count = draws.shape
    split_draws = draws if chain_count > 1 else draws[..., : draw_count // 2 * 2].reshape(parameter_count, 2, -1)
    bulk_ess = array_stats.ess(draws)
    tail_ess = array_stats.ess(draws, method="tail", prob=(0.05, 0.95))
    return ConvergenceDiagnostics(
        rhat=array_stats.rhat(split_draws).max(),
        bulk_ess=bulk_ess.min(),
        tail_ess=tail_ess.min(),
        divergences=int(diverging.sum()),
        worst=list(monitored_draws)[np.minimum(bulk_ess, tail_ess).argmin()],
    )


@dataclass(frozen=True, eq=False)
class Chains:
    """The draws of Markov chains, with their sampler statistics and convergence diagnostics."""

    positions: np.ndarray  # (chains, draws, size), folded
    stats: dict[str, np.ndarray]
    convergence: ConvergenceDiagnostics


def _diagnose_chains(
    log_posterior: LogPosterior, positions: np.ndarray, sampler_stats: dict[str, np.ndarray], **fields: object
) -> Chains:
    """Return the chains at `positions`, with convergence diagnostics that also have these `fields`."""
    monitored_draws = select_monitored_draws(log_posterior.model, log_posterior.to_parameter_vectors(positions))
    diagnostics = compute_convergence_diagnostics(monitored_draws, sampler_stats["diverging"])
    return Chains(positions, sampler_stats, diagnostics.replace(**fields))


def sample_from_mode(
    log_posterior: LogPosterior, mode: Mode, options: FitOptions, rng: np.random.Generator, progress: Progress
) -> Chains:
    """Run chains from `mode` by split HMC, or by NUTS if split HMC does not apply or fails."""
    chains = _sample_split_hmc(log_posterior, mode, options, rng, progress)
    return chains or _sample_nuts(log_posterior, mode, options, rng, progress)


def _has_weak_parameter(log_posterior: LogPosterior) -> bool:
    """Return whether the model has a family's shape or a second frailty's loading, which data identify weakly."""
    return len(log_posterior.get_group_indices("frailty_shape", "own_loading")) > 0


def _sample_split_hmc(
    log_posterior: LogPosterior, mode: Mode, options: FitOptions, rng: np.random.Generator, progress: Progress
) -> Chains | None:
    """Return chains from split HMC, or None if it does not apply or its draws fail the diagnostics."""
    scale_indices = log_posterior.get_group_indices("frailty_scale")
    scale_in_sds = measure_scale_in_sds(log_posterior, mode)
    uses_softplus = log_posterior.partition.normal_priors.positive[scale_indices].all()
    if scale_in_sds <= _MIN_SHEARED_SCALE_IN_SDS and not uses_softplus:
        return None
    is_scale_near_zero = scale_in_sds <= _MIN_SCALE_IN_SDS
    sheared = fit_shear(log_posterior, mode, rng)
    if sheared is None and (is_scale_near_zero or _has_weak_parameter(log_posterior)):
        return None
    runs = split_hmc.iter_runs(
        sheared or log_posterior,
        mode,
        options.chains,
        options.draws,
        rng,
        partial(progress, "Sampling"),
        min_step_count=_choose_min_step_count(log_posterior),
        jump=make_scale_jump(mode, scale_indices.item()) if is_scale_near_zero else None,
    )
    min_ess = _MIN_RELATIVE_ESS * options.chains * options.draws
    for positions, sampler_stats, thinning_interval in runs:
        chains = _diagnose_chains(log_posterior, positions, sampler_stats, sampler=SPLIT_HMC, rounds=thinning_interval)
        is_efficient = min(chains.convergence.bulk_ess, chains.convergence.tail_ess) >= min_ess
        if is_efficient and (chains.convergence.passed or options.skip_retries):
            return chains
        if mode.sites and not is_efficient:  # the sites' SDs need longer trajectories
            break
    return None


def _choose_min_step_count(log_posterior: LogPosterior) -> int:
    """Return the fewest steps for each trajectory that split HMC should try. Fewer are seldom accepted."""
    if _has_weak_parameter(log_posterior):
        return 4
    return 1 if log_posterior.size < _HIGH_DIMENSION else 2


def _sample_nuts(
    log_posterior: LogPosterior, mode: Mode, options: FitOptions, rng: np.random.Generator, progress: Progress
) -> Chains:
    """Return chains from NUTS, repeating with a higher target acceptance rate until the diagnostics pass."""
    from gapmed_bayes.inference.nutpie_adapter import StuckError, run_chains  # importing nutpie takes a second

    shared_size = log_posterior.shared_size
    scale_and_loadings = log_posterior.get_group_indices("frailty_scale", "loading")
    # The scale and the first loading. If only one of them is free, it is repeated.
    ridge_indices = np.r_[np.resize(scale_and_loadings, 2), log_posterior.get_group_indices("own_loading")]

    def refit_transform(positions: np.ndarray) -> CoordinateTransform:
        positions = positions[..., :shared_size].reshape(-1, shared_size)
        if not len(scale_and_loadings) or shared_size < 4:
            return make_affine_transform(positions.mean(axis=0), (np.cov(positions.T) + mode.covariance) / 2)
        scale = positions[:, log_posterior.partition.signed_scale_indices]
        reaches_zero = (scale.min(axis=0) < 0.1 * scale.mean(axis=0)).any()
        reflected = log_posterior.flip_signs(positions) if reaches_zero else positions[:0]
        return fit_nonlinear_transform(positions, reflected, ridge_indices, mode.covariance)

    transform = make_affine_transform(mode.position[:shared_size], mode.covariance)
    is_scale_near_zero = not measure_scale_in_sds(log_posterior, mode) > _MIN_SCALE_IN_SDS
    is_curved = is_scale_near_zero or _has_weak_parameter(log_posterior)
    initial_round = _INITIAL_ROUND_IF_CURVED if is_curved else _INITIAL_ROUND
    rounds = _STRICT_ROUNDS if is_scale_near_zero else (initial_round, *_STRICT_ROUNDS)
    if is_curved:
        report_progress = partial(progress, "Pilot run")
        positions, _ = run_chains(
            log_posterior, mode, transform, options.chains, _PILOT_DRAW_COUNT, 0.8, rng, report_progress
        )
        transform = refit_transform(positions)
    for attempt, (target_acceptance, thinning) in enumerate(rounds, start=1):
        stage = "Sampling" if attempt == 1 else f"Sampling again, with a smaller step size ({attempt})"
        report_progress = partial(progress, stage)
        try:
            positions, sampler_stats = run_chains(
                log_posterior,
                mode,
                transform,
                options.chains,
                options.draws * thinning,
                target_acceptance,
                rng,
                report_progress,
            )
        except StuckError:
            if attempt == 1:
                raise
            break  # return the last round's chains, with their failed diagnostics
        thinned_stats = {name: stat[:, ::thinning] for name, stat in sampler_stats.items()}
        thinned_stats["diverging"] = sampler_stats["diverging"].reshape(options.chains, -1, thinning).any(axis=-1)
        chains = _diagnose_chains(log_posterior, positions[:, ::thinning], thinned_stats, rounds=attempt)
        if chains.convergence.passed or options.skip_retries or sampler_stats["n_steps"].mean() > _MAX_STEPS_PER_DRAW:
            break
        transform = refit_transform(positions)
    return chains


def assign_modes(modes: list[Mode], positions: np.ndarray) -> np.ndarray:
    """Return the index of the mode whose normal approximation has the highest density at each folded position."""
    return np.argmax([mode.log_density - mode.compute_squared_distance(positions) / 2 for mode in modes], axis=0)


def estimate_mode_weights(log_posterior: LogPosterior, modes: list[Mode], rng: np.random.Generator) -> np.ndarray:
    """Return each mode's fraction of the posterior mass.

    It uses Laplace's formula where the mass is negligible, and importance sampling elsewhere. With sites it always
    uses the formula, on the marginal posterior, since each site adds variance to the importance weights.
    """
    log_mass = np.array([mode.log_mass for mode in modes])
    secondary_modes = np.flatnonzero(log_mass > log_mass[0] - 10)
    for index in secondary_modes if len(secondary_modes) > 1 and not modes[0].sites else ():
        proposal = stats.multivariate_t(modes[index].position, modes[index].covariance, df=15, allow_singular=True)
        positions = proposal.rvs(_IMPORTANCE_DRAW_COUNT, random_state=rng).reshape(_IMPORTANCE_DRAW_COUNT, -1)
        is_folded = (log_posterior.fold_signs(positions) == positions).all(axis=1)
        assigned = positions[is_folded & (assign_modes(modes, positions) == index)]
        log_mass[index] = -np.inf
        if len(assigned):
            log_densities = np.nan_to_num(log_posterior.evaluate_batch(assigned).log_densities, nan=-np.inf)
            log_normalizer = log_posterior.size / 2 * np.log(2 * np.pi) + np.log(len(positions))
            log_mass[index] = special.logsumexp(log_densities - proposal.logpdf(assigned)) - log_normalizer
    return special.softmax(log_mass)


def sample_modes(
    log_posterior: LogPosterior,
    modes: list[Mode],
    mode_weights: np.ndarray,
    options: FitOptions,
    rng: np.random.Generator,
    progress: Progress,
) -> Chains:
    """Sample a posterior that may have several modes.

    Chains that move between the modes weight them correctly. Otherwise each unvisited mode gets its own run, and the
    runs are mixed by `mode_weights`.
    """
    main_index = int(mode_weights.argmax())
    start = modes[main_index]
    if mode_weights[main_index] > 1 - MIN_MODE_WEIGHT:  # otherwise the chains could start in another mode's region
        start = move_to_marginal_mode(log_posterior, start)
    chains = sample_from_mode(log_posterior, start, options, rng, progress)
    mode_indices = assign_modes(modes, chains.positions)
    unvisited = []
    for index in np.flatnonzero(mode_weights > MIN_MODE_WEIGHT).tolist():
        is_in_every_chain = (mode_indices == index).any(axis=1).all()
        if index != main_index and not (chains.convergence.passed and is_in_every_chain):
            unvisited.append(index)
    if not unvisited:
        return chains
    # A mode that supplies few draws gets one short run, which need not meet the convergence thresholds.
    short_options = options.replace(chains=2, draws=max(10, options.chains * options.draws // 8))
    runs = {main_index: chains}
    for index in unvisited:
        run_options = options if mode_weights[index] > _MINOR_MODE_WEIGHT else short_options
        runs[index] = sample_from_mode(log_posterior, modes[index], run_options, rng, progress)
    run_by_mode = np.array([index if index in runs else main_index for index in range(len(modes))])
    pools = {
        index: np.argwhere(run_by_mode[assign_modes(modes, run.positions)] == index) for index, run in runs.items()
    }
    has_draws = [len(pools.get(index, ())) > 0 for index in range(run_by_mode.max() + 1)]
    weights = np.bincount(run_by_mode, mode_weights) * has_draws
    source = rng.choice(len(weights), mode_indices.shape, p=weights / weights.sum())
    positions = chains.positions.copy()
    mixed_stats = {name: stat.copy() for name, stat in chains.stats.items()}
    for index, pool in pools.items():
        is_from_run = source == index
        draw_indices = tuple(pool[np.linspace(0, len(pool), is_from_run.sum(), endpoint=False).astype(int)].T)
        positions[is_from_run] = runs[index].positions[draw_indices]
        for name, stat in mixed_stats.items():
            stat[is_from_run] = runs[index].stats[name][draw_indices]
    # Mixing hides a poor run from R-hat, so the diagnostics are those of the worst run.
    worst_diagnostics = min(
        (runs[index].convergence for index in runs if mode_weights[index] > _MINOR_MODE_WEIGHT),
        key=lambda diagnostics: (diagnostics.passed, diagnostics.bulk_ess),
    )
    return replace(chains, positions=positions, stats=mixed_stats, convergence=worst_diagnostics)
