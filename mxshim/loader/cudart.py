"""Finding the CUDA runtime inside a library. nvcc links a private one, and hides its symbols."""

import re
import struct
from typing import Any, NamedTuple

import numpy as np

from mxshim.abi import address_of, ffi
from mxshim.loader.shared_object import Content, SharedObject

_SYMBOL_TABLE = 2
_SYMBOL = np.dtype(
    [("name", "<u4"), ("info", "<u2"), ("section", "<u2"), ("value", "<u8"), ("", "V8")]
)


class CudaRuntime(NamedTuple):
    last_error: Any
    error_text: Any


def cuda_runtime(shared: SharedObject) -> CudaRuntime | None:
    """Return None if it has none, or has a private one and was stripped."""
    names = ("_opVersion", "cudaGetLastError", "cudaGetErrorString")
    anchor, *offsets = _offsets(shared.content, names)
    if anchor and all(offsets):
        addresses = [address_of(shared.symbol(names[0])) - anchor + each for each in offsets]
    else:
        addresses = [address_of(shared.symbol(name)) for name in names[1:]]
    if not all(addresses):
        return None
    return CudaRuntime(
        ffi.cast("int (*)(void)", addresses[0]), ffi.cast("char *(*)(int)", addresses[1])
    )


def _offsets(content: Content, names: tuple[str, ...]) -> list[int]:
    """Return where the file's full symbol table puts each name, or 0."""
    try:
        table, stride, count = struct.unpack_from("<40xQ10xHH", content)
        sections = [
            struct.unpack_from("<4xI16xQQI", content, table + i * stride) for i in range(count)
        ]
        _, start, size, link = next(each for each in sections if each[0] == _SYMBOL_TABLE)
        symbols = np.frombuffer(content[start : start + size], _SYMBOL)
        _, start, size, _ = sections[link]
    except (struct.error, OverflowError, StopIteration, ValueError, IndexError):
        return [0] * len(names)  # the loader never reads sections, so they may be anything
    text, defined = content[start : start + size], symbols[symbols["section"] != 0]
    offsets = []
    for name in names:
        places = [found.start() for found in re.finditer(f"{name}\0".encode(), text)]
        values = defined["value"][np.isin(defined["name"], places)]
        offsets.append(int(values[0]) if len(values) else 0)
    return offsets
