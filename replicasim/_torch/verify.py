"""`run --verify`: after each step of an optimiser, replicated parameters must still be equal."""

import sys
import warnings
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist
from torch.nn.modules.module import register_module_forward_pre_hook
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.weak import WeakIdKeyDictionary

from replicasim._runtime.comm.calls import Call
from replicasim._runtime.comm.peers import Peers
from replicasim._runtime.launch.abort import abort_in_turn
from replicasim._support.ranks import sets_by
from replicasim._support.source import own_line
from replicasim._support.words import counted, first_few, replica_list
from replicasim._torch.buffers import Buffer

Members = tuple[int, ...]


class Verifier:
    """It knows that a parameter is replicated from DDP, or from a DTensor's placements."""

    def __init__(self, peers: Peers) -> None:
        self._peers, self._steps, self._depth = peers, 0, 0
        self._names, self._ddp_groups = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._named_modules = WeakIdKeyDictionary()
        self._compared = 0
        self._skipped: dict[str, None] = {}
        register_module_forward_pre_hook(lambda module, _: self._name(module))
        warnings.filterwarnings("ignore", r"Using `torch.compile\(module\)` when there are global")
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        init = DistributedDataParallel.__init__

        def noting(ddp: Any, *args: Any, **kwargs: Any) -> None:
            init(ddp, *args, **kwargs)
            self._name(ddp.module)
            for name, parameter in ddp.module.named_parameters():
                if name not in ddp.parameters_to_ignore:
                    self._ddp_groups[parameter] = ddp.process_group

        DistributedDataParallel.__init__ = noting

    def report(self) -> None:
        text = (
            f"--verify compared a parameter of rank 0 {counted(self._compared, 'time')} "
            f"in {counted(self._steps, 'optimiser step')}."
        )
        if self._skipped:
            names = first_few(list(self._skipped), 3)
            text += f" It skipped {names}, which neither DDP nor a DTensor placement replicates."
        print(f"replicasim: {text}", file=sys.stderr)

    def _name(self, module: Any) -> None:
        """The outermost module comes first, and gives the longest names."""
        if module not in self._named_modules:
            self._named_modules[module] = None
            for name, parameter in module.named_parameters():
                self._names.setdefault(parameter, name)

    def _before_step(self, *_: Any) -> None:
        self._depth += 1

    def _after_step(self, optimiser: Any, *_: Any) -> None:
        # An optimiser inside another, as in ZeRO, has updated only this rank's share.
        self._depth -= 1
        if self._depth:
            return
        self._steps += 1
        sums = defaultdict[Members, list[tuple[str, int]]](list)
        parameters = (p for group in optimiser.param_groups for p in group["params"])
        for number, parameter in enumerate(parameters):
            name = self._names.get(parameter, f"number {number}")
            groups = [tuple(dist.get_process_group_ranks(g)) for g in self._groups(parameter)]
            if not groups:
                self._skipped[name] = None
                continue
            local = parameter.to_local() if hasattr(parameter, "placements") else parameter
            self._compared += 1
            for members in groups:
                sums[members].append((name, zlib.crc32(Buffer([local]).bytes.data)))
        line = own_line()
        calls = [
            Call("--verify", m, line, "after a step", len(s), 0, None, s) for m, s in sums.items()
        ]
        for pending in [self._peers.issue(("verify", call.members), call) for call in calls]:
            self._compare(self._peers.wait(pending))

    def _groups(self, parameter: Any) -> Iterator[Any]:
        if parameter in self._ddp_groups:
            yield self._ddp_groups[parameter]
        for axis, placement in enumerate(getattr(parameter, "placements", ())):
            if placement.is_replicate():
                yield parameter.device_mesh.get_group(axis)

    def _compare(self, calls: dict[int, Call]) -> None:
        own = calls[self._peers.rank]
        for position, (name, _) in enumerate(own.payload):
            holders = sets_by({rank: call.payload[position][1] for rank, call in calls.items()})
            if len(holders) > 1:
                sides = " | ".join(replica_list(ranks, "rank") for ranks in holders)
                abort_in_turn(
                    1,
                    f"{own.source}: parameter '{name}' should be equal within its group, but "
                    f"after step {self._steps} it has {len(holders)} values: {sides}.",
                    sorted(calls),
                )
