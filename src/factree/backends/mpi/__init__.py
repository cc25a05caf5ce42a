"""The Schur solve with its points split between the ranks of an MPI communicator."""
