"""Reads the flags in a --config file, which is YAML with a flag's name for each key."""

from pathlib import Path
from typing import Any

import yaml

from ritorno.core.errors import ConfigError
from ritorno.core.fields import read_text

_NULL, _MERGE = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"


def read_config_file(path: Path) -> dict[str, Any]:
    """A plain value stays the text that was written, since YAML would make 3.1 of the name 3.10 and
    83 of the key 0123. Only a mapping, which is a flag's JSON, has typed values."""
    text = read_text(path, ConfigError)
    try:
        loader = yaml.SafeLoader(text)
        root = loader.get_single_node()
        if root is None:
            raise ConfigError(f"{path} has no flags")
        return _flags_of(loader, root, path)
    except ConfigError:
        raise
    except yaml.MarkedYAMLError as problem:  # Its own message quotes the line, which may be secret.
        line = problem.problem_mark.line + 1 if problem.problem_mark else 1
        raise ConfigError(f"{path}, line {line}: not valid YAML: {problem.problem}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as problem:
        raise ConfigError(f"{path} is not valid YAML: {problem}") from None


def _flags_of(loader: yaml.SafeLoader, node: yaml.Node, path: Path) -> dict[str, Any]:
    def refuse(at: yaml.Node, problem: str) -> ConfigError:
        return ConfigError(f"{path}, line {at.start_mark.line + 1}: {problem}")

    def name_of(key: yaml.Node) -> str:
        return str(key.value).removeprefix("--").replace("_", "-")

    def value_of(one: yaml.Node) -> Any:
        if isinstance(one, yaml.SequenceNode):
            return [*map(value_of, one.value)]
        return one.value if isinstance(one, yaml.ScalarNode) else loader.construct_object(one, True)

    if not isinstance(node, yaml.MappingNode):
        raise refuse(node, "expected flags, each written as `name: value`")
    seen: set[str] = set()
    for key in (key for key, _ in node.value if key.tag != _MERGE):
        if name_of(key) in seen:
            raise refuse(key, f"{name_of(key)} is given twice")
        seen.add(name_of(key))
    loader.flatten_mapping(node)
    flags: dict[str, Any] = {}
    for key, value in node.value:
        if name_of(key) != "models":
            flags[name_of(key)] = None if value.tag == _NULL else value_of(value)
        elif isinstance(value, yaml.SequenceNode) and value.value:
            flags["models"] = [_flags_of(loader, one, path) for one in value.value]
        else:
            raise refuse(value, "models must be a list, with the flags of each model")
    return {name: value for name, value in flags.items() if value is not None}
