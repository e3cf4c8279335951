"""Waits for the masks that guides make elsewhere, for no longer than a step can spare."""

import time
from collections.abc import Callable, Mapping, Sequence

from ritorno.core.messages import Guide
from ritorno.runner.orders import Masks
from ritorno.runner.runner import SampledDrafts
from ritorno.scheduler.scheduler import ScheduledStep


def wait_for_masks(drafts: Mapping[Guide, Sequence[int]], seconds: float) -> list[Guide]:
    """Ask each guide for its masks, and return those that have them. All get `seconds` together,
    and a guide that has been slow gets none."""
    deadline = time.monotonic() + seconds
    for guide, own_drafts in drafts.items():
        guide.ask(own_drafts)
    for guide in drafts:
        guide.wait(0)  # So that all are at work before any is waited for.
    return [
        guide
        for guide in drafts
        if guide.wait(max(deadline - time.monotonic(), 0) if guide.is_quick else 0)
    ]


def masks_of(step: ScheduledStep, seconds: float, draft: Callable[[], SampledDrafts]) -> Masks:
    """Collect by row the masks of the chunks that sample under a guide. Those that follow drafts
    are waited for no longer than `seconds`. `draft` starts the drafter, if they need its tokens."""
    guided = [
        (chunk, guide)
        for sequence, chunk in zip(step.sequences, step.chunks, strict=True)
        if (guide := sequence.request.guide)
        and chunk.logit_positions
        and chunk.logit_positions.stop >= len(sequence.request.prompt)
    ]
    sampled = draft()() if any(one.drafts and not one.draft_tokens for one, _ in guided) else {}
    drafts = {
        guide: chunk.draft_tokens or sampled[chunk.row] for chunk, guide in guided if chunk.drafts
    }
    wait_for_masks(drafts, seconds)
    return {chunk.row: guide.masks() for chunk, guide in guided}
