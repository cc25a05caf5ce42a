"""The optional packages."""

import importlib
from typing import Any

from factree.errors import MissingPackageError


def optional(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise MissingPackageError(
            f"This needs {module}, which is in factree's extra `fusion`: "
            "pip install rosbags pymap3d ruamel.yaml"
        ) from None
