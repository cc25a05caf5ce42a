"""A small file of our own in every format that is read, and seeded ways to damage one."""

import io
import json
import re
import zipfile

import numpy as np

import factree as ft
from tests.io.test_bundle_files import BAL
from tests.io.test_discrete_files import ALIST, TEXTS
from tests.io.test_files import PLANAR, SIMILARITIES, SPATIAL
from tests.io.test_g2o_records import ELSEWHERE, IN_G2OPY, PLANES
from tests.io.test_pyfg import PLANAR as RANGES
from tests.robust.test_mixtures import RECORDS
from tests.support.places import ROOT
from tests.support.scenes import pinhole_scene

GRAPHS = {
    "planar.g2o": PLANAR,
    "spatial.g2o": SPATIAL,
    "similar.g2o": SIMILARITIES,
    "mixtures.g2o": RECORDS,
    "toro.graph": "VERTEX2 0 0 0 0\nVERTEX2 1 1 0 0.5\nEDGE2 0 1 1 0 0.25 4 1 5 9 0 0\n",
    "isam.txt": "ODOMETRY 0 1 1 0 0.25 4 1 0 5 0 9\nLANDMARK 1 2 3 4 2 0 2\nBR 0 2 0.5 5 0.1 1\n",
    "euler.txt": "EDGE3 0 1 1 2 3 0.1 0.2 0.3\nPOINT3 1 2 1 2 3 1 0 0 1 0 1\n"
    "EDGE3 1 3 1 0 0 0 0 0\n",
    "lists.txt": "EDGE2 0 1 1 0 1 1 0 0\nEDGE2 1 1 2 0 2 5 5 1 1 0 0\nEDGE2 0 1 2 1 1 2 0 0\n",
    "planes.g2o": PLANES + "".join(f"{line} {weights}\n" for line, weights, _ in ELSEWHERE[6:8]),
    "stereo.g2o": next(text for text in IN_G2OPY if "XYZ2UVU" in text) + "\n",
    "ranges.pyfg": RANGES,
    "problem.bal": BAL,
}
MODELS = {**TEXTS, "n.alist": ALIST, "n.evid": "2\n0 1\n1 2\n"}


def write_samples(folder):
    """Each sample's file, by name. One in a subfolder is part of the COLMAP model there."""
    for name, text in (GRAPHS | MODELS).items():
        (folder / name).write_bytes(text.encode())
    scene = pinhole_scene(count=4)[0]
    (folder / "cameras.g2o").write_text(BAL.replace("500 0.01", "500 0"))
    ft.write(folder / "cameras.g2o", ft.read(folder / "cameras.g2o"))
    ft.write(folder / "bundle.out", ft.read(folder / "problem.bal"))
    for form in ("text", "binary"):
        ft.write(folder / form, scene, format=f"colmap-{form}")
    for path in (ROOT / "tests" / "saved").iterdir():
        if path.name.startswith("from"):
            (folder / path.name).write_bytes(path.read_bytes())
    mixtures = ft.read(folder / "mixtures.g2o")
    ft.save(folder / "mixtures.ft", mixtures)
    ft.save(folder / "colmap.ft", ft.read(folder / "binary"))
    ft.save(folder / "bundler.ft", ft.read(folder / "bundle.out"))
    ft.save(folder / "cameras.ft", ft.read(folder / "cameras.g2o"))
    for name in ("stereo.g2o", "planes.g2o", "ranges.pyfg"):
        ft.save((folder / name).with_suffix(".ft"), ft.read(folder / name))
    ft.save(folder / "solution.ft", ft.solve(ft.read(folder / "spatial.g2o")))
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path for path in paths}


def read(path):
    if path.parent.name in ("text", "binary"):
        return ft.read(path.parent)
    if path.suffix == ".ft":
        return ft.load(path)
    if ".evid" in path.suffixes:
        return ft.discrete.read_evidence(path)
    is_model = any(name.endswith(path.suffixes[0]) for name in MODELS)
    return ft.discrete.read(path) if is_model else ft.read(path)


def use(item, scratch, *, writes=True):
    """Do with what was read what a user would. Returns its size and a number that depends on it."""
    if isinstance(item, dict):
        return len(item), sum(item.values())
    if isinstance(item, ft.discrete.Model):
        return len(item.factors()), item.infer().log_evidence + item.factors()[-1][1].flat[0]
    if isinstance(item, ft.Solution):
        item.covariance(next(iter(item.problem.families.values())).keys(0))
        return repr(item), item.initial_cost
    cost = ft.solve(item, max_iterations=2).initial_cost
    ft.save(scratch / "saved", item)
    if writes:
        ft.write(scratch / "written", item, format=getattr(item.source, "format", None))
    return item.factor_count, cost


ODD_WORDS = (
    *b"0 1 2 7 -1 0.5 1e-320 1e150 1e308 -1e308 1e999 nan inf 2147483648 4294967295".split(),
    *b'9223372036854775808 18446744073709551615 99999999999999999999999 # " ( ) { } ; < >'.split(),
    *(b"", b"\n", b"\xff", b"\0", "é".encode(), "²".encode(), "٣".encode(), b"1_0", b"9" * 5000),
)
ODD_ENTRIES = (None, -1, 0, 1, 3, 2**40, 0.5, 1e308, "", "x", "pose", [], [0], [[]], {}, True)


def _damaged_pieces(pieces, rng):
    a, b = rng.integers(len(pieces), size=2)
    odd = ODD_WORDS[rng.integers(len(ODD_WORDS))]
    pieces[a] = [odd, odd, pieces[b], pieces[a] * 2, b"", pieces[a] + b" " + odd][rng.integers(6)]
    return b"".join(pieces)


def _damaged_entry(entry, rng):
    """JSON with one value changed, at any depth."""
    places = []
    stack = [entry]
    while stack:
        holder = stack.pop()
        for key in holder if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            if isinstance(holder[key], dict | list):
                stack.append(holder[key])
    holder, key = places[rng.integers(len(places))]
    holder[key] = ODD_ENTRIES[rng.integers(len(ODD_ENTRIES))]
    return np.frombuffer(json.dumps(entry).encode(), np.uint8)


def _damaged_archive(content, rng):
    """With sound checksums, or the reader would get no further than those."""
    arrays = dict(np.load(io.BytesIO(content)))
    name = rng.choice([name for name in arrays if arrays[name].size])
    if rng.random() < 0.5 or name == "header":
        arrays["header"] = _damaged_entry(json.loads(arrays["header"].tobytes()), rng)
    else:
        old = arrays[name]
        noisy = np.frombuffer(_damaged_bytes(old.tobytes(), rng), old.dtype).reshape(old.shape)
        others = old[:-1], old[..., :-1], old.ravel(), old[np.newaxis], np.zeros(old.shape, "f4")
        arrays[name] = [noisy, noisy, noisy, *others][rng.integers(8)]
    np.savez(stream := io.BytesIO(), **arrays)
    return stream.getvalue()


def _damaged_bytes(content, rng):
    changed = bytearray(content)
    changed[rng.integers(len(changed))] = rng.choice([0, 1, 2, 127, 255, rng.integers(256)])
    return bytes(changed)


def damaged(content, rng):
    is_archive = zipfile.is_zipfile(io.BytesIO(content))
    if is_archive and rng.random() < 0.8:
        return _damaged_archive(content, rng)
    if b"\0" in content or rng.random() < 0.1:
        return _damaged_bytes(content, rng)
    pattern = rb"[^\n]*\n?" if rng.random() < 0.2 else rb"[\w.+-]+|[^\w.+-]"
    content = _damaged_pieces(re.findall(pattern, content), rng)
    return damaged(content, rng) if content and rng.random() < 0.3 else content
