"""Whisper against transformers, and what it makes of long, silent and looping audio."""

import itertools

import numpy as np
import pytest
import torch
import transformers

from ritorno import LLM, RitornoError
from ritorno.text.speech.markup import loop_start
from ritorno.text.speech.words import _best_path, split_words
from tests.support.audio import RATE, WHISPER, save_tiny_whisper, sentences, sound, words_of
from tests.support.models import exact, fingerprints, logprob_errors, replays, small_llm
from tests.support.ranks import on_ranks

START = "<|startoftranscript|>the lazy dog and then they rest in the shade"


@pytest.fixture(scope="module")
def whisper():
    return LLM(WHISPER, threads=2)


@pytest.fixture(scope="module")
def random_whisper(tmp_path_factory):
    return save_tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.mark.parametrize("options", [{"language": "en"}, {"task": "translate"}], ids=str)
def test_greedy_tokens_are_those_of_transformers(whisper, options):
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)
    clips = [np.concatenate(sentences()), sentences()[1]]
    transcripts = whisper.transcribe([(clip, RATE) for clip in clips], **options)
    for clip, transcript in zip(clips, transcripts, strict=True):
        features = extractor(clip, sampling_rate=RATE, return_tensors="pt").input_features
        found = model.generate(features, return_timestamps=True, return_segments=True, **options)
        expected = [
            ([token for token in one["tokens"].tolist() if token < 50_257], float(one["start"]))
            for one in found["segments"][0]
        ]
        actual = [(one.tokens, pytest.approx(one.start)) for one in transcript.segments]
        assert (actual, transcript.language) == (expected, "english")


def test_a_long_recording_loses_and_doubles_no_words_at_its_cuts(whisper):
    each, hiss = sentences(), np.random.default_rng(0).normal(0, 0.003, 45 * RATE)
    order = [0, 1, 2, 3, 4, 2, 0, 4, 3, 1, 0, 2, 3]
    samples = np.concatenate([*(each[at] for at in order), hiss, np.zeros(50 * RATE), each[1]])
    (transcript,) = whisper.transcribe((samples, RATE), word_timestamps=True)
    marks = ["leisure", "young", "selfish", "married", "himself"]
    heard = [word for word in transcript.words if words_of(word.word)[0] in marks]
    assert [words_of(word.word)[0] for word in heard] == [marks[at] for at in [*order, 1]]
    assert abs(len(words_of(transcript.text)) - 198) <= 6
    ends = [0, *np.cumsum([len(each[at]) / RATE for at in order])]
    for word, (start, end) in zip(heard, itertools.pairwise(ends), strict=False):
        assert start < word.start < word.end < end
    assert transcript.words[-1].start > transcript.duration - 3
    times = [time for word in transcript.words for time in (word.start, word.end)]
    assert times == sorted(times)
    assert len({one.seek for one in transcript.segments}) >= 4
    assert " ".join(word.word for word in transcript.words) == transcript.text


def test_silence_gives_no_text(whisper):
    seconds, hiss = np.arange(8 * RATE) / RATE, np.random.default_rng(0).normal(size=8 * RATE)
    sounds = [0 * hiss, hiss / 1000, hiss / 10, np.sin(314 * seconds) / 20, hiss[:1]]
    assert [one.text for one in whisper.transcribe([(one, RATE) for one in sounds])] == [""] * 5


def test_a_prompt_decides_a_spelling(whisper):
    audio = sentences()[0], RATE
    prompts = "", "Mister Jon Dashwud was there. Mister Jon Dashwud said so."
    plain, led = (whisper.transcribe(audio, prompt=one)[0].text for one in prompts)
    assert "Jon Dashwud" in led and "Jon Dashwud" not in plain


def test_a_loop_is_caught_and_said_once(whisper):
    again = whisper.get_tokenizer().encode(" again", add_special_tokens=False)[0]
    before = whisper.graph_report()["steps"]["total"]
    (transcript,) = whisper.transcribe((sentences()[1], RATE), logit_bias={again: 100})
    assert transcript.text == "again"
    assert 6 * 4 < whisper.graph_report()["steps"]["total"] - before < 6 * 60


def test_what_is_a_loop():
    assert loop_start([9, 8, *[1, 2, 3] * 16]) == 5
    assert loop_start([9, 8, *[1, 2, 3] * 15]) is None
    assert loop_start([*range(30)] * 4) == 30
    assert loop_start([*range(30)] * 3) is None


def test_the_time_warp_is_that_of_transformers():
    warp = transformers.models.whisper.generation_whisper._dynamic_time_warping
    for rows, columns in [(1, 9), (7, 40), (30, 11), (5, 1)]:
        costs = np.random.default_rng(rows).normal(size=(rows, columns))
        tokens, times = warp(costs)
        assert _best_path(costs) == [times[tokens == row][0] for row in range(rows)]


def test_words_are_whole_characters_with_their_punctuation():
    pieces = [b' "', b"Wa", b"it", b',"', b" caf", b"\xc3", b"\xa9", b"."]
    assert [*split_words(pieces, True)] == [('"Wait,"', range(1, 3)), ("café.", range(4, 7))]
    pieces = ["今日".encode(), b"\xe3\x81", b"\xaf", "。".encode()]
    assert [*split_words(pieces, False)] == [("今日", range(1)), ("は。", range(1, 3))]


def prompts():
    clips = [sound(seconds, seed) for seed, seconds in enumerate([1, 0.3, 0.01, 0.8, 1] * 2)]
    return [{"prompt": START, "multi_modal_data": {"audio": (one, RATE)}} for one in clips * 2]


def outcomes(llm):
    long = llm.transcribe((sound(2.5), RATE), word_timestamps=True, max_tokens=14)
    return fingerprints(llm.generate(prompts(), exact(40, prompt_logprobs=2))), long


@pytest.fixture(scope="module")
def alone(random_whisper):
    flags = {"enforce_eager": True, "enable_prefix_caching": False, "threads": 1}
    return outcomes(small_llm(random_whisper, max_num_seqs=1, **flags))


@pytest.mark.parametrize("device", ["cpu", "torch:cpu"])
def test_logits_are_within_1e_3_of_transformers(random_whisper, device):
    llm = small_llm(random_whisper, device=device, max_num_batched_tokens=5, enforce_eager=True)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(random_whisper)
    extractor = transformers.WhisperFeatureExtractor(19, chunk_length=1)
    results = llm.generate(prompts()[:3], exact(6, prompt_logprobs=20))
    for prompt, result in zip(prompts(), results, strict=False):
        features = extractor(prompt["multi_modal_data"]["audio"][0], return_tensors="pt")
        tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])
        with torch.no_grad():
            expected = model(**features, decoder_input_ids=tokens).logits[0].log_softmax(-1)
        assert max(logprob_errors(result, expected.numpy())) < 1e-3


@pytest.mark.parametrize(
    "flags",
    [
        {"verify_graphs": True, "max_num_seqs": 3, "max_num_batched_tokens": 2048},
        {"max_num_batched_tokens": 7, "num_gpu_blocks_override": 9, "block_size": 16},
        {"speculative_config": {"method": "self", "adaptive": False}, "max_num_seqs": 4},
    ],
    ids=["graphs", "preemption", "drafts"],
)
def test_the_same_bits_under_load(random_whisper, alone, flags):
    assert outcomes(llm := small_llm(random_whisper, **flags)) == alone
    assert any(kind == "audio" for kind, _ in replays(llm.graph_report()))
    assert llm._engine.scheduler.preemptions or "block_size" not in flags


def test_the_same_bits_on_two_ranks(random_whisper, alone):
    assert outcomes(on_ranks(random_whisper, "tp2")) == alone


def test_a_clip_is_encoded_once_and_outlives_the_process(random_whisper, tmp_path):
    def run():
        llm = small_llm(random_whisper, prefix_cache_dir=str(tmp_path), max_num_seqs=2)
        results = llm.generate(prompts()[:1] * 3, exact())
        llm.reset_prefix_cache()
        return fingerprints(results), llm.graph_report()["encoder_steps"]["total"]

    (first, encodings), (second, none) = run(), run()
    assert (second, encodings, none) == (first, 1, 0)


def test_what_whisper_cannot_do_is_refused(random_whisper, tiny):
    llm, audio = small_llm(random_whisper), (sound(1), RATE)
    for call, message in [
        (lambda: llm.generate("a"), "needs one audio"),
        (lambda: llm.generate([[5, 6]]), "needs audio"),
        (lambda: llm.transcribe(audio, language="fr"), "'fr' is not among the model's: de, en"),
        (lambda: llm.transcribe(audio, prompt="<|de|>"), "special token"),
        (lambda: llm.transcribe([audio, b"x"]), "1: file: it is damaged"),
        (lambda: small_llm(tiny).transcribe(audio), "does not transcribe"),
        (lambda: small_llm(random_whisper, pipeline_parallel_size=2), "can only be 1"),
    ]:
        with pytest.raises(RitornoError, match=message):
            call()
