"""Turning steps into instructions for the one-register machine of csrc/simd/program.h."""

from collections import Counter
from collections.abc import Sequence

from mxshim.abi import lib
from mxshim.packet.graph import Step
from mxshim.packet.order import NESTABLE, evaluation_order
from mxshim.packet.peephole import Instruction, join_instructions

LOOPS = ("exp", "log", "tanh", "power")
_COMMUTATIVE = {"add", "multiply", "equal", "not_equal"}
_NESTING = (*NESTABLE, "divide")


class Assembler:
    """Assembles one pass. `places` gives the operand of each step that it can read from the start.

    A step with a slot is in memory. The others are scalars, or live only in the register.
    """

    def __init__(
        self, steps: Sequence[Step], places: dict[int, int], num_inputs: int, outputs: list[int]
    ) -> None:
        self.code: list[Instruction] = []
        self.num_temporaries = self.num_sums = 0
        self.accesses = [0] * num_inputs + [1] * len(outputs)  # for each array
        # For each output that has been written, a bit for each input that was read afterwards.
        self.late_reads: dict[int, int] = {}
        self._steps = list(steps)
        self._places = dict(places)
        self._outputs = outputs
        self._first_output = num_inputs
        self._first_temporary = num_inputs + len(outputs)
        self._free: list[int] = []
        self._uses: Counter[int] = Counter()
        self._held: int | None = None  # the step whose value is in the register

    def assemble(self, todo: list[int]) -> list[Instruction]:
        for index in todo:
            op, operands, _ = self._steps[index]
            if op == "multiply" and operands[0] == operands[1] not in self._places:
                self._steps[index] = Step("square", operands[:1])
            self._uses.update(self._steps[index].operands)
        self._uses.update(self._outputs)
        todo = self._merge_comparisons(todo)
        todo, skip = evaluation_order(self._steps, todo, self._outputs), None
        for index, following in zip(todo, [*todo[1:], None], strict=False):
            if index == skip:
                continue
            if following is not None and self._fuse(index, following):
                self._held = skip = following
            else:
                self._step(index)
        self._save()
        for position, index in enumerate(self._outputs):
            if position not in self.late_reads:
                self._take(index)
                self._store_output(position)
        self._end_run()
        self._emit(lib.MXSHIM_OP_STOP)
        self.code = join_instructions(self.code)
        return self.code

    def _merge_comparisons(self, todo: list[int]) -> list[int]:
        """Move into each `where` a comparison that only it uses, and return the steps left."""
        left = dict.fromkeys(todo)
        for index in todo:
            op, (condition, *choices), _ = self._steps[index]
            if op == "where" and condition in left and self._uses[condition] == 1:
                test, sides, _ = self._steps[condition]
                if test in ("less", "less_equal"):
                    self._steps[index] = Step(f"where_{test}", (*sides, *choices))
                    del left[condition]
        return list(left)

    def _step(self, index: int) -> None:
        op, operands, _ = self._steps[index]
        if op in LOOPS or op == "sum":
            return self._block_step(index)
        if op == "where":
            condition, kept, other = operands
            mask = self._slot(condition)
            self._place(other)
            self._take(kept)
            self._emit_with("where", other, mask)
            self._used(condition, other)
        elif op.startswith("where_"):
            self._where_compared(op.removeprefix("where_"), *operands)
        elif len(operands) == 2:
            left, right = operands
            if self._held not in operands and self._can_nest(index):
                self._save()
                self._emit_nested("load", index)
            else:
                if right == self._held:
                    left, right, op = right, left, _swapped(op)
                self._take(left)
                self._emit_with(op, right)
                self._used(right)
        else:
            self._take(operands[0])
            if op != "fill":
                self._emit(_opcode(op))
        self._held = index

    def _where_compared(self, test: str, left: int, right: int, kept: int, other: int) -> None:
        if self._place(left) < 0:
            left, right, test = right, left, _swapped(test)
        slot = self._slot(left)
        bound, choice = self._place(right), self._place(other)
        self._take(kept)
        op = lib.MXSHIM_OP_WHERE_COMPARED + 2 * (_opcode(test) - lib.MXSHIM_OP_LESS + (bound < 0))
        self._emit(op + (choice < 0), choice, slot, bound)
        self._used(left, right, other)

    def _fuse(self, inner: int, outer: int) -> bool:
        """Emit a step and its only user as one instruction, if there is one for them."""
        first, second = self._steps[inner], self._steps[outer]
        if self._uses[inner] != 1 or second.op not in _NESTING or inner not in second.operands:
            return False
        is_left = inner == second.operands[0]
        other = second.operands[is_left]
        if other == self._held and self._can_nest(inner):
            self._take(other)
            self._emit_nested(_swapped(second.op) if is_left else second.op, inner)
            return True
        if first.op != "multiply" or other not in self._places:
            return False
        if second.op == "add" or (second.op == "subtract" and is_left):
            for held, factor in (first.operands, first.operands[::-1]):
                if held == self._held and self._places.get(factor, -1) >= 0:
                    self._take(held)
                    self._emit_with(f"multiply_{second.op}", other, self._places[factor])
                    self._used(factor, other)
                    return True
        return False

    def _can_nest(self, index: int) -> bool:
        op, operands, _ = self._steps[index]
        if op not in NESTABLE or not all(each in self._places for each in operands):
            return False
        return any(self._places[each] >= 0 for each in operands)

    def _emit_nested(self, outer: str, index: int) -> None:
        inner, (left, right), _ = self._steps[index]
        if self._places[left] < 0:
            left, right, inner = right, left, _swapped(inner)
        op = lib.MXSHIM_OP_NESTED + 4 * _opcode(outer) + _opcode(inner) - lib.MXSHIM_OP_ADD
        self._emit(op + (self._places[right] < 0), self._places[right], self._places[left])
        self._used(left, right)

    def _block_step(self, index: int) -> None:
        op, operands, _ = self._steps[index]
        places = [self._slot(each) if op == "sum" else self._place(each) for each in operands]
        self._save()
        self._end_run()
        if op == "sum":
            self._emit(lib.MXSHIM_OP_SUM, places[0], self.num_sums)
            self.num_sums += 1
        else:
            self._places[index] = to = self._temporary()
            self._emit(lib.MXSHIM_OP_CALL + LOOPS.index(op), places[0], places[-1], to)
        self._used(*operands)

    def _hold(self, index: int) -> None:
        if index != self._held:
            self._save()
            self._emit_with("load", index)
            self._held = index

    def _take(self, index: int) -> None:
        """Load a step into the register to be overwritten, storing it first if it has more uses."""
        self._hold(index)
        self._used(index)
        self._save()

    def _save(self) -> None:
        if self._held is not None and self._uses[self._held]:
            self._place(self._held)

    def _place(self, index: int) -> int:
        """Return a step's operand. Only the step in the register can be without one."""
        if index in self._places:
            return self._places[index]
        if index in self._outputs:
            self._places[index] = self._store_output(self._outputs.index(index))
        else:
            self._places[index] = slot = self._temporary()
            self._emit(lib.MXSHIM_OP_STORE, slot)
        return self._places[index]

    def _store_output(self, position: int) -> int:
        self._emit(lib.MXSHIM_OP_STORE, slot := self._first_output + position)
        self.late_reads[position] = 0
        return slot

    def _slot(self, index: int) -> int:
        if self._place(index) < 0:
            self._hold(index)
            del self._places[index]
        return self._place(index)

    def _temporary(self) -> int:
        if not self._free:
            self._free.append(self._first_temporary + self.num_temporaries)
            self.num_temporaries += 1
        return self._free.pop()

    def _used(self, *indices: int) -> None:
        """Count a use of each step, which must come after the instruction that reads it."""
        for index in indices:
            self._uses[index] -= 1
            slot = self._places.get(index, -1)
            if 0 <= slot < self._first_temporary:
                self.accesses[slot] += 1
            if 0 <= slot < self._first_output:
                for position in self.late_reads:
                    self.late_reads[position] |= 1 << slot
            if slot >= self._first_temporary and not self._uses[index]:
                self._free.append(slot)

    def _end_run(self) -> None:
        last = self.code[-1][0] if self.code else lib.MXSHIM_OP_END
        if last == lib.MXSHIM_OP_STORE:
            self._emit(lib.MXSHIM_OP_STORE_AND_END, self.code.pop()[1])
        elif last < lib.MXSHIM_OP_STORE:
            self._emit(lib.MXSHIM_OP_END)
        self._held = None

    def _emit_with(self, op: str, index: int, slot: int = 0) -> None:
        operand = self._places[index]
        self._emit(_opcode(op) + (operand < 0), operand, slot)

    def _emit(self, op: int, a: int = 0, b: int = 0, to: int = 0) -> None:
        self.code.append((op, a, b, to))


def _opcode(op: str) -> int:
    return int(getattr(lib, f"MXSHIM_OP_{op.upper()}"))


def _swapped(op: str) -> str:
    return op if op in _COMMUTATIVE else f"{op}_r"
