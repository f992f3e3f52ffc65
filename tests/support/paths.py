"""A function for each path through the C code, which checks its result and keeps nothing."""

import gc
import importlib.util
import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
from support import misaligned

import mxshim
from mxshim import packed, packet

# X is this large because NumPy recycles small buffers without asking the allocator.
X = np.full((20, 20), 2, np.float32)
OUT, UNFIT_X, UNFIT_OUT, LARGE = X.copy(), misaligned(X), misaligned(X), np.ones(2**20, "f4")
FAIL = {"at": "forward", "how": "std", "say": "more than fits inside a std::string"}


@packed.extension_type(code=66)
class Token:
    pass


TOKEN = Token()


class Mistake(Exception):
    pass


def mistake(*arguments):
    raise Mistake


class Doubler(mxshim.StatefulOp):
    instances = 0

    def __init__(self, fail: bool = False):
        self.fail = fail
        Doubler.instances += 1

    def forward(self, inputs, outputs):
        return mistake() if self.fail else np.multiply(inputs[0], 2, out=outputs[0])

    def backward(self, out_grads, inputs, outputs, in_grads):
        in_grads[0][...] = 2 * out_grads[0]

    def destroy(self):
        Doubler.instances -= 1


def empty_caches():
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    gc.collect()  # which also empties Python's lists of free objects


def gives(expected, *results):
    for result in results:
        # NumPy 1's `==` hides a MemoryError.
        same = np.equal(result, expected) if type(result) is np.ndarray else result == expected
        assert same.all()


def equal(expected, result):
    assert result == expected


def raises(kind, call, *arguments, **keywords):
    try:
        call(*arguments, **keywords)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")


def cold(op):
    """Drop the operator's cached plans, and return it."""
    op._op = type(op._op)(op._op.registration, op._op.origin)
    return op


def gradient(op, x, **attrs):
    result, pullback = op.vjp(x, **attrs)
    return pullback(result)[0]


def used_once(op, x, **attrs):
    with op.create_state(x, **attrs) as state:
        return state(x)


def on_new_thread(function, *arguments):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(function, *arguments).result()


def calls(libraries):
    lib, faulty = mxshim.load(libraries["sound"]), mxshim.load(libraries["faulty"])
    wide = mxshim.load(libraries["sound"], alignment=4096)
    return [lib, faulty, wide], {
        "hit": lambda: gives(4, lib.add(X, X)),
        "hits in turn": lambda: gives(4, lib.scale(X, factor=2), lib.scale(X[:1], factor=2.0)),
        "miss": lambda: gives(2, cold(lib.same)(X, text="more than fits inside a std::string")),
        "no signature": lambda: gives(4, lib.add([2], [2])),
        "two outputs": lambda: gives(2, *lib.same(X, outputs=2)),
        "aligned": lambda: gives(2, *wide.same(X, outputs=2)),
        "large": lambda: gives(2, lib.add(LARGE, LARGE)),
        "out": lambda: gives(4, lib.add(X, X, out=OUT)),
        "staged": lambda: gives(4, lib.add(UNFIT_X, X, out=UNFIT_OUT)),
        "staged and refused": lambda: raises(
            ValueError, lib.add, X, X, out=np.broadcast_to(X, X.shape)
        ),
        "mutation": lambda: gives(2, cold(lib.add_in_place)(UNFIT_X, 0 * X)),
        "workspace": lambda: gives(2, lib.reverse(X)),
        "gradient": lambda: gives(18, gradient(cold(lib.scale), X, factor=3)),
        "failure": lambda: raises(mxshim.OpError, faulty.stateless, X, **FAIL),
        "failure with out": lambda: raises(mxshim.OpError, faulty.stateless, X, out=OUT, **FAIL),
        "staged failure": lambda: raises(mxshim.OpError, faulty.stateless, UNFIT_X, **FAIL),
        "failed miss": lambda: raises(TypeError, lib.add, X),
        "seed": lambda: on_new_thread(mxshim.seed, 1),
    }


def states(libraries):
    lib, faulty = mxshim.load(libraries["sound"]), mxshim.load(libraries["faulty"])
    live, closed = lib.accumulate.create_state(X), lib.accumulate.create_state(X)
    closed.close()
    return [lib, faulty, live, closed], {
        "plain call": lambda: gives(2, lib.accumulate(X)),
        "closing": lambda: gives(3, used_once(lib.accumulate, X, start=1)),
        "dropping": lambda: gives(2, lib.accumulate.create_state(X)(X)),
        "live": lambda: gives(0, live(0 * X), live(0 * X, out=UNFIT_OUT)),
        "closed": lambda: raises(ValueError, closed, X, out=OUT),
        "gradient": lambda: gives(2, gradient(lib.accumulate, X)),
        "failure": lambda: raises(mxshim.OpError, used_once, faulty.stateful, X, **FAIL),
        "no state": lambda: raises(mxshim.OpError, faulty.stateful.create_state, X, no_state=1),
    }


def python_operators(libraries):
    stateful = mxshim.register(Doubler)
    function = mxshim.register(lambda x, by=1: by * x, name="times")
    return [stateful, function, Doubler, Mistake], {
        "function": lambda: gives(6, function(X, by=3)),
        "miss": lambda: gives(4, cold(stateful)(X)),
        "state": lambda: gives(4, used_once(stateful, X, fail=False)),
        "gradient": lambda: gives(8, gradient(stateful, X)),
        "exception": lambda: raises(Mistake, stateful, X, fail=True),
    }


def csr_paths(ops):
    from scipy.sparse import csr_array

    narrow, roomy, broken = csr_array(X), csr_array(X), csr_array(X)
    roomy.indices, roomy.indptr = roomy.indices.astype("i8"), roomy.indptr.astype("i8")
    roomy.indptr[-1] -= 1
    broken.indices[-1] = -1
    return [narrow, roomy, broken], {
        "CSR": lambda: gives(4, ops.sparse_scale(narrow).data),
        "spare room": lambda: gives(4, ops.sparse_scale(roomy).data),
        "shrunk output": lambda: equal(20, len(ops.compress(np.diag(X[0])).data)),
        "bad input": lambda: raises(ValueError, ops.sparse_scale, broken),
        "bad indptr": lambda: raises(mxshim.OpError, ops.careless, X, end=2),
    }


def sparse(libraries):
    ops, rows = mxshim.load(libraries["sparse"]), mxshim.RowSparse.from_dense(X)
    unordered = mxshim.RowSparse(X, rows.indices[::-1].astype("i2"), X.shape)
    mutated = mxshim.RowSparse.from_dense(X)
    roots, named = csr_paths(ops) if importlib.util.find_spec("scipy") else ([], {})
    return [ops, rows, unordered, mutated, *roots], {
        **named,
        "unordered": lambda: gives(4, ops.sparse_scale(unordered).data),
        "mutation": lambda: equal((), ops.shift_in_place(mutated)),
        "bad mutation": lambda: raises(ValueError, ops.shift_in_place, mutated, by=99),
        "never allocated": lambda: equal(0, ops.careless(X, storage=1, forget=1).data.size),
        "bad output": lambda: raises(mxshim.OpError, ops.careless, X, storage=1, index=-1),
        "hit": lambda: gives(4, ops.sparse_scale(rows).data),
        "miss": lambda: gives(4, cold(ops.sparse_scale)(rows).data),
        "state": lambda: gives(2, used_once(ops.sparse_count, rows).data),
        "gradient": lambda: gives(8, gradient(ops.sparse_scale, rows).data),
        "refused request": lambda: raises(mxshim.OpError, ops.careless, X, storage=1, output=1),
        "failure": lambda: raises(mxshim.OpError, ops.sparse_scale, rows, factor="no number"),
    }


def tensors(libraries):
    import torch

    lib, faulty = mxshim.load(libraries["sound"]), mxshim.load(libraries["faulty"])
    x, tracked = torch.tensor(X), torch.tensor(X, requires_grad=True)
    closed = lib.accumulate.create_state(x)
    closed.close()
    out = x.clone()
    return [lib, faulty, x, tracked, closed, out], {
        "out": lambda: gives(4, lib.add(x, x, out=out)),
        "failure with out": lambda: raises(mxshim.OpError, faulty.stateless, x, out=out, **FAIL),
        "hit": lambda: gives(4, lib.add(x, x)),
        "miss": lambda: gives(2, cold(lib.same)(x)),
        "two outputs": lambda: gives(2, *lib.same(x, outputs=2)),
        "state": lambda: gives(2, used_once(lib.accumulate, x)),
        "closed": lambda: raises(ValueError, closed, x),
        "strided": lambda: gives(4, lib.add(x.T, x)),
        "tracked": lambda: raises(TypeError, lib.add, tracked, x),
        "failure": lambda: raises(mxshim.OpError, faulty.stateless, x, **FAIL),
    }


def packed_calls(libraries):
    c = SimpleNamespace(**packed.load(libraries["functions"]))
    first, box = packed.Function(lambda value, *others: value), c.box(1)
    return [c, first, box, mistake], {
        "numbers": lambda: equal(3 << 40, c.add(1 << 40, 2 << 40)),  # too big for a free list
        "text": lambda: equal("größe" * 2, c.apply(first, "größe" + first("größe"), b"bytes")),
        "arrays": lambda: gives(2, c.apply(first, X, X.T)),
        "closure": lambda: equal(2.5, c.apply(lambda value: value, 2.5)),
        "returned closure": lambda: equal(7, c.echo(lambda: 7)()),
        "new function": lambda: equal(7, packed.Function(abs)(-7)),
        "function of C's": lambda: equal(5, c.adder(2)(3)),
        "array of C's": lambda: equal(21, c.c_array(1).sum()),
        "extension": lambda: equal(TOKEN, c.apply(first, TOKEN, box)),
        "extension of C's": lambda: equal(5, c.unbox(c.box(5))),
        "loan": lambda: equal(7, c.lend_box(lambda lent: c.unbox(lent))),
        "exception": lambda: raises(Mistake, c.apply, mistake, X, TOKEN),
        "failure": lambda: raises(mxshim.OpError, c.fail, "why"),
        "throw": lambda: raises(mxshim.OpError, c.throws),
        "wrong argument": lambda: raises(TypeError, c.echo, X, TOKEN, mistake, box, []),
    }


def kernels(libraries):
    def both(x, y, k):
        return x * (k + 1) + y, (x * 0).sum() + 8

    kernel = packet.kernel(both, threads=2)
    return [kernel], {
        "hit": lambda: gives(8, *kernel(X, X, 2)),
        "hits in turn": lambda: gives(8, *kernel(X, X, k=2), *kernel(X, y=X, k=2)),
        "miss": lambda: gives(8, *packet.kernel(both)(X, X, 2)),
        "out": lambda: gives(8, *kernel(X, X, 2, out=OUT)),
        "iterator": lambda: gives(8, *kernel(UNFIT_X, X[0], 2, out=UNFIT_OUT)),
        "threads": lambda: gives(8, *kernel(LARGE, LARGE, 6)),
        "iterator on threads": lambda: gives(8, *kernel(LARGE[::2], LARGE[::2], 6)),
        "refused": lambda: raises(ValueError, kernel, X, X, 2, out=(OUT, OUT)),
    }


# A group takes the test libraries' files. It returns the objects to watch, and its paths by name.
GROUPS = {
    group.__name__: group
    for group in (calls, states, python_operators, sparse, tensors, packed_calls, kernels)
}
