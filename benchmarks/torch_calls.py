"""Operators inside PyTorch on the CPU. Each peer reaches the same C++ kernel, by tvm-ffi."""

import peers
from report import SIZES, measure
from timing import Bench

import mxshim

SETUP = """
import itertools
import numpy as np, torch
from torch import empty_like
import mxshim, mxshim.torch

@torch.library.custom_op("bench::kernel_add", mutates_args=())
def custom_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    y = empty_like(a)
    tvm_add(a, b, y)
    return y

custom_add.register_fake(lambda a, b: empty_like(a))
custom_add.register_autograd(lambda _, dy: (dy.clone(), dy.clone()))

@torch.library.custom_op("bench::python_add", mutates_args=())
def custom_python_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(a.numpy() + b.numpy())

@mxshim.torch.wrap
@mxshim.register(num_inputs=2)
def torch_python_add(inputs, outputs):
    np.add(*inputs, out=outputs[0])

add, axpby, steps = mxshim.torch.wrap(my_add), mxshim.torch.wrap(my_axpby), itertools.count()
compiled = torch.compile(lambda a, b: add(a, b), fullgraph=True, dynamic=False)
custom_compiled = torch.compile(lambda a, b: custom_add(a, b), fullgraph=True, dynamic=False)
grad = torch.autograd.grad
"""
DATA = """
a, b, y = (torch.rand({size}) for _ in range(3))
u, v = a.clone().requires_grad_(), b.clone().requires_grad_()
strided = torch.rand(2 * {size})[::2]
module = mxshim.torch.OpModule(my_stateful_add)
p, q = (torch.nn.Parameter(torch.rand(3, 7, 37)) for _ in range(2))
"""
TVM = "tvm_add(a, b, empty_like(a))"
EVERY_SIZE = {
    "wrapped call": {"mxshim": "add(a, b)", "tvm-ffi": TVM, "custom_op": "custom_add(a, b)"},
    "forward and backward": {
        "mxshim": "grad(add(u, v), (u, v), y)",
        "custom_op": "grad(custom_add(u, v), (u, v), y)",
        "Floor": "grad(u + v, (u, v), y)",
    },
    "Python operator": {"mxshim": "torch_python_add(a, b)", "custom_op": "custom_python_add(a, b)"},
}
SMALL = {
    "wrapped call, `custom_op` alone": {"mxshim": "add(a, b)", "custom_op": "custom_add(a, b)"},
    "plain call": {"mxshim": "my_add(a, b)", "tvm-ffi": TVM},
    "`out=`": {"mxshim": "my_add(a, b, out=y)", "tvm-ffi": "tvm_add(a, b, y)"},
    "strided input": {
        "mxshim": "add(strided, b)",
        "tvm-ffi": "tvm_add(strided.contiguous(), b, empty_like(a))",
    },
    "new attribute on each call": {
        "mxshim": "axpby(a, b, alpha=next(steps) / 8, beta=3.0)",
        "tvm-ffi": "tvm_axpby(a, b, empty_like(a), next(steps) / 8, 3.0)",
    },
    "`OpModule`": {"mxshim": "module(a, b)", "custom_op": "custom_add(a, b)"},
    "`torch.compile`": {"mxshim": "compiled(a, b)", "custom_op": "custom_compiled(a, b)"},
}
UNTUNED = {
    "wrapped call, 3 axes, parameters under `no_grad`": {
        "mxshim": "with torch.no_grad():\n for _ in range(times): add(p, q)",
        "tvm-ffi": "with torch.no_grad():\n for _ in range(times): tvm_add(p, q, empty_like(p))",
    },
    **{title: SMALL[title] for title in ("`out=`", "strided input", "new attribute on each call")},
}


def run(folder):
    tvm = peers.holding_the_gil(peers.tvm_module(folder), "add", "axpby")
    bench = Bench(SETUP, **mxshim.load(peers.library(folder)).ops, **tvm)
    tables = {**dict.fromkeys(SIZES, EVERY_SIZE), 16: {**EVERY_SIZE, **SMALL}, 777: UNTUNED}
    for size, table in sorted(tables.items()):
        bench.run(DATA.format(size=size))
        for title, row in table.items():
            measure("PyTorch", title, size, row, bench)
