"""A step of training, under any plan."""

from functools import partial
from typing import Any

import numpy as np

import replicasim as rs
from replicasim import Tensor, ops
from replicasim._ir.variables import Variable
from replicasim._support.arrays import Array
from replicasim._support.garbage import collector_paused
from replicasim.models._about import about_training
from replicasim.models._blocks import KINDS, Block
from replicasim.models._errors import ModelError
from replicasim.models._optimizer import AdamW, global_norm, loss_scale, update
from replicasim.models._parallel import apply_plan
from replicasim.models._parameters import Parameter, parameters_of, summed_over_positions
from replicasim.models._pipeline import on_stage, summed_over_ends, zeros
from replicasim.models._plan import Mesh, Plan
from replicasim.models._program import ModelProgram
from replicasim.models._stage import Stage
from replicasim.models._weights import MOMENTS, Model


class Training(ModelProgram):
    """Trains a model on sequences of `seq` tokens. Inside `with`, each `step` takes one batch.

    `seed` decides the dropout masks, which do not depend on the plan.
    """

    def __init__(
        self, model: Model, plan: Plan, seq: int, optimizer: AdamW | None = None, *, seed: int = 0
    ) -> None:
        super().__init__(mesh := Mesh(model.config, plan, seq))
        self._optimizer, self._steps = optimizer or AdamW(), model.steps
        self._first_sample = int(np.random.default_rng(seed).integers(2**32))
        self._scale = loss_scale(self._optimizer, mesh)
        self.ir._about = about_training(mesh)
        self._variables: dict[str, tuple[Parameter, Variable]] = {}
        # What ops see of each variable: its shard, or else itself.
        self._held: dict[str, Tensor] = {}
        with self.ir.main_graph, collector_paused():
            self._add_streams()
            network = apply_plan(mesh)
            tables = network.tables()
            blocks = {kind: Block(kind, network, mesh, tables) for kind in KINDS}
            inputs = tables | {k: ops.host_load(s, f"{k}_data") for k, s in self._inputs.items()}
            for number in range(plan.pp):
                stage = Stage(mesh, number, blocks, self._scale / (plan.global_batch * seq))
                state = inputs | self._add_variables(stage, model)
                on_stage(mesh, number, state, partial(self._add_step, stage, list(inputs)))

    def _add_streams(self) -> None:
        plan, everyone = self._mesh.plan, self.ir.replica_grouping()
        readers = self.ir.replica_grouping(group_size=plan.tp * plan.cp)
        share = (plan.micro_batches, plan.micro_batch)
        streams = [
            # One token more than the model reads, since each token's target is the next.
            ("text", (*share, self._mesh.seq + 1), rs.int32, readers),
            ("learning_rate", (), rs.float32, everyone),
            ("step", (), rs.int32, everyone),
            *[("samples", share, rs.uint32, readers)] * self._mesh.config.has_dropout,
        ]
        self._inputs = {
            name: rs.h2d_stream(shape, dtype, name, equal_within=group)
            for name, shape, dtype, group in streams
        }
        self._loss, self._norm = (rs.d2h_stream((), rs.float32, name) for name in ("loss", "norm"))

    def _add_variables(self, stage: Stage, model: Model) -> dict[str, Tensor]:
        own = {}
        for parameter in (p for parameters in stage.by_part() for p in parameters):
            moments = {f"{parameter.name}.{moment}": model.moments for moment in MOMENTS}
            for name, values in {parameter.name: model.weights, **moments}.items():
                if name not in self._held:
                    variable, self._held[name] = parameter.variable(name, values)
                    self._variables[name] = parameter, variable
                own[name] = self._held[name]
        return own

    def _add_step(self, stage: Stage, inputs: list[str], state: dict[str, Tensor]) -> None:
        mesh, plan = self._mesh, self._mesh.plan
        losses, gradients = stage.gradients(state, {name: state[name] for name in inputs})
        if mesh.splits_sequence:
            gradients = summed_over_positions(gradients, mesh)
        counted = gradients
        if mesh.config.tied and plan.pp > 1:
            table = parameters_of(mesh, "embedding")["tokens"]
            if table in gradients:
                gradients[table] = summed_over_ends(mesh, gradients[table])
            elif plan.pp % 2:
                summed_over_ends(mesh, zeros(self._held[table.name].spec, "no_gradient"))
            counted = {p: t for p, t in gradients.items() if p != table or stage.number == 0}
        norm = global_norm(counted, mesh) / self._scale
        update(self._optimizer, gradients, norm, self._scale, state)

        if stage.number == plan.pp - 1:
            losses = ops.collectives.replicated_all_reduce(losses, "add", mesh.data)
            losses = losses / (plan.global_batch * mesh.seq)
        if plan.pp > 1:
            losses = ops.collectives.replicated_broadcast(losses, plan.pp - 1, mesh.pipeline)
        ops.host_store(self._loss, losses)
        ops.host_store(self._norm, norm)

    def step(self, tokens: Any, learning_rate: float | None = None) -> tuple[float, float]:
        """Train on `(global_batch, seq + 1)` tokens. Gives the mean loss and the unclipped norm."""
        batch, text = self._mesh.plan.global_batch, self._checked(tokens)
        if text.shape != (batch, self._mesh.seq + 1):
            raise ModelError(
                f"A step takes global_batch ({batch}) rows of seq + 1 ({self._mesh.seq + 1}) "
                f"tokens, but these have the shape {text.shape}."
            )
        rate = self._optimizer.learning_rate if learning_rate is None else learning_rate
        if not 0 <= rate < np.inf:
            raise ModelError(f"learning_rate must be at least 0 and finite, not {rate!r}.")
        data = {
            "text": text,
            "learning_rate": np.array(rate, np.float32),
            "step": np.array(self._steps + 1, np.int32),
            "samples": (self._first_sample + self._steps * batch + np.arange(batch)).astype("u4"),
        }
        outputs = self._run({stream: data[name] for name, stream in self._inputs.items()})
        self._steps += 1
        return float(outputs[self._loss][0]), float(outputs[self._norm][0])

    def model(self) -> Model:
        """A copy of the model as it is now, with whole weights and optimiser state."""
        weights: dict[str, Array] = {}
        moments: dict[str, Array] = {}
        for name, (parameter, variable) in self._variables.items():
            whole = parameter.joined(self.session.get_tensor_data(variable))
            (weights if name == parameter.name else moments)[name] = whole
        return Model(self._mesh.config, weights, moments, self._steps)
