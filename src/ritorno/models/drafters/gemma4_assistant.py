"""Gemma 4's assistant: a few layers that have only queries, and attend to the target's caches."""

import math
from dataclasses import replace

from ritorno.checkpoint.model_config import Config, ModelConfig, Size
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.core.errors import CheckpointError
from ritorno.core.speculation import DraftStyle, Method
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.ir.ops.route import RouterSpec
from ritorno.layers.blueprint import Blueprint
from ritorno.layers.caches import KvSpec
from ritorno.layers.configs import ExpertCount, text_settings
from ritorno.layers.draft_heads import DraftHead
from ritorno.layers.experts import Router
from ritorno.layers.linear import exact_linear, linear
from ritorno.layers.step_inputs import StepInputs
from ritorno.models.drafters.target import DrafterFamily, Target
from ritorno.models.gemma.gemma4 import Gemma4, Gemma4Layers, Gemma4TextConfig


class _TextConfig(Gemma4TextConfig):
    @property
    def storing_layers(self) -> int:
        return 0

    def check(self) -> None:
        for key in ("hidden_size_per_layer_input", "enable_moe_block", "use_double_wide_mlp"):
            self.require(not getattr(self, key), key, "an assistant has no such part")


class AssistantConfig(Config):
    text_config: _TextConfig
    backbone_hidden_size: Size = 1536
    use_ordered_embeddings: bool = False
    num_centroids: ExpertCount = 2048
    centroid_intermediate_top_k: Size = 32

    @classmethod
    def respell(cls, given: ModelConfig) -> ModelConfig:
        text = text_settings(given, is_tied=True)
        own_inputs = text.get("hidden_size_per_layer_input", int, 0)
        return given.replace(
            text_config=text.replace(
                hidden_size_per_layer_input=own_inputs, vocab_size_per_layer_input=None
            )
        )

    def check(self) -> None:
        if self.use_ordered_embeddings:
            count, top_k = self.num_centroids, self.centroid_intermediate_top_k
            is_even = count >= top_k and not self.text_config.vocab_size % count
            self.require(is_even, "num_centroids", f"{top_k} or more must share the tokens evenly")


class Assistant(DraftHead):
    style = DraftStyle.ANCHORED

    def __init__(self, config: AssistantConfig, blueprint: Blueprint, target: Target) -> None:
        text, weights, size = config.text_config, blueprint.weights, config.backbone_hidden_size
        if not isinstance(target.model, Gemma4) or text.vocab_size != target.model.vocab_size:
            raise CheckpointError("it drafts only for a Gemma 4 with the same tokens")
        target.require_size(size)
        self.serve(target.model, target.model.embedding, rope=None)
        self.state_size, hidden = size, text.hidden_size
        self._input = linear(weights, {"pre_projection": hidden}, 2 * size)
        self._layers = Gemma4Layers(text, blueprint, _last_caches(text, target))
        self._norm = text.norm(weights, "model.norm")
        self._output = linear(weights, {"post_projection": size}, hidden)

        table, head = (
            Tensor(f"{name}.weight", (text.vocab_size, hidden))
            for name in ("model.embed_tokens", "lm_head")
        )
        if not weights.differ(table, head) and text.tie_word_embeddings:
            head = table
        self._router, clusters = None, 1
        if config.use_ordered_embeddings:
            name, clusters = "masked_embedding.token_ordering", config.num_centroids
            order = weights.permutation(name, text.vocab_size)
            head, self._tokens = replace(head, order=tuple(order)), weights.indices(order, clusters)
            centroids = Tensor("masked_embedding.centroids.weight", (clusters, hidden))
            spec = RouterSpec(config.centroid_intermediate_top_k)
            self._router = Router(exact_linear(weights, centroids), spec)
        self.lm_head = weights.matrix(MatrixSpec((head,), experts=clusters, is_exact=True))

    def forward(self, ops: Ops, step: StepInputs) -> Buffer:
        assert step.previous_hidden
        embeddings = self.embed(ops, step, math.sqrt(self.state_size))
        hidden = self._input(ops, ops.concatenate(embeddings, step.previous_hidden))
        return self._norm(ops, self._layers(ops, hidden, step))

    def guess_state(self, ops: Ops, hidden: Buffer) -> Buffer:
        return self._output(ops, hidden)

    def logits(self, ops: Ops, hidden: Buffer) -> Buffer:
        """With centroids, only the tokens of the nearest clusters are scored."""
        if not self._router:
            return super().logits(ops, hidden)
        routing = self._router(ops, hidden)
        scores = ops.grouped_linear(hidden, routing, self.lm_head)
        return ops.spread(scores, self._tokens, self.vocab_size, routing)


def _last_caches(config: _TextConfig, target: Target) -> dict[str, KvSpec]:
    """A query stands one place after the last key, so a window has one key fewer."""
    last = {"sliding_attention" if one.window else "full_attention": one for one in target.caches}
    if missing := {*config.kinds} - last.keys():
        raise CheckpointError(f"the model has no layer of the kind {missing.pop()}")
    return {
        kind: KvSpec(cache.shape, cache.window and max(cache.window - 1, 1), cache)
        for kind, cache in last.items()
    }


FAMILY = DrafterFamily(Method.MTP, AssistantConfig, Assistant)
