"""Asking a library what a call would produce, and checking the answers."""

import math
import sys
from typing import Any, NamedTuple

from mxshim.abi import ffi, lib
from mxshim.dtype import CODE_OF_DTYPE, DTYPE_OF_CODE, SUPPORTED, DType
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs, unpack
from mxshim.loader.registry import Registration
from mxshim.sparse import CSR, DENSE, STORAGE_NAMES
from mxshim.status import take_error
from mxshim.tensor import Shape, Spec, describe

MAX_TENSORS = 4096
MAX_NDIM: int = lib.MXSHIM_MAX_NDIM
MAX_DIMENSION = 2**32 - 1  # inference holds dimensions as `unsigned`
_MOST_ELEMENTS = sys.maxsize // 16
_UNSET = -1

_INTS, _INT64S = ffi.typeof("int[]"), ffi.typeof("int64_t[]")


class Arity(NamedTuple):
    num_outputs: int
    mutated: bytes  # a flag for each input


def describe_call(op_name: str, attrs: Attrs, inputs: tuple[Spec, ...]) -> str:
    """Spell a call, as in `scale(float32[4], factor=2.0)`."""
    pairs = [f"{name}={text:.60}" for name, text in unpack(attrs).items()]
    return f"{op_name}({', '.join(filter(None, [describe(inputs), *pairs]))})"


def call_context(op_name: str, phase: str, attrs: Attrs, inputs: tuple[Spec, ...]) -> str:
    return f"{describe_call(op_name, attrs, inputs)} failed in {phase}"


class Inference:
    """The questions about one call, and its tensors in the flat form that C takes."""

    __slots__ = ("attrs", "flat_shapes", "host", "inputs", "name", "op")
    flat_shapes: list[int]

    def __init__(
        self, host: Any, registration: Registration, attrs: Attrs, inputs: tuple[Spec, ...]
    ) -> None:
        self.host = host
        self.name = registration.name
        self.op = registration.functions
        self.attrs = attrs
        self.inputs = inputs

    def arity(self) -> Arity:
        counts = ffi.new(_INTS, (_UNSET, _UNSET))
        if status := lib.mxshim_parse_attrs(self.host, self.op.parse_attrs, *self.attrs, counts):
            raise self._failure(status, "parseAttrs")
        num_inputs, num_outputs = counts
        if not (0 <= num_inputs <= MAX_TENSORS and 0 <= num_outputs <= MAX_TENSORS):
            raise OpError(
                f"{self.name}: its parseAttrs gave {num_inputs} inputs and {num_outputs} outputs; "
                f"each must be 0 to {MAX_TENSORS}"
            )
        mutated = self._mutated(num_inputs) if self.op.mutate_inputs else bytes(num_inputs)
        return Arity(num_outputs, mutated)

    def flatten(self, arity: Arity) -> bytes:
        """Set `flat_shapes` for the inputs, and return their dtypes' codes."""
        if len(self.inputs) != len(arity.mutated):
            raise TypeError(
                f"{self.name} takes {len(arity.mutated)} input(s), but got {len(self.inputs)}; "
                "attributes go by keyword"
            )
        codes: list[int] = []
        flat = self.flat_shapes = []
        for shape, dtype in self.inputs:
            if (code := CODE_OF_DTYPE.get(dtype)) is None:
                raise TypeError(
                    f"{self.name}: input {len(codes)} has dtype {dtype}; operators take {SUPPORTED}"
                )
            if len(shape) > MAX_NDIM or (shape and max(shape) > MAX_DIMENSION):
                raise ValueError(
                    f"{self.name}: input {len(codes)} has shape {shape}; operators take up to "
                    f"{MAX_NDIM} dimensions, each up to {MAX_DIMENSION}"
                )
            codes.append(code)
            flat.append(len(shape))
            flat += shape
        return bytes(codes)

    def dtypes(self, given: bytes, arity: Arity) -> tuple[Any, tuple[DType, ...]]:
        """Return every tensor's code as C takes them, and the outputs' dtypes."""
        entry, token = self.host.library.entries._opCallInferType, self.op.infer_type
        codes = self._infer_codes(entry, token, "inferType", list(given), arity.num_outputs)
        for index, code in enumerate(given):
            if code != codes[index]:
                raise TypeError(
                    f"{self.name}: input {index} is {DTYPE_OF_CODE[code]}, but the operator "
                    f"needs {DTYPE_OF_CODE.get(codes[index], f'dtype {codes[index]}')}"
                )
        for index, code in enumerate(outputs := list(codes)[len(given) :]):
            if code not in DTYPE_OF_CODE:
                cause = "no dtype" if code == _UNSET else f"unknown dtype {code}"
                raise OpError(f"{self.name}: its inferType gave output {index} {cause}")
        return codes, tuple([DTYPE_OF_CODE[code] for code in outputs])

    def shapes(self, arity: Arity) -> list[Shape]:
        """Return the outputs' shapes, and add them to `flat_shapes`."""
        given, num_inputs, num_outputs = self.flat_shapes, len(self.inputs), arity.num_outputs
        answer = ffi.new(_INT64S, 1 + (num_inputs + num_outputs) * (1 + MAX_NDIM))
        if status := lib.mxshim_infer_shapes(
            self.host, self.op.infer_shape, *self.attrs, given, num_inputs, num_outputs, answer
        ):
            raise self._failure(status, "inferShape")
        self.flat_shapes = flat = ffi.unpack(answer + 1, answer[0])
        if flat[: len(given)] != given:
            needed = _split(flat, 0)
            index = next(i for i, (shape, _) in enumerate(self.inputs) if shape != needed[i])
            raise ValueError(
                f"{self.name}: input {index} has shape {self.inputs[index][0]}, "
                f"but the operator needs {needed[index]}"
            )
        shapes = _split(flat, len(given))
        for shape in shapes:
            if (math.prod(shape) or math.prod(filter(None, shape))) > _MOST_ELEMENTS:
                index = shapes.index(shape)
                raise OpError(f"{self.name}: its inferShape gave output {index} the shape {shape}")
        return shapes

    def storage(
        self, codes: tuple[int, ...], inputs: tuple[Spec, ...], outputs: tuple[Spec, ...]
    ) -> tuple[int, ...]:
        """Return the storage of inputs and outputs. Here and in `codes`, none means all dense."""
        given = list(codes) or [DENSE] * len(inputs)
        answer = [DENSE] * (len(inputs) + len(outputs))
        if self.op.infer_storage:
            entry, token = self.host.library.entries._opCallInferSType, self.op.infer_storage
            answer = self._infer_codes(entry, token, "inferSType", given, len(outputs))
        answer = [DENSE if code == _UNSET else code for code in answer]
        for index, (code, (shape, _)) in enumerate(zip(answer, (*inputs, *outputs), strict=True)):
            if not code and not (index < len(inputs) and given[index]):
                continue
            role = f"input {index}" if index < len(inputs) else f"output {index - len(inputs)}"
            if code not in STORAGE_NAMES:
                raise OpError(f"{self.name}: its inferSType gave {role} unknown storage {code}")
            if index < len(inputs) and code != given[index]:
                raise TypeError(
                    f"{self.name}: {role} is {STORAGE_NAMES[given[index]]}, but the operator "
                    f"needs it {STORAGE_NAMES[code]}" + ("" if code else "; use its .toarray()")
                )
            if code and (len(shape) != 2 if code == CSR else not shape):
                raise (ValueError if index < len(inputs) else OpError)(
                    f"{self.name}: {role} has shape {shape}, so it cannot be {STORAGE_NAMES[code]}"
                )
        return tuple(answer) if any(answer) else ()

    def _mutated(self, num_inputs: int) -> bytes:
        indices, count = ffi.new(_INTS, MAX_TENSORS), ffi.new(_INTS, 1)
        if status := lib.mxshim_mutated_inputs(
            self.host, self.op.mutate_inputs, *self.attrs, indices, MAX_TENSORS, count
        ):
            raise self._failure(status, "mutateInputs")
        if not 0 <= count[0] <= MAX_TENSORS:
            raise OpError(f"{self.name}: its mutateInputs gave a list of {count[0]} inputs")
        flags = bytearray(num_inputs)
        for index in ffi.unpack(indices, count[0]):
            if not 0 <= index < num_inputs:
                raise OpError(
                    f"{self.name}: its mutateInputs gave index {index}, "
                    f"which is out of range for {num_inputs} input(s)"
                )
            flags[index] = True
        return bytes(flags)

    def _infer_codes(
        self, entry: Any, token: Any, phase: str, given: list[int], num_outputs: int
    ) -> Any:
        codes = ffi.new(_INTS, given + [_UNSET] * num_outputs)
        if status := lib.mxshim_infer_codes(
            self.host, entry, token, *self.attrs, codes, len(given), num_outputs
        ):
            raise self._failure(status, phase)
        return codes

    def _failure(self, status: int, phase: str) -> BaseException:
        return take_error(status, call_context(self.name, phase, self.attrs, self.inputs))


def _split(flat: list[int], position: int) -> list[Shape]:
    shapes = []
    while position < len(flat):
        end = position + 1 + flat[position]
        shapes.append(tuple(flat[position + 1 : end]))
        position = end
    return shapes
