"""Times an engine on fresh random token ids, so that no tokenizer is needed and no cache helps."""

import random
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ritorno.api.requests import Prompt, RequestBuilder
from ritorno.core.progress import progress_bar
from ritorno.core.sampling_params import SamplingParams
from ritorno.engine.engine import Engine

LATENCY_PERCENTILES = (10, 25, 50, 75, 90, 99)


@dataclass(frozen=True)
class BatchTime:
    prefill_seconds: float
    """Until every request has its first token."""
    decode_seconds: float

    @property
    def seconds(self) -> float:
        return self.prefill_seconds + self.decode_seconds


class RandomBatches:
    def __init__(self, engine: Engine, seed: int | None = None) -> None:
        self._engine = engine
        self._random = random.Random(seed)
        self._builder = RequestBuilder(engine.limits, engine.vocab_size, eos_tokens=(), seed=seed)

    def draft_figures(self) -> dict[str, float]:
        """Over all runs so far."""
        planner = self._engine.scheduler.drafts
        return (
            draft_figures(planner.counts.draft_tokens, planner.counts.accepted_tokens)
            if planner
            else {}
        )

    def run(
        self,
        prompts: int,
        input_len: int,
        params: SamplingParams,
        on_finish: Callable[[], None] = lambda: None,
    ) -> BatchTime:
        engine, vocabulary = self._engine, range(self._engine.vocab_size)
        requests = [
            request
            for _ in range(prompts)
            for request in self._builder.build(
                Prompt(self._random.choices(vocabulary, k=input_len)), params, must_fit=True
            )
        ]
        prefilling = {request.id for request in requests}
        started = prefilled = time.perf_counter()
        for request in requests:
            engine.add(request)
        while engine.is_busy:
            for event in engine.step():
                if event.failure:
                    raise event.failure.as_error()
                if event.request_id in prefilling:
                    prefilling.remove(event.request_id)
                    prefilled = time.perf_counter()
                if event.finish_reason:
                    on_finish()
        return BatchTime(prefilled - started, time.perf_counter() - prefilled)


def draft_figures(drafted: int, accepted: int) -> dict[str, float]:
    return {"draft_tokens": drafted, "accepted_tokens": accepted} if drafted else {}


def measure_latency(
    batches: RandomBatches,
    batch_size: int,
    input_len: int,
    params: SamplingParams,
    warmups: int,
    iterations: int,
) -> dict[str, Any]:
    times = []
    with progress_bar("Measuring", warmups + iterations) as tick:
        for _ in range(warmups + iterations):
            times.append(batches.run(batch_size, input_len, params))
            tick()
    del times[:warmups]
    latencies = [one.seconds for one in times]
    return {
        "avg_latency": _mean(latencies),
        "latencies": latencies,
        "percentiles": {str(p): float(np.percentile(latencies, p)) for p in LATENCY_PERCENTILES},
        "avg_prefill_seconds": _mean([one.prefill_seconds for one in times]),
        "avg_decode_seconds": _mean([one.decode_seconds for one in times]),
        **batches.draft_figures(),
    }


def measure_throughput(
    batches: RandomBatches, prompts: int, input_len: int, params: SamplingParams
) -> dict[str, Any]:
    with progress_bar("Measuring", prompts * params.n) as tick:
        seconds = batches.run(prompts, input_len, params, tick).seconds
    output_tokens = prompts * params.n * (params.max_tokens or 0)
    total_tokens = prompts * input_len + output_tokens
    return {
        "elapsed_time": seconds,
        "num_requests": prompts,
        "total_num_tokens": total_tokens,
        "requests_per_second": prompts / seconds,
        "tokens_per_second": total_tokens / seconds,
        "output_tokens_per_second": output_tokens / seconds,
        **batches.draft_figures(),
    }


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)
