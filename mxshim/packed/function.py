"""Function, and the registry of functions by name that C shares."""

from collections import UserDict
from collections.abc import Callable
from typing import Any, NoReturn

from mxshim import _fastcall
from mxshim.abi import address_of, ffi, lib
from mxshim.faults import called_from_c, take_fault

RUNTIME = lib.mxshim_packed_runtime()


class Function(_fastcall.Function):
    """A packed function. Calling it goes through the C ABI.

    A call releases the GIL unless `release_gil` is set to False, which suits only a function that
    never waits for another thread.

    `Function(callable)` makes a closure that C can call from any thread, and keep. `address` is
    that of its MXShimFunction.
    """

    __slots__ = ("__weakref__", "_name")
    _name: str

    def __new__(cls, function: Callable[..., Any]) -> "Function":
        if isinstance(function, cls):
            return function
        if not callable(function):
            raise TypeError(f"Function() takes a callable, not {type(function).__name__}")
        self = super().__new__(cls, function)
        self._name = getattr(function, "__name__", type(function).__name__)
        return self

    @property
    def name(self) -> str:
        return getattr(self, "_name", "a packed function")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Function) and other.address == self.address

    def __hash__(self) -> int:
        return self.address

    def __repr__(self) -> str:
        return f"<mxshim.packed.Function {getattr(self, '_name', hex(self.address))}>"

    def _fail(self) -> NoReturn:
        raise take_fault().error(f"{self.name} failed")


def adopt(pointer: Any, name: str, kind: type[Function] = Function) -> Any:
    """Return a Function that takes over one reference to an MXShimFunction."""
    function = _fastcall.Function.__new__(kind, address_of(pointer), kind is not Function)
    function._name = name
    return function


class _Registry(UserDict[str, Function]):
    """Functions by name. Assign any callable; C sees the same table through `get_global`."""

    def __setitem__(self, name: str, function: Callable[..., Any]) -> None:
        if not isinstance(name, str) or "\0" in name:
            raise TypeError(f"a function's name must be a str without a NUL, not {name!r}")
        self.data[name] = Function(function)


registry = _Registry()


@called_from_c
def _get_global(name: Any) -> Any:
    if (function := registry.data.get(ffi.string(name).decode(errors="replace"))) is None:
        return ffi.NULL
    pointer = ffi.cast("MXShimFunction *", function.address)
    RUNTIME.retain(pointer, lib.MXSHIM_FUNCTION)
    return pointer


@called_from_c
def _set_global(name: Any, pointer: Any) -> bool:
    text = ffi.string(name).decode()
    if pointer:
        RUNTIME.retain(pointer, lib.MXSHIM_FUNCTION)
        registry[text] = adopt(pointer, text)
    else:
        registry.pop(text, None)
    return True


lib.mxshim_use_registry(lib.mxshim_py_get_global, lib.mxshim_py_set_global)
