"""The provider, as this process's host sees it: one more library."""

import functools
import os
from pathlib import Path

from mxshim import _native
from mxshim.abi import ffi
from mxshim.host.library import host_for
from mxshim.host.op import Op
from mxshim.host.planner import Planner
from mxshim.loader.registry import NativeLibrary, Registration, open_library
from mxshim.provider import entries


@functools.cache
def native_library() -> NativeLibrary:
    """Call this with `mxshim.loader.shared_object.lock` held."""
    entries.start()
    library, _ = open_library(Path(os.path.abspath(_native.__file__)), None)
    # Operators call each other, and the GIL already guards what they share.
    library.pointer.turns = ffi.NULL
    library.pointer.shares_failures = True
    library.label = "Python"
    library.is_python = True
    library.abi = library.abi._replace(creator_sees_inputs=False)
    return library


def new_op(registration: Registration) -> Op:
    library = native_library()
    return Op(Planner(library, host_for(library), registration))
