"""Running a plan on another library's arrays, on the CPU."""

import itertools
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mxshim import _fastcall
from mxshim.dtype import DTYPE_OF_CODE, DataType
from mxshim.host.plan import Plan
from mxshim.host.runner import Runner, as_result
from mxshim.kinds import Kind
from mxshim.tensor import Array, size_in_bytes

# Larger outputs are NumPy's, which get huge pages and are recycled.
_SHORTCUT_BYTES = 2**18
_DL_TYPES = {
    each.dtype: struct.pack("BBH", each.code, each.bits, each.lanes)
    for each in map(DataType, DTYPE_OF_CODE.values())
}


class Foreign(Runner):
    """A route for arrays of one kind. NumPy's may be among them."""

    __slots__ = ("kind", "plan")
    plan: Plan
    kind: Kind

    def run(self, state: Any, /, *arrays: Any) -> Any:
        return self.finish(state, self.readable(arrays))

    def finish(self, state: Any, arrays: Sequence[Any]) -> Any:
        """Run on readable arrays."""
        raise NotImplementedError

    def entry(
        self, otherwise: Callable[..., Any], observers: tuple[Callable[[], object], ...] = ()
    ) -> Callable[..., Any]:
        """Return what runs ordinary tensors most quickly, and leaves the rest to `otherwise`.

        It leaves every call to that while any of `observers` is true.
        """
        if not (hooks := self.kind.hooks):
            return otherwise
        engine = self.engine()
        return _fastcall.Shortcut(self.plan, engine, self.finish, observers, hooks, otherwise)

    def engine(self) -> _fastcall.Launch | bytes | None:
        """Return what a Shortcut needs to run the plan by itself."""
        raise NotImplementedError

    def layouts(self, arrays: Sequence[Any]) -> list[Array]:
        window = self.kind.window
        return [each if type(each) is np.ndarray else window(each) for each in arrays]

    def unfit(self, *arrays: Any) -> bytes:
        return self.plan.unfit(*self.layouts(arrays))

    def readable(self, arrays: Sequence[Any]) -> list[Any]:
        plan, readable, result = self.plan, self.kind.readable, list(arrays)
        for index, array in enumerate(arrays):
            try:
                if type(array) is not np.ndarray:
                    result[index] = readable(array)
                if result[index] is not array and plan.mutated[index : index + 1] != b"\0":
                    raise TypeError("is worked out on demand, and so cannot be written to")
            except TypeError as error:
                raise TypeError(f"{plan.name}: {plan.role(index)} {error}") from None
        return result

    def report_writes(self, arrays: Sequence[Any]) -> None:
        mutated = self.plan.mutated
        for array in (*itertools.compress(arrays, mutated), *arrays[len(mutated) :]):
            if type(array) is not np.ndarray:
                self.kind.wrote(array)


class Viewed(Foreign):
    """The plan runs on NumPy's views of them, and their library adopts its results."""

    __slots__ = ("_lasting",)

    def __init__(self, plan: Plan, kind: Kind, kernel_keeps_arrays: bool) -> None:
        self.plan, self.kind, self._lasting = plan, kind, kernel_keeps_arrays
        for index, (_, dtype) in enumerate(plan.outputs):
            try:
                kind.check_result(dtype)
            except TypeError as error:
                raise TypeError(f"{plan.name}: output {index} {error}") from None

    def engine(self) -> bytes | None:
        if self._lasting:
            return None
        if sum(map(size_in_bytes, self.plan.outputs)) > _SHORTCUT_BYTES:
            return b""
        return b"".join([_DL_TYPES[dtype] for _, dtype in self.plan.outputs])

    def views(self, arrays: Sequence[Any]) -> list[Array]:
        view = self.kind.view
        return [each if type(each) is np.ndarray else view(each) for each in arrays]

    def adopted(self, result: Any) -> Any:
        adopt = self.kind.adopt
        return tuple(map(adopt, result)) if type(result) is tuple else adopt(result)

    def empty_like(self, array: Any, /) -> Any:
        return self.kind.adopt(self.plan.empty_like(*self.layouts([array])))

    def finish(self, state: Any, arrays: Sequence[Any]) -> Any:
        plan = self.plan
        views = self.views(arrays) if self._lasting else self.layouts(arrays)
        outputs = arrays[len(plan.mutated) :]
        if not outputs and self.kind.alignment > plan.alignment:
            views += [
                _fastcall.new_array(*spec, self.kind.alignment, False) for spec in plan.outputs
            ]
        if not outputs and 1 not in plan.mutated:
            return self.adopted(plan.run(state, *views))
        try:
            result = plan.run(state, *views)
        finally:
            self.report_writes(arrays)
        return as_result(outputs) if outputs else self.adopted(result)

    def create_state(self) -> _fastcall.Owner:
        return self.plan.create_state()
