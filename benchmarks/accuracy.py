"""Estimated against measured step time. `python -m benchmarks.accuracy` prints it as Markdown.

The jobs are timed between the rounds of one calibration, so that both meet the same noise.
Calibration sees nothing of them.
"""

import os
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path

import numpy as np

import replicasim as rs
from benchmarks.results import Comparison, machine
from benchmarks.settings import Settings
from replicasim._cli.inspecting import Subject
from replicasim._cli.script import Script
from replicasim._cost.calibration import calibrate, sample, typical

ROOT = Path(__file__).parents[1]
SCRIPTS = (
    "benchmarks/jobs/deep.py",
    "benchmarks/jobs/wide.py",
    "benchmarks/jobs/transformer.py",
    "examples/hello.py",
    "examples/custom_op.py",
    "examples/digits.py",
    "examples/digits_sharded.py",
    "examples/gpt2.py --tiny",
)
REPLICAS = (2, 4)
TURNS, TURN_SECONDS, BATCHES = 25, 0.025, 16


@dataclass
class Case:
    name: str
    built: rs.Compilation
    samples: list[float] = field(default_factory=list)

    @property
    def replicas(self) -> int:
        return self.built.replicas

    def timer(self, sessions: ExitStack) -> Callable[[], None]:
        session = sessions.enter_context(rs.Session(self.built._ir, weights_to_host_on_exit=False))
        rng = np.random.default_rng(0)
        feeds = cycle([self._inputs(session, rng) for _ in range(BATCHES)])

        def turn() -> None:
            # Long training on random labels would end in subnormal numbers, which are slow.
            session.weights_from_host()
            self.samples.append(sample(lambda: session.run(next(feeds)), TURN_SECONDS))

        return turn

    def _inputs(self, session: rs.Session, rng: np.random.Generator) -> dict:
        """Random data, the same on each replica, as some streams must be."""
        inputs = {}
        for stream in session.expected_inputs():
            high = 1 if stream.dtype.is_floating_point else 10
            data = rng.uniform(0, high, stream.shape).astype(stream.dtype.as_numpy())
            inputs[stream] = np.stack([data] * self.replicas)
        return inputs


def cases(counts: Sequence[int]) -> Iterator[Case]:
    for line in SCRIPTS:
        path, *arguments = line.split()
        script = Script("estimate", str(ROOT / path), arguments, replicas=None, overrides={})
        subject = Subject(script, session_number=None, as_json=True, keeps_weights=True)
        for count in counts:
            case = Case(line.rpartition("/")[2], subject.inspect_with(replicas=count))
            # One example fixes its own replica count.
            if case.replicas == count:
                yield case


def compare(counts: Sequence[int]) -> list[tuple[Case, float, float]]:
    """Each case, with its estimated and its measured seconds."""
    # The largest first, so that one pool of ranks serves them all.
    found = list(cases(sorted(counts, reverse=True)))
    with ExitStack() as sessions:
        turns = [case.timer(sessions) for case in found]

        def between_rounds(fraction: float) -> None:
            if int(fraction * TURNS) > len(found[0].samples):
                for turn in turns:
                    turn()

        described = calibrate(max(counts), between_rounds).machine
    return [
        (c, c.built.estimate(described)["step_seconds"], typical(c.samples))
        for c in sorted(found, key=lambda case: case.replicas)
    ]


def measure(settings: Settings) -> Iterator[Comparison]:
    for case, estimated, measured in compare(settings.replicas):
        name = f"{case.name}, {case.replicas} replicas"
        yield Comparison(name, "estimate", estimated, "a real run", measured)


def main() -> None:
    rows = compare(REPLICAS)
    print(f"{machine()}\n")
    print("| Script | Replicas | Estimated (ms) | Measured (ms) | Error |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for case, estimated, measured in rows:
        times = f"{estimated * 1e3:.3f} | {measured * 1e3:.3f}"
        print(f"| `{case.name}` | {case.replicas} | {times} | {estimated / measured - 1:+.0%} |")
    errors = [abs(estimated / measured - 1) for _, estimated, measured in rows]
    print(f"\nMedian error: {statistics.median(errors):.0%}. Largest: {max(errors):.0%}.")


if __name__ == "__main__":
    # The ranks inherit this environment, in which OpenBLAS should choose its own kernels.
    for variable in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE"):
        os.environ.pop(variable, None)
    main()
