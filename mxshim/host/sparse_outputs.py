"""What C needs to know of a sparse output's class, to make one without its constructor."""

import functools
from typing import Any, NamedTuple

import numpy as np

from mxshim.dtype import DTYPE_OF_CODE
from mxshim.sparse import CSR, RowSparse


class Blank(NamedTuple):
    cls: type
    shape_name: str  # the attribute that holds the shape
    others: tuple[tuple[str, Any], ...] = ()  # what else the constructor sets, but for the arrays


@functools.lru_cache(maxsize=256)
def blank_output(storage: int, dtype_code: int, *input_types: type) -> Blank:
    if storage != CSR:
        return Blank(RowSparse, "shape")
    try:
        from scipy.sparse import csr_array, csr_matrix, spmatrix
    except ImportError as error:
        raise ImportError('a CSR output needs SciPy: pip install ".[sparse]"') from error
    if DTYPE_OF_CODE[dtype_code] == np.float16:
        raise TypeError("a CSR output is float16, which SciPy cannot hold")
    cls: Any = csr_matrix if any(issubclass(each, spmatrix) for each in input_types) else csr_array
    probe = cls((2, 3))
    # SciPy finds out for itself whether the indices are in order, when it needs to.
    attributes = {
        name: value
        for name, value in vars(probe).items()
        if name not in ("data", "indices", "indptr") and not name.startswith("_has_")
    }
    (shape_name,) = (name for name, value in attributes.items() if value == probe.shape)
    del attributes[shape_name]
    return Blank(cls, shape_name, tuple(attributes.items()))
