"""Transcribes one recording, in rounds of requests that each hear some of its clips."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.api.speech_model import Reading, SpeechModel, SpeechOptions
from ritorno.core.errors import RequestError
from ritorno.layers.audio_processor import SAMPLE_RATE
from ritorno.media.audio.decoding import read_audio
from ritorno.media.audio.loudness import Loudness
from ritorno.text.replies.reply import Reply
from ritorno.text.speech.languages import NAMES
from ritorno.text.speech.transcript import Segment, Transcript, Word

# The thresholds of Whisper's paper.
_TEMPERATURE_STEP, _MOST_COMPRESSION, _LEAST_LOGPROB, _NO_SPEECH = 0.2, 2.4, -1, 0.6
# How long the rest of a clip must be loud to be heard again, if the model thinks it is done or not.
_MISSED_SECONDS = {True: 1.5, False: 0.3}


@dataclass(eq=False)
class _Clip:
    samples: range
    prompt: Prompt | None = None
    readings: list[Reading] = field(default_factory=list)
    segments: list[Segment] | None = None
    """Set once it is done."""


class Transcription:
    """How its clips fall into rounds changes nothing in the transcript."""

    def __init__(
        self,
        model: SpeechModel,
        builder: RequestBuilder,
        source: object,
        options: SpeechOptions,
        starts_small: bool = False,
    ) -> None:
        """`source` is as for `read_audio`. With `starts_small`, the first text comes soon, and the
        rounds then grow."""
        self._model, self._builder, self._options = model, builder, model.checked(options)
        self._prompt_tokens = model.prompt_tokens(options.prompt, builder.max_model_len)
        try:
            self._samples = read_audio(source)
        except RequestError as problem:
            raise RequestError(f"file: {problem}", "file", status=problem.status) from None
        self.nbytes, self.seconds = self._samples.nbytes, len(self._samples) / SAMPLE_RATE
        self._loudness = Loudness(self._samples)
        self._clips = [*map(_Clip, self._loudness.clips(model.clip_samples))]
        self._temperature = float(options.sampling.get("temperature", 0))
        self._round_clips = 1 if starts_small else builder.max_num_seqs
        self._running: list[tuple[_Clip | None, Reply]] = []

    @property
    def is_done(self) -> bool:
        return all(clip.segments is not None for clip in self._clips)

    @property
    def done_share(self) -> float:
        left = (len(clip.samples) for clip in self._clips if clip.segments is None)
        return 1 - sum(left) / SAMPLE_RATE / self.seconds

    def transcript(self) -> Transcript:
        """As far as no later round can change it."""
        segments: list[Segment] = []
        for clip in self._clips:
            if clip.segments is None:
                break
            segments += clip.segments
        return Transcript(NAMES.get(self._options.language or "", ""), self.seconds, segments)

    def next_replies(self) -> Sequence[Reply]:
        """Take in the last round's replies, which must have finished, and make the next round's.
        There are none once it is done."""
        for clip, reply in self._running:
            if reply.finish_reason not in ("stop", "length"):
                aborted = RequestError("the request was aborted", status=503)
                raise reply.failure.as_error() if reply.failure else aborted
            if not self._options.language:
                self._options = replace(self._options, language=self._model.language_of(reply))
            if clip:
                self._judge(clip, self._model.reading(reply, clip.samples))
        clips = [clip for clip in self._clips if clip.segments is None]
        if not clips:
            self._samples = self._samples[:0].copy()  # Its transcript may be kept for long.
        if not self._options.language and clips and (clips[1:] or self._temperature):
            # Otherwise the one clip's own reply finds it.
            clear = next(
                (one for one in clips if not self._loudness.is_steady(one.samples)), clips[0]
            )
            self._running = [(None, self._reply(clear, temperature=0, max_tokens=1))]
        else:
            self._running = [(clip, self._reply(clip)) for clip in clips[: self._round_clips]]
            self._round_clips = min(2 * self._round_clips, self._builder.max_num_seqs)
        return [reply for _, reply in self._running]

    def _reply(self, clip: _Clip, **sampling: float) -> Reply:
        if not clip.prompt:
            item = self._model.item_of(self._samples[clip.samples.start : clip.samples.stop])
            clip.prompt = Prompt(self._prompt_tokens, media=(item,))
        sampling = {"temperature": self._next_temperature(clip), **sampling}
        # Unless the user has asked for chance, the same audio always reads the same.
        if not self._temperature and "seed" not in self._options.sampling:
            sampling["seed"] = len(clip.readings)
        return self._model.reply(clip.prompt, self._options, self._builder, **sampling)

    def _next_temperature(self, clip: _Clip) -> float:
        return round(self._temperature + _TEMPERATURE_STEP * len(clip.readings), 6)

    def _judge(self, clip: _Clip, reading: Reading) -> None:
        clip.readings.append(reading)
        is_unsure = reading.avg_logprob < _LEAST_LOGPROB
        repeats = reading.has_loop or reading.compression_ratio > _MOST_COMPRESSION
        if self._is_silent(clip, reading, repeats or reading.raw_logprob < _LEAST_LOGPROB):
            clip.segments = []
        elif not (is_unsure or repeats):
            self._accept(clip, reading)
        elif self._next_temperature(clip) > 1:
            self._accept(clip, max(clip.readings, key=lambda one: one.avg_logprob))
        if clip.segments is not None:
            clip.prompt, clip.readings = None, []

    def _is_silent(self, clip: _Clip, reading: Reading, is_doubtful: bool) -> bool:
        """Over a hiss, Whisper says a word or two with confidence."""
        if self._loudness.is_steady(clip.samples):
            return is_doubtful or reading.no_speech_prob > _NO_SPEECH / 6
        return is_doubtful and reading.no_speech_prob > _NO_SPEECH

    def _accept(self, clip: _Clip, reading: Reading) -> None:
        """If the reading stops while the sound goes on, the rest becomes a clip of its own."""
        clip.segments = [
            replace(segment, words=[*map(self._without_pause, segment.words)])
            for segment in reading.segments
        ]
        heard, rest = clip.samples[: reading.heard_samples], clip.samples[reading.heard_samples :]
        loud_seconds = self._loudness.loud_seconds(rest, heard)
        if len(heard) >= SAMPLE_RATE and loud_seconds > _MISSED_SECONDS[reading.is_whole]:
            self._clips.insert(self._clips.index(clip) + 1, _Clip(rest))

    def _without_pause(self, word: Word) -> Word:
        """The alignment gives each moment to some token, even in a pause."""
        span = range(round(word.start * SAMPLE_RATE), round(word.end * SAMPLE_RATE))
        sound = self._loudness.main_sound(span)
        return Word(word.word, *(round(at / SAMPLE_RATE, 3) for at in (sound.start, sound.stop)))
