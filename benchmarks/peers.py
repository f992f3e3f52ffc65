"""Setting up the peers that more than one suite races against."""

import subprocess
import sys
from pathlib import Path

from timing import RemoteBench

import mxshim
from mxshim.host import sdk


def mxnet_bench():
    """MXNet 1.9.1, in a virtual environment of its own, where this mxshim can be imported too."""
    folder = sdk.cache_directory() / f"benchmark-mxnet-{sys.implementation.cache_tag}"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        print(f"installing MXNet 1.9.1 into {folder}", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        packages = ["mxnet==1.9.1", "numpy==1.23.5", "cffi"]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    setup = f"""
import sys, mxnet as mx
nd, finish = mx.nd, mx.nd.waitall
sys.path.append({str(Path(mxshim.__file__).parents[1])!r})
"""
    return RemoteBench(python, setup)


def tvm_module(folder):
    import tvm_ffi

    source, path = Path(__file__).with_name("tvm_ops.cc"), folder / "libtvm_ops.so"
    if not path.exists():
        config = [sys.executable, "-m", "tvm_ffi.config", "--cxxflags", "--ldflags", "--libs"]
        flags = subprocess.check_output(config, text=True).split()
        subprocess.run(["c++", "-O3", "-shared", "-fPIC", source, "-o", path, *flags], check=True)
    return tvm_ffi.load_module(str(path))


def holding_the_gil(module, *names):
    """tvm-ffi's functions at their fastest setting, as `tvm_<name>`."""
    functions = {f"tvm_{name}": module.get_function(name) for name in names}
    for function in functions.values():
        function.release_gil = False
    return functions
