"""Single layers in eager PyTorch, on one thread."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch.nn import functional

from benchmarks.jobs.layers import ATTENTION_SCALE, Case, Prepared

FORWARD = {
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "layer-norm": lambda x, w, b: functional.layer_norm(x, w.shape, w, b),
    "gelu": lambda x: functional.gelu(x, approximate="tanh"),
    "attention": lambda q, k, v: torch.softmax(q @ k.mT * ATTENTION_SCALE, dim=-1) @ v,
    "conv": lambda x, w: functional.conv2d(x, w, padding=1),
    "max-pool": lambda x: functional.max_pool2d(x, 2),
}


@contextmanager
def prepared(case: Case) -> Iterator[Prepared]:
    torch.set_num_threads(1)
    forward, dtype = FORWARD[case.layer], getattr(torch, case.dtype)
    *operands, d_result = [torch.tensor(a.astype(np.float32), dtype=dtype) for a in case.arrays()]
    for operand in operands:
        operand.requires_grad_()

    def step() -> list[torch.Tensor]:
        result = forward(*operands)
        # Unlike `backward`, this neither copies the gradients nor adds them to earlier ones.
        return [result, *torch.autograd.grad(result, operands, d_result)]

    yield Prepared(step, lambda: [t.detach().float().numpy() for t in step()])
