"""Running a plan on CUDA arrays: on their library's current stream, and without waiting for it."""

from collections.abc import Sequence
from typing import Any

from mxshim.cuda.event import on_device
from mxshim.cuda.streams import Block, Lane
from mxshim.host.foreign import Foreign
from mxshim.host.gpu_state import GpuState
from mxshim.host.launch import Launch
from mxshim.host.plan import Plan
from mxshim.host.planner import Planner
from mxshim.host.runner import Runner
from mxshim.tensor import Array


class Launcher(Foreign):
    __slots__ = ("gpu", "launch")

    def __init__(self, planner: Planner, plan: Plan, kind: Any) -> None:
        assert plan.gpu is not None
        self.plan, self.kind, self.gpu = plan, kind, plan.gpu
        self.launch = Launch(planner, plan, kind, plan.gpu)

    def engine(self) -> Launch:
        return self.launch

    def finish(self, state: GpuState | None, arrays: Sequence[Any]) -> Any:
        if 1 in (unfit := self.unfit(*arrays)):
            return on_device(self.gpu, _Staging(self).stage, state, arrays, unfit)
        return self.run_fit(state, arrays)

    def run_fit(self, state: GpuState | None, arrays: Sequence[Any]) -> Any:
        try:
            return self.launch.run(state, *arrays)
        finally:
            self.report_writes(arrays)

    def keep(self, copies: object) -> None:
        """Keep `copies` until the current stream has done what it has been given."""
        on_device(self.gpu, lambda: self.launch.lane().keep(copies))

    def random_states(self) -> bytes | None:
        return on_device(self.gpu, lambda: self.launch.lane().random_states())

    def create_state(self) -> GpuState:
        return self.launch.create_state()

    def empty_like(self, array: Any, /) -> Any:
        return self.launch.memory.empty_like(array)

    def copy(self, array: Any) -> Any:
        return on_device(self.gpu, super().copy, array)

    def run_keeping(self, state: Any, inputs: Sequence[Any], unfit: bytes) -> tuple[Any, list[Any]]:
        return on_device(self.gpu, super().run_keeping, state, inputs, unfit)


class _Staging(Runner):
    """One call that needs copies, with the blocks that it borrows for them."""

    __slots__ = ("_blocks", "_lane", "_route", "plan")
    plan: Plan
    _lane: Lane

    def __init__(self, route: Launcher) -> None:
        self._route, self.plan = route, route.plan
        self._blocks: list[Block] = []

    def stage(self, state: GpuState | None, arrays: Sequence[Any], unfit: bytes) -> Any:
        self._lane = self._route.launch.lane()
        try:
            return self._stage(state, arrays, unfit)
        finally:
            self._lane.settle(self._blocks)

    def layouts(self, arrays: Sequence[Any]) -> list[Array]:
        return self._route.layouts(arrays)

    def empty_like(self, array: Any, /) -> Any:
        memory = self._route.launch.memory
        return memory.carve(memory.borrow(self._lane, self._blocks, array.nbytes).array, array)

    def run(self, state: Any, /, *arrays: Any) -> Any:
        return self._route.run_fit(state, arrays)
