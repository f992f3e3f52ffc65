"""Calling stateless operators: inputs in every form, out=, mutation, workspace."""

import array

import numpy as np
import pytest
from support import assert_array_equal, f32, misaligned

import mxshim
from mxshim import TensorSpec

BASE = np.arange(1, 25, dtype=np.float32).reshape(4, 6)


def read_only(values):
    values = values.copy()
    values.flags.writeable = False
    return values


WRITABLE_FORMS = {
    "plain": np.copy,
    "transposed": lambda a: a.T.copy().T,
    "reversed": lambda a: a[::-1, ::-1].copy()[::-1, ::-1],
    "strided": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "misaligned": misaligned,
    "offset": lambda a: np.concatenate([f32(0), a.ravel()])[1:].reshape(a.shape),
    "byte-swapped": lambda a: a.astype(a.dtype.newbyteorder()),
    "subclass": lambda a: a.copy().view(type("Sub", (np.ndarray,), {})),
}
FORMS = {**WRITABLE_FORMS, "read-only": read_only, "list": np.ndarray.tolist, "buffer": memoryview}


def test_every_abi_runs_forward_and_backward(any_abi):
    y, pullback = any_abi.scale.vjp(BASE, factor=2.5)
    assert_array_equal(y, 2.5 * BASE, strict=True)
    assert_array_equal(pullback(BASE)[0], 2.5 * BASE, strict=True)
    assert_array_equal(any_abi.add(BASE, BASE), 2 * BASE, strict=True)


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_input_in_any_form(lib, form):
    for _ in range(2):  # the second call replays
        y = lib.add(form(BASE), BASE)
        assert type(y) is np.ndarray
        assert_array_equal(y, 2 * BASE, strict=True)


@pytest.mark.parametrize("form", WRITABLE_FORMS.values(), ids=WRITABLE_FORMS)
def test_out_and_mutated_input_in_any_form(lib, form):
    out, target = form(BASE), form(BASE)
    for step in (1, 2):
        assert lib.add(BASE, BASE, out=out) is out
        assert_array_equal(out, 2 * BASE)
        assert_array_equal(lib.add_in_place(target, BASE), step * BASE)
        assert_array_equal(target, (step + 1) * BASE)


@pytest.mark.parametrize(
    "x",
    [np.broadcast_to(f32(1, 2, 3), (5, 3)), np.float32(3), np.zeros((0, 3), "f4"), f32(3)[0, ...]],
    ids=["broadcast", "scalar", "empty", "0-d"],
)
def test_odd_shapes(lib, x):
    assert_array_equal(lib.add(x, x), np.asarray(x + x), strict=True)
    assert_array_equal(lib.add(x, x, out=np.ones(x.shape, "f4")), x + x)


def test_memory_maps(lib, tmp_path):
    np.save(tmp_path / "x.npy", BASE)
    source = np.load(tmp_path / "x.npy", mmap_mode="r")
    out = np.memmap(tmp_path / "y", np.float32, "w+", shape=BASE.shape)
    assert lib.add(source, source, out=out) is out
    out.flush()
    assert_array_equal(np.fromfile(tmp_path / "y", np.float32), 2 * BASE.ravel())
    assert lib.probe(source)[0] == source.ctypes.data


def test_python_data_is_float32_and_arrays_keep_their_dtype(lib):
    assert_array_equal(lib.same([[1, 2], [3, 4]]), f32([1, 2], [3, 4]), strict=True)
    assert lib.same(2.5).dtype == np.float32
    assert lib.same(np.float64(2.5)).dtype == np.float64
    assert lib.same(array.array("i", [1])).dtype == np.int32


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i1", "i4", "l", "q"])
def test_every_dtype(lib, dtype):
    assert_array_equal(lib.same(BASE.astype(dtype)), BASE.astype(dtype), strict=True)


@pytest.mark.parametrize(("inputs", "outputs"), [(1, 0), (1, 3), (12, 1), (300, 300)])
def test_any_arity(lib, inputs, outputs):
    arrays = [BASE + i for i in range(inputs)]
    for _ in range(2):
        result = lib.same(*arrays, inputs=inputs, outputs=outputs)
        assert isinstance(result, np.ndarray if outputs == 1 else tuple)
        result = [result] if outputs == 1 else result
        assert [y[0, 0] for y in result] == [1 + i % inputs for i in range(outputs)]


def test_several_outs(lib):
    for kind in (tuple, list, tuple, list):
        outs = kind([np.empty_like(BASE), misaligned(BASE)])
        result = lib.mul_div(BASE, BASE, out=outs)
        assert result[0] is outs[0] and result[1] is outs[1]
        assert_array_equal(result, [BASE * BASE, np.ones_like(BASE)])


def test_outputs_start_zeroed_unless_opted_out(lib, library_path):
    for size in (16, 100_000):
        x = np.ones(size, np.float32)
        for _ in range(3):
            lib.add(x, x)  # leaves dirt for the allocator to hand back
            assert not lib.nothing(x).any()
        assert not lib.nothing(x, out=x.copy()).any()
    unzeroed = mxshim.load(library_path(), zero_outputs=False)
    for out in (BASE.copy(), misaligned(BASE)):
        assert_array_equal(unzeroed.add(BASE, BASE, out=out), 3 * BASE)


@pytest.mark.parametrize("shift", [0, 4, -4])
def test_out_overlapping_an_input(lib, shift):
    lib.add(np.zeros(16, "f4"), np.zeros(16, "f4"), out=np.zeros(16, "f4"))  # a plan to replay
    memory = np.arange(32, dtype=np.float32)
    x, out = memory[8:24], memory[8 + shift : 24 + shift]
    expected = x + x
    assert_array_equal(lib.add(x, x, out=out), expected)


def test_mutated_input_overlapping_others(lib):
    memory = np.arange(12, dtype=np.float32)
    expected = memory[:8] + memory[4:]
    lib.add_in_place(memory[:8], memory[4:])
    assert_array_equal(memory[:8], expected)
    for x in (BASE.copy(), misaligned(BASE)):  # the output is written last
        assert_array_equal(lib.add_in_place(x, BASE, out=x), BASE)


def test_conforming_arrays_are_not_copied(lib):
    x, out = np.zeros(4_000_000, np.float32), np.zeros(6, np.int64)
    for _ in range(2):
        facts = lib.probe(x, out=out)
        assert (facts[0], facts[2]) == (x.ctypes.data, out.ctypes.data)


@pytest.mark.parametrize("alignment", [16, 64, 4096])
def test_every_buffer_is_aligned(library_path, alignment):
    lib = mxshim.load(library_path(), alignment=alignment)
    memory = np.zeros(64, np.float32)
    for offset in range(20):
        for out in (None, np.zeros(7, np.int64)[1:]):
            assert not (lib.probe(memory[offset:][:8], out=out)[[0, 2, 4]] % alignment).any()
    assert_array_equal(lib.add(BASE, BASE), 2 * BASE, strict=True)


def test_version_ids_never_repeat(lib):
    assert len({version for _ in range(10) for version in lib.probe(BASE)[[1, 3]]}) == 20


def test_workspaces_do_not_alias(lib):
    assert_array_equal(lib.reverse(BASE.ravel()), BASE.ravel()[::-1])
    assert lib.reverse(f32()).size == 0


def test_infer_runs_no_kernel(lib, faulty):
    huge = TensorSpec((2**32 - 1, 1000), "float32")
    assert lib.mul_div.infer(huge, huge) == (huge, huge)
    (spec,) = faulty.stateless.infer(BASE.astype(">i4"), at="forward", how="fail")
    assert repr(spec) == "TensorSpec((4, 6), 'int32')"
    assert lib.draw.infer(size=5) == (TensorSpec(5, np.int64),)


SWAPPED = BASE.astype(">f4")
MISTAKES = [
    (lambda lib: lib.add(BASE), TypeError, r"add takes 2 input\(s\), but got 1"),
    (lambda lib: lib.same(BASE > 0), TypeError, "same: input 0 has dtype bool"),
    (
        lambda lib: lib.same(BASE.astype("u2")),
        TypeError,
        "same: input 0 has dtype uint16",
    ),
    (lambda lib: lib.add(BASE, BASE.astype("f8")), TypeError, "add: input 1 is float64.*float32"),
    (lambda lib: lib.add(BASE, BASE.T), ValueError, r"add: input 1 .*\(6, 4\).*needs \(4, 6\)"),
    (
        lambda lib: lib.same(np.broadcast_to(f32(1), 2**32)),
        ValueError,
        "same: .*4294967296",
    ),
    (
        lambda lib: lib.same.infer(TensorSpec([1] * 33)),
        ValueError,
        "same: .*32 dimensions",
    ),
    (
        lambda lib: lib.same([1, None]),
        TypeError,
        "same: input 0 .*not an array of numbers",
    ),
    (lambda lib: lib.same("1"), TypeError, "same: input 0 .*not an array of numbers"),
    (lambda lib: lib.same(TensorSpec(2)), TypeError, "same: input 0 is a TensorSpec"),
    (
        lambda lib: lib.same(np.ma.array(BASE)),
        TypeError,
        "same: input 0 is a masked array",
    ),
    (
        lambda lib: lib.same(BASE, out=BASE.T.copy()),
        ValueError,
        r"same: out= has float32\[6, 4\]",
    ),
    (
        lambda lib: lib.same(BASE, out=BASE.astype("f8")),
        TypeError,
        "same: out= has float64",
    ),
    (
        lambda lib: lib.same(BASE, out=BASE.tolist()),
        TypeError,
        "same: out= takes dense arrays",
    ),
    (lambda lib: lib.same(BASE, out=()), ValueError, "same: out= has 0 array"),
    (
        lambda lib: lib.same(BASE, out=read_only(BASE)),
        ValueError,
        "same .*out=.* is read-only",
    ),
    (lambda lib: lib.mul_div(BASE, BASE, out=(SWAPPED,) * 2), ValueError, "mul_div .*share memory"),
    (lambda lib: lib.add_in_place(read_only(BASE), BASE), ValueError, "input 0.* is read-only"),
    (lambda lib: lib.add_in_place([1.0], [1.0]), TypeError, "add_in_place changes input 0 in"),
    (lambda lib: lib.add_in_place(BASE, BASE, also=1), ValueError, "input 0 and input 1.*share"),
    (lambda lib: lib.same.vjp(BASE, out=BASE), TypeError, r"same.vjp\(\) takes no out="),
]


@pytest.mark.filterwarnings("ignore:Creating an ndarray from ragged")  # NumPy 1.23 only warns
def test_a_ragged_list(lib):
    with pytest.raises((TypeError, ValueError), match=r"same: input 0 .*is not an array"):
        lib.same([[1], [2, 3]])


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_are_named_and_change_nothing(lib, mistake, kind, message):
    before = BASE.copy()
    lib.same(BASE, out=BASE.copy()), lib.add_in_place(BASE.copy(), BASE)  # plans to replay
    for _ in range(2):
        with pytest.raises(kind, match=message):
            mistake(lib)
    assert_array_equal(BASE, before)


def test_recycled_results_are_like_new_ones(lib):
    sizes = [2**16 + 4 * step for step in range(12)]
    seen = set()
    for size in [*sizes, *[sizes[0]] * 4, *sizes[:3] * 3]:
        x = np.full(size, 7, "f4")
        held = [lib.same(x) for _ in range(3)]
        addresses = {each.ctypes.data for each in held}
        assert len(addresses) == 3 and all((each == 7).all() for each in held)
        del held
        zeros = lib.nothing(x)
        seen.add(zeros.ctypes.data in addresses)
        assert not zeros.any() and zeros.flags.owndata
        zeros.resize(2 * size, refcheck=False)
    assert True in seen
