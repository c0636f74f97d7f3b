"""The methods of `Fit` that return a result for each subject."""

from collections.abc import Sequence

import pandas as pd
import xarray as xr

from gapmed_bayes.api.events import Events, get_follow_up
from gapmed_bayes.api.fit_base import FitBase
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.effects import prediction
from gapmed_bayes.inference.posterior import summarize_frailties
from gapmed_bayes.storage import inference_data


class SubjectMethods(FitBase):
    """Mixin of `Fit` with the queries on individual subjects."""

    def log_likelihood(self, *, progress: bool = True) -> xr.DataArray:
        """Compute the log-likelihood of each subject under each draw.

        Parameters
        ----------
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        xarray.DataArray
            The log-likelihood by chain, draw and subject.
        """
        with show_progress(progress) as callback:
            return inference_data.compute_pointwise_log_likelihood(self._posteriors, callback)

    def frailties(self, *, progress: bool = True) -> pd.DataFrame:
        """Estimate each subject's frailty ν.

        Parameters
        ----------
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        pandas.DataFrame
            The posterior mean and SD of ν for each subject.
        """
        with show_progress(progress) as callback:
            return summarize_frailties(self._posteriors, callback)

    def residuals(self, *, progress: bool = True) -> pd.DataFrame:
        """Compute each subject's residuals.

        Parameters
        ----------
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        pandas.DataFrame
            The martingale and quantile residuals.
        """
        from gapmed_bayes.diagnostics.suites import tabulate_residuals

        with show_progress(progress) as callback:
            return tabulate_residuals(self._first_posterior, callback)

    def predict(
        self,
        histories: Events,
        *,
        times: Sequence[float],
        level: float = 0.95,
        carry_forward: bool = False,
        extrapolate: bool = False,
        seed: int | None = None,
        progress: bool = True,
    ) -> pd.DataFrame:
        """Predict survival and the probability of another recurrence for living subjects.

        Parameters
        ----------
        histories : Events
            The subjects' follow-up so far. Each is known to be alive up to their exit.
        times : sequence of float
            The prediction times, measured from entry.
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.
        carry_forward : bool, default False
            Whether to carry forward each subject's last value of the time-varying covariates.
        extrapolate : bool, default False
            Whether to allow predictions outside the range of the fitted data.
        seed : int, optional
            The random seed of the simulation.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        pandas.DataFrame
            The estimates and intervals by subject and time, for each `quantity`: "survival" and "next_recurrence".
        """
        forecast = prediction.Forecast(
            times=times, level=level, carry_forward=carry_forward, extrapolate=extrapolate, seed=seed
        )
        with show_progress(progress) as callback:
            return prediction.predict_risks(self._posteriors, get_follow_up(histories), forecast, callback)
