"""Counting a program's collective calls where they reach MPI. For tests marked `mpi`."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

from replicasim import session
from replicasim._passes.pipeline import compile_ir


@contextmanager
def counted_calls():
    """A list of `(name, bytes)`, for each call that sessions opened inside make on this rank."""
    # Importing these starts MPI, which plain pytest must not do.
    from mpi4py import MPI

    from replicasim._runtime.comm import groups

    calls = []

    def counting(name):
        def method(self, sent, received, *rest):
            calls.append((name, max(getattr(sent, "nbytes", 0), received.nbytes)))
            getattr(MPI.Intracomm, name)(self, sent, received, *rest)

        return method

    names = ("Allreduce", "Reduce_scatter_block", "Allgather", "Alltoall")
    Counting = type("Counting", (MPI.Intracomm,), {name: counting(name) for name in names})
    group = groups.MpiGroup
    with patch.object(groups, "MpiGroup", lambda comm, *rest: group(Counting(comm), *rest)):
        yield calls


def message_limit(limit):
    """A context in which new sessions cut their messages into pieces of at most `limit` bytes."""

    def compile_with_limit(ir, options):
        compiled = compile_ir(ir, options)
        return replace(compiled, program=replace(compiled.program, message_limit=limit))

    return patch.object(session, "compile_ir", compile_with_limit)
