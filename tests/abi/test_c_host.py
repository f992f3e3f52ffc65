"""libmxshim, from a C program and through `mxshim.abi`."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import ROOT, build_cached, counters, f32

import mxshim
from mxshim.abi import ffi
from mxshim.abi import lib as c

LIBRARY = Path(mxshim.get_library())


def output_of(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, check=True, **options).stdout


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    program = tmp_path_factory.mktemp("host") / "host"
    flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", f"-I{mxshim.get_include()}"]
    link = [LIBRARY, f"-Wl,-rpath,{LIBRARY.parent}", "-o", program]
    output_of("cc", *flags, ROOT / "examples" / "host.c", *link)
    return program


def test_the_example_runs_with_no_python_loaded(host, pytestconfig):
    ops = build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc")
    listing_files = {**os.environ, "LD_DEBUG": "files"}
    done = subprocess.run([host, ops], capture_output=True, text=True, env=listing_files)
    assert done.stdout.splitlines() == [
        "operator rms_norm",
        "operator moving_average",
        "rms_norm, 2 by 2: 0.849 2.263 1.000 2.000",
        "moving_average after 0 8: 0 8",
        "moving_average after 4 0: 2 4",
        "moving_average after 4 0: 3 2",
    ]
    loaded = {Path(each).name for each in re.findall(r"file=(.*?) \[", done.stderr)}
    assert done.returncode == 0 and {"libmxshim.so", "libops.so"} <= loaded
    assert [name for name in loaded if "python" in name] == []


def test_the_example_reports_a_fault(host):
    done = subprocess.run([host, "./missing.so"], capture_output=True, text=True)
    assert done.returncode == 1 and "CANNOT_OPEN in dlopen: cannot open" in done.stderr


def test_it_exports_only_its_own_names_and_needs_none_of_pythons():
    symbols = [line.split()[-2:] for line in output_of("nm", "-D", LIBRARY).splitlines()]
    exported = [name for kind, name in symbols if kind not in "Uwv"]
    assert "mxshim_run" in exported and [x for x in exported if not x.startswith("mxshim_")] == []
    assert [name for _, name in symbols if re.match("_?Py", name)] == []


def test_an_owner_destroys_once():
    destroyed, handles = [], mxshim.live_objects()["handle"]
    destroy = ffi.callback("MXShimDestroy", destroyed.append)
    pointer = ffi.cast("void *", 8)
    closed, freed = (c.mxshim_owner_new(pointer, destroy) for _ in range(2))
    assert c.mxshim_owner_get(closed) == pointer and mxshim.live_objects()["handle"] == handles + 2
    assert (c.mxshim_owner_close(closed), c.mxshim_owner_close(closed)) == (0, 0)
    assert not c.mxshim_owner_get(closed) and destroyed == [pointer]
    assert [c.mxshim_owner_free(each) for each in (closed, freed, ffi.NULL)] == [0, 0, 0]
    assert destroyed == [pointer] * 2


def find(path, name):
    library = ffi.new("MXShimLibrary **")
    assert c.mxshim_load(bytes(path), -1, library) == c.MXSHIM_OK
    return c.mxshim_op_named(library[0], name.encode())


def infer(op, *shapes, dtype=c.MXSHIM_FLOAT32, options=ffi.NULL, **attrs):
    """Give a plan, or None after a fault."""
    dimensions = [ffi.new("int64_t[]", shape) for shape in shapes]
    specs = [(each, len(each), dtype) for each in dimensions]
    text = "".join(f"{name}\0{value}\0" for name, value in attrs.items()).encode()
    plan = ffi.new("MXShimPlan **")
    if c.mxshim_infer(op, text, len(attrs), specs, len(specs), options, plan):
        return None
    return ffi.gc(plan[0], c.mxshim_plan_free)


def run(plan, state, *arrays):
    return c.mxshim_run(plan, state or ffi.NULL, [ffi.from_buffer(each) for each in arrays])


def take_fault():
    fault = c.mxshim_fault()
    facts = (fault.status, fault.phase and ffi.string(fault.phase).decode(), fault.index)
    facts += (fault.got, fault.wanted, [fault.shape[axis] for axis in range(fault.ndim)])
    c.mxshim_fault_clear()
    return facts


def test_a_fault_is_data(library_path):
    add = find(library_path(), "add")
    assert not infer(add, [2], [3, 4])
    assert take_fault() == (c.MXSHIM_WRONG_SHAPE, "inferShape", 1, 0, 0, [2])
    assert not infer(add, [2], [2], dtype=c.MXSHIM_INT8)
    assert take_fault()[:5] == (c.MXSHIM_WRONG_DTYPE, "inferType", 0, c.MXSHIM_INT8, 0)
    assert not infer(find(library_path(), "missing"), [2])
    assert take_fault()[0] == c.MXSHIM_WRONG_ARGUMENT
    assert not infer(add, [2])
    assert take_fault()[:5] == (c.MXSHIM_WRONG_COUNT, "parseAttrs", 0, 1, 2)
    assert not infer(add, [2], [-1])
    assert take_fault()[::2][:2] == (c.MXSHIM_UNSUPPORTED_SHAPE, 1)
    plan = infer(find(library_path("faulty"), "stateless"), [1], at="forward", how="int")
    assert run(plan, None, f32(1), f32(1)) == c.MXSHIM_THREW
    assert ffi.string(c.mxshim_fault().detail) == b"int: 42\n"
    assert take_fault()[1] == "forward" and c.mxshim_fault().status == c.MXSHIM_OK


def test_each_status_has_its_name():
    names = [ffi.string(c.mxshim_status_name(i)).decode() for i in range(c.MXSHIM_NUM_STATUSES)]
    assert [getattr(c, f"MXSHIM_{name}") for name in names] == list(range(len(names)))
    assert not c.mxshim_status_name(-1) and not c.mxshim_status_name(len(names))


def test_a_truncated_file_is_refused_and_a_replaced_one_is_read_again(library_path, tmp_path):
    path, new = tmp_path / "lib.so", tmp_path / "new.so"
    path.write_bytes(library_path().read_bytes()[:20_000])
    assert c.mxshim_load(bytes(path), -1, ffi.new("MXShimLibrary **")) == c.MXSHIM_CANNOT_OPEN
    assert ffi.string(c.mxshim_fault().detail) == b"it is truncated, at 20000 bytes"
    for source, has, lacks in [("sound", "scale", "stateful"), ("faulty", "stateful", "scale")]:
        os.replace(shutil.copy(library_path(source), new), path)
        assert len({find(path, has) for _ in range(3000)} - {ffi.NULL}) == 1
        assert not find(path, lacks)


def test_wrong_arguments(library_path):
    add, x, y = find(library_path(), "add"), f32(1, 2, 3), f32(7, 7)
    assert not infer(add, [2], [2], options=ffi.new("MXShimOptions *", {"alignment": 24}))
    assert take_fault()[0] == c.MXSHIM_WRONG_ARGUMENT
    plan = ffi.new("MXShimPlan **")
    for attrs, inputs in [(-1, 0), (1, 0), (0, 2)]:
        status = c.mxshim_infer(add, ffi.NULL, attrs, ffi.NULL, inputs, ffi.NULL, plan)
        assert status == c.MXSHIM_WRONG_ARGUMENT
    assert run(infer(add, [2], [2]), None, x, x[1:], y) == c.MXSHIM_WRONG_ARGUMENT
    assert take_fault()[2] == 1 and y.tolist() == [7, 7]


def test_a_state_takes_its_attributes_in_any_order(lib):
    op, state, y = find(lib.path, "accumulate"), ffi.new("MXShimOwner **"), f32(0)
    assert c.mxshim_state_new(infer(op, [1], start=1, tag=2), False, state) == c.MXSHIM_OK
    assert run(infer(op, [1], tag=2, start=1), state[0], f32(1), y) == c.MXSHIM_OK
    assert run(infer(op, [1], tag=1, start=2), state[0], f32(1), y) == c.MXSHIM_OTHER_STATE
    assert c.mxshim_owner_free(state[0]) == c.MXSHIM_OK and y[0] == 2


def test_outputs_are_zeroed_unless_that_is_skipped(library_path):
    add, x = find(library_path(), "add"), f32(1, 2)
    for skip, expected in [(0, [2, 4]), (1, [12, 14])]:
        options, y = ffi.new("MXShimOptions *", {"skip_zeroing": skip}), f32(10, 10)
        assert run(infer(add, [2], [2], options=options), None, x, x, y) == c.MXSHIM_OK
        assert y.tolist() == expected


def test_a_gradient_and_a_mutation(library_path):
    forward = infer(find(library_path(), "scale"), [2], factor=3)
    backward, dx = ffi.new("MXShimPlan **"), f32(9, 9)
    assert c.mxshim_infer_backward(forward, backward) == c.MXSHIM_OK
    assert run(backward[0], None, f32(1, 2), f32(0, 0), f32(0, 0), dx) == c.MXSHIM_OK
    c.mxshim_plan_free(backward[0])
    assert dx.tolist() == [3, 6]
    plan = infer(find(library_path(), "add_in_place"), [2], [2])
    assert [c.mxshim_mutates(plan, index) for index in range(2)] == [1, 0]
    assert c.mxshim_infer_backward(infer(find(library_path(), "add"), [2], [2]), backward)
    assert take_fault()[0] == c.MXSHIM_NO_BACKWARD


def test_a_state_outlasts_its_plan_and_refuses_plans_that_do_not_fit(lib):
    op, x, y = find(lib.path, "accumulate"), f32(1, 2, 3), np.empty(3, "f4")
    before, states = counters(lib), ffi.new("MXShimOwner *[2]")
    for any_shape in range(2):
        assert c.mxshim_state_new(infer(op, [2]), any_shape, states + any_shape) == c.MXSHIM_OK
    strict, lenient = states
    assert mxshim.live_objects()["state"] == 2  # Python and C share one libmxshim.
    assert [run(infer(op, [2]), strict, x, y) for _ in range(2)] == [0, 0] and y[1] == 4
    assert run(infer(op, [3]), lenient, x, y) == c.MXSHIM_OK and y[2] == 3
    for plan, status in [
        (infer(op, [3]), c.MXSHIM_STATE_SHAPE),
        (infer(op, [2], start=1), c.MXSHIM_OTHER_STATE),
        (infer(find(lib.path, "same"), [2]), c.MXSHIM_OTHER_STATE),
    ]:
        assert run(plan, strict, x, y) == status and y[2] == 3
    no_state = ffi.gc(c.mxshim_owner_new(ffi.NULL, ffi.NULL), c.mxshim_owner_free)
    assert run(infer(op, [2]), no_state, x, y) == c.MXSHIM_OTHER_STATE
    assert c.mxshim_owner_close(strict) == c.MXSHIM_OK
    assert run(infer(op, [2]), strict, x, y) == c.MXSHIM_CLOSED
    assert [c.mxshim_owner_free(each) for each in states] == [0, 0]
    assert counters(lib).destroyed == before.destroyed + 2
    c.mxshim_fault_clear()
