"""The search among the built-in transformer's plans: branch and bound, best guess first."""

import math
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from replicasim._cost.accelerator import Accelerator
from replicasim._cost.machine import load
from replicasim._cost.simulation import overlap_named
from replicasim._passes.pipeline import compile_steps
from replicasim._reports.estimate import assumptions
from replicasim._reports.forecast import Forecast
from replicasim._support.words import counted
from replicasim.models import Config, Model, ModelError, Plan, Training, load_config
from replicasim.models._errors import check_counts
from replicasim.planning._bounds import Bounds, Outlook, least_for_products
from replicasim.planning._ranking import Coverage, Ranking, Trial
from replicasim.planning._space import CHOICES, Family, Job, families
from replicasim.planning._toy import toy_command
from replicasim.planning._workers import Progress, Workers

MOST_DEVICES, MOST_SEQUENCES, MOST_TOKENS = 2**17, 2**20, 2**22
# Rounds have a fixed size, so that the result does not depend on the number of cores.
_COMPILED_AT_ONCE, _PROBED_AT_ONCE = 4, 32
# How many near misses are compiled, and the most that they may take, in devices' memories.
_NEAR_MISSES, _NEAR = 2, 1.6
# Compiling takes time in step with the layers. By default a search compiles this many in all.
_LAYERS_COMPILED, _LEAST_LIMIT, _MOST_LIMIT = 800, 10, 48


def search(
    model: Config | str | os.PathLike[str],
    machine: Accelerator | str | os.PathLike[str],
    *,
    devices: int,
    global_batch: int,
    seq: int,
    top: int = 5,
    limit: int | None = None,
    overlap: bool | str = True,
    jobs: int | None = None,
    progress: Progress | None = None,
    **pinned: Any,
) -> Ranking:
    """Rank the `top` plans that fit. A keyword pins a field of `Plan` to a value, or to a list.

    `model` is a `Config`, or what `load_config` takes. At most `limit` plans are compiled, and two
    near misses, on `jobs` processes. `progress(what, done, most)` is called as the search goes.
    Raises `PlanError` if the sizes and the pins allow no plan.
    """
    check_counts(ModelError, 1, devices=devices, global_batch=global_batch, seq=seq, top=top)
    sizes = {"devices": devices, "global_batch": global_batch, "seq": seq}
    for name, most in zip(sizes, (MOST_DEVICES, MOST_SEQUENCES, MOST_TOKENS), strict=True):
        if sizes[name] > most:
            raise ModelError(f"{name} must be at most {most:,}, not {sizes[name]:,}.")
    accelerator = machine if isinstance(machine, Accelerator) else load(machine)
    if not isinstance(accelerator, Accelerator):
        raise ModelError("Plans are ranked on accelerators, such as h100. This machine has CPUs.")
    config = model if isinstance(model, Config) else load_config(model)
    if limit is None:
        limit = max(min(_LAYERS_COMPILED // config.layers, _MOST_LIMIT), _LEAST_LIMIT, 2 * top)
    check_counts(ModelError, 1, limit=limit)

    job, overlap = Job(config, devices, global_batch, seq), overlap_named(overlap)
    state = _Search(job, families(job, pinned), accelerator, overlap, Workers(jobs, progress), top)
    state.run(limit)
    ranking = Ranking(
        f"{counted(global_batch, 'sequence')} of {counted(seq, 'token')} "
        f"on {devices:,} x {accelerator.label}",
        accelerator,
        tuple(state.trials),
        top,
    )
    shown = ranking.best or state.trials[0]
    assert shown.plan
    return replace(
        ranking,
        assumptions=assumptions(accelerator, True, shown.plan.kernels, overlap),
        coverage=state.coverage(),
        command=toy_command(config, shown.plan) if ranking.best else None,
    )


def compiled_trial(job: Job, machine: Accelerator, overlap: str, plan: Plan) -> Trial:
    training = Training(Model.random(job.config), plan, job.seq)
    program = compile_steps(training.ir, training.options)
    figures = Forecast(program, machine, training.ir._about, overlap).figures()
    return Trial({name: getattr(plan, name) for name in CHOICES}, figures, plan=plan)


def _outlooks(job: Job, machine: Accelerator, overlap: str, family: Family) -> list[Outlook]:
    return list(map(Bounds(job, family, machine, overlap).of, family.spreads))


def _kin(outlook: Outlook) -> Hashable:
    """What plans have in common that differ only in their virtual stages."""
    return outlook.base, outlook.spread.pp, outlook.spread.zero


class _Search:
    def __init__(
        self,
        job: Job,
        space: Sequence[Family],
        machine: Accelerator,
        overlap: str,
        workers: Workers,
        top: int,
    ) -> None:
        self._job, self._machine, self._workers, self._top = job, machine, workers, top
        self._setting, self._space = (job, machine, overlap), space
        self.trials: list[Trial] = []
        # A bound on the time of each family that is still to be probed.
        self._floors = {family: least_for_products(job, family, machine) for family in space}
        # The plans of the other families that were not compiled, by whether they may fit.
        self._open: list[Outlook] = []
        self._too_large: list[Outlook] = []
        # How the last compiled plan of each kin, and of each stage of ZeRO, differed from the
        # guess: a factor on its time, and the bytes above its bound.
        self._errors: dict[Hashable, tuple[float, int]] = {}

    def run(self, limit: int) -> None:
        most = limit + _NEAR_MISSES
        while chosen := self._promising(min(_COMPILED_AT_ONCE, limit - len(self.trials))):
            self._compile(chosen, most)
        self._compile(self._near_misses(), most)

    def _times(self) -> list[float]:
        return sorted(trial.step_seconds for trial in self.trials if trial.fits)

    def _to_beat(self) -> float:
        """A plan that takes this long has no place in the ranking."""
        return next(iter(self._times()[self._top - 1 :]), math.inf)

    def _pile(self, outlook: Outlook) -> list[Outlook]:
        return self._open if self._machine.fits(outlook.least_bytes) else self._too_large

    def _guess(self, outlook: Outlook) -> tuple[bool, float]:
        """Whether a plan will turn out too large, and its time, judging by those most like it."""
        errors = self._errors
        factor, extra = errors.get(_kin(outlook)) or errors.get(outlook.spread.zero, (1, 0))
        return not self._machine.fits(outlook.least_bytes + extra), outlook.likely_seconds * factor

    def _promising(self, count: int) -> list[Outlook]:
        """The plans to compile next. It first probes the families that could hold better ones."""
        while count:
            to_beat = self._to_beat()
            hopeful = (outlook for outlook in self._open if outlook.least_seconds < to_beat)
            chosen = _unrelated(sorted(hopeful, key=self._guess), count)
            if len(chosen) == count and not (last := self._guess(chosen[-1]))[0]:
                to_beat = min(to_beat, last[1])
            rivals = [family for family, floor in self._floors.items() if floor < to_beat]
            if not rivals:
                return chosen
            rivals.sort(key=lambda family: (family.base.recompute != "none", self._floors[family]))
            self._probe(rivals[:_PROBED_AT_ONCE], len(rivals))
        return []

    def _probe(self, chosen: Sequence[Family], rivals: int) -> None:
        done = len(self._space) - len(self._floors)
        results = self._workers.map(partial(_outlooks, *self._setting), chosen)
        least = {}
        for family, outlooks in zip(chosen, results, strict=True):
            del self._floors[family]
            least[family.base] = min(outlook.least_seconds for outlook in outlooks)
            for outlook in outlooks:
                self._pile(outlook).append(outlook)
        # Recomputing only adds work.
        for family, floor in self._floors.items():
            if family.base.recompute != "none":
                plain = family.without_recomputation().base
                self._floors[family] = max(floor, least.get(plain, 0))
        self._workers.tell("Pricing layers", done + len(chosen), done + rivals)

    def _compile(self, chosen: Sequence[Outlook], most: int) -> None:
        self._workers.tell("Compiling plans", len(self.trials), most)
        plans = [outlook.plan(self._job) for outlook in chosen]
        results = self._workers.map(partial(compiled_trial, *self._setting), plans)
        for outlook, trial in zip(chosen, results, strict=True):
            self._pile(outlook).remove(outlook)
            self.trials.append(trial)
            factor = trial.step_seconds / outlook.likely_seconds
            error = factor, trial.peak_memory_bytes - outlook.least_bytes
            self._errors[_kin(outlook)] = self._errors[outlook.spread.zero] = error
            self._workers.tell("Compiling plans", len(self.trials), most)

    def _near_misses(self) -> list[Outlook]:
        """The smallest plans that would win if they fitted; if none fits, the smallest of all."""
        best = next(iter(self._times()), math.inf)
        known = sum(not trial.fits and trial.step_seconds < best for trial in self.trials)
        wanted = _NEAR_MISSES - known * (best < math.inf)
        # By more than the guess may be off.
        faster = (o for o in self._too_large if self._guess(o)[1] < 0.99 * best)
        room = _NEAR * self._machine.usable_memory_bytes if best < math.inf else math.inf
        near = (outlook for outlook in faster if outlook.least_bytes < room)
        return _unrelated(sorted(near, key=lambda outlook: outlook.least_bytes), wanted)

    def coverage(self) -> Coverage:
        to_beat = self._to_beat()
        bounds = [(outlook.least_seconds, 1) for outlook in self._open]
        bounds += [(floor, len(family.spreads)) for family, floor in self._floors.items()]
        left = [(least, count) for least, count in bounds if least < to_beat]
        return Coverage(
            plans=sum(len(family.spreads) for family in self._space),
            compiled=len(self.trials),
            too_large=len(self._too_large),
            too_slow=sum(count for least, count in bounds if least >= to_beat),
            undecided=sum(count for _, count in left),
            least_seconds=min((least for least, _ in left), default=None),
            bounds=[(o.least_bytes, o.least_seconds) for o in self._open + self._too_large],
        )


def _unrelated(outlooks: Iterable[Outlook], count: int) -> list[Outlook]:
    """The first of each kin, since one of them says much about the rest."""
    firsts: dict[Hashable, Outlook] = {}
    for outlook in outlooks:
        if len(firsts) >= count:
            break
        firsts.setdefault(_kin(outlook), outlook)
    return list(firsts.values())
