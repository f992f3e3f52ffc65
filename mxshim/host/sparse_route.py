"""Running a plan that has sparse inputs or outputs."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from mxshim import sparse
from mxshim._fastcall import Owner, data_address, new_array
from mxshim.dtype import DType
from mxshim.errors import OpError
from mxshim.host.plan import Plan
from mxshim.host.runner import Runner, as_result
from mxshim.host.services import Services
from mxshim.sparse import CSR, DENSE, INT64, STORAGE_NAMES, Parts, RowSparse
from mxshim.tensor import Array, Shape


class SparseRoute:
    __slots__ = ("plan",)

    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def run(self, state: Owner | None, /, *tensors: Any) -> Any:
        call, arrays = self.start(tensors)
        return call.run(state, *arrays)

    def start(self, tensors: Sequence[Any]) -> tuple["SparseCall", list[Array]]:
        """Return a call that knows the inputs' indices, and the arrays to run it on."""
        plan, arrays, indices = self.plan, list(tensors), {}
        csr_class = None
        for index, tensor in enumerate(tensors):
            if not plan.storage[index]:
                continue
            try:
                parts = sparse.read(tensor)
                if plan.mutated[index] and not _is_part_of(parts[0], tensor.data):
                    raise ValueError(
                        "is changed in place, so it needs to be CSR or RowSparse already, with "
                        "sorted and distinct indices"
                    )
            except (TypeError, ValueError) as error:
                raise type(error)(f"{plan.name}: {plan.role(index)} {error}") from None
            arrays[index], indices[index] = parts[0], parts[1:]
            if plan.storage[index] == CSR and not csr_class:
                scipy = sys.modules["scipy.sparse"]
                csr_class = scipy.csr_matrix if isinstance(tensor, scipy.spmatrix) else None
        return SparseCall(plan, indices, csr_class), arrays

    def create_state(self) -> Owner:
        return self.plan.create_state()


class SparseCall(Runner, Services):
    """One call. In its arrays, a sparse input's data stands for the whole tensor."""

    __slots__ = ("_allocated", "_csr_class", "_superseded", "indices", "plan")
    plan: Plan

    def __init__(
        self, plan: Plan, indices: dict[int, tuple[Array, Array | None]], csr_class: Any
    ) -> None:
        self.plan, self.indices, self._csr_class = plan, indices, csr_class
        self._allocated: dict[int, Parts] = {}
        self._superseded: list[Parts] = []  # the kernel may still read these

    def empty_like(self, array: Array, /) -> Array:
        return self.plan.empty_like(array)

    def tensor(self, storage: int, shape: Shape, parts: Parts) -> Any:
        """Put together parts that are known to be sound, which the constructors would check."""
        if storage == CSR:
            cls, fields = _empty_csr(self._csr_class, shape, parts[0].dtype)
            tensor = cls.__new__(cls)
            tensor.__dict__.update(fields)
            tensor.data, tensor.indices, tensor.indptr = parts
        else:
            tensor = RowSparse.__new__(RowSparse)
            tensor.data, tensor.indices, tensor.shape = parts[0], parts[1], shape
        return tensor

    def run(self, state: Owner | None, /, *arrays: Array) -> Any:
        plan = self.plan
        if 1 in (unfit := plan.unfit(*arrays)):
            return self._stage(state, arrays, unfit)
        first_output, count = len(plan.mutated), len(plan.storage)
        words = [*map(data_address, arrays)] + [0] * (5 * count - len(arrays))
        for index, (indices, indptr) in self.indices.items():
            words[count + index], words[3 * count + index] = data_address(indices), len(indices)
            if indptr is not None:
                words[2 * count + index] = data_address(indptr)
                words[4 * count + index] = len(indptr)
        outputs: list[Any] = list(arrays[first_output:]) or [None] * len(plan.outputs)
        for index, spec in enumerate(plan.outputs):
            if plan.storage[first_output + index] == CSR:
                _empty_csr(self._csr_class, *spec)  # so that it fails before the kernel runs
            elif plan.storage[first_output + index] == DENSE:
                if outputs[index] is None:
                    outputs[index] = new_array(*spec, plan.alignment, plan.zeroes)
                    words[first_output + index] = data_address(outputs[index])
                elif plan.zeroes:
                    outputs[index].fill(0)
        plan.invoke(state, words, self)
        for index, output in enumerate(outputs):
            if output is None:
                outputs[index] = self._finished(index)
        return as_result(outputs)

    def alloc_sparse(self, output: int, num_indices: int, num_indptr: int) -> tuple[int, int, int]:
        plan = self.plan
        exists = 0 <= output < len(plan.outputs)
        storage = plan.storage[len(plan.mutated) + output] if exists else DENSE
        if storage == DENSE:
            raise self._fault(f"it called alloc_sparse for output {output}, which is not sparse")
        shape, dtype = plan.outputs[output]
        if num_indices < 0 or num_indptr != (shape[0] + 1 if storage == CSR else 0):
            raise self._fault(
                f"it asked for {num_indices} indices and an indptr of {num_indptr} for output "
                f"{output}, which is {STORAGE_NAMES[storage]} of shape {shape}"
            )
        earlier = self._allocated.get(output)
        if earlier and num_indices <= len(earlier[1]):  # MXNet shrinks it where it lies
            parts = (earlier[0][:num_indices], earlier[1][:num_indices], earlier[2])
        else:
            self._superseded += [earlier] if earlier else []
            row = () if storage == CSR else shape[1:]
            data = new_array((num_indices, *row), dtype, plan.alignment, plan.zeroes)
            indptr = new_array((num_indptr,), INT64, 8, True) if num_indptr else None
            parts = (data, new_array((num_indices,), INT64, 8, True), indptr)
        self._allocated[output] = data, indices, indptr = parts
        return (
            data_address(data),
            data_address(indices),
            0 if indptr is None else data_address(indptr),
        )

    def _finished(self, output: int) -> Any:
        plan = self.plan
        storage, (shape, _) = plan.storage[len(plan.mutated) + output], plan.outputs[output]
        if output not in self._allocated:
            raise self._fault(
                f"it never called alloc_sparse for output {output}, which is "
                + STORAGE_NAMES[storage]
            )
        data, indices, indptr = self._allocated[output]
        if indptr is not None:
            data, indices, indptr = sparse.without_spare_room(data, indices, indptr)
        try:
            sparse.check_indices(indices, indptr, shape)
        except ValueError as error:
            raise self._fault(f"output {output} {error}") from None
        return self.tensor(storage, shape, (data, indices, indptr))

    def _fault(self, cause: str) -> OpError:
        return OpError(f"{self.plan.context()}: {cause}")


def _is_part_of(data: Array, whole: Array) -> bool:
    return not data.size or np.may_share_memory(data, whole)


@functools.lru_cache(maxsize=256)
def _empty_csr(cls: Any, shape: Shape, dtype: DType) -> tuple[Any, dict[str, Any]]:
    """Return the class, and what its constructor sets besides the three arrays."""
    if cls is None:
        try:
            from scipy.sparse import csr_array as cls
        except ImportError as error:
            raise ImportError('a CSR output needs SciPy: pip install ".[sparse]"') from error
    if dtype == np.float16:
        raise TypeError("a CSR output is float16, which SciPy cannot hold")
    fields = dict(vars(cls(shape, dtype=dtype)), data=None, indices=None, indptr=None)
    # Whether the indices are in order is for SciPy to find out when it needs to.
    return cls, {name: value for name, value in fields.items() if not name.startswith("_has_")}
