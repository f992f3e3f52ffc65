"""Saved programs, and where they find their operators."""

import gc
import io
import json
import runpy
import shutil

import pytest
from support import ROOT, build_cached, run_python

import mxshim

torch = pytest.importorskip("torch")
from test_torch import HAS_TORCHSCRIPT, leaf  # noqa: E402

from mxshim.torch import OpModule, wrap  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.")

PYTHON_OPS = """
import numpy as np, mxshim

@mxshim.register(backward=lambda dy, x, y, slope: np.where(x > 0, dy, slope * dy))
def leaky(x, slope: float = 0.01):
    return np.where(x > 0, x, slope * x)
"""
SERVE = """
    import torch, mxshim.torch
    os.chdir(sys.argv[1])
    sys.path.append(".")
    programs = [torch.export.load("model.pt2").module()]
    programs += [torch.jit.load("model.jit")] if hasattr(torch.jit, "trace") else []
    x, expected = torch.load("sample.pt")

    def refusals():
        for program in programs:
            try:
                program(x)
            except (mxshim.LoadError, RuntimeError) as error:
                yield str(error)

    def all_say(text):
        assert [text in each for each in refusals()] == [True] * len(programs), list(refusals())

    all_say("rms_norm of libops.so (SHA-256")
    mxshim.load("libother.so")
    all_say("libother.so has an operator of that name, but is another file")
    mxshim.load("librenamed.so", alignment=64, thread_safe=True)
    all_say("the Python operator leaky, which is not registered")
    import shipped_ops
    assert torch.load("norm.pickle", weights_only=False)(torch.ones(2), torch.ones(2)).gt(0.9).all()
    for program in programs:
        assert torch.equal(program(x), expected) and torch.equal(program(x), expected)
        program(x).sum().backward()
        assert all(each.grad.any() for each in program.parameters())
"""


@pytest.mark.slow
def test_train_export_move_and_serve(pytestconfig, tmp_path, monkeypatch):
    (folder := tmp_path / "trained").mkdir()
    (folder / "shipped_ops.py").write_text(PYTHON_OPS)
    monkeypatch.syspath_prepend(folder)
    from shipped_ops import leaky

    path = shutil.copy(
        build_cached(pytestconfig.cache, ROOT / "examples/ops.cc"), folder / "libops.so"
    )
    (folder / "libother.so").write_bytes(path.read_bytes() + b"\0")
    norm = runpy.run_path(ROOT / "examples/train_torch.py", None, "example")["RmsNorm"]
    torch.manual_seed(0)
    model = torch.nn.Sequential(
        torch.nn.Linear(2, 16),
        norm(mxshim.load(path).rms_norm, 16),
        torch.nn.Linear(16, 16),
        OpModule(leaky, slope=0.2),
        torch.nn.Linear(16, 1),
    )
    model[-1].requires_grad_(False)
    points, optimizer, losses = torch.randn(64, 2), torch.optim.Adam(model.parameters(), 0.03), []
    for _ in range(60):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16):
            losses.append(torch.nn.functional.mse_loss(model(points), points[:, :1].sin()))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 10

    model.requires_grad_().zero_grad()
    program = torch.export.export(model, (points,), dynamic_shapes=({0: torch.export.Dim("n")},))
    torch.export.save(program, folder / "model.pt2")
    if HAS_TORCHSCRIPT:
        torch.jit.trace(model, points).save(folder / "model.jit")
    torch.save((x := torch.randn(7, 2), model(x).detach()), folder / "sample.pt")
    torch.save(model[1].function, folder / "norm.pickle")
    path.rename(folder / "librenamed.so")
    run_python(SERVE, folder.rename(tmp_path / "served"))


def reloaded(model, *inputs, **options):
    torch.export.save(torch.export.export(model, inputs, **options), file := io.BytesIO())
    return torch.export.load(io.BytesIO(file.getvalue())).module()


class Calls(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


@pytest.mark.parametrize("text", ["a\"b'\\n\n", "é\udcff", ""])
def test_any_attribute_travels(lib, text):
    echo, x = wrap(lib.echo, value=text), torch.ones(1)
    model = Calls(lambda x: echo() * x)
    assert torch.equal(reloaded(model, x)(x), model(x))
    if HAS_TORCHSCRIPT:
        torch.jit.save(torch.jit.trace(model, x), file := io.BytesIO())
        assert torch.equal(torch.jit.load(io.BytesIO(file.getvalue()))(x), model(x))


def test_states_mutation_and_a_later_autocast(lib):
    accumulate, add_in_place, x = wrap(lib.accumulate, start=1), wrap(lib.add_in_place), leaf(3, 3)
    model = Calls(lambda total, x: add_in_place(total, accumulate(x @ x)))
    program = reloaded(model, torch.zeros(3, 3), x)
    for enabled in (False, True):
        with torch.autocast("cpu", enabled=enabled):
            totals = [torch.ones(3, 3), torch.ones(3, 3)]
            results = [program(totals[0], x), model(totals[1], x)]
        torch.testing.assert_close(*totals)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in results))


def test_a_program_trains_only_when_its_own_call_is_recorded():
    mode = mxshim.register(lambda x, training: x * training, name="mode", backward=abs)
    program = reloaded(Calls(wrap(mode)), x := leaf(2))
    assert program(x).all() and not program(x.detach()).any()


def test_a_program_keeps_its_python_operator():
    x, ops = torch.ones(1), [mxshim.register(lambda x, k=k: k * x, name="twin") for k in (2, 3)]
    programs = [reloaded(OpModule(op), x, strict=True) for op in ops]
    del ops
    torch.compiler.reset()
    gc.collect()
    assert [each(x) for each in programs] == [2, 3]
    # Another process has only the name to go by.
    texts = [next(n.args[1] for n in p.graph.nodes if len(n.args) == 5) for p in programs]
    older, newer = (json.dumps({**json.loads(each), "key": "elsewhere"}) for each in texts)
    assert torch.ops.mxshim.forward([x], newer, "{}", [], 0, device="cpu")[0] == 3
    with pytest.raises(mxshim.LoadError, match="twin, another one had taken"):
        torch.ops.mxshim.forward([x], older, "{}", [], 0, device="cpu")


def test_the_stored_form_is_frozen(lib):
    """Saved programs hold these names, arguments and fields."""
    op = json.dumps({"name": "scale", "digest": lib._origin.digest, "key": "elsewhere"})
    arguments = {"op": op, "attrs": '{"factor": "2"}', "sizes": [0, 1, 3], "call": 1}
    for overload in ("default", "stateful", "keeping"):
        forward = getattr(torch.ops.mxshim.forward, overload)
        assert forward(tensors=[torch.ones(3)], device="cpu", **arguments)[0].eq(2).all()


def test_a_size_in_an_attribute_becomes_static(lib):
    scale, x = wrap(lib.scale), torch.ones(3)
    model = Calls(lambda x: scale(x, factor=2 * x.shape[0]) + scale(x, factor=3 / x.shape[0]))
    program = reloaded(model, x, dynamic_shapes=(({0: torch.export.Dim.AUTO},),))
    assert program(x).tolist() == [7, 7, 7]
    with pytest.raises((AssertionError, RuntimeError), match="3"):
        program(torch.ones(5))


def test_a_saved_program_merges_no_draws(lib):
    draw, x = wrap(lib.draw, inputs=1, size=3), torch.ones(3)
    model = Calls(lambda x: draw(x) - draw(x)).eval()
    programs = [reloaded(model, x)]
    if HAS_TORCHSCRIPT:
        programs += [
            traced := torch.jit.trace(model, x, check_trace=False),
            torch.jit.freeze(traced),
        ]
    for program in programs:
        assert all(program(x).any() for _ in range(4))


def test_a_module_refuses_changes_that_it_would_ignore(lib):
    module = OpModule(lib.scale, factor=2)
    with pytest.raises(TypeError):
        module.attrs["factor"] = "5"
    with pytest.raises(AttributeError, match="cast_inputs cannot be changed"):
        module.cast_inputs = None
