"""Made-up steps, for warm-ups, the self-check and `graphs show`."""

import random

from ritorno.core.limits import Limits
from ritorno.core.messages import EngineRequest
from ritorno.core.sampling_params import SamplingParams
from ritorno.core.step import NO_SLOT, Admission, Chunk, NewBlocks, StateMove
from ritorno.graphs.plan import GraphKey, Kind

_MAX_CONTEXT_TOKENS = 600  # Enough for attention to use every accumulator, and one twice.


def warm_up_chunks(key: GraphKey, limits: Limits, row: int) -> list[Chunk]:
    """A step that fills the graph, as far as the limits allow, and changes no state: it has no
    slots, and only scores its own prompt."""
    start = min(int(key.kind is Kind.DRAFT), limits.max_model_len - 1)  # MTP has no position 0.
    length = 1 if key.kind is Kind.DECODE else min(key.size, limits.max_model_len - start)
    prompt = [0] * min(start + length + 1, limits.max_model_len)
    admission = Admission(
        EngineRequest(0, prompt, SamplingParams(), 0, frozenset(), 0), tuple(prompt)
    )
    scored = range(start, min(start + 1, len(prompt) - 1))
    chunk = Chunk(row, start, start + length, key.kind is Kind.MIXED, scored, (), admission)
    return [chunk] * min(key.size // length, limits.max_num_seqs)


def random_chunks(
    kind: Kind, tokens: int, limits: Limits, vocab_size: int, state_slots: int
) -> list[Chunk]:
    """A varied step of `tokens` tokens, or of as many as the limits allow. It takes rows and blocks
    as it likes, so no request may be running."""
    rng = random.Random(tokens)
    first = int(kind is Kind.DRAFT)
    longest = limits.max_model_len - 1
    if longest <= first:
        return []
    most_each = limits.draft_tokens + 1 if kind is Kind.DECODE else longest
    wanted = max(min(tokens, 3), -(-tokens // most_each))
    pool_blocks = min(map(limits.pool_blocks, limits.windows))
    sequences = min(wanted, limits.max_num_seqs, pool_blocks)
    room = min(longest, pool_blocks // sequences * limits.block_size)
    blocks_each = limits.blocks_for(min(room, _MAX_CONTEXT_TOKENS + -(-tokens // sequences)))
    free_blocks = rng.sample(range(sequences * blocks_each), sequences * blocks_each)

    chunks = []
    for index, row in enumerate(rng.sample(range(limits.max_num_seqs), sequences)):
        count = min((tokens + index) // sequences, most_each, room - first)
        drafts = count - 1 if kind is Kind.DECODE else 0
        # The first sequence is as long as may be. The rest are short, which saves memory.
        most_context = min(room - count, _MAX_CONTEXT_TOKENS)
        start = most_context if index == 0 else rng.randint(first, min(most_context, 70))
        end = start + count
        scores_prompt = index == 1
        params = SamplingParams(
            temperature=index % 2, top_p=0.9, presence_penalty=0.5, logprobs=5, prompt_logprobs=1
        )
        history = rng.choices(range(vocab_size), k=end)
        prompt = history[: end - drafts]
        request = EngineRequest(index, prompt, params, 1, frozenset(), rng.getrandbits(64))
        blocks = tuple(free_blocks.pop() for _ in range(limits.blocks_for(end)))
        new_blocks = tuple(NewBlocks(window, 0, blocks) for window in limits.windows)
        logit_count = count if scores_prompt or drafts else 1
        logits = range(end - min(logit_count, limits.logit_rows(tokens) - sequences + 1), end)
        admission = Admission(request, tuple(history), index % (limits.adapter_slots + 1))
        chunk = Chunk(row, start, end, kind is Kind.MIXED, logits, new_blocks, admission)
        if state_slots:
            accepted = rng.randint(0, limits.draft_tokens) if kind is Kind.DECODE else 0
            move = StateMove(row, row, accepted=accepted, drafts=drafts)
            move = _varied(
                move,
                index,
                range(limits.max_num_seqs, state_slots),
                rng.randint(1 - accepted, count - drafts),
            )
            chunk = chunk._replace(state=move)
        if limits.media and limits.media.is_cross_attended:
            chunk = chunk._replace(clip_slot=index % 2 * (limits.media.cache_tokens - 1))
        elif limits.media and kind is Kind.MIXED:
            rows = rng.choices([NO_SLOT, 0, limits.media.cache_tokens - 1], k=count)
            chunk = chunk._replace(media_rows=tuple(rows))
        chunks.append(chunk)
    return chunks


def _varied(move: StateMove, index: int, snapshots: range, snapshot_tokens: int) -> StateMove:
    """The first sequence leaves a snapshot, the second starts afresh and the third from one."""
    if index == 0 and snapshots:
        return move._replace(snapshot=snapshots[0], snapshot_tokens=snapshot_tokens)
    if index == 1:
        return move._replace(source=NO_SLOT, accepted=0)
    if index == 2 and len(snapshots) > 1:
        return move._replace(source=snapshots[-1], accepted=0)
    return move
