"""DFlash, which drafts a block of tokens in one pass, and DSpark, which adds to each one's logits
a term for the token before it."""

from typing import Literal

from ritorno.checkpoint.model_config import Count, ModelConfig, Positive, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.speculation import MAX_DRAFT_TOKENS, Method
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.paged_attention import Visibility
from ritorno.layers.attention import AttentionHeads, AttentionSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.configs import respelled
from ritorno.layers.draft_heads import BlockDrafter
from ritorno.layers.linear import linear
from ritorno.layers.norms import RmsNorm
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.dense.llama import LlamaLayer, Mixer
from ritorno.models.drafters.target import DrafterFamily, Taps, Target
from ritorno.models.drafters.vocabulary import DrafterConfig, DraftVocabulary

_FULL, _SLIDING = "full_attention", "sliding_attention"


class DFlashConfig(DrafterConfig):
    rope_theta: Positive = 1e6
    mask_token_id: Count
    target_layer_ids: tuple[int, ...]
    """The layers whose outputs it reads."""
    block_size: Size = MAX_DRAFT_TOKENS + 1
    sample_from_anchor: bool = False
    layer_types: tuple[str, ...] | None = None
    use_swa: bool = False
    sliding_window: Size | None = None
    causal: bool | None = None
    """By default, the sliding layers alone are."""
    is_neox_style: bool = True
    use_aux_hidden_state: Literal[True] = True
    attention_value_scale: None = None

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        given = super().respell(given)
        if given.has("speculators_model_type"):
            inputs = given.get("aux_hidden_state_layer_ids", list[int])
            given = given.replace(
                target_layer_ids=[layer - 1 for layer in inputs],
                sample_from_anchor=given.flag("sample_from_anchor"),
            )
            if given.unchecked("speculators_model_type") == "dflash":
                given = given.replace(causal=not given.flag("sliding_window_non_causal", True))
        return respelled(given, sliding_window="swa_window_size", causal="is_causal")

    def check(self) -> None:
        super().check()
        self.require(self.block_size > 1, "block_size", "a block must hold a draft")
        self.rope.require(self.rope.rope_type != "longrope", "rope_type", "this is a drafter")
        slides = self.use_swa or _SLIDING in self.kinds
        self.require(self.sliding_window or not slides, "sliding_window", "a layer slides")

    @property
    def kinds(self) -> list[str]:
        if self.layer_types is None:
            return [_FULL] * self.num_hidden_layers
        return self.layer_kinds("layer_types", (_FULL, _SLIDING))

    def attention(self, layer: int) -> AttentionSpec:
        slides = self.kinds[layer] == _SLIDING or (self.use_swa and _SLIDING not in self.kinds)
        return AttentionSpec(
            *self.heads,
            window=self.sliding_window if slides else None,
            head_norm_epsilon=self.rms_norm_eps,
            interleaved=not self.is_neox_style,
        )

    def mixer(self, blueprint: Blueprint, name: str, layer: int) -> Mixer:
        return _Attention(self, blueprint, name, layer)


class MuseConfig(DFlashConfig):
    """As transformers runs Muse Glimmer's assistant: its window does not count the token itself."""

    rope_theta: Positive = 5e5
    rms_norm_eps: Positive = 1e-5
    causal: bool | None = False

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        window, slides = given.size("sliding_window", 2048) + 1, not given.has("layer_types")
        return super().respell(given.replace(sliding_window=window, use_swa=slides))


class DSparkConfig(DFlashConfig):
    sample_from_anchor: bool = True
    markov_rank: Size
    markov_head_type: Literal["vanilla"] = "vanilla"


class _Attention:
    def __init__(self, config: DFlashConfig, blueprint: Blueprint, name: str, layer: int) -> None:
        weights, hidden, bias = blueprint.weights, config.hidden_size, config.attention_bias
        self._heads = AttentionHeads(blueprint, name, spec := config.attention(layer))
        queries, keys, values = spec.widths
        self._queries = linear(weights, {f"{name}.q_proj": queries}, hidden, bias)
        stored = {f"{name}.k_proj": keys, f"{name}.v_proj": values}
        self._stored = linear(weights, stored, hidden, bias)
        self._output = linear(weights, {f"{name}.o_proj": hidden}, queries, bias)
        self._is_causal = (
            config.kinds[layer] == _SLIDING if config.causal is None else config.causal
        )

    def store(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> None:
        heads = self._heads
        keys, values = self._stored(ops, source).split_columns(*heads.spec.widths[1:])
        step.store_kv(ops, heads.cache, heads.turn(ops, "k", keys, angles), values)

    def __call__(self, ops: Ops, source: Buffer, step: StepInputs, angles: Buffer | None) -> Buffer:
        self.store(ops, source, step, angles)
        queries = self._heads.turn(ops, "q", self._queries(ops, source), angles)
        visible = Visibility(later_keys=None if self._is_causal else step.later_block_tokens)
        return self._output(ops, self._heads.attend(ops, queries, step, visible))


class DFlash(BlockDrafter):
    def __init__(self, config: DFlashConfig, blueprint: Blueprint, target: Target) -> None:
        weights, hidden, epsilon = blueprint.weights, config.hidden_size, config.rms_norm_eps
        self._vocabulary = DraftVocabulary(config, weights, target)
        self.serve(target.model, self._vocabulary.embedding, config.rotary(blueprint))
        config.require(config.mask_token_id < self.vocab_size, "mask_token_id", "it is no token")
        self.mask_token, self.predicts_next = config.mask_token_id, config.sample_from_anchor
        self.most_drafts = config.block_size - (not self.predicts_next)
        self._taps = Taps(target, config.target_layer_ids)
        self._projection = linear(weights, {"fc": hidden}, self._taps.width)
        self._context_norm = RmsNorm(weights, "hidden_norm", hidden, epsilon)
        self._layers = [
            LlamaLayer(config, blueprint, f"layers.{layer}", layer)
            for layer in range(config.num_hidden_layers)
        ]
        self._norm = RmsNorm(weights, "norm", hidden, epsilon)

    def store_context(self, ops: Ops, step: StepInputs) -> None:
        context = self._context_norm(ops, self._projection(ops, self._taps(ops, step.taps)))
        angles = self.angles(ops, step)
        for layer in self._layers:
            assert isinstance(layer.attention, _Attention)
            layer.attention.store(ops, context, step, angles)

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        angles, hidden = self.angles(ops, step), self.embed(ops, step)
        for layer in self._layers:
            hidden = layer(ops, hidden, step, angles)
        return self._norm(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return self._vocabulary.spread(ops, self._vocabulary.scores(ops, hidden))


class DSpark(DFlash):
    def __init__(self, config: DSparkConfig, blueprint: Blueprint, target: Target) -> None:
        super().__init__(config, blueprint, target)
        weights, rank = blueprint.weights, config.markov_rank
        first = Tensor("markov_head.markov_w1.weight", (self.vocab_size, rank))
        second = Tensor("markov_head.markov_w2.weight", (self._vocabulary.rows, rank))
        with weights.at_least_8_bits():
            self._markov_in = weights.matrix(MatrixSpec((first,), is_table=True, is_embedding=True))
            self._markov_out = weights.matrix(MatrixSpec((second,), is_table=True))
        self.chain = self._after_tokens

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        return self._vocabulary.scores(ops, hidden)

    def _after_tokens(self, ops: Ops, scores: Buffer, previous: Buffer) -> Buffer:
        bias = self._vocabulary.scores(ops, ops.embed(previous, self._markov_in), self._markov_out)
        return self._vocabulary.spread(ops, ops.add(scores, bias))


_RENAMES = [("fc.", "encoder.fc."), ("hidden_norm.", "encoder.output_norm_enc.")]
DFLASH = DrafterFamily(Method.DFLASH, DFlashConfig, DFlash)
MUSE = DrafterFamily(Method.DFLASH, MuseConfig, DFlash, _RENAMES)
DSPARK = DrafterFamily(Method.DSPARK, DSparkConfig, DSpark)
