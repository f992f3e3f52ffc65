"""Run with ops/scarce_memory.c preloaded: refuses each allocation on each path of a group in turn.

Prints, as JSON, what came of each refusal.
"""

import contextvars
import ctypes
import functools
import gc
import itertools
import json
import re
import sys
from pathlib import Path

import numpy as np
import paths
import stand_in
from support import FREE_THREADED

import mxshim
from mxshim.abi import ffi, lib

C, PYTHON = 1, 2
# Each file's pattern maps to (kind, helpers). A helper, such as libc, has a kind. Each of our files
# has the kinds of helper through which an allocation still counts as its own.
CODE = {
    r"libscarce|/libc[.-]|/libstdc\+\+": (C, 0),
    r"/libpython3|bin/python3|/_multiarray_umath": (PYTHON, 0),
    r"mxshim/(_native|libmxshim)": (0, C),
    r"mxshim/_fastcall": (0, C | PYTHON),
}
process = ctypes.PyDLL(None)
held = ctypes.c_int.in_dll(process, "held")
watching, refused = (ctypes.c_bool.in_dll(process, name) for name in ("watching", "refused"))


def describe_code():
    maps = Path("/proc/self/maps").read_text()
    for start, end, file in re.findall(r"^(\w+)-(\w+) r-xp .*? (/.*)", maps, re.MULTILINE):
        for pattern, role in CODE.items():
            if re.search(pattern, file):
                process.add_range(*(ctypes.c_size_t(int(n, 16)) for n in (start, end)), *role)


def holdings(sound):
    created, destroyed = sound.counters()[:2].tolist()
    counts = {"instances": paths.Doubler.instances, "C++ states": created - destroyed}
    paths.empty_caches()
    return {"blocks": held.value, **counts, **mxshim.live_objects()}


def attempt(path, successes):
    process.watch(process._PyEval_EvalFrameDefault, ctypes.c_long(successes))
    try:
        outcome = "failed as it should" if isinstance(path(), Exception) else "finished"
    except MemoryError:
        outcome = "MemoryError"
    except Exception as error:
        outcome = repr(error)
    watching.value = False
    if lib.mxshim_fault().status:
        outcome += ", and left a failure on the thread"
        lib.mxshim_fault_clear()
    return outcome


def sweep(path, sound):
    """Yield the outcome of refusing the first allocation, then the second, until none is left."""
    for successes in itertools.count():
        samples = [holdings(sound)]
        for _ in range(3):
            outcome = attempt(path, successes)
            samples.append(holdings(sound))
        # A cache fills once; a leak grows every time.
        steps = list(itertools.pairwise(samples))
        if leaked := [kind for kind in samples[0] if all(a[kind] < b[kind] for a, b in steps)]:
            outcome += f", and leaked {leaked}"
        yield outcome
        if not refused.value:
            return
        path()


def launches(libraries):
    """GPU paths on the stand-in. Its log grows, so test_gpu.py checks their references instead."""
    driver, cupy, ops = stand_in.for_whole_process(libraries["pretend_gpu"])
    x, zero, out = map(cupy.ndarray, (paths.X, 0 * paths.X, paths.OUT))
    state, cupy.stream = ops.count.create_state(x), 1

    def leaving_all_in_order(path):
        try:
            return path()
        finally:
            mxshim.cuda.synchronize()
            faults, driver.faults = driver.faults, []
            left = faults, driver.entered, state._state._lock._is_owned()
            assert left == ([], [], False), left

    named = {
        "hit": lambda: paths.gives(4, ops.twice(x).host),
        "miss": lambda: paths.gives(4, paths.cold(ops.twice)(x).host),
        "out": lambda: paths.gives(4, ops.twice(x, out=out).host),
        "staged": lambda: paths.gives(4, ops.twice(x[::2]).host),
        "workspace": lambda: paths.gives(4, ops.twice(x, bytes=1000).host),
        "state": lambda: paths.gives(0, state(zero).host),
        "plain call": lambda: paths.gives(2, ops.count(x).host),
        "refused launch": lambda: paths.raises(mxshim.OpError, ops.count, x, error=9),
    }
    return [], {name: functools.partial(leaving_all_in_order, each) for name, each in named.items()}


def planted(libraries):
    """A path that leaks, and that hides the lack of memory."""
    return [], {"careless": lambda: lib.mxshim_owner_new(ffi.NULL, ffi.NULL)}


if __name__ == "__main__":
    libraries = json.loads(sys.argv[2])
    sound = mxshim.load(libraries["sound"])
    _, group = {**paths.GROUPS, "launches": launches, "planted": planted}[sys.argv[1]](libraries)
    # NumPy does not check the allocation of an iterator's copy, nor NumPy 1 that of the first.
    group.pop("iterator on threads", None)
    if np.__version__.startswith("1."):
        group.pop("iterator", None)
    for each in group.values():
        each()
    describe_code()
    if FREE_THREADED:
        process.wrap_allocators(process.PyMem_GetAllocator, process.PyMem_SetAllocator)
    gc.collect()
    gc.freeze()
    # NumPy's allocator is a context variable. If its hash chances to end like another's, CPython
    # leaks a node when a change of it is refused memory. In a new context it has no neighbour.
    sweeps = {name: sweep(each, sound) for name, each in group.items()}
    print(json.dumps({name: contextvars.Context().run(list, s) for name, s in sweeps.items()}))
