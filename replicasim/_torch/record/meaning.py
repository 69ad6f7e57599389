"""What one of PyTorch's ops reads and writes, from its schema and its tags.

An op on lists of tensors is taken apart, or each tensor would seem to depend on all the others.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from replicasim._ir.logical_work import KernelKind, LogicalWork
from replicasim._ir.terms import PRODUCT, Term
from replicasim._torch.record.events import Argument, Operation, tensors_in
from replicasim._torch.record.ops import COPY, Copy, Pack, Pointwise, TorchOp
from replicasim._torch.record.pricing import work_of

_POINTWISE = LogicalWork(KernelKind.POINTWISE)
_COPIES = ("copy", "copy_", "_to_copy", "clone", "lift_fresh_copy")
# These ignore the values of their first argument.
_FILLS = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_", "exponential_")
_ON_LISTS = ("_foreach_", "_fused_adam", "_fused_sgd", "_fused_adagrad", "_amp_foreach_")
_NO_VALUES = ("empty", "new_empty", "resize", "set_", "record_stream")
_PLAIN = (bool, int, float, complex, str, type(None))


class Part(NamedTuple):
    op: TorchOp
    reads: Sequence[Tensor]
    writes: Sequence[Tensor]


def parts_of(operation: Operation, splits_packing: bool) -> Iterator[Part]:
    """With `splits_packing`, each tensor's copy into a flat buffer is a part of its own."""
    op, name = operation.op, operation.name
    if name.startswith(_NO_VALUES) or is_view(op):
        return
    arguments = operation.arguments
    given = {argument.name: argument.value for argument in arguments}
    own = {id(x.untyped_storage()) for x in tensors_in(list(given.values()))}
    results = [x for x in tensors_in(operation.result) if id(x.untyped_storage()) not in own]
    if copies := _packing(name, given, operation.result):
        sources, targets = zip(*copies, strict=True)
        if splits_packing or len({id(x.untyped_storage()) for x in targets}) > 1:
            yield from (Part(COPY, [source], [target]) for source, target in copies)
        else:
            whole = list(tensors_in(given.get("out", operation.result)))
            yield Part(Pack(name, logical=_POINTWISE), sources, whole or targets)
    elif name.startswith(_ON_LISTS):
        count = next(len(value) for value in given.values() if isinstance(value, list | tuple))
        each = name.removeprefix("_foreach_")
        is_pointwise = each == name or _is_pointwise(each)
        for index in range(count):
            chosen = [_item(argument, index, count) for argument in arguments]
            yield _part(each, is_pointwise, chosen, results[index : index + 1])
    elif results or any(argument.is_written for argument in arguments):
        is_pointwise = torch.Tag.pointwise in getattr(op, "tags", ())
        yield _part(
            name, is_pointwise or (name[-1] == "_" and _is_pointwise(name)), arguments, results
        )


@cache
def is_view(op: Any) -> bool:
    return getattr(op, "is_view", False) or torch.Tag.inplace_view in getattr(op, "tags", ())


@cache
def _is_pointwise(name: str) -> bool:
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None)
    overloads = (getattr(packet, overload) for overload in packet.overloads()) if packet else ()
    return name not in ("max", "min") and any(torch.Tag.pointwise in op.tags for op in overloads)


def _item(argument: Argument, index: int, count: int) -> Argument:
    if not (isinstance(argument.value, list | tuple) and len(argument.value) == count):
        return argument
    # A fused optimiser writes its gradients only to undo a loss scale.
    is_written = argument.is_written and argument.name != "grads"
    return argument._replace(value=argument.value[index], is_written=is_written)


def _part(name: str, is_pointwise: bool, arguments: list[Argument], results: list[Tensor]) -> Part:
    fills = name in _FILLS or name.endswith("_like") or name.startswith("new_")
    read = [argument for argument in arguments[fills:] if not argument.is_out]
    reads = [x for argument in read for x in tensors_in(argument.value)]
    writes = [x for a in arguments if a.is_written for x in tensors_in(a.value)] + results
    if name in _COPIES:
        return Part(Copy(name, logical=_POINTWISE), reads[-1:], writes)
    given = {argument.name: argument.value for argument in arguments}
    settings = tuple((a.name, _setting(a.value)) for a in read if not isinstance(a.value, Tensor))
    if is_pointwise or fills or not reads:
        return Part(Pointwise(name, settings, _POINTWISE, _terms(name, given)), reads, writes)
    is_empty = not all(x.numel() for x in reads[:2] + writes[:1])
    work = _POINTWISE if is_empty or not writes else work_of(name, given, reads, writes)
    return Part(TorchOp(name, settings, work), reads, writes)


def _setting(value: Any) -> Hashable:
    if isinstance(value, list | tuple):
        return tuple(map(_setting, value))
    # As text, since NaN is not equal to itself.
    return repr(value) if isinstance(value, (*_PLAIN, torch.dtype)) else type(value).__name__


def _terms(name: str, given: dict[str, Any]) -> tuple[Term, ...]:
    """How the four operations are linear, which lets `check` follow a scale or a division."""
    name, other = name.removesuffix("_"), given.get("other", given.get("scalar"))
    is_tensor, alpha = isinstance(other, Tensor), given.get("alpha", 1)
    if not isinstance(given.get("self"), Tensor) or given.get("rounding_mode"):
        return ()
    if name == "reciprocal":
        return (Term((), (0,)),)
    if name in ("add", "sub") and is_tensor and isinstance(alpha, int | float):
        return Term((0,)), Term((1,), scale=alpha if name == "add" else -alpha)
    if name in ("mul", "div") and is_tensor:
        return PRODUCT if name == "mul" else (Term((0,), (1,)),)
    if name in ("mul", "div") and isinstance(other, int | float) and 0 < abs(other) < float("inf"):
        return (Term((0,), scale=other if name == "mul" else 1 / other),)
    return ()


def _packing(name: str, given: dict[str, Any], result: Any) -> list[tuple[Tensor, Tensor]]:
    """Each source and target, if the op copies tensors into a flat buffer or out of one."""
    if name == "_foreach_copy_":
        return list(zip(given["src"], given["self"], strict=True))
    if name == "split_with_sizes_copy" and "out" in given:
        pieces = given["self"].split_with_sizes(given["split_sizes"], given.get("dim", 0))
        return list(zip(pieces, given["out"], strict=True))
    if name == "cat" and all(x.dim() == 1 for x in given["tensors"]):
        pieces = result.split_with_sizes([len(x) for x in given["tensors"]])
        return list(zip(given["tensors"], pieces, strict=True))
    if name == "_chunk_cat" and given["dim"] == 0:
        tensors, rows = given["tensors"], given["num_chunks"]
        widths = [-(-len(x) // rows) * (x.numel() // max(1, len(x))) for x in tensors]
        return list(zip(tensors, result.split_with_sizes(widths, 1), strict=True))
    return []
