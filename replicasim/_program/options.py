"""The settings that a program is compiled and run with."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from numbers import Integral, Real
from typing import Literal

from replicasim._ir.ir import Settings
from replicasim._ir.tensor import Tensor
from replicasim._tiles import Target
from replicasim.ops.collectives._collective import Collective

# PopART's three come first.
MERGE_KINDS = tuple(
    dict.fromkeys(["all-reduce", "reduce-scatter", "all-gather", *Collective.kinds])
)


@dataclass(frozen=True, kw_only=True)
class Options:
    """How a `Session` compiles and runs its Ir. Flags given to `replicasim run` win over these."""

    # Run neighbouring collectives that match as one MPI call.
    merge: bool = True
    merge_kinds: Collection[str] = MERGE_KINDS
    # The most bytes of whole tensors in one merged call.
    merge_limit: int = 64 * 2**20
    # The most bytes that merging may add to peak memory. None is a quarter of it, or 1 MiB if more.
    merge_memory: int | None = None
    # Move and merge only the collectives whose input or result is one of these tensors, or names.
    merge_only: Collection[Tensor | str] | None = None
    # Move matching collectives next to each other. None does so whenever they can then merge.
    contiguate: bool | None = None
    # "serial" runs ops exactly as written; "free" moves them wherever no result can tell.
    schedule: Literal["free", "serial"] = "free"
    target: Target = field(default_factory=Target)
    # Reduce floats in replica order, for the same bits whatever the merging or the MPI library.
    reproducible: bool = False
    # After each run, compare the variables between the replicas that should agree on them.
    verify: bool = False
    # Seconds for which a replica may be stuck in one step, or silent.
    timeout: float = 300.0
    # Fuse ops into generated machine code. None does so unless the program is too small to gain.
    native_kernels: bool | None = None

    def __post_init__(self) -> None:
        listed = (
            self.merge_kinds.split(",") if isinstance(self.merge_kinds, str) else self.merge_kinds
        )
        kinds = {kind.strip().lower().replace("_", "-") for kind in listed}
        if unknown := kinds - {*MERGE_KINDS, ""}:
            raise ValueError(
                f"merge_kinds has no {min(unknown)!r}. Choose from {', '.join(MERGE_KINDS)}."
            )
        object.__setattr__(self, "merge_kinds", tuple(k for k in MERGE_KINDS if k in kinds))
        if self.merge_only is not None:
            only = self.merge_only
            chosen = [only] if isinstance(only, Tensor | str) else only
            names = {t.name if isinstance(t, Tensor) else t for t in chosen}
            object.__setattr__(self, "merge_only", tuple(sorted(names)))

        if not isinstance(self.merge_limit, Integral) or self.merge_limit < 0:
            raise ValueError(f"merge_limit must be a number of bytes, not {self.merge_limit!r}.")
        memory = self.merge_memory
        if memory is not None and (not isinstance(memory, Integral) or memory < 0):
            raise ValueError(f"merge_memory must be a number of bytes or None, not {memory!r}.")
        if not (isinstance(self.timeout, Real) and self.timeout > 0):
            raise ValueError(f"timeout must be a positive number of seconds, not {self.timeout!r}.")
        if self.schedule not in ("free", "serial"):
            raise ValueError(f"schedule must be 'free' or 'serial', not {self.schedule!r}.")
        if self.contiguate and self.schedule == "serial":
            raise ValueError(
                "contiguate=True (--contiguate) moves ops, but schedule='serial' (--serial) "
                "keeps them as written. Drop one of the two."
            )
        if not isinstance(self.native_kernels, bool | None):
            raise TypeError(
                f"native_kernels must be True, False or None, not {self.native_kernels!r}."
            )
        if not isinstance(self.target, Target):
            raise TypeError(f"target must be a replicasim.Target, not {self.target!r}.")

    @property
    def _contiguates(self) -> bool:
        if self.contiguate is None:
            return self.merge and self.schedule == "free"
        return self.contiguate

    def _switched(self, settings: Settings) -> "Options":
        """These options, with the switches of PopART that the program has set on its Ir."""
        schedule = settings.schedule or self.schedule
        contiguate = self.contiguate if settings.contiguate is None else settings.contiguate
        if contiguate and schedule == "serial":
            raise ValueError(
                "prepareScheduleForMergingCollectives (contiguate=True) moves ops, but "
                "AccumulateOuterFragmentSchedule.Serial (schedule='serial') keeps them as written. "
                "Drop one of the two."
            )
        options = replace(self, schedule=schedule, contiguate=contiguate)
        if not settings.merges:
            return options
        own = self.merge_kinds if self.merge else ()
        kinds = [kind for kind in MERGE_KINDS if settings.merges.get(kind, kind in own)]
        return replace(options, merge=bool(kinds), merge_kinds=kinds or self.merge_kinds)
