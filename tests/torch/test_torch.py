"""Tensors given straight to operators, and mxshim.torch.wrap in eager mode."""

import copy
import pickle
import re
import runpy

import numpy as np
import pytest
from support import ROOT, alive, build_cached, counters, run_python

import mxshim
from mxshim.dtype import SUPPORTED

torch = pytest.importorskip("torch")
from mxshim.torch import OpModule, wrap  # noqa: E402

HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")  # PyTorch 2.16 has none.
BASE = torch.arange(1.0, 25).reshape(4, 6)
FORMS = {
    "plain": torch.clone,
    "transposed": lambda x: x.T.contiguous().T,
    "strided": lambda x: x.repeat_interleave(2, 1)[:, ::2],
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.view(-1)])[1:].view(x.shape),
    "parameter": lambda x: torch.nn.Parameter(x.clone(), requires_grad=False),
    "subclass": lambda x: x.clone().as_subclass(Sub),
}


class Sub(torch.Tensor):
    pass


def weighted_backward(dy, x, rows, y):
    dx = np.zeros_like(x)
    np.add.at(dx, rows, dy * 2 * x[rows])
    return dx, None


@mxshim.register(infer_shape=lambda shapes: shapes[1], backward=weighted_backward)
def squares_at(x, rows):
    return x[rows] ** 2


def leaf(*shape):
    generator = torch.Generator().manual_seed(sum(shape))
    return (torch.rand(*shape, generator=generator) + 0.5).requires_grad_()


@pytest.fixture(params=["direct", "wrapped"])
def way(request):
    return wrap if request.param == "wrapped" else lambda op: op


@pytest.mark.parametrize(
    "form", [*FORMS.values(), lambda x: torch._neg_view(-x)], ids=[*FORMS, "neg"]
)
def test_inputs_in_any_form(lib, way, form):
    f, python_op = way(lib.mul_div), way(mxshim.register(lambda x: x + 1, name="plus_one"))
    for x in (BASE, form(BASE), form(BASE)):
        product, quotient = f(x, BASE)
        assert type(product) is torch.Tensor and product.is_contiguous()
        assert torch.equal(product, BASE * BASE) and quotient.eq(1).all()
        assert torch.equal(python_op(x), BASE + 1)


@pytest.mark.parametrize("dtype", SUPPORTED.split(", "))
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 1, 3), (300, 400)])
def test_every_dtype_and_shape(lib, dtype, shape):
    x = (torch.rand(shape) * 100).to(getattr(torch, dtype))
    for _ in range(2):
        torch.testing.assert_close(lib.same(x), x, rtol=0, atol=0)


@pytest.mark.parametrize("size", [16, 4_000_000])
def test_nothing_contiguous_is_copied(lib, way, size):
    x = torch.ones(size)
    for _ in range(2):
        facts = way(lib.probe)(x)
        assert (facts[0], facts[2]) == (x.data_ptr(), facts.data_ptr())
    x.resize_(2 * size)  # which a NumPy view would have forbidden


def test_outputs_start_as_zeros_and_are_aligned(library_path):
    lib = mxshim.load(library_path(), alignment=256)
    x = lib.same(BASE)
    for _ in range(3):
        lib.same(x)
        assert not (y := lib.nothing(x)).any() and y.data_ptr() % 256 == 0


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_writes_bump_the_version(lib, way, form):
    out, target = form(BASE), form(BASE)
    for step in (1, 2):
        versions = out._version, target._version
        assert lib.add(BASE, BASE.numpy(), out=out) is out
        assert torch.equal(way(lib.add_in_place)(target, BASE), step * BASE)
        assert torch.equal(out, 2 * BASE) and torch.equal(target, (step + 1) * BASE)
        assert out._version > versions[0] and target._version > versions[1]


@pytest.mark.parametrize("shift", [-8, -4, 0, 4, 8])
def test_out_may_overlap_an_input(lib, shift):
    for _ in range(2):
        memory = torch.arange(24.0)
        x, out = memory[8:16], memory[8 + shift : 16 + shift]
        expected = x.flip(0)
        assert lib.reverse(x, out=out) is out and torch.equal(out, expected)


def test_a_failed_call_bumps_the_version_of_what_it_zeroed(faulty):
    out = BASE.clone()
    for version in (1, 2):
        with pytest.raises(mxshim.OpError):
            faulty.stateless(BASE, out=out, at="forward", how="std")
        assert out._version == version and not out.any()


def test_a_tensor_that_requires_grad_is_never_silently_detached(lib):
    x = leaf(3)
    lib.same(x.detach()), lib.add(BASE, BASE, out=BASE.clone())
    for call in (
        lib.same,
        lib.same.vjp,
        lib.accumulate.create_state(x),
        lib.same.vjp(x.detach())[1],
    ):
        with pytest.raises(TypeError, match=r"0 requires grad, .* mxshim.torch.wrap"):
            call(x)
    with pytest.raises(TypeError, match="out= array 0 requires grad"):
        lib.add(BASE, BASE, out=BASE.clone().requires_grad_())
    with torch.no_grad():
        assert torch.equal(lib.same(x), x)


def test_vjp_and_states_on_tensors(lib):
    x = BASE.clone()
    y, pullback = lib.scale.vjp(x, factor=2)
    for gradient in (BASE, BASE.double(), BASE.numpy(), BASE.tolist()):
        assert torch.equal(pullback(gradient)[0], y)
    x += 1
    with pytest.raises(ValueError, match="changed in place"):
        pullback(BASE)
    with lib.accumulate.create_state(BASE) as state:
        assert [state(BASE)[0, 0] for _ in range(3)] == [1, 2, 3]
        assert torch.equal(state.vjp(BASE)[1](BASE)[0], 4 * BASE)


def test_a_pullback_follows_a_storage_that_moves(lib):
    x = torch.ones(1 << 23)  # so large that its first block goes back to the system
    _, pullback = lib.scale.vjp(x, factor=2)
    x.share_memory_()
    assert pullback(x)[0].eq(2).all()
    x[0] = 3
    with pytest.raises(ValueError, match="changed in place"):
        pullback(x)


def test_a_dtype_as_an_attribute_is_spelt_as_numpys(lib):
    assert lib.echo(value=torch.int32).tobytes() == b"int32"


def test_an_array_that_a_python_operator_keeps_stays_valid(way):
    kept = []
    op = way(mxshim.register(lambda x: kept.append(x) or x, name="keeps"))
    for _ in range(2):
        op(x := torch.full((100_000,), 7.0))
        x.data = torch.empty(1)
    assert all((each == 7).all() for each in kept)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BASE.bfloat16(), "has dtype bfloat16; operators take"),
        (lambda: BASE > 0, "has dtype bool"),
        (lambda: BASE.to_sparse(), "is not a dense tensor"),
    ],
)
def test_unusable_tensors_are_named(lib, way, make, message):
    with pytest.raises(TypeError, match=f"^same: input 0 {message}"):
        way(lib.same)(make())


def test_mistakes_are_named(lib, library_path):
    with pytest.raises(TypeError, match="input 0 is on meta"):
        lib.same(BASE.to("meta"))
    with pytest.raises(TypeError, match="has no memory that a kernel could use"):
        torch.vmap(lib.same)(BASE)
    with pytest.raises(ValueError, match="out= array 0, which is expanded from fewer"):
        lib.same(BASE, out=torch.ones(6).expand(4, 6))
    with pytest.raises(TypeError, match="cannot be written to"):
        lib.add_in_place(torch._neg_view(BASE), BASE)
    with pytest.raises(TypeError, match="input 1 must be a tensor, not float; attributes go by"):
        wrap(lib.scale)(BASE, 2.0)
    with pytest.raises(TypeError, match="takes no out="):
        wrap(lib.same)(BASE, out=BASE)
    with pytest.raises(TypeError, match="takes an operator"):
        wrap(lib)
    with pytest.raises(mxshim.OpError, match="gives sparse tensors"):
        wrap(mxshim.load(library_path("sparse")).compress)(BASE)


# Autograd


def test_gradients_equal_pytorchs(pytestconfig):
    ops = mxshim.load(build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc"))
    x, weight, scales = leaf(5, 7), leaf(7), leaf(10, 7).detach()
    for loss in (
        [
            lambda y: y.sum(),  # whose gradient has stride 0
            lambda y: (torch.cat([y, x], 1) * scales.view(5, 14)).sum(),  # a slice
            lambda y: (torch.cat([x.view(-1)[:1], y.view(-1)]) ** 2).sum(),  # a misaligned one
            lambda y: y.T.sgn().sum() + y.mean(),
            lambda y: y.sgn().sum(),  # which has no memory
        ]
        * 2
    ):
        ours = loss(wrap(ops.rms_norm, eps=0.1)(x, weight))
        theirs = loss(torch.nn.functional.rms_norm(x, (7,), weight, 0.1))
        found, expected = (torch.autograd.grad(each, (x, weight)) for each in (ours, theirs))
        torch.testing.assert_close(found, expected)


def test_integer_inputs_get_no_gradient():
    x, rows = leaf(5).detach().double().requires_grad_(), torch.tensor([4, 0, 4])
    assert torch.autograd.gradcheck(lambda x: wrap(squares_at)(x, rows), x)


def test_unused_outputs_get_zero_gradients(lib):
    a, b = leaf(4), leaf(2, 2).view(4)
    da, db = torch.autograd.grad(wrap(lib.mul_div)(a, b)[0].sum(), (a, b))
    torch.testing.assert_close((da, db), (b, a))
    both = mxshim.register(
        lambda x: (2 * x, x > 1),
        name="with_flags",
        num_outputs=2,
        infer_type=lambda dtypes: [dtypes[0], "int32"],
        backward=lambda dy, dflags, x, y, flags: 2 * dy + dflags,
    )
    y, flags = wrap(both)(a)
    assert not flags.requires_grad and torch.autograd.grad(y.sum(), a)[0].eq(2).all()


def test_a_forward_only_operator_fails_only_when_its_gradient_is_needed(lib):
    x = leaf(3)
    y = wrap(lib.add)(x, x)
    (y.detach() * x).sum().backward()
    with pytest.raises(mxshim.OpError, match="add is forward-only"):
        y.sum().backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.")
def test_higher_and_forward_derivatives_are_errors(lib):
    x, f = leaf(3), wrap(lib.scale, factor=2)
    (first,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
    assert first.eq(2).all()
    with pytest.raises(mxshim.OpError, match="scale has no double backward"):
        (first * x).sum().backward()
    with torch.autograd.forward_ad.dual_level():
        f(BASE)
        with pytest.raises(mxshim.OpError, match="no forward-mode derivative"):
            f(torch.autograd.forward_ad.make_dual(BASE, BASE))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:`torch.jit.")
def test_no_call_drops_a_tangent(lib):
    x, f, ones = leaf(3), wrap(lib.scale, factor=2), torch.ones(3)
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(torch.ones(3), ones)
        with pytest.raises(mxshim.OpError, match="scale has no forward-mode derivative"):
            torch.autograd.grad(f(x), x, dual)
        for call in (lambda: lib.add(ones, dual), lambda: lib.add(ones, ones, out=dual)):
            with pytest.raises(TypeError, match="has a forward-mode tangent"):
                call()
        assert lib.add(ones, ones).eq(2).all() and torch.autograd.grad(f(x), x, ones)[0].eq(2).all()
    with pytest.raises(mxshim.OpError, match="scale has no forward-mode derivative"):
        torch.func.jvp(torch.func.vjp(f, ones)[1], (ones,), (ones,))


def test_a_jagged_tensor_is_named(lib):
    jagged = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)], layout=torch.jagged)
    with pytest.raises(TypeError, match="input 0 is a nested tensor"):
        wrap(lib.scale, factor=2)(jagged)


def test_changes_after_the_forward_are_noticed(lib):
    x, buffer = leaf(3), torch.ones(3)
    y = x * buffer
    wrap(lib.add_in_place)(buffer, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
    y = wrap(lib.same)(x)
    y.sum().backward(retain_graph=True)
    x.data = torch.ones(1)
    with pytest.raises(
        ValueError, match=r"its backward needs .* but got \(float32\[3\], float32\[1\]"
    ):
        y.sum().backward()


def test_mutation_with_gradients(lib):
    f, x, total = wrap(lib.add_in_place), leaf(3), torch.zeros(3)
    first, _ = f(total, x), f(total, x)
    first.sum().backward()  # which still has its own copy of `total`
    assert torch.equal(total, 2 * x) and torch.equal(x.grad, x)
    with pytest.raises(ValueError, match="changes input 0 in place, which autograd cannot follow"):
        f(x, total)
    with torch.no_grad():
        f(x, total)


def test_a_state_lasts_from_forward_to_backward(lib):
    x, f = leaf(3), wrap(lib.accumulate, start=1)
    y = f(x)
    assert torch.equal(f(x.detach()), y) and alive() == {"state": 1}
    assert torch.autograd.grad(y.sum(), x)[0].eq(1).all()
    del y
    assert not alive()


def test_backward_frees_the_state_unless_the_graph_is_retained(lib):
    loss = wrap(lib.accumulate)(leaf(3)).sum()
    loss.backward(retain_graph=True)
    assert alive() == {"state": 1}
    loss.backward()
    assert not alive()
    with pytest.raises(RuntimeError, match="through the graph a second time"):
        loss.backward()


def test_nodes_errors_and_profiles_name_the_operator(lib):
    f, x = wrap(lib.scale, factor=2), leaf(3)
    y = f(x)
    assert y.grad_fn.name() == f.torch_op(x).grad_fn.name() == "scaleBackward"
    with pytest.raises(RuntimeError, match="output 0 of scale"):
        y.add_(1).sum().backward()
    with torch.autograd.profiler.profile() as profile:
        wrap(lib.same)(BASE), OpModule(lib.accumulate)(BASE), wrap(lib.add).torch_op(BASE, BASE)
        f(x).sum().backward()
    names = {event.name for event in profile.function_events}
    assert names >= {"mxshim::same", "mxshim::accumulate", "mxshim::add", "scaleBackward"}


@pytest.mark.parametrize("order", [1, -1])
def test_a_meta_tensor_among_real_ones_is_a_device_error(lib, order):
    for f in (wrap(lib.add), wrap(lib.add).torch_op, wrap(squares_at)):
        with pytest.raises(ValueError, match=r"input 0 is on \w+ and input 1 is on \w+; nothing"):
            f(*(BASE, BASE.to("meta"))[::order])


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
def test_autocast_gives_an_operator_float32(lib, half):
    x = leaf(3).detach().to(half).requires_grad_()
    copy = mxshim.register(lambda x: x, name="copy", backward=lambda dy, x, y: dy)
    for f in (wrap(lib.same), wrap(copy), OpModule(lib.same), OpModule(lib.accumulate)):
        with torch.autocast("cpu", half):
            y, untracked = f(x), wrap(lib.same)(x.detach())
        torch.testing.assert_close((y, untracked), (x.float(), x.float()))
        assert torch.autograd.grad(y.sum(), x)[0].dtype == half


def test_what_autocast_leaves_alone(lib):
    half, same = BASE.half(), wrap(lib.same)
    assert same(half).dtype == torch.float16
    with torch.autocast("cpu", torch.float16):
        assert [same(x).dtype for x in (BASE.double(), BASE.int())] == [torch.float64, torch.int32]
        opted_out = pickle.loads(pickle.dumps(wrap(lib.same, cast_inputs=None)))
        for f in (opted_out, OpModule(lib.same, cast_inputs=None)):
            assert f(half).dtype == torch.float16
        with pytest.raises(TypeError, match="input 0 has dtype bfloat16"):
            opted_out(BASE.bfloat16())
        assert wrap(lib.same, cast_inputs=torch.float64)(BASE).dtype == torch.float64

        def bump(inputs, outputs):
            inputs[0][...] += 1

        wrap(mxshim.register(bump, mutated_inputs=[0]))(half)
    assert torch.equal(half, BASE.half() + 1)
    with pytest.raises(TypeError, match="cast_inputs must be"):
        wrap(lib.same, cast_inputs="float32")


@pytest.mark.slow
def test_a_missing_private_name_is_an_import_error():
    code = """
        import torch
        del torch._C._current_graph_task_id
        try:
            import mxshim.torch
        except ImportError as error:
            print(error)
    """
    assert "needs torch._C._current_graph_task_id, which PyTorch 2." in run_python(code).stdout


def test_c_calls_libtorch_itself():
    from mxshim.arrays.torch import torch_adapter

    assert torch_adapter().wrote is not torch.autograd.graph.increment_version


@pytest.mark.slow
@pytest.mark.parametrize(
    "change", ["_LIBTORCH_SYMBOLS = ('absent',) * 7", "impl_of = lambda tensor: 8"]
)
def test_an_unexpected_libtorch_is_asked_through_python(library_path, change):
    code = f"""
        from mxshim.arrays import torch_private
        torch_private.{change}
        import torch, mxshim, mxshim.torch
        from mxshim.arrays.torch import torch_adapter
        assert torch_adapter().wrote is torch.autograd.graph.increment_version
        scale, x, y = mxshim.load(sys.argv[1]).scale, torch.ones(2, 1), torch.ones(2, 1)
        assert scale(torch._neg_view(x), factor=2, out=y).eq(-2).all() and y._version == 1
        f = mxshim.torch.wrap(scale, factor=3)
        assert torch.vmap(f)(x).eq(3).all() and f(x.requires_grad_()).requires_grad
    """
    run_python(code, library_path())


def test_private_names_are_in_one_file():
    for path in [*ROOT.glob("mxshim/torch/*.py"), ROOT / "mxshim/arrays/torch.py"]:
        assert not re.search(r"\b(_?torch|forward_ad|Tensor)(\.\w+)*\._[a-zA-Z]", path.read_text())


def test_attributes_redefinition_and_pickling(lib):
    f = wrap(lib.scale, factor=2)
    for _ in range(2):
        assert [f(BASE)[0, 0], f(BASE, factor=3)[0, 0], wrap(lib.scale, factor=4)(BASE)[0, 0]] == [
            2,
            3,
            4,
        ]
    assert torch.equal(pickle.loads(pickle.dumps(f))(BASE), copy.deepcopy(f)(BASE))
    assert wrap(lib.echo, value="hi")().tolist() == list(b"hi")
    g = wrap(mxshim.register(lambda x: x + 1, name="changing"))
    assert g(BASE)[0, 0] == 2
    mxshim.register(lambda x: x + 2, name="changing")
    assert g(BASE)[0, 0] == 2


# Modules


def test_a_module_owns_one_state(lib):
    before, module, x = counters(lib), OpModule(lib.accumulate, start=3), leaf(4)
    assert module.state is None and "accumulate" in repr(module)
    module(x.detach())
    y = module(x)
    torch.testing.assert_close(y, 3 + 2 * x)
    del module
    assert torch.autograd.grad(y.sum(), x)[0].eq(2).all()
    del y
    assert counters(lib).destroyed == before.destroyed + 1 and not alive()


def test_a_smaller_batch_never_resets_the_state(lib):
    strict, loose = OpModule(lib.accumulate), OpModule(lib.accumulate, any_shape=True)
    strict(torch.ones(4)), loose(torch.ones(4))
    with pytest.raises(ValueError, match="any_shape=True"):
        strict(torch.ones(3))
    assert strict(torch.ones(4)).eq(2).all() and loose(torch.ones(3)).eq(2).all()
    strict.reset()
    assert strict(torch.ones(3)).eq(1).all()


def test_a_module_is_copied_only_before_its_first_call(lib):
    model = torch.nn.Sequential(torch.nn.Identity(), OpModule(lib.accumulate, start=3))
    for each in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert each(BASE)[0, 0] == 4
    for duplicate in (copy.deepcopy, pickle.dumps):
        with pytest.raises(TypeError, match="live state of accumulate"):
            duplicate(model)
    with pytest.raises(TypeError, match="takes an operator"):
        OpModule(lib)


def test_a_module_of_a_stateless_operator(lib):
    mode = mxshim.register(lambda x, training: x + training, name="add_mode")
    model = torch.nn.Sequential(OpModule(lib.scale, factor=2), OpModule(mode))
    assert not model.state_dict() and model[0].state is None
    assert model(BASE)[0, 0] == 3 and model.eval()(BASE)[0, 0] == 2
    assert copy.deepcopy(model)(BASE)[0, 0] == pickle.loads(pickle.dumps(model[0]))(BASE)[0, 0] == 2


def test_data_loader_workers(lib):
    f = wrap(lib.scale, factor=2)
    loader = torch.utils.data.DataLoader(
        BASE, None, num_workers=1, collate_fn=f, multiprocessing_context="spawn"
    )
    assert torch.equal(torch.stack(list(loader)), 2 * BASE)


def test_the_stored_form(lib):
    """Saved models hold these names, so they must never change."""
    function, arguments = wrap(lib.scale, factor=2).__reduce__()
    assert (function.keywords, arguments) == ({"attrs": {"factor": "2"}}, (lib.scale,))
    assert b"cmxshim.torch\nwrap\n" in pickle.dumps(function, 2)
    module = OpModule(lib.accumulate, start=3)
    assert b"cmxshim.torch\nOpModule\n" in pickle.dumps(module, 2)
    own = {k: v for k, v in module.__getstate__().items() if k not in vars(torch.nn.Module())}
    assert own == {
        "op": lib.accumulate,
        "any_shape": False,
        "any_order": False,
        "persistent": True,
        "cast_inputs": torch.float32,
        "attrs": {"start": "3"},
        "_eager": None,
    }


@pytest.mark.filterwarnings("ignore:Module globals is missing")  # as `runpy` leaves them
def test_the_training_example_learns(pytestconfig):
    train = runpy.run_path(ROOT / "examples" / "train_torch.py")["train"]
    losses = train(mxshim.load(build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc")))
    assert losses[-1] < losses[0] / 10
