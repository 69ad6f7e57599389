"""Llama 3 8B under FSDP2, as a torchrun script: one sequence of 8,192 tokens on each GPU.

replicasim estimate -n 128 --machine h100 benchmarks/llama_fsdp2.py
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn import functional as F

parser = argparse.ArgumentParser()
SIZES = {"layers": 32, "hidden": 4096, "heads": 32, "kv_heads": 8, "ffn": 14336, "vocab": 128256}
for name, default in (SIZES | {"seq": 8192}).items():
    parser.add_argument(f"--{name.replace('_', '-')}", type=int, default=default)
args = parser.parse_args()
HEAD = args.hidden // args.heads


def linear(inputs, outputs):
    return nn.Linear(inputs, outputs, bias=False)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention_norm, self.ffn_norm = nn.RMSNorm(args.hidden), nn.RMSNorm(args.hidden)
        self.query, self.out = linear(args.hidden, args.hidden), linear(args.hidden, args.hidden)
        self.key, self.value = (linear(args.hidden, args.kv_heads * HEAD) for _ in range(2))
        self.gate, self.up = linear(args.hidden, args.ffn), linear(args.hidden, args.ffn)
        self.down = linear(args.ffn, args.hidden)

    def forward(self, x, cos, sin):
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        q, k = rotated(q, cos, sin), rotated(k, cos, sin)
        h = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(h.transpose(1, 2).flatten(2))
        h = self.ffn_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(args.vocab, args.hidden)
        self.layers = nn.ModuleList(Layer() for _ in range(args.layers))
        self.norm, self.head = nn.RMSNorm(args.hidden), linear(args.hidden, args.vocab)

    def forward(self, tokens):
        x = self.embedding(tokens)
        rates = 500_000.0 ** -torch.arange(0, 1, 2 / HEAD, device=x.device)
        angles = torch.outer(torch.arange(args.seq, device=x.device), rates).repeat(1, 2)
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.head(self.norm(x))


torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl")
with torch.device("meta"):
    model = Llama()
for module in (*model.layers, model):
    fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
model.to_empty(device="cuda")
for parameter in model.parameters():
    nn.init.normal_(parameter, std=0.02)
optimiser = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
for step in range(1000):
    tokens = torch.randint(args.vocab, (1, args.seq + 1), device="cuda")
    loss = F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1).float(), tokens[:, 1:].flatten())
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimiser.step()
    optimiser.zero_grad()
    if dist.get_rank() == 0 and step % 100 == 99:
        print(f"Step {step + 1}: loss {loss.item():.3f}")
