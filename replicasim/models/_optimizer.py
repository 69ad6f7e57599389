"""AdamW on float32 master weights, after clipping by the global norm."""

import math
from dataclasses import dataclass
from numbers import Real

import replicasim as rs
from replicasim import Tensor, ops
from replicasim.models._errors import ModelError
from replicasim.models._parameters import Values
from replicasim.models._plan import Mesh
from replicasim.models._transformer import Tensors
from replicasim.models._weights import MOMENTS
from replicasim.ops import var_updates


@dataclass(frozen=True, kw_only=True)
class AdamW:
    """The settings of `torch.optim.AdamW`. Biases and norms do not decay."""

    learning_rate: float = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    weight_decay: float = 0.01
    # The largest norm of the whole model's gradient. Infinity turns clipping off.
    clip: float = 1.0
    # In fp16 only, gradients are this many times larger until the update, so that few underflow.
    loss_scale: float = 1024.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if not isinstance(value, Real):
                raise ModelError(f"{name} must be a number, not {value!r}.")
            if name in ("epsilon", "clip", "loss_scale") and not float(value) > 0:
                raise ModelError(f"{name} must be above 0, not {value!r}.")
            limit = 1 if name.startswith("beta") else math.inf
            if name != "clip" and not 0 <= float(value) < limit:
                raise ModelError(f"{name} must be at least 0 and below {limit}, not {value!r}.")


def loss_scale(optimizer: AdamW, mesh: Mesh) -> float:
    return optimizer.loss_scale if mesh.dtype is rs.float16 else 1.0


def global_norm(gradients: Values, mesh: Mesh) -> Tensor:
    """The norm of the whole model's gradient, from each replica's part of it."""
    plan = mesh.plan
    data_differs = plan.zero > 0 or plan.ep > 1
    group = mesh.ir.replica_grouping() if data_differs else mesh.data.transpose()
    # By the number of members that hold the same values, and must count once together.
    squares: dict[int, list[Tensor]] = {}
    for parameter, gradient in gradients.items():
        copies = plan.tp if parameter.weight.wide_axis is None else 1
        if data_differs and not parameter.is_sharded:
            copies *= parameter.data_group.group_size
        squares.setdefault(copies, []).append(ops.sumsquare(gradient))
    own = ops.add_n([ops.add_n(terms) / copies for copies, terms in squares.items()])
    return ops.sqrt(ops.collectives.replicated_all_reduce(own, "add", group))


def update(optimizer: AdamW, gradients: Values, norm: Tensor, scale: float, state: Tensors) -> None:
    """Change the masters and moments in `state`, given gradients that are `scale` times too big."""
    rate, step = state["learning_rate"], ops.cast(state["step"], rs.float64)
    # In float32, 1 - 0.999 has only four good digits.
    first_bias, second_bias = (
        ops.cast(1 - ops.pow(rs.constant(beta, rs.float64), step), rs.float32)
        for beta in (optimizer.beta1, optimizer.beta2)
    )
    root = ops.sqrt(second_bias)
    epsilon, step_size = root * optimizer.epsilon, -rate * root / first_bias
    decayed = 1 - rate * optimizer.weight_decay
    factor = 1 / (ops.maximum(norm / optimizer.clip, rs.constant(1.0)) * scale)

    for parameter, gradient in gradients.items():
        first, second = (state[f"{parameter.name}.{moment}"] for moment in MOMENTS)
        clipped = gradient * factor
        var_updates.accumulate_moving_average_(first, clipped, optimizer.beta1)
        var_updates.accumulate_moving_average_square_(second, clipped, optimizer.beta2)
        change = var_updates.adam_updater(first, second, epsilon=epsilon)
        kept = decayed if len(parameter.shape) > 1 else 1.0
        ops.scaled_add_(state[parameter.name], change, kept, step_size)
