"""A program's streams, by name and by position."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

from replicasim import dtypes
from replicasim._ir.streams import Stream, d2h_stream, h2d_stream
from replicasim.addons.utils import OrderedDict

__all__ = ["InputStreams", "OutputStreams"]


class _Streams(OrderedDict[str, Any]):
    _make: ClassVar[Callable[..., Stream]]

    def __init__(self, /, **streams: tuple[Iterable[int], dtypes.dtype]) -> None:
        super().__init__()
        for name, (shape, dtype) in streams.items():
            self[name] = type(self)._make(shape, dtype, name)

    @classmethod
    def from_streams(cls, streams: Iterable[Stream]) -> Self:
        """Streams that exist, under their own names."""
        self = cls()
        self.update((stream.tensor_id, stream) for stream in streams)
        return self

    def copy(self) -> Self:
        """The same streams, under the same names."""
        other = type(self)()
        other.update(self.items())
        return other

    def __getitem__(self, key: str | int | slice) -> Any:
        return super().__getitem__(key) if isinstance(key, str) else list(self)[key]

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"There is no stream '{name}' among {list(self.keys())}.")
        return self[name]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.values())


class InputStreams(_Streams):
    """A stream to the replicas for each `name=(shape, dtype)`.

    It is an ordered dict that can also be read by attribute, position or slice. Iterating it gives
    the streams, not their names.
    """

    _make = h2d_stream


class OutputStreams(_Streams):
    """As `InputStreams`, for streams to the host."""

    _make = d2h_stream
