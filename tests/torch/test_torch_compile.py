"""Wrapped operators under torch.compile, opcheck and PyTorch's other tracers."""

import gc
import weakref

import numpy as np
import pytest
from support import ROOT, alive, build_cached

import mxshim

torch = pytest.importorskip("torch")
from test_torch import HAS_TORCHSCRIPT, leaf, squares_at  # noqa: E402
from torch.fx.experimental.proxy_tensor import make_fx  # noqa: E402

from mxshim.torch import OpModule, wrap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.")


@pytest.fixture(autouse=True)
def fresh_compiler(nothing_left_alive):
    yield
    torch.compiler.reset()


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiled(request):
    return lambda f, **options: torch.compile(f, fullgraph=True, backend=request.param, **options)


@pytest.fixture
def rms_norm(pytestconfig):
    return mxshim.load(build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc")).rms_norm


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # opcheck's own, in PyTorch 2.14
def test_opcheck(lib, rms_norm):
    for f, inputs in [
        (wrap(rms_norm, eps=0.1), (leaf(7, 5).detach().T.requires_grad_(), leaf(7))),
        (wrap(lib.mul_div), (leaf(4), leaf(4))),
        (wrap(lib.accumulate), (leaf(4),)),
        (wrap(lib.add_in_place), (torch.ones(4), leaf(4))),
        (wrap(squares_at), (leaf(5), torch.tensor([1, 1, 4]))),
    ]:
        assert set(torch.library.opcheck(f.torch_op, inputs).values()) == {"SUCCESS"}


def test_values_and_gradients(lib, rms_norm, compiled):
    norm, pick, mul_div = wrap(rms_norm), wrap(squares_at), wrap(lib.mul_div)

    def model(x, weight, rows):
        y = norm(x.T.sin(), weight, eps=0.5)
        return mul_div(pick(y.reshape(-1), rows), weight[:3])[0].sum() + y.sum()

    inputs = (leaf(7, 5), leaf(7), torch.tensor([3, 3, 20]))
    results = [each(*inputs) for each in (model, compiled(model))]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each, inputs[:2]) for each in results))


def test_one_graph_serves_every_size(lib, rms_norm, compiled):
    norm, weight = wrap(rms_norm), leaf(7)
    f = compiled(lambda x: norm(x, weight).sum(0))
    f(leaf(2, 7)), f(leaf(3, 7))
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in range(4, 16):
            torch.testing.assert_close(f(x := leaf(rows, 7)), norm(x, weight).sum(0))


@pytest.mark.parametrize(
    "size_of", [lambda n: -(-n // 8) * 8, lambda n: min(n, 12), lambda n: n // 2]
)
def test_other_shape_functions_stay_right(compiled, size_of):
    def fill(inputs, outputs):
        outputs[0][...] = 1

    op = wrap(mxshim.register(fill, infer_shape=lambda shapes: (size_of(shapes[0][0]),)))
    f = compiled(lambda x: (y := op(x)).sum() + y.shape[0], dynamic=True)
    assert [f(torch.ones(n)) for n in (8, 9, 16)] == [2 * size_of(n) for n in (8, 9, 16)]


def test_attributes_are_told_apart(lib, compiled):
    x, f = torch.ones(2), compiled(lambda g, x: g(x))
    assert [f(wrap(lib.scale, factor=factor), x)[0] for factor in (2, 3, 2)] == [2, 3, 2]
    scale = wrap(lib.scale)
    f = compiled(lambda x, factor: scale(x, factor=factor))
    assert [f(x, factor)[0] for factor in (2.0, 3.0, 4.5, 5, 6)] == [2, 3, 4.5, 5, 6]


def test_the_sign_of_zero_is_told_apart(lib, compiled):
    scale, x = wrap(lib.scale), torch.ones(1)
    for values in ([0.0, -0.0, 0.0], [1.5, 2.5, -0.0, 0.0, -0.0]):
        torch.compiler.reset()
        f = compiled(lambda x, factor: scale(x, factor=factor) * scale(x, factor=0.0).exp())
        assert [repr(f(x, each).item()) for each in values] == list(map(repr, values))


def test_numpy_attributes_are_never_frozen(lib, compiled):
    echo, array = wrap(lib.echo), np.array(1.5)
    f = compiled(lambda value: echo(value=value))
    for value in (np.float32(0.1), np.float32(-0.0), np.float32(0), np.int64(3), (np.True_, 2)):
        assert torch.equal(f(value), echo(value=value))
    g = compiled(lambda: echo(value=array))
    assert bytes(g()) == b"1.5"
    array[()] = 2.25
    assert bytes(g()) == b"2.25"
    h = compiled(lambda rate: echo(value=(np.float32(0.1), np.float32(rate))))
    assert [bytes(h(rate)) for rate in (1, 2, 3)] == [b"(0.1, %d.0)" % rate for rate in (1, 2, 3)]


def test_a_numpy_attribute_that_the_function_works_out(lib):
    scale, x = wrap(lib.scale), torch.ones(1)
    f = torch.compile(lambda x, rate: scale(x, factor=rate * 2), backend="eager")
    assert [f(x, np.float32(rate)) for rate in (1, 2)] == [2, 4]

    @torch.compile(backend="eager")
    def decayed(x, rate):
        rate[()] = rate / 2
        return scale(x, factor=rate)

    rate = np.array(8.0)
    assert [decayed(x, rate) for _ in range(3)] == [4, 2, 1]


def test_autocast(lib, compiled):
    x, weight, same = leaf(3, 3), torch.eye(3), wrap(lib.same)
    f = compiled(lambda x: same(x @ weight))
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            y, expected = f(x), (x @ weight).float()
        torch.testing.assert_close(y, expected)
        torch.testing.assert_close(*(torch.autograd.grad(each.sum(), x) for each in (y, expected)))


def test_namesakes_keep_their_own_code_and_are_freed(compiled):
    def times(factor):
        options = {"name": "times", "backward": lambda dy, x, y: factor * dy}
        return wrap(mxshim.register(lambda x: factor * x, **options))

    f, x = compiled(lambda g, x: g(x).sum()), leaf(1)
    wrappers = [times(factor) for factor in (2, 3, 4)]
    losses, first = [f(each, x) for each in wrappers], weakref.ref(wrappers[0].op._op)
    del wrappers
    gc.collect()
    assert [torch.autograd.grad(each, x)[0] for each in losses] == [2, 3, 4]
    del losses
    torch.compiler.reset()
    gc.collect()
    assert first() is None


def test_attributes_define_no_operators(lib):
    scale, before = wrap(lib.scale), dir(torch.ops.mxshim)
    assert make_fx(lambda x: scale(x, factor=17))(torch.ones(1))(torch.ones(1)) == 17
    assert dir(torch.ops.mxshim) == before


def test_random_calls_are_not_merged(lib, compiled):
    draw = wrap(lib.draw)

    def f(x):
        return x * (draw() == draw())

    assert not compiled(f)(leaf(3)).any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_forward_runs_once_in_a_step(compiled, dynamic):
    runs = []
    same = wrap(mxshim.register(lambda x: runs.append(1) or x, "counted", backward=lambda *a: a[0]))

    def loss(x):
        return (same(x) * same(x.detach())).sum() / same(x.detach()).shape[0]

    value = compiled(loss, dynamic=dynamic)(leaf(3))
    before = len(runs)
    value.backward()
    assert len(runs) == before <= 3


def test_mutation(lib, compiled):
    add_in_place, total, x = wrap(lib.add_in_place), torch.zeros(3), leaf(3)
    f = compiled(lambda total, x: add_in_place(total, x) + total)
    f(total, x)
    torch.testing.assert_close((f(total, x), total), (3 * x, 2 * x))


def test_states(lib, compiled):
    accumulate, x = wrap(lib.accumulate, start=1), leaf(3)
    f = compiled(lambda x: (accumulate(x) * accumulate(x.sin())).sum())
    first, second = f(x), f(2 * x)
    assert alive() == {"state": 4}
    expected = ((1 + x) * (1 + x.sin())).sum()
    torch.testing.assert_close(*(torch.autograd.grad(each, x) for each in (first, expected)))
    del first, second
    gc.collect()
    assert not alive()


def test_a_forward_only_operator_fails_only_when_its_gradient_is_needed(lib, compiled):
    add, x = wrap(lib.add), leaf(3)
    y = compiled(lambda x: add(x, x))(x)
    assert torch.equal(y, 2 * x)
    with pytest.raises(mxshim.OpError, match="forward-only"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore:The .grad attribute")
def test_a_module_runs_once_for_each_call(lib):
    module = OpModule(lib.accumulate)
    f = torch.compile(lambda x: module(x) - module(x), backend="aot_eager")
    assert f(torch.ones(2))[0] == -1 and f(torch.ones(2))[0] == -1 and module(torch.ones(2))[0] == 5
    by_torchscript = [lambda x: torch.jit.trace(module, x)] * HAS_TORCHSCRIPT
    for trace in (make_fx(module), torch.vmap(module), *by_torchscript):
        with pytest.raises(mxshim.OpError, match="cannot be traced"):
            trace(torch.ones(2))
    module.reset()


def test_other_tracers_record_the_call(lib):
    scale, x = wrap(lib.scale, factor=2), torch.ones(2, 3)
    scale(x)

    class Model(torch.nn.Module):
        def forward(self, x):
            return scale(x) + 1

    for traced in [
        make_fx(Model())(x),
        *([torch.jit.trace(Model(), x)] if HAS_TORCHSCRIPT else []),
        torch.fx.symbolic_trace(Model()),
        torch.export.export(Model(), (x,)).module(),
        torch.vmap(Model()),
    ]:
        assert traced(5 * x).eq(11).all()
    assert Model()(x.to("meta")).shape == (2, 3)


def test_a_call_from_a_frame_that_dynamo_has_given_up_on(lib):
    f, x = wrap(lib.scale, factor=2), torch.ones(3, requires_grad=True)

    @torch.compile(backend="aot_eager")
    def twice(y):
        for _ in range(2):
            torch._dynamo.graph_break()  # In a loop, this leaves the whole frame to Python.
            y = f(y, factor=3)
        return y

    assert twice(x.detach()).eq(9).all()
    assert torch.autograd.grad(twice(x).sum(), x)[0].eq(9).all()
