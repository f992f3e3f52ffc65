"""Tracing a function into a list of steps, without duplicate or unused ones."""

from collections.abc import Callable
from typing import Any, NamedTuple

from mxshim.packet.tracing import Packet, as_packet

MAX_STEPS = 10_000


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...]  # earlier steps
    value: str = ""  # a constant, in hexadecimal so that -0.0 is not 0.0


class Graph(NamedTuple):
    steps: list[Step]  # the arguments come first
    results: list[int]
    gives_tuple: bool
    assigned: list[int]  # the arguments that the function used += or the like on


def trace(function: Callable[..., Any], positional: int, keywords: tuple[str, ...]) -> Graph:
    arguments = [Packet("argument") for _ in range(positional + len(keywords))]
    named = dict(zip(keywords, arguments[positional:], strict=True))
    returned = function(*arguments[:positional], **named)
    gives_tuple = isinstance(returned, tuple | list)
    results = [as_packet(each) for each in (returned if gives_tuple else [returned])]
    if any(each._is_mask for each in results):
        raise TypeError("a kernel gives floats, not booleans: return np.where(condition, 1, 0)")

    steps = [Step("argument", ())] * len(arguments)
    numbers = {id(packet): index for index, packet in enumerate(arguments)}
    seen: dict[Step, int] = {}
    for packet in _reachable(results, arguments):
        if id(packet) in numbers:
            continue
        if packet._op == "argument":
            raise TypeError("a Packet from another call was kept: pass the array as an argument")
        operands = tuple(numbers[id(each)] for each in packet._operands)
        step = Step(packet._op, operands, float(packet._value).hex())
        numbers[id(packet)] = seen.setdefault(step, len(steps))
        if numbers[id(packet)] == len(steps):
            steps.append(step)
    assigned = [index for index, packet in enumerate(arguments) if packet._assigned]
    return Graph(steps, [numbers[id(each)] for each in results], gives_tuple, assigned)


def _reachable(results: list[Packet], arguments: list[Packet]) -> list[Packet]:
    """Return the arguments and whatever `results` need, in the order that Python made them."""
    found: dict[int, Packet] = {}
    pending = results + arguments
    while pending:
        packet = pending.pop()
        if id(packet) not in found:
            found[id(packet)] = packet
            pending += packet._operands
        if len(found) + len(results) > MAX_STEPS:
            raise ValueError(f"a kernel can have up to {MAX_STEPS} operations: split it in two")
    return sorted(found.values(), key=lambda packet: packet._order)
