"""Runs the Python blocks of each page of the manual, in order, as one program."""

import re
import runpy
import shutil

import pytest

from tests.support.places import DATA, ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))]


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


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
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"/{page.name}" not in prose(PAGES[0])] == []


def test_the_reference_is_current():
    reference = runpy.run_path(ROOT / "docs" / "reference.py")
    written = reference["PAGE"].read_text(encoding="utf-8")
    assert written == reference["text"](), "Run python dev.py reference."
