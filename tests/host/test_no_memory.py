"""Each allocation that the C side makes is refused in turn."""

import json
import os
import re
import subprocess
import sys
import sysconfig

import pytest
from paths import GROUPS
from support import FREE_THREADED, OPS, TIMEOUT, compile_plain

# A call that was failing anyway may keep its own error, with less detail. CPython itself loses an
# exception if it has no memory for the frames of its traceback.
ACCEPTED = (
    r"MemoryError|failed as it should"
    r"|SystemError\('<function \S+ at \w+> returned NULL without setting an exception'\)"
)
ALLOCATE_NOTHING = {("calls", "out"), ("tensors", "out")}


@pytest.fixture(scope="module")
def starve(libraries, tmp_path_factory):
    shim = tmp_path_factory.mktemp("scarce") / "libscarce.so"
    include = f"-I{sysconfig.get_path('include')}"
    compile_plain(shim, "-O2", include, "-xc", OPS / "scarce_memory.c")
    allocator = "default" if FREE_THREADED else "malloc"
    environment = {**os.environ, "LD_PRELOAD": str(shim), "PYTHONMALLOC": allocator}

    def outcomes(group):
        command = [sys.executable, OPS.parent / "starve.py", group, json.dumps(libraries)]
        done = subprocess.run(
            command, env=environment, capture_output=True, text=True, timeout=TIMEOUT
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stderr
        return json.loads(done.stdout)

    return outcomes


@pytest.mark.parametrize("group", [*GROUPS, "launches"])
def test_a_memory_error_and_nothing_leaked(starve, group):
    if group == "tensors":
        pytest.importorskip("torch")
    for path, (*starved, fed) in starve(group).items():
        assert fed in ("finished", "failed as it should"), path
        accepted = "MemoryError" if fed == "finished" else ACCEPTED
        if group == "launches":  # an array that C could not read goes Python's way instead
            assert "MemoryError" in starved, path
            accepted += f"|{fed}"
        assert bool(starved) != ((group, path) in ALLOCATE_NOTHING), path
        assert [x for x in starved if not re.fullmatch(accepted, x)] == [], path


def test_the_check_can_fail(starve):
    assert starve("planted") == {
        "careless": ["finished", "finished, and leaked ['blocks', 'handle']"]
    }
