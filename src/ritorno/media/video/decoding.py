"""Reads chosen frames of a video as a player shows them: upright, and in square pixels."""

import io
import os
import threading
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Annotated, Any

import numpy as np
from msgspec import Meta
from PIL import Image

from ritorno.core.errors import RequestError
from ritorno.core.fields import convert
from ritorno.core.request_limits import MAX_IMAGE_PIXELS, MAX_VIDEO_FRAMES, MAX_VIDEO_PIXELS
from ritorno.layers.video_processor import Footage
from ritorno.media.containers import opened_container

TURNS = threading.Semaphore(2)
"""To be held while a video is read, since a decoder keeps many frames."""

_Rate = Annotated[float, Meta(ge=1e-3, le=1e6)]
_WIDEST_PIXEL = 4


class Video(ABC):
    footage: Footage

    @abstractmethod
    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        """The numbers are the footage's, in ascending order."""


def open_video(source: object) -> Video:
    """`source` is a file's bytes or path, or a pair of an array of frames and its metadata."""
    if isinstance(source, os.PathLike):
        try:
            source = Path(source).read_bytes()
        except OSError as problem:
            raise RequestError(f"it cannot be read: {problem.strerror}") from None
    if isinstance(source, bytes):
        return _File(source)
    if isinstance(source, tuple) and len(source) == 2 and isinstance(source[1], Mapping):
        return _Frames(np.asarray(source[0]), source[1])
    kind = type(source).__name__
    raise RequestError(
        f"""it is of type {kind}, not a file, or a pair of frames and {{"fps": N}}"""
    )


class _Frames(Video):
    def __init__(self, frames: Any, metadata: Mapping[str, Any]) -> None:
        if frames.ndim != 4 or frames.shape[3] != 3 or frames.dtype != np.uint8 or not frames.size:
            raise RequestError("its frames must be bytes, as [frame, row, column, colour]")
        rate = convert(metadata.get("fps"), _Rate, "its fps", RequestError)
        # As in vLLM, they may have been taken evenly from more.
        whole = metadata.get("total_num_frames", len(frames))
        rate *= len(frames) / convert(whole, Annotated[int, Meta(ge=1)], "its frames", RequestError)
        self._frames, self.footage = frames, Footage(len(frames), rate, frames.shape[2:0:-1])

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        return (Image.fromarray(self._frames[number]) for number in numbers)


class _File(Video):
    def __init__(self, data: bytes) -> None:
        """Many files state no count of frames, or a wrong one, so their packets are counted."""
        self._data, times = data, []
        with self._opened() as container:
            stream, first = _stream_of(container), None
            for packet in container.demux(stream):
                if packet.size and not packet.is_discard:
                    times.append(packet.dts if packet.pts is None else packet.pts)
                first = first or next(iter(packet.decode()), None)
                pixels = len(times) * (first.width * first.height if first else 1)
                if len(times) > MAX_VIDEO_FRAMES or pixels > MAX_VIDEO_PIXELS:
                    limits = f"{MAX_VIDEO_FRAMES:,} frames, or {MAX_VIDEO_PIXELS:,} pixels in all"
                    raise RequestError(f"it has over {limits}, the limit")
            if not first or not times or None in times:
                raise RequestError("it has no frames with times")
            times.sort()
            self._seconds = [float((time - times[0]) * stream.time_base) for time in times]
            rate = float(stream.average_rate or 1)
            measured = (len(times) - 1) / self._seconds[-1] if self._seconds[-1] else rate
            aspect = min(max(stream.sample_aspect_ratio or 1, 1 / _WIDEST_PIXEL), _WIDEST_PIXEL)
            size, self._rotation = (
                (max(round(first.width * aspect), 1), first.height),
                first.rotation,
            )
        rate = rate if abs(rate - measured) < measured / 100 else measured  # Times may be rounded.
        self.footage = Footage(len(times), rate, size[::-1] if self._rotation % 180 else size)

    def frames(self, numbers: Sequence[int]) -> Iterator[Image.Image]:
        """Each is the one that is on the screen at its time."""
        shown = (bisect_right(self._seconds, (one + 0.49) / self.footage.rate) for one in numbers)
        with self._opened() as container:
            decoded, count = container.decode(_stream_of(container)), 0
            for wanted in shown:
                while count < wanted:
                    if not (frame := next(decoded, None)):
                        raise RequestError(f"it is damaged: it ends after {count:,} frames")
                    count += 1
                assert frame
                yield frame.to_image().rotate(self._rotation, expand=True)

    def _opened(self) -> AbstractContextManager[Any]:
        return opened_container(io.BytesIO(self._data), "video needs PyAV")


def _stream_of(container: Any) -> Any:
    if not (stream := container.streams.best("video")):
        raise RequestError("it has no frames")
    stream.codec_context.options = {"max_pixels": str(MAX_IMAGE_PIXELS)}
    return stream
