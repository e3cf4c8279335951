"""Whole models on the device that runs every op by its reference."""

import pytest
from torch.fx.experimental.proxy_tensor import make_fx

from ritorno.devices.base.buckets import Buckets
from ritorno.devices.torch.backend import TorchBackend
from ritorno.models.registry import FAMILIES
from tests.support import sampled, vision
from tests.support.adapters import save_adapter
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.encoders import TEXTS, save_tiny_embedder, vectors
from tests.support.models import exact, logprob_errors, small_llm
from tests.support.shapes import ALIASES, AUTHORS_LAYOUTS

PROMPTS = [random_prompt(length, seed=length) for length in (1, 23, 45)]
SMALL = {"device": "torch:cpu", "threads": None, "max_model_len": 128, "max_num_seqs": 3}
GRAPHS = {"max_num_batched_tokens": 16, "compilation_config": {"cudagraph_capture_sizes": [4, 16]}}


def on_torch(folder, **flags):
    return small_llm(folder, **SMALL | flags)


def tokens_of(results):
    return [result.outputs[0].token_ids for result in results]


def assert_like_the_cpu(ours, theirs):
    for one, other in zip(ours, theirs, strict=True):
        (one,), (other,) = one.outputs, other.outputs
        assert one.token_ids == other.token_ids
        assert one.cumulative_logprob == pytest.approx(other.cumulative_logprob, abs=1e-3)


@pytest.mark.parametrize(
    "family", sampled(sorted(FAMILIES.keys() - {*ALIASES, *AUTHORS_LAYOUTS}), 3)
)
def test_every_family_is_within_1e_3_of_transformers(tiny_family, family):
    llm = on_torch(folder := tiny_family(family), enforce_eager=True, max_num_batched_tokens=80)
    results = llm.generate(PROMPTS, exact(4, prompt_logprobs=1))
    texts = [[*one.prompt_token_ids, *one.outputs[0].token_ids] for one in results]
    for result, expected in zip(results, oracle_logprobs(folder, texts), strict=True):
        assert max(logprob_errors(result, expected)) < 1e-3


@pytest.mark.parametrize(
    ("family", "method"),
    sampled([("qwen3_5_text", "mtp"), ("gpt_oss", "ngram"), ("granitemoehybrid", "ngram")], 3),
)
def test_a_mixed_load_with_drafts_compiles_nothing_after_start_up(tiny_family, family, method):
    drafting = {
        "speculative_config": {"method": method, "num_speculative_tokens": 2, "adaptive": False}
    }
    llm, prompts = on_torch(tiny_family(family), **GRAPHS, **drafting), [[5, 6] * 3, *PROMPTS] * 2
    programs = llm._engine.runner.backend.programs
    compilations, params = programs.compilations, exact(10)
    results = llm.generate(prompts, params)
    assert_like_the_cpu(results, small_llm(tiny_family(family)).generate(prompts, params))
    steps = llm.graph_report()["steps"]
    assert (programs.compilations, steps["eager"].keys()) == (compilations, {"long_prefill"})
    assert steps["replayed"] > steps["eager"]["long_prefill"]


def test_a_replay_takes_only_compiled_programs_and_passes_the_self_check(tiny, monkeypatch):
    flags = GRAPHS | {"verify_graphs": True}
    flags["compilation_config"] = flags["compilation_config"] | {"cudagraph_prefill_limit": 128}
    llm, params = on_torch(tiny, **flags), exact(6, logprobs=None, prompt_logprobs=None)
    monkeypatch.setattr("ritorno.devices.torch.programs.reference_of", None)
    expected = tokens_of(small_llm(tiny).generate(PROMPTS, params))
    assert tokens_of(llm.generate(PROMPTS, params)) == expected


def test_skipping_long_prefills_spares_most_buckets():
    def count(limit):
        return len(Buckets(max_context=32768, decode_tokens=1, prefill_limit=limit).all()) // 2

    assert (count(256), count(32768)) == (15, 36)


def test_programs_go_through_torchs_compiler_whole(tiny, monkeypatch):
    """The tests cannot wait for a back end that makes code, so this one only traces."""
    create = TorchBackend.__init__
    monkeypatch.setattr(TorchBackend, "__init__", lambda *given: create(*given[:3], "aot_eager"))
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [1]}
    llm = on_torch(tiny, compilation_config=graphs, max_num_seqs=1)
    with pytest.importorskip("torch").compiler.set_stance("fail_on_recompile"):
        results = llm.generate(PROMPTS[1], exact(4))
    assert_like_the_cpu(results, small_llm(tiny).generate(PROMPTS[1], exact(4)))
    assert llm.graph_report()["steps"]["replayed"] == 3


def test_a_step_is_one_replay_where_the_device_has_a_graph_class(tiny, monkeypatch):
    """A trace of the whole step stands in for the device's graph."""
    create, replays = TorchBackend.__init__, []

    def capture(work):
        frozen = make_fx(work)()
        return lambda: replays.append(frozen())

    monkeypatch.setattr(TorchBackend, "__init__", lambda *given: create(*given[:4], capture))
    graphs = {"cudagraph_mode": "FULL_DECODE_ONLY", "cudagraph_capture_sizes": [2]}
    llm = on_torch(tiny, compilation_config=graphs, max_num_seqs=2)
    results = llm.generate(PROMPTS[1:], exact(4))
    assert_like_the_cpu(results, small_llm(tiny).generate(PROMPTS[1:], exact(4)))
    assert llm.graph_report()["steps"]["replayed"] == len(replays) == 3


@pytest.mark.parametrize("family", ["qwen2_5_vl", "gemma3"])
def test_images(tiny_family, family):
    chat, folder = vision.asking(vision.picture(80, 56)), tiny_family(family)
    ours = on_torch(folder, enforce_eager=True, max_model_len=256).chat(chat, exact(4))
    assert_like_the_cpu(ours, small_llm(folder).chat(chat, exact(4)))


def test_adapters_and_embedders(tiny, tmp_path):
    flags = {"enable_lora": True, "lora_modules": [f"a={save_adapter(tiny, tmp_path / 'a')}"]}
    both = on_torch(tiny, enforce_eager=True, **flags), small_llm(tiny, **flags)
    assert_like_the_cpu(
        *(llm.generate(PROMPTS, exact(3), lora_request=["a", None, "a"]) for llm in both)
    )
    folder = save_tiny_embedder(tmp_path, "mpnet")
    ours = vectors(on_torch(folder, enforce_eager=True, max_model_len=400), TEXTS)
    for one, other in zip(ours, vectors(small_llm(folder), TEXTS), strict=True):
        assert one == pytest.approx(other, abs=1e-4)
