"""Refusing the tests that a Packet answers wrongly, since `type` and `is` cannot be overloaded."""

import contextlib
import numbers
import sys
from collections import ChainMap
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import numpy as np

from mxshim.packet.bytecode import tests_of_names
from mxshim.packet.tracing import Packet

_PASSABLE = (np.ndarray, numbers.Real, np.bool_)


@contextlib.contextmanager
def refusing_blind_tests(arguments: Sequence[Packet]) -> Iterator[None]:
    """Look at the variables of each line that has such a test, just before it runs."""
    problems: list[str] = []

    def look(frame: FrameType, event: str, _: Any) -> Any:
        is_ours = frame.f_globals.get("__name__", "").startswith(("mxshim.", "numpy."))
        if is_ours or not (tests := tests_of_names(frame.f_code)):
            return None
        for names in tests.get(frame.f_lineno, ()) if event == "line" else ():
            variables = ChainMap(dict(frame.f_locals), frame.f_globals)
            if problem := _problem(names, variables, arguments):
                problems.append(problem)
        return look

    previous = sys.gettrace()
    sys.settrace(look)
    try:
        yield
    finally:  # The wrong branch may itself have raised.
        sys.settrace(previous)
        if problems:
            raise TypeError(problems[0])


def _problem(names: Sequence[str], variables: Any, arguments: Sequence[Packet]) -> str | None:
    if len(names) == 1:
        if "type" in variables or type(variables.get(names[0])) is not Packet:
            return None
        return (
            f"type({names[0]}) is always Packet inside a kernel: write isinstance({names[0]}, ...)"
        )
    for traced, plain in (names, names[::-1]):
        value, other = variables.get(traced), variables.get(plain)
        is_passable = type(other) not in (Packet, bool) and isinstance(other, _PASSABLE)
        if is_passable and any(value is each for each in arguments):
            return f"`{traced} is {plain}` is never true inside a kernel: pass both as arguments"
    return None
