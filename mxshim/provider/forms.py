"""The two forms of a Python operator: a StatefulOp subclass, and a plain function."""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable
from inspect import Parameter
from types import FunctionType
from typing import Any

from mxshim.errors import OpError
from mxshim.provider.attributes import Attributes, annotation_of, taking_its_attributes
from mxshim.provider.convert import converter
from mxshim.provider.definition import HOOKS, Definition, Settings
from mxshim.provider.stateful import StatefulOp
from mxshim.tensor import Array


class ClassDefinition(Definition):
    stateful = has_backward = True

    def __init__(self, name: str, cls: type, options: dict[str, Any]) -> None:
        if not issubclass(cls, StatefulOp):
            raise TypeError(f"{cls.__name__} must be a subclass of mxshim.StatefulOp")
        if cls.forward is StatefulOp.forward:
            raise TypeError(f"{cls.__name__} must define forward(self, inputs, outputs)")
        if options:
            raise TypeError(f"{name}: define {min(options)} in the class, not in register()")
        for hook in HOOKS:
            if isinstance(inspect.getattr_static(cls, hook), property | FunctionType):
                raise TypeError(f"{name}: {hook} runs before any state exists; use @classmethod")
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]
        hooks = {hook: getattr(cls, hook) for hook in HOOKS}
        super().__init__(name, Attributes(name, cls.__init__, parameters), hooks)
        self._class: Callable[..., StatefulOp] = cls

    def _callables(self, given: dict[str, Any], settings: Settings) -> tuple[Any, Any, Any]:
        state = self._class(**given)
        return state.forward, state.backward, state.destroy


class FunctionDefinition(Definition):
    stateful = False

    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
        parameters = list(inspect.signature(function).parameters.values())
        self._takes_lists = [each.name for each in parameters[:2]] == ["inputs", "outputs"]
        if self._takes_lists:
            arrays, num_inputs = parameters[:2], 1
        else:
            arrays = list(itertools.takewhile(functools.partial(_is_input, function), parameters))
            num_inputs = len(arrays)
            variadic = arrays and arrays[-1].kind is Parameter.VAR_POSITIONAL
            if variadic and "num_inputs" not in options:
                raise TypeError(f"{name} takes *{arrays[-1].name}, so it needs num_inputs=")
        defaults = {hook: getattr(StatefulOp, hook) for hook in HOOKS}
        hooks = {**defaults, "num_inputs": num_inputs, **options}
        super().__init__(name, Attributes(name, function, parameters[len(arrays) :]), hooks)
        self.has_backward = "backward" in options
        self._forward = function
        self._backward = taking_its_attributes(options.get("backward"))

    def _callables(self, given: dict[str, Any], settings: Settings) -> tuple[Any, Any, Any]:
        def with_own_values(*arrays: Any) -> Any:
            return self._forward(*arrays, **copy.deepcopy(given))

        # All calls with these attributes share the methods, so each gets copies of mutable values.
        function: Callable[..., Any] = with_own_values
        if settings.reusable:
            function = functools.partial(self._forward, **given) if given else self._forward

        def forward(inputs: list[Array], outputs: list[Array]) -> Any:
            result = function(*inputs)
            if result is None and outputs:
                raise TypeError(
                    f"{self.name} returned None; return its result, or name its first two "
                    "parameters `inputs, outputs` and write into the outputs"
                )
            return result

        def backward(*lists: list[Array]) -> Any:
            if not self.has_backward:
                raise OpError(f"{self.name} is forward-only: register it with backward=")
            attrs = settings.complete
            if not settings.reusable:
                attrs = {**attrs, **copy.deepcopy(given)}
            if self._takes_lists:
                return self._backward(attrs, *lists)
            result = self._backward(attrs, *lists[0], *lists[1], *lists[2])
            if result is None:
                raise TypeError(f"{self.name}: its backward returned None, not the gradients")
            return result

        return function if self._takes_lists else forward, backward, lambda: None


def define(name: str, target: Callable[..., Any], options: dict[str, Any]) -> Definition:
    definition = (
        ClassDefinition(name, target, options)
        if isinstance(target, type)
        else FunctionDefinition(name, target, options)
    )
    definition.source = [target, options]
    return definition


def _is_input(function: Callable[..., Any], parameter: Parameter) -> bool:
    """Inputs come first, have no default, and are not annotated as an attribute could be."""
    if parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
        return False
    if parameter.default is not Parameter.empty:
        return False
    try:
        annotation = annotation_of(function, parameter)
        converter(annotation)
    except TypeError:
        return True
    return annotation is Any
