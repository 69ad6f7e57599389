"""Each call of `torch.distributed`, with the result it must give."""

import os
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch.distributed import ReduceOp

dist.init_process_group("nccl")
rank, size = dist.get_rank(), dist.get_world_size()
ranks = range(size)
assert (rank, size) == (int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"]))
assert dist.get_backend() == "nccl"


def of(owner, dtype=torch.float32):
    """A rank's data, which is not contiguous."""
    return (torch.arange(2 * size).reshape(2, size) - 2 + owner).to(dtype).T


def same(found, wanted):
    torch.testing.assert_close(found, wanted, equal_nan=True)


everyone = torch.stack([of(r) for r in ranks])
reduced = {
    ReduceOp.SUM: everyone.sum(0),
    ReduceOp.AVG: everyone.mean(0),
    ReduceOp.PRODUCT: everyone.prod(0),
    ReduceOp.MIN: everyone.amin(0),
    ReduceOp.MAX: everyone.amax(0),
}
for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.float16, torch.int8, torch.int64):
    for op, wanted in reduced.items():
        dist.all_reduce(x := of(rank, dtype), op)
        same(x, wanted.to(dtype))
        dist.reduce(x := of(rank, dtype).contiguous(), 1, op)
        same(x, wanted.to(dtype) if rank == 1 else of(rank, dtype))
        whole = of(rank, dtype).contiguous()
        dist.reduce_scatter_single(x := torch.empty(1, 2, dtype=dtype), whole, op)
        same((x[0], whole), (wanted[rank].to(dtype), of(rank, dtype)))
dist.all_reduce(x := torch.tensor(float("nan") if rank == 1 else 1.0), ReduceOp.MAX)
assert x.isnan()
dist.all_reduce(x := torch.tensor([1 << rank]), ReduceOp.BOR)
assert x == 2**size - 1
dist.all_reduce(x := torch.tensor([rank == 0, True]), ReduceOp.MIN)
assert x.tolist() == [False, True]
dist.all_reduce(x := of(rank), dist._make_nccl_premul_sum(0.5))
same(x, everyone.sum(0) / 2)
dist.all_reduce(torch.empty(0))

dist.broadcast(x := of(rank), 1)
same(x, of(1))
dist.all_gather(parts := [torch.empty(r + 1) for r in ranks], torch.full([rank + 1], 1.0 * rank))
same(parts, [torch.full([r + 1], 1.0 * r) for r in ranks])
x = torch.zeros(size)
x[rank] = rank
dist.all_gather_single(x, x[rank : rank + 1])
assert x.tolist() == [*ranks]
dist.reduce_scatter(x := torch.empty(2), list(of(rank)))
same(x, everyone.sum(0)[rank])
dist.gather(of(rank), parts := [of(9) for _ in ranks] if rank == 1 else None, 1)
same(parts, list(everyone) if rank == 1 else None)
dist.scatter(x := of(9), list(everyone) if rank == 0 else None)
same(x, of(rank))
dist.all_to_all(parts := [torch.empty(2) for _ in ranks], list(of(rank)))
same(parts, list(everyone[:, rank]))
sent = torch.full([sum(ranks)], rank)
dist.all_to_all_single(x := sent.new_empty(rank * size), sent, [rank] * size, [*ranks])
same(x, torch.arange(size).repeat_interleave(rank))
dist.broadcast_object_list(objects := [{"from": rank}], 1)
assert objects == [{"from": 1}]
dist.all_reduce(x := functional.all_reduce(of(rank).contiguous(), "sum", dist.group.WORLD))
same(x + 0, size * everyone.sum(0))
with pytest.raises(ValueError, match="does not divide"):
    dist.all_gather_single(torch.empty(size + 1), torch.empty(1))

# Around a ring, every rank sends before it receives.
ring = [
    dist.P2POp(dist.isend, of(rank), (rank + 1) % size),
    dist.P2POp(dist.irecv, x := of(9), (rank - 1) % size),
]
for work in dist.batch_isend_irecv(ring):
    work.wait()
same(x, of((rank - 1) % size))

# Asynchronous calls in different groups may be made in any order.
pair, x, y = dist.new_group([0, size - 1]), of(rank), of(rank)
calls = [(x, None), *([(y, pair)] if rank in (0, size - 1) else [])][:: -1 if rank else 1]
for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in calls]:
    work.wait()
same((x, y), (everyone.sum(0), of(0) + of(size - 1) if len(calls) == 2 else of(rank)))

# A slow rank is no fault.
if rank == 0:
    time.sleep(2.2)
dist.barrier(device_ids=[rank])

dist.destroy_process_group()
dist.init_process_group("gloo")
dist.monitored_barrier()
print(f"rank {rank} is done")
