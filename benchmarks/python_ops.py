"""Operators written in Python, beside torch.library.custom_op and mx.operator.CustomOp."""

import peers
from report import SIZES, measure, note_growth
from timing import Bench

OURS = """
import numpy as np
import mxshim

@mxshim.register(name="python_add")
class stateful(mxshim.StatefulOp):
    num_inputs = 2
    def __init__(self, step: int = 0):
        pass
    def forward(self, inputs, outputs):
        np.add(inputs[0], inputs[1], out=outputs[0])

@mxshim.register
def function(a, b):
    return a + b

@mxshim.register
class returning(mxshim.StatefulOp):
    num_inputs = 2
    def forward(self, inputs, outputs):
        return inputs[0] + inputs[1]
"""
LOCAL = """
import itertools
import torch

@torch.library.custom_op("bench::add", mutates_args=())
def torch_add(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return a + b

@torch.library.custom_op("bench::add_step", mutates_args=())
def torch_add_step(a: torch.Tensor, b: torch.Tensor, step: int) -> torch.Tensor:
    return a + b

state, returns, steps = stateful.create_state(), returning.create_state(), itertools.count()
"""
MXNET = """
import itertools
steps = itertools.count()
mx.library.load(mxshim.provider_path(), verbose=False)

class Add(mx.operator.CustomOp):
    def forward(self, is_train, req, in_data, out_data, aux):
        nd.elemwise_add(in_data[0], in_data[1], out=out_data[0])

@mx.operator.register("add")
class AddProp(mx.operator.CustomOpProp):
    def __init__(self, step="0"):
        super().__init__()
    def list_arguments(self):
        return ["a", "b"]
    def create_operator(self, ctx, shapes, dtypes):
        return Add()
"""
DATA = "a, b = np.random.default_rng(0).random((2, {size}), np.float32)\n"
LOCAL_DATA = "ta, tb = torch.from_numpy(a), torch.from_numpy(b)"
MXNET_DATA = """
a, b = nd.array(a), nd.array(b)
inputs = mx.sym.var("a"), mx.sym.var("b")
custom = mx.sym.Custom(*inputs, op_type="add").bind(mx.cpu(), [a, b])
served = mx.sym.python_add(*inputs).bind(mx.cpu(), [a, b])
"""

CUSTOM = "nd.Custom(a, b, op_type='add')"
ROWS = {
    "call on a live state": {
        "mxshim": "state(a, b)",
        "custom_op": "torch_add(ta, tb)",
        "MXNet": "custom.forward()",
    },
    "plain function": {
        "mxshim": "function(a, b)",
        "custom_op": "torch_add(ta, tb)",
        "Floor": "a + b",
    },
    "a state that returns its result": {
        "mxshim": "returns(a, b)",
        "custom_op": "torch_add(ta, tb)",
        "Floor": "a + b",
    },
    "create, call, destroy": {"mxshim": "stateful.create_state()(a, b)", "MXNet": CUSTOM},
    "the same, as a plain call": {"mxshim": "stateful(a, b)", "MXNet": CUSTOM},
    "new attribute on each call": {
        "mxshim": "stateful(a, b, step=next(steps))",
        "custom_op": "torch_add_step(ta, tb, next(steps))",
        "MXNet": "nd.Custom(a, b, op_type='add', step=next(steps))",
    },
}
ROWS_IN_MXNET = {
    "inside MXNet, `mx.nd`": {"mxshim": "nd.python_add(a, b)", "MXNet": CUSTOM},
    "inside MXNet, executor": {"mxshim": "served.forward()", "MXNet": "custom.forward()"},
}
EVERY_SIZE = ("call on a live state", "plain function", "a state that returns its result")


def run(folder):
    local = Bench(OURS + LOCAL)
    peers.install_beside_mxnet()
    with peers.mxnet_bench() as mxnet:
        mxnet.run(OURS + MXNET)
        for size in SIZES:
            local.run(DATA.format(size=size) + LOCAL_DATA)
            mxnet.run(DATA.format(size=size) + MXNET_DATA)
            for table, ours in [(ROWS, local), (ROWS_IN_MXNET, mxnet)]:
                for title, row in table.items():
                    if size == 16 or title in EVERY_SIZE:
                        measure(
                            "Python operator", title, size, row, local, mxshim=ours, MXNet=mxnet
                        )
    local.run(DATA.format(size=16))
    note_growth(local, "Python states", "stateful.create_state()(a, b)", 100_000)
