"""Transcribes files in their order, with a progress bar. A bad file costs only itself."""

import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ritorno.api.checkpoints import checked_checkpoint
from ritorno.api.drive import drive_transcriptions
from ritorno.api.speech_model import SpeechOptions
from ritorno.api.text_model import TextModel
from ritorno.api.transcription import Transcription
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.progress import progress_bar
from ritorno.engine.startup import load_engine
from ritorno.text.speech.transcript import Transcript


def transcribe_files(
    config: EngineConfig,
    files: Sequence[Path],
    options: SpeechOptions,
    write: Callable[[int, Transcript], None],
) -> bool:
    """Return whether all of them could be read."""
    text = TextModel(config, checkpoint := checked_checkpoint(config))
    if not (speech := text.speech):
        raise ConfigError(f"{config.model} does not transcribe; Whisper does")
    speech.checked(options)
    builder, unread = text.request_builder(engine := load_engine(config, checkpoint)), []
    unwritten: dict[Transcription, tuple[int, float]] = {}  # With the share that has been shown.

    def each() -> Iterator[Transcription]:
        for number, file in enumerate(files):
            try:
                new = Transcription(speech, builder, file, options)
            except RequestError as problem:
                if problem.param != "file":
                    raise
                print(f"error: {file}{str(problem).removeprefix('file')}", file=sys.stderr)
                unread.append(file)
                advance(1)
                continue
            unwritten[new] = number, 0
            yield new

    def show(transcription: Transcription) -> None:
        number, shown = unwritten[transcription]
        unwritten[transcription] = number, (share := transcription.done_share)
        advance(share - shown)
        while (first := next(iter(unwritten), None)) and first.is_done:
            write(unwritten.pop(first)[0], first.transcript())

    with progress_bar("Transcribing", len(files)) as advance:
        drive_transcriptions(engine, each(), show)
    return not unread
