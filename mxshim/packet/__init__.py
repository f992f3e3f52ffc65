"""Fused SIMD kernels: a Python function is traced once, and then runs as one pass in C."""

from mxshim.packet.kernels import Kernel, available_archs, kernel
from mxshim.packet.tracing import Packet, exp, log, maximum, minimum, sqrt, tanh, where

__all__ = [
    "Kernel",
    "Packet",
    "available_archs",
    "exp",
    "kernel",
    "log",
    "maximum",
    "minimum",
    "sqrt",
    "tanh",
    "where",
]
