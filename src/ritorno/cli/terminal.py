"""Streams a model's replies to standard output."""

from collections.abc import Sequence
from contextlib import closing

from ritorno.core.config import EngineConfig
from ritorno.engine.startup import load_engine, locate_checkpoint
from ritorno.frontend.drive import drive
from ritorno.frontend.text_model import TextModel


class Terminal:
    def __init__(self, config: EngineConfig, **sampling: float | None) -> None:
        folder = locate_checkpoint(config)
        self.text = TextModel(config, folder)
        self._params = self.text.params(**sampling)
        self._engine = load_engine(config, folder)
        self._builder = self.text.request_builder(self._engine)

    def print_reply(self, prompt: Sequence[int]) -> str:
        replies = self.text.replies(self._builder.build(prompt, self._params))
        with closing(drive(self._engine, replies)) as deltas:
            for delta in deltas:
                print(delta.text, end="", flush=True)
        print()
        return replies[0].whole().text
