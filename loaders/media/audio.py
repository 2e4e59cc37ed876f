"""`loaders.Audio`: sound as float32 samples. libsndfile reads what it can, and FFmpeg the rest."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np

from loaders import settings
from loaders.arrays.columns import Array
from loaders.errors import RowError, reason
from loaders.media.codec import Codec, Job, library
from loaders.media.container import opened_stream
from loaders.units import whole_number

_UNKNOWN_LENGTH = 2**62
_ESTIMATED = ("MP3",)  # Without a Xing header, libsndfile guesses their length, and stops there.


@dataclass(frozen=True)
class Audio(Codec):
    """Decode a column to float32 tensors of (samples,), or (channels, samples) unless `mono`.

    `rate` is the samples a second to resample to. Without it, each clip keeps its own.
    """

    rate: int | None = None
    _: KW_ONLY
    mono: bool = True

    def __post_init__(self) -> None:
        if self.rate is not None:
            whole_number("Audio's rate", self.rate)
        library("soundfile", "audio")

    def decode(self, job: Job) -> list[Array]:
        return list(map(self._clip, job.contents))

    def _clip(self, content: bytes) -> Array:
        samples, rate = read_sound(content)
        if self.mono:
            channels = samples.shape[1]
            samples = (
                sum(samples.T[1:], samples[:, 0]) / channels if channels > 1 else samples[:, 0]
            )
        if self.rate and rate != self.rate:
            settings.SAMPLES.check(samples.size * self.rate // rate, "its sound, resampled,")
            samples = library("soxr", "audio").resample(samples, rate, self.rate)
        return np.ascontiguousarray(samples.T)


def read_sound(content: bytes) -> tuple[Array, int]:
    """(samples, channels), and their rate."""
    soundfile = library("soundfile", "audio")
    with _as_file(content) as file:
        try:
            sound = soundfile.SoundFile(file, closefd=False)
        except soundfile.LibsndfileError:
            return _with_ffmpeg(content)
        with sound:
            if sound.frames >= _UNKNOWN_LENGTH or sound.format in _ESTIMATED:
                return _with_ffmpeg(content)
            settings.SAMPLES.check(sound.frames * sound.channels, "its sound")
            try:
                samples = sound.read(dtype="float32", always_2d=True)
            except soundfile.LibsndfileError as error:
                raise RowError(f"its sound is damaged ({error.error_string})") from error
            if len(samples) < sound.frames or _is_cut_wav(content):
                raise RowError(f"its sound is cut short, after {len(samples):,} samples")
            return samples, sound.samplerate


def _is_cut_wav(content: bytes) -> bool:
    """libsndfile reads what there is. A WAV from a pipe says 0 or about 2 or 4 GB for its size."""
    declared = int.from_bytes(content[4:8], "little")
    return content.startswith(b"RIFF") and len(content) + 64 < declared < 0x7FFF0000


@contextmanager
def _as_file(content: bytes) -> Iterator[Any]:
    """libsndfile reads a descriptor by itself, but takes the GIL for each block of an object."""
    if not hasattr(os, "memfd_create"):
        yield io.BytesIO(content)
        return
    with open(os.memfd_create("sound"), "w+b") as file:
        file.write(content)
        file.seek(0)
        yield file.fileno()


def _with_ffmpeg(content: bytes) -> tuple[Array, int]:
    av, parts, count, most = library("av", "audio"), [], 0, settings.SAMPLES.value
    with opened_stream(content, "audio") as stream:
        as_floats, rate = av.AudioResampler("fltp"), stream.rate
        for frame in stream.container.decode(stream):
            try:
                parts += [each.to_ndarray() for each in as_floats.resample(frame)]
            except ValueError as error:
                raise RowError(f"its sound changes form part-way ({reason(error)})") from error
            count, rate = count + frame.samples * len(frame.layout.channels), frame.rate
            if count > most:
                raise settings.SAMPLES.refusal("its sound")
        if not parts:
            raise RowError("its sound has no samples")
        return np.concatenate(parts, axis=1).T, rate
