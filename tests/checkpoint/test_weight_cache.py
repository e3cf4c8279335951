"""The weight cache makes a start quicker, and never changes what is loaded."""

import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file

from ritorno.checkpoint import weight_cache
from ritorno.checkpoint.matrices import MatrixLoader
from ritorno.devices.base import host
from tests.support.checkpoints import random_prompt
from tests.support.command import ritorno
from tests.support.models import exact, fingerprints, small_llm


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RITORNO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(weight_cache, "_LEAST_BYTES", 0)
    monkeypatch.setattr("ritorno.devices.cpu.backend._CHECKSUM_ROW_BYTES", 4096)
    return tmp_path / "cache" / "weights"


@pytest.fixture
def model(tiny_family, tmp_path):
    return shutil.copytree(tiny_family("qwen3_moe"), tmp_path / "model")


@pytest.fixture
def start(cache, model, monkeypatch):
    """Gives a reply, and whether any matrix was read from the checkpoint."""
    reads, load = [], MatrixLoader.load
    monkeypatch.setattr(MatrixLoader, "load", lambda *given: reads.append(given) or load(*given))

    def start(**flags):
        reads.clear()
        llm = small_llm(model, **{"dtype": "bfloat16", "enforce_eager": True} | flags)
        for thread in threading.enumerate():
            if thread.name == "ritorno-weights":
                thread.join()
        return fingerprints(llm.generate(random_prompt(9), exact(4))), bool(reads)

    return start


def edit_weights(model, change):
    file = model / "model.safetensors"
    before, tensors = file.stat(), load_file(file)
    name = "model.layers.0.self_attn.o_proj.weight"
    save_file(tensors | {name: change(tensors[name]).contiguous()}, file, {"format": "pt"})
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_each_form_of_the_weights_has_its_own_file_and_gives_the_same_bits(start, cache):
    forms = [{}, {"dtype": "float32"}, {"quantization": "q4_mix"}, {"quantization": "fp8"}]
    first = [start(**flags) for flags in forms]
    assert [was_read for _, was_read in first] == [True] * 4
    assert [start(**flags) for flags in forms] == [(reply, False) for reply, _ in first]
    assert [file.suffix for file in cache.iterdir()] == [".weights"] * 4


def test_a_self_drafter_is_cached_beside_its_target(start, cache):
    reply, _ = start()
    drafting = {"speculative_config": {"method": "self", "adaptive": False}}
    assert [start(**drafting), start(**drafting)] == [(reply, True), (reply, False)]
    assert len([*cache.iterdir()]) == 2


def test_a_matrix_that_does_not_pack_stays_plain(start, model):
    edit_weights(model, lambda weight: weight * (torch.arange(weight.shape[1]) % 2))
    reply, _ = start(pack_weights=True)
    assert start(pack_weights=True) == (reply, False)


def test_edited_weights_replace_their_file_even_with_the_old_time_and_size(start, cache, model):
    old, _ = start()
    edit_weights(model, lambda weight: -weight)
    new, was_read = start()
    assert was_read and old != new == start(weight_cache_bytes=0)[0]
    assert len([*cache.iterdir()]) == 1


def test_another_config_or_instruction_set_does_not_use_the_file(start, monkeypatch):
    start()
    assert start(hf_overrides={"rms_norm_eps": 0.1})[1]
    monkeypatch.setenv("RITORNO_ISA", "portable")
    assert start(hf_overrides={"rms_norm_eps": 0.1})[1]


def flipped(at):
    return lambda data: data[:at] + bytes([data[at] ^ 1]) + data[at:][1:]


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda data: data[:-1], *map(flipped, (0, 1024, 1028, 4096, 50_000, -1))],
)
def test_a_damaged_file_is_made_again(start, cache, damage):
    reply, _ = start(pack_weights=True)
    (file,) = cache.iterdir()
    file.write_bytes(damage(file.read_bytes()))
    assert [start(pack_weights=True) for _ in range(2)] == [(reply, True), (reply, False)]


def test_the_limit_drops_the_file_used_longest_ago_and_what_a_killed_writer_left(start, cache):
    start()
    (used,) = cache.iterdir()
    start(quantization="int8")
    (unused,) = {*cache.iterdir()} - {used}
    (cache / "left.partial").write_bytes(b"half")
    for age, file in enumerate([used, unused, cache / "left.partial"]):
        os.utime(file, (age, age))
    start()

    start(quantization="int4", weight_cache_bytes=used.stat().st_size + unused.stat().st_size)

    assert used.exists() and not unused.exists()
    assert len([*cache.iterdir()]) == 2


def test_the_next_start_removes_a_killed_writers_file_and_not_a_living_ones(start, cache):
    start()
    (partial := cache / "left.partial").write_bytes(b"half")
    with weight_cache._writing_lock():
        start()
    assert partial.exists()
    assert (start()[1], partial.exists()) == (False, False)


def test_the_cache_is_announced_listed_and_cleared(start, cache, model, capsys, caplog):
    caplog.set_level("INFO", "ritorno")
    start()
    assert f"GB of weights to {cache}" in caplog.text
    assert "the memory goes to 0.00 GB of weights" in caplog.text
    assert str(model) in ritorno(capsys, "cache", "list").out
    assert ritorno(capsys, "cache", "clear").code == 0
    assert not [*cache.iterdir()]


@pytest.mark.parametrize("limit", [0, 1000])
def test_nothing_is_written_when_off_or_too_small(start, cache, limit):
    assert [start(weight_cache_bytes=limit)[1] for _ in range(2)] == [True, True]
    assert not cache.exists()


@pytest.mark.parametrize("fault", ["no folder", "nearly full", "fills up"])
def test_a_bad_disk_costs_only_time(start, cache, monkeypatch, caplog, fault):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    expected = start(weight_cache_bytes=0)
    if fault == "no folder":
        cache.parent.write_text("a file")
    elif fault == "nearly full":
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=10**8))
    else:
        monkeypatch.setattr(os, "replace", fail)
    assert start() == expected
    assert "the weights cannot be cached" in caplog.text
    assert not [*cache.glob("*")]


def test_numa_nodes_change_no_bit_with_or_without_the_cache(start, cache, model, monkeypatch):
    edit_weights(model, lambda weight: weight * (torch.arange(weight.shape[1]) % 2))
    reply, _ = start(weight_cache_bytes=0)
    cores = sorted(os.sched_getaffinity(0))
    monkeypatch.setattr(host, "numa_nodes", lambda: [cores[:1], cores[-1:]])
    assert [start(threads=3), start(threads=3)] == [(reply, True), (reply, False)]
    assert sorted(os.sched_getaffinity(0)) == cores
