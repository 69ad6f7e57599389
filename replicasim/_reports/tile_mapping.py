"""Asking where a tensor's elements are."""

from replicasim._analysis.layouts import Layouts
from replicasim._ir.tensor import Tensor
from replicasim._passes.inline.inliner import inline
from replicasim._passes.sharding import assign_reorders, mapping_of
from replicasim._program.options import Options
from replicasim._support import script_context
from replicasim._tiles import Target, TileMapping


def tile_mapping(t: Tensor, target: Target | None = None) -> TileMapping:
    """Which tile holds each element of `t`, in its Ir as that stands now.

    Later ops can change a layout, so ask once the Ir is complete. The target is by default that of
    a `Session` without options. A sharded variable gives the layout that its shards are cut from.
    """
    if not isinstance(t, Tensor):
        raise TypeError(f"t must be a Tensor, not {type(t).__name__}.")
    if target is None:
        target = script_context.current().overrides.get("target", Target())
    written, bundle = assign_reorders(t.ir, inline(t.ir, Options(target=target)))
    return mapping_of(t, written, bundle, Layouts(written.program, bundle.shard_mappings()))
