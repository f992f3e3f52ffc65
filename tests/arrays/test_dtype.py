"""DataType and Device."""

import pickle
import random

import numpy as np
import pytest

import mxshim
from mxshim import DataType, Device


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("float32x4", (2, 32, 4)),
        ("int8", (0, 8, 1)),
        ("uint4x16", (1, 4, 16)),
        ("bool", (1, 1, 1)),
        ("boolx4", (1, 1, 4)),
        ("bool8", (6, 8, 1)),
        ("bfloat16", (4, 16, 1)),
        ("complex128", (5, 128, 1)),
        ("custom[130]8", (130, 8, 1)),
    ],
)
def test_names(name, fields):
    parsed = DataType(name)
    assert (parsed.code, parsed.bits, parsed.lanes) == fields and str(parsed) == name
    assert {parsed: 1}[DataType(*fields)] and pickle.loads(pickle.dumps(parsed)) == parsed


def test_any_data_type_survives_printing():
    rng = random.Random(0)
    for _ in range(2000):
        each = DataType(*(rng.randrange(rng.choice([8, limit])) for limit in (256, 256, 2**16)))
        assert DataType(str(each)) == each


@pytest.mark.parametrize("letter", "?bhilqBHILQefdFD")
def test_to_and_from_numpy(letter):
    dtype = np.dtype(letter)
    assert str(DataType(dtype)) == dtype.name and DataType(dtype.name).to_numpy() == dtype
    assert np.zeros(1, DataType(dtype.type)).dtype == dtype


def test_refusals():
    for name in [
        "",
        "float32x",
        "flot32",
        "int256",
        "int8x70000",
        "custom[1]",
        "int٣",
        "x" * 10**6,
    ]:
        with pytest.raises(ValueError, match=r"not a data type|no DLDataType"):
            DataType(name)
    for name in ["float32x4", "bfloat16", "int4", "float128", "handle"]:
        with pytest.raises(TypeError, match="NumPy has no dtype"):
            DataType(name).to_numpy()
    with pytest.raises(TypeError, match="no DLDataType"):
        DataType(np.dtype("M8[s]"))


def test_a_data_type_serves_operators(lib):
    assert lib.echo(value=DataType("float16")).tobytes() == b"float16"
    assert mxshim.TensorSpec(2, DataType("int8")).dtype == np.int8


def test_devices():
    assert Device("gpu", 1) == Device("cuda:1") == Device(2, 1) != Device("cpu")
    assert repr(Device(2, 1)) == "Device('gpu', 1)"
    for arguments in [("tpu",), ("gpu:x",), (2**31,)]:
        with pytest.raises(ValueError, match="device"):
            Device(*arguments)
