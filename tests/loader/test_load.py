"""Loading: good files by any name, bad files with a reason, and what a Library shows."""

import os
import shutil
import sys
from pathlib import Path

import pytest
from support import OPS, compile_plain, counters, f32, run_python

import mxshim
from mxshim.builder import sdk
from mxshim.builder.versions import ABIS

X = f32(1, 2)


def refused(path, cause, **options):
    for _ in range(2):
        with pytest.raises(mxshim.LoadError, match=cause) as caught:
            mxshim.load(path, **options)
        assert isinstance(caught.value, OSError) and Path(path).name in str(caught.value)


def from_text(folder, name, text, *flags):
    (folder / f"{name}.cc").write_text(text)
    return compile_plain(folder / f"lib{name}.so", folder / f"{name}.cc", *flags)


@pytest.mark.parametrize(("abi", "version"), [(7, 10700), (10, 10800), (11, 20000)])
def test_each_abi_is_listed_and_initialised(library_path, tmp_path, abi, version):
    lib = mxshim.load(shutil.copy(library_path(abi=abi), tmp_path))
    assert (lib.abi_version, counters(lib).version_seen) == (abi, version)
    assert (list(lib.passes), list(lib.partitioners)) == (["fold"], ["fuser"])
    assert counters(mxshim.load(lib.path, mxnet_version=12345)).version_seen == 12345


def test_a_library_for_mxnet_1_9_only_loads_by_default(faulty):
    assert faulty.abi_version == 11
    refused(faulty.path, "refused MXNet version 20000", mxnet_version=20000)


def test_refusing_initialize_gives_its_message(library_path):
    refused(library_path(), "refused MXNet version 10000 .*too old", mxnet_version=10000)


def test_any_spelling_of_a_path(library_path, tmp_path, monkeypatch):
    folder = tmp_path / os.fsdecode("a b é $HOME ".encode() + b"\xff")
    folder.mkdir()
    shutil.copy(library_path(), folder / "ops")
    (tmp_path / "link").symlink_to(folder / "ops")
    monkeypatch.chdir(folder)
    for index, path in enumerate(["ops", b"./ops", Path("ops"), "../link", folder / "ops"]):
        lib = mxshim.load(path)
        lib.accumulate(X)
        assert counters(lib).created == index + 1  # one library, so one counter


def test_loading_again_reads_the_registry_once(library_path):
    assert {mxshim.load(library_path()).add.devices for _ in range(50)} == {("cpu",)}


def test_two_libraries_with_one_operator_name(lib, faulty):
    assert (lib.add([5], [3]), faulty.add([5], [3])) == (8, 2)


def test_a_replaced_file_runs_the_new_code(library_path, tmp_path):
    versions = [library_path(), library_path(flags=("-DEXTRA_FACTOR=10",))] * 3
    loaded = []
    for version in versions:
        os.replace(shutil.copy(version, tmp_path / "next"), tmp_path / "libops.so")
        loaded.append(mxshim.load(tmp_path / "libops.so"))
    assert [lib.scale([1], factor=2)[0] for lib in loaded] == [2, 20] * 3


def test_a_file_overwritten_in_place_is_refused(library_path, tmp_path):
    path = shutil.copy(library_path(), tmp_path)
    mxshim.load(path)
    with open(path, "ab") as file:  # Any change to the mapped pages would crash this process.
        file.write(b"more")
    refused(path, "overwritten in place")


def test_profilers_can_find_the_file_behind_a_librarys_code(lib):
    mappings = [
        line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines()
    ]
    assert bytes(lib.path.resolve()) in [each[-1] for each in mappings if b"x" in each[1]]


def test_files_that_are_no_library(library_path, tmp_path):
    refused(tmp_path / "missing.so", "No such file")
    refused(tmp_path, "not a regular file")
    whole = library_path().read_bytes()
    for content, cause in [
        (b"", "no ELF header"),
        (b"int main() {}", "no ELF header"),
        (whole[:20], "truncated"),
        (whole[:20_000], "truncated"),
        (whole[:4] + b"\x01" + whole[5:], "64-bit"),
        (whole[:18] + b"\x15\x00" + whole[20:], "another kind of processor"),
    ]:
        (tmp_path / "bad.so").write_bytes(content)
        refused(tmp_path / "bad.so", cause)
    refused(shutil.copy(library_path(), tmp_path / "$LIB.so"), r"would expand \$LIB")
    refused(from_text(tmp_path, "plain", "int f() { return 1; }"), "no MXNet entry points")


def test_missing_pieces(tmp_path):
    include = f"-I{sdk.fetch(ABIS[11]).header.parent}"
    refused(compile_plain(tmp_path / "a.so", OPS / "faulty.cc", include), "without .*lib_api.cc")
    only_init = 'extern "C" int initialize(int) { return 1; }'
    refused(from_text(tmp_path, "init", only_init), "without .*lib_api.cc")
    nnvm = "namespace nnvm { struct Op { Op(); }; } nnvm::Op op;"
    refused(from_text(tmp_path, "nnvm", nnvm), "NNVM extension.*libmxnet")
    refused(from_text(tmp_path, "lazy", "void g(); void f() { g(); }"), "undefined symbol: _Z1gv")
    for name, text, cause in [
        ("helper", "", "depends on is missing.*libhelper.so"),
        ("mxnet", nnvm, "NNVM extension.*libmxnet"),
    ]:
        dependency = from_text(tmp_path, name, "")
        flags = ["-Wl,--no-as-needed", f"-L{tmp_path}", f"-l{name}"]
        user = from_text(tmp_path, f"uses_{name}", text, *flags)
        dependency.unlink()
        refused(user, cause)


def test_a_dependency_beside_the_library_is_found(tmp_path):
    from_text(tmp_path, "beside", "")
    flags = ["-Wl,--no-as-needed,-rpath,$ORIGIN", f"-L{tmp_path}", "-lbeside"]
    assert mxshim.load(compile_plain(tmp_path / "a.so", OPS / "bare.cc", *flags)).ops


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("-DVERSION=12", "ABI version 12"),
        ("-DINCOMPLETE", "does not export `_msgGet`"),
    ],
)
def test_malformed_libraries(tmp_path, flag, cause):
    refused(compile_plain(tmp_path / "libbare.so", OPS / "bare.cc", flag), cause)


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [("ops", "-1", "`_opRegSize` gives -1"), ("null", "3", "null name")],
)
def test_nonsense_in_the_registry(bare, tmp_path, monkeypatch, name, answer, cause):
    monkeypatch.setenv(f"BARE_{name}", answer)
    refused(shutil.copy(bare, tmp_path), cause)


@pytest.mark.parametrize(
    "entry",
    [
        "_opVersion",
        "initialize",
        "_opRegSize",
        "_opRegGet",
        "_passRegSize",
        "_passRegGet",
        "_partRegSize",
        "_partRegGetCount",
        "_msgSize",
    ],
)
def test_a_throw_while_loading(bare, tmp_path, monkeypatch, entry):
    monkeypatch.setenv("BARE_THROWS", entry)
    refused(shutil.copy(bare, tmp_path), "threw int: 42")


def test_a_throw_from_a_static_constructor(bare):
    code = """
        import mxshim
        os.environ["BARE_THROWS"] = "constructor"
        for _ in range(2):
            try:
                mxshim.load(sys.argv[1])
            except mxshim.LoadError as error:
                print(error)
    """
    assert run_python(code, bare).stdout.count("threw int: 42") == 2


def test_a_throw_from_a_destructor_or_from_free(bare, monkeypatch):
    op, unraisable = mxshim.load(bare).bare, []
    monkeypatch.setattr(sys, "unraisablehook", lambda info: unraisable.append(str(info.exc_value)))
    monkeypatch.setenv("BARE_THROWS", "_opCallDestroyOpState")
    for call in (op, op.create_state().close):
        with pytest.raises(mxshim.OpError, match=r"bare.*threw int: 42"):
            call()
    op.create_state()
    assert unraisable == ["bare() failed in destructor: the library threw int: 42"]
    monkeypatch.setenv("BARE_THROWS", "_opCallFree")
    with pytest.raises(mxshim.OpError, match=r"inferShape.*threw int: 42"):
        op(new=1)


@pytest.mark.parametrize("option", [{"alignment": 0}, {"alignment": 24}, {"mxnet_version": 2**40}])
def test_bad_options(library_path, option):
    with pytest.raises(ValueError, match=next(iter(option))):
        mxshim.load(library_path(), **option)


def test_a_library_explains_itself(lib):
    assert "libsound.so (ABI 11): accumulate, add," in repr(lib)
    assert repr(lib.scale) == "<mxshim.Op scale of libsound.so: cpu, backward>"
    assert {"scale", "fold", "ops"} <= set(dir(lib)) and "vjp" in dir(lib.scale)
    assert lib.ops["scale"] is lib.scale
    assert isinstance(lib.path, Path) and lib.ops["path"]([1]) == 1
    with pytest.raises(AttributeError, match="no operator 'scal'; did you mean 'scale'"):
        _ = lib.scal
    with pytest.raises(KeyError, match="did you mean 'scale'"):
        lib.ops["Scale"]
    assert lib.ops.get("zzz") is None and "zzz" not in lib.ops
