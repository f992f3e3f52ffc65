"""Element types: DLPack's DLDataType, NumPy's dtypes, and MXNet's codes for operators."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

DType = np.dtype[Any]

# By DLDataTypeCode: its name, the bits that the bare name means, and NumPy's letter for it.
_KINDS = {
    0: ("int", 32, "i"),
    1: ("uint", 32, "u"),
    2: ("float", 32, "f"),
    3: ("handle", 64, ""),
    4: ("bfloat", 16, ""),
    5: ("complex", 64, "c"),
    6: ("bool", 8, "b"),
}
_CODE_OF_NAME = {name: code for code, (name, _, _) in _KINDS.items()}
# MXNet's bool is one unsigned bit, stored in a byte. DLPack's later one is spelt "bool8".
_MXNET_BOOL = (1, 1)


@dataclass(frozen=True, init=False, repr=False)
class DataType:
    """A DLDataType: `DataType("float32x4")`, `DataType(np.int8)` or `DataType(2, 32, 4)`."""

    code: int
    bits: int
    lanes: int

    def __init__(self, spec: "DTypeLike | DataType | int", bits: int = 0, lanes: int = 1) -> None:
        if isinstance(spec, str | DataType):
            code, bits, lanes = _parse(str(spec))
        elif isinstance(spec, int):
            code = spec
        else:
            code, bits = _from_numpy(np.dtype(spec))
        if not (0 <= code < 2**8 and 0 <= bits < 2**8 and 0 <= lanes < 2**16):
            raise ValueError(f"no DLDataType has code {code}, {bits} bits and {lanes} lanes")
        self.__dict__.update(code=code, bits=bits, lanes=lanes)

    @property
    def dtype(self) -> DType:
        """The same type for NumPy, which is also what `np.dtype(self)` gives."""
        letter = (
            "b" if (self.code, self.bits) == _MXNET_BOOL else _KINDS.get(self.code, ("", 0, ""))[2]
        )
        size = 1 if letter == "b" else self.bits / 8
        try:
            # A float128 of NumPy's is a padded long double, not the IEEE type.
            if letter and self.lanes == 1 and size <= (16 if letter == "c" else 8):
                return np.dtype(f"{letter}{size:g}")
        except TypeError:
            pass
        raise TypeError(f"NumPy has no dtype for {self}")

    def to_numpy(self) -> DType:
        return self.dtype

    def __str__(self) -> str:
        kind = _KINDS[self.code][0] if self.code in _KINDS else f"custom[{self.code}]"
        name = "bool" if (self.code, self.bits) == _MXNET_BOOL else f"{kind}{self.bits}"
        return name if self.lanes == 1 else f"{name}x{self.lanes}"

    def __repr__(self) -> str:
        return f"DataType({str(self)!r})"


def _parse(name: str) -> tuple[int, int, int]:
    pattern = rf"(?:({'|'.join(_CODE_OF_NAME)})|custom\[(\d{{1,3}})\])(\d{{1,3}})?(?:x(\d{{1,5}}))?"
    found = re.fullmatch(pattern, name, re.ASCII)
    if not found or (found[2] and not found[3]):
        raise ValueError(f"{name!r:.60} is not a data type such as 'float32', 'int8x4' or 'bool'")
    kind, custom, bits, lanes = found.groups()
    if kind == "bool" and not bits:
        return *_MXNET_BOOL, int(lanes or 1)
    code = int(custom) if custom else _CODE_OF_NAME[kind]
    return code, int(bits or _KINDS[code][1]), int(lanes or 1)


def _from_numpy(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return _MXNET_BOOL
    for code, (_, _, letter) in _KINDS.items():
        if letter == dtype.kind and dtype.char not in "gG":
            return code, 8 * dtype.itemsize
    raise TypeError(f"no DLDataType stands for NumPy's {dtype}")


_OPERATOR_TYPES = ("float32", "float64", "float16", "uint8", "int32", "int8", "int64")
DTYPE_OF_CODE = {code: DataType(name).dtype for code, name in enumerate(_OPERATOR_TYPES)}
# Either byte order has the code of the native one.
CODE_OF_DTYPE: dict[DType, int] = {
    dtype.newbyteorder(order): code for code, dtype in DTYPE_OF_CODE.items() for order in ("<", ">")
}
SUPPORTED = ", ".join(sorted(_OPERATOR_TYPES))


def native_dtype(dtype: DType) -> DType:
    return DTYPE_OF_CODE[CODE_OF_DTYPE[dtype]] if dtype in CODE_OF_DTYPE else dtype
