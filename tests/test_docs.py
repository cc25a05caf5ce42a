"""Runs the Python blocks of each page of the manual, in order, as one program."""

import re
import runpy
import shutil

import pytest

from tests.support.places import DATA, ROOT

BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.rglob("*.md"))]
WITH_CODE = [page for page in PAGES if BLOCK.search(page.read_text(encoding="utf-8"))]


def name_of(page):
    return page.relative_to(ROOT).as_posix()


def prose(page):
    return BLOCK.sub("", page.read_text(encoding="utf-8"))


@pytest.mark.parametrize("page", WITH_CODE, ids=name_of)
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
        if "import rerun" in block:
            pytest.importorskip("rerun")
        exec(compile(block, str(page), "exec"), names)
    assert "ft" in names


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", prose(page)):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(target).lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


def test_the_index_lists_every_page():
    index = prose(DOCS / "index.md")
    pages = [page.relative_to(DOCS).as_posix() for page in DOCS.glob("*/*.md")]
    assert [page for page in pages if f"({page})" not in index] == []


def test_the_chart_finds_its_figures_in_the_benchmarks():
    pytest.importorskip("matplotlib")
    pictures = runpy.run_path(DOCS / "pictures.py")
    for label, source in pictures["COMPARISONS"].items():
        assert pictures["ratios"](*source), label


def test_the_reference_is_current():
    reference = runpy.run_path(DOCS / "reference.py")
    written = reference["PAGE"].read_text(encoding="utf-8")
    assert written == reference["text"](), "Run python dev.py reference."
