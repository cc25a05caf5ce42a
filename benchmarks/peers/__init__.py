"""One runner for each solver. All take the same file and report in the same way."""
