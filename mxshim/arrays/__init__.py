"""An adapter for each type of array. Nothing here imports a framework before its arrays appear."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from mxshim.arrays import dlpack, plain
from mxshim.arrays.adapter import Adapter, Reading
from mxshim.arrays.cupy import CuPy
from mxshim.arrays.torch import torch_adapter
from mxshim.once import once
from mxshim.sparse import storage_of
from mxshim.tensor import TensorSpec

# The types of one library share an adapter, which is how a call knows that they may be mixed.
_jax, _cupy, _other = once(dlpack.Jax), once(CuPy), once(dlpack.DLPack)
_BY_PACKAGE: dict[str, Callable[[], Adapter]] = {
    "torch": torch_adapter,
    "cupy": lambda: _cupy(sys.modules["cupy"]),
    "jax": _jax,
    "jaxlib": _jax,
}


def choose_adapter(value: Any) -> Adapter:
    """Return the adapter for the type of `value`. `_fastcall.adapter_for` asks once for each."""
    if isinstance(value, TensorSpec):
        return plain.SPECS
    if isinstance(value, Reading) or storage_of(value):
        return plain.SPARSE
    if isinstance(value, np.ndarray) or not hasattr(type(value), "__dlpack_device__"):
        return plain.ARRAY_LIKES
    packages = [each.__module__.partition(".")[0] for each in type(value).__mro__]
    if known := next(filter(None, map(_BY_PACKAGE.get, packages)), None):
        return known()
    ask = getattr(value, "__array_namespace__", None)
    namespace = ask() if ask else sys.modules.get(packages[0])
    return _other(packages[0], getattr(namespace, "from_dlpack", np.asarray))
