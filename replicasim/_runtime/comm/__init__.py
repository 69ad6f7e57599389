"""Communicators and MPI calls. Only a rank imports these, since that starts MPI."""
