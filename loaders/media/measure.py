"""What a clip holds, found by decoding all of it. Headers alone may be wrong."""

from contextlib import ExitStack
from typing import Any

from loaders.errors import RowError
from loaders.media.audio import read_sound
from loaders.media.container import opened_stream
from loaders.media.timeline import Timeline, check_pixels


def measure(content: bytes) -> dict[str, float]:
    with ExitStack() as stack:
        try:
            stream = stack.enter_context(opened_stream(content, "video"))
        except RowError:
            samples, rate = read_sound(content)
            return {"seconds": len(samples) / rate, "rate": rate, "channels": samples.shape[1]}
        return _of_video(stream)


def _of_video(stream: Any) -> dict[str, float]:
    timeline = Timeline(stream)
    for _, frame in timeline.frames(list(range(len(timeline.times)))):
        check_pixels(frame.width, frame.height, 1)
        width, height = (frame.width, frame.height)[:: -1 if round(frame.rotation / 90) % 2 else 1]
    found = {"seconds": timeline.seconds, "frames": len(timeline.times)}
    found |= {"width": width, "height": height}
    for track in stream.container.streams.audio[:1]:
        if track.codec_context is not None:
            found |= {"rate": track.rate, "channels": track.channels}
    return found
