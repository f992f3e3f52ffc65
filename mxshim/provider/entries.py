"""The Python half of the provider's entry points, as csrc/provider/provider.h declares them."""

from collections.abc import Sequence
from typing import Any

from mxshim import _fastcall
from mxshim.abi import address_of, ffi, lib
from mxshim.dtype import DTYPE_OF_CODE, SUPPORTED
from mxshim.faults import called_from_c
from mxshim.provider import catalog
from mxshim.provider.definition import Definition, Settings
from mxshim.tensor import Shape

_UNKNOWN = -1
_INTS, _SHAPE, _SHAPES = map(ffi.typeof, ["int *", "unsigned *", "unsigned **"])


def start() -> None:
    """Connect the entry points to Python. Until then the library refuses to initialise."""
    lib.mxshim_provide(_fastcall.serve(catalog.create_kernel, catalog.stateless_kernel))


def _resolve(request: Any) -> tuple[Definition, Settings]:
    definition = catalog.definition_of(address_of(request.token))
    texts: list[bytes] = []
    keys, values = request.keys, request.values
    for index in range(request.count):
        texts += ffi.string(keys[index]), ffi.string(values[index])
    return definition, definition.settings(tuple(texts))


def _allocate(pointer_type: Any, values: Sequence[Any], answer: list[Any]) -> Any:
    """Return a C array for the host to free. It frees none of an `answer` that fails."""
    array = ffi.cast(pointer_type, lib.malloc(1 + 8 * len(values)))  # no item is larger
    if not array:
        for earlier in answer:
            lib.free(earlier)
        raise MemoryError
    answer.append(array)
    array[0 : len(values)] = values
    return array


def _give_shapes(shapes: list[Shape], rows: Any, ndims: Any, answer: list[Any]) -> None:
    dimensions = [_allocate(_SHAPE, shape, answer) for shape in shapes]
    rows[0] = _allocate(_SHAPES, dimensions, answer)
    ndims[0] = _allocate(_INTS, [len(shape) for shape in shapes], answer)


@called_from_c
def _count() -> int:
    return catalog.count()


@called_from_c
def _registration(index: int) -> Any:
    return catalog.registration(index)


@called_from_c
def _arity(request: Any, inputs: Any, outputs: Any) -> bool:
    _, settings = _resolve(request)
    inputs[0], outputs[0] = len(settings.mutated), settings.num_outputs
    return True


@called_from_c
def _mutated(request: Any, indices: Any, count: Any) -> bool:
    positions = [index for index, flag in enumerate(_resolve(request)[1].mutated) if flag]
    indices[0], count[0] = _allocate(_INTS, positions, []), len(positions)
    return True


@called_from_c
def _dtypes(request: Any, inputs: Any, num_inputs: int, outputs: Any, num_outputs: int) -> bool:
    definition, settings = _resolve(request)
    # In a graph, MXNet may not know a parameter's dtype yet, and takes the one that we fill in.
    codes = [inputs[i] for i in range(num_inputs)]
    usual = next((code for code in codes if code != _UNKNOWN), 0)
    inputs[0:num_inputs] = codes = [usual if code == _UNKNOWN else code for code in codes]
    if not DTYPE_OF_CODE.keys() >= set(codes):
        raise TypeError(f"{definition.name}: operators take only {SUPPORTED}")
    outputs[0:num_outputs] = definition.dtype_codes(settings, [DTYPE_OF_CODE[c] for c in codes])
    return True


@called_from_c
def _shapes(
    request: Any,
    in_shapes: Any,
    in_ndims: Any,
    num_inputs: int,
    new_in_shapes: Any,
    new_in_ndims: Any,
    out_shapes: Any,
    out_ndims: Any,
    num_outputs: int,
) -> bool:
    definition, settings = _resolve(request)
    inputs = []
    for index in range(num_inputs):
        if in_ndims[index] == _UNKNOWN:
            raise ValueError(f"{definition.name} cannot infer the shape of input {index}; give it")
        ndim = in_ndims[index]
        inputs.append(tuple(ffi.unpack(in_shapes[index], ndim)) if ndim else ())
    outputs = definition.shapes(settings, inputs)
    if len(outputs) != num_outputs:
        raise ValueError(f"{definition.name} no longer has {num_outputs} output(s)")
    answer: list[Any] = []
    _give_shapes(inputs, new_in_shapes, new_in_ndims, answer)
    _give_shapes(outputs, out_shapes, out_ndims, answer)
    return True
