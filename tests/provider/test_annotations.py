"""Annotations may name what only a type checker imports, however Python stores them."""

import functools
import inspect
import pickle
import sys
import textwrap
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import mxshim

FUTURE = "from __future__ import annotations\n"
IMPORTS = """
import array, dataclasses, functools, xml
from pathlib import Path
from typing import TYPE_CHECKING
import mxshim

if TYPE_CHECKING:
    import xml.for_checkers
    import numpy.typing as npt
    from decimal import Decimal
    from mxshim.tensor import Array, Shape
"""
ARRAYS = [
    "Array",
    "Array | None",
    "float | Array",
    "list[Array]",
    "npt.NDArray[npt.Any]",
    "xml.for_checkers.Array",
    "array.ArrayType[float][int]",  # Only its stub could take those.
]


# Before Python 3.14 the plain form fails as it is defined, so there is nothing to skip.
@pytest.fixture(params=["future", "plain"] if sys.version_info >= (3, 14) else ["future"])
def source(request):
    header = FUTURE if request.param == "future" else ""
    return lambda code: header + IMPORTS + textwrap.dedent(code)


@pytest.fixture
def run(source, monkeypatch):
    def module_of(code):
        monkeypatch.setitem(sys.modules, "annotated", module := ModuleType("annotated"))
        exec(source(code), vars(module))
        return module

    return module_of


@pytest.mark.parametrize("array", ARRAYS)
def test_a_function_and_its_hooks(run, array):
    op = run(f"""
        def infer_shape(shapes: list[Shape], times: int) -> Shape:
            return (shapes[0][0] * times,)

        def backward(dy: Array, x: Array, y: Array, times: int) -> Array:
            return dy.reshape(-1, times).sum(1)

        @mxshim.register(infer_shape=infer_shape, backward=backward)
        def repeat(x: {array}, times: int) -> {array}:
            return x.repeat(times)
    """).repeat
    y, pullback = op.vjp([1, 2], times="2")
    assert y.tolist() == [1, 1, 2, 2] and pullback(y)[0].tolist() == [2, 4]
    assert list(inspect.signature(op).parameters) == ["x", "times", "out", "attrs"]
    assert pickle.loads(pickle.dumps(op))([3], times=2).tolist() == [3, 3]


@pytest.mark.parametrize(
    "start",
    [
        """
        class Scaled(mxshim.StatefulOp):
            last: Array
            def __init__(self: Array, file: Path, k: float = 1) -> Array:
                self.file, self.k = file, k
        """,
        """
        @dataclasses.dataclass
        class Scaled(mxshim.StatefulOp):
            last: Array = dataclasses.field(init=False)
            file: Path
            k: float = 1
        """,
    ],
    ids=["class", "dataclass"],
)
def test_a_class(run, start):
    rest = """
            @classmethod
            def infer_shape(cls, shapes: list[Shape], k: float) -> Shape:
                return shapes[0]
            def forward(self, inputs: list[Array], outputs: list[Array], training: bool) -> None:
                outputs[0][...] = inputs[0] * self.k
    """
    with mxshim.register(run(start + rest).Scaled).create_state(file="a", k="3") as state:
        assert state([2]).tolist() == [6] and state.instance.file == Path("a")


@pytest.mark.parametrize("form", ["wrapped", "partial", "instance", "method"])
def test_other_callables(run, form):
    module = run("""
        def plain(x: Array, file: Path, k: float) -> Array:
            return x * k * len(file.parts)

        class Callable:
            def __call__(self, x: Array, file: Path) -> Array:
                return plain(x, file, 3)
    """)
    target = {
        "wrapped": functools.wraps(module.plain)(lambda x, file, k: module.plain(x, file, k)),
        "partial": functools.partial(module.plain, k=3),
        "instance": module.Callable(),
        "method": module.Callable().__call__,
    }[form]
    attrs = {"k": 3} if form == "wrapped" else {}
    assert mxshim.register(target, name="scaled")([1], file="a/b", **attrs).tolist() == [6]


@pytest.mark.parametrize("annotation", ["Decimal", "list[Decimal]", "xml.for_checkers.Decimal"])
def test_an_attribute_needs_its_annotation(run, annotation):
    function = run(f"def scaled(x: Array, *, k: {annotation}): pass").scaled
    with pytest.raises(TypeError, match="scaled: attribute 'k': its annotation cannot be resolved"):
        mxshim.register(function)


def test_a_kernel(run):
    axpy = run("""
        @mxshim.packet.kernel
        def axpy(a: Decimal, x: Array, y: npt.ArrayLike) -> Array:
            return a * x + y
    """).axpy
    assert axpy(2, y=np.ones(2), x=np.arange(2.0)).tolist() == [1, 3]


def test_a_custom_op(source, tmp_path):
    code = """
        import mxnet as mx

        class Scale(mx.operator.CustomOp):
            def forward(self, is_train: bool, req, in_data: list[Array], out_data, aux) -> None:
                self.assign(out_data[0], req[0], in_data[0] * self.k)

        @mx.operator.register("scale")
        class ScaleProp(mx.operator.CustomOpProp):
            def __init__(self, k: Decimal | mx.absent.Name) -> None:
                super().__init__()
                self.k = float(k)

            def create_operator(self, ctx: mx.Context, shapes: list[Shape], dtypes) -> Scale:
                operator = Scale()
                operator.k = self.k
                return operator
    """
    (file := tmp_path / "scale.py").write_text(source(code))
    assert mxshim.customop.load(file).scale([2], k=3).tolist() == [6]
