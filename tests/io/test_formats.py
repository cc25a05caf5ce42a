"""The table of formats."""

import pkgutil
import sys
from types import SimpleNamespace
from typing import get_args

import pytest

import factree as ft
from factree.choices import Format
from factree.io.formats import FORMATS, FileFormat


def test_the_command_offers_every_format_and_each_function_exists():
    assert set(get_args(Format)) == set(FORMATS)
    for entry in FORMATS.values():
        for name in filter(None, (entry.reader, entry.writer)):
            assert callable(pkgutil.resolve_name(f"factree.io.{name}"))


def test_a_new_format_is_one_module_and_one_entry(tmp_path, monkeypatch):
    s = ft.Variables("s", float)

    def read(_path, chunks, _options):
        graph = ft.Graph()
        graph.set(s[0], float(b"".join(chunks)))
        return graph

    def write(path, problem, _source):
        path.write_text(str(problem.values[0]))
        return []

    monkeypatch.setitem(sys.modules, "factree.io.csv", SimpleNamespace(read=read, write=write))
    entry = FileFormat("CSV", ".csv", "csv:write", "csv:read", lambda suffix, _: suffix == ".csv")
    monkeypatch.setattr("factree.io.formats.FORMATS", {"csv": entry} | FORMATS)
    (tmp_path / "a.csv").write_text("2.5")
    assert ft.write(tmp_path / "b.csv", ft.read(tmp_path / "a.csv")) == []
    assert (tmp_path / "b.csv").read_text() == "2.5"
    with pytest.raises(ft.FormatError, match="only CSV, g2o"):
        ft.write(tmp_path / "b.ply", ft.Graph())
