"""Print mxshim's speed beside its peers', as ratios from one run. Needs the `bench` extra."""

import argparse
import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import peers
from timing import race

DATA = """
import itertools
import numpy as np
from numpy import empty, empty_like, from_dlpack
a, b, y = (np.random.default_rng(seed).random({size}, np.float32) for seed in range(3))
strided = np.repeat(a, 2)[::2]
f32, size, steps = a.dtype, len(a), itertools.count()
ragged = [np.ones(n, f32) for n in range(1, 3001)] if size == 16 else []
"""
LOCAL_DATA = """
state = stateful_add.create_state(a, b)
pointers = [each.ctypes.data for each in (a, b, y)]
"""
MXNET_DATA = """
numpy_strided = strided
a, b, y = map(nd.array, (a, b, y))
ragged = [nd.array(each) for each in ragged]
u, v = a.copy(), b.copy()
u.attach_grad(), v.attach_grad()
executor = mx.sym.my_stateful_add(mx.sym.var("a"), mx.sym.var("b")).bind(mx.cpu(), [a, b])
"""

# Where a peer has several ways to do a job, its fastest counts.
ADD = {
    "mxshim": "add(a, b)",
    "floor": "bare_loop(times, 0, *pointers, size)",
    "tvm-ffi": [
        "tvm_add(a, b, empty_like(a))",
        "tvm_add(a, b, empty(size, f32))",
        "from_dlpack(tvm_add_new(a, b))",
    ],
    "MXNet": "add(a, b)",
}
ADD_INTO = {
    **ADD,
    "mxshim": "add(a, b, out=y)",
    "tvm-ffi": "tvm_add(a, b, y)",
    "MXNet": "add(a, b, out=y)",
}
VJP = {
    "mxshim": "add.vjp(a, b)[1](y)",
    "MXNet": "with mx.autograd.record(): z = add(u, v)\nz.backward(y)",
}


def shapes_in_rotation(count):
    pick = f"x = ragged[next(steps) % {count}]; "
    return {
        "mxshim": pick + "add(x, x)",
        "tvm-ffi": pick + "tvm_add(x, x, empty_like(x))",
        "MXNet": pick + "add(x, x)",
    }


def two_attributes(alpha):
    return {
        "mxshim": f"axpby(a, b, alpha={alpha}, beta=3.0)",
        "floor": "bare_loop(times, 2, *pointers, size)",
        "tvm-ffi": f"tvm_axpby(a, b, empty(size, f32), {alpha}, 3.0)",
        "MXNet": f"axpby(a, b, alpha={alpha}, beta=3.0)",
    }


ROWS = {
    16: {
        "add": ADD,
        "add, tvm-ffi releasing the GIL too": {
            "mxshim": ADD["mxshim"],
            "tvm-ffi": "tvm_add_by_default(a, b, empty(size, f32))",
        },
        "add, built with plain `c++ -O2`": {"mxshim": "plain_add(a, b)", "tvm-ffi": ADD["tvm-ffi"]},
        "add, `out=`": ADD_INTO,
        "two attributes": two_attributes("2.0"),
        "call on a state": {"mxshim": "state(a, b)", "MXNet": "executor.forward()"},
        "stateful, plain call": {
            "mxshim": "stateful_add(a, b)",
            "MXNet": "stateful_add(a, b)",
        },
        "`vjp` and pullback": VJP,
        "strided input": {
            "mxshim": "add(strided, b)",
            "tvm-ffi": "tvm_add(strided.copy(), b, empty(size, f32))",
            "MXNet": "add(nd.array(numpy_strided), b)",
        },
        "50 shapes in rotation": shapes_in_rotation(50),
        "new shape on each call": shapes_in_rotation(3000),
        "new attribute on each call": two_attributes("next(steps) / 8"),
    },
    4096: {"add": ADD},
    4_000_000: {
        "add": ADD,
        "add, `zero_outputs=False`": {**ADD, "mxshim": "unzeroed_add(a, b)"},
        "add, `out=`": ADD_INTO,
        "`vjp` and pullback": VJP,
    },
}
PEERS = ("tvm-ffi", "MXNet")


def duration(seconds):
    scale, unit = next(
        each for each in [(1e9, "ns"), (1e6, "µs"), (1e3, "ms")] if seconds * each[0] < 1e3
    )
    return f"{seconds * scale:.3g} {unit}"


def time_row(row, local, mxnet):
    entries = [
        (name, statement)
        for name, statements in row.items()
        for statement in ([statements] if isinstance(statements, str) else statements)
    ]
    times = race([(mxnet if name == "MXNet" else local, code) for name, code in entries])
    return {
        name: min(time for (each, _), time in zip(entries, times, strict=True) if each == name)
        for name in row
    }


def print_calls(local, mxnet, only):
    print("| Call | Elements | mxshim | Floor |", " | ".join(PEERS), "|")
    print("|---|" + "--:|" * (3 + len(PEERS)))
    for size, rows in ROWS.items():
        local.run(DATA.format(size=size) + LOCAL_DATA)
        mxnet.run(DATA.format(size=size) + MXNET_DATA)
        for title, row in rows.items():
            if only not in title:
                continue
            best = time_row(row, local, mxnet)
            ours = best["mxshim"]
            cells = [title, f"{size:,}", duration(ours)]
            cells.append(duration(best["floor"]) if "floor" in best else "")
            for peer in PEERS:
                time = best.get(peer)
                cells.append(f"{duration(time)} (**{time / ours:.3g}x**)" if time else "")
            print("|", " | ".join(cells), "|", flush=True)


def resident_kib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() // 1024


def print_costs(local):
    local.run(DATA.format(size=16) + LOCAL_DATA)
    print("\n| Other cost | |\n|---|--:|")
    on_state, stateless = race([(local, "state(a, b)"), (local, ADD["mxshim"])])
    print(f"| a call on a state, over a stateless one | {on_state / stateless:.2f}x |")
    code = (
        "import numpy, time; t = time.perf_counter(); import mxshim; print(time.perf_counter() - t)"
    )
    imports = [
        float(subprocess.check_output([sys.executable, "-I", "-c", code])) for _ in range(11)
    ]
    print(f"| `import mxshim` after NumPy, median | {duration(statistics.median(imports))} |")
    for title, statement, times in [
        ("calls", ADD["mxshim"], 1_000_000),
        (
            "states made, called and dropped",
            "stateful_add.create_state(a, b)(a, b)",
            100_000,
        ),
        ("calls with a new attribute", two_attributes("next(steps) / 8")["mxshim"], 100_000),
    ]:
        local.seconds(statement, 10_000)
        before = resident_kib()
        local.seconds(statement, times)
        print(f"| resident memory after {times:,} {title} | {resident_kib() - before:+} KiB |")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="?", default="", help="time only rows with this in the name")
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as folder:
        local, mxnet = peers.benches(Path(folder))
        print_calls(local, mxnet, only)
        mxnet.close()
        if not only:
            print_costs(local)


if __name__ == "__main__":
    main()
