"""Importing this module tells a process that a launcher started of its place in the job."""

import sys

from replicasim._runtime.launch import abort, environment
from replicasim._support import script_context
from replicasim.errors import LaunchError


def _count_ranks() -> None:
    """Ask MPI for the rank count, which a script may need before its first session."""
    from replicasim._runtime.launch import mpi

    try:
        mpi.join_job()
    except LaunchError as error:
        # One rank reports, and the others must not end the job first.
        sys.exit(f"replicasim: {error}" if environment.first_on_machine() else 0)


if environment.placement() and not environment.launched():
    _count_ranks()

if _place := environment.launched():
    script_context.enter(instance=_place, replicas=_place.size)
    # From the import on, since a rank that fails before its first session would hang the others.
    abort.abort_on_exceptions()
