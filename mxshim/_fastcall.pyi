from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from typing_extensions import Self

from mxshim.arrays import adapter
from mxshim.cuda.streams import StreamResources
from mxshim.host import binding
from mxshim.loader.registry import Registration
from mxshim.tensor import Spec

def set_hooks(**hooks: Callable[..., Any]) -> None: ...
def adapter_for(value: object, /) -> adapter.Adapter: ...
def pack(op_name: str, definition: object, base: bytes, /, **keywords: Any) -> bytes: ...
def fingerprint(*arrays: NDArray[Any]) -> int: ...
def new_array(
    shape: tuple[int, ...], dtype: np.dtype[Any], alignment: int, zero: bool, /
) -> NDArray[Any]: ...
def data_address(array: NDArray[Any], /) -> int: ...
def check_sparse(
    data: object, indices: object, indptr: object, shape: tuple[int, ...], arch: int = ..., /
) -> tuple[int, int, tuple[NDArray[Any], NDArray[Any], NDArray[Any] | None]]: ...
def record_exception(exception: BaseException, /) -> None: ...
def fault_exception() -> BaseException | None: ...
def serve(listed: list[Any], /) -> int: ...
def instance_at(address: int, /) -> Any: ...
def move_array(array: NDArray[Any], address: int, base: NDArray[Any], /) -> None: ...

class Definition:
    target: Any
    stateful: bool
    takes_lists: bool
    infers_shape: bool
    infers_type: bool
    takes_training: bool
    trains_by_default: bool
    has_training_default: bool
    owns_training_name: bool
    largest_copied: int
    hears_of_records: bool

class Owner:
    @property
    def closed(self) -> bool: ...
    def close(self) -> None: ...
    def claim(self) -> None: ...
    def while_locked(self, function: Callable[[], Any], /) -> Any: ...
    def state_address(self) -> int: ...

class Adapter:
    alignment: int
    adopt: Any
    check_result: Any
    reads_all: Any
    wrote: Any
    is_lazy: Any
    is_tracked: Any
    is_tracking: Any
    is_casting: Any
    is_sparse: bool
    def use_exchange_table(self, plain_types: tuple[type, ...], /) -> None: ...

class Plan:
    registration: Registration
    attrs: bytes
    inputs: tuple[Spec, ...]
    outputs: tuple[Spec, ...]
    num_outputs: int
    mutated: bytes  # a flag for each input
    gpu: int | None
    launcher: Any
    phase: str
    is_sparse: bool
    alignment: int
    def run(
        self,
        state: Any,
        arrays: tuple[Any, ...],
        keep: int = ...,
        workspace: Callable[[int], int] = ...,
        /,
    ) -> Any: ...
    def run_backward(self, state: Any, /, *tensors: Any) -> Any: ...
    def dense_backward(self) -> Plan: ...
    def new_owner(self, any_shape: bool, /) -> Owner: ...
    def new_state(self, any_shape: bool, /) -> Any: ...
    def output_storage(self, output: int, /) -> int: ...

class LoadedOp:
    registration: Registration
    def __new__(
        cls,
        op: Registration,
        address: int,
        thread_safe: bool,
        zero_outputs: bool,
        alignment: int,
        any_dtype: bool,
        /,
    ) -> Self: ...
    def plan(self, attrs: bytes, inputs: tuple[Any, ...] | None, gpu: int = ..., /) -> Plan: ...

class Binding:
    _op: binding.LoadedOp
    _attrs: bytes
    _state: Any
    _creator: Plan
    _any_order: bool
    def __new__(
        cls,
        op: LoadedOp,
        attrs: bytes,
        state: Any = ...,
        creator: Plan | None = ...,
        adapter: Adapter | None = ...,
        observers: tuple[Callable[[], object] | tuple[dict[str, Any], str, object], ...] = ...,
        /,
    ) -> Self: ...
    def __call__(self, /, *inputs: Any, **keywords: Any) -> Any: ...
    def _run(self, keep: int, /, *inputs: Any, **keywords: Any) -> Any: ...

class Launcher:
    def __new__(
        cls,
        driver: tuple[int, ...],
        last_error: int,
        allocators: tuple[Callable[[], Any], ...],
        address_of: Callable[[Any], int],
        current_stream: Callable[[], int],
        find_stream: Callable[[int, int], Any],
        end: Callable[[Any, Any, Any], None],
        end_on_side_stream: Callable[[Any, Any, Any], None],
        busy: dict[Any, Any],
        /,
    ) -> Self: ...
    def stream(self, plan: Plan, /) -> StreamResources: ...

def xla_handler(open_site: Callable[[bytes], Any], /) -> tuple[Any, dict[str, Any]]: ...
def take_new_state_ids() -> list[int]: ...
def destroy_saved_state(state_id: int, /) -> int: ...
def inner_loop(ufunc: np.ufunc | None, index: int, /) -> tuple[int, int]: ...
def packet_archs() -> dict[str, bool]: ...

class Program:
    def __new__(
        cls,
        address: int,
        dtype: np.dtype[Any],
        sources: tuple[int, ...],
        gives_tuple: bool,
        full_groups: tuple[int, ...],
        /,
    ) -> Self: ...
    def run(self, scalars: tuple[Any, ...], arrays: tuple[NDArray[Any] | None, ...], /) -> Any: ...

class Kernel:
    def _kinds(self, /, *values: Any) -> tuple[Any, ...]: ...
    def _watches_hold(self, watches: tuple[tuple[Any, Any, Any], ...], /) -> bool: ...
    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any: ...

def own(address: int, destroy: int, /) -> Owner: ...
def share(value: object, code: int, /) -> int: ...
def use_vectorcall(cls: type, /) -> None: ...
def use_libtorch(
    adapter: Adapter, addresses: tuple[int, ...], impl_of: Any, transform_key: int, /
) -> tuple[Any, Any, Any, Any] | None: ...
def defer_reference_count(value: object, /) -> None: ...
def object_at(address: int, /) -> Any: ...
def bind_packed(
    function_class: type[Function],
    encode: Callable[[Any, int], Any],
    decode: Callable[[int, int, int, Any], Any],
    end_loan: Callable[[object], None],
    dl_types: bytes,
    /,
) -> None: ...

class Function:
    release_gil: bool
    def __new__(cls, target: Callable[..., Any] | int, foreign: bool = ..., /) -> Self: ...
    @property
    def address(self) -> int: ...
    def __call__(self, /, *arguments: Any) -> Any: ...

class Namespace: ...
