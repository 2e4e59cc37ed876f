"""Open a text file as UTF-8, and cut it into lines, a block at a time."""

import codecs
import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import BinaryIO, cast

import numpy as np
import pyarrow as pa

from loaders import settings
from loaders.arrays.columns import Ints
from loaders.errors import ShardcatError, reason
from loaders.formats import compression
from loaders.formats.base import File, Options, record_batch

_BLOCK_BYTES = 4 << 20
_FAR_APART = 1024
_CACHED_BYTES = 256 << 10  # The flags of so many stay in the processor's cache.
_MARKS = {
    codecs.BOM_UTF8: None,
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Lines:
    """Consecutive lines, without their endings."""

    source: list[bytes] | bytes
    """Their texts, or a block of the file that holds them all."""
    offsets: Ints
    lengths: Ints
    numbers: Ints
    """As an editor counts them: from 1, with the empty ones."""
    origin: int = 0
    """The block's offset in the file."""

    def __len__(self) -> int:
        return len(self.numbers)

    @cached_property
    def texts(self) -> list[bytes]:
        if isinstance(block := self.source, list):
            return block
        starts = self.offsets - self.origin
        spans = zip(starts.tolist(), (starts + self.lengths).tolist(), strict=True)
        return [block[start:end] for start, end in spans]

    def as_batch(self) -> pa.RecordBatch:
        """Their texts as records."""
        if isinstance(self.source, list) or not len(self):
            return record_batch(self.texts)
        # The block as an array, in which each line is followed by what lies before the next.
        starts = self.offsets - self.origin
        edges = np.stack([starts, starts + self.lengths], 1).astype(np.int64, copy=False)
        buffers = [None, pa.py_buffer(edges), pa.py_buffer(self.source)]
        runs = pa.Array.from_buffers(pa.large_binary(), edges.size - 1, buffers)
        return pa.record_batch({"record": runs.take(np.arange(0, edges.size, 2))})

    def take(self, places: Sequence[int] | Ints) -> "Lines":
        kept, source = np.asarray(places, np.int64), self.source
        source = [source[at] for at in kept.tolist()] if isinstance(source, list) else source
        return Lines(
            source, self.offsets[kept], self.lengths[kept], self.numbers[kept], self.origin
        )

    def ending_at(self, offset: int) -> bytes:
        """The line break that starts at this offset in the file, of lines that lie in a block."""
        assert isinstance(self.source, bytes)
        found = self.source[offset - self.origin : offset - self.origin + 2]
        return found if found == b"\r\n" else found[:1]

    def without_blanks(self) -> "Lines":
        if isinstance(self.source, bytes) and self.lengths.all():
            firsts = np.frombuffer(self.source, np.uint8)[self.offsets - self.origin]
            if not np.count_nonzero(firsts <= 32):
                return self
        return self.take([at for at, text in enumerate(self.texts) if text.strip()])


@contextmanager
def open_utf8(file: File) -> Iterator[tuple[BinaryIO, int]]:
    """The text as UTF-8 past any byte-order mark, and that mark's length.

    The layout is marked as cached unless offsets in the stream are offsets in the file.
    """
    with compression.open_stream(file.path, file.lookup) as stream:
        head = peek(stream)[:256]
        marked = (name for mark, name in _MARKS.items() if head.startswith(mark))
        encoding = next(marked, file.options.encoding)
        # Zero bytes are valid UTF-8, so wider encodings would pass for it.
        if not encoding and 4 * head.count(0) > len(head):
            raise not_utf8(file, "has many zero bytes, as UTF-16 has, and", "utf-16-le")
        file.layout.cached |= bool(encoding) or not stream.seekable()
        if not encoding:
            yield stream, len(stream.read(3)) if head.startswith(codecs.BOM_UTF8) else 0
            return
        recoded = pa.transcoding_input_stream(pa.input_stream(stream), encoding, "utf-8")
        try:
            yield io.BufferedReader(recoded), 0
        except UnicodeError as error:
            raise file.bad(
                f"is not {encoding} text ({reason(error)})", "Repair it, or correct --encoding."
            ) from None


def not_utf8(file: File, where: str, example: str = "cp1252") -> ShardcatError:
    return file.bad(
        f"{where} is not UTF-8",
        f"Save it as UTF-8, or build with the shards' encoding, such as --encoding {example}.",
    )


def text_cut(options: Options, *others: str) -> str:
    """The `cut` of a text format. Under another encoding, the same bytes are other rows."""
    return ", ".join(filter(None, [*others, options.encoding and f"encoding {options.encoding}"]))


def read_lines(file: File, empty_too: bool = False, any_end: bool = False) -> Iterator[Lines]:
    with open_utf8(file) as (stream, offset):
        yield from lines_in(file, stream, offset, empty_too, any_end)


def lines_in(
    file: File,
    stream: BinaryIO,
    offset: int,
    empty_too: bool = False,
    any_end: bool = False,
    skip_to: int = 0,
) -> Iterator[Lines]:
    """Lines end with LF or CRLF, or all with CR. The last one needs no ending.

    With `any_end`, any line may end with CR. Without, it can `skip_to` the offset of a line,
    and counts lines from there.
    """
    longest = settings.LINE.value
    number, offset = 1, skip_to or offset
    blocks = _blocks_by_any_end if any_end else partial(_blocks, skip_to=skip_to)
    for block in blocks(stream, longest + 2):
        data = np.frombuffer(block, np.uint8)
        ends = places_of(b"\n", block)
        if any_end and len(returns := places_of(b"\r", block)):
            ends = np.sort(np.append(ends, returns[data.take(returns + 1, mode="clip") != 10]))
        if len(block) - 1 not in ends[-1:]:
            ends = np.append(ends, len(block))
        starts = np.concatenate([[0], ends[:-1] + 1])
        ends -= (data[ends - 1] == 13) & (ends > starts)
        lengths = ends - starts
        if lengths.max() > longest:
            raise settings.LINE.refusal(f"{file.path} line {number + int(lengths.argmax()):,}")
        kept = np.arange(len(ends)) if empty_too else np.flatnonzero(lengths)
        yield Lines(block, starts[kept] + offset, lengths[kept], kept + number, offset)
        offset += len(block)
        number += len(ends)


def _blocks(stream: BinaryIO, most: int, skip_to: int) -> Iterator[bytes]:
    """Runs of whole lines, except that a line is cut once it is past `most` bytes."""
    block = stream.read(_BLOCK_BYTES)
    cr_alone = b"\n" not in block and b"\r" in block[:-1]
    is_on_disk = isinstance(getattr(stream, "raw", None), io.FileIO) and not cr_alone
    if skip_to:
        stream.seek(skip_to)
        block = stream.read(_BLOCK_BYTES)
    while block:
        if cr_alone:
            yield (block + _through_cr(stream, most)).replace(b"\r", b"\n")
        else:
            yield block + stream.readline(most)
        if is_on_disk:
            yield from iter(partial(_whole_lines, stream, most), b"")
        block = stream.read(_BLOCK_BYTES)


def _blocks_by_any_end(stream: BinaryIO, most: int) -> Iterator[bytes]:
    block = b""
    while more := stream.read(_BLOCK_BYTES):
        block += more
        # A CR at the very end may be half of a CRLF.
        end = max(block.rfind(b"\n"), block.rfind(b"\r", 0, -1)) + 1
        if end or len(block) > most:
            yield block[: end or None]
            block = block[end or len(block) :]
    if block:
        yield block


def _whole_lines(file: BinaryIO, most: int) -> bytes:
    """A block, with its end found first, which saves copying it once more."""
    start = file.tell()
    file.seek(start + _BLOCK_BYTES)
    size = _BLOCK_BYTES + len(file.readline(most))
    file.seek(start)
    return file.read(size)


def places_of(byte: bytes, block: bytes) -> Ints:
    """Where they lie far apart, a search for each is faster than a look at every byte."""
    found, at = list[int](), block.find(byte)
    while at >= 0:
        found.append(at)
        if len(found) > 64 + at // _FAR_APART:
            data, starts = np.frombuffer(block, np.uint8), range(0, len(block), _CACHED_BYTES)
            each = (np.flatnonzero(data[s : s + _CACHED_BYTES] == ord(byte)) + s for s in starts)
            return np.concatenate(list(each))
        at = block.find(byte, at + 1)
    return np.array(found, np.int64)


def _through_cr(stream: BinaryIO, most: int) -> bytes:
    line = bytearray()
    while len(line) < most and not line.endswith(b"\r") and (ahead := peek(stream)):
        line += stream.read(ahead.find(b"\r") + 1 or len(ahead))
    return bytes(line)


def peek(stream: BinaryIO) -> bytes:
    return cast(io.BufferedReader, stream).peek()


def as_text(file: File, texts: list[bytes] | pa.Array, numbers: Ints, first_row: int) -> pa.Array:
    """A value for each row from `first_row` on. `numbers` are their lines."""
    binary = pa.array(texts, pa.large_binary()) if isinstance(texts, list) else texts
    try:
        return binary.cast(pa.large_string())
    except pa.ArrowInvalid:
        values: list[str | None] = []
    for at, text in enumerate(binary.to_pylist()):
        try:
            values.append(text.decode())
        except UnicodeError:
            file.skip(first_row + at, not_utf8(file, f"line {numbers[at]:,}"))
            values.append(None)
    return pa.array(values, pa.large_string())
