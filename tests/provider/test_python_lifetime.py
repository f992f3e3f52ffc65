"""Who owns a Python state, when its destructor runs, and on which thread."""

import gc
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import FREE_THREADED, OPS, TIMEOUT, alive, compile_plain, f32, run_python

import mxshim

X = f32(1)


@pytest.fixture
def tracked():
    """An operator that records its life, with the cyclic collector off."""

    class Tracked(mxshim.StatefulOp):
        def __init__(self, fails_in: str = ""):
            self.fails_in = fails_in
            self.step("__init__")
            Tracked.instance = weakref.ref(self)

        def forward(self, inputs, outputs):
            self.step("forward")

        def destroy(self):
            self.step("destroy")

        def step(self, name):
            Tracked.events.append(name)
            Tracked.thread = threading.current_thread()
            Tracked.during.get(name, lambda: None)()
            if name == self.fails_in:
                raise ZeroDivisionError(name)

    Tracked.events, Tracked.during, Tracked.op = [], {}, mxshim.register(Tracked)
    gc.disable()
    yield Tracked
    gc.enable()


@pytest.mark.parametrize("end", [lambda states: states[0].close(), list.clear])
def test_destroyed_once_at_once_on_the_thread_that_lets_go(tracked, end):
    states = [tracked.op.create_state()]
    states[0](X)
    assert alive() == {"state": 1, "python_state": 1} and tracked.instance()
    thread = threading.Thread(target=end, args=[states])
    thread.start(), thread.join()
    assert not alive() and tracked.instance() is None
    states.clear()
    if FREE_THREADED and end is list.clear:
        thread = threading.current_thread()  # CPython leaves the last release to an object's maker.
    assert (tracked.events, tracked.thread) == (["__init__", "forward", "destroy"], thread)


def test_no_destroy_after_a_failed_init_and_one_after_a_failed_call(tracked):
    with pytest.raises(ZeroDivisionError):
        tracked.op(X, fails_in="__init__")
    with pytest.raises(ZeroDivisionError):
        tracked.op(X, fails_in="forward")
    assert tracked.events == ["__init__", "__init__", "forward", "destroy"]
    assert not alive()


def test_an_exception_in_destroy_goes_to_unraisablehook(tracked, monkeypatch):
    seen = []
    monkeypatch.setattr(sys, "unraisablehook", lambda info: seen.append(repr(info.exc_value)))
    tracked.op(X, fails_in="destroy")
    tracked.op.create_state(fails_in="destroy").close()
    assert seen == ["ZeroDivisionError('destroy')"] * 2 and tracked.instance() is None


def test_failures_inside_destroy_do_not_replace_the_calls_own(tracked, lib):
    def fail_and_recover():
        with pytest.raises(mxshim.OpError):
            lib.scale(X)

    tracked.during["destroy"] = fail_and_recover
    with pytest.raises(ZeroDivisionError, match="forward"):
        tracked.op(X, fails_in="forward")


def test_a_state_may_close_itself_but_not_call_itself(tracked):
    state = tracked.op.create_state()
    tracked.during["forward"] = lambda: state(X)
    with pytest.raises(mxshim.OpError, match="would wait forever"):
        state(X)
    tracked.during["forward"] = lambda: (state.close(), tracked.events.append("still running"))
    state(X)
    assert tracked.events[-2:] == ["still running", "destroy"]


def cycles_leave_nothing(op, instances):
    for _ in range(200):
        with op.create_state() as state:
            state(X), op(X), op.vjp(X)
    return not alive() and not instances


def test_the_leak_check_passes_and_can_fail_on_either_side():
    instances, hoard = weakref.WeakSet(), []

    class Counted(mxshim.StatefulOp):
        def __init__(self):
            instances.add(self)

        def forward(self, inputs, outputs):
            pass

    op = mxshim.register(Counted)
    references = sys.getrefcount(X)
    assert cycles_leave_nothing(op, instances) and sys.getrefcount(X) == references
    hoard.append(op.create_state())
    assert not cycles_leave_nothing(op, instances=())
    hoard.clear()
    Counted.destroy = lambda self: hoard.append(self)
    assert not cycles_leave_nothing(op, instances) and not alive()


def test_operators_call_operators_from_many_threads(lib):
    @mxshim.register
    class Count(mxshim.StatefulOp):
        calls = 0

        def forward(self, inputs, outputs):
            self.calls = lib.add([self.calls], inputs[0])[0]  # overlapping calls would lose counts
            return [self.calls]

    with (
        Count.create_state() as count,
        ThreadPoolExecutor(4) as outer,
        ThreadPoolExecutor(2) as inner,
    ):
        relay = mxshim.register(lambda x: inner.submit(count, x).result(TIMEOUT), name="relay")
        assert sorted(y[0] for y in outer.map(relay, [X] * 400)) == list(range(1, 401))


def test_states_that_wait_on_each_other_get_an_error_not_a_hang():
    both_inside, states = threading.Barrier(2), {}

    @mxshim.register
    class Caller(mxshim.StatefulOp):
        def __init__(self, other: str):
            self.other = other

        def forward(self, inputs, outputs):
            if inputs[0]:
                both_inside.wait(TIMEOUT)
                states[self.other]([0])

    states.update(a=Caller.create_state(other="b"), b=Caller.create_state(other="a"))
    with states["a"], states["b"], ThreadPoolExecutor(2) as pool:
        calls = [pool.submit(state, X) for state in states.values()]
        (error,) = filter(None, [call.exception(TIMEOUT) for call in calls])
    assert "would wait forever" in str(error)


HOSTED = """
import ctypes, mxshim
@mxshim.register
class Delay(mxshim.StatefulOp):
    def __init__(self, start: float = 0):
        self.last, self.given = np.full(4, start), np.zeros(4)
    def forward(self, inputs, outputs):
        during_call(inputs[0])
        outputs[0] += self.last + 100 * self.given
        self.last, self.given = inputs[0][:], outputs[0]
    def destroy(self):
        os.write(1, b"destroyed\\n")
during_call = lambda x: None
host = ctypes.CDLL(sys.argv[1])
host.open_provider(mxshim.provider_path().encode())
"""


@pytest.fixture(scope="module")
def hosted(tmp_path_factory):
    """Runs code after HOSTED in a new process, and gives its lines of output."""
    output = tmp_path_factory.mktemp("host") / "libhost.so"
    path = compile_plain(output, OPS / "foreign_host.cc", f"-I{mxshim.get_include()}", "-pthread")

    def run(*lines):
        done = run_python(HOSTED + "\n".join(lines), path)
        assert not done.stderr
        return done.stdout.splitlines()

    return run


def test_a_c_thread_creates_calls_and_destroys_and_kept_arrays_outlive_its_memory(hosted):
    lines = hosted("host.whole_life_on_own_thread()", "print(sum(mxshim.live_objects().values()))")
    assert lines == ["call: 10", "call: 1001", "call: 100102", "destroyed", "0"]


def test_a_c_host_gets_each_exception_as_text_once(hosted):
    lines = hosted("during_call = lambda x: 1 / int(x[0] - 2)", "host.whole_life_on_own_thread()")
    assert lines[:2] == ["call: 10", "call failed: Traceback (most recent call last):"]
    assert lines[-4:] == ["ZeroDivisionError: division by zero", "", "call: 1001", "destroyed"]


LATE = [f"{step} failed: the Python interpreter has shut down" for step in ("call", "create")]


@pytest.mark.parametrize("place", ["atexit", "static_destructor", "foreign_thread"])
def test_calls_and_destroys_that_come_after_the_interpreter(hosted, place):
    assert hosted(f"host.late_from_{place}()") == ["destroyed", *LATE, "survived"]


def test_exit_while_a_c_thread_keeps_calling(hosted):
    for _ in range(3):
        started = ["seen = threading.Semaphore(0)", "during_call = lambda x: seen.release()"]
        started.append("import warnings; warnings.filterwarnings('ignore', 'overflow')")
        assert "destroyed" in hosted(*started, "host.busy_through_exit()", "seen.acquire()")


def test_exit_while_a_c_thread_is_stuck_in_an_operator(hosted):
    lines = hosted(
        "inside = threading.Event()",
        "during_call = lambda x: (inside.set(), threading.Event().wait())",
        "host.stuck_through_exit()",
        "inside.wait()",
    )
    assert lines == [*LATE, "survived"]


def test_an_instance_that_a_daemon_thread_is_making_at_exit_is_destroyed():
    code = """
        import time, mxshim
        began, exiting = threading.Event(), threading.Event()
        @mxshim.register
        class op(mxshim.StatefulOp):
            def __init__(self, tag: str):
                self.tag = tag
                if tag == "late":
                    began.set(), exiting.wait(), time.sleep(0.05)
            def forward(self, inputs, outputs): ...
            def destroy(self):
                print(self.tag), exiting.set()
        def call():
            try:
                op([1], tag="late")
            except (mxshim.OpError, ValueError):
                pass
        early = op.create_state(tag="early")
        threading.Thread(target=call, daemon=True).start()
        began.wait()
    """
    assert run_python(code).stdout.split() == ["early", "late"]


def test_states_alive_at_exit_are_destroyed_while_python_is_whole():
    code = """
        import atexit
        def after_mxshim():
            try:
                op([1], tag="late")
            except mxshim.OpError as error:
                print(error)
        atexit.register(after_mxshim)
        import mxshim
        double = mxshim.register(lambda x: 2 * x, name="double")
        @mxshim.register
        class op(mxshim.StatefulOp):
            def __init__(self, tag: str):
                self.tag = tag
                if tag == "outer":
                    self.inner = op.create_state(tag="inner")
            def forward(self, inputs, outputs):
                self.own_state = state  # a cycle through C, which no collector can see
            def destroy(self):
                import json
                print(json.dumps([self.tag, self.inner([1]).size if self.tag == "outer" else 0]))
        outer = op.create_state(tag="outer")
        state = op.create_state(tag="cycle")
        state([1])
        state = None
    """
    done = run_python(code)
    *destroyed, late = done.stdout.splitlines()
    assert destroyed == ['["cycle", 0]', '["outer", 1]', '["inner", 0]'] and not done.stderr
    assert "the interpreter is exiting" in late
