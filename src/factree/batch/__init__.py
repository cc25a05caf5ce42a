"""One whole solve: a start, a minimisation, a verdict, and the `Solution`."""
