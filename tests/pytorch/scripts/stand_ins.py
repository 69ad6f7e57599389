"""Each stand-in for a GPU, with the result it must give. It writes to the current folder."""

import copy
import io
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as checkpoint
from torch import nn
from torch.distributed import fsdp
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close as same
from torch.utils.data import DataLoader

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()

assert torch.cuda.is_available() and torch.cuda.device_count() == size
torch.accelerator.set_device_index(rank)
assert torch.cuda.current_device() == rank
with pytest.raises(RuntimeError, match=f"no GPU {size}"):
    torch.cuda.set_device(size)
device, layer = torch.accelerator.current_accelerator(), torch.nn.Linear(2, 2).cuda(rank).to(rank)
for x in (
    torch.ones(2, pin_memory=True).pin_memory().cuda(non_blocking=True),
    torch.ones(2, dtype=torch.int8).to(f"cuda:{rank}", torch.float32),
    torch.ones_like(torch.empty(2), device=rank),
    torch.empty(1).new_ones(2, device=device),
    torch.tensor([1.0, 1.0], device=torch.device(rank)),
    torch.cuda.LongTensor([1, 1]).type("torch.cuda.FloatTensor"),
    *DataLoader([torch.ones(())] * 2, batch_size=2, pin_memory=True, num_workers=1),
):
    same(x, torch.ones(2))
    assert x.is_cuda and isinstance(x.device, torch.device)
with torch.autocast("cuda", torch.bfloat16):
    assert torch.is_autocast_enabled()
    assert layer(x).dtype == torch.get_autocast_dtype("cuda") == torch.bfloat16
with torch.device("meta"):
    assert torch.ones(1).is_meta
assert isinstance(copy.deepcopy(torch.Generator("cuda")), torch.Generator)
torch.save(x, saved := io.BytesIO())
same(torch.load(io.BytesIO(saved.getvalue()), map_location=f"cuda:{rank}"), x)
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
with torch.cuda.stream(torch.cuda.Stream()), torch.cuda.nvtx.range("sleep"):
    start.record()
    time.sleep(0.01)
    end.record()
torch.cuda.synchronize()
assert start.elapsed_time(end) >= 10
assert torch.cuda.CUDAGraph | torch.cuda.device | torch.Generator | None
with pytest.raises(RuntimeError, match="A CUDA graph needs a real GPU"):
    torch.cuda.CUDAGraph()
with pytest.raises(RuntimeError, match="needs a real GPU"):
    torch.cuda.current_blas_handle()

with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
    same(nn.functional.scaled_dot_product_attention(*[q := torch.ones(1, 1, 2, 8)] * 3), q)

torch.manual_seed(0)
batch = torch.randn(4 * size, 3, 5)
first = nn.Sequential(nn.Conv1d(3, 3, 2), nn.BatchNorm1d(3), nn.Tanh())


def trained(model, x=batch.chunk(size)[rank], optimiser=torch.optim.SGD):  # noqa: B008
    optimiser = optimiser(model.parameters(), lr=0.1)
    (model(x) + 1).square().mean().backward()
    optimiser.step()
    return model


def synchronised():
    return nn.SyncBatchNorm.convert_sync_batchnorm(copy.deepcopy(first)).cuda()


def zero(parameters, lr):
    return ZeroRedundancyOptimizer(parameters, torch.optim.SGD, lr=lr)


wanted = trained(copy.deepcopy(first), batch).state_dict()
same(trained(DistributedDataParallel(synchronised()), optimiser=zero).module.state_dict(), wanted)
model = DistributedDataParallel(synchronised())
model.register_comm_hook(None, bf16_compress_hook)
same(trained(model).module.state_dict(), wanted, atol=1e-3, rtol=0)

model = fsdp.FullyShardedDataParallel(synchronised(), device_id=rank, sync_module_states=True)
whole = fsdp.StateDictType.FULL_STATE_DICT, fsdp.FullStateDictConfig(offload_to_cpu=True)
with model.state_dict_type(trained(model), *whole):
    same(model.state_dict(), wanted)

model, other = fsdp.fully_shard(synchronised()), fsdp.fully_shard(synchronised())
from_first = StateDictOptions(full_state_dict=True, broadcast_from_rank0=True)
set_model_state_dict(model, {} if rank else dict(wanted), options=from_first)
checkpoint.async_save(model.state_dict(), checkpoint_id="saved").result()
checkpoint.load(other.state_dict(), checkpoint_id="saved")
same(other[0].weight.full_tensor(), wanted["0.weight"])
dist.destroy_process_group()
