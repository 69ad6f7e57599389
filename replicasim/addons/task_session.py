"""A session that knows its streams and its state, and keeps checkpoints of them."""

import importlib
import logging
import shutil
import tempfile
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from replicasim import DeviceToHostStream, HostToDeviceStream, Session
from replicasim._ir.variables import Variable
from replicasim._runtime.launch.start import on_first_instance
from replicasim._support.arrays import Array, as_float64
from replicasim._support.choices import check_choice
from replicasim._support.files import replacing
from replicasim.addons import _checkpoint
from replicasim.addons.named_tensors import NamedTensorData, NamedTensors
from replicasim.addons.streams import InputStreams, OutputStreams
from replicasim.session import h2dStreamBufferMaps

__all__ = ["TaskSession", "initialise_memmap_dir_from_checkpoint", "write_variables_pb"]

_WANDB, _ARTIFACT_TYPE = "wandb://", "checkpoints"
_REPORTS = ("none", "warn", "error")


class TaskSession(Session):
    """A `Session` with its `inputs`, its `outputs` and its `state`, a tree of variables.

    `session_state` is a dict that is saved with each checkpoint, in which `"steps"` counts the
    runs. Of the checkpoints that it writes, the session keeps the last `max_checkpoints`, or with
    None all.
    """

    def __init__(
        self,
        inputs: Iterable[HostToDeviceStream],
        outputs: Iterable[DeviceToHostStream],
        state: NamedTensors,
        max_checkpoints: int | None = 1,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self.inputs = (
            inputs if isinstance(inputs, InputStreams) else InputStreams.from_streams(inputs)
        )
        self.outputs = (
            outputs if isinstance(outputs, OutputStreams) else OutputStreams.from_streams(outputs)
        )
        self.state, self.max_checkpoints = state, max_checkpoints
        self.session_state: dict[str, Any] = {"steps": 0}
        self.__dataloader: Any = None
        # Oldest first.
        self.__checkpoints: list[Path] = []

    @property
    def dataloader(self) -> Any:
        """None, or an object whose `save(path)` and `resume(filename)` join each checkpoint."""
        return self.__dataloader

    @dataloader.setter
    def dataloader(self, dataloader: Any) -> None:
        fits = all(callable(getattr(dataloader, name, None)) for name in ("save", "resume"))
        if dataloader is not None and not fits:
            raise ValueError(f"A data loader needs `save` and `resume`, unlike {dataloader!r}.")
        self.__dataloader = dataloader

    def run(
        self, inputs: h2dStreamBufferMaps | None = None, downcast_inputs: bool = True
    ) -> dict[DeviceToHostStream, Array]:
        """`Session.run`, which here also counts a step."""
        outputs = super().run(inputs, downcast_inputs)
        self.session_state["steps"] = self.session_state.get("steps", 0) + 1
        return outputs

    def add_session_state_info(self, info: Mapping[str, Any]) -> None:
        """Merge a dict into `session_state`."""
        self.session_state.update(info)

    def get_named_tensors_data(self) -> NamedTensorData:
        """A copy of the state's values, under its paths."""
        values = self.__values().items()
        return NamedTensorData.from_dict({path: np.array(data) for path, (_, data) in values})

    def __values(self) -> dict[str, tuple[Any, Array]]:
        leaves = self.state.to_dict()
        data = self.get_tensors_data(leaves.values())
        return {path: (t, data[t]) for path, t in leaves.items()}

    def load_from_session(self, src: "TaskSession", report_missing: str = "none") -> None:
        """Copy the values at the paths that both states have. See `load_checkpoint`."""
        ours: dict[str, Any] = self.state.to_dict()
        theirs = src.__values()
        _report(report_missing, "variables", ours, theirs, "the other session")
        self.write_variables_data({ours[path]: theirs[path][1] for path in ours if path in theirs})

    def save_checkpoint(self, checkpoint_dir: str | Path) -> None:
        """Save the state, `session_state` and the data loader, to a folder or `wandb://<name>`.

        Every instance must call it. Instance 0 writes, while the others wait.
        """
        on_first_instance("save_checkpoint", partial(self.__save, checkpoint_dir, self.__values()))

    def __save(self, where: str | Path, values: Mapping[str, tuple[Variable, Array]]) -> None:
        save_loader = None if self.dataloader is None else self.dataloader.save
        if name := _artifact_name(where):
            wandb = importlib.import_module("wandb")
            with tempfile.TemporaryDirectory() as staged:
                _checkpoint.write(Path(staged), values, self.session_state, save_loader)
                artifact = wandb.Artifact(name, type=_ARTIFACT_TYPE)
                artifact.add_dir(staged)
                wandb.log_artifact(artifact)
            return
        folder = Path(where).expanduser().resolve()
        _checkpoint.write(folder, values, self.session_state, save_loader)
        self.__checkpoints = [*(older for older in self.__checkpoints if older != folder), folder]
        while self.max_checkpoints is not None and len(self.__checkpoints) > max(
            1, self.max_checkpoints
        ):
            _checkpoint.delete(self.__checkpoints.pop(0))

    def load_checkpoint(
        self, checkpoint_dir: str | Path, report_missing: str = "warn", skip_memmap: bool = False
    ) -> None:
        """Write the variables that a checkpoint has, and take on its `session_state`.

        `report_missing` is "none", "warn" or "error", for what only one side has. `skip_memmap`
        leaves out the variables that were saved from memory maps.
        """
        checkpoint = _open(checkpoint_dir)
        ours: dict[str, Any] = self.state.to_dict()
        raw = {path: t.name for path, t in ours.items() if t.name in checkpoint.raw}
        stored = {*checkpoint.arrays, *raw, *checkpoint.raw.keys() - set(raw.values())}
        state, loader = checkpoint.state(), checkpoint.folder / _checkpoint.DATALOADER
        report = partial(_report, report_missing, source=f"the checkpoint {checkpoint_dir}")
        report("variables", ours, stored)
        report("keys of session_state", self.session_state, state)
        if self.dataloader is not None and not loader.exists():
            report("data loaders", [loader.name], [])

        wanted = [p for p in ours if p in checkpoint.arrays or (p in raw and not skip_memmap)]
        self.write_variables_data(
            {ours[path]: checkpoint.value(path, ours[path]) for path in wanted}
        )
        if self.dataloader is not None and loader.exists():
            self.dataloader.resume(filename=str(loader))
        self.session_state = state

    def wandb_histogram(self, name: str, step: int, data: Array) -> None:
        """Log to wandb a histogram of the finite values, and a count of the others."""
        wandb = importlib.import_module("wandb")
        values = as_float64(np.asarray(data))
        finite = values[np.isfinite(values)]
        logged = {"histogram": wandb.Histogram(finite), "not_finite": values.size - finite.size}
        wandb.log({f"{name}:{key}": value for key, value in logged.items()}, step=step)

    def wandb_variable_histograms(self, step: int = 0) -> None:
        """`wandb_histogram` of each variable of the state, under its path."""
        for path, (_, data) in self.__values().items():
            self.wandb_histogram(path, step, data)


def _report(
    mode: str, what: str, ours: Collection[str], theirs: Collection[str], source: str
) -> None:
    check_choice("report_missing", mode, _REPORTS)
    sides = {"this session": set(ours) - set(theirs), source: set(theirs) - set(ours)}
    text = " ".join(
        f"Only {side} has these {what}: {', '.join(sorted(names))}."
        for side, names in sides.items()
        if names
    )
    if text and mode == "error":
        raise ValueError(text)
    if text and mode == "warn":
        logging.warning(text)


def _artifact_name(where: str | Path) -> str | None:
    return str(where).removeprefix(_WANDB) if str(where).startswith(_WANDB) else None


def _open(where: str | Path) -> _checkpoint.Checkpoint:
    if name := _artifact_name(where):
        wandb = importlib.import_module("wandb")
        # Only instance 0 has a run, as a rule.
        find = wandb.Api().artifact if wandb.run is None else wandb.use_artifact
        where = find(name if ":" in name else f"{name}:latest", type=_ARTIFACT_TYPE).download()
    return _checkpoint.Checkpoint(Path(where).expanduser())


def initialise_memmap_dir_from_checkpoint(
    checkpoint_dir: str | Path, memmap_dir: str | Path
) -> None:
    """Copy a checkpoint's raw files to where `memmap_dir` of the variable factories finds them."""
    for name, file in _open(checkpoint_dir).raw.items():
        target = Path(memmap_dir, f"{name}.npy").expanduser()
        target.parent.mkdir(parents=True, exist_ok=True)
        # Whole or not at all, since each instance may be copying it while another maps it.
        with replacing(target) as draft:
            shutil.copyfile(file, draft)


def write_variables_pb(session: Session, weights: Mapping[Variable, Any]) -> None:
    """The same as `session.write_variables_data(weights)`."""
    session.write_variables_data(weights)
