"""Packed functions: C and Python call each other through arrays of MXNetValue."""

from mxshim.packed import values as values  # connects the conversions to C
from mxshim.packed.extensions import Extension, extension_code, extension_type
from mxshim.packed.function import Function, registry
from mxshim.packed.handles import Handle, Object
from mxshim.packed.library import load

__all__ = [
    "Extension",
    "Function",
    "Handle",
    "Object",
    "extension_code",
    "extension_type",
    "load",
    "registry",
]
