"""What C needs to know of a sparse output's class, to make one without its constructor."""

import functools
from typing import Any

import numpy as np

from mxshim.dtype import DTYPE_OF_CODE
from mxshim.sparse import CSR, RowSparse
from mxshim.tensor import Shape


@functools.lru_cache(maxsize=256)
def blank_output(
    storage: int, shape: Shape, dtype_code: int, *input_types: type
) -> tuple[type, tuple[tuple[str, Any], ...]]:
    """Return the class, and what its constructor sets besides the arrays."""
    if storage != CSR:
        return RowSparse, (("shape", shape),)
    try:
        from scipy.sparse import csr_array, csr_matrix, spmatrix
    except ImportError as error:
        raise ImportError('a CSR output needs SciPy: pip install ".[sparse]"') from error
    if (dtype := DTYPE_OF_CODE[dtype_code]) == np.float16:
        raise TypeError("a CSR output is float16, which SciPy cannot hold")
    cls: Any = csr_matrix if any(issubclass(each, spmatrix) for each in input_types) else csr_array
    # SciPy finds out for itself whether the indices are in order, when it needs to.
    return cls, tuple(
        (name, value)
        for name, value in vars(cls(shape, dtype=dtype)).items()
        if name not in ("data", "indices", "indptr") and not name.startswith("_has_")
    )
