"""Idefics3 and SmolVLM: Llama, and a SigLIP encoder over square tiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from ritorno.checkpoint.gguf.architecture import Projector
from ritorno.checkpoint.gguf.header import Settings, VisionHeader
from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.image_processor import (
    LANCZOS,
    ImageProcessor,
    ImageTokens,
    Layout,
    Sides,
    resampling,
    tiles_of,
)
from ritorno.layers.linear import linear
from ritorno.layers.siglip import SiglipConfig, siglip
from ritorno.layers.video_processor import (
    Footage,
    FrameCount,
    VideoLayout,
    VideoProcessor,
    clock_time,
)
from ritorno.layers.vision import (
    PatchSide,
    VisionEncoder,
)
from ritorno.models.dense.llama import Llama, LlamaConfig, llama_with
from ritorno.models.family import Family

if TYPE_CHECKING:
    from PIL.Image import Image

_FENCE = "<fake_token_around_image>"
_MAX_TILED_EDGE = 4096
_ONES = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen
    fifteen sixteen seventeen eighteen nineteen""".split()  # noqa: SIM905
_TENS = "twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"


class _TextConfig(LlamaConfig):
    model_type: Literal["llama"] = "llama"


class _VisionConfig(SiglipConfig):
    hidden_size: Size = 1152
    num_attention_heads: Size = 16
    patch_size: PatchSide = 32


class Idefics3Config(Config):
    text_config: _TextConfig
    vision_config: _VisionConfig
    scale_factor: Size = 2
    image_token_id: Count = 128_257

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        is_tied = given.flag("tie_word_embeddings")
        return given.replace(text_config=given.text().replace(tie_word_embeddings=is_tied))

    def check(self) -> None:
        vision = self.vision_config
        token_side = vision.patch_size * self.scale_factor
        rule = f"it must be a multiple of {token_side}, which is patch_size times scale_factor"
        vision.require(vision.image_size % token_side == 0, "image_size", rule)


def _language_model(config: LlamaConfig, blueprint: Blueprint) -> Llama:
    return Llama(config, blueprint, "model.text_model")


def _encoder(config: Idefics3Config, weights: Weights, settings: ModelConfig) -> VisionEncoder:
    vision, merge, outputs = (
        config.vision_config,
        config.scale_factor,
        config.text_config.hidden_size,
    )
    connector = {"model.connector.modality_projection.proj": outputs}
    merger = linear(weights, connector, vision.hidden_size * merge**2)
    name, shape = "model.vision_model", vision.shape(merge)
    return siglip(weights, name, vision, settings, shape, merger, outputs)


@dataclass(frozen=True)
class Tiles(ImageProcessor):
    """An image is enlarged and cut into square tiles, and then all of it is one more tile."""

    option_types: ClassVar[Mapping[str, Any]] = {"do_image_splitting": bool}

    side: int
    longest_edge: int
    splits: bool

    def layout(self, size: Sides, options: Mapping[str, Any], most_tokens: int) -> Layout:
        side, edge = self.side, self.longest_edge
        enlarged = _with_long_edge(size, edge, lambda short: max(1, short + short % 2))
        whole = _with_long_edge(
            enlarged, edge + -edge % side, lambda short: max(side, short + -short % side)
        )
        splits = options.get("do_image_splitting", self.splits) and whole != (side, side)
        columns, rows = (whole[0] // side, whole[1] // side) if splits else (0, 0)
        tile_tokens = (side // self.token_side) ** 2

        def text(token: str) -> str:
            tile = token * tile_tokens
            lines = [
                "".join(f"{_FENCE}<row_{row + 1}_col_{at + 1}>{tile}" for at in range(columns))
                for row in range(rows)
            ]
            grid = "\n".join([*lines, "\n"] if splits else [])
            return f"{grid}{_FENCE}<global-img>{tile}{_FENCE}"

        def cut(image: "Image") -> list["Image"]:
            image = image.resize(enlarged, self.resampling)
            if splits:
                image = image.resize(whole, self.resampling)
            tiles = tiles_of(image, (side, side)) if splits else []
            return [*tiles, image.resize((side, side), self.resampling)]

        return Layout(text, (rows * columns + 1) * tile_tokens, enlarged, cut)


def _with_long_edge(size: Sides, edge: int, adjust: Callable[[int], int]) -> Sides:
    """The short edge is rounded down as transformers does it, and then adjusted."""
    aspect = size[0] / size[1]
    return (edge, adjust(int(edge / aspect))) if aspect >= 1 else (adjust(int(edge * aspect)), edge)


def _images(config: Idefics3Config, settings: ModelConfig) -> Tiles:
    side = config.vision_config.image_size
    if settings.section("max_image_size", is_optional=True).size("longest_edge", side) != side:
        raise CheckpointError(f"max_image_size is not the encoder's image_size of {side}")
    edge = settings.section("size", is_optional=True).size("longest_edge", 4 * side)
    return Tiles(
        ImageTokens(config.image_token_id, config.image_token_id),
        patch=config.vision_config.patch_size,
        merge=config.scale_factor,
        resampling=resampling(settings, LANCZOS),
        side=side,
        longest_edge=min(edge, _MAX_TILED_EDGE),
        splits=settings.flag("do_image_splitting", True),
    )


class ListedFrames(VideoProcessor):
    """SmolVLM's way with video: each frame is one tile, in a list that a sentence introduces."""

    marker, marker_fills = "<video>", False

    def layout(
        self, footage: Footage, options: Mapping[str, Any], images: ImageProcessor
    ) -> VideoLayout:
        assert isinstance(images, Tiles)
        sampling = self.settings.section("video_sampling", is_optional=True)
        most = sampling.get(
            "max_frames", FrameCount, self.settings.get("num_frames", FrameCount, 64)
        )
        fps = sampling.get("fps", Positive, 1)
        count = max(round(self.frame_count(footage, options, fps, 1, most)), 1)
        first, last = 0, footage.frames - 1
        if footage.seconds - 2 > most * fps:  # A long one loses a second at each end.
            first, last = int(footage.rate), min(int(footage.frames - footage.rate), last)
        step = (last - first) / max(count - 1, 1)
        frames = sorted(
            {int(first + at * step) for at in range(count - 1)} | {last if count > 1 else first}
        )
        length = timedelta(seconds=int(footage.seconds))

        def text(tile: str) -> str:
            times = (clock_time(frame / footage.rate) for frame in frames)
            listed = "".join(
                f"\nFrame from {at}:{_FENCE}<global-img>{tile}{_FENCE}" for at in times
            )
            series = f"series of {_in_words(len(frames))} frames from a {length} [H:MM:SS] video"
            return f"You are provided the following {series}.\n{listed}\n\n"

        edge = self.settings.section("size", True).size("longest_edge", images.longest_edge)
        enlarged = _with_long_edge(footage.size, edge, lambda short: max(1, short + short % 2))
        return VideoLayout(frames, [enlarged, (images.side, images.side)], text)


def _in_words(number: int) -> str:
    for size, name in ((1000, "thousand"), (100, "hundred")):
        if number >= size:
            count, rest = divmod(number, size)
            joint = ", " if rest >= 100 else " and "
            return f"{_ONES[count]} {name}" + (joint + _in_words(rest) if rest else "")
    if number < 20:
        return _ONES[number]
    return _TENS[number // 10 - 2] + f"-{_ONES[number % 10]}" * bool(number % 10)


FAMILY = Family(
    Idefics3Config,
    llama_with(_encoder, _language_model),
    images=_images,
    video=lambda config, settings: ListedFrames(settings),
)


def _gguf_vision(vision: VisionHeader, text: Settings) -> Settings:
    scale = vision.keys.size("projector.scale_factor")
    return {"vision_config": vision.encoder(), "scale_factor": scale}


GGUF = Projector("idefics3", _gguf_vision, {"image_token_id": "<image>"}, needed_token=_FENCE)
