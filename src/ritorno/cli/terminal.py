"""Streams a model's replies to standard output."""

from collections.abc import Sequence
from pathlib import Path

from ritorno.api.checkpoints import checked_checkpoint
from ritorno.api.drive import drive
from ritorno.api.requests import Prompt
from ritorno.api.text_model import TextModel
from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.engine.startup import load_engine
from ritorno.text.chat.conversation import Conversation, Message
from ritorno.text.replies.reply import new_replies


def image_parts(paths: Sequence[Path]) -> list[object]:
    try:
        return [{"type": "image", "image": path.read_bytes()} for path in paths]
    except OSError as problem:
        raise ConfigError(f"cannot read {problem.filename}: {problem.strerror}") from None


class Terminal:
    def __init__(self, config: EngineConfig, **sampling: float | None) -> None:
        checkpoint = checked_checkpoint(config)
        self._text = TextModel(config, checkpoint)
        self._params = self._text.params(**sampling)
        self._engine = load_engine(config, checkpoint)
        self._builder = self._text.request_builder(self._engine)

    def answer(self, messages: Sequence[Message]) -> str:
        most = self._builder.max_model_len
        return self._print_reply(self._text.chat.prompt(Conversation(messages), most))

    def complete(self, text: str) -> str:
        return self._print_reply(self._text.prompts.of_text(text, self._builder.max_model_len))

    def _print_reply(self, prompt: Prompt) -> str:
        replies = new_replies(
            self._builder.build(prompt, self._params), self._text.tokenizer, prompt.opens_message
        )
        drive(self._engine, replies, lambda delta: print(delta.text, end="", flush=True))
        print()
        if replies[0].failure:
            raise replies[0].failure.as_error()
        return replies[0].whole().text
