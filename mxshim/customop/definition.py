"""A CustomOpProp as a definition of the provider's."""

import copy
from collections.abc import Callable
from inspect import Parameter
from types import FunctionType, ModuleType
from typing import Any

from mxshim._fastcall import instance_at
from mxshim.customop.bases import CustomOpProp
from mxshim.customop.context import Context
from mxshim.customop.description import Description
from mxshim.customop.ndarray import NDArray
from mxshim.customop.protocol import Driver
from mxshim.host.attrs import Attrs, spell
from mxshim.provider.attributes import Attributes
from mxshim.provider.definition import HOOKS, Definition, Settings
from mxshim.provider.forms import INPUTS, signature_of
from mxshim.signatures import read_signature

_HOOKS = {
    **dict.fromkeys(HOOKS),  # `settings` gives the arity.
    "infer_shape": lambda shapes, description: description.shapes(shapes),
    "infer_type": lambda dtypes, description: description.dtypes(dtypes),
}
_FOR_MXNET = ("name", "op_type")  # They never reached the Prop.
_SET_AT_CREATION = (FunctionType, ModuleType, type, CustomOpProp)
# A saved state holds each of these as a dict with one key, whose value is its arguments.
_TAGGED: dict[Any, Any] = {"__NDArray__": NDArray, "__Context__": Context}


class PropDefinition(Definition):
    has_backward = True

    def __init__(self, name: str, prop: type[CustomOpProp], refresh: Callable[[], None]) -> None:
        own = dict(list(read_signature(prop.__init__).parameters.items())[1:])
        ignored = {key: Parameter(key, Parameter.KEYWORD_ONLY, default="") for key in _FOR_MXNET}
        as_text = [
            each.replace(annotation=str, default=each.empty if each.default is each.empty else "")
            for each in {**own, **ignored}.values()
        ]
        training = read_signature(Driver.forward).parameters["training"]
        super().__init__(name, Driver, Attributes(name, prop, as_text), _HOOKS, training)
        self.stateful = self.takes_lists = self.hears_of_records = True
        self.prop, self.source, self._refresh = prop, [prop, {}], refresh
        self.signature = signature_of([INPUTS], list(own.values()), training)
        self._withheld = {*_FOR_MXNET, *({"training"} - own.keys())}

    def settings(self, texts: Attrs) -> Settings:
        attrs, _, training = self.attributes.convert(texts, True)
        attrs = {key: text for key, text in attrs.items() if key not in self._withheld}
        found = Description(self.name, self.prop, attrs, self._refresh)
        mutated = bytes(index >= found.num_arguments for index in range(len(found.names)))
        given = {"description": found}
        return Settings(given, found.num_outputs, mutated, training, True, given)

    def spell(self, name: str, value: Any, room: int) -> str:
        return spell(value, room)  # A Prop reads MXNet's text for itself, even that of None.

    def created(self, driver: Driver, any_shape: bool) -> None:
        driver.any_shape, driver.at_creation = any_shape, {}

    def recorded(self, state: Any, kept: list[Any], by_vjp: bool, inputs: Any) -> bool:
        """C calls this after a recorded forward, with its inputs if they are the user's own.

        Return whether the backward drops the incoming gradient.
        """
        owner = state[0] if type(state) is tuple else state
        driver = owner.while_locked(lambda: instance_at(owner.state_address()))
        driver.as_mxnet, driver.callers_aux = by_vjp, None
        if driver.aux and inputs:
            start, end = driver.description.num_arguments, len(inputs)
            driver.callers_aux = inputs[start:]
            # The backward reads those as they are by then, so a later forward may change them.
            kept[start:end] = [each.asnumpy() for each in driver.aux]
        return bool(driver.description.drops_gradient)

    def save(self, driver: Driver) -> Any:
        if driver.specs is None:
            return None
        first = driver.at_creation or {}
        found = {
            name: value
            for name, value in vars(driver.operator).items()
            if not (isinstance(value, _SET_AT_CREATION) and value is first.get(name))
        }
        return driver.specs, driver.any_shape, _plain(found)

    def load(self, driver: Driver, saved: Any) -> None:
        if saved:
            specs, driver.any_shape, found = saved
            driver.create(specs)
            vars(driver.operator).update(_restored(found))


def _plain(value: Any) -> Any:
    if type(value) is dict:
        return {key: _plain(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_plain, value))
    if type(value) is Context:
        return {"__Context__": (value.device_type, value.device_id)}
    return {"__NDArray__": (value.asnumpy(),)} if type(value) is NDArray else copy.deepcopy(value)


def _restored(value: Any) -> Any:
    if type(value) is dict:
        for tag in value.keys() & _TAGGED.keys():
            return _TAGGED[tag](*value[tag])
        return {key: _restored(item) for key, item in value.items()}
    return type(value)(map(_restored, value)) if type(value) in (list, tuple) else value
