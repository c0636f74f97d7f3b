from dataclasses import replace

import numpy as np

from gapmed_bayes.inference.fitting import fit_posterior
from gapmed_bayes.inference.leave_out import LeaveOutOptimizer


def test_mode_shift_matches_a_new_fit_without_the_subjects(fit):
    posterior = fit._first_posterior
    subjects = np.argsort(posterior.data.recurrence_counts)[-3:]
    remaining_data = posterior.data.select_subjects(np.delete(np.arange(len(posterior.data)), subjects))
    refitted = fit_posterior(posterior.model, remaining_data, posterior.options.replace(method="laplace", draws=10))
    expected, sd = refitted.mode - posterior.mode, posterior.draws.std(axis=0)
    assert (np.abs(expected) > 0.3 * sd).any()
    assert (np.abs(LeaveOutOptimizer(posterior).compute_mode_shift(subjects) - expected) <= 0.03 * sd).all()


def test_mode_shift_is_undefined_for_maximum_likelihood_and_for_two_modes(fit):
    posterior = fit._first_posterior
    two_modes = [posterior.diagnostics.modes[0].replace(mass=mass) for mass in (0.9, 0.1)]
    for changed in (
        replace(posterior, options=posterior.options.replace(method="ml")),
        replace(posterior, diagnostics=posterior.diagnostics.replace(modes=two_modes)),
    ):
        assert LeaveOutOptimizer(changed).compute_mode_shift([0]) is None
