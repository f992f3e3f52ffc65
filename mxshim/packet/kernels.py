"""`kernel`, and the checks on any call that C's fast path does not take."""

import functools
import itertools
import numbers
import operator
import os
from collections.abc import Callable
from typing import Any, overload

import numpy as np

from mxshim import _fastcall
from mxshim.abi import lib
from mxshim.dtype import DType
from mxshim.packet.graph import Graph, trace
from mxshim.packet.program import Program, check_array_count, compile_graph
from mxshim.packet.tracing import Packet
from mxshim.tensor import Array, is_masked

_ARCHS = _fastcall.packet_archs()
_DTYPES: dict[str, DType] = {"f": np.dtype(np.float32), "d": np.dtype(np.float64)}


def available_archs() -> list[str]:
    """Return the instruction sets that this machine can run kernels with, narrowest first."""
    return [name for name, available in _ARCHS.items() if available]


class Kernel(_fastcall.Kernel):
    """A function that runs as one pass: call it as `kernel(*arrays_and_numbers, out=None)`."""

    __name__: str

    def __init__(self, function: Callable[..., Any], arch: str | None, threads: int | None) -> None:
        self.arch = available_archs()[-1] if arch is None else arch.lower()
        if self.arch not in available_archs():
            raise ValueError(f"arch={arch!r} cannot run here; use one of {available_archs()}")
        if threads is not None and operator.index(threads) < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        self.threads = min(threads or len(os.sched_getaffinity(0)), lib.MXSHIM_MAX_THREADS)
        self.__name__ = "kernel"
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._graphs: dict[tuple[int, tuple[str, ...]], Graph] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}

    def __reduce__(self) -> str:
        """Pickle and copy by name, as a function does."""
        return getattr(self, "__qualname__", self.__name__)

    def __repr__(self) -> str:
        return f"<mxshim kernel {self.__name__}: {self.arch}, up to {self.threads} thread(s)>"

    def _program(
        self, keywords: tuple[str, ...] | None, scalar_bits: int, item_size: int, count: int
    ) -> Program:
        names = tuple([name for name in keywords if name != "out"]) if keywords else ()
        key = (names, scalar_bits, item_size, count)
        if (program := self._programs.get(key)) is None:
            if (graph := self._graphs.get((count, names))) is None:
                graph = self._graphs[count, names] = trace(
                    self._function, count - len(names), names
                )
            is_scalar = [bool(scalar_bits >> index & 1) for index in range(count)]
            dtype, arch = np.dtype(f"f{item_size}"), list(_ARCHS).index(self.arch)
            program = self._programs[key] = compile_graph(
                graph, is_scalar, dtype, arch, self.threads
            )
        return program

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        out = keywords.pop("out", None)
        scalars, arrays, scalar_bits = [], {}, 0
        for index, value in enumerate((*args, *keywords.values())):
            if isinstance(value, np.ndarray):
                arrays[index] = value
            elif isinstance(value, Packet):  # one kernel inside another
                return self._function(*args, **keywords)
            elif isinstance(value, float | numbers.Real | np.bool_):
                scalars.append(value)
                scalar_bits |= 1 << index
            else:
                arrays[index] = value
        check_array_count(len(arrays))
        dtype = self._settle_dtype(arrays)
        shape = self._broadcast(list(arrays.values()))
        program = self._program(
            tuple(keywords), scalar_bits, dtype.itemsize, len(args) + len(keywords)
        )
        for positions in program.partial_results:
            if (own := self._broadcast([arrays[index] for index in positions])) != shape:
                raise ValueError(
                    f"{self.__name__}: one pass covers the shape {shape}, but a result depends "
                    f"only on arguments of shape {own}; compute that one in a kernel of its own"
                )
        outputs = self._outputs(out, program.num_outputs, shape, dtype)
        return program.run(tuple(scalars), (*arrays.values(), *outputs))

    def _settle_dtype(self, arrays: dict[int, Any]) -> DType:
        """Return the one dtype of `arrays`, and make an array of each that is not one."""
        if not arrays:
            raise TypeError(f"{self.__name__} needs an array among its arguments: use np.array(x)")
        found, lists = set(), []
        for index, value in arrays.items():
            if type(value) is not np.ndarray:
                if is_masked(value):
                    raise TypeError(f"{self.__name__} would ignore a mask: pass x.filled()")
                arrays[index] = np.asarray(value)
                if isinstance(value, list | tuple | range) and arrays[index].dtype.kind in "biuf":
                    lists.append(index)
                    continue
            if (char := arrays[index].dtype.char) not in _DTYPES:
                raise TypeError(
                    f"{self.__name__}: argument {index} has dtype {arrays[index].dtype}; "
                    "pass a number, or a float32 or float64 array, as in x.astype(np.float32)"
                )
            found.add(char)
        if len(found) > 1:
            raise TypeError(
                f"{self.__name__} got both float32 and float64 arrays; convert some with .astype()"
            )
        dtype = _DTYPES[found.pop() if found else "d"]
        for index, array in arrays.items():
            # NumPy 1's iterator gives a null buffer for a 0-d array that it has to convert.
            if index in lists or array.ndim == 0:
                arrays[index] = array.astype(dtype)
        return dtype

    def _broadcast(self, arrays: list[Array]) -> tuple[int, ...]:
        try:
            return tuple(np.broadcast(*arrays).shape)
        except ValueError:
            shapes = ", ".join(str(array.shape) for array in arrays)
            raise ValueError(
                f"{self.__name__}: the shapes {shapes} do not broadcast; counted from the last, "
                "axes must match or be 1, so add one with x[:, None] or reshape"
            ) from None

    def _outputs(
        self, out: Any, count: int, shape: tuple[int, ...], dtype: DType
    ) -> tuple[Any, ...]:
        if out is None:
            return (None,) * count
        outputs = tuple(out) if isinstance(out, tuple | list) else (out,)
        if len(outputs) != count:
            raise ValueError(f"{self.__name__} gives {count} array(s), but out= has {len(outputs)}")
        for array in outputs:
            if (
                not isinstance(array, np.ndarray)
                or is_masked(array)
                or array.dtype.char != dtype.char
            ):
                raise TypeError(f"{self.__name__}: out= takes NumPy arrays of {dtype}")
            if array.shape != shape or not array.flags.writeable:
                raise ValueError(f"{self.__name__}: out= takes writable arrays of shape {shape}")
        if any(np.shares_memory(*pair) for pair in itertools.combinations(outputs, 2)):
            raise ValueError(f"{self.__name__}: the arrays of out= share memory; give each its own")
        return outputs


@overload
def kernel(
    function: Callable[..., Any], /, *, arch: str | None = None, threads: int | None = None
) -> Kernel: ...
@overload
def kernel(
    *, arch: str | None = None, threads: int | None = None
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None,
    /,
    *,
    arch: str | None = None,
    threads: int | None = None,
) -> Kernel | Callable[[Callable[..., Any]], Kernel]:
    """Make a fused kernel of an elementwise function. It also works as a decorator.

    The function runs once, with a Packet for each argument, so globals that it reads are frozen.

    Args:
        function: Takes Packets, and returns one or a tuple of them.
        arch: One of `available_archs()`. By default, the widest.
        threads: The most to use on large inputs. By default, one for each available CPU.
    """
    if function is None:
        return lambda function: Kernel(function, arch, threads)
    return Kernel(function, arch, threads)
