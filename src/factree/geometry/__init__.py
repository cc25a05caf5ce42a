"""The types of variables. Each formula is written once, for floats, arrays and traced values."""
