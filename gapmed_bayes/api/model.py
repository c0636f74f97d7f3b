"""`JointModel`: the specification of a model, and the methods that fit it."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd
import xarray as xr

from gapmed_bayes.api.events import Events, get_follow_up
from gapmed_bayes.api.fit import Fit
from gapmed_bayes.api.results import Checks
from gapmed_bayes.core.errors import DataError
from gapmed_bayes.core.options import ensure_list, omit_keys, reject_unknown_options
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.inference.fitting import fit_imputations
from gapmed_bayes.inference.posterior import Engine, FitOptions, Method, Missing
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.process_specs import Dropout, Episode, Intercurrent, Marker, Recurrent, Terminal
from gapmed_bayes.model.resolved_model import resolve_model
from gapmed_bayes.model.specification import Frailty, Spec

if TYPE_CHECKING:
    import pymc as pm


class JointModel(Spec):
    """A joint model of recurrences and death, linked by a frailty and by the effect of recurrences on death.

    Parameters
    ----------
    recurrent : str, Recurrent or mapping
        The hazard of recurrence: a formula, a `Recurrent`, or a mapping from event types to either.
    terminal : str, Terminal or mapping, optional
        The hazard of death: a formula, a `Terminal`, or a mapping from causes to either. By default, the
        recurrent formula.
    episode : str or Episode, optional
        The hazard of an episode's end. By default, the recurrent formula.
    frailty : {"normal", "gamma", "mixture", "none"}, default "normal"
        The distribution of the frailty.
    priors : mapping of str to Prior, optional
        Replacements for the default priors, by the names or groups that `prior_table` shows.
    exposure : str, optional
        The column whose effect may change with time and history. By default, the first in the recurrent formula.
    time_varying : bool, optional
        Whether to estimate a time trend in the recurrences, their dependence on the count, and changes in the
        exposure's effects. By default, True if the mediator has an estimated curve, as the default mediator does.
    markers : mapping of str to str or Marker, optional
        The model of each marker: a formula or a `Marker`. Every marker that the data declare is modelled, by default
        with the covariates of the recurrent and terminal hazards.
    intercurrent : mapping of str to str or Intercurrent, optional
        The hazard of each intercurrent event that the data declare, with the same default.
    dropout : str or Dropout, optional
        The hazard of dropout, if the data declare it, with the same default.

    Examples
    --------
    >>> gamma_model = gm.JointModel("trt", gm.Terminal("trt", mediator="count"), frailty="gamma")
    """

    @reject_unknown_options
    def __init__(
        self,
        recurrent: str | Recurrent | Mapping[str, str | Recurrent],
        terminal: str | Terminal | Mapping[str, str | Terminal] | None = None,
        *,
        episode: str | Episode | None = None,
        frailty: Frailty = "normal",
        priors: Mapping[str, Prior] | None = None,
        exposure: str | None = None,
        time_varying: bool | None = None,
        markers: Mapping[str, str | Marker] | None = None,
        intercurrent: Mapping[str, str | Intercurrent] | None = None,
        dropout: str | Dropout | None = None,
    ) -> None:
        super().__init__(
            recurrent=recurrent,
            terminal=terminal,
            episode=episode,
            frailty=frailty,
            priors=priors,
            exposure=exposure,
            time_varying=time_varying,
            markers=markers,
            intercurrent=intercurrent,
            dropout=dropout,
        )

    @reject_unknown_options
    def fit(
        self,
        events: Events | Sequence[Events],
        *,
        method: Method = "nuts",
        seed: int | None = None,
        chains: int = 4,
        draws: int = 1000,
        progress: bool = True,
        missing: Missing = "error",
        imputations: int = 10,
        engine: Engine = "auto",
    ) -> Fit:
        """Fit the model.

        Parameters
        ----------
        events : Events or sequence of Events
            The data, or a list of imputed copies of them, whose posteriors are pooled.
        method : {"nuts", "laplace", "ml"}, default "nuts"
            "nuts" samples the full posterior, "laplace" uses a normal approximation to it, and "ml" maximises the
            likelihood.
        seed : int, optional
            The random seed. The same seed gives the same result for any number of cores.
        chains : int, default 4
            The number of chains.
        draws : int, default 1000
            The number of draws per chain.
        progress : bool, default True
            Whether to show progress.
        missing : {"error", "drop", "impute"}, default "error"
            What to do if a column of the model has missing values. "drop" excludes, and counts, those subjects.
            "impute" fits several imputed data sets and pools their draws. The exposure is never imputed.
        imputations : int, default 10
            The number of data sets that `missing="impute"` creates.
        engine : {"auto", "pymc"}, default "auto"
            "auto" uses PyMC only for priors that are not normal or half-normal. "pymc" uses it for all priors.

        Returns
        -------
        Fit
            The fitted model. If a default check fails, a `FitWarning` gives the recommended action.

        Examples
        --------
        >>> laplace_fit = gm.JointModel("trt").fit(events, method="laplace", seed=1, progress=False)
        """
        options = FitOptions(**omit_keys(locals(), "self", "events", "progress"))
        if not (datasets := [get_follow_up(each) for each in ensure_list(events)]):
            raise DataError("events is empty. Pass Events, or a list with one Events for each imputed data set.")
        with show_progress(progress) as callback:
            posteriors = fit_imputations(self, datasets, options, callback)
        return Fit(tuple(posteriors))._warn_failed_checks()

    @reject_unknown_options
    def build(
        self,
        events: Events,
        *,
        latent: bool = False,
        offsets: Mapping[str, Any] | None = None,
        priors: Mapping[str, Any] | None = None,
    ) -> pm.Model:
        """Declare the priors and likelihood in the active `pm.Model`, or in a new one.

        To add a custom term, where `score` has one value per subject::

            with pm.Model():
                model.build(events, offsets={"terminal": pm.Normal("slope") * score})
                trace = pm.sample()
            fit = model.from_trace(events, trace)

        Parameters
        ----------
        events : Events
            The data.
        latent : bool, default False
            Whether each subject's frailty is a variable. By default it is integrated out, which is much faster.
        offsets : mapping, optional
            Terms to add to the log hazard of "recurrent", "episode", "terminal", or a named event type or cause. Each
            is one value per subject, in the order of `events.ids`, or a function that computes them from a table like
            `events.covariates`. Effects evaluate such a function under each exposure and each `at`.
        priors : mapping, optional
            A `Prior`, or a PyMC variable that replaces the parameter, by the names or groups of `prior_table`.

        Returns
        -------
        pymc.Model
            The model. Its initial point is the posterior mode.

        Examples
        --------
        >>> pymc_model = model.build(events)
        """
        from gapmed_bayes.pymc_model.build import build_pymc_model

        return build_pymc_model(self, get_follow_up(events), latent, offsets or {}, priors or {})

    def from_trace(self, events: Events, trace: xr.DataTree, *, seed: int = 0) -> Fit:
        """Create a `Fit` from draws of the PyMC model that `build` declared.

        Parameters
        ----------
        events : Events
            The data that were passed to `build`.
        trace : xarray.DataTree
            The result of `pm.sample`.
        seed : int, default 0
            The random seed for the effects and checks.

        Returns
        -------
        Fit
            A fit that supports effects, checks, comparison, reports and saving. Calls that would need to refit the
            PyMC model raise a `ModelError`.
        """
        from gapmed_bayes.pymc_model.trace import convert_trace

        return Fit((convert_trace(self, get_follow_up(events), trace, seed),))._warn_failed_checks()

    def prior_table(self, events: Events) -> pd.DataFrame:
        """Tabulate every prior, as scaled to the data.

        Parameters
        ----------
        events : Events
            The data that scale the default priors.

        Returns
        -------
        pandas.DataFrame
            One row per prior, indexed by the names that `priors` accepts.

        Examples
        --------
        >>> table = model.prior_table(events)
        """
        return resolve_model(self, get_follow_up(events)).priors.to_frame()

    def prior_predictive(
        self, events: Events, *, exposure: str | None = None, draws: int = 200, seed: int | None = None
    ) -> Checks:
        """Compare survival and recurrence counts simulated from the priors with the observed ones.

        Parameters
        ----------
        events : Events
            The data. At most 100 subjects are used.
        exposure : str, optional
            The column that defines the arms. By default, the model's exposure.
        draws : int, default 200
            The number of draws from the priors.
        seed : int, optional
            The random seed.

        Returns
        -------
        Checks
            The prior predictive checks of survival and of counts.
        """
        from gapmed_bayes.diagnostics.suites import run_prior_predictive_checks

        options = FitOptions(draws=draws, seed=seed)
        data = get_follow_up(events)
        return Checks(
            run_prior_predictive_checks(resolve_model(self, data), data, exposure, options.draws, options.seed), data
        )

    def __repr__(self) -> str:
        hazards = {
            "recurrent": self.recurrent.get("", self.recurrent),
            "terminal": self.terminal.get("", self.terminal),
        }
        arguments = (
            hazards
            | {
                name: option
                for name in ("episode", "markers", "intercurrent", "dropout")
                if (option := getattr(self, name))
            }
            | {"frailty": self.frailty}
            | ({"priors": self.priors} if self.priors else {})
            | self.model_dump(include={"exposure", "time_varying"})
        )
        return f"JointModel({', '.join(f'{name}={value!r}' for name, value in arguments.items())})"

    __str__ = __repr__
