"""The movement of the posterior mode when subjects are left out, found from the fit's own mode and curvature."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmed_bayes.inference.log_posterior import LogPosterior, build_log_posterior
from gapmed_bayes.inference.modes import Mode, maximize_lbfgs, maximize_newton
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.inference.sampling import MIN_MODE_WEIGHT
from gapmed_bayes.likelihood.packing import with_weights

_CONVERGED_STEP_SQUARED = 0.2**2  # of the next Newton step, in posterior SDs


@dataclass(frozen=True, eq=False)
class LeaveOutOptimizer:
    """A local search for modes, in which all the sets of omitted subjects share one Hessian."""

    posterior: Posterior

    def compute_mode_shift(self, subjects: Sequence[int]) -> np.ndarray | None:
        """Return the change in the mode's parameter vector when `subjects` are left out.

        Return None if the search does not converge, or if the fit's draws are not those of one posterior mode.
        """
        max_mass = max((mode.mass for mode in self.posterior.diagnostics.modes), default=0)
        if self.posterior.options.method == "ml" or max_mass < 1 - MIN_MODE_WEIGHT or not self._mode.converged:
            return None
        weights = self.posterior.data.relative_weights.copy()
        weights[list(subjects)] = 0
        reduced = self._log_posterior.with_packed(with_weights(self.posterior.packed, weights))
        objective = reduced.with_smoothed_prior().with_site_average(self._mode.site_roots)
        _, position = maximize_lbfgs(objective, self._mode.position, self._mode.joint_covariance)
        _, gradient = objective(position)
        if not gradient @ self._mode.joint_covariance.multiply(gradient) < _CONVERGED_STEP_SQUARED:
            return None
        return reduced.to_parameter_vectors(position) - reduced.to_parameter_vectors(self._mode.position)

    @cached_property
    def _log_posterior(self) -> LogPosterior:
        return build_log_posterior(self.posterior.model, self.posterior.packed)

    @cached_property
    def _mode(self) -> Mode:
        return maximize_newton(
            self._log_posterior, self._log_posterior.to_position(self.posterior.mode), tolerance=1e-3
        )
