"""docs/walkthrough.md runs as it is written, and prints what it shows."""

import os
import re
import subprocess
import sys

import pytest
from support import ROOT, TIMEOUT

from mxshim.builder import sdk
from mxshim.builder.versions import ABIS

PAGE = (ROOT / "docs" / "walkthrough.md").read_text()
# The page's two commands are this interpreter's, whatever is on PATH.
PRELUDE = 'python() { "$THIS_PYTHON" "$@"; }; mxshim() { python -m mxshim "$@"; }'


def commands(folder):
    """Yield each command with its output, having saved the scripts that come before it."""
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE):
        if language == "python":
            name = re.match(r"# (\w+\.py)\n", block)[1]
            assert f"\n$ python {name}\n" in PAGE, f"nothing runs {name}"
            (folder / name).write_text(block)
        else:
            assert language == "console" and block.startswith("$ "), f"nothing runs {block}"
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                yield entry.split("\n", 1)


@pytest.mark.parametrize(
    "has_mxnet", [pytest.param(True, marks=pytest.mark.oracle), False], ids=["whole", "no mxnet"]
)
def test_the_walkthrough(has_mxnet, request, tmp_path):
    pytest.importorskip("torch")
    environment = {**os.environ, "THIS_PYTHON": sys.executable}
    if has_mxnet:
        python = request.getfixturevalue("mxnet_python")
        (package,) = python.parents[1].glob("lib/*/site-packages/mxnet")
        environment |= {"OLD_PYTHON": str(python), "MXNET": str(package)}
    else:
        environment["MXNET"] = str(sdk.fetch(ABIS[11]).source.parents[1])
    (tmp_path / "examples").symlink_to(ROOT / "examples")

    printed = ""
    for command, shown in commands(tmp_path):
        if "$OLD_PYTHON" in command and not has_mxnet:
            continue
        done = subprocess.run(
            ["bash", "-euc", f"{PRELUDE}\n{command}"],
            cwd=tmp_path,
            env=environment,
            capture_output=True,
            text=True,
            timeout=TIMEOUT,
        )
        assert done.returncode == 0, command + "\n" + done.stdout + done.stderr
        assert "Traceback" not in done.stderr
        assert done.stdout.replace(str(tmp_path), "/home/me") == shown, command
        printed += done.stdout

    # These hold even if a wrong output is pasted into the page.
    first, last = map(float, re.findall(r"loss (\S+)", printed))
    assert last < first / 10
    assert printed.endswith("the same numbers: True\n")
    assert ("rms_norm: equal" in printed) == has_mxnet
