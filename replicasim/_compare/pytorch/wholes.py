"""What makes a script's values the same on any number of ranks."""

import random
from functools import partialmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from replicasim._torch.patching import once_imported
from replicasim._torch.record.events import Operation


def seed(rank: int) -> None:
    """A script that sets no seed gets other numbers on each rank, and rank 0's in both runs."""
    random.seed(rank)
    np.random.seed(rank)
    torch.manual_seed(rank)
    seeds = random.Random(rank)
    vars(np.random.bit_generator)["randbits"] = seeds.getrandbits


def own_part(whole: Tensor, like: Any) -> Tensor:
    """The elements that this rank would hold, if the whole were placed like this DTensor."""
    from torch.distributed.tensor import Replicate, distribute_tensor

    places = [Replicate() if place.is_partial() else place for place in like.placements]
    return distribute_tensor(whole, like.device_mesh, places, src_data_rank=None).to_local()


def draw_dtensors_whole() -> None:
    """On CPUs each rank would draw its own shard, so the weights would depend on the count."""

    def draw(tensor: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        if tensor.is_meta:
            return tensor
        whole = getattr(torch.empty(tensor.shape, dtype=tensor.dtype), name)(*args, **kwargs)
        tensor.detach().to_local().copy_(own_part(whole, tensor))
        return tensor

    def change(module: Any) -> None:
        for name in ("normal_", "uniform_"):
            setattr(module.DTensor, name, partialmethod(draw, name))

    once_imported("torch.distributed.tensor", change)


def turn_off_dropout(operation: Operation) -> bool:
    """If the op draws a mask for dropout, make it keep everything and draw nothing."""
    match operation.name, operation.args:
        case "native_dropout", (x, chance, True):
            operation.args = x, chance, False
        case "bernoulli_", (mask, *kept) if mask.is_floating_point() and not any(
            map(torch.is_tensor, kept)
        ):
            # The mask is next divided by this chance, which makes it all ones.
            operation.op, operation.kwargs = torch.ops.aten.fill_.Scalar, {}
            operation.args = mask, *(kept or [0.5])
        case _:
            return False
    return True
