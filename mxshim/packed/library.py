"""`load`: the packed functions of a shared library."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import Any

from mxshim.abi import ffi
from mxshim.loader import shared_object
from mxshim.loader.shared_object import refusal
from mxshim.names import Named
from mxshim.packed import extensions, libmxnet
from mxshim.packed.function import RUNTIME, Function, adopt

_ENTRY = "mxshim_exports_v1"
_with_types_defined: set[Any] = set()


def load(path: str | bytes | os.PathLike[str] | os.PathLike[bytes]) -> Mapping[str, Function]:
    """Load a library that uses MXSHIM_EXPORT, or MXNet 2.0's libmxnet.so. This runs its code."""
    file = Path(os.fsdecode(path)).absolute()
    with shared_object.lock:
        shared = shared_object.open_shared_object(file, libmxnet.refuse_version_1)
        if entry := shared.symbol(_ENTRY):
            functions = _exported(file, entry)
        elif shared.symbol("MXNetFuncCall"):
            functions = libmxnet.functions(file, shared)
        else:
            hint = "; mxshim.load() loads operators" if shared.symbol("_opVersion") else ""
            raise refusal(file, f"it neither uses MXSHIM_EXPORT nor is libmxnet{hint}")
    return MappingProxyType(Named(file.name, "function", functions))


def _exported(path: Path, entry: Any) -> dict[str, Function]:
    table = ffi.cast("MXShimGetExports", entry)(RUNTIME)
    rows = itertools.takewhile(lambda row: row.name, map(table.__getitem__, itertools.count()))
    exports = [(ffi.string(row.name).decode(errors="replace"), row) for row in rows]
    if entry not in _with_types_defined:
        types = [(row.code, name, None, row.destroy) for name, row in exports if not row.call]
        if lacking := [name for _, name, _, destroy in types if not destroy]:
            raise refusal(path, f"its extension type {lacking[0]} has no destructor")
        try:
            extensions.define([extensions.ExtensionType(*each) for each in types])
        except ValueError as error:
            raise refusal(path, str(error)) from None
        _with_types_defined.add(entry)
    return {
        name: adopt(RUNTIME.new_function(row.call, ffi.NULL, ffi.NULL), name)
        for name, row in exports
        if row.call
    }
