"""Prometheus metrics, under the names that vLLM's dashboards and autoscalers read."""

import time
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ritorno.core.messages import TokenEvent
from ritorno.engine.engine import Engine
from ritorno.frontend.reply import Reply

_LABELS = ("model_name", "engine")
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]


class Metrics(Collector):
    """Reads the engine's counts from the event loop, so a scrape never waits for a step."""

    def __init__(self, engine: Engine, model_name: str, number: int) -> None:
        self._engine, self._labels = engine, [model_name, str(number)]
        self._registry = CollectorRegistry()
        self._prompt_tokens = self._generated_tokens = 0
        self._registry.register(self)

        def histogram(name: str, help: str) -> Histogram:
            family = Histogram(
                f"vllm:{name}_seconds", help, _LABELS, registry=self._registry, buckets=_SECONDS
            )
            return family.labels(*self._labels)

        self._first_token = histogram("time_to_first_token", "From arrival to the first token.")
        self._between_tokens = histogram("inter_token_latency", "From one token to the next.")
        self._whole = histogram("e2e_request_latency", "From arrival to the last token.")
        self._queued = histogram("request_queue_time", "From arrival to the first step.")
        labels = (*_LABELS, "finished_reason")
        self._finished = Counter(
            "vllm:request_success", "Ended requests.", labels, registry=self._registry
        )
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(*self._labels, reason)

    def count_event(
        self, reply: Reply, event: TokenEvent, arrived: float, previous: float | None
    ) -> float:
        """For a reply that has just taken the event. Returns the time."""
        now = time.monotonic()
        if previous is None:
            self._prompt_tokens += len(reply.request.prompt)
            self._first_token.observe(now - arrived)
            self._queued.observe(event.admitted_at - arrived)
        else:
            self._between_tokens.observe(now - previous)
        self._generated_tokens += event.token is not None
        if reply.finish_reason:
            self._whole.observe(now - arrived)
            self.count_end(reply.finish_reason)
        return now

    def count_end(self, reason: str) -> None:
        self._finished.labels(*self._labels, reason).inc()

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        counts = self._engine.statistics()
        gauges = {
            "num_requests_running": (counts.running, "Requests that hold KV blocks."),
            "num_requests_waiting": (counts.waiting, "Requests in the queue."),
            "kv_cache_usage_perc": (counts.cache_usage, "Held blocks, 0 to 1."),
        }
        counters = {
            "prompt_tokens": (self._prompt_tokens, "Tokens of prompts."),
            "generation_tokens": (self._generated_tokens, "Tokens of replies."),
            "num_preemptions": (counts.preemptions, "Requests that gave up their blocks."),
            "prefix_cache_queries": (counts.queried_tokens, "Prompt tokens looked up."),
            "prefix_cache_hits": (counts.hit_tokens, "Prompt tokens found."),
        }
        if counts.drafts:
            drafts, draft_tokens, accepted_tokens = counts.drafts
            counters |= {
                "spec_decode_num_drafts": (drafts, "Drafts verified."),
                "spec_decode_num_draft_tokens": (draft_tokens, "Their tokens."),
                "spec_decode_num_accepted_tokens": (accepted_tokens, "Those accepted."),
            }
        for kind, values in ((GaugeMetricFamily, gauges), (CounterMetricFamily, counters)):
            for name, (value, help) in values.items():
                family = kind(f"vllm:{name}", help, labels=_LABELS)
                family.add_metric(self._labels, value)
                yield family
        replays = CounterMetricFamily("ritorno:graph_replays", "By graph.", labels=("kind", "size"))
        for (graph_kind, size), count in counts.replays.items():
            replays.add_metric([graph_kind, str(size)], count)
        eager = CounterMetricFamily(
            "ritorno:eager_steps", "Steps outside graphs.", labels=["reason"]
        )
        for reason, count in counts.eager_steps.items():
            eager.add_metric([reason], count)
        yield from (replays, eager)
