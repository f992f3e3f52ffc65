"""Calls into C++ operator libraries from NumPy, beside tvm-ffi and MXNet."""

import ctypes

import peers
from report import SIZES, measure, note_growth
from timing import Bench

import mxshim

DATA = """
import numpy as np
from numpy import empty, empty_like, from_dlpack
a, b, y = (np.random.default_rng(seed).random({size}, np.float32) for seed in range(3))
f32, size = a.dtype, len(a)
weight = np.ones(768, f32)
rows = a[: size - size % 768].reshape(-1, 768)
"""
LOCAL_DATA = """
state = my_stateful_add.create_state(a, b)
pointers = [each.ctypes.data for each in (a, b, y)]
"""
MXNET_DATA = """
numpy_a, numpy_b = a, b
a, b, y, weight = map(nd.array, (a, b, y, weight))
rows = nd.array(rows) if len(rows) else None
u, v = a.copy(), b.copy()
u.attach_grad(), v.attach_grad()
executor = mx.sym.my_stateful_add(mx.sym.var("a"), mx.sym.var("b")).bind(mx.cpu(), [a, b])
shared = [nd.from_numpy(each.copy(), zero_copy=True) for each in (numpy_a, numpy_b)]
"""

ADD = {
    "mxshim": "my_add(a, b)",
    "Floor": "bare_loop(times, 0, True, *pointers, size)",
    "tvm-ffi": [
        "tvm_add(a, b, empty_like(a))",
        "tvm_add(a, b, empty(size, f32))",
        "from_dlpack(tvm_add_new(a, b))",
    ],
    "MXNet": "my_add(a, b)",
}
ADD_INTO = {
    **ADD,
    "mxshim": "my_add(a, b, out=y)",
    "tvm-ffi": "tvm_add(a, b, y)",
    "MXNet": "my_add(a, b, out=y)",
}
EVERY_SIZE = {
    "add": ADD,
    "add, `out=`": ADD_INTO,
    "call on a state": {"mxshim": "state(a, b)", "MXNet": "executor.forward()"},
    "`vjp` and pullback": {
        "mxshim": "my_add.vjp(a, b)[1](y)",
        "MXNet": "with mx.autograd.record(): z = my_add(u, v)\nz.backward(y)",
    },
}
SMALL = {
    "add, tvm-ffi releasing the GIL too": {
        "mxshim": ADD["mxshim"],
        "tvm-ffi": "tvm_add_by_default(a, b, empty(size, f32))",
    },
    "add, built with plain `c++ -O2`": {"mxshim": "plain_add(a, b)", "tvm-ffi": ADD["tvm-ffi"]},
    "two attributes": {
        "mxshim": "my_axpby(a, b, alpha=2.0, beta=3.0)",
        "Floor": "bare_loop(times, 2, True, *pointers, size)",
        "tvm-ffi": "tvm_axpby(a, b, empty(size, f32), 2.0, 3.0)",
        "MXNet": "my_axpby(a, b, alpha=2.0, beta=3.0)",
    },
    "stateful, plain call": dict.fromkeys(["mxshim", "MXNet"], "my_stateful_add(a, b)"),
}
UNCLEARED = "bare_loop(times, 0, False, *pointers, size)"
LARGE = {
    "`rms_norm`, over rows of 768": {
        **dict.fromkeys(["mxshim", "MXNet"], "my_rms_norm(rows, weight)"),
        "tvm-ffi": "tvm_rms_norm(rows, weight, empty_like(rows))",
    },
    "add, `zero_outputs=False`": {**ADD, "mxshim": "unzeroed_add(a, b)", "Floor": UNCLEARED},
    "add, `out=`, `zero_outputs=False`": {
        **ADD_INTO,
        "mxshim": "unzeroed_add(a, b, out=y)",
        "Floor": UNCLEARED,
    },
}
UNTUNED = {
    title: {**EVERY_SIZE, **LARGE}[title]
    for title in ("add", "`vjp` and pullback", "`rms_norm`, over rows of 768")
}
FROM_NUMPY = {
    "add, MXNet on NumPy data too": {
        "mxshim": ADD["mxshim"],
        "MXNet": [
            "my_add(nd.array(numpy_a), nd.array(numpy_b)).asnumpy()",
            "my_add(*shared).asnumpy()",
        ],
    },
}


def run(folder):
    path, tvm = peers.library(folder), peers.tvm_module(folder)
    bare_loop = ctypes.CDLL(str(path)).bare_loop
    bare_loop.argtypes = [
        ctypes.c_long,
        ctypes.c_int,
        ctypes.c_bool,
        *[ctypes.c_void_p] * 3,
        ctypes.c_int64,
    ]
    local = Bench(
        **mxshim.load(path).ops,
        unzeroed_add=mxshim.load(path, zero_outputs=False).my_add,
        plain_add=mxshim.load(peers.built_elsewhere(folder)).my_add,
        bare_loop=bare_loop,
        tvm_add_by_default=tvm.get_function("add"),
        **peers.holding_the_gil(tvm, "add", "add_new", "axpby", "rms_norm"),
    )
    tables = {size: {**EVERY_SIZE, **(LARGE if size > 2**12 else {})} for size in SIZES}
    tables[16].update(SMALL)
    for size, table in sorted({**tables, 333_333: UNTUNED, 2**22: FROM_NUMPY}.items()):
        with peers.mxnet_bench(path) as mxnet:
            local.run(DATA.format(size=size) + LOCAL_DATA)
            mxnet.run(DATA.format(size=size) + MXNET_DATA)
            for title, row in table.items():
                measure("NumPy", title, size, row, local, MXNet=mxnet)
    local.run(DATA.format(size=16) + "steps = iter(range(10**9))")
    note_growth(local, "calls", ADD["mxshim"], 1_000_000)
    note_growth(local, "states", "my_stateful_add.create_state(a, b)(a, b)", 100_000)
    note_growth(local, "new attributes", "my_axpby(a, b, alpha=next(steps), beta=3)", 100_000)
