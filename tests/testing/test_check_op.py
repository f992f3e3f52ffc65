"""`check_op`, on operators of a library and in Python."""

import re

import numpy as np
import pytest

import mxshim
from mxshim import TensorSpec
from mxshim.testing import CheckFailed, check_op

hoard = []


class NoisySquare(mxshim.StatefulOp):
    def __init__(self, seed: float = 2, leaks: bool = False):
        self.exponent, self.leaks = seed, leaks

    def forward(self, inputs, outputs):
        outputs[0] += inputs[0] ** 2 + np.random.rand()

    def backward(self, out_grads, inputs, outputs, in_grads):
        return self.exponent * inputs[0] * out_grads[0]

    def destroy(self):
        if self.leaks:
            hoard.append(self)


def past_the_end(x):
    return np.lib.stride_tricks.as_strided(x, (x.size + 1,))[1:].copy()


def hoarder(x):
    hoard.append(bytes(500))
    return x


def test_options_of_the_load_reach_the_child(library_path):
    op = mxshim.load(library_path("planted"), alignment=64).stateless
    assert "alignment" in check_op(op, [1, 2, 3], alignment=64, traps=1).ruled_out


def test_a_python_class():
    with pytest.raises(CheckFailed, match="finite differences give") as failure:
        check_op(mxshim.register(NoisySquare), TensorSpec(4), attrs={"seed": 3})
    assert [each.kind for each in failure.value.report.findings] == ["gradient"]


@pytest.mark.slow
def test_python_states_that_are_sound_and_that_leak():
    op = mxshim.register(NoisySquare)
    assert {"gradient", "leak", "varies"} <= set(check_op(op, TensorSpec(4), trials=100).ruled_out)
    (finding,) = check_op(op, TensorSpec(4), leaks=True, allow=["leak"]).allowed
    assert (finding.kind, finding.phase) == ("leak", "destructor")


def test_a_leak_of_python_objects_is_measured():
    (finding,) = check_op(mxshim.register(hoarder), TensorSpec(4), allow=["leak"]).allowed
    assert 500 < int(re.search(r"about (\d+) bytes", finding.detail)[1]) < 600


def test_a_python_function_is_guarded_too():
    with pytest.raises(CheckFailed, match="reads past the end of input 0"):
        check_op(mxshim.register(past_the_end), TensorSpec(4))


def test_wrong_calls(lib):
    with pytest.raises(ValueError, match="cannot be sent to another process"):
        check_op(mxshim.register(lambda x: x, name="anonymous"), [1])
    with pytest.raises(TypeError, match="takes an Op"):
        check_op(lib, [1])
    with pytest.raises(ValueError, match="only dense ones"):
        check_op(lib.same, mxshim.RowSparse.from_dense([[1]]))
    with pytest.raises(ValueError, match="too large"):
        check_op(lib.same, TensorSpec((10**6, 10**6)))
