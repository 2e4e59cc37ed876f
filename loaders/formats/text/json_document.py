"""JSON that is no value a line: an array, indented objects, or rows under one key of an object."""

import json
from collections.abc import Iterable
from typing import Any

import msgspec

from loaders import settings
from loaders.errors import listed, reason, unknown
from loaders.formats.base import File, Subset
from loaders.formats.text.lines import not_utf8, open_utf8

_Members = list[msgspec.Raw] | dict[str, msgspec.Raw]
_split = msgspec.json.Decoder(_Members).decode
_split_sequence = msgspec.json.Decoder(msgspec.Raw).decode_lines


def rows_in(file: File) -> list[Any]:
    """The text of each row, as something that `bytes` takes."""
    text = _whole(file)
    if not text:
        return []
    if file.options.records or text.startswith(b"["):
        found = _container(file, _members(file, text))
        return found if isinstance(found, list) else list(found.values())
    try:
        return _split_sequence(text)
    except (ValueError, RecursionError):
        _members(file, text)
        return [text]


def _whole(file: File) -> bytes:
    with open_utf8(file) as (stream, _):
        return stream.read().strip()


def _members(file: File, text: Any) -> Any:
    """A list or a dict of texts, for an array or an object. None for any other value."""
    try:
        try:
            return _split(text)
        except ValueError:  # Only Python's reader takes NaN and half surrogates.
            value = json.loads(bytes(text))
        if isinstance(value, dict):
            return {key: json.dumps(item).encode() for key, item in value.items()}
        return [json.dumps(item).encode() for item in value] if isinstance(value, list) else None
    except RecursionError:
        raise settings.NESTING.refusal(f"The nesting of {file.path}") from None
    except UnicodeError as error:
        line = bytes(text)[: getattr(error, "start", 0)].count(b"\n") + 1
        raise not_utf8(file, f"line {line:,}") from None
    except ValueError as error:
        if file.options.records and getattr(error, "msg", "") == "Extra data":
            raise file.bad("holds several JSON values", "Build it without --records.") from None
        kind = "array" if text[:1] == b"[" else "object"
        raise file.bad(f"starts as a JSON {kind} but is not one ({reason(error)})") from error


def _container(file: File, top: Any) -> Any:
    """The members of the array or object that holds the rows."""
    key = file.options.records
    if key in (None, ".") and top is not None:
        return top
    if not isinstance(top, dict):
        raise file.bad("is no JSON object", "Build it without --records.")
    if key not in top:
        raise unknown("key", str(key), f"For --records, {file.path}", top)
    if (found := _members(file, top[key])) is None:
        raise file.bad(
            f"has neither an array nor an object under {key!r}",
            f"Give --records another of its keys: {listed(top, 40)}.",
        )
    return found


def with_chosen_rows(subset: Subset) -> bytes:
    """The file as it is, less the other rows. A repeat's key ends in `_copy1` and so on."""
    file = subset.file
    if not (text := _whole(file)):
        return text
    if not file.options.records and not text.startswith(b"["):
        return b"".join(record + b"\n" for record in subset.records())
    top = _members(file, text)
    found, rows = _container(file, top), subset.rows.tolist()
    if isinstance(found, list):
        chosen = b"[\n" + b",\n".join(found[row] for row in rows) + b"\n]"
    else:
        pairs = list(found.items())
        chosen = _object(
            (pairs[row][0] + (f"_copy{copy}" if copy else ""), pairs[row][1])
            for row, copy in zip(rows, subset.copy_numbers(), strict=True)
        )
    if found is not top:
        chosen = _object((top | {file.options.records: chosen}).items())
    return chosen + b"\n"


def _object(pairs: Iterable[tuple[str, Any]]) -> bytes:
    members = (b"%s: %s" % (json.dumps(key).encode(), bytes(text)) for key, text in pairs)
    return b"{\n" + b",\n".join(members) + b"\n}"


def note_container(file: File, lone: dict[str, Any]) -> None:
    """Warn if a file's only row seems to hold the rows that were meant."""
    values = list(lone.values())
    keys = [key for key, value in lone.items() if _holds_rows(value, len(lone) == 1)]
    if keys:
        key = max(keys, key=lambda key: len(lone[key]))
        advice = f"If its rows are under {listed(map(repr, keys))}, pass --records {key}."
    elif len(values) < 2 or set(map(type, values)) not in ({dict}, {list}):
        return
    elif all(type(value) is dict and "0" in value for value in values):
        advice = 'If pandas wrote it, write it with orient="records", since --records needs rows.'
    else:
        advice = "If each of its values is a row, pass `--records .`"
    file.warnings.append(f"{file.path} is one JSON object, and so one row. {advice}")


def _holds_rows(value: Any, is_alone: bool) -> bool:
    if type(value) is dict:
        return len(value) > 1 and set(map(type, value.values())) == {dict}
    if type(value) is not list:
        return False
    return set(map(type, value)) == {dict} or (is_alone and len(value) > 1)
