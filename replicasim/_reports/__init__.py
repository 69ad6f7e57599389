"""Read-only views of a compiled program or a trace. None needs MPI or values."""
