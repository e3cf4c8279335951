"""Puts images, video and audio into a prompt's text and tokens."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError, RequestError, RitornoError
from ritorno.core.fields import convert
from ritorno.core.limits import Limits
from ritorno.core.messages import MediaItem
from ritorno.core.request_limits import MAX_IMAGE_TOKENS
from ritorno.text.chat.messages import Media
from ritorno.text.tokenizer.tokenizer import Tokenizer

_PLURALS = {"image": "images", "video": "videos", "audio": "pieces of audio"}


class Expansion(NamedTuple):
    """What takes the place of a marker. Its items do not know yet where they start."""

    text: str
    items: Sequence[MediaItem]


@dataclass
class Room:
    most: int
    """The context's tokens."""
    item_tokens: int
    """The most in one item of the vision encoder."""
    taken: int = 0
    images: int = 0
    """How many have been put in so far."""

    def take(self, tokens: int) -> None:
        self.taken += tokens
        if self.taken > self.most:
            raise RequestError(
                f"the media so far take {self.taken:,} tokens; --max-model-len is {self.most:,}",
                code="context_length_exceeded",
            )


class KindPrompts(ABC):
    """Does this for one kind of media."""

    option_types: Mapping[str, Any] = {}
    """The keys of `mm_processor_kwargs` that it takes."""
    marker: str
    """What the chat template writes where one goes."""
    marker_in_text: str
    """The same, with any tokens that the template would write around it."""
    replaces_marker_in_text = False
    token: int
    placeholder: str
    """The token that fills an item's positions, and its text."""

    @abstractmethod
    def expand(self, source: object, options: Mapping[str, Any], room: Room) -> Expansion:
        """It takes its room as soon as it knows how much."""

    def marker_between(self, tokenizer: Tokenizer, *around: str) -> str:
        """Qwen's templates write such tokens themselves."""
        has_both = all(tokenizer.token_id(one) is not None for one in around)
        return self.marker.join(around) if has_both else self.marker


class MediaPrompts:
    def __init__(
        self, config: EngineConfig, kinds: Mapping[str, KindPrompts], tokenizer: Tokenizer
    ) -> None:
        from ritorno.media.sources import MediaSources  # urllib would delay other models' start.

        self.kinds, self._tokenizer = kinds, tokenizer
        self.most = {kind: config.max_media[kind] for kind in kinds}
        self._sources, self._item_tokens = MediaSources(config), MAX_IMAGE_TOKENS
        self._defaults = self._checked(config.mm_processor_kwargs or {}, ConfigError)

    def limit_items(self, limits: Limits) -> None:
        """An image that the memory cannot hold is refused, and never shrunk, since the answer would
        then depend on what was free. One that overruns the context is refused as a text is."""
        if limits.media and 0 < limits.media.item_tokens < limits.max_model_len:
            self._item_tokens = limits.media.item_tokens
        if self.most.get("audio") and not (limits.media and limits.media.audio_budgets):
            del self.most["audio"]  # The checkpoint has the encoder's config, and not its weights.

    def encode(
        self,
        text: str,
        media: Sequence[Media],
        options: Mapping[str, Any],
        add_special_tokens: bool,
        max_tokens: int,
    ) -> tuple[list[int], tuple[MediaItem, ...]]:
        """`text` has a marker for each of the media, and those of one kind are in its order."""
        options = self._defaults | self._checked(options, RequestError)
        sources = {
            one.kind: [each.source for each in media if each.kind == one.kind] for one in media
        }
        parts, kind_of = self._split(text, sources)
        room, placed = Room(max_tokens, self._item_tokens), list[tuple[int, MediaItem]]()
        numbered = {kind: enumerate(own, 1) for kind, own in sources.items()}
        for at in range(1, len(parts), 2):
            number, source = next(numbered[kind := kind_of[parts[at]]])
            try:
                source = self._sources.read(source) if isinstance(source, str) else source
                parts[at], own = self.kinds[kind].expand(source, options, room)
            except RequestError as problem:
                message = f"{kind} {number}: {problem}"
                raise RequestError(message, "messages", problem.code, problem.status) from None
            placed += ((self.kinds[kind].token, item) for item in own)
        tokens, items = (
            self._tokenizer.encode("".join(parts), add_special_tokens),
            list[MediaItem](),
        )
        for token, item in placed:
            items.append(replace(item, start=tokens.index(token, items[-1].end if items else 0)))
            if item.row_gap and tokens[items[-1].start : items[-1].end].count(token) != item.tokens:
                raise RequestError("the tokenizer has no one token for the end of an image's row")
        return tokens, tuple(items)

    def _split(
        self, text: str, sources: Mapping[str, Sequence[object]]
    ) -> tuple[list[str], dict[str, str]]:
        """Return texts and markers in turn, and the kind that each marker is of."""
        kind_of: dict[str, str] = {}
        for kind, own in sources.items():
            if kind not in self.most:
                raise RequestError(f"the model takes no {_PLURALS[kind]}", "prompt")
            if len(own) > self.most[kind]:
                raise RequestError(
                    f"the prompt has {len(own):,} {_PLURALS[kind]}; "
                    f"--limit-mm-per-prompt is {self.most[kind]:,}",
                    "messages",
                )
            if (prompts := self.kinds[kind]).replaces_marker_in_text:
                kind_of[prompts.marker_in_text] = kind
            kind_of[prompts.marker] = kind
        parts = re.split(f"({'|'.join(map(re.escape, kind_of))})", text)
        for kind, own in sources.items():
            prompts, count = self.kinds[kind], [*map(kind_of.get, parts[1::2])].count(kind)
            if any(prompts.placeholder in part for part in parts[::2]):
                message = f"a prompt with {_PLURALS[kind]} cannot hold {prompts.placeholder}"
                raise RequestError(message, "messages")
            if count != len(own):
                raise RequestError(
                    f"the prompt has {len(own):,} {_PLURALS[kind]} and {prompts.marker} "
                    f"{count:,} times; it needs one for each",
                    "messages",
                )
        return parts, kind_of

    def _checked(self, options: Mapping[str, Any], error: type[RitornoError]) -> dict[str, Any]:
        types = {key: kind for one in self.kinds.values() for key, kind in one.option_types.items()}
        for key in options.keys() - types.keys():
            raise error(
                f"mm_processor_kwargs has {key!r}; this model takes {', '.join(types) or 'none'}"
            )
        given = {key: value for key, value in options.items() if value is not None}
        return {key: convert(value, types[key], key, error) for key, value in given.items()}


def special_text(token: int, name: str, tokenizer: Tokenizer) -> str:
    text = tokenizer.decode([token])
    if tokenizer.encode(text * 2, add_special_tokens=False) != [token] * 2:
        raise CheckpointError(f"{name} {token} is no special token of the tokenizer")
    return text
