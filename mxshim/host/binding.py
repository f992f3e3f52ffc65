"""An operator as one `load` gave it, and the Python that C calls on the way through a call."""

import sys
import warnings
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from mxshim import _fastcall
from mxshim._fastcall import Plan
from mxshim.abi import address_of
from mxshim.arrays import choose_adapter
from mxshim.arrays.adapter import ON_CPU
from mxshim.host import attrs, messages
from mxshim.host.sparse_outputs import blank_output
from mxshim.loader.registry import Registration
from mxshim.sparse import RowSparse
from mxshim.tensor import Spec, TensorSpec


class Origin(NamedTuple):
    """All that it takes to repeat a `load`. Pickles hold these fields, in this order."""

    path: str
    digest: str
    mxnet_version: int | None
    alignment: int
    zero_outputs: bool
    thread_safe: bool
    any_dtype: bool = False  # Format 1 lacks it.


class LoadedOp(_fastcall.LoadedOp):
    """An operator with the options that it was loaded under. Its bindings share its plans."""

    __slots__ = ("__weakref__", "name", "origin")
    name: str
    origin: Origin

    def __new__(cls, registration: Registration, origin: Origin) -> "LoadedOp":
        options = origin.thread_safe, origin.zero_outputs, origin.alignment, origin.any_dtype
        self = super().__new__(cls, registration, address_of(registration.native), *options)
        self.name, self.origin = registration.name, origin
        return self

    def pack(self, keywords: Mapping[str, Any], base: attrs.Attrs = b"") -> attrs.Attrs:
        return attrs.pack(self.name, self.registration.definition, keywords, base)

    def recording(self, given: attrs.Attrs, is_recorded: bool = True) -> attrs.Attrs:
        """Return attributes that settle `training`, for a framework that records calls itself."""
        definition = self.registration.definition
        if not (definition and definition.takes_training):
            return given
        is_said = attrs.unpack(given).get("training", "None") != "None"
        training = is_recorded or definition.trains_by_default
        return given if is_said else self.pack({"training": training}, given)

    def refuse_on_state(self, _: object, keywords: dict[str, Any]) -> NoReturn:
        name = min(keywords.keys() - {"out"}, key=lambda name: (name == "training", name))
        definition = self.registration.definition
        if name == "training" and definition and definition.takes_training:
            raise TypeError(f"{self.name}: training must be a bool, not {keywords[name]!r:.60}")
        raise TypeError(
            f"{self.name}: a state's attributes are fixed by create_state(), "
            f"so a call cannot take {name!r}"
        )

    def plan_for_specs(self, attrs: attrs.Attrs, specs: Iterable[Spec], gpu: int = ON_CPU) -> Plan:
        return self.plan(attrs, tuple(map(TensorSpec._make, specs)), gpu)

    @property
    def some_device(self) -> int:
        """A device that it has a kernel for. Inference gives the same outputs on every one."""
        return ON_CPU if "cpu" in self.registration.devices else 0


def require_dense(plan: Plan) -> Plan:
    if plan.is_sparse:
        raise messages.sparse_result_error(plan)
    return plan


def warn_if_states_leak(op: Registration) -> None:
    library = op.library
    if not op.stateful or library.destroys_states or library.warned_of_leak:
        return
    library.warned_of_leak = True
    frame: FrameType | None = sys._getframe()
    level = 1
    while frame and frame.f_globals.get("__name__", "").startswith("mxshim."):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{op.name}: {library.label} has ABI {library.native.abi}, which cannot destroy a state, "
        "so each one leaks; reuse one from create_state(), or rebuild the library for ABI 11",
        ResourceWarning,
        stacklevel=level,
    )


def _launcher(plan: Plan, adapter: Any) -> object:
    from mxshim.host.gpu import Launcher  # Importing mxshim imports nothing of CUDA's.

    return Launcher(plan, adapter)


_fastcall.set_hooks(
    choose_adapter=choose_adapter,
    spell=attrs.spell,
    merge=attrs.merge,
    refuse_attribute=attrs.refuse,
    explain=messages.explain,
    warn_of_leak=warn_if_states_leak,
    launcher=_launcher,
    row_sparse=RowSparse,
    blank_output=blank_output,
    shares_memory=np.shares_memory,
)
