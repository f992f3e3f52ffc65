"""Sparse operators, beside MXNet and SciPy's own arithmetic. Sizes count stored elements."""

import peers
from report import SIZES, measure
from timing import Bench

import mxshim

# Rows take their lengths at random from `lengths`, until `size` elements are stored.
DATA = """
import numpy as np
rng, size, lengths = np.random.default_rng(0), {size}, {lengths}
ends = np.cumsum(rng.choice(lengths, int(2 * size / np.mean(lengths)) + 1))
indptr = np.array([0, *ends[ends < size], size])
indices = 4 * (np.arange(size) - np.repeat(indptr[:-1], np.diff(indptr)))
data, shape = rng.random(size, np.float32), (len(indptr) - 1, 4 * max(lengths))
block, kept = data[: size // 16 * 16].reshape(-1, 16), np.arange(size // 16) * 2
"""
LOCAL_DATA = """
import mxshim, scipy.sparse
csr = scipy.sparse.csr_array((data, indices, indptr), shape)
narrow = scipy.sparse.csr_array((data, indices.astype("i4"), indptr.astype("i4")), shape)
assert (csr.indices.dtype, narrow.indices.dtype) == ("i8", "i4")
row_sparse = mxshim.RowSparse(block, kept, (2 * len(block), 16))
"""
MXNET_DATA = """
csr = narrow = nd.sparse.csr_matrix((data, indices, indptr), shape)
row_sparse = nd.sparse.row_sparse_array((block, kept), (2 * len(block), 16))
"""
WIDE = {**dict.fromkeys(["mxshim", "MXNet"], "my_double(csr)"), "SciPy": "csr * 2"}
NARROW = {**dict.fromkeys(["mxshim", "MXNet"], "my_double(narrow)"), "SciPy": "narrow * 2"}
ROW_SPARSE = dict.fromkeys(["mxshim", "MXNet"], "my_double(row_sparse)")
EVEN = {"CSR to CSR": WIDE, "the same, int32 indices": NARROW, "row-sparse": ROW_SPARSE}


def both_widths(title):
    return {title: WIDE, f"{title}, int32 indices": NARROW}


CASES = [
    *((size, [16], EVEN) for size in SIZES),
    (777, range(40), both_widths("rows of 0 to 39")),
    (100_003, range(40), both_widths("rows of 0 to 39")),
    (700_001, range(4), both_widths("rows of 0 to 3")),
    (1_300_021, [300_007], both_widths("five long rows")),
]


def run(folder):
    path = peers.library(folder)
    local = Bench(**mxshim.load(path).ops)
    for size, lengths, rows in CASES:
        data = DATA.format(size=size, lengths=lengths)
        with peers.mxnet_bench(path) as mxnet:
            local.run(data + LOCAL_DATA)
            mxnet.run(data + MXNET_DATA)
            for title, row in rows.items():
                measure("Sparse", title, size, row, local, MXNet=mxnet)
