"""What `get_tokenizer` returns: the commonest methods of a tokenizer from transformers."""

from collections.abc import Sequence
from typing import Any

from ritorno.frontend.chat_template import ChatTemplate
from ritorno.frontend.conversation import Message
from ritorno.frontend.tokenizer import Tokenizer


class TokenizerView:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.chat_template = template.source
        self.eos_token = template.special_tokens.get("eos_token")
        self.eos_token_id = tokenizer.token_id(self.eos_token or "")

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_tokens if skip_special_tokens else ()
        return self._tokenizer.decode([token for token in token_ids if token not in hidden])

    def convert_tokens_to_ids(self, token: str) -> int | None:
        return self._tokenizer.token_id(token)

    def apply_chat_template(
        self,
        conversation: Sequence[Message],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        **variables: Any,
    ) -> str | list[int]:
        variables["add_generation_prompt"] = add_generation_prompt
        text = self._template.render(conversation, variables)
        return self.encode(text, add_special_tokens=False) if tokenize else text
