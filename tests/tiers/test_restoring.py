"""A prefix from a tier gives the bits that computing it would, and a bad one is computed."""

import errno
import logging
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import threading

import pytest

from ritorno.core.errors import ConfigError
from ritorno.tiers.folder import FolderTier
from tests.support.adapters import save_adapter
from tests.support.checkpoints import random_prompt, with_tensor_value
from tests.support.command import wait_for
from tests.support.models import exact, fingerprints, small_llm
from tests.support.ranks import flags_of
from tests.support.vision import asking, picture

PROMPT = random_prompt(200)


def run(folder, cache, prompt=PROMPT, params=None, lora=None, **flags):
    """Start an engine, and give its reply's bits and cached tokens once all is written."""
    llm = small_llm(folder, prefix_cache_dir=cache and str(cache), **flags)
    results = llm.generate([prompt], params or exact(), lora_request=lora)
    llm.reset_prefix_cache()
    return fingerprints(results), results[0].num_cached_tokens


def files_in(cache):
    return sorted(cache.glob("*/*"))


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        *((family, {}) for family in ("deepseek_v3", "gemma4_text", "mamba2", "qwen4_moe")),
        ("llama", {"kv_cache_dtype": "int8", "dtype": "bfloat16"}),
        ("gpt_oss", {"max_num_batched_tokens": 50}),
        ("qwen3_5_text", {"speculative_config": {"method": "mtp", "adaptive": False}}),
        ("granitemoehybrid", flags_of("tp2 pp2") | {"threads": None}),
        ("zamba2", {"device": "torch:cpu", "threads": None, "enforce_eager": True}),
    ],
    ids=str,
)
def test_after_a_restart_the_prefix_is_found_and_gives_the_same_bits(
    tiny_family, tmp_path, monkeypatch, family, flags
):
    monkeypatch.setattr("ritorno.engine.prefix_tiers._PIECE_BYTES", 30_000)
    flags = flags | {"max_num_batched_tokens": 192} if "device" in flags else flags
    cold, cached = run(tiny_family(family), tmp_path, **flags)
    assert cached == 0
    assert run(tiny_family(family), tmp_path, **flags) == (cold, 192)


@pytest.mark.parametrize("family", ["gemma3_text", "granitemoehybrid"])
def test_the_next_turn_starts_from_the_end_of_the_last_reply(tiny_family, tmp_path, family):
    (((_, [(reply, _)]),), _) = run(folder := tiny_family(family), tmp_path, params=exact(100))
    turn = PROMPT + reply + random_prompt(9)
    assert run(folder, tmp_path, turn) == (run(folder, None, turn)[0], 288)


def test_an_image_is_not_encoded_again_in_another_prompt(tiny_family, tmp_path):
    def ask(cache, before):
        llm = small_llm(tiny_family("qwen2_5_vl"), prefix_cache_dir=cache)
        chat = [{"role": "system", "content": [{"type": "text", "text": before}]}]
        results = llm.chat([*chat, *asking(picture(80, 56))], exact())
        llm.reset_prefix_cache()
        return fingerprints(results), llm.graph_report()["encoder_steps"]["total"]

    assert ask(str(tmp_path), "fox")[1] == 1
    assert ask(str(tmp_path), "dog") == (ask(None, "dog")[0], 0)


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "granitemoehybrid"])
def test_host_memory_gives_back_what_was_evicted_or_preempted(tiny_family, family):
    prompts, params = [random_prompt(length) for length in (90, 70, 130, 40)], exact(70)
    expected = fingerprints(small_llm(tiny_family(family)).generate(prompts, params))
    tight = {"num_gpu_blocks_override": 15, "block_size": 16, "max_num_batched_tokens": 37}
    llm = small_llm(tiny_family(family), kv_offloading_size=0.1, **tight)
    assert fingerprints(llm.generate(prompts, params)) == expected
    llm._engine.flush_tiers().result()
    results = llm.generate(prompts, params)
    assert fingerprints(results) == expected
    assert [one.num_cached_tokens for one in results] == [80, 64, 128, 32]
    counts = llm._engine.statistics()
    assert counts.preemptions and counts.cache_usage == 0
    assert sum(counts.tier_hits.values()) == 304 and counts.tier_hits["host"] > 100


def flip_a_byte(file, others):
    data = bytearray(file.read_bytes())
    data[random.Random(file.name).randrange(len(data))] ^= 4
    file.write_bytes(data)


DAMAGE = {
    "a flipped byte": flip_a_byte,
    "a cut file": lambda file, others: os.truncate(file, file.stat().st_size - 1),
    "an empty file": lambda file, others: os.truncate(file, 0),
    "a longer file": lambda file, others: os.truncate(file, 1 << 20),
    "another block": lambda file, others: shutil.copyfile(others[0], file),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_computed_again_and_replaced(tiny_family, tmp_path, caplog, damage):
    folder = tiny_family("granitemoehybrid")
    cold, _ = run(folder, tmp_path, params=exact(3))
    files = files_in(tmp_path)
    for file in files[1::2] if damage == "another block" else files:
        DAMAGE[damage](file, files)
    bits, cached = run(folder, tmp_path, params=exact(3))
    assert (bits, cached, "a damaged value" in caplog.text) == (cold, 0, True)
    assert run(folder, tmp_path, params=exact(3)) == (cold, 192)


def test_no_other_weights_flags_salt_or_adapter_finds_a_prefix(tiny, tmp_path):
    cache, adapter = tmp_path / "cache", save_adapter(tiny, tmp_path / "adapter")
    name = "model.layers.0.self_attn.k_proj.weight"
    with_adapter = {"enable_lora": True, "lora_modules": [f"a={adapter}"], "lora": "a"}
    salted = {"prompt": {"prompt_token_ids": PROMPT, "cache_salt": "mine"}}
    others = [{}, {"dtype": "float16"}, {"quantization": "int8"}, salted, with_adapter]
    others += [{"hf_overrides": {"rms_norm_eps": 0.1}}, {"kv_cache_dtype": "int8"}]
    assert [run(tiny, cache, **flags)[1] for flags in others] == [0] * len(others)
    assert run(with_tensor_value(tiny, tmp_path / "other", name, 0, 0.5), cache)[1] == 0
    assert run(shutil.copytree(tiny, tmp_path / "moved"), cache, **with_adapter)[1] == 192
    settings = adapter / "adapter_config.json"
    settings.write_text(settings.read_text().replace('"lora_alpha": ', '"lora_alpha": 1'))
    assert run(tiny, cache, **with_adapter)[1] == 0


def test_only_its_owner_can_read_the_folder_and_only_a_reset_of_the_tiers_empties_it(
    tiny, tmp_path
):
    (tmp_path / "notes.txt").write_text("mine")
    llm = small_llm(tiny, prefix_cache_dir=str(tmp_path))
    llm.generate(PROMPT, exact(1))
    llm.reset_prefix_cache()
    (own,) = {file.parent for file in files_in(tmp_path)}
    assert {stat.S_IMODE(one.stat().st_mode) & 0o077 for one in (own, *files_in(tmp_path))} == {0}
    llm.reset_prefix_cache(reset_connector=True)
    assert not files_in(tmp_path) and (tmp_path / "notes.txt").exists()
    own.chmod(0o777)
    with pytest.raises(ConfigError, match="open to its owner alone"):
        small_llm(tiny, prefix_cache_dir=str(tmp_path))


def test_two_writers_keep_a_folder_under_its_limit_and_spare_what_is_used(tmp_path):
    tiers = [FolderTier("disk", str(tmp_path), 100_000) for _ in range(2)]
    for number in range(400):
        tiers[number % 2].put(number.to_bytes(2), bytes(1000))
        assert tiers[0].touch([bytes(2)]) == [True]
        assert len(files_in(tmp_path)) <= 100
    assert tiers[1].touch([(5).to_bytes(2), (390).to_bytes(2)]) == [False, True]


def test_a_full_disk_or_a_deleted_folder_harms_no_reply(tiny, tmp_path, monkeypatch, caplog):
    def is_full(*given):
        raise OSError(errno.ENOSPC, "No space left on device")

    llm = small_llm(tiny, prefix_cache_dir=str(tmp_path / "cache"))
    with monkeypatch.context() as patch:
        patch.setattr("ritorno.tiers.folder.os.replace", is_full)
        cold = fingerprints(llm.generate(PROMPT, exact()))
        llm.reset_prefix_cache()
    assert caplog.text.count("No space left") == 1 and not files_in(tmp_path / "cache")
    shutil.rmtree(tmp_path / "cache")
    for cached in (0, 192):
        results = llm.generate(PROMPT, exact())
        assert (fingerprints(results), results[0].num_cached_tokens) == (cold, cached)
        llm.reset_prefix_cache()


def test_a_tier_that_hangs_is_given_up(tiny, tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.WARNING)
    answers = threading.Event()
    monkeypatch.setattr("ritorno.engine.prefix_tiers.PATIENCE_SECONDS", 0.05)
    monkeypatch.setattr(FolderTier, "touch", lambda tier, keys: [not answers.wait()] * len(keys))
    llm = small_llm(tiny, prefix_cache_dir=str(tmp_path))
    prompts = [PROMPT, random_prompt(90)]
    try:
        results = [result for prompt in prompts for result in llm.generate(prompt, exact())]
    finally:
        answers.set()
    assert fingerprints(results) == fingerprints(small_llm(tiny).generate(prompts, exact()))
    assert caplog.text.count("does not answer") == 1


def test_a_writer_that_is_killed_leaves_only_whole_files(tiny, tmp_path):
    program = (
        "import sys, random; from ritorno import LLM, SamplingParams\n"
        "llm = LLM(sys.argv[1], prefix_cache_dir=sys.argv[2], speculate=False)\n"
        "for n in range(10**6):\n"
        "    prompt = random.Random(n).choices(range(300), k=900)\n"
        "    llm.generate(prompt, SamplingParams(max_tokens=1))"
    )
    with subprocess.Popen([sys.executable, "-c", program, tiny, tmp_path]) as process:
        wait_for(lambda: len(files_in(tmp_path)) > 60)
        process.send_signal(signal.SIGKILL)
    assert len({file.stat().st_size for file in files_in(tmp_path) if not file.suffix}) == 1
    prompt = random.Random(0).choices(range(300), k=900)
    assert run(tiny, tmp_path, prompt) == (run(tiny, None, prompt)[0], 896)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"prefix_cache_bytes": "1G"}, "needs --prefix-cache-dir"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "leaves nothing"),
        ({"kv_transfer_config": {"kv_connector": "NixlConnector"}}, "either the url of a Redis"),
        ({"kv_transfer_config": {"kv_connector": "OffloadingConnector"}}, "cpu_bytes_to_use"),
        ({"prefix_cache_dir": "/dev/null"}, "cannot keep prefixes in /dev/null"),
    ],
)
def test_flags_that_cannot_work_are_refused(tiny, flags, message):
    with pytest.raises(ConfigError, match=message):
        small_llm(tiny, **flags)


def test_vllms_offloading_connector_names_host_memory_and_a_folder(tiny, tmp_path):
    extra = {
        "cpu_bytes_to_use": 1e8,
        "secondary_tiers": [{"type": "fs", "root_dir": str(tmp_path)}],
    }
    config = {"kv_connector": "OffloadingConnector", "kv_connector_extra_config": extra}
    run(tiny, tmp_path)
    llm = small_llm(tiny, kv_transfer_config=config)
    for _ in range(2):
        llm.generate(PROMPT, exact(1))
        llm.reset_prefix_cache()
    assert llm._engine.statistics().tier_hits == {"device": 0, "host": 192, "disk": 192}
