"""What the command line chose, and which peers can take part."""

import shlex
import sys
from dataclasses import dataclass
from importlib.util import find_spec

import click

PEERS = ("self-started", "unmerged", "hand-written", "torch", "jax")


@dataclass(frozen=True)
class Settings:
    replicas: tuple[int, ...]
    rounds: int
    peers: tuple[str, ...]
    quick: bool
    # Parts of the names of the layers to time. With none, all are timed.
    layers: tuple[str, ...] = ()


def is_installed(peer: str) -> bool:
    if peer in ("torch", "jax") and not find_spec(peer):
        command = shlex.join([sys.executable, "-m", "pip", "install", peer])
        click.echo(f"Skipping {peer}, which is not installed. Add it with: {command}", err=True)
        return False
    return True
