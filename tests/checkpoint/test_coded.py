"""Checkpoints that were published as integers or as 4-bit floats."""

import json
import logging

import numpy as np
import pytest
import safetensors.torch
import torch

from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.specs import MatrixSpec
from ritorno.checkpoint.tensors import Tensor
from ritorno.checkpoint.weights import DeviceWeights
from ritorno.core.errors import CheckpointError
from ritorno.ir.buffers import DType
from tests.support.checkpoints import (
    edited_copy,
    oracle_logprobs,
    random_prompt,
    save_tiny_checkpoint,
)
from tests.support.device import CUDA, Device
from tests.support.models import exact, fingerprints, logprob_errors, small_llm
from tests.support.quantizers import SCHEMES, compressed, published, published_gpt_oss

WIDTHS = {"head_dim": 32, "intermediate_size": 160, "moe_intermediate_size": 160}
PROMPTS = [random_prompt(40), random_prompt(3)]


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("experts")
    few = {"num_local_experts": 3, "mlp_only_layers": [0]}
    return save_tiny_checkpoint(folder, "qwen3_moe", **few, **WIDTHS)


@pytest.fixture(scope="module")
def gpt_oss(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gpt-oss")
    source = save_tiny_checkpoint(folder / "source", "gpt_oss", num_local_experts=3, **WIDTHS)
    return published_gpt_oss(source, folder)


def errors(llm, oracle, length=30):
    (result,) = llm.generate([random_prompt(length)], exact(2, prompt_logprobs=1))
    (expected,) = oracle_logprobs(oracle, [result.prompt_token_ids + result.outputs[0].token_ids])
    return logprob_errors(result, expected)


def assert_follows(llm, oracle):
    """A CPU rounds activations to 8 bits, which costs a tiny random model some hundredths."""
    assert np.median(errors(llm, oracle)) < 0.06


def replies(folder, **flags):
    return fingerprints(small_llm(folder, **flags).generate(PROMPTS, exact(6)))


@pytest.mark.parametrize("name", SCHEMES)
def test_the_weights_are_exactly_what_the_file_says(experts, tmp_path, monkeypatch, name):
    monkeypatch.setattr("ritorno.checkpoint.tensors._RUN_WEIGHTS", 5000)
    quantized, plain = published(experts, tmp_path, name)
    saved, device = safetensors.torch.load_file(plain / "model.safetensors"), Device()
    weights = DeviceWeights(
        device.backend, FolderCheckpoint(quantized).open_tensors(), DType.FLOAT32
    )
    names = [f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"]
    matrix = weights.matrix(MatrixSpec(tuple(Tensor(one, saved[one].shape) for one in names)))
    weights.load()

    rows = device.live(np.arange(matrix.outputs), DType.INT32)
    stored = device.run(lambda ops: ops.embed(rows, matrix))

    assert matrix.format_label == SCHEMES[name][2]
    # A product with a float32 global scale is rounded, and the oracle takes its factors in turn.
    tolerance = 3e-7 if "nvfp4" in name else 0
    np.testing.assert_allclose(stored, torch.cat([saved[one] for one in names]), rtol=tolerance)


@pytest.mark.parametrize("name", SCHEMES)
def test_a_model_with_experts_follows_transformers(experts, tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "ritorno")
    quantized, plain = published(experts, tmp_path, name)
    assert_follows(small_llm(quantized), plain)
    assert f"of {SCHEMES[name][2]} " in caplog.text.replace("float32 and ", "")


def test_gpt_oss_follows_transformers(gpt_oss, caplog):
    caplog.set_level(logging.INFO, "ritorno")
    assert_follows(small_llm(gpt_oss[0]), gpt_oss[1])
    assert "mxfp4" in caplog.text


@pytest.mark.parametrize("where", CUDA)
def test_gpt_oss_is_within_1e_3_on_the_cuda_back_end(gpt_oss, where):
    small = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "num_gpu_blocks_override": 4}
    llm = small_llm(gpt_oss[0], device="cuda", threads=None, enforce_eager=True, **small)
    assert max(errors(llm, gpt_oss[1], 3)) < 1e-3


def test_a_matrix_that_is_taken_apart_or_transposed_loads(tmp_path):
    widths = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 22, "v_head_dim": 32}
    source = save_tiny_checkpoint(
        tmp_path / "source", "deepseek_v3", **WIDTHS | widths | {"head_dim": 10}
    )
    quantized, plain = published(source, tmp_path, "gptq with desc_act")
    assert_follows(small_llm(quantized), plain)


def test_fused_matrices_with_different_orders_run_apart(experts, tmp_path):
    quantized, plain = published(experts, tmp_path / "one", "gptq with desc_act")
    others = published(experts, tmp_path / "other", "gptq")
    for own, other in zip((quantized, plain), others, strict=True):
        tensors, swapped = (
            safetensors.torch.load_file(one / "model.safetensors") for one in (own, other)
        )
        tensors |= {name: tensor for name, tensor in swapped.items() if "k_proj" in name}
        safetensors.torch.save_file(
            {k: v.clone() for k, v in tensors.items()}, own / "model.safetensors", {"format": "pt"}
        )
    assert_follows(small_llm(quantized), plain)


def test_the_same_bits_alone_and_in_small_chunks(experts, tmp_path):
    quantized, _ = published(experts, tmp_path, "gptq with desc_act")
    assert replies(quantized, max_num_batched_tokens=7, threads=3) == replies(
        quantized, max_num_seqs=1, enforce_eager=True, threads=1
    )


def test_the_flag_quantizes_only_what_the_file_left_plain(experts, tmp_path, caplog):
    caplog.set_level(logging.INFO, "ritorno")
    small_llm(published(experts, tmp_path, "awq")[0], quantization="int4")
    assert "of uint4 and int8 and float32 weights" in caplog.text


def test_modelopts_settings_may_have_a_file_of_their_own(experts, tmp_path):
    quantized, _ = published(experts, tmp_path, "modelopt nvfp4")
    apart = edited_copy(quantized, tmp_path / "apart", drop=["quantization_config"])
    (apart / "hf_quant_config.json").write_text(
        json.dumps({"quantization": {"quant_algo": "NVFP4"}})
    )
    assert replies(apart) == replies(quantized)


@pytest.mark.parametrize("name", ["awq", "compressed int8", "compressed nvfp4"])
def test_dummy_weights_have_the_checkpoints_format(experts, tmp_path, caplog, name):
    caplog.set_level(logging.INFO, "ritorno")
    folder = edited_copy(experts, tmp_path, quantization_config=SCHEMES[name][0])
    (result,) = small_llm(folder, load_format="dummy").generate(PROMPTS[0], exact(2))
    assert result.outputs[0].finish_reason == "length"
    assert SCHEMES[name][2] in caplog.text


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"quant_method": "bitsandbytes"}, "quantized with bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "version in .* cannot be 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits in .* cannot be 3"),
        ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"}, "be 'marlin'"),
        ({"quant_method": "modelopt", "quant_algo": "INT4_AWQ"}, "be 'INT4_AWQ'"),
        (compressed(type="int", num_bits=2), "compressed-tensors in int2"),
        (compressed() | {"sparsity_config": {"format": "sparse-bitmask"}}, "sparse-bitmask"),
    ],
)
def test_what_cannot_be_read_is_refused_before_the_weights(experts, tmp_path, config, message):
    (edited_copy(experts, tmp_path, quantization_config=config) / "model.safetensors").unlink()
    with pytest.raises(CheckpointError, match=message):
        small_llm(tmp_path)


@pytest.mark.parametrize(
    ("name", "part", "change", "message"),
    [
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", lambda one: one.T, r"qweight has shape \[24, 96\]"),
        ("gptq", "g_idx", lambda one: one.clamp(max=1), "g_idx makes groups of unequal sizes"),
        ("gptq", "qweight", lambda one: one.float(), "qweight is F32, not I32"),
        ("compressed int4", "weight_scale", lambda one: one.repeat(1, 3)[:, :7], "7 groups for 96"),
        ("compressed nvfp4", "weight_global_scale", None, "weight_global_scale is missing"),
        ("modelopt nvfp4", "weight_scale", lambda one: one[1:], "weight_scale has shape"),
    ],
)
def test_a_damaged_tensor_is_named(experts, tmp_path, name, part, change, message):
    file = published(experts, tmp_path, name)[0] / "model.safetensors"
    tensors, key = (
        safetensors.torch.load(file.read_bytes()),
        f"model.layers.0.self_attn.q_proj.{part}",
    )
    tensor = tensors.pop(key)
    safetensors.torch.save_file(
        tensors | ({key: change(tensor).contiguous()} if change else {}), file
    )
    with pytest.raises(CheckpointError, match=message):
        small_llm(file.parent)
