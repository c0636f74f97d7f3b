"""A Metropolis-Hastings move of the frailty's scale, with a heavy-tailed independence proposal.

A weakly identified scale has a long tail towards 0, which split HMC seldom enters and then leaves slowly. This move
reaches that tail in one step. The other coordinates follow their regression on the scale.
"""

from typing import NamedTuple

import numpy as np

from gapmed_bayes.inference.log_posterior import EvaluatedPositions, LogPosterior
from gapmed_bayes.inference.modes import Mode
from gapmed_bayes.inference.ridge import ShearedLogPosterior

# The proposal is Student's t. Its width is in SDs of the normal approximation.
_DEGREES_OF_FREEDOM, _PROPOSAL_WIDTH = 3, 2.0


class ScaleJump(NamedTuple):
    """The move for the coordinate `scale_index`. Adding `direction` to a position adds 1 to its t variate."""

    scale_index: int
    center: float
    direction: np.ndarray

    def move_chains(
        self, log_posterior: LogPosterior | ShearedLogPosterior, state: EvaluatedPositions, rng: np.random.Generator
    ) -> EvaluatedPositions:
        """Return the chains' states after one move."""
        current = (state.positions[:, self.scale_index] - self.center) / self.direction[self.scale_index]
        proposed = rng.standard_t(_DEGREES_OF_FREEDOM, len(current))
        proposal = log_posterior.evaluate_batch(state.positions + np.outer(proposed - current, self.direction))
        log_ratio = proposal.log_densities - state.log_densities
        log_ratio += _compute_log_proposal_density(current) - _compute_log_proposal_density(proposed)
        is_accepted = -rng.exponential(size=len(current)) < log_ratio
        return proposal.restore_rows(state, ~is_accepted)


def make_scale_jump(mode: Mode, scale_index: int) -> ScaleJump:
    regression = mode.joint_covariance.extend_offsets(mode.covariance[scale_index])
    direction = _PROPOSAL_WIDTH * regression / regression[scale_index] ** 0.5
    return ScaleJump(scale_index, mode.position[scale_index], direction)


def _compute_log_proposal_density(variates: np.ndarray) -> np.ndarray:
    """Return the log density of Student's t, up to a constant."""
    return -(_DEGREES_OF_FREEDOM + 1) / 2 * np.log1p(variates**2 / _DEGREES_OF_FREEDOM)
