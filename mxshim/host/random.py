"""Seeding the random states that kernels draw from."""

import operator

from mxshim.abi import lib
from mxshim.status import take_error


def seed(value: int) -> None:
    """Give the calling thread the streams that MXNet has after `mx.random.seed(value)`.

    Other threads, and children forked later, draw from unpredictable streams until they call
    `seed` themselves.
    """
    if status := lib.mxshim_seed(operator.index(value) % 2**32):
        raise take_error(status, "cannot seed the random states")
