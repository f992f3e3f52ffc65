"""`mxshim check`: its output and its exit status."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest
from support import OPS, f32, run_python

from mxshim.cli import main, progress


@pytest.fixture
def check(library_path, capfd):
    def check(library, *arguments):
        status = main(["check", str(library_path(library)), *map(str, arguments)])
        return status, *capfd.readouterr()

    return check


def test_json_of_an_allowed_finding_with_progress(check, monkeypatch, tmp_path):
    monkeypatch.setenv("SOUND_GREETS", "1")
    monkeypatch.setattr(progress, "QUIET_SECONDS", 0)
    np.save(tmp_path / "x.npy", f32(1, 2, 3))
    options = ["--input", "3:float32", "--seed", "7", "--allow", "unwritten", "--json"]
    status, out, err = check("sound", "add", "--input", tmp_path / "x.npy", *options)
    report = json.loads(out)
    assert (status, report["sound"], report["needs_zero_outputs"]) == (0, True, True)
    (finding,) = report["allowed"]
    assert (finding["kind"], finding["phase"], finding["seed"]) == ("unwritten", "forward", 7)
    assert "zero_outputs=True" in finding["advice"] and "of 8, " in err


def test_the_table_of_a_crash(check):
    status, out, _ = check("planted", "stateless", "--input", "2x2", "--attr", "fault=abort")
    lines = [" ".join(line.split()) for line in out.splitlines()]
    assert status == 1 and lines[0] == "stateless(float32[2, 2], fault=abort): 1 finding"
    assert "crash forward 0 killed by SIGABRT (Aborted)" in lines and "last words" in lines
    assert "finding what to do" in lines


@pytest.mark.slow
def test_a_library_that_dies_as_it_loads(check, monkeypatch):
    monkeypatch.setenv("PLANTED_ABORTS", "1")
    status, out, _ = check("planted", "stateless", "--json")
    assert (status, json.loads(out)["findings"][0]["phase"]) == (1, "loading")


@pytest.mark.parametrize(
    ("library", "arguments", "cause"),
    [
        ("sound", "scael --input 3", "did you mean 'scale'"),
        ("sound", "scale --input 3", "failed in forward: the library threw"),
        ("sound", "gpu_only --input 3", "CPU"),
        ("sparse", "compress --input 3x3", "only dense ones"),
        ("sound", "scale --input 3x", "such as 4x4:float32"),
        ("sound", "scale --timeout nan", "positive number of seconds"),
        ("sound", "scale --trials 0", "at least 1"),
        ("sound", "scale --seed 4294967296", "32-bit"),
        ("sound", "scale --allow leaks", "no kind of finding"),
        *[
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                ("sound", "scale", "takes 1 input(s)"),
                ("sound", "scale --input 3:int8", "needs float32"),
                ("sound", "scale --mxnet-version 5", "too old"),
                ("sound", "fused --input 3", "subgraph"),
                ("faulty", "stateless --input 3 --attr ndim=3 --attr dim=100000", "too large"),
            ]
        ],
    ],
)
def test_a_wrong_call(check, library, arguments, cause):
    status, out, err = check(library, *arguments.split())
    assert (status, out) == (2, "") and cause in err and "Traceback" not in err


def test_a_closed_pipe_gives_no_traceback(library_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "mxshim", "inspect", library_path()]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, cwd=OPS)
    os.close(writing)
    assert (done.returncode, done.stderr) == (141, b"")


def test_other_commands_do_not_import_it():
    run_python("import mxshim.cli; assert 'mxshim.testing' not in sys.modules")
