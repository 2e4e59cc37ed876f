"""The errors that users can cause, and the pieces their messages share."""

import difflib
import logging
from collections.abc import Iterable
from functools import cache


class ShardcatError(Exception):
    """A problem with input, options or surroundings. The message names the remedy."""


class UsageError(ShardcatError, ValueError):
    """An option has a value that cannot work, whatever the data."""


class RowError(ShardcatError):
    """One row cannot be decoded. Its neighbours may be fine."""


class UnreadableError(ShardcatError):
    """The system failed to read a file, perhaps only for a moment."""


def unknown(kind: str, name: str, where: str, known: Iterable[str]) -> ShardcatError:
    """The error for a name that does not exist, with the nearest one and the full choice."""
    names = list(known)
    near = difflib.get_close_matches(name, names, n=1)
    hint = f" Did you mean {near[0]!r}?" if near else ""
    choice = f"Choose from: {listed(names, 40)}." if names else "It has none."
    return ShardcatError(f"{where} has no {kind} {name!r}.{hint} {choice}")


def listed(items: Iterable[object], most: int = 5) -> str:
    """The first few items, and a count of the rest."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def reason(error: BaseException) -> str:
    """Another library's error as a phrase that fits inside a sentence."""
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return text.strip().splitlines()[0].rstrip(".")


@cache
def warn_once(message: str) -> None:
    """For what is met again at every batch."""
    logging.getLogger("shardcat").warning(message)
