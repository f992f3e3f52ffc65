"""The manual's Python runs, and its C is quoted from the real headers."""

import re

import pytest
from support import ROOT, run_python

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.name)
def test_python_examples_run(page, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    done = run_python("\n".join(["os.chdir(sys.argv[1])", *blocks(page, "python")]), tmp_path)
    assert "Traceback" not in done.stderr


def test_c_declarations_are_the_headers_own():
    headers = "".join(path.read_text() for path in ROOT.glob("csrc/include/mxshim/*.h"))
    quoted = [block for page in PAGES for block in blocks(page, "c")]
    assert quoted and [block for block in quoted if block not in headers] == []
