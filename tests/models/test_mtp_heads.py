"""Each family's MTP head against transformers."""

import copy

import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from transformers.masking_utils import create_compression_mask
from transformers.modeling_layers import MtpLayerHC, MtpModel

from ritorno.ir.sampling import decode_logprobs
from ritorno.layers.draft_heads import MtpHead
from tests.support.checkpoints import load_oracle, random_prompt, save_tiny_checkpoint
from tests.support.models import exact, fingerprints, small_llm

ERNIE = "ernie4_5_moe"


def transformers_head(folder, model):
    if (
        model.config.model_type != ERNIE
    ):  # It looks for a head after the published number of layers.
        model._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2.*"]
    head = MtpModel.from_pretrained(model)
    return lambda ids, hidden, positions: head.forward_layer(
        0, hidden, positions, None, input_ids=ids
    )


def loaded(module, saved, name):
    module = copy.deepcopy(module)
    module.load_state_dict({key: saved[f"mtp.{name}.{key}"] for key in module.state_dict()})
    return module


def qwen_head(folder, model):
    """transformers has no such head, so this one is made of its layer and its norm."""
    saved, text = load_file(folder / "model.safetensors"), model.model
    layer = loaded(text.layers[1], saved, "layers.0")
    names = "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"
    embedding_norm, hidden_norm, norm = (loaded(text.norm, saved, name) for name in names)

    def run(ids, hidden, positions):
        joined = torch.cat([embedding_norm(text.embed_tokens(ids)), hidden_norm(hidden)], -1)
        inputs = joined @ saved["mtp.fc.weight"].T
        return norm(layer(inputs, text.rotary_emb(inputs, positions)))

    return run


def nemotron_head(folder, model):
    """Made of transformers' layers, as Qwen's is."""
    saved, text = load_file(folder / "model.safetensors"), model.model
    for part in ("up_proj", "down_proj"):
        name = "mtp.layers.1.mixer.experts."
        saved[name + part] = torch.stack([saved[f"{name}{n}.{part}.weight"] for n in range(12)])
    layers = [loaded(text.layers[like], saved, f"layers.{n}") for n, like in enumerate((2, 1))]
    names = "layers.0.enorm", "layers.0.hnorm", "layers.1.final_layernorm"
    embedding_norm, hidden_norm, norm = (loaded(text.norm_f, saved, name) for name in names)

    def run(ids, hidden, positions):
        joined = torch.cat([embedding_norm(text.embeddings(ids)), hidden_norm(hidden)], -1)
        return norm(layers[1](layers[0](joined @ saved["mtp.layers.0.eh_proj.weight"].T)))

    return run


def watched(folder, monkeypatch, tokens):
    """An engine, and a list that gets the end and the log probabilities of each draft."""
    speculation, seen = {"method": "mtp", "num_speculative_tokens": tokens, "adaptive": False}, []
    llm = small_llm(folder, speculative_config=speculation, max_num_batched_tokens=37)
    drafter = llm._engine.runner.drafter
    read_results = drafter.read_results

    def watch(pieces):
        seen.extend((pieces[0].end, decode_logprobs(row, 20)) for row in read_results(pieces)())
        return read_results(pieces)

    monkeypatch.setattr(drafter, "read_results", watch)
    return llm, seen


@pytest.mark.parametrize(
    ("family", "oracle"),
    [
        *((family, transformers_head) for family in (ERNIE, "deepseek_v3", "glm4_moe")),
        ("qwen3_5_text", qwen_head),
        ("nemotron_h", nemotron_head),
    ],
)
def test_the_mtp_heads_log_probabilities_are_within_1e_3_of_transformers(
    tiny_family, monkeypatch, family, oracle
):
    llm, seen = watched(tiny_family(family), monkeypatch, tokens=2)
    llm.generate(random_prompt(90), exact(1))  # So that it catches up from a prefix hit.
    (result,) = llm.generate(random_prompt(90), exact(40, temperature=4))
    tokens = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids])

    model = transformers.AutoModelForCausalLM.from_pretrained(
        tiny_family(family), experts_implementation="eager"
    )
    head = oracle(tiny_family(family), model)

    def run_head(ids, hidden):
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        return head(ids, hidden, positions)[:, -1:]

    errors = []
    with torch.no_grad():
        hidden = model.model(tokens).last_hidden_state
        for (end, first), (next_end, second) in zip(seen[:-1:2], seen[1::2], strict=True):
            assert next_end == end + 1
            state = run_head(tokens[:, 1:end], hidden[:, : end - 1])
            ids = torch.cat([tokens[:, 1:end], torch.tensor([[first.token]])], 1)
            next_state = run_head(ids, torch.cat([hidden[:, : end - 1], state], 1))
            for ours, theirs in ((first, state), (second, next_state)):
                expected = model.lm_head(theirs).flatten().log_softmax(-1)
                errors += [abs(logprob - expected[token]) for token, logprob in ours.top]
    assert result.num_cached_tokens == 64
    assert len(errors) > 400
    assert max(errors) < 1e-3


def test_qwen4s_head_is_within_1e_3_of_transformers(tmp_path, monkeypatch):
    """Its groups of keys start a position earlier than transformers', so all are chosen here."""
    folder = save_tiny_checkpoint(tmp_path, "qwen4_moe_text", indexer_budget=64)
    model, saved = load_oracle(folder), load_file(folder / "model.safetensors")
    text, experts = model.model, "mtp.layers.0.mlp.experts."
    for stack, parts in {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.items():
        if experts + stack not in saved:
            each = (
                [saved[f"{experts}{n}.{part}_proj.weight"] for part in parts] for n in range(11)
            )
            saved[experts + stack] = torch.stack([*map(torch.cat, each)])
    mixer = loaded(text.hyper_connection_mixer, saved, "hyper_connection_mixer")
    head = MtpLayerHC(model.config, type(text.layers[1]), type(mixer.hc_norm), type(mixer), 1)
    head.mtp_block, head.hyper_connection_mixer = loaded(text.layers[1], saved, "layers.0"), mixer
    names = {"enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    for part, name in (names | {"e_proj": "fc_embedding", "h_proj": "fc_hidden"}).items():
        setattr(head, part, loaded(getattr(head, part), saved, name))

    llm, seen = watched(folder, monkeypatch, tokens=1)
    (result,) = llm.generate(random_prompt(40), exact(12, temperature=4))
    tokens, streams = torch.tensor([result.prompt_token_ids + result.outputs[0].token_ids]), []
    text.layers[-1].register_forward_hook(lambda *call: streams.append(call[2]))
    with torch.no_grad():
        text(tokens)
        embedded, positions = text.embed_tokens(tokens[:, 1:]), torch.arange(1, 52)[None]
        turns, mask = (
            text.rotary_emb(embedded, positions),
            create_compression_mask(
                config=model.config, inputs_embeds=embedded, attention_mask=None, cache=None
            ),
        )
        states = head(embedded, streams[0][:, :-1], turns, mask, positions, None)
        expected = model.lm_head(states[0]).log_softmax(-1)
    errors = [abs(own - expected[end - 2, token]) for end, row in seen for token, own in row.top]
    assert len(errors) > 100
    assert max(errors) < 1e-3


@pytest.mark.parametrize("family", [ERNIE, "qwen3_5_text", "nemotron_h"])
def test_a_head_can_tap_a_layer_of_the_target(tiny_family, monkeypatch, family):
    monkeypatch.setattr(MtpHead, "read_target", lambda head, ops, taps, final: taps[0])
    llm = small_llm(tiny_family(family), speculative_config={"method": "mtp"}, block_size=32)
    llm.generate(prompt := random_prompt(20), exact(1))
    model = load_oracle(tiny_family(family))
    with torch.no_grad():
        expected = model(torch.tensor([prompt]), output_hidden_states=True).hidden_states[1][0]
    runner = llm._engine.runner
    cached = runner.backend.read(runner.target._shared.hidden_cache)()
    assert_allclose(cached[cached.any(axis=1)], expected, atol=1e-4)


@pytest.mark.parametrize(
    "family",
    [
        "bailing_hybrid",
        "deepseek_v4",
        "deepseek_v32",
        "glm_moe_dsa",
        "hy_v3",
        "mellum",
        "mimo_v2_flash",
        "minimax_m3_vl",
        "nemotron_h_omni",
        "qwen4_moe_text",
        "step3p7",
    ],
)
def test_a_head_that_has_no_oracle_drafts_and_changes_no_bit(tiny_family, family):
    speculation = {"method": "mtp", "num_speculative_tokens": 2, "adaptive": False}
    params = exact(40, logit_bias=dict.fromkeys(range(40, 43), 12))
    drafted, plain = (
        small_llm(tiny_family(family), **flags).generate(random_prompt(50), params)
        for flags in ({"speculative_config": speculation}, {})
    )
    assert fingerprints(drafted) == fingerprints(plain)
    assert drafted[0].outputs[0].num_accepted_tokens
