"""Expression graphs: recording arithmetic, differentiating it and compiling it."""

from factree.autodiff import ufuncs

ufuncs.register()
