"""A job that is small enough to compile every plan of, on a device that some of them overfill."""

from functools import cache

from msgspec.structs import replace

from replicasim import models, planning
from replicasim._cost.machine import load

CONFIG = models.Config(family="llama", layers=2, hidden=2048, heads=4, vocab=1024, positions=4096)
SIZES = {"devices": 2, "global_batch": 4, "seq": 4096}
PINS = {"cp": 1, "zero": [1, 3], "micro_batch": [1, 2], "recompute": ["none", "full"]}


def device(gib):
    return replace(load("h100"), memory_bytes=int(gib * 2**30), runtime_bytes=0)


MACHINE = device(2.5)


def search(machine=MACHINE, **changes):
    return planning.search(CONFIG, machine, **{"jobs": 1, "top": 2} | SIZES | PINS | changes)


ranking = cache(search)
