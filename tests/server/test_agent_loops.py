"""A long conversation with tools computes, and tokenizes, only what is new."""

import pytest

from ritorno.api.guides import Guides
from ritorno.core.config import EngineConfig
from ritorno.server.startup import load_served_model
from ritorno.text.chat.conversation import Conversation
from ritorno.text.tokenizer.tokenizer import Tokenizer
from tests.support import scripted
from tests.support.agent_loop import PROTOCOLS, run_loop
from tests.support.checkpoints import SMOLLM2, edited_copy

BLOCK = 16


@pytest.fixture(scope="module", params=["llama", "qwen3_5_text"])
def served(request, tiny_family, tmp_path_factory):
    folder = edited_copy(
        tiny_family(request.param), tmp_path_factory.mktemp("loop"), max_position_embeddings=16384
    )
    flags = {"block_size": BLOCK, "num_gpu_blocks_override": 2048, "max_state_snapshots": 8}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Guides, "maker", scripted.scripted_maker)
        return load_served_model(EngineConfig.from_flags(scripted.add_markup(folder), **flags), [])


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_turn_recomputes_at_most_a_block_of_what_is_unchanged(served, protocol):
    served[0].forget_prefixes()
    turns = run_loop(*served, protocol)
    assert turns[-1].unchanged_tokens > 2000
    # A reply that ends among drafts has had no step in which to leave its last snapshot.
    most = BLOCK + served[0].limits.draft_tokens * bool(served[0].limits.state_slots)
    assert max(turn.unchanged_tokens - turn.cached_tokens for turn in turns) <= most


def test_only_new_messages_are_tokenized_and_the_ids_are_the_same(monkeypatch):
    _, model = load_served_model(EngineConfig.from_flags(SMOLLM2, load_format="dummy"), [])
    texts = [f"  {n} é\n\n<|im_end" + "word " * 20 * n for n in range(12)]
    messages = [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]
    model.counted(Conversation(messages[:-1]))
    encoded, encode = [], Tokenizer.encode_pieces
    monkeypatch.setattr(
        Tokenizer, "encode_pieces", lambda self, new: encoded.extend(new) or encode(self, new)
    )
    prompt = model.counted(Conversation(messages))
    assert prompt.tokens == model.text.tokenizer.encode(prompt.text, add_special_tokens=False)
    assert len(texts[-1]) < len("".join(encoded)) < len(texts[-1]) + 100
    model.counted(Conversation(messages, cache_salt="other"))
    assert "".join(encoded).endswith(prompt.text)
