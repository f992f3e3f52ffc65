"""Pickling Python operators, by their class or function.

Stored pickles name `restore_op` in this module, and an Op's `_source`: neither may ever move, and
`restore_op` must go on reading every earlier format.
"""

import functools
import hashlib
import io
import os
import pickle
import sys
import weakref
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any

from mxshim.abi import address_of
from mxshim.host import pickling
from mxshim.host.op import Op
from mxshim.loader.registry import Registration
from mxshim.loader.shared_object import lock
from mxshim.provider import catalog
from mxshim.provider.definition import Definition
from mxshim.provider.forms import define
from mxshim.provider.library import native_library, new_op, register_unlisted

# By identity: what this process has pickled comes back as itself.
_pickled: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_pickled.clear)
# Kept, as a worker drops its operator after each task and is sent it again with the next.
_restored: dict[Hashable, Op] = {}
# Operators that their own code refers to, by the id of a source that is still being unpickled.
_awaited: weakref.WeakValueDictionary[int, Op] = weakref.WeakValueDictionary()


def reduce_op(op: Op, protocol: int) -> pickling.Reduced:
    if not op._op.registration.library.is_python:
        return pickling.reduce_op(op)
    definition, identity = _definition(op), pickling.identity(op._op)
    _pickled[identity] = op
    target, options = source = definition.source
    by_name = all(map(_is_named, (target, *options.values())))
    carried = None if by_name else _through_variable(definition, protocol)
    return restore_op, (pickling.FORMAT, op.name, identity, carried or source)


def restore_op(number: int, /, *fields: Any) -> Op:
    pickling.check_format(number)
    name, identity, carried = fields
    if op := _pickled.get(identity):
        return op
    if isinstance(carried, str):
        import pkgutil  # slow to import, and seldom needed

        carried = pkgutil.resolve_name(carried)
    try:
        source = carried() if callable(carried) else carried
    except NameError:  # the carrier's closure is yet to be filled
        source = []
    with lock:
        if not source:
            return _awaited.setdefault(id(carried), _unlisted(_unfinished()))
        awaited = _awaited.pop(id(carried), None)
        op = _restore(name, source)
        if awaited:
            awaited._redefine(op._op.registration)
        return op


def _restore(name: str, source: list[Any]) -> Op:
    if (index := catalog.index_of(name, source)) is not None:
        if name not in _restored:
            _restored[name] = new_op(native_library().ops[index])
        return _restored[name]
    target = source[0]
    key = (name, _digest(source), target if _look_up(target) is target else None)
    if key not in _restored:
        _restored[key] = _unlisted(register_unlisted(define(name, *source)))
    return _restored[key]


def _digest(source: list[Any]) -> bytes:
    """Code sent by value is a new object each time, so only its content tells if it changed."""
    content = io.BytesIO()
    _steady(sys.modules.get("cloudpickle", pickle).Pickler)(content).dump(source)
    return hashlib.sha256(content.getbuffer()).digest()


@functools.cache
def _steady(base: Any) -> Any:
    """Hide what varies from load to load: which equal strings, or parts of Ops, are one object."""

    def persistent_id(self: object, value: object) -> int | None:
        if type(value) is Op:
            value = pickling.identity(value._op)
        return hash(value) if type(value) is str else None

    return type("Pickler", (base,), {"persistent_id": persistent_id})


def _unlisted(registration: Registration) -> Op:
    """Return an Op that neither replaces another of its name nor is replaced by one."""
    op = new_op(registration)
    registration.library.live_ops.discard(op)
    return op


@functools.cache
def _unfinished() -> Registration:
    return register_unlisted(define("unfinished", _refuse, {}))


def _refuse(inputs: Any, outputs: Any) -> None:
    raise pickle.UnpicklingError("an operator was called while it was being unpickled")


def _definition(op: Op) -> Definition:
    return catalog.definition_of(address_of(op._op.registration.native.parse_attrs))


def _look_up(value: Any) -> Any:
    """Return what pickle would find under the name of a class or a function."""
    found: Any = sys.modules.get(getattr(value, "__module__", ""))
    for part in getattr(value, "__qualname__", "?").split("."):
        found = getattr(found, part, None)
    return found


def _is_named(value: Any) -> bool:
    return not isinstance(value, type | FunctionType) or _look_up(value) is value


def _through_variable(definition: Definition, protocol: int) -> object:
    """Reach a decorated target, or lambdas, through the module's variable that holds their Op.

    The result is a function, so each pickler treats it as it treats that module's others: pickle
    stores its name, and cloudpickle, for `__main__`, its content.
    """
    target = definition.source[0]
    if (module := sys.modules.get(getattr(target, "__module__", ""))) is None:
        return None
    own = (getattr(target, "__qualname__", ""), _look_up(target))
    for variable, op in [own, *vars(module).items()]:
        if (
            type(op) is Op
            and op._op.registration.library.is_python
            and _definition(op) is definition
        ):
            if protocol < 4:  # which would spell a dotted name by pickling the Op again
                return f"{module.__name__}:{variable}._source"
            carrier = _carrier(definition)
            carrier.__module__, carrier.__qualname__ = module.__name__, f"{variable}._source"
            return carrier
    return None


@functools.cache
def _carrier(definition: Definition) -> Callable[[], list[Any]]:
    source = definition.source
    return lambda: source


def _source(op: Op) -> Callable[[], list[Any]]:
    if not op._op.registration.library.is_python:
        raise AttributeError(f"{op.name} is not a Python operator")
    return _carrier(_definition(op))


Op.__reduce_ex__ = reduce_op  # type: ignore[assignment]
Op._source = property(_source)  # type: ignore[attr-defined]
