"""The two forms of a Python operator: a StatefulOp subclass, and a plain function."""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from inspect import Parameter
from types import FunctionType
from typing import Any

from mxshim.errors import OpError
from mxshim.provider import snapshots
from mxshim.provider.attributes import Attributes, annotation_of, taking_its_attributes
from mxshim.provider.convert import converter
from mxshim.provider.definition import HOOKS, Definition, Settings
from mxshim.provider.stateful import StatefulOp
from mxshim.signatures import read_signature

INPUTS = Parameter("inputs", Parameter.VAR_POSITIONAL)


class ClassDefinition(Definition):
    has_backward = True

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
        parameters = list(read_signature(cls.__init__).parameters.values())[1:]
        hooks = {hook: getattr(cls, hook) for hook in HOOKS}
        training = read_signature(cls.forward).parameters.get("training")
        super().__init__(name, cls, Attributes(name, cls.__init__, parameters), hooks, training)
        self.stateful = self.takes_lists = True
        self.any_order = bool(cls.any_order)
        self.signature = signature_of([INPUTS], parameters, training)

    def save(self, instance: StatefulOp) -> Any:
        return snapshots.save(self.name, instance)

    def load(self, instance: StatefulOp, saved: Any) -> None:
        snapshots.load(instance, saved)


class FunctionDefinition(Definition):
    def __init__(self, name: str, function: Callable[..., Any], options: dict[str, Any]) -> None:
        by_name = read_signature(function).parameters
        parameters, training = list(by_name.values()), by_name.get("training")
        self.takes_lists = list(by_name)[:2] == ["inputs", "outputs"]
        if self.takes_lists:
            arrays, num_inputs = parameters[:2], 1
        else:
            arrays = list(itertools.takewhile(functools.partial(_is_input, function), parameters))
            num_inputs = len(arrays)
            variadic = arrays and arrays[-1].kind is Parameter.VAR_POSITIONAL
            if variadic and "num_inputs" not in options:
                raise TypeError(f"{name} takes *{arrays[-1].name}, so it needs num_inputs=")
        defaults = {hook: getattr(StatefulOp, hook) for hook in HOOKS}
        hooks = {**defaults, "num_inputs": num_inputs, **options}
        # Its hooks see `training` as an attribute. C gives the function itself the call's mode.
        others = [
            each.replace(annotation=bool | None, default=each.default in (True,))
            if each is training
            else each
            for each in parameters[len(arrays) :]
        ]
        super().__init__(name, function, Attributes(name, function, others), hooks, training)
        self.has_training_default = training is not None and training.default is not Parameter.empty
        self.has_backward = "backward" in options
        self.signature = signature_of([INPUTS] if self.takes_lists else arrays, others, training)
        self._backward = taking_its_attributes(options.get("backward"))

    def backward(self, settings: Settings, *arrays: Any) -> Any:
        if not self.has_backward:
            raise OpError(f"{self.name} is forward-only: register it with backward=")
        attrs = settings.attrs()
        if self.takes_training and settings.training is None:  # Its forward was recorded.
            attrs = {**attrs, "training": True}
        return self._backward(attrs, *arrays)


def define(name: str, target: Callable[..., Any], options: dict[str, Any]) -> Definition:
    definition = (
        ClassDefinition(name, target, options)
        if isinstance(target, type)
        else FunctionDefinition(name, target, options)
    )
    definition.source = [target, options]
    return definition


def signature_of(
    arrays: Sequence[Parameter], attributes: Sequence[Parameter], training: Parameter | None
) -> inspect.Signature:
    """Return that of a call of the Op: its inputs by position, and all else by keyword."""
    inputs = [
        each if each.kind is Parameter.VAR_POSITIONAL else each.replace(kind=each.POSITIONAL_ONLY)
        for each in arrays
    ]
    named = {
        each.name: each.replace(kind=each.KEYWORD_ONLY)
        for each in attributes
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }
    for name in ["training"] * (training is not None) + ["out", "attrs"]:
        named[name] = Parameter(name, Parameter.KEYWORD_ONLY, default=None)
    rest = [each for each in attributes if each.kind is each.VAR_KEYWORD]
    # An input has no name that a caller could use, so it gives way to a keyword.
    taken = {*named, *(each.name for each in rest)}
    inputs = [each.replace(name=f"_{each.name}") if each.name in taken else each for each in inputs]
    return inspect.Signature([*inputs, *named.values(), *(x for x in rest if x.name not in named)])


def _is_input(function: Callable[..., Any], parameter: Parameter) -> bool:
    """Inputs come first, have no default, and are not annotated as an attribute could be."""
    if parameter.kind in (Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD):
        return False
    if parameter.default is not Parameter.empty or parameter.name == "training":
        return False
    try:
        annotation = annotation_of(function, parameter)
        converter(annotation)
    except TypeError:
        return True
    return annotation is Any
