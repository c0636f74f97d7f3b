"""The user's specification of each process: a hazard, or a marker."""

from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_truncated_list
from gapmed_bayes.core.options import Levels, Numbers, Options, ensure_list, make_optional_field, to_builtin
from gapmed_bayes.model.cuts import CutPoints
from gapmed_bayes.model.formulas.formula_parser import split_site_term
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.terms import history as history_terms
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.mediator_formula import LearnedCurve
from gapmed_bayes.model.terms.time_varying import KnotOptions, Knots, RecurrentKnotOptions


def _normalize_cuts(cuts: Any) -> Any:
    """Return `cuts` as None, a number of pieces, or one list of cut points for each class."""
    cuts = to_builtin(cuts)
    if cuts is None or isinstance(cuts, int):
        return cuts
    if isinstance(cuts, float) and cuts.is_integer():
        raise ModelError(
            f"cuts={cuts} is ambiguous. Use cuts={cuts:.0f} for that many pieces, or cuts=[{cuts:g}] for one cut. "
            f"In R, those are {cuts:.0f}L and list({cuts:g})."
        )
    cuts = ensure_list(cuts)
    return cuts if any(isinstance(item, list | tuple) for item in cuts) else [cuts]


Cuts = Annotated[tuple[CutPoints, ...] | Annotated[int, Field(ge=1)] | None, BeforeValidator(_normalize_cuts)]


class FormulaOptions(Options):
    """The formula of a hazard or of a marker."""

    formula: str

    def __init__(self, formula: str | None = None, **options: Any) -> None:
        super().__init__(formula=formula, **options)

    @property
    def covariates(self) -> str:
        """The formula without its `(1 | site)`."""
        return split_site_term(self.formula)[0]

    @property
    def formulas(self) -> tuple[str, ...]:
        """The formulas whose terms are the covariates."""
        return (self.covariates,)

    @property
    def site(self) -> str | None:
        """The column in the formula's `(1 | site)` term, if it has one."""
        return split_site_term(self.formula)[1]

    def __repr__(self) -> str:
        options = self.model_dump(exclude_defaults=True, exclude={"formula"}, mode="json")
        return f"{type(self).__name__}({', '.join([repr(self.formula), *(f'{k}={v!r}' for k, v in options.items())])})"

    __str__ = __repr__


class HazardSpec(FormulaOptions):
    """The options that all kinds of hazard share."""

    role: ClassVar[Role]

    cuts: Cuts = None
    strata: str | None = None
    by_period: str | None = None
    periods: CutPoints = ()
    baseline: Literal["piecewise", "spline"] = make_optional_field("piecewise")
    boundary: Numbers = make_optional_field(())

    @property
    def formulas(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.covariates, getattr(self, "by_class", None), self.by_period)))

    @property
    def clock_restarts(self) -> bool:
        """Whether the baseline's clock restarts with each risk interval. Otherwise it is the time since entry."""
        return False

    def get_class_cuts(self, gap_class: int) -> np.ndarray:
        """Return a gap class's cut points, which must already be resolved. A single list applies to every class."""
        assert isinstance(self.cuts, tuple)
        return np.array(self.cuts[gap_class % len(self.cuts)], float)

    def get_spline_knots(self, gap_class: int) -> tuple[np.ndarray, float]:
        """Return a gap class's spline knots and boundary, which must already be resolved."""
        return self.get_class_cuts(gap_class), self.boundary[gap_class % len(self.boundary)]

    @model_validator(mode="after")
    def _validate_shared_options(self) -> Self:
        if bool(self.by_period) != bool(self.periods):
            raise ModelError(
                f"by_period and periods must be set together, as in by_period='trt', periods=[12]; "
                f"got by_period={self.by_period!r}, periods={list(self.periods)}."
            )
        if isinstance(self.cuts, int):
            enforce_limit("baseline pieces", self.cuts)
        if self.boundary and (self.baseline != "spline" or min(self.boundary) <= 0):
            raise ModelError(f"boundary must be positive and requires baseline='spline'; got {list(self.boundary)}.")
        if self.role is not Role.MEDIATOR and isinstance(self.cuts, tuple) and len(self.cuts) != 1:
            raise ModelError(f"{type(self).__name__}.cuts must be one list of cut points; got {len(self.cuts)} lists.")
        if self.site is not None and self.site == self.strata:
            raise ModelError(f"(1 | {self.site}) is not identified with strata={self.site!r}. Remove one of them.")
        return self


class Recurrent(RecurrentKnotOptions, HazardSpec):
    """The hazard of the next recurrence.

    It is baseline[class](clock) · exp(formula + ν). docs/model.md gives the equations and the defaults.

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age". "(1 | site)" adds a normal random effect for each site.
    clock : {"gap", "total"}, default "gap"
        The baseline's time scale: the time since the last recurrence, or the time since entry.
    classes : int, optional
        The number of gap classes. Gap k has the baseline of class min(k, classes). By default, 2 on the gap clock
        and 1 on the total clock.
    by_class : str, optional
        A formula of the terms whose coefficients differ by class.
    loading_by_class : bool, default False
        Whether each later class has its own loading on the frailty.
    cuts : int or sequence, optional
        The baseline's number of pieces, or its interior cut points as one list or as a list for each class. By
        default, they are chosen from the data.
    baseline : {"piecewise", "spline"}, default "piecewise"
        "piecewise" is constant between the cut points. "spline" has a smooth log hazard, with `cuts` as its knots.
    boundary : float or sequence of float, optional
        The time after which a spline is constant, or one for each class. By default, the time of the last event.
    strata : str, optional
        A column whose levels each have their own baseline.
    by_period : str, optional
        A formula of the terms whose coefficients change at the times in `periods`.
    periods : sequence of float, optional
        The times since entry at which those coefficients change.
    trend_knots : sequence of float, optional
        The times since entry at which the trend steps. An empty list leaves the trend out. By default, the
        option `time_varying` of `JointModel` decides, as it does for the other knots.
    count_knots : sequence of int, optional
        The knots of the linear spline in the number of earlier recurrences, which is constant after the last. An
        empty list leaves the spline out.
    exposure_knots : sequence of float, optional
        The times since entry at which the exposure's effect steps. An empty list keeps that effect the same at all
        times and for every history.

    Examples
    --------
    >>> model = gm.JointModel(gm.Recurrent("trt", classes=3, by_class="trt"))
    """

    role = Role.MEDIATOR

    clock: Literal["gap", "total"] = "gap"
    classes: int = Field(default_factory=lambda given: 1 if given.get("clock") == "total" else 2, ge=1)
    by_class: str | None = None
    loading_by_class: bool = False

    @property
    def clock_restarts(self) -> bool:
        return self.clock == "gap"

    @model_validator(mode="after")
    def _validate_classes(self) -> Self:
        enforce_limit("gap classes", self.classes)
        if self.classes == 1 and (self.by_class or self.loading_by_class):
            raise ModelError("by_class and loading_by_class require classes >= 2; got classes=1.")
        if self.by_class and self.by_period:
            raise ModelError("by_class with by_period in one hazard is not supported. Remove one of them.")
        if isinstance(self.cuts, tuple) and len(self.cuts) not in (1, self.classes):
            raise ModelError(f"Recurrent.cuts must be 1 list or classes={self.classes} lists; got {len(self.cuts)}.")
        if len(self.boundary) not in (0, 1, self.classes):
            raise ModelError(f"boundary must be 1 time or classes={self.classes} times; got {len(self.boundary)}.")
        return self


class Episode(HazardSpec):
    """The hazard of an episode's end.

    It is baseline(time in the episode) · exp(formula + δ·ν).

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age". A positive coefficient means shorter episodes.
    zero_length : float, optional
        The time at risk of an episode that is recorded with length 0. By default, a quarter of the shortest other
        length, which is the middle of the lengths that round to 0.
    cuts : int or sequence of float, optional
        The baseline's number of pieces, or its interior cut points. By default, they are chosen from the data.
    baseline : {"piecewise", "spline"}, default "piecewise"
        The form of the baseline, as in `Recurrent`.
    boundary : float, optional
        The time after which a spline baseline is constant. By default, the time of the last event.
    strata : str, optional
        A column whose levels each have their own baseline.
    by_period : str, optional
        A formula of the terms whose coefficients change at the times in `periods`.
    periods : sequence of float, optional
        The times since entry at which those coefficients change.
    """

    role = Role.EPISODE_END

    zero_length: Annotated[float, Field(gt=0)] | None = make_optional_field(None)

    @property
    def clock_restarts(self) -> bool:
        return True


class Terminal(KnotOptions, HazardSpec):
    """The hazard of the terminal event, such as death.

    It is baseline(time) · exp(formula + mediator + δ1·ν). docs/model.md lists the mediator's terms.

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age".
    mediator : str or None, default "count + bend(count) + aftermath"
        A sum of terms in the history of recurrences, or None for no mediation. The default has a nonlinear effect of
        their count, and a transient effect after each. "count" is the paper's model.
    association : {"shared", "interaction", "correlated", "none"}, default "shared"
        "shared" is Model I. "interaction" adds δ2·ν·count, which is Model II. "correlated" gives this hazard a
        frailty of its own, correlated with ν. "none" leaves ν out.
    cuts : int or sequence of float, optional
        The baseline's number of pieces, or its interior cut points. By default, they are chosen from the data.
    baseline : {"piecewise", "spline"}, default "piecewise"
        The form of the baseline, as in `Recurrent`.
    boundary : float, optional
        The time after which a spline baseline is constant. By default, the time of the last event.
    strata : str, optional
        A column whose levels each have their own baseline.
    by_period : str, optional
        A formula of the terms whose coefficients change at the times in `periods`.
    periods : sequence of float, optional
        The times since entry at which those coefficients change.
    exposure_knots : sequence of float, optional
        The times since entry at which the exposure's effect steps, as in `Recurrent`.

    Examples
    --------
    >>> model = gm.JointModel("trt", gm.Terminal("trt", mediator="count"))
    """

    role = Role.TERMINAL

    mediator: str | None = mediator_formula.DEFAULT_MEDIATOR
    association: Literal["shared", "interaction", "correlated", "none"] = "shared"

    @property
    def terms(self) -> tuple[history_terms.HistoryTerm | LearnedCurve, ...]:
        return mediator_formula.parse_mediator(self.mediator)

    @field_validator("mediator", mode="before")
    @classmethod
    def _parse_none_string(cls, mediator: Any) -> Any:
        return None if mediator == "none" else mediator  # TOML has no null

    @model_validator(mode="after")
    def _validate_association(self) -> Self:
        if not self.terms and self.association == "interaction":
            raise ModelError("association='interaction' needs a mediator; got mediator=None. Use association='shared'.")
        return self


class HistoryOptions(Options):
    """The history terms of a marker or of an intercurrent hazard. None selects the default, and "none" no terms."""

    history: str | None = None

    @property
    def terms(self) -> tuple[history_terms.HistoryTerm | LearnedCurve, ...]:
        return mediator_formula.parse_mediator(None if self.history == "none" else self.history)

    @model_validator(mode="after")
    def _validate_history(self) -> Self:
        for term in self.terms:
            if isinstance(term, LearnedCurve) or term.is_time_varying:
                raise ModelError(
                    f"{term.name!r} in {type(self).__name__}.history is not supported. Use terms that are constant "
                    "between events, such as count, any, capped(8) and recent(30)."
                )
        return self


class Intercurrent(HistoryOptions, HazardSpec):
    """The hazard of an event that happens at most once, such as a switch of treatment.

    It is baseline(time) · exp(formula + history + markers + δ·ν). After the event, every other process changes by a
    coefficient for each arm. The effects are those had the event not happened.

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age".
    history : str, optional
        A sum of history terms, as in the mediator of `Terminal`, or "none". The default has whether there was a
        recurrence, their count, and two windows after the last one.
    arms : sequence, optional
        The levels of the model's exposure that are at risk. By default, those in which the event happens.
    zero_length : float, optional
        The time at risk of an event that is recorded at entry, at a recurrence or at a marker's visit. By default,
        half of the shortest window.
    cuts : int or sequence of float, optional
        The baseline's number of pieces, or its interior cut points. By default, they are chosen from the data.
    baseline : {"piecewise", "spline"}, default "piecewise"
        The form of the baseline, as in `Recurrent`.
    boundary : float, optional
        The time after which a spline baseline is constant. By default, the time of the last event.
    strata : str, optional
        A column whose levels each have their own baseline.
    by_period : str, optional
        A formula of the terms whose coefficients change at the times in `periods`.
    periods : sequence of float, optional
        The times since entry at which those coefficients change.

    Examples
    --------
    >>> model = gm.JointModel("trt", intercurrent={"switch": gm.Intercurrent("trt", history="any")})
    """

    role = Role.INTERCURRENT

    arms: Annotated[Levels, Field(min_length=1)] | None = None
    zero_length: Annotated[float, Field(gt=0)] | None = None


class Dropout(Intercurrent):
    """The hazard of leaving the study early.

    Dropout informs the frailty. The effects are those had nobody dropped out.

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age".
    history : str, optional
        A sum of history terms, as in the mediator of `Terminal`, or "none". The default has whether there was a
        recurrence, their count, and two windows after the last one.
    arms : sequence, optional
        The levels of the model's exposure that are at risk. By default, those in which the event happens.
    zero_length : float, optional
        The time at risk of an event that is recorded at entry, at a recurrence or at a marker's visit. By default,
        half of the shortest window.
    cuts : int or sequence of float, optional
        The baseline's number of pieces, or its interior cut points. By default, they are chosen from the data.
    baseline : {"piecewise", "spline"}, default "piecewise"
        The form of the baseline, as in `Recurrent`.
    boundary : float, optional
        The time after which a spline baseline is constant. By default, the time of the last event.
    strata : str, optional
        A column whose levels each have their own baseline.
    by_period : str, optional
        A formula of the terms whose coefficients change at the times in `periods`.
    periods : sequence of float, optional
        The times since entry at which those coefficients change.

    Examples
    --------
    >>> model = gm.JointModel("trt", dropout=gm.Dropout("trt", history="none"))
    """

    role = Role.DROPOUT


def _validate_visits(visits: tuple[float, ...]) -> tuple[float, ...]:
    enforce_limit("simulated visits", len(visits) + 1)
    if not visits or (np.diff(visits, prepend=0) <= 0).any():
        raise ModelError(f"Give positive and increasing times; got {format_truncated_list(visits) or 'none'}.")
    return visits


class Marker(HistoryOptions, FormulaOptions):
    """The model of a marker's value at each visit.

    It is an autoregression with a trend, covariates, history terms, the frailty and a random intercept.

    Parameters
    ----------
    formula : str
        The covariates, such as "trt + age". The values of all markers at entry are added.
    history : str, optional
        A sum of history terms, as in the mediator of `Terminal`, or "none". The default has the count of recurrences,
        and whether there was one within `spacing`.
    spacing : float, optional
        The time between the visits on simulated paths. By default, the data's median.
    visits : sequence of float, optional
        The times of those visits, in place of the multiples of `spacing`. If neither is given, and the data's visits
        stop or become sparser, the default is their typical times.
    knots : sequence of float, optional
        The times since entry at which the trend and the exposure's effect step. An empty list keeps both constant.

    Examples
    --------
    >>> model = gm.JointModel("trt", markers={"cd4": gm.Marker("trt", spacing=2)})
    """

    spacing: Annotated[float, Field(gt=0)] | None = None
    visits: Annotated[Numbers, AfterValidator(_validate_visits)] | None = make_optional_field(None)
    knots: Knots | None = None

    @model_validator(mode="after")
    def _validate_no_site(self) -> Self:
        if self.site is not None:
            raise ModelError(f"(1 | {self.site}) in a Marker is not supported. Each subject has their own intercept.")
        return self
