"""Python's part of launching a plan on a stream: its memory, its state and its errors."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from mxshim import _fastcall
from mxshim.abi import address_of, ffi
from mxshim.cuda import driver, streams
from mxshim.cuda.event import on_device
from mxshim.cuda.streams import Block, Lane
from mxshim.errors import OpError, WorkspaceError
from mxshim.host import random
from mxshim.host.gpu_state import GpuState, PassingState
from mxshim.host.plan import Plan
from mxshim.host.planner import Planner
from mxshim.kinds import GpuKind
from mxshim.loader.cudart import CudaRuntime
from mxshim.tensor import Spec

_BLOCK_ALIGNMENT = 256  # CUDA promises this much, and the frameworks' allocators keep to it

_State = TypeVar("_State", GpuState, PassingState)

streams.reseed(random.latest)
random.listeners.append(streams.reseed)


class Memory:
    """A framework's memory on one device, aligned as a plan wants."""

    __slots__ = ("alignment", "gpu", "kind", "slack")

    def __init__(self, kind: GpuKind, gpu: int, alignment: int) -> None:
        self.kind, self.gpu, self.alignment = kind, gpu, alignment
        self.slack = max(alignment - _BLOCK_ALIGNMENT, 0)

    def allocator(self, spec: Spec) -> Callable[[], Any]:
        allocate = self.kind.allocator(spec, self.gpu)
        return (lambda: self.empty_like(allocate())) if self.slack else allocate

    def empty_like(self, array: Any) -> Any:
        return self.carve(self.kind.block(array.nbytes + self.slack, self.gpu), array)

    def carve(self, block: Any, like: Any) -> Any:
        start = -self.kind.address(block) % self.alignment
        return block[start : start + like.nbytes].view(like.dtype).reshape(like.shape)

    def borrow(self, lane: Lane, blocks: list[Block], size: int) -> Block:
        """Return a block, which is added to `blocks` for the lane to settle after the launch."""
        kind, size = self.kind, size + self.slack or 1
        if (block := lane.lend(size, kind.array_type)) is None:
            # Up to an eighth more, so that a slowly growing size needs few new blocks.
            size += -size % (1 << max(size.bit_length() - 4, 0))
            array = on_device(self.gpu, kind.block, size, self.gpu)  # from any thread
            block = Block(array, kind.array_type, kind.address(array), size)
        blocks.append(block)
        return block


class Launch(_fastcall.Launch):
    """`run` takes arrays that a kernel can use as they are. launch.c calls the private methods."""

    __slots__ = ("memory", "plan", "runtime")
    memory: Memory
    plan: Plan
    runtime: CudaRuntime | None

    def __new__(cls, planner: Planner, plan: Plan, kind: GpuKind, gpu: int) -> "Launch":
        memory, runtime = Memory(kind, gpu, plan.alignment), planner.library.cuda_runtime
        self = super().__new__(
            cls,
            plan,
            driver.table(gpu),
            address_of(runtime.last_error) if runtime else 0,
            planner.stateful,
            tuple(map(memory.allocator, plan.outputs)),
            kind.address,
            functools.partial(kind.stream, gpu),
            functools.partial(streams.find, gpu),
            _end,
            streams.busy,
        )
        self.memory, self.plan, self.runtime = memory, plan, runtime
        return self

    def create_state(self) -> GpuState:
        return on_device(self.memory.gpu, lambda: self._create(GpuState))

    def _create(self, holder: type[_State]) -> _State:
        try:
            state = holder(self.plan.create_state, self.memory.gpu)
        finally:  # even after a failure, or the next call would be blamed
            code = self.runtime and self.runtime.last_error()
        if code:
            with contextlib.closing(state):  # now, and not when the traceback goes
                self._kernel_failed(code, "state creation")
        return state

    def _begin(self, lane: Lane, given: GpuState | None) -> tuple[object, _fastcall.Owner | None]:
        if lane.capturing:
            raise OpError(
                f"{self.plan.name} has a state, which a CUDA graph would not advance on replay; "
                "call it outside the capture"
            )
        state = given or self._create(PassingState)
        return state, state.begin(lane)

    def _workspace(self, lane: Lane, blocks: list[Block], size: int) -> int:
        memory = self.memory
        try:
            address = memory.borrow(lane, blocks, size).address
        except (MemoryError, RuntimeError) as error:
            cause = f"no GPU memory for a workspace of {size} bytes: {error}"
            raise WorkspaceError(f"{self.plan.context()}: {cause}") from None
        return address + -address % memory.alignment

    def _kernel_failed(self, code: int, phase: str | None = None) -> NoReturn:
        assert self.runtime
        text = ffi.string(self.runtime.error_text(code)).decode()
        raise OpError(f"{self.plan.context(phase)}: CUDA error {code}, {text}")

    def _driver_failed(self, code: int) -> NoReturn:
        raise driver.error(f"{self.plan.context()}: a call to CUDA's driver", code)


def _end(lane: Lane, blocks: list[Block], state: GpuState | PassingState | None) -> None:
    """Follows any launch that had a state or blocks, or that found some lane holding those."""
    if state:
        state.end(lane)
    if blocks or streams.busy:
        lane.settle(blocks)
