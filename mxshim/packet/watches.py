"""What a kernel's function can read besides its arguments, so that a change to it is noticed.

The search errs towards too much: a needless watch costs a trace, and a missing one a wrong result.
"""

import functools
import numbers
import operator
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Generic, NamedTuple

import numpy as np

from mxshim import _fastcall
from mxshim.packet.bytecode import summarize
from mxshim.packet.tracing import Packet
from mxshim.tensor import Array

# A source, a key and the object that was found there. csrc/python/packet/watches.c reads them.
Watch = tuple[Any, Any, Any]

_MISSING = ...  # what C finds in an empty cell, and under a key that a dict lacks
_MAX_OBJECTS, _MAX_ARRAY_BYTES = 1000, 65536
_HEAP_TYPE = 1 << 9

_STATELESS_PACKAGES = {"numpy", "mxshim", "builtins", "math", "operator", "_operator", "itertools"}
_STATELESS_PACKAGES |= {"functools", "_functools", "copy", "enum", "typing"}
_STATEFUL_BUILTINS = {"eval", "globals", "input", "open", "vars", "__import__"}
# With these, code may depend on an attribute that is not there yet.
_PROBES = {"getattr", "hasattr", "AttributeError", "__getattr__"}
_CONSTANTS: tuple[type, ...] = (numbers.Number, np.generic, np.dtype, np.ufunc, bytes, range, slice)
_CONSTANTS += (Packet, types.NoneType, types.EllipsisType, types.MemberDescriptorType)
_CONSTANTS += (type(NamedTuple("Pair", [("field", int)]).field),)  # type: ignore[attr-defined]
if sys.version_info >= (3, 15):  # The first use of a lazy import replaces it, which a watch sees.
    _CONSTANTS += (types.LazyImportType,)
_COLLECTIONS = (tuple, frozenset, list, set, deque)
_PLAIN_BASES = {object, type, dict, str, types.SimpleNamespace, types.FunctionType, *_COLLECTIONS}
_PLAIN_BASES |= {types.ModuleType, np.ndarray, Generic}
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget",),
    functools.partial: ("func", "args", "keywords"),
    _fastcall.Kernel: ("__wrapped__",),
}
# These name every attribute of an instance, and arithmetic on it calls none of them.
_BOOKKEEPING = {"__init__", "__post_init__", "__repr__", "__eq__", "__hash__", "__replace__"}
_BOOKKEEPING |= {"__annotate__", "__annotate_func__"}


class _Unwatchable(Exception):
    """The function reaches state that is hidden in C, or too much to check on every call."""


class Reach(NamedTuple):
    """What was found in a function and in all that it can reach."""

    watches: dict[tuple[int, Any], Watch]  # While these hold, a new trace would be the same.
    changes_state: bool
    tests_identity: bool


UNWATCHABLE = Reach({(0, None): (bool, False, True)}, True, True)  # Its one watch never holds.


def find_reach(function: Callable[..., Any]) -> Reach:
    names: set[str] = set()
    try:
        # Code that is found late may name an attribute of an object that was found early.
        while (search := _Search(function, names)).names != names:
            names = search.names
    except _Unwatchable:
        return UNWATCHABLE
    return Reach(search.watches, search.changes_state, search.tests_identity)


class _Search:
    """Follows globals, cells, defaults and items, and the attributes that any code found names."""

    def __init__(self, function: Callable[..., Any], names: set[str]) -> None:
        self.names = set(names)
        self.watches: dict[tuple[int, Any], Watch] = {}
        self.changes_state = self.tests_identity = False
        self._pending: list[Any] = [function]
        seen: dict[int, Any] = {}
        while self._pending:
            if id(value := self._pending.pop()) not in seen:
                seen[id(value)] = value
                self._visit(value)
            if len(seen) + len(self._pending) > _MAX_OBJECTS:
                raise _Unwatchable

    def _watch(self, owner: object, source: Any, key: Any, found: Any) -> None:
        self.watches[id(owner), key] = (source, key, found)
        self._pending.append(found)

    def _visit(self, value: Any) -> None:
        if isinstance(value, _CONSTANTS):
            return
        self.tests_identity |= any(value is each for each in (id, operator.is_, operator.is_not))
        if parts := next((_PARTS[cls] for cls in type(value).__mro__ if cls in _PARTS), None):
            self._pending += [getattr(value, part) for part in parts]
        elif isinstance(value, types.BuiltinMethodType) and not isinstance(
            value.__self__, types.ModuleType | None
        ):
            self._pending.append(value.__self__)
        elif _is_stateless(value):
            if value is np and "random" in self.names:
                raise _Unwatchable
        elif any(map(_hides_state, _classes(value))):
            raise _Unwatchable
        else:
            self._visit_content(value)
            self._visit_attributes(value)

    def _visit_content(self, value: Any) -> None:
        if isinstance(value, str):
            self.names.add(value)  # getattr may be given it
        elif isinstance(value, types.FunctionType):
            self._visit_function(value)
        elif isinstance(value, np.ndarray):
            if value.nbytes > _MAX_ARRAY_BYTES or value.dtype.hasobject:
                raise _Unwatchable
            self._watch(value, functools.partial(_has_bytes, value), value.tobytes(), True)
        elif isinstance(value, (dict, *_COLLECTIONS)):
            if len(value) > _MAX_OBJECTS:
                raise _Unwatchable
            self._pending += (items := _items(value))
            if not isinstance(value, tuple | frozenset):
                self.watches[id(value), None] = (functools.partial(_has_items, value), items, True)

    def _visit_function(self, function: types.FunctionType) -> None:
        global_names, modules, names, changes_state, tests_identity = summarize(function.__code__)
        self.changes_state |= changes_state
        self.tests_identity |= tests_identity
        space = function.__globals__
        if "__dict__" in names or any(
            name not in space for name in global_names & _STATEFUL_BUILTINS
        ):
            raise _Unwatchable
        self.names |= names | (global_names & _PROBES)
        for name in filter(space.__contains__, global_names):
            if space[name] is np:  # Most kernels read no other global, and so check nothing.
                self._pending.append(np)
            else:
                self._watch(space, space, name, space[name])
        for cell in function.__closure__ or ():
            self._watch(cell, cell, None, _attribute(cell, "cell_contents"))
        self._pending += [sys.modules.get(name) for name in modules]
        self._pending += [function.__defaults__, *(function.__kwdefaults__ or {}).values()]

    def _visit_attributes(self, value: Any) -> None:
        classes = [
            cls for cls in _classes(value) if cls not in _PLAIN_BASES and not _is_stateless(cls)
        ]
        is_class = isinstance(value, type)
        owners = classes if is_class or not hasattr(value, "__dict__") else [value, *classes]
        # Another thread may add or remove an attribute, and a copy is made in one step.
        present = {name for owner in owners for name in vars(owner).copy()}
        is_probed = not _PROBES.isdisjoint(self.names | present)
        for name in self.names if is_probed else self.names & present:
            for owner in owners:  # Setting it on one that lacks it would hide the others.
                space = vars(owner)
                found = space.get(name, _MISSING)
                if isinstance(found, types.MemberDescriptorType) and not is_class:
                    read = functools.partial(_attribute, value)
                    self._watch(value, read, name, read(name))
                elif type(space) is dict:
                    self._watch(space, space, name, found)
                else:
                    self._watch(owner, space.get, name, space.get(name))
        for cls in classes:
            self._pending += [
                method
                for name, method in vars(cls).copy().items()
                if name.startswith("__") and isinstance(method, types.FunctionType)
                if is_class or name not in _BOOKKEEPING
            ]


def _classes(value: Any) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__


def _is_stateless(value: Any) -> bool:
    """Tell whether `value` is a module, class or function of a library that keeps no state."""
    if isinstance(value, types.ModuleType):
        module = value.__name__
    elif isinstance(value, types.FunctionType):
        module = value.__globals__.get("__name__", "")  # functools.wraps overwrites __module__.
    elif isinstance(value, type) and value.__module__ == "builtins":
        return not value.__flags__ & _HEAP_TYPE  # A class made by exec may claim that module too.
    elif isinstance(value, (type, types.BuiltinFunctionType, type(np.where))):
        module = value.__module__ or ""
    else:
        return False
    return module.partition(".")[0] in _STATELESS_PACKAGES and not module.startswith("numpy.random")


def _hides_state(cls: type) -> bool:
    """Tell whether `cls` is written in C, and is not one whose content the search can read."""
    if cls in _PLAIN_BASES:
        return False
    return not cls.__flags__ & _HEAP_TYPE or any(
        isinstance(each, types.WrapperDescriptorType | types.MethodDescriptorType)
        and each.__objclass__ is cls
        for each in vars(cls).copy().values()
    )


def _attribute(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except (AttributeError, ValueError):  # The slot or the cell is empty.
        return _MISSING


def _items(container: Iterable[Any]) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _has_items(container: Iterable[Any], items: list[Any]) -> bool:
    now = _items(container)
    return len(now) == len(items) and all(map(operator.is_, now, items))


def _has_bytes(array: Array, content: bytes) -> bool:
    return array.tobytes() == content
