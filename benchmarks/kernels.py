"""Packet kernels, beside NumPy, numexpr and Numba. All allocate their results, or none does."""

import functools
import os
import statistics
import time
import tracemalloc

import numba
import numexpr
import numpy as np
from report import SIZES, count, duration, measure, note
from timing import Bench

from mxshim import packet

F = np.float32
ODD_SIZE = 300_007


def axpy(x, y, a):
    return a * x + y


def adam(w, g, m, v, lr, b1, b2):
    m = b1 * m + (1 - b1) * g
    v = b2 * v + (1 - b2) * g * g
    return w - lr * m / (np.sqrt(v) + 1e-8), m, v


def polynomial(x):
    return ((((0.5 * x + 1.5) * x - 2.5) * x + 3.5) * x - 4.5) * x + 5.5


def gelu(x):
    return 0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x * x * x)))


def sigmoid_backward(x, y):
    return x * y * (1 - y)


def squared_distance(x, y):
    return ((x - y) ** 2).sum()


def huber(x, y, delta):
    d = abs(x - y)
    return np.where(d < delta, 0.5 * d * d, delta * (d - 0.5 * delta))


def normalize(x, mean, scale, bias):
    return (x - mean) * scale + bias


# The Numba loops keep to the arrays' dtype, as the others do. Their outputs are arguments.


def axpy_loop(x, y, a, out):
    f = x.dtype.type
    for i in numba.prange(len(x)):
        out[i] = f(a) * x[i] + y[i]
    return out


def adam_loop(w, g, m, v, lr, b1, b2, new_w, new_m, new_v):
    f = w.dtype.type
    for i in numba.prange(len(w)):
        mi = f(b1) * m[i] + f(1 - b1) * g[i]
        vi = f(b2) * v[i] + f(1 - b2) * g[i] * g[i]
        new_w[i], new_m[i], new_v[i] = w[i] - f(lr) * mi / (np.sqrt(vi) + f(1e-8)), mi, vi
    return new_w, new_m, new_v


def polynomial_loop(x, out):
    f = x.dtype.type
    for i in numba.prange(len(x)):
        t = x[i]
        out[i] = ((((f(0.5) * t + f(1.5)) * t - f(2.5)) * t + f(3.5)) * t - f(4.5)) * t + f(5.5)
    return out


def gelu_loop(x, out):
    f = x.dtype.type
    for i in numba.prange(len(x)):
        t = x[i]
        out[i] = f(0.5) * t * (f(1) + np.tanh(f(0.7978845608) * (t + f(0.044715) * t * t * t)))
    return out


def sigmoid_backward_loop(x, y, out):
    f = x.dtype.type
    for i in numba.prange(len(x)):
        out[i] = x[i] * y[i] * (f(1) - y[i])
    return out


def squared_distance_loop(x, y):
    total = 0.0
    for i in numba.prange(len(x)):
        total += (x[i] - y[i]) * (x[i] - y[i])
    return total


def huber_loop(x, y, delta, out):
    f = x.dtype.type
    for i in numba.prange(len(x)):
        d = abs(x[i] - y[i])
        out[i] = f(0.5) * d * d if d < f(delta) else f(delta) * (d - f(0.5 * delta))
    return out


def normalize_loop(x, mean, scale, bias, out):
    for i in numba.prange(x.shape[0]):
        centre = mean[i, 0]
        for j in range(x.shape[1]):
            out[i, j] = (x[i, j] - centre) * scale[j] + bias[j]
    return out


def expression(text, **constants):
    """A precompiled numexpr call, with float32 constants: its own literals are float64."""
    names = numexpr.necompiler.getExprNames(text, {})[0]
    compiled = numexpr.NumExpr(text, [(name, float) for name in names])  # float means float32
    fixed = {name: np.array(value, F) for name, value in constants.items()}
    arguments = ", ".join(f"fixed_{id(fixed[n])}" if n in fixed else n for n in names)
    NUMEXPR.update({f"fixed_{id(value)}": value for value in fixed.values()})
    NUMEXPR[f"compiled_{id(compiled)}"] = compiled
    return f"compiled_{id(compiled)}({arguments}, ex_uses_vml=False)"


NUMEXPR = {}
# The function, its loop, the arguments, the number of array results, and numexpr's statements.
CASES = [
    (axpy, axpy_loop, "x, y, 2.0", 1, expression("a * x + y", a=2)),
    (
        adam,
        adam_loop,
        "x, y, z, u, 0.01, 0.9, 0.999",
        3,
        f"m = {expression('b * z + c * y', b=0.9, c=0.1)}; "
        f"v = {expression('b * u + c * y * y', b=0.999, c=0.001)}; "
        + expression("x - lr * m / (sqrt(v) + eps)", lr=0.01, eps=1e-8),
    ),
    (
        polynomial,
        polynomial_loop,
        "x",
        1,
        expression("((((a*x+b)*x-c)*x+d)*x-e)*x+f", a=0.5, b=1.5, c=2.5, d=3.5, e=4.5, f=5.5),
    ),
    (sigmoid_backward, sigmoid_backward_loop, "x, y", 1, expression("x * y * (a - y)", a=1)),
    (
        gelu,
        gelu_loop,
        "x",
        1,
        expression("h * x * (a + tanh(b * (x + c * x*x*x)))", h=0.5, a=1, b=0.79788456, c=0.044715),
    ),
    (
        squared_distance,
        squared_distance_loop,
        "x, y",
        0,
        [expression("sum((x - y) * (x - y))"), expression("(x - y) * (x - y)") + ".sum()"],
    ),
]


def contestants(function, loop, threads):
    return {
        "function": function,
        "kernel": packet.kernel(function, threads=threads),
        "loop": jitted(loop, False),
        "parallel_loop": jitted(loop, True),
        "empty": np.empty,
    }


def time_case(case, data, threads):
    function, loop, arguments, num_outputs, numexpr_statements = case
    numexpr.set_num_threads(threads)
    bench = Bench(
        **data,
        **NUMEXPR,
        **contestants(function, loop, threads),
        size=len(data["x"]),
        f32=np.dtype(F),
    )
    with_outputs = arguments + ", empty(size, f32)" * num_outputs
    row = {
        "mxshim": f"kernel({arguments})",
        "numexpr": numexpr_statements,
        "Numba": [
            f"{name}({with_outputs})" for name in ("loop", "parallel_loop")[: min(threads, 2)]
        ],
        # Numba's threads spin for a while after their turn, so the next must need only one core.
        "NumPy": f"function({arguments})",
    }
    expected = eval(row["NumPy"], bench.names)
    last = numexpr_statements if isinstance(numexpr_statements, str) else numexpr_statements[-1]
    *earlier, last = last.split("; ")
    bench.run("\n".join(earlier))
    first = expected[0] if num_outputs > 1 else expected
    np.testing.assert_allclose(eval(last, bench.names), first, rtol=1e-4, atol=1e-5)
    for statement in (row["mxshim"], *row["Numba"]):
        np.testing.assert_allclose(eval(statement, bench.names), expected, rtol=1e-4, atol=1e-5)
    return measure("Kernel", function.__name__, len(data["x"]), row, bench)


def time_variant(function, loop, title, arguments, threads, allocates=True):
    """Time another dtype, shape or way of calling, beside Numba and NumPy."""
    expected = function(*arguments)
    results = expected if isinstance(expected, tuple) else (expected,)
    names = {f"a{i}": value for i, value in enumerate(arguments)}
    outputs = {f"o{i}": np.empty_like(result) for i, result in enumerate(results)}
    inputs, written = ", ".join(names), ", ".join(outputs)
    bench = Bench(
        **names,
        **outputs,
        **contestants(function, loop, threads),
        shape=results[0].shape,
        dtype=results[0].dtype,
    )
    last = ", ".join(["empty(shape, dtype)"] * len(outputs)) if allocates else written
    row = {
        "mxshim": f"kernel({inputs})" if allocates else f"kernel({inputs}, out=({written}))",
        "Numba": [f"{name}({inputs}, {last})" for name in ("loop", "parallel_loop")[:threads]],
        "NumPy": f"function({inputs})",
    }
    for statement in (row["mxshim"], *row["Numba"]):
        np.testing.assert_allclose(eval(statement, bench.names), expected, rtol=1e-4, atol=1e-5)
    return measure("Kernel", f"{function.__name__}, {title}", results[0].size, row, bench)


def time_variants(threads):
    random = np.random.default_rng(0).random
    rates = (0.01, 0.9, 0.999)
    for dtype, size in [(np.float64, 70_001), (F, 700_001)]:
        x, y, z, u = (random(size, dtype) for _ in range(4))
        name = np.dtype(dtype).name
        yield time_variant(adam, adam_loop, f"{name}, `out=`", (x, y, z, u, *rates), threads, False)
        yield time_variant(polynomial, polynomial_loop, name, (x,), threads)
        yield time_variant(huber, huber_loop, name, (x, y, 0.3), threads)
    for rows, columns in [(9, 33), (389, 771), (5003, 60), (60_001, 5)]:
        shapes = [(rows, columns), (rows, 1), columns, columns]
        arguments = [random(shape, F) for shape in shapes]
        title = f"broadcast over {rows:,} by {columns}"
        yield time_variant(normalize, normalize_loop, title, arguments, threads)


@functools.cache
def jitted(loop, parallel):
    return numba.njit(loop, parallel=parallel, error_model="numpy")


def note_costs(data):
    first_calls = []
    for function, _, arguments, *_ in CASES:
        values = eval(arguments, {name: array[:1024] for name, array in data.items()})
        start = time.perf_counter()
        packet.kernel(function)(*(values if isinstance(values, tuple) else [values]))
        first_calls.append(time.perf_counter() - start)
    note("slowest first call of a kernel", duration(max(first_calls)))
    kernel, x = packet.kernel(gelu), data["x"]
    kernel(x[:4])
    for size in SIZES[2:]:
        tracemalloc.start()
        kernel(x[:size:2], out=x[:size:2])
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        note(f"memory traced for GELU in place on every other of {count(size)}", f"{peak:,} bytes")


def run(folder):
    rows, threads = [], len(os.sched_getaffinity(0))
    for size in sorted([*SIZES, ODD_SIZE]):
        data = {name: np.random.default_rng(ord(name)).random(size, F) for name in "xyzu"}
        rows += filter(None, [time_case(case, data, threads) for case in CASES])
    rows += filter(None, time_variants(threads))
    for title, names in [("the better of NumPy and numexpr", "NumPy numexpr"), ("Numba", "Numba")]:
        timed = [row for row in rows if row.best.keys() >= set(names.split())]
        if ratios := [min(map(row.ratio, names.split())) for row in timed]:
            mean = statistics.geometric_mean(ratios)
            note(
                f"kernels over {title}: geometric mean (worst)", f"{mean:.2f}x ({min(ratios):.2f}x)"
            )
    note_costs(data)
