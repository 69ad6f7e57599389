"""The plans that a search chooses from."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from itertools import product
from typing import Any, NamedTuple

from replicasim._support.extents import divisors
from replicasim._support.words import counted, did_you_mean
from replicasim.models import Config, Plan, PlanError
from replicasim.models._plan import check_value

CHOICES = tuple(field.name for field in fields(Plan) if field.name != "global_batch")
# What is tried of the choices that do not depend on the sizes, unless they are pinned.
_USUAL: dict[str, Sequence[Any]] = {
    "virtual_stages": range(1, 11),
    "zero": range(4),
    "sequence_parallel": (True, False),
    "recompute": ("none", "selective", "full"),
    "attention": ("flash",),
    "dtype": ("bf16",),
    "kernels": ("fused",),
    "reduce_dtype": (None,),
    "fused_loss": (False,),
}
# The choices that make a layer's work what it is, besides those that cut it.
_OF_A_LAYER = ("recompute", "attention", "dtype", "kernels", "reduce_dtype", "fused_loss")


@dataclass(frozen=True)
class Job:
    """What is to be trained, and on how many devices."""

    config: Config
    devices: int
    global_batch: int
    seq: int


class Spread(NamedTuple):
    """The choices that leave the work of a layer on a micro-batch as it is."""

    pp: int
    dp: int
    virtual_stages: int
    zero: int


@dataclass(frozen=True, eq=False)
class Family:
    """Plans whose layers do the same work. `base` has those layers, in a plan with no pipeline."""

    base: Plan
    spreads: Sequence[Spread]

    def plan(self, job: Job, spread: Spread) -> Plan:
        return replace(self.base, global_batch=job.global_batch, **spread._asdict())

    def without_recomputation(self) -> "Family":
        return Family(replace(self.base, recompute="none"), self.spreads)


def families(job: Job, pinned: Mapping[str, Any]) -> list[Family]:
    """Every plan that the job allows. Raises `PlanError` with the cause if there is none."""
    choices = _choices(job, pinned)
    spreads: defaultdict[tuple[int, ...], list[Spread]] = defaultdict(list)
    refusals: Counter[str] = Counter()
    cuts = ("tp", "cp", "ep", "micro_batch", "sequence_parallel")
    for sizes in _sizes(job, choices):
        try:
            plan = Plan(global_batch=job.global_batch, **sizes)
            plan.check(job.config, job.seq)
        except PlanError as refusal:
            refusals[str(refusal)] += 1
            continue
        # With nobody to share the state with, the stages of ZeRO are all one.
        zeros = choices["zero"] if plan.cp * plan.dp > 1 else choices["zero"][:1]
        cut = tuple(sizes[name] for name in cuts)
        spreads[cut] += (Spread(plan.pp, plan.dp, plan.virtual_stages, zero) for zero in zeros)
    if not spreads:
        raise PlanError(_why_none(job, choices, refusals))

    found = []
    names = (*_OF_A_LAYER, "capacity_factor")
    for (cut, own), others in product(spreads.items(), product(*(choices[n] for n in names))):
        settings: dict[str, Any] = dict(zip((*cuts, *names), (*cut, *others), strict=True))
        dp = job.devices // (settings["tp"] * settings["cp"])
        base = Plan(global_batch=dp * settings["micro_batch"], dp=dp, **settings)
        found.append(Family(base, own))
    return found


def _choices(job: Job, pinned: Mapping[str, Any]) -> dict[str, Sequence[Any]]:
    """The values to try of each choice."""
    experts = job.config.experts
    choices = _USUAL | dict.fromkeys(("tp", "cp", "pp", "dp"), divisors(job.devices))
    choices["micro_batch"] = divisors(job.global_batch)
    choices["ep"] = divisors(experts or 1)
    # With room for every token, each expert would do the work of all.
    choices["capacity_factor"] = (1.0 if experts else None,)
    for name, given in pinned.items():
        if name not in CHOICES:
            raise PlanError(f"A plan has no choice {name!r}.{did_you_mean(name, CHOICES)}")
        is_list = isinstance(given, Iterable) and not isinstance(given, str)
        if not (values := list(dict.fromkeys(given if is_list else [given]))):
            raise PlanError(f"{name} is pinned to no value at all.")
        for value in values:
            check_value(name, value)
        choices[name] = values
    return choices


def _sizes(job: Job, choices: Mapping[str, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """Ways to use all the devices. If a choice can avoid a refusal, it does so here."""

    def tried(name: str, likely: Iterable[Any]) -> Sequence[Any]:
        return [value for value in choices[name] if value in likely] or choices[name][:1]

    heads, layers = divisors(job.config.heads), range(job.config.layers + 1)
    for tp, cp, pp in product(tried("tp", heads), tried("cp", heads), tried("pp", layers)):
        dp, spare = divmod(job.devices, tp * cp * pp)
        if spare or dp not in choices["dp"]:
            continue
        rest = {
            "ep": tried("ep", divisors(cp * dp)),
            "micro_batch": tried("micro_batch", divisors(job.global_batch // dp)),
            "virtual_stages": tried(
                "virtual_stages", layers[: len(layers) // pp + 1] if pp > 1 else [1]
            ),
            "sequence_parallel": tried("sequence_parallel", [False, tp > 1]),
        }
        for values in product(*rest.values()):
            yield {"tp": tp, "cp": cp, "pp": pp, "dp": dp} | dict(zip(rest, values, strict=True))


def _why_none(job: Job, choices: Mapping[str, Sequence[Any]], refusals: Counter[str]) -> str:
    start = f"No plan trains this model on {counted(job.devices, 'device')}"
    if refusals:
        return "\n  ".join([f"{start}:", *(text for text, _ in refusals.most_common(3))])
    sizes = {name: choices[name] for name in ("tp", "cp", "pp", "dp")}
    pins = {name: values for name, values in sizes.items() if values != divisors(job.devices)}
    listed = ", ".join(f"{name} {' or '.join(map(str, values))}" for name, values in pins.items())
    return (
        f"{start}: tp x cp x pp x dp must be {job.devices:,}, with {listed}. Also, tp and cp "
        f"must divide the {job.config.heads} heads, and pp cannot exceed the "
        f"{job.config.layers} layers."
    )
