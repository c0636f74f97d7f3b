"""The methods of `Fit` that tabulate its hazards and hazard ratios."""

from typing import Any

import numpy as np
import pandas as pd

from gapmed_bayes.api.curves import (
    Baselines,
    ExposureCurves,
    MarkerCurves,
    MediatorCurves,
    RecurrenceCurves,
    SiteEffects,
)
from gapmed_bayes.api.fit_base import FitBase
from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.options import reject_unknown_options, validate_level
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.diagnostics.marker_course import tabulate_marker_curves
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.request import CovariateSupport
from gapmed_bayes.model.resolved_model import find_default_exposure, validate_exposure
from gapmed_bayes.reporting import hazard_tables


class HazardMethods(FitBase):
    """Mixin of `Fit` with the queries on its hazards."""

    def mediator_curves(self, *, level: float = 0.95) -> MediatorCurves:
        """Return the hazard ratio of death by the count of recurrences, and by the time since the last one.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        MediatorCurves
            The curves, with `summary()` and `plot()`.

        Examples
        --------
        >>> table = fit.mediator_curves().summary()
        """
        table = hazard_tables.tabulate_mediator_curves(self._posteriors, validate_level(level))
        return MediatorCurves(table, self._first_posterior.design, level, self._labels)

    @reject_unknown_options
    def exposure_curves(
        self,
        exposure: str | None = None,
        reference: Any = None,
        comparison: Any = None,
        *,
        level: float = 0.95,
        extrapolate: bool = False,
        progress: bool = True,
    ) -> ExposureCurves:
        """Return the exposure's hazard ratios over time since entry, given the frailty.

        Parameters
        ----------
        exposure : str, optional
            The exposure column. By default, the model's exposure. Another column needs the same refit as in
            `effects`.
        reference, comparison : scalar, optional
            The two values to compare. By default, each level is compared with the first, or a numeric column's upper
            quartile with its lower quartile.
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.
        extrapolate : bool, default False
            Whether to allow values outside the exposure's range.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        ExposureCurves
            The curves, with `summary()` and `plot()`.

        Examples
        --------
        >>> table = fit.exposure_curves().summary()
        """
        first = self._first_posterior
        level = validate_level(level)
        spec = first.design.spec
        exposure = exposure or spec.exposure or find_default_exposure(spec, first.covariate_intervals)
        if exposure is None:
            raise ModelError("exposure is None, and the model has no default exposure. Pass a column as exposure.")
        validate_exposure(exposure, first.covariate_intervals)
        if (reference is None) != (comparison is None):
            raise ModelError(f"Give both reference and comparison, or neither; got {reference=} and {comparison=}.")
        contrasts = hazard_tables.list_default_contrasts(first, exposure)
        if reference is not None:
            support = CovariateSupport(first.design, first.covariate_intervals.table, extrapolate)
            contrasts = [(support.validate_value(exposure, reference), support.validate_value(exposure, comparison))]
        fit = self._refit_for_exposure(exposure, progress)
        table = hazard_tables.tabulate_exposure_curves(fit._posteriors, exposure, contrasts, level)
        return ExposureCurves(table, fit._first_posterior.design, level, self._labels, exposure)

    def recurrence_curves(self, *, level: float = 0.95) -> RecurrenceCurves:
        """Return the time trend of the recurrence hazard, and its dependence on the count of recurrences.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        RecurrenceCurves
            The curves, with `summary()` and `plot()`.
        """
        table = hazard_tables.tabulate_recurrence_curves(self._posteriors, validate_level(level))
        return RecurrenceCurves(table, self._first_posterior.design, level, self._labels)

    def marker_curves(self, *, level: float = 0.95, progress: bool = True) -> MarkerCurves:
        """Return each marker's observed and fitted mean change from entry, by arm and time.

        The fitted course is that of trials simulated from the fit, with their deaths, intercurrent events and dropout.
        With imputed data sets, those trials have the covariates of the first.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the predictive intervals, between 0 and 1.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        MarkerCurves
            The curves, with `summary()` and `plot()`.
        """
        with show_progress(progress) as callback:
            table = tabulate_marker_curves(self._posteriors, validate_level(level), callback)
        return MarkerCurves(table, self._first_posterior.design, level, self._labels)

    def baselines(self, *, level: float = 0.95) -> Baselines:
        """Return each baseline hazard with its band.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        Baselines
            The hazards, with `summary()` and `plot()`.

        Examples
        --------
        >>> table = fit.baselines().summary()
        """
        table = hazard_tables.tabulate_baselines(self._posteriors, validate_level(level))
        return Baselines(table, self._first_posterior.design, level, self._labels)

    def site_effects(self, *, level: float = 0.95) -> SiteEffects:
        """Return each site's hazard ratios, for a model with `(1 | site)`.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        SiteEffects
            The hazard ratios, with `summary()` and `plot()`.
        """
        table = hazard_tables.tabulate_site_effects(self._posteriors, validate_level(level))
        return SiteEffects(table, self._first_posterior.design, level, self._labels)

    def rate_association(self, *, time: float = 0.0, level: float = 0.95) -> pd.DataFrame:
        """Return the covariance and correlation, over frailties, of the rates of recurrence and of death.

        Parameters
        ----------
        time : float, default 0
            The time at which the rates are evaluated.
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The estimate and interval of each `quantity`.
        """
        draws = np.concatenate([posterior.thin_draws(1000) for posterior in self._posteriors])
        return summaries.compute_rate_association(self._first_posterior, draws, time, validate_level(level))
