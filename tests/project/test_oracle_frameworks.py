"""Values and gradients through PyTorch and JAX against real MXNet 1.9.1's, bit for bit."""

import numpy as np
import pytest
from support import assert_array_equal, run_python

pytestmark = pytest.mark.oracle

MXNET = """
import mxnet as mx
path, name, count, file = sys.argv[1:]
mx.library.load(path, verbose=False)
data = [mx.nd.array(each) for each in np.load(file)]
inputs, gradients = data[: int(count)], data[int(count) :]
for each in inputs:
    each.attach_grad()
with mx.autograd.record():
    outputs = getattr(mx.nd, name)(*inputs)
outputs = outputs if isinstance(outputs, list) else [outputs]
mx.autograd.backward(outputs, gradients)
np.save(file, [each.asnumpy() for each in outputs + [x.grad for x in inputs]])
"""


@pytest.fixture(params=[("mul_div", 2), ("accumulate", 1)], ids=lambda each: each[0])
def case(request, mxnet_python, lib, tmp_path):
    """An operator, its number of inputs, those and the output gradients, and MXNet's results."""
    name, count = request.param
    data = np.random.default_rng(0).standard_normal((2 * count, 5, 7), "f4")
    np.save(file := tmp_path / "arrays.npy", data)
    run_python(MXNET, lib.path, name, count, file, python=mxnet_python)
    return lib.ops[name], count, data, np.load(file)


def test_jax(case):
    jax, (op, count, data, expected) = pytest.importorskip("jax"), case
    f = pytest.importorskip("mxshim.jax").wrap(op)

    def both(data):
        outputs, pullback = jax.vjp(lambda *x: jax.tree.leaves(f(*x)), *data[:count])
        return [*outputs, *pullback(list(data[count:]))]

    for results in (both(data), jax.jit(both)(data)):
        assert_array_equal(np.array(results), expected, strict=True)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_pytorch(case):
    torch, (op, count, data, expected) = pytest.importorskip("torch"), case
    f = pytest.importorskip("mxshim.torch").wrap(op)
    inputs = [torch.tensor(each, requires_grad=True) for each in data[:count]]
    for each in (f, torch.compile(lambda *x: f(*x), fullgraph=True, backend="aot_eager")):
        outputs = each(*inputs) if count > 1 else (each(*inputs),)
        gradients = torch.autograd.grad(outputs, inputs, list(torch.tensor(data[count:])))
        results = torch.stack([*outputs, *gradients]).detach().numpy()
        assert_array_equal(results, expected, strict=True)
