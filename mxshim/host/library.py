"""`load`, and the Library that it returns."""

import operator
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NoReturn

from mxshim import _fastcall
from mxshim.errors import OpError
from mxshim.host.binding import LoadedOp, Origin
from mxshim.host.lookup import note_load
from mxshim.host.op import Op
from mxshim.loader.registry import NativeLibrary, open_library
from mxshim.names import Named

MAX_ALIGNMENT = 4096


class GraphTransform:
    """A graph pass or a partitioner. It can be listed, but only MXNet can run it."""

    def __init__(self, kind: str, name: str) -> None:
        self.kind = kind
        self.name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise OpError(
            f"{self.name} is a {self.kind}: it needs an MXNet graph to work on, and mxshim runs "
            "single operators"
        )

    def __repr__(self) -> str:
        return f"<mxshim {self.kind} {self.name}>"


if sys.version_info < (3, 12):
    _Namespace = _fastcall.Namespace
else:

    class _Namespace:
        """The interpreter's own lookup is the faster here, and spares threads a shared count."""

        def __getattr__(self, name: str) -> Any:
            return type(self)._missing(self, name)  # type: ignore[attr-defined]


class Library(_Namespace):
    """A loaded library. Each operator is an attribute, and an item of `ops`."""

    path: Path
    abi_version: int
    ops: Mapping[str, Op]
    passes: Mapping[str, GraphTransform]
    partitioners: Mapping[str, GraphTransform]

    def __init__(self, native: NativeLibrary, origin: Origin) -> None:
        path = Path(origin.path)
        self._origin = origin
        note_load(native, origin)
        self._ops = Named(
            path.name,
            "operator",
            {each.name: Op(LoadedOp(each, origin)) for each in native.ops},
        )
        self.path = path
        self.abi_version = native.native.abi
        self.ops = MappingProxyType(self._ops)
        self.passes = _transforms("graph pass", native.passes)
        self.partitioners = _transforms("partitioner", native.partitioners)
        for table in (self.ops, self.passes, self.partitioners):
            for name, value in table.items():
                self.__dict__.setdefault(sys.intern(name), value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Op: ...

    def _missing(self, name: str) -> NoReturn:
        raise AttributeError(name if name.startswith("_") else self._ops.explain_missing(name))

    def __repr__(self) -> str:
        return f"<mxshim.Library {self.path} (ABI {self.abi_version}): {self._ops.abridged()}>"


def _transforms(kind: str, names: list[str]) -> Mapping[str, GraphTransform]:
    return MappingProxyType({name: GraphTransform(kind, name) for name in names})


def load(
    path: str | bytes | os.PathLike[str] | os.PathLike[bytes],
    *,
    mxnet_version: int | None = None,
    alignment: int = 16,
    zero_outputs: bool = True,
    thread_safe: bool = False,
    any_dtype: bool = False,
) -> Library:
    """Load an operator library of ABI 7, 10 or 11. This runs the library's code.

    Args:
        path: The shared library's file.
        mxnet_version: The number to pass to its `initialize`, such as 10901. By default, those of
            the MXNet releases with the library's ABI.
        alignment: The power of two that every buffer's address is a multiple of.
        zero_outputs: Whether outputs and gradients start as zeros. Turn it off only for kernels
            that write every element and read none first.
        thread_safe: Whether several threads may be inside the library at once, and whether its
            kernels on two CUDA streams may overlap.
        any_dtype: Whether the kernels really handle every dtype that their inference accepts. By
            default, an input that accepts all seven must be float32.
    """
    alignment = operator.index(alignment)
    if not 0 < alignment <= MAX_ALIGNMENT or alignment.bit_count() != 1:
        raise ValueError(f"alignment must be a power of two up to {MAX_ALIGNMENT}, not {alignment}")
    mxnet_version = None if mxnet_version is None else operator.index(mxnet_version)
    if mxnet_version is not None and not 0 <= mxnet_version < 2**31:
        raise ValueError(f"mxnet_version must be a number such as 10901, not {mxnet_version}")
    file = Path(os.fsdecode(path)).absolute()
    native, digest = open_library(file, mxnet_version)
    options = (mxnet_version, alignment, bool(zero_outputs), bool(thread_safe), bool(any_dtype))
    return Library(native, Origin(str(file), digest, *options))
