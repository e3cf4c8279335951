"""The settings that most families share, under the keys that transformers gives them."""

from collections.abc import Collection
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.checkpoint.model_config import Config, Count, ModelConfig, Positive, Size
from ritorno.ir.launch import Activation
from ritorno.ir.ops.causal_conv import MAX_CONV_TAPS
from ritorno.ir.ops.rope import MAX_HEAD_SIZE
from ritorno.ir.ops.route import MAX_EXPERTS
from ritorno.ir.ops.select_keys import MAX_INDEX_HEADS

Layers = Annotated[int, Meta(ge=1, le=1024)]
ExpertCount = Annotated[int, Meta(ge=0, le=MAX_EXPERTS)]
HeadSize = Annotated[int, Meta(ge=1, le=MAX_HEAD_SIZE)]
IndexHeads = Annotated[int, Meta(ge=1, le=MAX_INDEX_HEADS)]
Taps = Annotated[int, Meta(ge=2, le=MAX_CONV_TAPS)]
Silu = Literal["silu", "swish"]
ActivationName = Literal[
    "silu", "swish", "gelu", "gelu_new", "gelu_pytorch_tanh", "quick_gelu", "relu2"
]

ACTIVATIONS: dict[ActivationName, Activation] = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
    "quick_gelu": Activation.QUICK_GELU,
    "relu2": Activation.RELU_SQUARED,
}
_OLD_LAYER_TYPES = {"mamba": "linear_attention", "attention": "full_attention"}


class RopeConfig(Config):
    rope_type: Literal[
        "default", "dynamic", "linear", "llama3", "longrope", "mrope", "proportional", "yarn"
    ] = "default"
    rope_theta: Positive | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] | None = None
    original_max_position_embeddings: Size | None = None
    factor: Positive | None = None
    low_freq_factor: Positive | None = None
    high_freq_factor: Positive | None = None
    beta_fast: Positive = 32
    beta_slow: Positive = 1
    truncate: bool = True
    mscale: float = 0
    mscale_all_dim: float = 0
    attention_factor: Positive | None = None
    short_factor: tuple[Positive, ...] = ()
    long_factor: tuple[Positive, ...] = ()
    llama_4_scaling_beta: float = 0
    mrope_section: tuple[Count, ...] = ()

    def check(self) -> None:
        needed = {"linear": ["factor"], "llama3": ["factor", "low_freq_factor", "high_freq_factor"]}
        for key in needed.get(self.rope_type, ()):
            self.require(getattr(self, key), key, f"the rope_type {self.rope_type} needs it")


def rope_settings(given: ModelConfig) -> ModelConfig:
    """Gather the rotary settings from wherever they were written."""
    outer = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    values = {key: given.unchecked(key) for key in outer}
    for section in ("rope_parameters", "rope_scaling"):
        if inner := given.get(section, dict[str, Any], {}):
            older = ModelConfig(inner).unchecked("type")
            values |= inner | {"rope_type": inner.get("rope_type", older)}
    return ModelConfig(values, f"the rope settings of {given.file_name}")


class TurningEncoderConfig(Config):
    """An image encoder's rotation is never scaled, whatever type it is saved under."""

    rope: RopeConfig

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(rope=rope_settings(given).replace(rope_type=None))


def text_settings(given: ModelConfig, is_tied: bool = False) -> ModelConfig:
    """Return a wrapper's language model's settings. Either level may tie the embeddings, and
    `is_tied` is the outer one's default."""
    text, key = given.text(), "tie_word_embeddings"
    return text.replace(tie_word_embeddings=given.flag(key, is_tied) or text.flag(key))


def with_defaults(given: ModelConfig, **defaults: Any) -> ModelConfig:
    """For settings whose defaults follow from others."""
    return given.replace(**{key: value for key, value in defaults.items() if not given.has(key)})


def with_default_rope(given: ModelConfig, **settings: Any) -> ModelConfig:
    """For a family whose rotation is scaled unless its config says otherwise."""
    if given.has("rope_parameters") or given.has("rope_scaling"):
        return given
    return given.replace(rope_parameters=settings)


def respelled(given: ModelConfig, **older_keys: str) -> ModelConfig:
    """Move each setting that is saved under its older key."""
    moved = {key: given.values[older] for key, older in older_keys.items() if given.has(older)}
    return given.replace(**moved)


class DecoderConfig(Config):
    vocab_size: Size
    hidden_size: Size
    num_hidden_layers: Layers
    max_position_embeddings: Size = 2048
    tie_word_embeddings: bool = False
    hidden_act: ActivationName = "silu"

    @property
    def activation(self) -> Activation:
        return ACTIVATIONS[self.hidden_act]

    def layer_kinds(self, key: str, known: Collection[str]) -> list[str]:
        """Read a list with an entry for each layer, in the spelling of transformers 5."""
        layers = self.num_hidden_layers
        kinds = [_OLD_LAYER_TYPES.get(name, name) for name in getattr(self, key)[:layers]]
        self.require(len(kinds) == layers, key, f"there are {layers} layers")
        self.require(set(kinds) <= set(known), key, f"this family has only {', '.join(known)}")
        return kinds

    def require_top_k(self, key: str, experts: int) -> None:
        if experts:
            self.require(0 < getattr(self, key) <= experts, key, f"there are {experts:,} experts")


class AttentionConfig(DecoderConfig):
    """For a family that has attention in at least some layers."""

    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    rms_norm_eps: Positive = 1e-6
    rope: RopeConfig
    rope_theta: Positive = 10000
    """The family's default, which `rope` may override."""

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        return given.replace(rope=rope_settings(given))

    @property
    def heads(self) -> tuple[int, int, int]:
        """The query heads, the KV heads and the size of a head."""
        heads = self.num_attention_heads
        return heads, self.num_key_value_heads or heads, self.head_dim or self.hidden_size // heads

    def check(self) -> None:
        heads, kv_heads, size = self.heads
        self.require(heads % kv_heads == 0, "num_key_value_heads", f"it must divide {heads} heads")
        self.require(
            size % 2 == 0 and 0 < size <= MAX_HEAD_SIZE,
            "head_dim" if self.head_dim else "num_attention_heads",
            f"a head's size must be even and at most {MAX_HEAD_SIZE}, not {size}",
        )


class RopeByKind(Config):
    """For a family that turns its full and its sliding layers differently."""

    full_attention: RopeConfig
    sliding_attention: RopeConfig


def rope_by_kind(given: ModelConfig, full: dict[str, Any], sliding: dict[str, Any]) -> ModelConfig:
    """Gather the settings for a RopeByKind, given each kind's defaults. `rope_scaling` is the full
    layers' alone."""
    kinds = Literal["full_attention", "sliding_attention"]
    each = given.get("rope_parameters", dict[str, Any], {})
    # Settings that stand beside the kinds' are left over from an older spelling.
    nested = {key: own for key, own in each.items() if isinstance(own, dict | None)} or each
    saved = ModelConfig({"rope_parameters": nested}, given.file_name).get(
        "rope_parameters", dict[kinds, dict[str, Any] | None]
    )

    def settings(kind: str, usual: dict[str, Any], scaling: object) -> ModelConfig:
        own = {"rope_theta": usual["rope_theta"], "rope_parameters": saved.get(kind) or usual}
        return rope_settings(ModelConfig(own | {"rope_scaling": scaling}, given.file_name))

    return ModelConfig(
        {
            "full_attention": settings("full_attention", full, given.unchecked("rope_scaling")),
            "sliding_attention": settings("sliding_attention", sliding, None),
        }
    )
