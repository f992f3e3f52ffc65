"""Random mixes of loads, calls, failures, closes, drops, copies, threads, signals and forks.

A model says what each must give.
"""

import copy
import gc
import itertools
import os
import pickle
import signal
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import paths
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from support import counters, f32

import mxshim
from mxshim import packed

NUMBERS = st.integers(-9, 9)
# What `live_objects` counts for one of each.
OWNS = {
    "C++ state": ["state"],
    "Python state": ["state", "python_state"],
    "closure": ["function"],
    "C closure": ["function"],
    "extension": ["extension"],
    "C extension": ["extension", "handle"],
}
INSTANCES = weakref.WeakSet()
LIVES = {"made": 0, "destroyed": 0}


class Total(mxshim.StatefulOp):
    def __init__(self, start: float = 0, fail: bool = False):
        self.total, self.fail = start, fail
        INSTANCES.add(self)

    def forward(self, inputs, outputs):
        outputs[0][...] = self.total = paths.mistake() if self.fail else self.total + inputs[0]

    def destroy(self):
        INSTANCES.remove(self)

    def state_dict(self):
        return self.total

    def load_state_dict(self, saved):
        self.total = saved


class Keeper(mxshim.StatefulOp):
    """Its constructor and destructor make no calls, so no signal can stop either halfway."""

    def __init__(self):
        self.kept = []
        LIVES["made"] += 1

    def forward(self, inputs, outputs):
        if inputs[0][0]:
            self.kept += inputs[0][1:], outputs[0]
        outputs[0] += inputs[0]

    def destroy(self):
        LIVES["destroyed"] += 1


class Interrupt(BaseException):
    pass


def interrupt(*_):
    raise Interrupt


@dataclass(eq=False)
class Thing:
    kind: str
    value: Any
    number: int
    closed: bool = False

    @property
    def is_state(self):
        return self.kind.endswith("state")


class Machine(RuleBasedStateMachine):
    def __init__(self, libraries, c, pool, seen, forks):
        super().__init__()
        self.forks, self.views = forks, []
        self.path, self.faulty = libraries["sound"], mxshim.load(libraries["faulty"])
        self.c, self.pool, self.seen = c, pool, seen
        self.things, self.in_cycles, self.kept = [], [], None
        self.load(thread_safe=False)
        self.before = self.counts()

    def counts(self):
        native = counters(self.lib)
        return Counter(
            {
                **mxshim.live_objects(),
                "C++ state": native.created - native.destroyed,
                "Python state": len(INSTANCES),
            }
        )

    def stateful(self, kind):
        return self.lib.accumulate if kind == "C++ state" else self.total

    def pick(self, index):
        return self.things[index % len(self.things)]

    def use(self, thing, x):
        """Return `x` plus the thing's number, or None if it refuses as closed."""
        try:
            if thing.is_state:
                return thing.value(f32(x))[0]
            if thing.kind.endswith("closure"):
                return self.c.apply(thing.value, x)
            back = self.c.apply(lambda lent: lent, thing.value)
            return x + (back.number if thing.kind == "extension" else self.c.unbox(back))
        except ValueError as error:
            assert "closed" in str(error)

    @initialize(kinds=st.permutations(list(OWNS)))
    def create_one_of_each(self, kinds):
        for kind in kinds:
            self.create(kind, 0)

    @rule(thread_safe=st.booleans())
    def load(self, thread_safe):
        self.lib = mxshim.load(self.path, thread_safe=thread_safe)
        self.total = mxshim.register(Total)

    @rule(kind=st.sampled_from(["C++ state", "Python state"]), x=st.lists(NUMBERS), k=NUMBERS)
    def plain_call(self, kind, x, k):
        assert self.lib.scale(x, factor=k).tolist() == [k * each for each in x]
        assert self.stateful(kind)(x, start=k).tolist() == [k + each for each in x]

    @rule(
        at=st.sampled_from(["parseAttrs", "inferShape", "state creation", "forward"]),
        how=st.sampled_from(["fail", "std", "int"]),
    )
    def failing_call(self, at, how):
        paths.raises(mxshim.OpError, self.faulty.stateful, [1], at=at, how=how)
        paths.raises(paths.Mistake, self.total, [1], fail=True)
        paths.raises(paths.Mistake, self.c.apply, paths.mistake, self.c.box(1), paths.Token())
        self.collect()  # a caught exception may hold the arguments in a cycle

    @rule(kind=st.sampled_from(list(OWNS)), number=NUMBERS)
    def create(self, kind, number):
        if kind.endswith("state"):
            value = self.stateful(kind).create_state(f32(0), start=number)
        elif kind == "closure":
            value = packed.Function(lambda x: x + number)
        elif kind == "extension":
            value = paths.Token()
            value.number = number
        else:
            value = (self.c.adder if kind == "C closure" else self.c.box)(number)
        self.things.append(Thing(kind, value, number))

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS, x=NUMBERS)
    def call(self, index, x):
        thing = self.pick(index)
        assert self.use(thing, x) == (None if thing.closed else thing.number + x)
        thing.number += x * thing.is_state
        self.seen[thing.kind, "closed" if thing.closed else "called"] += 1

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS, closing=st.booleans())
    def call_on_threads(self, index, closing):
        thing = self.pick(index)
        calls = [self.pool.submit(self.use, thing, 1) for _ in range(8)]
        was_closed = thing.closed
        if closing and thing.is_state:
            self.close(index)
        results = sorted(each.result() for each in calls if each.result() is not None)
        assert len(results) == 8 * (not was_closed) or thing.closed != was_closed
        assert results == [thing.number + 1 + i * thing.is_state for i in range(len(results))]
        thing.number += len(results) * thing.is_state
        self.seen[thing.kind, "threads"] += 1

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS)
    def close(self, index):
        if hasattr((thing := self.pick(index)).value, "close"):
            thing.value.close()
            thing.closed = True

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS, how=st.sampled_from(["here", "on a thread", "into a cycle"]))
    def drop(self, index, how):
        self.things.remove(thing := self.pick(index))
        holder, thing.value = [thing.value], None
        if how == "on a thread":
            self.pool.submit(holder.clear).result()
        elif how == "into a cycle":
            holder.append(holder)
            self.in_cycles.append(thing)

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS)
    def let_c_keep(self, index):
        self.let_c_drop()
        if not (thing := self.pick(index)).is_state and not thing.closed:
            self.c.keep(thing.value)
            self.kept = thing

    @precondition(lambda self: self.things)
    @rule(index=NUMBERS, pickled=st.booleans())
    def duplicate(self, index, pickled):
        thing = self.pick(index)
        if thing.kind == "Python state" and not thing.closed:
            value = pickle.loads(pickle.dumps(thing.value)) if pickled else copy.copy(thing.value)
            self.things.append(Thing(thing.kind, value, thing.number))
            self.seen["copy"] += 1

    @rule(numbers=st.lists(NUMBERS, max_size=3), size=st.sampled_from([2, 2000]))
    def keep_views(self, numbers, size):
        x = np.empty(size, "f4")
        with mxshim.register(Keeper).create_state() as state:
            for x[...] in numbers:
                state(x)[...] = 99
            expected = [number for number in numbers if number for _ in range(2)]
            self.views += zip(state.instance.kept, expected, strict=True)
        x[...] = 99

    @rule(microseconds=st.integers(20, 200))
    def get_a_signal(self, microseconds):
        op, x = mxshim.register(Keeper), f32(0)
        earlier = signal.signal(signal.SIGALRM, interrupt)
        self.collect()
        with pytest.raises(Interrupt):
            signal.setitimer(signal.ITIMER_REAL, microseconds / 1e6)
            for _ in range(10**6):
                op(x)
        signal.signal(signal.SIGALRM, earlier)
        self.seen["signal"] += 1

    @precondition(lambda self: self.forks and self.things)
    @rule(index=NUMBERS)
    def fork(self, index):
        """The child uses everything, closes one thing and drops all. Only that is destroyed."""
        if child := os.fork():
            assert os.waitpid(child, 0)[1] == 0
            self.seen["fork"] += 1
            return
        try:
            for each in self.things:
                assert self.use(each, 1) == (None if each.closed else each.number + 1)
            thing, before = self.pick(index), self.counts()
            closes = thing.is_state and not thing.closed
            if closes:
                thing.value.close()
            for each in self.things:
                each.value = None
            gc.collect()
            ended = before - self.counts()
            os._exit(ended["C++ state"] + ended["Python state"] != closes)
        finally:
            os._exit(2)

    @rule()
    def let_c_drop(self):
        if self.kept:
            self.c.drop_on_thread()
            self.kept = None

    @rule()
    def collect(self):
        gc.collect()
        self.in_cycles.clear()

    @invariant()
    def counts_are_the_models(self):
        held = [thing for thing in self.things + self.in_cycles if not thing.closed]
        expected = Counter(thing.kind for thing in held if thing.is_state)
        for thing in held:
            expected.update(OWNS[thing.kind] if thing.kind != "extension" else [])
        # C's reference keeps a value but no handle, and is the only count of a Python extension.
        if self.kept and (self.kept not in held or self.kept.kind == "extension"):
            expected[OWNS[self.kept.kind][0]] += 1
        assert self.counts() == self.before + expected

    @invariant()
    def views_stay_and_no_destroy_is_missed(self):
        assert all((view == number).all() for view, number in self.views)
        assert LIVES["made"] == LIVES["destroyed"]

    def teardown(self):
        self.let_c_drop()
        for thing in self.things:
            thing.value = None
        self.things.clear()
        self.collect()
        self.counts_are_the_models()


@pytest.mark.usefixtures("collections_on_request")
@pytest.mark.filterwarnings("ignore:.*fork")
# Hypothesis asks the collector who holds its own generator, and a frozen holder is not listed.
@pytest.mark.filterwarnings("ignore:It looks like `register_random`")
@pytest.mark.parametrize("forks", [False, True], ids=["one process", "with fork"])
def test_results_and_live_counts_follow_the_model(libraries, forks):
    c, seen = SimpleNamespace(**packed.load(libraries["functions"])), Counter()
    with ThreadPoolExecutor(4) as pool:
        run_state_machine_as_test(
            lambda: Machine(libraries, c, pool, seen, forks),
            settings=settings(max_examples=120, stateful_step_count=40),
        )
    assert set(itertools.product(OWNS, ["called", "threads"])) <= set(seen)
    assert seen["copy"] and seen["signal"] and bool(seen["fork"]) == forks
