"""Each way of installing mxshim runs the quickstart, away from the checkout."""

import shutil
import sys
import zipfile

import pytest
from environments import OLD_NUMPY, install, old_python, run
from support import ROOT, build_cached

pytestmark = pytest.mark.packaging


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone of the last commit, with an sdist and the wheel that pip makes of it in `dist`."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder)
    run(sys.executable, "-m", "build", "--sdist", folder, cwd=folder.parent)
    (sdist,) = folder.glob("dist/*.tar.gz")
    options = ["--no-cache-dir", "--no-deps", "--wheel-dir", sdist.parent]
    run(sys.executable, "-m", "pip", "wheel", *options, sdist)
    return folder


def assert_the_quickstart_runs(tools, clone, folder):
    examples = shutil.copytree(clone / "examples", folder / "examples")
    assert "[3. 2.]" in run(tools / "python", "quickstart.py", cwd=examples)
    assert "inspect" in run(tools / "mxshim", "--help", cwd=folder)


def test_a_git_url_beside_the_oldest_numpy(clone, tmp_path):
    url = f"git+{clone.as_uri()}"
    tools = install(old_python()[1], tmp_path / "venv", "--no-cache-dir", url, OLD_NUMPY)
    assert_the_quickstart_runs(tools, clone, tmp_path)


QUICKSTART_WITH_A_BUILT_LIBRARY = """
import runpy, shutil, sys
import mxshim

assert not any(map(shutil.which, ["c++", "cc", "g++", "gcc", "clang", "ld"]))
mxshim.build = lambda sources, output: shutil.copy(sys.argv[2], output)
runpy.run_path(sys.argv[1])
mapped = {line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libmxshim" in line}
assert mapped == {mxshim.get_library()} and mxshim.get_library().startswith(sys.prefix), mapped
"""


def test_a_manylinux_wheel_needs_no_compiler(clone, tmp_path, pytestconfig):
    # With no patcher, a repair fails if it would have to graft a library.
    repair = ["repair", "--patcher", "none", "--wheel-dir", tmp_path]
    run(sys.executable, "-m", "auditwheel", *repair, *clone.glob("dist/*.whl"))
    (wheel,) = tmp_path.glob("mxshim-*-manylinux_*.whl")
    with zipfile.ZipFile(wheel) as archive:
        copies = [name for name in archive.namelist() if "libmxshim" in name]
    assert copies == ["mxshim/libmxshim.so"]

    tools = install(sys.executable, tmp_path / "venv", "--only-binary", ":all:", wheel)
    library = build_cached(pytestconfig.cache, ROOT / "examples" / "ops.cc")
    bare = {"cwd": tmp_path, "env": {"PATH": str(tools), "HOME": str(tmp_path / "home")}}
    script = [QUICKSTART_WITH_A_BUILT_LIBRARY, clone / "examples" / "quickstart.py", library]
    assert "[3. 2.]" in run(tools / "python", "-c", *script, **bare)
    assert "rms_norm" in run(tools / "mxshim", "inspect", library, **bare)
    assert not (tmp_path / "home").exists()  # No SDK was fetched into the cache there.
    assert_the_quickstart_runs(tools, clone, tmp_path)


def test_the_wheel_holds_headers_types_and_licence(clone):
    with zipfile.ZipFile(next(clone.glob("dist/*.whl"))) as wheel:
        names = wheel.namelist()
    headers = [f"mxshim/include/mxshim/{p.name}" for p in clone.glob("csrc/include/mxshim/*")]
    assert headers and {
        *headers,
        "mxshim/libmxshim.so",
        "mxshim/py.typed",
        "mxshim/_fastcall.pyi",
    } <= set(names)
    assert any(name.endswith("licenses/LICENSE") for name in names)
