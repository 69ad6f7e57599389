"""The forward pass alone: logits, and greedy text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import replicasim as rs
from replicasim import Tensor, ops
from replicasim._support.arrays import Array
from replicasim.models._blocks import KINDS, Block, kind_of
from replicasim.models._errors import ModelError, PlanError, check_counts
from replicasim.models._parallel import apply_plan
from replicasim.models._parameters import parameters_of
from replicasim.models._pipeline import on_stage, transfer, zeros
from replicasim.models._plan import Mesh, Plan
from replicasim.models._program import ModelProgram
from replicasim.models._weights import Model
from replicasim.ops._casts import in_dtype


class Prediction(ModelProgram):
    """Runs a model, without dropout, on one text of up to `seq` tokens. Use it inside `with`.

    The plan may have tensor and pipeline parallelism. Logits are made for the last `window` tokens.
    """

    def __init__(self, model: Model, plan: Plan, seq: int, *, window: int = 1) -> None:
        if plan.cp * plan.dp > 1:
            raise PlanError(f"One text needs cp and dp of 1, not {plan.cp} and {plan.dp}.")
        check_counts(ModelError, 1, window=window)
        config = replace(model.config, dropout=0, embedding_dropout=0, attention_dropout=0)
        kept = ("tp", "pp", "attention", "dtype", "capacity_factor")
        plan = Plan(**{name: getattr(plan, name) for name in kept})
        super().__init__(mesh := Mesh(config, plan, seq))
        with self.ir.main_graph:
            everyone = self.ir.replica_grouping()
            self._tokens = rs.h2d_stream((seq,), rs.int32, "tokens", equal_within=everyone)
            self._rows = rs.h2d_stream((window,), rs.int32, "rows", equal_within=everyone)
            width = parameters_of(mesh, "head")["tokens"].shape[0]
            self._logits = rs.d2h_stream((window, width), rs.float32, "logits")

            self._network = apply_plan(mesh)
            tables = self._network.tables()
            self._blocks = {kind: Block(kind, self._network, mesh, tables) for kind in KINDS[:2]}
            held: dict[str, Tensor] = {}
            for stage in range(plan.pp):
                (parts,) = mesh.chunks(stage)
                own = {p.name: p for part in parts for p in parameters_of(mesh, part).values()}
                for name in (name for name in own if name not in held):
                    held[name], _ = own[name].variable(name, model.weights, mesh.dtype)
                state = tables | {name: held[name] for name in own}
                on_stage(mesh, stage, state, partial(self._add_stage, stage, parts))

    def _add_stage(self, stage: int, parts: list[str], state: dict[str, Tensor]) -> None:
        mesh = self._mesh
        if stage:
            x = transfer(mesh, zeros(mesh.activation, "nothing"), [(stage - 1, stage)])
        else:
            x = ops.host_load(self._tokens)
        for part in parts:
            given = state | {name: state[p.name] for name, p in parameters_of(mesh, part).items()}
            if part == "head":
                logits = self._network.head(ops.gather(x, ops.host_load(self._rows)), given)
                ops.host_store(self._logits, in_dtype(logits, rs.float32))
                return
            x, _ = self._blocks[kind_of(part)].forward(x, given)
        transfer(mesh, x, [(stage, stage + 1)], receives=False)

    def __enter__(self) -> "Prediction":
        self.session.weights_to_host_on_exit = False
        return super().__enter__()

    def logits(self, tokens: Sequence[int]) -> Array:
        """A row for each of the last `window` tokens: the logits of the token that follows it."""
        text, seq, (window,) = self._checked(list(tokens)), self._mesh.seq, self._rows.shape
        if text.ndim != 1 or not 0 < len(text) <= seq:
            raise ModelError(f"A text must have 1 to {seq} tokens, not the shape {text.shape}.")
        rows = np.arange(len(text) - window, len(text), dtype=np.int32)
        # Shapes are fixed, so the text is padded. Attention never looks ahead at the padding.
        inputs = {self._tokens: np.pad(text, (0, seq - len(text))), self._rows: rows.clip(0)}
        pieces = self._run(inputs)[self._logits][-self._mesh.plan.tp :]
        return np.hstack(list(pieces))[rows >= 0, : self._mesh.config.vocab]

    def generate(self, prompt: Sequence[int], count: int) -> Iterator[int]:
        """The likeliest next token, `count` times or until the model ends the text."""
        tokens, seq = list(prompt), self._mesh.seq
        if len(tokens) + count - 1 > seq:
            raise ModelError(f"{len(tokens)} tokens and {count} more exceed seq ({seq}).")
        for _ in range(count):
            tokens.append(int(self.logits(tokens)[-1].argmax()))
            if tokens[-1] in self._mesh.config.end_tokens:
                return
            yield tokens[-1]
