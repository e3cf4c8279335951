"""A costly request slows or fails only itself."""

import json
from collections import Counter

import psutil
import pytest

from tests.support.checkpoints import random_prompt, with_tensor_value
from tests.support.client import begin, fetch, fetch_json, metrics, steps
from tests.support.command import patched, serving, wait_for
from tests.support.heavy import AMBIGUOUS_GRAMMAR, chained_rules, chained_schema

SMALL = {"prompt": "the fox", "max_tokens": 1, "seed": 1, "logprobs": 5}
LONG_CONTEXT = "--hf-overrides.max_position_embeddings", 65_536
# Logs the number of each step that starts with a request of one token in the engine.
COUNTING = patched(
    "self.count = getattr(self, 'count', 0) + 1; time.sleep(0.01); "
    "any(one.request.max_tokens == 1 for one in self.scheduler._by_id.values()) "
    "and print('holds', self.count, file=__import__('sys').stderr)"
)


def complete(url, body):
    status, reply = fetch_json(f"{url}/v1/completions", body)
    assert status == 200, reply
    return reply["choices"]


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    log = tmp_path_factory.mktemp("isolation") / "log"
    with serving(log, tiny, *LONG_CONTEXT, program=COUNTING) as (url, process):
        yield url, psutil.Process(process.pid), log
    assert "Traceback" not in log.read_text()


def grammar_processes(process):
    return {child for launcher in process.children() for child in launcher.children()}


@pytest.mark.parametrize(
    "large",
    [
        {"prompt": "a", "n": 128},
        {"prompt": [random_prompt(200, seed) for seed in range(512)]},
        {"prompt": random_prompt(60_000)},
        {
            "prompt": "a",
            "n": 16,
            "structured_outputs": {"grammar": AMBIGUOUS_GRAMMAR},
            "logit_bias": {2: -100},
        },
    ],
    ids=["choices", "prompts", "tokens", "grammar"],
)
def test_a_small_request_starts_within_a_few_steps_of_any_large_one(server, large):
    url, _, log = server
    alone, before = complete(url, SMALL), steps(url)
    connection = begin(url, large | {"max_tokens": 2000, "ignore_eos": True})
    wait_for(lambda: steps(url) > before + 4)
    held = log.read_text().count("holds")
    assert complete(url, SMALL) == alone
    assert log.read_text().count("holds") - held <= 2
    assert metrics(url)["vllm:num_requests_running"] > 0
    connection.close()
    wait_for(lambda: metrics(url)["vllm:kv_cache_usage_perc"] == 0)


@pytest.mark.parametrize(
    ("constraint", "refusal"),
    [
        ({"json": chained_schema(1000)}, None),
        ({"grammar": chained_rules(3000)}, None),
        ({"json": chained_schema(12_000)}, "MiB of"),
        ({"grammar": chained_rules(40_000)}, "too complex"),
        ({"grammar": "start: " + "(" * 200_000 + '"a"' + ")" * 200_000}, "too complex"),
        ({"regex": "((a{1000}){1000}){1000}(" + "a?" * 100_000 + ")"}, "too complex"),
    ],
    ids=["schema", "rules", "longer schema", "more rules", "brackets", "pattern"],
)
def test_no_grammar_kills_the_server(server, constraint, refusal):
    body = SMALL | {"max_tokens": 8, "structured_outputs": constraint}
    status, data = fetch(f"{server[0]}/v1/completions", body)
    assert status == (400 if refusal else 200), data
    assert (refusal or "choices") in data.decode()
    assert complete(server[0], SMALL | {"structured_outputs": {"choice": ["a"]}})[0]["text"] == "a"


def test_equal_grammars_are_compiled_once(server):
    url, process, _ = server
    before = grammar_processes(process)
    body = {"max_tokens": 2, "structured_outputs": {"json": {"enum": ["once"]}}}
    assert len(complete(url, body | {"prompt": ["a"] * 1000})) == 1000
    complete(url, body | {"prompt": "b"})
    assert len(grammar_processes(process) - before) == 1


def test_a_prompt_is_scored_once_for_all_its_choices(server):
    def computed_tokens():
        histogram = fetch_json(f"{server[0]}/graphs")[1]["histogram"]
        return sum(int(size) * count for kind in histogram.values() for size, count in kind.items())

    body = SMALL | {"prompt": random_prompt(2000), "prompt_logprobs": 2}
    (alone,), before = complete(server[0], body), computed_tokens()
    choices = complete(server[0], body | {"n": 32})
    assert [choice["prompt_logprobs"] for choice in choices] == [alone["prompt_logprobs"]] * 32
    assert computed_tokens() - before < 2 * 2000


def test_a_long_prefill_takes_less_of_a_shared_step_as_its_context_grows(server):
    url = server[0]

    def mixed_steps():
        report = fetch_json(f"{url}/graphs")[1]
        return Counter(report["histogram"]["mixed"] | report["steps"]["eager"])

    beside = begin(url, {"prompt": "a", "max_tokens": 60_000, "ignore_eos": True})
    wait_for(lambda: metrics(url)["vllm:num_requests_running"] == 1)
    before = mixed_steps()
    complete(url, SMALL | {"prompt": random_prompt(3000, seed=1)})
    sizes = mixed_steps() - before
    beside.close()
    wait_for(lambda: metrics(url)["vllm:kv_cache_usage_perc"] == 0)
    assert sizes.pop("long_prefill") > 2 * 3000 / (512 // 4)
    assert max(map(int, sizes)) == 1 + 512 // 4


@pytest.mark.parametrize("ending", ["resume", "kill"])
def test_a_stalled_grammar_holds_up_nobody_and_its_reply_survives(server, ending):
    url, process, _ = server
    before = grammar_processes(process)
    body = SMALL | {
        "max_tokens": 30,
        "n": 2,
        "structured_outputs": {"regex": f"[a-z ]{{40}}{ending}"},
    }
    expected = complete(url, body)
    (stalled,) = grammar_processes(process) - before
    stalled.suspend()
    try:
        waiting = begin(url, body)
        wait_for(lambda: metrics(url)["vllm:num_requests_running"] == 2)
        assert complete(
            url, SMALL | {"max_tokens": 20, "structured_outputs": {"choice": ["the lazy dog"]}}
        )
        assert metrics(url)["vllm:num_requests_running"] == 2
    finally:
        getattr(stalled, ending)()
    assert json.load(waiting.getresponse())["choices"] == expected


def test_logits_that_are_not_finite_end_that_request_alone(tiny, tmp_path):
    """The embedding of the token 7 has a NaN."""
    folder = with_tensor_value(tiny, tmp_path / "nan", "model.embed_tokens.weight", 7, float("nan"))
    sound = {"prompt": [5, 6], "max_tokens": 200, "seed": 1, "logit_bias": {7: -100, 2: -100}}
    with serving(tmp_path / "log", folder, program=patched("time.sleep(0.005)")) as (url, _):
        expected = complete(url, sound)
        beside = begin(url, sound)
        for fields in (
            {},
            {"structured_outputs": {"choice": ["yes", "no"]}},
            {"max_tokens": 0, "echo": True, "logprobs": 0},
        ):
            status, reply = fetch_json(f"{url}/v1/completions", {"prompt": [7, 5], **fields})
            assert (status, reply["error"]["code"]) == (500, "logits_not_finite")
        stream = fetch(f"{url}/v1/completions", {"prompt": [7], "stream": True})[1]
        assert b'data: {"error":{"message":"the model\'s logits are not finite' in stream
        assert json.load(beside.getresponse())["choices"] == expected
        assert metrics(url, finished_reason="error")["vllm:request_success_total"] == 4
    assert (tmp_path / "log").read_text().count("failed: the model's logits are not finite") == 4
