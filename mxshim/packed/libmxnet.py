"""The packed functions of MXNet 2.0's own libmxnet.so."""

from pathlib import Path
from typing import Any, NoReturn

from mxshim.abi import ffi, lib
from mxshim.errors import OpError
from mxshim.loader.shared_object import Content, SharedObject, refusal
from mxshim.packed.function import RUNTIME, Function, adopt


class _MXNetFunction(Function):
    __slots__ = ("_frees", "_last_error")
    _frees: dict[int, Any]  # the C function that frees a result, by its type code
    _last_error: Any

    def _fail(self) -> NoReturn:
        lib.mxshim_fault_clear()
        message = ffi.string(self._last_error()).decode(errors="replace")
        raise OpError(f"{self.name} failed: {message.strip()}")


def refuse_version_1(path: Path, content: Content) -> None:
    """Refuse libmxnet 1.x unloaded, as two versions in one process would corrupt each other."""

    def mentions(symbol: str) -> bool:
        return content.find(f"\0{symbol}\0".encode()) >= 0

    is_libmxnet = mentions("MXGetVersion") and mentions("MXNotifyShutdown")
    if is_libmxnet and not mentions("MXNetObjectTypeKey2Index"):
        raise refusal(path, "it is libmxnet 1.x, whose type codes differ from MXNet 2.0's")


def functions(path: Path, shared: SharedObject) -> dict[str, Function]:
    def entry(signature: str, name: str) -> Any:
        if not (symbol := shared.symbol(name)):
            raise refusal(path, f"it looks like libmxnet, but does not export `{name}`")
        return ffi.cast(signature, symbol)

    # A function's handle is the `self` of MXNetFuncCall, whose signature is the packed one.
    call = entry("MXShimPackedCall", "MXNetFuncCall")
    free = entry("MXShimDestroy", "MXNetFuncFree")
    get = entry("int (*)(const char *, void **)", "MXNetFuncGetGlobal")
    last_error = entry("const char *(*)(void)", "MXGetLastError")
    frees = {
        lib.MXSHIM_OBJECT: entry("MXShimDestroy", "MXNetObjectFree"),
        lib.MXSHIM_NDARRAY: entry("MXShimDestroy", "MXNDArrayFree"),
    }
    count, names, handle = ffi.new("int *"), ffi.new("char ***"), ffi.new("void **")
    if entry("int (*)(int *, char ***)", "MXNetFuncListGlobalNames")(count, names):
        raise refusal(path, ffi.string(last_error()).decode(errors="replace"))
    found = {}
    for name in [ffi.string(names[0][index]) for index in range(count[0])]:
        if not get(name, handle) and handle[0]:
            pointer = RUNTIME.new_function(call, handle[0], free)
            found[name.decode()] = function = adopt(pointer, name.decode(), _MXNetFunction)
            function._frees, function._last_error = frees, last_error
    return found
