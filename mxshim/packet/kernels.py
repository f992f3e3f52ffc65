"""`kernel`, and the checks on any call that C's fast path does not take."""

import contextlib
import functools
import itertools
import numbers
import operator
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, overload

import numpy as np

from mxshim import _fastcall
from mxshim.abi import lib
from mxshim.dtype import DType
from mxshim.packet.graph import Argument, Kind, Trace, build_graph, trace
from mxshim.packet.program import Program, check_array_count, compile_graph
from mxshim.packet.tracing import Packet, inline
from mxshim.packet.watches import Watch
from mxshim.signatures import read_signature
from mxshim.tensor import Array, is_masked

_ARCHS = _fastcall.packet_archs()
_DTYPES: dict[str, DType] = {"f": np.dtype(np.float32), "d": np.dtype(np.float64)}


def available_archs() -> list[str]:
    """Return the instruction sets that this machine can run kernels with, narrowest first."""
    return [name for name, available in _ARCHS.items() if available]


class _Compiled(NamedTuple):
    """A program, and when it applies. csrc/python/packet/kernel.c reads these by position."""

    program: Program
    watches: tuple[Watch, ...]
    kinds: tuple[Any, ...] | None  # the only kinds of argument that it is right for, or None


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
        self._options = (arch, threads)
        # Threads share these without a lock. No entry changes, and a race only repeats some work.
        self._traces: dict[tuple[Any, ...], Trace] = {}
        self._programs: dict[tuple[Any, ...], _Compiled] = {}

    def __reduce__(self) -> str | tuple[Any, ...]:
        """Pickle by name if the kernel took its function's, and else as a function and options."""
        name = getattr(self, "__qualname__", self.__name__)
        found: object = sys.modules.get(self.__module__)
        for part in name.split("."):
            found = getattr(found, part, None)
        return name if found is self else (Kernel, (self._function, *self._options))

    def __repr__(self) -> str:
        return f"<mxshim kernel {self.__name__}: {self.arch}, up to {self.threads} thread(s)>"

    def _compiled(
        self,
        keywords: tuple[str, ...] | None,
        scalar_bits: int,
        axes_bits: int,
        item_size: int,
        kinds: tuple[Any, ...],
    ) -> _Compiled:
        """Return the program for a call. `kinds` is what `_kinds` gives for its arguments."""
        names = tuple([name for name in keywords if name != "out"]) if keywords else ()
        key = (names, scalar_bits, axes_bits, item_size, kinds)
        old = self._programs.get(key)
        if old is not None and (not old.watches or self._watches_hold(old.watches)):
            return old
        is_scalar = [bool(scalar_bits >> index & 1) for index in range(len(kinds))]
        has_axes = [not scalar and bool(axes_bits >> i & 1) for i, scalar in enumerate(is_scalar)]
        traced, places = self._trace(kinds, has_axes, names)
        arguments = [
            Argument(places[index], not scalar, has_axes[index])
            for index, scalar in enumerate(is_scalar)
        ]
        graph = build_graph(traced, arguments)
        if old is not None and old.program.graph == graph:
            program = old.program
        else:
            dtype, arch = np.dtype(f"f{item_size}"), list(_ARCHS).index(self.arch)
            program = compile_graph(graph, is_scalar, dtype, arch, self.threads)
        compiled = _Compiled(program, traced.watches, kinds if traced.saw_kinds else None)
        self._programs[key] = compiled
        return compiled

    def _trace(
        self, kinds: tuple[Any, ...], has_axes: list[bool], names: tuple[str, ...]
    ) -> tuple[Trace, dict[int, int]]:
        """Return the trace for these parameters, and where it has each of the call's arguments."""
        positional = len(kinds) - len(names)
        args = tuple(range(positional))
        keywords = {name: positional + index for index, name in enumerate(names)}
        if names:
            # A builtin may have no signature, and a call that does not fit one fails when traced.
            with contextlib.suppress(ValueError, TypeError):
                signature = read_signature(self._function, follow_wrapped=False)
                bound = signature.bind(*args, **keywords)
                args, keywords = bound.args, bound.kwargs
        places = {index: place for place, index in enumerate([*args, *keywords.values()])}
        described = tuple(_describe(index, kinds, has_axes, places) for index in places)
        any_kinds, these_kinds = (len(places), *keywords), (described, *keywords)
        traced = self._traces.get(these_kinds) or self._traces.get(any_kinds)
        if traced is None or not self._watches_hold(traced.watches):
            traced = trace(self._function, described, tuple(keywords))
            self._traces.pop(these_kinds, None)
            self._traces[these_kinds if traced.saw_kinds else any_kinds] = traced
        return traced, places

    def _call(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        out = keywords.pop("out", None)
        scalars, arrays, scalar_bits, axes_bits = [], {}, 0, -1
        for index, value in enumerate(values := (*args, *keywords.values())):
            if isinstance(value, Packet):  # one kernel inside another
                return inline(self._function(*args, **keywords), out, self.__name__)
            if isinstance(value, np.ndarray):
                arrays[index] = value
                if not value.ndim:
                    axes_bits ^= 1 << index
            elif isinstance(value, float | numbers.Real | np.bool_):
                scalars.append(value)
                scalar_bits |= 1 << index
            else:
                arrays[index] = value
                if not getattr(value, "ndim", 1):
                    axes_bits ^= 1 << index
        check_array_count(len(arrays))
        dtype = self._settle_dtype(arrays)
        shape = self._broadcast(list(arrays.values()))
        program = self._compiled(
            tuple(keywords), scalar_bits, axes_bits, dtype.itemsize, self._kinds(*values)
        ).program
        for target, written in program.graph.writes:
            own = self._broadcast([arrays[index] for index in target])
            if (needed := self._broadcast([arrays[index] for index in target | written])) != own:
                raise ValueError(
                    f"{self.__name__}: +=, out= or the like cannot put a value of shape {needed} "
                    f"in an array of shape {own}; write t = t + x for t += x"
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
                if isinstance(value, np.matrix):
                    raise TypeError(
                        f"{self.__name__} would multiply a matrix by elements: pass np.asarray(x)"
                    )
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
            return tuple(np.broadcast(*arrays).shape) if arrays else ()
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


def _describe(
    index: int, kinds: tuple[Any, ...], has_axes: list[bool], places: dict[int, int]
) -> Kind:
    kind = kinds[first := ~kinds[index] if type(kinds[index]) is int else index]
    if isinstance(kind, bool):
        return Kind(bool, False, kind, places[first])
    return Kind(kind, has_axes[index], None, places[first])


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

    The function runs with a Packet for each argument, and again only if what it reads may have
    changed, such as a global.

    Args:
        function: Takes Packets, and returns one or a tuple of them.
        arch: One of `available_archs()`. By default, the widest.
        threads: The most to use on large inputs. By default, one for each available CPU.
    """
    if function is None:
        return lambda function: Kernel(function, arch, threads)
    return Kernel(function, arch, threads)
