"""A model with known parameter values, from which to simulate trials."""

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any

import numpy as np

from gapmed_bayes.api.effects import Effects
from gapmed_bayes.api.events import Events
from gapmed_bayes.core.errors import ModelError, format_unknown_name
from gapmed_bayes.core.options import convert_whole_float
from gapmed_bayes.effects.request import Request
from gapmed_bayes.inference.posterior import FitOptions
from gapmed_bayes.studies import data_generating_process
from gapmed_bayes.studies.data_generating_process import DataGeneratingProcess, SourceFit


class Setting(DataGeneratingProcess):
    """A model with known parameter values, from which to simulate trials.

    `Fit.to_setting` creates one from a fit.

    Parameters
    ----------
    model : JointModel
        A model with explicit cut points.
    values : mapping
        The rates, coefficients and frailty parameters. docs/studies.md lists their names.
    covariates : mapping or pandas.DataFrame
        A distribution for each column, or a table to resample. Rows with `id` and `start` define time-varying
        covariates. A column "(weight)" weights the subjects.
    censoring : float or distribution
        A censoring time, or a distribution of times. A distribution is a SciPy distribution or a quantile
        function.
    time_unit : str, optional
        The time unit of the simulated trials.
    labels : Labels, optional
        The display labels of the simulated trials. `Fit.to_setting` copies those of its data.
    origin : SourceFit, optional
        The covariate basis and posterior draws of the fit that the setting came from. Only `Fit.to_setting` sets it.

    Attributes
    ----------
    model : JointModel
        The model.
    values : mapping
        The parameter values, by name.

    Examples
    --------
    >>> setting = fit.to_setting().replace(censoring=3)
    >>> trial = setting.simulate(200, seed=1)
    """

    def simulate(self, n: int, *, seed: int | None = None) -> Events:
        """Simulate one trial.

        Parameters
        ----------
        n : int
            The number of subjects.
        seed : int, optional
            The random seed.

        Returns
        -------
        Events
            The trial. It has no weights, and its site effects are newly drawn.

        Examples
        --------
        >>> trial = fit.to_setting().simulate(200, seed=1)
        """
        return Events(self.sample_trial(convert_whole_float(n), np.random.default_rng(FitOptions(seed=seed).seed)))

    def effects(self, exposure: str, reference: Any, comparison: Any, **options: Any) -> Effects:
        """Compute the true effects of changing `exposure` from `reference` to `comparison`.

        Parameters
        ----------
        exposure : str
            The name of the exposure column.
        reference, comparison : scalar
            The two values of the exposure to compare.
        **options
            The options of `Fit.effects`, except `progress`.

        Returns
        -------
        Effects
            The true effects.

        Examples
        --------
        >>> true_effects = fit.to_setting().effects("trt", 0, 1, times=[1])
        """
        request = Request(exposure=exposure, reference=reference, comparison=comparison, **options)
        return Effects(self.compute_true_effects(request), _setting=self)

    def replace(self, *, values: Mapping[str, Any] | None = None, **changes: Any) -> Setting:
        """Return a copy with some parameter values or fields changed.

        Parameters
        ----------
        values : mapping, optional
            The values to change. A nested mapping changes only the labels that it contains, unless the model also
            changes. An assurance study holds these values fixed, and draws the others.
        **changes
            Other fields, such as `censoring` or `covariates`.

        Returns
        -------
        Setting
            The new setting.

        Examples
        --------
        >>> setting = fit.to_setting().replace(values={"recurrent_coef": {"trt": -0.2}}, censoring=3)
        """
        field_names = [field.name for field in fields(self)]
        for name in changes:
            if name not in field_names:
                raise ModelError(format_unknown_name("option", name, field_names))
        values = values or {}
        # Without a source fit, the factor levels, and so the labels, come from the covariates.
        has_same_labels = "model" not in changes and ("covariates" not in changes or self.origin is not None)
        merged = {**self.values, **values}
        for name, value in values.items():
            if has_same_labels and isinstance(value, Mapping) and isinstance(self.values.get(name), Mapping):
                merged[name] = {**self.values[name], **value}
        changes.setdefault("origin", self._derive_origin(values, same_model="model" not in changes))
        return replace(self, values=merged, **changes)

    def _derive_origin(self, values: Mapping[str, Any], same_model: bool) -> SourceFit | None:
        """Return the `origin` of a copy in which `values` are fixed.

        The posterior deviations of `values` are set to 0. If the model changes, all deviations are dropped.
        """
        if self.origin is None:
            # These terms multiply the exposure minus its mean, which must stay fixed if the covariates change.
            is_centred = same_model and self.values.keys() & self.design.list_centred_groups()
            return SourceFit(self.population.table, None) if is_centred else None
        if self.origin.deviations is None or not same_model:
            return replace(self.origin, deviations=None)
        deviations = self.origin.deviations.copy()
        deviations[:, data_generating_process.find_parameter_indices(self.design, values)] = 0
        return replace(self.origin, deviations=deviations)

    def __repr__(self) -> str:
        return f"Setting({self.model!r}, values={dict(self.values)!r})"
