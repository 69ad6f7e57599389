"""Right and wrong ways to train in parallel, which all take their steps together in one job.

Each yields its model, and then yields after each backward pass. A comment marks each mistake.
"""

import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

dist.init_process_group("nccl")
RANK, SIZE = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
DATA = TensorDataset(torch.randn(64, 6), torch.randint(5, [64]))


def network(*middle):
    return nn.Sequential(nn.Linear(6, 12), nn.GELU(), *middle, nn.Linear(12, 5)).cuda()


def batches(size=8 // SIZE):
    return DataLoader(DATA, size, sampler=DistributedSampler(DATA))


def plain(model, data, forward=None):
    yield model
    for x, y in data:
        cross_entropy((forward or model)(x), y).backward()
        yield


def ddp():
    yield (model := DistributedDataParallel(network(nn.Dropout(), nn.SyncBatchNorm(12))))
    data = iter(batches())
    for x, y in data:
        with model.no_sync():
            cross_entropy(model(x), y).backward()
        x, y = next(data)
        with torch.autocast("cuda", torch.bfloat16):
            cross_entropy(model(x), y).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        if RANK == 0:
            with torch.no_grad():
                model.module.eval()(torch.ones(SIZE, 6)).sum().item()
            model.train()
        yield


def fsdp():
    with torch.device("meta"):
        model = nn.Sequential(nn.Linear(6, 12), nn.GELU(), nn.Linear(12, 5))
    for module in (model[0], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    for layer in model.to_empty(device="cuda")[::2]:
        layer.reset_parameters()
    return plain(model, batches())


def tensor_parallel():
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    model = parallelize_module(network(), init_device_mesh("cuda", (SIZE,)), plan)
    return plain(model, DataLoader(DATA, 8))


def by_hand(reduce=None, model=None):
    yield (model := model or network())
    for x, y in batches():
        cross_entropy(model(x), y).backward()
        (reduce or average)(list(model.parameters()))
        yield


def average(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)
        parameter.grad /= SIZE


def through_python():
    def reduce(parameters):
        flat = torch.cat([parameter.grad.flatten() for parameter in parameters]).bfloat16()
        dist.all_reduce(flat, dist.ReduceOp.AVG, async_op=True).wait()
        pairs = torch.view_as_complex(flat[1:-2].float().view(-1, 2).clone())
        flat *= 0.1 / (flat.norm().item() + pairs.conj().abs().sum().item())
        for parameter, part in zip(parameters, flat.split([72, 12, 60, 5]), strict=True):
            parameter.grad.view(-1)[:] = part

    return by_hand(reduce)


def bypass():
    model = DistributedDataParallel(network())
    return plain(model, batches(), lambda x: model.module(x))  # bypass


def left_out():
    return by_hand(lambda parameters: average(parameters[:-1]))


def sum_for_mean():
    return by_hand(lambda parameters: [dist.all_reduce(p.grad) for p in parameters])  # sum_for_mean


def clipped_early(limit=0.1):
    def reduce(parameters):
        nn.utils.clip_grad_norm_(parameters, limit)  # clipped_early, clipped_idly
        average(parameters)

    return by_hand(reduce)


def clipped_idly():
    return clipped_early(100)


def unequal_start():
    with torch.random.fork_rng():
        torch.manual_seed(RANK)
        return by_hand(model=nn.Linear(6, 5))  # unequal_start


def other_weights():
    with torch.random.fork_rng():
        torch.manual_seed(RANK)
        return plain(fully_shard(network()), batches())


def larger_batch():
    return plain(DistributedDataParallel(network()), batches(8))


def local_statistics():
    return plain(DistributedDataParallel(network(nn.BatchNorm1d(12))), batches())


cases = {name: globals()[name]() for name in sys.argv[1:]}
models = nn.ModuleDict({name: next(case) for name, case in cases.items()})
weights = [{"params": list(model.parameters())} for model in models.values()]
adam = torch.optim.AdamW(weights[:2], 0.01)
sgd = torch.optim.SGD(weights[2:], 0.1)
while True:
    for case in cases.values():
        next(case)
    for optimiser in (adam, sgd):
        optimiser.step()  # left_out
        optimiser.zero_grad()
