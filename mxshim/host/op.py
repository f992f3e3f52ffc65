"""An operator, as users call it."""

import inspect
from typing import Any

import numpy as np

from mxshim import _fastcall
from mxshim.host.attrs import Attrs, unpack
from mxshim.host.binding import LoadedOp
from mxshim.host.pullback import Pullback, record
from mxshim.host.state import State
from mxshim.tensor import TensorSpec


class Op(_fastcall.Binding):
    """An operator: call it as `op(*inputs, out=None, attrs=None, **attributes)`.

    One output comes back as an array, and several as a tuple. `out=` takes the same form.
    `attrs=` carries attributes whose names clash with these keywords or with Python's.
    """

    __slots__ = ("__dict__", "__weakref__")

    def __new__(cls, op: LoadedOp) -> "Op":
        self = super().__new__(cls, op, b"")
        if definition := op.registration.definition:  # These are for help() and inspect.
            vars(self)["__signature__"] = definition.signature
            own = inspect.cleandoc(definition.target.__doc__ or "")
            self.__doc__ = f"{op.name}{definition.signature}\n\n{own}".rstrip()
        _fastcall.defer_reference_count(self)
        return self

    @property
    def name(self) -> str:
        return self._op.name

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that it has a kernel for, such as `("cpu", "gpu")`."""
        return tuple(sorted(self._op.registration.devices))

    @property
    def is_stateful(self) -> bool:
        return self._op.registration.stateful

    @property
    def has_backward(self) -> bool | None:
        """None for a stateful operator: the ABI tells only when its backward is called."""
        return None if self.is_stateful else bool(self._op.registration.backward_devices)

    @property
    def infers_storage(self) -> bool:
        """Whether it was written with sparse tensors in mind."""
        return bool(self._op.registration.native.infer_storage)

    @property
    def is_subgraph(self) -> bool:
        return bool(self._op.registration.native.is_subgraph)

    def infer(self, /, *inputs: Any, **attributes: Any) -> tuple[TensorSpec, ...]:
        """Return the outputs' specs for inputs given as arrays or TensorSpecs. No kernel runs."""
        plan = self._op.plan(self._pack("infer", attributes), inputs, self._op.some_device)
        return tuple(map(TensorSpec._make, plan.outputs))

    def vjp(self, /, *inputs: Any, **attributes: Any) -> tuple[Any, Pullback]:
        """Return the result, and a pullback that maps its gradients to those of the inputs."""
        if "out" in attributes:
            self._pack("vjp", attributes)  # This raises the error for out=.
        return record(self, inputs, attributes)

    def create_state(
        self, /, *inputs: Any, any_shape: bool = False, any_order: bool = False, **attributes: Any
    ) -> State:
        """Create a state for inputs like these, given as arrays or TensorSpecs.

        The state refuses other shapes unless `any_shape` is true, as it may have sized its buffers
        by these. A creator that is never shown the inputs (ABI 7, and Python operators) needs
        none, and its state takes any. The state lives on the inputs' device.

        A backward is refused once the state has run a later forward, unless `any_order` is true.
        """
        op, attrs = self._op, self._pack("create_state", attributes)
        sees_inputs = op.registration.library.native.creator_sees_inputs
        if inputs and not sees_inputs:
            self._refuse_attributes_among(inputs, attrs)
        creator = op.plan(attrs, inputs if (inputs or sees_inputs) and self.is_stateful else None)
        return State(self, attrs, creator, bool(any_shape), bool(any_order))

    def __repr__(self) -> str:
        traits = {
            "stateful": self.is_stateful,
            "backward": self.has_backward,
            "sparse": self.infers_storage,
            "subgraph": self.is_subgraph,
        }
        words = [*self.devices, *(trait for trait, present in traits.items() if present)]
        return (
            f"<mxshim.Op {self.name} of {self._op.registration.library.label}: {', '.join(words)}>"
        )

    def _refuse_attributes_among(self, inputs: tuple[Any, ...], attrs: Attrs) -> None:
        """Its creator would never see these, so one that was meant for it would be lost."""
        definition = self._op.registration.definition
        lacking = definition.attributes.lacking(unpack(attrs)) if definition else []
        suspects = (int, float, str, np.generic, *([list, tuple] if lacking else []))
        for value in inputs:
            if isinstance(value, suspects) and not isinstance(value, TensorSpec):
                example = f", as in create_state({lacking[0]}={value!r:.40})" if lacking else ""
                raise TypeError(
                    f"{self.name}: create_state() takes attributes by keyword{example}; it needs "
                    "no inputs, and any that it is given must be arrays"
                )

    def _pack(self, method: str, attributes: dict[str, Any]) -> Attrs:
        if "out" in attributes:
            raise TypeError(f"{self.name}.{method}() takes no out=; attrs= can carry that name")
        return self._op.pack(attributes)
