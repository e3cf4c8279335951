"""The user's side of Whisper: a clip's request, and the segments of its reply."""

import math
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from ritorno.api.prompts import Prompts
from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.messages import MediaItem
from ritorno.core.sampling_params import SamplingParams
from ritorno.ir.host_arrays import HostArray
from ritorno.layers.audio_processor import SAMPLE_RATE, AudioProcessor
from ritorno.media.audio.decoding import read_audio
from ritorno.media.audio.frames import frame_samples, items_of
from ritorno.media.sources import MediaSources
from ritorno.models.speech.whisper import alignment_heads
from ritorno.text.chat.messages import Media
from ritorno.text.replies.reply import Reply, new_replies
from ritorno.text.speech import languages
from ritorno.text.speech.markup import Markup, TranscriptGuide, bits, loop_start
from ritorno.text.speech.transcript import Segment, Word
from ritorno.text.speech.words import split_words, token_starts


@dataclass(frozen=True)
class SpeechOptions:
    task: Literal["transcribe", "translate"] = "transcribe"
    language: str | None = None
    prompt: str = ""
    word_timestamps: bool = False
    sampling: Mapping[str, Any] = field(default_factory=dict)
    """Fields of SamplingParams."""


@dataclass(frozen=True)
class Reading:
    """What one reply heard in a clip."""

    segments: list[Segment]
    language: str
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float
    raw_logprob: float
    """The mean with the first timestamp's, which is very low where a few words were made up."""
    has_loop: bool
    heard_samples: int
    """Up to the end of its last segment."""
    is_whole: bool
    """Whether the model says that no speech follows."""


class SpeechModel:
    def __init__(
        self,
        config: EngineConfig,
        checkpoint: Checkpoint,
        processor: AudioProcessor,
        prompts: Prompts,
    ) -> None:
        if config.mm_processor_kwargs:
            raise ConfigError("Whisper takes no --mm-processor-kwargs")
        self._processor, self._prompts, self._tokenizer = processor, prompts, prompts.tokenizer
        self.sources, positions = MediaSources(config), processor.shape.token_rows
        self.clip_samples = processor.shape.item_frames * frame_samples(processor)
        self._position_samples = self.clip_samples // positions
        self._markup = Markup(checkpoint, self._tokenizer, positions + 1)
        self._alignment_heads = len(alignment_heads(checkpoint.generation_defaults))

    def describe(self) -> str:
        count = len(self._markup.languages)
        return f"it transcribes {count} languages" if count else "it transcribes English"

    def checked(self, options: SpeechOptions) -> SpeechOptions:
        """Its language is then a code, or None if that is to be detected."""
        markup, given = self._markup, (options.language or "").lower()
        code = languages.CODES.get(given, given) or (None if markup.languages else "en")
        if code and code not in (known := markup.languages or ["en"]):
            message = f"the language {given[:100]!r} is not among the model's: {', '.join(known)}"
            raise RequestError(message, "language")
        if options.task not in (markup.tasks or ["transcribe"]):
            raise RequestError(f"the model cannot {options.task[:100]}", "model")
        if options.word_timestamps and not self._alignment_heads:
            raise RequestError(
                "word timestamps need alignment_heads in the checkpoint's generation_config.json",
                "timestamp_granularities",
            )
        SamplingParams(**options.sampling)
        return replace(options, language=code)

    def prompt_tokens(self, text: str, max_model_len: int) -> list[int]:
        """As in training, only the end of the earlier text counts, up to half the context."""
        if not text.strip():
            return [self._markup.start]
        self._prompts.refuse_far_too_long(text, max_model_len, will_be_cut=True)
        most = max(max_model_len // 2 - 1, 1)
        tokens, _ = self._tokenizer.encode_together([f" {text.strip()}"], False, most, False)
        if max(tokens) >= self._markup.end:
            special = self._tokenizer.token_text(max(tokens))
            raise RequestError(f"prompt cannot hold the special token {special}", "prompt")
        return [self._markup.previous, *tokens, self._markup.start]

    def item_of(self, samples: HostArray) -> MediaItem:
        return items_of(self._processor, samples)[0]

    def plain_prompt(
        self, text: str, media: Sequence[Media], max_model_len: int, options: object
    ) -> Prompt:
        """For `generate`, where the text is the decoder's, and the reply keeps no rules."""
        if [one.kind for one in media] != ["audio"] or options:
            raise RequestError("a prompt needs one audio, and no mm_processor_kwargs", "prompt")
        source = media[0].source
        try:
            source = self.sources.read(source) if isinstance(source, str) else source
            item = self.item_of(read_audio(source, self.clip_samples / SAMPLE_RATE))
        except RequestError as problem:
            raise RequestError(f"audio: {problem}", "prompt") from None
        return replace(self._prompts.of_text(text, max_model_len, False), media=(item,))

    def reply(
        self, prompt: Prompt, options: SpeechOptions, builder: RequestBuilder, **sampling: Any
    ) -> Reply:
        markup, header = self._markup, []
        if markup.languages:
            own = [markup.languages[options.language]] if options.language else None
            header = [bits(own or markup.languages.values()), 1 << markup.tasks[options.task]]
        params = SamplingParams(
            **{"max_tokens": None, **options.sampling, **sampling},
            logprob_token_ids=[markup.no_speech],
            detokenize=False,
        )
        (request,) = builder.build(prompt, params)
        request = replace(
            request,
            stop_tokens=frozenset([markup.end]),
            guide=TranscriptGuide(markup, header),
            wants_alignment=options.word_timestamps,
        )
        return new_replies([request], self._tokenizer)[0]

    def language_of(self, reply: Reply) -> str:
        each = self._markup.languages.items()
        return next((code for code, token in each if token == reply.tokens[0]), "en")

    def reading(self, reply: Reply, clip: range) -> Reading:
        markup, language, logprobs = self._markup, self.language_of(reply), reply.whole().logprobs
        header = 2 * bool(markup.languages)
        tokens, scored = reply.tokens[header:], [one.logprob for one in logprobs[header:]]
        spoken = [at for at, token in enumerate(tokens) if token < markup.end]
        text = self._bytes(tokens).strip()
        scores = {
            "temperature": reply.request.params.temperature,
            # Most of the first place's probability is on <|notimestamps|>, which is barred.
            "avg_logprob": sum(scored[1:]) / max(len(scored), 1),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": math.exp(logprobs[0].top[0][1]),
        }
        loop = loop_start([tokens[at] for at in spoken])
        kept = tokens if loop is None else tokens[: spoken[loop]]
        spans = self._spans(kept, len(clip))
        is_cut_off = reply.finish_reason == "length" or loop is not None
        if is_cut_off and spans[1:] and spans[-1][0].stop == len(kept):
            spans.pop()  # Its audio is heard again, in the next clip.

        def seconds(samples: int) -> float:
            return round((clip.start + min(samples, len(clip))) / SAMPLE_RATE, 3)

        starts = [*map(seconds, self._token_starts(reply, header, len(clip)))]
        segments = []
        for span, start, end in spans:
            words, has_spaces = [], language not in languages.WITHOUT_SPACES
            if starts:
                pieces = [self._bytes([tokens[at]]) for at in span]
                words = [
                    Word(word, starts[span.start + own.start], starts[span.start + own.stop])
                    for word, own in split_words(pieces, has_spaces or self._translates(reply))
                ]
            own_tokens = tokens[span.start : span.stop]
            said = self._bytes(own_tokens).decode(errors="replace")
            seek = clip.start * 100 // SAMPLE_RATE
            segments.append(
                Segment(seconds(start), seconds(end), said, own_tokens, words, seek, **scores)
            )
        return Reading(
            segments,
            language,
            **scores,
            raw_logprob=sum(scored) / max(len(scored), 1),
            has_loop=loop is not None,
            heard_samples=spans[-1][2] if spans else 0,
            is_whole=not is_cut_off and not (tokens[-3:-2] >= [markup.first_timestamp]),
        )

    def _translates(self, reply: Reply) -> bool:
        return reply.tokens[1:2] == [self._markup.tasks.get("translate")]

    def _spans(self, tokens: Sequence[int], samples: int) -> list[tuple[range, int, int]]:
        """List each segment's tokens of text, and the samples at which it starts and ends. What
        starts in the silence that filled the clip up was made up."""
        markup, spans, first, start = self._markup, [], 0, 0
        for at, token in enumerate([*tokens, markup.end]):
            if token >= markup.end:
                time = (token - markup.first_timestamp) * self._position_samples
                time = samples if token == markup.end else min(time, samples)
                if self._bytes(tokens[first:at]).strip() and start < samples:
                    spans.append((range(first, at), start, time))
                first, start = at + 1, time
        return spans

    def _token_starts(self, reply: Reply, header: int, samples: int) -> list[int]:
        """In samples, with one more for the end. There are none unless they were asked for."""
        if not reply.alignments[header:]:
            return []
        queries = np.array([one.query for one in reply.alignments[header:]])
        keys = reply.alignments[0].keys[: -(-samples // self._position_samples)]
        starts = token_starts(queries, keys, self._alignment_heads)
        return [*(start * self._position_samples for start in starts), samples]

    def _bytes(self, tokens: Sequence[int]) -> bytes:
        spoken = (token for token in tokens if token < self._markup.end)
        return b"".join(map(self._tokenizer.token_bytes, spoken))
