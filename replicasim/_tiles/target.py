"""The device that one replica runs on."""

from dataclasses import dataclass
from numbers import Integral


@dataclass(frozen=True)
class Target:
    """One replica's device: `tiles` tiles on each IPU, with `tile_memory` bytes on each tile."""

    tiles: int = 1472
    tile_memory: int = 624 * 1024

    def __post_init__(self) -> None:
        for name in ("tiles", "tile_memory"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, Integral):
                raise TypeError(f"{name} must be an integer, not {value!r}")
            if int(value) < 1:
                raise ValueError(f"{name} must be at least 1, not {value}")
            object.__setattr__(self, name, int(value))
