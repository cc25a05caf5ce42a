"""The linearised problem, solved by eliminating its points first."""
