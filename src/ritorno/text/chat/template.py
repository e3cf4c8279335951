"""Renders messages with a checkpoint's Jinja template, in a sandbox."""

import copy
import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.nodes
import jinja2.parser
import jinja2.sandbox

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.errors import CheckpointError, ConfigError, RequestError
from ritorno.core.fields import read_text
from ritorno.core.request_limits import MAX_BODY_TEXT_BYTES
from ritorno.text.chat.conversation import Message
from ritorno.text.chat.own_templates import OWN_TEMPLATES


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks text for training. Here it is just its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _joined(pieces: Iterable[str], max_characters: int) -> str:
    """Stops as soon as the text is too long, since a template can make much of a small request."""
    kept, characters = [], 0
    for piece in pieces:
        if (characters := characters + len(piece)) > max_characters:
            raise RequestError(
                f"the messages make a prompt of over {max_characters:,} characters, the limit",
                "messages",
                code="context_length_exceeded",
            )
        kept.append(piece)
    return "".join(kept)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return _joined(encoder.iterencode(value), MAX_BODY_TEXT_BYTES)


@functools.lru_cache(maxsize=4)
def _compile(source: str) -> jinja2.Template:
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals["raise_exception"] = _raise_exception
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as problem:
        raise CheckpointError(
            f"the chat template is invalid at line {problem.lineno}: {problem.message}"
        ) from None


class ChatTemplate:
    def __init__(self, checkpoint: Checkpoint, override: str | None = None) -> None:
        self.special_tokens = checkpoint.special_tokens
        self.settings = checkpoint.tokenizer_settings.values
        model_type = checkpoint.settings_in("config.json").get("model_type", str, "")
        own = checkpoint.chat_templates.get("default") or OWN_TEMPLATES.get(model_type, "")
        self.source = given_template(override) if override else own
        self._template = _compile(self.source) if self.source else None

    def with_source(self, source: str) -> "ChatTemplate":
        other = copy.copy(self)
        other.source, other._template = source, _compile(source)
        return other

    def render(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        max_characters: int = MAX_BODY_TEXT_BYTES,
    ) -> str:
        if self._template is None:
            raise RequestError(
                "the model has no chat template; pass one with --chat-template", "messages"
            )
        context = {"add_generation_prompt": True, "tools": None, **self.special_tokens, **variables}
        try:
            return _joined(
                self._template.generate(context | {"messages": messages}), max_characters
            )
        except RequestError:
            raise
        except Exception as problem:  # A template is a program, and can fail in any way.
            raise RequestError(f"the chat template failed: {problem}", "messages") from None


def given_template(text: str) -> str:
    """The source that `--chat-template` gives or names, once it is known to compile."""
    if os.path.isfile(text):
        text = read_text(Path(text), ConfigError)
    elif "{" not in text:
        raise ConfigError(f"--chat-template {text!r} is neither a file nor a template")
    _compile(text)
    return text
