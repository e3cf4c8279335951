import numpy as np
import pytest
from numpy.testing import assert_allclose

from ritorno import SamplingParams
from ritorno.core.messages import EngineRequest
from ritorno.ir import sampling
from ritorno.ir.buffers import DType
from tests.support import ALL_CASES, reference


def sample(
    device,
    logits,
    params,
    prompt=(0,),
    generated=(),
    stops=(),
    keys=(7,),
    indices=None,
    masks=(),
    **options,
):
    """Result rows for one row of logits: for each noise key, one at each index. `masks` has the
    allowed tokens, or None, for each of the first rows."""
    known = [*prompt, *generated]
    indices = [len(known)] if indices is None else list(indices)
    settings = device.backend.allocate(len(keys), sampling.SETTINGS_WORDS, DType.INT32)
    history = device.backend.allocate(len(keys), max(*indices, len(known)) + 1, DType.INT32)
    for row, key in enumerate(keys):
        request = EngineRequest(0, list(prompt), params, 100, frozenset(stops), key)
        device.backend.write(settings, sampling.encode_settings(request, len(logits)), row)
        device.backend.write(history, np.array(known), row)
    count = len(keys) * len(indices)
    buffers = (
        device.live(np.tile(logits, (count, 1))),
        device.live(np.repeat(np.arange(len(keys)), len(indices)), DType.INT32),
        device.live(np.tile(indices, len(keys)), DType.INT32),
    )
    results = device.live(np.zeros((count, sampling.RESULT_WORDS)), DType.INT32)
    allowed = np.zeros((len(masks) + 1, -(-len(logits) // 32) * 32), bool)
    mask_rows = np.full(count, -1)
    for row, tokens in enumerate(masks):
        if tokens is not None:
            allowed[len(masks) - row, tokens], mask_rows[row] = True, len(masks) - row
    words = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
    table = device.backend.allocate(*words.shape, DType.INT32)
    device.backend.write(table, words)
    grammar = (table, device.live(mask_rows, DType.INT32)) if masks else ()

    def call(ops):
        ops.sample(*buffers, settings, history, results, *grammar, **options)
        return results

    rows = device.run(call)
    assert device.backend.read(history)()[:, indices].ravel().tolist() == rows[:, 0].tolist()
    return rows


def assert_follows(tokens, chances):
    counts = np.bincount(tokens, minlength=len(chances))
    assert not counts[chances == 0].any()
    common = chances * len(tokens) >= 5
    observed, expected = [*counts[common]], [*chances[common] * len(tokens)]
    if chances[~common].sum() > 0:
        observed.append(counts[~common].sum())
        expected.append(chances[~common].sum() * len(tokens))
    assert pytest.importorskip("scipy.stats").chisquare(observed, expected).pvalue > 1e-3


SETTINGS = pytest.mark.parametrize(
    "fields",
    [
        {},
        {"temperature": 0.8, "top_p": 0.95},
        {"temperature": 2, "top_p": 0.3},
        {"top_k": 7},
        {"min_p": 0.1},
        {"temperature": 1.5, "min_p": 0.02, "top_k": 30, "top_p": 0.8},
    ],
    ids=str,
)


@SETTINGS
def test_a_large_vocabulary_gives_the_token_with_the_best_noise(device, normal, fields):
    logits, params, keys = 2 * normal(9001), SamplingParams(logprobs=20, **fields), [7, 2**64 - 5]
    rows = sample(device, logits, params, keys=keys, indices=range(1, 4))

    with np.errstate(divide="ignore"):
        kept = np.log(reference.sampling_distribution(logits, params))
    draws = [kept + reference.noise(key, index, 9001) for key in keys for index in range(1, 4)]
    assert rows[:, 0].tolist() == np.argmax(draws, 1).tolist()
    entry, best = sampling.decode_logprobs(rows[0], 20), np.argsort(-logits, kind="stable")[:20]
    assert entry.rank == (logits > logits[entry.token]).sum() + 1
    assert [token for token, _ in entry.top] == best.tolist()
    assert entry.logprob == pytest.approx(reference.log_softmax(logits)[entry.token], abs=1e-4)


def test_biases_stops_and_penalties_reach_every_part_of_a_large_vocabulary(device):
    logits = np.zeros(9001)
    logits[[100, 4095, 4096, 9000]] = 8, 7, 6, 5
    fields = {"temperature": 0, "frequency_penalty": 2, "min_tokens": 99, "max_tokens": 99}

    def chosen(generated, stops=(), **more):
        params = SamplingParams(**fields, **more)
        return sample(device, logits, params, generated=generated, stops=stops)[0, 0]

    assert chosen([100, 4095]) == 100
    assert chosen([100, 4095, 100]) == 4096
    assert chosen([100, 4095, 100, 4095], stops=[4096]) == 9000
    assert chosen([], logit_bias={8200: 9}) == 8200


@SETTINGS
def test_samples_follow_the_distribution(device, normal, fields):
    if device.is_interpreted or (device.is_reference and not ALL_CASES and len(fields) < 4):
        pytest.skip("too slow")
    logits, params = 2 * normal(77), SamplingParams(**fields)
    rows = sample(device, logits, params, keys=range(200), indices=range(1, 201))
    assert_follows(rows[:, 0], reference.sampling_distribution(logits, params))


def test_neighbouring_indices_and_keys_draw_independently(device):
    if device.is_interpreted:
        pytest.skip("too slow")
    rows = sample(device, np.zeros(6), SamplingParams(), keys=range(200), indices=range(1, 201))
    tokens = rows[:, 0].reshape(200, 200)
    for first, second in ((tokens[::2], tokens[1::2]), (tokens[:, ::2], tokens[:, 1::2])):
        assert_follows((6 * first + second).ravel(), np.full(36, 1 / 36))


@pytest.mark.parametrize(
    "fields", [{"temperature": 1e-9}, {"top_k": 1}, {"top_p": 0}, {"min_p": 1}]
)
def test_the_narrowest_settings_are_greedy(device, normal, fields):
    logits = normal(333)
    rows = sample(
        device, logits, SamplingParams(**fields), keys=range(5 if device.is_interpreted else 50)
    )
    assert set(rows[:, 0]) == {logits.argmax()}


def test_a_tie_goes_to_the_lowest_id(device):
    logits = np.zeros(100)
    logits[[67, 35, 50, 99]] = 1
    assert sample(device, logits, SamplingParams(temperature=0))[0, 0] == 35


@pytest.mark.parametrize("fields", [{"temperature": 0}, {"top_k": 1}, {"top_p": 0.01}])
def test_a_mask_bars_tokens_of_its_own_row_alone(device, normal, fields):
    logits, masks = normal(333), [[0, 31, 32], None, [332], [*range(1, 333, 7)]]
    params = SamplingParams(logit_bias={2: 0.001}, logprobs=0, **fields)
    rows = sample(device, logits, params, keys=range(4), masks=masks)
    expected = [max(tokens or range(333), key=logits.__getitem__) for tokens in masks]
    assert rows[:, 0].tolist() == expected
    own = [sampling.decode_logprobs(row, 0).logprob for row in rows]
    assert_allclose(own, reference.log_softmax(logits)[expected], atol=1e-5)


@pytest.mark.parametrize("seed", range(30))
def test_bias_penalties_and_min_tokens_match_the_reference(device, seed):
    rng = np.random.default_rng(seed)
    logits = device.rounded(rng.standard_normal(12, np.float32) - seed % 2 * 2)
    prompt, generated = rng.integers(12, size=4).tolist(), rng.integers(12, size=8).tolist()
    params = SamplingParams(
        temperature=0,
        repetition_penalty=rng.uniform(0.5, 2),
        presence_penalty=rng.uniform(-1, 1),
        frequency_penalty=rng.uniform(-1, 1),
        logit_bias={int(rng.integers(12)): rng.uniform(-2, 2)},
        min_tokens=8 + seed % 3 // 2,
    )
    stops = np.argsort(logits)[-2:].tolist()
    expected = reference.adjusted_logits(logits, params, prompt, generated, stops).argmax()
    assert sample(device, logits, params, prompt, generated, stops)[0, 0] == expected


@pytest.mark.parametrize("in_prompt", [False, True])
def test_logprobs_are_the_models_own(device, normal, in_prompt):
    logits = 4 * normal(333)
    params = SamplingParams(temperature=0.3, logit_bias={5: 100}, logprobs=20, prompt_logprobs=20)
    (row,) = sample(device, logits, params, prompt=[1, 200], indices=[1 if in_prompt else 2])

    entry, expected = sampling.decode_logprobs(row, 20), reference.log_softmax(logits)
    order = np.argsort(-logits, kind="stable").tolist()
    assert entry.token == (200 if in_prompt else 5)
    assert entry.rank == (logits > logits[entry.token]).sum() + 1
    assert entry.logprob == pytest.approx(expected[entry.token], abs=1e-5)
    assert [token for token, _ in entry.top] == order[:20]
    assert_allclose([logprob for _, logprob in entry.top], expected[order[:20]], atol=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_broken_logits_still_give_a_token_of_the_vocabulary(device, normal, value):
    params = SamplingParams(top_p=0.5, top_k=9, min_p=0.1, logprobs=20)
    for logits in (np.full(21, value), np.where(normal(21) > 0, value, 0)):
        (row,) = sample(device, logits, params)
        entry = sampling.decode_logprobs(row, 20)
        assert {entry.token, *dict(entry.top)} <= set(range(21))


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_a_margin_is_what_the_token_could_lose_and_still_win(device, temperature):
    if device.backend.activation_dtype is not DType.FLOAT32:
        pytest.skip("its logits cannot be moved by so little")
    logits = np.random.default_rng(0).standard_normal(333).astype(np.float32)
    params = SamplingParams(temperature=temperature)
    (row,) = sample(device, logits, params, reports_margin=True)
    winner, margin = np.arange(333) == row[0], sampling.decode_margin(row)
    for more, still_wins in ((-1e-3, True), (1e-3, False)):
        (other,) = sample(device, logits - winner * np.float32(margin + more), params)
        assert (other[0] == row[0]) == still_wins


@SETTINGS
@pytest.mark.parametrize("mode", ["processed_logprobs", "processed_logits", "raw_logits"])
def test_other_modes_report_what_a_token_is_drawn_from_and_draw_the_same(device, fields, mode):
    logits = np.random.default_rng(0).standard_normal(90).astype(np.float32) * 2
    params = SamplingParams(**fields, logprobs=20, logit_bias={3: 2}, presence_penalty=1)
    (row,) = sample(device, logits, params, generated=[4], logprobs_mode=mode)
    reported = sampling.decode_logprobs(row, 20)
    assert reported.token == sample(device, logits, params, generated=[4])[0, 0]
    expected = logits.astype(np.float64)
    if mode != "raw_logits":
        expected[[3, 4]] += 2, -1
        chances = reference.sampling_distribution(expected, params)
        with np.errstate(divide="ignore"):
            kept = np.where(chances > 0, expected / params.temperature, -np.inf)
            expected = np.log(chances) if mode == "processed_logprobs" else kept
    tolerance = 0.1 if device.backend.activation_dtype is DType.BFLOAT16 else 1e-4
    assert_allclose([value for _, value in reported.top], -np.sort(-expected)[:20], atol=tolerance)
    assert reported.logprob == pytest.approx(expected[reported.token], abs=tolerance)
