"""Counting a program's collective calls where they reach MPI. For tests marked `mpi`."""

import re
from contextlib import contextmanager
from unittest.mock import patch

from replicasim._passes import lower
from replicasim.ops.collectives import _reduce


@contextmanager
def counted_calls():
    """A list of `(name, bytes)`, for each call that sessions opened inside make on this rank."""
    # Importing these starts MPI, which plain pytest must not do.
    from mpi4py import MPI

    from replicasim._runtime.comm import groups

    calls = []

    def counting(name):
        def method(self, *arguments):
            calls.append((name, max(getattr(argument, "nbytes", 0) for argument in arguments)))
            getattr(MPI.Intracomm, name)(self, *arguments)

        return method

    # Every method that moves buffers, so that a new collective is counted too.
    moving = re.compile("All|Bcast|Exscan|Gather|Reduce|Scan|Scatter|Sendrecv")
    names = filter(moving.match, dir(MPI.Intracomm))
    Counting = type("Counting", (MPI.Intracomm,), {name: counting(name) for name in names})
    group = groups.MpiGroup
    with patch.object(groups, "MpiGroup", lambda comm, *rest: group(Counting(comm), *rest)):
        yield calls


def message_limit(limit):
    """A context in which new sessions cut their messages into pieces of at most `limit` bytes."""
    return patch.object(lower, "MESSAGE_LIMIT", limit)


def largest_result(limit):
    """A context in which new sessions ask MPI for no reduced result of more than `limit` bytes."""
    return patch.object(_reduce, "LARGEST_RESULT", limit)
