"""The search for the small groups of subjects that the check of influence leaves out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from gapmed_bayes.inference.fitting import compute_subset_log_likelihood
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.likelihood.kernel import compute_pointwise_log_likelihood

MAX_GROUP_SIZE = 3
# A few draws screen all the subjects, and more draws then search the remaining ones for candidates.
_SCREENING_DRAW_COUNT, _SEARCH_DRAW_COUNT, _SEARCH_SUBJECT_COUNT = 40, 1000, 1000

type SubjectGroup = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class CandidateSearch:
    """A search in which the NIEs of all causes share the screened subjects' log-likelihoods."""

    posterior: Posterior

    def find_groups(self, nie: np.ndarray) -> list[SubjectGroup]:
        """Return the groups that most raise `nie`, most lower it, or most influence the whole fit, smallest first.

        `nie` has one value for each draw of the posterior.
        """
        searched_nie = nie[self.posterior.select_draw_indices(_SEARCH_DRAW_COUNT)]
        covariance = (searched_nie - searched_nie.mean()) @ self._log_likelihood / len(searched_nie)
        keys = (-self._log_likelihood.var(axis=0), -covariance, covariance)
        orders = [self.screened_subjects[np.argsort(key)] for key in keys]
        groups = (tuple(sorted(order[:size])) for size in range(1, MAX_GROUP_SIZE + 1) for order in orders)
        return list(dict.fromkeys(groups))

    @cached_property
    def screened_subjects(self) -> np.ndarray:
        """The subjects whose log-likelihoods vary most over the draws. That SD bounds a subject's shift."""
        posterior = self.posterior
        if len(posterior.data) <= _SEARCH_SUBJECT_COUNT:
            return np.arange(len(posterior.data))
        at_mode = compute_pointwise_log_likelihood(posterior.mode, posterior.packed)
        sum_of_squares = np.zeros(len(at_mode))
        for parameter_vector in posterior.thin_draws(_SCREENING_DRAW_COUNT):
            sum_of_squares += (compute_pointwise_log_likelihood(parameter_vector, posterior.packed) - at_mode) ** 2
        return np.sort(np.argsort(-sum_of_squares * posterior.data.relative_weights**2)[:_SEARCH_SUBJECT_COUNT])

    @cached_property
    def _log_likelihood(self) -> np.ndarray:
        """The weighted log-likelihoods, as (searched draws, screened subjects)."""
        subjects, draws = self.screened_subjects, self.posterior.thin_draws(_SEARCH_DRAW_COUNT)
        log_likelihood = compute_subset_log_likelihood(self.posterior, subjects, draws)
        return log_likelihood * self.posterior.data.relative_weights[subjects]
