"""What may move: the one dependency graph that every pass uses."""

from collections import defaultdict
from collections.abc import Hashable

from replicasim._compiler.program import Block, walk


def dependencies(block: Block) -> list[set[int]]:
    """For each step, the positions of earlier ones that it must follow.

    A step follows the last writer of each buffer that it uses, and a writer also follows the
    readers since then. An effect counts as a write. A loop or branch does all that its blocks do.
    """
    writer: dict[Hashable, int] = {}
    readers: defaultdict[Hashable, list[int]] = defaultdict(list)
    graph = []
    for position, outer in enumerate(block):
        reads: set[Hashable] = set()
        writes: set[Hashable] = set()
        for step in walk([outer]):
            reads.update(view.buffer for view in step.inputs)
            writes.update(view.buffer for view in step.outputs)
            if step.op.effect is not None:
                writes.add(step.op.effect)

        before = {writer[resource] for resource in reads | writes if resource in writer}
        for resource in writes:
            before.update(readers.pop(resource, ()))
            writer[resource] = position
        for resource in reads - writes:
            readers[resource].append(position)
        graph.append(before)
    return graph
