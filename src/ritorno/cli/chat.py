"""ritorno chat."""

import contextlib
import sys
from collections.abc import Iterator
from typing import Annotated

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.cli.remote import ApiKey
from ritorno.cli.sampling_options import Images, MaxTokens, System, Temperature, TopK, TopP
from ritorno.core.config import DEFAULT_MODEL, EngineConfig
from ritorno.core.errors import ConfigError, RequestError
from ritorno.core.fields import flag_name


@loads_model()
def chat(
    config: EngineConfig,
    system: System = None,
    image: Images = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
    url: Annotated[str | None, Option(help="A running server to chat with.")] = None,
    api_key: ApiKey = None,
) -> None:
    """Chat in the terminal, alone or with a server. /clear starts over; Ctrl-D leaves."""
    from ritorno.cli.remote_chat import RemoteTerminal
    from ritorno.cli.terminal import Terminal, image_parts

    images = image_parts(image or [])
    sampling = {
        "max_tokens": max_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "top_k": top_k,
    }
    terminal: Terminal | RemoteTerminal
    if url:
        for flag in (flag for flag, value in config.given_flags.items() if value is not None):
            raise ConfigError(f"{flag_name(flag)} is for loading a model; give it to the server")
        model = None if config.model == DEFAULT_MODEL else config.model
        terminal = RemoteTerminal(url, model, api_key, **sampling)
    else:
        terminal = Terminal(config, **sampling)
    opening: list[dict[str, object]] = [{"role": "system", "content": system}] if system else []
    messages = opening
    for line in _lines():
        if line == "/clear":
            messages = opening
            continue
        content = [*images, line] if messages is opening else line
        asked: list[dict[str, object]] = [*messages, {"role": "user", "content": content}]
        try:
            reply = terminal.answer(asked)
        except KeyboardInterrupt:
            print()
        except RequestError as problem:
            if not sys.stdin.isatty():
                raise
            print(f"error: {problem} (/clear starts over)", file=sys.stderr)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


def _lines() -> Iterator[str]:
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  Gives input() editing and history.
    with contextlib.suppress(EOFError):
        while True:
            if line := input("> " if interactive else "").strip("\ufeff \t\r"):
                yield line
