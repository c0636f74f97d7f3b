"""The usual names of the columns that have a role in a layout, and the search for them."""

import re

import pandas as pd

from gapmed_bayes.data.dates import mark_dates

# Usual names, in lower case and without punctuation. The more reliable patterns come first.
ID = (
    r"usubjid",
    r"id|(subj(ect)?|pat(ient)?|pt|participant|person)(id|no|nr|num|number)|pid",
    r"subj(ect)?|pat(ient)?|pt|participant|person|(record|case|unique|s)id|mrn|id(no|nr|num|number)",
)
TIME_SUFFIX = r"(time|days?|date|dt)?"
START = (r"(t|time)?(start|begin)(time|days?)?|t(ime)?0|(t|time)from", r"(age|date)(in|entry|start)|entryage")
ONSET = (rf"(admit(ted)?|adm(ission)?|onset){TIME_SUFFIX}|astd[ty]|aestd(tc?|y)",)
STOP = (r"(t|time)?stop(time|days?)?", r"time|t|aval|futime", *ONSET, r"(event)?(day|date)|adt")
# These names denote a row's end only if the table also has a start column.
STOP_WITH_START = (
    r"(t|time)?(stop|end)(time|days?)?|(t|time)to",
    r"t(ime)?[12]",
    r"(age|date)(out|exit|stop|end)|exitage",
    *STOP,
)
END = (rf"(disch(arged?)?|resolved|recovered|(episode|stay)end){TIME_SUFFIX}|aend[ty]|aeend(tc?|y)",)
EXIT = rf"(exit|end|last(seen|contact|alive)|followup|fu){TIME_SUFFIX}|time|eos(dt|dy)|lstalvdt|rfendtc?"
ENTRY = rf"(entry|entered|enrol+(ed|ment)?|rand(omi[sz](ed|ation))?|index){TIME_SUFFIX}|(trts|start|rfst)dtc?"
FROM_STATE = (r"from(state)?|statefrom", r"(i|c|initial|current|prev(ious)?|start)state")
TO_STATE = (r"to(state)?|stateto", r"(next|new|end)state", r"event|state")
ENDPOINT = (r"paramcd", r"e(vent)?type|endpoint|param|type|outcome")
CDISC_FLAG = r"cnsr"
EVENT_FLAG = (CDISC_FLAG, r"status|event|happened|cens(or(ed)?)?")
WEIGHT = r"(s|samp(le|ling)?|survey)?(weights?|wt|wgt)|w|ipt?w"
# These may be a time since entry or a length.
DURATION = r"days|weeks?|months?|years?"
STATUS = r"status|state|event(type|code)?|outcome"
DEATH = r"(death|dth|died|dead)(fl|flag|ind|dt|date|time|days?|dy)?|(date|time|day)(of|to)death"
_MAX_CODE_COUNT = 8


def has_few_values(column: pd.Series) -> bool:
    return column.nunique() <= _MAX_CODE_COUNT


def contains_dates(column: pd.Series) -> bool:
    return column.dtype.kind not in "iufbm" and bool(mark_dates(column.dropna().head(20)).any())


def list_matching_columns(pattern: str, frame: pd.DataFrame) -> list[str]:
    """Return the columns whose names match `pattern`, ignoring case and punctuation."""
    return [name for name in frame if re.fullmatch(pattern, re.sub(r"[\W_]", "", name.lower()))]


def find_matching_column(patterns: tuple[str, ...], frame: pd.DataFrame) -> str | None:
    """Return the column that matches the first of `patterns` with a match, or None if there is no unique one.

    If several columns match a pattern, the constant ones are ignored.
    """
    for pattern in patterns:
        matches = list_matching_columns(pattern, frame)
        if len(matches) > 1:
            matches = [name for name in matches if frame[name].nunique() > 1]
        if matches:
            return matches[0] if len(matches) == 1 else None
    return None
