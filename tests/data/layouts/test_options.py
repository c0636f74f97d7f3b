"""Validation of the arguments of `read_events`."""

import pytest

import gapmed_bayes as gm
from tests.data.helpers import SUBJECTS, read_coded_rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"late_entry": True}, "choices are: 'restart'"),
        ({"start": "a"}, "requires late_entry='restart'"),
        ({"late_entry": "episode"}, "requires holes="),
        ({"holes": "episodes"}, "require start= and time="),
        ({"overlaps": "merge"}, "require episodes"),
        ({"recurrent": ["a", "b"], "end": "c"}, "map each time column to its end column"),
        ({"other_events": "drop"}, "requires subjects="),
        ({"entry": "a"}, "entry= names a column of dates"),
        ({"index_window": 1}, "requires index_event='drop'"),
        ({"subjects_sheet": "subjects"}, "requires subjects="),
        ({"recurrent": {"hf": "a", "any": ["a", "b"]}}, "names 'a' twice"),
    ],
)
def test_read_events_rejects_incompatible_options(options, message):
    with pytest.raises(gm.ModelError, match=message):
        gm.read_events(SUBJECTS, **{"id": "id", "exit": "end", "recurrent": "a", "terminal": "died"} | options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recurrent": 0}, "declared more than once"),
        ({"status": None}, "name their column with status="),
        ({"ties": "seperate"}, "'separate'"),
        ({"gap": "t"}, "Give one of"),
    ],
)
def test_read_events_rejects_contradictory_arguments(options, message):
    with pytest.raises(gm.ModelError, match=message):
        read_coded_rows([(1, 1, 0)], **options)
