import numpy as np
import pandas as pd
import pytest

from gapmed_bayes.data.conditions import Range, format_condition, make_ranges


@pytest.mark.parametrize("dtype", ["float64", "float32", "Float64"])
def test_ranges_between_cuts_partition_the_values_that_are_present(dtype):
    column = pd.Series([0.1, 0.7, 0.8, 65, None], dtype=dtype)
    masks = [each.mark_values(column) for each in make_ranges([65, 0.7])]
    assert [np.flatnonzero(mask).tolist() for mask in masks] == [[0], [1, 2], [3]]


def test_format_condition_writes_levels_and_inequalities():
    texts = [format_condition("age", [each]) for each in make_ranges([50, 65.5])]
    assert texts == ["age < 50", "50 <= age < 65.5", "age >= 65.5"]
    assert format_condition("x", [0, 1, Range(above=5, at_most=9)]) == "x = 0 or 1 or 5 < x <= 9"
