"""Each limit admits what it says, and refuses more quickly and clearly."""

import numpy as np
import pytest
from support import f32

import mxshim
from mxshim import TensorSpec, packet

pytestmark = pytest.mark.usefixtures("capped")
X = f32(1, 2)


def test_inputs_and_outputs(lib):
    inputs = [f32(index) for index in range(4096)]
    outputs, pullback = lib.same.vjp(*inputs, inputs=4096, outputs=4096)
    assert np.array_equal(outputs, inputs) and np.array_equal(pullback(*outputs), inputs)
    for counts in ({"inputs": 4097}, {"outputs": 4097}):
        with pytest.raises(mxshim.OpError, match=r"4097 .*each must be 0 to 4096"):
            lib.same(X, **counts)


def test_dimensions(lib):
    assert lib.same(np.ones((1,) * 32, "f4")).ndim == 32
    assert lib.same.infer(TensorSpec(2**32 - 1))[0].shape == (2**32 - 1,)
    for shape in [(1,) * 33, (2**32,)]:
        with pytest.raises(ValueError, match="up to 32 dimensions, each up to 4294967295"):
            lib.same.infer(TensorSpec(shape))


def doubled(times):
    value = [0]
    for _ in range(times):
        value = [value, {"again": value}]
    return value


TOO_LARGE = {
    "by a byte": lambda: {"value": "x" * (2**20 - 6)},
    "in UTF-8": lambda: {"value": "é" * 2**19},
    "together": lambda: {"value": "x" * 2**19, "other": "x" * 2**19},
    "by name": lambda: {"x" * 2**20: 1},
    "by number": lambda: {"attrs": {f"name{index}": 0 for index in range(2**17)}},
    "wide": lambda: {"value": ["x" * 2**19] * 2**20},
    "deep": lambda: {"value": doubled(60)},
}


@pytest.mark.parametrize("keywords", TOO_LARGE.values(), ids=TOO_LARGE)
def test_attribute_size(lib, keywords):
    assert lib.echo(value="x" * (2**20 - 7)).size == 2**20 - 7  # the name and two NULs count
    with pytest.raises(ValueError, match=r"^echo: attribute .{1,70}: .* up to 1 MiB in all$"):
        lib.echo(**keywords())


def test_kernel_length():
    def negated(x, times):
        for _ in range(times):
            x = -x
        return x

    assert packet.kernel(lambda x: negated(x, 9998))(X).tolist() == [1, 2]
    for function, scalars in [
        (lambda x: negated(x, 9999), 0),
        (lambda x: negated(x, 200_000), 0),
        (lambda x: [x.sum()] * 200_000, 0),
        (lambda x, *numbers: x * numbers[-1], 40_000),
    ]:
        with pytest.raises(ValueError, match="up to 10000 operations"):
            packet.kernel(function)(X, *[1.0] * scalars)


def test_kernel_arrays():
    total = packet.kernel(lambda *arrays: sum(arrays))
    assert total(*[X] * 31).tolist() == [31, 62]
    for count in (32, 100):
        with pytest.raises(ValueError, match="up to 32 arrays"):
            total(*[X] * count)


def test_the_caps_can_fail(capped):
    with pytest.raises(MemoryError):
        np.empty(2**31, np.uint8)
    capped(seconds=0.01)
    with pytest.raises(pytest.fail.Exception, match="processor time"):
        while True:
            pass
