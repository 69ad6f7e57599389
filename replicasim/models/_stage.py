"""The forward and backward passes of one step, on one pipeline stage."""

from collections import ChainMap
from collections.abc import Iterable, Mapping
from functools import partial

import replicasim as rs
from replicasim import Tensor, ops
from replicasim.models._blocks import Block, graph_over, kind_of
from replicasim.models._loss import cross_entropy
from replicasim.models._parameters import (
    Parameter,
    Values,
    parameters_of,
    summed_gradients,
    working_weights,
)
from replicasim.models._pipeline import transfer, zeros
from replicasim.models._plan import Mesh
from replicasim.models._schedule import Action, Exchange, Loop, Pass, Schedule, chunks_in
from replicasim.models._transformer import Tensors, integers
from replicasim.ops import var_updates
from replicasim.ops._casts import in_dtype

# All that lasts from one action to the next, by name. Loops take it by reference.
State = dict[str, Tensor]

_WIRES = ("activation_in", "activation_out", "gradient_in", "gradient_out")


class Stage:
    """`scale` multiplies the gradient of the sum of the tokens' losses."""

    def __init__(self, mesh: Mesh, number: int, blocks: Mapping[str, Block], scale: float) -> None:
        self.mesh, self.number, self.blocks, self.scale = mesh, number, blocks, scale
        self.chunks, self.schedule = mesh.chunks(number), Schedule(mesh.plan, number)
        self.parameters = {p: parameters_of(mesh, p) for parts in self.chunks for p in parts}

    def by_part(self) -> list[list[Parameter]]:
        """The stage's parameters, each with the first part that reads it."""
        parts = self.parameters.items()
        owners = {p: part for part, own in reversed(parts) for p in own.values()}
        return [[p for p in own.values() if owners[p] == part] for part, own in parts]

    def stashes(self, parts: list[str], part: str) -> dict[str, rs.TensorSpec]:
        """What a part saves. The layers at one depth of all chunks share their stashes."""
        kind = kind_of(part)
        depth = [p for p in parts if kind_of(p) == kind].index(part)
        return {f"stash.{kind}.{depth}.{i}": spec for i, spec in enumerate(self.blocks[kind].saved)}

    def gradients(self, masters: Tensors, inputs: Tensors) -> tuple[Tensor, Values]:
        """The sum of this replica's losses, and its gradients summed over the data group."""
        state = self._initial_state(masters) | dict(inputs)
        self._run(self.schedule.actions, state)
        found: Values = {}
        for parameters in reversed(self.by_part()):
            own = {p: state[f"{p.name}.gradient"] for p in parameters}
            if self.mesh.plan.zero < 2:
                own = summed_gradients(own, self.mesh.reduce_dtype)
            found |= {p: in_dtype(t, rs.float32) for p, t in own.items()}
        return state["loss"], found

    def _initial_state(self, masters: Tensors) -> State:
        mesh, plan = self.mesh, self.mesh.plan
        state = {"loss": ops.init((), rs.float32, "loss")}
        state |= {name: ops.init((), rs.int32, name) for name in ("forwards", "backwards")}
        if plan.pp > 1:
            state |= {name: zeros(mesh.activation, name) for name in _WIRES}
        for parameters in self.by_part():
            own = {p: masters[p.name] for p in parameters}
            weights = own if plan.zero == 3 else working_weights(own, mesh.dtype)
            state |= {p.name: t for p, t in weights.items()}
            for parameter, master in own.items():
                name = f"{parameter.name}.gradient"
                if plan.zero < 2:
                    state[name] = ops.init(parameter.shape, mesh.reduce_dtype, name)
                # A lone pass has nothing to add to, so its shards are made as they are needed.
                elif len(self.schedule.steps) > 1:
                    state[name] = zeros(master.spec, name)
        waiting = [parts for parts in self.chunks if "head" not in parts]
        specs = {k: s for ps in waiting for p in ps for k, s in self.stashes(ps, p).items()}
        for name, spec in specs.items():
            shape = (self.schedule.in_flight, *spec.shape)
            state[name] = ops.init(shape, spec.dtype, name, "undef")
        return state

    def _run(self, actions: Iterable[Action], state: State) -> None:
        for action in actions:
            match action:
                case Loop(body, count):
                    idle = self._idle_layers(body)
                    used = {name: t for name, t in state.items() if not name.startswith(idle)}
                    graph = graph_over(used, "passes", partial(self._run, body))
                    ops.repeat(graph, count, list(used.values()))
                case Exchange():
                    self._exchange(action, state)
                case Pass(chunk, True):
                    _MicroBatch(self, self.chunks[chunk], state, forward=True).forward()
                case Pass(chunk, False):
                    _MicroBatch(self, self.chunks[chunk], state, forward=False).backward()

    def _idle_layers(self, actions: Iterable[Action]) -> tuple[str, ...]:
        """The beginnings of the names that belong to layers which these actions do not run."""
        busy = chunks_in(actions)
        idle = (parts for chunk, parts in enumerate(self.chunks) if chunk not in busy)
        return tuple(f"{part}." for parts in idle for part in parts if kind_of(part) == "layer")

    def _exchange(self, exchange: Exchange, state: State) -> None:
        if exchange.upstream == self.number:
            sent, arrives, receives = "activation_out", "gradient_in", exchange.gradient
        else:
            sent, arrives, receives = "gradient_out", "activation_in", exchange.activation
        arrived = transfer(self.mesh, state[sent], exchange.pairs, receives)
        if receives:
            var_updates.copy_var_update_(state[arrives], arrived)


class _MicroBatch:
    """The next micro-batch's way through one chunk."""

    def __init__(self, stage: Stage, parts: list[str], state: State, forward: bool) -> None:
        self._stage, self._mesh, self._parts, self._state = stage, stage.mesh, parts, state
        counter = state["forwards" if forward else "backwards"]
        place = ops.gather(integers(stage.schedule.tables[forward]), counter)
        ops.add_(counter, integers(1))
        self._index, self._slot = place[0], place[1]
        self._given = dict(state)
        if "samples" in state:
            self._given["samples"] = ops.gather(state["samples"], self._index)
        # The last chunk turns round at once, so what it saves needs no stash.
        self._turns = "head" in parts
        self._saved: dict[str, list[Tensor]] = {}
        self._gathered: Values = {}
        self._head_gradient: Values = {}

    def forward(self) -> None:
        x = self._tokens(0) if "embedding" in self._parts else self._state["activation_in"]
        for part in self._parts:
            block = self._stage.blocks[kind_of(part)]
            x, saved = block.forward(x, self._inputs(part, self._stage.parameters[part]))
            self._save(part, saved)
        if not self._turns:
            var_updates.copy_var_update_(self._state["activation_out"], x)
            return
        loss, gradient = cross_entropy(x, self._tokens(1), self._stage.scale, self._mesh)
        ops.add_(self._state["loss"], loss)
        self.backward(gradient)

    def backward(self, gradient: Tensor | None = None) -> None:
        g = self._state["gradient_in"] if gradient is None else gradient
        for part in reversed(self._parts):
            block, parameters = self._stage.blocks[kind_of(part)], self._stage.parameters[part]
            given = self._inputs(part, {k: p for k, p in parameters.items() if block.reads(k)})
            gradients = block.backward(g, self._restored(part), given)
            self._accumulate(part, {p: gradients[name] for name, p in parameters.items()})
            g = gradients.get("x", g)
        if "embedding" not in self._parts:
            var_updates.copy_var_update_(self._state["gradient_out"], g)

    def _tokens(self, ahead: int) -> Tensor:
        text = ops.gather(self._state["text"], self._index)
        return ops.gather(text.T, self._state["read"] + ahead).flatten()

    def _inputs(self, part: str, parameters: Mapping[str, Parameter]) -> Tensors:
        weights = {p: self._state[p.name] for p in parameters.values()}
        if self._mesh.plan.zero == 3:
            missing = {p: t for p, t in weights.items() if p not in self._gathered}
            weights = self._gathered | working_weights(missing, self._mesh.dtype)
            # FSDP frees a layer's weights after each use, but keeps those outside the layers.
            if kind_of(part) != "layer":
                self._gathered = weights
        given = ChainMap({name: weights[p] for name, p in parameters.items()}, self._given)
        if self._mesh.config.has_dropout:
            is_layer = kind_of(part) == "layer"
            given["depth"] = integers(1 + int(part.removeprefix("layers.")) if is_layer else 0)
        return given

    def _save(self, part: str, saved: list[Tensor]) -> None:
        if self._turns:
            self._saved[part] = saved
            return
        for name, t in zip(self._stage.stashes(self._parts, part), saved, strict=True):
            ops.dynamic_update_(self._state[name], self._slot, t, [0], [1], True)

    def _restored(self, part: str) -> list[Tensor]:
        if self._turns:
            return self._saved[part]
        return [
            ops.dynamic_slice(self._state[name], self._slot, [0], [1], True).reshape_(spec.shape)
            for name, spec in self._stage.stashes(self._parts, part).items()
        ]

    def _accumulate(self, part: str, gradients: Values) -> None:
        # A tied table's two gradients are added here, and travel as one.
        if part == "head" and "embedding" in self._parts:
            shared = self._stage.parameters["embedding"].values()
            self._head_gradient = {p: gradients.pop(p) for p in shared if p in gradients}
        elif part == "embedding":
            gradients |= {p: gradients[p] + t for p, t in self._head_gradient.items()}
        if self._mesh.plan.zero >= 2:
            gradients = summed_gradients(gradients, self._mesh.reduce_dtype)
        for parameter, t in gradients.items():
            if (name := f"{parameter.name}.gradient") in self._state:
                var_updates.accumulate_(self._state[name], t)
            else:
                self._state[name] = in_dtype(t, rs.float32)
