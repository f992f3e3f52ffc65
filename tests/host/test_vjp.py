"""Gradients."""

import itertools

import numpy as np
import pytest
from numpy.testing import assert_allclose
from support import ROOT, assert_array_equal, build_cached, f32, misaligned

import mxshim
from mxshim._fastcall import fingerprint


def test_backward_gets_gradients_then_inputs_then_outputs(lib):
    a, b, dp, dq = f32(6, 8), f32(2, 4), f32(1, 2), f32(4, 8)
    (p, q), pullback = lib.mul_div.vjp(a, b)
    assert_array_equal([p, q], [a * b, a / b])
    for _ in range(2):
        assert_array_equal(pullback(dp, dq), [dp * b + dq / b, dp * a - dq * a / b**2])


@pytest.mark.parametrize("size", [2, 15, 16, 41, 100_000])
def test_a_changed_input_or_output_never_gives_a_wrong_gradient(lib, size):
    rng = np.random.default_rng(size)
    a, b = rng.uniform(1, 2, (2, size)).astype("f4")
    a, b = a.copy(), b.copy()
    outputs, pullback = lib.mul_div.vjp(a, b)
    expected = pullback(a, a)
    for buffer in (a, b, *outputs):
        kept = buffer.copy()
        one_bit = kept.copy()
        one_bit.view("u4")[rng.integers(size)] ^= 1
        for changed in (one_bit, -kept, kept[::-1], np.roll(kept, 1)):
            buffer[...] = changed
            with pytest.raises(ValueError, match=r"mul_div: .*changed in place after vjp"):
                pullback(a, a)
        buffer[...] = kept
    assert_array_equal(pullback(a, a), expected)


@pytest.mark.parametrize(
    "gradient",
    [np.ones(3), [1, 1, 1], np.broadcast_to(f32(1), 3), misaligned(np.ones(3, ">f4"))],
    ids=["float64", "list", "broadcast", "swapped"],
)
def test_gradient_in_any_form(lib, gradient):
    _, pullback = lib.scale.vjp(f32(1, 2, 3).astype(">f4"), factor=3)
    assert_array_equal(pullback(gradient)[0], f32(3, 3, 3), strict=True)


def test_vjp_mutates_what_a_call_would(lib):
    x = f32(1, 2)
    y, pullback = lib.add_in_place.vjp(x, f32(10, 10))
    assert_array_equal([y, x], [[1, 2], [11, 12]])
    lib.add_in_place(x, x)
    assert_array_equal(pullback(y)[1], [11, 12])  # this backward echoes the input that it is given
    x.flags.writeable = False
    with pytest.raises(ValueError, match="input 0, which is read-only"):
        lib.add_in_place.vjp(x, x)


def test_wrong_gradients(lib):
    _, pullback = lib.scale.vjp(f32(1, 2), factor=3)
    with pytest.raises(ValueError, match=r"scale: gradient 0 has shape \(1,\).*\(2,\)"):
        pullback(f32(1))
    with pytest.raises(TypeError, match=r"scale: .*one gradient for each output.*got 2"):
        pullback(f32(1, 2), f32(1, 2))
    with pytest.raises(TypeError, match="scale: gradient 0 is complex128"):
        pullback(np.ones(2, complex))


def test_forward_only_operators(lib):
    with pytest.raises(mxshim.OpError, match="add is forward-only"):
        lib.add.vjp(f32(1), f32(1))
    _, pullback = lib.accumulate.vjp(f32(1), forward_only=True)
    with pytest.raises(mxshim.OpError, match=r"accumulate.*backward.*does not support backward"):
        pullback(f32(1))


def test_the_example_gradient_matches_finite_differences(pytestconfig):
    lib = mxshim.load(build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc"))
    x, weight, dy, step_x, step_w = (
        np.random.default_rng(seed).normal(size=shape).astype("f4")
        for seed, shape in enumerate([(5, 7), 7, (5, 7), (5, 7), 7])
    )

    def reference(h):
        moved = x + h * step_x.astype("f8")
        rms = np.sqrt((moved**2).mean(-1, keepdims=True) + 0.1)
        return (weight + h * step_w.astype("f8")) * moved / rms

    y, pullback = lib.rms_norm.vjp(x, weight, eps=0.1)
    dx, dweight = pullback(dy)
    assert_allclose(y, reference(0), rtol=1e-5)
    slope = (dy * (reference(1e-6) - reference(-1e-6))).sum() / 2e-6
    assert_allclose((dx * step_x).sum() + dweight @ step_w, slope, rtol=1e-4)


def test_a_fingerprint_that_threads_share_covers_every_byte_in_its_place():
    x = np.random.default_rng(0).integers(256, size=2**21 + 77, dtype=np.uint8)
    seen = {fingerprint(x) for _ in range(20)}
    assert len(seen) == 1
    places = [0, 2**17 - 1, 2**17, 2**20 + 300, 2**21 - 1, 2**21, len(x) - 1]
    for place in places:
        x[place] ^= 1
        seen.add(fingerprint(x))
    x[: 2**18] = np.roll(x[: 2**18], 2**17)
    assert len({*seen, fingerprint(x)}) == len(places) + 2


def test_ordinary_changes_all_show_in_the_fingerprint():
    rng = np.random.default_rng(0)
    for x in (rng.random(4096, "f4"), np.ones(4096, "f4"), np.arange(4096), np.zeros(4096)):
        changed = [-x, x + 1, 2 * x, x[::-1], np.roll(x, 1), np.roll(x, 32), np.roll(x, 64)]
        for first, gap in itertools.product(range(2), range(1, 130)):
            changed.append(pair := x.copy())
            pair[[first, first + gap]] *= -1
        distinct = {each.tobytes(): each for each in [x, *changed]}.values()
        assert len({fingerprint(np.ascontiguousarray(each)) for each in distinct}) == len(distinct)
