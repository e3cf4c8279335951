"""Reasoning and tool calls in every dialect, found in text however it is cut into pieces."""

import json
import random
import re

import jsonschema
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer

from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.core.errors import ConfigError
from ritorno.text.chat.conversation import Tool
from ritorno.text.dialects.calls import CallReader
from ritorno.text.dialects.catalog import CALL_DIALECTS, choose_dialect
from ritorno.text.dialects.description import Dialect
from ritorno.text.dialects.reasoning import ReasoningReader, Start
from ritorno.text.dialects.reply_grammar import reply_grammar
from ritorno.text.dialects.writing import written_calls
from ritorno.text.replies.events import Arguments, CallBegun, message_of
from ritorno.text.replies.reader import ReplyReader
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support.sweeps import sweep

SCHEMA = {
    "type": "object",
    "properties": {
        "zip": {"type": "string", "maxLength": 5},
        "n": {"type": "integer", "minimum": 1, "maximum": 9},
        "note": {"anyOf": [{"type": "string", "pattern": "^[0-9/]{2}$"}, {"type": "null"}]},
        "on": {"type": "boolean"},
        "unit": {"enum": ["c", "cm", 3]},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "maxItems": 2},
    },
    "required": ["zip", "on"],
    "$defs": {"spot": {"properties": {"x": {"enum": [None, True, "é"]}}, "type": "object"}},
}
SCHEMAS = {"f": SCHEMA, "f_all": {}}
CALL = '{"name": "f", "arguments": {"n": 1}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
F = ("f", {"n": 1})
TYPED = ("f", {"n": 3, "on": False, "zip": "123"})
AS_JSON = '{"zip": "123", "n": 3, "on": false}'
DEEPSEEK = "<|tool_calls_begin|><|tool_call_begin|>{}<|tool_call_end|><|tool_calls_end|>"


def deepseek(inside):
    text = DEEPSEEK.format(inside)
    return text.replace("|", "\uff5c").replace("_", "\u2581")


def reader_of(dialect, start=Start.BEFORE_REASONING):
    reasoning = dialect.reasoning and ReasoningReader(dialect.reasoning, start, dialect.calls)
    return ReplyReader(dialect.calls, reasoning, CallReader(dialect.calls, SCHEMAS))


def events_of(reader, piece, is_last=False):
    return reader.feed(piece, is_last, lambda text, _: (text, False))


def read(dialect, pieces, start=Start.BEFORE_REASONING):
    reader = reader_of(dialect, start)
    events = [event for piece in pieces for event in events_of(reader, piece)]
    message = message_of(events + events_of(reader, "", True))
    return message.reasoning, message.content, [(c.name, c.arguments) for c in message.calls]


def parts(names, text):
    dialect = choose_dialect("", *[*names.split(), "qwen3"][:2])
    reasoning, content, calls = whole = read(dialect, [text])
    assert read(dialect, text) == whole
    return reasoning, content, [(name, json.loads(arguments)) for name, arguments in calls]


@pytest.mark.parametrize(
    ("names", "text"),
    [
        ("hermes", f'<tool_call>\n{{"name": "f", "arguments": {AS_JSON}}}\n</tool_call>'),
        ("hermes", f'<tool_call>[{{"arguments": {AS_JSON}, "name": "f"}}]</tool_call>'),
        ("hermes", f'<tool_call>{{"name": "f", "arguments": {json.dumps(AS_JSON)}}}</tool_call>'),
        (
            "qwen3_coder",
            "<tool_call>\n<function=f>\n<parameter=zip>\n123\n</parameter>\n<parameter=n>\n3\n"
            "</parameter>\n<parameter=on>\nFalse\n</parameter>\n</function>\n</tool_call>",
        ),
        ("llama3_json", f'<|python_tag|>{{"name": "f", "parameters": {AS_JSON}}}'),
        ("mistral", f"[TOOL_CALLS]f[ARGS]{AS_JSON}"),
        ("gemma4", '<|tool_call>call:f{n:3,on:false,zip:<|"|>123<|"|>}<tool_call|>'),
        ("openai", f"<|channel|>commentary to=functions.f <|constrain|>json<|message|>{AS_JSON}"),
        ("openai", f" to=functions.f<|channel|>commentary json<|message|>{AS_JSON}<|call|>"),
        (
            "glm47",
            "<tool_call>f<arg_key>zip</arg_key><arg_value>123</arg_value><arg_key>n</arg_key>\n"
            "<arg_value>3</arg_value><arg_key>on</arg_key><arg_value>false</arg_value></tool_call>",
        ),
        ("deepseek_v31", deepseek(f"f<|tool_sep|>{AS_JSON}")),
        ("deepseek_v3", deepseek(f"function<|tool_sep|>f\n```json\n{AS_JSON}\n```")),
        ("lfm2", "<|tool_call_start|>[f(zip='123', n=3, on=False)]<|tool_call_end|>"),
        ("pythonic", '[f(zip="123", n=3, on=False)]'),
        ("granite", f'<|tool_call|>[{{"name": "f", "arguments": {AS_JSON}}}]'),
        ("phi4_mini_json", f'functools[{{"name": "f", "arguments": {AS_JSON}}}]'),
        (
            "minimax_m2",
            '<minimax:tool_call>\n<invoke name="f">\n<parameter name="zip">123</parameter>\n'
            '<parameter name="n">3</parameter>\n<parameter name="on">false</parameter>\n'
            "</invoke>\n</minimax:tool_call>",
        ),
        (
            "muse_glimmer",
            ' to=f<|message|><atem:function_calls>\n<atem:invoke name="f">\n'
            '<atem:parameter name="zip">123</atem:parameter><atem:parameter name="n">3'
            '</atem:parameter><atem:parameter name="on">false</atem:parameter>\n'
            "</atem:invoke>\n</atem:function_calls>",
        ),
    ],
)
def test_a_call_is_read_with_the_types_of_its_schema(names, text):
    assert parts(names, text) == ("", "", [TYPED])


@pytest.mark.parametrize(
    ("names", "text", "expected"),
    [
        ("hermes", f"Look.\n{TAGGED}\n{TAGGED}", ("", "Look.", [F, F])),
        ("hermes", f"<think>why</think>\n\n{TAGGED}", ("why", "", [F])),
        ("hermes", f"<think>so {TAGGED}</think>", ("so ", "", [F])),
        ("hermes", "<think>a <tool_call> b</think>c", ("a <tool_call> b", "c", [])),
        ("hermes", f"<tool_call>{CALL}", ("", "", [F])),
        ("hermes", "a <think>b</think> <tool_", ("", "a <think>b</think> <tool_", [])),
        ("hermes", "<tool_call>{</tool_call>" + TAGGED, ("", "<tool_call>{</tool_call>", [F])),
        (
            "hermes",
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call>\n"}}</tool_call>',
            ("", "", [("f", {"a": "</tool_call>\n"})]),
        ),
        ("hermes deepseek_r1", "hmm</think>Answer", ("hmm", "Answer", [])),
        ("hermes deepseek_r1", "Answer", ("", "Answer", [])),
        ("hermes none", "<think>a</think>", ("", "<think>a</think>", [])),
        ("hermes ernie45", "<think>a</think>\n<response>b</response>", ("a", "b", [])),
        ("gemma4 gemma4", "<|channel>thought\nwhy<channel|>so", ("why", "so", [])),
        ("mistral mistral", "[THINK]why[/THINK]so", ("why", "so", [])),
        ("llama3_json", f"{CALL}; {CALL}", ("", "", [F, F])),
        ("llama3_json", '{"name": "Shop", "seats": 9}', ("", '{"name": "Shop", "seats": 9}', [])),
        (
            "llama3_json",
            '{"name": "g", "arguments": {}}',
            ("", '{"name": "g", "arguments": {}}', []),
        ),
        ("llama3_json", f"Say {CALL}", ("", f"Say {CALL}", [])),
        ("phi4_mini_json", "import functools\n", ("", "import functools\n", [])),
        ("pythonic", "[1, 2]", ("", "[1, 2]", [])),
        (
            "pythonic",
            r"[f(a='it's \x41\d', b=(1,))]",
            ("", "", [("f", {"a": "it's A\\d", "b": [1]})]),
        ),
        (
            "openai",
            "<|channel|>analysis<|message|>why<|end|><|start|>assistant<|channel|>final<|message|>so",
            ("why", "so", []),
        ),
        (
            "muse",
            " to=self<|message|>why<|eom|><|start|>assistant to=user<|message|>so",
            ("why", "so", []),
        ),
    ],
)
def test_the_parts_of_a_reply(names, text, expected):
    assert parts(names, text) == expected


def whole_dialect(calls):
    return Dialect(calls, choose_dialect("", calls.name, "qwen3").reasoning)


every_dialect = pytest.mark.parametrize("calls", CALL_DIALECTS, ids=lambda one: one.name)


@every_dialect
def test_written_calls_read_back_and_their_strings_stream(calls):
    arguments = {"zip": 'a "b"\n<c>\\ é', "note": "12", "spots": [{"x": None}, {}], "n": 2}
    written = [("f", arguments), ("f_all", {})][: 2 if calls.opening or not calls.header else 1]
    text = written_calls(calls, written)
    _, content, found = read(whole_dialect(calls), text)
    assert (content, [(name, json.loads(one)) for name, one in found]) == ("", written)
    first, second = events_of(reader_of(whole_dialect(calls)), text[: text.index("<c>")])
    assert (type(first), first.name, type(second)) == (CallBegun, "f", Arguments)
    assert '"zip": "a \\"b' in second.text


@pytest.mark.parametrize(
    ("text", "is_allowed"),
    [
        ('{"name": "f", "parameters": {"a": 1}}', True),
        ('{"name": "f", "parameters": {"a": "x"}}', False),
        ("the fox", True),
    ],
)
def test_a_strict_tool_is_kept_to_in_a_dialect_with_no_marker(tiny, text, is_allowed):
    tokenizer, schema = (
        Tokenizer(FolderCheckpoint(tiny)),
        {"properties": {"a": {"type": "integer"}}},
    )
    tools = [Tool("f", schema | {"type": "object"}, True, {})]
    dialect = choose_dialect("", "llama3_json", None)
    grammar = reply_grammar(dialect, tokenizer.split_at_added, tools, True, "free", Start.IN_ANSWER)
    matcher = LLMatcher(LLTokenizer(tokenizer.definition(), eos_token=2), grammar, log_level=0)
    matcher.consume_tokens(tokenizer.encode(text, False))
    assert (matcher.is_accepting() and not matcher.is_error()) == is_allowed


@pytest.mark.parametrize("has_tokens", [False, True])
@every_dialect
def test_whatever_a_forcing_grammar_allows_is_a_valid_call(tiny, tmp_path, calls, has_tokens):
    dialect = whole_dialect(calls)
    built = tokenizers.Tokenizer.from_file(str(tiny / "tokenizer.json"))
    if has_tokens:
        pattern = r"\]<\]\w+\[>\[|<[^<>\s=]+>|\[[A-Z_]+\]"
        built.add_special_tokens(re.findall(pattern, dialect.markup()))
    built.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer(FolderCheckpoint(tmp_path))
    tools = [Tool(name, schema, False, {}) for name, schema in SCHEMAS.items()]
    grammar = reply_grammar(dialect, tokenizer.split_at_added, tools, True, "none", Start.IN_ANSWER)
    vocabulary = LLTokenizer(tokenizer.definition(), eos_token=2)
    closed = SCHEMA | {"additionalProperties": False}
    draw, seen = random.Random(0), set()
    everything = {*SCHEMAS, *SCHEMA["properties"]}
    for count in range(200):
        if count >= 10 and seen == everything:
            break
        matcher, tokens = LLMatcher(vocabulary, grammar), []
        while not (matcher.is_accepting() and (matcher.is_stopped() or draw.random() < 0.7)):
            assert not matcher.is_error(), matcher.get_error()
            bias = matcher.compute_logit_bias()
            allowed = [
                token for token in range(vocabulary.vocab_size) if bias[token] and token != 2
            ]
            ending = [token for token in allowed if tokenizer.token_text(token) in '\n<|">']
            if not has_tokens and len(tokens) % 2:
                allowed = ending or allowed
            tokens.append(draw.choice(allowed))
            matcher.consume_token(tokens[-1])
        _, content, found = read(dialect, [tokenizer.decode(tokens)])
        assert found and not content
        for name, arguments in found:
            jsonschema.validate(json.loads(arguments), closed if name == "f" else {"const": {}})
            seen |= {name, *json.loads(arguments)}
    assert seen == everything


@pytest.mark.parametrize(
    ("template", "opening", "thinking"),
    [
        ("<seed:tool_call> <parameter= <seed:think>", "<seed:tool_call>", "<seed:think>"),
        ("':opensource' <tool_sep{}>", "<tool_calls:opensource>", "<think:opensource>"),
        ("<tool_sep> </arg_key>\n<arg_value> <think>", "<tool_calls>", "<think>"),
        ("]<]minimax[>[ <tool_call> <mm:think>", "]<]minimax[>[<tool_call>", "<mm:think>"),
        ("dsml_token + 'tool_calls> <think>", "<\uff5cDSML\uff5ctool_calls>", "<think>"),
    ],
)
def test_a_template_that_builds_its_tags_is_recognized(template, opening, thinking):
    found = choose_dialect(template, None, None)
    assert (found.calls.opening, found.reasoning.opening) == (opening, thinking)


def minimax(text):
    return text.replace("<", "]<]minimax[>[<")


@pytest.mark.parametrize(
    ("inside", "expected"),
    [
        ("<zip>123</zip><n>3</n>\n<on>false</on>", TYPED[1]),
        ("<zip> 1\n</zip><note></note><spots>\n</spots>", {"zip": " 1\n", "note": "", "spots": []}),
        ("<spots><item><x>true</x></item><item></item></spots>", {"spots": [{"x": True}, {}]}),
        ("<a><item>1</item><item><b>c</b></item></a>", {"a": [1, {"b": "c"}]}),
    ],
)
def test_nested_elements_get_their_types_from_the_schema(inside, expected):
    text = minimax(f'So.<tool_call>\n<invoke name="f">{inside}</invoke>\n</tool_call>')
    assert parts("minimax_m3", text) == ("", "So.", [("f", expected)])


def test_a_flag_overrides_the_template_and_a_wrong_name_is_refused():
    template = "<tool_call> <parameter= <think> [CALL_ID]"
    assert choose_dialect(template, None, None).calls.name == "qwen3_xml"
    assert "[CALL_ID]" in choose_dialect(template, "mistral", None).calls.call
    with pytest.raises(ConfigError, match=r"--reasoning-parser 'other'.*deepseek_r1"):
        choose_dialect(template, None, "other")


FRAGMENTS = [
    *("<think>", "</think>", "<|channel|>analysis<|message|>", "<|end|>", TAGGED, CALL),
    *('{"name": "\\ud800"}', '{"name": "f", "arguments": {"a": NaN}}', "[" * 200, "\\u12"),
    *"<{}\"';\n aé",
]


@sweep(600)
@given(st.sampled_from(CALL_DIALECTS), st.data())
def test_where_the_text_is_cut_does_not_matter(calls, data):
    written = written_calls(calls, [TYPED])
    slices = st.slices(len(written)).map(lambda part: written[part.start : part.stop])
    text = "".join(data.draw(st.lists(st.sampled_from([*FRAGMENTS, written]) | slices)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    _, content, found = whole = read(whole_dialect(calls), [text])
    assert read(whole_dialect(calls), pieces) == whole
    json.dumps(whole, ensure_ascii=False).encode()
    assert found or "<think>" in text or calls.header or content == text
