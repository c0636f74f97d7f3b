"""The user's specification of a joint model."""

from collections.abc import Callable
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gapmed_bayes.core.errors import ModelError, enforce_limit, format_truncated_list, format_unknown_name
from gapmed_bayes.core.options import Options, make_optional_field
from gapmed_bayes.model.priors.prior import Prior
from gapmed_bayes.model.process_specs import (
    Dropout,
    Episode,
    FormulaOptions,
    HazardSpec,
    Intercurrent,
    Marker,
    Recurrent,
    Terminal,
)
from gapmed_bayes.model.terms import history, mediator_formula
from gapmed_bayes.model.terms.frailty import FAMILIES
from gapmed_bayes.model.terms.mediator_formula import LearnedCurve


def _validate_family(name: str) -> str:
    if name not in FAMILIES:
        raise ModelError(format_unknown_name("value", name, FAMILIES))
    return name


Frailty = Annotated[str, AfterValidator(_validate_family)]


def _make_formula_validator(spec_class: type[FormulaOptions]) -> BeforeValidator:
    """Return a validator that converts a formula to a specification."""
    return BeforeValidator(lambda given: spec_class(given) if isinstance(given, str) else given)


_NONE_TO_EMPTY = BeforeValidator(lambda mapping: {} if mapping is None else mapping)
MarkerSpecs = Annotated[dict[str, Annotated[Marker, _make_formula_validator(Marker)]], _NONE_TO_EMPTY]
IntercurrentSpecs = Annotated[dict[str, Annotated[Intercurrent, _make_formula_validator(Intercurrent)]], _NONE_TO_EMPTY]


def _make_hazard_validator(spec_class: type[HazardSpec]) -> BeforeValidator:
    """Return a validator that converts its input to hazard specifications by event name.

    A single specification gets the name "", and pools all the events of its kind.
    """

    def coerce_spec(hazard_spec: Any) -> Any:
        return spec_class(hazard_spec) if isinstance(hazard_spec, str) else hazard_spec

    def coerce_mapping(hazard_specs: Any) -> Any:
        if isinstance(hazard_specs, dict) and not set(hazard_specs) & set(spec_class.model_fields):
            return {name: coerce_spec(hazard_spec) for name, hazard_spec in hazard_specs.items()}
        return {"": coerce_spec(hazard_specs)}

    return BeforeValidator(coerce_mapping)


class Spec(Options):
    """The specification of a joint model. Its validation rejects unsupported combinations of options."""

    recurrent: Annotated[dict[str, Recurrent], _make_hazard_validator(Recurrent), Field(min_length=1)]
    terminal: Annotated[dict[str, Terminal], _make_hazard_validator(Terminal), Field(min_length=1)]
    frailty: Frailty = "normal"
    priors: Annotated[dict[str, Prior], BeforeValidator(lambda priors: priors or {})] = Field(default_factory=dict)
    episode: Annotated[Episode | None, _make_formula_validator(Episode)] = make_optional_field(None)
    exposure: str | None = make_optional_field(None)
    time_varying: bool | None = make_optional_field(None)
    markers: MarkerSpecs = make_optional_field({})
    intercurrent: IntercurrentSpecs = make_optional_field({})
    dropout: Annotated[Dropout | None, _make_formula_validator(Dropout)] = make_optional_field(None)

    @property
    def has_time_varying_terms(self) -> bool:
        """The value of `time_varying`. By default, whether there is a learned curve or a hazard has knots for it."""
        if self.time_varying is not None:
            return self.time_varying
        terms = [term for hazard_spec in self.terminal.values() for term in hazard_spec.terms]
        has_knots = any(hazard_spec.has_knots for hazard_spec in (*self.recurrent.values(), *self.terminal.values()))
        return has_knots or any(isinstance(term, LearnedCurve) for term in terms)

    @property
    def depends_on_exposure(self) -> bool:
        """Whether the choice of `exposure` changes the model: its time-varying terms, or its arms."""
        return self.has_time_varying_terms or bool(self.markers or self.intercurrent or self.dropout)

    def with_exposure(self, exposure: str) -> Self:
        """Return a copy for `exposure`, or this model if it does not depend on that choice."""
        return self.replace(exposure=exposure) if self.depends_on_exposure else self

    def with_time_varying(self, time_varying: bool) -> Self:
        """Return the model with or without time-varying terms. It is unchanged if that is already so."""
        return self if time_varying == self.has_time_varying_terms else self.replace(time_varying=time_varying)

    @property
    def hazard_specs(self) -> list[tuple[str, HazardSpec]]:
        """Each hazard's event name and specification: recurrences, episode end, deaths, intercurrent, dropout."""
        episode = [("", self.episode)] if self.episode else []
        dropout = [("", self.dropout)] if self.dropout else []
        return [*self.recurrent.items(), *episode, *self.terminal.items(), *self.intercurrent.items(), *dropout]

    @property
    def process_specs(self) -> list[HazardSpec | Marker]:
        """The specifications of all hazards and markers."""
        return [*(hazard_spec for _, hazard_spec in self.hazard_specs), *self.markers.values()]

    @property
    def site(self) -> str | None:
        """The column in the formulas' `(1 | site)`."""
        return next((hazard_spec.site for _, hazard_spec in self.hazard_specs if hazard_spec.site), None)

    @property
    def grouping_columns(self) -> set[str]:
        """The strata and site columns of all hazards."""
        columns = (name for _, hazard_spec in self.hazard_specs for name in (hazard_spec.strata, hazard_spec.site))
        return {name for name in columns if name is not None}

    def map_hazard_specs(self, transform: Callable[[str, Any], HazardSpec]) -> Self:
        """Return a copy in which each hazard's specification is `transform(name, hazard_spec)`."""
        return self.replace(
            recurrent={name: transform(name, hazard_spec) for name, hazard_spec in self.recurrent.items()},
            episode=self.episode and transform("", self.episode),
            terminal={name: transform(name, hazard_spec) for name, hazard_spec in self.terminal.items()},
            intercurrent={name: transform(name, hazard_spec) for name, hazard_spec in self.intercurrent.items()},
            dropout=self.dropout and transform("", self.dropout),
        )

    @model_validator(mode="before")
    @classmethod
    def _fill_terminal_formula(cls, options: Any) -> Any:
        """Use the recurrent formula for the terminal hazard if `terminal` is not given."""
        if not isinstance(options, dict) or options.get("terminal") is not None:
            return options
        hazard_spec = options.get("recurrent")
        formula = getattr(hazard_spec, "formula", hazard_spec)
        if isinstance(hazard_spec, dict):
            formula = hazard_spec.get("formula")
        return options | {"terminal": formula} if isinstance(formula, str) else options

    def resolve_mediator_terms(self, hazard_spec: Terminal) -> tuple[history.HistoryTerm | LearnedCurve, ...]:
        """Return the mediator terms of a terminal hazard.

        If they include the default mediator, its terms are repeated for each event type, and `in_episode` is added
        if the model has episodes. Any other terms are kept.
        """
        default = mediator_formula.parse_mediator(mediator_formula.DEFAULT_MEDIATOR)
        if not set(default) <= set(hazard_spec.terms):
            return hazard_spec.terms
        if len(self.recurrent) == 1:
            in_episode = mediator_formula.parse_mediator(mediator_formula.IN_EPISODE) if self.episode else ()
            return tuple(dict.fromkeys([*hazard_spec.terms, *in_episode]))
        per_type = mediator_formula.expand_event_types(mediator_formula.DEFAULT_MEDIATOR, self.recurrent)
        return (
            *mediator_formula.parse_mediator(per_type),
            *(term for term in hazard_spec.terms if term not in default),
        )

    def find_source_index(self, term: history.HistoryTerm | LearnedCurve) -> int:
        """Return the index of the recurrent hazard whose events `term` counts."""
        names = list(self.recurrent)
        if term.source is None and len(names) > 1:
            raise ModelError(f"With several event types, {term.name!r} must name one, as in count({names[0]}).")
        if term.source is not None and term.source not in names:
            raise ModelError(format_unknown_name("event type", term.source, filter(None, names)))
        return names.index(term.source) if term.source else 0

    def list_cumulative_sources(self) -> list[Recurrent]:
        """Return the specifications of the recurrent hazards whose baselines a `cumulative` term integrates."""
        recurrent = list(self.recurrent.values())
        terms = [term for hazard_spec in self.terminal.values() for term in self.resolve_mediator_terms(hazard_spec)]
        term_sources = [(term, recurrent[self.find_source_index(term)]) for term in terms]
        return [
            hazard_spec
            for term, hazard_spec in term_sources
            if isinstance(term, history.HistoryTerm) and term.kind.depends_on_baseline
        ]

    def with_terminal(self, **changes: Any) -> Self:
        """Return a copy with the same `changes` to every terminal hazard.

        Parameters
        ----------
        **changes
            Options of `Terminal`, such as `mediator="count"`.

        Returns
        -------
        JointModel
            The new model.
        """
        terminal = {name: hazard_spec.replace(**changes) for name, hazard_spec in self.terminal.items()}
        return self.replace(terminal=terminal)

    @model_validator(mode="after")
    def _validate_combinations(self) -> Self:
        """Raise a `ModelError` for an unsupported combination of options."""
        enforce_limit("event types", len(self.recurrent))
        enforce_limit("mediating processes", len(self.recurrent) + bool(self.episode) + len(self.markers))
        recurrent = list(self.recurrent.values())
        associations = {hazard_spec.association for hazard_spec in self.terminal.values()}
        cumulative_sources = self.list_cumulative_sources()
        sites = sorted({hazard_spec.site for _, hazard_spec in self.hazard_specs if hazard_spec.site})
        unsupported = {
            "Dropout as one of intercurrent": any(isinstance(each, Dropout) for each in self.intercurrent.values()),
            f"Effects for more than one kind of site ({format_truncated_list(sites)})": len(sites) > 1,
            "A model of episodes with a part for each event type": self.episode and len(recurrent) > 1,
            "The cumulative mediator with episodes": self.episode and cumulative_sources,
            "association='interaction' with several event types": "interaction" in associations and len(recurrent) > 1,
            "association='interaction' with frailty='none'": "interaction" in associations and self.frailty == "none",
            f"association='correlated' with frailty={self.frailty!r}": (
                "correlated" in associations and self.frailty != "normal"
            ),
            "association='correlated' with competing causes": "correlated" in associations and len(self.terminal) > 1,
            "loading_by_class with frailty='none'": (
                self.frailty == "none" and any(hazard_spec.loading_by_class for hazard_spec in recurrent)
            ),
            "The cumulative mediator with clock='total', where the terminal baseline absorbs it,": any(
                hazard_spec.clock == "total" for hazard_spec in cumulative_sources
            ),
            "The cumulative mediator with strata or by_period in its recurrent hazard": any(
                hazard_spec.strata or hazard_spec.by_period for hazard_spec in cumulative_sources
            ),
        }
        for combination, is_present in unsupported.items():
            if is_present:
                raise ModelError(f"{combination} is not supported.")
        return self
