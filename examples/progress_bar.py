"""Rich's progress bar, printed at each tenth where there is no terminal, as under mpirun."""

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


class ProgressBar(Progress):
    def __init__(self, title, steps):
        columns = BarColumn(30), MofNCompleteColumn(), "{task.fields[loss]}", TimeElapsedColumn()
        super().__init__(TextColumn("{task.description}", markup=False), *columns)
        self._task, self._steps = self.add_task(title, total=steps, loss=""), steps

    def advance(self, loss):
        self.update(self._task, advance=1, loss=f"loss {loss:.4f}")
        done = self.tasks[0].completed
        # Rich prints the last state itself.
        if not self.console.is_interactive and done < self._steps and done * 10 % self._steps < 10:
            self.console.print(self.get_renderable())
