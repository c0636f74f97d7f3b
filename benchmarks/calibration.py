"""Simulation-based calibration of Model I: python -m benchmarks.calibration [REPLICATES].

With parameters drawn from the priors, the true value's rank among the posterior draws is uniform.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

from gapmed_bayes.core.parallel import open_process_pool
from gapmed_bayes.effects import population
from gapmed_bayes.effects.effect_draws import simulate_effects
from gapmed_bayes.effects.estimands import EFFECTS
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.fitting import fit_posterior
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.inference.sampling import select_monitored_draws
from gapmed_bayes.model import prior_draws
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals, make_priors
from gapmed_bayes.studies import settings
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess

RANK_COUNT = 100
PRIORS = {
    "recurrent_level": Prior(mu=1, sigma=0.3),
    "terminal_level": Prior(mu=0, sigma=0.3),
    "recurrent_step": Prior(mu=0, sigma=0.3),
    "terminal_step": Prior(mu=0, sigma=0.3),
    "recurrent_coef": Prior(mu=0, sigma=0.5),
    "terminal_coef": Prior(mu=0, sigma=0.5),
    "mediator_coef": Prior(mu=0.2, sigma=0.1),
    "frailty_scale": Prior("HalfNormal", sigma=0.7),
    "loading": Prior(mu=0, sigma=0.7),
}
REQUEST = Request(exposure="z", reference=0, comparison=1, times=[1, 2])


def compute_ranks(
    truth: DataGeneratingProcess, n: int, request: Request, options: FitOptions, index: int
) -> dict[str, int]:
    """Return the rank of each true parameter and effect among its posterior draws, from 0 to `RANK_COUNT` − 1.

    The model of `truth` must replace every default prior.
    """
    design = truth.design
    rng = np.random.default_rng([options.seed or 0, index])
    scaling_data = truth.sample_trial(n, np.random.default_rng(0))  # determines only the sampler's scales
    priors = make_priors(design, scaling_data, build_covariate_intervals(design, scaling_data))
    model = ResolvedModel(truth.model, design, priors)
    true_parameters = prior_draws.sample_prior(model, 1, rng)
    data = truth.sample_trial(n, rng, true_parameters[0])
    posterior = fit_posterior(model, data, options.replace(seed=rng.integers(2**31)))
    true_and_draws = np.r_[true_parameters, posterior.thin_draws(RANK_COUNT - 1)]
    monitored_draws = select_monitored_draws(model, true_and_draws)
    arms = population.select_population(design, data.covariates, data.ids, request).build_arms(max(request.times or ()))
    posterior_mean = posterior.draws.mean(axis=0)
    effects = simulate_effects(design, arms, request, posterior_mean, true_and_draws[None], [index], "nuts").draws
    monitored_draws |= {
        f"{name}[{t:g}]": effects[name].sel(time=t).values[0] for name in EFFECTS for t in effects.time.values
    }
    return {name: int(np.sum(draws[1:] < draws[0])) for name, draws in monitored_draws.items()}


def main(replicates=200):
    """Test the ranks for uniformity. Return 1 if a test rejects at a family-wise level of 1%, else 0."""
    p_values = {}
    for seed, frailty in enumerate(["normal", "gamma"], start=1):
        fields = settings.build_paper_setting_fields("I")
        model = fields["model"].replace(frailty=frailty, priors=PRIORS)
        truth = DataGeneratingProcess(**fields | {"model": model})
        run_replicate = partial(compute_ranks, truth, 150, REQUEST, FitOptions(seed=seed, draws=400))
        with open_process_pool() as pool:
            table = pd.DataFrame(pool.map(run_replicate, range(replicates)))
        for name, rank in table.items():
            # Ten bins detect a wrong posterior width, and the mean rank detects a shift.
            chi_square_p = stats.chisquare(np.bincount(rank * 10 // RANK_COUNT, minlength=10)).pvalue
            mean_rank_error = rank.mean() - (RANK_COUNT - 1) / 2
            standard_error = RANK_COUNT / (12 * replicates) ** 0.5
            mean_rank_p = 2 * stats.norm.sf(abs(mean_rank_error) / standard_error)
            p_values[frailty, name] = {"chi_square": chi_square_p, "mean_rank": mean_rank_p}
    table = pd.DataFrame(p_values).T
    min_p_value, threshold = table.min(axis=None), 0.01 / table.size
    print(table.round(3).to_string())
    print(f"Smallest of {table.size} p-values: {min_p_value:.4f}. A family-wise 1% rejects below {threshold:.5f}.")
    return int(min_p_value < threshold)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
