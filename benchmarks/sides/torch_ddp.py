"""A job in PyTorch: DistributedDataParallel on gloo over loopback, with a thread a rank."""

import os
import sys
from contextlib import nullcontext
from itertools import cycle
from pathlib import Path

import torch
from torch import distributed, nn
from torch.nn import functional

from benchmarks.jobs import llama
from benchmarks.jobs.catalogue import JOBS
from benchmarks.jobs.transformer import BATCH, HEAD_WIDTH, HEADS, SEQUENCE, WIDTH, in_pairs
from benchmarks.sides import torch_llama
from benchmarks.turns import serve


def dense(x, w, b):
    return torch.addmm(b, x, w)


def norm(x, w, b):
    return functional.layer_norm(x, (WIDTH,), w, b)


def classifier(x, weights):
    for layer, pair in enumerate(zip(weights[::2], weights[1::2], strict=True)):
        x = dense(x.relu_() if layer else x, *pair)
    return x


def attention(qkv):
    q, k, v = qkv.view(BATCH, SEQUENCE, 3, HEADS, HEAD_WIDTH).permute(2, 0, 3, 1, 4)
    mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    return mixed.transpose(1, 2).reshape(-1, WIDTH)


def transformer(tokens, weights):
    (table, positions), blocks, last_norm, output = in_pairs(weights)
    x = (functional.embedding(tokens, table) + positions).view(-1, WIDTH)
    for norm1, qkv, mix, norm2, up, down in blocks:
        x = x + dense(attention(dense(norm(x, *norm1), *qkv)), *mix)
        x = x + dense(functional.gelu(dense(norm(x, *norm2), *up), approximate="tanh"), *down)
    return dense(norm(x, *last_norm), *output)


class Model(nn.Module):
    def __init__(self, network, weights):
        super().__init__()
        self.network = network
        # A plain list is much quicker to index than the ParameterList that registers them.
        self.weights = [nn.Parameter(torch.from_numpy(weight)) for weight in weights]
        self.registered = nn.ParameterList(self.weights)

    def forward(self, x):
        return self.network(x, self.weights)


def stepper(name):
    job = JOBS[name]
    model = nn.parallel.DistributedDataParallel(
        Model(transformer if name == "transformer" else classifier, job.initial_weights()),
        gradient_as_bucket_view=True,
        static_graph=True,
    )
    optimiser = torch.optim.SGD(model.parameters(), job.learning_rate, fused=True)
    own = job.batches(distributed.get_rank())
    batches = cycle([(torch.from_numpy(x), torch.from_numpy(y).long()) for x, y in own])

    def step():
        x, labels = next(batches)
        optimiser.zero_grad()
        loss = functional.cross_entropy(model(x), labels)
        loss.backward()
        optimiser.step()
        return loss.item()

    return step


def training(case):
    name, _ = case
    return nullcontext(torch_llama.stepper(name) if name in llama.DTYPES else stepper(name))


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    distributed.init_process_group(
        "gloo",
        init_method=Path(sys.argv[1]).with_name("rendezvous").as_uri(),
        rank=int(os.environ["RANK"]),
        world_size=int(os.environ["WORLD_SIZE"]),
    )
    serve(training)
    distributed.destroy_process_group()
