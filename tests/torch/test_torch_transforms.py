"""torch.func's transforms, and FSDP2."""

import numpy as np
import pytest
from support import alive

import mxshim

torch = pytest.importorskip("torch")
from test_torch import leaf, squares_at  # noqa: E402
from test_torch_compile import fresh_compiler  # noqa: E402, F401
from torch.func import grad, jacrev, jvp, vjp, vmap  # noqa: E402

from mxshim.torch import OpModule, wrap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.")


@mxshim.register
class Cube(mxshim.StatefulOp):
    def forward(self, inputs, outputs):
        self.slope = 3 * inputs[0] ** 2
        return inputs[0] ** 3

    def backward(self, out_grads, inputs, outputs, in_grads):
        return out_grads[0] * self.slope


def summed(f):
    return lambda x: f(x).sin().sum()


def by_autograd(f, x):
    return torch.autograd.grad(f(x := x.clone().requires_grad_()).sum(), x)


TRANSFORMS = {
    "grad": lambda f, x: grad(summed(f))(x[0]),
    "vjp": lambda f, x: vjp(f, x[0])[1](x[1]),
    "jacrev": lambda f, x: jacrev(f)(x[0]),
    "vmap of grad": lambda f, x: vmap(grad(summed(f)), 1)(x.T),
    "vmap of vjp": lambda f, x: vmap(lambda row: vjp(f, row)[1](row))(x),
    "vmap of jacrev": lambda f, x: vmap(jacrev(f))(x),
    "grad of vmap": lambda f, x: grad(summed(vmap(f)))(x),
    "two vmaps of grad": lambda f, x: vmap(vmap(grad(summed(f))))(torch.stack([x, x + 1])),
    "autograd of functionalize": lambda f, x: by_autograd(torch.func.functionalize(f), x[0]),
    "autograd of vmap": lambda f, x: by_autograd(vmap(f), x),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_transforms_agree_with_pytorchs_own_operators(lib, transform):
    x, weight, rows = leaf(2, 3).detach(), leaf(3), torch.tensor([2, 0, 2])
    for ours, theirs in [
        (lambda x: wrap(lib.mul_div)(x, weight)[1], lambda x: x / weight),
        (lambda x: x * wrap(lib.scale, factor=2)(weight), lambda x: x * 2 * weight),
        (lambda x: wrap(squares_at)(x, rows), lambda x: x[rows] ** 2),
        (wrap(lib.accumulate, start=1), lambda x: x + 1),
        (wrap(Cube), lambda x: x**3),
    ]:
        torch.testing.assert_close(transform(ours, x), transform(theirs, x), atol=1e-4, rtol=1e-4)
    assert not alive()


def test_a_transformed_call_trains_when_it_is_differentiated():
    op = mxshim.register(lambda x, training: x * training, name="mode", backward=lambda *_: None)
    f, x = wrap(op), torch.ones(2, 1)
    assert not vmap(f)(x).any() and vjp(f, x)[0].all() and vjp(vmap(f), x)[0].all()


def test_what_cannot_be_transformed(lib):
    f, x = wrap(lib.scale, factor=2), torch.tensor(1.0)
    with pytest.raises(mxshim.OpError, match="scale has no double backward"):
        grad(grad(lambda x: f(x).sin()))(x)
    with pytest.raises(mxshim.OpError, match="no forward-mode derivative"):
        jvp(f, (x,), (x,))
    with pytest.raises(mxshim.OpError, match="cannot be traced or transformed"):
        grad(OpModule(lib.accumulate))(x)


def test_transforms_inside_compile(lib):
    x = leaf(2, 3).detach()
    for f in (wrap(lib.scale, factor=2), wrap(Cube)):
        per_sample = vmap(grad(summed(f)))
        found = torch.compile(per_sample, fullgraph=True, backend="aot_eager")(x)
        torch.testing.assert_close(found, per_sample(x))


def test_fsdp2_frees_and_gathers_the_weight_of_a_python_operator():
    from torch.distributed.fsdp import fully_shard
    from torch.testing._internal.distributed.fake_pg import FakeStore

    backward = lambda dy, x, w, y: (dy * w, dy * x)  # noqa: E731
    product, gathered = wrap(mxshim.register(lambda x, w: x * w, "product", backward=backward)), []

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.full((4096,), 2.0))

        def forward(self, x):
            gathered.append(self.weight)
            return product(x, self.weight)

    torch.distributed.init_process_group("fake", rank=0, world_size=1, store=FakeStore())
    try:
        mesh = torch.distributed.init_device_mesh("cpu", (1,))
        model = torch.nn.Sequential(*(fully_shard(Layer(), mesh=mesh) for _ in range(2)))
        fully_shard(model, mesh=mesh)
        for step in (1, 2):
            model(torch.ones(4096)).sum().backward()
            assert all(each.grad.to_local().eq(2 * step).all() for each in model.parameters())
        assert not any(each.untyped_storage().nbytes() for each in gathered)
    finally:
        torch.distributed.destroy_process_group()


@mxshim.register
def jitter(x):
    return x + np.random.rand()


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize("randomness", ["error", "same", "different"])
@pytest.mark.parametrize("language", ["Python", "C++"])
def test_vmap_draws_as_asked_or_refuses(lib, language, randomness, is_batched):
    draw = wrap(jitter) if language == "Python" else wrap(lib.draw, inputs=1, size=1)
    np.random.seed(0)
    f = vmap(lambda x: x + draw(x if is_batched else torch.zeros(1)), randomness=randomness)
    if is_batched != (randomness == "same"):
        assert len(f(torch.zeros(3, 1)).unique()) == (3 if is_batched else 1)
    else:
        with pytest.raises(mxshim.OpError, match="draws random numbers, and under vmap"):
            f(torch.zeros(3, 1))
