"""An operator written in Python, whether a class or a function: what a host can ask about it."""

import functools
import operator
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from mxshim.abi import lib
from mxshim.dtype import CODE_OF_DTYPE, DTYPE_OF_CODE, SUPPORTED, DType
from mxshim.provider.attributes import Attributes, taking_its_attributes
from mxshim.provider.methods import Methods, collect
from mxshim.tensor import MAX_DIMENSION, MAX_NDIM, Shape

HOOKS = ("num_inputs", "num_outputs", "mutated_inputs", "infer_shape", "infer_type")


class Settings(NamedTuple):
    """All that follows from one set of attributes."""

    given: dict[str, Any]
    complete: dict[str, Any]
    num_outputs: int
    mutated: bytes  # a flag for each input
    collect: Callable[..., None]
    reusable: bool  # no attribute's value is mutable, so states and calls can share them


class Definition:
    stateful: bool
    has_backward: bool
    source: list[Any]  # the class or function, and the options of `register`

    def __init__(self, name: str, attributes: Attributes, hooks: dict[str, Any]) -> None:
        self.name = name
        self._attributes = attributes
        self._hooks = {hook: taking_its_attributes(hooks[hook]) for hook in HOOKS}
        self.settings = functools.lru_cache(maxsize=64)(self._settings)

    def methods(self, texts: tuple[bytes, ...]) -> Methods:
        settings = self.settings(texts)
        given = settings.given if settings.reusable else self._attributes.convert(texts)[0]
        return Methods(*self._callables(given, settings), settings.mutated, settings.collect)

    def shapes(self, settings: Settings, inputs: list[Shape]) -> list[Shape]:
        answer = self._hooks["infer_shape"](settings.complete, inputs[:])
        if answer is None:
            if settings.num_outputs and not inputs:
                raise TypeError(f"{self.name} has no inputs, so it must define infer_shape")
            return inputs[:1] * settings.num_outputs
        try:
            if settings.num_outputs == 1 and all(isinstance(n, int | np.integer) for n in answer):
                answer = [answer]
            shapes = [tuple(map(operator.index, shape)) for shape in answer]
        except TypeError:
            shapes = None
        if shapes is None or len(shapes) != settings.num_outputs or not all(map(_is_shape, shapes)):
            raise ValueError(
                f"{self.name}: infer_shape gave {answer!r}, not {settings.num_outputs} shape(s) "
                f"of up to {MAX_NDIM} integers from 0 to {MAX_DIMENSION}"
            )
        return shapes

    def dtype_codes(self, settings: Settings, inputs: list[DType]) -> list[int]:
        answer = self._hooks["infer_type"](settings.complete, inputs[:])
        if answer is None:
            answer = inputs[0] if inputs else DTYPE_OF_CODE[0]
        listed = answer if isinstance(answer, list | tuple) else [answer] * settings.num_outputs
        try:
            codes = [CODE_OF_DTYPE[np.dtype(each)] for each in listed]
        except (TypeError, KeyError):
            codes = None
        if codes is None or len(codes) != settings.num_outputs:
            raise TypeError(
                f"{self.name}: infer_type gave {answer!r}, "
                f"not {settings.num_outputs} of {SUPPORTED}"
            )
        return codes

    def _callables(self, given: dict[str, Any], settings: Settings) -> tuple[Any, Any, Any]:
        """Return forward, backward and destroy."""
        raise NotImplementedError

    def _settings(self, texts: tuple[bytes, ...]) -> Settings:
        given, complete = self._attributes.convert(texts)
        num_inputs = self._count("num_inputs", complete)
        num_outputs = self._count("num_outputs", complete)
        indices = self._hooks["mutated_inputs"](complete)
        if not isinstance(indices, Collection) or not set(indices) <= set(range(num_inputs)):
            raise ValueError(
                f"{self.name}: mutated_inputs is {indices!r}, "
                f"not a tuple of positions among its {num_inputs} input(s)"
            )
        mutated = bytes([index in indices for index in range(num_inputs)])
        collector = functools.partial(collect, self.name, mutated, num_outputs)
        return Settings(given, complete, num_outputs, mutated, collector, _hashable(given.values()))

    def _count(self, hook: str, attrs: dict[str, Any]) -> int:
        count = self._hooks[hook](attrs)
        if not isinstance(count, int | np.integer) or not 0 <= count <= lib.MXSHIM_MAX_TENSORS:
            raise ValueError(f"{self.name}: {hook} is {count!r}, not 0 to {lib.MXSHIM_MAX_TENSORS}")
        return int(count)


def _is_shape(shape: Shape) -> bool:
    return len(shape) <= MAX_NDIM and all(0 <= size <= MAX_DIMENSION for size in shape)


def _hashable(values: Iterable[Any]) -> bool:
    try:
        hash(tuple(values))
    except TypeError:
        return False
    return True
