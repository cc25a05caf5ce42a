"""Which format a file's name stands for. Nothing heavy is imported here."""

from pathlib import Path

from factree.io.streams import _OPENERS as COMPRESSORS

BY_SUFFIX = {
    ".bif": "bif",
    ".xml": "xmlbif",
    ".xmlbif": "xmlbif",
    ".bifxml": "xmlbif",
    ".xbif": "xmlbif",
    ".net": "hugin",
    ".hugin": "hugin",
    ".xdsl": "genie",
    ".uai": "uai",
    ".alist": "alist",
}


def format_of(path: Path) -> str | None:
    plain = path.with_suffix("") if path.suffix.lower() in COMPRESSORS else path
    return BY_SUFFIX.get(plain.suffix.lower())
