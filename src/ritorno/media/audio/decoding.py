"""Reads audio as one channel at the models' rate, a block at a time."""

import io
import itertools
import os
import threading
from collections.abc import Generator, Iterator
from contextlib import ExitStack, closing
from numbers import Real
from typing import BinaryIO

import numpy as np
import soundfile
import soxr

from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_AUDIO_SECONDS, MAX_AUDIO_VALUES
from ritorno.ir.host_arrays import HostArray
from ritorno.layers.audio_processor import SAMPLE_RATE
from ritorno.media.containers import opened_container

Blocks = Generator[tuple[HostArray, float], None, None]
"""Each has a column for each channel, and comes with its sample rate."""

_BLOCK_VALUES = 1 << 18
_RATES = 1000, 768_000
_LOUDEST = 2.0**31  # Some programs save floats on the scale of integers.
_UNKNOWN_FORMAT = 1  # libsndfile's code.
_UNKNOWN_FRAMES = 1 << 62
# A small file may hold hours, so only a few are decoded past their first minutes at a time.
_SHORT_SAMPLES, _LONG_TURNS = 120 * SAMPLE_RATE, threading.Semaphore(2)


def read_audio(source: object, most_seconds: float = MAX_AUDIO_SECONDS) -> HostArray:
    """`source` is a file's bytes or path, or a pair of an array and its sample rate."""
    with ExitStack() as held:
        blocks = held.enter_context(closing(_blocks_of(source, most_seconds, held)))
        samples, is_long = bytearray(), False  # It grows in place, with no second copy.
        for block in _resampled(blocks):
            samples += block.data
            _require_at_most((count := len(samples) // block.itemsize) / SAMPLE_RATE, most_seconds)
            if count > _SHORT_SAMPLES and not is_long:
                is_long = held.enter_context(_LONG_TURNS)
    if not samples:
        raise RequestError("it has no samples")
    return np.frombuffer(samples, np.float32)


def _blocks_of(source: object, most_seconds: float, held: ExitStack) -> Blocks:
    if isinstance(source, bytes):
        return _decoded(io.BytesIO(source), most_seconds)
    if isinstance(source, os.PathLike):
        try:
            return _decoded(held.enter_context(open(source, "rb")), most_seconds)
        except OSError as problem:
            raise RequestError(f"it cannot be read: {problem.strerror}") from None
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Real):
        return _given(np.asarray(source[0]), float(source[1]))
    kind = type(source).__name__
    raise RequestError(f"it is of type {kind}, not a file, or a pair of samples and their rate")


def _given(samples: HostArray, rate: float) -> Blocks:
    if samples.ndim != 1 or samples.dtype.kind != "f":
        raise RequestError("its samples must be floats from -1 to 1, in one dimension")
    for start in range(0, len(samples), _BLOCK_VALUES):
        yield samples[start : start + _BLOCK_VALUES, None], rate


def _decoded(file: BinaryIO, most_seconds: float) -> Blocks:
    if not file.seekable():
        raise RequestError("it is a pipe, and not a file")
    if not file.read(1):
        raise RequestError("it is empty")
    file.seek(0)
    try:
        with soundfile.SoundFile(file) as sound:
            if sound.frames < _UNKNOWN_FRAMES and sound.format != "MP3":  # An MP3's may be a guess.
                _require_at_most(sound.frames / sound.samplerate, most_seconds)
            frames = max(_BLOCK_VALUES // sound.channels, 1)
            while len(block := sound.read(frames, "float32", always_2d=True)):
                yield block, sound.samplerate
            return
    except soundfile.LibsndfileError as problem:
        if problem.code != _UNKNOWN_FORMAT:
            raise RequestError(f"it is damaged: {problem.error_string}") from None
    yield from _from_container(file)


def _from_container(file: BinaryIO) -> Blocks:
    needs = "it is not WAV, FLAC, MP3 or Ogg, and M4A, WebM and video need PyAV"
    with opened_container(file, needs) as container:
        from av import AudioResampler

        if not container.streams.audio:
            raise RequestError("it has no sound")
        to_floats = AudioResampler("flt")
        for frame in container.decode(audio=0):
            for floats in to_floats.resample(frame):
                yield floats.to_ndarray().reshape(floats.samples, -1), floats.sample_rate


def _resampled(blocks: Blocks) -> Iterator[HostArray]:
    values = 0
    for rate, run in itertools.groupby(blocks, lambda block: block[1]):
        if not _RATES[0] <= rate <= _RATES[1]:
            raise RequestError(f"its rate is {rate:,} Hz, outside {_RATES[0]:,} to {_RATES[1]:,}")
        resampler = soxr.ResampleStream(rate, SAMPLE_RATE, 1) if rate != SAMPLE_RATE else None
        for block, _ in run:
            if (values := values + block.size) > MAX_AUDIO_VALUES:
                raise RequestError(
                    f"its channels have over {MAX_AUDIO_VALUES:,} samples, the limit"
                )
            if not np.abs(block).max() <= _LOUDEST:
                raise RequestError("it has a sample that is not a number, or is far out of range")
            mono = np.einsum("sc->s", block.astype(np.float32, copy=False)) / block.shape[1]
            yield resampler.resample_chunk(mono) if resampler else mono
        if resampler:
            yield resampler.resample_chunk(np.zeros(0, np.float32), last=True)


def _require_at_most(seconds: float, most_seconds: float) -> None:
    if seconds > most_seconds:
        raise RequestError(f"it is over {most_seconds:,.0f} seconds long, the limit for this model")
