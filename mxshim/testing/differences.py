"""How far two arrays of one shape and dtype are apart."""

import numpy as np

from mxshim.tensor import Array


def bits(array: Array) -> Array:
    """View `array` so that NaN equals itself."""
    return array.view(f"u{array.itemsize}")


def largest_magnitude(array: Array) -> float:
    return float(np.max(np.abs(array), initial=0, where=np.isfinite(array)))


def largest_difference(first: Array, second: Array) -> float:
    """Return the largest gap between elements, which is infinite if only one of a pair is NaN."""
    unequal = (first != second) & ((first == first) | (second == second))
    high, low = (
        np.maximum(first[unequal], second[unequal]),
        np.minimum(first[unequal], second[unequal]),
    )
    with np.errstate(all="ignore"):
        # Integers are subtracted as unsigned, as a gap may fit neither an int64 nor a float.
        gaps = high.astype(np.float64) - low if first.dtype.kind == "f" else bits(high) - bits(low)
    largest = float(gaps.max(initial=0))
    return np.inf if np.isnan(largest) else largest


def beyond_rounding(first: Array, second: Array) -> Array:
    """Flag the elements that another order of summation would not explain."""
    unequal: Array = bits(first) != bits(second)
    if first.dtype.kind != "f" or not unequal.any():
        return unequal
    allowed = float(np.finfo(first.dtype).eps) ** 0.6 * largest_magnitude(first)
    close: Array = np.isclose(first, second, rtol=0, atol=allowed, equal_nan=True)
    return ~close
