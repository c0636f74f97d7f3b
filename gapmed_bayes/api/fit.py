"""`Fit`: a fitted model, with its effects, checks and exports. Its mixins define the other queries."""

import os
import warnings
from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from gapmed_bayes.api.effects import Effects
from gapmed_bayes.api.events import Events
from gapmed_bayes.api.fit_hazards import HazardMethods
from gapmed_bayes.api.fit_subjects import SubjectMethods
from gapmed_bayes.api.printing import Printable
from gapmed_bayes.api.results import Checks, Sensitivity
from gapmed_bayes.api.setting import Setting
from gapmed_bayes.core import atomic_io
from gapmed_bayes.core.errors import FitWarning, ModelError
from gapmed_bayes.core.options import ensure_list, omit_keys, reject_unknown_options, validate_level
from gapmed_bayes.core.parallel import map_tasks
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.diagnostics import comparison, data_checks, sensitivity
from gapmed_bayes.diagnostics.results import describe_crashes, format_warnings, redirect_to_trend
from gapmed_bayes.diagnostics.sensitivity import build_mechanism_variants
from gapmed_bayes.diagnostics.suites import run_default_checks
from gapmed_bayes.effects.data_support import resolve_request
from gapmed_bayes.effects.effect_draws import compute_posterior_effects
from gapmed_bayes.effects.population import validate_offsets
from gapmed_bayes.effects.request import Decomposition, Request, Scale
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.resolved_model import validate_exposure
from gapmed_bayes.reporting import narrative, parameter_tables
from gapmed_bayes.storage import fit_format, inference_data
from gapmed_bayes.studies.settings import build_fitted_setting_fields

if TYPE_CHECKING:
    # For one annotation only. `JointModel.fit` returns a `Fit`, so this module cannot import `api.model`.
    from gapmed_bayes import JointModel


@dataclass(frozen=True, eq=False, repr=False)
class Fit(HazardMethods, SubjectMethods, Printable):
    """A fitted joint model, with one posterior, or one per imputed data set.

    `JointModel.fit`, `JointModel.from_trace` and `load_fit` return it.
    """

    @property
    def model(self) -> JointModel:
        """The model, with explicit cut points and knots."""
        return self._first_posterior.design.spec

    @property
    def events(self) -> Events:
        """The fitted data, or the first imputed data set."""
        return Events(self._first_posterior.data)

    @property
    def method(self) -> str:
        """The inference method: "nuts", "laplace" or "ml"."""
        return self._first_posterior.options.method

    @property
    def sampler(self) -> str | None:
        """The sampler: "split_hmc" or "nuts".

        It is None for an approximation, and for a trace from any other sampler.
        """
        return self._first_posterior.sampler

    @property
    def seed(self) -> int | None:
        """The random seed that was given, or the one that was generated."""
        return self._first_posterior.options.seed

    @property
    def priors(self) -> pd.DataFrame:
        """The table of priors, in the format of `JointModel.prior_table`."""
        return self._first_posterior.build_prior_table()

    @cached_property
    def idata(self) -> xr.DataTree:
        """The draws as an `xarray.DataTree` for ArviZ, in the units of the data."""
        return inference_data.build_data_tree(self._posteriors)

    @cached_property
    def checks(self) -> Checks:
        """The default checks, which run after every fit."""
        return Checks(run_default_checks(self._posteriors), self._first_posterior.data, self._first_posterior.digest)

    @property
    def max_log_likelihood(self) -> float:
        """The maximum of the log-likelihood. It needs `method="ml"`."""
        return self._ml_posterior.diagnostics.max_log_likelihood or 0.0

    @property
    def aic(self) -> float:
        """The Akaike information criterion. It needs `method="ml"`."""
        return comparison.compute_information_criteria(self._ml_posterior)[0]

    @property
    def bic(self) -> float:
        """The Bayesian information criterion, with the number of subjects as the sample size.

        It needs `method="ml"`.
        """
        return comparison.compute_information_criteria(self._ml_posterior)[1]

    def summary(self, *, level: float = 0.95) -> pd.DataFrame:
        """Tabulate the parameter estimates.

        Parameters
        ----------
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.

        Returns
        -------
        pandas.DataFrame
            The coefficients with hazard ratios, the frailty's parameters and per-SD multipliers, and the baseline
            rates. A marker's own coefficients are in its units, and have no hazard ratio. Nor have the exposure's
            coefficients in an intercurrent hazard of which its reference level is not at risk.

        Examples
        --------
        >>> table = fit.summary(level=0.9)
        """
        return parameter_tables.summarize_parameters(self._posteriors, validate_level(level))

    @reject_unknown_options
    def effects(
        self,
        exposure: str,
        reference: Any,
        comparison: Any,
        *,
        times: Sequence[float] | None = None,
        decomposition: Decomposition = "pure_direct",
        scale: Scale = "survival",
        at: Mapping[str, Any] | None = None,
        subset: Mapping[str, Any] | None = None,
        population: Any = None,
        population_weights: str | None = None,
        paths: Any = None,
        external: str | Sequence[str] = (),
        carry_forward: bool = False,
        level: float = 0.95,
        extrapolate: bool = False,
        seed: int | None = None,
        progress: bool = True,
    ) -> Effects:
        """Estimate the natural direct and indirect effects of changing `exposure` from `reference` to `comparison`.

        If the model's time-varying terms belong to another column, the model is refitted once for `exposure`, with a
        `FitWarning`. The effects are those had no declared intercurrent event or dropout happened.

        Parameters
        ----------
        exposure : str
            The name of the exposure column.
        reference, comparison : scalar
            The two values of the exposure to compare.
        times : sequence of float, optional
            Times since entry. By default, a grid of round times up to when a tenth of the subjects are still
            followed.
        decomposition : {"pure_direct", "total_direct", "average"}, default "pure_direct"
            The arm whose recurrences and markers the direct effect holds fixed: the reference, the comparison, or
            the average of both decompositions.
        scale : str, default "survival"
            The outcome scale: "survival", "rmst", "risk_ratio", "cumulative_incidence" or "time_out_of_episode".
            docs/estimands.md defines each.
        at : mapping, optional
            Covariate values to assign to every subject, by column.
        subset : mapping, optional
            The covariate values of the subjects to keep: one value, a list or a range per column. A range is a mapping
            with the keys "above" or "at_least", and "below" or "at_most", such as `{"age": {"at_least": 65}}`.
        population : data frame, optional
            A table of covariates to average over, instead of the fitted subjects.
        population_weights : str, optional
            The column of weights in `population`. By default, the column named like the fitted weights, if any.
        paths : data frame, optional
            Time-varying covariates up to the last time, as rows with `id`, `start` and `stop`.
        external : str or sequence of str, optional
            Time-varying covariates that neither the exposure nor the recurrences can affect.
        carry_forward : bool, default False
            Whether to carry forward each subject's last value of the time-varying covariates, instead of giving
            `paths`.
        level : float, default 0.95
            The probability of the intervals, between 0 and 1.
        extrapolate : bool, default False
            Whether to allow times, values and subgroups that the data do not cover in both arms.
        seed : int, optional
            The random seed of the simulation. By default, the fit's seed.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        Effects
            The effects, with `summary()`, `plot()` and `sensitivity()`.

        Examples
        --------
        >>> rmst = fit.effects("trt", 0, 1, times=[1, 2], scale="rmst", progress=False)
        >>> table = rmst.summary()
        """
        request = Request(**omit_keys(locals(), "self", "progress"))
        for posterior in self._posteriors:
            request = resolve_request(posterior.design, posterior.data, request)
        validate_offsets(self._first_posterior, request)
        fit = self._refit_for_exposure(exposure, progress)
        with show_progress(progress) as callback:
            effect_draws = compute_posterior_effects(fit._posteriors, request, progress=callback)
        effect_draws = replace(effect_draws, notes=(*effect_draws.notes, *self._describe_other_exposure(exposure)))
        overlap_results = data_checks.check_request(fit._posteriors, request)
        check_results = tuple({result.name: result for result in (*fit.checks, *overlap_results)}.values())
        _warn_lines(format_warnings(check_results))
        return Effects(
            effect_draws, fit._posteriors, check_results, _progress=progress, _source_posteriors=self._posteriors
        )

    def check(self, effects: Effects | None = None, *, exposure: str | None = None, progress: bool = True) -> Checks:
        """Run all diagnostic checks.

        Parameters
        ----------
        effects : Effects, optional
            Effects of this fit. Their exposure defines the arms. If they needed a refit, the refit is checked.
        exposure : str, optional
            The column that defines the arms when `effects` is None. By default, the model's exposure.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        Checks
            The default checks and the additional ones.

        Examples
        --------
        >>> checks = fit.check(effects, progress=False)
        """
        from gapmed_bayes.diagnostics.suites import run_all_checks

        fit, effect_draws = self, None
        if effects is not None:
            effect_draws = self._validate_effects(effects)._effect_draws
            exposure = effect_draws.request.exposure
            fit = self._refits.get(exposure, self)
        with show_progress(progress) as callback:
            extra_results = run_all_checks(fit._first_posterior, exposure, effect_draws, callback)
        _warn_lines(describe_crashes(extra_results))
        # A later result replaces an earlier one with the same name.
        results = [*fit.checks, *extra_results, *(effects._check_results if effects else ())]
        return Checks(redirect_to_trend(results), fit._first_posterior.data, fit._first_posterior.digest)

    def compare_mechanisms(self, *, executor: Executor | None = None, progress: bool = True) -> pd.DataFrame:
        """Refit and compare four mechanisms that could link recurrences to death.

        They are confounding only, causal only, both, and both with interaction. Only the hazard of death differs, so
        in all four a recurrence can still act through a marker or an intercurrent event.

        Parameters
        ----------
        executor : concurrent.futures.Executor, optional
            The executor that runs the refits.
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        pandas.DataFrame
            One row per mechanism, in the format of `compare`. A refit that fails is omitted, with a `FitWarning`.
        """
        self._first_posterior.validate_refittable("compare_mechanisms")
        specs = build_mechanism_variants(self._first_posterior.model.user_spec)
        refit = partial(sensitivity.call_capturing_error, sensitivity.refit_posteriors, [self._single_posterior])
        with show_progress(progress) as callback:
            outcomes = map_tasks(refit, list(specs.values()), executor, callback, "Mechanisms")
            refits, failures = sensitivity.partition_results(dict(zip(specs, outcomes, strict=True)))
            if not refits:
                raise ModelError(" ".join(failures))
            for failure in failures:
                warnings.warn(failure, FitWarning, stacklevel=2)
            return comparison.compare_posteriors(
                {name: posterior for name, (posterior,) in refits.items()}, None, executor, callback
            )

    def to_arviz(self, *, progress: bool = True) -> xr.DataTree:
        """Return `idata` with the groups `prior`, `log_prior`, `log_likelihood` and `posterior_predictive`.

        With weights, which ArviZ cannot use, the last two groups are omitted. With `method="ml"`, the first two are.

        Parameters
        ----------
        progress : bool, default True
            Whether to show progress.

        Returns
        -------
        xarray.DataTree
            The groups. The predicted `events` count each subject's recurrences and death.
        """
        with show_progress(progress) as callback:
            return inference_data.add_prior_and_predictive_groups(self._posteriors, self.idata, callback)

    def to_setting(self, *, exposure: str | None = None, external: str | Sequence[str] = ()) -> Setting:
        """Create a simulation setting from this fit, to plan another trial.

        Parameters
        ----------
        exposure : str, optional
            The exposure column. One other than the model's exposure needs the same refit as in `effects`.
        external : str or sequence of str, optional
            Time-varying covariates that the recurrences cannot affect, as in `effects`.

        Returns
        -------
        Setting
            A setting at the posterior mean, with the covariates and censoring of the data.

        Examples
        --------
        >>> setting = fit.to_setting()
        """
        fit = self
        if exposure is not None:
            validate_exposure(exposure, self._first_posterior.covariate_intervals)
            fit = self._refit_for_exposure(exposure, progress=True)
        return Setting(
            **build_fitted_setting_fields(fit._posteriors, [external] if isinstance(external, str) else external)
        )

    def report(
        self,
        path: str | os.PathLike,
        effects: Effects | Sequence[Effects],
        *,
        checks: Checks | None = None,
        sensitivity: Sequence[Sensitivity] = (),
        title: str | None = None,
        randomised: bool | None = None,
        timelines: bool = False,
        supplement: str | os.PathLike | None = None,
    ) -> None:
        """Write a self-contained HTML or Word report.

        The report gives `Effects.zero_loading` beside the main effects, which needs one refit.

        Parameters
        ----------
        path : str or os.PathLike
            The output file. The suffix .docx selects Word.
        effects : Effects or sequence of Effects
            Effects of this fit. The first is the main result. The others are subgroups, other levels or other scales.
        checks : Checks, optional
            The checks to report. By default, all checks are run.
        sensitivity : sequence of Sensitivity, optional
            The sensitivity analyses to include.
        title : str, optional
            The title of the report. By default, "Mediation through recurrent events", with "and markers" if any.
        randomised : bool, optional
            Whether the exposure was randomised. By default, True only for the treatment of a trial from
            `load_dataset`. Only then can the report call an effect a benefit.
        timelines : bool, default False
            Whether to plot the follow-up of up to 80 individual subjects, which could identify them.
        supplement : str or os.PathLike, optional
            A second HTML or Word file, for the plots of the checks that did not fail. By default, they are omitted.
        """
        from gapmed_bayes.api import reporting

        report_path, supplement_path = reporting.validate_paths(path, supplement)
        all_effects = [self._validate_effects(each) for each in ensure_list(effects) or [None]]
        if checks is None:
            checks = self.check(all_effects[0])
        elif checks is self.checks:
            checks = self._get_default_checks(all_effects[0])
        if not isinstance(checks, Checks) or checks._digest != all_effects[0]._required_posteriors[0].digest:
            raise ModelError("The checks are not of the fit that returned effects. Pass checks=fit.check(effects).")
        checks = Checks([*checks, *all_effects[0]._check_results], self._first_posterior.data)  # adds the overlap check
        bundle = reporting.ReportBundle(all_effects, checks, title=title, randomised=randomised, timelines=timelines)
        for output_path, content in bundle.render_documents(report_path, supplement_path, sensitivity).items():
            atomic_io.write_bytes(output_path, content)

    def save(self, path: str | os.PathLike, *, columns: Sequence[str] = ()) -> None:
        """Save the fit as one netCDF file, which `load_fit` reads.

        The file contains subject-level data: ids, times, the model's columns and `columns`.

        Parameters
        ----------
        path : str or os.PathLike
            The output file.
        columns : sequence of str, optional
            Additional covariate columns to save.

        Examples
        --------
        >>> import pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as directory:
        ...     fit.save(pathlib.Path(directory, "fit.nc"))
        ...     loaded = gm.load_fit(pathlib.Path(directory, "fit.nc"))
        """
        atomic_io.write_bytes(Path(path), fit_format.encode_fit(self._posteriors, ensure_list(columns)))

    def _validate_effects(self, effects: Effects) -> Effects:
        """Return `effects`, or raise a `ModelError` if they are not from this fit."""
        if not isinstance(effects, Effects) or effects._source_posteriors is not self._posteriors:
            got = "the effects of another fit or setting" if isinstance(effects, Effects) else type(effects).__name__
            raise ModelError(f"effects must be a result of this fit's effects(); got {got}.")
        return effects

    def _get_default_checks(self, effects: Effects) -> Checks:
        """Return the checks that replace `self.checks` in a report of `effects`, which may come from a refit."""
        return effects.checks

    def _warn_failed_checks(self) -> Fit:
        """Issue a `FitWarning` if a default check failed, and return this fit."""
        _warn_lines(format_warnings(self.checks))
        return self

    @property
    def _ml_posterior(self) -> Posterior:
        """The posterior of a fit with method="ml". Raises an `AttributeError` for any other method."""
        if self.method != "ml":
            raise AttributeError(f"max_log_likelihood, aic and bic need a fit with method='ml'; got {self.method!r}.")
        return self._first_posterior

    def _list_sections(self) -> list[str | pd.DataFrame]:
        events, first = self.events, self._first_posterior
        convergence = first.diagnostics.convergence
        method_text = f"by {self.method}" if convergence is None else f"by {convergence.sampler}"
        method_text = "from your PyMC model" if first.custom_model else method_text
        imputed = f", pooled over {len(self._posteriors)} imputed data sets" if len(self._posteriors) > 1 else ""
        heading = (
            f"Fit {method_text} (seed {self.seed}) to {events.n_subjects:,} subjects with {events.n_recurrences:,} "
            f"recurrences and {events.n_terminal:,} terminal events{imputed}. Intervals are 95%."
        )
        sections = [heading, *first.data.exclusion_notes, *first.data.imputation_notes, self.summary()]
        if any(mediator.term.curve for mediator in first.design.mediators):
            sections.append(narrative.LEARNED_CURVES_NOTE)
        if any(hazard.time_varying.step_terms for hazard in first.design.hazards):
            sections.append(narrative.TIME_VARYING_NOTE)
        return [*sections, *parameter_tables.list_process_notes(first), *format_warnings(self.checks)]


def _warn_lines(lines: list[str]) -> None:
    """Issue one `FitWarning` with `lines`, if any, attributed to the caller outside the package."""
    if lines:
        warnings.warn(FitWarning("\n".join(lines)), skip_file_prefixes=(str(Path(__file__).parents[1]),))
