"""A span as a file of its own, for whatever takes bytes. The same span gives the same bytes."""

import io
from collections.abc import Container, Iterator
from contextlib import ExitStack
from fractions import Fraction
from typing import Any

import numpy as np

from loaders.arrays.columns import Array
from loaders.media.codec import library
from loaders.media.container import NoStreamError, has_stream, is_mp4, opened_stream
from loaders.media.frames import upright
from loaders.media.sniff import sound_type
from loaders.media.sound import HEAD_BYTES
from loaders.media.sound_span import read_padded, read_span
from loaders.media.span import Recording, Span
from loaders.media.timeline import RecountedError, Timeline

_COPIED = "h264", "hevc", "av1", "vp9", "mpeg4"
_PLAYED = "h264", "av1", "vp9", "vp8"
_ENCODING = {"crf": "12", "preset": "veryfast"}
_MILLISECOND = Fraction(1, 1000)
_OUT_OF_STEP = 0.1
"""Seconds by which sound and frames may differ, before anybody notices."""


def playable(recording: Recording, span: Span) -> bytes:
    """FLAC for FLAC, WAV for other sound, and MP4 for video. A whole file comes as it is."""
    kind = sound_type(recording.part(0, HEAD_BYTES))
    if kind not in ("audio/wav", "audio/flac", "audio/mpeg"):
        with ExitStack() as stack:
            try:
                stream = stack.enter_context(opened_stream(recording, "video", seeks=True))
            except NoStreamError:
                pass
            else:
                return _video(recording, stream, span)
    samples, rate, is_whole = read_span(recording, span)
    return recording.whole() if is_whole else _sound(samples, rate, kind == "audio/flac")


def for_browsers(content: bytes) -> tuple[str, bytes]:
    """A whole sound or video in a format that browsers play, and its media type."""
    if kind := sound_type(content):
        return kind, content
    recording, whole = Recording.of(content), Span(0, None)
    try:
        with opened_stream(recording, "video") as stream:
            is_webm = "webm" in stream.container.format.name
            if (is_webm or is_mp4(stream)) and _codec(stream) in _PLAYED:
                return "video/webm" if is_webm else "video/mp4", content
            return "video/mp4", _mp4(recording, stream, whole, Timeline(stream, whole), _PLAYED)
    except NoStreamError:
        return "audio/wav", _sound(*read_span(recording, whole)[:2], as_flac=False)


def _codec(stream: Any) -> str:
    return str(stream.codec_context.codec.canonical_name)


def _sound(samples: Array, rate: int, as_flac: bool) -> bytes:
    """In the narrowest type that holds every sample exactly."""
    write, out = library("soundfile", "audio").write, io.BytesIO()
    for bits in (16, 24) if -1 <= samples.min(initial=0) <= samples.max(initial=0) < 1 else ():
        levels = samples * np.float32(1 << bits - 1)
        if np.array_equal(whole := levels.astype(np.int32), levels):
            write(out, whole << 32 - bits, rate, f"PCM_{bits}", format="FLAC" if as_flac else "WAV")
            return out.getvalue()
    write(out, samples, rate, "FLOAT", format="WAV")
    content = out.getvalue()
    if (peak := content.find(b"PEAK", 0, content.index(b"data"))) < 0:
        return content
    return content[: peak + 12] + bytes(4) + content[peak + 16 :]  # It has the time of writing.


def _video(recording: Recording, stream: Any, span: Span) -> bytes:
    timeline, length = Timeline(stream, span), (stream.container.duration or 0) / 1e6
    if timeline.has_all_frames and not span.start and length <= span.end + _OUT_OF_STEP:
        return recording.whole()
    return _mp4(recording, stream, span, timeline, _COPIED)


def _mp4(
    recording: Recording, stream: Any, span: Span, timeline: Timeline, copied: Container[str]
) -> bytes:
    """Frames are encoded anew unless their codec is among `copied`."""
    try:
        return _muxed(recording, stream, span, timeline, copied)
    except RecountedError:
        return _muxed(recording, stream, span, timeline, copied)


def _muxed(
    recording: Recording, stream: Any, span: Span, timeline: Timeline, copied: Container[str]
) -> bytes:
    av, out = library("av", "video"), io.BytesIO()
    is_copied = timeline.is_timed and _codec(stream) in copied
    with ExitStack() as stack:
        target = stack.enter_context(av.open(out, "w", "mp4", {"fflags": "+bitexact"}))
        packets = list((_copied if is_copied else _encoded)(stream, timeline, target))
        if has_stream(stream.container, "audio"):
            flac = io.BytesIO(_sound_track(recording, span, timeline))
            source = stack.enter_context(av.open(flac, "r", "flac"))
            track = target.add_stream_from_template(source.streams.audio[0])
            for packet in (packet for packet in source.demux() if packet.size):
                packet.stream = track
                packets.append(packet)
        target.mux(sorted(packets, key=lambda packet: packet.dts * packet.time_base))
    return _ending_at(out.getvalue(), timeline.end - float(timeline.times[0]))


def _copied(stream: Any, timeline: Timeline, target: Any) -> Iterator[Any]:
    """The packets from the key frame on. Those before the time 0 are hidden by an edit list."""
    track = target.add_stream_from_template(stream, opaque=True)
    if stream.sample_aspect_ratio:
        track.codec_context.sample_aspect_ratio = stream.sample_aspect_ratio
    packets, first = timeline.packets()
    shown = np.array([packet.pts - first for packet in packets])
    # Matroska stores no decoding times, and these are the latest that would do.
    decoded = np.sort(shown) - (np.sort(shown) - shown).max()
    usual = max(round(timeline.step / stream.time_base), 1)
    for packet, pts, dts in zip(packets, shown.tolist(), decoded.tolist(), strict=True):
        own = library("av", "video").Packet(bytes(packet))  # The original may be marked as hidden.
        own.time_base, own.pts, own.dts = packet.time_base, pts, dts
        own.duration, own.stream = packet.duration or usual, track
        # Players start from the last key frame up to the time 0, and only the first is enough.
        own.is_keyframe = packet is packets[0] or (packet.is_keyframe and pts > 0)
        yield own


def _encoded(stream: Any, timeline: Timeline, target: Any) -> Iterator[Any]:
    """The frames as H.264, for a video whose own packets an MP4 cannot hold."""
    av, track = library("av", "video"), None
    rate = Fraction(1 / timeline.step).limit_denominator(1001)
    tick = 1 / (rate * max(round(1 / (rate * _MILLISECOND)), 1))
    for number, frame in timeline.frames(list(range(len(timeline.times)))):
        pixels = np.ascontiguousarray(upright(stream, frame))
        if track is None:
            height, width, _ = pixels.shape
            track = target.add_stream("libx264", rate, _ENCODING, width=width, height=height)
            track.pix_fmt = "yuv444p" if width % 2 or height % 2 else "yuv420p"
            track.codec_context.time_base, track.codec_context.thread_count = tick, 1
        new = av.VideoFrame.from_ndarray(pixels, "rgb24")
        new = new.reformat(track.width, track.height, track.pix_fmt, threads=1)
        new.time_base, new.pts = tick, round((timeline.times[number] - timeline.times[0]) / tick)
        yield from track.encode(new)
    yield from track.encode(None) if track else ()


def _sound_track(recording: Recording, span: Span, timeline: Timeline) -> bytes:
    """As FLAC, since the source's own packets would not end where the span does."""
    first = float(timeline.times[0])
    start = span.start if first - span.start <= _OUT_OF_STEP else first
    end = timeline.end if span.seconds is None else span.end
    samples, rate = read_padded(recording, Span(start, max(end - start, 0.001)))
    levels = np.rint(samples * 32768).clip(-32768, 32767)
    return _sound(levels / np.float32(32768), rate, as_flac=True)


def _ending_at(mp4: bytes, seconds: float) -> bytes:
    """With its first track's edit list cut there. The last frames may need later ones to decode."""
    content = bytearray(mp4)
    at = content.index(b"elst", content.rindex(b"moov"))
    size = 8 if content[at + 4] else 4  # By the version of the list.
    milliseconds = max(int(seconds / _MILLISECOND + 1e-6), 1)
    content[at + 12 : at + 12 + size] = milliseconds.to_bytes(size)
    return bytes(content)
