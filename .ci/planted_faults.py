"""Misuse of the raw C interface, which a sanitizer must stop inside mxshim's own compiled code."""

from concurrent.futures import ThreadPoolExecutor

from mxshim.abi import ffi, lib


def store_a_handle_at(address):
    lib.mxshim_dlopen(b"libm.so.6", ffi.cast("void **", address))


def test_overflow():
    store_a_handle_at(lib.malloc(1))


def test_misalignment():
    store_a_handle_at(ffi.cast("char *", lib.malloc(16)) + 1)


def test_race():
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(store_a_handle_at, [lib.malloc(8)] * 20_000))
