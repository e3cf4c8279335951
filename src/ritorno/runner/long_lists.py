"""Lists more of a position's best tokens than the sampler does, for a large `--max-logprobs`."""

from dataclasses import replace

import numpy as np

from ritorno.core.messages import TokenLogprobs
from ritorno.ir.host_arrays import HostArray


def lengthened(entry: TokenLogprobs, logits: HostArray, count: int) -> TokenLogprobs:
    """The sampler's own entries stay, and its best one gives the normalizer for the rest. As in the
    sampler, a tie goes to the lower id."""
    least = np.partition(logits, -count)[-count]
    (candidates,) = np.nonzero(logits >= least)
    order = candidates[np.argsort(-logits[candidates], kind="stable")][len(entry.top) : count]
    best, best_logprob = entry.top[0]
    logprobs = np.minimum(logits[order] - logits[best] + np.float32(best_logprob), entry.top[-1][1])
    return replace(entry, top=[*entry.top, *zip(order.tolist(), logprobs.tolist(), strict=True)])
