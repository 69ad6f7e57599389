"""The process of one rank that records: `python -m ... FOLDER`, under a launcher."""

import multiprocessing
import os
import pkgutil
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from replicasim._runtime.comm.calls import Call
from replicasim._runtime.launch import abort, mpi
from replicasim._support import script_context
from replicasim._support.scripts import flush_each_line, run_as_main
from replicasim._support.source import users_traceback
from replicasim._torch.environment import join_peers
from replicasim._torch.record import job

# Ranks that find the same fault do so within this time of each other.
_FAULT_SECONDS = 1.0


class _Faults:
    """An observer that hands a fault in the ranks' calls to the command, with this rank's line."""

    def __init__(self, file: Path) -> None:
        self._file, self._call = file, list[Call]()

    def issued(self, call: Call, results: object) -> None:
        self._call = [call]

    def waiting(self, call: Call) -> None:
        self._call = [call]

    def resumed(self, call: Call) -> None:
        pass

    def found(self, message: str) -> None:
        for call in self._call:
            job.save(self._file, (message, call.source))
            time.sleep(_FAULT_SECONDS)
            abort.abort(1)


def run_script(
    folder: Path, peers: Any, group: Any, kernel: Any, leave: Callable[[], object]
) -> NoReturn:
    """Run the script until its steps are recorded or it ends, and exit."""
    request: job.Request = job.load(folder / job.REQUEST)
    from replicasim._torch import distributed, gpus
    from replicasim._torch.rank import Rank
    from replicasim._torch.record.watch import Watch

    def stop() -> NoReturn:
        # The script is not unwound: its `finally` blocks might save a half-trained model.
        with watch.muted():
            job.save(folder / f"result-{peers.rank}", (watch.ended, watch.listener.result()))
            leave()
        for worker in multiprocessing.active_children():
            worker.terminate()
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(0)

    def show(kind: object, error: BaseException, frames: object) -> None:
        gpus.explain(error)
        print(f"replicasim: rank {peers.rank} failed.", file=sys.stderr)
        sys.stderr.write(users_traceback(error))

    flush_each_line()
    faults = _Faults(folder / f"fault-{peers.rank}")
    script_context.enter(on_fault=[faults.found])
    gpus.install(lambda: None)
    listener = pkgutil.resolve_name(request.listener)(*request.arguments)
    watch = Watch(listener, request.steps, stop, kernel)
    distributed.install(Rank(peers, [faults]), partial(group, watch))
    sys.excepthook = show
    abort.abort_on_exceptions()
    process = os.getpid()
    try:
        with watch:
            run_as_main(request.path, Path(request.path).read_bytes(), request.args)
    except SystemExit as leaving:
        if os.getpid() != process:
            raise
        if leaving.code:
            abort.abort(1, f"rank {peers.rank} exited: {leaving.code}")
    watch.finish()
    stop()


def main(folder: Path) -> NoReturn:
    peers = join_peers()
    from replicasim._torch.record.groups import WatchedGroup
    from replicasim._torch.record.watch import real_kernel

    def leave() -> None:
        peers.leave()
        mpi.finalize()

    run_script(folder, peers, WatchedGroup, real_kernel, leave)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
