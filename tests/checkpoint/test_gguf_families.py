"""GGUF files of each family, and of each type."""

import logging
import re
from contextlib import suppress

import gguf
import numpy as np
import pytest
import safetensors.numpy
from numpy.testing import assert_array_equal

from ritorno import RitornoError
from ritorno.checkpoint.gguf.blocks import FORMATS
from ritorno.checkpoint.gguf.checkpoint import GgufCheckpoint
from ritorno.checkpoint.gguf.file import GgufFile, Stored
from ritorno.checkpoint.gguf.source import GgufSource
from ritorno.checkpoint.gguf.vision import VisionFile
from ritorno.checkpoint.model_config import recording_reads
from ritorno.models.registry import GGUF_FILES, family_of, gguf_catalog
from tests.support import gguf_files
from tests.support.checkpoints import edited_copy, random_prompt, save_tiny_checkpoint
from tests.support.device import CUDA
from tests.support.gguf_blocks import QUANTIZED, random_blocks
from tests.support.gguf_files import HEADERS, renamed, vocabulary, write
from tests.support.models import exact, fingerprints, small_llm
from tests.support.ranks import flags_of
from tests.support.shapes import IMAGE_TOKEN
from tests.support.vision import asking, picture

PROMPTS = [random_prompt(60), random_prompt(3)]
DECODERS = [
    name
    for name, header in HEADERS.items()
    if header["architecture"] != "clip" and header["metadata"].get("attention.causal", True)
]
SCORED = exact(2, prompt_logprobs=1)


def scores(model, **flags):
    (result,) = small_llm(model, **flags).generate(PROMPTS[:1], SCORED)
    pairs = zip(result.prompt_logprobs[1:], PROMPTS[0][1:], strict=True)
    return np.array([position[token].logprob for position, token in pairs])


def convert(source, path, family, tensors, **changes):
    header = HEADERS[family]
    return write(
        path, header["architecture"], header["metadata"] | vocabulary(source) | changes, tensors
    )


def with_telling_tokens(source):
    """These tell Pixtral's and InternVL's files from those of their language models."""
    keys = vocabulary(source)
    keys["tokenizer.ggml.tokens"][-2:] = "[IMG_BREAK]", "<IMG_CONTEXT>"
    keys["tokenizer.ggml.token_type"][-2:] = 3, 3
    return keys


@pytest.mark.parametrize("family", DECODERS)
def test_every_tensor_that_the_converter_writes_is_used(tiny_family, tmp_path, monkeypatch, family):
    rng, written, used = np.random.default_rng(0), set(), set()
    source = tiny_family("idefics3")
    for name, file in [(family, "model.gguf"), (f"{family} vision", "mmproj.gguf")]:
        if header := HEADERS.get(name):
            tensors = {
                name: rng.uniform(0.01, 0.02, shape).astype(np.float32)
                * (-1 if "ssm_a" in name else 1)
                for name, shape in gguf_files.shapes_in(header).items()
            }
            tensors |= {key: one.astype(np.int32) for key, one in tensors.items() if "tid2" in key}
            convert(source, tmp_path / file, name, tensors, **with_telling_tokens(source))
            written |= tensors.keys()
    mapped = Stored.mapped
    monkeypatch.setattr(Stored, "mapped", lambda self: used.add(self.name) or mapped(self))
    has_head = HEADERS[family]["metadata"].get("nextn_predict_layers")
    with recording_reads() as read, suppress(RitornoError):  # It may lack an image's token.
        config = GgufCheckpoint(tmp_path / "model.gguf", gguf_catalog()).config
        family_of(config).config.parse(config)
    tokens = {key: IMAGE_TOKEN for key in read if re.match("([be]o[ia]|image|audio)_token_", key)}

    logprobs = scores(
        tmp_path / "model.gguf",
        speculative_config={"method": "mtp"} if has_head else None,
        hf_overrides=tokens,
        enforce_eager=True,
    )

    assert np.isfinite(logprobs).all()
    if family == "muse_glimmer":  # The norms of its heads are constants, which one of them gives.
        written = {
            name for name in written if not name.endswith(("q_norm.weight", "k_norm.weight"))
        }
    if family == "nemotron_h_omni":
        written.remove("v.patch_embd.weight.1")  # It is for video.
    assert written - used - {"v.token_embd.img_break", "a.position_embd.weight"} == set()


def test_a_layer_past_the_block_count_is_refused(tiny, tmp_path):
    tensors = gguf_files.llama_tensors(gguf_files.load(tiny))
    with pytest.raises(RitornoError, match=r"the tensor blk\.1\."):
        scores(convert(tiny, tmp_path / "model.gguf", "llama", tensors, block_count=1))


@pytest.mark.parametrize(
    ("width", "heads", "size", "layers", "scalar"),
    [(5376, 32, 128, 40, 168), (3840, 16, 256, 62, 256)],
)
def test_gemma_3s_query_scale_follows_its_shapes(
    tiny, tmp_path, width, heads, size, layers, scalar
):
    keys = {"embedding_length": width, "attention.head_count": heads, "block_count": layers}
    keys["attention.key_length"] = keys["attention.value_length"] = size
    tensors = {"token_embd.weight": np.zeros((2, width), np.float32)}
    file = convert(tiny, tmp_path / "model.gguf", "gemma3", tensors, **keys)
    assert GgufCheckpoint(file, gguf_catalog()).config.values["query_pre_attn_scalar"] == scalar


def test_no_architecture_is_left_out():
    untested = {name.partition("+")[0] for name in GGUF_FILES} - {
        header["architecture"] for header in HEADERS.values()
    }
    assert untested == {"nemotron_h"}  # It is nemotron_h_moe with MLPs for experts.


def test_llamas_queries_and_keys_are_put_back_in_order(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 8.0}
    rope |= {
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    }
    source = save_tiny_checkpoint(
        tmp_path / "source", "llama", attention_bias=True, rope_parameters=rope
    )
    turns = 64 * 500.0 ** -(np.arange(12) / 12) / (2 * np.pi)
    kept = np.clip((turns - 1) / 3, 0, 1)
    tensors = gguf_files.llama_tensors(gguf_files.load(source))
    tensors["rope_freqs.weight"] = np.float32(1 / (kept + (1 - kept) / 8))
    file = convert(source, tmp_path / "model.gguf", "llama", tensors)
    assert np.abs(scores(file) - scores(source)).max() < 1e-4


def test_gemma_3s_norms_lose_their_1(tmp_path):
    usual = {"query_pre_attn_scalar": 24, "num_hidden_layers": 7, "layer_types": None}
    source = save_tiny_checkpoint(
        tmp_path / "source", "gemma3_text", final_logit_softcapping=None, **usual
    )
    tensors = {name: one + ("norm" in name) for name, one in gguf_files.load(source).items()}
    file = convert(source, tmp_path / "model.gguf", "gemma3", renamed(tensors, "GEMMA3"))
    assert np.abs(scores(file) - scores(source)).max() < 1e-4


def _dealt(rows, size):
    """The last six value heads, with the two key heads' taking turns."""
    before, heads = np.split(rows, [-6 * size])
    return np.concatenate([before, heads.reshape(2, 3, -1).swapaxes(0, 1).reshape(heads.shape)])


@pytest.mark.parametrize("is_quantized", [False, True])
def test_qwen3_5s_value_heads_are_put_back_in_order(tmp_path, is_quantized):
    source = save_tiny_checkpoint(tmp_path / "source", "qwen3_5_text", linear_value_head_dim=32)
    saved = {name: one for name, one in gguf_files.load(source).items() if "mtp" not in name}
    tensors, blocks = {}, {}
    for name, tensor in saved.items():
        if name.endswith("out_proj.weight") and is_quantized:
            blocks[f"blk.{name.split('.')[2]}.ssm_out.weight"], values = random_blocks(
                "Q4_0", tensor.shape
            )
            saved[name] = tensor = values.reshape(96, 3, 2, 32).swapaxes(1, 2).reshape(96, -1)
        if name.endswith("out_proj.weight"):
            tensor = _dealt(tensor.T, 32).T
        elif "linear_attn" in name and "norm" not in name:
            tensor = _dealt(tensor.squeeze(), 32 if len(tensor) > 6 else 1)
        elif "norm" in name and "linear_attn" not in name:
            tensor = tensor + 1
        tensors[name.replace("dt_bias", "dt_proj.bias")] = (
            -np.exp(tensor) if "A_log" in name else tensor
        )
    safetensors.numpy.save_file(saved, source / "model.safetensors")
    changes = {"ssm.inner_size": 192, "block_count": 3, "nextn_predict_layers": 0}
    file = convert(
        source, tmp_path / "model.gguf", "qwen3_5", renamed(tensors, "QWEN35") | blocks, **changes
    )
    assert np.median(np.abs(scores(file) - scores(source))) < (0.05 if is_quantized else 1e-5)


def test_gpt_oss_joins_its_gate_and_up(tmp_path):
    source = save_tiny_checkpoint(
        tmp_path / "source", "gpt_oss", swiglu_limit=7.0, intermediate_size=64
    )
    saved, tensors = gguf_files.load(source), {}
    for layer in range(2):
        ours, theirs = f"model.layers.{layer}.mlp.experts.", f"blk.{layer}.ffn_"
        values = {}
        for part, shape in {"gate": (11, 64, 96), "up": (11, 64, 96), "down": (11, 96, 64)}.items():
            tensors[f"{theirs}{part}_exps.weight"], values[part] = random_blocks(
                "MXFP4", shape, len(tensors)
            )
        both = np.stack([values["gate"], values["up"]], axis=2).reshape(11, 128, 96)
        saved[f"{ours}gate_up_proj"] = both.swapaxes(1, 2).copy()
        saved[f"{ours}down_proj"] = values["down"].swapaxes(1, 2).copy()
        tensors[f"{theirs}gate_exps.bias"] = saved[f"{ours}gate_up_proj_bias"][:, ::2]
        tensors[f"{theirs}up_exps.bias"] = saved[f"{ours}gate_up_proj_bias"][:, 1::2]
        tensors[f"{theirs}down_exps.bias"] = saved[f"{ours}down_proj_bias"]
    safetensors.numpy.save_file(saved, source / "model.safetensors")
    others = {name: one for name, one in saved.items() if "experts" not in name}
    tensors |= renamed(others, "GPT_OSS")
    file = convert(source, tmp_path / "model.gguf", "gpt_oss", tensors, feed_forward_length=64)
    assert np.median(np.abs(scores(file) - scores(source))) < 0.05


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Experts in a file whose matrices have every type between them, and the same values plain."""
    folder = tmp_path_factory.mktemp("mixed")
    widths = {"hidden_size": 256, "head_dim": 128, "moe_intermediate_size": 256}
    source = save_tiny_checkpoint(
        folder / "plain", "qwen3_moe", norm_topk_prob=True, num_local_experts=3, **widths
    )
    saved, blocks = gguf_files.load(source), {}
    for name in sorted(
        name for name in saved if "proj" in name or "embed" in name or "head" in name
    ):
        if "experts." in name and "experts.0." not in name:
            continue
        each = [name.replace("experts.0", f"experts.{number}") for number in range(3)]
        shape = (3,) * ("experts" in name) + saved[name].shape
        (own,) = renamed({name: saved[name]}, "QWEN3MOE")
        blocks[own], values = random_blocks(
            QUANTIZED[len(blocks) % len(QUANTIZED)], shape, len(blocks)
        )
        if "experts" in name:
            blocks[own.replace("weight", "scale")] = factors = np.float32([0.5, 0.3, 0.4])
            saved |= dict(zip(each, values * factors[:, None, None], strict=True))
        else:
            saved[name] = values
    safetensors.numpy.save_file(saved, source / "model.safetensors")
    changes = {"embedding_length": 256, "attention.key_length": 128, "expert_count": 3}
    changes["expert_feed_forward_length"] = 256
    tensors = renamed(saved, "QWEN3MOE") | blocks
    return convert(source, folder / "model.gguf", "qwen3_moe", tensors, **changes), source


def test_types_mix_freely_and_none_is_widened(mixed, caplog):
    caplog.set_level(logging.INFO, "ritorno")
    file, plain = mixed
    assert np.median(np.abs(scores(file) - scores(plain))) < 0.1
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert len(types) > 10
    assert all(
        FORMATS[gguf.GGMLQuantizationType[name]].label in caplog.text for name in types - {"F32"}
    )
    assert "bfloat16" not in caplog.text


def test_a_mixed_file_gives_the_same_bits_under_any_load(mixed):
    def replies(**flags):
        return fingerprints(small_llm(mixed[0], **flags).generate(PROMPTS, exact(6)))

    alone = replies(max_num_seqs=1, enforce_eager=True, threads=1)
    assert replies(max_num_batched_tokens=7, threads=3) == alone
    for layout in ("tp2", "tp3 ep", "tp4"):
        assert replies(max_num_batched_tokens=7, threads=1, **flags_of(layout)) == alone


@pytest.mark.parametrize("where", CUDA)
def test_a_mixed_file_runs_on_the_cuda_back_end_with_an_8_bit_cache(mixed, where):
    small = {"max_num_batched_tokens": 4, "max_num_seqs": 1, "num_gpu_blocks_override": 4}
    cuda = {"device": "cuda", "threads": None, "enforce_eager": True, "dtype": "float32", **small}
    ours, plain = (
        llm.generate(PROMPTS[1:], exact(1, prompt_logprobs=0))[0].prompt_logprobs[1:]
        for llm in (small_llm(mixed[0], kv_cache_dtype="int8", **cuda), small_llm(mixed[1]))
    )
    for token, own, other in zip(PROMPTS[1][1:], ours, plain, strict=True):
        assert own[token].logprob == pytest.approx(other[token].logprob, abs=0.15)


def test_dummy_weights_take_the_files_usual_type(mixed, caplog):
    caplog.set_level(logging.INFO, "ritorno")
    assert np.isfinite(scores(mixed[0], load_format="dummy")).all()
    assert re.search(r" of i?q\d", caplog.text)


def test_a_file_is_never_quantized_a_second_time(mixed):
    assert_array_equal(scores(mixed[0], quantization="int4"), scores(mixed[0]))


@pytest.mark.parametrize("is_older", [False, True])
def test_a_vision_file_beside_the_model_gives_it_images(tiny_family, tmp_path, is_older):
    source = edited_copy(tiny_family("idefics3"), tmp_path / "source")
    saved = gguf_files.load(source)
    text = {
        name.replace(".text_model", ""): one
        for name, one in saved.items()
        if "text_model" in name or "lm_head" in name
    }
    vision = renamed(
        {name: one for name, one in saved.items() if "vision" in name or "connector" in name},
        "MMPROJ",
    )
    if is_older:
        swapped = {"ffn_up": "ffn_down", "ffn_down": "ffn_up"}
        vision = {
            ".".join(swapped.get(part, part) for part in name.split(".")): one
            for name, one in vision.items()
        }
    template = {"tokenizer.chat_template": (source / "chat_template.jinja").read_text()}
    file = convert(
        source, tmp_path / "model.gguf", "idefics3", gguf_files.llama_tensors(text, 4), **template
    )
    convert(
        source,
        tmp_path / "mmproj-model.gguf",
        "idefics3 vision",
        {},
        **{"vision.projection_dim": 7},
    )
    convert(source, tmp_path / "mmproj-F32.gguf", "idefics3 vision", vision)

    ours, theirs = (
        small_llm(model).chat(asking(picture(70, 50)), exact(5, logprobs=0))[0]
        for model in (file, source)
    )

    assert ours.prompt_token_ids == theirs.prompt_token_ids
    assert ours.outputs[0].token_ids == theirs.outputs[0].token_ids
    assert ours.outputs[0].cumulative_logprob == pytest.approx(
        theirs.outputs[0].cumulative_logprob, abs=1e-4
    )


def test_pixtrals_queries_and_keys_are_put_back_in_order(tiny_family, tmp_path):
    source = tiny_family("mistral3")
    saved = {name: one for name, one in gguf_files.load(source).items() if "vision_tower" in name}
    heads = HEADERS["mistral3 vision"]["metadata"]["vision.attention.head_count"]
    tensors = {
        name: gguf_files.with_neighbours_paired(one, heads) if re.search("[qk]_proj", name) else one
        for name, one in saved.items()
    }
    file = convert(source, tmp_path / "mmproj.gguf", "mistral3 vision", renamed(tensors, "MMPROJ"))
    vision = VisionFile(GgufFile(file), "mistral3", gguf_catalog())
    for name, tensor in saved.items():
        if "attention." in name:
            view = vision.find(name)
            rows = slice(None) if view.rows is None else view.rows
            assert_array_equal(tensors[name][rows], tensor)


def test_gemma_4s_audio_gates_lose_their_softplus(tiny, tmp_path):
    gates = np.float32([-3, 0, 0.5, 9])
    tensors = {"a.blk.1.per_dim_scale.weight": np.logaddexp(gates, np.float32(0))}
    file = convert(tiny, tmp_path / "mmproj.gguf", "gemma4_audio vision", tensors)
    vision = VisionFile(GgufFile(file), "gemma4", gguf_catalog())
    source = GgufSource([vision.file], vision.find, {})
    ((values, _),) = source.read("model.audio_tower.layers.1.self_attn.per_dim_scale", (4,))
    assert values.ravel() == pytest.approx(gates, abs=1e-5)
