"""Terms that let a hazard, and the exposure's effect on it, change over follow-up.

With t the time since entry, m the count of recurrences and z the exposure's centred design columns, they add

    to the log hazard of recurrence:  a(t) + c(m) + z·(βz(t) + βz1(m))
    to the log hazard of death:       z·(ηz(t) + mediator_z)

Each is shrunk towards 0. All but mediator_z are `StepCurve`s, which own their breakpoints, basis, labels and prior.

To add a term, give it a row of `GROUPS`, an option in a `KnotOptions` class and a `StepCurve`, and yield that
from `list_curves` or `list_exposure_curves`.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
from pydantic import AfterValidator, BeforeValidator

from gapmed_bayes.core.errors import enforce_limit
from gapmed_bayes.core.options import Options, ensure_list, make_optional_field
from gapmed_bayes.model.cuts import CutPoints, find_piece_index, format_distinct_labels, validate_increasing
from gapmed_bayes.model.parameters import ZERO, ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import PriorBuilder
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.terms import mediator_formula
from gapmed_bayes.model.terms.covariates import CovariateEffects
from gapmed_bayes.model.terms.history import KINDS, HistoryTerm
from gapmed_bayes.model.terms.mediator import Mediator, MediatorEffects
from gapmed_bayes.model.terms.term import (
    NO_COLUMN,
    Breakpoints,
    Feature,
    HazardData,
    Points,
    Term,
    Variables,
    sum_features,
)

type Argument = Literal["time", "count"]

TREND, COUNT_DEPENDENCE = "trend_coef", "dependence_coef"
EXPOSURE_BY_TIME, EXPOSURE_BY_HISTORY = "exposure_time_coef", "exposure_history_coef"
# Each parameter group, and its label in tables: a template with the fields recurrence, recurrences and death.
GROUPS = {
    TREND: "time trend in {recurrences}",
    COUNT_DEPENDENCE: "dependence of {recurrences} on their count",
    EXPOSURE_BY_TIME: "exposure-by-time interaction",
    EXPOSURE_BY_HISTORY: "exposure-by-history interaction",
}
MARKER_TREND, MARKER_EXPOSURE_BY_TIME = "marker_trend_coef", "marker_exposure_time_coef"
INTERCURRENT_HISTORY = "history_coef"
# The coefficients that a smoothing prior shrinks towards 0. Maximum likelihood keeps that prior as a penalty.
SHRINKAGE_GROUPS = (*mediator_formula.GROUPS, *GROUPS, MARKER_TREND, MARKER_EXPOSURE_BY_TIME, INTERCURRENT_HISTORY)

# Prior SDs of a random walk's change over the whole follow-up.
TREND_SD = 0.8
EXPOSURE_BY_TIME_SDS = {Role.MEDIATOR: 0.5, Role.TERMINAL: 0.8}
MARKER_TREND_SD, MARKER_EXPOSURE_BY_TIME_SD = 1.0, 0.5  # in SDs of the marker's values
# Prior SDs of c's slope, and of each change in that slope.
COUNT_SLOPE_SD, COUNT_BEND_SD = 0.15, 0.1
# Prior SD of the exposure's effect on later recurrences, minus its effect on the first.
LATER_RECURRENCE_SD = 0.3
# Prior SDs of the exposure's interaction with the persistent effect of one recurrence, and with the transient effect.
PERSISTENT_EFFECT_SD, TRANSIENT_EFFECT_SD = 0.05, 0.4
# With these terms, the prior SD of the mediator's bend after k recurrences is multiplied by k to this power. They
# leave the frailty less well identified, and a rigid fit at the highest counts would then determine its loading.
BEND_SD_EXPONENT = 0.35
# The exposure modifies the persistent effect of at most this many recurrences.
MAX_MODIFIED_COUNT = 8


def _validate_max_count(knots: tuple[int, ...]) -> tuple[int, ...]:
    enforce_limit("recurrences in a count knot", max(knots, default=0))
    return knots


def _validate_knot_count(knots: tuple[float, ...]) -> tuple[float, ...]:
    enforce_limit("knots of a time-varying term", len(knots))
    return knots


Knots = Annotated[CutPoints, AfterValidator(_validate_knot_count)]


CountKnots = Annotated[
    tuple[int, ...],
    BeforeValidator(ensure_list),
    AfterValidator(validate_increasing),
    AfterValidator(_validate_max_count),
]


class KnotOptions(Options):
    """The knots of the time-varying terms that `Recurrent` and `Terminal` share. None selects the default."""

    exposure_knots: Knots | None = make_optional_field(None)

    @property
    def has_knots(self) -> bool:
        return any(knots for option, knots in self if option.endswith("_knots"))


class RecurrentKnotOptions(KnotOptions):
    """The knots of the time-varying terms that only `Recurrent` has."""

    trend_knots: Knots | None = make_optional_field(None)
    count_knots: CountKnots | None = make_optional_field(None)


@dataclass(frozen=True, eq=False)
class StepCurve:
    """A step function of the time since entry, or of the hazard's own count of events.

    Its value is `basis[level] @ coefficients`, where the level is the number of `breakpoints` below the argument.
    The coefficients have independent normal priors with mean 0.
    """

    group: str
    argument: Argument
    breakpoints: np.ndarray
    basis: np.ndarray  # (levels, coefficients)
    labels: Sequence[str]
    prior_sds: np.ndarray
    description: str  # for the Methods: what the log hazard "also had", or how the exposure's effect "could change"


def make_random_walk(group: str, knots: Sequence[float], total_sd: float, description: str) -> StepCurve:
    """Return a curve in time with a step at each knot, and a mean of 0 over the periods between them."""
    steps = np.tri(len(knots) + 1, len(knots), k=-1)
    labels = [f"step at {label}" for label in format_distinct_labels(knots, 3)]
    prior_sds = np.full(len(knots), total_sd / len(knots) ** 0.5)
    return StepCurve(group, "time", np.array(knots), steps - steps.mean(axis=0), labels, prior_sds, description)


def make_trend(knots: Sequence[float]) -> StepCurve:
    """Return a(t), which first and later gaps share."""
    return make_random_walk(TREND, knots, TREND_SD, "a stepwise trend in the time since entry")


def make_exposure_by_time(role: Role, knots: Sequence[float]) -> StepCurve:
    """Return βz(t) or ηz(t). The exposure's main coefficient is then its mean effect over the periods."""
    return make_random_walk(EXPOSURE_BY_TIME, knots, EXPOSURE_BY_TIME_SDS[role], "in steps over time")


def make_count_dependence(knots: Sequence[int]) -> StepCurve:
    """Return c(m), a line from 0 that bends at each knot. It is constant after the last, so paths cannot explode."""
    *bends, last = knots
    counts = np.arange(last + 1.0)
    basis = np.maximum(counts[:, None] - np.array([0, *bends]), 0)
    labels = ["slope", *(f"after {bend}" for bend in bends)]
    prior_sds = np.array([COUNT_SLOPE_SD, *[COUNT_BEND_SD] * len(bends)])
    description = "a piecewise linear function of the number of earlier events, which levelled off"
    return StepCurve(COUNT_DEPENDENCE, "count", counts[1:] - 0.5, basis, labels, prior_sds, description)


def make_exposure_by_order() -> StepCurve:
    """Return βz1(m). The exposure's main coefficient is then midway between its effects on first and later events."""
    basis = np.array([[-0.5], [0.5]])
    prior_sds = np.array([LATER_RECURRENCE_SD])
    return StepCurve(
        EXPOSURE_BY_HISTORY, "count", np.array([0.5]), basis, ["later"], prior_sds, "after the first event"
    )


def make_mediator_products(terms: Sequence[HistoryTerm], exposure: str) -> list[HistoryTerm]:
    """Return mediator_z for one event type, whose mediator terms are `terms`.

    It has one term for the persistent effect and one for each kind of transient effect, if the mediator has these.
    """
    source = terms[0].source
    source_argument = [] if source is None else [mediator_formula.quote_event_type(source)]
    products = []
    if any(term.kind.argument == "count" for term in terms):
        name = mediator_formula.format_call("capped", [str(MAX_MODIFIED_COUNT), *source_argument])
        products.append(
            HistoryTerm(name, KINDS["capped"], MAX_MODIFIED_COUNT, source, None, smoothing_sd=PERSISTENT_EFFECT_SD)
        )
    window_terms = [term for term in terms if term.kind.is_window]
    if windows := sorted(term.window for term in [term for term in window_terms if term.curve] or window_terms):
        window = windows[len(windows) // 2]
        name = mediator_formula.format_call("recent", [f"{window:.3g}", *source_argument])
        products.append(HistoryTerm(name, KINDS["recent"], window, source, None, smoothing_sd=TRANSIENT_EFFECT_SD))
    products += [replace(term, smoothing_sd=TRANSIENT_EFFECT_SD) for term in terms if term.kind.argument == "episode"]
    curve = EXPOSURE_BY_HISTORY.removesuffix("_coef")
    return [replace(term, multiplier=exposure, curve=curve, is_centred=True) for term in products]


def list_curves(options: KnotOptions) -> Iterator[StepCurve]:
    """Yield the curves that are added to a log hazard with these `options`."""
    if isinstance(options, RecurrentKnotOptions) and options.trend_knots:
        yield make_trend(options.trend_knots)
    if isinstance(options, RecurrentKnotOptions) and options.count_knots:
        yield make_count_dependence(options.count_knots)


def list_exposure_curves(options: KnotOptions, covariates: CovariateEffects, column: int) -> Iterator[StepCurve]:
    """Yield the curves that multiply one of the exposure's design columns.

    Where `by_period` or `by_class` already lets the column's effect change in one way, it replaces that curve.
    """
    coefficients = covariates.get_column_coefficients(column)  # (classes, periods)
    differs_by_period = np.ptp(coefficients, axis=1).any()
    differs_by_class = np.ptp(coefficients, axis=0).any()
    if options.exposure_knots and not differs_by_period:
        yield make_exposure_by_time(covariates.baseline.role, options.exposure_knots)
    has_count_knots = isinstance(options, RecurrentKnotOptions) and options.count_knots
    if options.exposure_knots and has_count_knots and not differs_by_class:
        yield make_exposure_by_order()


class StepTerm(NamedTuple):
    """A step curve in one hazard, times a centred design column if it has one."""

    curve: StepCurve
    column: int
    parameters: np.ndarray

    def evaluate_basis(self, time: np.ndarray, count: np.ndarray) -> np.ndarray:
        """Return the (points, parameters) basis at these times since entry and counts, without the column."""
        argument = time if self.curve.argument == "time" else count
        return self.curve.basis[find_piece_index(self.curve.breakpoints, argument)]


@dataclass(frozen=True, eq=False)
class TimeVaryingEffects(Term):
    """The sum of a hazard's step terms. A *step state* is a period and a count in which none of them changes."""

    step_terms: tuple[StepTerm, ...] = ()

    def compute_log_hazard(self, points: Points, variables: Variables) -> Any:
        return sum_features(self.evaluate_features(points), self.list_features(), points, variables.parameter_vector)

    def evaluate_features(self, points: Points) -> np.ndarray:
        """Return the (points, features) values, without their design columns."""
        return self._evaluate_bases(points.time, points.event_count)

    def list_features(self) -> list[Feature]:
        return [Feature(index, ZERO, term.column, 0.0) for term in self.step_terms for index in term.parameters]

    def tabulate_features(self) -> np.ndarray:
        """Return the (step states, features) values, without their design columns."""
        period_ends = np.r_[self.get_breakpoints("time"), np.inf]
        count_ends = np.r_[self.get_breakpoints("count"), np.inf]
        time, count = np.meshgrid(period_ends, count_ends, indexing="ij")
        return self._evaluate_bases(time.ravel(), count.ravel())

    def _evaluate_bases(self, time: np.ndarray, count: np.ndarray) -> np.ndarray:
        return np.hstack([np.empty((len(time), 0)), *(term.evaluate_basis(time, count) for term in self.step_terms)])

    def find_step_states(self, points: Points) -> np.ndarray:
        """Return each point's row of `tabulate_features`."""
        count_breakpoints = self.get_breakpoints("count")
        period = find_piece_index(self.get_breakpoints("time"), points.time)
        return period * (len(count_breakpoints) + 1) + find_piece_index(count_breakpoints, points.event_count)

    def get_breakpoints(self, argument: Argument) -> np.ndarray:
        """Return the sorted times since entry, or the counts, at which any step term changes."""
        breakpoints = [term.curve.breakpoints for term in self.step_terms if term.curve.argument == argument]
        return np.unique(np.concatenate([np.empty(0), *breakpoints]))

    def list_time_varying_columns(self) -> list[int]:
        """Return the design columns that a step term in time multiplies."""
        return [column for curve, column, _ in self.step_terms if curve.argument == "time" and column != NO_COLUMN]

    def list_breakpoints(self, data: HazardData) -> list[Breakpoints]:
        return data.broadcast_breakpoints(self.get_breakpoints("time"))

    def set_prior(self, priors: PriorBuilder, data: HazardData) -> None:
        """Give each curve its random-walk prior, jointly for all the design columns that it multiplies."""
        products: dict[tuple[str, str], list[StepTerm]] = {}
        for term in self.step_terms:
            if term.column == NO_COLUMN:
                priors.set_random_walk(term.parameters, term.curve.prior_sds)
            else:
                products.setdefault((term.curve.group, term.curve.argument), []).append(term)
        for terms in products.values():
            steps = np.array([term.parameters for term in terms])
            priors.set_random_walk(steps, terms[0].curve.prior_sds, data.matrix[:, [term.column for term in terms]])


def build_time_varying_effects(
    allocator: ParameterAllocator,
    options: KnotOptions,
    covariates: CovariateEffects,
    mediator: MediatorEffects,
    *,
    event_name: str,
    event_label: str,
    exposure: str,
    exposure_columns: Mapping[int, str],
) -> tuple[TimeVaryingEffects, MediatorEffects]:
    """Allocate a hazard's step terms, and return them with its mediator's term extended by mediator_z.

    `exposure_columns` holds the name of each design column that is a function of the exposure alone.
    """
    step_terms = [_allocate_term(allocator, curve, NO_COLUMN, event_name) for curve in list_curves(options)]
    main_effects = [each for each in mediator.mediators if each.column == NO_COLUMN]
    products = []
    for column, column_name in exposure_columns.items():
        for curve in list_exposure_curves(options, covariates, column):
            step_terms.append(_allocate_term(allocator, curve, column, event_label, column_name))
        if not options.exposure_knots or any(each.column == column for each in mediator.mediators):
            continue  # the user's own product with this column replaces mediator_z
        for source in sorted({each.source for each in main_effects}):
            for term in make_mediator_products([each.term for each in main_effects if each.source == source], exposure):
                index = allocator.allocate_index(term.group, event_label, column_name, term.name)
                products.append(Mediator(term, source, column, index))
    extended = replace(mediator, mediators=(*mediator.mediators, *products), bend_sd_exponent=BEND_SD_EXPONENT)
    return TimeVaryingEffects(tuple(step_terms)), extended


def build_marker_curves(
    allocator: ParameterAllocator, marker: str, knots: Sequence[float], exposure_columns: Mapping[int, str]
) -> TimeVaryingEffects:
    """Allocate a marker's trend μ(t), and the change αz(t) in the effect of each of `exposure_columns`."""
    if not knots:
        return TimeVaryingEffects()
    trend = make_random_walk(MARKER_TREND, knots, MARKER_TREND_SD, "a stepwise trend in the time since entry")
    by_time = make_random_walk(MARKER_EXPOSURE_BY_TIME, knots, MARKER_EXPOSURE_BY_TIME_SD, "in steps over time")
    products = [_allocate_term(allocator, by_time, column, marker, name) for column, name in exposure_columns.items()]
    return TimeVaryingEffects((_allocate_term(allocator, trend, NO_COLUMN, marker), *products))


def _allocate_term(allocator: ParameterAllocator, curve: StepCurve, column: int, *prefix: str) -> StepTerm:
    indices = [allocator.allocate_index(curve.group, *prefix, label) for label in curve.labels]
    return StepTerm(curve, column, np.array(indices))
