"""When an operator's inference runs, and that no Python code runs with it."""

import itertools
import sys

import numpy as np
import pytest
from support import f32, run_python

X = f32(1, 2)
MEMORY = np.zeros(100_000, "f4")


def inferences_in(lib, calls):
    """Count the inferences that `calls` make. The probe gives the library's running total."""
    before = lib.probe(X)[5]
    totals = [each[5] for each in calls]
    return totals[-1] - before


def python_entered_by(call):
    """Name the Python functions that run below `call` itself."""
    entered = []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return [code.co_name for code in entered if code is not call.__code__]


def test_a_repeated_call_asks_the_library_nothing_and_enters_no_python(lib):
    out = np.zeros(6, np.int64)
    calls = [
        lambda: lib.probe(X),
        lambda: lib.probe(X, out=out, a=(1, [2.5, "s"]), attrs={"b": None}),
        lambda: lib.probe(X[:1], dtype=np.float32, rate=np.float32(2), kind=np.dtype("i4")),
    ]
    assert "spell" in python_entered_by(calls[1])
    assert inferences_in(lib, (call() for call in calls * 3)) == 1
    assert [python_entered_by(call) for call in calls] == [[], [], []]


@pytest.mark.parametrize("attrs", [{}, {"rate": 0.5}, {"kernel": (3, 3), "attrs": {"out": 1}}])
def test_a_new_shape_enters_no_python(lib, attrs):
    lib.same(X, **attrs)
    for x in (MEMORY[:7], MEMORY[:12].reshape(3, 4).T, np.ones(2, "i1")):
        assert python_entered_by(lambda x=x: lib.same(x, **attrs)) == []


def test_a_new_shape_of_tensor_enters_no_python(lib):
    torch = pytest.importorskip("torch")
    lib.same(torch.ones(1))
    for x in (torch.ones(2), torch.ones(3, 4).T):
        assert python_entered_by(lambda x=x: lib.same(x)) == []


def test_a_new_plain_attribute_enters_no_python(lib):
    for value in (1, 2.5, "text", True, None):
        assert python_entered_by(lambda value=value: lib.same(X, value=value)) == []


def test_a_rotation_of_3000_shapes_is_inferred_once(lib):
    shapes = [MEMORY[:size] for size in range(3, 3003)]
    assert [inferences_in(lib, map(lib.probe, shapes)) for _ in range(2)] == [3000, 0]


def test_a_larger_rotation_loses_only_some_of_its_plans(lib):
    shapes = [MEMORY[:size] for size in range(3, 7003)]
    *_, last = [inferences_in(lib, map(lib.probe, shapes)) for _ in range(3)]
    assert 0 < last < 0.8 * len(shapes)


def test_a_plan_in_use_outlasts_any_number_of_others(lib):
    shapes = itertools.chain.from_iterable((MEMORY[:size], X) for size in range(3, 30_003))
    assert inferences_in(lib, map(lib.probe, shapes)) == 30_000


@pytest.mark.parametrize(("count", "padding"), [(20_000, 0), (200, 50_000)])
def test_the_plans_of_an_operator_are_bounded(lib, count, padding):
    texts = [f"{step}{'x' * padding}" for step in range(count)]
    for _ in range(2):
        asked = inferences_in(lib, (lib.probe(X, value=text) for text in texts))
    kept = count - asked
    assert kept * max(padding, 256) <= 2**21


def test_states_and_wrappers_share_their_operators_plans(lib):
    torch = pytest.importorskip("torch")
    from mxshim.torch import wrap

    lib.probe(X, rate=1)
    assert inferences_in(lib, (wrap(lib.probe, rate=1)(torch.ones(2)) for _ in range(3))) == 0


def test_the_most_tensors_fit_a_small_stack(library_path):
    code = """
        import mxshim
        lib = mxshim.load(sys.argv[1])
        counts = {"num_inputs": 4096, "num_outputs": 4096}
        python_op = mxshim.register(
            lambda inputs, outputs: inputs, name="many", backward=lambda g, *_: g, **counts
        )
        strided = [np.full(4, index, "f4")[::2] for index in range(4096)]

        def work():
            for op, attrs in [(lib.same, {"inputs": 4096, "outputs": 4096}), (python_op, {})]:
                outputs, pullback = op.vjp(*strided, **attrs)
                op(*strided, out=outputs, **attrs)
                print(pullback(*outputs)[-1])

        threading.stack_size(256 * 1024)
        threading.Thread(target=work).start()
    """
    assert run_python(code, library_path()).stdout == "[4095. 4095.]\n" * 2
