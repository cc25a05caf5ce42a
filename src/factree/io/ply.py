"""Point clouds and meshes in PLY files, of which only positions and normals are interpreted."""

import codecs
import contextlib
import re
import shutil
import string
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote_from_bytes, unquote_to_bytes

import numpy as np
from numpy.typing import NDArray

from factree.errors import FormatError, MissingPackageError
from factree.io.streams import replacing
from factree.runtime.arrays import Floats

try:
    import plyfile
except ImportError:
    raise MissingPackageError(
        "PLY files need plyfile, which is factree's extra `mapping`: pip install plyfile"
    ) from None

_POSITION = ("x", "y", "z")
_NORMALS = (("nx", "ny", "nz"), ("normal_x", "normal_y", "normal_z"))  # the second is PCL's
_FACE_LISTS = ("vertex_indices", "vertex_index")
_HEADER_BYTES = 1 << 20
_MOST_GROWTH = 16  # of the coordinates, beyond which their type would lose too many digits


def _copy(source: IO[bytes], target: IO[bytes], change: Callable[[bytes], bytes]) -> None:
    """With each line of the header changed."""
    source.seek(0)
    for line in source:
        target.write(change(line) + b"\n")
        if line.strip() == b"end_header":
            break
    shutil.copyfileobj(source, target)


def _escaped(line: bytes) -> bytes:
    """plyfile takes only ASCII with tidy line ends, but comments name people's own files."""
    plain = string.punctuation.replace("%", " \t")
    return quote_from_bytes(line.removeprefix(codecs.BOM_UTF8).rstrip(), plain).encode()


def _parse(path: Path) -> Any:
    """Its tables are copies, so that no memory map keeps the file from being replaced."""
    file = None
    with contextlib.suppress(plyfile.PlyElementParseError):  # triangles are read much faster
        triangles = {"face": dict.fromkeys(_FACE_LISTS, 3)}
        file = plyfile.PlyData.read(path, known_list_len=triangles)
    if file is None:
        file = plyfile.PlyData.read(path)
    for element in file:
        element.data = np.array(element.data)
    return file


def _read(path: Path) -> tuple[Any, bool]:
    """The content, and whether its header is escaped."""
    with path.open("rb") as file:
        header = file.read(_HEADER_BYTES).partition(b"end_header")[0]
    counts = re.findall(rb"element\s+\S+\s+(\d{1,100})", header)
    if sum(map(int, counts)) > path.stat().st_size:
        raise FormatError(f"{path}: it is too short for its header's counts. Is it cut short?")
    try:
        if header.isascii() and not re.search(rb"\s\n", header):
            return _parse(path), False
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, "escaped.ply")
            with path.open("rb") as source, copy.open("wb") as target:
                _copy(source, target, _escaped)
            return _parse(copy), True
    except (plyfile.PlyParseError, ValueError, OverflowError) as error:
        raise FormatError(f"{path}: it is no PLY file, or is damaged ({error}).") from None


class Ply:
    """A file's elements, in memory."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file, self._is_escaped = _read(path)
        self._tables: dict[str, NDArray[Any]] = {own.name: own.data for own in self._file}
        if not {*_POSITION} <= {*self._vertex_properties()}:
            raise FormatError(f"{path}: it has no vertices with x, y and z.")
        properties = {*self._vertex_properties()}
        self._normal = next((names for names in _NORMALS if {*names} <= properties), None)

    def _vertex_properties(self) -> list[str]:
        """Those that are numbers, and not lists."""
        if "vertex" not in self._tables:
            return []
        dtype = self._tables["vertex"].dtype
        return [name for name in dtype.names or () if dtype[name].kind in "iuf"]

    def column(self, name: str) -> NDArray[Any]:
        if name not in (names := self._vertex_properties()):
            raise FormatError(f"{self.path}: its vertices have no {name}, only {', '.join(names)}.")
        return self._tables["vertex"][name]

    def _vectors(self, names: Sequence[str]) -> Floats:
        return np.stack(list(map(self.column, names)), axis=1, dtype=np.float64)

    @property
    def points(self) -> Floats:
        return self._vectors(_POSITION)

    @property
    def normals(self) -> Floats | None:
        return self._vectors(self._normal) if self._normal else None

    def _widen(self, names: Sequence[str]) -> None:
        """Make some properties of the vertices doubles."""
        table = self._tables["vertex"]
        fields = table.dtype.names or ()
        self._tables["vertex"] = table.astype(
            [(name, "f8" if name in names else table.dtype[name]) for name in fields]
        )
        for name in names:
            self._file["vertex"].ply_property(name).val_dtype = "f8"

    def _store(self, names: Sequence[str], vectors: Floats, *, must_widen: bool = False) -> None:
        if must_widen or any(self.column(name).dtype.kind != "f" for name in names):
            self._widen(names)
        for name, column in zip(names, vectors.T, strict=True):
            self._tables["vertex"][name] = column

    def move(self, points: Floats, normals: Floats | None) -> None:
        old_size, new_size = (
            abs(own).max(initial=0, where=np.isfinite(own)) for own in (self.points, points)
        )
        self._store(_POSITION, points, must_widen=new_size > _MOST_GROWTH * old_size)
        if self._normal and normals is not None:
            self._store(self._normal, normals)

    def _layout(self) -> dict[str, list[str]]:
        return {element.name: [p.name for p in element.properties] for element in self._file}

    def extend(self, others: Sequence["Ply"]) -> None:
        """Append the vertices and faces of files that have the same properties."""
        parts = [self, *others]
        for part in parts:
            filled = {name for name, table in part._tables.items() if len(table)}
            if extra := sorted(filled - {"vertex", "face"}):
                raise FormatError(
                    f"{part.path}: only vertices and faces are merged, not {', '.join(extra)}."
                )
            if part._layout() != self._layout():
                raise FormatError(f"{part.path}: its properties differ from those of {self.path}.")
        starts = np.cumsum([0, *(len(part._tables["vertex"]) for part in parts[:-1])])
        vertices = np.concatenate([part._tables["vertex"] for part in parts])
        for name in self._vertex_properties():  # whose types may have been promoted
            self._file["vertex"].ply_property(name).val_dtype = vertices.dtype[name].str[1:]
        self._tables["vertex"] = vertices
        if "face" in self._tables:
            faces = [part._faces_from(start) for part, start in zip(parts, starts, strict=True)]
            self._tables["face"] = np.concatenate(faces)

    def _faces_from(self, start: int) -> NDArray[Any]:
        """The faces, if the vertices counted from `start`."""
        table = self._tables["face"]
        fields = table.dtype.names or ()
        faces = np.empty(
            len(table), [(n, "O" if n in _FACE_LISTS else table.dtype[n]) for n in fields]
        )
        for name in fields:
            if name in _FACE_LISTS:
                self._file["face"].ply_property(name).val_dtype = "i4"
                faces[name] = np.fromiter(
                    (own.astype(np.int64) + start for own in table[name]), object
                )
            else:
                faces[name] = table[name]
        return faces

    def write(self, path: Path) -> None:
        for element in self._file:
            element.data = self._tables[element.name]
        with replacing(path) as stream:
            if not self._is_escaped:
                self._file.write(stream)
                return
            with tempfile.TemporaryDirectory() as folder:
                self._file.write(copy := Path(folder, "escaped.ply"))
                with copy.open("rb") as source:
                    _copy(source, stream, lambda line: unquote_to_bytes(line.rstrip()))
