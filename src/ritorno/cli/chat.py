"""ritorno chat."""

import contextlib
import sys
from collections.abc import Iterator

from ritorno.cli.engine_options import loads_model
from ritorno.cli.sampling_options import Images, MaxTokens, System, Temperature, TopK, TopP
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RequestError


@loads_model()
def chat(
    config: EngineConfig,
    system: System = None,
    image: Images = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
) -> None:
    """Chat in the terminal, with no server. /clear starts over; Ctrl-D leaves."""
    from ritorno.cli.terminal import Terminal, image_parts

    images = image_parts(image or [])
    terminal = Terminal(
        config, max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k
    )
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
