"""A model is known by its contents."""

import os
import shutil

import pytest

from ritorno.checkpoint import digests
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.checkpoint.identity import ModelIdentity
from ritorno.core.config import EngineConfig


def identity(folder, **flags):
    config = EngineConfig.from_flags(str(folder), **flags)
    return ModelIdentity(config, FolderCheckpoint(folder, config.hf_overrides)).whole


def flip_last_byte(file):
    before, data = file.stat(), file.read_bytes()
    file.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_a_copy_is_the_same_model_and_any_change_makes_another(tiny, tmp_path):
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert identity(copy, threads=1, max_num_seqs=3) == identity(tiny)
    (template := tmp_path / "template.jinja").write_text("{{ 1 }}")
    seen = [identity(copy, **flags) for flags in ({}, {"dtype": "float16"})]
    seen += [identity(copy, hf_overrides={"rms_norm_eps": 0.1})]
    for file in template, *(copy / name for name in ("model.safetensors", "tokenizer.json")):
        seen.append(identity(copy, chat_template=str(template)))
        flip_last_byte(file)
    seen.append(identity(copy, chat_template=str(template)))
    assert len({*seen}) == len(seen)


@pytest.mark.parametrize("is_settled", [True, False])
def test_a_large_file_is_read_again_only_if_it_may_have_changed(tmp_path, monkeypatch, is_settled):
    reads, read = [], digests._read_digest
    monkeypatch.setenv("RITORNO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(digests, "_SETTLED_NANOSECONDS", -1 if is_settled else 10**18)
    monkeypatch.setattr(digests, "_read_digest", lambda *given: reads.append(1) or read(*given))
    (file := tmp_path / "large").write_bytes(bytes(20 << 20))
    first = digests.file_digest(file)
    assert (digests.file_digest(file), len(reads)) == (first, 1 if is_settled else 2)
    for note in (tmp_path / "cache").glob("digests/*"):
        note.write_bytes(b"x" + note.read_bytes()[:-1])
    assert digests.file_digest(file) == first
    flip_last_byte(file)
    assert digests.file_digest(file) != first
