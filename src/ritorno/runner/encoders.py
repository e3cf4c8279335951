"""A model's vision and audio encoders, and the media cache that both write to."""

from collections.abc import Sequence

from ritorno.core.limits import MediaLimits
from ritorno.core.step import Encoding
from ritorno.devices.base.interface import Backend
from ritorno.graphs.executor import GraphExecutor
from ritorno.graphs.plan import Kind
from ritorno.graphs.self_check import Mismatch
from ritorno.ir.buffers import Buffer
from ritorno.layers.language_model import Model
from ritorno.runner.audio import AudioRunner
from ritorno.runner.components.component import BuiltModel, Shared
from ritorno.runner.images import ImageRunner


def allocate_media_cache(backend: Backend, model: Model, limits: MediaLimits) -> Buffer:
    encoder = model.encoder or model.audio_encoder
    assert encoder
    token_rows = model.audio_encoder.shape.token_rows if model.audio_encoder else 1
    rows = limits.cache_tokens * token_rows
    return backend.allocate(rows, encoder.outputs, backend.activation_dtype)


class Encoders:
    def __init__(self, shared: Shared, target: BuiltModel, passes: bool) -> None:
        """The target's network must have been made, since it has the cross-attention caches."""
        backend, limits, cache, model = (
            shared.backend,
            shared.limits.media,
            shared.media_cache,
            target.model,
        )
        assert limits and cache
        self.cache = cache.joined(cache.rows // limits.cache_tokens, None)
        """With a row for each token."""
        self.by_kind: dict[Kind, ImageRunner | AudioRunner] = {}
        self.nbytes = cache.rows * cache.row_bytes
        """Beside the arena."""
        if model.encoder:
            images = ImageRunner(backend, model.encoder, limits, cache, passes, target.place)
            self.by_kind[Kind.ENCODER] = images
            self.nbytes += images.borrowed_bytes()
        if audio := model.audio_encoder:
            cross = dict(zip(target.blueprint.cross_caches, shared.cross_caches, strict=True))
            self.by_kind[Kind.AUDIO] = AudioRunner(
                backend, audio, limits, cache, cross, passes, target.place
            )

    def encode(
        self, encodings: Sequence[Encoding], executor: GraphExecutor
    ) -> list[Mismatch | None]:
        mismatches = []
        for kind, runner in self.by_kind.items() if encodings else ():
            own = [one for one in encodings if one.item.is_audio == (kind is Kind.AUDIO)]
            mismatches += runner.encode(own, executor)
        return mismatches
