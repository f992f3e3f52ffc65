"""Ordering a pass's steps so that few values have to leave the machine's one register."""

from collections import Counter
from collections.abc import Sequence

from mxshim.packet.graph import Step

# One instruction can do one of these on two stored values, and combine that with the register.
NESTABLE = ("add", "multiply", "subtract")


def evaluation_order(steps: Sequence[Step], todo: list[int], outputs: list[int]) -> list[int]:
    """Return `todo` with each step that has one use next to that use, deepest operand first.

    The other steps keep their order, and so the sums keep their numbers.
    """
    uses = Counter(operand for index in todo for operand in steps[index].operands)
    depths: dict[int, int] = {}  # of the steps that move
    for index in todo:
        op, operands, _ = steps[index]
        if uses[index] == 1 and index not in outputs:
            below = max(depths.get(each, 0) for each in operands)
            depths[index] = below + (1 if op in NESTABLE else 2)
    backwards, pending = [], [index for index in todo if index not in depths]
    while pending:
        backwards.append(index := pending.pop())
        op, operands, _ = steps[index]
        if op.startswith("where"):  # Its instruction wants the value to keep in the register.
            operands = (*operands[:-2], operands[-1], operands[-2])
        else:
            operands = tuple(sorted(operands, key=lambda each: -depths.get(each, 0)))
        pending += [each for each in operands if each in depths]
    return backwards[::-1]
