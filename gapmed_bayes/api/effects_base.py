"""The state of `Effects`: their draws, their fit, and the further simulations that are made on first use."""

from dataclasses import dataclass
from functools import cached_property, partial

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.diagnostics.results import CheckResult
from gapmed_bayes.diagnostics.sensitivity import VariantCache, compute_lasting_effects
from gapmed_bayes.effects import summaries
from gapmed_bayes.effects.effect_draws import EffectDraws, compute_posterior_effects
from gapmed_bayes.effects.monte_carlo.error_control import BAND_DRAW_ERROR
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess


@dataclass(frozen=True, eq=False, repr=False)
class EffectsBase:
    """Base class of `Effects` and of the mixin that defines its sensitivity analyses."""

    _effect_draws: EffectDraws
    _posteriors: tuple[Posterior, ...] = ()
    _check_results: tuple[CheckResult, ...] = ()  # the default checks and the overlap check
    _setting: DataGeneratingProcess | None = None
    _progress: bool = False  # whether later simulations show progress
    # The posteriors of the fit whose `effects` was called. `_posteriors` may be those of its refit.
    _source_posteriors: tuple[Posterior, ...] = ()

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

    @cached_property
    def _variant_cache(self) -> VariantCache:
        return {}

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
