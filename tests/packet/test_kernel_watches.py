"""A kernel follows what its function reads, and is traced again only when that has changed."""

import collections
import dataclasses
import enum
import functools
import gc
import math
import os
import sys
import types
import weakref

import numpy as np
import pytest

from mxshim import packet

X = np.ones(2)

# Each makes a `read()` that gives 2, and then has the change after which it gives 3.
STATES = {
    "global": ("g = 2\nread = lambda: g", "g = 3"),
    "inner code": ("g = 2\nread = lambda: sum(g for _ in [0])", "g = 3"),
    "helper": ("f = lambda: 2\nread = lambda: f()", "f = lambda: 3"),
    "cell": ("read = (lambda c: lambda: c)(2)", "read.__closure__[0].cell_contents = 3"),
    "default": ("a = [2]\nread = lambda a=a: a[0]", "a[0] = 3"),
    "dict": ("d = {'a': {'b': 2}}\nread = lambda: d['a']['b']", "d['a']['b'] = 3"),
    "new key": ("d = {}\nread = functools.partial(d.get, 'a', 2)", "d['a'] = 3"),
    "UserDict": ("d = collections.UserDict(a=2)\nread = lambda: d['a']", "d['a'] = 3"),
    "list": ("a = [1, 1]\nread = lambda: sum(a)", "a.append(1)"),
    "array": ("a = np.array([2.0])\nread = lambda: a[0]", "a += 1"),
    "large array": ("a = np.full(10**5, 2)\nread = lambda: a[-1]", "a += 1"),
    "long list": ("a = [2] * 5000\nread = lambda: a[-1]", "a[-1] = 3"),
    "attribute": ("o = types.SimpleNamespace(a=2)\nread = lambda: o.a", "o.a = 3"),
    "getattr": ("o, n = types.SimpleNamespace(), 'a'\nread = lambda: getattr(o, n, 2)", "o.a = 3"),
    "vars": ("o = types.SimpleNamespace(a=2)\nread = lambda: sum(vars(o).values())", "o.a = 3"),
    "module": ("m = types.ModuleType('m')\nm.a = 2\nread = lambda: m.a", "m.a = 3"),
    "class": ("class C: a = 2\no = C()\nread = lambda: o.a", "C.a = 3"),
    "hidden by instance": ("class C: a = 2\no = C()\nread = lambda: o.a", "o.a = 3"),
    "slot": ("class C: __slots__ = 'a',\no = C()\no.a = 2\nread = lambda: o.a", "o.a = 3"),
    "method": ("class C:\n def f(s): return s.a\no = C()\no.a = 2\nread = o.f", "o.a = 3"),
    "call": ("class C:\n def __call__(s): return s.a\nread = C()\nread.a = 2", "read.a = 3"),
    "property": ("g = 2\nclass C: p = property(lambda s: g)\nread = lambda: C().p", "g = 3"),
    "wrapper": ("g = 2\nread = functools.wraps(np.sum)(lambda: g)", "g = 3"),
    "kernel": ("g = 2\nk = packet.kernel(lambda x: x * g)\nread = lambda: k([1])[0]", "g = 3"),
    "state in C": ("b = bytearray([2])\nread = lambda: b[0]", "b[0] = 3"),
    "environ": ("read = lambda: int(os.environ.get('RATE', 2))", "patch.setenv('RATE', '3')"),
}


@pytest.mark.parametrize(("setup", "change"), STATES.values(), ids=STATES)
def test_a_change_reaches_every_call_form(setup, change, monkeypatch):
    modules = {each.__name__: each for each in (collections, functools, os, types)}
    space = {**modules, "np": np, "packet": packet, "patch": monkeypatch}
    exec(setup + "\nfunction = lambda x, y: x * y * read()", space)
    kernel = packet.kernel(space["function"])
    calls = [lambda: kernel(X, X), lambda: kernel(X[::-1], 1), lambda: kernel(X, X)]
    assert [call()[0] for call in calls] == [2, 2, 2]
    exec(change, space)
    calls += [lambda: kernel(X, y=X), lambda: kernel(X.astype("f4"), 1)]
    assert [call()[0] for call in calls] == [3] * 5


def test_a_random_draw_is_not_kept():
    make = np.random.default_rng
    for function in (lambda x: x * np.random.rand(), lambda x: x * make().random()):
        kernel = packet.kernel(function)
        assert kernel(X)[0] != kernel(X)[0]


def test_keywords_in_any_order_share_a_trace():
    traces = []

    @packet.kernel
    def kernel(x, y):
        traces.append(None)
        return (x - y) * len(traces)

    results = [kernel(X, 3), kernel(X, y=3), kernel(y=3, x=X), kernel(y=3 * X, x=1)]
    assert [each[0] for each in results] == [-2] * 4


def test_what_the_function_does_not_read_causes_no_trace():
    traces = []
    pair, mode = collections.namedtuple("Pair", "a b")(1, 2), enum.Enum("Mode", "ON")

    @dataclasses.dataclass
    class Optimiser:
        rate: float
        steps: int = 0

        def update(self, x):
            traces.append(None)
            scale = math.sqrt(self.rate) * pair.b * (on is mode.ON)
            return packet.exp(np.where(x > 0, 0, x)) * np.float32(scale) * packet.Packet.fill(1)

    optimiser, on = Optimiser(4), mode.ON
    kernel = packet.kernel(optimiser.update)
    for optimiser.steps in range(3):
        assert kernel(X)[0] == 4
    assert len(traces) == 1


@pytest.mark.skipif(sys.version_info < (3, 15), reason="needs lazy imports")
def test_lazy_imports_are_followed_once_used(monkeypatch):
    monkeypatch.setitem(sys.modules, "rates", rates := types.ModuleType("rates"))
    rates.rate, space = 2, {"traces": [], "on": False}
    source = "lazy import rates\nf = lambda x: traces.append(1) or x * (rates.rate if on else 1)"
    exec(source, space)
    kernel = packet.kernel(space["f"])
    assert [kernel(X)[0], kernel(X)[0]] == space["traces"] * 2
    space["on"] = True
    assert kernel(X)[0] == 2
    rates.rate = 3
    assert kernel(X)[0] == 3


def test_a_kernel_that_its_globals_hold_is_collected():
    space = {"packet": packet}
    exec("g = 2\nkernel = packet.kernel(lambda x: x * g)", space)
    assert space["kernel"](X)[0] == 2
    kernel = weakref.ref(space["kernel"])
    del space
    gc.collect()
    assert kernel() is None
