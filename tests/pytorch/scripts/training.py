"""Ways to train in parallel, for `torchrun`: training.py DEVICE NAME... prints their losses."""

import json
import os
import sys
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    PrepareModuleInput,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)
from torch.nn.functional import mse_loss
from torch.nn.parallel import DistributedDataParallel

KIND, *NAMES = sys.argv[1:]
RANK, SIZE, LOCAL = (int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK"))
ON_GPU = KIND == "cuda"
DEVICE = torch.device("cuda", LOCAL) if ON_GPU else torch.device("cpu")
STEPS, WIDTH = int(os.environ.get("STEPS", 4)), 32


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())


def blocks(count=2):
    return nn.Sequential(*(Block() for _ in range(count)))


def batch(seed):
    generator = torch.Generator(device=DEVICE).manual_seed(seed)
    x = torch.randn(8, 8, WIDTH, generator=generator, device=DEVICE)
    return x, x.flip(-1)


def train(model, loss_of, **options):
    optimiser = torch.optim.AdamW(model.parameters(), 1e-2, **options)
    for step in range(STEPS):
        loss = loss_of(step)
        loss.backward()
        optimiser.step()
        optimiser.zero_grad()
        yield loss.item()


def regression(model, seed):
    def loss_of(step):
        x, y = batch(100 * step + seed)
        return mse_loss(model(x).float(), y)

    return loss_of


def ddp():
    model = DistributedDataParallel(blocks().to(DEVICE), device_ids=[LOCAL] if ON_GPU else None)

    def loss_of(step):
        with model.no_sync():
            regression(model, RANK + 50)(step).backward()
        return regression(model, RANK)(step)

    return train(model, loss_of, fused=True)


def ddp_float16():
    model = DistributedDataParallel(blocks().to(DEVICE))
    model = torch.compile(model, mode="max-autotune") if ON_GPU else model
    optimiser, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(KIND)
    for step in range(STEPS):
        with torch.autocast(KIND) if ON_GPU else torch.autocast(KIND, torch.float16):
            loss = regression(model, RANK)(step)
        scaler.scale(loss).backward()
        scaler.step(optimiser)
        scaler.update()
        optimiser.zero_grad()
        yield loss.item()


def fsdp_bfloat16():
    with torch.device("meta"):
        model = blocks()
    mesh, policy = init_device_mesh(KIND, (SIZE,)), MixedPrecisionPolicy(torch.bfloat16)
    for module in (*model, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    model.to_empty(device=DEVICE)
    torch.manual_seed(RANK)
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(0, 0.2)
    return train(model, regression(model, RANK))


def sequence_parallel():
    model, mesh = blocks().to(DEVICE), init_device_mesh(KIND, (SIZE,))
    for block in model:
        plan = {
            "norm": SequenceParallel(),
            "up": ColwiseParallel(input_layouts=Shard(1)),
            "down": RowwiseParallel(output_layouts=Shard(1)),
        }
        parallelize_module(block, mesh, plan)
    scatter = PrepareModuleInput(
        input_layouts=Replicate(), desired_input_layouts=Shard(1), use_local_output=True
    )
    parallelize_module(model, mesh, scatter)

    def loss_of(step):
        x, y = batch(step)
        return mse_loss(model(x), y.chunk(SIZE, 1)[RANK])

    return train(model, loss_of)


def fsdp_with_tensor_parallel():
    model = blocks().to(DEVICE)
    mesh = init_device_mesh(KIND, (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
    for block in model:
        parallelize_module(block, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(block, mesh=mesh["dp"])
    fully_shard(model, mesh=mesh["dp"])
    return train(model, regression(model, mesh["dp"].get_local_rank()))


def pipeline():
    model = blocks(SIZE)[RANK].to(DEVICE)
    schedule = Schedule1F1B(PipelineStage(model, RANK, SIZE, DEVICE), 4, mse_loss)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(STEPS):
        (x, y), losses = batch(step), []
        schedule.step(*([x] if RANK == 0 else []), target=y, losses=losses)
        optimiser.step()
        optimiser.zero_grad()
        yield sum(loss.item() for loss in losses)


class Enter(torch.autograd.Function):
    forward = staticmethod(lambda _, x: x)
    backward = staticmethod(lambda _, gradient: summed(gradient))


class Leave(torch.autograd.Function):
    forward = staticmethod(lambda _, x: summed(x))
    backward = staticmethod(lambda _, gradient: gradient)


def summed(x):
    dist.all_reduce(x := x.clone())
    return x


def megatron():
    torch.manual_seed(RANK)
    with DEVICE if ON_GPU else nullcontext():
        model = nn.Sequential(nn.Linear(WIDTH, 16), nn.GELU(), nn.Linear(16, WIDTH, bias=False))

    def twice(x):
        return Leave.apply(model(Enter.apply(x + Leave.apply(model(x)))))

    return train(model, regression(twice, 0))


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=2, **sizes)).to(DEVICE)
    mesh = init_device_mesh(KIND, (SIZE,))
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    torch.manual_seed(RANK)
    tokens = torch.randint(64, (2, 16), device=DEVICE)
    return train(model, lambda _: model(tokens, labels=tokens).loss)


def start():
    if ON_GPU:
        torch.cuda.set_device(DEVICE)
        dist.init_process_group("nccl", device_id=DEVICE)
    else:
        dist.init_process_group("gloo")


def main():
    start()
    for name in NAMES:
        torch.manual_seed(0)
        dist.all_gather_object(losses := [None] * SIZE, list(globals()[name]()))
        if RANK == 0:
            print(json.dumps({"name": name, "losses": losses}), flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
