"""A draw's estimate as a blend of its short run and the regression, and the mean squared error of that estimate.

Let y be the short run, with the error ε, and f the regression's prediction from the other draws, with the error u.
The estimate is about f + k·(y − f), and so has the error e = (1 − k)·u + k·ε. Only the validation draws show e, and
they are too few to give its mean square precisely. Two control variates remove most of that sampling error:

- u·ε has mean 0 if the draws' short runs are independent, since f does not depend on the draw's own.
- (y − f)² is known for every draw.

With a = min(k, 1 − k), the validation draws must then estimate only the mean of e² − 2a·u·ε − a²·(y − f)². That is
|1 − 2k| times u² or ε², and so vanishes where k is 1/2. Any other k would change only the precision of the result.
"""

from typing import NamedTuple

import numpy as np

from gapmed_bayes.effects.monte_carlo.simulator import TIME_AXIS
from gapmed_bayes.effects.monte_carlo.surrogate import ValidationRuns


class Blend(NamedTuple):
    """Every draw's estimate, and its two sources. They are transformed curves, or else monitored outputs."""

    estimate: np.ndarray
    short_run: np.ndarray
    leave_one_out: np.ndarray
    leverage: np.ndarray  # by draw: the mean weight of its short run in the regression's fitted value

    def compute_monitored_outputs(self, validation: ValidationRuns) -> Blend:
        """Convert transformed curves, at the leading times, to the outputs whose error is bounded."""
        link = validation.link.select_times(np.arange(self.estimate.shape[TIME_AXIS]))
        estimate, short_run, leave_one_out = (
            validation.compute_monitored_outputs(link.invert_transform(each))
            for each in (self.estimate, self.short_run, self.leave_one_out)
        )
        return Blend(estimate, short_run, leave_one_out, self.leverage)

    def estimate_squared_error(self, validation: ValidationRuns, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean squared error of each monitored output's estimate, and the standard error of that mean.

        `indices` are those of the validation draws.
        """
        weight = self._fit_short_run_weight()
        smaller_weight = np.minimum(weight, 1 - weight)
        scaled_squares = (smaller_weight * (self.short_run - self.leave_one_out)) ** 2
        estimate, short_run, leave_one_out = (
            each[indices] for each in (self.estimate, self.short_run, self.leave_one_out)
        )
        cross_products = validation.multiply_errors(short_run, leave_one_out)
        cross_products += validation.multiply_errors(leave_one_out, short_run)
        remainder = validation.multiply_errors(estimate, estimate) - scaled_squares[indices]
        remainder -= smaller_weight[indices] * cross_products

        mean_remainder = validation.average_draws(remainder)
        variance = validation.average_draws((remainder - mean_remainder) ** 2, power=2)
        variance += scaled_squares.var(axis=0) / len(scaled_squares)
        return (scaled_squares.mean(axis=0) + mean_remainder).clip(0), np.sqrt(variance)

    def _fit_short_run_weight(self) -> np.ndarray:
        """Return k for each draw and output. It is larger for the draws with more leverage."""
        residual_fraction = 1 - self.leverage[:, None, None, None]
        residuals = residual_fraction * (self.short_run - self.leave_one_out)
        corrections = self.short_run - self.estimate
        shrinkage = (corrections * residuals).sum(axis=0) / np.maximum((residuals**2).sum(axis=0), 1e-300)
        return 1 - residual_fraction * shrinkage.clip(0, 1)
