"""Threads, fork, and the random states across both."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import f32, pausing, run_python

import mxshim

FIRST_DRAWS_OF_SEED_42 = [3560930129, 546507123, 1769108979]


def test_one_call_at_a_time_per_library_across_loads(library_path):
    loads = [mxshim.load(library_path()) for _ in range(4)]
    with ThreadPoolExecutor(4) as pool:
        seen = pool.map(lambda lib: lib.occupancy(sleep=0.001)[0], loads * 20)
    assert set(seen) == {1}


def test_the_gil_is_released_and_other_libraries_run(lib, faulty):
    with pausing() as pause:
        pause.submit(lib.occupancy, **pause.attrs)
        pause.wait_until_entered()
        assert faulty.add(f32(3), f32(1)) == 2


def test_thread_safe_lets_calls_overlap(library_path):
    lib = mxshim.load(library_path(), thread_safe=True)
    with pausing() as pause:
        pause.submit(lib.occupancy, **pause.attrs)
        pause.wait_until_entered()
        assert lib.occupancy() == 2


def test_calls_on_one_state_never_overlap(library_path):
    lib = mxshim.load(library_path(), thread_safe=True)
    with lib.accumulate.create_state(f32(1), sleep=1e-4) as state, ThreadPoolExecutor(4) as pool:
        totals = sorted(total[0] for total in pool.map(state, [f32(1)] * 200))
    assert totals == list(range(1, 201))


def test_threads_that_churn_one_cache_get_right_results(lib):
    def work(thread):
        for step in range(1500):
            x = np.full(step % 7, thread, np.float32)
            assert (lib.scale(x, factor=step % 900) == thread * (step % 900)).all()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))


@pytest.mark.parametrize("call_ends", [True, False])
def test_fork_during_a_call_on_another_thread(library_path, call_ends):
    code = """
        import mxshim
        lib = mxshim.load(sys.argv[1])
        entered, resume = os.pipe(), os.pipe()
        hold = {"sleep": 0.05} if sys.argv[2] == "True" else {"resume": resume[0]}
        idle = lib.accumulate.create_state([1], start=5)
        busy = lib.accumulate.create_state([1], entered=entered[1], **hold)
        thread = threading.Thread(target=busy, args=([1],))
        thread.start()
        os.read(entered[0], 1)
        if os.fork() == 0:
            print(lib.add([1], [2]), idle([1]))
            try:
                print(busy([1]))
            except mxshim.OpError as error:
                print(error)
            sys.exit()
        status = os.wait()[1]
        os.write(resume[1], b"x")
        thread.join()
        print(status, idle([2]))
    """
    others, busy, parent = run_python(code, library_path(), call_ends).stdout.splitlines()
    assert (others, parent) == ("[3.] [6.]", "0 [7.]")
    # A call that ends may or may not have given up its state by the time of the fork.
    assert "when the process forked" in busy or (call_ends and busy == "[2.]")


def test_seed_gives_mxnets_streams_which_continue(any_abi):
    mxshim.seed(42)
    first, second = any_abi.draw(), any_abi.draw()
    assert first.tolist() == FIRST_DRAWS_OF_SEED_42
    assert second[0] == np.random.RandomState(127 * 42).randint(2**32, size=2, dtype="u4")[1]


@pytest.mark.parametrize("seed", [0, -1, 2**31 + 5, np.int64(7)])
def test_every_state_is_seeded(lib, seed):
    mxshim.seed(seed)
    draws = lib.draw(size=1024)
    for index in (0, 1, 1023):
        reference = np.random.RandomState((127 * int(seed) + index) % 2**32)
        assert draws[index] == reference.randint(2**32, dtype="u4")


def test_other_threads_never_repeat_a_stream(lib):
    mxshim.seed(42)
    draws = []
    for _ in range(8):
        with ThreadPoolExecutor(1) as new_thread:
            draws.append(tuple(new_thread.submit(lib.draw).result()))
    assert lib.draw().tolist() == FIRST_DRAWS_OF_SEED_42
    assert len({*draws, tuple(FIRST_DRAWS_OF_SEED_42)}) == 9


@pytest.mark.parametrize("seeded", [True, False])
def test_children_and_unseeded_runs_differ(library_path, seeded):
    code = """
        import mxshim
        lib = mxshim.load(sys.argv[1])
        lib.draw()
        if sys.argv[2] == "True":
            mxshim.seed(42)
        for _ in range(2):
            if os.fork() == 0:
                break
            os.wait()
        print(lib.draw().tolist())
    """
    lines = [run_python(code, library_path(), seeded).stdout.splitlines() for _ in range(2)]
    assert len({*lines[0], *lines[1]}) == (5 if seeded else 6)
    assert (lines[0][-1] == str(FIRST_DRAWS_OF_SEED_42)) == seeded
