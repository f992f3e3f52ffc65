"""`is` and `isinstance` on a kernel's values, against the same function on NumPy's arrays."""

import numbers
import operator
import sys

import numpy as np
import pytest
from support import assert_array_equal

from mxshim import packet

X, Y = np.array([1.0, 2.0, 3.0]), np.array([0.5, 4.0, -1.0])
VALUES = [True, False, 1, 0, 1.0, np.float32(1), np.float64(1), np.True_, np.array(1.0), X, Y]


def is_float(value):
    match value:
        case float():
            return True
    return False


def keeps_its_identity(value):
    before = after = value + 1.0
    after += 1
    return before is after


TESTS = {
    "True": lambda x, y: y is True,
    "not False": lambda x, y: y is not False,
    "each other": lambda x, y: x is y,
    "operator": operator.is_,
    "id": lambda x, y: id(x) == id(y),
    "updated": lambda x, y: keeps_its_identity(y),
    "ndarray": lambda x, y: isinstance(y, np.ndarray),
    "int": lambda x, y: isinstance(y, int),
    "Real": lambda x, y: isinstance(y, numbers.Real),
    "generic": lambda x, y: isinstance(y, np.generic),
    "tuple": lambda x, y: isinstance(y, tuple),
    "isscalar": lambda x, y: np.isscalar(y),
    "match": lambda x, y: is_float(y),
    "product": lambda x, y: isinstance(y * 2.0, np.ndarray),
    "sum": lambda x, y: isinstance((x * y).sum(), numbers.Real),
}


@pytest.mark.parametrize("test", TESTS.values(), ids=TESTS)
def test_each_call_takes_the_branch_that_numpy_does(test):
    def function(x, y):
        return x + y if test(x, y) else x * 10 - y

    kernel = packet.kernel(function)
    for x in (X, X[::-1]):  # Only the first is contiguous.
        for y in [*VALUES, x, *VALUES[::-1]]:
            assert_array_equal(kernel(x, y), function(x, y))
            assert_array_equal(kernel(y=y, x=x), function(x, y))


def test_numbers_of_one_class_and_tests_for_none_share_a_trace():
    traces = []

    @packet.kernel
    def typed(x, y):
        traces.append("typed")
        return x * y if isinstance(y, float) else x

    @packet.kernel
    def optional(x, y=None):
        traces.append("optional")
        return x if y is None else x * y

    assert [typed(X, y)[0] for y in (2.0, 4.0, 3, 5)] == [2, 4, 1, 1]
    assert [optional(X, y)[0] for y in (2.0, 3, True, Y)] == [2, 3, 1, 0.5]
    assert traces == ["typed", "typed", "optional"]


def has_type_float(y):
    return type(y) is float


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: x if type(y) is float else -x,
        lambda x, y: x if type(y) == np.ndarray else -x,  # noqa: E721
        lambda x, y: x if type(y) in (int, float) else -x,
        lambda x, y: x if has_type_float(y) else -x,
        lambda x, y: x if has_type_float(2 * y) else unknown,  # noqa: F821
    ],
)
def test_a_test_of_type_is_refused(function):
    with pytest.raises(TypeError, match=r"write isinstance\(y, "):
        packet.kernel(function)(X, 1.0)


def test_identity_with_a_value_from_outside_is_refused():
    half, tracer = 0.5, sys.gettrace()
    for function, value in [
        (lambda x, y: -x if y is Y else x, Y),
        (lambda x, y: x * (half is y), half),
    ]:
        with pytest.raises(TypeError, match=r"`y is \w+` is never true .* pass both as arguments"):
            packet.kernel(function)(X, value)
    missing = object()
    assert packet.kernel(lambda x, y=missing: x if y is missing else x * y)(X, 2)[0] == 2
    assert sys.gettrace() is tracer


def test_the_type_of_a_plain_value_can_be_tested():
    def rebound(x, scale=2.0):
        if type(scale) is float:
            scale = scale * x
        return scale

    assert packet.kernel(rebound)(X)[0] == 2
    assert packet.kernel(lambda x: 2 * x if has_type_float(1.0) else x)(X)[0] == 2
    assert packet.kernel(lambda x, y=2: x * y if type(y) is int else x)(X)[0] == 2
