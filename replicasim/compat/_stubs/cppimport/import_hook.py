"""Importing this makes the applications' compiled bindings importable, as the real hook does."""

import sys

from replicasim import compat
from replicasim.compat import _bindings

compat.install()
sys.meta_path.append(_bindings.Finder())
