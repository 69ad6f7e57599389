"""Finding or starting the ranks for a program, however this process was started."""

from __future__ import annotations

import atexit
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TYPE_CHECKING

from replicasim._program.options import Options
from replicasim._program.program import Program
from replicasim._runtime.control.controller import Controller
from replicasim._runtime.control.worker import Worker
from replicasim._runtime.execute.staging import StreamStaging
from replicasim._runtime.launch import abort, environment, limits, mpi
from replicasim._support import script_context
from replicasim._support.words import byte_size, counted
from replicasim.errors import LaunchError

if TYPE_CHECKING:
    from replicasim._runtime.control.spmd import SpmdController
    from replicasim._runtime.launch.pool import Pool

# The private memory that Python, NumPy and MPI take on each rank.
_RANK_BYTES = 35 * 2**20

_pools: list[Pool] = []
_pools_lock = threading.Lock()
# The controller of the other ranks, when rank 0 alone runs the script.
_job_controller: Controller | None = None


def check_launchable(replicas: int) -> None:
    """Refuse a replica count that cannot be had, without starting anything."""
    job = environment.launched()
    if job and replicas > job.size:
        from replicasim._runtime.launch.launcher import relaunch_command

        raise LaunchError(
            f"The Ir has {replicas} replicas, but the launcher started "
            f"{counted(job.size, 'rank')}. Start it with:\n  {relaunch_command(replicas)}"
        )
    if not job and replicas > 1:
        _check_memory(replicas, 0)


def controller_for(program: Program) -> Controller:
    if program.replicas == 1:
        return Controller(worker=Worker())
    if environment.launched():
        with _reaching_first_session(max(program.options.timeout, Options.timeout)):
            return _job_controller or spmd_controller()
    staging = [
        StreamStaging(slots, program.host_transfers) for slots in (program.inputs, program.outputs)
    ]
    in_all = sum(len(part.members) * part.memory.nbytes for part in program.by_role())
    memory = in_all // program.replicas
    _check_memory(program.replicas, memory + 2 * sum(buffer.nbytes for buffer in staging))
    return _pool_for(program.replicas)


@contextmanager
def _reaching_first_session(timeout: float) -> Iterator[None]:
    """MPI starts only once every rank asks for it, and cannot tell if one has already left."""
    message = f"timed out after {timeout:g} s: not every rank has reached its first Session."
    timer = threading.Timer(min(timeout, threading.TIMEOUT_MAX), abort.abort, [1, message])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@cache
def spmd_controller() -> SpmdController:
    """The controller of a job in which every rank runs the script."""
    mpi.join_job()
    from replicasim._runtime.control.spmd import SpmdController

    return SpmdController()


def on_first_instance(what: str, action: Callable[[], None]) -> None:
    """Call `action`. If each rank runs the script, rank 0 alone does, and the others wait."""
    if script_context.current().instance:
        with _reaching_first_session(Options.timeout):
            controller = spmd_controller()
        controller.once(what, action)
    else:
        action()


def host_job(script: Callable[[], int]) -> int:
    """Run `script`: in a job, on rank 0 while the others serve it. Returns the exit code."""
    global _job_controller
    if not environment.launched():
        return script()
    mpi.join_job()
    from replicasim._runtime.launch.job import Job

    script_context.enter(instance=None)
    job = Job()
    if job.rank:
        job.serve()
        job.close()
        return 0

    def dismiss() -> None:
        job.close()
        job.controller.dismiss()

    # Registered first, so that it runs after any exit handler of the script's that uses a session.
    atexit.register(dismiss)
    _job_controller = job.controller
    return script()


def _pool_for(replicas: int) -> Pool:
    # The ranks of a job import this module too, and start no others.
    from replicasim._runtime.launch.pool import Pool

    with _pools_lock:
        fitting = [pool for pool in _pools if pool.alive and pool.size >= replicas]
        if fitting:
            return min(fitting, key=lambda pool: pool.size)
        for pool in [pool for pool in _pools if not (pool.alive and pool.handles)]:
            _pools.remove(pool)
            pool.shut_down()
        _pools.append(Pool(replicas))
        return _pools[-1]


def _check_memory(replicas: int, bytes_each: int) -> None:
    started = any(pool.alive and pool.size >= replicas for pool in _pools)
    needed = replicas * (bytes_each + (0 if started else _RANK_BYTES))
    if needed > (available := limits.free_memory()):
        raise LaunchError(
            f"{replicas} replicas need about {byte_size(needed)}, but this machine has "
            f"{byte_size(available)} free. To inspect the program without starting any, use:\n"
            "  replicasim schedule MODEL.py"
        )


@atexit.register
def _shut_down_pools() -> None:
    while _pools:
        _pools.pop().shut_down()


def _forget_pools() -> None:
    # A forked child that kept the sockets would keep the ranks alive after their host.
    while _pools:
        _pools.pop().disconnect()


os.register_at_fork(after_in_child=_forget_pools)
