"""A program as the user wrote it, with each tensor's place in it."""

from typing import NamedTuple

from replicasim._ir.tensor import Tensor
from replicasim._program.indirect import Value
from replicasim._program.program import Program


class Inlined(NamedTuple):
    program: Program
    # What each tensor is. One in a graph with several callers is as the first of them has it.
    tensors: dict[Tensor, Value]
