"""Packed functions, through real C code."""

import ctypes
import gc
import math
import random
import struct
import sys
import threading
import traceback
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from support import build_functions, compile_plain, misaligned, run_python

import mxshim
from mxshim import DataType, Device, packed
from mxshim.abi import ffi
from mxshim.packed import Function, Handle


@packed.extension_type(code=65)
class Vocabulary:
    pass


@pytest.fixture(scope="module")
def c(functions_path):
    return SimpleNamespace(**packed.load(functions_path))


def identity(value):
    return value


def random_values(rng, c):
    """Each kind of value, with what must come back in its place."""
    same = [
        None,
        rng.randrange(-(2**63), 2**64),
        rng.choice([-(2**63), 2**63 - 1, 2**63, 2**64 - 1]),
    ]
    same += [rng.gauss(0, 1e100), rng.choice([-0.0, math.inf, math.nan, 5e-324])]
    same += [
        "".join(rng.choices("aé☃𝄞\n", k=rng.randrange(9))),
        rng.randbytes(rng.randrange(9)) + b"\0",
    ]
    same += [DataType(rng.randrange(256), rng.randrange(256), rng.randrange(2**16)), b""]
    same += [Device(rng.randrange(20), rng.randrange(-1, 2**31)), Handle(rng.randrange(2**64))]
    same += [
        Vocabulary(),
        c.box(1),
        np.ones((2, 3), rng.choice("?bHiqefdFD"))[:, :: rng.choice([1, -2])],
    ]
    number = rng.randrange(100)
    changed = [(True, 1), (np.False_, 0), (np.int8(number), number), (np.uint64(2**63), 2**63)]
    changed += [(np.float16(number), float(number)), (np.float64(0.1), 0.1), (np.str_("s"), "s")]
    changed += [(np.int16, DataType("int16")), (np.dtype("f2"), DataType("float16"))]
    changed += [(ctypes.c_void_p(number), Handle(number)), (ffi.cast("int *", 8), Handle(8))]
    return [(value, value) for value in same] + changed


def test_every_kind_of_value_round_trips(c):
    rng, before = random.Random(0), mxshim.live_objects()
    routes = [c.echo, Function(identity), lambda value: c.apply(identity, value)]
    routes.append(lambda value: c.apply(lambda x: c.apply(c.echo, x), value))
    for _ in range(100):
        for value, expected in random_values(rng, c):
            for route in routes:
                result = route(value)
                if isinstance(value, Vocabulary | packed.Extension | np.ndarray):
                    assert result is value
                assert (type(result), repr(result)) == (type(expected), repr(expected))
        function = Function(lambda a, b: a - b)
        assert all(route(function) == function and route(max)(1, 2) == 2 for route in routes)
    del value, expected, result, function, routes, route
    assert mxshim.live_objects() == before


def test_c_sees_mxnets_codes_and_layout(c):
    values = [1, 2**63, 1.0, Handle(0), None, DataType("int8"), Device(), "", b"", Vocabulary()]
    assert [c.code_of(value) for value in values] == [0, 1, 2, 3, 4, 5, 6, 8, 9, 65]
    assert struct.pack("Q", c.bits_of(DataType("float32x4"))) == struct.pack("BBH4x", 2, 32, 4)
    assert struct.pack("Q", c.bits_of(Device("gpu:3"))) == struct.pack("ii", 2, 3)
    marker = Vocabulary()
    assert c.forge(10, 2, marker) is marker


def test_arrays_reach_c_without_a_copy(c):
    x = np.zeros((4, 6), np.float32)
    assert c.describe(x) == f"{x.ctypes.data} 1 2 32 0 4 6"
    assert (
        c.describe(x[::-1, 1::2].view(np.recarray)) == f"{x[3, 1:].ctypes.data} 1 2 32 0 4 3 -6 2"
    )
    assert c.describe(np.broadcast_to(x[0, 0, ...], 5)) == f"{x.ctypes.data} 1 2 32 1 5 0"


def test_an_array_of_cs_lives_as_long_as_any_view(c):
    before = c.count_destroyed()
    array = c.c_array(1)
    assert array.tolist() == [[1, 3, 5], [2, 4, 6]] and array.dtype == np.int32
    row = array[1]
    del array
    assert (row.tolist(), c.count_destroyed()) == ([2, 4, 6], before)
    del row
    with pytest.raises(TypeError, match=r"result of c_array is an array on Device\('gpu', 0\)"):
        c.c_array(2)
    assert c.count_destroyed() == before + 2


@pytest.mark.parametrize("make", [Vocabulary, lambda: np.ones(2), lambda: lambda: 0])
def test_what_c_keeps_lives_until_its_last_release(c, make):
    value = make()
    watch = weakref.ref(value)
    c.keep(value)
    del value
    gc.collect()
    assert watch() is not None and (callable(watch()) or c.get_kept() is watch())
    c.drop_on_thread()
    assert watch() is None


def test_c_calls_a_kept_closure_from_its_own_thread(c):
    c.keep(lambda main: threading.get_ident() != main)
    assert c.call_kept_on_thread(threading.get_ident()) == 1
    c.drop_on_thread()


ASKS_FOR_THE_GIL = """
#include "mxshim/packed.h"
extern "C" int PyGILState_Check();
static MXSHIM_PACKED(is_attached) {
  result->v_int64 = PyGILState_Check(), *result_code = MXSHIM_INT;
  return 0;
}
MXSHIM_EXPORT(MXSHIM_FUNCTION_NAMED("is_attached", is_attached))
"""


def test_a_function_holds_the_gil_only_on_request(tmp_path):
    (source := tmp_path / "gil.cc").write_text(ASKS_FOR_THE_GIL)
    path = compile_plain(tmp_path / "libgil.so", source, f"-I{mxshim.get_include()}")
    is_attached, outer = packed.load(path)["is_attached"], Function(lambda f: f())
    assert is_attached.release_gil and [is_attached(), outer(is_attached)] == [0, 0]
    is_attached.release_gil = outer.release_gil = False
    assert is_attached() == 1
    with pytest.raises(ZeroDivisionError):
        outer(lambda: 1 / 0)


def test_a_cycle_through_a_function_is_collected_unless_c_holds_it(c):
    class Model:
        def __init__(self):
            self.hook = Function(self.answer)

        def answer(self):
            return len(vars(self))

    model = Model()
    watch = weakref.ref(model)
    c.keep(model.hook)
    del model
    gc.collect()
    assert c.call_kept_on_thread() == 1
    c.drop_on_thread()
    Model()
    before = mxshim.live_objects()["function"]
    gc.collect()
    assert mxshim.live_objects()["function"] == before - 2 and watch() is None


def test_cs_values_and_closures_are_destroyed_exactly_once(c):
    before = c.count_destroyed()
    with c.box(5) as box:
        assert (c.unbox(box), box.type_name, box.code) == (5, "Box", 70)
        c.keep(box)
    box.close()
    with pytest.raises(ValueError, match="argument 0: this Box is closed"):
        c.unbox(box)
    assert (c.unbox(c.get_kept()), c.count_destroyed()) == (5, before)
    c.drop_on_thread()
    assert c.count_destroyed() == before + 1
    box = c.box(6)
    assert c.apply(lambda lent: (lent.close(), c.count_destroyed())[1], box) == before + 1
    total = c.adder(2)(3)
    assert (total, c.count_destroyed()) == (5, before + 3)


def test_a_value_that_c_only_lends_expires(c):
    kept, before = [], c.count_destroyed()
    assert c.lend_box(lambda box: (kept.append(box), c.unbox(box))[1]) == 7
    with pytest.raises(ValueError, match="lent for one call"):
        c.unbox(kept.pop())
    with pytest.raises(ValueError, match="only lent"):
        c.lend_box(identity)
    assert c.count_destroyed() == before + 2


def test_the_registry_serves_both_languages(c):
    packed.registry["double"] = lambda x: 2 * x
    c.set_global("plus_one", c.adder(1))
    assert (c.get_global("double")(4), packed.registry["plus_one"](4)) == (8, 5)
    assert c.get_global("absent") is None
    packed.registry.clear()


@pytest.mark.parametrize("kind", [ValueError, KeyboardInterrupt])
def test_an_exception_passes_through_c_as_itself(c, kind):
    def culprit():
        raise kind("mine")

    for call in (
        lambda: c.apply(c.apply, culprit),
        lambda: c.apply_then_clean_up(culprit, lambda: c.error_of(c.fail, "another")),
    ):
        with pytest.raises(kind, match="mine") as caught:
            call()
        assert traceback.extract_tb(caught.tb)[-1].name == "culprit"
    assert c.error_of(culprit).endswith(f"{kind.__name__}: mine\n")
    with pytest.raises(mxshim.OpError, match="no message"):  # and not the one that C recovered from
        c.fail()


MISTAKES = [
    (lambda c: c.fail("größe"), mxshim.OpError, "^fail failed: größe$"),
    (lambda c: c.throws(), mxshim.OpError, "throws failed: .*std::out_of_range: too far"),
    (lambda c: c.add(1, 2**64), ValueError, "argument 1 is out of range"),
    (lambda c: c.add(-(2**63) - 1), ValueError, "argument 0 is out of range"),
    (lambda c: c.add(1, "a\0"), ValueError, "argument 1 is a str with a NUL"),
    (lambda c: c.add("\ud800"), ValueError, "argument 0 is a str with a lone surrogate"),
    (lambda c: c.add(1, [2]), TypeError, "argument 1 has type list"),
    (lambda c: c.add(1, 2.0), TypeError, "add failed: argument 1 is a float, but must be an int"),
    (lambda c: c.add(1), TypeError, r"takes 2 argument\(s\), but got 1"),
    (lambda c: c.add(a=1), TypeError, "no keyword"),
    (lambda c: c.add(*range(2000)), TypeError, "up to 1024"),
    (lambda c: c.unbox(Vocabulary()), TypeError, "argument 0 is Vocabulary, but must be Box"),
    (lambda c: c.echo(np.ones(2, ">f4")), ValueError, "argument 0 is byte-swapped"),
    (lambda c: c.echo(misaligned(np.ones(2))), ValueError, "argument 0 is .* misaligned"),
    (lambda c: c.echo(np.array(["a"])), TypeError, "argument 0: no DLDataType"),
    (lambda c: c.echo(np.ma.array([1])), TypeError, "argument 0 is a masked array"),
    (lambda c: c.apply(dict), TypeError, "the result has type dict"),
    (lambda c: c.forge(99, 1), TypeError, "result of forge has type code 99"),
    (lambda c: c.forge(8, 0), ValueError, "result of forge is a str, but its pointer is null"),
    (lambda c: c.forge(10, 5), TypeError, "result of forge is an argument's position"),
    (lambda c: c.as_str(b"\xff"), ValueError, "result of as_str is a str that is not UTF-8"),
    (lambda c: c.apply_forged(identity, 14, 0), TypeError, "argument 0 has type code 14"),
    (lambda c: c.apply_forged(identity, 65, c.box(1)), TypeError, "Vocabulary, but is a Box"),
    (lambda c: c.apply_forged(identity, 65, 8), TypeError, "Vocabulary, but is not one"),
    (lambda c: Function(3), TypeError, "takes a callable"),
]


@pytest.mark.parametrize(("mistake", "kind", "message"), MISTAKES, ids=[m[2] for m in MISTAKES])
def test_mistakes_are_named(c, mistake, kind, message):
    with pytest.raises(kind, match=message):
        mistake(c)


def test_a_failed_conversion_releases_the_arguments_before_it(c):
    values = [np.ones(2), Vocabulary(), identity, Function(identity), c.box(1)]
    before = [*map(sys.getrefcount, values), mxshim.live_objects()]
    for call in (lambda: c.echo(*values, []), lambda: c.apply(lambda *a: 1 / 0, *values)):
        with pytest.raises((TypeError, ZeroDivisionError)):
            call()
    assert [*map(sys.getrefcount, values), mxshim.live_objects()] == before


@pytest.mark.parametrize(
    ("code", "cause"), [(0, "reserved"), (16, "reserved"), (64, "reserved"), (128, "reserved")]
)
def test_reserved_codes(code, cause):
    with pytest.raises(ValueError, match=cause):
        packed.extension_type(code=code)(type("New", (), {}))


def test_taken_codes(c, functions_path, tmp_path):
    assert [packed.extension_code(t) for t in (type("Sub", (Vocabulary,), {}), dict)] == [65, 0]
    with pytest.raises(ValueError, match="70, is taken by Box"):
        packed.extension_type(code=70)(type("New", (), {}))
    with pytest.raises(mxshim.LoadError, match="Box's code, 65, is taken by Vocabulary"):
        packed.load(build_functions(tmp_path, "-DBOX_CODE=65"))
    assert packed.load(functions_path)["unbox"](c.box(3)) == 3  # its own code, on a second load


def test_loading(functions_path, library_path):
    with pytest.raises(KeyError, match="no function 'ecko'; did you mean 'echo'"):
        packed.load(functions_path)["ecko"]
    with pytest.raises(mxshim.LoadError, match=r"neither uses MXSHIM_EXPORT.*mxshim\.load"):
        packed.load(library_path())


@pytest.mark.parametrize(
    ("kept", "late"),
    [("lambda: 1", "the Python interpreter has shut down"), ("c['box'](2, True)", "destroyed 2")],
)
def test_exit(functions_path, kept, late):
    code = f"""
        import ctypes
        from mxshim import packed
        c = packed.load(sys.argv[1])
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(c["box"](1, True)))
        c["keep"]({kept})
        c["use_kept_after_exit"]()
    """
    done = run_python(code, functions_path)
    assert (done.stdout.splitlines(), done.stderr) == (["destroyed 1", late], "")
