"""A checked request that is ready to run, whatever its protocol."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import msgspec

from ritorno.core.errors import RitornoError
from ritorno.text.replies.reply import Delta, Reply

Json = dict[str, Any]

_LOWEST_LOGPROB = -9999.0


class Answer(ABC):
    """Its replies, and how they look on the wire. Streams are server-sent events."""

    replies: Sequence[Reply]
    streams = False
    repeats_prompt = False
    """If so, a reply's first frames may be large."""
    hands_over = False
    """If so, the response ends only once the tiers have its prompts, for another engine."""
    held_bytes = 0
    """Of the media that it keeps for later rounds of replies. With none, it has only one round."""
    text_type: str | None = None
    """If set, HTTP sends only the `text` of the whole, as this media type."""

    def next_round(self) -> bytes:
        """Once `replies` have finished, replace them with the next, or with none at the end.
        Return what the round adds to the stream. It may take a while."""
        return b""

    @abstractmethod
    def whole(self) -> Json:
        """The response, once the replies have finished."""

    def frames(self, index: int, delta: Delta, is_first: bool) -> bytes:
        """What one of a reply's deltas adds to the stream."""
        return b""

    def last_frames(self) -> bytes:
        return b""

    def failure_frames(self, problem: RitornoError) -> bytes | None:
        """What ends a stream that has failed, unless the protocol's usual error event does."""
        return None


def data_frame(content: Json) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def event_frame(content: Json) -> bytes:
    return f"event: {content['type']}\n".encode() + data_frame(content)


def finite(logprob: float) -> float:
    """JSON has no infinity."""
    return logprob if logprob > _LOWEST_LOGPROB else _LOWEST_LOGPROB


def encoded(value: object) -> msgspec.Raw:
    """A part of a large response. As bytes it takes a tenth of the memory, and encoding in parts
    lets other threads run."""
    return msgspec.Raw(msgspec.json.encode(value))
