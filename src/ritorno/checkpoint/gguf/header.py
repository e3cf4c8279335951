"""Reads the metadata that GGUF's architectures have in common, under the keys of config.json."""

import math
from typing import TYPE_CHECKING, Any, Literal

from ritorno.checkpoint.model_config import Count
from ritorno.core.errors import CheckpointError

if TYPE_CHECKING:  # Every family imports this module, and the gguf library is slow to import.
    from ritorno.checkpoint.gguf.file import GgufFile

Settings = dict[str, Any]

_MOST_LAYERS = 1024
_SIGMOID_GATING = 2
_STILL = 1e20  # A frequency that is divided by more does not turn.
_SHAPE_KEYS = {
    "hidden_size": "embedding_length",
    "max_position_embeddings": "context_length",
    "num_attention_heads": "attention.head_count",
    "head_dim": "attention.key_length",
    "rms_norm_eps": "attention.layer_norm_rms_epsilon",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "final_logit_softcapping": "final_logit_softcapping",
}
_ROPE_KEYS = {
    "rope_theta": "rope.freq_base",
    "factor": "rope.scaling.factor",
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    "truncate": "rope.scaling.yarn_truncate",
    "attention_factor": "rope.scaling.yarn_attn_factor",
    "beta_fast": "rope.scaling.yarn_beta_fast",
    "beta_slow": "rope.scaling.yarn_beta_slow",
}

_RANK = 4  # The pooling_type of a reranker.


class Header:
    """The metadata of one architecture, and the settings that all families take from it."""

    def __init__(self, file: "GgufFile", name: str) -> None:
        self.file, self.keys = file, file.section(f"{name}.")
        self.size, self.get = self.keys.size, self.keys.get
        self.mtp_layers = self.get("nextn_predict_layers", Count, 0)
        self.layers = self.size("block_count") - self.mtp_layers
        if not 0 < self.layers <= _MOST_LAYERS:
            raise CheckpointError(f"{file.name} has {self.layers:,} layers")

    def take(self, **keys: str) -> Settings:
        """Return those that the file has, each under its family's key."""
        return {ours: self.keys.values[key] for ours, key in keys.items() if self.keys.has(key)}

    def each_layer(self, key: str, default: int = 0) -> list[int]:
        values = self.get(key, bool | Count | list[bool | Count], default)
        values = values[: self.layers] if isinstance(values, list) else [values] * self.layers
        if len(values) != self.layers:
            raise CheckpointError(f"{key} in {self.file.name} must have {self.layers} entries")
        return list(values)

    def kinds(self, recurrent: str = "") -> list[str]:
        """A layer with no KV heads is of the `recurrent` kind."""
        slides = self.each_layer("attention.sliding_window_pattern")
        return [
            recurrent if not heads else "sliding_attention" if slide else "full_attention"
            for heads, slide in zip(
                self.each_layer("attention.head_count_kv", 1), slides, strict=True
            )
        ]

    def kinds_by_period(self, full_at: int, period: int = 4) -> list[str]:
        """For a family whose files may leave out which of each `period` layers is full."""
        key = "attention.sliding_window_pattern"
        if not self.get("attention.sliding_window", Count, 0):
            return ["full_attention"] * self.layers
        if isinstance(self.keys.values.get(key), list):
            return self.kinds()
        period = self.size(key, period)
        is_full = (layer % period == full_at % period for layer in range(self.layers))
        return ["full_attention" if full else "sliding_attention" for full in is_full]

    def mlp_kinds(self) -> list[str]:
        routers = (f"blk.{layer}.ffn_gate_inp.weight" for layer in range(self.layers))
        return ["sparse" if name in self.file.tensors else "dense" for name in routers]

    def floats(self, name: str) -> list[float]:
        return [float(value) for value in self.file.tensor(f"{name}.weight").values().ravel()]

    def rope(self, **more: Any) -> Settings:
        kind = self.get("rope.scaling.type", Literal["none", "linear", "yarn", "longrope"], "none")
        rope = self.take(**_ROPE_KEYS) | {"rope_type": "default" if kind == "none" else kind}
        if sections := self.get("rope.dimension_sections", list[int], []):
            rope["mrope_section"] = sections[:3]
        return rope | more

    def partial_rope(self) -> Settings:
        usual = self.size("embedding_length") // self.size("attention.head_count")
        size = self.size("attention.key_length", usual)
        return self.rope(partial_rotary_factor=share(self.size("rope.dimension_count", size), size))

    def ropes_by_kind(self, shares_base: bool = False) -> Settings:
        usual = self.get("rope.freq_base", float) if shares_base else 1e4
        full, sliding = self.rope(), {"rope_theta": self.get("rope.freq_base_swa", float, usual)}
        if self.file.has("^rope_freqs"):
            turns = [divisor < _STILL for divisor in self.floats("rope_freqs")]
            part = share(2 * sum(turns), 2 * len(turns))
            full |= {"rope_type": "proportional", "partial_rotary_factor": part}
        return {"full_attention": full, "sliding_attention": sliding}

    def grouped_experts(self) -> Settings:
        """Read the keys of DeepSeek-V3's router, which several families have."""
        settings = self.take(
            n_routed_experts="expert_count",
            n_shared_experts="expert_shared_count",
            first_k_dense_replace="leading_dense_block_count",
        )
        usual = _SIGMOID_GATING if self.file.has("exp_probs_b") else 0
        is_sigmoid = self.get("expert_gating_func", int, usual) == _SIGMOID_GATING
        return settings | {
            "n_group": self.get("expert_group_count", Count, 0) or 1,
            "topk_group": self.get("expert_group_used_count", Count, 0) or 1,
            "routed_scaling_factor": self.get("expert_weights_scale", float, 1),
            "norm_topk_prob": self.keys.flag("expert_weights_norm"),
            "scoring_func": "sigmoid" if is_sigmoid else "softmax",
        }

    def encoder(self) -> Settings:
        """Read the keys that encoders share, with those of a classifier if the file has one."""
        types = self.file.tensors.get("token_types.weight")
        settings = self.take(layer_norm_eps="attention.layer_norm_epsilon") | {
            "type_vocab_size": math.prod(types.shape) // self.size("embedding_length")
            if types
            else 0
        }
        if (
            "cls.output.weight" not in self.file.tensors
            and self.get("pooling_type", int, 0) != _RANK
        ):
            return settings
        last = self.file.tensor("cls.output.weight")
        labels = self.get("classifier.output_labels", list[str], [])
        return settings | {
            "architectures": ["ForSequenceClassification"],
            "id2label": {str(number): label for number, label in enumerate(labels)},
            "num_labels": math.prod(last.shape) // self.size("embedding_length"),
        }

    def usual(self) -> Settings:
        heads = max(self.each_layer("attention.head_count"))
        return self.take(**_SHAPE_KEYS) | {
            "vocab_size": self.file.tensor("token_embd.weight").rows,
            "num_hidden_layers": self.layers,
            "num_key_value_heads": max(self.each_layer("attention.head_count_kv", heads)),
            "intermediate_size": max(self.each_layer("feed_forward_length")) or None,
            "tie_word_embeddings": not self.file.has(r"^output\.weight"),
            "attention_bias": self.file.has(r"attn_q\.bias"),
            "sliding_window": self.get("attention.sliding_window", Count, 0) or None,
            "rope_parameters": self.rope(),
            "num_nextn_predict_layers": self.mtp_layers,
        }


class VisionHeader:
    """The metadata of a vision file, which llama.cpp calls an mmproj."""

    def __init__(self, file: "GgufFile") -> None:
        self.file, self.keys = file, file.section("clip.vision.")
        self.audio_keys = file.section("clip.audio.")
        shared = file.metadata.get("clip.projector_type", str, "")
        if not self.keys.values:  # It has only an audio encoder.
            self.keys = self.audio_keys
        self.projector_type = self.keys.get("projector_type", str, shared)

    def encoder(
        self, layers: str = "num_hidden_layers", heads: str = "num_attention_heads"
    ) -> Settings:
        size = self.keys.size
        return {
            "hidden_size": size("embedding_length"),
            "intermediate_size": self.rows(f"v.blk.0.{self.widening()}"),
            "patch_size": size("patch_size"),
            "image_size": size("image_size"),
            "layer_norm_eps": self.keys.values.get("attention.layer_norm_epsilon"),
            layers: size("block_count"),
            heads: size("attention.head_count"),
        }

    def rows(self, name: str) -> int:
        return self.file.tensor(f"{name}.weight").rows

    def table_side(self) -> int:
        return math.isqrt(self.rows("v.position_embd"))

    def mlp_ratio(self) -> float:
        """It gives back exactly the MLP's width when its product is rounded down."""
        return (self.rows(f"v.blk.0.{self.widening()}") + 0.5) / self.keys.size("embedding_length")

    def deepstack(self) -> list[int]:
        marks = self.keys.get("is_deepstack_layers", list[bool], [])
        return [layer for layer, is_marked in enumerate(marks) if is_marked]

    def widening(self) -> str:
        """Older files have the names of an MLP's two matrices swapped."""
        up = self.file.tensor("v.blk.0.ffn_up.weight")
        return "ffn_down" if up.columns != self.keys.size("embedding_length") else "ffn_up"


def share(part: int, whole: int) -> float:
    """Return a fraction that gives back exactly `part` when its product is rounded down."""
    return min((part + 0.5) / whole, 1)
