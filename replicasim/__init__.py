"""Run PopXL programs on CPUs, with an MPI rank for each replica."""

import sys

if sys.platform == "win32":
    raise ImportError(
        "replicasim runs on Linux and macOS. On Windows, install it inside WSL: "
        "https://learn.microsoft.com/windows/wsl/install"
    )

from lazy_loader import attach_stub

# Every rank imports this package and needs little of it, so each name in __init__.pyi is imported
# on first use.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
__version__ = "0.1.0"

from replicasim._runtime.launch import joining  # noqa: E402, F401
from replicasim.compat import _paths  # noqa: E402, F401
