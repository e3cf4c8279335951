"""What `get_tokenizer` returns: the commonest methods of a tokenizer from transformers."""

from collections.abc import Sequence
from typing import Any

from ritorno.text.chat.conversation import Message
from ritorno.text.chat.template import ChatTemplate
from ritorno.text.tokenizer.tokenizer import Tokenizer


class TokenizerView:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate) -> None:
        self._tokenizer, self._template = tokenizer, template
        self.chat_template = template.source
        self.bos_token, self.bos_token_id = self._special("bos_token")
        self.eos_token, self.eos_token_id = self._special("eos_token")
        self.pad_token, self.pad_token_id = self._special("pad_token")
        self.unk_token, self.unk_token_id = self._special("unk_token")
        self.all_special_ids = sorted(tokenizer.special_tokens)

    def __call__(self, text: str | Sequence[str], add_special_tokens: bool = True) -> "Encoded":
        """Tokenize one text or several, with no padding."""
        texts = [text] if isinstance(text, str) else text
        ids = [self.encode(one, add_special_tokens) for one in texts]
        masks = [[1] * len(one) for one in ids]
        if isinstance(text, str):
            return Encoded(input_ids=ids[0], attention_mask=masks[0])
        return Encoded(input_ids=ids, attention_mask=masks)

    def __len__(self) -> int:
        return self._tokenizer.size

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenizer.encode(text, add_special_tokens=add_special_tokens)

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        hidden = self._tokenizer.special_tokens if skip_special_tokens else ()
        return self._tokenizer.decode([token for token in token_ids if token not in hidden])

    def batch_decode(
        self, sequences: Sequence[Sequence[int]], skip_special_tokens: bool = False
    ) -> list[str]:
        return [self.decode(token_ids, skip_special_tokens) for token_ids in sequences]

    def convert_tokens_to_ids(self, tokens: str | Sequence[str]) -> int | list[int | None] | None:
        find = self._tokenizer.token_id
        return find(tokens) if isinstance(tokens, str) else [*map(find, tokens)]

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

    def _special(self, name: str) -> tuple[str | None, int | None]:
        token = self._template.special_tokens.get(name)
        return token, self._tokenizer.token_id(token or "")


class Encoded(dict[str, list[Any]]):
    """A tokenizer's results, whose keys are attributes too."""

    def __getattr__(self, name: str) -> list[Any]:
        if name not in self:
            raise AttributeError(name)
        return self[name]
