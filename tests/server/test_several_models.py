"""A chat model with adapters, an embedder and a reranker in one server."""

import io
import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from ritorno import LLM, RitornoError, SamplingParams
from ritorno.core.config import EngineConfig
from ritorno.devices.cpu.backend import CpuBackend
from ritorno.engine.models import locate_checkpoint
from ritorno.engine.startup import load_engines
from tests.support.adapters import save_adapter
from tests.support.client import begin, fetch, fetch_json, metrics
from tests.support.command import after, ritorno, serving, wait_for
from tests.support.encoders import TEXTS, save_tiny_embedder, save_tiny_encoder, scores, vectors
from tests.support.models import small_llm

_THREADS = 16
GREEDY = {"prompt": [5] * 40, "temperature": 0, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    save_tiny_embedder(folder, "bert")
    save_tiny_encoder(folder / "reranker", "bert", "ForSequenceClassification")
    for seed, name in enumerate("ab"):
        save_adapter(tiny, folder / name, seed)
    return folder


@pytest.fixture(scope="module")
def server(tiny, folder):
    (folder / "config.yaml").write_text(f"""
threads: {_THREADS}
models:
  - model: {tiny}
    served-model-name: chat
    enable-lora: true
    lora-modules: [a={folder / "a"}]
  - {{model: {folder / "embedder"}, served-model-name: embed}}
  - {{model: {folder / "reranker"}, served_model_name: [rerank, judge], max-model-len: 200}}
""")
    program = after("import os; os.environ['VLLM_ALLOW_RUNTIME_LORA_UPDATING'] = '1'")
    with serving(folder / "log", "--config", folder / "config.yaml", program=program) as served:
        yield served
    assert "Traceback" not in (folder / "log").read_text()


@pytest.fixture
def several(server):
    return server[0]


def test_each_model_is_listed_and_has_its_own_metrics_and_graphs(several):
    cards = fetch_json(f"{several}/v1/models")[1]["data"]
    assert [(one["id"], one["task"], one["parent"]) for one in cards][:5] == [
        ("chat", "generate", None),
        ("a", "generate", "chat"),
        ("embed", "embed", None),
        ("rerank", "score", None),
        ("judge", "score", None),
    ]

    def counts():
        return [
            (
                metrics(several, model_name=name)["vllm:prompt_tokens_total"],
                fetch_json(f"{several}/graphs?model={name}")[1]["steps"]["replayed"],
            )
            for name in ("chat", "embed")
        ]

    chat, (tokens, steps) = counts()
    assert fetch(f"{several}/v1/embeddings", {"input": [[5, 6, 7], [8]]})[0] == 200
    assert counts() == [chat, (tokens + 4, steps + 1)]


def test_the_models_share_one_pool_of_threads(server):
    threads = psutil.Process(server[1].pid).num_threads()
    assert _THREADS <= threads < 2 * _THREADS


def test_embeddings_are_those_of_the_python_interface_beside_a_chat(several, folder):
    expected = vectors(LLM(folder / "embedder"), TEXTS)
    client = openai.OpenAI(base_url=f"{several}/v1", api_key="unused", max_retries=0)
    chat = begin(several, GREEDY | {"model": "chat", "max_tokens": 900, "n": 64})
    with client, ThreadPoolExecutor(4) as pool:
        wait_for(lambda: fetch_json(f"{several}/load")[1]["server_load"])
        for form in (openai.omit, "float"):
            replies = pool.map(
                lambda text, form=form: client.embeddings.create(
                    model="embed", input=text, encoding_format=form
                ),
                TEXTS,
            )
            assert [reply.data[0].embedding for reply in replies] == expected
    assert fetch_json(f"{several}/load")[1]["server_load"] == 1, "they waited for the chat"
    chat.close()
    wait_for(lambda: not fetch_json(f"{several}/load")[1]["server_load"])


def test_the_routes_that_score(several, folder):
    documents = TEXTS[:3]
    expected = scores(LLM(folder / "reranker"), "fox", documents)
    for path in ("/score", "/v1/score"):
        data = fetch_json(several + path, {"text_1": "fox", "text_2": documents})[1]["data"]
        assert [one["score"] for one in data] == expected
    best = sorted(zip(expected, documents, strict=True), reverse=True)[:2]
    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        results = fetch_json(several + path, {"query": "fox", "documents": documents, "top_n": 2})
        ranked = [
            (one["relevance_score"], one["document"]["text"]) for one in results[1]["results"]
        ]
        assert ranked == best
    cosine = {"model": "embed", "queries": "fox", "documents": "fox"}
    assert fetch_json(f"{several}/score", cosine)[1]["data"][0]["score"] == pytest.approx(1)


def test_each_side_of_a_pair_can_be_cut_and_an_input_type_needs_no_prompt(several):
    def score(query, document, **fields):
        body = {"query": query, "documents": [document], **fields}
        return fetch_json(f"{several}/v1/rerank", body)[1]["results"][0]["relevance_score"]

    assert score("xyz", "zzxy", max_tokens_per_query=1, max_tokens_per_doc=2) == score("x", "zz")
    bodies = {"input": "a"}, {"input": "a", "input_type": "query"}
    plain, typed = (fetch_json(f"{several}/v1/embeddings", body)[1]["data"] for body in bodies)
    assert plain == typed


def test_the_commands_work_with_a_server_of_several_models(several, capsys, monkeypatch):
    report = ritorno(capsys, "graphs", "report", several).out
    assert re.findall(r"The model '(\w+)'", report) == ["chat", "embed", "rerank"]
    plan = "graphs", "plan", several, "--max-graphs", 4
    assert "--model picks one" in ritorno(capsys, *plan).err
    sizes = "--random-input-len", 9, "--random-output-len", 2, "--num-prompts", 2
    assert ritorno(capsys, "bench", "serve", "--base-url", several, *sizes).code == 0
    assert "capture_sizes" in ritorno(capsys, *plan, "--model", "chat").out
    monkeypatch.setattr("sys.stdin", io.StringIO("the fox\n"))
    said = ritorno(capsys, "chat", "--url", f"{several}/v1", "--max-tokens", 5, "--temperature", 0)
    body = {"messages": [{"role": "user", "content": "the fox"}], "max_tokens": 5, "temperature": 0}
    (choice,) = fetch_json(f"{several}/v1/chat/completions", body)[1]["choices"]
    assert said.out == choice["message"]["content"] + "\n"


def test_a_batch_takes_the_servers_config(several, folder, tmp_path, capsys):
    asked = {"completions": GREEDY | {"model": "a"}, "embeddings": {"input": "a"}}
    lines = [{"custom_id": key, "url": f"/v1/{key}", "body": body} for key, body in asked.items()]
    (tmp_path / "in").write_text(json.dumps(lines))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    ritorno(capsys, "run-batch", *files, "--config", folder / "config.yaml", "--threads", 2)
    records = [*map(json.loads, (tmp_path / "out").read_text().splitlines())]
    assert len(records) == 2
    for record in records:
        served = fetch_json(f"{several}/v1/{record['custom_id']}", asked[record["custom_id"]])[1]
        key = "data" if "data" in served else "choices"
        assert record["response"]["body"][key] == served[key]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("embeddings", {"input": "x" * 500}, 400, "text 0 has 502 tokens; --max-model-len is 400"),
        ("embeddings", {"input": []}, 400, "text 0 is empty"),
        ("embeddings", {"input": ["a"] * 2049}, 400, "2,048"),
        ("embeddings", {"input": [9999]}, 400, "outside the vocabulary"),
        ("embeddings", {"input": "a", "dimensions": 73}, 400, "is_matryoshka"),
        ("embeddings", {"input": "a", "model": "chat"}, 400, "'chat' is served to generate"),
        ("completions", {"prompt": "a", "model": "embed"}, 400, "'embed' is served to embed"),
        ("completions", {"prompt": "a", "model": "z"}, 404, "'chat', 'embed', 'rerank' are"),
        ("rerank", {"query": "a", "documents": [1]}, 400, "must be texts"),
        ("score", {"queries": ["a", "b"], "documents": ["c"]}, 400, "2 queries and 1 documents"),
        ("load_lora_adapter", {"lora_name": "embed", "lora_path": "/none"}, 400, "does not exist"),
        ("unload_lora_adapter", {"lora_name": "chat"}, 400, "not an adapter"),
    ],
)
def test_a_bad_request_names_its_cause(several, path, body, status, message):
    answer = fetch_json(f"{several}/v1/{path}", body)
    assert (answer[0], message in answer[1]["error"]["message"]) == (status, True), answer


def test_an_adapter_is_loaded_replaced_and_unloaded_with_no_capture(several, tiny, folder):
    def complete():
        body = GREEDY | {"model": "new", "return_token_ids": True, "cache_salt": "unused so far"}
        reply = fetch_json(f"{several}/v1/completions", body)[1]
        return reply["choices"][0]["token_ids"], reply["usage"]["prompt_tokens_details"]

    def load(name, **more):
        body = {"lora_name": "new", "lora_path": str(folder / name), **more}
        return fetch(f"{several}/v1/load_lora_adapter", body)[0]

    llm = small_llm(tiny, enable_lora=True, lora_modules=[f"{n}={folder / n}" for n in "ab"])
    params = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
    results = llm.generate([GREEDY["prompt"]] * 2, params, lora_request=["a", "b"])
    first, second = (result.outputs[0].token_ids for result in results)
    captured = fetch_json(f"{several}/graphs")[1]["capture_seconds"]
    assert (load("a"), complete()) == (200, (first, {"cached_tokens": 0}))
    assert (load("b"), complete()) == (400, (first, {"cached_tokens": 32}))
    assert (load("b", load_inplace=True), complete()) == (200, (second, {"cached_tokens": 0}))
    assert fetch(f"{several}/v1/unload_lora_adapter", {"lora_name": "new"})[0] == 200
    assert fetch(f"{several}/v1/completions", GREEDY | {"model": "new"})[0] == 404
    assert fetch_json(f"{several}/graphs")[1]["capture_seconds"] == captured
    assert first != second


def test_adapters_cannot_be_changed_unless_that_is_allowed(url):
    assert fetch(f"{url}/v1/load_lora_adapter", {"lora_name": "a", "lora_path": "."})[0] == 403


def test_models_that_do_not_fit_say_what_each_needs(tiny, folder, monkeypatch):
    monkeypatch.setattr(CpuBackend, "available_bytes", lambda _: 30_000_000)
    configs = [
        EngineConfig.from_flags(model, **flags)
        for model, flags in ((tiny, {"kv_cache_memory_bytes": "29m"}), (folder / "embedder", {}))
    ]
    each = "; ".join(rf"{re.escape(config.model)} needs [\d.]+ Mi?B" for config in configs)
    with pytest.raises(RitornoError, match=f"the models do not fit in .*: {each}"):
        load_engines([(config, locate_checkpoint(config)) for config in configs])


def test_a_batch_embeds_and_scores(capsys, folder, tmp_path):
    bodies = {"/v1/embeddings": {"input": TEXTS}, "/score": {"queries": "a", "documents": "b"}}
    lines = (
        json.dumps({"custom_id": url, "method": "POST", "url": url, "body": body})
        for url, body in bodies.items()
    )
    (tmp_path / "in").write_text("\n".join(lines))
    files = "-i", tmp_path / "in", "-o", tmp_path / "out"
    assert "2 answered" in ritorno(capsys, "run-batch", *files, "--model", folder / "embedder").err
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    data = {record["custom_id"]: record["response"]["body"]["data"] for record in records}
    llm = LLM(folder / "embedder")
    assert [one["embedding"] for one in data["/v1/embeddings"]] == vectors(llm, TEXTS)
    assert [one["score"] for one in data["/score"]] == scores(llm, "a", "b")


@pytest.mark.parametrize(
    "flags",
    [
        ("--backend", "openai-embeddings", "--served-model-name", "embed"),
        (
            "--backend",
            "vllm-rerank",
            "--dataset-name",
            "random-rerank",
            "--served-model-name=judge",
        ),
    ],
)
def test_bench_serve_loads_the_models_that_pool(capsys, several, folder, tmp_path, flags):
    shape = "--input-len", 7, "--random-batch-size", 3, "--num-prompts", 2
    rest = "--base-url", several, "--model", folder / "embedder", "--output-json", tmp_path / "out"
    assert ritorno(capsys, "bench", "serve", *flags, *shape, *rest).code == 0
    text_tokens = 7 + 2 if "embed" in flags else 2 * 7 + 3
    assert json.loads((tmp_path / "out").read_text())["total_input_tokens"] == 6 * text_tokens
