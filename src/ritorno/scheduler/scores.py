"""The log probabilities of a prompt's own tokens, which only its first choice computes."""

from ritorno.core.step import Chunk, StepResult
from ritorno.scheduler.fairness import SequenceGroup
from ritorno.scheduler.sequence import Sequence


def waits_for_scores(sequence: Sequence, group: SequenceGroup) -> bool:
    """Only a prompt's first choice scores it, so no other choice may have a token before that."""
    prompt = sequence.request.prompt
    return any(
        one.request.prompt is prompt
        and one.request.params.prompt_logprobs is not None
        and one.next_logit < len(prompt)
        for one in group.running
    )


def take_scores(sequence: Sequence, chunk: Chunk, result: StepResult, first: int) -> bool:
    """Keep the log probabilities or the vectors of the chunk's prompt tokens. False if one is not
    finite."""
    end = min(chunk.logit_positions.stop, len(sequence.request.prompt) - 1)
    entries = range(first, first + end - chunk.logit_positions.start)
    if any(entry in result.not_finite for entry in entries):
        return False
    if sequence.request.pools_each_token:
        sequence.token_vectors += [*result.vectors[first : first + len(chunk.logit_positions)]]
    else:
        sequence.prompt_logprobs += (result.logprobs[entry] for entry in entries)
    return True
