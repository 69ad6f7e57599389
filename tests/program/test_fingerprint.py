"""Programs that mean different things have different outlines, and equal ones the same."""

import sys
from functools import partial

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._passes.pipeline import compile_ir
from replicasim._program.fingerprint import digest, first_difference, outline
from replicasim._runtime.launch import environment
from replicasim.errors import ProgramError
from tests.harness import store
from tests.processes import ROOT, execute


def built(build, variant):
    ir = rs.Ir(2)
    with ir.main_graph:
        build(variant, rs.variable(np.ones(4), name="a"), rs.variable(np.ones(4), name="b"))
    return ir


def digests(build, variant):
    return [
        digest(part) for part in outline(compile_ir(built(build, variant), rs.Options()).program)
    ]


def through(kernel, x, **attributes):
    return store(ops.custom_op(kernel, name="kernel")(x, **attributes))


def calling(helper):
    return lambda x: helper(x)


def updated_variable(i, a, b):
    w = (a, b)[i]
    ops.scaled_add_(w, ops.collectives.replicated_all_reduce(w))


def remote_variable_entry(i, a, b):
    buffer = rs.remote_buffer((), rs.int32, 2)
    rs.remote_variable(1, buffer, i, name="c")
    rs.remote_variable(2, buffer, 1 - i, name="d")
    store(ops.remote_load(buffer, 0))


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


STRUCTURES = {
    "updated variable": updated_variable,
    "read variable": lambda i, a, b: store((a, b)[i]),
    "operand order": lambda i, a, b: store(b - a if i else a - b),
    "remote entry": remote_variable_entry,
    "kernel": lambda i, a, b: through((lambda x: x + x, lambda x: x * x)[i], a),
    "literal in a kernel": lambda i, a, b: through((lambda x: x + 1, lambda x: x + 2)[i], a),
    "ufunc": lambda i, a, b: through((np.sin, np.cos)[i], a),
    "kernel's helper": lambda i, a, b: through(calling((np.sinh, np.sign)[i]), a),
    "middle of an attribute": lambda i, a, b: through(abs, a, k=np.arange(5000) == 2000 + i),
    "last digit of an attribute": lambda i, a, b: through(abs, a, k=np.array([1 + i * 1e-12])),
    "state of an attribute": lambda i, a, b: through(abs, a, k=np.random.default_rng(i)),
}
DATA = {
    "constant": lambda i, a, b: store(a + np.float32([1, 2, 3, i])),
    "number": lambda i, a, b: store(a + (3 + i)),
    "closure": lambda i, a, b: through(lambda x: x * i, a),
    "default": lambda i, a, b: through(lambda x, k=i: x * k, a),
    "partial": lambda i, a, b: through(partial(np.add, i), a),
    "object": lambda i, a, b: through(Scaler(i), a),
}


@pytest.mark.parametrize("name", STRUCTURES)
def test_what_a_program_does_is_in_its_structure(name):
    first, again, second = (digests(STRUCTURES[name], i) for i in (0, 0, 1))
    assert first == again and first[0] != second[0]


@pytest.mark.parametrize("name", DATA)
def test_values_that_a_program_holds_are_in_its_data(name):
    first, again, second = (digests(DATA[name], i) for i in (0, 0, 1))
    assert first == again and first[0] == second[0] and first[1] != second[1]


def with_sets(_, a, b):
    through(lambda x, tags: x * ("p" in {"p", "q", "r"}), a, tags={"w", "x", "y", "z"})
    _, shard = rs.replica_sharded_variable(np.ones((8, 8)))
    store(ops.collectives.replicated_all_gather(shard))


def test_another_process_finds_the_same_digests():
    code = f"from {__name__} import *; print(digests(with_sets, 0))"
    result = execute(sys.executable, "-c", code, cwd=ROOT, env={"PYTHONHASHSEED": "7"})
    assert result.stdout.strip() == str(digests(with_sets, 0)), result.stderr


@pytest.mark.mpi
def test_ranks_that_update_different_variables_are_refused():
    ir = built(updated_variable, environment.launched().rank % 2)
    with pytest.raises(ProgramError, match="on other tensors"), rs.Session(ir):
        pass


@pytest.mark.mpi
def test_rank_zero_warns_that_its_constants_count(recwarn):
    rank = environment.launched().rank
    with rs.Session(built(DATA["number"], rank)) as session:
        (result,) = session.run().values()
    assert (result == 4).all()
    assert ["rank 1: test_fingerprint.py" in str(w.message) for w in recwarn] == [True] * (
        rank == 0
    )


def test_a_different_choice_of_kernels_is_named_as_such():
    ir = built(lambda _, a, b: store(ops.relu(a * b)), 0)
    programs = (compile_ir(ir, rs.Options(native_kernels=on)).executable for on in (True, False))
    difference = first_difference(*(outline(program).structure for program in programs))
    assert difference == ("native_kernels=True", "native_kernels=False")
