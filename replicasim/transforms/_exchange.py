"""Contexts that group transfers. On hardware they save time; no value depends on them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from replicasim._ir.context import get_current_graph, in_sequence, io_tiles
from replicasim._ir.node import Node
from replicasim.ops._transfers.host import Transfer
from replicasim.ops._transfers.remote import RemoteCodeLoad, RemoteTransfer
from replicasim.ops._transfers.utility import Init


@contextmanager
def merge_exchange() -> Iterator[None]:
    """Mark stream, remote and code transfers as one exchange. Here they run as written."""
    get_current_graph()
    yield


@contextmanager
def io_tile_exchange(verify_overlap: bool = True) -> Iterator[None]:
    """Place the transfers inside on the IO tiles, as one exchange that can overlap with compute.

    With `verify_overlap`, raises `RuntimeError` on leaving if they cannot be one exchange: they are
    mixed with compute, or one uses another's result.
    """
    graph = get_current_graph()
    start = len(graph._nodes)
    with io_tiles(), merge_exchange(), in_sequence(False):
        yield
    if verify_overlap:
        _check_one_exchange([n for n in graph._nodes[start:] if not isinstance(n.op, Init)])


def _check_one_exchange(nodes: Sequence[Node]) -> None:
    if len(nodes) < 2:
        return
    results = {t for node in nodes for t in node.outputs}
    for node in nodes:
        if not isinstance(node.op, Transfer | RemoteTransfer | RemoteCodeLoad):
            fault = "is not a transfer"
        elif not results.isdisjoint(node.inputs):
            fault = "uses the result of another op there"
        else:
            continue
        raise RuntimeError(
            f"{node.source}: the ops in io_tile_exchange cannot merge into one exchange, because "
            f"{node.op.label} {fault}. Move it out, or pass verify_overlap=False."
        )
