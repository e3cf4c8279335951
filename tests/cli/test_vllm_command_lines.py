"""Command lines written for vLLM, with only the program's name changed and fewer prompts."""

import json
import shlex

from ritorno.engine import startup
from tests.support.checkpoints import edited_copy
from tests.support.command import ritorno, serving

SERVE = """--profiler-config.profiler cuda --no-enable-prefix-caching --max-model-len 32768
--max-num-seqs 1024 --distributed-executor-backend uni --limit-mm-per-prompt '{"image": 1}'
--max-num-batched-tokens 2048 --quantization fp8 --compilation-config '{"compile_mm_encoder": true,
"cudagraph_mm_encoder": true, "cudagraph_mode": "FULL_AND_PIECEWISE",
"max_cudagraph_capture_size": 2048}'"""
BENCH_SERVE = """bench serve --backend openai-chat --endpoint /v1/chat/completions --profile
--metric-percentiles 50,90,99 --dataset-name random-mm --random-mm-base-items-per-request 1
--random-mm-num-mm-items-range-ratio 0 --random-mm-bucket-config "{(512, 512, 1): 1.0}"
--random-mm-limit-mm-per-prompt '{"image": 1}' --input-len 512 --output-len 100 --num-warmups 2
--num-prompts 20 --request-rate 100"""
BENCH_LATENCY = """bench latency --input-len 31500 --output-len 512 --batch-size 1
--num-iters-warmup 0 --num-iters 1 --compilation-config='{"full_cuda_graph": true}'"""


def test_serving_a_vision_model_in_fp8(capsys, tiny_family, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # The profile goes there.
    model = edited_copy(tiny_family("qwen2_5_vl"), tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config["text_config"]["max_position_embeddings"] = 32768
    (model / "config.json").write_text(json.dumps(config))
    with serving(tmp_path / "log", "--model", model, *shlex.split(SERVE)) as (url, _):
        rest = "--model", model, "--base-url", url, "--output-json", "figures.json"
        assert ritorno(capsys, *shlex.split(BENCH_SERVE), *rest).code == 0
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert (figures["completed"], figures["failed"], figures["total_output_tokens"]) == (
        20,
        0,
        2000,
    )


def test_a_long_prompt_on_a_hybrid(capsys, tiny_family, tmp_path, monkeypatch):
    model = edited_copy(tiny_family("granitemoehybrid"), tmp_path, max_position_embeddings=32768)
    engines, load = [], startup.load_engine
    monkeypatch.setattr(
        startup, "load_engine", lambda *given: engines.append(load(*given)) or engines[-1]
    )
    saved = "--output-json", tmp_path / "figures.json"
    assert ritorno(capsys, *shlex.split(BENCH_LATENCY), "--model", model, *saved).code == 0
    figures, report = json.loads(saved[1].read_text()), engines[0].graph_report()
    assert figures["latencies"] == [figures["avg_latency"]]
    assert (report.mode, engines[0].statistics().queried_tokens) == ("FULL", 31500)
    steps = 511 - engines[0].statistics().drafts[2]  # Each accepted draft saves one.
    assert sum(report.histogram["decode"].values()) == steps
    assert sum(row.replays for row in report.graphs if row.kind == "decode") == steps
    assert report.steps.eager.keys() == {"long_prefill"}
