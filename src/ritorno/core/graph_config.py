"""What the user asked of the graphs, in vLLM's spelling or FastDeploy's."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any

from msgspec import Meta

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.core.vllm_flags import FOREIGN_GRAPH_KEYS

MAX_CAPTURE_SIZES = 1024
CaptureSizes = Annotated[
    tuple[Annotated[int, Meta(ge=1)], ...], Meta(min_length=1, max_length=MAX_CAPTURE_SIZES)
]


class GraphMode(StrEnum):
    NONE = "NONE"
    PIECEWISE = "PIECEWISE"
    FULL_DECODE_ONLY = "FULL_DECODE_ONLY"
    FULL_AND_PIECEWISE = "FULL_AND_PIECEWISE"
    FULL = "FULL"


_KEY_TYPES: Mapping[str, Any] = {
    "cudagraph_capture_sizes": CaptureSizes,
    "cudagraph_mm_encoder": bool,
    "cudagraph_mode": str,
    "cudagraph_num_of_warmups": Annotated[int, Meta(ge=0)],
    "cudagraph_only_prefill": bool,
    "cudagraph_prefill_limit": Annotated[int, Meta(ge=0)],
    "encoder_cudagraph_max_vision_items_per_batch": Annotated[int, Meta(ge=1)],
    "encoder_cudagraph_token_budgets": CaptureSizes,
    "full_cuda_graph": bool,
    "max_cudagraph_capture_size": Annotated[int, Meta(ge=1)],
    "passes": bool,
    "use_cudagraph": bool,
}


@dataclass(frozen=True)
class GraphConfig:
    mode: GraphMode | None = None
    """None takes the highest mode that the model's ops allow."""
    capture_sizes: tuple[int, ...] | None = None
    max_capture_size: int | None = None
    prefill_limit: int | None = None
    only_prefill: bool = False
    warmups: int | None = None
    """None takes the device's default."""
    encoder_graphs: bool | None = None
    """None is on."""
    encoder_budgets: tuple[int, ...] | None = None
    encoder_batch_items: int | None = None
    passes: bool = True
    """Whether a recording is fused. Without, every op that a model calls is a launch of its own."""

    @classmethod
    def parse(cls, *sources: Mapping[str, Any], enforce_eager: bool = False) -> "GraphConfig":
        keys = _merge(sources)
        config = cls(
            mode=GraphMode.NONE if enforce_eager else _mode(keys),
            capture_sizes=keys.get("cudagraph_capture_sizes"),
            max_capture_size=keys.get("max_cudagraph_capture_size"),
            prefill_limit=keys.get("cudagraph_prefill_limit"),
            only_prefill=keys.get("cudagraph_only_prefill", False),
            warmups=keys.get("cudagraph_num_of_warmups"),
            encoder_graphs=keys.get("cudagraph_mm_encoder"),
            encoder_budgets=keys.get("encoder_cudagraph_token_budgets"),
            encoder_batch_items=keys.get("encoder_cudagraph_max_vision_items_per_batch"),
            passes=keys.get("passes", True),
        )
        if enforce_eager and _mode(keys) not in (None, GraphMode.NONE):
            raise ConfigError(f"--enforce-eager contradicts the graph mode {_mode(keys)}")
        if config.only_prefill and config.mode is GraphMode.FULL_DECODE_ONLY:
            raise ConfigError("cudagraph_only_prefill contradicts the mode FULL_DECODE_ONLY")
        return config


def _merge(sources: tuple[Mapping[str, Any], ...]) -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for source in sources:
        refuse_unknown(source, [*_KEY_TYPES, *FOREIGN_GRAPH_KEYS], "graph option")
        for key, given in source.items():
            if key in FOREIGN_GRAPH_KEYS:
                FOREIGN_GRAPH_KEYS[key].check(key, given)
            elif given is not None:
                value = convert(given, _KEY_TYPES[key], key)
                if keys.setdefault(key, value) != value:
                    raise ConfigError(f"{key} is given twice, as {keys[key]!r} and {value!r}")
    return keys


def _mode(keys: Mapping[str, Any]) -> GraphMode | None:
    """The mode that the three keys which can name one agree on."""
    if "cudagraph_mode" in keys:
        name = keys["cudagraph_mode"].upper()
        refuse_unknown([name], list(GraphMode.__members__), "cudagraph_mode")
        mode = GraphMode(name)
    elif keys.get("use_cudagraph") is False:
        return GraphMode.NONE
    elif "full_cuda_graph" in keys:
        return GraphMode.FULL if keys["full_cuda_graph"] else GraphMode.PIECEWISE
    else:
        return None
    has_full_graphs = mode not in (GraphMode.NONE, GraphMode.PIECEWISE)
    implied = {"use_cudagraph": mode is not GraphMode.NONE, "full_cuda_graph": has_full_graphs}
    for key, value in implied.items():
        if keys.get(key, value) != value:
            raise ConfigError(f"{key}: {str(not value).lower()} contradicts cudagraph_mode {mode}")
    return mode
