"""The manual's Python runs, and its C is quoted from the real headers."""

import importlib.util
import re

import pytest
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXTRAS = ("dask", "jax", "scipy", "torch")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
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
