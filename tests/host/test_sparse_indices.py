"""The pass over a sparse tensor's indices, on each instruction set, against plain NumPy."""

import numpy as np
import pytest

from mxshim._fastcall import check_sparse, packet_archs
from mxshim.abi import lib

COLUMNS = 40
ARCHS = [arch for arch, available in enumerate(packet_archs().values()) if available]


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
        for arch in ARCHS:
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


def statuses(indices, indptr, shape):
    data = np.empty(len(indices), "u1")
    return {check_sparse(data, indices, indptr, shape, arch)[0] for arch in ARCHS}


@pytest.mark.parametrize("dtype", ["int64", "int32"])
def test_a_repeat_is_found_at_every_place_but_the_start_of_a_row(dtype):
    rng, size = np.random.default_rng(0), 4200  # This is more than two blocks.
    starts = np.cumsum(rng.choice([0, 1, 2, 9], size))
    indptr = np.array([0, 0, *starts[starts < size], size, size], dtype)
    indices = shifted(np.arange(size), dtype, rng)
    for at in range(1, size):
        indices[at] -= 1
        wanted = lib.MXSHIM_OK if at in indptr else lib.MXSHIM_UNORDERED
        assert statuses(indices, indptr, (len(indptr) - 1, size)) == {wanted}, at
        indices[at] += 1


@pytest.mark.parametrize("dtype", ["int64", "int32"])
@pytest.mark.parametrize("starts", [[], [0], [0, 0, 0], [-1], [1], [-1, 0, 1]])
def test_threads_miss_nothing_where_their_spans_meet(dtype, starts):
    size, edge = 2**18 + 5, 3 * 2**14
    indptr = np.array([0, *(edge + each for each in starts), size], dtype)
    indices, shape = np.arange(size, dtype=dtype), (len(indptr) - 1, size)
    assert np.array_equal(check_sparse(np.empty(size), indices, indptr, shape)[2][1], indices)
    for at in (edge - 1, edge, edge + 1, size - 1):
        indices[at] -= 1
        wanted = lib.MXSHIM_OK if at in indptr else lib.MXSHIM_UNORDERED
        assert statuses(indices, indptr, shape) == {wanted}, at
        indices[at] = size
        assert statuses(indices, indptr, shape) == {lib.MXSHIM_INDEX_OUT_OF_RANGE}, at
        indices[at] = at


@pytest.mark.parametrize("excess", [2**31, 2**32, 2**62, -(2**32), -(2**63)])
def test_an_index_s_high_bits_count(excess):
    for at in range(100):
        indices, indptr = np.arange(100), np.arange(101)
        indices[at] += excess
        assert statuses(indices, indptr, (100, 100)) == {lib.MXSHIM_INDEX_OUT_OF_RANGE}
        indptr[at] += excess
        assert statuses(np.arange(100), indptr, (100, 100)) == {lib.MXSHIM_BAD_INDPTR}


@pytest.mark.parametrize("columns", [2**31 - 1, 2**31, 2**31 + 50, 2**32 + 50, 2**63 - 1])
def test_columns_at_and_past_the_limit_of_int32(columns):
    indptr = np.array([0, 100])
    for dtype in ("int64", "int32") if columns <= 2**31 else ("int64",):
        indices = (np.arange(-100, 0) + columns).astype(dtype)
        assert statuses(indices, indptr, (1, columns)) == {lib.MXSHIM_OK}
        assert statuses(indices, indptr, (1, columns - 1)) == {lib.MXSHIM_INDEX_OUT_OF_RANGE}
        assert statuses(np.roll(indices, 50), indptr, (1, columns)) == {lib.MXSHIM_UNORDERED}


def test_no_index_fits_no_columns():
    indices = np.zeros(100, int)
    assert statuses(indices, np.arange(101), (100, 0)) == {lib.MXSHIM_INDEX_OUT_OF_RANGE}
