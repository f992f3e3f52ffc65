"""One kernel, called from many threads. These matter most on a build with no GIL."""

import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_array_equal, run_python

from mxshim import packet


def on_threads(work, threads=4):
    barrier = threading.Barrier(threads)
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda thread: (barrier.wait(), work(thread))[1], range(threads)))


# With more threads than lanes, some share one.
@pytest.mark.parametrize(("threads", "steps"), [(4, 200), (40, 12)])
def test_new_dtypes_shapes_and_forms_at_once(threads, steps):
    def function(x, y):
        return np.exp(x * 0) * x + y, (x - y).sum()

    kernels = [packet.kernel(function, threads=2) for _ in range(4)]

    def work(thread):
        rng = np.random.default_rng(thread)
        for step in range(steps):
            shape = (rng.choice([1, 3, 300]), rng.choice([1, 7, 100]))
            x = rng.integers(9, size=shape).astype(rng.choice(["f4", "f8"]))
            y = [thread, 0.5, x + 1, x[0], x[:, :1].copy(), x[::-1]][rng.integers(6)]
            kernel = kernels[step * len(kernels) // steps]
            results = kernel(x, y) if step % 3 else kernel(x, y=y)
            for actual, expected in zip(results, function(x, y), strict=True):
                assert_array_equal(actual, expected, strict=True)

    on_threads(work, threads)


def test_callers_share_the_pool():
    kernel, x = packet.kernel(lambda x, n: np.tanh(x) + n, threads=2), np.zeros(200_000, "f4")
    assert all(on_threads(lambda n: all((kernel(x, n) == n).all() for _ in range(25))))


def test_a_global_may_change_during_calls():
    space, x, done = {}, np.ones(5), threading.Event()
    exec("rate = 0.0\nfunction = lambda x: x * rate", space)
    kernel = packet.kernel(space["function"])

    def work(thread):
        try:
            while not done.is_set():
                if not thread:
                    space["rate"] += 1
                earliest = space["rate"]
                assert earliest <= kernel(x)[0] <= space["rate"]
                if earliest > 200:
                    return
        finally:
            done.set()

    on_threads(work)


def test_a_change_by_another_thread_during_a_trace_is_not_lost():
    class Rate(float):
        def __float__(self):
            space["rate"] = 3  # as another thread might, just after the function has read it
            return 2.0

    space = {"rate": Rate(2)}
    kernel = packet.kernel(eval("lambda x: x * rate", space))
    assert [kernel(np.ones(1))[0] for _ in range(2)] == [2, 3]


def test_other_attributes_may_come_and_go_during_a_trace():
    server = types.SimpleNamespace(scale=2.0, **{f"field_{i}": i for i in range(200)})
    done = threading.Event()

    def toggle():
        while not done.is_set():
            server.busy = True
            del server.busy

    with ThreadPoolExecutor(1) as pool:
        pool.submit(toggle)
        try:
            for _ in range(30):
                assert packet.kernel(lambda x: x * server.scale)(np.ones(1)) == 2
        finally:
            done.set()


def test_the_first_calls_of_a_process_at_once():
    code = """
        from mxshim import packet
        sys.setswitchinterval(1e-6)
        barrier, x, right = threading.Barrier(8), np.linspace(0, 1, 50_000), []
        def work(kernel):
            barrier.wait()
            right.extend((kernel(x) == np.tanh(x)).all() for _ in range(20))
        threads = [threading.Thread(target=work, args=[packet.kernel(np.tanh)]) for _ in range(8)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        print(sum(right))
    """
    assert run_python(code).stdout == "160\n"
