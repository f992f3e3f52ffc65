"""The packed functions of the real libmxnet.so."""

import pytest
from support import run_python

import mxshim
from mxshim import packed
from mxshim.builder import sdk

pytestmark = pytest.mark.oracle


def libmxnet(cache, version):
    folder = cache.mkdir("libmxnet") / version
    return sdk.unpack_wheel(version, ("mxnet/lib",), folder) / "mxnet" / "libmxnet.so"


def test_mxnet_2(pytestconfig):
    code = """
        import ctypes, mxshim
        from mxshim import packed
        mx = packed.load(sys.argv[1])
        echo, text_of = mx["_echo"], mx["container._GetFFIString"]
        assert len(mx) == 249 and mx["_nop"]() is None
        for value in [None, -(2**63), 2**64 - 1, 0.1, "größe", packed.Handle(8)]:
            assert echo(value) == value, value
        for value in [np.ones(2), packed.Function(abs)]:
            assert echo(value) is value

        string = mx["_String"]("größe")
        again = echo(string)
        del string
        assert text_of(again) == "größe"
        assert mx["container._GetADTSize"](mx["_ADT"](again, again)) == 2
        array = mx["_npi.ones"](mx["_ADT"](mx["_Integer"](2)), "float32", "cpu(0)")
        assert array.code == 11 and echo(array) is array
        try:
            text_of(3)
        except mxshim.OpError as error:
            print(error)
        del again, array, value

        class Usage(ctypes.Structure):
            _fields_ = [("fields", ctypes.c_size_t * 10)]
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = Usage
        def growth(work):
            before = mallinfo().fields[7]
            result = work()
            return mallinfo().fields[7] - before
        kept = growth(lambda: [mx["_String"]("x" * 10_000) for _ in range(100)])
        dropped = growth(lambda: [bool(mx["_String"]("x" * 10_000)) for _ in range(100)])
        assert dropped < 100_000 < 900_000 < kept, (dropped, kept)
        assert mxshim.live_objects()["handle"] == 0
    """
    output = run_python(code, libmxnet(pytestconfig.cache, "2.0.0b1")).stdout
    assert output.startswith("container._GetFFIString failed: ") and "int" in output


def test_mxnet_1_is_refused(mxnet_python):
    (path,) = mxnet_python.parents[1].glob("lib/*/site-packages/mxnet/libmxnet.so")
    with pytest.raises(mxshim.LoadError, match=r"1\.x, whose type codes differ"):
        packed.load(path)
