"""Packing and quantizing at load, and published FP8 checkpoints."""

import logging
import re

import numpy as np
import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file

from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.core.errors import CheckpointError
from tests.support import sampled
from tests.support.checkpoints import (
    SMOLLM2,
    edited_copy,
    oracle_logprobs,
    random_prompt,
    save_tiny_checkpoint,
)
from tests.support.device import CUDA
from tests.support.models import (
    DISTINCT_FAMILIES,
    NO_IMAGES,
    exact,
    fingerprints,
    logprob_errors,
    small_llm,
)
from tests.support.quantizers import compressed
from tests.support.vision import asking, picture

PROMPTS = [random_prompt(40), random_prompt(3)]


def replies(model, **flags):
    return fingerprints(
        small_llm(model, **flags).generate(PROMPTS, [exact(6, prompt_logprobs=20), exact(9)])
    )


def rewritten(source, folder, change, **config):
    """A copy whose tensors `change` has been at."""
    file = edited_copy(source, folder, **config) / "model.safetensors"
    tensors = safetensors.torch.load_file(source / "model.safetensors")
    change(tensors)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    return folder


def test_a_real_model_gives_the_same_bits_packed_and_plain(caplog):
    caplog.set_level(logging.INFO, "ritorno")
    assert replies(SMOLLM2, pack_weights=True) == replies(SMOLLM2, pack_weights=False)
    assert "202 MB of packed bfloat16 weights" in caplog.text
    assert "269 MB of bfloat16 weights" in caplog.text


def test_a_matrix_with_an_expert_that_does_not_pack_stays_plain(tiny_family, tmp_path, caplog):
    def prune(tensors):
        tensors["model.layers.1.mlp.experts.7.up_proj.weight"][:, ::2] = 0

    caplog.set_level(logging.INFO, "ritorno")
    folder = rewritten(tiny_family("qwen3_moe"), tmp_path, prune, dtype="bfloat16")
    assert replies(folder, pack_weights=True) == replies(folder, pack_weights=False)
    assert "packed bfloat16 and bfloat16" in caplog.text


@pytest.mark.parametrize("family", sampled(DISTINCT_FAMILIES, 3))
def test_every_family_quantizes_and_fewer_bits_err_more(tiny_family, family):
    def scores(quantization):
        llm, params = (
            small_llm(tiny_family(family), quantization=quantization),
            exact(1, prompt_logprobs=0),
        )
        results = llm.generate([random_prompt(9, seed) for seed in range(20)], params)
        if family in ("idefics3", "qwen2_5_vl"):
            results += llm.chat(asking(picture(40, 40)), params)
        return np.array(
            [e.logprob for one in results for at in one.prompt_logprobs[1:] for e in at.values()]
        )

    plain = scores(None)
    errors = [np.median(abs(scores(name) - plain)) for name in ("int8", "fp8", "int4")]
    assert 0 < errors[0] < errors[1] < errors[2]
    assert errors[0] < (0.4 if family == "zamba2" else 0.1)  # Its tiny model is the touchiest.


# With the suffix of the scales' names and their block.
SCHEMES = {
    "fp8-tensor": ({"quant_method": "fp8", "activation_scheme": "static"}, "_scale", (999, 999)),
    "fp8-block": (
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
        "_scale_inv",
        (128, 128),
    ),
    "fp8-small-block": (
        {"quant_method": "fp8", "weight_block_size": [32, 64]},
        "_scale_inv",
        (32, 64),
    ),
    "modelopt": ({"quant_method": "modelopt", "quant_algo": "FP8"}, "_scale", (999, 999)),
    "older-modelopt": ({"quant_algo": "FP8"}, "_scale", (999, 999)),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "_scale", (1, 999)),
    "compressed-channel": (compressed(strategy="channel"), "_scale", (1, 999)),
    "compressed-block": (
        compressed(strategy="block", block_structure=[16, 128]),
        "_scale",
        (16, 128),
    ),
}


def published(source, folder, scheme):
    """An FP8 checkpoint, and a plain one of the same values."""
    config, suffix, (rows, columns) = SCHEMES[scheme]

    def quantize(tensors, keeps_codes):
        torch.manual_seed(0)
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            outputs, inputs = tensors[name].shape
            scales = (
                torch.rand(-(-outputs // rows), -(-inputs // columns)) / 50 + 0.003
            ).bfloat16()
            spread = scales.float()[torch.arange(outputs) // rows][
                :, torch.arange(inputs) // columns
            ]
            codes = (tensors[name] / spread).to(torch.float8_e4m3fn)
            tensors[name] = codes if keeps_codes else codes.float() * spread
            if keeps_codes:
                tensors[name + suffix] = scales.squeeze() if rows == 999 else scales

    return (
        rewritten(
            source, folder / "fp8", lambda all_: quantize(all_, True), quantization_config=config
        ),
        rewritten(source, folder / "plain", lambda all_: quantize(all_, False)),
    )


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    return save_tiny_checkpoint(folder, "qwen3_moe", moe_intermediate_size=150, num_local_experts=4)


def worst_error(llm, oracle, length):
    (result,) = llm.generate([random_prompt(length)], exact(2, prompt_logprobs=1))
    (expected,) = oracle_logprobs(oracle, [result.prompt_token_ids + result.outputs[0].token_ids])
    return max(logprob_errors(result, expected))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_published_fp8_checkpoint_keeps_its_values(
    experts, tmp_path, monkeypatch, caplog, scheme
):
    monkeypatch.setenv("RITORNO_ISA", "portable")  # A bfloat16 dot product would round the inputs.
    caplog.set_level(logging.INFO, "ritorno")
    fp8, plain = published(experts, tmp_path, scheme)
    assert worst_error(small_llm(fp8), plain, 30) < 1e-3
    assert ("of fp8" in caplog.text) == (scheme != "fp8-small-block")
    one, three = (
        small_llm(fp8, tensor_parallel_size=size).generate(random_prompt(9), exact(2))
        for size in (1, 3)
    )
    assert fingerprints(one) == fingerprints(three)


def test_transposed_stacks_stay_in_fp8(tmp_path, monkeypatch, caplog):
    def quantize(tensors, keeps_codes):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name]:
            stack = tensors[name].mT.contiguous()
            count, rows, columns = stack.shape
            scales = torch.rand(count, -(-rows // 128), -(-columns // 128)) / 50 + 0.003
            spread = scales[:, torch.arange(rows) // 128][..., torch.arange(columns) // 128]
            codes = (stack / spread).to(torch.float8_e4m3fn)
            tensors[name] = codes if keeps_codes else codes.float() * spread
            tensors |= {f"{name}_scale_inv": scales} if keeps_codes else {}

    def prompt_scores(folder, **flags):
        llm = small_llm(folder, **NO_IMAGES, **flags)
        (result,) = llm.generate(random_prompt(30), exact(1, prompt_logprobs=0))
        return [one.logprob for at in result.prompt_logprobs[1:] for one in at.values()]

    source = save_tiny_checkpoint(tmp_path / "source", "qwen3_vl_moe", moe_intermediate_size=150)
    settings = {"quantization_config": {"quant_method": "fp8"}}
    fp8 = rewritten(source, tmp_path / "fp8", lambda all_: quantize(all_, True), **settings)
    plain = rewritten(source, tmp_path / "plain", lambda all_: quantize(all_, False))
    monkeypatch.setenv("RITORNO_ISA", "portable")
    caplog.set_level(logging.INFO, "ritorno")
    assert prompt_scores(fp8) == pytest.approx(prompt_scores(plain), abs=1e-3)
    assert "of fp8" in caplog.text
    assert prompt_scores(fp8, tensor_parallel_size=2) == prompt_scores(fp8)


def test_mistral_4s_stacks_have_a_scale_for_each_expert(tmp_path, monkeypatch):
    def quantize(tensors, keeps_codes):
        torch.manual_seed(0)
        for name in [name for name in tensors if ".experts." in name]:
            scales = (torch.rand(len(tensors[name]), 1, 1) / 50 + 0.003).bfloat16()
            codes = (tensors[name] / scales).to(torch.float8_e4m3fn)
            tensors[name] = codes if keeps_codes else codes.float() * scales
            if keeps_codes:
                tensors[f"{name}_scale_inv"] = scales
                tensors[f"{name}_activation_scale"] = scales.flatten().clone()

    source = save_tiny_checkpoint(tmp_path / "source", "mistral4")
    scheme = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    fp8 = rewritten(
        source, tmp_path / "fp8", lambda all_: quantize(all_, True), quantization_config=scheme
    )
    plain = rewritten(source, tmp_path / "plain", lambda all_: quantize(all_, False))
    monkeypatch.setenv("RITORNO_ISA", "portable")
    assert load_file(fp8 / "model.safetensors")["model.layers.1.mlp.experts.down_proj"].dim() == 3
    assert worst_error(small_llm(fp8), plain, 30) < 1e-3


def test_deepseek_v4s_scales_are_exponents_and_its_experts_are_in_4_bits(tmp_path):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])

    def quantize(tensors, keeps_codes):
        torch.manual_seed(0)
        for name in [name for name in tensors if re.search(r"\.w([123]|q_b|o_b)\.weight", name)]:
            rows, columns = tensors[name].shape
            if ".experts." in name:
                exponents = torch.randint(121, 124, (rows, columns // 32))
                codes = torch.randint(16, (rows, columns))
                values = torch.cat([magnitudes, -magnitudes])[codes]
                values *= 2.0 ** (exponents - 127).repeat_interleave(32, 1)
                codes = (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8).view(torch.int8)
            else:
                exponents = torch.full((-(-rows // 128), -(-columns // 128)), 120)
                codes = (tensors[name] * 2**7).to(torch.float8_e4m3fn)
                values = codes.float() / 2**7
            tensors[name] = codes if keeps_codes else values
            if keeps_codes:
                scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
                tensors[name.replace(".weight", ".scale")] = scales

    def weights_of(folder):
        source = FolderCheckpoint(folder).open_tensors()
        pieces = {name: source.read(name, tuple(one.shape)) for name, one in expected.items()}
        return {
            name: np.concatenate([run.copy() for run, _ in runs]) for name, runs in pieces.items()
        }

    sizes = {"moe_intermediate_size": 64, "intermediate_size": 64}
    source = save_tiny_checkpoint(tmp_path / "source", "deepseek_v4", **sizes)
    settings = {"quantization_config": {"quant_method": "fp8"}, "expert_dtype": "fp4"}
    coded = rewritten(source, tmp_path / "coded", lambda all_: quantize(all_, True), **settings)
    plain = rewritten(source, tmp_path / "plain", lambda all_: quantize(all_, False))
    saved = load_file(plain / "model.safetensors")
    expected = {name: one for name, one in saved.items() if re.search(r"\.w([123]|q_b)\.", name)}
    assert any(".experts." in name for name in expected)
    for name, values in weights_of(coded).items():
        assert np.array_equal(values, expected[name])
    assert "mxfp4" in small_llm(coded)._engine.runner.target.built.blueprint.weights.formats()


@pytest.mark.parametrize("where", CUDA)
def test_fp8_on_the_cuda_back_end(experts, tmp_path, where):
    fp8, plain = published(experts, tmp_path, "fp8-block")
    small = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "num_gpu_blocks_override": 4}
    assert worst_error(small_llm(fp8, device="cuda", threads=None, **small), plain, 3) < 1e-3


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (compressed() | {"transform_config": {"config_groups": {}}}, "transforms"),
        (
            compressed(block_structure=[7, 7]),
            r"weight_scale has shape \[9, 1\], which does not fit",
        ),
        (None, "is F8_E4M3, not BF16"),
    ],
)
def test_another_scheme_is_refused_by_name(tiny, tmp_path, config, message):
    fp8, _ = published(tiny, tmp_path, "compressed-block")
    with pytest.raises(CheckpointError, match=message):
        small_llm(edited_copy(fp8, tmp_path / "other", quantization_config=config))
