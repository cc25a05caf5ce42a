"""Expression graphs: recording arithmetic, differentiating it and compiling it."""

from factree.autodiff import tables, ufuncs

ufuncs.register()
tables.register()
