"""A sound or a video as a player, with its length and first frame where FFmpeg can tell them."""

from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from catalog.cards.pictures import data_url, picture_of
from loaders.errors import UsageError
from loaders.media.container import NoStreamError, opened_stream
from loaders.media.frames import upright
from loaders.media.sniff import sound_type
from loaders.media.span import Recording

_SOUND_BYTES = 1 << 20


@dataclass
class Player:
    name: str
    url: str
    """Empty for a card that stands alone, unless this is a sound that browsers play."""
    is_video: bool
    poster: str = ""
    seconds: float | None = None


def player_of(name: str, content: bytes, side: int, link: str) -> Player:
    kind, recording = sound_type(content), Recording.of(content)
    # A player stops where a longer sound is cut.
    url = link or (data_url(kind, content[:_SOUND_BYTES]) if kind else "")
    player = Player(name, url, is_video=not kind)
    with suppress(UsageError):  # FFmpeg is an extra.
        if player.is_video:
            try:
                with opened_stream(recording, "video") as stream:
                    player.seconds = (stream.container.duration or 0) / 1e6
                    if frame := next(stream.container.decode(stream), None):
                        pixels = np.ascontiguousarray(upright(stream, frame))
                        player.poster = picture_of(name, pixels, side).url
                return player
            except NoStreamError:
                player.is_video = False
        with opened_stream(recording, "audio") as stream:
            player.seconds = (stream.container.duration or 0) / 1e6
    return player
