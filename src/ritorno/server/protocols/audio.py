"""/v1/audio/transcriptions and /v1/audio/translations."""

import math
from typing import ClassVar, Literal

from pydantic import Field

from ritorno.core.errors import RequestError
from ritorno.server.answer import Answer, Json, data_frame
from ritorno.server.protocols.bodies import DrawFields, Items, RequestBody
from ritorno.server.served_model import ServedModel
from ritorno.text.speech.transcript import Format

Granularity = Literal["segment", "word"]

_TEXT_TYPES = {"text": "text/plain", "srt": "text/plain", "vtt": "text/vtt"}
_SAMPLING = DrawFields.model_fields.keys() - RequestBody.model_fields.keys()


class TranscriptionBody(DrawFields):
    task: ClassVar[Literal["transcribe", "translate"]] = "transcribe"
    refused = RequestBody.refused | {
        **dict.fromkeys(("hotwords", "include", "keywords", "known_speaker_names"), ()),
        **dict.fromkeys(("known_speaker_references", "languages", "max_completion_tokens"), ()),
        **dict.fromkeys(("chunking_strategy[type]", "transcript_mode"), ()),
        "chunking_strategy": ("auto",),
        "length_penalty": (1, "1", "1.0"),
        "n": (1, "1"),
        "use_beam_search": (False, "false", "False"),
    }

    file: bytes | None = Field(None, strict=True)
    file_url: str | None = None
    """For JSON, as in a batch."""
    language: str | None = None
    to_language: Literal["en"] | None = None
    prompt: str = ""
    response_format: Format = "json"
    timestamp_granularities: Items[Granularity] | Granularity = Field(default_factory=list)
    stream: bool = False
    temperature: float = Field(0, ge=0, le=2)


class TranslationBody(TranscriptionBody):
    task = "translate"


class TranscriptAnswer(Answer):
    def __init__(self, body: TranscriptionBody, model: ServedModel) -> None:
        # Only here, since their libraries would delay the start of every other server.
        from ritorno.api.speech_model import SpeechOptions
        from ritorno.api.transcription import Transcription

        speech, self._format, self._task = model.text.speech, body.response_format, body.task
        assert speech, "the table of routes has checked the task"
        self._has_words = "word" in body.timestamp_granularities
        if body.timestamp_granularities and self._format != "verbose_json":
            name = "timestamp_granularities"
            raise RequestError(f"{name} needs the response_format verbose_json", name)
        if body.stream and self._format not in ("json", "text"):
            raise RequestError("stream needs the response_format json or text", "stream")
        if body.to_language and body.task == "transcribe":
            raise RequestError("to_language is for /v1/audio/translations", "to_language")
        if (body.file is None) == (body.file_url is None):
            raise RequestError("give a file in a multipart form, or else a file_url", "file")
        try:
            audio = speech.sources.read(body.file_url) if body.file_url else body.file or b""
        except RequestError as problem:
            raise RequestError(f"file_url: {problem}", "file_url") from None
        sampling = body.model_dump(include=_SAMPLING, exclude_none=True)
        options = SpeechOptions(body.task, body.language, body.prompt, self._has_words, sampling)
        self._transcription = Transcription(speech, model.builder, audio, options, body.stream)
        self.streams, self.text_type = body.stream, _TEXT_TYPES.get(self._format)
        self.held_bytes, self._sent_segments = self._transcription.nbytes, 0
        self.replies = self._transcription.next_replies()

    def next_round(self) -> bytes:
        self.replies = self._transcription.next_replies()
        if not self.streams:
            return b""
        frames, segments = [], self._transcription.transcript().segments
        for at in range(self._sent_segments, len(segments)):
            text = segments[at].text if at else segments[at].text.lstrip()
            # vLLM's clients look for the text among the choices.
            choices = [{"delta": {"content": text}}]
            frames.append({"type": "transcript.text.delta", "delta": text, "choices": choices})
        self._sent_segments = len(segments)
        return b"".join(map(data_frame, frames))

    def last_frames(self) -> bytes:
        text = self._transcription.transcript().text
        done = {"type": "transcript.text.done", "text": text, "choices": []}
        return data_frame(done) + b"data: [DONE]\n\n"

    def whole(self) -> Json:
        transcript = self._transcription.transcript()
        usage = {"usage": {"type": "duration", "seconds": math.ceil(transcript.duration)}}
        if self._format == "verbose_json":
            return transcript.verbose(self._task, self._has_words) | usage
        text = transcript.text if self._format == "json" else transcript.as_file(self._format)
        return {"text": text} | usage
