"""The ops of PopXL. Each adds a node to the current graph and returns its result."""

from lazy_loader import attach_stub

# The exports are in __init__.pyi. A rank imports only the ops that its program has.
__getattr__, __dir__, __all__ = attach_stub(__name__, __file__)
