"""`SyncBatchNorm`, for which PyTorch has kernels only on GPUs."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from replicasim._torch import private


def install() -> None:
    alone = torch.nn.SyncBatchNorm.forward

    def forward(layer: Any, x: Tensor) -> Any:
        if not (layer.training and dist.is_initialized()):
            return alone(layer, x)
        private.check_batch_norm_input(layer, x)
        return _normalised(layer, x)

    torch.nn.SyncBatchNorm.forward = forward


class _Sum(torch.autograd.Function):
    """A sum over a group. Every member uses it, so its gradient is a sum too."""

    @staticmethod
    def forward(context: Any, x: Tensor, group: Any) -> Tensor:
        context.group = group
        dist.all_reduce(total := x.clone(), group=group)
        return total

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _Sum.apply(gradient, context.group), None


def _normalised(layer: Any, x: Tensor) -> Tensor:
    axes, shape = [0, *range(2, x.dim())], [-1, *[1] * (x.dim() - 2)]
    # In float64 the variance survives being taken from the sum of squares, so one call does.
    wide = x.double()
    sums = torch.stack([wide.sum(axes), wide.square().sum(axes)])
    sums = torch.nn.functional.pad(sums, (0, 0, 1, 0), value=x.numel() // x.shape[1])
    count, total, squares = _Sum.apply(sums, layer.process_group)
    mean = total / count
    variance = (squares / count - mean.square()).clamp_min(0)
    if layer.track_running_stats:
        with torch.no_grad():
            layer.num_batches_tracked.add_(1)
            share = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            unbiased = variance * count / (count - 1)
            for running, latest in ((layer.running_mean, mean), (layer.running_var, unbiased)):
                running.lerp_(latest.to(running.dtype), share)
    y = (wide - mean.view(shape)) * (variance + layer.eps).rsqrt().view(shape)
    if layer.weight is not None:
        y = y * layer.weight.view(shape)
    if layer.bias is not None:
        y = y + layer.bias.view(shape)
    return y.to(x.dtype)
