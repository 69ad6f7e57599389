"""Putting our backend behind `torch.distributed`."""

import inspect
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from replicasim._runtime.comm.calls import Call
from replicasim._support.source import own_line
from replicasim._support.words import counted
from replicasim._torch import private
from replicasim._torch.backend import ProcessGroup
from replicasim._torch.patching import returning
from replicasim._torch.rank import Rank


def install(rank: Rank, group: Callable[..., ProcessGroup] = ProcessGroup) -> None:
    """From now on, every process group is ours, whichever backend the script names."""
    private.replace_backends(partial(group, rank))
    private.replace_init(partial(_without_rendezvous, rank.peers.rank, rank.peers.size))
    spawn = partial(_spawn, rank)
    for module in (torch.multiprocessing, sys.modules["torch.multiprocessing.spawn"]):
        vars(module).update(spawn=spawn, start_processes=spawn)


def _spawn(
    rank: Rank, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any
) -> Any:
    """The ranks of this machine already run the script, so each is one of the processes."""
    peers = rank.peers
    here = next(ranks for ranks in peers.machines if peers.rank in ranks)
    if nprocs != len(here):
        raise RuntimeError(
            f"The script spawns {counted(nprocs, 'worker')}, but this machine has "
            f"{counted(len(here), 'rank')} to be them. Give replicasim -n {nprocs}."
        )

    def meet(kind: str) -> None:
        peers.wait(peers.issue("spawn", Call(kind, here, own_line(), agreed=kind)))

    # What the parent does before and after, such as handling files, must not overlap with them.
    meet("spawn")
    fn(here.index(peers.rank), *args)
    meet("end of spawn")
    if dist.is_initialized():
        dist.destroy_process_group()
    return None if join else SimpleNamespace(join=returning(True))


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
