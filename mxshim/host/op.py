"""An operator, as users call it."""

from collections.abc import Sequence
from typing import Any

from mxshim import _fastcall
from mxshim.host import routes
from mxshim.host.attrs import Attrs, pack
from mxshim.host.operands import gather
from mxshim.host.planner import Planner
from mxshim.host.pullback import Pullback, record
from mxshim.host.state import State
from mxshim.loader.registry import Registration
from mxshim.tensor import TensorSpec


class Op(_fastcall.Dispatcher):
    """An operator: call it as `op(*inputs, out=None, attrs=None, **attributes)`.

    One output comes back as an array, and several as a tuple. `out=` takes the same form.
    `attrs=` carries attributes whose names clash with these keywords or with Python's.
    """

    __slots__ = ("__weakref__", "_planner")
    _planner: Planner

    def __new__(cls, planner: Planner) -> "Op":
        self = super().__new__(cls, planner.cache, 0, None)
        self._planner = planner
        planner.library.live_ops.add(self)
        return self

    @property
    def name(self) -> str:
        return self._planner.name

    @property
    def devices(self) -> tuple[str, ...]:
        """The devices that it has a kernel for, such as `("cpu", "gpu")`."""
        return tuple(sorted(self._planner.kernels))

    @property
    def is_stateful(self) -> bool:
        return self._planner.stateful

    @property
    def has_backward(self) -> bool | None:
        """None for a stateful operator: the ABI tells only when its backward is called."""
        return None if self.is_stateful else bool(self._planner.registration.backward)

    @property
    def infers_storage(self) -> bool:
        """Whether it was written with sparse tensors in mind."""
        return self._planner.infers_storage

    @property
    def is_subgraph(self) -> bool:
        return bool(self._planner.registration.functions.is_subgraph)

    def infer(self, /, *inputs: Any, **attributes: Any) -> tuple[TensorSpec, ...]:
        """Return the outputs' specs for inputs given as arrays or TensorSpecs. No kernel runs."""
        attrs = self._attrs("infer", attributes)
        _, specs, _, _, storage = gather(self.name, inputs, specs_will_do=True)
        return tuple(map(TensorSpec._make, self._planner.infer(attrs, specs, storage)))

    def vjp(self, /, *inputs: Any, **attributes: Any) -> tuple[Any, Pullback]:
        """Return the result, and a pullback that maps its gradients to those of the inputs."""
        planner = self._planner
        key = _fastcall.signature(planner.serial, *inputs, **attributes)
        tensors: Sequence[Any] = inputs
        if (route := planner.cache.get(key)) is None:
            route, tensors = routes.forward(planner, self._attrs("vjp", attributes), inputs)
            planner.warn_if_states_leak()
            if key is not None:
                planner.remember(key, route, route.plan.attrs, len(inputs))
        return record(planner, route, route.create_state() if planner.stateful else None, tensors)

    def create_state(self, /, *inputs: Any, any_shape: bool = False, **attributes: Any) -> State:
        """Create a state for inputs like these, given as arrays or TensorSpecs.

        The state refuses other shapes unless `any_shape` is true, as it may have sized its buffers
        by these. A creator that is never shown the inputs (ABI 7, and Python operators) needs
        none, and its state takes any. The state lives on the inputs' device.
        """
        planner, attrs = self._planner, self._attrs("create_state", attributes)
        _, specs, kind, gpu, storage = gather(planner.name, inputs, specs_will_do=True)
        creator = planner.creator(attrs, specs, gpu, storage)
        planner.warn_if_states_leak()
        owner: Any
        if gpu is None:
            owner = creator.create_state()
        else:
            owner = routes.for_plan(planner, creator, kind).create_state()
            owner.lasting = True
        return State(planner, creator, bool(any_shape), owner)

    def __repr__(self) -> str:
        traits = {
            "stateful": self.is_stateful,
            "backward": self.has_backward,
            "sparse": self.infers_storage,
            "subgraph": self.is_subgraph,
        }
        words = [*self.devices, *(trait for trait, present in traits.items() if present)]
        return f"<mxshim.Op {self.name} of {self._planner.library.label}: {', '.join(words)}>"

    def _redefine(self, registration: Registration) -> None:
        """Send new calls to `registration`. States and pullbacks keep the planner they have."""
        self._planner = Planner(self._planner.library, self._planner.host, registration)
        self._use_plans(self._planner.cache)

    def _attrs(self, method: str, attributes: dict[str, Any]) -> Attrs:
        if "out" in attributes:
            raise TypeError(f"{self.name}.{method}() takes no out=; attrs= can carry that name")
        return pack(self._planner.name, attributes)

    def _miss(self, inputs: tuple[Any, ...], keywords: dict[str, Any], key: bytes | None) -> Any:
        planner = self._planner
        out = keywords.pop("out", None)
        route, tensors = routes.forward(planner, pack(planner.name, keywords), inputs, out)
        planner.warn_if_states_leak()
        return routes.call(planner, key, route, None, tensors)
