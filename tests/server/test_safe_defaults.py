"""A server keeps clients apart, and does what a flag or a field says or else refuses it."""

import http.client
import json
import signal
import urllib.parse
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.checkpoints import edited_copy, random_prompt
from tests.support.client import begin, fetch, fetch_json
from tests.support.command import patched, ritorno, serving, wait_for
from tests.support.encoders import save_tiny_encoder

ONE, TWO = ({"Authorization": f"Bearer {key}"} for key in ("one", "two"))
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
TOOL = {"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}
UNIQUE = {"type": "array", "uniqueItems": True}


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    flags = "--allowed-hosts", "llm.example", "--api-key", "one", "two"
    with serving(tmp_path_factory.mktemp("keyed") / "log", tiny, *flags) as (url, _):
        yield url


@pytest.mark.parametrize(
    ("host", "status"),
    [("localhost:1", 200), ("[::1]", 200), ("LLM.example:80", 200), ("evil.example", 403)],
)
def test_a_loopback_server_answers_only_to_its_own_names(keyed, host, status):
    assert fetch(f"{keyed}/v1/models", headers=ONE | {"Host": host})[0] == status


def test_each_key_has_its_own_prefixes_and_responses(keyed):
    def cached(key, **more):
        body = {"prompt": random_prompt(70), "max_tokens": 1, **more}
        usage = fetch_json(f"{keyed}/v1/completions", body, key)[1]["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(ONE), cached(ONE), cached(TWO, cache_salt="0 "), cached(TWO)] == [0, 64, 0, 0]
    stored = fetch_json(f"{keyed}/v1/responses", {"input": "a", "max_output_tokens": 2}, ONE)[1]
    path = f"{keyed}/v1/responses/{stored['id']}"
    assert [fetch(path, headers=key)[0] for key in (ONE, TWO)] == [200, 404]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"guided_json": {}}, "guided_json"),
        ({"repeat_penalty": 1.2}, "repetition_penalty"),
        ({"typical_p": 0.5}, "typical_p"),
        ({"dry_multiplier": 0.8}, "dry_multiplier"),
        ({"xtc_probability": 0.5}, "xtc_probability"),
        ({"documents": [{"text": "a"}]}, "documents"),
        ({"structured_outputs": {"json": UNIQUE}}, "uniqueItems"),
        (
            {
                "tools": [TOOL],
                "tool_choice": "required",
                "response_format": {"type": "json_object"},
            },
            "response_format",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_would_be_dropped_is_refused_by_name(keyed, fields, named):
    status, body = fetch_json(f"{keyed}/v1/chat/completions", CHAT | fields, ONE)
    assert (status, named in body["error"]["message"]) == (400, True)


def test_llama_cpps_neutral_values_are_taken(keyed):
    fields = {"repeat_penalty": 1, "typical_p": 1, "dry_multiplier": 0, "dry_base": 1.75}
    body = CHAT | fields | {"max_tokens": -1, "structured_outputs": {"choice": ["a b c d"]}}
    reply = fetch_json(f"{keyed}/v1/chat/completions", body, ONE)[1]
    assert reply["choices"][0]["message"]["content"] == "a b c d"


def test_flags_that_turn_something_off_act(tiny, tmp_path):
    names = "enable-prompt-tokens-details", "enable-tokenizer-info-endpoint"
    names += "trust-request-mm-kwargs", "enable-auto-tool-choice", "enable-server-load-tracking"
    flags = [f"--no-{name}" for name in names]
    flags += "--scheduling-policy", "fcfs", "--structured-outputs-config.disable_any_whitespace"
    with serving(tmp_path / "log", "-m", tiny, "-c", 200, *flags, "true") as (url, _):
        chat = f"{url}/v1/chat/completions"
        assert fetch_json(f"{url}/v1/models")[1]["data"][0]["max_model_len"] == 200
        assert fetch_json(chat, CHAT)[1]["usage"]["prompt_tokens_details"] is None
        assert [fetch(f"{url}/{path}")[0] for path in ("tokenizer_info", "load")] == [404, 404]
        for fields in {"priority": -1}, {"tools": [TOOL]}, {"mm_processor_kwargs": {"a": 1}}:
            assert "--" in fetch_json(chat, CHAT | fields)[1]["error"]["message"]
        schema = {"type": "array", "items": {"const": 1}, "minItems": 3, "maxItems": 3}
        body = CHAT | {"max_tokens": 50, "structured_outputs": {"json": schema}}
        assert fetch_json(chat, body)[1]["choices"][0]["message"]["content"] == "[1,1,1]"


def test_a_key_is_never_taken_for_the_model(capsys, caplog):
    outcome = ritorno(capsys, "serve", "--api-key", "k1", "team/secret")
    assert (outcome.code, "may be a key or the model" in outcome.err) == (1, True)
    assert "secret" not in outcome.err + caplog.text


@pytest.mark.parametrize("side", ["left", "right"])
def test_truncation_keeps_added_tokens_in_the_prompt_and_out_of_the_echo(tiny, tmp_path, side):
    folder = edited_copy(tiny, tmp_path / "model")
    marked = save_tiny_encoder(tmp_path / "marked", "bert") / "tokenizer.json"
    (folder / "tokenizer.json").write_bytes(marked.read_bytes())
    body = {"prompt": "the quick brown fox jumps", "max_tokens": 0, "echo": True}
    body |= {"truncate_prompt_tokens": 4, "truncation_side": side, "return_token_ids": True}
    with serving(tmp_path / "log", folder) as (url, _):
        (choice,) = fetch_json(f"{url}/v1/completions", body)[1]["choices"]
    first, _, _, last = choice["prompt_token_ids"]
    assert (first, last) == (0, 2)
    assert choice["text"] and choice["text"] in body["prompt"]


def test_the_fingerprint_follows_the_weights(keyed, tiny, tmp_path):
    def fingerprint(url):
        return fetch_json(f"{url}/v1/chat/completions", CHAT, ONE)[1]["system_fingerprint"]

    file = edited_copy(tiny, tmp_path) / "model.safetensors"
    with serving(tmp_path / "log", tmp_path) as (url, _):
        assert fingerprint(url) == fingerprint(keyed)
    file.write_bytes(file.read_bytes()[:-4] + bytes(4))
    with serving(tmp_path / "log", tmp_path) as (url, _):
        assert fingerprint(url) != fingerprint(keyed)


def test_a_forced_shutdown_says_so_to_the_operator_and_to_each_client(tiny, tmp_path):
    log, body = tmp_path / "log", {"prompt": "a", "max_tokens": 99, "ignore_eos": True}
    slow = patched("time.sleep(8 * bool(self.scheduler.running))")
    with serving(log, tiny, program=slow) as (url, process), ThreadPoolExecutor(1) as pool:
        stream = begin(url, body | {"stream": True}).getresponse()
        assert stream.readline().startswith(b"data: ")
        report = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
        report.request("GET", "/graphs")
        status = pool.submit(lambda: report.getresponse().status)
        assert fetch(f"{url}/health")[0] == 200
        process.send_signal(signal.SIGINT)
        wait_for(lambda: "Ctrl-C again ends them now" in log.read_text())
        process.send_signal(signal.SIGINT)
        frames = [line for line in stream if line.startswith(b"data: {")]
        assert "shut down" in json.loads(frames[-1][6:])["error"]["message"]
        assert status.result() == 503
    assert "Traceback" not in log.read_text()
