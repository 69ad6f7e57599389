"""Starting and ending MPI in a process that a launcher started."""

import atexit
import ctypes
import os
import sys

from replicasim._runtime.launch import abort, environment, limits
from replicasim.errors import LaunchError


def join_job() -> None:
    """Start MPI in a process that a launcher started, if the library suits that launcher."""
    place = environment.placement()
    assert place is not None
    import mpi4py

    if "mpi4py.MPI" not in sys.modules:
        # Under the wrong launcher, starting MPI aborts without saying why. So look first.
        mpi4py.rc.initialize, mpi4py.rc.finalize = False, False
        atexit.register(_finalize, os.getpid())
    try:
        from mpi4py import MPI
    except (ImportError, RuntimeError) as cause:
        from replicasim._runtime.launch.launcher import no_library

        raise no_library(cause) from None

    if not MPI.Is_initialized():
        open_mpi = MPI.get_vendor()[0] == "Open MPI"
        if not _can_join(place, open_mpi, MPI.Get_library_version()):
            raise _wrong_launcher(place)
        _fit_shared_memory(place.local_size or 1, open_mpi)
        MPI.Init_thread(MPI.THREAD_MULTIPLE)
        for comm in (MPI.COMM_SELF, MPI.COMM_WORLD):
            comm.Set_errhandler(MPI.ERRORS_RETURN)
    # A library that does not understand the launcher makes each process a job of its own.
    size = MPI.COMM_WORLD.size
    if size != (place.size or size) or size < max(place.rank + 1, place.local_size or 1):
        raise _wrong_launcher(place)
    place.size = size


def _fit_shared_memory(ranks: int, open_mpi: bool) -> None:
    try:
        os.environ.update(limits.shared_memory_settings(ranks, open_mpi, started=True))
    except LaunchError as error:
        if environment.first_on_machine():
            # The ranks of other machines may have found room, and be waiting for this one.
            abort.abort(1, str(error))
        raise


def _can_join(place: environment.Placement, open_mpi: bool, build: str) -> bool:
    """False if the library is known to abort under this launcher."""
    if open_mpi:
        return place.launcher != "MPICH" and environment.has_process_manager()
    # MPICH lists the options that it was built with, and speaks PMIx only if one asks for it.
    lacks_pmix = "MPICH configure:" in build and "pmix" not in build.lower()
    by_pmix = "PMIX_RANK" in os.environ and place.launcher != "MPICH"
    return place.launcher != "Open MPI" and not (lacks_pmix and by_pmix)


def _wrong_launcher(place: environment.Placement) -> LaunchError:
    from replicasim._runtime.launch.launcher import wrong_launcher

    return wrong_launcher(place)


def _finalize(pid: int) -> None:
    """mpi4py would do this in a forked child too, which then waits for the ranks for ever."""
    mpi = sys.modules.get("mpi4py.MPI")
    if os.getpid() == pid and mpi and mpi.Is_initialized() and not mpi.Is_finalized():
        # As late as mpi4py does it, since other exit handlers may still use a session.
        ctypes.pythonapi.Py_AtExit(ctypes.CDLL(mpi.__file__).MPI_Finalize)


def finalize() -> None:
    """End MPI now, in a rank that is about to exit without running its exit handlers."""
    sys.modules["mpi4py.MPI"].Finalize()
