"""Whole tool loops through the real clients, against a model that is told what to say."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pydantic_ai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

from tests.support import scripted
from tests.support.agent_loop import SCHEMA
from tests.support.checkpoints import edited_copy
from tests.support.client import fetch_json
from tests.support.command import after, serving
from tests.support.scripted import script, xml_call

KEY = {"x-api-key": "key"}
CALL = "look it up</think>One moment.\n" + xml_call("weather", city="0150")
LOOP = script(CALL, "it is known</think>Rain.")
FUNCTION = {"name": "weather", "parameters": SCHEMA}
RESPONSES = {"model": "tiny", "tools": [{"type": "function", **FUNCTION}]}
MESSAGES = {
    "model": "tiny",
    "max_tokens": 32_000,
    "tools": [{"name": "weather", "input_schema": SCHEMA}],
}


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = edited_copy(tiny, tmp_path_factory.mktemp("agents"), max_position_embeddings=8192)
    flags = scripted.add_markup(folder), "--served-model-name", "tiny", "--api-key", "key"
    with serving(folder / "log", *flags, program=after(scripted.PROGRAM)) as (url, _):
        yield url, folder / "log"
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def client(server):
    with openai.OpenAI(base_url=f"{server[0]}/v1", api_key="key", max_retries=0) as client:
        yield client


@pytest.fixture
def claude(server):
    with anthropic.Anthropic(base_url=server[0], api_key="key", max_retries=0, timeout=60) as one:
        yield one


def test_the_log_names_the_dialect(server):
    assert "tool calls: qwen3_xml; reasoning: qwen3\n" in server[1].read_text()


def test_chat_streams_a_calls_name_and_then_its_arguments(client):
    ask = {"model": "tiny", "tools": [{"type": "function", "function": FUNCTION}]}
    messages = [{"role": "user", "content": LOOP}]
    chunks = client.chat.completions.create(**ask, messages=messages, stream=True)
    first, *rest = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert (first.function.name, len(rest) > 4) == ("weather", True)
    assert "".join(call.function.arguments for call in [first, *rest]) == '{"city": "0150"}'
    reply = client.chat.completions.create(**ask, messages=messages, stop="it")
    message = reply.choices[0].message
    assert (message.reasoning, message.content) == ("look it up", "One moment.")
    assert reply.usage.completion_tokens_details.reasoning_tokens == len("look it up") + 1
    assert reply.system_fingerprint.startswith("fp_")


def respond(client, streams, **request):
    if not streams:
        raw = client.responses.with_raw_response.create(**request)
        return Response.model_validate_json(raw.content)
    with client.responses.stream(**request) as stream:
        return stream.get_final_response()


@pytest.mark.parametrize("streams", [False, True])
def test_responses_with_and_without_the_store(client, streams):
    first = respond(client, streams, **RESPONSES, input=LOOP, instructions="Be brief.")
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("look it up", "One moment.")
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "0150"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "wet"}
    asked = {"role": "user", "content": [{"type": "input_text", "text": LOOP}]}
    stored = client.responses.retrieve(first.id)
    replies = [
        respond(client, streams, **RESPONSES, **history)
        for history in (
            {"input": [result], "previous_response_id": first.id},
            {"input": [asked, *stored.output, result], "store": False},
            {"input": [asked, *({"id": item.id} for item in first.output), result]},
        )
    ]
    assert {(one.output_text, one.status) for one in replies} == {("Rain.", "completed")}
    assert len({one.usage.input_tokens for one in replies}) == 1
    client.responses.delete(first.id)
    for gone in (first, replies[1]):
        with pytest.raises(openai.NotFoundError, match=f"previous_response_id '{gone.id}'"):
            client.responses.create(model="tiny", input="a", previous_response_id=gone.id)
    later = client.responses.create(**RESPONSES, input="a", previous_response_id=replies[0].id)
    assert later.usage.input_tokens > replies[0].usage.input_tokens


def test_every_event_of_a_response_is_valid_and_in_order(client):
    request = RESPONSES | {"input": LOOP, "include": ["message.output_text.logprobs"]}
    with client.responses.with_streaming_response.create(**request, stream=True) as raw:
        lines = [line[6:] for line in raw.iter_lines() if line.startswith("data: ")]
    events = [*map(pydantic.TypeAdapter(ResponseStreamEvent).validate_json, lines)]
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (events[0].type, events[-1].type) == ("response.created", "response.completed")
    done = [event.item for event in events if event.type == "response.output_item.done"]
    assert done == events[-1].response.output
    assert "".join(one.token for one in done[1].content[0].logprobs).startswith("One moment.")
    cut = client.responses.create(**request, max_output_tokens=3)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("streams", [False, True])
def test_messages(claude, streams):
    def send(*messages, **more):
        if not streams:
            return claude.messages.create(**MESSAGES, messages=messages, **more)
        with claude.messages.stream(**MESSAGES, messages=messages, **more) as stream:
            return stream.get_final_message()

    first = send(asked := {"role": "user", "content": LOOP}, system="Be brief.")
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == (
        "look it up",
        "One moment.",
        "tool_use",
    )
    assert (call.name, call.input) == ("weather", {"city": "0150"})
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "wet"}
    history = (
        asked,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    )
    second = send(*history, system="Be brief.")
    assert (second.content[-1].text, second.stop_reason) == ("Rain.", "end_turn")
    counted = claude.messages.count_tokens(
        model="tiny", tools=MESSAGES["tools"], messages=history, system="Be brief."
    )
    usage = second.usage
    assert usage.cache_read_input_tokens > 3 * usage.input_tokens
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    stopped = send(*history, stop_sequences=["in"])
    assert (stopped.content[-1].text, stopped.stop_sequence) == ("Ra", "in")
    begun = {"role": "assistant", "content": "It is"}
    assert send({"role": "user", "content": script(" wet.")}, begun).content[0].text == " wet."


def test_forced_calls_and_formats_hold_a_random_model(client, claude):
    class Sky(pydantic.BaseModel):
        is_wet: bool

    no_thought = {"model": "tiny", "input": "a", "reasoning": {"effort": "none"}}
    assert isinstance(client.responses.parse(**no_thought, text_format=Sky).output_parsed, Sky)
    tool = {"type": "function", "name": "f", "parameters": Sky.model_json_schema()}
    (call,) = client.responses.create(
        **no_thought, tools=[tool], tool_choice={"type": "function", "name": "f"}
    ).output
    Sky.model_validate_json(call.arguments)
    ask = {"model": "tiny", "max_tokens": 200, "messages": [{"role": "user", "content": "a"}]}
    parsed = claude.messages.parse(**ask, thinking={"type": "disabled"}, output_format=Sky)
    assert isinstance(parsed.parsed_output, Sky)
    reply = claude.messages.create(
        **ask,
        thinking={"type": "enabled", "budget_tokens": 4},
        tools=[{"name": "f", "input_schema": Sky.model_json_schema()}],
        tool_choice={"type": "any", "disable_parallel_tool_use": True},
    )
    Sky.model_validate(reply.content[-1].input)


@pytest.mark.parametrize("streams", [False, True])
def test_openai_agents(server, streams):
    class Forecast(pydantic.BaseModel):
        sky: str

    agents.set_tracing_disabled(True)
    asked = []

    @agents.function_tool
    def weather(city: str, days: int) -> str:
        asked.append((city, days))
        return "wet"

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{server[0]}/v1", api_key="key") as client:
            model = agents.OpenAIResponsesModel("tiny", client)
            agent = agents.Agent("a", tools=[weather], model=model, output_type=Forecast)
            call = xml_call("weather", city="0150", days=2)
            prompt = script(f"hm</think>{call}", 'so</think>{"sky": "wet"}')
            if not streams:
                return await agents.Runner.run(agent, prompt)
            result = agents.Runner.run_streamed(agent, prompt)
            assert len([event async for event in result.stream_events()]) > 20
            return result

    assert (asyncio.run(run()).final_output, asked) == (Forecast(sky="wet"), [("0150", 2)])


@pytest.mark.parametrize("kind", [OpenAIChatModel, OpenAIResponsesModel, AnthropicModel])
def test_pydantic_ai(server, kind):
    provider = OpenAIProvider(base_url=f"{server[0]}/v1", api_key="key")
    if kind is AnthropicModel:
        provider = AnthropicProvider(base_url=server[0], api_key="key")
    agent, asked = pydantic_ai.Agent(kind("tiny", provider=provider), instructions="Be brief."), []

    @agent.tool_plain
    def weather(city: str) -> str:
        asked.append(city)
        return "wet"

    async def run():
        async with agent:
            whole = await agent.run(LOOP)
            async with agent.run_stream_events(LOOP) as events:
                return whole.output, [event async for event in events][-1].result.output

    assert (asyncio.run(run()), asked) == (("Rain.", "Rain."), ["0150"] * 2)


USER = {"role": "user", "content": "a"}


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"input": [5]}, "input[0] must be an object"),
        ({"input": [USER, {"type": "function_call", "name": "f"}]}, "input[1].arguments"),
        ({"input": [{"type": "computer_call"}]}, "'computer_call'"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "'input_file'"),
        ({"input": "a", "tool_choice": {"type": "web_search"}}, "'web_search'"),
        ({"input": "a", "background": True}, "background"),
        ({"input": "a", "text": {"format": {"type": "json_schema"}}}, "text.format.schema"),
        ({"messages": [USER]}, "max_tokens"),
        ({"messages": [{"role": "tool", "content": "a"}], "max_tokens": 1}, "messages[0]"),
        ({"messages": [USER], "max_tokens": 1, "tools": [{"type": "bash_1"}]}, "'bash_1'"),
        ({"messages": [USER | {"content": "a" * 9000}], "max_tokens": 1}, "prompt is too long"),
    ],
)
def test_a_bad_request_is_named_in_its_protocols_shape(server, body, message):
    route = "responses" if "input" in body else "messages"
    status, reply = fetch_json(f"{server[0]}/v1/{route}", body, KEY)
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert message in reply["error"]["message"]
    assert reply.get("type") == ("error" if route == "messages" else None)


def test_a_wrong_key_and_the_request_id(server, claude):
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        claude.with_options(api_key="other").messages.create(
            **MESSAGES, messages=[USER], extra_headers={"X-Request-Id": "mine"}
        )
    assert refusal.value.body["type"] == "error"
    assert refusal.value.response.headers["x-request-id"] == "mine"
