"""An interpreter of uncompiled graphs, for all replicas in one process: the compiler's oracle.

A tensor is an array of addresses into a heap that has a row for each replica, so a view is just
NumPy applied to addresses. Only the kernels of ordinary ops are borrowed from the package. Shards
are consecutive slices, so a program agrees with it only if no result depends on the reorder.
"""

import math
from collections import Counter
from functools import reduce
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

from replicasim._ir.op import ViewOp
from replicasim.ops._control.graph_ops import Conditional, Invocation, Repeat
from replicasim.ops._indexing.slicing import Concat
from replicasim.ops._math.scaled import ScaledAdd
from replicasim.ops._transfers.host import HostLoad, HostStore
from replicasim.ops._transfers.remote import RemoteLoad, RemoteStore
from replicasim.ops.collectives._collective import Grouped
from replicasim.ops.collectives._gather import AllGather, OwnSlice, ShardSlice
from replicasim.ops.collectives._reduce import AllReduce, ReduceScatter

UFUNCS = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def reduced(op, parts):
    """What a collective `op` makes of the members' arrays, taken from left to right."""
    parts = np.asarray(parts)
    dtype = parts.dtype
    if op in ("and", "or"):
        return (np.all if op == "and" else np.any)(parts != 0, axis=0).astype(dtype)
    if op == "mean" and dtype.kind in "iub":
        total = np.asarray(parts.astype(object).sum(axis=0), object)
        means = [abs(n) // len(parts) * (-1 if n < 0 else 1) for n in total.flat]
        return np.array(means, dtype).reshape(total.shape)
    wide = parts.astype(np.float32) if dtype.name.endswith("float16") else parts
    with np.errstate(all="ignore"):
        total = reduce(UFUNCS.get(op, np.add), wide * wide if op == "square_add" else wide)
        return np.asarray(total / len(parts) if op == "mean" else total).astype(dtype)


def scattered(whole, members):
    """A row for each member: the flattened array, padded with zeros."""
    length = -(-whole.size // members)
    return np.pad(whole.reshape(-1), (0, members * length - whole.size)).reshape(members, length)


def gathered(rows, shape):
    return np.reshape(rows, -1)[: math.prod(shape)].reshape(shape)


class Cells(NamedTuple):
    dtype: np.dtype
    addresses: np.ndarray
    constant: bool = False


class Reference:
    """Make it before any session runs the Ir, since sessions change the variables' host data."""

    def __init__(self, ir):
        self.ir, self.replicas = ir, ir.replication_factor
        # The replicas that run the current op: inside a branch, those that took it.
        self.active = list(range(self.replicas))
        self.heaps, self.used = {}, Counter()
        self.remote = {
            b.remote_buffer_id: np.zeros(
                (self.replicas, b.entries, *b.tensor_shape), b.tensor_dtype.as_numpy()
            )
            for b in ir._remote_buffers
        }
        self.variables = {}
        for variable in ir.main_graph.variables:
            grouping = variable.replica_grouping
            rows = variable._data.reshape(grouping.num_groups, *variable.shape)[grouping.assignment]
            if variable._sharded:
                places = map(self._holders(variable), self.active)
                rows = [
                    scattered(row, len(holders))[holders.index(replica)]
                    for replica, (row, holders) in enumerate(zip(rows, places, strict=True))
                ]
            if variable._remote:
                self._entry(variable)[...] = rows
            else:
                self.variables[variable._shard if variable._sharded else variable] = self._new(rows)

    def run(self, inputs):
        """As `Session.run`. Slices of the outputs that nothing stores to are zero."""
        axes = (self.ir.num_host_transfers, self.replicas)
        self.streams = {
            name: np.reshape(inputs[stream], axes + stream.shape)
            if stream in inputs
            else np.zeros(axes + stream.shape, stream.dtype.as_numpy())
            for name, stream in self.ir._streams.items()
        }
        self.transfers = Counter()
        with np.errstate(all="ignore"):
            self._graph(self.ir.main_graph, [])
        leading = tuple(extent for extent in axes if extent > 1)
        return {
            stream: self.streams[name].reshape(leading + stream.shape)
            for name, stream in self.ir._streams.items()
            if stream not in inputs
        }

    def value(self, variable):
        """A variable's value on each replica."""
        if variable._remote:
            rows = self._entry(variable)
        else:
            rows = self._read(self.variables[variable._shard if variable._sharded else variable])
        if not variable._sharded:
            return rows
        return np.stack(
            [gathered(rows[h], variable.shape) for h in map(self._holders(variable), self.active)]
        )

    def _holders(self, variable):
        """A function from a replica to those whose shards make up its value of the variable."""
        groups = variable.replica_grouping.assignment
        count = variable._remote[0]._shards if variable._remote else variable._shard_over

        def holders(replica):
            members = [other for other, group in enumerate(groups) if group == groups[replica]]
            return members[members.index(replica) // count * count :][:count]

        return holders

    def _entry(self, variable):
        buffer, entry = variable._remote
        return self.remote[buffer.remote_buffer_id][:, entry]

    # The heap. Values have a leading axis for the active replicas.

    def _allocate(self, shape, dtype):
        start = self.used[dtype]
        self.used[dtype] = stop = start + int(np.prod(shape))
        heap = self.heaps.setdefault(dtype, np.zeros((self.replicas, 0), dtype))
        if stop > heap.shape[1]:
            self.heaps[dtype] = np.hstack([heap, np.zeros((self.replicas, stop), dtype)])
        return Cells(dtype, np.arange(start, stop).reshape(shape))

    def _read(self, cells):
        flat = self.heaps[cells.dtype][np.ix_(self.active, cells.addresses.reshape(-1))]
        return flat.reshape(len(self.active), *cells.addresses.shape)

    def _write(self, cells, values):
        rows = np.reshape(values, (len(self.active), cells.addresses.size))
        self.heaps[cells.dtype][np.ix_(self.active, cells.addresses.reshape(-1))] = rows

    def _new(self, values):
        values = np.asarray(values)
        cells = self._allocate(values.shape[1:], values.dtype)
        self._write(cells, values)
        return cells

    def _copy(self, cells):
        return self._new(self._read(cells))

    # Graphs.

    def _graph(self, graph, inputs):
        scope = self.variables | dict(zip(graph.inputs, inputs, strict=True))
        for constant in graph.constants:
            scope[constant] = self._new([constant._data] * len(self.active))._replace(constant=True)
        for node in graph._nodes:
            results = self._node(node, [scope[t] for t in node.inputs])
            scope.update(zip(node.outputs, results, strict=True))
        return [scope[t] for t in graph.outputs]

    def _node(self, node, inputs):
        op = node.op
        if isinstance(op, Repeat):
            return self._repeat(op, inputs, len(node.outputs))
        if isinstance(op, Invocation):
            return self._call(op.graph, inputs, op.by_ref)
        if isinstance(op, Conditional):
            return self._conditional(node, inputs)
        if isinstance(op, ViewOp | Concat):
            addresses = [cells.addresses for cells in inputs]
            if isinstance(op, Concat):
                view = Cells(inputs[0].dtype, np.concatenate(addresses, op.axis))
            else:
                view = inputs[0]._replace(addresses=np.asarray(op.view(*addresses)))
            return [view if node.in_place else self._copy(view)]

        values = [self._read(cells) for cells in inputs]
        if isinstance(op, Grouped):
            rows = [[self._collective(node, replica, *values)] for replica in self.active]
        else:
            rows = [
                self._local(node, replica, [value[row, ...].copy() for value in values])
                for row, replica in enumerate(self.active)
            ]
        results = list(zip(*rows, strict=True))
        if node.in_place and not inputs[0].constant:
            self._write(inputs[0], *results)
            return inputs[:1]
        return [self._new(result) for result in results]

    def _call(self, graph, inputs, by_ref=()):
        copies = [self._copy(cells) for cells in inputs]
        outputs = [self._copy(cells) for cells in self._graph(graph, copies)]
        for index in by_ref:
            if not inputs[index].constant:
                self._write(inputs[index], self._read(copies[index]))
        return outputs

    def _repeat(self, op, inputs, carried):
        state = [self._copy(cells) for cells in inputs]
        for _ in range(op.count):
            outputs = self._call(op.graph, state, op.by_ref)
            for index in op.by_ref:
                if not inputs[index].constant:
                    self._write(inputs[index], self._read(state[index]))
            state[:carried] = outputs[:carried]
        return state[:carried]

    def _conditional(self, node, inputs):
        op, outer = node.op, self.active
        results = [self._allocate(t.shape, np.dtype(t.dtype.as_numpy())) for t in node.outputs]
        taken, split = self._read(inputs[0]).reshape(-1), 1 + len(op.then_branch.inputs)
        for graph, arguments, chosen in (
            (op.then_branch, inputs[1:split], taken),
            (op.else_branch, inputs[split:], ~taken),
        ):
            self.active = np.extract(chosen, outer).tolist()
            if self.active:
                for result, output in zip(results, self._call(graph, arguments), strict=False):
                    self._write(result, self._read(output))
        self.active = outer
        return results

    # Ops, for one replica.

    def _collective(self, node, replica, values):
        op, (result,) = node.op, node.outputs
        groups = op.grouping.assignment
        members = [other for other, group in enumerate(groups) if group == groups[replica]]
        own = members.index(replica)
        if isinstance(op, OwnSlice):
            whole = values[self.active.index(replica)]
            return np.split(whole, len(members), op.axis)[own].reshape(result.shape)
        if isinstance(op, ShardSlice):
            return scattered(values[self.active.index(replica)], len(members))[own]
        parts = values[[self.active.index(member) for member in members]]
        if isinstance(op, AllGather):
            if op.output_shape == "meta_shape":
                return gathered(parts, result.shape)
            joins = op.output_shape == "concat" and parts.ndim > 1
            return np.concatenate(list(parts), op.axis) if joins else parts
        assert isinstance(op, AllReduce | ReduceScatter)
        total = reduced(op.reduction.value, parts)
        return total if isinstance(op, AllReduce) else scattered(total, len(members))[own]

    def _local(self, node, replica, inputs):
        op = node.op.prepare(self.ir, *(t.spec for t in node.inputs))
        if isinstance(op, HostLoad | HostStore):
            slot = self.streams[op.stream][self.transfers[op.stream, replica], replica, ...]
            self.transfers[op.stream, replica] += 1
        elif isinstance(op, RemoteLoad | RemoteStore):
            offset = inputs[-1].item() if op.offset is None else op.offset
            slot = self.remote[op.buffer_id][replica, offset, ...]
        elif isinstance(op, ScaledAdd):
            return [_scaled_add(op.factors, *inputs)]
        else:
            return _kernel(op, replica, node.outputs, inputs[op.overwrites :])
        if node.outputs:
            return [slot.copy()]
        slot[...] = inputs[0]
        return []


def _scaled_add(factors, x, y, *tensors):
    wide = np.dtype(np.float32) if x.dtype == np.float16 else x.dtype
    given = iter(tensors)
    a, b = (np.asarray(next(given) if f is None else f).astype(wide).reshape(()) for f in factors)
    return np.asarray(a * x.astype(wide) + b * y.astype(wide)).astype(x.dtype)


def _kernel(op, replica, results, inputs):
    def widened(array):
        widens = op.widens_half and not op.moves_data and array.dtype.name.endswith("float16")
        return array.astype(np.float32) if widens else array

    outputs = [widened(np.zeros(t.shape, t.dtype.as_numpy())) for t in results]
    host = SimpleNamespace(index=replica, reproducible=False, scratch=np.empty)
    for call in list(op.bind(host, *outputs, *map(widened, inputs))):
        call()
    return [out.astype(t.dtype.as_numpy()) for out, t in zip(outputs, results, strict=True)]
