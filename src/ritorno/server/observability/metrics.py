"""Prometheus metrics, under the names that vLLM's dashboards and autoscalers read."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from ritorno.core.messages import TokenEvent
from ritorno.engine.engine import Engine
from ritorno.server.observability.throughput_log import ThroughputLog
from ritorno.text.replies.reply import Reply

_LABELS = ("model_name", "engine")
_SECONDS = [step * 10.0**power for power in range(-3, 4) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(7) for step in (1, 2, 5)]


@dataclass(slots=True)
class Times:
    """Of one choice, by `time.monotonic`."""

    arrived: float
    first_token: float = 0
    last_token: float = 0


class Metrics(Collector):
    """Reads the engine's counts from the event loop, so a scrape never waits for a step."""

    def __init__(self, engine: Engine, model_name: str, number: int, logs: bool) -> None:
        self._engine, self._labels = engine, [model_name, str(number)]
        self._registry = CollectorRegistry()
        self._prompt_tokens = self._generated_tokens = self._step_tokens = 0
        self._registry.register(self)
        self._log = ThroughputLog(model_name, engine, self._tokens) if logs else None

        def histogram(name: str, help: str, buckets: Sequence[float] = _TOKENS) -> Histogram:
            family = Histogram(
                f"vllm:{name}", help, _LABELS, registry=self._registry, buckets=buckets
            )
            return family.labels(*self._labels)

        def seconds(name: str, help: str) -> Histogram:
            return histogram(f"{name}_seconds", help, _SECONDS)

        self._first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self._between_tokens = seconds("inter_token_latency", "From one token to the next.")
        self._whole = seconds("e2e_request_latency", "From arrival to the last token.")
        self._queued = seconds("request_queue_time", "From arrival to the first step.")
        self._prefill = seconds("request_prefill_time", "From the first step to the first token.")
        self._decode = seconds("request_decode_time", "From the first token to the last.")
        self._per_token = seconds(
            "request_time_per_output_token", "A reply's mean, after its first."
        )
        self._prompts = histogram("request_prompt_tokens", "Tokens of a prompt.")
        self._replies = histogram("request_generation_tokens", "Tokens of a reply.")
        self._longest = histogram("request_max_num_generation_tokens", "A request's longest reply.")
        self._steps = histogram("iteration_tokens_total", "Tokens that a step finished.")
        labels = (*_LABELS, "finished_reason")
        self._finished = Counter(
            "vllm:request_success", "Ended requests.", labels, registry=self._registry
        )
        for reason in ("stop", "length", "abort", "error"):
            self._finished.labels(*self._labels, reason)

    def count_start(self) -> None:
        if self._log:
            self._log.wake()

    def count_event(self, reply: Reply, event: TokenEvent, times: Times) -> None:
        """For a reply that has just taken the event."""
        now, prompt_tokens = time.monotonic(), len(reply.request.prompt)
        if times.first_token:
            self._between_tokens.observe(now - times.last_token)
        else:
            times.first_token, admitted = now, event.admitted_at or now
            self._prompt_tokens += prompt_tokens
            self._step_tokens += prompt_tokens - reply.cached_tokens
            self._first_token.observe(now - times.arrived)
            self._queued.observe(admitted - times.arrived)
            self._prefill.observe(now - admitted)
        times.last_token = now
        self._generated_tokens += event.token is not None
        self._step_tokens += event.token is not None
        if reply.finish_reason:
            self._whole.observe(now - times.arrived)
            self._decode.observe(now - times.first_token)
            self._prompts.observe(prompt_tokens)
            self._replies.observe(tokens := len(reply.tokens))
            if tokens > 1:
                self._per_token.observe((now - times.first_token) / (tokens - 1))
            self.count_end(reply.finish_reason)

    def count_step(self) -> None:
        self._steps.observe(self._step_tokens)
        self._step_tokens = 0

    def count_request(self, replies: Sequence[Reply]) -> None:
        """Once all of its choices have ended."""
        self._longest.observe(max(len(reply.tokens) for reply in replies))

    def _tokens(self) -> tuple[int, int]:
        return self._prompt_tokens, self._generated_tokens

    def count_end(self, reason: str) -> None:
        self._finished.labels(*self._labels, reason).inc()

    def families(self) -> Iterable[Metric]:
        return self._registry.collect()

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
        if len(counts.tier_hits) > 1:
            restored = sum(count for tier, count in counts.tier_hits.items() if tier != "device")
            counters["external_prefix_cache_hits"] = restored, "Those that the tiers gave."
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
        replays = CounterMetricFamily(
            "ritorno:graph_replays", "By graph.", labels=("model_name", "kind", "size")
        )
        for (graph_kind, size), count in counts.replays.items():
            replays.add_metric([self._labels[0], graph_kind, str(size)], count)
        eager = CounterMetricFamily(
            "ritorno:eager_steps", "Steps outside graphs.", labels=("model_name", "reason")
        )
        for reason, count in counts.eager_steps.items():
            eager.add_metric([self._labels[0], reason], count)
        hits = CounterMetricFamily(
            "ritorno:prefix_cache_tier_hits", "Prompt tokens found.", labels=(*_LABELS, "tier")
        )
        for tier, count in counts.tier_hits.items():
            hits.add_metric([*self._labels, tier], count)
        yield from (replays, eager, hits)


class _Together(Collector):
    """A page must name each metric once, with the samples of all the models under it."""

    def __init__(self, models: Sequence[Metrics]) -> None:
        self._models = models

    def collect(self) -> Iterable[Metric]:
        by_name: dict[str, Metric] = {}
        for family in (family for model in self._models for family in model.families()):
            if by_name.setdefault(family.name, family) is not family:
                by_name[family.name].samples += family.samples
        return by_name.values()


def render_metrics(models: Sequence[Metrics]) -> bytes:
    return generate_latest(_Together(models))
