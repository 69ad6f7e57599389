"""What the command line chose."""

from dataclasses import dataclass

PEERS = ("self-started", "unmerged", "hand-written", "torch", "jax")


@dataclass(frozen=True)
class Settings:
    replicas: tuple[int, ...]
    rounds: int
    peers: tuple[str, ...]
    quick: bool
