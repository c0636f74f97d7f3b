"""Construction of a `Design` from a specification and a table of covariates."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from gapmed_bayes.core.errors import DataError, ModelError, collect_errors, enforce_limit, format_unknown_name
from gapmed_bayes.data.follow_up import DEATH, DROPOUT, ENTERED_IN_EPISODE, RECURRENCE
from gapmed_bayes.data.value_parsing import find_column
from gapmed_bayes.model.design import STORED_COLUMN, Design, stack_columns
from gapmed_bayes.model.formulas import design_matrix
from gapmed_bayes.model.formulas.formula_parser import parse_terms
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.marker import MarkerModel, allocate_marker_parameters
from gapmed_bayes.model.parameters import ParameterAllocator
from gapmed_bayes.model.priors.joint_prior import COEFFICIENT_SD
from gapmed_bayes.model.process_specs import (
    Episode,
    FormulaOptions,
    HazardSpec,
    Intercurrent,
    Marker,
    Recurrent,
    Terminal,
)
from gapmed_bayes.model.risk_intervals import Role
from gapmed_bayes.model.specification import Spec
from gapmed_bayes.model.terms import frailty, time_varying
from gapmed_bayes.model.terms.baseline import Baseline, Spline, build_baseline, build_intercept
from gapmed_bayes.model.terms.covariates import CovariateEffects, build_covariate_effects
from gapmed_bayes.model.terms.group_effects import GroupEffects, build_site_effects
from gapmed_bayes.model.terms.history import HistoryTerm
from gapmed_bayes.model.terms.mediator import Mediator, MediatorEffects, Source
from gapmed_bayes.model.terms.mediator_formula import expand_curves
from gapmed_bayes.model.terms.states import Arms, StateEffects, build_state_effects
from gapmed_bayes.model.terms.term import NO_COLUMN

EPISODE_END = "episode end"
# Prior SDs of a history term's coefficient: in an intercurrent hazard, and in a marker, in SDs of its values.
_HISTORY_SDS = {"history": COEFFICIENT_SD, "marker": 1.0}


def list_model_columns(spec: Spec, available: Sequence[str]) -> list[str]:
    """Return the sorted names of the columns that the model reads."""
    with collect_errors() as attempt:
        parsed = [attempt(design_matrix.parse_formula, text, available) for text in _list_all_formulas(spec)]
    for name in spec.grouping_columns:
        if find_column(name, available) is None:
            raise ModelError(format_unknown_name("column", name, available))
    entry_state = {ENTERED_IN_EPISODE}.intersection(available) if spec.episode else set()
    return sorted(spec.grouping_columns.union(entry_state, *(used for terms in parsed for used in terms.values())))


def list_declared_factors(spec: Spec, available: Sequence[str]) -> set[str]:
    """Return the columns that the model declares to be factors: its strata, its sites, and x in C(x)."""
    terms = [term for text in _list_all_formulas(spec) for term in parse_terms(text, available)]
    variables = [variable for term in terms for variable in term]
    return spec.grouping_columns.union(design_matrix.list_declared_factors(variables))


def make_design(spec: Spec, table: pd.DataFrame) -> Design:
    """Build the design. `spec` must have explicit cut points, and `table` only the model's columns."""
    columns = [name for name in table if name != ENTERED_IN_EPISODE and not name.startswith(STORED_COLUMN)]
    if constant := [name for name in columns if (table[name] == table[name].iloc[0]).all()]:
        raise DataError("\n".join(f"Column {name!r} is constant. Remove it from the model." for name in constant))
    return _DesignBuilder(spec, table).build_design()


def _list_multipliers(hazard_spec: FormulaOptions) -> list[str]:
    """Return the formula terms that multiply the hazard's mediator terms."""
    return [term.multiplier for term in getattr(hazard_spec, "terms", ()) if term.multiplier]


def _list_all_formulas(spec: Spec) -> list[str]:
    """Return the distinct formulas and multipliers of all hazards and markers."""
    by_process = [(*each.formulas, *_list_multipliers(each)) for each in spec.process_specs]
    return list(dict.fromkeys(text for texts in by_process for text in texts))


class _DesignBuilder:
    """A builder that gives each hazard its terms. Their order fixes the order of the parameter vector."""

    def __init__(self, spec: Spec, table: pd.DataFrame) -> None:
        self.spec = spec
        self.table = table
        formula_sets = [
            *(each.formulas for each in spec.process_specs),
            *((multiplier,) for each in spec.process_specs for multiplier in _list_multipliers(each)),
        ]
        self.encodings = {key: design_matrix.fit_encoding(key, table) for key in dict.fromkeys(formula_sets)}
        self.names = tuple(dict.fromkeys(name for encoding in self.encodings.values() for name in encoding.names))
        enforce_limit("design columns", len(self.names))
        self.allocator = ParameterAllocator()
        self.frailty = frailty.build_frailty(self.allocator, spec.frailty)
        self.hazards: list[Hazard] = []

    def build_design(self) -> Design:
        for name, hazard_spec in self.spec.hazard_specs:
            self.hazards.append(self.build_hazard(name, hazard_spec))
        if self.spec.has_time_varying_terms:
            self.hazards = list(map(self.add_time_varying_terms, self.hazards))
            coefficient_count = sum(name.group in time_varying.GROUPS for name in self.allocator.indices)
            enforce_limit("time-varying coefficients", coefficient_count)
        self.hazards = [replace(hazard, states=self.build_states(hazard.event)) for hazard in self.hazards]
        markers = tuple(self.build_marker(name, marker) for name, marker in self.spec.markers.items())
        sites = self.build_sites()
        return Design(
            spec=self.spec,
            columns=tuple(self.table),
            encodings=tuple(self.encodings.values()),
            names=self.names,
            center=self.compute_center(),
            parameters=tuple(self.allocator.indices),
            frailty=self.frailty,
            hazards=tuple(self.hazards),
            markers=markers,
            sites=sites,
        )

    def build_hazard(self, name: str, hazard_spec: HazardSpec) -> Hazard:
        mediator = MediatorEffects()
        if isinstance(hazard_spec, Recurrent):
            event = name or RECURRENCE
            loadings = frailty.build_recurrent_loadings(
                self.allocator,
                self.frailty,
                name,
                is_first=not self.hazards,
                class_count=hazard_spec.classes,
                by_class=hazard_spec.loading_by_class,
            )
            baseline, covariates = self.build_regression(name, hazard_spec)
        elif isinstance(hazard_spec, Terminal):
            event = f"{DEATH} from {name}" if name and name in self.spec.recurrent else name or DEATH
            baseline, covariates = self.build_regression(name, hazard_spec)
            mediator = self.build_mediator(name, expand_curves(self.spec.resolve_mediator_terms(hazard_spec)))
            loadings = frailty.build_terminal_loadings(self.allocator, self.frailty, name, hazard_spec.association)
        else:
            event = EPISODE_END if isinstance(hazard_spec, Episode) else name or DROPOUT
            loadings = frailty.build_single_loading(self.allocator, self.frailty, hazard_spec.role, name)
            baseline, covariates = self.build_regression(name, hazard_spec)
            if isinstance(hazard_spec, Intercurrent):
                mediator = self.build_history(event, hazard_spec, "history")
        return Hazard(
            name=name,
            event=event,
            spec=hazard_spec,
            baseline=baseline,
            covariates=covariates,
            frailty=loadings,
            mediator=mediator,
            arms=self.get_arms(hazard_spec),
        )

    def build_marker(self, name: str, marker: Marker) -> MarkerModel:
        intercept = build_intercept(self.allocator, Role.MARKER, name)
        encoding = self.encodings[marker.formulas]
        exposure_columns = self.find_exposure_columns(marker)
        return MarkerModel(
            name=name,
            spec=marker,
            baseline=intercept,
            covariates=build_covariate_effects(
                self.allocator, name, intercept, encoding=encoding, column_names=self.names
            ),
            frailty=frailty.build_single_loading(self.allocator, self.frailty, Role.MARKER, name),
            mediator=self.build_history(name, marker, "marker"),
            time_varying=time_varying.build_marker_curves(self.allocator, name, marker.knots or (), exposure_columns),
            states=self.build_states(name),
            parameters=allocate_marker_parameters(self.allocator, name),
        )

    def get_arms(self, hazard_spec: HazardSpec) -> Arms | None:
        if not isinstance(hazard_spec, Intercurrent) or hazard_spec.arms is None:
            return None
        if self.spec.exposure is None or self.spec.exposure not in self.table:
            raise ModelError(f"arms={list(hazard_spec.arms)} needs the model's exposure. Pass exposure= to JointModel.")
        return Arms(self.spec.exposure, hazard_spec.arms)

    def build_states(self, process: str) -> StateEffects:
        """Return the effects of the markers on a hazard, and of the other intercurrent events on any process."""
        markers = [] if process in self.spec.markers else list(self.spec.markers)
        events = {name: self.get_arms(each) for name, each in self.spec.intercurrent.items() if name != process}
        return build_state_effects(self.allocator, process, markers, events)

    def select_encoding(self, hazard_spec: HazardSpec) -> design_matrix.FormulaEncoding:
        """Return the hazard's encoding, without the columns that are redundant within the arms at risk."""
        encoding = self.encodings[hazard_spec.formulas]
        if (arms := self.get_arms(hazard_spec)) is None:
            return encoding
        matrix = encoding.build_matrix(self.table[self.table[arms.exposure].astype(object).isin(arms.levels)])
        centred = matrix - matrix.mean(axis=0)
        kept: list[int] = []
        for index, column in enumerate(centred.T):
            residual = column - centred[:, kept] @ np.linalg.lstsq(centred[:, kept], column)[0]
            if np.linalg.norm(residual) > 1e-9 * np.linalg.norm(matrix[:, index]):
                kept.append(index)
        return encoding.select_columns(kept)

    def build_regression(self, name: str, hazard_spec: HazardSpec) -> tuple[Baseline, CovariateEffects]:
        """Return the two terms that every hazard has: its baseline and its covariates' effects."""
        periods = np.array(hazard_spec.periods, float)
        gap_classes = range(getattr(hazard_spec, "classes", 1))
        is_spline = hazard_spec.baseline == "spline"
        baseline = build_baseline(
            self.allocator,
            hazard_spec.role,
            name,
            uses_gap_clock=hazard_spec.clock_restarts,
            shapes=[
                Spline(*hazard_spec.get_spline_knots(k)) if is_spline else hazard_spec.get_class_cuts(k)
                for k in gap_classes
            ],
            periods=periods,
            strata_column=hazard_spec.strata,
            strata=design_matrix.list_levels(self.table[hazard_spec.strata]) if hazard_spec.strata else [None],
        )
        covariates = build_covariate_effects(
            self.allocator,
            name,
            baseline,
            encoding=self.select_encoding(hazard_spec),
            column_names=self.names,
            by_class=design_matrix.parse_formula(getattr(hazard_spec, "by_class", None) or "1", list(self.table)),
            by_period=design_matrix.parse_formula(hazard_spec.by_period or "1", list(self.table)),
            periods=hazard_spec.periods,
            first_set=sum(len(hazard.covariates.coefficients) for hazard in self.hazards),
        )
        return baseline, covariates

    def build_history(self, process: str, process_spec: Intercurrent | Marker, prefix: str) -> MediatorEffects:
        """Return the history terms of a marker or an intercurrent hazard, in the parameter group `prefix`_coef."""
        terms = expand_curves(process_spec.terms)
        return self.build_mediator(
            process, [replace(term, curve=prefix, smoothing_sd=_HISTORY_SDS[prefix]) for term in terms]
        )

    def build_mediator(self, cause: str, terms: Sequence[HistoryTerm]) -> MediatorEffects:
        mediators = []
        for term in terms:
            for column_name in self.encodings[term.multiplier,].names if term.multiplier else ("",):
                label = f"{term.name}:{column_name}" if column_name else term.name
                index = self.allocator.allocate_index(term.group, cause, label)
                column = self.names.index(column_name) if column_name else NO_COLUMN
                mediators.append(Mediator(term, self.spec.find_source_index(term), column, index))
        sources = [Source(hazard.name, hazard.baseline) for hazard in self.hazards if hazard.role is Role.MEDIATOR]
        return MediatorEffects(tuple(mediators), tuple(sources))

    def add_time_varying_terms(self, hazard: Hazard) -> Hazard:
        """Return the hazard with the time-varying terms that its specification has knots for."""
        if not isinstance(hazard.spec, time_varying.KnotOptions):
            return hazard
        effects, mediator = time_varying.build_time_varying_effects(
            self.allocator,
            hazard.spec,
            hazard.covariates,
            hazard.mediator,
            event_name=hazard.name,
            event_label=hazard.event,
            exposure=str(self.spec.exposure),
            exposure_columns=self.find_exposure_columns(hazard.spec),
        )
        return replace(hazard, time_varying=effects, mediator=mediator)

    def find_exposure_columns(self, hazard_spec: FormulaOptions) -> dict[int, str]:
        """Return the names, by index, of the hazard's columns that use only the exposure, in any letter case."""
        if (exposure := self.spec.exposure) is None or exposure not in self.table:
            return {}
        exposure_names = {
            name
            for name, column in self.table.items()
            if name.casefold() == exposure.casefold() and column.equals(self.table[exposure])
        }
        encoding = self.encodings[hazard_spec.formulas]
        return {
            self.names.index(name): name
            for name, source_columns in zip(encoding.names, encoding.source_columns, strict=True)
            if source_columns <= exposure_names
        }

    def build_sites(self) -> GroupEffects | None:
        if self.spec.site is None:
            return None
        levels = design_matrix.list_levels(self.table[self.spec.site])
        events = {index: hazard.event for index, hazard in enumerate(self.hazards) if hazard.spec.site}
        return build_site_effects(self.allocator, self.spec.site, levels, events)

    def compute_center(self) -> np.ndarray:
        """Return each design column's mean, or 0 for a column that must stay uncentred.

        Centring rescales a `cumulative` coefficient, so a user's prior on it holds only for uncentred columns.
        """
        center = stack_columns(tuple(self.encodings.values()), self.names, self.table).mean(axis=0)
        names = list(self.allocator.indices)
        for mediator in (mediator for hazard in self.hazards for mediator in hazard.mediators):
            has_user_prior = self.spec.priors.keys() & {"mediator_coef", str(names[mediator.parameter])}
            if mediator.term.kind.depends_on_baseline and has_user_prior:
                center[self.hazards[mediator.source].covariates.columns] = 0
        return center
