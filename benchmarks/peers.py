"""The libraries and the peers that more than one suite needs."""

import functools
import shutil
import subprocess
import sys
from pathlib import Path

from timing import RemoteBench

import mxshim
from mxshim.builder import sdk
from mxshim.builder.versions import ABIS

SOURCE = Path(__file__).with_name("mxnet_ops.cc")


@functools.cache
def library(folder, operators=0):
    """Build the benchmark's operators, with this many more for ballast."""
    return mxshim.build(
        [SOURCE], folder / f"libops{operators}.so", flags=[f"-DBALLAST={operators}"]
    )


@functools.cache
def built_elsewhere(folder):
    """The library as its author would have built it, without `mxshim.build`."""
    files, path = sdk.fetch(ABIS[11]), folder / "libplain.so"
    flags = ["-O2", "-shared", "-fPIC", "-DBALLAST=0", f"-I{files.header.parents[1]}"]
    subprocess.run(["c++", *flags, SOURCE, files.source, "-o", path], check=True)
    return path


def mxnet_python():
    """MXNet 1.9.1, in a virtual environment of its own. Its NumPy needs Python 3.11 or older."""
    folder = sdk.cache_directory() / "benchmark-mxnet"
    python = folder / "bin" / "python"
    if not (folder / "ready").exists():
        print(f"installing MXNet 1.9.1 into {folder}", file=sys.stderr)
        if not (old := shutil.which("python3.11") or shutil.which("python3.10")):
            sys.exit("MXNet needs python3.11 or python3.10 on PATH.")
        subprocess.run([old, "-m", "venv", "--clear", folder], check=True)
        packages = ["mxnet==1.9.1", "numpy==1.23.5"]
        subprocess.run([python, "-m", "pip", "install", "-q", *packages], check=True)
        (folder / "ready").touch()
    return python


def install_beside_mxnet():
    """Build this checkout for MXNet's Python."""
    install = [mxnet_python(), "-m", "pip", "install", "-q"]
    subprocess.run([*install, Path(__file__).parents[1]], check=True)


def mxnet_bench(path=None):
    """A bench there, with the library's operators under their own names."""
    setup = "import mxnet as mx\nnd, finish = mx.nd, mx.nd.waitall\n"
    if path:
        setup += f"mx.library.load({str(path)!r}, verbose=False)\n"
        setup += "".join(f"{name} = nd.{name}\n" for name in mxshim.load(path).ops)
    return RemoteBench(mxnet_python(), setup)


def tvm_library(folder):
    source, path = Path(__file__).with_name("tvm_ops.cc"), folder / "libtvm_ops.so"
    if not path.exists():
        config = [sys.executable, "-m", "tvm_ffi.config", "--cxxflags", "--ldflags", "--libs"]
        flags = subprocess.check_output(config, text=True).split()
        subprocess.run(["c++", "-O3", "-shared", "-fPIC", source, "-o", path, *flags], check=True)
    return path


def tvm_module(folder):
    import tvm_ffi

    return tvm_ffi.load_module(str(tvm_library(folder)))


def holding_the_gil(module, *names):
    """tvm-ffi's functions at their fastest setting, as `tvm_<name>`."""
    functions = {f"tvm_{name}": module.get_function(name) for name in names}
    for function in functions.values():
        function.release_gil = False
    return functions
