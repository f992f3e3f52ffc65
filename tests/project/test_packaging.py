"""Each way of installing mxshim runs the quickstart, away from the checkout."""

import shutil
import subprocess
import sys
import zipfile

import pytest
from support import ROOT

pytestmark = pytest.mark.packaging


def run(*command, cwd=None):
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    """A clone of the last commit, with an sdist and the wheel made from that in `dist`."""
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", "-q", ROOT, folder)
    run(sys.executable, "-m", "build", folder, cwd=folder.parent)
    return folder


@pytest.mark.parametrize("route", ["wheel on NumPy 1.23.5", "sdist", "git URL"])
def test_install_and_run_the_quickstart(clone, tmp_path, route):
    requirements = {
        "wheel on NumPy 1.23.5": [*clone.glob("dist/*.whl"), "numpy==1.23.5"],
        "sdist": [*clone.glob("dist/*.tar.gz")],
        "git URL": [f"git+{clone.as_uri()}"],
    }
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    tools = tmp_path / "venv" / "bin"
    run(tools / "pip", "install", "--no-cache-dir", *requirements[route])
    examples = shutil.copytree(clone / "examples", tmp_path / "examples")
    assert "[3. 2.]" in run(tools / "python", "quickstart.py", cwd=examples)
    assert "inspect" in run(tools / "mxshim", "--help", cwd=tmp_path)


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
