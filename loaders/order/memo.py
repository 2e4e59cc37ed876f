"""Remember what a walk of the plan has just worked out."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Generic, TypeVar

_Made = TypeVar("_Made")


class Memo(threading.local, Generic[_Made]):
    """`make`, with each thread's last few results kept.

    Threads walk one plan at different places. Were they to share, a fast one would push out what
    a slow one needs at every step. There is no lock, so a fork cannot leave one held.
    """

    def __init__(self, make: Callable[..., _Made], size: int = 2) -> None:
        self._get = lru_cache(size)(make)

    def __call__(self, *key: int) -> _Made:
        return self._get(*key)
