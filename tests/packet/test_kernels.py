"""Packet kernels against NumPy, on every arch that this machine has."""

import functools
import itertools
import math
import operator
import pickle
import random

import numpy as np
import pytest
from support import assert_array_equal, misaligned, run_python

from mxshim import packet
from mxshim.packet import Packet

every_arch = pytest.mark.parametrize("arch", packet.available_archs())
both_dtypes = pytest.mark.parametrize("dtype", [np.float32, np.float64])
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan, 1e-40, 1e-310, 3e38, 0.5, -2.5]
UNARY = [operator.neg, abs, np.sqrt, np.exp, np.log, np.tanh, np.square]
UNARY += [lambda x, n=n: x**n for n in (2, 3, 0.5, -1, 1.5)]
BINARY = [operator.add, operator.sub, operator.mul, operator.truediv, np.minimum, np.maximum]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


def assert_same_bits(actual, expected, any_nan=False):
    """Where two different NaNs meet, which one wins differs even between NumPy's own loops."""
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if any_nan:
        actual, expected = (np.where(np.isnan(x), np.nan, x) for x in (actual, expected))
    assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{actual.itemsize}"))


def sample(rng, size, dtype):
    values = rng.normal(size=size)
    return np.where(rng.random(size) < 0.1, rng.choice(SPECIAL, size), values).astype(dtype)


def random_function(seed):
    def function(a, b, c, s):
        rng, values = random.Random(seed), [a, b, c]

        def array():
            return values[-1] if rng.random() < 0.5 else rng.choice(values)

        def anything():
            return (
                array() if rng.random() < 0.6 else rng.choice([s, 1 - s, s * s / 3, 0.1, -0.0, 2])
            )

        for _ in range(rng.randrange(1, 25)):
            kind, pair = rng.random(), rng.sample([array(), anything()], 2)
            if kind < 0.15:
                values.append(rng.choice(UNARY)(array()))
            elif kind < 0.3:
                mask = rng.choice(COMPARISONS)(*pair)
                mask = rng.choice([mask, ~mask, mask & (array() > 0), mask | (s < array())])
                values.append(np.where(mask, *rng.sample([array(), anything()], 2)))
            elif kind < 0.55:
                values.append(operator.add(*rng.sample([pair[0] * pair[1], anything()], 2)))
            else:
                values.append(rng.choice(BINARY)(*pair))
        return tuple(array() for _ in range(rng.randrange(1, 4)))

    return function


@every_arch
@both_dtypes
def test_random_expressions_equal_numpy(arch, dtype):
    rng = np.random.default_rng(0)
    for seed, size in enumerate([*range(71)] * 5 + [1023, 1024, 1025, 9000, 300_001]):
        function = random_function(seed)
        kernel = packet.kernel(function, arch=arch, threads=3)
        start = seed % 3  # off the packets' alignment
        arrays = [sample(rng, size + start, dtype)[start:] for _ in range(3)]
        expected = [x.copy() for x in function(*arrays, 0.3)]
        layout = [misaligned(arrays[0]), np.repeat(arrays[1], 2)[::2], arrays[2]]
        in_place = tuple(arrays[: len(expected)])
        for got in (kernel(*arrays, 0.3), kernel(*layout, 0.3), kernel(*arrays, 0.3, out=in_place)):
            for actual, wanted in zip(got, expected, strict=True):
                assert_same_bits(actual, wanted, any_nan=True)


@every_arch
@both_dtypes
def test_each_operation_on_every_pair_of_special_values(arch, dtype):
    a, b = np.array(list(itertools.product(SPECIAL, repeat=2)), dtype).T.copy()
    selections = [lambda x, y, f=f: np.where(f(x, y), x, y) for f in COMPARISONS]
    for function in [*BINARY, *selections, np.power, lambda x, y: x * (y > 0)]:
        assert_same_bits(packet.kernel(function, arch=arch)(a, b), function(a, b))
    for function in UNARY:
        assert_same_bits(packet.kernel(function, arch=arch)(a), function(a))


def joined_forms(a, b, c):
    """Every pair of operations, and every choice, that can become one instruction."""
    for inner, outer in itertools.product(BINARY[:3], repeat=2):
        for y, z in itertools.product([b, 0.3], [a, c, -1.7]):
            for value in (inner(a, y), inner(y, a)):
                yield from (outer(value, z), outer(z, value))
    for y in (b, 0.5):
        yield from (abs(a - y), abs(y - a))
        for compare, other in itertools.product(COMPARISONS, [c, -0.0]):
            yield from (np.where(compare(a, y), b, other), np.where(compare(y, a), other, -b))


@every_arch
@both_dtypes
def test_joined_instructions_on_special_values(arch, dtype):
    arrays = np.array(list(itertools.product(SPECIAL, repeat=3)), dtype).T.copy()
    for index, expected in enumerate(joined_forms(*arrays)):
        kernel = packet.kernel(
            lambda *values, n=index: next(itertools.islice(joined_forms(*values), n, None)),
            arch=arch,
        )
        assert_same_bits(kernel(*arrays), expected, any_nan=True)


@every_arch
def test_a_product_is_rounded_before_it_is_added(arch):
    x = np.full(64, 1 + 2**-12, np.float32)
    for function in (lambda x, y: (x + 0) * x + y, lambda x, y: (y + 0) + x * x):
        assert not packet.kernel(function, arch=arch)(x, -(x * x)).any()


@both_dtypes
@pytest.mark.parametrize("size", [0, 1, 31, 33, 70, 127, 1000, 8193, 1_000_003])
def test_sums_are_accurate_and_the_same_everywhere(dtype, size):
    rng = np.random.default_rng(size)
    x = (rng.normal(size=2 * size) * 10.0 ** rng.integers(-6, 6, 2 * size)).astype(dtype)
    for terms in (x[:size], x[::2]):
        exact = math.fsum(terms.tolist())
        (total,) = {
            packet.kernel(lambda x: x.sum(), arch=arch, threads=threads)(terms)
            for arch in packet.available_archs()
            for threads in (1, 2, 5)
        }
        assert type(total) is dtype and total == dtype(exact)


def test_sums_of_special_values():
    total = packet.kernel(np.sum)
    assert total(np.array([1, np.inf, 2])) == np.inf
    assert np.isnan(total(np.array([np.inf, -np.inf])))


def test_arrays_sums_and_scalars_from_one_pass():
    @packet.kernel
    def describe(x, scale):
        count = Packet.fill(1).sum()
        return x * scale, np.sqrt((x * x).sum()), x.sum() / count, (x > 3).sum(), scale / 2

    x, out = np.array([3, 4], "f4"), np.zeros(2, "f4")
    scaled, *numbers = describe(x, 10, out=out)
    assert scaled is out and out.tolist() == [30, 40] and numbers == [5, 3.5, 1, 5]
    assert_array_equal(
        packet.kernel(lambda x: Packet.fill(-2))(x), np.full(2, -2, "f4"), strict=True
    )


def test_traced_once_for_any_scalars_dtypes_and_shapes():
    traces = []

    @packet.kernel
    def decayed(x, rate, step=2):
        traces.append(type(x))
        return x * (1 - rate**step)

    for dtype, rate, step in itertools.product(["f4", "f8"], [0.999, 2, np.float64(0.1)], [1, 77]):
        x = np.linspace(0, 1, step, dtype=dtype)
        assert_same_bits(decayed(x, rate, step), x * (1 - float(rate) ** step))
    assert decayed(1.0, np.array([3.0]), np.int64(2)) == -8 and traces == [Packet]
    assert decayed([1], 3) == decayed(np.ones(1), step=2, rate=np.float32(3)) == -8


@packet.kernel
def double(x):
    return 2 * x


def test_a_kernel_pickles_as_a_function_does():
    assert pickle.loads(pickle.dumps(double)) is double
    assert pickle.loads(f"c{__name__}\ndouble\n.".encode()) is double  # as stored before


def halve(x):
    return x / 2


fused = packet.kernel(halve, arch="plain", threads=3)


@pytest.mark.parametrize("kernel", [fused, packet.kernel(functools.partial(np.multiply, 0.5))])
def test_a_kernel_under_another_name_pickles_with_its_options(kernel):
    loaded = pickle.loads(pickle.dumps(kernel))
    assert loaded(np.ones(1)) == 0.5 and repr(loaded) == repr(kernel)


def test_scalars_can_be_chosen_between_and_be_powers():
    def function(x, s):
        return np.where(s > 0, s, 1 - s) * x, np.where(s > 0, x, -x), 2**x, x**s

    x = np.arange(1.0, 4.0)
    for s in (4.0, -3.0):
        assert_array_equal(packet.kernel(function)(x, s), function(x, s))


def test_a_kernel_can_use_another():
    assert packet.kernel(lambda x: double(double(x)) + np.float32(1))(np.ones(1)) == 5


def test_random_shapes_strides_and_outs():
    rng, function = np.random.default_rng(3), lambda a, b: np.exp(a) * b - a
    kernel = packet.kernel(function, threads=3)

    def laid_out(values):
        order = rng.permutation(values.ndim)
        steps = rng.choice([1, 1, 2, -1], values.ndim)
        room = np.zeros(
            (np.abs(steps) * values.shape)[order].astype(int), rng.choice(["<f4", ">f4"])
        )
        view = room.transpose(np.argsort(order))[(..., *(slice(None, None, n) for n in steps))]
        view[...] = values
        return view

    for _ in range(300):
        shape = rng.choice(
            [0, 1, 2, 3, 17, 60], rng.integers(4), p=[0.02, 0.08, 0.1, 0.2, 0.2, 0.4]
        )
        a, b = (
            np.asarray(
                rng.normal(size=np.where(rng.random(len(shape)) < 0.3, 1, shape)[cut:]), "f4"
            )
            for cut in (0, rng.integers(2))
        )
        expected = np.asarray(function(a, b))
        out = laid_out(np.zeros_like(expected))
        assert_array_equal(kernel(laid_out(a), laid_out(b)), expected, strict=True)
        assert kernel(laid_out(a), b, out=out) is out
        assert_array_equal(out, expected)


@every_arch
@both_dtypes
def test_contiguous_arrays_broadcast_along_any_axes(arch, dtype):
    def function(a, b, c):
        return (a - b) * c, (a + b + c).sum()

    rng, kernel = np.random.default_rng(4), packet.kernel(function, arch=arch, threads=3)
    elementwise = packet.kernel(lambda a, b, c: (a - b) * c, arch=arch, threads=3)
    for _ in range(150):
        shape = rng.choice([1, 2, 3, 5, 8, 9, 17, 33, 61, 961, 4099], rng.integers(1, 5))
        if shape.prod() > 300_000:
            continue
        shapes = [np.where(rng.random(len(shape)) < 0.4, 1, shape) for _ in range(3)]
        arrays = [
            rng.integers(9, size=each[cut:]).astype(dtype)
            for each, cut in zip(shapes, rng.permutation([0, 0, 1]), strict=True)
        ]
        expected, total = function(*arrays)
        actual, summed = kernel(*arrays)
        assert_array_equal(actual, expected, strict=True)
        assert summed == total
        out = next((each for each in arrays if each.shape == expected.shape), actual)
        assert elementwise(*arrays, out=out) is out
        assert_array_equal(out, expected)


@pytest.mark.parametrize("row", [0, 1, -1])
def test_out_that_holds_a_broadcast_input(row):
    x = np.arange(15_000.0).reshape(3, -1)
    expected = x - x[row]
    assert_array_equal(packet.kernel(np.subtract)(x, x[row], out=x), expected)


@pytest.mark.parametrize("size", [(), 1, 5, 20_000])
@pytest.mark.parametrize("shape", [(), 1])
def test_one_element_in_any_form_against_many(size, shape):
    kernel, x, one = packet.kernel(np.add), np.ones(size, "f4"), np.full(shape, 2, "f4")
    for form in (one, one.astype(">f4"), misaligned(one)):
        assert_array_equal(kernel(x, form), np.asarray(x + one), strict=True)


@pytest.mark.parametrize("size", [300, 300_000])
def test_out_that_overlaps_an_input_in_any_way(size):
    kernel = packet.kernel(lambda a, b: a + b, threads=2)
    for source, target in [
        (np.s_[1:], np.s_[:-1]),
        (np.s_[:-1], np.s_[1:]),
        (np.s_[::-1], np.s_[:]),
    ]:
        x = np.arange(size, dtype="f8")
        expected = x[source] + x[:1]
        assert_array_equal(kernel(x[source], x[:1], out=x[target]), expected)
        expected = 2 * x[source]
        assert_array_equal(kernel(x[source], x[source], out=x[target]), expected)
    a, b = np.zeros(size), np.ones(size)
    packet.kernel(lambda a, b: (b, a))(a, b, out=(a, b))
    assert a.all() and not b.any()


def test_a_long_kernel():
    def chain(x, length):
        for step in range(length):
            x = x * 0.5 + step
        return x

    x = np.ones(100)
    assert_array_equal(packet.kernel(lambda x: chain(x, 2000))(x), chain(x, 2000))
    with pytest.raises(ValueError, match="up to 10000 operations"):
        packet.kernel(lambda x: chain(x, 3000))(x)


def test_threads_are_used_and_survive_fork():
    code = """
        from mxshim import packet
        kernel, x = packet.kernel(lambda x: np.exp(x).sum(), threads=3), np.zeros(10**6)
        def started():
            before = len(os.listdir("/proc/self/task"))
            return int(kernel(x)), len(os.listdir("/proc/self/task")) - before
        print(*started(), flush=True)
        threading.Thread(target=lambda: [kernel(x) for _ in range(50)]).start()
        if os.fork() == 0:
            print(*started(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code).stdout.splitlines() == ["1000000 2"] * 2


X = np.ones(3, np.float32)


def assigning(x):
    x += 1
    return x


MISTAKES = [
    (lambda x: x if x > 0 else -x, [X], TypeError, r"branch on a Packet.*np\.where"),
    (lambda x: max(x, 0), [X], TypeError, r"np\.maximum"),
    (lambda x: math.exp(x), [X], TypeError, r"write np\.exp"),
    (np.sin, [X], TypeError, r"cannot use np\.sin.*write it with"),
    (np.cumsum, [X], TypeError, r"cannot use np\.cumsum.*outside the kernel"),
    (lambda x: x % 2, [X], TypeError, r"np\.remainder"),
    (lambda x: x.mean(), [X], TypeError, r"no \.mean"),
    (lambda x: x[0], [X], TypeError, "slice the arrays outside"),
    (lambda x: x.sum(axis=0), [X], TypeError, "only sum a whole array"),
    (lambda x: x.sum(where=False), [X], TypeError, "only sum a whole"),
    (lambda x: x / x.sum(), [X], TypeError, "pass it to another"),
    (lambda x: x > 0, [X], TypeError, r"return np\.where"),
    (lambda x: (x > 0) + (x > 1), [X], TypeError, "comparisons alone"),
    (lambda x: x + X, [X], TypeError, "pass any array as an argument"),
    (lambda x: None, [X], TypeError, "return a Packet"),
    (assigning, [X], TypeError, "pass out=x"),
    (abs, [X.astype("i4")], TypeError, r"dtype int32.*astype"),
    (abs, [np.ma.array(X)], TypeError, "ignore a mask"),
    (abs, [np.ones((2, 2)).view(np.matrix)], TypeError, "a matrix by elements"),
    (abs, [1.0], TypeError, "needs an array"),
    (np.add, [X, X.astype("f8")], TypeError, "both float32 and float64"),
    (np.add, [X, X[:2]], ValueError, r"\(3,\), \(2,\) do not broadcast"),
    (lambda x, y: (x + y, x.sum()), [X, np.ones((2, 3), "f4")], ValueError, "kernel of its own"),
    (lambda *xs: sum(xs), [X] * 32, ValueError, "up to 32 arrays"),
]


@pytest.mark.parametrize(
    ("function", "arguments", "kind", "message"), MISTAKES, ids=[m[3] for m in MISTAKES]
)
def test_mistakes_say_what_to_write_instead(function, arguments, kind, message):
    with pytest.raises(kind, match=message):
        packet.kernel(function)(*arguments)


def test_wrong_outs_and_options():
    kernel, y = packet.kernel(lambda x: (x, -x)), X.copy()
    for out, kind, message in [
        (y, ValueError, r"gives 2 array\(s\)"),
        ((y, y), ValueError, "share memory"),
        ((y, np.ones(3)), TypeError, "arrays of float32"),
        ((y, X[:2].copy()), ValueError, r"shape \(3,\)"),
        ((y, np.broadcast_to(X, 3)), ValueError, "writable"),
    ]:
        with pytest.raises(kind, match=message):
            kernel(X, out=out)
    with pytest.raises(ValueError, match=r"arch='mmx' cannot run here.*plain"):
        packet.kernel(abs, arch="mmx")
    with pytest.raises(ValueError, match="at least 1"):
        packet.kernel(threads=0)(abs)
