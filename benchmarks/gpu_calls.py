"""Launching one CUDA kernel through mxshim, through torch.library, and with nothing around it."""

import ctypes
import importlib.util
import os
from pathlib import Path

import torch
from report import measure
from timing import Bench

import mxshim
import mxshim.torch

# Under tests/support/simulator, calls to CUDA then take no time, and only the host's share is left.
SIMULATED = "SIMULATOR_DROPS_WORK" in os.environ
SECTION = "simulated" if SIMULATED else "gpu"  # of docs/performance.md
DATA = """
a, b, y = (torch.rand({size}, device="cuda") for _ in range(3))
u, v = a.clone().requires_grad_(), b.clone().requires_grad_()
state = lib.stateful_add.create_state(a, b)
arguments = (0, a.data_ptr(), b.data_ptr(), y.data_ptr(), len(a))
"""
PEERS = {"Floor": "launch(*arguments)", "custom_op": "custom_add(a, b)"}
ROWS = {
    16: {
        "add": {"mxshim": "lib.add(a, b)", **PEERS},
        "add, `zero_outputs=False`": {"mxshim": "unzeroed.add(a, b)", **PEERS},
        "through `mxshim.torch.wrap`": {"mxshim": "wrapped(a, b)", **PEERS},
        "into `out=`": {"mxshim": "lib.add(a, b, out=y)", "custom_op": "custom_add_into(a, b, y)"},
        "with a workspace": {
            "mxshim": "lib.add_with_workspace(a, b)",
            "custom_op": "custom_add_with_workspace(a, b)",
        },
        "on a state": {"mxshim": "state(a, b)", **PEERS},
        "stateful, plain call": {"mxshim": "lib.stateful_add(a, b)", **PEERS},
        "forward and backward": {
            "mxshim": "torch.autograd.grad(wrapped(u, v), (u, v), y)",
            "custom_op": "torch.autograd.grad(custom_add(u, v), (u, v), y)",
            "Floor": "torch.autograd.grad(u.view(-1), u, y)",
        },
    },
    2**26: {
        "add": {"mxshim": "lib.add(a, b)", **PEERS},
        "add, `zero_outputs=False`": {"mxshim": "unzeroed.add(a, b)", **PEERS},
    },
}
if SIMULATED:
    del ROWS[2**26]
elif importlib.util.find_spec("cupy"):
    DATA += "import cupy; cupy_a, cupy_b = cupy.from_dlpack(a), cupy.from_dlpack(b)"
    ROWS[16]["on CuPy arrays"] = {"mxshim": "lib.add(cupy_a, cupy_b)", **PEERS}


def custom_ops(launch):
    stream_of = torch._C._cuda_getCurrentRawStream

    def add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        y = torch.empty_like(a)
        launch(stream_of(0), a.data_ptr(), b.data_ptr(), y.data_ptr(), a.numel())
        return y

    def add_with_workspace(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        _workspace = a.new_empty(1024)
        return add(a, b)

    def add_into(a: torch.Tensor, b: torch.Tensor, y: torch.Tensor) -> None:
        launch(stream_of(0), a.data_ptr(), b.data_ptr(), y.data_ptr(), a.numel())

    ops = {
        f"custom_{each.__name__}": torch.library.custom_op(
            f"benchmark::{each.__name__}", each, mutates_args=written, device_types="cuda"
        )
        for each, written in [(add, ()), (add_with_workspace, ()), (add_into, ("y",))]
    }
    ops["custom_add"].register_autograd(lambda _, gradient: (gradient.clone(), gradient.clone()))
    return ops


def run(folder):
    path = mxshim.build([Path(__file__).with_name("gpu_ops.cu")], folder / "libgpu.so")
    lib, launch = mxshim.load(path), ctypes.CDLL(str(path)).launch_add
    launch.argtypes, launch.restype = [*[ctypes.c_void_p] * 4, ctypes.c_int64], None
    bench = Bench(
        torch=torch,
        finish=torch.cuda.synchronize,
        lib=lib,
        unzeroed=mxshim.load(path, zero_outputs=False),
        wrapped=mxshim.torch.wrap(lib.add),
        launch=launch,
        **custom_ops(launch),
    )
    group = "Simulated" if SIMULATED else torch.cuda.get_device_name().split()[1]
    for size, rows in ROWS.items():
        bench.run(DATA.format(size=size))
        for title, row in rows.items():
            measure(group, title, size, row, bench)
    with torch.cuda.stream(side := torch.cuda.Stream()):
        bench.run(DATA.format(size=16))
        bench.run(f"arguments = ({side.cuda_stream}, *arguments[1:])")
        measure(group, "add, on a side stream", 16, ROWS[16]["add"], bench)
