"""What a PyTorch script can tell the commands that record it. Elsewhere these do nothing."""

from typing import Any

from replicasim._support import script_context

__all__ = ["declare_replicated", "declare_split", "end_step"]


def end_step() -> None:
    """Mark the end of a training step, for a script that updates weights without an optimiser."""
    for hook in script_context.current().on_step_mark:
        hook()


def declare_replicated(target: Any, group: Any = None) -> None:
    """Say that a parameter, or all those of a module, must stay equal within a process group.

    By default the group is all the ranks.
    """
    import torch.distributed as dist

    for hook in script_context.current().on_declaration:
        hook(target, dist.get_process_group_ranks(group or dist.group.WORLD))


def declare_split(target: Any) -> None:
    """Say that each rank has its own value of a parameter, or of all those of a module."""
    import torch.distributed as dist

    for hook in script_context.current().on_declaration:
        hook(target, [dist.get_rank()])
