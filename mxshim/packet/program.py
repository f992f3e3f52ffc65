"""Compiling a graph for one dtype, and for one choice of which arguments are scalars."""

from typing import Any

import numpy as np

from mxshim import _fastcall
from mxshim.abi import address_of, ffi, lib
from mxshim.dtype import DType
from mxshim.once import once
from mxshim.packet.assemble import LOOPS, Assembler
from mxshim.packet.graph import Graph
from mxshim.packet.peephole import Instruction

# When a step's value is known: before the pass over the arrays, during it, or after it.
_BEFORE, _DURING, _AFTER = range(3)
_FLOAT64 = np.dtype(np.float64)

# Rough costs for each element, which only decide when another thread is worth waking.
_NANOSECONDS_PER_INSTRUCTION, _NANOSECONDS_PER_LOOP, _NANOSECONDS_PER_THREAD = 0.05, 1.5, 6_000


class Program(_fastcall.Program):
    __slots__ = ("_memory", "graph", "num_outputs", "partial_results")

    _memory: list[Any]
    graph: Graph
    num_outputs: int
    # For each output or sum that reads only some of the array arguments, their positions.
    partial_results: list[frozenset[int]]


def compile_graph(
    graph: Graph, is_scalar: list[bool], dtype: DType, arch: int, threads: int
) -> Program:
    steps = graph.steps
    arrays = [index for index, scalar in enumerate(is_scalar) if not scalar]
    times, reads = _schedule(graph, is_scalar)
    computed = range(len(is_scalar), len(steps))
    constants = [i for i in computed if steps[i].op == "constant"]
    sums = [i for i in computed if steps[i].op == "sum"]
    before = [i for i in computed if times[i] == _BEFORE and steps[i].op != "constant"]
    during = [i for i in computed if times[i] == _DURING or steps[i].op == "sum"]
    after = [i for i in computed if times[i] == _AFTER and steps[i].op != "sum"]
    needed = {*graph.results, *(operand for i in during + after for operand in steps[i].operands)}
    derived = [i for i in before if i in needed]
    finished = [i for i in after if i in graph.results]
    outputs = [i for i in graph.results if times[i] == _DURING]
    check_array_count(len(arrays) + len(outputs))

    native = ffi.new("MXShimProgram *")
    memory = [native, ffi.new("double[]", [float.fromhex(steps[i].value) for i in constants])]
    native.constants, native.num_constants = memory[1], len(constants)
    table = [i for i, scalar in enumerate(is_scalar) if scalar]
    native.num_arguments = len(table)
    table += constants

    def write(target: Any, inputs: list[int], todo: list[int], results: list[int]) -> Assembler:
        places = {index: ~position for position, index in enumerate(table)}
        places.update({index: slot for slot, index in enumerate(inputs)})
        assembler = Assembler(steps, places, len(inputs), results)
        code = assembler.assemble(todo)
        if todo or results:
            memory.append(ffi.new("MXShimInstruction[]", code))
            target.code = memory[-1]
        target.num_inputs, target.num_outputs = len(inputs), len(results)
        target.num_temporaries, target.num_sums = assembler.num_temporaries, assembler.num_sums
        target.loops, target.item_size = _loops(_FLOAT64, True), _FLOAT64.itemsize
        return assembler

    write(native.before, [], before, derived)
    table += derived
    main = write(native.main, arrays, during, outputs)
    table += sums
    write(native.after, [], after, finished)
    table += finished
    native.main.loops, native.main.item_size = _loops(dtype, False), dtype.itemsize
    native.main.arch, native.max_threads = arch, threads
    native.main.accesses = main.accesses
    native.main.late_reads = [main.late_reads[position] for position in range(len(outputs))]
    native.elements_per_thread = _elements_per_thread(main.code, dtype)

    slots = iter(range(len(outputs)))
    sources = tuple(next(slots) if times[i] == _DURING else ~table.index(i) for i in graph.results)
    partial_results = [reads[i] for i in outputs + sums if len(reads[i]) < len(arrays)]
    groups = {*partial_results, *(target for target, _ in graph.writes)}
    masks = tuple(sum(1 << arrays.index(each) for each in group) for group in groups)
    program = Program(address_of(native), dtype, sources, graph.gives_tuple, masks)
    program._memory, program.graph, program.num_outputs = memory, graph, len(outputs)
    program.partial_results = partial_results
    return program


def check_array_count(count: int) -> None:
    if count > lib.MXSHIM_MAX_OPERANDS:
        raise ValueError(
            f"a kernel can read and write up to {lib.MXSHIM_MAX_OPERANDS} arrays in all"
        )


def _schedule(graph: Graph, is_scalar: list[bool]) -> tuple[list[int], list[frozenset[int]]]:
    """Return when each step's value is known, and which array arguments give it its shape."""
    arrays = frozenset(index for index, scalar in enumerate(is_scalar) if not scalar)
    times = [_BEFORE if scalar else _DURING for scalar in is_scalar]
    reads = [arrays & {index} for index in range(len(is_scalar))]
    for op, operands, _ in graph.steps[len(is_scalar) :]:
        needs = {times[each] for each in operands} | ({_DURING} if op == "fill" else set())
        if {_DURING, _AFTER} <= needs:
            raise TypeError(
                "a sum is not known until the pass is over, so it cannot meet an array again: "
                "return it from one kernel, and pass it to another"
            )
        if op == "sum" and needs != {_DURING}:
            raise TypeError("a scalar has nothing to sum: write Packet.fill(x).sum(), or just x")
        times.append(_AFTER if op == "sum" else max(needs, default=_BEFORE))
        shaped_by = frozenset().union(*[reads[each] for each in operands])
        reads.append(arrays if op == "fill" else shaped_by)
    return times, reads


@once  # Programs point into the result, so a racing thread must not get one that is dropped.
def _loops(dtype: DType, scalar: bool) -> Any:
    """Return NumPy's inner loops for LOOPS, so that they are vectorised and match NumPy exactly."""
    loops = ffi.new("MXShimLoop[]", len(LOOPS))
    for loop, name in zip(loops, LOOPS, strict=True):
        ufunc = getattr(np, name)
        index = ufunc.types.index(f"{dtype.char * ufunc.nin}->{dtype.char}")
        function, data = _fastcall.inner_loop(None if scalar and name == "power" else ufunc, index)
        loop.function, loop.data = ffi.cast("void *", function), ffi.cast("void *", data)
        loop.num_inputs = ufunc.nin
    return loops


def _elements_per_thread(code: list[Instruction], dtype: DType) -> int:
    loops = sum(op >= lib.MXSHIM_OP_CALL for op, *_ in code)
    cost = _NANOSECONDS_PER_INSTRUCTION * len(code) + _NANOSECONDS_PER_LOOP * loops
    return max(1, int(_NANOSECONDS_PER_THREAD / (cost * dtype.itemsize / 4)))
