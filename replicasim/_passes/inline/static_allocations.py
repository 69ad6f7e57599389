"""The storage that exists before any op runs: variables, constants and remote buffers."""

from replicasim._ir.ir import Ir
from replicasim._ir.locations import Placement
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Constant, Variable
from replicasim._passes.inline.emitter import dense_view
from replicasim._program.indirect import Value
from replicasim._program.program import VariableSlot
from replicasim._program.storage import Buffer, Lifetime, View
from replicasim.errors import ProgramError
from replicasim.ops._indexing.shape import Reshape
from replicasim.ops._indexing.slicing import Slice


class StaticAllocations:
    def __init__(self, ir: Ir) -> None:
        self._ir = ir
        self._remote: dict[int, View] = {}
        self.views: dict[Tensor, Value] = {}
        self.variables = tuple(
            self._slot(t) for t in ir.main_graph.tensors if isinstance(t, Variable)
        )

    def view_of(self, t: Tensor) -> Value:
        """The storage of an op's input that no op produced."""
        if t not in self.views:
            if isinstance(t, Variable):
                raise ProgramError(
                    f"'{t.name}' is only the host's handle for a remote or sharded variable. "
                    "Give ops its shard, or what remote_load returns."
                )
            if not isinstance(t, Constant):
                raise ProgramError(
                    f"'{t.name}' has no value: nothing feeds the main graph's inputs."
                )
            placement = t._placement or Placement()
            self.views[t] = Buffer(t.name, t.spec, Lifetime.CONSTANT, placement, t._data).whole()
        return self.views[t]

    def remote(self, buffer_id: int, entry: int | None) -> View:
        """One entry of a remote buffer, or all of them."""
        buffer = self._ir._remote_buffers[buffer_id - 1]
        name, spec = f"remote_buffer_{buffer_id}", buffer._spec
        if buffer_id not in self._remote:
            entries = TensorSpec((buffer.entries, *spec.shape), spec.dtype, spec.meta_shape)
            self._remote[buffer_id] = Buffer(name, entries, Lifetime.REMOTE, Placement()).whole()
        whole = self._remote[buffer_id]
        if entry is None:
            return whole
        row = dense_view(whole, Slice.along(whole.spec.shape, 0, entry, entry + 1), name, spec)
        return dense_view(row, Reshape(spec.shape), f"{name}[{entry}]", spec)

    def _slot(self, variable: Variable) -> VariableSlot:
        grouping = variable.replica_grouping._grouping
        if grouping.replicas != self._ir.replication_factor:
            raise ProgramError.at(
                f"variable '{variable.name}' was grouped over {grouping.replicas} replicas, but "
                f"the Ir now has {self._ir.replication_factor}. Set the replication factor first.",
                variable._source,
            )
        if variable._remote:
            buffer, entry = variable._remote
            if not 0 <= entry < buffer.entries:
                raise ProgramError.at(
                    f"variable '{variable.name}' is at offset {entry}, outside the "
                    f"{buffer.entries} entries of buffer {buffer.remote_buffer_id}.",
                    variable._source,
                )
            view = self.remote(buffer.remote_buffer_id, entry)
        else:
            t = variable if variable._shard is None else variable._shard
            view = Buffer(t.name, t.spec, Lifetime.PERSISTENT, t._placement or Placement()).whole()
            self.views[t] = view
        all_replicas = variable.retrieval_mode == "all_replicas"
        return VariableSlot(
            variable.name, variable.spec, view, grouping, all_replicas, variable._source
        )
