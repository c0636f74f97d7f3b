"""Display labels for the user's events, arms and columns."""

import re
from dataclasses import dataclass, field, replace

from gapmed_bayes.core.errors import ModelError
from gapmed_bayes.core.formatting import SCALES, format_duration, format_time_point
from gapmed_bayes.data.conditions import split_condition
from gapmed_bayes.data.follow_up import DEATH, DROPOUT, RECURRENCE, FollowUp, Labels, format_level
from gapmed_bayes.model.design import Design
from gapmed_bayes.model.hazard import Hazard
from gapmed_bayes.model.risk_intervals import Role

# Level labels that are ambiguous without the name of their column.
_AMBIGUOUS_LEVEL_PATTERN = re.compile(r"yes|no|y|n|true|false|present|absent|high|low|.|[\W\d]+", re.IGNORECASE)

# A terminal event with such a label is death from any cause, so that being free of it is "survival".
_ANY_DEATH_PATTERN = re.compile(r"(all[- ]cause )?(deaths?|dead|died|mortality)( from any cause)?", re.IGNORECASE)
# A terminal event with such a label is a kind of death.
_FATAL_PATTERN = re.compile(r"\b(deaths?|dead|died|mortality|fatal)\b", re.IGNORECASE)


@dataclass(frozen=True, eq=False)
class DisplayLabels:
    """The display labels of a data set. An item without a label is shown by its name."""

    time_unit: str | None = None
    data_labels: Labels = field(default_factory=Labels)
    types: tuple[str, ...] = (RECURRENCE,)
    causes: tuple[str, ...] = (DEATH,)
    columns: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    prevented: tuple[str, ...] = ()  # the events that effects prevent: the intercurrent events, and then any dropout
    randomised_columns: tuple[str, ...] = ()

    @classmethod
    def from_data(cls, data: FollowUp | None) -> DisplayLabels:
        if data is None:
            return cls()
        columns = tuple(data.covariates.columns)
        prevented = (*data.intercurrent, *([] if data.dropped_out is None else [DROPOUT]))
        markers, randomised = tuple(data.markers), tuple(data.randomised_columns)
        return cls(data.time_unit, data.labels, data.types, data.causes, columns, markers, prevented, randomised)

    @classmethod
    def from_design(cls, design: Design, time_unit: str | None, data_labels: Labels) -> DisplayLabels:
        types, causes, prevented = (
            tuple(hazard.name or hazard.event for hazard in hazards)
            for hazards in (design.recurrent, design.terminal, design.intercurrent)
        )
        return cls(time_unit, data_labels, types, causes, markers=tuple(design.spec.markers), prevented=prevented)

    def with_randomisation(self, exposure: str, randomised: bool | None) -> DisplayLabels:
        """Return the labels with `exposure` marked as `randomised` or not. None keeps what the data declare."""
        if randomised not in (None, True, False):
            raise ModelError(f"randomised must be True, False or None; got {randomised!r}.")
        return self if randomised is None else replace(self, randomised_columns=(exposure,) if randomised else ())

    @property
    def recurrence(self) -> str:
        """The noun that covers all recurrent event types."""
        return self.data_labels.events.get(self.types[0], RECURRENCE) if len(self.types) == 1 else RECURRENCE

    @property
    def recurrences(self) -> str:
        return pluralize_noun(self.recurrence)

    @property
    def marker_labels(self) -> list[str]:
        return [self.format_event(name) for name in self.markers]

    @property
    def mediators(self) -> str:
        """The noun phrase for all that the NIE passes through, such as "admissions and CD4 count"."""
        return join_items([self.recurrences, *self.marker_labels])

    @property
    def intercurrent_labels(self) -> list[str]:
        return [self.format_event(name) for name in self.prevented if name != DROPOUT]

    @property
    def hypothetical_clause(self) -> str:
        """A clause such as "had there been no switch and no dropout", or "" if effects prevent no event."""
        events = [f"no {self.format_event(name)}" for name in self.prevented]
        return f"had there been {join_items(events)}" if events else ""

    @property
    def has_other_processes(self) -> bool:
        """Whether there is a marker, an intercurrent event or dropout."""
        return bool(self.markers or self.prevented)

    @property
    def death(self) -> str:
        """The noun that covers all terminal causes."""
        if len(self.causes) > 1 and self._is_death_from_any_cause:
            return DEATH
        return join_items([self.data_labels.get_event_label(name) for name in self.causes], "or")

    @property
    def deaths(self) -> str:
        return pluralize_noun(self.death)

    @property
    def is_fatal(self) -> bool:
        """Whether the terminal event is known to be a kind of death. Another event, such as discharge, may be good."""
        events = [event for name in self.causes for event in self.format_cause(name).split(" or ")]
        return all(map(_FATAL_PATTERN.search, events))

    @property
    def survival(self) -> str:
        """The noun for the probability that the terminal event has not happened."""
        return "survival" if self._is_death_from_any_cause else f"freedom from {self.death}"

    @property
    def alive(self) -> str:
        """The adjective for a subject who has not had the terminal event."""
        return "alive" if self._is_death_from_any_cause else f"free of {self.death}"

    @property
    def _is_death_from_any_cause(self) -> bool:
        if len(self.causes) == 1:
            return bool(_ANY_DEATH_PATTERN.fullmatch(self.data_labels.get_event_label(self.causes[0])))
        return self.data_labels.are_all_deaths(self.causes) and self.is_fatal

    def format_event(self, name: str) -> str:
        """Return the label of an event type, a cause, a prevented event, a marker, or a pooled hazard."""
        if name in (*self.types, *self.causes, *self.prevented):
            return self.data_labels.get_event_label(name)
        if name in self.markers:
            return self.data_labels.get_column_label(name)
        return {RECURRENCE: self.recurrence, DEATH: self.death}.get(name, name)

    def format_hazard_event(self, name: str) -> str:
        """Return the label of an event to follow "the hazard of". A labelled recurrent event is in the plural."""
        label = self.format_event(name)
        return pluralize_noun(label) if name in (*self.types, RECURRENCE) and label != name else label

    def format_via(self, name: str) -> str:
        """Return the label of a mediating process that has a share of the NIE."""
        return self.recurrences if name == RECURRENCE and self.markers else self.format_event(name)

    def format_conditions(self, *conditions: str) -> str:
        """Join the `conditions` of a hazard ratio with the markers and intercurrent events, which it holds fixed."""
        return join_items([*conditions, *self.marker_labels, *(f"any {each}" for each in self.intercurrent_labels)])

    def append_hypothetical_clause(self, text: str) -> str:
        return ", ".join(filter(None, [text, self.hypothetical_clause]))

    def relabel_death(self, note: str) -> str:
        """Return a `note` from reading or simulation, which has no labels, with the terminal event's own words."""
        words = {"deaths": self.deaths, "death": self.death, "survival": self.survival}
        return re.sub(rf"\b({'|'.join(words)})\b", lambda regex_match: words[regex_match[0]], note)

    def format_cause(self, name: str) -> str:
        """Return the label of a cause, as a noun that can follow "the risk of"."""
        if name in ("all", "") or (name == DEATH and name not in self.causes) or self.causes == (name,):
            return self.death
        return self.data_labels.get_cause_label(name, self.causes)

    def format_hazard(self, hazard: Hazard) -> str:
        """Return the capitalized label of a hazard's event."""
        is_terminal = hazard.role is Role.TERMINAL
        return capitalize_text(self.format_cause(hazard.name) if is_terminal else self.format_event(hazard.event))

    def format_column(self, name: str) -> str:
        return self.data_labels.get_column_label(self._resolve_column_name(name))

    def get_level_label(self, column: str, value: object) -> str | None:
        """Return a level's label, or None if it has none. The value is appended if other levels share the label."""
        column = self._resolve_column_name(column)
        label = self.data_labels.get_level_label(column, value)
        if label is not None and list(self.data_labels.levels[column].values()).count(label) > 1:
            return f"{label} ({format_level(value)})"
        return label

    def format_value(self, column: str, value: object) -> str:
        """Return a level's label, or the value as text if it has none."""
        return self.get_level_label(column, value) or (f"{value:.10g}" if isinstance(value, float) else str(value))

    def format_group(self, column: str, *values: object) -> str:
        """Return the label of a subgroup, such as "sex: female", "sex = 2" or "age ≥ 65".

        Level labels that contain the column's label, such as "no diabetes", are returned without it.
        """
        levels, ranges = split_condition(values)
        if ranges:
            inequalities = [each.format_inequality(self.format_column(column)) for each in ranges]
            return " or ".join([*(self.format_group(column, level) for level in levels), *inequalities])
        separator = ": " if self.get_level_label(column, values[0]) else " = "
        alternatives = " or ".join(self.format_value(column, value) for value in values)
        column_pattern = re.compile(rf"(?<!\w){re.escape(self.format_column(column))}(?!\w)", re.IGNORECASE)
        if all(column_pattern.search(self.get_level_label(column, value) or "") for value in values):
            return alternatives
        return f"{self.format_column(column)}{separator}{alternatives}"

    def format_arm(self, exposure: str, value: object) -> str:
        """Return the label of an exposure level, such as "usual care" or "trt = 0"."""
        label = self.get_level_label(exposure, value)
        return label if label and not _AMBIGUOUS_LEVEL_PATTERN.fullmatch(label) else self.format_group(exposure, value)

    def format_time(self, time: float) -> str:
        return format_time_point(time, self.time_unit)

    def format_duration(self, time: float) -> str:
        return format_duration(time, self.time_unit)

    def append_time_unit(self, label: str) -> str:
        return append_unit(label, self.time_unit)

    def format_measure(self, scale: str) -> str:
        """Return the name of the effect measure of `scale`, with its display unit."""
        effect_scale = SCALES[scale]
        return append_unit(self.fill_template(effect_scale.measure), effect_scale.get_unit(self.time_unit))

    def fill_template(self, template: str, cause: str = "all") -> str:
        """Substitute the event labels into the template of a scale's measure or outcome."""
        return template.format(death=self.format_cause(cause), survival=self.survival, alive=self.alive)

    def _resolve_column_name(self, name: str) -> str:
        """Return the labelled column that matches `name`, which a formula may spell in a different case."""
        labelled = [*self.data_labels.columns, *self.data_labels.levels]
        if name in labelled:
            return name
        return next((other for other in labelled if other.casefold() == name.casefold()), name)


def append_unit(label: str, unit: str | None) -> str:
    return f"{label} ({unit})" if unit else label


def pluralize_noun(noun: str) -> str:
    """Return the plural of a noun or a noun phrase: "new lesions", "episodes of bleeding"."""
    head, *rest = re.split(r"(?= (?:of|for|with|from|to|in|due) | \()", noun, maxsplit=1)
    return " or ".join(map(_add_plural_suffix, head.split(" or "))) + "".join(rest)


def _add_plural_suffix(noun: str) -> str:
    endings = {
        r"(mortality)$": r"\1",
        r"sis$": "ses",
        r"(ss|us|x|ch|sh)$": r"\1es",
        r"([^aeiou])y$": r"\1ies",
        r"([^\Ws\d_])$": r"\1s",
    }
    for ending, replacement in endings.items():
        if re.search(ending, noun):
            return re.sub(ending, replacement, noun)
    return noun


def capitalize_text(text: str) -> str:
    """Capitalize `text` if it starts with an ordinary word. A name such as ddC, z or trt_ab keeps its case."""
    return text[0].upper() + text[1:] if re.match(r"[a-z]{3,}(?![\w.])", text) else text


def join_items(items: list[str], conjunction: str = "and") -> str:
    """Join `items` as in "a, b and c"."""
    return f" {conjunction} ".join(filter(None, [", ".join(items[:-1]), *items[-1:]]))


def substitute_labels(text: str, labels: DisplayLabels) -> str:
    """Return a check's `text` with labels in place of column names and of conditions such as "trt = 1"."""
    data_labels, replacements = labels.data_labels, {}
    for column in {*data_labels.columns, *data_labels.levels}:
        # A name that is a plain word, such as "time", may be that word in the sentence.
        if not column.isalpha():
            replacements[column] = labels.format_column(column)
        replacements |= {
            f"{column} {operator}": f"{labels.format_column(column)} {operator}" for operator in ("=", "<=", ">")
        }
        for level in data_labels.levels.get(column, ()):
            replacements |= dict.fromkeys(
                [f"{column} = {level}", f"{column} = {level}.0"], labels.format_group(column, level)
            )
    if not replacements:
        return text
    longest_first = "|".join(map(re.escape, sorted(replacements, key=len, reverse=True)))
    pattern = rf"(?<![\w.:`\[(])(?:{longest_first})(?![\w`\[\]]|[.:]\w)"
    return re.sub(pattern, lambda regex_match: replacements[regex_match.group()], text)
