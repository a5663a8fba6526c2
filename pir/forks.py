"""Locks that a forked child can take, though the thread that held one at the fork does not exist in it."""

from __future__ import annotations

import threading
import weakref


class ForkSafe:
    """Has a `lock`, which is a new one in a forked child. So read the attribute at each use."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        _living[id(self)] = self

    def after_fork(self) -> None:
        self.lock = threading.RLock()


_living: weakref.WeakValueDictionary[int, ForkSafe] = weakref.WeakValueDictionary()


def renew_locks() -> None:
    """For a fork hook to call in the child."""
    for each in list(_living.values()):
        each.after_fork()
