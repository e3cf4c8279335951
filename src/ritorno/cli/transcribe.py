"""ritorno transcribe."""

import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from ritorno.cli.engine_options import loads_model
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.text.speech.transcript import Format, Transcript

_DEFAULT_MODEL = "openai/whisper-small"
_SUFFIXES = {"text": "txt", "verbose_json": "json"}


@loads_model(default_model=_DEFAULT_MODEL)
def transcribe(
    config: EngineConfig,
    files: Annotated[list[Path], Argument(help="Audio or video files.")],
    language: Annotated[
        str | None, Option(help="The speech's, such as de. By default it is detected.")
    ] = None,
    translate: Annotated[bool, Option("--translate", help="Write it in English.")] = False,
    prompt: Annotated[str, Option(help="Earlier text, whose names and style to follow.")] = "",
    response_format: Annotated[Format, Option(help="What to write.")] = "text",
    word_timestamps: Annotated[
        bool, Option("--word-timestamps", help="Add each word's times to verbose_json.")
    ] = False,
    temperature: Annotated[float, Option(help="The first that a clip is tried at.")] = 0,
    output_dir: Annotated[
        Path | None, Option(help="Write a file for each there, and not to standard output.")
    ] = None,
) -> None:
    """Turn speech into text or subtitles, with no server."""
    if word_timestamps and response_format != "verbose_json":
        raise ConfigError("--word-timestamps needs --response-format verbose_json")
    if files[1:] and response_format in ("srt", "vtt") and not output_dir:
        raise ConfigError("the subtitles of several files need --output-dir")
    targets = _targets(files, output_dir, _SUFFIXES.get(response_format, response_format))
    from ritorno.api.speech_model import SpeechOptions
    from ritorno.cli.transcribing import transcribe_files

    options = SpeechOptions(
        "translate" if translate else "transcribe",
        language,
        prompt,
        word_timestamps,
        {"temperature": temperature},
    )

    def write(number: int, transcript: Transcript) -> None:
        if response_format in ("json", "verbose_json"):
            whole = transcript.verbose(options.task, word_timestamps)
            whole = {"text": whole["text"]} if response_format == "json" else whole
            named = {"file": str(files[number]), **whole}
            text = json.dumps(named, ensure_ascii=False) + "\n"
        else:
            is_named = files[1:] and not targets
            text = f"{files[number]}: " * bool(is_named) + transcript.as_file(response_format)
        if targets:
            _write_new(targets[number], text)
        else:
            print(text, end="", flush=True)

    if not transcribe_files(config, files, options, write):
        raise Exit(1)


def _write_new(target: Path, text: str) -> None:
    try:
        with target.open("x", encoding="utf-8", errors="backslashreplace") as file:
            file.write(text)
    except OSError as problem:
        raise ConfigError(f"cannot write {target}: {problem.strerror}") from None


def _targets(files: list[Path], folder: Path | None, suffix: str) -> list[Path]:
    """Whatever can be refused before the model loads is."""
    for file in files:
        if not file.is_file():
            raise ConfigError(f"{file} is not a file; a model is named with --model")
    if not folder:
        return []
    targets: dict[Path, Path] = {}
    for file in files:
        if (target := folder / f"{file.stem}.{suffix}").exists():
            raise ConfigError(f"{target} exists, and may have been edited; move it away first")
        if target in targets:
            raise ConfigError(f"{targets[target]} and {file} would both be written to {target}")
        targets[target] = file
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as problem:
        raise ConfigError(f"cannot make {folder}: {problem.strerror}") from None
    return [*targets]
