"""Our declarations against MXNet's own headers, with the compiler as judge."""

import subprocess

import pytest
from support import OPS

import mxshim
from mxshim.abi import ffi
from mxshim.builder import sdk
from mxshim.builder.versions import ABIS

NOT_IN_7 = ("_opCallDestroyOpState", "_msgSize", "_msgGet")


def compiles(source, *flags):
    command = ["c++", "-fsyntax-only", "-w", f"-I{mxshim.get_include()}", *flags, "-"]
    return subprocess.run(command, input=source, capture_output=True, text=True)


@pytest.mark.parametrize("abi", [7, 11])
def test_every_entry_point_has_mxnets_signature(abi):
    include = f"-I{sdk.fetch(ABIS[abi]).header.parent}"

    def check(pairs):
        lines = [
            f'static_assert(alike<{ours}, decltype(&{theirs})>, "");' for ours, theirs in pairs
        ]
        source = "\n".join(['#include "signatures.h"', *lines])
        return compiles(source, "-xc++", "-std=c++17", include, f"-I{OPS}")

    types = {
        name: f"decltype(MXShimEntries::{name})" for name, _ in ffi.typeof("MXShimEntries").fields
    }
    if abi == 7:
        types["_opCallCreateOpState"] = "MXShimCreateStateV7"
    done = check((ours, name) for name, ours in types.items() if abi > 7 or name not in NOT_IN_7)
    assert done.returncode == 0, done.stderr
    assert "static assertion failed" in check([("MXShimCompute", "_opCallFStatefulCompute")]).stderr


def test_values_have_mxnets_layout():
    folder = sdk.unpack_wheel(
        "2.0.0b1", ("mxnet/include/",), sdk.cache_directory() / "include-2.0.0b1"
    )
    lines = ["#include <stddef.h>", "#include <mxnet/runtime/c_runtime_api.h>"]
    lines.append("#include <mxshim/packed.h>")  # which must give way to the definitions above
    for name in ("MXNetValue", "DLDataType", "MXNetByteArray", "DLTensor"):
        facts = [f"sizeof({name}) == {ffi.sizeof(name)}", f"alignof({name}) == {ffi.alignof(name)}"]
        for member, field in ffi.typeof(name).fields:
            member = {"device": "ctx"}.get(member, member)
            facts.append(f"offsetof({name}, {member}) == {field.offset}")
            facts.append(f"sizeof({name}::{member}) == {ffi.sizeof(field.type)}")
        lines += [f'static_assert({fact}, "");' for fact in facts]
    theirs = "kDLInt kDLUInt kDLFloat kHandle kNull kMXNetType kMXNetContext kObjectHandle kStr"
    ours = "INT UINT FLOAT HANDLE NULL DTYPE DEVICE OBJECT STR BYTES ARGUMENT NDARRAY END_EXTENSION"
    pairs = zip(ours.split(), f"{theirs} kBytes kPyArg kNDArrayHandle kExtEnd".split(), strict=True)
    lines += [f'static_assert(MXSHIM_{a} == int({b}), "");' for a, b in pairs]
    done = compiles("\n".join(lines), "-xc++", f"-I{folder}/mxnet/include")
    assert done.returncode == 0, done.stderr
    assert len(ffi.typeof("MXNetValue").fields) == 6


def test_the_public_headers_are_plain_c():
    done = compiles(
        "#include <mxshim/host.h>\n#include <mxshim/op_abi.h>\n#include <mxshim/packed.h>\n",
        "-xc",
        "-std=c99",
        "-pedantic-errors",
    )
    assert done.returncode == 0, done.stderr
