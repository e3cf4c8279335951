"""Turns a text, and any media, into a prompt's tokens."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ritorno.api.requests import Prompt, context_error
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RequestError
from ritorno.core.limits import Limits
from ritorno.core.request_limits import (
    LEAST_TEXT_LIMIT,
    MAX_CHARACTERS_PER_TOKEN,
    MAX_COUNTED_TOKENS,
)
from ritorno.media.prompts import KindPrompts, MediaPrompts
from ritorno.models.registry import family_of
from ritorno.text.chat.conversation import Truncation
from ritorno.text.chat.messages import Media
from ritorno.text.tokenizer.cache import TokenCache
from ritorno.text.tokenizer.tokenizer import Tokenizer, require_unicode

# The ways to ask for what lies between a prefix and a suffix. Each is known by its added tokens.
_FILL_IN_FORMS = (
    "<|fim_prefix|>{prefix}<|fim_suffix|>{suffix}<|fim_middle|>",
    "<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>",
    "<\uff5cfim\u2581begin\uff5c>{prefix}<\uff5cfim\u2581hole\uff5c>{suffix}<\uff5cfim\u2581end\uff5c>",
    "<|code_prefix|>{prefix}<|code_suffix|>{suffix}<|code_middle|>",
    "[SUFFIX]{suffix}[PREFIX]{prefix}",
)


def max_characters(max_model_len: int) -> int:
    return max(LEAST_TEXT_LIMIT, MAX_CHARACTERS_PER_TOKEN * max_model_len)


def _media_kinds(checkpoint: Checkpoint, tokenizer: Tokenizer) -> dict[str, KindPrompts]:
    """Each import is made only for a model that needs it, since its libraries delay the start."""
    family, kinds = family_of(checkpoint.config), dict[str, KindPrompts]()
    config = family.config.parse(checkpoint.config)
    if family.images and (images := family.images(config, checkpoint.image_settings)):
        from ritorno.media.image.prompts import ImagePrompts
        from ritorno.media.video.prompts import VideoPrompts

        kinds["image"] = own = ImagePrompts(images, tokenizer)
        if family.video:
            videos = family.video(config, checkpoint.video_settings)
            kinds["video"] = VideoPrompts(videos, own, checkpoint.image_settings, tokenizer)
    audio = family.audio and family.audio(config, checkpoint.audio_settings)
    if audio and not audio.shape.is_one_token:
        from ritorno.media.audio.prompts import AudioPrompts

        kinds["audio"] = AudioPrompts(audio, tokenizer)
    return kinds


class Prompts:
    def __init__(self, config: EngineConfig, checkpoint: Checkpoint, tokenizer: Tokenizer) -> None:
        self.tokenizer, self._trusts_options = tokenizer, config.trust_request_mm_kwargs
        kinds = _media_kinds(checkpoint, tokenizer)
        self._media = MediaPrompts(config, kinds, tokenizer) if kinds else None
        self.markers = {kind: prompts.marker_in_text for kind, prompts in kinds.items()}
        """What stands for each kind of media in a text."""

    def takes(self, kind: str) -> bool:
        return bool(self._media and self._media.most.get(kind))

    def limit_media(self, limits: Limits) -> None:
        if self._media:
            self._media.limit_items(limits)

    def of_text(
        self,
        text: str,
        max_model_len: int,
        add_special_tokens: bool = True,
        media: Sequence[Media] = (),
        media_options: Mapping[str, Any] | None = None,
        only_counts: bool = False,
        cache: TokenCache | None = None,
        cache_salt: str | None = None,
    ) -> Prompt:
        """A prompt that is far too long is refused before it is all tokenized. If the caller
        `only_counts` its tokens, or will cut them, it may be longer than the context."""
        if media_options and not self._trusts_options:
            name = "mm_processor_kwargs"
            raise RequestError(f"{name} is refused by --no-trust-request-mm-kwargs", name)
        self._refuse_characters(text, max_model_len)
        check = partial(self._refuse_tokens, max_model_len, only_counts)
        if cache and not media and not add_special_tokens:
            require_unicode(text)
            return Prompt(cache.encode(text, cache_salt, check), text, cache_salt=cache_salt)
        check(text)
        if not media:
            tokens = self.tokenizer.encode(text, add_special_tokens)
            return Prompt(tokens, text, cache_salt=cache_salt)
        if not self._media:
            raise RequestError(f"the model takes no {media[0].kind} in a prompt", "prompt")
        tokens, items = self._media.encode(
            text, media, media_options or {}, add_special_tokens, max_model_len
        )
        return Prompt(tokens, text, items, cache_salt)

    def of_cut_text(
        self, text: str, max_model_len: int, truncation: Truncation, room: int, adds_special: bool
    ) -> Prompt:
        """Only about as much is tokenized as is kept. A prompt that is cut has no `text`."""
        self.refuse_far_too_long(text, max_model_len, will_be_cut=True)
        most, keeps_start = min(truncation.kept(room), max_model_len + 1), truncation.keeps_start
        tokens, _ = self.tokenizer.encode_together([text], adds_special, most + 1, keeps_start)
        if len(tokens) <= most:
            return Prompt(tokens, text)
        return Prompt(self.tokenizer.encode_together([text], adds_special, most, keeps_start)[0])

    def refuse_far_too_long(self, text: str, max_model_len: int, will_be_cut: bool) -> None:
        self._refuse_characters(text, max_model_len)
        if not will_be_cut:
            self._refuse_tokens(max_model_len, False, text)

    def _refuse_characters(self, text: str, max_model_len: int) -> None:
        if len(text) > (characters := max_characters(max_model_len)):
            problem = f"prompt has {len(text):,} characters; the limit is {characters:,} when"
            raise context_error(f"{problem} --max-model-len is {max_model_len:,}", max_model_len)

    def _refuse_tokens(
        self, max_model_len: int, only_counts: bool, text: str, other_tokens: int = 0
    ) -> None:
        most = max(max_model_len, MAX_COUNTED_TOKENS * only_counts)
        if self.tokenizer.surely_exceeds(text, most - other_tokens):
            context = f"--max-model-len is {max_model_len:,}"
            limit = context if most == max_model_len else "that is the most that are counted"
            raise context_error(f"prompt has over {most:,} tokens; {limit}", max_model_len)

    def filling_in(self, prefix: str, suffix: str) -> str:
        """The text of a prompt whose reply goes between the two."""
        for form in _FILL_IN_FORMS:
            markup = self.tokenizer.split_at_added(form.format(prefix="", suffix=""))
            if all(isinstance(part, int) for part in markup):
                return form.format(prefix=prefix, suffix=suffix)
        raise RequestError("suffix needs a tokenizer with fill-in-the-middle tokens", "suffix")
