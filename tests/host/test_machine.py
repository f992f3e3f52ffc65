"""Random mixes of loads, calls, failures, closes, drops and threads, against a model."""

import gc
import itertools
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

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


class Total(mxshim.StatefulOp):
    def __init__(self, start: float = 0, fail: bool = False):
        self.total, self.fail = start, fail
        INSTANCES.add(self)

    def forward(self, inputs, outputs):
        outputs[0][...] = self.total = paths.mistake() if self.fail else self.total + inputs[0]

    def destroy(self):
        INSTANCES.remove(self)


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
    def __init__(self, libraries, c, pool, seen):
        super().__init__()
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

    def teardown(self):
        self.let_c_drop()
        for thing in self.things:
            thing.value = None
        self.things.clear()
        self.collect()
        self.counts_are_the_models()


@pytest.mark.usefixtures("collections_on_request")
def test_results_and_live_counts_follow_the_model(libraries):
    c, seen = SimpleNamespace(**packed.load(libraries["functions"])), Counter()
    with ThreadPoolExecutor(4) as pool:
        run_state_machine_as_test(
            lambda: Machine(libraries, c, pool, seen),
            settings=settings(max_examples=60, stateful_step_count=40),
        )
    assert set(itertools.product(OWNS, ["called", "threads"])) <= set(seen)
