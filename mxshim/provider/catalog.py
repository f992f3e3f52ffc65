"""The operators that the provider lists, and the tokens by which hosts come back to them."""

import functools
from typing import Any

from mxshim.abi import ffi, lib
from mxshim.errors import OpError
from mxshim.provider.definition import Definition
from mxshim.provider.methods import Methods

# A token is a definition's number above two flags. MXNet reads the list only once, so the tokens
# in it follow a name to its latest definition. Our host has tokens of its own, so that a live
# state stays with that state's class.
_FLAG_BITS, _FOLLOWS_NAME = 2, 2

_definitions: list[Definition] = []
# For each of those: an MXShimOp, then the memory that it points into. Hosts keep those
# pointers, so none is ever dropped.
_descriptions: list[tuple[Any, ...]] = []
_latest: dict[str, int] = {}  # the list that hosts see: each name, and its definition's number
_CPU = ffi.new("char[]", b"cpu")
_DEVICES = ffi.new("char *[]", [_CPU])


def add(definition: Definition) -> int:
    """List `definition`, in place of any other with its name, and return its index."""
    describe(definition, _FOLLOWS_NAME)
    _latest[definition.name] = len(_definitions)
    stateless_kernel.cache_clear()
    return list(_latest).index(definition.name)


def describe(definition: Definition, flags: int = 0) -> Any:
    """Give `definition` its tokens without listing it, and return its MXShimOp."""
    _definitions.append(definition)
    _descriptions.append(_describe(definition, len(_definitions) << _FLAG_BITS | flags))
    return _descriptions[-1][0]


def index_of(name: str, source: list[Any]) -> int | None:
    """Return where `name` is listed, if its definition is made from `source`."""
    if name in _latest and _definitions[_latest[name] - 1].source == source:
        return list(_latest).index(name)
    return None


def count() -> int:
    return len(_latest)


def registration(index: int) -> Any:
    return _descriptions[list(_latest.values())[index] - 1][0]


def definition_of(token: int) -> Definition:
    definition = _definitions[(token >> _FLAG_BITS) - 1]
    return _definitions[_latest[definition.name] - 1] if token & _FOLLOWS_NAME else definition


def create_kernel(token: int, texts: tuple[bytes, ...]) -> Methods:
    return definition_of(token).methods(texts)


@functools.lru_cache(maxsize=256)
def stateless_kernel(token: int, texts: tuple[bytes, ...]) -> Methods:
    definition = definition_of(token)
    if definition.stateful:
        raise OpError(
            f"{definition.name} was a function when this host loaded it, and is now a class; "
            "give the class another name, and load the provider in a new process"
        )
    return definition.methods(texts)


def _describe(definition: Definition, number: int) -> tuple[Any, ...]:
    token = ffi.cast("MXShimToken", number)
    backward = ffi.cast("MXShimToken", number | lib.MXSHIM_TOKEN_BACKWARD)
    name = ffi.new("char[]", definition.name.encode())
    tokens = ffi.new("MXShimToken[]", [token, backward])
    op = ffi.new("MXShimOp *", {"name": name, "is_stateful": definition.stateful})
    op.parse_attrs = op.infer_type = op.infer_shape = op.mutate_inputs = token
    if definition.stateful:
        op.create = (_DEVICES, tokens, 1)
    else:
        op.forward = (_DEVICES, tokens, 1)
        op.backward = (_DEVICES, tokens + 1, int(definition.has_backward))
    return op, name, tokens
