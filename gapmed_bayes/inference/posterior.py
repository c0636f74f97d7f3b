"""`Posterior`: the draws of a fit, their diagnostics, and each subject's frailty and likelihood."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from pydantic import ConfigDict, Field, model_validator

from gapmed_bayes.core.errors import ModelError, enforce_limit
from gapmed_bayes.core.options import Options, Seed
from gapmed_bayes.core.parallel import Progress, ignore_progress, scale_progress
from gapmed_bayes.data.covariates import CovariateIntervals
from gapmed_bayes.data.follow_up import FollowUp
from gapmed_bayes.likelihood.kernel import evaluate_likelihood, sum_by_hazard, unpack_by_subject
from gapmed_bayes.likelihood.packing import PackedLikelihoodData, pack_likelihood_data
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.resolved_model import ResolvedModel, build_covariate_intervals

# Columns with the value that every subject is given, sorted by column.
type Assignment = tuple[tuple[str, Any], ...]

Method = Literal["nuts", "laplace", "ml"]
Missing = Literal["error", "drop", "impute"]
Engine = Literal["auto", "pymc"]
MAX_RHAT, MIN_ESS, MAX_PARETO_K = 1.01, 400, 0.7
SPLIT_HMC = "split HMC"
# A normal approximation is close to the posterior if reweighting would keep this fraction of its draws.
MIN_IMPORTANCE_EFFICIENCY = 0.8

# Frailties average over as many draws as this many subjects × draws allow, and at least 400.
_MAX_SUBJECT_DRAWS, _MIN_DRAW_COUNT = 2_000_000, 400


@dataclass(frozen=True, eq=False)
class OffsetFunctions:
    """Draws of the offsets under assignments of covariates, each (chains, draws, hazards, subjects).

    A saved fit holds no code, so its `evaluate` is None, and it has only the assignments in `draws`.
    """

    hazards: tuple[int, ...]  # those whose offset is a function
    dependents: dict[str, list[int]]  # by column: the hazards whose offset depends on it
    evaluate: Callable[[Mapping[str, Any]], np.ndarray] | None = None
    draws: dict[Assignment, np.ndarray] = field(default_factory=dict)

    def get_draws(self, values: Mapping[str, Any]) -> np.ndarray | None:
        """Return the draws when all subjects have these `values`, or None if no offset depends on those columns."""
        columns = {column.casefold(): column for column in self.dependents}
        relevant = {columns[name.casefold()]: value for name, value in values.items() if name.casefold() in columns}
        assignment = tuple(sorted(relevant.items()))
        if not assignment:
            return None
        if assignment not in self.draws:
            if self.evaluate is None:
                raise ModelError(
                    f"This saved fit has no offsets for {relevant}, and offset functions are not saved. Call build "
                    "and from_trace again, and compute these effects before saving."
                )
            self.draws[assignment] = self.evaluate(relevant)
        return self.draws[assignment]


class FitOptions(Options):
    """The validated options of a fit."""

    method: Method = "nuts"
    seed: Seed | None = None
    chains: Annotated[int, Field(ge=1, le=1000)] = 4
    draws: Annotated[int, Field(ge=10)] = 1000
    missing: Missing = "error"
    imputations: Annotated[int, Field(ge=2, le=1000)] = 10
    engine: Engine = "auto"

    @property
    def skip_retries(self) -> bool:
        """Whether so few draws are requested that failing `ConvergenceDiagnostics.passed` causes no further run."""
        return self.chains * self.draws < 4 * MIN_ESS

    def limit_draws(self, max_count: int) -> Self:
        """Return these options with no more draws in each chain than are needed for `max_count` in all."""
        return self.replace(draws=min(self.draws, math.ceil(max_count / self.chains)))

    @model_validator(mode="after")
    def _validate_draw_count(self) -> Self:
        enforce_limit("posterior draws", self.chains * self.draws)
        return self


class DiagnosticRecord(Options):
    """The base class of saved diagnostics, which may be infinite or NaN."""

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")


class ConvergenceDiagnostics(DiagnosticRecord):
    """The worst value of each convergence diagnostic over the parameters."""

    rhat: float
    bulk_ess: float
    tail_ess: float
    divergences: int
    worst: str
    rounds: int = 1  # the sampler's runs. Split HMC pools them, so this is also its thinning interval.
    sampler: str = "NUTS"

    def describe_divergences(self) -> str:
        """Describe the divergences. Split HMC discards a run with one, so its count of 0 is no evidence."""
        if self.sampler == SPLIT_HMC:
            return "any run with a divergence would have been discarded"
        return f"{self.divergences or 'no'} {'transition' if self.divergences == 1 else 'transitions'} diverged"

    @property
    def passed(self) -> bool:
        return self.rhat <= MAX_RHAT and min(self.bulk_ess, self.tail_ess) >= MIN_ESS and not self.divergences


class ModeRecord(DiagnosticRecord):
    """A summary of one posterior mode.

    `mass` is its estimated fraction of the posterior, and `draw_fraction` the fraction of draws assigned to it.
    `barrier_height` is how far the log density falls below the lower endpoint, on the line to the main mode.
    """

    log_density: float
    mass: float
    draw_fraction: float
    frailty_scale: float
    loading: float
    barrier_height: float = math.inf


class Diagnostics(DiagnosticRecord):
    """The numerical diagnostics of a fit."""

    quadrature_level: int
    integral_error: float
    modes: tuple[ModeRecord, ...]
    convergence: ConvergenceDiagnostics | None = None
    pareto_k: float | None = None
    importance_efficiency: float | None = None
    resampled_ess: float | None = None  # if the draws were resampled by importance
    max_log_likelihood: float | None = None
    effective_parameters: float | None = None  # if the fit is penalized or weighted

    @property
    def is_reliable(self) -> bool:
        """Whether the draws pass the diagnostics of their inference method."""
        if self.importance_efficiency is not None:
            is_resampling_reliable = (self.pareto_k or 0) <= MAX_PARETO_K and (self.resampled_ess or 0) >= MIN_ESS
            return is_resampling_reliable or self.importance_efficiency >= MIN_IMPORTANCE_EFFICIENCY
        return self.convergence is None or self.convergence.passed


@dataclass(frozen=True, eq=False)
class CustomModelInfo:
    """The information that a trace gives about a user's custom PyMC model."""

    priors: tuple[int, ...]  # the indices of the prior parameters whose priors that model sets
    variables: xr.Dataset  # its other variables' draws
    offset_functions: OffsetFunctions | None = None


@dataclass(frozen=True, eq=False)
class Posterior:
    """The draws of one fit, with its model, data and diagnostics.

    `parameter_vectors` is (chains, draws, entries). An approximation's draws are independent, and form one chain.
    `mode` is the posterior mode, or the likelihood's maximum under "ml", or the mean of a `custom_model`'s draws.
    """

    model: ResolvedModel
    data: FollowUp
    options: FitOptions
    parameter_vectors: np.ndarray
    mode: np.ndarray
    stats: dict[str, np.ndarray]
    diagnostics: Diagnostics
    custom_model: CustomModelInfo | None = None

    def validate_refittable(self, operation: str) -> None:
        """Raise a `ModelError` that names `operation` if the draws are from a custom PyMC model.

        That model is not fully known here, so a refit would silently be of a different one.
        """
        if self.custom_model is not None:
            raise ModelError(
                f"{operation} needs a refit, but these draws are from a custom PyMC model. Change that model, "
                "sample it again and call from_trace, or use model.fit."
            )

    def build_prior_table(self) -> pd.DataFrame:
        """Return the table of priors, marking those that a custom PyMC model sets."""
        priors = self.model.priors
        frame = priors.to_frame()
        custom_names = [str(priors.names[index]) for index in self.custom_model.priors] if self.custom_model else []
        frame.loc[custom_names, "prior"] = "set in your PyMC model"
        return frame

    @property
    def design(self) -> Design:
        return self.model.design

    @property
    def offset_functions(self) -> OffsetFunctions | None:
        return self.custom_model.offset_functions if self.custom_model else None

    def has_offset_of(self, column: str, hazard: Hazard) -> bool:
        """Return whether the hazard's offset depends on `column`, whose coefficients then miss part of its effect."""
        dependents = self.offset_functions.dependents if self.offset_functions else {}
        return self.design.hazards.index(hazard) in dependents.get(self.data.covariates.resolve_name(column), ())

    @property
    def sampler(self) -> Literal["split_hmc", "nuts"] | None:
        """The sampler's name, or None for an approximation or a user's sampler that is not NUTS."""
        if self.diagnostics.convergence is None or "tree_depth" not in self.stats:
            return None
        return "split_hmc" if self.diagnostics.convergence.sampler == SPLIT_HMC else "nuts"

    @cached_property
    def digest(self) -> str:
        """A hash of the draws, which ties results to their fit across processes and files."""
        return hashlib.sha256(np.ascontiguousarray(self.thin_draws(100), "<f8")).hexdigest()

    @property
    def draws(self) -> np.ndarray:
        return self.parameter_vectors.reshape(-1, self.parameter_vectors.shape[-1])

    def thin_draws(self, max_count: int) -> np.ndarray:
        """Return at most `max_count` evenly spaced draws."""
        return self.draws[self.select_draw_indices(max_count)]

    def select_draw_indices(self, max_count: int) -> np.ndarray:
        """Return the indices in `draws` of `thin_draws(max_count)`."""
        return np.linspace(0, len(self.draws) - 1, min(max_count, len(self.draws))).astype(int)

    @cached_property
    def covariate_intervals(self) -> CovariateIntervals:
        return build_covariate_intervals(self.design, self.data)

    @cached_property
    def packed(self) -> PackedLikelihoodData:
        return pack_likelihood_data(self.model, self.data, self.diagnostics.quadrature_level)


def summarize_frailties(posteriors: Sequence[Posterior], progress: Progress = ignore_progress) -> pd.DataFrame:
    """Return the mean and SD of ν given each subject's events, over the posterior of the parameters."""
    if posteriors[0].design.spec.frailty == "none":
        raise ModelError("The model has no frailty: it has frailty='none'. Refit with another frailty family.")
    moments = []
    for index, posterior in enumerate(posteriors):
        mean, square = np.zeros((2, len(posterior.data)))
        draws = posterior.thin_draws(max(_MAX_SUBJECT_DRAWS // len(mean), _MIN_DRAW_COUNT))
        for draw_index, parameter_vector in enumerate(draws):
            scale_progress(progress, index, len(posteriors))("Averaging the frailties", draw_index / len(draws))
            scale = parameter_vector[posterior.design.frailty.parameter_indices[0]]
            result = evaluate_likelihood(parameter_vector, posterior.packed)
            mean += scale * unpack_by_subject(posterior.packed, result.frailty_mean) / len(draws)
            square += scale**2 * unpack_by_subject(posterior.packed, result.frailty_square) / len(draws)
        moments.append(pd.DataFrame({"mean": mean, "square": square}, pd.Index(posterior.data.ids, name="id")))
    pooled = pd.concat(moments).groupby("id").mean()
    return pooled[["mean"]].assign(sd=np.sqrt(pooled["square"] - pooled["mean"] ** 2))


def compute_martingale_residuals(posterior: Posterior) -> pd.DataFrame:
    """Return observed minus expected events at the posterior mode, with the frailty averaged over its posterior."""
    totals = evaluate_likelihood(posterior.mode, posterior.packed).totals
    columns = {
        f"martingale_{hazard.event}": sum_by_hazard(posterior.packed, totals.events - totals.expected, h)
        for h, hazard in enumerate(posterior.design.hazards)
    }
    return pd.DataFrame(columns, index=pd.Index(posterior.data.ids, name="id"))
