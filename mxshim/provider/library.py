"""The provider, as this process's host sees it: one more library."""

import functools
import os
from pathlib import Path

from mxshim import _native
from mxshim.abi import ffi
from mxshim.host.binding import LoadedOp, Origin
from mxshim.host.lookup import note_load
from mxshim.host.op import Op
from mxshim.loader.registry import NativeLibrary, Registration, open_library
from mxshim.provider import catalog, entries
from mxshim.provider.definition import Definition

# Python operators come from no file, and need no alignment.
_ORIGIN = Origin("", "", None, alignment=1, zero_outputs=True, thread_safe=True)


@functools.cache
def native_library() -> NativeLibrary:
    """Call this with `mxshim.loader.shared_object.lock` held."""
    entries.start()
    library, _ = open_library(Path(os.path.abspath(_native.__file__)), None)
    # Operators call each other, and run side by side as any Python functions do.
    library.native.lock = ffi.NULL
    library.native.is_python = library.is_python = True
    library.native.creator_sees_inputs = False
    library.label = "Python"
    note_load(library, _ORIGIN)
    return library


def register_own(definition: Definition) -> Registration:
    """Return a registration that stays with this definition, whatever later takes its name."""
    library = native_library()
    op = catalog.own_registration(definition)
    op.library = library.native
    return library.registration_of(op, definition)


def new_op(registration: Registration) -> Op:
    return Op(LoadedOp(registration, _ORIGIN))
