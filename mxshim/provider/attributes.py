"""An operator's attributes, as its Python signature declares them."""

import difflib
import inspect
import typing
from collections.abc import Callable, Collection, Iterable
from inspect import Parameter
from typing import Any

from mxshim.host import attrs
from mxshim.provider.convert import REFUSALS, converter
from mxshim.provider.spelling import faithful_text
from mxshim.signatures import read_signature, resolve

_MODE = (bool | None, converter(bool | None))


def annotation_of(function: Callable[..., Any], parameter: Parameter) -> Any:
    if parameter.annotation is Parameter.empty:
        return str if isinstance(parameter.default, str) else Any
    return resolve(parameter.annotation, function)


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

    def has(self, name: str) -> bool:
        return name in self._converters or self._others is not None

    def lacking(self, given: Collection[str]) -> list[str]:
        return [name for name in self._converters if name not in given]

    def spell(self, name: str, value: Any, room: int) -> str:
        """Return the text that `convert` will turn into `value` again."""
        entry = self._converters.get(name, self._others)
        return faithful_text(value, room, *entry) if entry else attrs.spell(value, room)

    def convert(
        self, texts: attrs.Attrs, takes_mode: bool
    ) -> tuple[dict[str, Any], dict[str, Any], bool | None]:
        """Return the attributes that were given, the same with the defaults, and `training`."""
        strings = texts.decode(errors="surrogateescape").split("\0")
        given, training = {}, None
        for index in range(1, len(strings), 2):
            name, text = strings[index - 1], strings[index]
            entry = self._converters.get(name, self._others)
            if takes_mode and name == "training":
                training = self._convert(name, text, _MODE)
                if not entry:
                    continue
            if not (name[:2] == name[-2:] == "__"):  # MXNet adds annotations of its own.
                given[name] = self._convert(name, text, entry)
        complete = {**self._defaults, **given}
        if not self._converters.keys() <= complete.keys():
            raise TypeError(f"{self._op_name} needs the attribute {self.lacking(complete)[0]!r}")
        return given, complete, training

    def _convert(self, name: str, text: str, entry: tuple[Any, Callable[[str], Any]] | None) -> Any:
        if entry is None:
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


def unshared(value: Any) -> Any:
    """Return a copy with containers of its own, for code that may change them."""
    if (kind := type(value)) is dict:
        return {key: unshared(item) for key, item in value.items()}
    return kind(map(unshared, value)) if kind in (list, tuple, set) else value


def taking_its_attributes(hook: Any) -> Callable[..., Any]:
    """Turn `hook`, or a constant, into `f(values, *args)`, passing only the attributes it names."""
    if not callable(hook):
        return lambda values, *args: hook
    parameters = read_signature(hook).parameters
    if any(each.kind is Parameter.VAR_KEYWORD for each in parameters.values()):
        return lambda values, *args: hook(*args, **values)
    positional = [name for name, each in parameters.items() if each.kind < Parameter.VAR_POSITIONAL]
    keyword = [name for name, each in parameters.items() if each.kind is Parameter.KEYWORD_ONLY]
    return lambda values, *args: hook(
        *args,
        **{key: values[key] for key in positional[len(args) :] + keyword if key in values},
    )
