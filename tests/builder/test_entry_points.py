"""The entry points that `mxshim build` links in. entry_points.cc holds the scenarios."""

import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from support import TIMEOUT, build_cached, run_python

import mxshim
from mxshim.builder import compiler, sdk
from mxshim.builder.versions import ABIS

SOURCE = Path(__file__).with_name("entry_points.cc")
# The SDK's own entry points pass these too, which shows that they expect the right things.
LIKE_THE_SDK = ["plain", "changes", "const_cast", "failures", "nesting", "threads"]
LIKE_THE_SDK += ["invalid_dtype", "teardown", "huge_calls", "dlclose", "decimals"]
SCENARIOS = [*LIKE_THE_SDK, "thread_memory", "message_memory", "no_allocations"]
QUICK = ("-O0",)


@pytest.fixture(scope="module")
def library(pytestconfig):
    return build_cached(pytestconfig.cache, SOURCE)


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    """Runs a scenario in a process of its own, and gives "passed" or what went wrong."""
    launcher = tmp_path_factory.mktemp("launcher") / "launcher"
    subprocess.run(["c++", "-DLAUNCHER", "-pthread", SOURCE, "-ldl", "-o", launcher], check=True)

    def run(library, scenario):
        command = [launcher, library, scenario]
        done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT)
        return f"{done.returncode}: {done.stderr}" if done.returncode else done.stdout.strip()

    return run


def assert_all_pass(outcome, library, scenarios):
    assert {name: outcome(library, name) for name in scenarios} == dict.fromkeys(
        scenarios, "passed"
    )


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario(outcome, library, scenario):
    assert outcome(library, scenario) == "passed"


def test_decimals_follow_the_locale(outcome, library, tmp_path, monkeypatch):
    if not shutil.which("localedef") or not os.path.exists("/usr/share/i18n/locales/de_DE"):
        pytest.skip("needs localedef and the sources of the locales")
    subprocess.run(["localedef", "-i", "de_DE", "-f", "ISO-8859-1", tmp_path / "comma"], check=True)
    monkeypatch.setenv("LOCPATH", str(tmp_path))
    assert outcome(library, "comma") == "passed"


def test_mxshim_runs_the_library(library):
    lib = mxshim.load(library)
    for shape, factor in [((3,), 0.1), ((2, 2), 1e-05), ((3,), -7)]:
        result = lib.scale(np.ones(shape, "f4"), factor=factor)
        assert result.tolist() == np.full(shape, factor, "f4").tolist()
    x = np.full(1, 2, "f4")
    with lib.tally.create_state(x, start=0.5) as state:
        assert [state(x)[0], state(x)[0]] == [2.5, 4.5]


@pytest.mark.slow
def test_a_listed_lib_api_cc_gets_our_entry_points(outcome, tmp_path):
    sources = [SOURCE, shutil.copy(sdk.fetch(ABIS[11]).source, tmp_path)]
    assert_all_pass(outcome, mxshim.build(sources, tmp_path / "lib.so", flags=QUICK), SCENARIOS)


@pytest.mark.slow
def test_an_sdk_that_holds_its_messages_by_value(outcome, tmp_path):
    """MXNet 2.0's does, and 1.9's holds pointers."""
    original = sdk.fetch(ABIS[11])
    header = original.header.read_text().replace("<std::stringstream*>", "<std::stringstream>")
    source, edits = (
        original.source.read_text(),
        {"*messages.": "messages.", "(idx)->str": "(idx).str"},
    )
    edits |= {"push_back(new std::stringstream())": "emplace_back()", "delete ss;": "(void)ss;"}
    for old, new in edits.items():
        assert old in source
        source = source.replace(old, new)
    for path, text in [("include/mxnet/lib_api.h", header), ("src/lib_api.cc", source)]:
        (tmp_path / path).parent.mkdir(parents=True)
        (tmp_path / path).write_text(text)
    library = mxshim.build(SOURCE, tmp_path / "lib.so", sdk=tmp_path, flags=QUICK)
    assert outcome(library, "message_memory") == "passed"


@pytest.mark.slow
def test_an_edited_lib_api_cc_keeps_its_own_entry_points(outcome, tmp_path):
    edited = tmp_path / "lib_api.cc"
    edited.write_bytes(sdk.fetch(ABIS[11]).source.read_bytes() + b"// edited\n")
    library = mxshim.build([SOURCE, edited], tmp_path / "lib.so", flags=QUICK)
    assert_all_pass(outcome, library, LIKE_THE_SDK)
    assert "allocations == before" in outcome(library, "no_allocations")


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags", ["-O0 -std=c++11 -Wall -Wextra -Werror", "-flto -ffast-math -march=native"]
)
def test_flags(outcome, pytestconfig, flags):
    assert_all_pass(outcome, build_cached(pytestconfig.cache, SOURCE, flags=flags), SCENARIOS)


def test_the_cached_object_follows_our_sources(tmp_path, monkeypatch):
    source, ours = tmp_path / "op.cc", tmp_path / "entry_points"
    source.write_text('extern "C" int initialize(int) { return 1; }')
    ours.mkdir()
    (ours / "entry_points.cc").write_text('#include "word.h"\nconst char *word = WORD;')
    unpacked = sdk.fetch(ABIS[11]).source.parents[2]
    monkeypatch.setattr(compiler, "_ENTRY_POINTS", ours)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for word in ("before the edit", "after the edit", "before the edit"):
        (ours / "word.h").write_text(f'#define WORD "{word}"')
        assert word.encode() in mxshim.build(source, tmp_path / "l.so", sdk=unpacked).read_bytes()
    assert len(list((tmp_path / "mxshim" / "objects").iterdir())) == 2


@pytest.mark.oracle
def test_mxnet_runs_the_library(library, mxnet_python):
    code = """
        import mxnet as mx
        mx.library.load(sys.argv[1], verbose=False)
        for step in range(200):
            shape, factor = (2,) * (step % 3) + (step + 1,), step / 10
            x = mx.nd.ones(shape)
            x.attach_grad()
            with mx.autograd.record():
                y = mx.nd.scale(x, factor=factor)
            y.backward(2 * mx.nd.ones(shape))
            assert np.array_equal(y.asnumpy(), np.full(shape, factor, "f4"))
            assert np.array_equal(x.grad.asnumpy(), 2 * y.asnumpy())
        executor = mx.sym.tally(mx.sym.var("x"), start=0.5).bind(mx.cpu(), [mx.nd.array([2])])
        print([executor.forward()[0].asscalar() for _ in range(3)])
    """
    assert run_python(code, library, python=mxnet_python).stdout.strip() == "[2.5, 4.5, 6.5]"
