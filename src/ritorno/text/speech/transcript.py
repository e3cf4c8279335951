"""A transcript, and the files that it is saved as. Times are in seconds from the start."""

import html
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

Format = Literal["json", "text", "verbose_json", "srt", "vtt"]


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float


@dataclass(frozen=True)
class Segment:
    """The last five fields are of the whole clip, under OpenAI's names."""

    start: float
    end: float
    text: str
    tokens: list[int]
    words: list[Word]
    seek: int
    """Where the clip starts, in hundredths of a second."""
    temperature: float
    avg_logprob: float
    compression_ratio: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    language: str
    """Its name in English, or "" if there was no sound to tell it by."""
    duration: float
    segments: Sequence[Segment]

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments).strip()

    @property
    def words(self) -> list[Word]:
        return [word for segment in self.segments for word in segment.words]

    def verbose(self, task: str, has_words: bool) -> dict[str, Any]:
        segments = [{"id": at, **asdict(one)} for at, one in enumerate(self.segments)]
        words = [word for segment in segments for word in segment.pop("words")]
        whole = {"task": task, "language": self.language, "duration": self.duration}
        return (
            whole
            | {"text": self.text, "segments": segments}
            | ({"words": words} if has_words else {})
        )

    def subtitles(self, format: Literal["srt", "vtt"]) -> str:
        cues, mark = ["WEBVTT\n\n"] * (format == "vtt"), "." if format == "vtt" else ","
        for number, one in enumerate(self.segments, 1):
            # A blank line or an arrow would begin another cue.
            text = " ".join(one.text.split())
            text = html.escape(text, quote=False) if format == "vtt" else text.replace("-->", "->")
            times = f"{_time(one.start, mark)} --> {_time(one.end, mark)}"
            cues.append(f"{number}\n" * (format == "srt") + f"{times}\n{text}\n\n")
        return "".join(cues)

    def as_file(self, format: Literal["text", "srt", "vtt"]) -> str:
        return self.text + "\n" if format == "text" else self.subtitles(format)


def _time(seconds: float, mark: str) -> str:
    whole, thousandths = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{mark}{thousandths:03}"
