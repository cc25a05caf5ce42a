"""Files that all the ranks of a communicator read and write. Only the first rank opens them."""
