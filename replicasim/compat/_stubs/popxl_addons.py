"""For a child process that has its parent's `sys.path`. `load` replaces this module."""

from replicasim import compat
from replicasim.compat import _addons

compat.install()
_addons.load()
