"""What `--input` and `--attr` accept, and that all else gets a short refusal."""

import io
import os
import pickle
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_array_equal

from mxshim import TensorSpec
from mxshim.cli.operands import parse_attrs, parse_input
from mxshim.dtype import SUPPORTED

fuzz = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def parsed_or_refused(text):
    tracemalloc.start()
    try:
        return parse_input(text)
    except ValueError as error:
        assert str(error).startswith("--input ") and len(str(error).splitlines()) == 1
        assert len(str(error)) < 500
        return None
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 2**22


@pytest.mark.parametrize(
    ("text", "shape", "dtype"),
    [
        ("4x4:float32", (4, 4), "f4"),
        ("3", (3,), "f4"),
        ("0x5:uint8", (0, 5), "u1"),
        ("scalar:float64", (), "f8"),
        (" 2 X 3\N{MULTIPLICATION SIGN}4 : Int64\r\n", (2, 3, 4), "i8"),
    ],
)
def test_specs(text, shape, dtype):
    assert parse_input(text) == TensorSpec(shape, dtype)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *[(text, "such as 4x4:float32") for text in ["", "4,4", "4x", "-1", "1e3", "float32", "²"]],
        *[(text, "must be one of float16") for text in ["4:", "4:float", "4:bool", "4:O"]],
        ("x".join("1" * 33), "up to 32 dimensions"),
        pytest.param("9" * 100_000, "each up to", id="digits"),
        ("1000000x1000000", "too large"),
        ("0x4000000000x4000000000x4000000000", "too large"),
        ("absent.npy", "no such file"),
        (os.devnull, "not a regular file"),
    ],
)
def test_refusals_name_the_cause(text, cause):
    with pytest.raises(ValueError, match=cause):
        parse_input(text)


@fuzz
@given(st.text() | st.text("0123456789x: -.,floatin\0"))
def test_any_text(text):
    parsed_or_refused(text)


@fuzz
@given(
    st.lists(st.integers(0, 9) | st.integers(0, 2**70), min_size=1, max_size=40),
    st.sampled_from(SUPPORTED.split(", ")),
)
def test_any_shape_is_read_exactly_or_refused(shape, dtype):
    spec = parsed_or_refused(f"{'x'.join(map(str, shape))}:{dtype}")
    if spec is None:
        assert len(shape) > 6 or max(shape) > 9
    else:
        assert spec == TensorSpec(shape, dtype) and np.prod(shape, dtype=object) < 2**44


@fuzz
@given(st.lists(st.text() | st.text("ab= ", max_size=4), max_size=3))
def test_any_attributes_are_kept_exactly_or_refused(texts):
    try:
        attrs = parse_attrs(texts)
    except ValueError as error:
        assert str(error).startswith("--attr ")
    else:
        assert [f"{name}={value}" for name, value in attrs.items()] == texts


def test_attributes():
    assert parse_attrs(["axes=(1, 2)", "rule=a=b", "none="]) == {
        "axes": "(1, 2)",
        "rule": "a=b",
        "none": "",
    }
    for texts, cause in [(["a"], "NAME=VALUE"), (["a =1"], "no space"), (["a=1", "a=2"], "twice")]:
        with pytest.raises(ValueError, match=cause):
            parse_attrs(texts)


@pytest.mark.parametrize(
    "array",
    [np.arange(6, dtype=">i4").reshape(2, 3).T, np.zeros((0, 3), "f2"), np.array(2.5)],
    ids=["swapped", "empty", "0-d"],
)
def test_files(array, tmp_path):
    np.save(tmp_path / "a: b.npy", array)
    assert_array_equal(parse_input(str(tmp_path / "a: b.npy")), array, strict=True)


@fuzz
@given(st.integers(0, 140), st.binary(max_size=4) | st.sampled_from([b"9" * 12, b"-", b"O"]))
def test_a_damaged_file(tmp_path_factory, position, damage):
    saved = io.BytesIO()
    np.save(saved, np.ones((2, 3), "f4"))
    content, path = saved.getvalue(), tmp_path_factory.getbasetemp() / "damaged.npy"
    path.write_bytes(content[:position] + damage + content[position + max(len(damage), 1) :])
    array = parsed_or_refused(str(path))
    assert array is None or array.nbytes <= len(content)


def test_a_header_that_claims_terabytes(tmp_path):
    with open(tmp_path / "huge.npy", "wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (10**12,)}
        np.lib.format.write_array_header_1_0(file, header)
    assert parsed_or_refused(file.name) is None


def test_no_file_is_unpickled(tmp_path):
    class Telltale:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "unpickled"),)

    np.save(tmp_path / "objects.npy", np.array([Telltale()]))
    (tmp_path / "pickle.npy").write_bytes(pickle.dumps(Telltale()))
    for name in ("objects.npy", "pickle.npy"):
        with pytest.raises(ValueError, match="not an array of numbers"):
            parse_input(str(tmp_path / name))
    assert not (tmp_path / "unpickled").exists()
