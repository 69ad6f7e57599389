"""A script that prints the vendor and the path of mpi4py's MPI library, without starting MPI."""

import ctypes
import json
import os


class _SymbolInfo(ctypes.Structure):
    """POSIX's `Dl_info`."""

    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def main() -> None:
    import mpi4py

    mpi4py.rc.initialize = False
    from mpi4py import MPI

    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.CDLL(MPI.__file__).MPI_Init, ctypes.byref(info))
    print(json.dumps([MPI.get_vendor()[0], os.path.realpath(os.fsdecode(info.file))]))


if __name__ == "__main__":
    main()
