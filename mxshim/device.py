"""Where data lives."""

import operator
from typing import NamedTuple

# DLPack's numbers. MXNet calls CUDA "gpu".
_NAMES = {1: "cpu", 2: "gpu", 3: "cpu_pinned"}
_TYPES = {name: number for number, name in _NAMES.items()} | {"cuda": 2}


class _Fields(NamedTuple):
    device_type: int
    device_id: int


class Device(_Fields):
    """A DLPack device: `Device("cpu")`, `Device("gpu", 1)` or `Device("cuda:1")`."""

    __slots__ = ()

    def __new__(cls, device_type: str | int = "cpu", device_id: int = 0) -> "Device":
        if isinstance(device_type, str):
            name, colon, number = device_type.lower().partition(":")
            if name not in _TYPES or (colon and (device_id or not number.isdecimal())):
                raise ValueError(f"{device_type!r} is not a device such as 'cpu' or 'gpu:1'")
            device_type, device_id = _TYPES[name], int(number or device_id)
        numbers = (operator.index(device_type), operator.index(device_id))
        if not all(-(2**31) <= each < 2**31 for each in numbers):
            raise ValueError(f"a device's type and number must fit in an int, not {numbers}")
        return super().__new__(cls, *numbers)

    def __repr__(self) -> str:
        return f"Device({_NAMES.get(self.device_type, self.device_type)!r}, {self.device_id})"
