"""All that mxshim uses of PyTorch's private names, as none of them has a public equivalent.

Each is looked up when it is first imported from here, so plain calls never load the compiler.
"""

import ctypes
import pkgutil
import sys
from typing import Any

_PATHS = {
    # Tensors.
    "has_python_dispatch": "torch:Tensor._python_dispatch.__get__",
    "is_zero_tensor": "torch:Tensor._is_zerotensor",
    "_version_of": "torch:Tensor._version.__get__",
    # What C needs to call libtorch.
    "impl_of": "torch:Tensor._cdata.__get__",
    "transform_key": "torch._C:DispatchKey.FuncTorchDynamicLayerFrontMode.value",
    # CUDA, where the public ones take microseconds. Only CUDA builds have the first two.
    "current_device": "torch._C:_cuda_getDevice",
    "current_stream": "torch._C:_cuda_getCurrentRawStream",
    "empty_on_gpu": "torch._C:_dynamo.guards._empty_strided_cuda",
    # What is watching this thread's calls. C asks on every call, so Python wrappers will not do.
    "in_autocast": "torch._C:_is_any_autocast_enabled",
    "in_jit_trace": "torch._C:_is_tracing",
    "in_transform": "torch._C:_are_functorch_transforms_active",
    "count_modes": "torch._C:_len_torch_dispatch_stack",
    # Autograd.
    "below_autograd": "torch._C:_AutoDispatchBelowAutograd",
    "in_backward": "torch._C:_current_autograd_node",  # It gives that node, or None.
    "backward_number": "torch._C:_current_graph_task_id",
    "retains_graph": "torch._C:_autograd._get_current_graph_task_keep_graph",
    "_node_number": "torch.autograd.graph:Node._sequence_nr",
    "_compiled_repeater": "torch._prims.rng_prims:__name__",
    # Dynamo's guards.
    "at_trace_time": "torch._dynamo.comptime:comptime",
    "_tracker_of": (
        "torch._dynamo.comptime:ComptimeVar._i_will_not_complain_if_bc_breaks_VariableTracker"
    ),
    "_install_guard": "torch._dynamo.guards:install_guard",
    "_guard_manager": "torch._dynamo.guards:GuardBuilder.get_guard_manager",
    "_value_at": "torch._dynamo.output_graph:OutputGraph.resolve_source_value",
    "_translator": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
}
# C calls these functions if it finds them all, and otherwise their Python bindings.
_LIBTORCH_SYMBOLS = (
    # This has one of two names. The older one takes no `read_only`, and ignores C's.
    "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensorb "
    "_ZN2at17toDLPackNonOwningERKNS_6TensorEP8DLTensor",
    "_ZN5torch8autograd4impl12bump_versionERKN2at6TensorE",
    "_ZN2at6native12is_inferenceERKNS_6TensorE",
    "_ZN2at6native6is_negERKNS_6TensorE",
    "_ZNK3c1010TensorImpl13requires_gradEv",
    "_ZN5torch3jit6tracer15getTracingStateEv",
    "_ZN3c104impl28tls_is_dispatch_key_includedENS_11DispatchKeyE",
)
# These two variables change, so they are read from their modules' dicts on each call.
DUAL_LEVEL, IS_PROFILING = "_current_level", "_is_profiler_enabled"
_VARIABLES = {
    "forward_ad_variables": ("torch.autograd.forward_ad", DUAL_LEVEL),
    "profiler_variables": ("torch.autograd.profiler", IS_PROFILING),
}


def __getattr__(name: str) -> Any:
    if name in _VARIABLES:
        module, variable = _VARIABLES[name]
        _find(f"{module}:{variable}")
        return vars(sys.modules[module])
    if name not in _PATHS:
        raise AttributeError(name)
    return _find(_PATHS[name])


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        version = sys.modules["torch"].__version__
        raise ImportError(
            f"mxshim needs {path.replace(':', '.')}, which PyTorch {version} lacks; "
            "it is tested with PyTorch 2.13 and 2.16"
        ) from None


def require_helpers() -> None:
    """Raise now for any name that the functions below would lack later."""
    for name, path in _PATHS.items():
        if name.startswith("_"):
            _find(path)


def libtorch_functions() -> tuple[int, ...]:
    """Return their addresses, or nothing if any is missing."""
    library = ctypes.CDLL(_find("torch._C:__file__"))
    found = [
        next((library[name] for name in names.split() if hasattr(library, name)), None)
        for names in _LIBTORCH_SYMBOLS
    ]
    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in found if each)
    return addresses if len(addresses) == len(found) else ()


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def compiled_repeater() -> str:
    """Return the module that runs a forward again for a compiled checkpoint."""
    return str(__getattr__("_compiled_repeater"))


def was_written(fake: Any) -> bool:
    return bool(__getattr__("_version_of")(fake))


def guard_exactly(variable: Any) -> tuple[Any, ...]:
    """Make Dynamo's graph depend on every bit of one of `at_trace_time`'s variables.

    Return its value in a tuple, which is empty if the traced code itself worked that out.
    """
    if (source := __getattr__("_tracker_of")(variable).source) is None:
        return ()
    value = __getattr__("_value_at")(__getattr__("_translator")().output, source)

    def exactly(value: Any) -> object:
        return value.tobytes() if hasattr(value, "tobytes") else repr(value)

    def add(builder: Any, guard: Any) -> None:
        manager = __getattr__("_guard_manager")(builder, guard)
        reason = [f"{guard.name} is exactly {shown}"]
        manager.add_lambda_guard(lambda new: exactly(new) == expected, reason, None)

    expected, shown = exactly(value), repr(value)
    __getattr__("_install_guard")(source.make_guard(add))
    return (value,)
