"""Packets: the stand-ins for a kernel's arguments, which record what is done to them."""

import itertools
import numbers
import threading
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

# These work on Packets through NumPy's own protocols, and on arrays as they always do.
exp, log, sqrt, tanh = np.exp, np.log, np.sqrt, np.tanh
maximum, minimum, where = np.maximum, np.minimum, np.where

_ARITHMETIC = {"add", "subtract", "multiply", "divide", "power", "minimum", "maximum"}
_ARITHMETIC |= {"negative", "absolute", "sqrt", "exp", "log", "tanh"}
_COMPARISONS = {"less", "less_equal", "equal", "not_equal"}
_WHAT_WORKS = (
    "write it with + - * / **, abs, sqrt, exp, log, tanh, minimum, maximum, comparisons, where and "
    ".sum(), or compute it outside the kernel"
)
_order = itertools.count()


class _Tracing(threading.local):
    # Whether the trace that is under way has seen what kinds of object its arguments are.
    saw_kinds = False


tracing = _Tracing()


def _method(name: str, swapped: bool = False) -> Callable[..., "Packet"]:
    if swapped:
        return lambda self, other: _apply(name, other, self)
    return lambda self, *other: _apply(name, self, *other)


def _in_place(name: str) -> Callable[["Packet", Any], "Packet"]:
    def method(self: "Packet", other: Any) -> "Packet":
        value = self**other if name == "power" else _apply(name, self, other)
        write = _write("update", self, value)
        return self if tracing.saw_kinds and self._class is np.ndarray else write

    return method


def _refused(what: str, instead: str) -> Callable[..., NoReturn]:
    def method(self: "Packet", *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(f"a kernel cannot {what}: {instead}")

    return method


class Packet:
    """All the elements of one value inside a kernel. Treat it as you would a NumPy array."""

    __slots__ = (
        "_class",
        "_has_axes",
        "_is_mask",
        "_is_summed",
        "_op",
        "_operands",
        "_order",
        "_value",
        "_writes",
    )

    def __init__(
        self, op: str, operands: tuple["Packet", ...] = (), value: float = 0, is_mask: bool = False
    ) -> None:
        self._op = op
        self._operands = operands
        self._value = value  # of a constant
        self._is_mask = is_mask  # the 1s and 0s of a comparison
        self._is_summed: bool = op == "sum" or any(each._is_summed for each in operands)
        self._writes: list[Packet] = []  # each later += or out= on this one
        self._order = next(_order)
        # These two describe the call that is traced. A later one may differ, unless `saw_kinds`.
        self._has_axes: bool = op == "fill" or (
            op != "sum" and any(each._has_axes for each in operands)
        )
        is_array = self._has_axes or op == "where"
        self._class: type = np.ndarray if is_array else bool if is_mask else float

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Give `isinstance` the class of the value that this stands for."""
        tracing.saw_kinds = True
        return self._class

    @staticmethod
    def fill(value: "float | Packet") -> "Packet":
        """Return `value` at every element."""
        return Packet("fill", (as_packet(value),))

    def sum(self, axis: None = None, **options: Any) -> "Packet":
        """Return the sum of all elements, which is a scalar once the pass is over."""
        if axis is not None or not options.pop("where", True) or any(options.values()):
            raise TypeError("a kernel can only sum a whole array: sum along an axis outside it")
        return Packet("sum", (self,))

    def copy(self) -> "Packet":
        """Return the same values in a Packet that later changes to this one do not reach."""
        return Packet("copy", (self,), is_mask=self._is_mask)

    def __deepcopy__(self, memo: object) -> "Packet":
        return self.copy()

    __copy__ = copy

    __add__, __radd__, __iadd__ = _method("add"), _method("add", True), _in_place("add")
    __sub__, __rsub__ = _method("subtract"), _method("subtract", True)
    __mul__, __rmul__ = _method("multiply"), _method("multiply", True)
    __truediv__, __rtruediv__ = _method("divide"), _method("divide", True)
    __isub__, __imul__ = _in_place("subtract"), _in_place("multiply")
    __itruediv__, __ipow__ = _in_place("divide"), _in_place("power")
    __rpow__ = _method("power", True)
    __neg__, __pos__, __abs__ = _method("negative"), _method("positive"), _method("absolute")
    __lt__, __le__ = _method("less"), _method("less_equal")
    __gt__, __ge__ = _method("greater"), _method("greater_equal")
    __eq__, __ne__ = _method("equal"), _method("not_equal")  # type: ignore[assignment]
    __and__, __or__ = _method("bitwise_and"), _method("bitwise_or")
    __xor__, __invert__ = _method("bitwise_xor"), _method("invert")
    __iand__, __ior__ = _in_place("bitwise_and"), _in_place("bitwise_or")
    __ixor__ = _in_place("bitwise_xor")
    __floordiv__, __rfloordiv__ = _method("floor_divide"), _method("floor_divide", True)
    __mod__, __matmul__ = _method("remainder"), _method("matmul")
    __hash__ = None  # type: ignore[assignment]

    def __pow__(self, exponent: Any) -> "Packet":
        # NumPy's own ** takes these shortcuts, and the results must round as its do.
        is_number = not isinstance(exponent, Packet) and isinstance(exponent, numbers.Real)
        if is_number and exponent in (2, 0.5, -1):
            return _apply({2: "square", 0.5: "sqrt", -1: "reciprocal"}[float(exponent)], self)
        return _apply("power", self, exponent)

    __bool__ = _refused(
        "branch on a Packet (if, and, or, min, max)",
        "write np.where(condition, a, b), &, |, np.minimum or np.maximum",
    )
    __float__ = __index__ = _refused(
        "turn a Packet into one number", "write np.exp(x), not math.exp(x), and so on"
    )
    __getitem__ = __iter__ = __len__ = __array__ = _refused(
        "index, measure or convert a Packet", "slice the arrays outside it, and use x.sum()"
    )
    __setitem__ = _refused("assign to a Packet", "return the new value, and pass out=")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np.ndarray, name):
            raise AttributeError(name)
        raise TypeError(f"a Packet has no .{name}: {_WHAT_WORKS}")

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        if method != "__call__" or options:
            raise TypeError(f"a kernel can only call np.{ufunc.__name__} plainly: {_WHAT_WORKS}")
        if out is None:
            return _apply(ufunc.__name__, *inputs)
        return _write_out(_as_target(out[0]), _apply(ufunc.__name__, *inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function is np.sum:
            return Packet.sum(*args, **options)
        if function is np.where and len(args) == 3:
            operands = tuple(map(as_packet, args))
            return Packet("where", operands, is_mask=operands[1]._is_mask and operands[2]._is_mask)
        raise TypeError(f"a kernel cannot use np.{function.__name__} like this: {_WHAT_WORKS}")

    def __repr__(self) -> str:
        return f"<Packet {self._op}>"


def argument(cls: type, has_axes: bool) -> Packet:
    packet = Packet("argument")
    packet._class, packet._has_axes = cls, has_axes
    return packet


def is_several(value: Any) -> bool:
    """Tell a tuple or a list from one value, without asking a Packet for its class."""
    return issubclass(type(value), tuple | list)


def as_packet(value: Any) -> Packet:
    if isinstance(value, Packet):
        return value
    if isinstance(value, np.ndarray) and value.ndim == 0:  # NumPy passes its scalars as these
        value = value[()]
    if isinstance(value, numbers.Real | np.bool_):
        return Packet("constant", value=float(value), is_mask=isinstance(value, bool | np.bool_))
    raise TypeError(
        f"a kernel works on its arguments and on numbers, not on a {type(value).__name__}: "
        "return a Packet or a tuple of them, and pass any array as an argument"
    )


def _write(op: str, target: Packet, value: Packet) -> Packet:
    """Record a write. What it changes depends on which arguments are arrays, so graph.py says."""
    write = Packet(op, (target, value), is_mask=target._is_mask and value._is_mask)
    target._writes.append(write)
    return write


def _as_target(target: Any) -> Packet:
    if not isinstance(target, Packet):
        raise TypeError(
            f"out= inside a kernel takes a Packet, not a {type(target).__name__}: "
            "return the value, and pass out= to the outermost kernel"
        )
    return target


def _write_out(target: Packet, value: Packet) -> Packet:
    if not any(each is target for each in value._operands):  # The target keeps its own shape.
        value = Packet("where", (as_packet(True), value, target), is_mask=value._is_mask)
    _write("out", target, value)
    return target


def inline(returned: Any, out: Any, name: str) -> Any:
    """Return what the kernel `name` gives inside another, when its function has `returned`."""
    gives_tuple = is_several(returned)
    values = returned if gives_tuple else [returned]
    results = [each.copy() if isinstance(each, Packet) else each for each in values]
    if out is not None:
        targets = out if is_several(out) else [out]
        arrays = [i for i, x in enumerate(results) if isinstance(x, Packet) and not x._is_summed]
        if len(targets) != len(arrays):
            raise ValueError(f"{name} gives {len(arrays)} array(s), but out= has {len(targets)}")
        if len(set(map(id, targets))) < len(targets):
            raise ValueError(f"{name}: the arrays of out= share memory; give each its own")
        for index, target in zip(arrays, targets, strict=True):
            results[index] = _write_out(_as_target(target), results[index])
    return tuple(results) if gives_tuple else results[0]


_REWRITES: dict[str, Callable[..., Packet]] = {
    "positive": Packet.copy,
    "fabs": abs,
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "true_divide": lambda x, y: x / y,
    "greater": lambda x, y: y < x,
    "greater_equal": lambda x, y: y <= x,
    "isnan": lambda x: x != x,
}
_LOGIC = {"and": "multiply", "or": "maximum", "xor": "not_equal"}


def _apply(name: str, *values: Any) -> Packet:
    operands = tuple(map(as_packet, values))
    masks = [each._is_mask for each in operands]
    if name in _REWRITES:
        return _REWRITES[name](*operands)
    if name in _COMPARISONS:
        return Packet(name, operands, is_mask=True)
    if name in _ARITHMETIC:
        if all(masks):  # on booleans, NumPy's + means "or"
            raise TypeError(f"{name} of comparisons alone: use &, | or ~, or np.where(c, 1, 0)")
        return Packet(name, operands)
    if all(masks) and name in ("invert", "logical_not"):
        return _apply("equal", operands[0], 0)
    kind, _, logic = name.partition("_")
    if all(masks) and kind in ("bitwise", "logical") and logic in _LOGIC:
        return Packet(_LOGIC[logic], operands, is_mask=True)
    raise TypeError(f"a kernel cannot use np.{name} on these values: {_WHAT_WORKS}")
