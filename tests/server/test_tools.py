"""Tool calls, reasoning and structured output, through the openai client."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.command import serving

MESSAGES = [{"role": "user", "content": "the fox"}]
ASK = {"model": "tiny", "messages": MESSAGES, "seed": 2, "max_tokens": 400}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "parameters": {
                "properties": {"city": {"enum": ["Oslo", "Zürich"]}},
                "required": ["city"],
            },
        },
    }
    for name in ("weather", "time")
]
WRITTEN = {
    "hermes": '<tool_call>\n{"name": "time", "arguments": {"city": "Oslo"}}\n</tool_call>',
    "llama3_json": '{"name": "time", "parameters": {"city": "Oslo"}}',
}


@pytest.fixture(scope="module", params=[*WRITTEN])
def form(request):
    return request.param


@pytest.fixture(scope="module")
def client(tiny, form, tmp_path_factory):
    flags = "--tool-call-parser", form, "--reasoning-parser", "qwen3", "--enable-auto-tool-choice"
    log = tmp_path_factory.mktemp("tools") / "log"
    with serving(log, tiny, "--served-model-name", "tiny", *flags) as (url, _):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)


def functions(calls):
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls or ()]


def whole_and_streamed(client, **request):
    """The choice, once a stream has been seen to say the same."""
    (choice,) = client.chat.completions.create(**ASK, **request).choices
    chunks = [c.choices[0] for c in client.chat.completions.create(**ASK, **request, stream=True)]
    calls = {}
    for piece in (piece for chunk in chunks for piece in chunk.delta.tool_calls or ()):
        assert (piece.id is None) == (piece.index in calls)
        calls.setdefault(piece.index, [piece.function.name, ""])[1] += piece.function.arguments
    whole = [[one.function.name, one.function.arguments] for one in choice.message.tool_calls or ()]
    assert calls == dict(enumerate(whole))
    for part in ("content", "reasoning_content"):
        streamed = "".join(getattr(chunk.delta, part, None) or "" for chunk in chunks)
        assert streamed == (getattr(choice.message, part, None) or "")
    assert chunks[-1].finish_reason == choice.finish_reason
    return choice


def test_a_named_tool_is_called(client):
    named = {"type": "function", "function": {"name": "time"}}
    choice = whole_and_streamed(client, tools=TOOLS, tool_choice=named)
    ((name, arguments),) = functions(choice.message.tool_calls)
    assert (name, choice.finish_reason, choice.message.content) == ("time", "stop", None)
    assert arguments in ({"city": "Oslo"}, {"city": "Zürich"})
    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "noon"}
    assert client.chat.completions.create(
        model="tiny", messages=[*MESSAGES, choice.message, result], max_tokens=1
    ).choices


def test_a_required_call_is_made_once_unless_calls_may_be_parallel(client):
    never_ends = {"tools": TOOLS, "tool_choice": "required", "logit_bias": {2: -100}}
    assert len(whole_and_streamed(client, **never_ends).message.tool_calls) > 1
    single = whole_and_streamed(client, **never_ends, parallel_tool_calls=False)
    assert len(single.message.tool_calls) == 1


def test_a_call_that_the_model_chooses_after_reasoning(client, form):
    says = {
        "extra_body": {"structured_outputs": {"choice": [f"<think>a < b</think>\n{WRITTEN[form]}"]}}
    }
    message = whole_and_streamed(client, tools=TOOLS, **says).message
    assert (message.reasoning_content, message.content) == ("a < b", None)
    assert functions(message.tool_calls) == [("time", {"city": "Oslo"})]
    barred = whole_and_streamed(client, tools=TOOLS, tool_choice="none", **says)
    assert (barred.message.content, barred.finish_reason) == (WRITTEN[form], "stop")


def test_the_clients_own_parser_gets_its_model(client):
    class Pet(pydantic.BaseModel):
        kind: Literal["fox", "dog"]
        age: int = pydantic.Field(ge=0, le=30)

    reply = client.chat.completions.parse(**ASK, response_format=Pet)
    assert isinstance(reply.choices[0].message.parsed, Pet)
    closes_soon = {"logit_bias": {95: 8}, "response_format": {"type": "json_object"}}
    content = whole_and_streamed(client, **closes_soon).message.content
    assert content.startswith("{")


def test_with_tools_and_a_format_the_reply_is_a_call_or_fits(client):
    form = {"type": "json_schema", "json_schema": {"schema": {"enum": [[1], 2]}}}
    ask = ASK | {"tools": TOOLS, "response_format": form, "temperature": 9, "n": 24}
    messages = [one.message for one in client.chat.completions.create(**ask).choices]
    assert {message.content for message in messages} == {None, "[1]", "2"}
    assert all(bool(message.tool_calls) != bool(message.content) for message in messages)
