"""Threads that race on all that calls share. These matter most on a build with no GIL."""

import itertools
import os
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import alive, f32, run_python

import mxshim
from mxshim import packed
from mxshim.once import once

THREADS = 4


def race(work, threads=THREADS):
    """Start `work(thread)` on every thread at once, and return the results."""
    barrier = threading.Barrier(threads)

    def start(thread):
        barrier.wait()
        return work(thread)

    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(start, range(threads)))


@pytest.fixture
def parallel(library_path):
    return mxshim.load(library_path(), thread_safe=True, any_dtype=True)


def test_importing_leaves_the_gil_as_it_was(monkeypatch):
    monkeypatch.delitem(os.environ, "PYTHON_GIL", raising=False)
    code = """
        import mxshim, mxshim.customop, mxshim.packed, mxshim.packet, mxshim.testing
        print(getattr(sys, "_is_gil_enabled", lambda: True)())
    """
    has_gil = not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert run_python(code).stdout.strip() == str(has_gil)


def test_racers_for_a_first_result_share_it():
    inside = threading.Barrier(THREADS)

    @once
    def make():
        inside.wait()
        return object()

    assert len(set(race(lambda _: make()))) == 1


# With more threads than lanes, some share one.
@pytest.mark.parametrize(("threads", "steps"), [(THREADS, 3000), (40, 100)])
def test_plans_and_attributes_are_never_another_threads(parallel, threads, steps):
    def work(thread):
        for step in range(steps):
            # Runs of one signature alternate with enough new ones to overflow both tables.
            factor = thread + 1 if step % 16 < 8 else step * threads + thread
            x = np.ones(1 + (thread if step % 8 < 4 else step % 50), np.float32)
            assert parallel.scale(x, factor=factor).tolist() == [factor] * x.size

    race(work, threads)


def test_an_attribute_may_change_while_it_is_read(parallel):
    shared, done = [[1], {"a": [1]}], threading.Event()

    def work(thread):
        if not thread:
            while not done.is_set():
                shared[:] = [[2] * 40, {"a": [2]}]
                shared[:] = [[1], {"a": [1]}]
            return
        try:
            for _ in range(300):
                assert parallel.same(f32(thread), tag=shared) == thread
        finally:
            done.set()

    race(work)


def test_backward_plans_and_their_specs_are_shared(parallel):
    def work(thread):
        for size in range(1, 200):
            x = np.full(size, thread, np.float32)
            y, pullback = parallel.scale.vjp(x, factor=3)
            assert y.tolist() == pullback(x)[0].tolist() == [3 * thread] * size

    race(work)


def test_a_recycled_block_has_one_user(parallel):
    def work(thread):
        x = np.full(2**16, thread, np.float32)
        for _ in range(60):
            results = [parallel.add(x, x) for _ in range(3)]
            assert len({each.ctypes.data for each in results}) == 3
            assert all((each == 2 * thread).all() for each in results)

    race(work)


def test_version_ids_never_repeat(parallel):
    seen = race(lambda _: [parallel.probe(f32(1))[1] for _ in range(2000)])
    assert len(set(itertools.chain(*seen))) == THREADS * 2000


def test_a_state_that_threads_race_to_close_is_destroyed_once(parallel):
    created, destroyed = parallel.counters()[:2]
    states = [parallel.accumulate.create_state(f32(1)) for _ in range(300)]

    def work(thread):
        totals = []
        for state in states:
            try:
                totals.append((state, state(f32(1))[0]))
            except ValueError as error:
                assert "closed" in str(error)
            if thread % 2:
                state.close()
        return totals

    totals = list(itertools.chain(*race(work)))
    assert len(set(totals)) == len(totals) >= len(states)
    assert parallel.counters()[:2].tolist() == [created + 300, destroyed + 300]


@pytest.mark.parametrize("size", [4, 2**15])
def test_python_operators_get_their_own_arrays_and_attributes(size):
    kept = []

    @mxshim.register
    def shift(inputs, outputs, *, by: int, keeps: bool = False):
        outputs[0] += inputs[0] + by
        if keeps:
            kept.append((inputs[0], by))

    def work(thread):
        for step in range(200):
            by = thread * 1000 + step % 90
            x = np.full(size, by, np.float32)
            assert (shift(x, by=by, keeps=step % 50 == 0) == 2 * by).all()
            x[:] = -1

    race(work)
    assert len(kept) == 4 * THREADS
    assert all((array == by).all() for array, by in kept)


def test_python_states_come_and_go_on_every_thread():
    before, destroyed = alive(), []

    @mxshim.register
    class Total(mxshim.StatefulOp):
        def __init__(self, start: int):
            self.start = self.total = start

        def forward(self, inputs, outputs):
            outputs[0][...] = self.total = self.total + inputs[0]

        def destroy(self):
            destroyed.append(self.start)

    def work(thread):
        for start in range(thread, 800, THREADS):
            state = Total.create_state(start=start)
            assert [state(f32(1))[0], state(f32(1))[0]] == [start + 1, start + 2]

    race(work)
    assert sorted(destroyed) == list(range(800))
    assert alive() == before


def test_registering_while_others_call():
    def work(thread):
        for step in range(40):
            op = mxshim.register(lambda x, k=step + thread: x + k, name="replaced_often")
            assert op(f32(1)) == 1 + step + thread

    race(work)


def test_packed_closures_are_shared():
    before, call = alive(), packed.Function(lambda function, value: function(value))

    def work(thread):
        for step in range(500):
            assert call(lambda text, step=step: f"{text}{step}", str(thread)) == f"{thread}{step}"

    race(work)
    call = None
    assert alive() == before
