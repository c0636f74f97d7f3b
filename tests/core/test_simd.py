import numba
import numpy as np
import pytest

from gapmed_bayes.core.simd import exp, load, log, pack_blocks, store


@pytest.mark.parametrize(
    ("function", "reference", "inputs", "tolerance"),
    [
        (exp, np.exp, np.linspace(-599, 599, 16_000), {"rel": 3e-10, "abs": 0}),
        (log, np.log, np.geomspace(1e-300, 1e300, 16_000), {"abs": 1e-12}),
    ],
)
def test_simd_exp_and_log_match_numpy(function, reference, inputs, tolerance):
    @numba.njit
    def apply_function(array):
        for row in range(len(array)):
            store(array, row, function(load(array, row)))
        return array

    assert apply_function(pack_blocks(inputs)).ravel() == pytest.approx(reference(inputs), **tolerance)
