"""Nothing in a conversation is dropped, whatever the template can show."""

import json
import uuid
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ritorno import SamplingParams
from ritorno.api.checkpoints import checked_checkpoint
from ritorno.api.text_model import TextModel
from ritorno.core.config import EngineConfig
from ritorno.core.errors import RequestError
from ritorno.server.response_store import ResponseStore, StoredResponse
from ritorno.text.chat.conversation import Conversation, Tool
from tests.support import scripted
from tests.support.checkpoints import edited_copy
from tests.support.models import exact, fingerprints, small_llm

EACH = "{% for m in messages %}BODY{% endfor %}"
ANY_ROLE = EACH.replace("BODY", "[{{ m.role }}:{{ m.content }}]")
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {}}}}}
CALL = {"id": "call_0123456789", "function": {"name": "f", "arguments": '{"a": 1}'}}
RESULT = {"role": "tool", "tool_call_id": CALL["id"], "content": "r"}


def said(*roles):
    return [{"role": role, "content": role[0]} for role in roles]


def rendered(folder, template, messages, tools=(), **fields):
    config = EngineConfig.from_flags(folder, chat_template=template)
    chat = TextModel(config, checked_checkpoint(config)).chat
    return chat.prompt(Conversation(messages, [*map(Tool.parse, tools)], **fields), 4000).text


def refusing(condition):
    return ANY_ROLE.replace("[", f"{{{{ raise_exception('no') if {condition} }}}}[")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (ANY_ROLE, "[system:s][system:d][user:u][assistant:a][system:d][user:u]"),
        (
            "{# developer #}" + ANY_ROLE,
            "[system:s][developer:d][user:u][assistant:a][developer:d][user:u]",
        ),
        (
            refusing("m.role == 'system' and not loop.first"),
            "[system:s\n\nd][user:u][assistant:a][user:d\n\nu]",
        ),
        (refusing("m.role == 'system'"), "[user:s\n\nd\n\nu][assistant:a][user:d\n\nu]"),
    ],
)
def test_instructions_take_a_role_that_the_template_knows(tiny, template, expected):
    messages = said("system", "developer", "user", "assistant", "developer", "user")
    assert rendered(tiny, template, messages) == expected


def test_tools_are_described_and_calls_written_where_the_template_shows_none(tiny):
    messages = [*said("system", "user"), {"role": "assistant", "tool_calls": [CALL]}, RESULT]
    text = rendered(tiny, ANY_ROLE, messages, [TOOL])
    assert text.startswith("[system:s\n\nYou can call") and json.dumps(TOOL) in text
    assert text.endswith(
        '[assistant:<tool_call>[{"name": "f", "arguments": {"a": 1}}]</tool_call>]'
        "[user:The function returned:\nr]"
    )
    assert "You can call" not in rendered(tiny, ANY_ROLE, messages, [TOOL], tool_choice="none")


def test_the_template_for_tools_is_used_when_there_are_tools(tiny, tmp_path):
    named = {"default": "plain", "tool_use": "{{ tools[0].function.name }}"}
    templates = [{"name": name, "template": text} for name, text in named.items()]
    settings = edited_copy(tiny, tmp_path) / "tokenizer_config.json"
    settings.write_text(json.dumps({"chat_template": templates}))
    assert rendered(tmp_path, None, said("user")) == "plain"
    with pytest.raises(RequestError, match="name it with --tool-call-parser"):
        rendered(tmp_path, None, said("user"), [TOOL])
    templates[1]["template"] += "<tool_call>{{ tools[0].function.description + '.' }}"
    settings.write_text(json.dumps({"chat_template": templates}))
    assert rendered(tmp_path, None, said("user"), [TOOL]) == "f<tool_call>."


def test_earlier_calls_suit_the_template(tiny):
    template = "{{ tools }}|" + EACH.replace(
        "BODY",
        "{% for c in m.tool_calls or [] %}{{ raise_exception('9') if c.id | length != 9 }}"
        "[TOOL_CALLS]{{ c.id }}[ARGS]{{ '' + c.function.arguments }}{% endfor %}"
        "{{ m.tool_call_id }}{{ m.name }}{{ m.content }}",
    )
    cut = CALL | {"function": {"name": "f", "arguments": '{"a": "lon'}}
    messages = [*said("user"), {"role": "assistant", "tool_calls": [cut]}, RESULT]
    call_id, rest = rendered(tiny, template, messages).split("[TOOL_CALLS]")[1].split("[ARGS]")
    assert (call_id.isalnum(), rest) == (True, f'{{"a": "lon"}}{call_id}fr')


@pytest.mark.parametrize("given", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking"])
def test_earlier_reasoning_arrives_under_any_name(tiny, given, read):
    messages = [*said("user"), {"role": "assistant", "content": "a", given: "why"}]
    assert rendered(tiny, EACH.replace("BODY", f"{{{{ m.{read} }}}}"), messages) == "why"


def test_the_last_message_is_continued(tiny):
    parts = [{"type": "input_text", "text": "a"}, {"type": "refusal", "refusal": "No, "}]
    messages = [*said("user"), {"role": "assistant", "content": parts}]
    text = rendered(tiny, ANY_ROLE, messages, continues_last_message=True)
    assert text == "[user:u][assistant:a\nNo, "


def test_a_vision_template_that_joins_strings_gets_its_images_as_text(tiny_family):
    from tests.support.vision import picture

    template = EACH.replace("BODY", "{{ 'user: ' + m.content }}")
    messages = [{"role": "user", "content": [{"type": "image", "image": picture(16, 16)}, "Hello"]}]
    assert rendered(tiny_family("gemma3"), template, messages).endswith("_image>\nHello")


class Odd(pydantic.BaseModel):
    tags: set[Literal["a", "b"]] = pydantic.Field(max_length=1)
    path: Path = pydantic.Field(json_schema_extra={"maxLength": 2})
    data: bytes = pydantic.Field(max_length=2, json_schema_extra={"pattern": "^(?=a)a$"})
    id: pydantic.UUID4
    counts: dict[Literal["x", "y"], bool]


class Cat(pydantic.BaseModel):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel):
    kind: Literal["dog"] = "dog"


def only(key):
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": {key: {"type": "null"}}, "required": [key]}


@pytest.mark.parametrize(
    ("branches", "overlap"),
    [
        ([{"type": "boolean"}, {"const": "a"}, {"enum": ["b", 1]}], False),
        ([only("a"), only("b")], False),
        ([{"type": "integer"}, {"type": "number"}], True),
        ([{"const": 1}, {"const": 1.0}], True),
        ([only("a"), {"type": "object"}], True),
    ],
)
def test_one_of_is_kept_to_or_refused(tiny, branches, overlap):
    llm, params = small_llm(tiny), exact(30, structured_outputs={"json": {"oneOf": branches}})
    if overlap:
        with pytest.raises(RequestError, match="oneOf whose branches may overlap"):
            llm.generate("a", params)
    else:
        value = json.loads(llm.generate("a", params)[0].outputs[0].text)
        jsonschema.validate(value, {"oneOf": branches})


def test_a_discriminated_union_always_has_its_tag(tiny):
    pet = pydantic.TypeAdapter(Annotated[Cat | Dog, pydantic.Field(discriminator="kind")])
    constraint = {"json": pet.json_schema()}
    text = small_llm(tiny).generate("a", exact(8, structured_outputs=constraint))[0].outputs[0].text
    assert '{"kind": "'.startswith(text[:10])


def test_what_a_grammar_cannot_enforce_is_refused(tiny):
    llm, schema = small_llm(tiny), Odd.model_json_schema()
    with pytest.raises(RequestError, match=r"lookaround.*uniqueItems"):
        llm.generate("a", exact(structured_outputs={"json": schema}))
    del schema["properties"]["tags"]["uniqueItems"], schema["properties"]["data"]["pattern"]
    (result,) = llm.generate("a", exact(300, structured_outputs={"json": schema}))
    value = json.loads(result.outputs[0].text)
    assert uuid.UUID(value["id"]).version == 4 and value["counts"].keys() <= {"x", "y"}
    record = {"type": "object", "propertyNames": {"type": "string"}, "required": ["a"]}
    compact = {"json": record, "strict": True, "disable_any_whitespace": True}
    text = llm.generate("a", exact(structured_outputs=compact))[0].outputs[0].text
    assert text.startswith('{"a":') and not text.startswith('{"a": ')


def test_llm_chat_gives_the_text_and_its_parts(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("ritorno.api.guides.Guides.maker", scripted.scripted_maker)
    llm = small_llm(scripted.add_markup(edited_copy(tiny, tmp_path)))
    reply = scripted.script("why</think>" + scripted.xml_call("f", a=1))
    asked = [{"role": "user", "content": reply}]
    message = llm.chat(asked, SamplingParams(max_tokens=99), tools=[TOOL])[0].outputs[0].message
    assert (message.reasoning, message.calls[0].arguments) == ("why", '{"a": 1}')


def test_a_stop_string_may_be_a_special_token(tiny, monkeypatch):
    monkeypatch.setattr("ritorno.api.guides.Guides.maker", scripted.scripted_maker)
    llm, prompt = small_llm(tiny), scripted.script("a<s>b<pad>c<s>user")
    for stop, text in (("<pad>", "ab"), ("<s>user", "abc")):
        (output,) = llm.generate(prompt, SamplingParams(stop=stop))[0].outputs
        assert (output.text, output.stop_reason) == (text, stop)


def test_barred_tokens_never_appear_and_drafts_change_nothing(tiny):
    llm = small_llm(tiny)
    letters = [llm.generate(one)[0].prompt_token_ids[0] for one in "xyz"]
    params = exact(60, allowed_token_ids=letters, bad_words=["xy", "zzz"], temperature=9)
    (result,) = results = llm.generate("xzxz", params)
    text = result.outputs[0].text
    assert set(text) == set("xyz") and "xy" not in text and "zzz" not in text
    drafts = {"method": "ngram", "prompt_lookup_min": 1, "adaptive": False}
    drafted = small_llm(tiny, speculative_config=drafts).generate("xzxz", params)
    assert fingerprints(drafted) == fingerprints(results)
    stuck = exact(allowed_token_ids=letters, structured_outputs={"regex": "xa"})
    assert "allow no token" in llm.generate("a", stuck)[0].outputs[0].stop_reason


def test_the_store_counts_shared_turns_once_and_keeps_to_its_bytes():
    store, history = ResponseStore(max_bytes=20_000), ()
    for number in range(15):
        history = (*history, bytes(1000))
        store.put(str(number), StoredResponse(b"{}", history))
        assert store.bytes <= 20_000
    assert len(store.get("14", "id").history) == 15 and store.get("10", "id")
    with pytest.raises(RequestError, match="id '0' is not stored"):
        store.get("0", "id")
    store.put("other", StoredResponse(b"", (bytes(19_000),)))
    store.delete("other")
    assert store.bytes == 0


@pytest.mark.parametrize(
    ("family", "result"),
    [
        ("deepseek_v32", "\n\n<function_results>\n<result>r</result>\n</function_results>\n\n"),
        ("deepseek_v4", "<|User|><tool_result>r</tool_result><|Assistant|>"),
    ],
)
def test_deepseek_has_a_template_though_it_publishes_none(tiny_family, tmp_path, family, result):
    folder = edited_copy(tiny_family(family), tmp_path)
    (folder / "tokenizer_config.json").unlink()
    (folder / "tokenizer_config.json").write_text("{}")
    messages = [*said("system", "user"), {"role": "assistant", "tool_calls": [CALL]}, RESULT]
    text = rendered(folder, None, messages, [TOOL]).replace("\uff5c", "|").replace("\u2581", " ")
    assert text.startswith("<|begin of sentence|>s\n\nYou can call")
    assert "<|User|>u<|Assistant|></think><|DSML|" in text
    assert '<|DSML|parameter name="a" string="false">1</|DSML|parameter>' in text
    assert text.endswith(f"<|end of sentence|>{result}</think>")
