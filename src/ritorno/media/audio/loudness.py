"""Finds the pauses and the silences of a recording, by its loudness alone."""

from collections.abc import Iterator

import numpy as np

from ritorno.ir.host_arrays import HostArray
from ritorno.layers.audio_processor import SAMPLE_RATE

_TICK = SAMPLE_RATE // 50  # Samples that are measured together.
_TICKS_AT_ONCE = 512
_SILENT_DECIBELS = -75  # A few steps of 16-bit audio.
_PAUSE_TICKS, _SYLLABLE_TICKS = 20, 5
_SHORTEST_SHARE = 0.6  # Of the longest clip.
_DECIBELS_PER_TICK = 0.01  # A later pause makes fewer clips, so it may be a little less quiet.
_STEADY_DECIBELS = 6
_LOUD_DECIBELS = 15  # Below the louder moments of speech.


class Loudness:
    """Its methods take and give the numbers of samples."""

    def __init__(self, samples: HostArray) -> None:
        self._length, at_once = len(samples), _TICK * _TICKS_AT_ONCE
        runs = (samples[start : start + at_once] for start in range(0, len(samples), at_once))
        ticks = (np.pad(run, (0, -len(run) % _TICK), "edge").reshape(-1, _TICK) for run in runs)
        self._powers = np.concatenate([one.var(axis=1, dtype=np.float64) for one in ticks])

    def clips(self, longest: int) -> Iterator[range]:
        """Cut it at pauses into clips of at most so many samples, and leave long silences out."""
        sounds = np.flatnonzero(self._decibels(range(self._length)) > _SILENT_DECIBELS) * _TICK
        start = 0
        while (next_sound := np.searchsorted(sounds, start)) < len(sounds):
            if sounds[next_sound] > start + SAMPLE_RATE:  # Whisper expects to hear speech by then.
                start = int(sounds[next_sound]) - SAMPLE_RATE // 2
            end = self._length
            if end > start + longest:
                first = start + int(longest * _SHORTEST_SHARE) // _TICK * _TICK
                levels = self._decibels(range(first, start + longest), _PAUSE_TICKS)
                levels -= _DECIBELS_PER_TICK * np.arange(len(levels))
                end = min(
                    first + (int(levels.argmin()) + _PAUSE_TICKS // 2) * _TICK, start + longest
                )
            yield range(start, end)
            start = end

    def is_steady(self, span: range) -> bool:
        """Whether it is as even as a hum or a hiss, with none of the swings of syllables."""
        levels = self._decibels(span, _SYLLABLE_TICKS)
        levels = levels[levels > _SILENT_DECIBELS]
        return not len(levels) or levels.max() - np.quantile(levels, 0.1) < _STEADY_DECIBELS

    def loud_seconds(self, span: range, speech: range) -> float:
        """For how long a span is about as loud as some speech."""
        if not span or not speech:
            return 0
        floor = np.quantile(self._decibels(speech), 0.9) - _LOUD_DECIBELS
        return float((self._decibels(span) > floor).sum() * _TICK / SAMPLE_RATE)

    def main_sound(self, span: range) -> range:
        """Narrow a span with pauses in it to the longest sound between them."""
        if len(span) <= _PAUSE_TICKS * _TICK:
            return span
        levels = self._decibels(span)
        loud = np.flatnonzero(levels > levels.max() - _LOUD_DECIBELS)
        sounds = np.split(loud, np.flatnonzero(np.diff(loud) > _PAUSE_TICKS // 2) + 1)
        first, last = max(reversed(sounds), key=len)[[0, -1]].tolist()
        start = (first - 1) * _TICK if first > _PAUSE_TICKS // 2 else 0
        return span[start : (last + _PAUSE_TICKS // 2) * _TICK]

    def _decibels(self, span: range, ticks: int = 1) -> HostArray:
        """For each run of so many ticks."""
        powers = self._powers[span.start // _TICK : -(-span.stop // _TICK)]
        means = np.convolve(powers, np.ones(ticks) / ticks, "valid")
        levels: HostArray = 10 * np.log10(means.clip(10 ** (_SILENT_DECIBELS / 10 - 0.1)))
        return levels
