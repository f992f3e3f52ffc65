"""The element types that operators know, and MXNet's codes for them."""

from typing import Any

import numpy as np

DType = np.dtype[Any]

_NAMES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64")
DTYPE_OF_CODE: dict[int, DType] = {code: np.dtype(name) for code, name in enumerate(_NAMES)}
# Either byte order has the code of the native one.
CODE_OF_DTYPE: dict[DType, int] = {
    dtype.newbyteorder(order): code for code, dtype in DTYPE_OF_CODE.items() for order in ("<", ">")
}
SUPPORTED = ", ".join(sorted(_NAMES))
