"""What a function's bytecode says that it may read and do."""

import dis
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple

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
    tests_identity: bool  # against anything but None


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
    return Summary(global_names, modules, names, changes_state, tests_identity)


def refuse_type_tests(
    function: Callable[..., Any], positional: int, keywords: tuple[str, ...]
) -> None:
    """Refuse `type(argument) is ...` and the like, since `type` cannot be told what to answer."""
    if isinstance(function, types.MethodType):
        function, positional = function.__func__, positional + 1
    if not isinstance(function, types.FunctionType):
        return
    code = function.__code__
    if "type" not in summarize(code).global_names or "type" in function.__globals__:
        return
    arguments = {*code.co_varnames[: min(positional, code.co_argcount)], *keywords}
    listing = [each for each in dis.get_instructions(code) if each.opname != "PRECALL"]
    for index, (called, loaded, call) in enumerate(
        zip(listing, listing[1:], listing[2:], strict=False)
    ):
        if called.argval != "type" or not call.opname.startswith("CALL"):
            continue
        if not loaded.opname.startswith("LOAD") or loaded.argval not in arguments:
            continue
        # What comes next only loads the other side of a comparison, if there is one.
        for each in listing[index + 3 :]:
            if each.opname in _COMPARISONS:
                raise TypeError(
                    f"type({loaded.argval}) is always Packet inside a kernel: "
                    f"write isinstance({loaded.argval}, ...)"
                )
            if not each.opname.startswith(("LOAD", "BUILD")) or each.argval == "Packet":
                break
