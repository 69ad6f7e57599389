"""A progress bar that also works under mpirun, which gives a script no terminal."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

_LINES = 10


class ProgressBar:
    """Redrawn in place on a terminal; anywhere else, printed as ten lines."""

    def __init__(self, title, steps):
        self._title, self._steps, self._done = title, steps, 0
        columns = BarColumn(), MofNCompleteColumn(), "{task.fields[loss]}", TimeElapsedColumn()
        self._progress = Progress("{task.description}", *columns)
        self._progress.disable = not self._progress.console.is_terminal
        self._task = self._progress.add_task(title, total=steps, loss="")

    def __enter__(self):
        self._progress.start()
        return self

    def __exit__(self, *_):
        if not self._progress.disable:
            self._progress.stop()

    def advance(self, loss):
        before, self._done = self._done * _LINES // self._steps, self._done + 1
        text, filled = f"loss {loss:.4f}", self._done * _LINES // self._steps
        self._progress.update(self._task, advance=1, loss=text)
        if self._progress.disable and filled > before:
            bar = ("###" * filled).ljust(3 * _LINES, "-")
            print(f"{self._title} [{bar}] {self._done}/{self._steps} {text}", flush=True)
