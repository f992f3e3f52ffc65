"""A live state of a stateful operator."""

from typing import Any, NoReturn

from mxshim import _fastcall
from mxshim.host.pullback import Pullback, record
from mxshim.tensor import describe


class State(_fastcall.Binding):
    """A state from `Op.create_state`: call it as `state(*inputs, out=None)`.

    It is destroyed once: by `close()`, at the end of a `with` block, when it and its pullbacks
    are gone, or at exit. Calls on it never overlap.
    """

    __slots__ = ("__weakref__",)

    @property
    def closed(self) -> bool:
        return bool(self._state.closed)

    def close(self) -> None:
        """Refuse new calls, wait for one in flight, and destroy the state. Safe to repeat."""
        self._state.close()

    def vjp(self, /, *inputs: Any) -> tuple[Any, Pullback]:
        """Return the result and its pullback, whose backward runs on this state."""
        return record(self, inputs, {})

    def __enter__(self) -> "State":
        return self

    def __exit__(self, *exception: object) -> None:
        self._state.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"a state of {self._op.name} lives in C, and cannot be copied or pickled")

    def __repr__(self) -> str:
        inputs, status = describe(self._creator.inputs), "closed" if self.closed else "open"
        return f"<mxshim.State of {self._op.name}({inputs}), {status}>"

    def _detour(self, inputs: tuple[Any, ...], keywords: dict[str, Any], _: bool) -> NoReturn:
        raise TypeError(
            f"{self._op.name}: a state's attributes are fixed by create_state(), "
            f"so a call cannot take {min(keywords.keys() - {'out'})!r}"
        )
