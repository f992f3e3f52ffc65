"""The raw C interface, as cffi's `ffi` and `lib`.

`ffi` knows every type in the public headers, and `lib` holds the shim's C functions. Nothing here
checks its arguments. docs/c-abi.md describes both.
"""

import os
from typing import Any

from mxshim._native import ffi, lib

__all__ = ["address_of", "ffi", "get_include", "get_library", "lib"]


def address_of(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def get_include() -> str:
    """Return the directory to pass to a compiler's `-I` for `#include <mxshim/...>`."""
    return os.path.join(os.path.dirname(__file__), "include")


def get_library() -> str:
    """Return the path of libmxshim, the shared library behind `mxshim/owner.h` and `host.h`."""
    return os.path.join(os.path.dirname(__file__), "libmxshim.so")
