"""What a library registers. `_opRegGet` appends on every call, so each is read once a process."""

import weakref
from pathlib import Path
from typing import Any, NamedTuple

from mxshim.abi import ffi, lib
from mxshim.loader.cudart import CudaRuntime, cuda_runtime
from mxshim.loader.shared_object import (
    NEEDS_LIBMXNET,
    SharedObject,
    lock,
    open_shared_object,
    refusal,
)
from mxshim.loader.versions import ABIS, KNOWN
from mxshim.status import take_cause

MAX_REGISTERED = 100_000


class Registration(NamedTuple):
    """One operator: its kernels' tokens by device, and `functions`, an MXShimRegistration."""

    name: str
    forward: dict[str, Any]
    backward: dict[str, Any]
    create: dict[str, Any]
    functions: Any


class NativeLibrary:
    """A library in this process, shared by every `load` of it."""

    def __init__(self, path: Path, shared: SharedObject) -> None:
        self.path = path
        self.label = path.name
        self.pointer = lib.mxshim_library_new()
        if not self.pointer:
            raise MemoryError(f"cannot load {path}: out of memory")
        number = self._ask_number(
            ffi.cast("MXShimCount", shared.symbol("_opVersion")), "_opVersion"
        )
        if number not in ABIS:
            raise refusal(path, f"it has ABI version {number}, and mxshim knows {KNOWN}")
        self.abi = ABIS[number]
        self.pointer.abi = number
        for name, field in ffi.typeof("MXShimEntries").fields:
            if name not in self.abi.absent_exports:
                if not (symbol := shared.symbol(name)):
                    raise refusal(path, f"it claims ABI {number} but does not export `{name}`")
                setattr(self.pointer.entries, name, ffi.cast(field.type, symbol))
        self.ops: list[Registration] = []
        self.passes: list[str] = []
        self.partitioners: list[str] = []
        self.live_ops: weakref.WeakSet[Any] = weakref.WeakSet()
        self.is_python = False
        self.cuda_runtime: CudaRuntime | None = None
        self.warned_of_leak = False
        self._accepted: set[int] = set()

    def initialize(self, mxnet_version: int | None) -> None:
        versions = self.abi.mxnet_versions if mxnet_version is None else (mxnet_version,)
        if self._accepted.intersection(versions):
            return
        causes = []
        for version in versions:
            if not (status := lib.mxshim_initialize(self.pointer, version)):
                self._accepted.add(version)
                return
            causes.append(f"{version} ({take_cause(status)[1]})")
        raise refusal(
            self.path,
            f"its `initialize` refused MXNet version {' and '.join(causes)}; "
            "`mxnet_version=` passes another",
        )

    def read_new(self) -> None:
        """Read whatever has been registered since the last time."""
        entries = self.pointer.entries
        for index in range(len(self.ops), self._count("_opRegSize", entries._opRegSize)):
            self.ops.append(self.read_op(index))
        for names, symbol, get in [
            (self.passes, "_passRegSize", lib.mxshim_get_pass),
            (self.partitioners, "_partRegSize", lib.mxshim_get_partitioner),
        ]:
            for index in range(len(names), self._count(symbol, getattr(entries, symbol))):
                name = ffi.new("char **")
                self._check(get(self.pointer, index, name), "listing its passes and partitioners")
                names.append(self._text(name[0]))

    def read_op(self, index: int) -> Registration:
        op = ffi.new("MXShimRegistration *")
        self._check(lib.mxshim_get_op(self.pointer, index, op), "`_opRegGet`")
        return self.registration_of(op)

    def registration_of(self, op: Any) -> Registration:
        kernels = [self._by_device(each) for each in (op.forward, op.backward, op.create)]
        return Registration(self._text(op.name), kernels[0], kernels[1], kernels[2], op)

    def _by_device(self, kernels: Any) -> dict[str, Any]:
        count = kernels.count
        if count and not (0 < count <= MAX_REGISTERED and kernels.devices and kernels.tokens):
            raise refusal(self.path, f"an operator's list of {count} kernels makes no sense")
        tokens = {self._text(kernels.devices[i]): kernels.tokens[i] for i in range(count)}
        return {device: token for device, token in tokens.items() if token}

    def _text(self, pointer: Any) -> str:
        if not pointer:
            raise refusal(self.path, "it registers something with a null name")
        return str(ffi.string(pointer), errors="replace")

    def _count(self, symbol: str, entry: Any) -> int:
        count = self._ask_number(entry, symbol)
        if not 0 <= count <= MAX_REGISTERED:
            raise refusal(self.path, f"its `{symbol}` gives {count}, not 0 to {MAX_REGISTERED}")
        return count

    def _ask_number(self, entry: Any, symbol: str) -> int:
        number = ffi.new("int *")
        self._check(lib.mxshim_count(self.pointer, entry, number), f"`{symbol}`")
        return int(number[0])

    def _check(self, status: int, step: str) -> None:
        if status:
            raise refusal(self.path, f"in {step}, {take_cause(status)[1]}")


# By the address of `_opVersion`: two files may reach one registry through a shared dependency.
_libraries: dict[Any, NativeLibrary] = {}
# By path and SHA-256. These stay usable whatever becomes of the file.
_opened: dict[tuple[Path, str | None], SharedObject] = {}


def open_library(
    path: Path, mxnet_version: int | None, digest: str | None = None
) -> tuple[NativeLibrary, str]:
    """Return the library at the absolute `path`, initialised and read, and its file's SHA-256.

    Given a `digest`, only that content will do, and the file is not read if it was opened before.
    """
    with lock:
        shared = _opened.get((path, digest)) or open_shared_object(path, expected=digest)
        _opened[path, shared.digest] = shared
        if not (identity := shared.symbol("_opVersion")):
            raise refusal(path, _explain_no_entry_points(shared))
        if identity not in _libraries:
            _libraries[identity] = NativeLibrary(path, shared)
        library = _libraries[identity]
        library.initialize(mxnet_version)
        known = len(library.ops)
        library.read_new()
        if any("gpu" in op.forward or "gpu" in op.create for op in library.ops[known:]):
            library.cuda_runtime = cuda_runtime(shared)  # now, while the file is what was loaded
        return library, shared.digest


def _explain_no_entry_points(shared: SharedObject) -> str:
    if shared.content.find(b"_ZN4nnvm") >= 0:
        return NEEDS_LIBMXNET
    if shared.symbol("initialize") and not shared.symbol("_opRegSize"):
        return (
            "it has `initialize` but none of MXNet's other entry points; it was probably built "
            "without MXNet's lib_api.cc, which `mxshim build` links in"
        )
    return "it has no MXNet entry points (`_opVersion` is missing), so it is no operator library"
