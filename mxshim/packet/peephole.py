"""Joining neighbouring instructions into one, which saves a dispatch and often a load."""

from mxshim.abi import lib

Instruction = tuple[int, int, int, int]

_ADD = lib.MXSHIM_OP_ADD
_SIMPLE = range(_ADD, lib.MXSHIM_OP_DIVIDE)
_NESTED_LOADS = range(lib.MXSHIM_OP_NESTED, lib.MXSHIM_OP_NESTED + len(_SIMPLE))
_HORNER_STEPS = (lib.MXSHIM_OP_MULTIPLY_ADD + 1, lib.MXSHIM_OP_MULTIPLY_SUBTRACT + 1)


def join_instructions(code: list[Instruction]) -> list[Instruction]:
    joined = code[:1]
    for second in code[1:]:
        if both := _join(joined[-1], second):
            joined[-1] = both
        else:
            joined.append(second)
    return joined


def _join(first: Instruction, second: Instruction) -> Instruction | None:
    (op, a, b, _), (following, c, d, _) = first, second
    if op in _HORNER_STEPS and following in _HORNER_STEPS and b == d:
        signs = 2 * _HORNER_STEPS.index(op) + _HORNER_STEPS.index(following)
        return (lib.MXSHIM_OP_HORNER + signs, a, b, c)
    if op not in _NESTED_LOADS:
        return None
    inner = _NESTED_LOADS.index(op)
    if following == lib.MXSHIM_OP_MULTIPLY and c == b and a < 0:
        return (lib.MXSHIM_OP_LOAD_QUADRATIC + inner // 2, a, b, 0)
    if following in _SIMPLE:
        return (lib.MXSHIM_OP_LOAD_THREE + 8 * (following - _ADD) + inner, a, b, c)
    if following == lib.MXSHIM_OP_ABSOLUTE and _SIMPLE[inner] >= lib.MXSHIM_OP_SUBTRACT:
        return (lib.MXSHIM_OP_LOAD_DISTANCE + (a < 0), a, b, 0)
    return None
