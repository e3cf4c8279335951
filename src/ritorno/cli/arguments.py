"""Rewrites a command line as vLLM takes it into one that the parser takes.

vLLM has short forms, abbreviations, underscores, lists after one flag, dotted keys of JSON and
--config files. Its flags that Ritorno does not honour travel in one hidden option, since declaring
hundreds of them would delay every start.
"""

import json
import logging
import os
import re
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name, json_object, near_miss
from ritorno.core.flag_values import LIST_FLAGS
from ritorno.core.vllm_flags import FOREIGN_FLAGS, LLAMA_CPP_FLAGS, SHORT_FORMS, UNBUILT_BENCH_FLAGS

logger = logging.getLogger(__name__)

FOREIGN_OPTION, MODELS_OPTION = "--foreign-flags", "--models-of-config"

_FLAG = re.compile(r"(--?[a-zA-Z][\w-]*)((?:\.[\w+-]+)*)(?:=(.*))?", re.DOTALL)
_JSON_ENDINGS = ("-config", "-kwargs", "--hf-overrides", "--limit-mm-per-prompt")
_NOT_JSON = ("--config", "--generation-config", "--random-mm-bucket-config")
# They take every word up to the next flag. All but the first leave a last word that is the model.
_LISTS = ("--served-model-name", "--api-key", *map(flag_name, LIST_FLAGS))
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class _Flag:
    name: str
    is_switch: bool = False
    is_list: bool = False
    is_repeated: bool = False
    is_foreign: bool = False
    negation: str | None = None

    @property
    def is_json(self) -> bool:
        is_named_so = self.name.endswith(_JSON_ENDINGS) and self.name not in _NOT_JSON
        # One key of --attention-config is honoured.
        return is_named_so and (not self.is_foreign or self.name == "--attention-config")


@dataclass
class _Line:
    """Flags and their values, from one source."""

    known: Mapping[str, _Flag]
    values: dict[_Flag, Any] = field(default_factory=dict)
    words: list[str] = field(default_factory=list)
    may_end_in_model: bool = False
    """Whether the last of several API keys looks like a hub name."""

    def find(self, given: str) -> str:
        name = given.replace("_", "-")
        if name not in self.known:
            name = LLAMA_CPP_FLAGS.get(name, name)
        if name not in self.known and name[1] != "-":
            name = f"--{SHORT_FORMS.get(name[1:], name[1:])}"
        if name in self.known:
            return name
        longer = [one for one in self.known if one.startswith(name)]
        longer = [one for one in longer if not self.known[one].is_foreign] or longer
        if len(longer) == 1:
            return longer[0]
        if longer:
            raise ConfigError(f"ambiguous flag {given}; did you mean {' or '.join(longer[:5])}?")
        if (nearest := near_miss(name, self.known)) and not self.known[nearest].is_foreign:
            raise ConfigError(f"unknown flag {given[:100]}; did you mean {nearest}?")
        if next(reversed(self.values), _Flag("")).name == "--api-key":
            raise ConfigError(
                "the word after --api-key's keys is no flag; a key cannot start with -"
            )
        raise ConfigError(f"unknown flag {given[:100]}; --help lists the flags")

    def set(self, name: str, value: Any, keys: Sequence[str] = ()) -> None:
        flag = self.known[name]
        if keys and not flag.is_json and not flag.is_foreign:
            raise ConfigError(f"{name} takes no dotted keys")
        if flag.is_switch:
            if (truth := _TRUTHS.get(str(value).lower())) is None:
                raise ConfigError(f"{name} is a switch, so it can only be true or false")
            self.values[flag] = truth != (name == flag.negation)
        elif flag.is_json and keys:
            _assign(self.values.setdefault(flag, {}), keys, value, name)
        elif flag.is_json:
            self.values.setdefault(flag, {}).update(json_object(value, name))
        elif flag.is_list or flag.is_repeated:
            self.values.setdefault(flag, []).extend(value if isinstance(value, list) else [value])
        else:
            self.values[flag] = value

    def read_arguments(self, arguments: Sequence[str]) -> None:
        rest = deque(arguments)
        has_model = any(one.partition("=")[0] in ("--model", "-m") for one in arguments)
        while rest:
            if (word := rest.popleft()) == "--":
                self.words += rest
                return
            # A value may follow a one-letter flag with no space, as in -O3 and -oFILE.
            if not (match := _FLAG.fullmatch(re.sub(r"^-([Oio])(?=[^=])", r"-\1=", word))):
                self.words.append(word)
                continue
            flag, value = self.known[name := self.find(match[1])], match[3]
            if name in UNBUILT_BENCH_FLAGS:
                raise ConfigError(f"{name} is not supported: {UNBUILT_BENCH_FLAGS[name]}")
            if flag.is_switch:
                value = "true" if value is None or name == "--help" else value
            elif value is None and name == "--hf-token" and not (rest and rest[0][:1] != "-"):
                value = "True"
            elif value is None and not rest:
                raise ConfigError(f"{name} needs a value")
            elif value is None:
                value = rest.popleft()
            if flag.is_list:
                value = [value]
                while rest and not rest[0].startswith("-"):
                    value.append(rest.popleft())
                wants_model = not (has_model or self.words or name == _LISTS[0])
                if wants_model and value[1:] and _may_name_a_model(value[-1]):
                    if name != "--api-key" or _is_checkpoint(value[-1]):
                        self.words.append(value.pop())
                    else:  # A key must never reach the log or the hub, nor a model's name be a key.
                        self.may_end_in_model = True
            self.set(name, value, match[2].replace("-", "_").split(".")[1:])

    def read_settings(self, settings: Mapping[str, Any]) -> None:
        for key, value in settings.items():
            name, *keys = key.split(".")
            self.set(self.find(f"--{name}"), value, [one.replace("-", "_") for one in keys])


def normalize(arguments: Sequence[str], command: Any) -> list[str]:
    """`command` is the parser's root."""
    root, path = command, list[str]()
    while subcommands := getattr(command, "commands", None):
        if not arguments or arguments[0] not in subcommands:
            return [*path, *arguments]
        path.append(arguments[0])
        command, arguments = subcommands[arguments[0]], arguments[1:]
    known = _flags_of(command)
    line = _Line(known)
    line.read_arguments(arguments)
    if known["--help"] in line.values:
        return [*path, "--help"]
    if file := line.values.pop(_Flag("--config"), None):
        has_models = any(MODELS_OPTION in one.opts for one in command.params)
        others = {name[2:] for name in _flags_of(root.commands["serve"]).keys() - known.keys()}
        _add_config_file(line, Path(file), has_models, others)
    has_model = line.words or {"--model", MODELS_OPTION} & {one.name for one in line.values}
    if line.may_end_in_model and not has_model:
        raise ConfigError(
            "the last word after --api-key may be a key or the model; put the model before the "
            "flags, or give it with --model"
        )
    takes_files = any(one.name == "files" for one in command.params)
    if line.words[1:] and not takes_files:  # The parser would quote them, and one may be a secret.
        raise ConfigError(f"{len(line.words)} arguments follow no flag; only one, the model, may")
    return [*path, *_written(line.values), "--", *line.words]


def _flags_of(command: Any) -> dict[str, _Flag]:
    options = [one for one in command.params if one.opts[0].startswith("-")]
    flags: dict[str, _Flag] = dict.fromkeys(("--help", "-h"), _Flag("--help", is_switch=True))
    if any(FOREIGN_OPTION in one.opts for one in options):
        flags["--config"] = _Flag("--config")
        for key, option in FOREIGN_FLAGS.items():
            name = flag_name(key)
            negation = f"--no-{name[2:]}" if option.is_switch else None
            flag = _Flag(name, option.is_switch, option.is_list, False, True, negation)
            flags |= dict.fromkeys(filter(None, (name, negation)), flag)
    elif command.name == "serve":  # Only `bench serve` has that name and loads no model.
        flags |= {name: _Flag(name, is_foreign=True) for name in UNBUILT_BENCH_FLAGS}
    for option in options:
        name, negation = option.opts[0], next(iter(option.secondary_opts), None)
        if name not in (FOREIGN_OPTION, MODELS_OPTION):
            is_list = name in _LISTS and option.multiple
            flag = _Flag(name, option.is_flag, is_list, option.multiple, False, negation)
            flags |= dict.fromkeys([*option.opts, *option.secondary_opts], flag)
    return flags


def _add_config_file(line: _Line, path: Path, takes_models: bool, others: Collection[str]) -> None:
    """The command line wins over the file, and a flag's JSON is merged key by key. `others` are the
    flags that only serve has, whose file any command may be given."""
    from ritorno.cli.config_file import read_config_file

    def read(settings: Mapping[str, Any]) -> dict[_Flag, Any]:
        try:
            (own := _Line(line.known)).read_settings(settings)
        except ConfigError as problem:
            raise ConfigError(f"in {path}: {problem}") from None
        if _Flag("--config") in own.values:
            raise ConfigError(f"{path} cannot name another --config file")
        return own.values

    settings = read_config_file(path)
    for name in settings.keys() & others:
        logger.warning("%s in %s has no effect: it is for serve", name, path)
        del settings[name]
    if models := settings.pop("models", None):
        if not takes_models:
            raise ConfigError(f"{path} has models, and only serve and run-batch take several")
        line.values[_Flag(MODELS_OPTION)] = [_by_keyword(read(one)) for one in models]
    for flag, value in read(settings).items():
        if flag.is_json:
            line.values[flag] = value | line.values.get(flag, {})
        elif flag.name != "--model" or not line.words:
            line.values.setdefault(flag, value)


def _by_keyword(values: Mapping[_Flag, Any]) -> dict[str, Any]:
    return {flag.name[2:].replace("-", "_"): value for flag, value in values.items()}


def _written(values: Mapping[_Flag, Any]) -> list[str]:
    def text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, default=str)

    words: list[str] = []
    for flag, value in values.items():
        if flag.is_switch and not flag.is_foreign:
            words += filter(None, [flag.name if value else flag.negation])
        elif not flag.is_foreign:
            words += (
                f"{flag.name}={text(one)}" for one in (value if flag.is_repeated else [value])
            )
    if foreign := {flag: value for flag, value in values.items() if flag.is_foreign}:
        words.append(f"{FOREIGN_OPTION}={text(_by_keyword(foreign))}")
    return words


def _may_name_a_model(word: str) -> bool:
    return os.path.exists(word) or ("/" in word and "=" not in word)


def _is_checkpoint(word: str) -> bool:
    return os.path.isfile(word if word.endswith(".gguf") else os.path.join(word, "config.json"))


def _assign(target: dict[str, Any], keys: Sequence[str], value: Any, flag: str) -> None:
    for key in keys[:-1]:
        target = target.setdefault(key, {})
        if not isinstance(target, dict):
            raise ConfigError(f"{key} of {flag} is given both as a value and as an object")
    try:
        target[keys[-1]] = json.loads(value.lower() if value in ("True", "False") else value)
    except (TypeError, ValueError, RecursionError):
        target[keys[-1]] = value
