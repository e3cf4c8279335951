import json
import shutil

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from ritorno import SamplingParams
from ritorno.checkpoint import safetensors
from ritorno.checkpoint.locate import Hub, locate
from ritorno.core.errors import CheckpointError
from tests.support.checkpoints import edited_copy, hub_headers, hub_listing, save_tiny_checkpoint
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, small_llm
from tests.support.shapes import WRAPPERS
from tests.support.vision import asking, picture

MESSAGES = [{"role": "user", "content": "the fox"}]


def reply(folder, **flags):
    return fingerprints(small_llm(folder, **flags).chat(MESSAGES, exact()))


def test_shards_read_in_small_pieces_give_the_same_model(tiny, tmp_path, monkeypatch):
    expected = reply(tiny)
    shutil.copytree(tiny, tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("model.*"))
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    model.save_pretrained(tmp_path, max_shard_size="200KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    monkeypatch.setattr(safetensors, "_READ_BYTES", 500)
    assert reply(tmp_path) == expected


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_16_bit_file_holds_the_same_weights_as_its_widened_copy(tiny, tmp_path, dtype):
    tensors = {
        k: v.to(getattr(torch, dtype)) for k, v in load_file(tiny / "model.safetensors").items()
    }
    narrow, wide = edited_copy(tiny, tmp_path / "a", dtype=dtype), edited_copy(tiny, tmp_path / "b")
    save_file(tensors, narrow / "model.safetensors")
    save_file({name: value.float() for name, value in tensors.items()}, wide / "model.safetensors")
    assert reply(narrow) == reply(wide, dtype=dtype)
    assert reply(narrow, dtype="float32") == reply(wide)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_json_files_as_windows_saves_them_read_the_same(tiny, tmp_path, encoding):
    for path in edited_copy(tiny, tmp_path).glob("*.json"):
        text = json.dumps(json.loads(path.read_text()), indent=1) + "\n\n"
        path.write_text(text, encoding, newline="\r\n")
    assert reply(tmp_path) == reply(tiny)


def test_nemotron_omni_is_read_under_the_names_of_both_its_releases(tiny_family, tmp_path):
    source = tiny_family("nemotron_h_omni")
    later = {
        "radio_model.model.blocks": "encoder.layer",
        "attn.proj": "attention.output.dense",
        "radio_model.model.patch_generator.cls_token.token": "embeddings.cls_register_token",
        "radio_model.model.patch_generator.embedder": "embeddings.patch_projection",
        "radio_model.model.patch_generator.pos_embed": "embeddings.position_embedding",
        "mlp1.0": "vision_projector.mlp1.norm",
        "mlp1.1": "vision_projector.mlp1.linear1",
        "mlp1.3": "vision_projector.mlp1.linear2",
    }
    tensors = {"sound_projection.linear1.weight": torch.ones(3, 3)}
    for name, tensor in load_file(source / "model.safetensors").items():
        for old, new in later.items():
            name = name.replace(old, new)
        parts = ("query", "key", "value") if ".attn.qkv" in name else ("",)
        for part, rows in zip(parts, tensor.chunk(3) if parts[0] else [tensor], strict=True):
            tensors[name.replace("attn.qkv", f"attention.attention.{part}")] = rows.clone()
    save_file(tensors, edited_copy(source, tmp_path) / "model.safetensors")

    ours, theirs = (
        small_llm(one).chat(asking(picture(70, 50)), exact()) for one in (tmp_path, source)
    )

    assert fingerprints(ours) == fingerprints(theirs)


def test_internvl_is_read_as_its_authors_publish_it(tiny_family, tmp_path):
    vision = WRAPPERS["internvl"]["vision_config"] | {"use_mean_pooling": True}
    source = save_tiny_checkpoint(tmp_path, "internvl", outer={"vision_config": vision})
    colours = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    (source / "preprocessor_config.json").write_text(json.dumps(colours))

    ours, theirs = (
        small_llm(one).chat(asking(picture(70, 50)), exact())
        for one in (tiny_family("internvl_chat"), source)
    )

    assert ours[0].prompt_token_ids == theirs[0].prompt_token_ids
    assert fingerprints(ours) == fingerprints(theirs)


def test_dynamic_rope_is_refused_past_the_length_at_which_it_starts(tiny, tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    settings = {"rope_type": "dynamic", "factor": 2}
    edited_copy(tiny, tmp_path, rope_parameters=settings, max_position_embeddings=99)
    with pytest.raises(CheckpointError, match="up to 99 tokens"):
        small_llm(tmp_path, max_model_len=100)


def test_dummy_weights_need_no_weight_file(tiny, tmp_path):
    (edited_copy(tiny, tmp_path) / "model.safetensors").unlink()
    (result,) = small_llm(tmp_path, load_format="dummy").generate("the", exact())
    assert len(set(result.outputs[0].token_ids)) > 1
    assert -10 < result.outputs[0].cumulative_logprob / 12 < 0


def test_generation_config_gives_the_defaults_and_more_eos_tokens(tiny, tmp_path):
    greedy = small_llm(tiny).generate("the", SamplingParams(temperature=0))[0].outputs[0].token_ids
    settings = {"top_k": 1, "eos_token_id": [2, greedy[3]]}
    (edited_copy(tiny, tmp_path) / "generation_config.json").write_text(json.dumps(settings))
    output = small_llm(tmp_path).generate("the")[0].outputs[0]
    assert (output.token_ids, output.finish_reason) == (greedy[:4], "stop")


def truncate(folder):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-1000])


def edit_tensors(change):
    def edit(folder):
        tensors = load_file(folder / "model.safetensors")
        change(tensors)
        save_file(tensors, folder / "model.safetensors")

    return edit


def replace(name, content):
    return lambda folder: (folder / name).write_bytes(content)


def remove(name):
    return lambda folder: (folder / name).unlink()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "model.safetensors is truncated"),
        (replace("model.safetensors", b"version https://git-lfs"), "not a safetensors file"),
        (replace("model.safetensors", b"\2\0\0\0\0\0\0\0{]"), "has a damaged header"),
        (remove("model.safetensors"), "model.safetensors is missing"),
        (edit_tensors(lambda t: t.pop("lm_head.weight")), "lm_head.weight is missing"),
        (
            edit_tensors(lambda t: t.update({"model.norm.weight": torch.ones(96).long()})),
            "model.norm.weight is I64",
        ),
        (remove("config.json"), "config.json: No such file"),
        (replace("config.json", b'{"a": '), "config.json is not valid JSON"),
        (replace("tokenizer.json", b"{}"), "is not valid: "),
        (replace("chat_template.jinja", b"{% if %}"), "chat template is invalid at line 1"),
        (
            replace("generation_config.json", b'{"top_p": 7}'),
            "generation_config.json or its overrides, top_p",
        ),
        ({"intermediate_size": 150}, "has shape [151, 96]; config.json implies [150, 96]"),
        ({"hidden_size": "wide"}, "hidden_size in config.json cannot be 'wide'"),
        ({"vocab_size": None}, "config.json has no vocab_size"),
        ({"num_key_value_heads": 4}, "num_key_value_heads cannot be 4: it must divide 6 heads"),
        ({"model_type": "rwkv"}, "model_type rwkv) is not supported"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "classifier.weight is missing"),
        ({"architectures": ["LlamaForQuestionAnswering"]}, "QuestionAnswering"),
        (
            {"rope_parameters": {"rope_type": "novel"}},
            "rope_type in the rope settings of config.json cannot be 'novel'",
        ),
        ({"hidden_act": "relu"}, "hidden_act in config.json cannot be 'relu'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with hqq"),
    ],
)
def test_a_bad_checkpoint_gets_one_line(capsys, tiny, tmp_path, damage, message):
    if isinstance(damage, dict):
        edited_copy(tiny, tmp_path, **damage)
    else:
        damage(edited_copy(tiny, tmp_path))
    outcome = ritorno(capsys, "generate", tmp_path, "--prompt", "the")
    assert outcome.code == 1
    assert message in outcome.err
    assert outcome.err.count("\n") == 1


def test_a_model_too_large_for_memory_is_refused_before_it_is_read(tiny):
    with pytest.raises(CheckpointError, match=r"too large: in float32 .* GiB of memory"):
        small_llm(tiny, load_format="dummy", hf_overrides={"vocab_size": 2**31 - 1})


@pytest.fixture
def fetched(tiny, tmp_path, monkeypatch):
    """The names of the files downloaded so far from a stand-in hub, which has org/tiny."""
    repository, fetched = tmp_path / "models--org--tiny", []

    def download(name, revision, allow_patterns, cache_dir, token):
        snapshot = repository / "snapshots" / "abc"
        snapshot.mkdir(parents=True, exist_ok=True)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / revision).write_text("abc")
        for path in (path for pattern in allow_patterns for path in tiny.glob(pattern)):
            fetched.append(path.name)
            shutil.copy(path, snapshot)
        return snapshot

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: hub_listing(tiny))
    monkeypatch.setattr(huggingface_hub, "parse_safetensors_file_metadata", hub_headers(tiny))
    return fetched


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--hf-overrides.model_type", "novel"], "is not supported"),
        (["--hf-overrides.quantization_config.quant_method", "novel"], "quantized with novel"),
        (["--hf-overrides.num_key_value_heads", "4"], "num_key_value_heads cannot be 4"),
        (["--hf-overrides.intermediate_size", "9"], "config.json implies [9, 96]"),
        (["--speculative-config.method", "mtp"], "needs an MTP head"),
        (["--speculative-config.model", "./absent"], "the drafter ./absent"),
        (["--chat-template", "tempalte.jinja"], "neither a file nor a template"),
        (["--chat-template", "{% if %}"], "invalid at line 1"),
    ],
)
def test_what_cannot_run_is_refused_before_the_weights_are_fetched(capsys, fetched, flags, message):
    outcome = ritorno(capsys, "generate", "org/tiny", "--revision", "v2", "--prompt", "a", *flags)
    assert (outcome.code, message in outcome.err) == (1, True)
    assert "model.safetensors" not in fetched


def test_a_hub_name_is_downloaded_once_and_then_found_offline(tiny, fetched):
    folder = locate("org/tiny", Hub("v2"), need_weights=False).folder
    assert "model.safetensors" not in fetched
    assert locate("org/tiny", Hub("v2")).folder == folder
    assert fetched.pop() == "model.safetensors"
    fetched.clear()
    assert reply("org/tiny", revision="v2") == reply(tiny)
    assert not fetched


def test_a_cache_with_only_mistrals_own_file_gets_the_weights(tiny, fetched):
    folder = locate("org/tiny", Hub("v2"), need_weights=False).folder
    save_file({"layers.0.attention.wq.weight": torch.ones(1)}, folder / "consolidated.safetensors")
    assert reply("org/tiny", revision="v2") == reply(tiny)
    assert "model.safetensors" in fetched


def test_an_index_of_shards_that_are_gone_gives_way_to_the_whole_file(tiny, tmp_path):
    index = {"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}
    (edited_copy(tiny, tmp_path) / "model.safetensors.index.json").write_text(json.dumps(index))
    assert reply(tmp_path) == reply(tiny)


def test_a_failed_download_or_a_missing_folder_is_named(tmp_path, monkeypatch):
    def download(*_, **__):
        raise OSError("no\nroute")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    with pytest.raises(CheckpointError, match="downloading it failed: no route"):
        locate("org/absent")
    with pytest.raises(CheckpointError, match="does not exist"):
        locate(str(tmp_path / "absent"))
