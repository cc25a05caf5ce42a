"""Which format a file's name stands for. Nothing heavy is imported here."""

from pathlib import Path

from factree.io.streams import plain_suffix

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
    return BY_SUFFIX.get(plain_suffix(path))
