"""In-place operators and out= inside a kernel, against the same function on NumPy's arrays."""

import copy
import itertools
import operator
import random

import numpy as np
import pytest
from support import assert_array_equal

from mxshim import packet

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X, Y = np.array([1.0, 2.0, 3.0]), np.array([0.5, 4.0, -1.0])


def test_a_write_reaches_every_name_of_an_intermediate():
    @packet.kernel
    def decayed(x, y, decay):
        m, v = x + 1, y * y
        before = m + v
        for t in (m, v):
            t *= decay
        return m, v, before

    assert_array_equal(decayed(X, Y, 0.5), [(X + 1) / 2, Y * Y / 2, X + 1 + Y * Y])


def random_writes(seed):
    def function(x, y, s):
        rng = random.Random(seed)
        values = [x + 1, y * 2, s, s * 3, np.where(s > 0, s, 2.0)]
        masks = [x > 1, x < 3]
        for _ in range(12):
            kind, i, other = rng.randrange(7), rng.randrange(len(values)), rng.choice(values)
            if i == 4 or kind < 2:  # NumPy cannot broadcast into the 0-d array from np.where.
                update = rng.choice([operator.iadd, operator.isub, operator.imul])
                result = update(values[i], 0.5 if i == 4 else other)
                values[i] = rng.choice([result, values[i]])
            elif kind == 2:
                values.append(rng.choice([operator.pos, lambda v: v * 2])(other))
                values.append(values[rng.choice([0, 2, -1])])
            elif kind == 3:
                ufunc = rng.choice([np.add, np.maximum, np.less])
                values.append(ufunc(values[i], other, out=values[0]))
            elif kind == 4:
                rng.choice([operator.iand, operator.ior, operator.ixor])(masks[0], other > 2)
                np.logical_not(masks[0], masks[1])
            elif kind == 5:
                values.append(rng.choice([copy.copy, copy.deepcopy])(values[0]))
            else:
                rng.choice([operator.itruediv, operator.ipow])(values[i], 2)
        return [x * 0 + value for value in values + masks]

    return function


@pytest.mark.parametrize("seed", range(40))
def test_random_writes_equal_numpy(seed):
    function = random_writes(seed)
    kernel = packet.kernel(function)
    for arguments in [(X, Y, 1.5), (X, 2.5, 1.5), (X, Y, np.array(1.5)), (X, np.array(2.5), 1.5)]:
        if isinstance(arguments[2], np.ndarray):  # A kernel may not write to an argument.
            kernel = packet.kernel(function := lambda x, y, s, f=function: f(x, y, s + 0))
        assert_array_equal(kernel(*arguments), function(*arguments))


def test_one_kernel_tells_arrays_from_numbers_and_from_0d_arrays():
    @packet.kernel
    def kernel(x):
        alias = value = x * 2
        alias += 1
        return value

    assert [kernel(np.ones(shape)).item() for shape in (1, (), 1)] == [3, 2, 3]


def test_out_keeps_its_shape():
    def function(x, row):
        return np.negative(row, out=x * 2).sum()

    assert packet.kernel(function)(np.ones((2, 3)), X) == -12


@pytest.mark.parametrize("write", [operator.iadd, lambda t, y: np.negative(y, out=t)])
def test_a_write_cannot_enlarge_its_target(write):
    def function(x, y):
        return write(np.where(x > 0, x, 1), y) * y

    kernel = packet.kernel(function)
    for shapes in itertools.product([(), (1,), (3,), (1, 3), (2, 1), (2, 3)], repeat=2):
        x, y = (np.full(shape, 2.0) for shape in shapes)
        if np.broadcast_shapes(*shapes) == x.shape:
            assert_array_equal(kernel(x, y), function(x, y))
            continue
        with pytest.raises(ValueError, match="broadcast"):
            function(x, y)
        with pytest.raises(ValueError, match=r"write t = t \+ x"):
            kernel(x, y)


swap = packet.kernel(lambda a, b: (b, (a * b).sum(), a))
same = packet.kernel(lambda a: a)


def test_out_of_a_kernel_inside_another():
    def function(x, y):
        a, b = x + 1, y + 1
        first, total, _ = swap(a, b, out=(a, b))
        first *= 2
        fresh = same(b)
        fresh += 1
        return a, b, fresh, total

    for actual, expected in zip(packet.kernel(function)(X, Y), function(X, Y), strict=True):
        assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("function", "kind", "message"),
    [
        (lambda x: np.exp(x, out=x), TypeError, "cannot change an argument"),
        (lambda x: same(x + 1, out=x), TypeError, "cannot change an argument"),
        (lambda x: same(x, out=Y.copy()), TypeError, "outermost kernel"),
        (lambda x: operator.iadd(Y.copy(), x), TypeError, "outermost kernel"),
        (lambda x: swap(x, x, out=x + 1), ValueError, r"gives 2 array\(s\)"),
        (lambda x: swap(x, x, out=(x + 1,) * 2), ValueError, "share memory"),
        (lambda x: np.exp(2, out=x.sum()), TypeError, "cannot write to a scalar"),
        (lambda x: operator.imul(x > 0, x), TypeError, "holds booleans"),
        (lambda x: np.exp(x, out=x > 0) * x, TypeError, "holds booleans"),
        (lambda x: operator.iand(x + 1, x > 0), TypeError, "bitwise_and"),
        (lambda x: operator.ifloordiv(x + 1, 2), TypeError, "floor_divide"),
    ],
)
def test_refused_writes(function, kind, message):
    with pytest.raises(kind, match=message):
        packet.kernel(function)(X)
