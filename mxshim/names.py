"""Things by name, with a helpful error for a name that is not there."""

import difflib
from collections.abc import Mapping
from typing import NoReturn, TypeVar

_Value = TypeVar("_Value")


class Named(dict[str, _Value]):
    def __init__(self, holder: str, kind: str, items: Mapping[str, _Value]) -> None:
        super().__init__(items)
        self._holder = holder
        self._kind = kind

    def abridged(self, most: int = 8) -> str:
        names = ", ".join(sorted(self)[:most]) or f"no {self._kind}s"
        return names if len(self) <= most else f"{names} and {len(self) - most} more"

    def explain_missing(self, name: str) -> str:
        message = f"{self._holder} has no {self._kind} {name!r}"
        if similar := difflib.get_close_matches(name, self):
            return f"{message}; did you mean {' or '.join(map(repr, similar))}?"
        return f"{message}; it has {self.abridged()}"

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(self.explain_missing(str(name)))
