"""The sampling flags of the commands that generate in the terminal."""

from pathlib import Path
from typing import Annotated

from typer import Option

_DEFAULT = "By default, the checkpoint's."

MaxTokens = Annotated[int | None, Option(help="Most tokens in a reply. By default, all that fit.")]
Temperature = Annotated[float | None, Option(help=f"0 is greedy. {_DEFAULT}")]
TopP = Annotated[float | None, Option(help=f"The share of probability to sample from. {_DEFAULT}")]
TopK = Annotated[int | None, Option(help=f"How many tokens to sample from. {_DEFAULT}")]
System = Annotated[str | None, Option(help="A system message.")]
Images = Annotated[
    list[Path] | None, Option("--image", help="A picture to ask about. May be repeated.")
]
