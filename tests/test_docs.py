"""Runs the Python blocks of each page of the manual, in order, as one program."""

import re
import shutil

import pytest

from benchmarks.common import DATA, ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    """A page finds `examples/`, and `data/` if the real data is there, in its working folder."""
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    if DATA.exists():
        (tmp_path / "data").symlink_to(DATA)
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "manual"}
    for block in BLOCK.findall(page.read_text(encoding="utf-8")):
        if '"data/' in block and not DATA.exists():
            pytest.skip(f"the rest of the page needs {DATA}; set FACTREE_DATA")
        exec(compile(block, str(page), "exec"), names)
    assert "ft" in names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\(([^)#:]+)(?:#[^)]*)?\)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
