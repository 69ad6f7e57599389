"""Whatever the equality analysis calls equal is bit-equal on real ranks."""

import random

import numpy as np
import pytest
from hypothesis import strategies as st

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives
from replicasim.ops.var_updates import accumulator_zero_, copy_var_update_
from tests.analysis.test_equality import partitions_of, snapshot
from tests.harness import store
from tests.random_programs import for_all, recipes, seeds

LENGTH, TRANSFERS, RUNS = 12, 64, 4


class Drift:
    """Short programs over three variables, which start equal and meet only a few differences.

    In long random programs nearly everything differs for several reasons, which would hide a reason
    that the analysis missed.
    """

    def __init__(self, seeds, replicas):
        self.replicas, self.ir = replicas, rs.Ir(replicas)
        self.ir.num_host_transfers = TRANSFERS
        self.runs, self.watched = [{} for _ in range(RUNS)], []
        with self.ir.main_graph:
            for seed in seeds:
                self.random, self.numbers = random.Random(str(seed)), np.random.default_rng(seed)
                self.write()

    def write(self):
        self.groups = [self.grouping(self.replicas), self.grouping(), self.grouping()]
        self.buffer = rs.remote_buffer((LENGTH,), rs.float32, entries=2)
        self.data = self.stream(self.random.choice(self.groups), (LENGTH,), rs.float32)
        self.shared = self.stream(self.groups[0], (LENGTH,), rs.float32)
        self.choices = self.stream(self.grouping(), (), rs.int32)
        state = [rs.variable(self.numbers.normal(size=LENGTH)) for _ in range(3)]
        for _ in range(self.random.randint(2, 6)):
            self.statement(state, depth=2, may_exchange=True)
            self.watched += map(snapshot, state)

    def grouping(self, size=None):
        size = size or self.random.choice([n for n in range(1, 4) if self.replicas % n == 0][-2:])
        labels = self.random.sample([r // size for r in range(self.replicas)], self.replicas)
        order = list(dict.fromkeys(labels))
        return self.ir.replica_grouping_from_assignments([order.index(n) for n in labels])

    def stream(self, group, shape, dtype):
        stream = rs.h2d_stream(shape, dtype, equal_within=group)
        for inputs in self.runs:
            values = self.numbers.uniform(0, 2, (TRANSFERS, group.num_groups, *shape))
            inputs[stream] = values[:, group.assignment].astype(dtype.as_numpy())
        return stream

    def statement(self, state, depth, may_exchange):
        a, b, c = self.random.sample(state, 3)
        kinds = ["load", "shared", "copy", "add", "zero", "rotate", "remote"]
        kinds += ["load", "part", "part", "rotate"]
        kinds += ["reduce", "gather", "scatter", "slice"] * may_exchange
        kinds += ["loop", "loop", "branch"] * bool(depth)
        group = self.random.choice(self.groups)
        match self.random.choice(kinds):
            case "load":
                copy_var_update_(a, ops.host_load(self.data))
            case "shared":
                copy_var_update_(a, ops.host_load(self.shared))
            case "copy":
                copy_var_update_(a, b)
            case "add":
                ops.add_(a, b)
            case "zero":
                accumulator_zero_(a)
            case "part":
                copy_var_update_(ops.slice_(a, 0, 5), ops.slice(b, 5, 10))
            case "rotate":
                for target, value in zip((a, b, c), [snapshot(t) for t in (b, c, a)], strict=True):
                    copy_var_update_(target, value)
            case "remote":
                ops.remote_store(self.buffer, self.offset(), a)
                ops.remote_load_(self.buffer, self.offset(), b)
            case "reduce":
                collectives.replicated_all_reduce_(a, "mean", group)
            case "gather":
                copy_var_update_(a, collectives.replicated_all_gather(b, group=group)[:LENGTH])
            case "scatter":
                part = collectives.replicated_reduce_scatter(b, "mean", group)
                copy_var_update_(a, ops.concat([part] * group.group_size))
            case "slice":
                part = collectives.replicated_slice(b, group=group)
                copy_var_update_(a, ops.concat([part] * group.group_size))
            case "loop":
                self.replace(state, ops.repeat(self.graph(depth, may_exchange), 3, *state))
            case "branch":
                condition = ops.cast(ops.host_load(self.choices), rs.bool)
                sides = self.graph(depth, False), self.graph(depth, False)
                self.replace(state, ops.conditional(condition, *sides, state, state))

    def offset(self):
        return (
            self.random.randrange(2) if self.random.random() < 0.7 else ops.host_load(self.choices)
        )

    def replace(self, state, values):
        for target, value in zip(state, values, strict=True):
            copy_var_update_(target, value)

    def graph(self, depth, may_exchange):
        graph = self.ir.create_empty_graph()
        with graph:
            state = [rs.graph_input((LENGTH,), rs.float32) for _ in range(3)]
            for _ in range(self.random.randint(1, 2)):
                self.statement(state, depth - 1, may_exchange)
            for t in state:
                rs.graph_output(t)
        return graph


def bits(array):
    return (
        np.where(np.isnan(array), np.nan, array) if array.dtype.kind == "f" else array
    ).tobytes()


def confirmed_claims(ir, snapshots, runs):
    """Into how many sets the analysis divides each snapshot, once the runs have borne it out."""
    with ir.main_graph:
        streams = [store(t) for t in snapshots]
    claims = partitions_of(ir, snapshots)
    with rs.Session(ir) as session:
        for inputs in runs:
            outputs = session.run({stream: inputs[stream] for stream in session.expected_inputs()})
            for t, stream, claim in zip(snapshots, streams, claims, strict=True):
                rows = outputs[stream][0] if ir.num_host_transfers > 1 else outputs[stream]
                for members in claim.sets:
                    assert len({bits(rows[r]) for r in members}) == 1, (t, members)
    return [len(claim.sets) for claim in claims]


@pytest.mark.parametrize("replicas", [3, 4, 6])
def test_programs_with_few_differences(replicas):
    counts = []

    def check(chosen):
        drift = Drift(chosen, replicas)
        counts.extend(confirmed_claims(drift.ir, drift.watched, drift.runs))

    for_all(st.lists(st.tuples(seeds, seeds), min_size=1), check, 20)
    assert 0.3 < np.mean([count == 1 for count in counts]) < 0.9
    assert replicas == 3 or np.mean([1 < count < replicas for count in counts]) > 0.1


@pytest.mark.parametrize("replicas", [3, 4, 6])
def test_programs_full_of_views_and_calls(replicas):
    counts = []

    def check(recipe):
        program = recipe.build()
        with program.ir.main_graph as graph:
            results = [t for node in graph._nodes for t in node.outputs if t.nelms]
            snapshots = [snapshot(t) for t in results]
        counts.extend(confirmed_claims(program.ir, snapshots, program.runs * 2))

    for_all(recipes(replicas), check, 10)
    assert np.mean(np.array(counts) < replicas) > 0.1
