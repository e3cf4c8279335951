"""The figures of a serving benchmark, under vLLM's names."""

import itertools
from collections import Counter
from collections.abc import Sequence

import numpy as np

from ritorno.bench.in_process import draft_figures
from ritorno.bench.load import RequestTiming

METRICS = ("ttft", "tpot", "itl", "e2el")


def serving_figures(
    timings: Sequence[RequestTiming], percentiles: Sequence[float]
) -> dict[str, float]:
    """At least one request must have succeeded."""
    done = [timing for timing in timings if timing.error is None]
    start = min(timing.start for timing in timings)
    seconds = max(timing.chunk_times[-1] for timing in done) - start
    input_tokens = sum(timing.input_tokens for timing in done)
    output_tokens = sum(timing.output_tokens for timing in done)
    each_second = Counter(int(at - start) for timing in done for at in timing.chunk_times)
    changes = sorted(c for t in done for c in ((t.start, 1), (t.chunk_times[-1], -1)))
    figures = {
        "completed": len(done),
        "failed": len(timings) - len(done),
        "duration": seconds,
        "total_input_tokens": input_tokens,
        "total_output_tokens": output_tokens,
        "request_throughput": len(done) / seconds,
        "output_throughput": output_tokens / seconds,
        "max_output_tokens_per_s": max(each_second.values()),
        "max_concurrent_requests": max(itertools.accumulate(change for _, change in changes)),
        "total_token_throughput": (input_tokens + output_tokens) / seconds,
    }
    figures |= draft_figures(
        sum(t.draft_tokens for t in done), sum(t.accepted_tokens for t in done)
    )
    samples = {
        "ttft": [t.chunk_times[0] - t.start for t in done],
        "tpot": [
            (t.chunk_times[-1] - t.chunk_times[0]) / (t.output_tokens - 1)
            for t in done
            if t.output_tokens > 1
        ],
        "itl": [
            after - before for t in done for before, after in itertools.pairwise(t.chunk_times)
        ],
        "e2el": [t.chunk_times[-1] - t.start for t in done],
    }
    for metric in METRICS:
        milliseconds = np.array(samples[metric] or [0]) * 1000
        figures[f"mean_{metric}_ms"] = float(milliseconds.mean())
        figures[f"median_{metric}_ms"] = float(np.median(milliseconds))
        for percentile in percentiles:
            figures[f"p{percentile:g}_{metric}_ms"] = float(np.percentile(milliseconds, percentile))
    return figures


def detailed_figures(timings: Sequence[RequestTiming]) -> dict[str, list[object]]:
    """Return one entry for each request, with times in seconds."""
    return {
        "input_lens": [one.input_tokens for one in timings],
        "output_lens": [one.output_tokens for one in timings],
        "ttfts": [one.chunk_times[0] - one.start if one.chunk_times else 0 for one in timings],
        "itls": [np.diff(one.chunk_times).tolist() for one in timings],
        "errors": [one.error or "" for one in timings],
    }
