"""Audio in a conversation, against transformers on tiny checkpoints."""

import functools

import pytest
import safetensors.torch
import torch

from ritorno import RitornoError
from tests.support.audio import audio_part, feature_extractor, save_tiny_listener, sound
from tests.support.checkpoints import edited_copy, load_oracle
from tests.support.models import exact, fingerprints, logprob_errors, replays, small_llm
from tests.support.ranks import on_ranks
from tests.support.shapes import AUDIO_TOKEN, IMAGE_TOKEN
from tests.support.vision import asking, picture

FAMILIES = ["gemma4", "gemma4_unified", "qwen3_asr"]
PARAMS = exact(8, prompt_logprobs=20, logit_bias={IMAGE_TOKEN: -100, AUDIO_TOKEN: -100})
STEP = {"max_num_batched_tokens": 75, "max_num_seqs": 2}


@pytest.fixture(scope="module")
def listener(tmp_path_factory):
    return functools.cache(lambda name: save_tiny_listener(tmp_path_factory.mktemp(name), name))


def hearing(*clips):
    parts = [*map(audio_part, clips), {"type": "text", "text": "the lazy dog"}]
    return [{"role": "user", "content": parts}]


def oracle_logprobs(folder, family, tokens, clips):
    """Each clip is encoded alone, since in transformers a batch's padding changes its frames."""
    model, ids, rows = load_oracle(folder), torch.tensor([tokens]), []
    for clip in clips:
        found = feature_extractor(family)(
            [clip], padding=True, return_attention_mask=True, return_tensors="pt"
        )
        inputs = (
            found["input_features"],
            found.get("input_features_mask", found.get("attention_mask")),
        )
        output = model.model.get_audio_features(*inputs, return_dict=True)
        is_real = getattr(output, "attention_mask", None)
        rows.append(output.pooler_output if is_real is None else output.pooler_output[is_real])
    joined = torch.cat([one.flatten(0, -2) for one in rows])
    output.pooler_output, output.attention_mask = joined, torch.ones(len(joined), dtype=torch.bool)
    model.model.get_audio_features = lambda *_, **__: output
    logits = model(ids, input_features=inputs[0], input_features_mask=inputs[1]).logits
    return logits[0].log_softmax(-1).detach().numpy()


@pytest.mark.parametrize("lengths", [[0.02], [1.0, 0.337], [2.3519]], ids=str)
@pytest.mark.parametrize("family", FAMILIES)
def test_float32_is_within_1e_3_of_transformers(listener, family, lengths):
    clips = [sound(seconds, seed) for seed, seconds in enumerate(lengths)]
    (result,) = small_llm(listener(family), **STEP).chat(hearing(*clips), PARAMS)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    expected = oracle_logprobs(listener(family), family, tokens, clips)
    assert max(logprob_errors(result, expected)) < 1e-3


def test_the_conformers_reference_agrees(listener):
    llm = small_llm(listener("gemma4"), device="torch:cpu", enforce_eager=True, **STEP)
    (result,) = llm.chat(hearing(*(clips := [sound(0.7), sound(0.2)])), PARAMS)
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    expected = oracle_logprobs(listener("gemma4"), "gemma4", tokens, clips)
    assert max(logprob_errors(result, expected)) < 1e-3


@pytest.mark.parametrize("family", FAMILIES)
def test_the_same_bits_in_any_batch_and_on_two_ranks(listener, family):
    folder = listener(family)
    asked = [hearing(sound(0.1 + seed / 3, seed), sound(0.2)) for seed in range(6)]
    if family != "qwen3_asr":
        asked[2][0]["content"][1:1] = asking(picture(30, 40))[0]["content"][:1]
    eager = small_llm(folder, enforce_eager=True, enable_prefix_caching=False, threads=1)
    alone = fingerprints(eager.chat(one, PARAMS)[0] for one in asked)
    sizes = {"cudagraph_capture_sizes": [3, 64]}
    busy = small_llm(folder, verify_graphs=True, compilation_config=sizes)
    assert fingerprints(busy.chat(asked, PARAMS)) == alone
    assert busy.graph_report()["encoder_steps"]["eager"] == {}
    assert any(kind == "audio" for kind, _ in replays(busy.graph_report()))
    if family == "gemma4":
        assert fingerprints(on_ranks(folder, "tp2", **STEP).chat(asked, PARAMS)) == alone


def test_audio_that_cannot_be_taken_is_refused(listener, tmp_path):
    folder = listener("gemma4")
    llm = small_llm(folder, limit_mm_per_prompt={"audio": 2})
    for clips, message in [
        ([sound(30.1)], "audio 1: it is over 30 seconds long"),
        ([sound(1), sound(0.001)], "audio 2: it is shorter than"),
        ([sound(1)] * 3, "3 pieces of audio; --limit-mm-per-prompt is 2"),
        ([sound(25)] * 2, "--max-model-len is 1,024"),
    ]:
        with pytest.raises(RitornoError, match=message):
            llm.chat(hearing(*clips))
    file = edited_copy(folder, tmp_path) / "model.safetensors"
    tensors = safetensors.torch.load_file(file)
    safetensors.torch.save_file({k: one for k, one in tensors.items() if "audio" not in k}, file)
    with pytest.raises(RitornoError, match="takes no pieces of audio"):
        small_llm(tmp_path).chat(hearing(sound(1)))
