# mypy: allow-untyped-calls
"""The uses of JAX's experimental and private APIs, which only this and no_repeats.py may have.

Private names are looked up on import, so that a JAX without one fails then, and not in a call.
"""

import contextlib
import sys
import traceback
from collections.abc import Callable, Sequence
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax._src import effects
from jax._src.core import abstract_token
from jax._src.dispatch import runtime_tokens
from jax._src.interpreters.pxla import ExecuteReplicated
from jax.core import ShapedArray
from jax.extend.core import Effect
from jax.interpreters import mlir
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec, get_abstract_mesh

from mxshim.dtype import DType
from mxshim.tensor import Shape

_DISPATCH = ExecuteReplicated.__call__.__wrapped__.__code__
_ = runtime_tokens.current_tokens  # only checks that it exists, as each thread has its own


class _Runs(Effect):
    def __repr__(self) -> str:
        return "mxshim operator"


class _RunsInOrder(_Runs):
    def __repr__(self) -> str:
        return "mxshim operator after mxshim.seed"


# Either effect makes JAX dispatch the whole program from Python, at ten times a small call's cost.
RUNS, RUNS_IN_ORDER = _Runs(), _RunsInOrder()
effects.lowerable_effects.add_type(_Runs)
effects.control_flow_allowed_effects.add_type(_Runs)
effects.custom_derivatives_allowed_effects.add_type(_Runs)
effects.remat_allowed_effects.add_type(_Runs)
effects.ordered_effects.add_type(_RunsInOrder)


def emit_callback(
    context: Any,
    operands: Sequence[Any],
    callback: Callable[..., Any],
    *,
    impure: bool,
    ordered: bool,
) -> Any:
    """Lower to `callback(execution_context, *input_buffers, *output_buffers)`.

    This is the custom call behind `jax.experimental.buffer_callback`, without its pytrees.
    """
    module, index = context.module_context, len(context.module_context.host_callbacks)
    typed = context
    if ordered:
        module.add_host_callback(lambda execution, _, *buffers: callback(execution, *buffers[:-1]))
        operands = [context.tokens_in.get(RUNS_IN_ORDER), *operands]
        typed = context.replace(
            avals_in=[abstract_token, *context.avals_in],
            avals_out=[*context.avals_out, abstract_token],
        )
    else:
        module.add_host_callback(callback)
    emit = jax.ffi.ffi_lowering("xla_buffer_python_cpu_callback", has_side_effect=impure)
    results = list(emit(typed, *operands, index=np.uint64(index)))
    if ordered:
        token = mlir.TokenSet({RUNS_IN_ORDER: results.pop()})
        context.set_tokens_out(context.tokens_in.update_tokens(token))
    return results


def is_partitioned(context: Any) -> bool:
    """Whether XLA is left to spread this call over several devices."""
    axes = context.module_context.axis_context
    if isinstance(axes, mlir.SPMDAxisContext):
        return bool(axes.manual_axes != frozenset(axes.mesh.axis_names))
    return getattr(axes, "num_devices", 1) > 1


def _varying(*types: Any) -> frozenset[Any]:
    return frozenset[Any]().union(*[each.manual_axis_type.varying for each in types])


def varying_alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """Inside shard_map, mark each array as differing among the devices that any of them does."""
    axes = _varying(*map(jax.typeof, arrays))
    missing = [tuple(axes - _varying(jax.typeof(x))) for x in arrays]
    return [
        jax.lax.pcast(x, names, to="varying") if names else x
        for x, names in zip(arrays, missing, strict=True)
    ]


def array_type(shape: Shape, dtype: DType, operands: Sequence[Any]) -> ShapedArray:
    """Return the type of a result, which differs among devices as operands of these types do."""
    axes = ManualAxisType(varying=_varying(*operands))
    sharding = NamedSharding(get_abstract_mesh(), PartitionSpec())
    return ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=axes)


def finish_ordered_calls() -> None:
    """Wait for this thread's calls, and drop their token, which would pass a failure on."""
    if token := runtime_tokens.current_tokens.pop(RUNS_IN_ORDER, None):
        with contextlib.suppress(jax.errors.JaxRuntimeError):
            token.block_until_ready()


def executing() -> set[FrameType]:
    """Return a frame for each program with an effect that some thread is dispatching now."""
    stacks = map(traceback.walk_stack, sys._current_frames().values())
    return {frame for stack in stacks for frame, _ in stack if frame.f_code is _DISPATCH}
