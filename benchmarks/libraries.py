"""Calls into C++ operator libraries, beside tvm-ffi and MXNet."""

import ctypes
import statistics
import subprocess
import sys
from pathlib import Path

import peers
from report import best_times, cells, duration, print_growth, print_header, print_row
from timing import Bench, race

import mxshim
from mxshim.host import sdk
from mxshim.host.versions import ABIS

SOURCE = Path(__file__).with_name("mxnet_ops.cc")

DATA = """
import itertools
import numpy as np
from numpy import empty, empty_like, from_dlpack
a, b, y = (np.random.default_rng(seed).random({size}, np.float32) for seed in range(3))
strided = np.repeat(a, 2)[::2]
f32, size, steps = a.dtype, len(a), itertools.count()
ragged = [np.ones(n, f32) for n in range(1, 3001)] if size == 16 else []
"""
LOCAL_DATA = """
state = stateful_add.create_state(a, b)
pointers = [each.ctypes.data for each in (a, b, y)]
"""
MXNET_DATA = """
numpy_strided = strided
a, b, y = map(nd.array, (a, b, y))
ragged = [nd.array(each) for each in ragged]
u, v = a.copy(), b.copy()
u.attach_grad(), v.attach_grad()
executor = mx.sym.my_stateful_add(mx.sym.var("a"), mx.sym.var("b")).bind(mx.cpu(), [a, b])
"""

# Where a peer has several ways to do a job, its fastest counts.
ADD = {
    "mxshim": "add(a, b)",
    "Floor": "bare_loop(times, 0, *pointers, size)",
    "tvm-ffi": [
        "tvm_add(a, b, empty_like(a))",
        "tvm_add(a, b, empty(size, f32))",
        "from_dlpack(tvm_add_new(a, b))",
    ],
    "MXNet": "add(a, b)",
}
ADD_INTO = {
    **ADD,
    "mxshim": "add(a, b, out=y)",
    "tvm-ffi": "tvm_add(a, b, y)",
    "MXNet": "add(a, b, out=y)",
}
VJP = {
    "mxshim": "add.vjp(a, b)[1](y)",
    "MXNet": "with mx.autograd.record(): z = add(u, v)\nz.backward(y)",
}


def shapes_in_rotation(count):
    pick = f"x = ragged[next(steps) % {count}]; "
    return {
        "mxshim": pick + "add(x, x)",
        "tvm-ffi": pick + "tvm_add(x, x, empty_like(x))",
        "MXNet": pick + "add(x, x)",
    }


def two_attributes(alpha):
    return {
        "mxshim": f"axpby(a, b, alpha={alpha}, beta=3.0)",
        "Floor": "bare_loop(times, 2, *pointers, size)",
        "tvm-ffi": f"tvm_axpby(a, b, empty(size, f32), {alpha}, 3.0)",
        "MXNet": f"axpby(a, b, alpha={alpha}, beta=3.0)",
    }


ROWS = {
    16: {
        "add": ADD,
        "add, tvm-ffi releasing the GIL too": {
            "mxshim": ADD["mxshim"],
            "tvm-ffi": "tvm_add_by_default(a, b, empty(size, f32))",
        },
        "add, built with plain `c++ -O2`": {"mxshim": "plain_add(a, b)", "tvm-ffi": ADD["tvm-ffi"]},
        "add, `out=`": ADD_INTO,
        "two attributes": two_attributes("2.0"),
        "call on a state": {"mxshim": "state(a, b)", "MXNet": "executor.forward()"},
        "stateful, plain call": {
            "mxshim": "stateful_add(a, b)",
            "MXNet": "stateful_add(a, b)",
        },
        "`vjp` and pullback": VJP,
        "strided input": {
            "mxshim": "add(strided, b)",
            "tvm-ffi": "tvm_add(strided.copy(), b, empty(size, f32))",
            "MXNet": "add(nd.array(numpy_strided), b)",
        },
        "50 shapes in rotation": shapes_in_rotation(50),
        "new shape on each call": shapes_in_rotation(3000),
        "new attribute on each call": two_attributes("next(steps) / 8"),
    },
    4096: {"add": ADD},
    4_000_000: {
        "add": ADD,
        "add, `zero_outputs=False`": {**ADD, "mxshim": "unzeroed_add(a, b)"},
        "add, `out=`": ADD_INTO,
        "`vjp` and pullback": VJP,
    },
}
COLUMNS = ("Floor", "tvm-ffi", "MXNet")


def built_elsewhere(folder):
    """The library as its author would have built it, without `mxshim.build`."""
    files, path = sdk.fetch(ABIS[11]), folder / "libplain.so"
    flags = ["-O2", "-shared", "-fPIC", f"-I{files.header.parents[1]}"]
    subprocess.run(["c++", *flags, SOURCE, files.source, "-o", path], check=True)
    return mxshim.load(path)


def local_bench(folder, path):
    lib, tvm = mxshim.load(path), peers.tvm_module(folder)
    bare_loop = ctypes.CDLL(str(path)).bare_loop
    bare_loop.argtypes = [ctypes.c_long, ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int64]
    return Bench(
        add=lib.my_add,
        axpby=lib.my_axpby,
        stateful_add=lib.my_stateful_add,
        unzeroed_add=mxshim.load(path, zero_outputs=False).my_add,
        plain_add=built_elsewhere(folder).my_add,
        bare_loop=bare_loop,
        tvm_add_by_default=tvm.get_function("add"),
        **peers.holding_the_gil(tvm, "add", "add_new", "axpby"),
    )


def print_costs(local):
    local.run(DATA.format(size=16) + LOCAL_DATA)
    print_header("Other cost", "")
    on_state, stateless = race([(local, "state(a, b)"), (local, ADD["mxshim"])])
    print_row("a call on a state, over a stateless one", f"{on_state / stateless:.2f}x")
    code = "import numpy, time; t = time.time(); import mxshim; print(time.time() - t)"
    times = [float(subprocess.check_output([sys.executable, "-I", "-c", code])) for _ in range(11)]
    print_row("`import mxshim` after NumPy, median", duration(statistics.median(times)))
    print_growth(local, "calls", ADD["mxshim"], 1_000_000)
    print_growth(local, "states made and dropped", "stateful_add.create_state(a, b)(a, b)", 100_000)
    print_growth(local, "new attributes", two_attributes("next(steps) / 8")["mxshim"], 100_000)


def run(folder):
    path = mxshim.build([SOURCE], folder / "libops.so")
    local = local_bench(folder, path)
    with peers.mxnet_bench() as mxnet:
        mxnet.run(f"mx.library.load({str(path)!r}, verbose=False)")
        mxnet.run("add, axpby, stateful_add = nd.my_add, nd.my_axpby, nd.my_stateful_add")
        print_header("C++ operator", "Elements", "mxshim", *COLUMNS)
        for size, rows in ROWS.items():
            local.run(DATA.format(size=size) + LOCAL_DATA)
            mxnet.run(DATA.format(size=size) + MXNET_DATA)
            for title, row in rows.items():
                best = best_times(row, lambda name: mxnet if name == "MXNet" else local)
                print_row(title, f"{size:,}", *cells(best, COLUMNS))
    print_costs(local)
