"""Factor graphs: write a residual as a plain function, get a fast solver.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command
starts without loading the solver.
"""

import lazy_loader

__version__ = "0.2.0"

__getattr__, __dir__, _names = lazy_loader.attach_stub(__name__, __file__)
__all__ = [name for name in _names if name != "range"]  # a star import must not hide the built-in
