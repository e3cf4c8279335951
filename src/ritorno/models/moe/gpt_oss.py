"""gpt-oss: attention with sinks, a window on every other layer, and biased, clamped experts."""

from ritorno.checkpoint.gguf.architecture import Architecture
from ritorno.checkpoint.gguf.header import Header, Settings
from ritorno.checkpoint.model_config import Config, ModelConfig, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor, evens_first
from ritorno.checkpoint.weights import Weights
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.clamped_glu import Clamping
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.attention import AttentionSpec
from ritorno.layers.configs import ExpertCount, Silu, respelled, with_default_rope
from ritorno.layers.experts import Router
from ritorno.layers.linear import Linear, exact_linear
from ritorno.models.dense.llama import FeedForward, Llama, LlamaCloneConfig
from ritorno.models.family import Family

_USUAL_ROPE = {
    "rope_type": "yarn",
    "factor": 32,
    "truncate": False,
    "original_max_position_embeddings": 4096,
}


class _QuantizationConfig(Config):
    quant_method: str | None = None


class GptOssConfig(LlamaCloneConfig):
    vocab_size: Size = 201_088
    hidden_size: Size = 2880
    intermediate_size: Size = 2880
    num_attention_heads: Size = 64
    num_key_value_heads: Size = 8
    head_dim: Size = 64
    max_position_embeddings: Size = 131_072
    rms_norm_eps: Positive = 1e-5
    rope_theta: Positive = 150_000
    hidden_act: Silu = "silu"
    attention_bias: bool = True
    sliding_window: Size | None = 128
    layer_types: tuple[str, ...] | None = None
    num_local_experts: ExpertCount = 128
    num_experts_per_tok: Size = 4
    swiglu_alpha: Positive = 1.702
    swiglu_limit: Positive = 7
    quantization_config: _QuantizationConfig

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = respelled(given, num_local_experts="num_experts")
        return super().respell(with_default_rope(given, **_USUAL_ROPE))

    def check(self) -> None:
        super().check()
        self.require(self.num_local_experts, "num_local_experts", "every layer has experts")
        self.require_top_k("num_experts_per_tok", self.num_local_experts)

    def attention(self, layer: int) -> AttentionSpec:
        slides, bias = layer % 2 == 0, self.attention_bias
        if self.layer_types is not None:
            kinds = self.layer_kinds("layer_types", ("full_attention", "sliding_attention"))
            slides = kinds[layer] == "sliding_attention"
        window = self.sliding_window if slides else None
        return AttentionSpec(*self.heads, bias, bias, window, has_sinks=True)

    def feed_forward(self, weights: Weights, name: str, layer: int) -> FeedForward:
        return _Experts(self, weights, name)


class _Experts:
    def __init__(self, config: GptOssConfig, weights: Weights, name: str) -> None:
        self._config = config
        count, hidden, inner = (
            config.num_local_experts,
            config.hidden_size,
            config.intermediate_size,
        )
        logits = Linear(
            exact_linear(weights, Tensor(f"{name}.router.weight", (count, hidden))).weight,
            weights.vector(Tensor(f"{name}.router.bias", (count,))),
        )
        self._router = Router(logits, RouterSpec(config.num_experts_per_tok))
        # As they are saved, the gate's outputs and up's take turns.
        halves = evens_first(2 * inner)
        up_name, down_name = f"{name}.experts.gate_up_proj", f"{name}.experts.down_proj"
        up = Tensor(up_name, (count, hidden, 2 * inner), order=halves).transposed()
        down = Tensor(down_name, (count, inner, hidden)).transposed()
        if config.quantization_config.quant_method == "mxfp4":  # Its blocks run along the inputs.
            up = Tensor(up_name, (count, 2 * inner, hidden), order=halves)
            down = Tensor(down_name, (count, hidden, inner))
        self._up, self._down = (
            weights.matrix(MatrixSpec((one,), experts=count)) for one in (up, down)
        )
        self._up_bias = weights.vector(
            Tensor(f"{up_name}_bias", (count, 2 * inner), 1, order=halves)
        )
        self._down_bias = weights.vector(Tensor(f"{down_name}_bias", (count, hidden)))

    def __call__(self, ops: Ops, source: Buffer) -> Buffer:
        config, routing = self._config, self._router(ops, source)
        halves = ops.grouped_linear(source, routing, self._up, self._up_bias)
        clamping = Clamping(config.swiglu_limit, config.swiglu_limit, config.swiglu_alpha, offset=1)
        inner = ops.clamped_glu(halves, clamping, config.num_experts_per_tok)
        outputs = ops.grouped_linear(inner, routing, self._down, self._down_bias)
        return ops.combine_experts(outputs, routing)


FAMILY = Family(GptOssConfig, Llama)


def _gguf_settings(header: Header) -> Settings:
    return header.take(num_local_experts="expert_count") | {
        "rope_parameters": {"truncate": False} | header.rope(),
        "quantization_config": {"quant_method": "mxfp4"},  # Its experts lie so, in any type.
    }


GGUF = Architecture("gpt_oss", _gguf_settings)
