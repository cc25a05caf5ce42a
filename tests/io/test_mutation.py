"""Every reader on its sample: as people save it, cut short, damaged at random, and made huge."""

import bz2
import codecs
import gzip
import lzma
import re
import shutil

import numpy as np
import pytest

import factree as ft
from tests.support.samples import GRAPHS, MODELS, damaged, read, use, write_samples

MODEL_FILES = "cameras", "images", "points3D"
TEXTS = [*GRAPHS, *MODELS, "cameras.g2o", "bundle.out", *(f"text/{n}.txt" for n in MODEL_FILES)]
BINARIES = [f"binary/{name}.bin" for name in MODEL_FILES]
ARCHIVES = ["from-g2o-1.ft", "mixtures.ft", "colmap.ft", "bundler.ft", "cameras.ft", "solution.ft"]
ARCHIVES += ["stereo.ft", "planes.ft", "ranges.ft"]
COMMENTS = {".bif": "// é", ".net": "% é", ".xml": "<!-- é -->", ".xdsl": "<!-- é -->"}


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    write_samples(folder := tmp_path_factory.mktemp("samples"))
    return folder


@pytest.fixture
def sample(originals, name, tmp_path):
    """A copy in a folder whose name is not ASCII."""
    return shutil.copytree(originals, tmp_path / "données 地図") / name


def result(path, scratch, **options):
    return use(read(path), scratch, **options)


@pytest.mark.parametrize("name", TEXTS)
def test_ordinary_variations_give_the_clean_result(sample, tmp_path):
    text = sample.read_text()
    clean = result(sample, tmp_path)
    first, rest = text.split("\n", 1)
    variations = [
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r"),
        "\ufeff" + text,
        text.rstrip(),
        text.replace("\n", " \t\n") + "\n\n",
        first + "\n" + re.sub(r'("[^"\n]*")| ', lambda found: found[1] or "\t", rest),
        f"{first}\n{COMMENTS.get(sample.suffix, '# é')}\n{rest}",
        first + "\n" + rest.lower() if sample.suffix == ".xdsl" else text.lower(),
        first + "\n" + rest if sample.suffix == ".xdsl" else text.upper(),
    ]
    for number, variation in enumerate(variations):
        sample.write_bytes(variation.encode())
        assert result(sample, tmp_path) == pytest.approx(clean), number


@pytest.mark.parametrize("name", [*TEXTS, *BINARIES, *ARCHIVES])
def test_damage_gives_a_result_or_a_typed_error(name, sample, tmp_path):
    content = sample.read_bytes()
    rng = np.random.default_rng(0)
    refusals = 0
    for _ in range(60 if name in ARCHIVES else 30):
        sample.write_bytes(damaged(content, rng))
        try:
            result(sample, tmp_path, writes=name in ARCHIVES)
        except ft.FactreeError:
            refusals += 1
    assert refusals


@pytest.mark.parametrize("name", TEXTS)
def test_no_lost_or_added_line_goes_unnoticed(name, sample, tmp_path):
    lines = sample.read_text().splitlines(keepends=True)
    (size, _) = result(sample, tmp_path)
    is_counted = name in ("problem.bal", "bundle.out", *MODELS) or "/" in name
    for place in np.unique(np.linspace(0, len(lines), 12).astype(int)):
        for kept in (lines[:place], lines[:place] + lines[place + 1 :]):
            sample.write_text("".join(kept))
            edges = sum(not re.match(r"VERTEX\S*(?<!PRIOR) |FIX|PARAMS", line) for line in kept)
            try:
                found = read(sample)
            except ft.FactreeError:
                continue
            count = len(found) if isinstance(found, dict) else found.factor_count
            assert count == (size if is_counted else edges) or found.notes, place
    sample.write_text("".join(lines) + "what is this\n")
    with pytest.raises(ft.FormatError):
        read(sample)


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_damage_to_a_later_compressed_stream_is_not_the_end(suffix, module, tmp_path):
    first, second = (module.compress(b"EDGE_SE2 %d 9 1 0 0 1 0 0 1 0 1\n" % k) for k in (0, 1))
    (path := tmp_path / f"a.g2o.{suffix}").write_bytes(first + second)
    assert ft.read(path).factor_count == 2
    for place in range(len(second)):
        path.write_bytes(
            first + second[:place] + bytes([~second[place] & 255]) + second[place + 1 :]
        )
        try:
            assert ft.read(path).factor_count == 2
        except ft.FormatError as error:
            refusal = str(error)
    assert "damaged" in refusal


@pytest.mark.parametrize("name", ["a.g2o", "a.bal", "a.bif", "a.xml", "a.uai"])
def test_a_file_that_expands_without_end_is_refused(name, tmp_path):
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(b" " * 999_999 + b"\n") * 40)
    with pytest.raises(ft.LimitError, match="expands to over 200 times"):
        read(path)


@pytest.mark.parametrize("suffix", [".bif", ".net", ".xml", ".xdsl"])
@pytest.mark.parametrize("piece", ["(", "{", "<a>", "/*", '"', "a = ", "variable a {", " "])
def test_endless_nesting_is_refused(suffix, piece, tmp_path):
    (path := tmp_path / f"a{suffix}").write_bytes(codecs.BOM_UTF8 + piece.encode() * 100_000)
    with pytest.raises((ft.FormatError, ft.LimitError)):
        read(path)
