"""Graphs in Graphviz format."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from replicasim._ir.graph import Graph
    from replicasim._ir.ir import Ir

_CHECKS_VARIABLE = "POPART_DOT_CHECKS"


def checkpoint(ir: Ir, check: str, save_dir: str | Path | None) -> None:
    """A checkpoint that the user asked for: enabled unless they have chosen others."""
    if save_dir is not None:
        Path(save_dir).mkdir(parents=True, exist_ok=True)
        ir._settings.log_dir = str(save_dir)
    if _CHECKS_VARIABLE not in os.environ and not ir._settings.dot_checks:
        ir._settings.dot_checks = {"ALL"}
    write_if_enabled(ir, check)


def write_if_enabled(ir: Ir, check: str) -> None:
    enabled = {*ir._settings.dot_checks, *os.environ.get(_CHECKS_VARIABLE, "").split(":")}
    if not {name.upper() for name in enabled} & {"ALL", check.upper()}:
        return
    # Gradient graphs have no number in their names, so they take those after the subgraphs'.
    graphs = sorted(ir._graphs.values(), key=lambda graph: graph.name[-1:] not in ("", ")"))
    for number, graph in enumerate(graphs, start=-1):
        path = Path(ir._settings.log_dir, f"{check}_{'r' if number < 0 else number}.dot")
        path.write_text("\n".join(_lines(graph)), encoding="utf-8")


def _lines(graph: Graph) -> Iterator[str]:
    yield f"digraph {_quoted(graph.name or 'main')} {{"
    ids = {t: f"t{number}" for number, t in enumerate(graph.tensors)}
    for t, tensor_id in ids.items():
        yield f"  {tensor_id} [label={_quoted(f'{t.name}: {t.spec}')}];"
    for number, node in enumerate(graph._nodes):
        yield f"  n{number} [shape=box, label={_quoted(f'{node.op.label} at {node.source}')}];"
        yield from (f"  {ids[t]} -> n{number};" for t in node.inputs)
        yield from (f"  n{number} -> {ids[t]};" for t in node.outputs)
    yield "}\n"


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
