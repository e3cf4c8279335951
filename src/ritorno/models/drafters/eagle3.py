"""EAGLE-3: a layer or two that read the next token, and three of the target's layers."""

from collections.abc import Sequence
from functools import reduce
from typing import Literal

from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.speculation import Method
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.attention import Attention, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.draft_heads import DraftHead
from ritorno.layers.linear import linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import LlamaLayer
from ritorno.models.drafters.target import DrafterFamily, Taps, Target
from ritorno.models.drafters.vocabulary import DrafterConfig, DraftVocabulary


class Eagle3Config(DrafterConfig):
    model_type: Literal["llama", "qwen3"] = "llama"
    eagle_aux_hidden_state_layer_ids: tuple[int, ...] = ()
    """The layers whose inputs it reads."""
    use_aux_hidden_state: bool = True
    norm_before_residual: bool
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given, key = super().respell(given), "norm_before_residual"
        return given.replace(**{key: given.flag(key, given.has("speculators_model_type"))})

    def attention(self, layer: int) -> AttentionSpec:
        return AttentionSpec(
            *self.heads,
            qkv_bias=self.attention_bias,
            output_bias=self.attention_bias,
            head_norm_epsilon=self.rms_norm_eps if self.model_type == "qwen3" else None,
            skipped_keys=1,
        )


class Eagle3(DraftHead):
    def __init__(self, config: Eagle3Config, blueprint: Blueprint, target: Target) -> None:
        weights, hidden = blueprint.weights, config.hidden_size

        def norm(name: str, size: int = hidden) -> RmsNorm:
            return RmsNorm(weights, name, size, config.rms_norm_eps)

        self._config, self._vocabulary = config, DraftVocabulary(config, weights, target)
        self.serve(target.model, self._vocabulary.embedding, config.rotary(blueprint))
        self.state_size, self._taps = hidden, None
        if config.use_aux_hidden_state:
            usual = 2, target.layers // 2, target.layers - 3
            inputs = config.eagle_aux_hidden_state_layer_ids or usual
            self._taps = taps = Taps(target, [layer - 1 for layer in inputs])
            self._joint_norm = norm("input_norm", taps.width) if config.norm_before_fc else None
            each = range(taps.count * config.fc_norm)
            self._tap_norms = [norm(f"fc_norm.{at}", target.model.hidden_size) for at in each]
            self._projection = linear(weights, {"fc": hidden}, taps.width)
        else:
            target.require_size(hidden)
        self._embedding_norm, self._state_norm, self._mlp_norm = (
            norm(f"layers.0.{name}")
            for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")
        )
        name, spec = "layers.0.self_attn", config.attention(0)
        self._attention = Attention(blueprint, name, hidden, spec, inputs=2 * hidden)
        self._mlp = config.feed_forward(weights, "layers.0.mlp", 0)
        self._later_layers = [
            LlamaLayer(config, blueprint, f"layers.{layer}", layer)
            for layer in range(1, config.num_hidden_layers)
        ]
        self._norm = norm("norm")

    def read_target(self, ops: Ops, taps: Sequence[Buffer], final: Buffer) -> Buffer:
        if not self._taps:
            return final
        joined = self._taps(ops, taps)
        joined = self._joint_norm(ops, joined) if self._joint_norm else joined
        if norms := self._tap_norms:
            parts = joined.split_columns(*[final.columns] * len(norms))
            normed = [norm(ops, part) for norm, part in zip(norms, parts, strict=True)]
            joined = reduce(ops.concatenate, normed)
        return self._projection(ops, joined)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        angles, state = self.angles(ops, step), self._state_norm(ops, step.previous_hidden)
        both = ops.concatenate(self._embedding_norm(ops, self.embed(ops, step)), state)
        residual = state if self._config.norm_before_residual else step.previous_hidden
        hidden = ops.add(residual, self._attention(ops, both, step, angles))
        hidden = ops.add(hidden, self._mlp(ops, self._mlp_norm(ops, hidden)))
        for layer in self._later_layers:
            hidden = layer(ops, hidden, step, angles)
        return hidden

    def guess_state(self, ops: Ops, hidden: Buffer) -> Buffer:
        return self._norm(ops, hidden) if self._config.norm_output else hidden

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return self._vocabulary.spread(ops, self._vocabulary.scores(ops, self._norm(ops, hidden)))


FAMILY = DrafterFamily(Method.EAGLE3, Eagle3Config, Eagle3, [("layers.0.", "midlayer.")])
