"""Requests in the shapes that Codex and Claude Code send. check_clients.py runs the real ones."""

import anthropic
import openai
import pytest

from tests.support import scripted
from tests.support.checkpoints import edited_copy
from tests.support.client import fetch_json
from tests.support.command import after, serving
from tests.support.scripted import script, xml_call

NOTE = "first line END second line"
SCHEMA = {"type": "object", "properties": {"note": {"type": "string"}}, "required": ["note"]}
FUNCTION = {"type": "function", "name": "write", "parameters": SCHEMA}
CALL = "</think>" + xml_call("write", note=NOTE)
LOOP = script(CALL, "</think>Done.")


@pytest.fixture(scope="module")
def url(tiny, tmp_path_factory):
    folder = edited_copy(tiny, tmp_path_factory.mktemp("agents"), max_position_embeddings=8192)
    flags = scripted.add_markup(folder), "--served-model-name", "tiny"
    with serving(folder / "log", *flags, program=after(scripted.PROGRAM)) as (url, _):
        yield url
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def claude(url):
    strict = {"max_retries": 0, "_strict_response_validation": True}
    with anthropic.Anthropic(base_url=url, api_key="unused", **strict) as client:
        yield client


@pytest.fixture
def responses(url):
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0) as client:
        yield client.responses


def test_codexs_turn_with_a_namespace_and_a_hosted_tool(responses):
    group = {"type": "namespace", "name": "fs", "description": "Files", "tools": [FUNCTION]}
    ask = {"model": "tiny", "tools": [group, {"type": "web_search"}], "store": False}
    ask |= {"include": ["reasoning.encrypted_content"], "prompt_cache_key": "a"}
    ask |= {"instructions": "Be brief.", "reasoning": {"summary": "auto"}, "tool_choice": "auto"}
    items = [
        {"type": "message", "role": role, "content": [{"type": "input_text", "text": text}]}
        for role, text in (("developer", "Rules."), ("user", "Context."), ("user", LOOP))
    ]
    with responses.stream(**ask, input=items) as stream:
        first = stream.get_final_response()
    call = first.output[-1]
    assert (call.name, call.namespace, call.status) == ("write", "fs", "completed")
    assert [tool.type for tool in first.tools] == ["namespace"]
    items += [
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": ""},
    ]
    assert responses.create(**ask, input=items).output_text == "Done."
    with pytest.raises(openai.BadRequestError, match="hosted"):
        responses.create(**ask | {"tool_choice": {"type": "web_search"}}, input="a")


def test_a_custom_tool_takes_free_text(responses):
    ask = {"model": "tiny", "tools": [{"type": "custom", "name": "edit"}]}
    text = script("</think>" + xml_call("edit", input='a "b"\nc'), "</think>Done.")
    first = responses.create(**ask, input=text)
    call = first.output[-1]
    assert (call.type, call.name, call.input) == ("custom_tool_call", "edit", 'a "b"\nc')
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "ok"}
    history = [{"role": "user", "content": text}, call.to_dict(), result]
    assert responses.create(**ask, input=history).output_text == "Done."


@pytest.mark.parametrize(
    ("syntax", "definition"), [("regex", 'say "hi"'), ("lark", r'start: "say " "\"hi\""')]
)
def test_a_custom_tools_call_keeps_to_its_grammar(responses, syntax, definition):
    form = {"type": "grammar", "syntax": syntax, "definition": definition}
    reply = responses.create(
        model="tiny",
        input="a",
        tools=[{"type": "custom", "name": "edit", "format": form}],
        tool_choice={"type": "custom", "name": "edit"},
        reasoning={"effort": "none"},
    )
    assert reply.output[-1].input == 'say "hi"'


def test_input_items_and_their_count_suit_the_sdk(responses):
    reply = responses.create(model="tiny", input=[{"role": "user", "content": LOOP}] * 3)
    items = [*responses.input_items.list(reply.id, limit=2)]
    for item in items:
        type(item).model_validate(item.to_dict())
    assert [item.content[0].text for item in items] == [LOOP] * 3
    count = responses.input_tokens.count(
        model="tiny", input=[{"role": "user", "content": LOOP}] * 3
    )
    assert count.input_tokens == reply.usage.input_tokens


def test_claude_codes_turn_with_references_and_search_results(claude):
    assert [model.id for model in claude.models.list()] == ["tiny"]
    cached = {"cache_control": {"type": "ephemeral"}}
    ask = {"model": "tiny", "tools": [{"name": "write", "input_schema": SCHEMA}]}
    ask |= {"system": [{"type": "text", "text": "Rules.", **cached}]}
    ask |= {"thinking": {"type": "adaptive"}}
    messages = [{"role": "user", "content": LOOP}, {"role": "system", "content": "Context."}]
    first = claude.messages.create(**ask, messages=messages, max_tokens=900)
    call = first.content[-1]
    assert (first.stop_reason, call.input) == ("tool_use", {"note": NOTE})

    def with_result(*blocks):
        result = {"type": "tool_result", "tool_use_id": call.id, "content": blocks}
        turns = ("assistant", first.content), ("user", [result])
        return [*messages, *({"role": role, "content": content} for role, content in turns)]

    found = {"source": "a.txt", "title": "A", "content": [{"type": "text", "text": "found"}]}
    blocks = {"type": "tool_reference", "tool_name": "ls"}, {"type": "search_result", **found}
    counts = [
        claude.messages.count_tokens(**ask, messages=with_result(*blocks[:count])).input_tokens
        for count in range(3)
    ]
    assert counts[0] < counts[1] < counts[2]
    last = claude.messages.create(**ask, messages=with_result(*blocks), max_tokens=900)
    assert last.content[-1].text == "Done."


@pytest.mark.parametrize("cut", [{"stop": ["END"]}, {"max_tokens": 45}], ids=str)
def test_a_cut_call_is_never_reported_as_finished(url, claude, responses, cut):
    messages, most = [{"role": "user", "content": LOOP}], cut.get("max_tokens", 900)
    tools = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]
    body = {"messages": messages, "tools": tools, **cut}
    (choice,) = fetch_json(f"{url}/v1/chat/completions", body)[1]["choices"]
    arguments = choice["message"]["tool_calls"][0]["function"]["arguments"]
    assert (choice["finish_reason"], arguments.endswith("}")) == ("length", False)
    reply = claude.messages.create(
        model="tiny",
        messages=messages,
        tools=[{"name": "write", "input_schema": SCHEMA}],
        max_tokens=most,
        stop_sequences=cut.get("stop", []),
    )
    assert "tool_use" not in (reply.stop_reason, *(block.type for block in reply.content))
    if "max_tokens" in cut:
        ask = {"model": "tiny", "input": LOOP, "tools": [FUNCTION], "max_output_tokens": most}
        events = [*responses.create(**ask, stream=True)]
        assert events[-1].response.output[-1].status == "incomplete"
        assert "response.function_call_arguments.done" not in [event.type for event in events]
