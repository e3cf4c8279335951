"""Fields from llama.cpp and from newer vLLM are honoured, and any other is logged."""

import json

import pytest
import tokenizers

from tests.support.checkpoints import edited_copy
from tests.support.client import fetch_json
from tests.support.command import serving

TEMPLATE = (
    "{{ reasoning_effort }}|{% for one in documents or [] %}{{ one.text }}{% endfor %}|"
    "{{ messages[0].content }}{{ '<think>' if enable_thinking }}"
)
THINK_END = 330


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = edited_copy(tiny, tmp_path_factory.mktemp("thinker"))
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens([f"<|fim_{part}|>" for part in ("prefix", "suffix", "middle")])
    spare = [f"<spare {n}>" for n in range(THINK_END - 1 - tokenizer.get_vocab_size())]
    tokenizer.add_special_tokens([*spare, "<think>", "</think>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    defaults = {"max_new_tokens": 7, "presence_penalty": 1.5, "frequency_penalty": 2}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    flags = "--chat-template", TEMPLATE, "--reasoning-parser", "qwen3"
    with serving(folder / "log", folder, *flags) as (url, _):
        yield url, folder / "log"


def chat(server, **fields):
    body = {"messages": [{"role": "user", "content": "a"}], "seed": 1, "return_token_ids": True}
    status, reply = fetch_json(f"{server[0]}/v1/chat/completions", body | fields)
    assert status == 200, reply
    return reply["choices"][0] | {"prompt": reply["prompt_token_ids"]}


@pytest.mark.parametrize(
    "fields",
    [
        {"grammar": 'root ::= "12"'},
        {"json_schema": {"const": 12}},
        {"response_format": {"type": "json_object", "schema": {"const": 12}}},
        {"response_format": {"type": "json_schema", "schema": {"const": 12}}},
    ],
)
def test_a_constraint_as_llama_cpp_spells_it(server, fields):
    barred = {THINK_END - 1: -100}
    assert chat(server, logit_bias=barred, **fields)["message"]["content"] == "12"


def test_thousands_of_choices(server):
    labels = [f"label {number}" for number in range(2100)]
    choice = chat(
        server,
        structured_outputs={"choice": labels},
        max_tokens=20,
        logit_bias={THINK_END - 1: -100},
    )
    assert (choice["message"]["content"] in labels, choice["finish_reason"]) == (True, "stop")


def test_the_length_and_the_penalties_default_to_the_checkpoints(server):
    assert len(chat(server, ignore_eos=True)["token_ids"]) == 7
    assert len(chat(server, ignore_eos=True, n_predict=9)["token_ids"]) == 9
    assert len(chat(server, ignore_eos=True, n_predict=-1)["token_ids"]) > 1000
    greedy = {"temperature": 0, "max_tokens": 100, "ignore_eos": True}
    default = chat(server, **greedy)
    assert default == chat(server, **greedy, presence_penalty=1.5, frequency_penalty=2)
    assert default != chat(server, **greedy, presence_penalty=0, frequency_penalty=0)


def test_the_effort_and_the_documents_reach_the_template(server):
    tokens = chat(server, reasoning_effort="low", documents=[{"text": "fox"}])["prompt"]
    assert (
        fetch_json(f"{server[0]}/detokenize", {"tokens": tokens})[1]["prompt"] == "low|fox|a<think>"
    )


def test_thinking_ends_at_its_budget_and_may_be_left_out(server):
    fields = {"reasoning_effort": "high", "thinking_token_budget": 5, "max_tokens": 30}
    fields |= {"structured_outputs": {"choice": ["yes"]}, "logit_bias": {THINK_END: -100}}
    choice = chat(server, **fields)
    assert choice["token_ids"].index(THINK_END) == 5
    assert choice["message"]["reasoning"] and choice["message"]["content"] == "yes"
    assert chat(server, **fields, include_reasoning=False)["message"] == {
        "role": "assistant",
        "content": "yes",
    }


def test_log_probabilities_of_named_tokens_by_id(server):
    def listed(**fields):
        choice = chat(server, logprobs=True, return_tokens_as_token_ids=True, **fields)
        entries = choice["logprobs"]["content"][0]["top_logprobs"]
        return {entry["token"]: entry["logprob"] for entry in entries}

    best = listed(top_logprobs=20)
    names = [*best][3::5]
    named = listed(logprob_token_ids=[int(name.removeprefix("token_id:")) for name in names])
    assert named == {name: best[name] for name in names}


def test_a_field_that_has_no_effect_is_logged_once_as_text(server):
    for _ in range(2):
        chat(server, id_slot=2, stream_options={"x\nERROR y": 1})
    log = server[1].read_text()
    assert log.count("'id_slot' has no effect") == 1
    assert log.count("'stream_options.x\\nERROR y' has no effect") == 1


def test_a_prompt_is_truncated_or_filled_in(server):
    def prompt_of(**fields):
        body = {"max_tokens": 1, "return_token_ids": True, **fields}
        return fetch_json(f"{server[0]}/v1/completions", body)[1]["choices"][0]["prompt_token_ids"]

    assert prompt_of(prompt=[5, 6, 7], truncate_prompt_tokens=2) == [6, 7]
    assert prompt_of(prompt=[5, 6, 7], truncate_prompt_tokens=2, truncation_side="right") == [5, 6]
    assert len(prompt_of(prompt="a" * 9000, truncate_prompt_tokens=-1)) == 1023
    filling = prompt_of(prompt="<|fim_prefix|>a<|fim_suffix|>b<|fim_middle|>")
    assert (prompt_of(prompt="a", suffix="b"), len(filling)) == (filling, 5)
