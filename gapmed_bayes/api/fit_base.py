"""The state of a `Fit`: its posteriors, and its refits for other exposures."""

import warnings
from dataclasses import dataclass, field
from typing import Self

from gapmed_bayes.core.errors import FitWarning, ModelError
from gapmed_bayes.core.progress import show_progress
from gapmed_bayes.diagnostics.sensitivity import replace_exposure
from gapmed_bayes.inference.fitting import fit_imputations
from gapmed_bayes.inference.posterior import Posterior
from gapmed_bayes.model.labels import DisplayLabels


@dataclass(frozen=True, eq=False, repr=False)
class FitBase:
    """Base class of `Fit` and of the mixins that define its methods."""

    _posteriors: tuple[Posterior, ...]
    _refits: dict[str, Self] = field(default_factory=dict)  # by exposure

    @property
    def _first_posterior(self) -> Posterior:
        return self._posteriors[0]

    @property
    def _single_posterior(self) -> Posterior:
        """The only posterior. Raises a `ModelError` for a fit to several imputed data sets."""
        if len(self._posteriors) > 1:
            raise ModelError(
                f"Models are compared on one data set; got a fit to {len(self._posteriors)} imputed data sets. "
                "Fit each model to one of them."
            )
        return self._first_posterior

    @property
    def _labels(self) -> DisplayLabels:
        return DisplayLabels.from_data(self._first_posterior.data)

    def _refit_for_exposure(self, exposure: str, progress: bool) -> Self:
        """Return the fit whose time-varying terms and arms are those of `exposure`. A custom model is not refitted."""
        first = self._first_posterior
        if first.data.covariates.resolve_name(exposure) in first.data.imputed:
            raise ModelError(
                f"The exposure {exposure!r} has imputed values, and an exposure is never imputed. Leave out the "
                f"subjects who lack it, and fit JointModel with exposure={exposure!r}."
            )
        if not self._describe_other_exposure(exposure) or first.custom_model:
            return self
        if exposure not in self._refits:
            warnings.warn(" ".join(self._describe_other_exposure(exposure)), FitWarning, stacklevel=4)
            spec = replace_exposure(first.model.user_spec.replace(exposure=first.design.spec.exposure), exposure)
            datasets = [posterior.data for posterior in self._posteriors]
            with show_progress(progress) as callback:
                self._refits[exposure] = type(self)(tuple(fit_imputations(spec, datasets, first.options, callback)))
        return self._refits[exposure]

    def _describe_other_exposure(self, exposure: str) -> list[str]:
        """Return a note if the model's time-varying terms or arms are not those of `exposure`."""
        spec = self._first_posterior.design.spec
        if not spec.depends_on_exposure or exposure == spec.exposure:
            return []
        if self._first_posterior.custom_model:
            return [
                f"The effects of {exposure} are constant over time in your PyMC model. To let them change, build it "
                f"with exposure={exposure!r}."
            ]
        purpose = f"the effects of {exposure} can change with time"
        if not (spec.has_time_varying_terms or spec.markers):
            purpose = f"the arms at risk of intercurrent events and dropout are those of {exposure}"
        return [
            f"The model was refitted with exposure={exposure!r}, so that {purpose}. Give JointModel that option to fit "
            "only once."
        ]
