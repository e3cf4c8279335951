"""DeepSeek-V3.2 and GLM-5: DeepSeek-V3, where an index picks the keys that a token attends to."""

from functools import partial
from typing import Literal

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import ModelConfig, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops import Ops
from ritorno.ir.ops.rope import Rotation
from ritorno.ir.ops.select_keys import Selection
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import (
    HeadSize,
    IndexHeads,
    respelled,
    with_defaults,
)
from ritorno.layers.latent_attention import LatentAttention
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.norms import LayerNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import Llama, Mixer
from ritorno.models.family import Family
from ritorno.models.moe.deepseek_v3 import DeepseekConfig, gguf_settings, mtp_head

_INDEX_EPSILON = 1e-6
_GLM_5_2_POSITIONS = 1 << 20  # From this release on, some layers share an index.
_IndexKind = Literal["full", "shared"]


class DeepseekV32Config(DeepseekConfig):
    max_position_embeddings: Size = 163_840
    q_lora_rank: Size = 1536
    mlp_bias: Literal[False] = False
    index_topk: Size = 2048
    index_n_heads: IndexHeads = 64
    index_head_dim: HeadSize = 128
    indexer_rope_interleave: bool = False
    indexer_types: tuple[_IndexKind, ...] | None = None
    index_topk_freq: Size = 1
    index_skip_topk_offset: int = 2

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        if pattern := given.get("index_topk_pattern", str | list[_IndexKind], ""):
            kinds = [{"F": "full", "S": "shared"}.get(one, one) for one in pattern]
            given = with_defaults(given, indexer_types=kinds)
        return super().respell(respelled(given, n_routed_experts="num_experts"))

    def check(self) -> None:
        super().check()
        turned = self.qk_rope_head_dim
        self.require(self.index_head_dim >= turned, "index_head_dim", f"{turned} dimensions turn")
        self.require(self.has_index(0), "indexer_types", "the first layer needs an index")

    def has_index(self, layer: int) -> bool:
        """A layer without one takes the choice of the last that has one."""
        if layer == self.num_hidden_layers:
            return True
        if self.indexer_types is None:
            return max(layer - self.index_skip_topk_offset + 1, 0) % self.index_topk_freq == 0
        return self.layer_kinds("indexer_types", ("full", "shared"))[layer] == "full"

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        index = _Index(self, blueprint, f"{name}.indexer", layer) if self.has_index(layer) else None
        return LatentAttention(blueprint, name, self.latent(layer), index or _last_selection)


def _last_selection(
    ops: Ops, source: Buffer, low_rank: Buffer, step: StepInputs, angles: Buffer
) -> Selection:
    assert step.selection
    return step.selection


class _Index:
    def __init__(
        self, config: DeepseekV32Config, blueprint: Blueprint, name: str, layer: int
    ) -> None:
        weights, heads, size = blueprint.weights, config.index_n_heads, config.index_head_dim
        self._config, self._skipped = config, config.skipped_keys(layer)
        with weights.at_least_8_bits():
            self._queries = linear(weights, {f"{name}.wq_b": heads * size}, config.q_lora_rank)
            self._keys = linear(weights, {f"{name}.wk": size}, config.hidden_size)
        self._key_norm = LayerNorm(weights, f"{name}.k_norm", size, _INDEX_EPSILON)
        head_weights = Tensor(f"{name}.weights_proj.weight", (heads, config.hidden_size))
        self._head_weights = exact_linear(weights, head_weights, dtype=DType.FLOAT32)
        self._cache = blueprint.add_pooled_cache(1, size)

    def __call__(
        self, ops: Ops, source: Buffer, low_rank: Buffer, step: StepInputs, angles: Buffer
    ) -> Selection:
        config, cache = self._config, step.pooled[self._cache]
        turn = partial(
            ops.rope,
            rotation=Rotation(angles, config.indexer_rope_interleave),
            head_size=config.index_head_dim,
        )
        cache.store(ops, turn(self._key_norm(ops, self._keys(ops, source))))
        # The scores' constant factors are left out, since they change no ranking.
        step.selection = ops.select_keys(
            turn(self._queries(ops, low_rank)),
            cache.keys,
            step.token_rows,
            step.positions,
            config.index_topk,
            self._head_weights(ops, source),
            self._skipped,
        )
        return step.selection


class Glm5Config(DeepseekV32Config):
    max_position_embeddings: Size = 202_752
    rms_norm_eps: Positive = 1e-5
    intermediate_size: Size = 12_288
    n_group: Size = 1
    topk_group: Size = 1
    q_lora_rank: Size = 2048
    qk_nope_head_dim: Size = 192
    v_head_dim: Size = 256
    index_n_heads: IndexHeads = 32
    indexer_rope_interleave: bool = True


FAMILY = Family(DeepseekV32Config, Llama, mtp_head)
GLM_5 = Family(Glm5Config, Llama, mtp_head)


def _gguf_settings(header: Header) -> Settings:
    settings = gguf_settings(header) | {
        "index_n_heads": header.size("attention.indexer.head_count"),
        "index_head_dim": header.size("attention.indexer.key_length"),
        "index_topk": header.size("attention.indexer.top_k"),
    }
    if header.keys.has(key := "attention.indexer.types"):
        settings["indexer_types"] = ["full" if own else "shared" for own in header.each_layer(key)]
    elif header.size("context_length") >= _GLM_5_2_POSITIONS:
        raise CheckpointError(f"{header.file.name} lacks {key}; convert it with a newer llama.cpp")
    return settings


_GGUF_NAMES = {
    r"self_attn\.indexer\.w(k|q_b)": r"indexer.attn_\1",
    r"self_attn\.indexer\.k_norm": "indexer.k_norm",
    r"self_attn\.indexer\.weights_proj": "indexer.proj",
}
GGUF = Architecture("deepseek_v32", _gguf_settings, names=_GGUF_NAMES)
GGUF_GLM_5 = Architecture("glm_moe_dsa", _gguf_settings, names=_GGUF_NAMES)
