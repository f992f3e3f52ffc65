"""What needs nvcc, but no GPU."""

import ctypes
import shutil

import numpy as np
import pytest
from support import OPS, ROOT, assert_array_equal, cuda_library

import mxshim
from mxshim.abi import ffi
from mxshim.cuda import philox

EXAMPLE = ROOT / "examples" / "dropout.cu"


@pytest.mark.slow
def test_the_example_builds_anywhere_and_runs_on_the_cpu(pytestconfig, tmp_path):
    cuda_library(pytestconfig, OPS / "philox_reference.cu")
    folder = tmp_path / "a (é) b"
    folder.mkdir()
    path = mxshim.build(shutil.copy(EXAMPLE, folder / "c d.cu"), folder / "e f.so")
    op = mxshim.load(path).exact_dropout
    assert op.devices == ("cpu", "gpu")
    mxshim.seed(0)
    y, pullback = op.vjp(np.ones(4000, "f4"), p=0.25)
    assert y.mean() == pytest.approx(1, 1e-4) and (y == 0).mean() == pytest.approx(0.25, abs=0.03)
    assert_array_equal(pullback(np.full(4000, 2))[0], 2 * y)
    runtime = op._op.registration.library.cuda_runtime  # which nvcc hid
    assert ffi.string(runtime.error_text(9)) == b"invalid configuration argument"


@pytest.mark.slow
def test_philox_states_have_curands_bytes(pytestconfig):
    path = cuda_library(pytestconfig, OPS / "philox_reference.cu")
    reference = ctypes.CDLL(str(path)).reference_state
    reference.argtypes = [ctypes.c_uint64, ctypes.c_uint64, ctypes.c_void_p]
    for seed, first in [(0, 0), (127 * 42, 0), (2**32 - 1, philox.COUNT), (2**64 - 3, 2**20)]:
        expected = np.empty((philox.COUNT, 64), np.uint8)
        for index, state in enumerate(expected):
            assert reference(seed, first + index, state.ctypes.data) == 64
        assert philox.states(seed, first).tobytes() == expected.tobytes()


def test_the_first_philox_state_gives_the_published_answer():
    # Random123's known-answer test for a zero counter and key.
    assert philox.states(0)[0, 4:8].tolist() == [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]


@pytest.mark.parametrize("name", ["$(touch x)", "`touch x`", 'a"b', "a,b"])
def test_a_path_that_nvcc_would_misread_is_refused(tmp_path, name):
    with pytest.raises(mxshim.BuildError, match="nvcc cannot be given"):
        mxshim.build(EXAMPLE, tmp_path / name / "lib.so")


def test_without_nvcc(tmp_path, monkeypatch):
    monkeypatch.setenv("NVCC", "no-such-nvcc")
    with pytest.raises(mxshim.BuildError, match=r"no CUDA compiler 'no-such-nvcc'; .* set NVCC"):
        mxshim.build(EXAMPLE, tmp_path / "lib.so")
