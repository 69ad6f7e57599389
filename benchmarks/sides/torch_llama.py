"""The Llama job in PyTorch, for DistributedDataParallel."""

from itertools import cycle

import torch
from torch import distributed, nn
from torch.nn import functional

from benchmarks.jobs import llama
from benchmarks.jobs.llama import CONFIG, OPTIMIZER
from benchmarks.jobs.transformer import BATCH, SEQUENCE
from benchmarks.turns import Step


class Llama(nn.Module):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self.masters = {
            k: nn.Parameter(torch.from_numpy(w)) for k, w in llama.MODEL.weights.items()
        }
        self.registered = nn.ParameterList(self.masters.values())
        rates = CONFIG.rope_base ** -(torch.arange(0, CONFIG.head_size, 2) / CONFIG.head_size)
        angles = torch.outer(torch.arange(SEQUENCE), rates).repeat(1, 2)
        self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)

    def forward(self, tokens):
        weights = {name: master.to(self.dtype) for name, master in self.masters.items()}
        x = functional.embedding(tokens, weights["embedding.tokens"])
        for layer in range(CONFIG.layers):
            x = self._layer(x, lambda name, layer=layer: weights[f"layers.{layer}.{name}.weight"])
        return functional.linear(_norm(x, weights["head.norm.weight"]), weights["head.tokens"])

    def _layer(self, x, weight):
        normed = _norm(x, weight("attention_norm"))
        q, k, v = (
            (normed @ weight(name)).view(BATCH, SEQUENCE, -1, CONFIG.head_size).transpose(1, 2)
            for name in ("query", "key", "value")
        )
        mixed = functional.scaled_dot_product_attention(
            self._rotated(q), self._rotated(k), v, is_causal=True, enable_gqa=True
        )
        x = x + mixed.transpose(1, 2).flatten(2) @ weight("output")
        normed = _norm(x, weight("mlp_norm"))
        active = functional.silu(normed @ weight("gate")) * (normed @ weight("up"))
        return x + active @ weight("down")

    def _rotated(self, x):
        first, second = x.chunk(2, dim=-1)
        return x * self.cos + torch.cat([-second, first], dim=-1) * self.sin


def _norm(x, weight):
    return functional.rms_norm(x, weight.shape, weight, CONFIG.norm_epsilon)


def stepper(name: str) -> Step:
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16}[llama.DTYPES[name]]
    model = nn.parallel.DistributedDataParallel(
        Llama(dtype), gradient_as_bucket_view=True, static_graph=True
    )
    masters = list(model.parameters())
    optimiser = torch.optim.AdamW(
        [
            {"params": [p for p in masters if p.ndim > 1], "weight_decay": OPTIMIZER.weight_decay},
            {"params": [p for p in masters if p.ndim == 1], "weight_decay": 0},
        ],
        OPTIMIZER.learning_rate,
        (OPTIMIZER.beta1, OPTIMIZER.beta2),
        OPTIMIZER.epsilon,
        fused=True,
    )
    batches = cycle([torch.from_numpy(text) for text in llama.batches(distributed.get_rank())])

    def step():
        text = next(batches)
        optimiser.zero_grad()
        logits = model(text[:, :-1]).float()
        loss = functional.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(masters, OPTIMIZER.clip, foreach=True)
        optimiser.step()
        return loss.item()

    return step
