"""Memory that each replica has outside its tiles."""

from __future__ import annotations

import operator
from collections.abc import Iterable

from replicasim import dtypes
from replicasim._ir.context import context
from replicasim._ir.handle import Handle
from replicasim._ir.spec import TensorSpec
from replicasim._ir.tensor import Tensor
from replicasim._support.arrays import Shape
from replicasim._support.source import user_line


class RemoteBuffer(Handle):
    """`entries` slots of one shape and dtype. Each replica has its own."""

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int
    ) -> None:
        self._ir = context.ir
        self._source = user_line()
        self._spec = TensorSpec(tensor_shape, tensor_dtype)
        # The shard count, where `replica_sharded_buffer` stated one.
        self._shards: int | None = None
        self.entries = entries
        self._ir._remote_buffers.append(self)
        self._id = len(self._ir._remote_buffers)

    @property
    def remote_buffer_id(self) -> int:
        """The buffer's number in its Ir, counting from 1."""
        return self._id

    @property
    def tensor_shape(self) -> Shape:
        """The shape of one entry."""
        return self._spec.shape

    @property
    def tensor_dtype(self) -> dtypes.dtype:
        """The dtype of the entries."""
        return self._spec.dtype

    @property
    def entries(self) -> int:
        """The number of entries. It can be set, also after ops use the buffer."""
        return self._entries

    @entries.setter
    def entries(self, entries: int) -> None:
        if operator.index(entries) < 1:
            raise ValueError(f"A buffer's entries must be a positive integer, not {entries}.")
        self._entries = operator.index(entries)

    @property
    def meta_shape(self) -> Shape:
        """The shape of the whole tensor, if the entries are shards."""
        return self._spec.meta_shape

    @meta_shape.setter
    def meta_shape(self, shape: Iterable[int]) -> None:
        self._spec = TensorSpec(self.tensor_shape, self.tensor_dtype, shape)

    def set_remote_buffer_info(
        self, tensor_dtype: dtypes.dtype, tensor_shape: Iterable[int], entries: int
    ) -> None:
        """Replace the dtype, the shape and the number of entries."""
        spec = TensorSpec(tensor_shape, tensor_dtype, self.meta_shape)
        self.entries, self._spec = entries, spec

    def validate_tensor_matches_buffer(self, t: Tensor, num_shards: int = 1) -> None:
        """Raise `ValueError` unless `t` fits an entry, or with several shards, the whole."""
        shape = self.tensor_shape if num_shards == 1 else self.meta_shape
        if t.shape != shape or t.dtype != self.tensor_dtype:
            raise ValueError(
                f"Tensor '{t.name}' ({t.spec}) does not match buffer {self._id} "
                f"({self.tensor_dtype.name} {shape})."
            )

    def __repr__(self) -> str:
        return f"RemoteBuffer[id={self._id} {self._spec} entries={self._entries}]"


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    """A buffer for `ops.remote_load` and `ops.remote_store`."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)
