"""Reading the parameters of a user's code, whose annotations may name what is not there.

An import under `TYPE_CHECKING` leaves such names, so no annotation is resolved until it is needed.
"""

import functools
import inspect
import sys
import types
import typing
from collections.abc import Callable
from typing import Any


def read_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Like `inspect.signature`, which from Python 3.14 evaluates every annotation."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        return inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def resolve(annotation: Any, function: Callable[..., Any]) -> Any:
    """Return the type that one of `function`'s annotations means, or raise TypeError."""
    holder = types.SimpleNamespace(__annotations__={"it": annotation})
    try:
        return typing.get_type_hints(holder, _globals_of(function))["it"]
    except (NameError, AttributeError, ImportError) as error:  # The last is a lazy import's.
        raise TypeError(f"its annotation cannot be resolved: {error}") from None


def _globals_of(function: Callable[..., Any]) -> dict[str, Any]:
    function = inspect.unwrap(function)
    if isinstance(function, functools.partial):
        return _globals_of(function.func)
    if not hasattr(function, "__globals__"):  # It is an instance of a callable class.
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__globals__", {})
