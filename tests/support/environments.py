"""Virtual environments, for the tests that install MXNet or mxshim itself."""

import contextlib
import functools
import os
import subprocess
import sys

import pytest

# MXNet needs this NumPy, which has builds for no later Python than these.
OLD_NUMPY = "numpy==1.23.5"
OLD_PYTHONS = ("3.11", "3.10")
THIS_PYTHON = "{}.{}".format(*sys.version_info)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@functools.cache
def old_python():
    """The version and the path of a Python that MXNet runs on: this one, or else one on PATH."""
    if THIS_PYTHON in OLD_PYTHONS:
        return THIS_PYTHON, sys.executable
    for version in OLD_PYTHONS:
        command = [f"python{version}", "-c", "import ensurepip, sys; print(sys.executable)"]
        with contextlib.suppress(FileNotFoundError, AssertionError):
            # A shim of pyenv's runs only the version that is selected.
            return version, run(*command, env=os.environ | {"PYENV_VERSION": version}).strip()
    pytest.fail("MXNet and NumPy 1.23 need python3.11 or python3.10 on PATH, with its venv module")


def install(python, folder, *requirements):
    """Make an environment in `folder`, and return the folder of its programs."""
    run(python, "-m", "venv", "--clear", folder)
    run(folder / "bin" / "pip", "install", *requirements)
    return folder / "bin"
