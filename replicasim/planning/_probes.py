"""The cost of a layer or of the head on one micro-batch, from a small compiled program."""

from dataclasses import dataclass

from msgspec.structs import replace

import replicasim as rs
from replicasim import Tensor, ops
from replicasim._analysis.lifetimes import Timeline
from replicasim._cost.accelerator import Accelerator
from replicasim._cost.simulation import Simulation
from replicasim._passes.pipeline import compile_steps
from replicasim._program.program import Program
from replicasim._program.storage import Lifetime
from replicasim.models._blocks import Block
from replicasim.models._loss import cross_entropy
from replicasim.models._parallel import apply_plan
from replicasim.models._parameters import parameters_of
from replicasim.models._plan import Mesh
from replicasim.models._program import ModelProgram
from replicasim.ops import var_updates
from replicasim.ops._needed import needed


@dataclass(frozen=True)
class Probe:
    """A forward and a backward pass, which adds to the gradients and sends none of them."""

    seconds: float
    # What its kernels take with no collective beside them.
    compute: float
    # The activations that wait for the backward pass: where they are, and copied into a stash.
    held_bytes: int
    stashed_bytes: int
    # The most that is in use besides the weights and their gradients.
    peak_bytes: int


def probe(mesh: Mesh, kind: str, machine: Accelerator, overlap: str) -> Probe:
    """`kind` is "layer" or "head". The program goes into the mesh's Ir, which must be empty."""
    with mesh.ir.main_graph:
        network = apply_plan(mesh)
        tables = network.tables()
        block, parameters = Block(kind, network, mesh, tables), parameters_of(mesh, kind)
        specs = {name: t.spec for name, t in tables.items()}
        specs |= {name: rs.TensorSpec(p.shape, mesh.dtype) for name, p in parameters.items()}
        specs["samples"] = rs.TensorSpec((network.batch,), rs.uint32)
        specs["depth"] = rs.TensorSpec((), rs.int32)
        given = {name: _lasting(spec) for name, spec in specs.items()}

        y, saved = block.forward(_arriving(mesh.activation), given)
        needed(y)
        turn = _arriving(rs.TensorSpec(y.shape[:1], rs.int32) if kind == "head" else y.spec, "turn")
        loss, g = cross_entropy(y, turn, 1.0, mesh) if kind == "head" else (turn, turn)
        gradients = block.backward(g, saved, given)
        for name, parameter in parameters.items():
            total = _lasting(rs.TensorSpec(parameter.shape, mesh.reduce_dtype))
            var_updates.accumulate_(total, gradients[name])
        needed(gradients["x"])
        needed(loss)

    program = compile_steps(mesh.ir, ModelProgram(mesh).options)
    simulation = Simulation(program, mesh.plan.kernels, overlap)
    undisturbed = simulation.run(replace(machine, overlap_slowdown=0))
    lasting = sum(slot.spec.nbytes for slot in program.variables)
    return Probe(
        simulation.run(machine).step_seconds,
        undisturbed.busiest.compute,
        _held_at_turn(program),
        sum(spec.nbytes for spec in block.saved),
        simulation.memory.total - simulation.most_prefetched_bytes - lasting,
    )


def _lasting(spec: rs.TensorSpec) -> Tensor:
    return rs.variable(_never_read, spec.dtype, shape=spec.shape)


def _never_read() -> None:
    raise AssertionError("A probe is never run.")


def _arriving(spec: rs.TensorSpec, name: str = "x") -> Tensor:
    return ops.init(spec.shape, spec.dtype, name, "undef")


def _held_at_turn(program: Program) -> int:
    timeline = Timeline(program.run)
    (turn,) = (at for buffer, at in timeline.first.items() if buffer.name == "turn")
    return sum(
        buffer.spec.nbytes
        for buffer, first in timeline.first.items()
        if buffer.lifetime is Lifetime.TEMPORARY and first < turn < timeline.last[buffer]
    )
