"""What an estimate is told about a step of training."""

import math

from replicasim._ir.about import About
from replicasim._ir.grouping import Grouping
from replicasim.models._config import Config
from replicasim.models._plan import Mesh
from replicasim.models._weights import weights_of_part


def about_training(mesh: Mesh) -> About:
    groups = {
        "tensor": mesh.tensor,
        "pipeline": mesh.pipeline,
        "context": mesh.context,
        "expert": mesh.expert,
        "data": mesh.data,
    }
    names: dict[Grouping, str] = {mesh.expert_data._grouping: "experts' data"}
    for grouping in {group._grouping for group in groups.values()}:
        names[grouping] = " and ".join(n for n, g in groups.items() if g._grouping == grouping)
    tokens = mesh.plan.global_batch * mesh.seq
    return About(tokens, tokens * _flops_a_token(mesh.config, mesh.seq), mesh.plan.kernels, names)


def _flops_a_token(config: Config, seq: int) -> float:
    """As MFU counts them: six for each weight in a product, and attention with no mask."""

    def weights(part: str) -> float:
        matrices = (w for w in weights_of_part(config, part).values() if len(w.shape) > 1)
        return sum(
            math.prod(w.shape[w.of_experts :]) * (config.top_k if w.of_experts else 1)
            for w in matrices
        )

    attention = 2 * config.heads * config.head_size * seq
    return 6 * (config.layers * (weights("layers.0") + attention) + weights("head"))
