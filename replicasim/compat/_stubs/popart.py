"""For a child process that has its parent's `sys.path`. `install` replaces this module."""

from replicasim import compat

compat.install()
