"""Tracing a function, and then making of that a list of steps without duplicate or unused ones."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from mxshim.packet.branches import refusing_blind_tests
from mxshim.packet.tracing import Packet, argument, as_packet, is_several, tracing
from mxshim.packet.watches import UNWATCHABLE, Watch, find_reach

MAX_STEPS = 10_000
_WRITES = ("update", "out")


class Step(NamedTuple):
    op: str
    operands: tuple[int, ...]  # earlier steps
    value: str = ""  # a constant, in hexadecimal so that -0.0 is not 0.0


class Graph(NamedTuple):
    steps: list[Step]  # the arguments come first
    results: list[int]
    gives_tuple: bool
    # For each write, the array arguments that shape its target, and those that shape its value.
    writes: frozenset[tuple[frozenset[int], frozenset[int]]]


class Trace(NamedTuple):
    """One run of a function. It serves any dtype, and any kinds of argument unless it saw them."""

    arguments: list[Packet]
    packets: list[Packet]  # all that can matter to the results, in the order that Python made them
    results: list[Packet]
    gives_tuple: bool
    watches: tuple[Watch, ...]
    saw_kinds: bool


class Kind(NamedTuple):
    """What `is` and `isinstance` can tell about an argument."""

    cls: type
    has_axes: bool
    truth: bool | None  # of True and False
    first: int  # the position of the first argument that is the same object


class Argument(NamedTuple):
    traced: int  # its place among the trace's arguments
    is_array: bool
    has_axes: bool


@dataclass
class _Object:
    """What NumPy would have in a Packet's place. A write to an array reaches all of its names."""

    step: int
    is_array: bool
    has_axes: bool
    shaped_by: frozenset[int]  # the array arguments that broadcast to its shape
    is_argument: bool = False


def trace(function: Callable[..., Any], kinds: Sequence[Kind], keywords: tuple[str, ...]) -> Trace:
    """Run `function` on a Packet for each of `kinds`, of which the last are passed by keyword."""
    before = find_reach(function)
    traced = _run(function, kinds, keywords, before.tests_identity)
    after = before if before is UNWATCHABLE else find_reach(function)
    if after.tests_identity and not before.tests_identity:  # The run imported more code.
        traced = _run(function, kinds, keywords, True)
    # What changed during the run, unless the function changed it, was changed by another thread,
    # perhaps after the function had read it. The earlier watch then causes another trace.
    watches = after.watches if after.changes_state else after.watches | before.watches
    return traced._replace(watches=tuple(watches.values()))


def _run(
    function: Callable[..., Any], kinds: Sequence[Kind], keywords: tuple[str, ...], for_is: bool
) -> Trace:
    arguments = [argument(kind.cls, kind.has_axes) for kind in kinds]
    values: list[Any] = arguments
    if for_is:  # Nothing can intercept `is`, so it must get objects that give the right answer.
        values = [arguments[kind.first] if kind.truth is None else kind.truth for kind in kinds]
    positional = len(kinds) - len(keywords)
    named = dict(zip(keywords, values[positional:], strict=True))
    outer, tracing.saw_kinds = tracing.saw_kinds, for_is
    try:
        with refusing_blind_tests(arguments) if for_is else contextlib.nullcontext():
            returned = function(*values[:positional], **named)
    finally:
        saw_kinds, tracing.saw_kinds = tracing.saw_kinds, outer
    gives_tuple = is_several(returned)
    results = [as_packet(each) for each in (returned if gives_tuple else [returned])]
    if any(each._is_mask for each in results):
        raise TypeError("a kernel gives floats, not booleans: return np.where(condition, 1, 0)")
    return Trace(arguments, _reachable(results, arguments), results, gives_tuple, (), saw_kinds)


def build_graph(traced: Trace, arguments: Sequence[Argument]) -> Graph:
    """Replay a trace for a call's `arguments`, which decide what each write changes."""
    steps = [Step("argument", ())] * len(arguments)
    arrays = frozenset(index for index, each in enumerate(arguments) if each.is_array)
    objects = {
        id(traced.arguments[place]): _Object(index, is_array, has_axes, arrays & {index}, True)
        for index, (place, is_array, has_axes) in enumerate(arguments)
    }
    writes = set()
    seen: dict[Step, int] = {}
    for packet in traced.packets:
        if id(packet) in objects:
            continue
        if (op := packet._op) == "argument":
            raise TypeError("a Packet from another call was kept: pass the array as an argument")
        operands = [objects[id(each)] for each in packet._operands]
        if op in _WRITES:
            target, value = operands
            if target.is_array and not value.shaped_by <= target.shaped_by:
                writes.add((target.shaped_by, value.shaped_by))
            objects[id(packet)] = _write(packet, target, value)
            continue
        step = Step(op, tuple(each.step for each in operands), float(packet._value).hex())
        index = operands[0].step if op == "copy" else seen.setdefault(step, len(steps))
        if index == len(steps):
            steps.append(step)
        has_axes = op == "fill" or (op != "sum" and any(each.has_axes for each in operands))
        shaping = [] if op == "sum" else [each.shaped_by for each in operands]
        shaped_by = arrays if op == "fill" else frozenset().union(*shaping)
        # Without axes NumPy gives a scalar, except from np.where.
        objects[id(packet)] = _Object(index, has_axes or op == "where", has_axes, shaped_by)
    results = [objects[id(each)].step for each in traced.results]
    steps, results = _without_unused(steps, results, len(arguments))
    return Graph(steps, results, traced.gives_tuple, frozenset(writes))


def _write(write: Packet, target: _Object, value: _Object) -> _Object:
    if not target.is_array:
        if write._op == "out":
            raise TypeError("out= cannot write to a scalar: use the value that is returned")
        return value  # As in Python, += on a number only binds its name again.
    if target.is_argument:
        raise TypeError(
            "a kernel cannot change an argument with +=, out= or the like: "
            "write x = x + y, return x, and pass out=x"
        )
    if write._operands[0]._is_mask and not write._is_mask:
        raise TypeError(
            "a comparison holds booleans, so +=, out= and the like cannot put floats in it: "
            "write c = c * x"
        )
    target.step = value.step
    return target


def _without_unused(
    steps: list[Step], results: list[int], num_arguments: int
) -> tuple[list[Step], list[int]]:
    used = {*range(num_arguments), *results}
    for index in reversed(range(len(steps))):
        if index in used:
            used.update(steps[index].operands)
    numbers = {old: new for new, old in enumerate(sorted(used))}
    kept = [steps[old] for old in numbers]
    kept = [Step(op, tuple(numbers[i] for i in operands), value) for op, operands, value in kept]
    return kept, [numbers[each] for each in results]


def _reachable(results: list[Packet], arguments: list[Packet]) -> list[Packet]:
    found: dict[int, Packet] = {}
    pending, count = results + arguments, len(results)
    while pending:
        packet = pending.pop()
        if id(packet) not in found:
            found[id(packet)] = packet
            pending += [*packet._operands, *packet._writes]
            count += packet._op not in (*_WRITES, "copy")
        if count > MAX_STEPS:
            raise ValueError(f"a kernel can have up to {MAX_STEPS} operations: split it in two")
    return sorted(found.values(), key=lambda packet: packet._order)
