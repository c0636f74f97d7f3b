import pandas as pd
import pytest

import gapmed_bayes as gm
from tests.data.helpers import STATUS_OPTIONS

ROWS = pd.DataFrame({"id": [1, 1, 2, 3], "t0": [0, 2, 0, 0], "t": [2, 4, 3, 5], "s": [1, 2, 0, 0]})


@pytest.mark.parametrize(
    ("values", "reference", "expected"),
    [
        (["a", "a", "c", "b"], "c", ["c", "a", "b"]),
        (["a", "b", "c", None], "b", ["b", "a", "c"]),
        ([10, 10, 2, 3], 3, [3, 2, 10]),
        (pd.Categorical(["low", "low", "high", "mid"], ["low", "mid", "high"]), "mid", ["mid", "low", "high"]),
    ],
)
def test_reference_level_comes_first_and_values_are_unchanged(values, reference, expected):
    events = gm.read_events(ROWS.assign(x=values), **STATUS_OPTIONS, start="t0", reference_levels={"X": reference})
    column = events.to_frame().x
    assert column.cat.categories.tolist() == expected
    assert column.astype(object).fillna("").tolist() == pd.Series(values).astype(object).fillna("").tolist()


@pytest.mark.parametrize(
    ("values", "reference_levels", "message"),
    [
        (["a", "a", "b", "c"], {"x": "d"}, "reference_levels: Unknown level of 'x' 'd'. The choices are: 'a', 'b'"),
        (["a", "a", "b", "c"], {"y": "a"}, "reference_levels: Unknown column 'y'"),
        (["a", "a", "A", "c"], {"x": "c"}, "differ only in letter case"),
    ],
)
def test_reference_levels_raises_on_unknown_or_ambiguous_level(values, reference_levels, message):
    with pytest.raises((gm.DataError, gm.ModelError), match=message):
        gm.read_events(ROWS.assign(x=values), **STATUS_OPTIONS, reference_levels=reference_levels)


def test_reference_levels_sets_the_coefficients_of_text_and_numeric_columns():
    events = gm.load_dataset("colon", reference_levels={"rx": "Obs", "extent": 3})
    names = " ".join(map(str, gm.JointModel("rx + C(extent)").prior_table(events).index))
    assert all(f"[T.{level}]" in names for level in ("Lev", "Lev+5FU", 1, 2, 4))
    assert "[T.Obs]" not in names and "[T.3]" not in names
