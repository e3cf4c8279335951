"""Real speech, made-up sounds, their files, and tiny models that hear."""

import base64
import io
import json
import os
import re
from pathlib import Path

import av
import numpy as np
import pytest
import soundfile
import tokenizers
import torch
import transformers

from tests.support.checkpoints import save_tiny_checkpoint, save_with_random_weights
from tests.support.shapes import AUDIO_TOKEN, IMAGE_TOKEN

WHISPER = "openai/whisper-tiny"
RATE = 16_000

# From LibriVox's reading of Sense and Sensibility, in Debian's pocketsphinx-testdata.
_RECORDINGS = Path("/usr/share/pocketsphinx/test/data/librivox")
_GEMMA_ENCODERS = {
    "gemma4": {
        "hidden_size": 42,
        "num_hidden_layers": 2,
        "num_attention_heads": 3,
        "subsampling_conv_channels": [20, 7],
        "attention_logit_cap": 3.0,
        "output_proj_dims": 37,
    },
    "gemma4_unified": {"audio_embed_dim": 50},
}


def recordings():
    """The files, which have one sentence each."""
    if not _RECORDINGS.is_dir():
        assert not os.environ.get("CI"), "pocketsphinx-testdata is missing"
        pytest.skip("pocketsphinx-testdata is not installed")
    return sorted(_RECORDINGS.glob("*.wav"))


def sentences():
    return [soundfile.read(file, dtype="float32")[0] for file in recordings()]


def words_of(text):
    return re.findall(r"[a-z']+", text.lower())


def sound(seconds, seed=0):
    """Noise that swells and fades, as syllables do."""
    count = round(seconds * RATE)
    swings = np.sin(np.arange(count) / 900 + seed) ** 4 + 0.01
    return (np.random.default_rng(seed).normal(0, 0.1, count) * swings).astype(np.float32)


def saved(samples, rate=RATE, format="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=format)
    return file.getvalue()


def in_container(samples, format, codec):
    with av.open(file := io.BytesIO(), "w", format) as container:
        stream = container.add_stream(codec, rate=48_000, layout="stereo")
        frame = av.AudioFrame.from_ndarray(samples[None], "flt", "mono")
        frame.sample_rate = RATE
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def audio_part(samples):
    data = base64.b64encode(saved(samples, subtype="FLOAT")).decode()
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def save_tiny_listener(folder, family):
    """A language model that takes audio in its prompt."""
    if family == "qwen3_asr":
        return save_tiny_checkpoint(folder, family)
    tokens = {"boa_token_id": IMAGE_TOKEN - 2, "eoa_token_index": IMAGE_TOKEN - 1}
    outer = {"audio_config": _GEMMA_ENCODERS[family], "audio_token_id": AUDIO_TOKEN, **tokens}
    save_tiny_checkpoint(folder, family, outer=outer)
    settings = {"feature_extractor": feature_extractor(family).to_dict()}
    (folder / "processor_config.json").write_text(json.dumps(settings, default=np.ndarray.tolist))
    return folder


def feature_extractor(family):
    if family == "gemma4":
        return transformers.Gemma4AudioFeatureExtractor(feature_size=20)
    if family == "gemma4_unified":
        return transformers.Gemma4UnifiedAudioFeatureExtractor(50, audio_samples_per_token=50)
    return transformers.Qwen3ASRFeatureExtractor(feature_size=21)


def save_tiny_whisper(folder, positions=50):
    """It has random weights, and hears clips of so many fiftieths of a second."""
    torch.manual_seed(0)
    names = "endoftext startoftranscript en de translate transcribe startofprev nospeech"
    special = [f"<|{name}|>" for name in [*names.split(), "notimestamps"]]
    sizes = {"layers": 2, "attention_heads": 3, "ffn_dim": 77}
    config = transformers.WhisperConfig(
        vocab_size=320 + len(special) + positions + 1,
        d_model=48,
        num_mel_bins=19,
        max_source_positions=positions,
        max_target_positions=96,
        pad_token_id=320,
        bos_token_id=320,
        eos_token_id=320,
        decoder_start_token_id=321,
        **{f"{half}_{key}": size for half in ("encoder", "decoder") for key, size in sizes.items()},
    )
    save_with_random_weights(transformers.WhisperForConditionalGeneration(config), folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_tokens([f"spare {n}" for n in range(320 - tokenizer.get_vocab_size())])
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"is_multilingual": True, "alignment_heads": [[1, 2], [0, 1]]}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    return folder
