"""The registry of a compiled program's reorders."""

from dataclasses import dataclass, field

from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Variable
from replicasim._program.storage import Buffer
from replicasim._tiles import Reorder, TileMapping


@dataclass(eq=False)
class ShardingGroup:
    """Shards that share one reorder, which is also the host's rearrangement for their variables."""

    id: int
    reorder: Reorder
    # The ids of its shards, and of the variables that are kept as such.
    tensors: list[str] = field(default_factory=list)
    # The storage that holds nothing but one of its shards, or a remote buffer of them.
    buffers: set[Buffer] = field(default_factory=set)


class Bundle:
    def __init__(self) -> None:
        self.groups: list[ShardingGroup] = []
        self._by_tensor: dict[str, ShardingGroup] = {}
        self._by_remote_buffer: dict[int, ShardingGroup] = {}

    def add(self, reorder: Reorder) -> ShardingGroup:
        """A new group, with the next id."""
        self.groups.append(ShardingGroup(len(self.groups), reorder))
        return self.groups[-1]

    def associate(self, tensor_id: str, group: ShardingGroup) -> None:
        self._by_tensor[tensor_id] = group
        group.tensors.append(tensor_id)

    def associate_remote_buffer(self, buffer_id: int, group: ShardingGroup) -> None:
        self._by_remote_buffer[buffer_id] = group

    def get(self, t: Tensor) -> ShardingGroup | None:
        """A tensor's group, found by its own id or else by the remote buffer that it lives in."""
        return self._by_tensor.get(t.id) or self._by_remote_buffer.get(_remote_buffer_id(t))

    def __getitem__(self, t: Tensor) -> ShardingGroup:
        if group := self.get(t):
            return group
        also = f" or its remote buffer {_remote_buffer_id(t)}" if _remote_buffer_id(t) else ""
        raise KeyError(f"There is no reorder for '{t.id}'{also}.")

    def shard_mappings(self) -> dict[Buffer, TileMapping]:
        """Where the reorders put the shards."""
        return {
            buffer: group.reorder.shard_mapping().reshape(buffer.spec.shape)
            for group in self.groups
            for buffer in group.buffers
            if buffer.spec.nelms == group.reorder.shard_size
        }


def _remote_buffer_id(t: Tensor) -> int:
    """0 for a tensor in no remote buffer, since their ids count from 1."""
    return t._remote[0].remote_buffer_id if isinstance(t, Variable) and t._remote else 0
