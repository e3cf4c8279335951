"""ERNIE 4.5 with experts, and the MTP head that its checkpoints may carry."""

from functools import partial

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Count, Positive, Size
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer, DType
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import AttentionConfig, ExpertCount
from ritorno.layers.draft_heads import MtpHead, MtpNames
from ritorno.layers.experts import Experts, ExpertsSpec
from ritorno.layers.language_model import LanguageModel
from ritorno.layers.mlp import gated_mlp
from ritorno.layers.norms import RmsNorm
from ritorno.layers.rope import Rope
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.family import Family


class ErnieConfig(AttentionConfig):
    num_key_value_heads: Size = 4
    max_position_embeddings: Size = 131_072
    tie_word_embeddings: bool = True
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 500_000
    use_bias: bool = False
    intermediate_size: Size
    moe_intermediate_size: Size = 1536
    moe_num_experts: ExpertCount = 64
    moe_k: Size = 6
    moe_num_shared_experts: Count = 2
    moe_norm_min: Positive = 1e-12
    moe_layer_start_index: Count = 1
    moe_layer_end_index: int = -1
    moe_layer_interval: Size = 1
    num_nextn_predict_layers: Count = 0
    num_mtp_layers: Count = 0

    def check(self) -> None:
        super().check()
        self.require(not self.use_bias, "use_bias", "biases are not supported")
        self.require_top_k("moe_k", self.moe_num_experts)

    def has_experts(self, layer: int) -> bool:
        is_inside = (
            layer >= self.moe_layer_start_index and not 0 <= self.moe_layer_end_index < layer
        )
        return is_inside and self.moe_num_experts > 0 and (layer + 1) % self.moe_layer_interval == 0

    def norm(self, weights: Weights, name: str) -> RmsNorm:
        return RmsNorm(weights, name, self.hidden_size, self.rms_norm_eps)


class _Layer:
    def __init__(
        self,
        config: ErnieConfig,
        blueprint: Blueprint,
        name: str,
        layer: int,
        skipped_keys: int = 0,
    ) -> None:
        weights, hidden, mlp = blueprint.weights, config.hidden_size, f"{name}.mlp"
        spec = AttentionSpec(*config.heads, interleaved=True, skipped_keys=skipped_keys)
        self._attention_norm = config.norm(weights, f"{name}.input_layernorm")
        self._attention = Attention(blueprint, f"{name}.self_attn", hidden, spec)
        self._mlp_norm = config.norm(weights, f"{name}.post_attention_layernorm")
        self._experts, inner = None, config.intermediate_size
        if config.has_experts(layer):
            self._experts = _experts(config, weights, mlp)
            mlp += ".shared_experts"
            inner = config.moe_intermediate_size * config.moe_num_shared_experts
        self._mlp = gated_mlp(weights, mlp, hidden, inner, config.activation) if inner else None

    def __call__(self, ops: Ops, hidden: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        attended = self._attention(ops, self._attention_norm(ops, hidden), step, angles)
        hidden = ops.add(hidden, attended)
        normed = self._mlp_norm(ops, hidden)
        if self._mlp:
            hidden = ops.add(hidden, self._mlp(ops, normed))
        return ops.add(hidden, self._experts(ops, normed)) if self._experts else hidden


def _experts(config: ErnieConfig, weights: Weights, name: str) -> Experts:
    sizes = config.hidden_size, config.moe_intermediate_size
    spec = ExpertsSpec(config.moe_num_experts, *sizes, config.activation)
    routing = RouterSpec(config.moe_k, min_weight_sum=config.moe_norm_min)
    bias = Tensor(f"{name}.moe_statics.e_score_correction_bias", (1, spec.count))
    return Experts(weights, name, spec, routing, weights.vector(bias), DType.FLOAT32)


class Ernie(LanguageModel):
    def __init__(self, config: ErnieConfig, blueprint: Blueprint) -> None:
        weights = blueprint.weights
        super().__init__(config, blueprint, "model.embed_tokens", Rope(blueprint, config))
        self._layers = [
            _Layer(config, blueprint, f"model.layers.{layer}", layer)
            for layer in range(config.num_hidden_layers)
        ]
        self._norm = config.norm(weights, "model.norm")

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, hidden = self.angles(ops, step), self.embed(ops, step)
        for layer in self._layers:
            hidden = step.tap(layer(ops, hidden, step, angles))
        return self._norm(ops, hidden)


def _mtp_head(config: ErnieConfig, blueprint: Blueprint) -> MtpHead:
    has_head = config.num_nextn_predict_layers or config.num_mtp_layers
    config.require(has_head, "num_nextn_predict_layers", "the method mtp needs an MTP head")
    parts = "mtp_emb_norm.0", "mtp_hidden_norm.0", "mtp_linear_proj.0", "norm"
    names, norm = (
        MtpNames(*(f"model.{one}" for one in parts)),
        partial(config.norm, blueprint.weights),
    )
    layer = _Layer(config, blueprint, "model.mtp_block.0", 0, skipped_keys=1)
    return MtpHead(config, blueprint, names, norm, [layer], Rope(blueprint, config))


FAMILY = Family(ErnieConfig, Ernie, _mtp_head, renames=[(".moe_statics", ".gate.moe_statics")])


def _gguf_settings(header: Header) -> Settings:
    shared = next((one for name, one in header.file.tensors.items() if "up_shexp" in name), None)
    return header.take(
        moe_num_experts="expert_count",
        moe_k="expert_used_count",
        moe_layer_interval="interleave_moe_layer_step",
        moe_layer_start_index="leading_dense_block_count",
    ) | {
        "moe_num_shared_experts": (shared.rows if shared else 0)
        // header.size("expert_feed_forward_length")
    }


GGUF = Architecture("ernie4_5_moe", _gguf_settings)
