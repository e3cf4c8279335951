"""The routes of a real server, through the openai client."""

import json
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata

import openai
import pytest

from ritorno.server.answer import finite
from tests.support.checkpoints import SMOLLM2, oracle_logprobs, random_prompt
from tests.support.client import fetch, fetch_json
from tests.support.command import serving

MESSAGES = [{"role": "user", "content": "the fox"}]
SEEDED = {"model": "tiny", "seed": 5, "max_tokens": 20}
LONG = {"extra_body": {"ignore_eos": True, "return_token_ids": True}}


def test_a_real_model_streams_a_sensible_reply_from_replayed_graphs(tmp_path):
    with serving(tmp_path / "log", SMOLLM2) as (url, _):
        client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
        messages = [{"role": "user", "content": "What is the capital of France?"}]
        chunks = client.chat.completions.create(
            model=SMOLLM2, messages=messages, temperature=0, max_tokens=30, stream=True
        )
        pieces = [chunk.choices[0].delta.content for chunk in chunks]
        steps = fetch_json(f"{url}/graphs")[1]["steps"]
    assert "Paris" in "".join(pieces)
    assert 1 < steps["replayed"] == steps["total"] <= len(pieces)


def test_models_and_health(client, url, tiny):
    (model,) = client.models.list()
    assert (model.id, model.root, model.max_model_len) == ("tiny", str(tiny), 300)
    assert fetch(f"{url}/health")[0] == 200


def test_tokenize_and_detokenize(client, url):
    _, plain = fetch_json(f"{url}/tokenize", {"prompt": "the é fox", "return_token_strs": True})
    assert plain["count"] == len(plain["tokens"]) == len(plain["token_strs"])
    assert fetch_json(f"{url}/detokenize", plain) == (200, {"prompt": "the é fox"})
    assert fetch(f"{url}/detokenize", {"tokens": [10**6]})[0] == 400
    reply = client.chat.completions.create(**SEEDED, **LONG, messages=MESSAGES)
    _, chat = fetch_json(f"{url}/tokenize", {"model": "tiny", "messages": MESSAGES})
    assert (chat["tokens"], chat["max_model_len"]) == (reply.prompt_token_ids, 300)
    assert fetch_json(f"{url}/tokenizer_info")[1]["eos_token"] == "</s>"
    assert fetch_json(f"{url}/version")[1] == {"version": metadata.version("ritorno")}


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    request = SEEDED | LONG | {"messages": MESSAGES, "n": 2, "logprobs": True, "top_logprobs": 3}
    whole = client.chat.completions.create(**request)
    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    for choice in whole.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.delta.content for part in own) == choice.message.content
        assert [part.delta.role for part in own] == ["assistant"] + [None] * 19
        assert [part.finish_reason for part in own] == [None] * 19 + ["length"]
        assert [entry for part in own for entry in part.logprobs.content] == choice.logprobs.content
        assert [token for part in own for token in part.token_ids] == choice.token_ids
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {3}
    assert whole.choices[0].token_ids != whole.choices[1].token_ids
    assert (last.choices, last.usage.completion_tokens) == ([], 40)
    assert last.usage.prompt_tokens == whole.usage.prompt_tokens == len(whole.prompt_token_ids)


def test_the_frames_of_a_stream(url):
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = {"prompt": [5, 6], "max_tokens": 3, "ignore_eos": True, "stop": None, "novel_key": 1}
    _, data = fetch(f"{url}/v1/completions", body | {"stream": True, "stream_options": options})
    *frames, done, nothing = data.split(b"\n\n")
    assert (done, nothing) == (b"data: [DONE]", b"")
    chunks = [json.loads(frame.removeprefix(b"data: ")) for frame in frames]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert [len(chunk["choices"]) for chunk in chunks] == [1, 1, 1, 0]


def test_a_stop_that_spans_tokens_is_never_sent(client):
    request = SEEDED | LONG | {"prompt": "the"}
    pieces = [chunk.choices[0].text for chunk in client.completions.create(**request, stream=True)]
    text, stop = "".join(pieces), "".join(pieces[8:12])[1:]
    whole = client.completions.create(**request, stop=[stop]).choices[0]
    chunks = list(client.completions.create(**request, stop=[stop], stream=True))
    assert whole.text == "".join(chunk.choices[0].text for chunk in chunks) == text.split(stop)[0]
    assert whole.finish_reason == chunks[-1].choices[0].finish_reason == "stop"


@pytest.mark.parametrize(("length", "max_tokens"), [(300, 0), (70, 1), (1, 0)])
def test_echo_scores_each_token_as_transformers_does_also_after_a_prefix_hit(
    client, tiny, length, max_tokens
):
    prompt = random_prompt(length)
    client.completions.create(model="tiny", prompt=prompt, max_tokens=0)
    response = client.completions.create(
        model="tiny", prompt=[prompt], max_tokens=max_tokens, echo=True, logprobs=2
    )
    lists, (expected,) = response.choices[0].logprobs, oracle_logprobs(tiny, [prompt])
    assert len(lists.tokens) == len(lists.text_offset) == length + max_tokens
    assert (lists.token_logprobs[0], lists.top_logprobs[0]) == (None, None)
    assert lists.token_logprobs[1:length] == pytest.approx(
        [expected[at, token] for at, token in enumerate(prompt[1:])], abs=1e-3
    )
    for at in range(1, length + max_tokens):
        assert lists.top_logprobs[at][lists.tokens[at]] == lists.token_logprobs[at]
        assert max(lists.top_logprobs[at].values()) == pytest.approx(
            expected[at - 1].max(), abs=1e-3
        )


def test_echo_offsets_point_into_the_text(client):
    (choice,) = client.completions.create(
        model="tiny", prompt="the é fox", max_tokens=0, echo=True, logprobs=0
    ).choices
    assert choice.text == "the é fox"
    assert choice.text[choice.logprobs.text_offset[-1] :] == choice.logprobs.tokens[-1]


def test_several_prompts_with_several_choices(client):
    response = client.completions.create(**SEEDED, **LONG, prompt=["the", "the dog", "the"], n=2)
    texts = [choice.token_ids for choice in response.choices]
    assert [choice.index for choice in response.choices] == [*range(6)]
    assert texts[:2] == texts[4:] != texts[2:4]
    assert response.usage.completion_tokens == 120


def test_prompt_logprobs_and_cached_tokens(url):
    body = {"prompt": random_prompt(70, seed=3), "max_tokens": 1}
    _, first = fetch_json(f"{url}/v1/completions", body | {"prompt_logprobs": 1})
    _, second = fetch_json(f"{url}/v1/completions", body)
    entries = first["choices"][0]["prompt_logprobs"]
    assert entries[0] is None
    assert all(
        str(token) in entry for token, entry in zip(body["prompt"][1:], entries[1:], strict=True)
    )
    assert second["usage"]["prompt_tokens_details"] == {"cached_tokens": 64}
    assert fetch(f"{url}/reset_prefix_cache", {})[0] == 200
    _, third = fetch_json(f"{url}/v1/completions", body)
    assert third["usage"]["prompt_tokens_details"] == {"cached_tokens": 0}


def test_a_log_probability_of_minus_infinity_is_valid_json():
    assert [finite(float(value)) for value in ("-inf", "nan", "-1.5")] == [-9999, -9999, -1.5]


def test_seeded_replies_are_the_same_alone_and_under_load_among_bad_requests(client, url):
    def ask(seed):
        if seed % 5 == 4:
            return fetch(f"{url}/v1/completions", {"prompt": [10**6]})[0]
        request = SEEDED | {"seed": seed, "max_tokens": 100, "prompt": random_prompt(40, seed)}
        return client.completions.create(**request, **LONG).choices[0].token_ids

    alone = [ask(seed) for seed in range(30)]
    with ThreadPoolExecutor(30) as pool:
        assert list(pool.map(ask, range(30))) == alone


COMPLETION, CHAT = "/v1/completions", "/v1/chat/completions"
IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]


@pytest.mark.parametrize(
    ("route", "body", "param", "message"),
    [
        (COMPLETION, b"{", None, "not valid JSON"),
        (COMPLETION, b"[1]", None, "JSON object"),
        (COMPLETION, b'{"prompt": "\xff"}', None, "not valid JSON"),
        (COMPLETION, b'{"prompt": "a\\ud800b c d e"}', None, "surrogate"),
        (COMPLETION, b'{"prompt": "a\\ud800"}', None, "surrogate"),
        pytest.param(COMPLETION, b"[" * 100_000, None, "nested too deeply", id="nesting"),
        (COMPLETION, {}, "prompt", "required"),
        (COMPLETION, {"prompt": ""}, "prompt", "empty"),
        (COMPLETION, {"prompt": []}, "prompt", "empty"),
        (COMPLETION, {"prompt": [1, "a"]}, "prompt", "token ids"),
        (COMPLETION, {"prompt": [-1]}, "prompt", "token id -1"),
        (COMPLETION, {"prompt": ["a"] * 1025}, "prompt", "1,024"),
        (COMPLETION, {"prompt": "a", "n": 10**9}, "n", "from 1 to 128"),
        (COMPLETION, {"prompt": "a", "max_tokens": 10**30}, "max_tokens", "--max-model-len is 300"),
        (COMPLETION, {"prompt": "a", "temperature": "hot"}, "temperature", "valid number"),
        (COMPLETION, {"prompt": "a", "logit_bias": {"999": 1}}, "logit_bias", "token id 999"),
        (
            COMPLETION,
            {"prompt": "a", "structured_outputs": {"regex": "a("}},
            "structured_outputs",
            "not valid",
        ),
        (COMPLETION, {"prompt": "a", "guided_other": "a"}, "guided_other", "not supported"),
        (
            COMPLETION,
            {"prompt": "a", "structured_outputs": {"choice": []}},
            None,
            "choice cannot be []",
        ),
        (
            COMPLETION,
            {"prompt": "a", "structured_outputs": {"regex": "a" * 2**20}},
            "structured_outputs",
            "is over",
        ),
        (COMPLETION, {"prompt": "a", "x": json.loads("[" * 100 + "]" * 100)}, None, "100 levels"),
        (CHAT, {"messages": []}, "messages", "empty"),
        (CHAT, {"messages": [{"content": "a"}]}, "messages", "role"),
        (CHAT, {"messages": IMAGE}, "messages", "'image_url' is not supported"),
        (CHAT, {"messages": MESSAGES, "top_logprobs": 21}, "top_logprobs", "from 0 to 20"),
        (CHAT, {"messages": MESSAGES, "tools": [{"type": "function"}]}, "tools", "with a name"),
        (CHAT, {"messages": MESSAGES, "tools": [{"type": "custom"}]}, "tools", "'custom'"),
        (COMPLETION, {"prompt": "a", "suffix": "b"}, "suffix", "fill-in-the-middle"),
        (COMPLETION, {"prompt": "a", "allowed_token_ids": []}, "allowed_token_ids", "empty"),
        (
            COMPLETION,
            {"prompt": "a " * 400},
            "prompt",
            "This model's maximum context length is 300",
        ),
        (CHAT, {"messages": MESSAGES, "tool_choice": "required"}, "tool_choice", "no tools"),
        (
            CHAT,
            {"messages": MESSAGES, "response_format": {"type": "json_schema"}, "stream": True},
            "response_format",
            "no json_schema.schema",
        ),
    ],
)
def test_a_bad_request_gets_a_400_that_names_the_cause(url, route, body, param, message):
    status, content = fetch_json(url + route, body)
    assert (status, content["error"].keys()) == (400, {"message", "type", "param", "code"})
    assert content["error"]["param"] == param
    assert message in content["error"]["message"]


def test_errors_that_clients_look_for(client, url):
    with pytest.raises(openai.BadRequestError) as refusal:
        client.completions.create(model="tiny", prompt=[5] * 301, stream=True)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.NotFoundError, match="'other' is not served"):
        client.completions.create(model="other", prompt="a")
    assert fetch_json(f"{url}/v1/nothing")[1]["error"]["type"] == "not_found_error"
    assert fetch(url + COMPLETION, b" " * (64 * 2**20 + 1))[0] == 413
