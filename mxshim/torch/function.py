"""`wrap`: an operator as a function of tensors."""

import functools
import itertools
import weakref
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_scalar

from mxshim import _fastcall
from mxshim.errors import OpError
from mxshim.host.attrs import Attrs, pack, unpack
from mxshim.host.op import Op
from mxshim.host.planner import Planner
from mxshim.host.runner import as_result, as_tuple
from mxshim.loader.registry import Registration
from mxshim.torch import library
from mxshim.torch.autograd import OBSERVERS, Call, refuse_tracked_writes

# Dynamo passes and guards only constants, so it knows a planner by a number within a string.
_planners: weakref.WeakValueDictionary[int, Planner] = weakref.WeakValueDictionary()
_calls = itertools.count(1)


def wrap(op: Op, /, **attributes: Any) -> "Wrapped":
    """Return `op` as a function of tensors, which autograd and `torch.compile` can follow.

    A call may give more attributes by keyword. A stateful operator gets a new state for each call,
    kept until its backward; `OpModule` keeps one from call to call.
    """
    if not isinstance(op, Op):
        raise TypeError(f"wrap() takes an operator, such as lib.scale, not {type(op).__name__}")
    return Wrapped(op, op._attrs("wrap", attributes))


class Wrapped:
    """What `wrap` returns. Call it as `f(*tensors, **attributes)`."""

    def __init__(self, op: Op, attrs: Attrs) -> None:
        self.op, self.name, self._attrs = op, op.name, attrs
        self._use(op._planner)
        if op in (following := op._planner.library.live_ops):  # those that `register` replaces
            following.add(self)

    def __call__(self, /, *inputs: Tensor, **attributes: Any) -> Any:
        if is_dynamo_compiling():
            return _traced(_describe(self._key, **_settled(attributes)), inputs)
        if forward_ad._current_level >= 0:
            refuse_tangents(self.name, inputs)
        return self._eager(*inputs, **attributes)

    @property
    def torch_op(self) -> Any:
        """The torch.library operator behind it, as `torch.library.opcheck` takes."""
        return library.operator_for(self._eager.planner, self._attrs).forward

    def __reduce__(self) -> tuple[Any, ...]:
        # In public terms, so that stored pickles depend on nothing else here.
        return functools.partial(wrap, attrs=unpack(self._attrs)), (self.op,)

    def __repr__(self) -> str:
        return f"<mxshim.torch.Wrapped {self.name}>"

    def _use(self, planner: Planner) -> None:
        _planners[planner.serial] = planner
        self._key = f"{planner.serial} {self._attrs[1]} {self._attrs[0].decode('latin1')}"
        self._eager = _Eager(planner, self._attrs)

    def _redefine(self, registration: Registration) -> None:
        old = self._eager.planner
        self._use(Planner(old.library, old.host, registration))


class _Eager(_fastcall.Dispatcher):
    __slots__ = ("attrs", "planner")
    planner: Planner
    attrs: Attrs

    def __new__(cls, planner: Planner, attrs: Attrs) -> "_Eager":
        self = super().__new__(cls, planner.cache, planner.scope(attrs, "torch"), None)
        self.planner, self.attrs = planner, attrs
        return self

    def _miss(self, inputs: tuple[Any, ...], keywords: dict[str, Any], key: bytes | None) -> Any:
        planner = self.planner
        attrs = _with(planner.name, self.attrs, keywords)
        through_library = functools.partial(_through_library, planner, attrs)
        if not are_plain(planner.name, inputs):
            return through_library(inputs)
        planner.warn_if_states_leak()
        call = Call(planner, library.tensor_route(planner, attrs, inputs), through_library)
        entry = call.route.entry(call, OBSERVERS)
        if key is not None:
            planner.remember(key, entry, attrs, len(inputs))
        return entry(None, *inputs)


def are_plain(name: str, inputs: tuple[Any, ...]) -> bool:
    """Whether they are tensors with memory, and not a tracer's or a transform's stand-ins."""
    plain = True
    for index, value in enumerate(inputs):
        if not isinstance(value, Tensor | torch.fx.Proxy):
            raise TypeError(
                f"{name}: input {index} must be a tensor, not {type(value).__name__}; "
                "attributes go by keyword"
            )
        plain = (
            plain
            and isinstance(value, Tensor)
            and not (value._python_dispatch or value.is_meta)  # type: ignore[attr-defined]
            and not torch._C._functorch.is_functorch_wrapped_tensor(value)
        )
    return plain


def refuse_tangents(name: str, inputs: tuple[Tensor, ...]) -> None:
    for value in inputs:
        if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
            raise OpError(f"{name} has no forward-mode derivative: MXNet operators give none")


def _with(name: str, attrs: Attrs, keywords: dict[str, Any]) -> Attrs:
    if "out" in keywords:
        raise TypeError(f"{name}: a wrapped call takes no out=; attrs= can carry that name")
    if not keywords:
        return attrs
    given = pack(name, keywords)
    return pack(name, {"attrs": {**unpack(attrs), **unpack(given)}}) if attrs[1] else given


# The operator's name in torch.ops.mxshim and its own, its number of outputs, a flag for each input
# that it mutates, and this call's number.
_Description = tuple[str, str, int, tuple[int, ...], int]


def _description(planner: Planner, attrs: Attrs) -> _Description:
    found = library.operator_for(planner, attrs)
    # jit.trace wants two traces to be equal, and merges no operator that is tagged as random.
    number = 0 if torch.jit.is_tracing() else next(_calls)  # type: ignore[attr-defined, no-untyped-call]
    return found.name, planner.name, found.num_outputs, tuple(found.mutated), number


def _settled(value: Any) -> Any:
    """Dynamo makes a symbol of a number that has changed, but an attribute is text."""
    if isinstance(value, dict):
        return {name: _settled(item) for name, item in value.items()}
    if isinstance(value, tuple | list):
        return (list if isinstance(value, list) else tuple)([_settled(item) for item in value])
    return guard_scalar(value) if isinstance(value, int | float) else value


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _describe(key: str, /, **keywords: Any) -> _Description:
    serial, count, text = key.encode("latin1").split(b" ", 2)
    planner = _planners[int(serial)]
    return _description(planner, _with(planner.name, (text, int(count)), keywords))


def _through_library(planner: Planner, attrs: Attrs, inputs: tuple[Tensor, ...]) -> Any:
    return _traced(_description(planner, attrs), inputs)


def _traced(description: _Description, inputs: tuple[Tensor, ...]) -> Any:
    torch_name, name, num_outputs, mutated, number = description
    if len(inputs) != len(mutated):
        raise TypeError(f"{name} takes {len(mutated)} input(s), but got {len(inputs)}")
    if torch.is_grad_enabled():
        refuse_tracked_writes(name, mutated, inputs)
    results = getattr(torch.ops.mxshim, torch_name).default(*inputs, number)
    if num_outputs == 1 and not isinstance(results, tuple) and not any(mutated):
        return results
    results = as_tuple(results)
    changed = [inputs[index] for index, flag in enumerate(mutated) if flag]
    for position, tensor in enumerate(changed):
        tensor.copy_(results[num_outputs + position])
    return as_result(results[:num_outputs])
