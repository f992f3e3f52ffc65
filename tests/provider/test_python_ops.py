"""Operators written in Python: their forms, their arrays and their mistakes."""

import gc
import inspect
import pydoc
import traceback
import weakref

import numpy as np
import pytest
from support import FREE_THREADED, alive, assert_array_equal, f32, misaligned

import mxshim
from mxshim import StatefulOp, TensorSpec

X = f32(1, 2, 3)


def make(forward=lambda self, inputs, outputs: None, **members):
    return mxshim.register(type("made", (StatefulOp,), {"forward": forward, **members}))


class RunningSum(StatefulOp):
    def __init__(self, start: float = 0.0):
        self.total, self.calls = start, 0

    def forward(self, inputs, outputs):
        self.total, self.calls = self.total + inputs[0], self.calls + 1
        outputs[0] += self.total

    def backward(self, out_grads, inputs, outputs, in_grads):
        in_grads[0] += self.calls * out_grads[0]


def test_a_class_is_an_op_like_any_other():
    op = mxshim.register(RunningSum, name="running_sum")
    assert (
        isinstance(op, mxshim.Op) and repr(op) == "<mxshim.Op running_sum of Python: cpu, stateful>"
    )
    assert_array_equal([op(X, start=1), op(X, start=1)], [X + 1] * 2, strict=True)
    assert op.infer(TensorSpec((4, 3), "int8")) == (TensorSpec((4, 3), "int8"),)
    with op.create_state(X, start=1) as state:
        state(misaligned(X.astype(">f4")), out=np.ones(6, "f4")[::2])
        y, pullback = state.vjp(X)
        assert_array_equal([y, *pullback(X)], [2 * X + 1, 2 * X])
        assert state(np.ones((2, 3))).shape == (2, 3)  # it was never shown a shape
    library = mxshim.load(mxshim.provider_path())
    assert library.abi_version == 11 and library.running_sum([5], start=2) == 7


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "u1", "i1", "i4", "i8"])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3)])
def test_every_dtype_and_shape(dtype, shape):
    x = np.full(shape, 3, dtype)
    assert_array_equal(
        make(lambda self, inputs, outputs: inputs[0] + inputs[0])(x), x + x, strict=True
    )


def test_arity_and_inference_follow_attributes():
    @mxshim.register(name="split")
    class Split(StatefulOp):
        def __init__(self, parts: int = 2, dtype: np.dtype = None):
            pass

        @classmethod
        def num_outputs(cls, parts):
            return parts

        @classmethod
        def infer_shape(cls, shapes, **attrs):
            return [(shapes[0][0] // attrs["parts"],)] * attrs["parts"]

        @classmethod
        def infer_type(cls, dtypes, dtype):
            return dtype

        def forward(self, inputs, outputs):
            return np.split(inputs[0], len(outputs))

        def backward(self, out_grads, inputs, outputs, in_grads):
            assert (len(out_grads), len(inputs), len(outputs), len(in_grads)) == (3, 1, 3, 1)
            return np.concatenate(out_grads)

    x = np.arange(6, dtype="f4")
    assert_array_equal(Split(x), x.reshape(2, 3), strict=True)
    assert_array_equal(Split(x, parts=1, dtype=np.float64), x.astype("f8"), strict=True)
    parts, pullback = Split.vjp(x, parts=3)
    assert_array_equal(pullback(*parts)[0], x)


def test_no_inputs_or_no_outputs():
    seen = []
    source = make(num_inputs=0, infer_shape=classmethod(lambda cls, shapes: (2, 2)))
    assert_array_equal(source(), np.zeros((2, 2), "f4"), strict=True)
    assert make(lambda self, inputs, outputs: seen.extend(inputs[0]), num_outputs=0)(X) == ()
    assert seen == [1, 2, 3]


def test_functions_in_both_styles():
    def gradients(dy, x, z, y, alpha):
        return alpha * dy, dy

    @mxshim.register(backward=gradients)
    def axpy(x, z: np.ndarray, alpha: float, *, shift=0):
        return alpha * x + z + shift

    def fill_gradient(out_grads, inputs, outputs, in_grads, **attrs):
        in_grads[0][...] = attrs["factor"] * out_grads[0]

    @mxshim.register(backward=fill_gradient)
    def scale(inputs, outputs, factor: float = 2.0):
        np.multiply(inputs[0], factor, out=outputs[0])

    @mxshim.register(num_inputs=lambda count: count, infer_shape=lambda shapes: sum(shapes, ())[:1])
    def total(*terms, count: int):
        return sum(terms)

    y, pullback = axpy.vjp(X, X, alpha=2, shift=1)
    assert_array_equal([y, *pullback(X)], [3 * X + 1, 2 * X, X])
    y, pullback = scale.vjp(X)
    assert_array_equal([y, *pullback(X), scale(X, factor=3)], [2 * X, 2 * X, 3 * X])
    assert_array_equal(total(X, X, X, count=3), 3 * X)
    assert not axpy.is_stateful and not total.has_backward


def rebinding(self, inputs, outputs):
    outputs[0], outputs[1] = inputs[0] + 1, [0, 0, 7]


def swapping(self, inputs, outputs):
    outputs[0][...], outputs[1][...] = [0, 0, 7], inputs[0] + 1
    outputs.reverse()


def writing_and_returning_one(self, inputs, outputs):
    outputs[1][2] = 7
    return np.add(inputs[0], 1, out=outputs[0])


def returning(self, inputs, outputs):
    return inputs[0].astype("f8") + 1, np.array([0, 0, 7])


@pytest.mark.parametrize("forward", [rebinding, swapping, writing_and_returning_one, returning])
def test_every_way_to_give_a_result(forward):
    assert_array_equal(make(forward, num_outputs=2)(X), f32([2, 3, 4], [0, 0, 7]), strict=True)


@pytest.mark.parametrize(
    ("result", "kind", "message"),
    [
        (np.ones(2, "i1"), ValueError, r"shape \(2,\) for output 0.*infer_shape"),
        (1, ValueError, r"shape \(\) for output 0"),
        (np.ones(3), TypeError, "float64 for output 0, which is int8.*infer_type"),
        (np.full(3, 300), TypeError, "int64 for output 0, which is int8"),
        ((X, X), ValueError, r"2 output\(s\), but must give 1"),
    ],
)
def test_a_result_that_does_not_fit(result, kind, message):
    with pytest.raises(kind, match=f"^made gave {message}"):
        make(lambda self, inputs, outputs: result)(X.astype("i1"))


def test_inputs_are_read_only_unless_declared_mutated():
    def in_place(self, inputs, outputs):
        inputs[0] += 1

    def by_rebinding(self, inputs, outputs):
        inputs[0] = inputs[0] + 1

    x = X.copy()
    with pytest.raises(ValueError, match="read-only"):
        make(in_place)(x)
    make(by_rebinding)(x)
    assert_array_equal(x, X)
    for step, forward in enumerate([in_place, by_rebinding], 1):
        make(forward, mutated_inputs=(0,))(x)
        assert_array_equal(x, X + step)


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt, SystemExit, StopIteration])
@pytest.mark.parametrize(
    "where", ["num_inputs", "infer_type", "infer_shape", "__init__", "forward", "backward"]
)
def test_an_exception_arrives_as_itself(where, kind):
    error = kind("mine")

    def culprit(*args):
        raise error

    op = make(**{where: staticmethod(culprit)})
    with pytest.raises(kind) as caught:
        op.vjp(X)[1](X)
    assert caught.value is error
    assert traceback.extract_tb(caught.tb)[-1].name == "culprit"
    error.__traceback__ = None


def test_a_caught_exception_leaves_nothing_behind(faulty):
    class Failure(Exception):
        pass

    def forward(self, inputs, outputs):
        raise Failure

    gc.disable()
    try:
        try:
            make(forward).create_state()(X)
        except Failure as error:
            watch = weakref.ref(error)
        assert watch() is None and not alive()
    finally:
        gc.enable()
    with pytest.raises(mxshim.OpError, match="gave no message"):
        faulty.stateless(X, at="forward", how="fail")


def test_runaway_recursion_is_a_recursion_error():
    op = make(lambda self, inputs, outputs: op(*inputs))
    with pytest.raises(RecursionError):
        op(X)


def constant(value):
    return classmethod(lambda cls, *args: value)


MISTAKES = [
    (lambda: make(num_inputs=-1)(X), ValueError, "made: num_inputs is -1"),
    (lambda: make(num_inputs=0)(), TypeError, "made has no inputs, so it must define infer_shape"),
    (lambda: make(mutated_inputs=(1,))(X), ValueError, r"made: mutated_inputs is \(1,\)"),
    (lambda: make(infer_shape=constant([(-1,)]))(X), ValueError, "made: infer_shape gave"),
    (lambda: make(infer_shape=constant([(1,), (1,)]))(X), ValueError, "not 1 shape"),
    (lambda: make(infer_shape=constant([(1.5,)]))(X), ValueError, r"gave \[\(1.5,\)\]"),
    (lambda: make(infer_type=constant(bool))(X), TypeError, "made: infer_type gave"),
    (lambda: make(infer_shape=lambda self, shapes: 0), TypeError, "infer_shape.*@classmethod"),
    (lambda: make().vjp(X)[1](X), mxshim.OpError, "made is forward-only"),
    (lambda: make(StatefulOp.forward), TypeError, "made must define forward"),
    (lambda: mxshim.register(dict), TypeError, "dict must be a subclass"),
    (lambda: mxshim.register("name"), TypeError, "name= names it"),
    (lambda: mxshim.register(lambda x: x), ValueError, "must be an identifier.*pass name="),
    (lambda: mxshim.register(RunningSum, num_inputs=2), TypeError, "num_inputs in the class"),
    (lambda: mxshim.register(abs, inputs=2), TypeError, "takes no inputs="),
    (lambda: mxshim.register(lambda *xs: 0, name="f"), TypeError, "needs num_inputs="),
    (lambda: mxshim.register(lambda x: None, name="f")(X), TypeError, "f returned None"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_in_a_definition(mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake()


def test_an_op_keeps_its_own_code_and_only_the_name_moves():
    def make_times(factor):
        return mxshim.register(lambda x: factor * x, name="made")

    old = make(lambda self, inputs, outputs: inputs[0] + 1)
    loaded, state = mxshim.load(mxshim.provider_path()), old.create_state()
    double, triple = make_times(2), make_times(3)
    assert_array_equal([old(X), loaded.made(X), state(X), old.create_state()(X)], [X + 1] * 4)
    assert_array_equal([double(X), triple(X)], [2 * X, 3 * X])
    assert_array_equal(mxshim.load(mxshim.provider_path()).made(X), 3 * X)


@pytest.mark.parametrize("form", ["function", "recursive", "class", "pickled"])
def test_a_definition_that_nothing_reaches_is_freed(form):
    def factory():
        table = np.ones(3, "f4")
        if form == "class":
            op = make(lambda self, inputs, outputs: inputs[0] * table, backward=lambda *_: None)
        elif form == "recursive":
            op = mxshim.register(lambda x: op(x[1:])[0] * x if len(x) > 2 else x * table[0], "made")
        else:
            op = mxshim.register(lambda x: x * table, name="made", backward=lambda dy, x, y: dy)
        if form == "pickled":
            op._source()
        op(X), op(X[:1].repeat(3).astype("f8"))
        if form != "recursive":
            op.vjp(X)[1](X)
        return weakref.ref(table)

    tables = [factory() for _ in range(3)]
    if form != "function" or FREE_THREADED:  # Python frees these only by its collector.
        gc.collect()
    assert [each() is None for each in tables] == [True, True, False]


@pytest.mark.parametrize(
    ("result", "dtype", "cause"),
    [
        (np.ma.array([1, 2, 3], mask=[0, 1, 0]), "f4", "a masked array"),
        ([1, 2, 4097], "f2", "int64 for output 0, which is float16"),
        ([1, 2, 2**24 + 1], "f4", "int64"),
        ([1, 2, 2**63 - 1], "f8", "int64"),
        (np.array([1, 2, 2**63], "u8"), "i8", "uint64"),
        ([1, 2, 70000], "f2", "int64"),
        ([1, 2, 1e39], "f4", "float64"),
        ((None,), "f4", "None for an output"),
    ],
)
@pytest.mark.parametrize("style", ["function", "class"])
def test_a_result_that_would_change_is_refused(result, dtype, cause, style):
    function = mxshim.register(lambda x: result, name="made")
    op = function if style == "function" else make(lambda self, inputs, outputs: result)
    with pytest.raises(TypeError, match=f"^made gave ({cause}|object)"):
        op(X.astype(dtype))


def test_a_result_that_only_rounds_is_taken():
    for result in (
        [1, 2, 4096],
        [0.1, np.inf, np.nan],
        np.ma.array([1, 2, 3]),
        [True, False, True],
    ):
        op = make(lambda self, inputs, outputs, result=result: result)
        assert_array_equal(op(X.astype("f2")), np.asarray(result).astype("f2"), strict=True)


def test_help_and_signature_show_the_authors_words():
    @mxshim.register
    def axpy(x, z, alpha: float = 1.0):
        """Scale and add."""

    assert str(inspect.signature(axpy)) == "(x, z, /, *, alpha: float = 1.0, out=None, attrs=None)"
    assert "Scale and add." in pydoc.render_doc(axpy) and "alpha: float" in pydoc.render_doc(axpy)
    op = make(lambda self, inputs, outputs, training: 0, __init__=RunningSum.__init__, __doc__="Hi")
    assert list(inspect.signature(op).parameters) == ["inputs", "start", "training", "out", "attrs"]
    assert inspect.getdoc(op).endswith("Hi")
