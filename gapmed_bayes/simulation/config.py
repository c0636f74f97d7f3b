"""The path kernel's configuration: a model's structure as flat arrays, with the requested times and outputs.

A path advances in *steps*. A step ends at an event, at a marker's visit, at a change of covariates, and at any other
jump of a hazard. Two kinds of jump in a terminal hazard are instead integrated within a step: the cuts of the baseline,
and the ends of its *nested windows*, which all start at the same recurrence. A *knot* is a time at which every path
ends a step.
"""

from typing import Any, Literal, NamedTuple

import numpy as np

from gapmed_bayes.core.errors import enforce_limit
from gapmed_bayes.core.options import Level
from gapmed_bayes.core.simd import make_scalar_dtype
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard, LinearPredictor
from gapmed_bayes.model.marker import MarkerParameters
from gapmed_bayes.model.parameters import ZERO
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.terms.mediator import Mediator
from gapmed_bayes.model.terms.states import StateTerm
from gapmed_bayes.model.terms.term import NO_COLUMN
from gapmed_bayes.model.terms.time_varying import StepTerm
from gapmed_bayes.simulation.processes import find_process_index, get_entry_episode_index

# Indices of the quantities accumulated by each time. Recurrences are those while alive, and have one index for each
# type. Each cause's deaths follow them. An arm counts only the recurrences under its own exposure.
SURVIVAL, DURATION, RECURRENCES = range(3)
# With episodes a path has these two types of event, which alternate.
ONSET, END = range(2)

# The output requested in addition to survival. `DURATION` is the time alive, or the part of it that is out of episodes.
OutputKind = Literal["survival", "causes", "time alive", "time out of episodes", "first recurrence", "data"]

# A hazard's or a marker's ranges of the arrays of terms. Its mediators start with those that no design column
# multiplies, and end with the nested windows.
_TERM_RANGES = dict.fromkeys(
    (
        "first_mediator",
        "first_interaction",
        "first_nested_window",
        "end_of_mediators",
        "first_step_term",
        "end_of_step_terms",
        "first_state_term",
        "end_of_state_terms",
    ),
    int,
)
# Loadings, intercepts, pieces and coefficients are indices into the parameter vector. A hazard that is sampled
# `has_modifier` if any term can change its risk at the end of a step.
HAZARD = make_scalar_dtype(
    uses_gap_clock=int, stratum_count=int, class_count=int, count_loading=int, has_modifier=int, **_TERM_RANGES
)
MARKER = make_scalar_dtype(
    process=int,
    spacing=float,
    intercept=int,
    loading=int,
    **dict.fromkeys(MarkerParameters._fields, int),
    **_TERM_RANGES,
)
# `arm_level` indexes `list_arm_levels`, or is `ALL_LEVELS`.
STATE_TERM = make_scalar_dtype(process=int, arm_level=int, coefficient=int)
ALL_LEVELS = -1
# The process index of dropout in a model without it.
NO_PROCESS = -1
# The linear predictor of one class of one hazard, from the `start` of one period on.
PREDICTOR = make_scalar_dtype(
    hazard=int, gap_class=int, start=float, coefficient_set=int, intercept=int, loading=int, independent_loading=int
)
MEDIATOR = make_scalar_dtype(
    code=int, source=int, column=int, coefficient=int, constant=float, window=float, effect_duration=float, offset=float
)
# A step term's levels are the rows from `first_level` to `end_of_levels` of `level_start` and `level_basis`.
STEP_TERM = make_scalar_dtype(depends_on_count=int, column=int, first_level=int, end_of_levels=int)


class SimulationConfig(NamedTuple):
    """A model's structure as flat arrays, with the requested times and outputs."""

    type_count: int  # the number of mediating hazards, with any episode's end. The causes of death follow them.
    cause_count: int
    sampled_hazards: np.ndarray  # the indices of the mediating hazards, the intercurrent ones and that of dropout
    dropout: int  # a process index, as is `entry_episode`
    entry_episode: int
    has_episodes: bool
    hazards: np.ndarray
    predictors: np.ndarray
    mediators: np.ndarray  # by hazard, with its nested windows last, longest first
    first_piece: np.ndarray  # (hazards, strata, classes)
    piece_end: np.ndarray  # by index in the parameter vector
    coefficients: np.ndarray  # (coefficient sets, design columns)
    step_terms: np.ndarray  # by hazard
    level_start: np.ndarray  # the time since entry, or the count, from which each level holds
    level_basis: np.ndarray  # (levels, parameters): the value of each level
    state_terms: np.ndarray
    is_at_risk: np.ndarray  # (hazards, arm levels + 1). The last column is for any other level.
    markers: np.ndarray
    marker_coefficients: np.ndarray  # (markers, design columns)
    visit_times: np.ndarray  # (markers, visits): from 0, and then at least one infinity
    first_marker_variate: int  # the process variates before it are those of the intercurrent hazards
    dropout_log_ratios: np.ndarray  # by arm: what dropout adds to the log hazards of death
    group_effect_hazards: np.ndarray
    is_time_varying: bool  # whether a mediator changes smoothly between events
    has_interactions: bool  # whether the terms of a terminal hazard's history and states differ by arm
    times: np.ndarray
    knots: np.ndarray  # the last is infinite
    lag: float  # the windows that end within it follow the exposure of death. 0 for the usual effects.
    has_detailed_output: bool  # whether durations and each cause's deaths are accumulated
    out_of_episodes: bool
    first_recurrence_only: bool

    @property
    def quantity_count(self) -> int:
        return RECURRENCES + self.type_count + self.cause_count


def make_simulation_config(
    design: Design,
    times: np.ndarray,
    output_kind: OutputKind,
    lag: float = 0.0,
    dropout_ratios: tuple[float, float] = (1.0, 1.0),
) -> SimulationConfig:
    """Return the configuration that simulates `output_kind` for a design at `times`.

    `dropout_ratios` multiply each arm's hazards of death after dropout.
    """
    hazards = design.hazards
    is_time_varying = any(mediator.term.is_time_varying for mediator in design.mediators)
    lag = min(float(lag), np.finfo(float).max) if design.has_acute_component(lag) else 0.0
    has_detailed_output = output_kind not in ("survival", "first recurrence")
    # Durations, causes and times of death need constant hazards in each step. A lag uses a time grid instead.
    needs_constant_hazards = is_time_varying or (has_detailed_output and not lag)

    terms = _TermLists()
    records = []
    for hazard in hazards:
        has_nested_windows = hazard.role is Role.TERMINAL and not needs_constant_hazards
        ranges = terms.append_terms(hazard, _select_nested_windows(hazard) if has_nested_windows else [])
        has_modifier = bool(hazard.mediators or hazard.time_varying.step_terms or hazard.states.state_terms)
        baseline = hazard.baseline
        records.append(
            (baseline.uses_gap_clock, *baseline.first_piece.shape, hazard.frailty.count_loading, has_modifier, *ranges)
        )
    markers = [
        (
            find_process_index(design, each),
            each.spacing,
            each.intercept,
            each.loading,
            *each.parameters,
            *terms.append_terms(each, []),
        )
        for each in design.markers
    ]
    marker_coefficients = [marker.covariates.coefficients for marker in design.markers]
    mediators, step_terms = terms.mediators, terms.step_terms

    knots = [np.array([np.inf]), *(mediator.term.compute_knots(times[-1]) for mediator in mediators)]
    knots += [hazard.time_varying.get_breakpoints("time") for hazard in hazards]
    if needs_constant_hazards:
        knots += [times, *(hazard.baseline.cuts[0] for hazard in design.terminal)]
    columns = [*(mediator.column for mediator in mediators), *(term.column for term in step_terms)]
    has_arm_terms = any(term.arm for term in terms.state_terms) or dropout_ratios != (1, 1)
    sampled_hazards = (*design.mediating_hazards, *design.intercurrent)
    return SimulationConfig(
        type_count=len(design.mediating_hazards),
        cause_count=len(design.terminal),
        sampled_hazards=np.array([find_process_index(design, hazard) for hazard in sampled_hazards]),
        dropout=find_process_index(design, design.dropout) if design.dropout else NO_PROCESS,
        entry_episode=get_entry_episode_index(design),
        has_episodes=design.episode is not None,
        hazards=np.array(records, HAZARD),
        predictors=_pack_predictors(design),
        mediators=np.array([_pack_mediator(design, mediator) for mediator in mediators], MEDIATOR),
        first_piece=_pack_first_pieces(design),
        piece_end=_pack_piece_ends(design),
        coefficients=design.coefficients,
        **_pack_step_terms(step_terms, len(design.parameters)),
        state_terms=np.array([_pack_state_term(design, term) for term in terms.state_terms], STATE_TERM),
        is_at_risk=_pack_arms_at_risk(design),
        markers=np.array(markers, MARKER),
        marker_coefficients=np.vstack([design.coefficients[:0], *marker_coefficients]),
        visit_times=_pack_visit_times(design, times[-1]),
        first_marker_variate=len(design.intercurrent),
        dropout_log_ratios=np.log(np.array(dropout_ratios, float)),
        group_effect_hazards=design.list_group_effect_hazards(),
        is_time_varying=is_time_varying,
        has_interactions=has_arm_terms or any(column != NO_COLUMN for column in columns),
        times=np.array(times, float),
        knots=np.unique(np.concatenate(knots)),
        lag=lag,
        has_detailed_output=has_detailed_output,
        out_of_episodes=output_kind == "time out of episodes",
        first_recurrence_only=output_kind == "first recurrence",
    )


def count_visits(design: Design, horizon: float) -> int:
    """Return the most visits that any marker has by `horizon`, including that at entry."""
    visit_count = max((len(marker.list_visit_times(horizon)) for marker in design.markers), default=1)
    enforce_limit("simulated visits", visit_count)
    return visit_count


def list_arm_levels(design: Design) -> list[Level]:
    """Return the levels of the exposure that any intercurrent hazard names as at risk."""
    return list(dict.fromkeys(level for hazard in design.intercurrent if hazard.arms for level in hazard.arms.levels))


class _TermLists:
    """The terms of all hazards and markers, in the order of the configuration's arrays."""

    def __init__(self) -> None:
        self.mediators: list[Mediator] = []
        self.step_terms: list[StepTerm] = []
        self.state_terms: list[StateTerm] = []

    def append_terms(self, process: LinearPredictor, nested_windows: list[Mediator]) -> tuple[int, ...]:
        """Append the terms of `process`, and return its `_TERM_RANGES`."""
        first_mediator, first_step_term, first_state_term = (
            len(self.mediators),
            len(self.step_terms),
            len(self.state_terms),
        )
        others = [mediator for mediator in process.mediators if mediator not in nested_windows]
        self.mediators += [mediator for mediator in others if mediator.column == NO_COLUMN]
        first_interaction = len(self.mediators)
        self.mediators += [mediator for mediator in others if mediator.column != NO_COLUMN]
        first_nested_window = len(self.mediators)
        self.mediators += nested_windows
        self.step_terms += process.time_varying.step_terms
        self.state_terms += process.states.state_terms
        return (
            *(first_mediator, first_interaction, first_nested_window, len(self.mediators)),
            *(first_step_term, len(self.step_terms)),
            *(first_state_term, len(self.state_terms)),
        )


def _pack_state_term(design: Design, term: StateTerm) -> tuple[int, int, int]:
    sources = design.markers if term.is_marker else design.intercurrent
    source = next(each for each in sources if each.name == term.name)
    arm_level = ALL_LEVELS if term.arm is None else list_arm_levels(design).index(term.arm.levels[0])
    return find_process_index(design, source), arm_level, term.parameter


def _pack_visit_times(design: Design, horizon: float) -> np.ndarray:
    visit_times = np.full((len(design.markers), count_visits(design, horizon) + 1), np.inf)
    for row, marker in zip(visit_times, design.markers, strict=True):
        schedule = marker.list_visit_times(horizon)
        row[: len(schedule)] = schedule
    return visit_times


def _pack_arms_at_risk(design: Design) -> np.ndarray:
    levels = [*list_arm_levels(design), None]
    return np.array(
        [[each.arms is None or level in each.arms.levels for level in levels] for each in design.hazards], float
    )


def _select_nested_windows(hazard: Hazard) -> list[Mediator]:
    """Return the window mediators of the event type that has the most windows, longest first."""
    windows = [each for each in hazard.mediators if each.term.window < np.inf]
    sources = sorted({window.source for window in windows})
    by_source = [[window for window in windows if window.source == source] for source in sources]
    largest_group = max(by_source, key=len) if windows else []
    return sorted(largest_group, key=lambda window: -window.term.window)


def _pack_mediator(design: Design, mediator: Mediator) -> tuple:
    term, source, column, parameter = mediator
    offset = mediator.get_column_offset(design.center)
    return term.code, source, column, parameter, term.constant, term.window, term.effect_duration, offset


def _pack_step_terms(terms: list[StepTerm], parameter_count: int) -> dict[str, Any]:
    """Return the configuration's `step_terms`, `level_start` and `level_basis`."""
    level_count = sum(len(term.curve.basis) for term in terms)
    rows = []
    level_start = np.zeros(level_count)
    level_basis = np.zeros((level_count, parameter_count))
    first = 0
    for term in terms:
        end = first + len(term.curve.basis)
        rows.append((term.curve.argument == "count", term.column, first, end))
        level_start[first + 1 : end] = term.curve.breakpoints
        level_basis[first:end, term.parameters] = term.curve.basis
        first = end
    return {"step_terms": np.array(rows, STEP_TERM), "level_start": level_start, "level_basis": level_basis}


def _pack_predictors(design: Design) -> np.ndarray:
    """Return a `PREDICTOR` record for each class and period of each hazard."""
    rows = []
    for h, hazard in enumerate(design.hazards):
        starts = np.r_[0.0, hazard.covariates.periods]
        for (k, period), set_index in np.ndenumerate(hazard.covariates.set_index):
            loadings = hazard.frailty.loading[k], hazard.frailty.independent_loading
            rows.append((h, k, starts[period], set_index, design.intercepts[set_index], *loadings))
    return np.array(rows, PREDICTOR)


def _pack_first_pieces(design: Design) -> np.ndarray:
    """Return the parameter index of each baseline's first piece, as (hazards, strata, classes)."""
    shapes = [hazard.baseline.first_piece.shape for hazard in design.hazards]
    first_piece = np.full((len(shapes), *np.max(shapes, axis=0)), ZERO)
    for h, (strata, classes) in enumerate(shapes):
        first_piece[h, :strata, :classes] = design.hazards[h].baseline.first_piece
    return first_piece


def _pack_piece_ends(design: Design) -> np.ndarray:
    """Return each baseline piece's end time by parameter index. Last pieces and other parameters get infinity."""
    ends = np.full(len(design.parameters), np.inf)
    for hazard in design.hazards:
        for stratum, k in np.ndindex(hazard.baseline.first_piece.shape):
            ends[hazard.baseline.get_piece_indices(stratum, k)[:-1]] = hazard.baseline.cuts[k]
    return ends
