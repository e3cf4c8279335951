"""Gives a command the flags that load a model, made from the fields of EngineFlags."""

import inspect
import logging
from collections.abc import Callable
from dataclasses import fields
from typing import Annotated, Any

import typer

from ritorno.cli.arguments import FOREIGN_OPTION
from ritorno.core.config import DEFAULT_MODEL, EngineConfig, EngineFlags
from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name, json_object, refuse_unknown
from ritorno.core.flag_values import ALIASES, LIST_FLAGS

Command = Callable[..., None]

_LOG_LEVELS = ("debug", "info", "warning", "error", "critical")


def loads_model(
    log_level: str = "warning", default_model: str = DEFAULT_MODEL
) -> Callable[[Command], Command]:
    """The command's first parameter receives an EngineConfig. If the command takes `files`, they
    are its arguments, and only --model names the model."""

    def decorate(command: Command) -> Command:
        _, *own = inspect.signature(command).parameters.values()
        own = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in own]

        def run(**given: Any) -> None:
            arguments = {parameter.name: given.pop(parameter.name) for parameter in own}
            _configure_logging(given.pop("log_level") or log_level)
            names = {given.pop("model", None), given.pop("model_option")} - {None}
            if len(names) > 1:
                raise ConfigError("the model is given twice, as an argument and with --model")
            model = names.pop() if names else default_model
            given |= json_object(given.pop("foreign_flags") or {}, FOREIGN_OPTION)
            command(EngineConfig.from_flags(model, **given), **arguments)

        taken = {parameter.name for parameter in own}
        shared = _shared_parameters(log_level, default_model, "files" in taken)
        parameters = own + [one for one in shared if one.name not in taken]
        return standing_for(command, run, parameters)

    return decorate


def standing_for(command: Command, run: Command, parameters: list[inspect.Parameter]) -> Command:
    """Make `run` look to the parser like `command`, with these parameters as its flags."""
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _shared_parameters(log_level: str, model: str, takes_files: bool) -> list[inspect.Parameter]:
    model_help = f"A hub name, a folder or a GGUF file.  [default: {model}]"
    level_help = f"{', '.join(_LOG_LEVELS)}.  [default: {log_level}]"
    option = typer.Option("--model", help=model_help if takes_files else "The same as MODEL.")
    parameters = [] if takes_files else [_parameter("model", str, typer.Argument(help=model_help))]
    parameters.append(_parameter("model_option", str, option))
    for flag in fields(EngineFlags):
        help, metavar = flag.metadata["help"], flag.metadata["metavar"]
        if flag.default is not None:
            help += f"  [default: {str(flag.default).lower()}]"
        kind: Any = list[str] if flag.name in LIST_FLAGS else str if metavar else bool
        parameters.append(_parameter(flag.name, kind, typer.Option(help=help, metavar=metavar)))
    parameters.append(_parameter("log_level", str, typer.Option(help=level_help, metavar="LEVEL")))
    for name, alias in ALIASES.items():
        help = f"Sets {f'{alias.key} of ' * bool(alias.key)}{flag_name(alias.flag)}."
        kind = list[str] if name in LIST_FLAGS else bool if alias.kind is bool else str
        parameters.append(_parameter(name, kind, typer.Option(help=help, metavar="VALUE")))
    parameters.append(_parameter("foreign_flags", str, typer.Option(hidden=True)))
    return parameters


def _parameter(name: str, kind: Any, info: Any) -> inspect.Parameter:
    annotation: Any = Annotated[kind | None, info]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _configure_logging(level: str) -> None:
    refuse_unknown([level.lower()], _LOG_LEVELS, "--log-level")
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s", datefmt="%H:%M:%S")
    logging.getLogger("ritorno").setLevel(level.upper())
