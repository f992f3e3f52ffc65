"""Packed calls beside tvm-ffi's. Each releases the GIL by default, and can be told to hold it."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import peers
import tvm_ffi
from report import measure
from timing import Bench

import mxshim
from mxshim import packed

ROWS = {
    "two ints": ("add_ints", "1, 2"),
    "Python to C to Python": ("apply", "{}closure, 1"),
    "a bare Python function as the callback": ("apply", "identity, 1"),
    "three NumPy arrays": ("count_axes", "x, x, x"),
}
# Each setting's title, and the prefixes of mxshim's and tvm-ffi's functions in it.
SETTINGS = {
    "both holding the GIL": ("held_", "tvm_"),
    "both releasing it": ("", "default_"),
    "only tvm-ffi holding it": ("", "tvm_"),
}


def identity(value):
    return value


def run(folder):
    source, path = Path(__file__).with_name("packed_functions.c"), folder / "libpacked.so"
    flags = ["-O3", "-shared", "-fPIC", "-I", mxshim.get_include()]
    subprocess.run(["cc", *flags, source, "-o", path], check=True)
    ours, tvm = packed.load(path), peers.tvm_module(folder)
    held = dict(packed.load(shutil.copy(path, folder / "libheld.so")))
    for function in held.values():
        function.release_gil = False
    bench = Bench(
        **ours,
        **{f"held_{name}": function for name, function in held.items()},
        **{f"default_{name}": tvm.get_function(name) for name in ours},
        **peers.holding_the_gil(tvm, *ours),
        identity=identity,
        closure=packed.Function(identity),
        held_closure=packed.Function(identity),
        default_closure=tvm_ffi.convert(identity),
        tvm_closure=tvm_ffi.convert(identity),
        x=np.ones((4, 4), np.float32),
    )
    for title, (name, arguments) in ROWS.items():
        for setting, prefixes in SETTINGS.items():
            row = {
                who: f"{prefix}{name}({arguments.format(prefix)})"
                for who, prefix in zip(("mxshim", "tvm-ffi"), prefixes, strict=True)
            }
            assert len({eval(statement, bench.names) for statement in row.values()}) == 1
            measure("Packed", f"{title}, {setting}", None, row, bench)
