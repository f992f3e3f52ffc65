"""The same library and inputs through real MXNet 1.9.1: the results must match bit for bit."""

import numpy as np
import pytest
from support import ROOT, build_cached, run_python

import mxshim

pytestmark = pytest.mark.oracle

# Runs in both interpreters. Each supplies `call`, `grads`, `sequence` and `seed`.
CASES = """
rng = np.random.RandomState(0)
a, b, c, d = rng.standard_normal((4, 5, 7)).astype("f4")
results = {}
results["scale"] = call("scale", a, factor=0.1)
results["mul_div"] = call("mul_div", a, b) + grads("mul_div", [a, b], [c, d])
results["rms_norm"] = call("rms_norm", a, b[0], eps=1e-3) + grads("rms_norm", [a, b[0]], [c])
results["workspace"] = call("reverse", a, bytes=0)
results["mutation"] = [target := a.copy(), *call("add_in_place", target, b)]
results["one-call state"] = call("accumulate", a, start=3) + grads("accumulate", [a], [c])
results["kept state"] = sequence("moving_average", [a, b, c], decay=0.7)
for dtype in ["f2", "f4", "f8", "u1", "i1", "i4", "i8"]:
    results[dtype] = call("same", abs(9 * a).astype(dtype))
for number in [42, 0, -3, 2**31 - 1]:
    seed(number)
    results[f"seed {number}"] = call("draw", size=3000) + call("draw", size=5)
values = [True, None, 1, 1.0, 1e-7, "é", (3,), [1, (2.5, "s")], np.dtype("f2"), np.int8(3)]
values += [(np.int64(1), np.True_, np.str_("s")), {"k": np.float32(0.1)}]
for kind in (np.float16, np.float32, np.float64):
    with np.errstate(over="ignore"):
        numbers = [kind(x) for x in (0, 1e-4, 1e-5, -0.1, 1000, 1e7, 123456789, 1e16, np.nan)]
    values += [*numbers, tuple(numbers)]
for index, value in enumerate(values):
    results[f"attribute {index}"] = call("echo", value=value)
results = {f"{name} {i}": x for name, arrays in results.items() for i, x in enumerate(arrays)}
"""

MXNET = """
import mxnet as mx
for path in sys.argv[2:]:
    mx.library.load(path, verbose=False)
seed = mx.random.seed

def listed(result):
    return list(result) if isinstance(result, list) else [result]

def call(name, *inputs, **attrs):
    arrays = [mx.nd.array(x, dtype=x.dtype) for x in inputs]
    outputs = [y.asnumpy() for y in listed(getattr(mx.nd, name)(*arrays, **attrs))]
    for x, array in zip(inputs, arrays):
        x[...] = array.asnumpy()
    return outputs

def grads(name, inputs, gradients):
    arrays = [mx.nd.array(x) for x in inputs]
    for array in arrays:
        array.attach_grad()
    with mx.autograd.record():
        outputs = listed(getattr(mx.nd, name)(*arrays))
    mx.autograd.backward(outputs, [mx.nd.array(g) for g in gradients])
    return [array.grad.asnumpy() for array in arrays]

def sequence(name, inputs, **attrs):
    symbol = getattr(mx.sym, name)(mx.sym.var("x"), **attrs)
    executor = symbol.bind(mx.cpu(), [mx.nd.array(inputs[0])])
    return [executor.forward(x=x)[0].asnumpy() for x in inputs]
"""


def test_results_equal_mxnets(mxnet_python, library_path, pytestconfig, tmp_path):
    paths = [library_path(), build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc")]
    saved = tmp_path / "mxnet.npz"
    run_python(
        MXNET + CASES + "np.savez(sys.argv[1], **results)", saved, *paths, python=mxnet_python
    )
    ops = {name: op for path in paths for name, op in mxshim.load(path).ops.items()}

    def call(name, *inputs, **attrs):
        result = ops[name](*inputs, **attrs)
        return list(result) if isinstance(result, tuple) else [result]

    def grads(name, inputs, gradients):
        return list(ops[name].vjp(*inputs)[1](*gradients))

    def sequence(name, inputs, **attrs):
        with ops[name].create_state(inputs[0], **attrs) as state:
            return [state(x) for x in inputs]

    names = {"np": np, "call": call, "grads": grads, "sequence": sequence, "seed": mxshim.seed}
    exec(CASES, names)
    with np.load(saved) as expected:
        assert sorted(expected) == sorted(names["results"]) and len(expected) > 60
        for name, ours in names["results"].items():
            theirs = expected[name]
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), name
            assert ours.tobytes() == theirs.tobytes(), name
