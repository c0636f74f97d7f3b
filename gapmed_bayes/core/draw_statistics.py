"""ArviZ's statistics of arrays of draws, made thread-safe.

`warnings.catch_warnings` swaps the filters of the whole process, so two threads in it can disable every warning
permanently. ArviZ enters it for each autocovariance, and so for each ESS. Silence NumPy's own warnings with
`np.errstate`, which holds for one thread only.
"""

import numpy as np
from arviz_stats.base.array import BaseArray
from scipy import fft


class _ThreadSafeStatistics(BaseArray):
    """ArviZ's array statistics, without calls to `warnings.catch_warnings`."""

    def autocov(self, ary: np.ndarray, axis: int = -1) -> np.ndarray:
        """Return the autocovariance at every lag. Zero padding prevents circular wraparound."""
        length = ary.shape[axis]
        padded_length = fft.next_fast_len(2 * length)
        spectrum = fft.rfft(ary - ary.mean(axis, keepdims=True), padded_length, axis)
        products = fft.irfft(np.abs(spectrum) ** 2, padded_length, axis)
        return products.take(np.arange(length), axis) / length


array_stats = _ThreadSafeStatistics()
