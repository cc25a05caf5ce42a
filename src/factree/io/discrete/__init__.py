"""Files of discrete models, one module a format."""
