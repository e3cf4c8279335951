"""vLLM's `EngineArgs`: the keywords of `LLM`, which a program can add to its own parser."""

import argparse
from dataclasses import fields
from typing import Any

from ritorno.core.config import DEFAULT_MODEL, EngineFlags
from ritorno.core.fields import flag_name
from ritorno.core.flag_values import ALIASES, LIST_FLAGS
from ritorno.core.vllm_flags import FOREIGN_FLAGS, SHORT_FORMS

_OURS = {flag.name: flag.metadata for flag in fields(EngineFlags)}
_NAMES = [*_OURS, *ALIASES, *FOREIGN_FLAGS, "profiler_config"]
_SWITCHES = {
    *(name for name, facts in _OURS.items() if not facts["metavar"]),
    *(name for name, alias in ALIASES.items() if alias.kind is bool),
    *(name for name, option in FOREIGN_FLAGS.items() if option.is_switch),
}


class EngineArgs(argparse.Namespace):
    """They are checked when the model loads."""

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        group = parser.add_argument_group("flags that load a model")
        group.add_argument("--model", default=DEFAULT_MODEL)
        shorts = {f"--{name}": [f"-{short}"] for short, name in SHORT_FORMS.items()}
        for name in _NAMES:
            flag, help = (
                flag_name(name),
                _OURS[name]["help"] if name in _OURS else argparse.SUPPRESS,
            )
            options: dict[str, Any] = {"help": help}
            if name in _SWITCHES:
                options["action"] = argparse.BooleanOptionalAction
            elif name in LIST_FLAGS or (name in FOREIGN_FLAGS and FOREIGN_FLAGS[name].is_list):
                options["nargs"] = "+"
            group.add_argument(flag, *shorts.get(flag, ()), **options)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        """The program's own flags are left out."""
        return cls(**{key: value for key, value in vars(args).items() if key in ("model", *_NAMES)})
