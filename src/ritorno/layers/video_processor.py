"""How a family chooses a video's frames, resizes them and writes them into a prompt."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from msgspec import Meta

from ritorno.checkpoint.model_config import ModelConfig, Positive
from ritorno.core.errors import RequestError
from ritorno.core.request_limits import MAX_SAMPLED_FRAMES
from ritorno.layers.image_processor import ImageProcessor, Sides

FrameCount = Annotated[int, Meta(ge=1, le=MAX_SAMPLED_FRAMES)]


@dataclass(frozen=True)
class Footage:
    """A video, as if its frames were evenly spaced."""

    frames: int
    rate: float
    size: Sides

    @property
    def seconds(self) -> float:
        return self.frames / self.rate

    def runs(self, count: int) -> list[int]:
        """Choose the first frame of each of so many equal runs."""
        return [number * self.frames // count for number in range(count)]


@dataclass(frozen=True)
class VideoLayout:
    frames: Sequence[int]
    sizes: Sequence[Sides]
    """Each frame is resized to these in turn."""
    text: Callable[[str], str]
    """Makes its part of the prompt, given the text of one item with any fences of the family's."""
    times: Sequence[int] = ()
    """If its items share their rotary rows and columns, the position of each in time."""


@dataclass(frozen=True)
class VideoProcessor(ABC):
    option_types: ClassVar[Mapping[str, Any]] = {"fps": Positive, "num_frames": FrameCount}
    marker: ClassVar[str]
    """What the chat template writes where a video goes."""
    marker_fills: ClassVar[bool] = True
    """Whether that token fills the items' positions too, and not the image token."""
    writes_qwen_fences: ClassVar[bool] = False
    """Whether each item has them, in place of the template's around the whole."""

    settings: ModelConfig

    @abstractmethod
    def layout(
        self, footage: Footage, options: Mapping[str, Any], images: ImageProcessor
    ) -> VideoLayout: ...

    def frame_count(
        self, footage: Footage, options: Mapping[str, Any], fps: float, least: int, most: int
    ) -> float:
        """The last three are the family's defaults. With an `fps` of 0, it takes the most."""
        if {"fps", "num_frames"} <= options.keys():
            raise RequestError("mm_processor_kwargs may have fps or num_frames, and not both")
        least = self.settings.get("min_frames", FrameCount, least)
        most = self.settings.get("max_frames", FrameCount, most)
        fps = options.get("fps") or self.settings.get("fps", Positive, fps)
        count = min(max(footage.seconds * fps, least), most) if fps else most
        return float(min(options.get("num_frames", count), footage.frames))


def clock_time(seconds: float) -> str:
    return f"{int(seconds // 60):02}:{int(seconds % 60):02}"
