"""Tokens to text: split characters, stop strings and chat templates."""

import json

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from ritorno import SamplingParams
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.core.errors import RequestError
from ritorno.core.messages import EngineRequest, TokenEvent
from ritorno.text.chat.messages import plain_content
from ritorno.text.chat.template import ChatTemplate
from ritorno.text.replies.reply import Reply
from ritorno.text.replies.stop_strings import StopStrings
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support.shapes import VOCAB_SIZE


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(FolderCheckpoint(tiny))


def stream(tokenizer, tokens, **fields):
    params = SamplingParams(**fields)
    request = EngineRequest(0, [1], params, len(tokens), frozenset(), 0)
    reply, pieces = Reply(request, tokenizer, StopStrings(params.stop_strings)), []
    for count, token in enumerate(tokens, 1):
        reason = "length" if count == len(tokens) else None
        pieces.append(reply.add(TokenEvent(0, token, None, reason, 0)).text)
        if reply.finish_reason:
            break
    assert "".join(pieces) == reply.whole().text
    return pieces, reply.whole()


def test_a_character_split_across_tokens_is_sent_whole(tokenizer):
    pieces, _ = stream(tokenizer, tokenizer.encode("🦊狐"))
    assert pieces == ["", "", "", "🦊", "", "", "狐"]


@given(st.lists(st.integers(0, VOCAB_SIZE - 1), min_size=1, max_size=30))
def test_streamed_text_is_what_the_tokenizer_decodes(tokenizer, tokens):
    assert stream(tokenizer, tokens, skip_special_tokens=False)[1].text == tokenizer.decode(tokens)


def test_sentencepiece_tokens_keep_their_spaces_and_bytes(tmp_path):
    pieces = ["a", "▁", "▁a", "<0xE7>", "<0x8B>", "<0x90>", "é"]
    vocabulary = {piece: number for number, piece in enumerate(pieces)}
    built = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [("▁", "a")], byte_fallback=True)
    )
    decoders = tokenizers.decoders
    built.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(FolderCheckpoint(tmp_path))
    assert stream(tokenizer, [2, 1, 3, 4, 5, 6])[0] == [" a", " ", "", "", "狐", "é"]
    assert tokenizer.token_text(3) == "bytes:\\xe7"


letters = "the 狐"


@settings(max_examples=300)
@given(st.text(letters, min_size=1), st.lists(st.text(letters, min_size=1, max_size=4), max_size=3))
def test_a_reply_ends_at_the_first_stop_however_it_is_tokenized(tokenizer, text, stops):
    found = [(text.find(stop) + len(stop), text.find(stop), stop) for stop in stops if stop in text]
    _, start, stop = min(found, default=(0, len(text), None))
    one_by_one = [token for letter in text for token in tokenizer.encode(letter)]
    for tokens in (tokenizer.encode(text), one_by_one):
        _, whole = stream(tokenizer, tokens, stop=stops)
        assert (whole.text, whole.stop_reason) == (text[:start], stop)
        assert whole.finish_reason == ("stop" if stop else "length")


def test_text_is_held_only_while_it_may_become_a_stop(tokenizer):
    tokens = [tokenizer.encode(letter)[0] for letter in "xabxabcx"]
    assert stream(tokenizer, tokens, stop="abc")[0] == ["x", "", "", "abx", "", "", ""]
    assert (
        stream(tokenizer, tokens, stop="abc", include_stop_str_in_output=True)[1].text == "xabxabc"
    )
    assert stream(tokenizer, tokens, stop="ab", min_tokens=3)[1].text == "xabx"


def render(folder, source=None, content="<b>é", **variables):
    messages = [{"role": "user", "content": plain_content({"content": content})}]
    return ChatTemplate(FolderCheckpoint(folder), source).render(messages, variables)


def test_templates_have_what_transformers_gives_them(tiny):
    source = (
        "{% for message in messages %}\n  {% generation %}{{ message | tojson }}{% endgeneration %}"
        "{% break %}{% endfor %}{{ eos_token }}{{ strftime_now('%%') }}{{ mood }}"
    )
    assert render(tiny, source, mood="!") == '{"role": "user", "content": "<b>é"}</s>%!'


def test_a_message_is_text_and_never_a_template(tiny):
    parts = [{"type": "text", "text": "{{ 1 + 1 }}"}, {"type": "text", "text": "b"}]
    assert render(tiny, content=parts) == "<s>user: {{ 1 + 1 }}\nb</s><s>assistant:"


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_or_leaves_the_sandbox_fails_the_request(tiny, source, message):
    with pytest.raises(RequestError, match=message):
        render(tiny, source)


def test_a_template_is_found_in_each_of_its_homes(tmp_path):
    with pytest.raises(RequestError, match="--chat-template"):
        render(tmp_path)
    named = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "first"}]
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    assert render(tmp_path) == "first"
    (tmp_path / "chat_template.json").write_text('{"chat_template": "second"}')
    assert render(tmp_path) == "second"
    (tmp_path / "chat_template.jinja").write_text("third")
    assert render(tmp_path) == "third"
    (tmp_path / "mine").write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert render(tmp_path, str(tmp_path / "mine")) == "a\nb"
