"""Turns samples into the frames that an audio encoder takes."""

import functools
import hashlib
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ritorno.core.errors import RequestError
from ritorno.core.messages import MediaItem
from ritorno.ir.host_arrays import HostArray
from ritorno.layers.audio_processor import SAMPLE_RATE, AudioProcessor, MagnitudeMels, PowerMels

_FRAMES_AT_ONCE = 512  # They stay in the processor's cache.
_LEAST_POWER = 1e-10
_DECADES = 8  # Below the loudest value, all others count alike.


def frame_samples(processor: AudioProcessor) -> int:
    return processor.mels.hop if processor.mels else processor.shape.frame_values


def items_of(processor: AudioProcessor, samples: HostArray) -> list[MediaItem]:
    shape, mels = processor.shape, processor.mels
    if isinstance(mels, PowerMels):
        least = shape.item_frames * mels.hop if shape.is_one_token else mels.least_samples
        frames = _power_mels(samples, mels, shape.frame_values, least)
    elif mels:
        frames = _magnitude_mels(samples, mels, shape.frame_values)
    else:
        padding = -len(samples) % shape.frame_values
        frames = np.pad(samples, (0, padding)).reshape(-1, shape.frame_values)
    items = []
    for start in range(0, len(frames), shape.item_frames):
        data = (own := frames[start : start + shape.item_frames]).tobytes()
        digest = hashlib.sha256(b"audio" + data).digest()
        items.append(MediaItem(0, 1, shape.tokens(len(own)), data, digest, is_audio=True))
    return items


def _power_mels(samples: HostArray, mels: PowerMels, bins: int, least_samples: int) -> HostArray:
    length = max(len(samples), least_samples, mels.window)
    frames = np.zeros((length // mels.hop, bins), np.float32)
    # Frames that lie wholly in the added silence have no power, and need no transform.
    heard = np.pad(samples, (0, min(length - len(samples), 2 * mels.window)))
    windows = sliding_window_view(np.pad(heard, mels.window // 2, "reflect"), mels.window)
    filters = _filters(bins, mels.window, 0, SAMPLE_RATE / 2, is_slaney=True)
    _fill(frames, windows[:: mels.hop], mels.window, filters, is_power=True)
    np.log10(np.maximum(frames, _LEAST_POWER, out=frames), out=frames)
    np.maximum(frames, frames.max() - _DECADES, out=frames)
    frames += 4
    frames /= 4
    return frames


def _magnitude_mels(samples: HostArray, mels: MagnitudeMels, bins: int) -> HostArray:
    if len(padded := np.pad(samples, (mels.window // 2, 0))[:-1]) < mels.window:
        raise RequestError(f"it is shorter than the {mels.window // 2 + 1} samples of one frame")
    windows = sliding_window_view(padded, mels.window)[:: mels.hop]
    frames = np.zeros((len(windows), bins), np.float32)
    filters = _filters(bins, mels.transform, *mels.hertz, is_slaney=False)
    _fill(frames, windows, mels.transform, filters, is_power=False)
    np.log(frames + mels.floor, out=frames)
    return frames


def _fill(
    frames: HostArray,
    windows: HostArray,
    transform: int,
    filters: tuple[HostArray, HostArray, HostArray],
    is_power: bool,
) -> None:
    hann, (taken, weights, starts) = np.hanning(windows.shape[1] + 1)[:-1], filters
    for start in range(0, count := min(len(frames), len(windows)), _FRAMES_AT_ONCE):
        some = slice(start, min(start + _FRAMES_AT_ONCE, count))
        spectra = np.fft.rfft(windows[some] * hann, transform)
        powers = spectra.real**2 + spectra.imag**2
        values = powers if is_power else np.sqrt(powers)
        frames[some] = np.add.reduceat(values[:, taken] * weights, starts, axis=1)


@functools.cache
def _filters(
    bins: int, transform: int, lowest: float, highest: float, is_slaney: bool
) -> tuple[HostArray, HostArray, HostArray]:
    """List the frequencies under each triangle, their weights, and where each triangle's begin. A
    dense product would wake the threads of numpy's BLAS, which then spin beside the engine's."""
    if is_slaney:  # It is linear up to 1 kHz, which is 15 mels.
        step = math.log(6.4) / 27
        mels = np.linspace(0, 15 + math.log(highest / 1000) / step, bins + 2)
        corners = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp((mels - 15) * step))
    else:
        corners = 700 * np.expm1(
            np.linspace(math.log1p(lowest / 700), math.log1p(highest / 700), bins + 2)
        )
    hertz, (low, top, high) = (
        np.fft.rfftfreq(transform, 1 / SAMPLE_RATE),
        (corners[at : at + bins, None] for at in range(3)),
    )
    dense = np.minimum((hertz - low) / (top - low), (high - hertz) / (high - top)).clip(0)
    dense *= 2 / (high - low) if is_slaney else 1
    is_listed = dense > 0
    is_listed[:, 0] = True  # So that no triangle's list is empty.
    triangles, taken = np.nonzero(is_listed)
    return taken, dense[is_listed], np.searchsorted(triangles, np.arange(bins))
