"""`LLM` gives the right result by default, or refuses and names the cause."""

import json
import shutil

import pytest
import torch

from ritorno import LLM, RitornoError, SamplingParams
from ritorno.api.adapters import LoRARequest
from ritorno.checkpoint.folder import FolderCheckpoint
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support.adapters import save_adapter
from tests.support.checkpoints import edited_copy, load_oracle, random_prompt, save_tiny_checkpoint
from tests.support.encoders import save_tiny_embedder, save_tiny_encoder, scores, vectors
from tests.support.models import exact, fingerprints, small_llm


def reply(llm, lora=None):
    return fingerprints(llm.generate(random_prompt(20), exact(4), lora_request=lora))


def test_an_adapter_whose_files_change_is_read_again(tiny, tmp_path):
    llm, paths = small_llm(tiny, enable_lora=True), [str(tmp_path / name) for name in "ab"]
    for seed, path in enumerate(paths):
        save_adapter(tiny, path, seed)
    old, new = (reply(llm, LoRARequest("x", 1, path)) for path in paths)
    shutil.copytree(paths[1], paths[0], dirs_exist_ok=True)
    assert old != new == reply(llm, LoRARequest("x", 1, paths[0]))
    assert reply(llm, LoRARequest("x", 1, paths[0], load_inplace=True)) == new


def test_an_adapter_is_refused_for_another_base_and_not_for_a_copy(tiny, tmp_path):
    lora = LoRARequest("x", 1, str(save_adapter(tiny, tmp_path / "adapter")))
    copy = shutil.copytree(tiny, tmp_path / "copy")
    assert reply(small_llm(copy, enable_lora=True), lora) != reply(small_llm(copy))
    other = save_tiny_checkpoint(tmp_path / "other", "llama", seed=1)
    with pytest.raises(RitornoError, match=r"it was made for .* has other values"):
        reply(small_llm(other, enable_lora=True), lora)


def test_an_adapter_whose_rank_contradicts_its_config_is_refused(tiny, tmp_path):
    file = save_adapter(tiny, tmp_path, rank_pattern={"q_proj": 3}) / "adapter_config.json"
    llm, lora = small_llm(tiny, enable_lora=True), LoRARequest("x", 1, str(tmp_path))
    assert reply(llm, lora) != reply(llm)
    file.write_text(json.dumps(json.loads(file.read_text()) | {"r": 8}))
    with pytest.raises(RitornoError, match=r"has rank 5, and adapter_config\.json says 8"):
        reply(llm, lora)


def test_a_folder_with_a_model_and_an_adapter_needs_a_name_for_the_adapter(tiny, tmp_path):
    save_adapter(tiny, edited_copy(tiny, tmp_path))
    with pytest.raises(RitornoError, match="holds both a model and an adapter"):
        small_llm(tmp_path)
    llm = small_llm(tmp_path, enable_lora=True, lora_modules=[f"tuned={tmp_path}"])
    assert reply(llm, "tuned") != reply(llm) == reply(small_llm(tiny))
    (tmp_path / "config.json").unlink()
    with pytest.raises(RitornoError, match="an adapter alone"):
        small_llm(tmp_path)


def test_only_a_matryoshka_models_vectors_are_cut(tmp_path):
    folder = save_tiny_embedder(tmp_path, "bert")
    with pytest.raises(RitornoError, match="is_matryoshka"):
        vectors(LLM(folder), ["a"], dimensions=8)
    llm = LLM(folder, hf_overrides={"matryoshka_dimensions": [8]})
    assert len(vectors(llm, ["a"], dimensions=8)[0]) == 8
    with pytest.raises(RitornoError, match=r"one of \[8\]"):
        vectors(llm, ["a"], dimensions=9)


def test_a_generative_reranker_needs_its_template(tiny):
    overrides = {"architectures": ["LlamaForSequenceClassification"]}
    llm = LLM(tiny, hf_overrides=overrides | {"classifier_from_token": ["a", "b"]})
    with pytest.raises(RitornoError, match="--chat-template"):
        scores(llm, "a", ["b"])


@pytest.mark.parametrize("keeps_start", [True, False])
@pytest.mark.parametrize("count", [1, 2])
def test_texts_that_are_cut_cost_what_is_kept(tmp_path, keeps_start, count):
    tokenizer = Tokenizer(FolderCheckpoint(save_tiny_encoder(tmp_path, "bert")))
    words = "the quick brown fox jumps over the lazy dog "
    expected = tokenizer.encode_together([words * 9] * count, True, 17, keeps_start)
    characters, inner = [], tokenizer._tokenizer

    class Counting:
        def __getattr__(self, name):
            if name.startswith("encode"):
                return lambda texts, *a, **k: (
                    characters.append(len(str(texts))) or getattr(inner, name)(texts, *a, **k)
                )
            return getattr(inner, name)

    tokenizer._tokenizer = Counting()
    assert tokenizer.encode_together([words * 20_000] * count, True, 17, keeps_start) == expected
    assert len(expected[0]) == 17 and 0 < sum(characters) < 20_000


def test_long_lists_of_logprobs_match_transformers(tiny):
    prompt, llm = random_prompt(9), small_llm(tiny, max_logprobs=-1)
    (result,) = llm.generate(prompt, SamplingParams(max_tokens=1, logprobs=100, prompt_logprobs=-1))
    with torch.no_grad():
        expected = load_oracle(tiny)(torch.tensor([prompt])).logits[0].log_softmax(-1)
    listed = {token: one.logprob for token, one in result.prompt_logprobs[5].items()}
    assert listed == pytest.approx(dict(enumerate(expected[4].tolist())), abs=1e-3)
    best = {token for token, one in result.outputs[0].logprobs[0].items() if one.rank <= 100}
    assert best == {*expected[-1].topk(100).indices.tolist()}
    with pytest.raises(RitornoError, match="--max-logprobs is 20"):
        small_llm(tiny).generate(prompt, SamplingParams(logprobs=21))


def test_an_ordinary_script_for_vllm_runs(tiny):
    llm, params = small_llm(tiny), SamplingParams(max_tokens=3, ignore_eos=True, stop=["zzz"])
    tokenizer, copy = llm.get_tokenizer(), params.clone()
    ids = tokenizer(["the fox", "a dog"])["input_ids"]
    assert tokenizer.batch_decode(ids, skip_special_tokens=True) == ["the fox", "a dog"]
    assert tokenizer.pad_token_id in (None, *range(3))
    assert copy == params and copy is not params
    metrics = llm.generate("the fox", copy)[0].metrics
    assert metrics.num_generation_tokens == 3
    assert metrics.queued_ts <= metrics.first_token_ts <= metrics.last_token_ts
    with pytest.raises(RitornoError, match=r"^prompt 1: "):
        llm.generate(["a", "", "b"], params)
