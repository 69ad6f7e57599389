"""Fitting a machine's constants to measurements, in logarithms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec
import numpy as np

from replicasim._cost.accelerator import Accelerator, Constants

_FIELDS = {f.name: f for f in msgspec.structs.fields(Accelerator)}
# How far a measurement is expected to lie from the model. Beyond it, an error counts linearly.
_NOISE = 0.05
_PROBE = 0.05
_REWEIGHTINGS = 10
# An architecture's constants start from the shared ones, or from those of the one that it follows.
_FOLLOWS = {"blackwell": "hopper"}


class Free(NamedTuple):
    """A constant to fit. Each spread is a standard deviation of its logarithm."""

    name: str
    # Around the default, which is what the constant stays at if no measurement bears on it.
    spread: float
    # Of an architecture's value around the shared one. With 0, all architectures share it.
    architecture_spread: float = 0


@dataclass(eq=False)
class Measurement:
    name: str
    source: str
    machine: Accelerator
    measured: float
    predict: Callable[[Accelerator], float]
    weight: float = 1
    _known: dict[Accelerator, float] = field(default_factory=dict)

    def log_error(self, constants: dict[str, float]) -> float:
        machine = msgspec.structs.replace(self.machine, **constants)
        if machine not in self._known:
            self._known[machine] = self.predict(machine)
        return float(np.log(self._known[machine] / self.measured))

    def error(self, constants: Constants) -> float:
        return float(np.expm1(self.log_error(constants.of(self.machine.architecture))))

    def slopes(self, constants: dict[str, float], names: Sequence[str]) -> dict[str, float]:
        here = self.log_error(constants)
        lower = {name: constants | {name: constants[name] * np.exp(-_PROBE)} for name in names}
        return {name: (here - self.log_error(lower[name])) / _PROBE for name in names}


def fit(
    measurements: Sequence[Measurement], free: Sequence[Free], fixed: Constants, rounds: int
) -> Constants:
    """`fixed` with the free constants added, by Gauss-Newton steps from their defaults.

    One round is enough where the predictions' logarithms are nearly linear in the constants'.
    """
    names = [constant.name for constant in free]
    measured = {m.machine.architecture for m in measurements}
    architectures = sorted({*measured, *_FOLLOWS, *_FOLLOWS.values()})
    spreads = {(c.name, ""): c.spread for c in free} | {
        (c.name, architecture): c.architecture_spread
        for c in free
        for architecture in architectures
        if c.architecture_spread
    }
    pull = np.diag((_NOISE / np.array([*spreads.values()])) ** 2)
    logs, weights = np.zeros(len(spreads)), np.array([m.weight for m in measurements])
    for number in range(rounds):
        constants = _constants(dict(zip(spreads, logs, strict=True)), fixed)
        own = [(m, constants.of(m.machine.architecture)) for m in measurements]
        errors = np.array([m.log_error(values) for m, values in own])
        slopes = [(_lineage(m.machine.architecture), m.slopes(v, names)) for m, v in own]
        jacobian = np.array([[s[n] * (a in of) for n, a in spreads] for of, s in slopes])
        step = np.zeros(len(spreads))
        for _ in range(_REWEIGHTINGS):
            weighted = jacobian.T * weights / np.hypot(1, (errors - jacobian @ step) / _NOISE)
            step = np.linalg.solve(weighted @ jacobian + pull, weighted @ errors + pull @ logs)
        # Half steps settle where the quickest algorithm changes with the constants.
        logs -= step if number == rounds - 1 else step / 2
    return _constants(dict(zip(spreads, logs, strict=True)), fixed)


def _lineage(architecture: str) -> list[str]:
    """Whose departures from a constant's default add up to its own. The shared one is unnamed."""
    return [architecture, *_lineage(_FOLLOWS.get(architecture, ""))] if architecture else [""]


def _constants(logs: dict[tuple[str, str], float], fixed: Constants) -> Constants:
    shared = dict(fixed.shared)
    architectures = {name: dict(own) for name, own in fixed.architectures.items()}
    for name, architecture in logs:
        value = _FIELDS[name].default * np.exp(sum(logs[name, a] for a in _lineage(architecture)))
        value = min(value, _FIELDS[name].type.__metadata__[0].le)
        own = architectures.setdefault(architecture, {}) if architecture else shared
        own[name] = float(f"{value:.3g}")
    return Constants(shared, architectures)
