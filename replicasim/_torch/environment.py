"""The environment that `torchrun` gives a rank."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING

from replicasim._runtime.launch import mpi

if TYPE_CHECKING:
    from replicasim._runtime.comm.peers import Peers


def join_peers(timeout: float | None = None) -> "Peers":
    """Join the job and set this rank's variables. PyTorch reads them, so import it afterwards."""
    mpi.join_job()
    # Importing this would start MPI.
    from replicasim._runtime.comm.peers import Peers

    peers = Peers(timeout)
    os.environ.update(torchrun_variables(peers.rank, peers.machines))
    return peers


def torchrun_variables(rank: int, machines: Sequence[Sequence[int]]) -> dict[str, str]:
    """The variables for this rank, given the ranks of each machine."""
    machine = next(number for number, ranks in enumerate(machines) if rank in ranks)
    size, local = sum(map(len, machines)), machines[machine]
    # Scripts read the address, but nothing listens there.
    defaults = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29500"}
    # Told of a GPU, transformers would download kernels for it.
    defaults["USE_HUB_KERNELS"] = "0"
    if len(local) > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    variables = {name: os.environ.get(name, value) for name, value in defaults.items()} | {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": local.index(rank),
        "LOCAL_WORLD_SIZE": len(local),
        "GROUP_RANK": machine,
        "GROUP_WORLD_SIZE": len(machines),
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": size,
        "TORCHELASTIC_RUN_ID": "none",
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_MAX_RESTARTS": 0,
        # A real GPU must stay unused, since MPI is given only the CPU's memory.
        "CUDA_VISIBLE_DEVICES": "",
    }
    return {name: str(value) for name, value in variables.items()}
