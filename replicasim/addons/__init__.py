"""Modules, training transforms, layers and fused ops, with the interface of `popxl_addons`."""

from replicasim.addons import ops, transforms

# Programs log it. An installed package has no commit.
GIT_COMMIT: str | None = None

__all__ = [
    "GIT_COMMIT",
    "ops",
    "transforms",
]
