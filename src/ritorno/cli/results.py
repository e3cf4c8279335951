"""The --output-json flag of the benchmarks."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from ritorno.core.errors import ConfigError


def _check_folder(path: Path | None) -> Path | None:
    if path and not path.parent.is_dir():
        raise BadParameter(f"the folder {path.parent} does not exist")
    return path


OutputJson = Annotated[
    Path | None, Option(dir_okay=False, callback=_check_folder, help="Save the figures here too.")
]


def save_figures(path: Path | None, figures: Mapping[str, object]) -> None:
    if path:
        try:
            path.write_text(json.dumps(figures, indent=2) + "\n")
        except OSError as problem:
            raise ConfigError(f"cannot write {path}: {problem.strerror}") from None


def print_acceptance(figures: Mapping[str, float]) -> None:
    if drafted := figures.get("draft_tokens"):
        accepted = figures["accepted_tokens"]
        print(f"Acceptance: {accepted:,} of {drafted:,} draft tokens ({accepted / drafted:.1%})")
