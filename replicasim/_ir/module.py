"""The base class of reusable layers."""

from typing import Any

__all__ = ["Module"]


class Module:
    """A callable for `Ir.create_graph` that can keep the graph's tensors as attributes."""

    def build(self, *args: Any, **kwargs: Any) -> Any:
        """Add the module's ops to the current graph, and return its outputs."""
        raise NotImplementedError(f"{type(self).__name__} must define a `build` method.")

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.build(*args, **kwargs)
