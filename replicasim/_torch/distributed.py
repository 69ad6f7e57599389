"""Putting our backend behind `torch.distributed`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn

import torch

from replicasim._torch import private
from replicasim._torch.backend import ProcessGroup
from replicasim._torch.rank import Rank


def install(rank: Rank) -> None:
    """From now on, every process group is ours, whichever backend the script names."""
    private.replace_backends(partial(ProcessGroup, rank))
    private.replace_init(partial(_without_rendezvous, rank.peers.rank, rank.peers.size))
    torch.multiprocessing.spawn = _refuse_spawn


def _refuse_spawn(*_: Any, **__: Any) -> NoReturn:
    raise RuntimeError(
        "replicasim starts the ranks, as torchrun does, so the script must not spawn its own. "
        "Call the function directly, with RANK and WORLD_SIZE from the environment."
    )


def _without_rendezvous(rank: int, size: int, init: Callable[..., None]) -> Callable[..., None]:
    """MPI has already brought the ranks together, so they need no server and no port."""

    @wraps(init)
    def init_process_group(*args: Any, **kwargs: Any) -> None:
        given = inspect.signature(init).bind(*args, **kwargs).arguments
        place = {"rank": rank, "world_size": size}
        for name, value in place.items():
            if given.get(name, -1) not in (-1, value):
                raise ValueError(
                    f"init_process_group was given {name}={given[name]}, but this is rank {rank} "
                    f"of {size}. Leave it out, or take it from {name.upper()} in the environment."
                )
        hook, ours = sys.excepthook, {"init_method": None, "device_id": None}
        init(**given | place | ours | {"store": private.local_store()})
        # PyTorch's hook holds the traceback back until ours returns, but ours ends the job.
        sys.excepthook = hook

    return init_process_group
