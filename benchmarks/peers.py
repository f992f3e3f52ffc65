"""Building the contestants' libraries, and setting up a bench for each."""

import ctypes
import subprocess
import sys
from pathlib import Path

import tvm_ffi
from timing import Bench, RemoteBench

import mxshim
from mxshim.host import sdk
from mxshim.host.versions import ABIS

HERE = Path(__file__).parent


def mxnet_python():
    folder = sdk.cache_directory() / "benchmark-mxnet-1.9.1"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        print(f"installing MXNet 1.9.1 into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = ["mxnet==1.9.1", "numpy==1.23.5"]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def tvm_functions(folder):
    config = [sys.executable, "-m", "tvm_ffi.config", "--cxxflags", "--ldflags", "--libs"]
    flags = subprocess.check_output(config, text=True).split()
    path = folder / "libtvm_ops.so"
    command = ["c++", "-O3", "-shared", "-fPIC", HERE / "tvm_ops.cc", "-o", path, *flags]
    subprocess.run(command, check=True)
    module = tvm_ffi.load_module(str(path))
    functions = {f"tvm_{name}": module[name] for name in ("add", "add_new", "axpby")}
    for function in functions.values():
        function.release_gil = False  # its fastest setting; mxshim always releases the GIL
    return {**functions, "tvm_add_by_default": module.get_function("add")}


def built_elsewhere(folder):
    """The library as its author would have built it, without `mxshim.build`."""
    files = sdk.fetch(ABIS[11])
    sources, path = [HERE / "mxnet_ops.cc", files.source], folder / "libplain.so"
    include = f"-I{files.header.parents[1]}"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", include, *sources, "-o", path], check=True)
    return mxshim.load(path)


def benches(folder):
    """Return this interpreter's bench, and MXNet's."""
    path = mxshim.build([HERE / "mxnet_ops.cc"], folder / "libops.so")
    lib = mxshim.load(path)
    bare_loop = ctypes.CDLL(str(path)).bare_loop
    bare_loop.argtypes = [ctypes.c_long, ctypes.c_int, *[ctypes.c_void_p] * 3, ctypes.c_int64]
    local = Bench(
        add=lib.my_add,
        axpby=lib.my_axpby,
        stateful_add=lib.my_stateful_add,
        unzeroed_add=mxshim.load(path, zero_outputs=False).my_add,
        plain_add=built_elsewhere(folder).my_add,
        bare_loop=bare_loop,
        **tvm_functions(folder),
    )
    setup = (
        f"import mxnet as mx; mx.library.load({str(path)!r}, verbose=False)\n"
        "nd, finish = mx.nd, mx.nd.waitall\n"
        "add, axpby, stateful_add = nd.my_add, nd.my_axpby, nd.my_stateful_add"
    )
    return local, RemoteBench(mxnet_python(), setup)
