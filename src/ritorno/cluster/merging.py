"""One answer from those of all replicas."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from prometheus_client import generate_latest
from prometheus_client.core import Metric
from prometheus_client.parser import text_string_to_metric_families


def merged_metrics(pages: Sequence[bytes]) -> bytes:
    return generate_latest(_Sums(pages))


class _Sums:
    """Samples with an `engine` label stay apart, and the others add up."""

    def __init__(self, pages: Sequence[bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterator[Metric]:
        families: dict[str, tuple[Metric, dict[Any, float]]] = {}
        for page in self._pages:
            for family in text_string_to_metric_families(page.decode()):
                _, sums = families.setdefault(family.name, (family, {}))
                for sample in family.samples:
                    key = sample.name, *sample.labels.items()
                    sums[key] = sums.get(key, 0) + sample.value
        for family, sums in families.values():
            family.samples = []
            for (name, *labels), value in sums.items():
                family.add_sample(name, dict(labels), value)
            yield family


def merged_reports(bodies: Sequence[bytes]) -> bytes:
    """Counts add up. The capture time and the arena are the largest of any replica."""
    reports = [msgspec.json.decode(body) for body in bodies]
    whole = reports[0] | {"replicas": len(reports)}
    for key in ("capture_seconds", "arena_bytes"):
        whole[key] = max(report[key] for report in reports)
    for key in ("steps", "draft_steps", "encoder_steps", "histogram"):
        whole[key] = whole[key] and _total([report[key] for report in reports])
    rows: dict[tuple[str, int], Any] = {}
    for row in (row for report in reports for row in report["graphs"]):
        if (first := rows.setdefault((row["kind"], row["size"]), row)) is not row:
            first["replays"] += row["replays"]
            first["live_tokens"] += row["live_tokens"]
            first["retired"] |= row["retired"]
    return msgspec.json.encode(whole | {"graphs": [rows[key] for key in sorted(rows)]})


def merged_sums(bodies: Sequence[bytes]) -> bytes:
    return msgspec.json.encode(_total([*map(msgspec.json.decode, bodies)]))


def _total(values: list[Any]) -> Any:
    """Of numbers, or key by key of mappings."""
    if not isinstance(values[0], dict):
        return sum(values)
    keys = dict.fromkeys(key for value in values for key in value)
    return {key: _total([value[key] for value in values if key in value]) for key in keys}
