"""Orders as MessagePack. Nothing in a message can make the reader run code."""

import typing
from dataclasses import replace
from numbers import Integral
from typing import Any

import msgspec
import numpy as np

from ritorno.core.messages import Adapter, EngineRequest
from ritorno.core.sampling_params import SamplingParams
from ritorno.core.step import Admission, Chunk, Step
from ritorno.ir.adapter_layout import PackedAdapter
from ritorno.runner.orders import Draft, Order, Submit

_ORDERS = typing.get_args(Order)
_FACTORS = "temperature top_p min_p repetition_penalty presence_penalty frequency_penalty"
_COUNTS = "top_k min_tokens logprobs prompt_logprobs"
_MOST = 2**31 - 1  # Any larger count means the same, and might not fit a message.


class OrderWriter:
    """It sends an adapter's weights only when a slot is to get them."""

    def __init__(self) -> None:
        self._sent: dict[int, bytes] = {}

    def write(self, order: Order) -> bytes:
        if isinstance(order, Draft | Submit) and order.step:
            chunks = tuple(self._chunk(one) if one.admission else one for one in order.step.chunks)
            order = order._replace(step=Step(chunks, order.step.encodings))
        return bytes([_ORDERS.index(type(order))]) + encode(order)

    def _chunk(self, chunk: Chunk) -> Chunk:
        assert chunk.admission
        request, tokens, slot = chunk.admission
        if adapter := request.adapter:
            is_new, self._sent[slot] = self._sent.get(slot) != adapter.load_id, adapter.load_id
            rows = [
                [*map(_array_fields, (one.parts, one.weights))] for one in adapter.rows if is_new
            ]
            adapter = Adapter("", "", adapter.load_id, b"", rows)
        return chunk._replace(admission=Admission(_for_runner(request, adapter), tokens, slot))


class OrderReader:
    def __init__(self) -> None:
        self._adapters: dict[int, Adapter] = {}

    def read(self, message: bytes) -> Order:
        order: Order = decode(message[1:], _ORDERS[message[0]])
        if isinstance(order, Draft | Submit) and order.step:
            chunks = tuple(map(self._chunk, order.step.chunks))
            order = order._replace(step=Step(chunks, order.step.encodings))
        return order

    def _chunk(self, chunk: Chunk) -> Chunk:
        if not (chunk.admission and (adapter := chunk.admission.request.adapter)):
            return chunk
        request, tokens, slot = chunk.admission
        if adapter.rows:
            rows = [
                PackedAdapter(*(np.frombuffer(*array) for array in one)) for one in adapter.rows
            ]
            self._adapters[slot] = replace(adapter, rows=rows)
        request = replace(request, adapter=self._adapters[slot])
        return chunk._replace(admission=Admission(request, tokens, slot))


def encode(value: object) -> bytes:
    return msgspec.msgpack.encode(value, enc_hook=_plain)


def decode(message: bytes, kind: Any) -> Any:
    return msgspec.msgpack.decode(message, type=kind, dec_hook=lambda _, ends: range(*ends))


def _plain(value: Any) -> object:
    if isinstance(value, range):
        return value.start, value.stop
    return int(value) if isinstance(value, Integral) else float(value)


def _array_fields(array: Any) -> tuple[bytes, str]:
    return array.tobytes(), array.dtype.name


def _for_runner(request: EngineRequest, adapter: Adapter | None) -> EngineRequest:
    """Keep only what a runner reads, so that none of a client's texts leaves the leader."""
    given = request.params
    values: dict[str, Any] = {name: float(getattr(given, name)) for name in _FACTORS.split()}
    for name in _COUNTS.split():
        values[name] = (count := getattr(given, name)) and min(count, _MOST)
    params = SamplingParams(
        **values,
        max_tokens=None,
        logit_bias=dict(given.logit_bias or {}),
        logprob_token_ids=[*(given.logprob_token_ids or ())],
    )
    return EngineRequest(
        request.id,
        request.prompt,
        params,
        request.max_tokens,
        request.stop_tokens,
        request.noise_key,
        media=tuple(replace(item, encoder_input=b"") for item in request.media),
        adapter=adapter,
        second_text=request.second_text,
        unpooled_tokens=request.unpooled_tokens,
    )
