"""Helpers that the tests share."""

import contextlib
import fcntl
import hashlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mxshim
from mxshim.builder import sdk

ROOT = Path(__file__).parents[2]
OPS = Path(__file__).with_name("ops")
TIMEOUT = 120
FREE_THREADED = bool(sysconfig.get_config_var("Py_GIL_DISABLED"))


def f32(*values):
    return np.array(values, np.float32)


def assert_array_equal(actual, expected, strict=False):
    """NumPy's own has `strict` only from 1.24."""
    np.testing.assert_array_equal(actual, expected)
    if strict:
        actual, expected = np.asarray(actual), np.asarray(expected)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)


def misaligned(array):
    """A writable copy of `array` whose address is odd."""
    copy = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def alive():
    """The counts of live states, on either side, that are not zero."""
    return {kind: n for kind, n in mxshim.live_objects().items() if n and kind.endswith("state")}


def counters(lib):
    names = ("created", "destroyed", "elements_seen", "version_seen")
    return SimpleNamespace(**dict(zip(names, lib.counters().tolist(), strict=True)))


def cuda_library(pytestconfig, source):
    """Build a .cu file, or skip the test where that cannot be done."""
    if not shutil.which(shlex.split(os.environ.get("NVCC", "nvcc"))[0]):
        pytest.skip("needs nvcc")
    try:
        return build_cached(pytestconfig.cache, source)
    except mxshim.BuildError as error:
        if "has no cuRAND" in str(error):
            pytest.skip("needs cuRAND's headers")
        raise


def compile_plain(output, *arguments):
    """Build a shared library with no help from mxshim, as a stranger would have."""
    subprocess.run(["c++", "-shared", "-fPIC", "-o", output, *arguments], check=True)
    return output


def build_functions(folder, *flags):
    strict = ["-Wall", "-Wextra", "-Werror", "-Wl,--no-undefined", f"-I{mxshim.get_include()}"]
    return compile_plain(folder / "libfunctions.so", OPS / "functions.cc", *strict, *flags)


def run_python(code, *arguments, python=sys.executable):
    """Run `code` in a new interpreter, and require a clean exit."""
    prelude = "import os, sys, threading\nimport numpy as np\n"
    done = subprocess.run(
        [python, "-c", prelude + textwrap.dedent(code), *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
        cwd=OPS,  # away from the source tree, so that the installed package is imported
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@contextlib.contextmanager
def pausing():
    """Attributes that hold a call open, with a thread pool to make that call on."""
    entered, resume = os.pipe(), os.pipe()
    with ThreadPoolExecutor(4) as pool:
        try:
            yield SimpleNamespace(
                attrs={"entered": entered[1], "resume": resume[0]},
                submit=pool.submit,
                wait_until_entered=lambda: os.read(entered[0], 1),
                resume=lambda: os.write(resume[1], b"x"),
            )
        finally:
            os.write(resume[1], b"x" * 64)
    for descriptor in (*entered, *resume):
        os.close(descriptor)


@contextlib.contextmanager
def locked(folder):
    """Keep out other runs of the tests, which share pytest's cache."""
    folder.mkdir(exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def build_cached(cache, source, **options):
    """Build a test library, or reuse the one that the same sources and builder gave before."""
    builder = Path(sdk.__file__).parent
    inputs = [source, OPS / "common.h", *sorted(builder.glob("*.py"))]
    inputs += sorted((builder / "entry_points").iterdir())
    inputs += sorted(Path(mxshim.get_include()).rglob("*.h"))
    recipe = repr((options, os.environ.get("CXX"), os.environ.get("NVCC"))).encode()
    digest = hashlib.sha256(recipe + b"".join(path.read_bytes() for path in inputs)).hexdigest()
    path = cache.mkdir("libraries") / digest[:16] / f"lib{source.stem}.so"
    with locked(path.parent):
        return path if path.exists() else mxshim.build([source], path, **options)
