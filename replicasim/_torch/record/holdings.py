"""The parameters, buffers and optimiser state that a script holds, and where they replicate."""

import weakref
from collections.abc import Iterator, Sequence
from functools import wraps
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as modules
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from replicasim._support import script_context
from replicasim._support.source import Source, own_line
from replicasim._torch import private
from replicasim._torch.record.events import Held


class Holdings:
    """It learns of the modules that are called and the optimisers that step."""

    def __init__(self) -> None:
        self._parents, self._lines = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._called, self._optimisers = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        # For each module inside DDP, its wrapper.
        self._wrappers, self._bypasses = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._declared = WeakIdKeyDictionary()
        self._inside_ddp = 0
        modules.register_module_module_registration_hook(self._adopted)
        modules.register_module_parameter_registration_hook(self._made)
        script_context.enter(on_declaration=[self._declare])
        self._follow_ddp()

    def called(self, module: Any, trains: bool) -> None:
        self._called[module] = None
        if trains and not self._inside_ddp and module in self._wrappers:
            self._bypasses.setdefault(module, own_line())

    def stepped(self, optimiser: Any) -> None:
        self._optimisers.setdefault(optimiser, own_line())

    def all(self) -> list[Held]:
        found: dict[int, Held] = {}
        names: set[str] = set()
        for root in self._roots():
            own = [held for held in self._of_module(root, "") if id(held.original) not in found]
            # Several models, such as a generator and a critic, may use the same names.
            prefix, number = "", 1
            while any(prefix + held.name in names for held in own):
                number += 1
                prefix = f"{type(_unwrapped(root)).__name__}#{number}."
            for held in own:
                held.name, held.owner = prefix + held.name, f"{prefix}{held.owner}"
                names.add(found.setdefault(id(held.original), held).name)
        for number, (optimiser, line) in enumerate(self._optimisers.items()):
            for held in self._of_optimiser(optimiser, number, line, found):
                found.setdefault(id(held.original), held)
        return [held for held in found.values() if not held.tensor.is_meta]

    def _roots(self) -> Iterator[Any]:
        roots: dict[int, Any] = {}
        for module in list(self._called):
            way = [module]
            while parents := [
                p for ref in self._parents.get(way[-1], ()) if (p := ref()) is not None
            ]:
                if any(parents[0] is earlier for earlier in way):
                    break
                way.append(parents[0])
            roots.setdefault(id(way[-1]), way[-1])
            roots.setdefault(id(module), module)
        # A copy of a module has children that were never registered, and so know no parent.
        covered: set[int] = set()
        for key, root in roots.items():
            if key not in covered:
                covered.update(map(id, root.modules()))
                yield root

    def _of_module(self, module: Any, path: str, outer: Sequence[Any] = ()) -> Iterator[Held]:
        if any(module is earlier for earlier in outer):
            return
        outer = (*outer, module)
        line = self._lines.get(module) or own_line()
        for name, parameter in module.named_parameters(recurse=False):
            held = self._held(_joined(path, name), "parameter", parameter, line, path, outer)
            for inner in (inner for inner in outer if inner in self._wrappers):
                wrapper = self._wrappers[inner]()
                if wrapper is not None and held.name not in wrapper.parameters_to_ignore:
                    held.replicas.append(tuple(dist.get_process_group_ranks(wrapper.process_group)))
                    held.bypass = self._bypasses.get(inner)
            yield held
        for name, buffer in module.named_buffers(recurse=False):
            yield self._held(_joined(path, name), "buffer", buffer, line, path, outer)
        for name, child in module.named_children():
            is_wrapped = name in private.WRAPPED or isinstance(module, DistributedDataParallel)
            yield from self._of_module(child, path if is_wrapped else _joined(path, name), outer)

    def _of_optimiser(
        self, optimiser: Any, number: int, line: Source, found: dict[int, Held]
    ) -> Iterator[Held]:
        groups = getattr(optimiser, "param_groups", ())
        for index, parameter in enumerate(p for group in groups for p in group["params"]):
            name = f"optimiser {number + 1}, parameter {index + 1}"
            owner = found.get(id(parameter)) or self._held(name, "parameter", parameter, line, None)
            yield owner
            for key, state in getattr(optimiser, "state", {}).get(parameter, {}).items():
                if isinstance(state, Tensor):
                    yield self._held(f"{owner.name}.{key}", "state", state, line, owner.name)

    def _held(
        self,
        name: str,
        kind: Any,
        tensor: Tensor,
        line: Source,
        owner: str | None,
        outer: Sequence[Any] = (),
    ) -> Held:
        held = Held(name, kind, private.local(tensor), tensor, line, owner)
        declarers = (x for x in (tensor, *reversed(outer)) if x in self._declared)
        held.declared = next((self._declared[x] for x in declarers), None)
        for axis, placement in enumerate(getattr(tensor, "placements", ())):
            mesh = tensor.device_mesh
            if (coordinate := mesh.get_coordinate()) is None:
                break
            if placement.is_replicate():
                held.replicas.append(tuple(dist.get_process_group_ranks(mesh.get_group(axis))))
            else:
                held.piece += (coordinate[axis],)
        return held

    def _adopted(self, parent: Any, name: str, child: Any) -> None:
        if child is not None:
            self._parents.setdefault(child, []).append(weakref.ref(parent))

    def _made(self, module: Any, *_: Any) -> None:
        if module not in self._lines:
            self._lines[module] = own_line()

    def _declare(self, target: Any, ranks: Sequence[int]) -> None:
        self._declared[target] = tuple(ranks)

    def _follow_ddp(self) -> None:
        init, forward = DistributedDataParallel.__init__, DistributedDataParallel.forward

        @wraps(init)
        def wrapping(ddp: Any, *args: Any, **kwargs: Any) -> None:
            init(ddp, *args, **kwargs)
            self._wrappers[ddp.module] = weakref.ref(ddp)

        @wraps(forward)
        def forwarding(*args: Any, **kwargs: Any) -> Any:
            self._inside_ddp += 1
            try:
                return forward(*args, **kwargs)
            finally:
                self._inside_ddp -= 1

        DistributedDataParallel.__init__, DistributedDataParallel.forward = wrapping, forwarding


def _joined(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name


def _unwrapped(module: nn.Module) -> nn.Module:
    return module.module if isinstance(module, DistributedDataParallel) else module
