"""An operator's attributes, as its Python signature declares them."""

import difflib
import inspect
import types
import typing
from collections.abc import Callable, Iterable
from inspect import Parameter
from typing import Any

from mxshim.provider.convert import REFUSALS, converter


def annotation_of(function: Callable[..., Any], parameter: Parameter) -> Any:
    """Resolve only this annotation, as the others may name what only a type checker imports."""
    if parameter.annotation is Parameter.empty:
        return str if isinstance(parameter.default, str) else Any
    holder = types.SimpleNamespace(__annotations__={"it": parameter.annotation})
    try:
        namespace = getattr(inspect.unwrap(function), "__globals__", {})
        return typing.get_type_hints(holder, namespace)["it"]
    except NameError as error:
        raise TypeError(f"its annotation cannot be resolved: {error}") from None


class Attributes:
    """Converts the texts that cross the C boundary into keyword arguments."""

    def __init__(
        self, op_name: str, function: Callable[..., Any], parameters: Iterable[Parameter]
    ) -> None:
        self._op_name = op_name
        self._converters: dict[str, tuple[Any, Callable[[str], Any]]] = {}
        self._others: tuple[Any, Callable[[str], Any]] | None = None
        self._defaults: dict[str, Any] = {}
        for parameter in parameters:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                continue
            try:
                if parameter.kind is Parameter.POSITIONAL_ONLY:
                    raise TypeError("it must be possible to pass it by keyword")
                annotation = annotation_of(function, parameter)
                if parameter.default is None:
                    annotation = typing.Optional[annotation]  # noqa: UP045
                entry = (annotation, converter(annotation))
            except TypeError as error:
                raise TypeError(f"{op_name}: attribute {parameter.name!r}: {error}") from None
            if parameter.kind is Parameter.VAR_KEYWORD:
                self._others = entry
            else:
                self._converters[parameter.name] = entry
                if parameter.default is not Parameter.empty:
                    self._defaults[parameter.name] = parameter.default

    def convert(self, texts: tuple[bytes, ...]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the attributes that were given, and the same with the defaults filled in."""
        strings = [text.decode(errors="surrogateescape") for text in texts]
        given = {
            name: self._convert(name, text)
            for name, text in zip(strings[::2], strings[1::2], strict=True)
            if not (name.startswith("__") and name.endswith("__"))  # MXNet's own annotations
        }
        complete = {**self._defaults, **given}
        if missing := [name for name in self._converters if name not in complete]:
            raise TypeError(f"{self._op_name} needs the attribute {missing[0]!r}")
        return given, complete

    def _convert(self, name: str, text: str) -> Any:
        if (entry := self._converters.get(name, self._others)) is None:
            similar = difflib.get_close_matches(name, self._converters, n=1)
            known = f"it has {', '.join(self._converters) or 'none'}"
            hint = f"did you mean {similar[0]!r}?" if similar else known
            raise TypeError(f"{self._op_name} has no attribute {name!r}; {hint}")
        annotation, convert = entry
        try:
            return convert(text)
        except REFUSALS as error:
            raise ValueError(
                f"{self._op_name}: attribute {name}={text:.60} is not a valid "
                f"{inspect.formatannotation(annotation)}: {error!s:.200}"
            ) from None


def taking_its_attributes(hook: Any) -> Callable[..., Any]:
    """Turn `hook`, or a constant, into `f(attrs, *args)`, passing only the attributes it names."""
    if not callable(hook):
        return lambda attrs, *args: hook
    parameters = inspect.signature(hook).parameters
    if any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values()):
        return lambda attrs, *args: hook(*args, **attrs)
    positional = [name for name, each in parameters.items() if each.kind < Parameter.VAR_POSITIONAL]
    keyword = [name for name, each in parameters.items() if each.kind is Parameter.KEYWORD_ONLY]
    return lambda attrs, *args: hook(
        *args, **{name: attrs[name] for name in positional[len(args) :] + keyword if name in attrs}
    )
