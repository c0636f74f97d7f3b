"""The fitted hazards, hazard ratios and markers that a `Fit` returns as tables with plots."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

from gapmed_bayes.api.printing import Printable
from gapmed_bayes.core.formatting import format_with_interval
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.reporting.hazard_tables import has_recurrence_curves
from gapmed_bayes.reporting.narrative import describe_baseline_state, join_sentences
from gapmed_bayes.reporting.tables import label_event_column

if TYPE_CHECKING:
    from gapmed_bayes.reporting.plots.style import Figure


@dataclass(frozen=True, eq=False, repr=False)
class HazardTable(Printable):
    """Base class of tables of hazards or hazard ratios with intervals."""

    _table: pd.DataFrame
    _design: Design
    _level: float
    _labels: DisplayLabels

    def summary(self) -> pd.DataFrame:
        """Return the table of estimates.

        Returns
        -------
        pandas.DataFrame
            A copy of the table, with the columns `estimate`, `lower` and `upper`.
        """
        return self._table.copy()

    def _describe_time_unit(self) -> str:
        return f" Time is in {self._labels.time_unit}." if self._labels.time_unit else ""

    def _format_table(self, name: str, ratio: bool = True) -> pd.DataFrame:
        """Return the table with each estimate and its interval formatted as text in the column `name`."""
        formatted_estimates = [
            format_with_interval(row.estimate, row.lower, row.upper, ratio=ratio) for row in self._table.itertuples()
        ]
        labels = label_event_column(self._table.drop(columns=["estimate", "lower", "upper"]), self._labels)
        blanked = {key: labels[key].astype(object).fillna("") for key in ("stratum", "class") if key in labels}
        return labels.assign(**blanked, **{name: formatted_estimates})


class Baselines(HazardTable):
    """Each baseline hazard in each interval (`from`, `to`], at average covariates and a frailty of 0.

    The hazard of death is that before any recurrence. With `by_period`, the gap-time hazard is that of the first
    period. Markers are at their values at entry, and no intercurrent event has happened. An intercurrent hazard is
    that before any recurrence, at the average of the arms at risk. `Fit.baselines` returns it.
    """

    def plot(self) -> Figure:
        """Plot the baseline hazards.

        Returns
        -------
        matplotlib.figure.Figure
            Each hazard with its band.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_baselines(self._table, self._design, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        rate_unit = (self._labels.time_unit or "time unit").removesuffix("s")
        heading = (
            f"Baseline hazards per {rate_unit}, at average covariates and a frailty of 0, with "
            f"{100 * self._level:g}% intervals."
        )
        heading = join_sentences(heading, describe_baseline_state(self._labels))
        if has_recurrence_curves(self._design):
            heading += " The ratios in recurrence_curves() multiply those of recurrences."
        return [heading + self._describe_time_unit(), self._format_table("hazard")]


class SiteEffects(HazardTable):
    """Each site's hazard ratio relative to a typical site, given the covariates, frailty and recurrences.

    `Fit.site_effects` returns it.
    """

    def plot(self) -> Figure:
        """Plot the site effects.

        Returns
        -------
        matplotlib.figure.Figure
            Each site's hazard ratios with their intervals.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_site_effects(self._table, self._design, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        heading = (
            f"Hazard ratios against a typical site, with {100 * self._level:g}% intervals. A site with few events is "
            "shrunk towards 1."
        )
        return [heading, self._format_table("hazard ratio")]


@dataclass(frozen=True, eq=False, repr=False)
class ExposureCurves(HazardTable):
    """The exposure's hazard ratio for each hazard and period (`from`, `to`], given the frailty and `history`.

    `Fit.exposure_curves` returns it.
    """

    _exposure: str

    def plot(self) -> Figure:
        """Plot the exposure's hazard ratios over time since entry.

        Returns
        -------
        matplotlib.figure.Figure
            Each hazard ratio with its band.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_exposure_curves(self._table, self._exposure, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        conditions = self._labels.format_conditions("the frailty", "the history")
        heading = (
            f"Hazard ratios of {self._labels.format_column(self._exposure)}, given {conditions}, with "
            f"{100 * self._level:g}% intervals."
        )
        return [heading + self._describe_time_unit(), self._format_table("hazard ratio")]


class RecurrenceCurves(HazardTable):
    """The hazard ratio of the next recurrence by time since entry, and by the count of previous recurrences.

    The two ratios multiply. `Fit.recurrence_curves` returns it.
    """

    def plot(self) -> Figure:
        """Plot the time trend and the dependence on the count.

        Returns
        -------
        matplotlib.figure.Figure
            Each hazard ratio with its band.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_recurrence_curves(self._table, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        conditions = self._labels.format_conditions("the frailty")
        heading = (
            f"Hazard ratios of {self._labels.recurrence}, given {conditions}, with {100 * self._level:g}% intervals. A "
            "period's is against the mean over the periods, and a count's is against none. Both multiply the baseline."
        )
        return [heading + self._describe_time_unit(), self._format_table("hazard ratio")]


class MediatorCurves(HazardTable):
    """The hazard ratio of death by the count of recurrences, and by the time since the last one.

    The two ratios multiply. There is one row per count, relative to no recurrence, and one per interval (`from`, `to`]
    after a recurrence. `Fit.mediator_curves` returns it.
    """

    def plot(self) -> Figure:
        """Plot the hazard ratios by count and by time since the last recurrence.

        Returns
        -------
        matplotlib.figure.Figure
            The curves with their bands.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_mediator_curves(self._table, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        labels = self._labels
        heading = (
            f"Hazard ratios of {labels.death}, with {100 * self._level:g}% intervals, for an average frailty and "
            "average covariates. The ratio for a count multiplies the one for the time since the last "
            f"{labels.recurrence}."
        )
        if conditions := labels.format_conditions():
            heading += f" The ratios are given {conditions}."
        return [heading + self._describe_time_unit(), self._format_table("hazard ratio")]


class MarkerCurves(HazardTable):
    """Each marker's mean change from entry by `arm` and `time`, among the subjects still in follow-up.

    `observed` is the mean of that many `visits` near the time. `estimate`, `lower` and `upper` are the median and
    interval of the same mean in trials simulated from the fit. `Fit.marker_curves` returns it.
    """

    def plot(self) -> Figure:
        """Plot each marker's observed and fitted course by arm.

        Returns
        -------
        matplotlib.figure.Figure
            The observed means, over the fitted ones with their bands.
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_marker_curves(self._table, self._level, self._labels)

    def _list_sections(self) -> list[str | pd.DataFrame]:
        heading = (
            "Mean change from entry among the subjects still in follow-up: observed, and in trials simulated from "
            f"the fit, with {100 * self._level:g}% predictive intervals."
        )
        return [heading + self._describe_time_unit(), self._format_table("fitted", ratio=False)]
