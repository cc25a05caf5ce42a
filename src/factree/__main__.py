"""`python -m factree` is the `factree` command."""

from factree.cli.main import main

main()
