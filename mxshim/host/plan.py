"""A plan: one kernel with its attributes, shapes and dtypes settled, for C to replay."""

import itertools
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from mxshim import _fastcall
from mxshim.abi import lib
from mxshim.host.attrs import Attrs
from mxshim.host.inference import call_context
from mxshim.host.operands import to_outputs
from mxshim.status import take_error
from mxshim.tensor import Array, Spec

_PHASES = {lib.MXSHIM_IN_CREATOR: "state creation", lib.MXSHIM_IN_DESTRUCTOR: "destructor"}


class Plan(_fastcall.Plan):
    __slots__ = ("attrs", "inputs", "mutated", "name", "outputs", "phase", "zeroes")

    name: str
    phase: str
    attrs: Attrs
    inputs: tuple[Spec, ...]  # those of the forward call, in a backward plan too
    outputs: tuple[Spec, ...]
    mutated: bytes
    zeroes: bool

    def check_mutable(self, values: Sequence[Any]) -> None:
        """Refuse inputs that could not show the changes that the operator makes to them."""
        for index in itertools.compress(itertools.count(), self.mutated):
            if not isinstance(values[index], np.ndarray):
                raise TypeError(
                    f"{self.name} changes input {index} in place, so that must be a NumPy array, "
                    f"not {type(values[index]).__name__}"
                )

    def with_outputs(self, inputs: list[Array], out: Any) -> list[Array]:
        return inputs if out is None else [*inputs, *to_outputs(self.name, out, self.outputs)]

    def copy(self, array: Array) -> Array:
        """Return a copy of `array` that the kernel can use as it is."""
        duplicate = self.empty_like(array)
        duplicate[...] = array
        return duplicate

    def with_copies(self, arrays: Sequence[Array], flags: bytes) -> list[Array]:
        """Return `arrays`, with a copy in place of each one that is flagged."""
        staged, index = list(arrays), -1
        while (index := flags.find(1, index + 1)) >= 0:
            staged[index] = self.copy(staged[index])
        return staged

    def written(self, arrays: Sequence[Array]) -> list[int]:
        """Return the positions that the kernel writes to, once it is clear that it may."""
        first_output = len(self.mutated)
        mutated = list(itertools.compress(range(first_output), self.mutated))
        outputs = list(range(first_output, len(arrays)))
        for group in (mutated, outputs):
            for index in group:
                if not arrays[index].flags.writeable:
                    raise ValueError(
                        f"{self.name} writes to {self._role(index)}, which is read-only"
                    )
            for first, second in itertools.combinations(group, 2):
                if np.shares_memory(arrays[first], arrays[second]):
                    raise ValueError(
                        f"{self.name} writes to {self._role(first)} and {self._role(second)}, "
                        "which share memory"
                    )
        return mutated + outputs

    def _stage(self, state: _fastcall.Owner | None, arrays: tuple[Array, ...], unfit: bytes) -> Any:
        """Run on copies of the arrays that C found unfit, and copy back those that are written."""
        first_output = len(self.mutated)
        if len(arrays) == first_output and 1 not in self.mutated:
            return self.run(state, *self.with_copies(arrays, unfit))
        written = self.written(arrays)
        # Outputs are copied back last, so one that overlaps a mutated input wins.
        after_mutated = any(unfit[index] for index in written if index < first_output)
        staged = self.with_copies(arrays, unfit[:first_output])
        for index, array in enumerate(arrays[first_output:], first_output):
            if unfit[index] or after_mutated:
                # A kernel that is spared the zeroing may rely on what out= held.
                staged[index] = self.empty_like(array) if self.zeroes else self.copy(array)
        result = self.run(state, *staged)
        for index in written:
            if staged[index] is not arrays[index]:
                arrays[index][...] = staged[index]
        outputs = arrays[first_output:]
        return result if not outputs else outputs[0] if len(outputs) == 1 else outputs

    def _fail(self, status: int, failed_in: int) -> NoReturn:
        phase = _PHASES.get(failed_in, self.phase)
        raise take_error(status, call_context(self.name, phase, self.attrs, self.inputs))

    def _role(self, index: int) -> str:
        first_output = len(self.mutated)
        return f"input {index}" if index < first_output else f"out= array {index - first_output}"
