"""LoRA adapters: their scores, their sharing of steps, and those that are refused."""

import itertools
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from ritorno import RitornoError
from ritorno.lora.request import LoRARequest
from tests.support.adapters import save_adapter
from tests.support.checkpoints import oracle_logprobs, random_prompt
from tests.support.models import NO_IMAGES, exact, fingerprints, logprob_errors, small_llm

UNEVEN = {
    "use_rslora": True,
    "rank_pattern": {"k_proj": 16, "layers.1.mlp.up_proj": 1},
    "alpha_pattern": {"down_proj": 3},
    "target_modules": ["k_proj", "v_proj", "up_proj", "down_proj"],
}
STACKS = {
    "target_modules": ["q_proj"],
    "target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"],
}
EVERYWHERE = {"enable_lora": True, "lora_target_modules": ["experts", "embed_tokens", "lm_head"]}


@pytest.fixture(scope="module")
def modules(tiny, tmp_path_factory):
    options = {"a": {}, "b": UNEVEN, "c": {"r": 16, "target_modules": ["q_proj"]}}
    return [
        f"{name}={save_adapter(tiny, tmp_path_factory.mktemp(name), seed, **own)}"
        for seed, (name, own) in enumerate(options.items())
    ]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {}),
        ("llama", UNEVEN),
        ("qwen2", {}),
        ("phi3", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("gemma3_text", {}),
        ("qwen3_5_text", {}),
        ("lfm2", {}),
        ("glm4_moe", {"target_modules": ["q_proj", "o_proj"]}),
        ("qwen3_moe", STACKS),
        ("mixtral", {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]}),
        ("phi3", {"target_modules": ["embed_tokens", "lm_head", "o_proj"]}),
    ],
)
def test_scores_are_those_of_the_merged_weights(tiny_family, tmp_path, family, options):
    base, merged = tiny_family(family), tmp_path / "merged"
    adapter = LoRARequest("a", 1, save_adapter(base, tmp_path / "a", merged=merged, **options))
    llm = small_llm(base, **EVERYWHERE, max_num_batched_tokens=32, **NO_IMAGES)
    prompts, params = [random_prompt(45)] * 2, exact(prompt_logprobs=3)
    results = llm.generate(prompts, params, lora_request=[adapter, None])
    for result, folder in zip(results, (merged, base), strict=True):
        (expected,) = oracle_logprobs(folder, [prompts[0] + result.outputs[0].token_ids])
        assert max(logprob_errors(result, expected)) < 1e-3
    assert results[0].prompt_logprobs != results[1].prompt_logprobs


@pytest.mark.parametrize(
    "flags",
    [
        {"verify_graphs": True},
        {"max_loras": 1},
        {"max_loras": 2, "num_gpu_blocks_override": 5, "max_model_len": 100},
        {"dtype": "bfloat16"},
        {"quantization": "int8"},
        {"quantization": "q4_mix"},
        {"speculative_config": {"method": "self", "adaptive": False}},
    ],
    ids=str,
)
def test_a_reply_has_the_same_bits_in_any_mix_and_captures_nothing(tiny, modules, flags):
    shared = {"enable_lora": True, "lora_modules": modules}
    shared |= {name: flags[name] for name in flags.keys() & {"dtype", "quantization"}}
    eager = small_llm(tiny, enforce_eager=True, threads=1, enable_prefix_caching=False, **shared)
    asked = [*itertools.product([random_prompt(70), random_prompt(3)], ["a", None, "b", "c"])]
    alone = [eager.generate(prompt, exact(), lora_request=name)[0] for prompt, name in asked]
    assert len({str(one) for one in fingerprints(alone)}) == len(asked)

    shared["compilation_config"] = {"cudagraph_prefill_limit": 9999}
    llm = small_llm(tiny, max_num_batched_tokens=64, max_num_seqs=16, **shared | flags)
    captured = dict(llm._engine.runner.executor.graphs)
    prompts, names = zip(*asked * 2, strict=True)
    mixed = llm.generate(prompts, exact(), lora_request=names)
    assert fingerprints(mixed) == fingerprints(alone * 2)
    assert llm.graph_report()["steps"]["eager"] == {}
    assert llm._engine.runner.executor.graphs == captured


def test_room_for_adapters_changes_no_bit_of_the_base(tiny, modules):
    def reply(**flags):
        return fingerprints(small_llm(tiny, **flags).generate(random_prompt(40), exact()))

    assert reply(enable_lora=True, lora_modules=modules) == reply()


def test_a_prefix_is_shared_only_by_adapters_of_the_same_contents(tiny, modules):
    llm, paths = small_llm(tiny, enable_lora=True), [one.partition("=")[2] for one in modules]
    first, second, again = (LoRARequest("a", at + 1, paths[at % 2]) for at in range(3))
    cached = [
        llm.generate(random_prompt(70), exact(1), lora_request=one)[0].num_cached_tokens
        for one in (None, first, second, again, None)
    ]
    assert cached == [0, 0, 0, 64, 64]


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        ("llama", {"use_dora": True}, "DoRA"),
        ("llama", {"modules_to_save": ["lm_head"]}, "saved modules"),
        ("llama", {"r": 17}, "rank 17; --max-lora-rank is 16"),
        ("llama", {"target_modules": ["embed_tokens"]}, "--lora-target-modules embed_tokens"),
        ("phi3", {}, "(qkv|gate_up)_proj, which is no .* it was made for"),
    ],
)
def test_what_cannot_be_applied_is_refused(tiny, tiny_family, tmp_path, base, options, message):
    save_adapter(tiny_family(base), tmp_path, **options)
    with pytest.raises(RitornoError, match=f"the adapter 'x': .*{message}"):
        small_llm(tiny, enable_lora=True, lora_modules=[f"x={tmp_path}"])


@pytest.fixture(scope="module")
def everywhere(tiny_family, tmp_path_factory):
    """A model of experts, and an adapter on its experts, its embedding and its LM head."""
    base, options = tiny_family("qwen3_moe"), {"target_modules": ["embed_tokens", "lm_head"]}
    return base, save_adapter(base, tmp_path_factory.mktemp("everywhere"), **STACKS | options)


def replies_with(base, adapter, **flags):
    llm = small_llm(base, **EVERYWHERE, lora_modules=[f"a={adapter}"], **flags)
    prompts = [random_prompt(40), random_prompt(5)] * 2
    return llm.generate(prompts, exact(), lora_request=["a", None, None, "a"])


@pytest.mark.parametrize(
    "flags", [{"verify_graphs": True}, {"tensor_parallel_size": 2, "enable_expert_parallel": True}]
)
def test_adapted_experts_and_tables_keep_their_bits(everywhere, flags):
    alone = replies_with(*everywhere, max_num_seqs=1, enforce_eager=True)
    assert fingerprints(replies_with(*everywhere, **flags)) == fingerprints(alone)


def test_adapted_experts_and_tables_agree_with_their_references(everywhere):
    plain = replies_with(*everywhere, device="torch:cpu", enforce_eager=True)
    for one, other in zip(plain, replies_with(*everywhere), strict=True):
        assert one.outputs[0].token_ids == other.outputs[0].token_ids
        assert one.outputs[0].cumulative_logprob == pytest.approx(
            other.outputs[0].cumulative_logprob, abs=1e-3
        )


def rewritten(adapter, folder, change):
    weights = shutil.copytree(adapter, folder / "a") / "adapter_model.safetensors"
    save_file(change(load_file(weights)), weights)
    return weights.parent


def test_an_adapter_with_a_module_for_each_expert_is_the_same_as_its_stacks(everywhere, tmp_path):
    def unstacked(tensors):
        for name in [name for name in tensors if ".experts." in name and "lora_A" in name]:
            a, b = tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))
            parts = ["gate_proj", "up_proj"] if "base_layer" in name else ["down_proj"]
            count = len(a) // 5
            for expert in range(count):
                for part, half in zip(parts, np.split(b, len(parts)), strict=True):
                    module = f"{name.partition('.experts.')[0]}.experts.{expert}.{part}"
                    tensors[f"{module}.lora_A.weight"] = a[5 * expert : 5 * expert + 5].copy()
                    tensors[f"{module}.lora_B.weight"] = half[:, expert::count].copy()
        return tensors

    base, adapter = everywhere
    each = replies_with(base, rewritten(adapter, tmp_path, unstacked))
    assert fingerprints(each) == fingerprints(replies_with(base, adapter))


def test_an_adapter_whose_copy_of_the_embedding_was_trained_is_refused(everywhere, tmp_path):
    def trained(tensors):
        name = next(name for name in tensors if "embed_tokens.base_layer" in name)
        return tensors | {name: tensors[name] * 1.1}

    with pytest.raises(RitornoError, match=r"its copy of .*embed_tokens is not this model's"):
        replies_with(everywhere[0], rewritten(everywhere[1], tmp_path, trained))
