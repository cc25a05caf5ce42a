"""Linear Gaussian graphs and their elimination, in the user's hands."""
