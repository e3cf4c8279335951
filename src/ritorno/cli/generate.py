"""ritorno generate."""

from typing import Annotated

from typer import Option

from ritorno.cli.engine_options import loads_model
from ritorno.cli.sampling_options import Images, MaxTokens, Temperature, TopK, TopP
from ritorno.core.config import EngineConfig


@loads_model()
def generate(
    config: EngineConfig,
    prompt: Annotated[str, Option(help="The text to continue.")],
    chat: Annotated[
        bool, Option("--chat", help="Answer the prompt as a user's message, as --image does.")
    ] = False,
    image: Images = None,
    max_tokens: MaxTokens = None,
    temperature: Temperature = None,
    top_p: TopP = None,
    top_k: TopK = None,
) -> None:
    """Continue a prompt, with no server."""
    from ritorno.cli.terminal import Terminal, image_parts

    images = image_parts(image or [])
    terminal = Terminal(
        config, max_tokens=max_tokens, temperature=temperature, top_p=top_p, top_k=top_k
    )
    if chat or images:
        terminal.answer([{"role": "user", "content": [*images, prompt]}])
    else:
        terminal.complete(prompt)
