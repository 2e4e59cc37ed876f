"""The text and number attributes of a callable object, less what its own calls did to them."""

import dis
import os
import weakref
from contextlib import suppress
from enum import Enum
from numbers import Number
from types import CodeType, FunctionType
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
        if _is_simple(value) and not name.startswith("__")
    }


def captured_by(function: FunctionType) -> Attributes:
    """The text and number variables that a function's own code uses from outside."""
    scope, code = function.__globals__, function.__code__
    values = {name: scope[name] for name in _globals_in(code) & scope.keys()}
    values |= {str(at): value for at, value in enumerate(function.__defaults__ or ())}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not yet set.
            values[name] = cell.cell_contents
    return {name: repr(value) for name, value in values.items() if _is_simple(value)}


def _globals_in(code: CodeType) -> set[str]:
    """With those of its comprehensions, which `inspect.getclosurevars` leaves out."""
    own = {step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"}
    return own.union(*(_globals_in(c) for c in code.co_consts if isinstance(c, CodeType)))


def _is_simple(value: object) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_simple, value))
    return isinstance(value, str | os.PathLike | Number | Enum)
