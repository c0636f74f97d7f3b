"""The methods of `Effects` that repeat the analysis under other assumptions."""

from collections.abc import Sequence
from concurrent.futures import Executor
from functools import cached_property

from gapmed_bayes.api.effects_base import EffectsBase
from gapmed_bayes.api.refits import Refit
from gapmed_bayes.api.results import Sensitivity
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.diagnostics import sensitivity
from gapmed_bayes.diagnostics.refits import refit_complete_cases, refit_with_zero_loading
from gapmed_bayes.diagnostics.sensitivity import Assumption, SensitivityRequest


class SensitivityMethods(EffectsBase):
    """Mixin of `Effects`, with its sensitivity analyses and refits."""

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

    def complete_cases(self) -> Refit:
        """Estimate the effects without the subjects whose covariates `missing="impute"` completed.

        The first call refits the model.

        Returns
        -------
        Refit
            The effects that `missing="drop"` gives, with `sentence` and `summary()`.
        """
        return self._complete_cases

    def refits(self) -> list[Refit]:
        """Return every refit that the report and the command line give beside these effects.

        Returns
        -------
        list of Refit
            The result of `zero_loading` and, if the fit imputed values, that of `complete_cases`.
        """
        has_imputed_values = bool(self._required_posteriors[0].data.imputed)
        return [self.zero_loading(), *([self.complete_cases()] if has_imputed_values else [])]

    @cached_property
    def _zero_loading(self) -> Refit:
        with show_progress(self._progress) as callback:
            result = refit_with_zero_loading(
                self._required_posteriors, self._effect_draws, self._variant_cache, callback
            )
        return Refit(result, self._effect_draws, self._labels)

    @cached_property
    def _complete_cases(self) -> Refit:
        with show_progress(self._progress) as callback:
            result = refit_complete_cases(self._required_posteriors, self._effect_draws, callback)
        return Refit(result, self._effect_draws, self._labels)
