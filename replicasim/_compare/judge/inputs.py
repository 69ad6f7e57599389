"""Whether the two runs got the same global data."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from replicasim._compare.capture import Capture, Captured, Kind
from replicasim._compare.judge.layouts import Declared
from replicasim._compare.judge.numbers import Pool, finite, is_varied, joined
from replicasim._support.arrays import Array

# An input of no more elements than this may be a setting, such as an offset, a rate or a seed.
_SETTING = 2


class Mismatch(NamedTuple):
    tensor: Captured
    # It follows the tensor's name. With none, it is each replica's own and needs no counterpart.
    how: str | None = None
    # Whether it is surely data. If not, it matters only if a difference leads back to it.
    is_data: bool = False


def mismatches(
    reference: Capture, subject: Capture, declared: Mapping[str, Declared]
) -> Iterator[Mismatch]:
    """The subject's inputs, constants and first values that are not the reference's."""
    for mismatch in (*_of_inputs(reference, subject), *_of_fixed_values(reference, subject)):
        is_ignored = declared.get(mismatch.tensor.name) == Declared("ignore")
        yield Mismatch(mismatch.tensor) if is_ignored else mismatch


def _inputs(capture: Capture) -> dict[tuple[int, str], list[Captured]]:
    inputs = defaultdict(list)
    for tensor in capture.tensors:
        if tensor.kind is Kind.INPUT:
            inputs[tensor.step, tensor.name].append(tensor)
    return dict(inputs)


def _arrays(tensors: Sequence[Captured]) -> list[Array]:
    return [finite(array) for tensor in tensors for array in tensor.values.values()]


def _of_inputs(reference: Capture, subject: Capture) -> Iterator[Mismatch]:
    theirs, ours = _inputs(reference), _inputs(subject)
    for key, tensors in ours.items():
        if key not in theirs:
            continue
        how, is_data = _how(_arrays(tensors), _arrays(theirs[key]))
        if how and key in subject.offered and key in reference.offered:
            # To leave some of the data unread is the program's doing.
            how = _how(subject.offered[key], reference.offered[key])[0] and how
        is_seed = tensors[0].dtype == "uint32"
        is_own = is_seed or bool(how and _is_shifted(tensors, theirs[key]))
        is_small = theirs[key][0].elements * len(theirs[key]) <= _SETTING
        if how and not _is_elsewhere(theirs[key], ours, theirs):
            yield from (
                Mismatch(t, None if is_own else how, is_data and not (is_own or is_small))
                for t in tensors
            )
    lost = {
        key for key in theirs.keys() - ours.keys() if not _is_elsewhere(theirs[key], ours, theirs)
    }
    for (step, name), tensors in ours.items():
        if (step, name) not in theirs:
            how = "has no counterpart in the reference" if any(s == step for s, _ in lost) else None
            yield from (Mismatch(tensor, how) for tensor in tensors)


def _is_shifted(ours: Sequence[Captured], theirs: Sequence[Captured]) -> bool:
    """Whether they are the same indices, less the offset of each shard of a vocabulary."""
    if ours[0].roundoff or sum(tensor.elements for tensor in ours) <= _SETTING:
        return False
    return _how(_unshifted(ours), _unshifted(theirs))[0] is None


def _unshifted(tensors: Sequence[Captured]) -> list[Array]:
    """Of replicas whose values differ only by a constant, the arrays of the highest one."""
    held = defaultdict(list)
    for tensor in tensors:
        for replica, array in tensor.values.items():
            held[replica].append(finite(array))
    kept = {}
    for arrays in sorted(held.values(), key=lambda arrays: joined(arrays).sum()):
        values = joined(arrays)
        kept[(values - values[:1]).tobytes()] = arrays
    return [array for arrays in kept.values() for array in arrays]


def _is_elsewhere(
    wanted: Sequence[Captured],
    ours: Mapping[tuple[int, str], list[Captured]],
    theirs: Mapping[tuple[int, str], list[Captured]],
) -> bool:
    """Whether these values of the reference's arrive through inputs that it does not have."""
    step, name = wanted[0].step, wanted[0].name
    extra = [t for key, own in ours.items() if key[0] == step and key not in theirs for t in own]
    held = Pool(_arrays([*extra, *ours.get((step, name), [])]))
    return bool(extra) and held.has_all(joined(_arrays(wanted)))


def _how(ours: Sequence[Array], theirs: Sequence[Array]) -> tuple[str | None, bool]:
    """How two inputs differ, if they do, and whether no way of sharing it out explains that."""
    found, expected = joined(ours), joined(theirs)
    if not Pool(theirs).has_all(found):
        return "has values that the reference's lacks", True
    if not Pool(ours).has_all(expected):
        return "lacks some of the reference's values", True
    widths = {array.shape[-1:] for array in (*ours, *theirs)}
    if len(widths) == 1 and ours[0].ndim > 1 and found.size:
        # Rows that are alike have equal sums under any weights.
        weights = np.sin(np.arange(1, ours[0].shape[-1] + 1))
        rows, wanted = (joined(a @ weights for a in side) for side in (ours, theirs))
        noise = 1e-7 * float(np.abs(wanted).max())
        if not (Pool([wanted], noise).has_all(rows) and Pool([rows], noise).has_all(wanted)):
            return "has the reference's values, but not its rows", True
    if is_varied(expected):
        return None, False
    # What stands for an infinity, as in an attention mask, is too large for float32.
    with np.errstate(over="ignore"):
        rounded = [a[a != 0].astype(np.float32) for a in (found, expected)]
    counts, usual = (np.unique(values, return_counts=True)[1] for values in rounded)
    if len(counts) != len(usual) or (counts * usual.sum() != usual * counts.sum()).any():
        return "has the reference's values, but not as often", False
    return None, False


def _of_fixed_values(reference: Capture, subject: Capture) -> Iterator[Mismatch]:
    """Masks and offsets may be each replica's own. Frozen weights and the like are data."""
    theirs = [tensor for tensor in reference.tensors if tensor.step == 0]
    pool = Pool(_arrays(theirs))
    sources = {tensor.site.source for tensor in theirs if is_varied(joined(_arrays([tensor])))}
    for tensor in subject.tensors:
        if tensor.step == 0 and not pool.has_all(values := joined(_arrays([tensor]))):
            is_data = is_varied(values) and tensor.site.source in sources
            yield Mismatch(tensor, "has values that the reference's lacks" if is_data else None)
