"""Everything that Ritorno knows of one family of models."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from ritorno.checkpoint.model_config import Config, ModelConfig
from ritorno.checkpoint.weights import Renames
from ritorno.layers.audio_processor import AudioProcessor
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.draft_heads import DraftHead
from ritorno.layers.image_processor import ImageProcessor
from ritorno.layers.language_model import Model
from ritorno.layers.video_processor import VideoProcessor

C = TypeVar("C", bound=Config)


@dataclass(frozen=True)
class Family(Generic[C]):
    config: type[C]
    model: Callable[[C, Blueprint], Model]
    mtp_head: Callable[[C, Blueprint], DraftHead] | None = None
    images: Callable[[C, ModelConfig], ImageProcessor | None] | None = None
    """It takes the image processor's settings too. It gives None if this config has no encoder."""
    renames: Renames = ()
    unstated_dtype: str = "bfloat16"
    """It stands for a config that names no dtype."""
    video: Callable[[C, ModelConfig], VideoProcessor] | None = None
    audio: Callable[[C, ModelConfig], AudioProcessor | None] | None = None
    """These two are like `images`, with the settings of their own processors."""


def of_text(head: Callable[[Any, Blueprint], DraftHead]) -> Callable[[Any, Blueprint], DraftHead]:
    """Give a wrapper the MTP head of its language model."""
    return lambda config, blueprint: head(config.text_config, blueprint)
