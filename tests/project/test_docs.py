"""The manual's Python runs, its links resolve, and its C is quoted from the real headers."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT, run_python

import mxshim

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = ("dask", "jax", "scipy", "torch")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


# The walkthrough's scripts each need a process of their own, which test_walkthrough.py gives them.
WITH_PYTHON = [page for page in PAGES if blocks(page, "python") and page.stem != "walkthrough"]


@pytest.mark.parametrize("page", WITH_PYTHON, ids=lambda page: page.name)
def test_python_examples_run(page, tmp_path):
    code = "\n".join(blocks(page, "python"))
    imported = " ".join(re.findall(r"^\s*(?:import|from) .*", code, re.MULTILINE))
    for extra in EXTRAS:
        if re.search(rf"\b{extra}\b", imported) and not importlib.util.find_spec(extra):
            pytest.skip(f"{extra} is not installed")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = run_python(f"os.chdir(sys.argv[1])\n{code}", tmp_path)
    assert "Traceback" not in done.stderr


def test_c_declarations_are_the_headers_own():
    headers = "".join(path.read_text() for path in ROOT.glob("csrc/include/mxshim/*.h"))
    quoted = [block for page in PAGES for block in blocks(page, "c")]
    assert quoted and [block for block in quoted if block not in headers] == []


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    """The page's headings, as GitHub spells them in a link."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


def broken_links(page):
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / name if name else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{name}#{anchor}"


def test_links_resolve(tmp_path):
    pages = {*PAGES, *ROOT.glob("*.md")}
    assert [(page.name, link) for page in pages for link in broken_links(page)] == []
    (planted := tmp_path / "a.md").write_text("# It's here\n[1](#its-here) [2](a.md#no) [3](b.md)")
    assert list(broken_links(planted)) == ["a.md#no", "b.md#"]


def test_the_readme_lists_every_page():
    table = PAGES[0].read_text().partition("\n## Manual\n")[2]
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in table] == []


TYPED = """
import mxshim.torch
from mxshim.tensor import Array

RunningSum([1, 2]).tolist()
RunningSum.vjp([1, 2])
mxshim.torch.OpModule(RunningSum)

class Scaled(mxshim.StatefulOp):
    def __init__(self, k: int = 1) -> None: ...
    def forward(self, inputs: list[Array], outputs: list[Array], training: bool) -> None: ...

mxshim.register(Scaled)([1], k=2).tolist()
"""


@pytest.mark.slow
@pytest.mark.parametrize("checker", ["mypy", "pyright"])
def test_type_checkers_accept_the_readme(checker, tmp_path):
    pytest.importorskip(checker)
    (tmp_path / "mxshim").symlink_to(Path(mxshim.__file__).parent)
    code = blocks(PAGES[0], "python")[0] + TYPED
    (tmp_path / "readme.py").write_text(f"{code}RunningSum.misspelt\n")
    # Reading PyTorch is most of mypy's time, and the lint already holds mxshim to its types.
    (tmp_path / "mypy.ini").write_text("[mypy]\n[mypy-torch.*]\nfollow_imports = skip\n")
    options = {
        "mypy": ["--follow-imports=silent", "--no-error-summary"],
        "pyright": ["--pythonpath", sys.executable],
    }
    command = [sys.executable, "-m", checker, *options[checker], "readme.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    (error,) = [line for line in output.splitlines() if " error: " in line]
    assert "misspelt" in error
