"""The elements of a read that no write has been found for yet."""

from replicasim._program.storage import Window


class Region:
    """Runs of storage that hold at least those elements. It is false once there are none."""

    def __init__(self, window: Window) -> None:
        self._window, self._runs = window, [_bounds(window)]

    def __bool__(self) -> bool:
        return bool(self._runs)

    def remove(self, written: Window) -> bool:
        """Take out the elements of a write. Returns whether it may have had any."""
        start, stop = _bounds(written)
        if not any(first < stop and start < last for first, last in self._runs):
            return False
        if _in_other_columns(written, self._window):
            return False
        if written == self._window:
            self._runs = []
        elif written.is_dense:
            parts = (((a, min(b, start)), (max(a, stop), b)) for a, b in self._runs)
            self._runs = [(a, b) for pair in parts for a, b in pair if a < b]
        return True


def _in_other_columns(a: Window, b: Window) -> bool:
    """Whether they are apart in each row, if rows are as long as their widest stride."""
    strides = [s for w in (a, b) for n, s in zip(w.shape, w.strides, strict=True) if n > 1]
    if (width := max(strides, default=0)) < 2:
        return False
    (first, last), (start, stop) = (
        _bounds(Window(w.shape, tuple(s * (s != width) for s in w.strides), w.offset % width))
        for w in (a, b)
    )
    return min(first, start) >= 0 and max(last, stop) <= width and (last <= start or stop <= first)


def _bounds(window: Window) -> tuple[int, int]:
    if 0 in window.shape:
        return 0, 0
    spans = [(n - 1) * stride for n, stride in zip(window.shape, window.strides, strict=True)]
    below, above = sum(s for s in spans if s < 0), sum(s for s in spans if s > 0)
    return window.offset + below, window.offset + above + 1
