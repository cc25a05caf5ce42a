"""The `factree` command."""
