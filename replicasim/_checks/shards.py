"""Following a member's part of a tensor through the ops that keep its elements in place."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator

from replicasim._checks.finding import Finding, finding
from replicasim._compiler.storage import View
from replicasim._compiler.versions import Version, Versions
from replicasim.ops._remote import RemoteTransfer
from replicasim.ops.collectives._gather import OwnSlice
from replicasim.ops.collectives._reduce import AllReduce, ReduceScatter

# A part's first version, and its length.
Part = tuple[Version, int]


def spread(parts: Iterable[Part], stops_at: Callable[[View], bool]) -> dict[Version, Part]:
    """The versions that are laid out like one of these parts, each with that part."""
    reached = {part[0]: part for part in parts}
    queue = deque(reached)
    while queue:
        version = queue.popleft()
        part = reached[version]
        for user in version.users:
            stops = user.view is not None and stops_at(user.view)
            if user not in reached and not stops and _keeps_places(user, version, part[1]):
                reached[user] = part
                queue.append(user)
    return reached


def _keeps_places(user: Version, source: Version, length: int) -> bool:
    if user.step is None or user.view is None:
        return user.branch is None or source is not user.inputs[-1]
    op, spec = user.step.op, user.view.spec
    if isinstance(op, RemoteTransfer):
        return source is user.inputs[0]
    if not (op.elementwise or isinstance(op, AllReduce) or spec.meta_shape):
        return False
    reads = (view for view, given in zip(user.reads, user.inputs, strict=False) if given is source)
    return spec.nelms == length and any(view.spec.nelms == length for view in reads)


def mixed_orders(versions: Versions) -> Iterator[Finding]:
    cuts = [(v, v.view.spec.nelms) for v in versions.all if v.view and _is_plain_cut(v)]
    plain = spread(cuts, stops_at=lambda view: bool(view.spec.meta_shape))
    for version in versions.all if plain else ():
        step = version.step
        if step is None or version.view is None or version in plain:
            continue
        # An op that only moves data, such as concat, pairs no elements unless it writes a shard.
        operands = step.outputs if step.op.moves_data else step.inputs + step.outputs
        if not (step.op.elementwise or isinstance(step.op, RemoteTransfer)):
            operands = () if step.op.moves_data else step.inputs
        shards = {view.spec.nelms: view for view in reversed(operands) if view.spec.meta_shape}
        for view, given in zip(version.reads, version.inputs, strict=False):
            length = view.spec.nelms
            if given in plain and not view.spec.meta_shape and length > 1 and length in shards:
                cut = plain[given][0].step
                assert cut
                remedy = (
                    "Cut it with ops.collectives.replica_sharded_slice instead."
                    if isinstance(cut.op, OwnSlice)
                    else "Give it configure_output_for_replicated_tensor_sharding=True."
                )
                yield finding(
                    "mixed-shard-order",
                    view.name,
                    step.source,
                    f"{step.op.label} pairs the shard '{shards[length].name}' with '{view.name}', "
                    "a plain slice, but they hold different elements of their tensors.",
                    f"The slice is cut by {cut.op.label} ({cut.source}) as one run, while a shard "
                    "takes some elements from every tile.",
                    remedy,
                )


def _is_plain_cut(version: Version) -> bool:
    op = version.step.op if version.step else None
    if isinstance(op, ReduceScatter):
        return not op.makes_shard and op.grouping.size > 1
    return isinstance(op, OwnSlice) and op.grouping.size > 1
