"""Turning steps into instructions for the one-register machine of csrc/simd/program.h."""

from collections import Counter
from collections.abc import Sequence

from mxshim.abi import lib
from mxshim.packet.graph import Step

LOOPS = ("exp", "log", "tanh", "power")
_COMMUTATIVE = {"add", "multiply", "equal", "not_equal"}

Instruction = tuple[int, int, int, int]


class Assembler:
    """Assembles one pass. `places` gives the operand of each step that it can read from the start.

    Steps come in the order that Python evaluated them, in which the value that was just computed
    is usually the next to be used, and so never leaves the register.
    """

    def __init__(
        self, steps: Sequence[Step], places: dict[int, int], first_output: int, num_outputs: int
    ) -> None:
        self.code: list[Instruction] = []
        self.num_temporaries = self.num_sums = 0
        self._steps = steps
        self._places = dict(places)
        self._first_output = first_output
        self._first_temporary = first_output + num_outputs
        self._free: list[int] = []
        self._uses: Counter[int] = Counter()
        self._held: int | None = None  # the step whose value is in the register

    def assemble(self, todo: list[int], outputs: list[int]) -> list[Instruction]:
        self._uses.update(operand for index in todo for operand in self._steps[index].operands)
        self._uses.update(outputs)
        skip = None
        for index, following in zip(todo, [*todo[1:], None], strict=False):
            if index == skip:
                continue
            if following is not None and self._fuse(index, following):
                skip = following
            else:
                self._step(index)
        # An output may be an input too, so none is written until every input has been read.
        for index in outputs if len(outputs) > 1 else ():
            if 0 <= self._places.get(index, -1) < self._first_output:
                self._copy_to_temporary(index)
        for position, index in sorted(enumerate(outputs), key=lambda each: each[1] != self._held):
            self._hold(index)
            self._emit(lib.MXSHIM_OP_STORE, self._first_output + position)
            self._used(index)
        self._end_run()
        self._emit(lib.MXSHIM_OP_STOP)
        return self.code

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
        elif len(operands) == 2:
            left, right = operands
            if right == self._held:
                left, right, op = right, left, op if op in _COMMUTATIVE else f"{op}_r"
            if op == "multiply" and left != self._held:
                self._load_product(left, right)
            else:
                self._take(left)
                self._emit_with(op, right)
                self._used(right)
        else:
            self._take(operands[0])
            if op != "fill":
                self._emit(getattr(lib, f"MXSHIM_OP_{op.upper()}"))
        self._held = index

    def _load_product(self, left: int, right: int) -> None:
        if self._places[left] < 0:
            left, right = right, left
        if self._places[left] < 0:
            self._hold(left)
            self._emit_with("multiply", right)
        else:
            self._save()
            self._emit_with("load_product", right, self._places[left])
        self._used(left, right)

    def _fuse(self, product: int, total: int) -> bool:
        """Emit a product and the one sum or difference that uses it as one instruction, if any."""
        first, second = self._steps[product], self._steps[total]
        if first.op != "multiply" or self._uses[product] != 1:
            return False
        if second.op == "add" and product in second.operands:
            choices = ["multiply_add", "add_product"]
        elif second.op == "subtract" and product == second.operands[0]:
            choices = ["multiply_subtract"]
        else:
            return False
        (addend,) = (each for each in second.operands if each != product)
        places = self._places
        for x, y in (first.operands, first.operands[::-1]):
            if places.get(y, -1) < 0:
                continue
            for op in choices:
                held, other = (addend, x) if op == "add_product" else (x, addend)
                if held == self._held and other in places:
                    self._take(held)
                    self._emit_with(op, other, places[y])
                    self._used(y, other)
                    self._held = total
                    return True
        return False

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
        if index not in self._places:
            self._places[index] = slot = self._temporary()
            self._emit(lib.MXSHIM_OP_STORE, slot)
        return self._places[index]

    def _slot(self, index: int) -> int:
        if self._place(index) < 0:
            self._copy_to_temporary(index)
        return self._places[index]

    def _copy_to_temporary(self, index: int) -> None:
        self._hold(index)
        del self._places[index]
        self._place(index)

    def _temporary(self) -> int:
        if not self._free:
            self._free.append(self._first_temporary + self.num_temporaries)
            self.num_temporaries += 1
        return self._free.pop()

    def _used(self, *indices: int) -> None:
        for index in indices:
            self._uses[index] -= 1
            if not self._uses[index] and self._places.get(index, -1) >= self._first_temporary:
                self._free.append(self._places[index])

    def _end_run(self) -> None:
        last = self.code[-1][0] if self.code else lib.MXSHIM_OP_END
        if last == lib.MXSHIM_OP_STORE:
            self._emit(lib.MXSHIM_OP_STORE_AND_END, self.code.pop()[1])
        elif last < lib.MXSHIM_OP_STORE:
            self._emit(lib.MXSHIM_OP_END)
        self._held = None

    def _emit_with(self, op: str, index: int, slot: int = 0) -> None:
        operand = self._places[index]
        self._emit(getattr(lib, f"MXSHIM_OP_{op.upper()}") + (operand < 0), operand, slot)

    def _emit(self, op: int, a: int = 0, b: int = 0, to: int = 0) -> None:
        self.code.append((op, a, b, to))
