"""Where each frame of a video is, and decoding some of them from the key frame before each."""

from bisect import bisect_right
from collections.abc import Iterator
from operator import attrgetter
from typing import Any

from loaders import settings
from loaders.errors import RowError

_SLACK_SECONDS = 0.5


class Timeline:
    """A stream's packets, which cost little to list, and say exactly where each frame is."""

    def __init__(self, stream: Any) -> None:
        check_pixels(stream.width, stream.height, 1)
        self._stream, self._codec = stream, stream.codec_context
        self._packets = [packet for packet in stream.container.demux(stream) if packet.size]
        listed = sum(not packet.is_corrupt for packet in self._packets)
        if listed < len(self._packets) or _is_indexed(stream, listed):
            raise RowError(f"its video is cut short, after {listed:,} frames")
        keys = [at for at, packet in enumerate(self._packets) if packet.is_keyframe]
        if not keys:
            raise RowError("its video has no key frame")
        stamps = {packet.pts for packet in self._packets} - {None}
        self._is_timed = stream.container.format.name != "avi" and len(stamps) == listed
        if self._is_timed and _ends_early(stream, max(self._packets, key=attrgetter("pts"))):
            raise RowError(f"its video is cut short, after {listed:,} frames")
        if not self._is_timed:  # Frames can then only be counted, from the start.
            self.times = list(range(len(self._packets) - keys[0]))
            self._keys, self._key_times = keys[:1], [0]
            return
        self._keys, self._key_times = keys, [self._packets[at].pts for at in keys]
        # An edit list hides some frames, and those before the first key frame cannot be decoded.
        shown = {packet.pts for packet in self._packets if not packet.is_discard}
        self.times = sorted(time for time in shown if time >= self._key_times[0])
        if not self.times:
            raise RowError("its video has no frames")

    @property
    def seconds(self) -> float:
        """Up to the end of the last frame, which is taken to last as long as the others."""
        count = len(self.times)
        if not self._is_timed or count == 1:
            return float(count / (self._stream.guessed_rate or self._stream.average_rate or 25))
        span = (self.times[-1] - self.times[0]) * self._stream.time_base
        return float(span * count / (count - 1))

    def frames(self, numbers: list[int]) -> Iterator[tuple[int, Any]]:
        """The frames with these rising numbers."""
        wanted = {self.times[number] for number in numbers}
        decoded: Iterator[tuple[int, Any]] = iter(())
        self._next = -1
        for number in numbers:
            time = self.times[number]
            key = self._keys[bisect_right(self._key_times, time) - 1]
            if key > self._next:
                decoded = self._from(key, wanted)
            frame = next((f for at, f in decoded if at >= time), None)
            if self._is_timed and (frame is None or frame.pts != time) and len(self._keys) > 1:
                # With intra refresh, a key frame is only where recovery starts.
                self._keys, self._key_times = self._keys[:1], self._key_times[:1]
                decoded = self._from(self._keys[0], wanted)
                frame = next((f for at, f in decoded if at >= time), None)
            if frame is None or (self._is_timed and frame.pts != time):
                raise RowError(f"its video is damaged, and lacks frame {number:,}")
            yield number, frame

    def _from(self, key: int, wanted: set[int]) -> Iterator[tuple[int, Any]]:
        codec, count = self._codec, 0
        codec.flush_buffers()
        for at in range(key, len(self._packets) + 1):
            self._next, packet = at + 1, self._packets[at] if at < len(self._packets) else None
            if packet is not None and self._is_timed:
                # A frame that no other depends on need not be decoded at all.
                codec.skip_frame = "DEFAULT" if packet.pts in wanted else "NONREF"
            for frame in codec.decode(packet):
                yield frame.pts if self._is_timed else count, frame
                count += 1


def _is_indexed(stream: Any, listed: int) -> bool:
    """Whether an MP4's index has frames that the file lacks."""
    return "mp4" in stream.container.format.name and listed < len(stream.index_entries)


def _ends_early(stream: Any, last: Any) -> bool:
    """Whether a Matroska file says that its only stream is longer."""
    container = stream.container
    if "matroska" not in container.format.name or len(container.streams) > 1:
        return False
    end = (last.pts + (last.duration or 0)) * stream.time_base
    return bool(last.duration and (container.duration or 0) / 1e6 > end + _SLACK_SECONDS)


def check_pixels(width: int, height: int, frames: int) -> None:
    settings.PIXELS.check(width * height * frames, f"its {width} x {height} video")
