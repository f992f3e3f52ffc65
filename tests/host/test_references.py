"""No path through the vectorcall routines gains or loses a reference."""

import ctypes
import sys

import paths
import pytest
from refcounts import drifting

pytestmark = pytest.mark.usefixtures("collections_on_request")


@pytest.mark.parametrize("group", paths.GROUPS)
def test_counts_are_steady(libraries, group):
    if group == "tensors":
        pytest.importorskip("torch")
    roots, named = paths.GROUPS[group](libraries)
    for name, path in named.items():
        assert drifting(path, roots) == [], name


def test_the_check_can_fail(lib):
    def leak(value):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))

    assert lib.add in drifting(lambda: leak(lib.add), [lib])
    if sys.getallocatedblocks():  # PYTHONMALLOC=malloc does not count
        assert "Python's memory" in drifting(lambda: leak(lib.add(paths.X, paths.X)), [])
