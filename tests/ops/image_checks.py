"""Checks of when and how an op refuses its arguments."""

import pytest

import replicasim as rs
from replicasim import ops
from replicasim.errors import ProgramError


def tensor(*shape, dtype=rs.float32):
    return ops.host_load(rs.h2d_stream(shape, dtype))


def refused_at_the_call(build, kind, message):
    with rs.Ir().main_graph, pytest.raises(kind, match=message) as caught:
        build()
    if kind is ProgramError:
        caught.match(r"^test_\w+\.py:\d+: \w+\(")


def refused_by_the_session(build, message):
    ir = rs.Ir()
    with ir.main_graph:
        build()
    with pytest.raises(ProgramError, match=rf"^test_\w+\.py:\d+: \w+\(.*{message}"):
        rs.Session(ir)
