"""A checkpoint runs a forward twice. The gradient is right, or there is an error."""

import pytest

import mxshim

torch = pytest.importorskip("torch")
from test_torch import leaf  # noqa: E402
from test_torch_compile import fresh_compiler  # noqa: E402, F401
from torch.utils import checkpoint as checkpoints  # noqa: E402

from mxshim.torch import OpModule, wrap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def checkpointed(f, reentrant=False, **options):
    return lambda x: checkpoints.checkpoint(f, x, use_reentrant=reentrant, **options)


def selective():
    return checkpoints.create_selective_checkpoint_contexts([torch.ops.aten.mm.default])


EAGER = {
    "plain": checkpointed,
    "reentrant": lambda f: checkpointed(f, reentrant=True),
    "selective": lambda f: checkpointed(f, context_fn=selective),
}
COMPILED = {
    backend: lambda f, backend=backend: torch.compile(checkpointed(f), backend=backend)
    for backend in ("aot_eager", "inductor")
}
WAYS = [*EAGER, "aot_eager", pytest.param("inductor", marks=pytest.mark.slow)]


def gradient(f, x):
    x.grad = None
    f(x).sum().backward()
    return x.grad


@pytest.mark.parametrize("way", WAYS)
def test_an_operator_that_draws_nothing(lib, way):
    scale, accumulate, x = wrap(lib.scale, factor=3), wrap(lib.accumulate), leaf(5)

    def f(x):
        return scale(accumulate(x.sin())).square()

    for _ in range(2):
        torch.testing.assert_close(gradient((EAGER | COMPILED)[way](f), x), gradient(f, x))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("draws", [1, 624 * 1024])  # the second puts each index back where it was
def test_a_random_operator_is_refused(lib, way, draws):
    draw, x = wrap(lib.draw, inputs=1, size=draws), leaf(draws)
    f = (EAGER | COMPILED)[way](lambda x: (x * draw(x)).sin())
    for _ in range(2):
        with pytest.raises(mxshim.OpError, match=r"^draw draws random numbers, and a checkpoint"):
            gradient(f, x)
        assert not torch.equal(draw(x), draw(x))


@pytest.mark.parametrize("way", EAGER)
def test_seeding_inside_makes_it_repeatable(lib, way):
    draw, x = wrap(lib.draw), leaf(3)

    def noisy(x):
        return (x * (draw() % 7)).sin()

    def seeded(x):
        mxshim.seed(5)
        return noisy(x)

    assert torch.equal(gradient(EAGER[way](seeded), x), gradient(seeded, x))
    with pytest.raises(mxshim.OpError, match="draws random numbers"):
        gradient(lambda x: EAGER[way](seeded)(EAGER[way](noisy)(x)), x)


@pytest.mark.parametrize("way", EAGER)
def test_a_modules_state_never_advances_twice(lib, way):
    module, x = OpModule(lib.accumulate), leaf(3)
    with pytest.raises(mxshim.OpError, match="running this OpModule's forward again"):
        gradient(EAGER[way](lambda x: module(x).sin()), x)
    assert torch.equal(module(x.detach()), 2 * x)


@pytest.mark.parametrize("way", EAGER)
def test_a_backward_of_ones_own_may_draw(lib, way):
    draw = wrap(lib.draw)

    class Dithered(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, dy: dy + draw() % 2)

    assert set(gradient(EAGER[way](Dithered.apply), leaf(3)).tolist()) <= {1, 2}
