"""The pass over a sparse tensor's indices, on each instruction set, against plain NumPy."""

import numpy as np
import pytest

from mxshim._fastcall import check_sparse, packet_archs
from mxshim.abi import lib

COLUMNS = 40


def plain_verdict(indices, indptr):
    if indptr[0] or (np.diff(indptr.astype(object)) < 0).any() or indptr[-1] > len(indices):
        return lib.MXSHIM_BAD_INDPTR
    used = indices[: indptr[-1]]
    if ((used < 0) | (used >= COLUMNS)).any():
        return lib.MXSHIM_INDEX_OUT_OF_RANGE
    rows = np.repeat(np.arange(len(indptr) - 1), np.diff(indptr))
    rising = (np.diff(rows * COLUMNS + used) > 0).all()
    return lib.MXSHIM_OK if rising else lib.MXSHIM_UNORDERED


def shifted(array, dtype, rng):
    """Return a copy that starts anywhere in a cache line."""
    return np.concatenate([np.zeros(skip := rng.integers(16), int), array]).astype(dtype)[skip:]


@pytest.mark.parametrize("dtype", ["int64", "int32", "int16"])
def test_the_index_check_agrees_with_a_plain_one(dtype):
    rng, seen, limits = np.random.default_rng(0), set(), np.iinfo(dtype)
    archs = [arch for arch, available in enumerate(packet_archs().values()) if available]
    for _ in range(1000):
        rows = rng.choice([1, 2, 4, 30, 300], p=[0.2, 0.2, 0.3, 0.2, 0.1])
        stored = rng.random((rows, COLUMNS)) < rng.choice([0, 0.03, 0.1, 0.5, 1], (rows, 1))
        indices = shifted(stored.nonzero()[1], dtype, rng)
        indptr = shifted(np.cumsum([0, *stored.sum(1)]), dtype, rng)
        if len(victim := indices if rng.random() < 0.8 else indptr):
            at = rng.integers(len(victim))
            near = [victim[at] - 1, victim[at], victim[at] + 1, victim[at - 1]]
            victim[at] = rng.choice([*near, *near, -1, COLUMNS, limits.min, limits.max])
        seen.add(wanted := plain_verdict(indices, indptr))
        for arch in archs:
            data = np.empty(len(indices))
            status, got, parts = check_sparse(data, indices, indptr, (rows, COLUMNS), arch)
            assert status == wanted
            if status == lib.MXSHIM_INDEX_OUT_OF_RANGE:
                assert got == indices[(indices < 0) | (indices >= COLUMNS)][0]
            elif status != lib.MXSHIM_BAD_INDPTR:
                assert parts[1].dtype == parts[2].dtype == np.int64
                assert np.array_equal(parts[1], indices[: indptr[-1]])
                assert np.array_equal(parts[2], indptr)
    assert len(seen) == 4
