"""Pointers that Python holds without looking inside."""

from typing import Any, NamedTuple, NoReturn

from mxshim import _fastcall
from mxshim.abi import address_of


class Handle(NamedTuple):
    """An opaque pointer, which nobody here owns."""

    address: int

    def __repr__(self) -> str:
        return f"Handle({self.address:#x})"


class Object:
    """A container or an NDArray that libmxnet returned, and that is freed through it."""

    __slots__ = ("_owner", "address", "code")

    def __init__(self, code: int, address: int, free: Any) -> None:
        self._owner = own(address, free)
        self.code = code
        self.address = address

    def __reduce__(self) -> NoReturn:
        raise TypeError("an object of libmxnet's cannot be copied or pickled")

    def __repr__(self) -> str:
        return f"<mxshim.packed.Object of code {self.code} at {self.address:#x}>"


def own(address: int, destroy: Any) -> _fastcall.Owner:
    """Return an owner that calls the C function `destroy` on `address` when it is dropped."""
    return _fastcall.own(address, address_of(destroy))
