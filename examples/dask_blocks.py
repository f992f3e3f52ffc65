"""Map an operator over the blocks of a Dask array, on a cluster of worker processes.

Needs `pip install "dask[array,distributed]"`.
"""

import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
from dask.distributed import Client

import mxshim


@mxshim.register
def clip(x, limit: float = 1.0):
    return np.clip(x, -limit, limit)


def normalise(lib, x, weight):
    """Rows are independent, so each block of whole rows is one call."""
    rows = da.map_blocks(lib.rms_norm, x.rechunk({1: -1}), weight, eps=1e-5, meta=x)
    return rows.map_blocks(clip, limit=1.5, meta=x)


if __name__ == "__main__":
    # For several machines, build onto a disk that they share, and give Client their scheduler.
    local = {"n_workers": 2, "host": "127.0.0.1", "dashboard_address": None}
    with tempfile.TemporaryDirectory() as folder, Client(**local):
        path = mxshim.build([Path(__file__).with_name("ops.cc")], Path(folder, "libops.so"))
        lib = mxshim.load(path)
        x = da.random.default_rng(0).normal(size=(4000, 64), chunks=(500, 64)).astype("float32")
        weight = np.linspace(1, 2, 64, dtype="float32")
        y = normalise(lib, x, weight).compute()
        expected = clip(lib.rms_norm(x.compute(), weight, eps=1e-5), limit=1.5)
    print(f"{x.npartitions} blocks equal one local call:", np.array_equal(y, expected))
