"""States: what they accept, and that each is destroyed exactly once."""

import copy
import gc
import shutil
import warnings

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import counters, f32, pausing, run_python

import mxshim
from mxshim import TensorSpec

X = f32(1, 2)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_states_keep_their_own_totals(any_abi):
    create = any_abi.accumulate.create_state
    with create(X, start=3) as first, create(TensorSpec(2), start=3) as second, create(X) as third:
        assert [first(X)[0], first(X)[0], second(X)[0], third(X)[0]] == [4, 5, 4, 1]
        out = f32(0, 0)
        assert first([1, 2], out=out) is out
        assert_array_equal(out, [6, 9])


def close(states):
    states[0].close()
    states[0].close()


def leave_block(states):
    with pytest.raises(ZeroDivisionError), states[0]:
        raise ZeroDivisionError


@pytest.mark.parametrize("end", [close, leave_block, list.clear])
def test_destroyed_at_once_and_only_once(lib, end):
    gc.disable()
    try:
        before = counters(lib).destroyed
        states = [lib.accumulate.create_state(X)]
        states[0](X)
        assert (counters(lib).destroyed, mxshim.live_objects()["state"]) == (before, 1)
        end(states)
        assert (counters(lib).destroyed, mxshim.live_objects()["state"]) == (before + 1, 0)
    finally:
        gc.enable()
    del states
    gc.collect()
    assert counters(lib).destroyed == before + 1


def test_a_plain_call_makes_and_destroys_a_state(lib):
    before = counters(lib)
    assert [lib.accumulate(X, start=1)[0] for _ in range(3)] == [2, 2, 2]
    with pytest.raises(mxshim.OpError):
        lib.accumulate(X, fail=True)
    after = counters(lib)
    assert (after.created - before.created, after.destroyed - before.destroyed) == (4, 4)


def test_a_pullback_keeps_the_state_that_ran_its_forward(lib):
    _, pullback = lib.accumulate.vjp(X)
    assert_array_equal(pullback(X)[0], X)
    state = lib.accumulate.create_state(X)
    state(X), state(X)
    _, pullback = state.vjp(X)
    del state
    assert mxshim.live_objects()["state"] == 1
    assert_array_equal(pullback(X)[0], 3 * X)
    del pullback
    assert mxshim.live_objects()["state"] == 0


def test_a_closed_state_refuses_calls_and_leaves_out_alone(lib):
    out = f32(0, 0)
    with lib.accumulate.create_state(X) as state:
        state(X, out=out)
        _, pullback = state.vjp(X)
        assert not state.closed
    assert state.closed and repr(state) == "<mxshim.State of accumulate(float32[2]), closed>"
    for call in (state, state.vjp, pullback, lambda x: state(x, out=out)):
        with pytest.raises(ValueError, match=r"accumulate.*the state is closed"):
            call(X)
    assert_array_equal(out, X)


def test_a_state_refuses_what_it_was_not_created_for(lib, faulty):
    longer = f32(1, 2, 3)
    lib.accumulate(longer)  # the plans of other callers must not let it through
    with lib.accumulate.create_state(X, any_shape=True) as lenient:
        assert_array_equal(lenient(longer), longer)
        with lib.accumulate.create_state(X) as strict:
            assert counters(lib).elements_seen == 2
            for call in (strict, strict.vjp):
                with pytest.raises(ValueError, match=r"created for \(float32\[2\]\).*any_shape"):
                    call(longer)
            with pytest.raises(TypeError, match="attributes are fixed"):
                strict(X, start=1)
            with pytest.raises(TypeError, match="cannot be copied"):
                copy.copy(strict)
            assert_array_equal(strict(X.astype(">f4")), X)
    with pytest.raises(TypeError, match=r"created for \(float32\[2\]\), not \(float64"):
        faulty.stateful.create_state(X, any_shape=True)(X.astype("f8"))
    with pytest.raises(TypeError, match="takes 1 input"):
        lib.accumulate.create_state()
    with pytest.raises(TypeError, match="add has no state"):
        lib.add.create_state(X, X)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_a_state_that_never_saw_shapes_takes_any(library_path):
    op = mxshim.load(library_path(abi=7)).accumulate
    for state in (op.create_state(start=1), op.create_state(X, start=1)):
        assert_array_equal(state(np.ones((2, 3), "f4")), np.full((2, 3), 2))


@pytest.mark.parametrize("abi", [7, 10])
@pytest.mark.parametrize("first", ["__call__", "create_state", "vjp"])
def test_old_abis_warn_once_that_states_leak(library_path, tmp_path, abi, first):
    lib = mxshim.load(shutil.copy(library_path(abi=abi), tmp_path))
    with pytest.warns(ResourceWarning, match=f"ABI {abi}, which cannot destroy") as caught:
        getattr(lib.accumulate, first)(X)
    assert [warning.filename for warning in caught] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        lib.accumulate(X), lib.accumulate.create_state(X).close()
    assert (counters(lib).created, counters(lib).destroyed) == (3, 0)


def test_a_state_outlives_its_library_object(library_path):
    state = mxshim.load(library_path()).accumulate.create_state(X)
    gc.collect()
    assert_array_equal([state(X), state(X)], [X, 2 * X])


def test_a_finalizer_in_the_same_cycle_can_still_use_it(lib):
    results = []

    class Holder:
        def __del__(self):
            results.append(self.state(X)[1])

    state = lib.accumulate.create_state(X)
    holder = Holder()
    holder.state, holder.cycle = state, holder
    del state, holder
    gc.collect()
    assert results == [2]


def test_close_waits_for_the_call_in_flight(lib):
    with pausing() as pause:
        state = lib.accumulate.create_state(X, **pause.attrs)
        call = pause.submit(state, X)
        pause.wait_until_entered()
        closing = pause.submit(state.close)
        while not state.closed:
            pass
        with pytest.raises(ValueError, match="closed"):
            state(X)
        assert not closing.done() and mxshim.live_objects()["state"] == 1
        pause.resume()
        closing.result()
        assert mxshim.live_objects()["state"] == 0
        assert_array_equal(call.result(), X)


def test_states_alive_at_exit_are_destroyed_once(library_path):
    code = """
        import ctypes, mxshim
        create = mxshim.load(sys.argv[1]).accumulate.create_state
        in_global = create([1], tag="global")
        cycle = [create([1], tag="cycle")]
        cycle.append(cycle)
        del cycle
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(create([1], tag="immortal")))
        busy = create([1], tag="busy", sleep=0.01)
        def spin():
            try:
                while True:
                    busy([1])
            except ValueError:
                pass
        threading.Thread(target=spin, daemon=True).start()
    """
    done = run_python(code, library_path())
    tags = ["busy", "cycle", "global", "immortal"]
    assert (sorted(done.stdout.splitlines()), done.stderr) == ([f"destroyed {t}" for t in tags], "")


def test_exit_does_not_wait_for_a_call_that_never_ends(library_path):
    code = """
        import mxshim
        create = mxshim.load(sys.argv[1]).accumulate.create_state
        entered, resume = os.pipe(), os.pipe()
        idle, stuck = create([1]), create([1], entered=entered[1], resume=resume[0], tag="stuck")
        threading.Thread(target=stuck, args=([1],), daemon=True).start()
        os.read(entered[0], 1)
    """
    assert run_python(code, library_path()).stdout == ""
