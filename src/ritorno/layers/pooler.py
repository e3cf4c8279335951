"""Turns the hidden states of a text into one row: its vector, or its logits."""

import functools
from dataclasses import replace

from ritorno.checkpoint.pooling import Pooling
from ritorno.checkpoint.weights import Weights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import Buffer
from ritorno.ir.ops import Ops
from ritorno.layers.language_model import LanguageModel, Model
from ritorno.layers.linear import Layer, dense_layer, exact_linear


class Pooler:
    def __init__(self, pooling: Pooling, model: Model, weights: Weights) -> None:
        self.pooling = pooling
        if not model.is_bidirectional and pooling.modes != ("lasttoken",):
            modes = ", ".join(pooling.modes)
            raise CheckpointError(f"a decoder can pool only its last token, and not by {modes}")
        self.width = model.hidden_size * len(pooling.modes)
        self._layers: list[Layer] = []
        if labels := len(pooling.labels):
            self._layers = model.classifier(weights, labels, pooling.task == "token_classify")
            self.width = labels
        elif tokens := pooling.score_tokens:
            if not isinstance(model, LanguageModel) or max(tokens) >= model.vocab_size:
                raise CheckpointError(f"the model has no logits for the score's tokens {tokens}")
            head = model.head_tensor
            rows = (replace(head, kept=range(one, one + 1), period=head.shape[0]) for one in tokens)
            self._layers, self.width = [exact_linear(weights, *rows)], len(tokens)
        for spec in pooling.dense:
            if spec.inputs != self.width:
                raise CheckpointError(f"{spec.name} takes {spec.inputs} values, not {self.width}")
            self._layers.append(dense_layer(weights, spec))
            self.width = spec.outputs

    def __call__(
        self, ops: Ops, hidden: Buffer, chosen: Buffer, spans: Buffer, last: Buffer
    ) -> Buffer:
        """`chosen` has the hidden state of each text's first token if that is pooled, and else of
        its last. `last` has the numbers of the last tokens."""

        def pooled(mode: str) -> Buffer:
            if mode == "lasttoken" and "cls" in self.pooling.modes:
                return ops.gather(hidden, last)
            return chosen if mode in ("cls", "lasttoken") else ops.pool_rows(hidden, spans, mode)

        rows = functools.reduce(ops.concatenate, map(pooled, self.pooling.modes))
        for layer in self._layers:
            rows = layer(ops, rows)
        return rows
