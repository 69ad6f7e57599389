"""What the page draws: groupings, memory, and the layouts of tensors."""

from collections import Counter

from replicasim._ir.grouping import Grouping
from replicasim._ir.ir import Ir
from replicasim._ir.tensor import Tensor
from replicasim._ir.variables import Variable
from replicasim._passes.pipeline import Compiled
from replicasim._program.program import Program, walk
from replicasim._reports.schedule import Json, describe_grouping
from replicasim._reports.tiles import IpuMemory, TileReport
from replicasim._tiles.cover import Cover

# These bound the page's size, whatever the program's.
MOST_GROUPINGS = 48
MOST_TENSORS = 2000
MOST_PIECES = 50_000
MOST_LIVE = 8


def groupings(program: Program) -> Json:
    """The groupings of the collectives, then the groupings that only variables use."""
    collectives: Counter[Grouping] = Counter()
    for step in walk(program.steps):
        if step.grouping:
            collectives[step.grouping] += len(step.merged) or 1
    variables = Counter(slot.grouping for slot in program.variables)
    found = list(dict.fromkeys([*collectives, *variables])) or [Grouping.strided(program.replicas)]
    drawn = [
        describe_grouping(g) | {"collectives": collectives[g], "variables": variables[g]}
        for g in found[:MOST_GROUPINGS]
    ]
    return {"drawn": drawn, "omitted": len(found) - len(drawn)}


def ipu_memory(memory: IpuMemory) -> Json:
    """One IPU's peaks, and its levels at just the steps where they change."""
    levels = list(zip(memory.fullest_by_step, memory.total_by_step, strict=True))
    live = [(buffer.name, nbytes) for buffer, nbytes in memory.live]
    return {
        "ipu": memory.ipu,
        "peaks": memory.peak.tolist(),
        "fullestTile": memory.fullest_tile,
        "peakStep": memory.fullest_by_step.index(max(memory.fullest_by_step)),
        "steps": len(levels),
        "changes": [(i, *now) for i, now in enumerate(levels) if not i or now != levels[i - 1]],
        "live": live[:MOST_LIVE],
        "otherLive": [len(live[MOST_LIVE:]), sum(nbytes for _, nbytes in live[MOST_LIVE:])],
    }


def tensors(ir: Ir, compiled: Compiled, tiles: TileReport, chosen: Tensor | None) -> Json:
    """Layouts in closed form, from which the page works out any element of a tensor of any size.

    The chosen tensor comes first, then variables, then the rest, each from largest to smallest.
    """
    variables = [t for t in ir.main_graph.tensors if isinstance(t, Variable)]
    ranked = sorted(
        dict.fromkeys([*filter(None, [chosen]), *variables, *compiled.written.tensors]),
        key=lambda t: (t is not chosen, not isinstance(t, Variable), -t.spec.nelms),
    )
    covers, pieces = dict[Cover, int](), 0
    listed: list[Json] = []
    for t in ranked[:MOST_TENSORS]:
        try:
            mapping = tiles.mapping(t)
        except ValueError:
            if t is chosen:
                raise
            continue
        if mapping._cover not in covers:
            if listed and pieces + len(mapping._cover.pieces) > MOST_PIECES:
                continue
            pieces += len(mapping._cover.pieces)
        group = compiled.bundle.get(t)
        is_whole = isinstance(t, Variable) and t._sharded
        listed.append(
            {
                "name": t.id,
                "shape": t.shape,
                "dtype": t.dtype.name,
                "bytes": t.spec.nbytes,
                "layout": [covers.setdefault(mapping._cover, len(covers)), mapping._first_tile],
                "shards": group.reorder.shards if group else 0,
                "isShard": bool(group) and not is_whole,
            }
        )
    return {
        "listed": listed,
        "omitted": len(ranked) - len(listed),
        "covers": [cover.pieces for cover in covers],
    }
