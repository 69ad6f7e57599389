"""The writer of generated programs: what each statement of a recipe adds to the Ir."""

import math
import random
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

import replicasim as rs
from replicasim import ops
from replicasim.ops import collectives
from replicasim.ops._control.graph_ops import Repeat
from tests.random_shards import write_shards

SHAPES = [(), (1,), (4,), (6,), (6,), (2, 2), (2, 3), (2, 3), (3, 2), (2, 1, 3), (3, 4), (0, 2)]
DTYPES = [[rs.int32], [rs.int32], [rs.int32, rs.int8], [rs.float32], [rs.uint32, rs.float16]]
REDUCTIONS = ["add"] * 14 + ["mean", "mul", "min", "max", "and", "or", "square_add"]
LARGEST = 48


@dataclass
class RandomProgram:
    ir: rs.Ir
    # The inputs of each of several runs.
    runs: list = field(default_factory=list)
    # How often the program uses each feature.
    features: Counter = field(default_factory=Counter)
    # Float results are defined to the bit only under the `reproducible` option.
    has_floats: bool = False


@dataclass
class _Scope:
    # For each tensor in reach, a number for each element, which its aliases share.
    cells: dict
    # The groupings that collectives may use here: inside a branch, those that agree on taking it.
    groupings: list


class Writer:
    def __init__(self, replicas, seed):
        self.seed, self.replicas, self.ir = seed, replicas, rs.Ir(replicas)
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.dtypes = self.random.choice(DTYPES)
        self.program = RandomProgram(self.ir)
        self.program.has_floats = any(dtype.is_floating_point for dtype in self.dtypes)
        # For each input stream, the bounds of its values.
        self.inputs, self.outputs = {}, []
        self.buffers, self.constants, self.next_cell = {}, set(), 0
        # For each tensor, a random number that stays the same when other statements are removed.
        self.tags = {}
        self.groupings = [None, None, self.grouping(), self.grouping()]
        self.scope = _Scope({}, self.groupings)

    def write(self, body, shards):
        with self.ir.main_graph:
            self.statements(body)
            if shards and shards.weights:
                with self.seeded("shards", shards.seed):
                    write_shards(self, shards.weights, shards.detours)
            # Some tensors are left unread, so that their storage dies early.
            for t in list(self.scope.cells):
                if self.tags[t] < 0.4:
                    self.store(t)
            self.store()
        transfers = self.ir.num_host_transfers = max(_transfers(self.ir.main_graph).values())
        leading = tuple(extent for extent in (transfers, self.replicas) if extent > 1)
        self.program.runs = [
            {s: self.data(leading + s.shape, s.dtype, *span) for s, span in self.inputs.items()}
            for _ in range(2)
        ]
        return self.program

    def statements(self, body):
        for kind, seed, *bodies in body:
            with self.seeded(kind, seed):
                getattr(self, kind)(*bodies)

    @contextmanager
    def seeded(self, kind, seed):
        """A statement draws its own numbers, so removing it leaves those of the others alone."""
        outer = self.random, self.numbers
        self.random = random.Random(f"{self.replicas} {self.seed} {kind} {seed}")
        self.numbers = np.random.default_rng(self.random.getrandbits(64))
        yield
        self.random, self.numbers = outer

    # Ingredients.

    def chance(self, probability):
        return self.random.random() < probability

    def note(self, feature, happened=True):
        if happened:
            self.program.features[feature] += 1

    def spec(self):
        return self.random.choice(SHAPES), self.random.choice(self.dtypes)

    def data(self, shape, dtype, low=-9, high=10):
        values = self.numbers.integers(low, high, shape)
        return np.array(values / 7 if dtype.is_floating_point else values).astype(dtype.as_numpy())

    def grouping(self):
        sizes = [size for size in range(1, self.replicas + 1) if self.replicas % size == 0]
        size = self.random.choice(sizes + sizes[1:-1] * 3)
        labels = [replica // size for replica in range(self.replicas)]
        self.random.shuffle(labels)
        order = list(dict.fromkeys(labels))
        return self.ir.replica_grouping_from_assignments([order.index(n) for n in labels])

    def variable(self, make, shape, dtype, *address):
        grouping = self.random.choice(self.groupings)
        groups = (grouping.num_groups,) if grouping and grouping.num_groups > 1 else ()
        self.note("grouped variable", groups)
        mode = self.random.choice(["all_replicas", "all_replicas", "one_per_group"])
        data = self.data(groups + shape, dtype)
        return make(data, *address, dtype=dtype, replica_grouping=grouping, retrieval_mode=mode)

    def buffer(self, number):
        if number not in self.buffers:
            with self.seeded("buffer", number), self.ir.main_graph:
                (shape, dtype), entries = self.spec(), self.random.randint(1, 3)
                self.buffers[number] = rs.remote_buffer(shape, dtype, entries)
                for entry in range(entries):
                    self.variable(rs.remote_variable, shape, dtype, self.buffers[number], entry)
        return self.buffers[number]

    def keep(self, t, cells=None):
        self.tags[t] = self.random.random()
        if cells is None:
            cells = np.arange(self.next_cell, self.next_cell + t.nelms).reshape(t.shape)
            self.next_cell += t.nelms
        if t.nelms <= LARGEST:
            self.scope.cells[t] = np.asarray(cells)
        else:
            self.store(t)
        return t

    def overwritten(self, t, result):
        return self.keep(result, None if t in self.constants else self.scope.cells[t])

    def pick(self):
        tensors = list(self.scope.cells) or [self.load()]
        return self.one_of(tensors[-3:] if self.chance(0.5) else tensors)

    def one_of(self, tensors):
        """A random choice that stays the same when others are removed, which helps shrinking."""
        salt = self.random.random()
        return min(tensors, key=lambda t: hash((salt, self.tags[t])))

    def like(self, shape, dtype):
        found = [t for t in self.scope.cells if (t.shape, t.dtype) == (shape, dtype)]
        return self.one_of(found) if found else self.load(shape, dtype)

    def disjoint(self, tensors):
        cells = [cell for t in tensors for cell in self.scope.cells[t].flat]
        return len(set(cells)) == len(cells) and len(set(tensors)) == len(tensors)

    def streamed(self, shape, dtype, *span):
        stream = rs.h2d_stream(shape, dtype)
        self.inputs[stream] = span
        return ops.host_load(stream)

    # Statements.

    def load(self, *spec):
        spec = spec or self.spec()
        used = [s for s, span in self.inputs.items() if (s.shape, s.dtype) == spec and not span]
        self.note("shared stream", used)
        return self.keep(ops.host_load(used[0]) if used else self.streamed(*spec))

    def store(self, t=None):
        t = self.pick() if t is None else t
        used = [s for s in self.outputs if (s.shape, s.dtype) == (t.shape, t.dtype)]
        if not used or self.chance(0.8):
            self.outputs.append(rs.d2h_stream(t.shape, t.dtype))
            used = self.outputs
        ops.host_store(used[-1], t)

    def weight(self):
        self.keep(self.variable(rs.variable, *self.spec()))

    def constant(self):
        shape, dtype = self.spec()
        self.constants.add(self.keep(rs.constant(self.data(shape, dtype), dtype)))

    def arithmetic(self):
        t = self.pick()
        op = self.random.choice([ops.add, ops.sub, ops.sub, ops.mul])
        self.keep(op(t, self.like(t.shape, t.dtype)))

    def update(self, t=None):
        t = self.pick() if t is None else t
        other = self.like(t.shape if self.chance(0.8) else (), t.dtype)
        self.note("write to a constant" if t in self.constants else "in-place op")
        self.note("overlapping operands", other is not t and not self.disjoint([t, other]))
        self.overwritten(t, ops.add_(t, other))

    def scaled_add(self):
        t = self.pick()
        other = self.like(t.shape, t.dtype)
        if self.scope.groupings and self.chance(0.4):
            self.note("update by a mean")
            group = self.random.choice(self.scope.groupings)
            other = collectives.replicated_all_reduce(other, "mean", group)
        # Powers of two, whose products are exact whether or not they are fused with the sum.
        factors = [1, 2, -0.5, 0.25] if t.dtype.is_floating_point else [1, 2]
        a, b = self.random.choices(factors, k=2)
        self.note("scaled_add")
        if t in self.constants or self.chance(0.3):
            self.keep(ops.scaled_add(t, other, a, b))
        else:
            self.overwritten(t, ops.scaled_add_(t, other, a, b))

    def view(self):
        t = self.pick()
        for _ in range(self.random.randint(1, 3)):
            cells, aliases = self.scope.cells[t], self.chance(0.7)
            kind = self.random.choice(["transpose", "reshape", "slice"])
            if kind == "transpose" or not t.nelms:
                axes = self.random.sample(range(t.rank), t.rank)
                result = (ops.transpose_ if aliases else ops.transpose)(t, axes)
                cells = cells.transpose(axes)
            elif kind == "reshape" or not t.rank:
                shapes = [(t.nelms,), *(s for s in SHAPES if math.prod(s) == t.nelms)]
                result = (ops.reshape_ if aliases else ops.reshape)(t, self.random.choice(shapes))
                strided = np.shares_memory(cells, cells := cells.reshape(result.shape))
                self.note("reshape_ without strides", aliases and not strided)
            else:
                axis = self.random.randrange(t.rank)
                start, step = self.random.randrange(t.shape[axis]), self.random.choice([1, 2, -1])
                result = (ops.slice_ if aliases else ops.slice)(t, start, None, step, axis)
                cells = cells[(slice(None),) * axis + (slice(start, None, step),)]
            self.note(f"{kind}_" if aliases else kind)
            if aliases and t in self.constants:
                self.constants.add(result)
            t = self.keep(result, cells if aliases else None)
        if self.chance(0.3):
            self.update(t)

    def join(self):
        t = self.pick()
        if not t.rank:
            return
        fitting = [
            other
            for other in self.scope.cells
            if (other.rank, other.shape[1:], other.dtype) == (t.rank, t.shape[1:], t.dtype)
        ]
        parts, axis = [t, self.one_of(fitting)], 0
        if t.shape[0] > 1 and t not in self.constants and self.chance(0.4):
            halves = [(1, None), (0, 1)]
            parts = [self.keep(ops.slice_(t, *h), self.scope.cells[t][slice(*h)]) for h in halves]
        elif parts[1].shape == t.shape:
            axis = self.random.randrange(t.rank)
        if not self.disjoint(parts) or self.constants.intersection(parts):
            self.keep(ops.concat(parts, axis))
            return
        self.note("concat_")
        cells = np.concatenate([self.scope.cells[part] for part in parts], axis)
        joined = self.keep(ops.concat_(parts, axis), cells)
        if joined in self.scope.cells and self.chance(0.5):
            self.note("write through concat_")
            self.update(joined)

    def remote(self):
        buffer = self.buffer(self.random.randrange(2))
        offset = self.random.randrange(buffer.entries)
        if self.chance(0.3):
            self.note("remote offset tensor")
            offset = self.streamed((), rs.int32, 0, buffer.entries)
        t = self.like(buffer.tensor_shape, buffer.tensor_dtype)
        kind = self.random.choice(["remote_load", "remote_load_", "remote_store"])
        self.note(kind)
        if kind == "remote_store":
            ops.remote_store(buffer, offset, t)
        elif kind == "remote_load" or t in self.constants:
            self.keep(ops.remote_load(buffer, offset))
        else:
            self.overwritten(t, ops.remote_load_(buffer, offset, t))

    def collective(self):
        if not self.scope.groupings:
            return
        group, op = self.random.choice(self.scope.groupings), self.random.choice(REDUCTIONS)
        size = group.group_size if group else self.replicas
        kind = self.random.choice(["all_reduce", "all_reduce_", "reduce_scatter", "all_gather"])
        self.note(kind)
        self.note("grouping without a stride", group and not group.is_const)
        self.note("strided grouping", group and group.is_const and group.stride > 1)
        # Several of a kind, with other ops between them, give contiguate something to do.
        for _ in range(self.random.randint(1, 3)):
            t = self.pick()
            axis = self.random.randrange(t.rank or 1)
            if t.rank and t.nelms and t.shape[axis] % size == 0 and self.chance(0.15):
                self.note("replicated_slice")
                self.keep(collectives.replicated_slice(t, axis, group))
            elif kind == "all_gather":
                form = self.random.choice(["concat", "new_axis"])
                self.keep(collectives.replicated_all_gather(t, axis, group, form))
            else:
                self.note(f"reduction {op}")
                result = getattr(collectives, f"replicated_{kind}")(t, op, group)
                self.overwritten(t, result) if kind == "all_reduce_" else self.keep(result)
            if self.chance(0.3):
                self.update()

    def graph(self, body, arguments, results=None, by_ref=(), groupings=None):
        """A new graph that takes tensors like `arguments`, and returns some like `results`."""
        outer, graph = self.scope, self.ir.create_empty_graph()
        self.scope = _Scope({}, outer.groupings if groupings is None else groupings)
        with graph:
            for index, t in enumerate(arguments):
                self.keep(rs.graph_input(t.shape, t.dtype, by_ref=index in by_ref))
            self.statements(body)
            for t in results if results is not None else [self.pick(), self.pick()]:
                rs.graph_output(self.like(t.shape, t.dtype))
        self.scope = outer
        return graph

    def arguments(self):
        """Some tensors, and the positions of those to pass by reference."""
        tensors, by_ref = [self.pick() for _ in range(self.random.randint(1, 3))], []
        for index, t in enumerate(tensors):
            apart = tensors.count(t) == 1 and self.disjoint([t, *(tensors[i] for i in by_ref)])
            if apart and self.chance(0.4):
                by_ref.append(index)
        return tensors, by_ref

    def call(self, body):
        arguments, by_ref = self.arguments()
        self.note("call by reference" if by_ref else "call")
        graph = self.graph(body, arguments, by_ref=by_ref)
        for _ in range(self.random.randint(1, 2)):
            for t in ops.call(graph, *arguments):
                self.keep(t)

    def loop(self, body):
        (arguments, by_ref), count = self.arguments(), self.random.choice([0, 1, 2, 2, 3])
        carried = arguments[: self.random.randint(0, len(arguments))]
        self.note("loop by reference" if by_ref else "loop")
        self.note("loop of no iterations", count == 0)
        for t in ops.repeat(self.graph(body, arguments, carried, by_ref), count, *arguments):
            self.keep(t)

    def branch(self, *bodies):
        condition, groupings = self.streamed((), rs.bool, 0, 2), []
        if self.scope.groupings and self.chance(0.6):
            group = self.random.choice(self.scope.groupings)
            op = self.random.choice(["and", "or"])
            condition = collectives.replicated_all_reduce(condition, op, group)
            groupings = [group] if group else self.scope.groupings
        results = [self.pick() for _ in range(self.random.randint(0, 2))]
        arguments = [results + self.arguments()[0] for _ in range(2)]
        before = self.program.features["all_reduce"]
        graphs = [
            self.graph(body, tensors, results, groupings=groupings)
            for body, tensors in zip(bodies, arguments, strict=True)
        ]
        self.note("branch on an equal condition" if groupings else "divergent branch")
        self.note("collective in a branch", self.program.features["all_reduce"] > before)
        for t in ops.conditional(condition, *graphs, *arguments):
            self.keep(t)


def _transfers(graph):
    """At most how often one run of a graph uses each stream."""
    counts = Counter()
    for node in graph._nodes:
        if hasattr(node.op, "stream"):
            counts[node.op.stream] += 1
        for called in node.op.graphs:
            times = node.op.count if isinstance(node.op, Repeat) else 1
            counts.update({stream: n * times for stream, n in _transfers(called).items()})
    return counts
