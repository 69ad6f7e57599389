"""Ways to train, right and wrong: recorded.py NAME... takes one step of each in turn.

Each model is under its case's name, so a finding tells which case it is about.
"""

import os
import sys
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor import parallel as tp
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.nn.utils import clip_grad_norm_

from replicasim.torch import declare_replicated, declare_split, end_step

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
WIDTH, STEPS = int(os.environ.get("WIDTH", 8)), int(os.environ.get("STEPS", 10))
DATA = torch.Generator()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).relu())  # the block


def named(*layers):
    model = nn.Sequential()
    model.add_module(sys._getframe(1).f_code.co_name, nn.Sequential(*layers or [Block()]))
    return model


def batch(step, part=RANK):
    DATA.manual_seed(100 * step + part)
    return torch.randn(4, 4, WIDTH, generator=DATA, device="cuda")  # the data


def training(model, part=RANK, forward=None, before=None, after=None, optimiser=None):
    optimiser = optimiser or torch.optim.AdamW(model.parameters(), 1e-2)

    def step(number):
        loss = (forward or model)(batch(number, part)).float().square().mean()
        loss.backward()
        before and before(loss)
        optimiser.step()  # the update
        after and after()
        optimiser.zero_grad()
        if RANK == 0:
            print(f"{loss.item():.3f} {next(model.parameters()).detach().sum()}", file=sys.stderr)

    return step


def average(parameters):
    for parameter in parameters:
        dist.all_reduce(parameter.grad)  # by hand
        parameter.grad /= SIZE


def ddp():
    model = DDP(named(Block(), nn.Dropout(0.1), nn.BatchNorm1d(4)).cuda())

    def forward(x):
        with model.no_sync():
            model(x + 1).sum().backward()
        return model(x)

    def before(loss):
        clip_grad_norm_(model.parameters(), 1.0)
        dist.all_reduce(loss.detach())

    optimiser = torch.optim.AdamW(model.parameters(), fused=True)
    return training(model, forward=forward, before=before, optimiser=optimiser)


def zero():
    model = DDP(named(), gradient_as_bucket_view=True, find_unused_parameters=True)
    return training(model, optimiser=ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam))


def fsdp(outputs=4):
    with torch.device("meta"):
        model = named(Block(), Block(), nn.Linear(WIDTH, outputs))
    for module in (*model[0], model):
        fully_shard(module, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    model.to_empty(device="cuda")
    for parameter in model.parameters():
        parameter.detach().to_local().normal_(0, 0.2)
    return training(model, before=lambda _: clip_grad_norm_(model.parameters(), 1.0))


def uneven_fsdp():
    return fsdp(outputs=3)


def split_sequences(model, mesh):
    for block in model[0]:
        plan = {
            "norm": tp.SequenceParallel(),
            "up": tp.ColwiseParallel(input_layouts=Shard(1)),
            "down": tp.RowwiseParallel(output_layouts=Shard(1)),
        }
        tp.parallelize_module(block, mesh, plan)
    layouts = {"input_layouts": Replicate(), "desired_input_layouts": Shard(1)}
    tp.parallelize_module(model, mesh, tp.PrepareModuleInput(**layouts, use_local_output=True))


def sequence_parallel():
    split_sequences(model := named(), init_device_mesh("cuda", (SIZE,)))
    return training(model, part=0)


def fsdp_with_tensor_parallel():
    model = named(Block(), Block())
    mesh = init_device_mesh("cuda", (SIZE // 2, 2), mesh_dim_names=("dp", "tp"))
    plan = {"up": tp.ColwiseParallel(), "down": tp.RowwiseParallel()}
    for block in model[0]:
        fully_shard(tp.parallelize_module(block, mesh["tp"], plan), mesh=mesh["dp"])
    return training(model, part=RANK // 2)


def summed(x, group):
    dist.all_reduce(x := x.clone(), group=group)
    return x


def split_by_hand(name, sums_gradient):
    mesh = init_device_mesh("cuda", (SIZE // 2, 2))

    class Enter(torch.autograd.Function):
        forward = staticmethod(lambda _, x: x)
        backward = staticmethod(lambda _, g: summed(g, mesh.get_group(1)) if sums_gradient else g)

    class Leave(torch.autograd.Function):
        forward = staticmethod(lambda _, x: summed(x, mesh.get_group(1)))
        backward = staticmethod(lambda _, g: g)

    class Parallel(Block):
        def forward(self, x):
            hidden = self.up(Enter.apply(self.norm(x))).relu()
            return x + Leave.apply(hidden @ self.down.weight.T) + self.down.bias

    torch.manual_seed(RANK % 2)
    model = nn.Sequential()
    model.add_module(name, block := Parallel())
    for bias in (block.up.bias, block.down.bias):
        nn.init.zeros_(bias)
    wrapped = DDP(model, process_group=mesh.get_group(0))
    return training(wrapped, part=RANK // 2)


def megatron():
    return split_by_hand("megatron", sums_gradient=True)


def sharded_by_hand():
    model = named(nn.Linear(WIDTH, WIDTH, bias=False))
    (weight,) = model.parameters()
    shard = nn.Parameter(weight.detach().chunk(SIZE)[RANK].clone())

    def before(_):
        shard.grad = torch.empty_like(shard)
        dist.reduce_scatter_tensor(shard.grad, weight.grad, dist.ReduceOp.AVG)
        weight.grad = None

    def after():
        dist.all_gather_into_tensor(weight.data, shard.data)

    return training(model, before=before, after=after, optimiser=torch.optim.Adam([shard]))


def other_calls():
    """The sizes differ between the ranks, and only the root has some of the tensors."""
    model = named(nn.Linear(WIDTH, WIDTH))
    rows = torch.ones(SIZE * (RANK + 1), WIDTH)

    def before(loss):
        average(model.parameters())
        counts = [rank + 1 for rank in range(SIZE)]
        dist.all_to_all_single(torch.empty(sum(counts), WIDTH), rows, counts, [RANK + 1] * SIZE)
        parts = [torch.empty(()) for _ in range(SIZE)] if RANK == 0 else None
        dist.gather(loss := loss.detach(), parts)
        dist.scatter(loss, parts)
        dist.reduce(loss, 0)
        dist.all_gather_object([None] * SIZE, "x" * RANK)
        dist.barrier()
        work = dist.all_to_all(list(torch.empty(SIZE, 2)), list(torch.ones(SIZE, 2)), async_op=True)
        while not work.is_completed():
            pass

    return training(model, before=before)


def declared_split():
    declare_split(model := named())
    return training(model)


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = DDP(LlamaForCausalLM(LlamaConfig(vocab_size=32, num_hidden_layers=1, **sizes)))
    return training(model, forward=lambda x: model(t := x[0].abs().long(), labels=t).loss)


def pipeline():
    """Its stages have the same names and the same first values."""
    model = Block()
    mesh = init_device_mesh("cuda", (2, SIZE // 2), mesh_dim_names=("pp", "dp"))
    stage, device = mesh.get_local_rank("pp"), torch.device("cuda")
    part = PipelineStage(model, stage, 2, device, group=mesh.get_group("pp"))
    schedule = Schedule1F1B(part, 4, nn.functional.mse_loss)
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def step(number):
        x = batch(number, mesh.get_local_rank("dp"))
        schedule.step(*([] if stage else [x]), target=x.flip(-1))
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad, dist.ReduceOp.AVG, mesh.get_group("dp"))
        optimiser.step()
        optimiser.zero_grad()

    return step


def bypass():
    model = DDP(named())

    def forward(x):
        return model.module(x)  # the bypass

    return training(model, forward=forward)


def left_out():
    model = named()
    optimiser = torch.optim.SGD(model.parameters(), 0.1)

    def step(number):
        model(batch(number)).square().sum().backward()
        average(list(model.parameters())[:-1])
        optimiser.step()  # the update without a reduction
        optimiser.zero_grad()

    return step


def unsummed():
    return split_by_hand("unsummed", sums_gradient=False)


def through_python():
    """The count happens to be equal on all ranks."""
    model = named(nn.Linear(WIDTH, WIDTH, bias=False))
    (weight,) = model.parameters()

    def step(number):
        model(x := batch(number)).sum().backward()
        average([weight])
        count = x.isfinite().float().sum().item()  # the coincidence
        weight.data -= weight.grad * (0.1 / count)  # scaled in Python
        if x.sum().item() > 1e9:  # the decision
            weight.data.zero_()

    return step


def summed_again():
    model = DDP(named(nn.Linear(WIDTH, WIDTH, bias=False)))

    def before(loss):
        dist.all_reduce(next(model.parameters()).grad)  # the second sum
        # Twice too, but it is only printed.
        dist.all_reduce(loss.detach())
        dist.all_reduce(loss.detach())

    return training(model, before=before)


def equal_so_far():
    """Each rank adds noise of its own, which is still too small to change a weight."""
    model = DDP(named(nn.Linear(WIDTH, WIDTH, bias=False)))

    def after():
        next(model.parameters()).data.add_(batch(0)[0, 0] * 1e-30)  # the noise

    return training(model, after=after)


def clipped_early():
    model = named()

    def before(_):
        clip_grad_norm_(model.parameters(), 1.0)  # the early clip
        average(model.parameters())

    return training(model, before=before)


def marked():
    """It has no optimiser, and its first values differ."""
    torch.manual_seed(RANK)
    model = named(nn.Linear(WIDTH, WIDTH, bias=False))
    declare_replicated(model)

    def step(number):
        model(batch(number)).sum().backward()
        for parameter in model.parameters():
            parameter.data = parameter.data - 0.1 * parameter.grad  # rebound
        end_step()

    return step


def main():
    steps = []
    for case in sys.argv[1:]:
        torch.manual_seed(0)
        steps.append(globals()[case]())
    for number in range(STEPS):
        for step in steps:
            step(number)


warnings.simplefilter("ignore")
dist.init_process_group("nccl")
main()
dist.destroy_process_group()
assert STEPS < 4, "The script was not stopped."
