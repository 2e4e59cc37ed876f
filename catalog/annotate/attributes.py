"""The text and number attributes of a callable object, less what its own calls did to them."""

import os
import weakref
from numbers import Number
from typing import Any

Attributes = dict[str, str]

# By id, since an object need not be hashable: as its user set them, and as its last call left them.
_history: dict[int, tuple[Attributes, Attributes]] = {}
_kept_alive: list[object] = []


def attributes_as_set(owner: object) -> Attributes:
    now = _present(owner)
    first, last = _history.get(id(owner), (now, now))
    by_user = {name for name in {*now, *last} if now.get(name) != last.get(name)}
    untouched = {name: value for name, value in first.items() if name not in by_user}
    return untouched | {name: now[name] for name in by_user & now.keys()}


def note_call(owner: object, as_set: Attributes) -> None:
    """Put the differences from `as_set` down to the object itself, as with a counter."""
    if id(owner) not in _history:
        try:
            weakref.finalize(owner, _history.pop, id(owner))
        except TypeError:  # It has slots. Its id must not pass to another object.
            _kept_alive.append(owner)
    _history[id(owner)] = as_set, _present(owner)


def _present(owner: object) -> Attributes:
    state: Any = object.__getstate__(owner)  # A dict, or a pair of them if it has slots.
    return {
        name: repr(value)
        for values in (state if isinstance(state, tuple) else [state])
        for name, value in (values or {}).items()
        if isinstance(value, str | os.PathLike | Number) and not name.startswith("__")
    }
