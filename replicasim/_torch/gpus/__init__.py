"""CPUs in place of GPUs: everything that lets a script written for CUDA run without it.

The script and its libraries are told that there is a GPU for each rank. PyTorch's own code is told
the truth, so that it takes its paths for CPUs, and every tensor really is on the CPU.
"""

import os
import re
from collections.abc import Callable

from replicasim._torch.gpus import features, queries, tensors
from replicasim._torch.gpus.devices import NEEDS_GPU, Devices

_GPU_CODE = re.compile(
    r"CUDA_HOME|libcu|libc10_cuda|nvcc|triton|flash_attn|\bapex\b|'CUDA' backend"
)


def explain(error: BaseException) -> None:
    """Add a note to an error that comes from building or loading code for GPUs."""
    if isinstance(error, ImportError | OSError | RuntimeError) and _GPU_CODE.search(str(error)):
        error.add_note(f"A CUDA extension or kernel {NEEDS_GPU}")


def install(notify: Callable[[], object]) -> None:
    """Give each rank of this machine a GPU. `notify` is called at the first use of one."""
    devices = Devices(int(os.environ["LOCAL_WORLD_SIZE"]), notify)
    for part in (tensors, queries, features):
        part.install(devices)
