"""What a function's bytecode says that it may read and do."""

import dis
import functools
import itertools
import types
from collections.abc import Sequence
from typing import NamedTuple

_STORES = {"STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE"}
_STORES |= {"DELETE_GLOBAL", "DELETE_ATTR", "DELETE_SUBSCR"}
_MUTATORS = {"append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "clear"}
_MUTATORS |= {"update", "setdefault", "setattr"}
_IDENTITY_TESTS = {"id", "is_", "is_not"}
_COMPARISONS = {"IS_OP", "COMPARE_OP", "CONTAINS_OP"}


class Summary(NamedTuple):
    global_names: set[str]
    modules: set[str]  # that it imports
    names: set[str]  # of attributes, and every string
    changes_state: bool  # as far as can be seen
    tests_identity: bool  # against anything but None, or it compares a type


@functools.lru_cache(maxsize=1024)
def summarize(code: types.CodeType) -> Summary:
    """Summarize `code`, together with the code that is nested in it."""
    global_names: set[str] = set()
    modules: set[str] = set()
    names: set[str] = set()
    changes_state = tests_identity = follows_none = False
    for instruction in dis.get_instructions(code):
        opname, value = instruction.opname, instruction.argval
        if isinstance(value, types.CodeType):
            inner = summarize(value)
            global_names |= inner.global_names
            modules |= inner.modules
            names |= inner.names
            changes_state |= inner.changes_state
            tests_identity |= inner.tests_identity
        elif opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            global_names.add(value)
        elif opname == "IMPORT_NAME":
            modules |= {value, value.partition(".")[0]}
        elif instruction.opcode in dis.hasname or instruction.opcode in dis.hasconst:
            values = value if isinstance(value, tuple | frozenset) else [value]
            names |= {each for each in values if isinstance(each, str)}
        changes_state |= opname in _STORES or (
            opname == "STORE_DEREF" and value in code.co_freevars
        )
        tests_identity |= opname == "IS_OP" and not follows_none
        follows_none = "CONST" in opname and instruction.argrepr == "None"
    changes_state |= not _MUTATORS.isdisjoint(names | global_names)
    tests_identity |= not _IDENTITY_TESTS.isdisjoint(names | global_names)
    tests_identity |= bool(tests_of_names(code))
    return Summary(global_names, modules, names, changes_state, tests_identity)


@functools.lru_cache(maxsize=1024)
def tests_of_names(code: types.CodeType) -> dict[int | None, list[tuple[str, ...]]]:
    """Find, by line, each comparison of `type(a)`, as `(a,)`, and each `a is b`, as `(a, b)`."""
    found: dict[int | None, list[tuple[str, ...]]] = {}
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    listing = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    for index, each in enumerate(listing):
        if each.opname == "IS_OP":
            loads = [
                name
                for before in listing[max(index - 2, 0) : index]
                for name in _loaded_names(before)
            ]
            if len(loads) >= 2 and None not in loads[-2:]:
                found.setdefault(lines[each.offset], []).append(tuple(map(str, loads[-2:])))
        elif index >= 2 and each.opname.startswith("CALL") and listing[index - 2].argval == "type":
            # What comes next only loads the other side of a comparison, if there is one.
            after = itertools.dropwhile(_is_operand, listing[index + 1 :])
            name = _loaded_names(listing[index - 1])[-1]
            if name and next(after).opname in _COMPARISONS:
                found.setdefault(lines[each.offset], []).append((name,))
    return found


def _loaded_names(instruction: dis.Instruction) -> Sequence[str | None]:
    if not instruction.opname.startswith(("LOAD_FAST", "LOAD_GLOBAL", "LOAD_DEREF")):
        return [None]
    value = instruction.argval
    return value if isinstance(value, tuple) else [value]


def _is_operand(instruction: dis.Instruction) -> bool:
    return instruction.opname.startswith(("LOAD", "BUILD")) and instruction.argval != "Packet"
