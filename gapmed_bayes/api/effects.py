"""Natural direct and indirect effects."""

import warnings
from collections.abc import Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from gapmed_bayes.api.printing import Printable, format_plain_text
from gapmed_bayes.api.refits import Refit
from gapmed_bayes.api.results import Checks, Contrast, Sensitivity
from gapmed_bayes.core.errors import FitWarning, ModelError
from gapmed_bayes.core.options import ensure_list, reject_unknown_options
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.diagnostics import results, sensitivity
from gapmed_bayes.diagnostics.refits import refit_with_zero_loading
from gapmed_bayes.diagnostics.results import CheckResult
from gapmed_bayes.diagnostics.sensitivity import Assumption, SensitivityRequest, VariantCache, compute_lasting_effects
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.effects.monte_carlo.error_control import BAND_DRAW_ERROR
from gapmed_bayes.effects.summaries import Bands
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.model_free import total_effect
from gapmed_bayes.reporting import narrative, tables
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess

if TYPE_CHECKING:
    from gapmed_bayes.reporting.plots.style import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Effects(Printable):
    """The natural direct (NDE), natural indirect (NIE) and total (TE) effects over time.

    `Fit.effects` and `Setting.effects` return it. Printing it interprets the effects and lists the checks that
    the fit failed.

    The NIE passes through the recurrences and any markers, and `via` then gives each one's share. All effects are
    those had no declared intercurrent event or dropout happened.

    Data frames have full precision, with probabilities between 0 and 1. Text and plots use percentage points.
    """

    _effect_draws: EffectDraws
    _posteriors: tuple[Posterior, ...] = ()
    _check_results: tuple[CheckResult, ...] = ()  # the default checks and the overlap check
    _setting: DataGeneratingProcess | None = None
    _progress: bool = False  # whether later simulations show progress
    # The posteriors of the fit whose `effects` was called. `_posteriors` may be those of its refit.
    _source_posteriors: tuple[Posterior, ...] = ()

    @property
    def draws(self) -> xr.Dataset:
        """The draws of `NDE`, `NIE`, `TE` and `CDE`, over chain, draw and time.

        The data set also has `survival` under each pair of exposures.
        """
        return self._effect_draws.draws.copy(deep=True)

    @property
    def draw_error(self) -> float:
        """The largest Monte Carlo SD of one draw, as a fraction of that effect's posterior SD."""
        return self._effect_draws.draw_error

    @property
    def warnings(self) -> list[str]:
        """The failed checks, and other caveats to report with these effects."""
        return [*results.format_warnings(self._check_results), *self._notes]

    @property
    def checks(self) -> Checks:
        """The default checks of the fit or refit that gave these effects, and the check of their arms' overlap."""
        posterior = self._required_posteriors[0]
        return Checks(self._check_results, posterior.data, posterior.digest)

    @reject_unknown_options
    def describe(self, *, randomised: bool | None = None) -> str:
        """Format the effects for a terminal, and interpret them with the lasting part of the NIE.

        The lasting part needs a second simulation, so printing the effects omits it.

        Parameters
        ----------
        randomised : bool, optional
            Whether the exposure is a randomised treatment. Only then can the text call an effect a benefit. By
            default, True only for the treatment of a trial from `load_dataset`.

        Returns
        -------
        str
            The table of effects, its interpretation and any caveats. Failed checks are in `checks`.
        """
        labels = self._labels.with_randomisation(self._effect_draws.request.exposure, randomised)
        return format_plain_text([*self._format_results(self._persistent_draws, labels), *self._notes])

    def summary(self, *, bands: Bands = "pointwise") -> pd.DataFrame:
        """Tabulate the effects with equal-tailed intervals.

        Parameters
        ----------
        bands : {"pointwise", "simultaneous"}, default "pointwise"
            The type of interval. Simultaneous bands cover each effect at all times jointly.

        Returns
        -------
        pandas.DataFrame
            One row per effect and time, with `estimate`, `lower` and `upper`. `attrs` describes the measure and its
            direction.

        Examples
        --------
        >>> table = effects.summary()
        """
        return self._attach_description(
            summaries.tabulate_effects(self._effect_draws, self._level, bands).drop(columns=["sd", "positive"])
        )

    def probability_positive(self) -> pd.DataFrame:
        """Return the posterior probability that each effect is above 0, or above 1 for a ratio.

        Returns
        -------
        pandas.DataFrame
            One row per effect and time, with the column `probability`.
        """
        table = summaries.tabulate_effects(self._effect_draws, self._level)
        return self._attach_description(summaries.select_key_columns(table).assign(probability=table.positive))

    def probability_of_benefit(self) -> pd.DataFrame:
        """Return the posterior probability that each effect favours the comparison exposure.

        A benefit is a later or less likely terminal event, whose sign depends on the scale. If the exposure is no
        treatment, or the terminal event is desirable, use `probability_positive`. Competing causes need that too.

        Returns
        -------
        pandas.DataFrame
            One row per effect and time. `probability` is missing where the model excludes the effect.

        Examples
        --------
        >>> table = effects.probability_of_benefit().query("effect == 'NIE'")
        """
        if not narrative.has_posterior(self._effect_draws):
            raise ModelError("probability_of_benefit() needs a posterior. Fit with method='nuts' or 'laplace'.")
        if self._effect_draws.competing:
            raise ModelError(
                "probability_of_benefit() is undefined with competing causes, since a cause such as discharge can be a "
                "benefit. Use probability_positive()."
            )
        table = summaries.tabulate_with_benefit(self._effect_draws)
        definition = f"The probability is that of an effect in the direction of a lower risk of {self._labels.death}."
        return self._attach_description(
            summaries.select_key_columns(table).assign(probability=table.benefit), definition
        )

    def proportion_mediated(self) -> pd.DataFrame:
        """Return the proportion mediated, as the median of NIE / TE.

        Returns
        -------
        pandas.DataFrame
            The estimates by time. Where the ratio is unstable, the estimate is missing and `note` gives the reason.
            With markers, `via` is "all" for the whole NIE, and otherwise names the process whose share it is.

        Examples
        --------
        >>> table = effects.proportion_mediated()
        """
        labels = self._labels
        table = summaries.compute_proportion_mediated(self._effect_draws, self._level, by_process=bool(labels.markers))
        return self._attach_definition(table, narrative.describe_proportion_mediated(labels))

    def controlled_direct(self) -> pd.DataFrame:
        """Return the controlled direct effect: the exposure's effect if every recurrence were prevented.

        Any markers are also held at their values at entry.

        Returns
        -------
        pandas.DataFrame
            The CDE, in the format of `summary()`.
        """
        table = summaries.tabulate_effects(self._effect_draws, self._level, names=("CDE",))
        definition = narrative.describe_controlled_effect(self._labels)
        return self._attach_description(table.drop(columns=["sd", "positive"]), definition)

    @reject_unknown_options
    def model_free_total(self, *, randomised: bool | None = None) -> pd.DataFrame:
        """Estimate the total effect without the model of recurrences and frailty, for comparison with the model's.

        With intercurrent events or dropout, it estimates another effect than the model does. A `FitWarning` says so.

        Parameters
        ----------
        randomised : bool, optional
            If True, compare the arms' Kaplan-Meier curves. If False, standardise a Cox model, stratified by the
            exposure, over the covariates at entry. By default, True only for the treatment of a trial from
            `load_dataset`.

        Returns
        -------
        pandas.DataFrame
            The TE, in the format of `summary()`, with confidence intervals. `attrs` names the method.

        Examples
        --------
        >>> table = effects.model_free_total(randomised=True)
        """
        request = self._effect_draws.request
        randomised = narrative.is_randomised(request, self._labels.with_randomisation(request.exposure, randomised))
        table, method = total_effect.estimate_total_effect(self._required_posteriors, request, randomised)
        if "NIE_via" in self._effect_draws.draws:
            table.insert(1, "via", "all")
        estimand = (
            f"{narrative.format_raw_measure(request.scale, self._labels)}, "
            f"{narrative.describe_comparison(request, self._labels)}"
        )
        table.attrs = {"description": f"{estimand}, by {method}, with {100 * request.level:g}% confidence intervals."}
        if caveat := total_effect.describe_other_estimand(self._posteriors[0].data):
            table.attrs["warnings"] = [caveat]
            warnings.warn(caveat, FitWarning, stacklevel=3)
        return table

    def recurrences(self) -> pd.DataFrame:
        """Return the expected number of recurrences while alive, under each exposure.

        Returns
        -------
        pandas.DataFrame
            The estimates and intervals, by exposure and time.
        """
        estimate = self._effect_draws.estimate["recurrences"]
        table = summaries.tabulate_draws(self._effect_draws.draws["recurrences"], estimate, self._level)
        definition = self._labels.append_hypothetical_clause(
            f"Expected {self._labels.recurrences} while {self._labels.alive}"
        )
        return self._attach_definition(table, f"{definition}.")

    def hazard_ratios(self) -> pd.DataFrame:
        """Return the exposure's conditional and marginal hazard ratios.

        Returns
        -------
        pandas.DataFrame
            The ratios conditional on frailty, history and markers, and the marginal ratios of death between the
            requested times. An intercurrent event has a ratio only if both arms are at risk of it.
        """
        draws = np.concatenate([posterior.draws for posterior in self._required_posteriors])
        table = summaries.tabulate_hazard_ratios(self._required_posteriors[0], draws, self._effect_draws)
        return self._attach_definition(table, narrative.describe_hazard_ratios(self._labels))

    def curves(self, *, smooth: bool = False) -> pd.DataFrame:
        """Tabulate the four counterfactual survival curves.

        S[a,b] is survival when recurrences and markers follow exposure a (`recurrent_exposure`) and the hazard of
        death follows exposure b. 0 is the reference and 1 the comparison.

        Parameters
        ----------
        smooth : bool, default False
            Whether to add the fine grid of times that the plots use.

        Returns
        -------
        pandas.DataFrame
            One row per `curve` and `time`, with the two exposures, `estimate`, `lower` and `upper`.

        Examples
        --------
        >>> table = effects.curves().pivot(index="time", columns="curve", values="estimate")
        """
        table = summaries.tabulate_survival(self._curve_draws if smooth else self._effect_draws)
        return self._attach_definition(table, narrative.describe_counterfactual_curves(self._labels))

    def contrast(self, other: Effects) -> Contrast:
        """Subtract the effects in `other` from these, draw by draw.

        On the risk-ratio scale, divide these effects by those in `other`. A typical use compares two subgroups, each
        from `Fit.effects` with its own `subset`.

        Parameters
        ----------
        other : Effects
            Effects of the same fit, with the same scale and level.

        Returns
        -------
        Contrast
            The contrast at the times that both have, with `summary()` and `plot()`.

        Examples
        --------
        >>> treated = fit.effects("trt", 0, 1, times=[1], progress=False)
        >>> untreated = fit.effects("trt", 1, 0, times=[1], progress=False)
        >>> table = treated.contrast(untreated).summary()
        """
        self._validate_comparable([other])
        if other._required_posteriors is not self._required_posteriors:
            raise ModelError(
                "These effects are of two exposures, and each has its own fit, so their draws cannot be paired. Fit "
                "with time_varying=False, and no markers, intercurrent events or dropout, to contrast them."
            )
        name = tables.format_contrast_name(self._effect_draws, other._effect_draws, self._labels)
        contrast_draws = summaries.compute_contrast(self._effect_draws, other._effect_draws)
        caveats = dict.fromkeys([*self.warnings, *other.warnings, *contrast_draws.notes])
        shared = tables.describe_shared_attributes([self._effect_draws, other._effect_draws], self._labels)
        return Contrast(
            contrast_draws, name, self._labels.append_hypothetical_clause(shared), self._labels, tuple(caveats)
        )

    def plot(self, *, bands: Bands = "pointwise", cox: bool = False) -> Figure:
        """Plot the effects as curves over follow-up, up to the last requested time.

        The first plot simulates the intermediate times.

        Parameters
        ----------
        bands : {"pointwise", "simultaneous"}, default "pointwise"
            The type of band. Simultaneous bands cover each whole curve, so they are slightly wider than those that
            `summary` gives for a few times.
        cox : bool, default False
            Whether to overlay the total effect from a covariate-standardised Cox model.

        Returns
        -------
        matplotlib.figure.Figure
            The effects with their bands.

        Examples
        --------
        >>> figure = effects.plot()
        """
        from gapmed_bayes.reporting import plots

        curves, times = self._curve_draws, self._effect_draws.draws.time.values
        overlay = total_effect.estimate_cox_overlay(self._required_posteriors[0], curves.request) if cox else None
        caveat = total_effect.describe_other_estimand(self._posteriors[0].data) if cox else ""
        warning = f"{narrative.format_failed_checks(self._check_results)} {caveat}".strip()
        return plots.plot_effects(curves, times, self._labels, bands, overlay, warning)

    def plot_curves(self) -> Figure:
        """Plot the counterfactual survival curves, with each arm's Kaplan-Meier curve and numbers at risk.

        The Kaplan-Meier curves are omitted where no observed subjects correspond to the counterfactual curves: for a
        continuous exposure, `at` or `population`. They prevent no intercurrent event or dropout.

        Returns
        -------
        matplotlib.figure.Figure
            The survival plot.

        Examples
        --------
        >>> figure = effects.plot_curves()
        """
        from gapmed_bayes.reporting import plots

        return plots.plot_survival(self._curve_draws, self._data, self._labels)

    def plot_forest(self, others: Effects | Sequence[Effects]) -> Figure:
        """Draw a forest plot of these effects and others, at the last time that all have.

        Parameters
        ----------
        others : Effects or sequence of Effects
            Effects of the same fit, with the same scale and level, such as those of subgroups or of other arms.

        Returns
        -------
        matplotlib.figure.Figure
            The forest plot.
        """
        from gapmed_bayes.reporting import plots

        self._validate_comparable(ensure_list(others))
        all_draws = [each._effect_draws for each in (self, *ensure_list(others))]
        if (time := tables.find_last_shared_time(all_draws)) is None:
            raise ModelError(
                "plot_forest() needs effects with a time in common. Pass the same times to each effects() call."
            )
        return plots.plot_effect_forest(tables.label_effects(all_draws, self._labels), time, self._labels)

    def sensitivity(
        self,
        to: Assumption,
        *,
        values: Sequence[str | float] | None = None,
        executor: Executor | None = None,
        progress: bool = True,
    ) -> Sensitivity:
        """Estimate the effects under variants of one assumption.

        Parameters
        ----------
        to : {"frailty", "mediator", "confounding", "cuts", "acute", "dropout"}
            The assumption to vary. "acute" and "dropout" need no refit.
        values : sequence of str or float, optional
            The variants: frailty families, mediator formulas, fixed loadings, numbers of baseline pieces, lags or
            hazard ratios, in the order of the choices of `to`. For a lag, the excess hazard of death within that time
            of a recurrence is attributed to a decline that caused both events. A lag of `np.inf` leaves the
            persistent part of the NIE. A ratio multiplies the hazard of death after dropout, in one arm at a time.
        executor : concurrent.futures.Executor, optional
            The executor that runs the refits.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        Sensitivity
            The effects under each variant, with `summary()` and `plot()`.

        Examples
        --------
        >>> analysis = effects.sensitivity("acute", values=[float("inf")], progress=False)
        """
        request = SensitivityRequest(to=to, values=values)
        with show_progress(progress) as callback:
            result = sensitivity.run_sensitivity(
                self._required_posteriors, self._effect_draws, request, self._variant_cache, executor, callback
            )
        return Sensitivity(result, self._posteriors)

    def zero_loading(self) -> Refit:
        """Estimate the effects with the frailty's loading on the terminal event held at 0.

        That is the conventional mediation analysis, which assumes that the recurrences and the terminal event have no
        unmeasured common cause. Its difference from these effects shows how much they depend on the frailty. The
        first call refits the model. The report and `sensitivity("confounding")` reuse that refit.

        Returns
        -------
        Refit
            The effects, with `sentence` and `summary()`. They are not `available` for a custom PyMC model.

        Examples
        --------
        >>> table = effects.zero_loading().summary()
        """
        return self._zero_loading

    def refits(self) -> list[Refit]:
        """Return every refit that the report and the command line give beside these effects.

        Returns
        -------
        list of Refit
            The result of `zero_loading`.
        """
        return [self.zero_loading()]

    @cached_property
    def _zero_loading(self) -> Refit:
        with show_progress(self._progress) as callback:
            result = refit_with_zero_loading(
                self._required_posteriors, self._effect_draws, self._variant_cache, callback
            )
        return Refit(result, self._effect_draws, self._labels)

    @cached_property
    def _variant_cache(self) -> VariantCache:
        return {}

    @cached_property
    def _curve_draws(self) -> EffectDraws:
        """The effects on a fine grid of times, simulated on first use."""
        if self._posteriors:
            with show_progress(self._progress) as callback:
                simulate = partial(
                    compute_posterior_effects, self._posteriors, progress=callback, max_draw_error=BAND_DRAW_ERROR
                )
                return summaries.extend_to_grid(self._effect_draws, simulate)
        if self._setting is None:
            return self._effect_draws
        return summaries.extend_to_grid(self._effect_draws, self._setting.compute_true_effects)

    @cached_property
    def _persistent_draws(self) -> EffectDraws | None:
        """The effects without the transient excess hazard after each recurrence. They need a second simulation."""
        if self._effect_draws.request.scale == "time_out_of_episode":  # this scale has no persistent part
            return None
        with show_progress(self._progress) as callback:
            return compute_lasting_effects(self._required_posteriors, self._effect_draws, self._variant_cache, callback)

    @property
    def _level(self) -> float:
        return self._effect_draws.request.level

    @property
    def _required_posteriors(self) -> tuple[Posterior, ...]:
        """The posteriors. Raises a `ModelError` for the effects of a `Setting`, which have none."""
        if not self._posteriors:
            raise ModelError("This method needs the effects of a fit, not those of a setting. Use Fit.effects.")
        return self._posteriors

    @property
    def _data(self) -> FollowUp | None:
        return self._posteriors[0].data if self._posteriors else None

    @property
    def _labels(self) -> DisplayLabels:
        if self._setting is None:
            return DisplayLabels.from_data(self._data)
        return DisplayLabels.from_design(self._setting.design, self._setting.time_unit, self._setting.labels)

    @property
    def _notes(self) -> list[str]:
        notes = list(map(self._labels.relabel_death, self._effect_draws.notes))
        if not self._posteriors:
            return notes
        missing_interactions = tables.list_interaction_warnings(
            self._required_posteriors[0].design, self._effect_draws.request, self._labels
        )
        return [*notes, *missing_interactions]

    def _validate_comparable(self, others: Sequence[Effects]) -> None:
        """Raise a `ModelError` unless `others` have the same source fit, scale and level as these effects."""
        for other in others:
            if not isinstance(other, Effects) or (
                other._required_posteriors is not self._required_posteriors
                and other._source_posteriors is not self._source_posteriors
            ):
                got = "the effects of another fit" if isinstance(other, Effects) else type(other).__name__
                raise ModelError(f"The other effects must be results of the same fit's effects(); got {got}.")
            scales = (self._effect_draws.request.scale, other._effect_draws.request.scale)
            if len(set(scales)) > 1:
                raise ModelError(f"These effects are on two scales, {scales[0]!r} and {scales[1]!r}. Use one scale.")
            if other._level != self._level:
                raise ModelError(f"These effects have two levels, {self._level:g} and {other._level:g}. Use one level.")

    def _attach_definition(self, table: pd.DataFrame, definition: str) -> pd.DataFrame:
        """Store `definition` in `table.attrs` if markers or prevented events change what the table means."""
        if self._labels.has_other_processes:
            table.attrs = {"description": definition}
        return table

    def _attach_description(self, table: pd.DataFrame, definition: str = "") -> pd.DataFrame:
        measure = narrative.format_raw_measure(self._effect_draws.request.scale, self._labels)
        heading = narrative.format_table_heading(self._effect_draws, self._labels, measure)
        table.attrs = {"description": narrative.join_sentences(heading, definition), "warnings": self.warnings}
        return table

    def _format_results(self, persistent_draws: EffectDraws | None, labels: DisplayLabels) -> list[str | pd.DataFrame]:
        """Return the heading, the table of effects and their interpretation."""
        design = self._posteriors[0].design if self._posteriors else None
        interpretation = " ".join(narrative.describe_effects(self._effect_draws, labels, design, persistent_draws))
        return [
            narrative.format_table_heading(self._effect_draws, labels),
            tables.format_effect_table(self._effect_draws, labels),
            interpretation,
        ]

    def _list_sections(self) -> list[str | pd.DataFrame]:
        sections = self._format_results(None, self._labels)
        if self._posteriors and narrative.has_distinct_lasting_part(
            self._effect_draws, self._required_posteriors[0].design
        ):
            sections.append(
                "An acute decline could be such a cause: sensitivity('acute') gives the part of the NIE that lasts."
            )
        if self._posteriors and len(self._posteriors[0].design.find_parameter_indices("loading")):
            sections.append("zero_loading() gives the NIE without the adjustment for frailty.")
        return [*sections, *self.warnings]
