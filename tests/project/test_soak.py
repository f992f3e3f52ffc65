"""The soak's results, on a small scale. Its memory and speed are judged by the benchmark."""

import runpy
from types import SimpleNamespace

import pytest
from support import ROOT, counters


@pytest.fixture(scope="module")
def soak():
    return runpy.run_path(str(ROOT / "benchmarks" / "soak.py"))["soak"]


def test_mixed_calls_and_states_on_eight_threads(soak, lib):
    before = counters(lib)
    counts, _ = soak(lib, 1600)
    assert counts == {"calls": 16_000, "states": 1600, "wrong": 0}
    assert counters(lib).destroyed - before.destroyed == 800


def test_a_wrong_result_is_counted(soak, lib, faulty):
    subtracting = SimpleNamespace(**{**lib.ops, "add": faulty.add})
    assert soak(subtracting, 80)[0]["wrong"] == 80
