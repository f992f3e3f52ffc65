"""Whatever text or answer comes in, the result is right or the refusal is clear."""

import enum
import os
import re
import shutil
import tempfile
import typing
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import f32

import mxshim
from mxshim import DataType

pytestmark = pytest.mark.usefixtures("capped")


def spliced(*pieces):
    """Text that comes closer to a grammar than random characters would."""
    return st.lists(st.sampled_from(pieces) | st.text(max_size=2), max_size=6).map("".join)


@settings(max_examples=400)
@given(
    spliced("int", "float", "bool", "custom[", "]", "x", "0", "8", "32", "256", "9" * 5000)
    | st.from_regex(r"(u?int|b?float|bool|handle|custom\[[0-9]{1,3}\])[0-9]{0,3}(x[0-9]{1,5})?")
)
def test_dtype_names(name):
    try:
        parsed = DataType(name)
    except ValueError as error:
        assert re.fullmatch(r".{1,60} is not a data type .*|no DLDataType has .*", str(error))
        return
    assert DataType(str(parsed)) == parsed
    try:
        assert parsed.dtype.itemsize * 8 == parsed.bits or parsed.dtype == bool
    except TypeError as error:
        assert str(error) == f"NumPy has no dtype for {parsed}"


LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda items: st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(st.text(), items),
    max_leaves=8,
)


def receiver(annotation):
    """A Python operator with one attribute, and the values that it has been given for it."""
    received = []

    def forward(x, *, value):
        received.append(value)
        return x

    forward.__annotations__["value"] = annotation
    return mxshim.register(forward, name="receiver"), received


def test_attributes_are_spelt_as_str_does_and_read_back(lib):
    op, received = receiver(typing.Any)

    @settings(max_examples=200)
    @given(LITERALS | st.text(st.sampled_from("a\0\ud800\udcffé")))
    def check(value):
        if isinstance(value, str) and re.search("[\0\ud800]", value):
            with pytest.raises(ValueError, match=r"^echo: attribute 'value': .*(NUL|surrogate)"):
                lib.echo(value=value)
            return
        assert lib.echo(value=value).tobytes() == str(value).encode(errors="surrogateescape")
        op(f32(1), value=[value])
        assert repr(received.pop()) == repr([value])

    check()


Colour = enum.Enum("Colour", "red green")
# Each annotation, and the types that it may give.
ANNOTATIONS = {
    typing.Any: object,
    int: int,
    float: float,
    bool: bool,
    complex: complex,
    np.dtype: np.dtype,
    np.int8: np.int8,
    np.float32: np.float32,
    Path: Path,
    Colour: Colour,
    typing.Literal["red", 1]: str | int,
    int | float | None: int | float | None,
    np.int8 | str: np.int8 | str,
    tuple[int, ...]: tuple,
    tuple[int, str]: tuple,
    list[list[float]]: list,
    dict[str, int]: dict,
}
HOSTILE = [
    "(" * 100_000,
    "-" * 100_000 + "1",
    "1+" * 100_000 + "1",
    "a." * 100_000 + "a",
    "9" * 100_000,
    "9" * 400 + "+1j",
    "9**9**9**9",
    "[0] * 10**12",
    "__import__('os').abort()",
    "{[]: 1}",
    "1if 1else 1",
    "'\\d'",
    "(,)f4",
    "1e99",
]
TEXTS = spliced(*"()[]{},:'-. ", "1", "300", "1e99", "j", "inf", "None", "True", "red", "f4")


@pytest.mark.filterwarnings("ignore:overflow:RuntimeWarning", "ignore::DeprecationWarning")
@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("annotation", ANNOTATIONS, ids=str)
def test_any_text_converts_or_is_refused(annotation):
    op, received = receiver(annotation)

    def check(text):
        try:
            op(f32(1), value=text)
        except ValueError as error:
            assert annotation is not typing.Any and len(str(error)) < 500
            assert re.match(r"receiver: attribute value=.* is not a valid", str(error), re.DOTALL)
        else:
            assert isinstance(received.pop(), ANNOTATIONS[annotation])

    for text in HOSTILE:
        check(text)
    settings(max_examples=60)(given(TEXTS.filter(lambda text: "\0" not in text))(check))()


INTS = st.sampled_from([-(2**31), -2, -1, 0, 1, 2, 7, 32, 33, 4097, 100_001, 2**31 - 1])
# What tests/support/ops/bare.cc can be told to answer, and the refusals that each may earn.
ANSWERS = {
    "ops": (INTS.filter(lambda n: n != 4097), "`_opRegSize` gives"),
    "passes": (INTS, "`_passRegSize` gives"),
    "partitioners": (INTS, "`_partRegSize` gives"),
    "creators": (
        INTS.filter(lambda n: not 1 < n <= 100_000),
        "kernels makes no sense|no CPU kernel",
    ),
    "null": (st.integers(0, 9), "null name|makes no sense|is missing|gave a list|gave no state"),
    "inputs": (INTS, "parseAttrs gave|takes \\d+ input|for 0 input"),
    "outputs": (INTS, "parseAttrs gave"),
    "mutated": (INTS, "mutateInputs gave a list"),
    "index": (INTS, "mutateInputs gave index"),
    "code": (INTS, "no dtype|unknown dtype"),
    "ndim": (INTS, "more than 32 dimensions|Unable to allocate"),
    "dim": (INTS, "gave output 0 the shape|Unable to allocate"),
}
SOUND = {"inputs": 1, "outputs": 1, "mutated": 1, "ndim": 1, "dim": 2}


def test_a_careless_library(bare):
    refusals = set()

    @settings(max_examples=300)
    @given(
        st.lists(
            st.one_of([st.tuples(st.just(name), v) for name, (v, _) in ANSWERS.items()]), max_size=3
        ).map(dict)
    )
    @example({})
    @example({"ndim": 32, "dim": 2**31 - 1})
    def check(wrong):
        answers = {**SOUND, **wrong}
        environment = {f"BARE_{name}": str(number) for name, number in answers.items()}
        # A registry is read once, so each example gets its own copy of the library.
        with mock.patch.dict(os.environ, environment), tempfile.TemporaryDirectory() as folder:
            try:
                results = [
                    op(f32(1, 2)) for op in mxshim.load(shutil.copy(bare, folder)).ops.values()
                ]
            except (mxshim.Error, TypeError, MemoryError) as error:
                blamed = [name for name in wrong if re.search(ANSWERS[name][1], str(error))]
                assert blamed, error
                refusals.update(blamed)
                return
        for result in results:
            outputs = result if isinstance(result, tuple) else (result,)
            shape = (answers["dim"],) * answers["ndim"]
            assert [each.shape for each in outputs] == [shape] * answers["outputs"]

    check()
    assert refusals == set(ANSWERS)
