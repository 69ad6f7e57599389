"""Locks for threads that share a session, an Ir or ranks."""

import os
import threading
from contextlib import AbstractContextManager
from weakref import WeakKeyDictionary

# A lock cannot be pickled, so it is not stored on its owner.
_locks: WeakKeyDictionary[object, AbstractContextManager[object]] = WeakKeyDictionary()


def lock_of(owner: object) -> AbstractContextManager[object]:
    """The one re-entrant lock that belongs to `owner`."""
    return _locks.get(owner) or _locks.setdefault(owner, threading.RLock())


# The threads that hold them do not exist in a forked child.
os.register_at_fork(after_in_child=_locks.clear)
