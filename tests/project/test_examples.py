"""The examples run, and their gradients agree with finite differences."""

import runpy
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ROOT, build_cached, run_python

import mxshim

EXAMPLES = ROOT / "examples"


def numerical_gradient(loss, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    return np.reshape([(loss(x + step) - loss(x - step)) / 2e-6 for step in steps], x.shape)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("quickstart", "[3. 2.]"),
        ("alarm", "None\nover the limit, at 12.0"),
        ("adam", "[ 1. -2.  3.]"),
        ("fir_filter", "[6. 7. 8.]"),
        ("embedding_bag", "[ 9.  12.  15. ]"),
    ],
)
def test_each_runs_as_a_script(name, expected):
    code = "import runpy; runpy.run_path(sys.argv[1], run_name='__main__')"
    assert expected in run_python(code, EXAMPLES / f"{name}.py").stdout


@pytest.mark.parametrize("num_taps", [1, 3, 9])
def test_fir_filter(num_taps):
    op = runpy.run_path(EXAMPLES / "fir_filter.py")["fir_filter"]
    rng = np.random.default_rng(num_taps)
    signal, taps, dy = rng.normal(size=30), rng.normal(size=num_taps), rng.normal(size=5)
    with op.create_state() as stream:
        joined = np.concatenate([stream(chunk, taps) for chunk in np.split(signal, [1, 3, 20])])
    assert_allclose(joined, np.convolve(signal, taps)[:30])

    def last_call(chunk, taps):
        stream = op.create_state()
        stream(signal[:25], taps)
        return stream.vjp(chunk, taps)

    chunk = signal[25:]
    dchunk, dtaps = last_call(chunk, taps)[1](dy)
    assert_allclose(dchunk, numerical_gradient(lambda x: last_call(x, taps)[0] @ dy, chunk), 1e-6)
    assert_allclose(dtaps, numerical_gradient(lambda t: last_call(chunk, t)[0] @ dy, taps), 1e-6)


def test_embedding_bag(tmp_path):
    op = runpy.run_path(EXAMPLES / "embedding_bag.py")["embedding_bag"]
    rng, path = np.random.default_rng(0), tmp_path / "my table.f32"
    table = rng.normal(size=(20, 4)).astype("f4")
    table.tofile(path)
    ids, weights, dy = (
        rng.integers(20, size=(2, 3)),
        rng.normal(size=(2, 3)),
        rng.normal(size=(2, 4)),
    )

    def mapped():
        return bytes(path) in Path("/proc/self/maps").read_bytes()

    with op.create_state(table=path, width=4) as bag:
        y, pullback = bag.vjp(ids, weights)
        assert_allclose(y, (weights[..., None] * table[ids]).sum(1))
        dids, dweights = pullback(dy)
        assert_allclose(
            dweights, numerical_gradient(lambda w: (bag(ids, w) * dy).sum(), weights), 1e-6
        )
        with pytest.raises(IndexError) as still_held:
            bag(ids + 20, weights)
        assert mapped() and not dids.any()
    assert not mapped(), still_held


def test_adam_follows_the_textbook_update():
    op = runpy.run_path(EXAMPLES / "adam.py")["adam"]
    rng = np.random.default_rng(0)
    weight = rng.normal(size=(3, 50))
    expected, m, v = weight.copy(), 0, 0
    with op.create_state(lr=0.1) as step:
        for t, gradient in enumerate(rng.normal(size=(5, 3, 50)), 1):
            step(weight, gradient)
            m, v = 0.9 * m + 0.1 * gradient, 0.999 * v + 0.001 * gradient**2
            expected -= 0.1 * (m / (1 - 0.9**t)) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
    assert_allclose(weight, expected)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_the_library_written_with_packets(pytestconfig, dtype):
    lib = mxshim.load(build_cached(pytestconfig.cache, EXAMPLES / "packet_ops.cc"))
    for width in range(1, 40):
        a, b = np.random.default_rng(width).normal(size=(2, 3, width)).astype(dtype)
        assert_allclose(lib.row_distance(a, b), np.linalg.norm(a - b, axis=-1), 1e-5)
