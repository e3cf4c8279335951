"""The flags of every command that loads a model, which are also the keywords of `LLM`."""

import contextlib
import logging
import re
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

import msgspec.inspect
from msgspec import Meta

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, flag_name, json_object, refuse_unknown
from ritorno.core.foreign_options import FOREIGN_FLAGS, check_environment
from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.core.speculation import Speculation

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MAX_IMAGES = 32

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
StepCount = Annotated[int, Meta(ge=1, le=2**20)]
JsonObject = dict[str, Any]

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_FP8_CACHES = "fp8", "fp8_e4m3", "fp8_e5m2"


def _flag(default: Any, help: str, metavar: str | None = "N") -> Any:
    """A field that the command line offers. One with no metavar is a switch."""
    return field(default=default, metadata={"help": help, "metavar": metavar})


@dataclass(frozen=True)
class EngineFlags:
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _flag(
        "auto", "Of weights and KV cache: auto (the checkpoint's), bfloat16, float16, float32.", "T"
    )
    quantization: Literal["fp8", "int8", "int8_wide", "int4", "q4_mix"] | None = _flag(
        None,
        "Round the weights as they load: fp8, or on a CPU int8, int8_wide, q4_mix or int4.",
        "FORMAT",
    )
    kv_cache_dtype: Literal["auto", "int8"] = _flag(
        "auto", "Of the KV cache: auto (as --dtype), or int8, for which fp8 also stands.", "T"
    )
    pack_weights: bool | None = _flag(
        None,
        "Keep bfloat16 weights in 12 bits, with no loss. By default, where it is faster.",
        None,
    )
    weight_cache_bytes: Annotated[int, Meta(ge=0)] | None = _flag(
        None, "Disk space for loaded weights, so that the next start is quick. 20G; 0 is off."
    )
    device: Literal["auto", "cpu", "cuda"] = _flag("auto", "auto, cpu or cuda.", "DEVICE")
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = _flag(
        None, "Compute threads. By default, the cores that this process may use."
    )
    seed: int | None = _flag(None, "Seeds the requests that bring no seed of their own.")
    max_model_len: Count | None = _flag(
        None, "Most tokens in a prompt and its reply. By default, the model's."
    )
    max_num_seqs: StepCount | None = _flag(
        None, "Most requests in one step. By default 64, on a GPU 256, or as many states as fit."
    )
    max_num_batched_tokens: StepCount | None = _flag(
        None, "Most tokens in one step. By default 512, and on a GPU 8192."
    )
    block_size: Annotated[int, Meta(ge=16, le=2**20, multiple_of=16)] = _flag(
        32, "Tokens in a KV block, a multiple of 16."
    )
    num_gpu_blocks_override: Count | None = _flag(None, "The KV cache's size in blocks.")
    kv_cache_memory_bytes: Annotated[int, Meta(ge=1)] | None = _flag(
        None, "The KV cache's size, such as 4G. On a CPU by default a quarter of the memory."
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] | None = _flag(
        None, "The share of a GPU's memory to use, 0.9 by default.", "SHARE"
    )
    enable_prefix_caching: bool = _flag(True, "Reuse the KV blocks of earlier prompts.", None)
    max_state_snapshots: Annotated[int, Meta(ge=0, le=2**20)] | None = _flag(
        None, "Most recurrent states kept for prefix hits. By default 128, or as many as fit."
    )
    enforce_eager: bool = _flag(False, "Use no graphs: launch every step eagerly.", None)
    compilation_config: JsonObject | None = _flag(None, "Graph options, as in vLLM.", "JSON")
    graph_optimization_config: JsonObject | None = _flag(
        None, "The same options, as in FastDeploy.", "JSON"
    )
    verify_graphs: bool = _flag(False, "Check every graph against eager execution first.", None)
    verify_graphs_every: Count | None = _flag(
        None, "Check every Nth replay, and retire a graph that fails."
    )
    speculative_config: JsonObject | None = _flag(
        None, 'Draft tokens ahead, as in {"method": "ngram"}.', "JSON"
    )
    limit_mm_per_prompt: JsonObject | None = _flag(
        None, 'Most images in a prompt, as {"image": 32}. 0 leaves the encoder unloaded.', "JSON"
    )
    mm_processor_kwargs: JsonObject | None = _flag(
        None, "Defaults for min_pixels, max_pixels or do_image_splitting.", "JSON"
    )
    allowed_media_domains: str | list[str] | None = _flag(
        None, "Hosts that images may be fetched from, with commas between.", "HOSTS"
    )
    allowed_local_media_path: str | None = _flag(
        None, "A folder that file:// images may be read from.", "FOLDER"
    )
    chat_template: str | None = _flag(None, "A Jinja chat template, or its file.", "TEXT")
    default_chat_template_kwargs: JsonObject | None = _flag(
        None, 'Defaults for the template, as in {"enable_thinking": false}.', "JSON"
    )
    tool_call_parser: str | None = _flag(
        None, "How the model writes tool calls. By default the chat template shows it.", "NAME"
    )
    reasoning_parser: str | None = _flag(
        None, "How it marks its reasoning, or none. By default the chat template shows it.", "NAME"
    )
    revision: str | None = _flag(None, "A branch, tag or commit on the hub.", "TEXT")
    load_format: Literal["auto", "safetensors", "dummy"] = _flag(
        "auto", "dummy makes random weights, for benchmarks.", "FORMAT"
    )
    hf_overrides: JsonObject | None = _flag(None, "Replaces keys of config.json.", "JSON")


@dataclass(frozen=True)
class EngineConfig(EngineFlags):
    model: str = DEFAULT_MODEL
    graphs: GraphConfig = field(default_factory=GraphConfig)
    max_images: int = DEFAULT_MAX_IMAGES
    speculation: Speculation | None = None
    memory_share: float = 1
    """Of the default KV cache, the part that is this engine's where several share a machine."""

    @classmethod
    def from_flags(cls, model: str, **flags: Any) -> "EngineConfig":
        """Check a user's flags. A flag that is None takes its default."""
        ours = {flag.name: flag for flag in fields(EngineFlags)}
        refuse_unknown(flags, [*ours, *FOREIGN_FLAGS], "flag")
        values: dict[str, Any] = {}
        for name, value in flags.items():
            if value is None:
                continue
            if name in FOREIGN_FLAGS:
                FOREIGN_FLAGS[name].check(flag_name(name), value)
                continue
            if name == "dtype":
                value = _DTYPE_ALIASES.get(str(value), str(value).removeprefix("torch."))
            elif name == "kv_cache_dtype" and value in _FP8_CACHES:
                logger.info("--kv-cache-dtype %s gives the 8-bit cache, which is int8", value)
                value = "int8"
            elif isinstance(value, str):
                value = _parse_text(value, ours[name].type, flag_name(name))
            values[name] = convert(value, ours[name].type, flag_name(name))
        check_environment()
        if {"num_gpu_blocks_override", "kv_cache_memory_bytes"} <= values.keys():
            raise ConfigError("give --num-gpu-blocks-override or --kv-cache-memory-bytes, not both")
        graphs = GraphConfig.parse(
            values.get("compilation_config", {}),
            values.get("graph_optimization_config", {}),
            enforce_eager=values.get("enforce_eager", False),
        )
        checks = values.get("verify_graphs") or values.get("verify_graphs_every")
        if graphs.mode is GraphMode.NONE and (
            checks or graphs != GraphConfig(GraphMode.NONE, passes=graphs.passes)
        ):
            logger.warning("graphs are off, so the other graph options have no effect")
        max_images = _max_images(values.get("limit_mm_per_prompt", {}))
        if "speculative_config" in values:
            values["speculation"] = Speculation.parse(values["speculative_config"], str(model))
        return cls(model=str(model), graphs=graphs, max_images=max_images, **values)


def _max_images(limits: JsonObject) -> int:
    refuse_unknown(limits, ["image", "video", "audio"], "key of --limit-mm-per-prompt")
    for kind in ("video", "audio"):
        if limits.get(kind):
            raise ConfigError(f"{kind} is not supported, so its --limit-mm-per-prompt must be 0")
    given = limits.get("image", DEFAULT_MAX_IMAGES)
    return int(convert(given, Annotated[int, Meta(ge=0)], "image in --limit-mm-per-prompt"))


def _parse_text(text: str, kind: Any, name: str) -> object:
    """Read a value from the command line as its flag's type asks."""
    info = msgspec.inspect.type_info(kind)
    match info.types[0] if isinstance(info, msgspec.inspect.UnionType) else info:
        case msgspec.inspect.DictType():
            return json_object(text, name)
        case msgspec.inspect.IntType():
            return _parse_count(text, name)
        case msgspec.inspect.FloatType():
            with contextlib.suppress(ValueError):
                return float(text)
    return text


def _parse_count(text: str, name: str) -> int:
    """A whole number. As in vLLM, k, m and g are powers of 1,000, and K, M and G of 1,024."""
    if re.fullmatch(r"-?[0-9]{1,30}", text):
        return int(text)
    match = re.fullmatch(r"([0-9]{1,30}(?:\.[0-9]+)?)([kmgKMG])", text)
    if not match:
        raise ConfigError(f"{name} must be a whole number, such as 4096 or 4K, not {text[:100]!r}")
    number, unit = match.groups()
    return int(
        float(number) * (1024 if unit.isupper() else 1000) ** ("kmg".index(unit.lower()) + 1)
    )


@dataclass(frozen=True)
class ImageLimits:
    """In tokens as the language model sees them."""

    item_tokens: int
    """The most in one image or tile."""
    step_tokens: int
    """The most that one step encodes, unless its first item alone has more."""
    cache_tokens: int
    budgets: tuple[int, ...]
    """The sizes of the encoder's graphs, ascending."""
    batch_items: int
    """The most items in one run of the encoder."""
    is_seen_whole: bool = False
    """Whether an item's tokens see each other, so that no chunk may end inside one."""


@dataclass(frozen=True)
class Limits:
    """The engine's capacities, once the model and the machine are known."""

    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int
    """In the pool of the layers that keep most of a sequence."""
    state_snapshots: int | None = None
    """None if the model has no recurrent state."""
    images: ImageLimits | None = None
    draft_tokens: int = 0
    windows: tuple[int | None, ...] = (None,)
    """Layers that keep the same window form a cache group, which has its own pool of blocks. The
    widest comes first, and None keeps every token."""
    scored_tokens: int | None = None
    """The most tokens that a step scores for `prompt_logprobs`, beyond one for each request."""
    window_rows: int | None = None
    """Where memory is short, how many requests' windows the narrower groups hold."""

    @property
    def sampled_rows(self) -> int:
        """The most rows of logits in a step that scores no prompt."""
        return self.max_num_seqs * (self.draft_tokens + 1)

    def logit_rows(self, tokens: int) -> int:
        """Return the most rows of logits in a step of so many tokens."""
        scored = tokens if self.scored_tokens is None else self.scored_tokens
        return min(tokens, self.sampled_rows + scored)

    @property
    def state_slots(self) -> int:
        """A request's own slot has the number of its row. The snapshots' come after those."""
        return 0 if self.state_snapshots is None else self.max_num_seqs + self.state_snapshots

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def window_blocks(self, window: int, tokens: int) -> int:
        """The most blocks that a chunk of so many tokens can reach through a window."""
        return self.blocks_for(max(window, 2) + tokens - 2) + 1

    def pool_blocks(self, window: int | None) -> int:
        """A narrower group gets what all the rows could hold, and as much again for prefixes,
        unless `window_rows` leaves it less."""
        if window is None or window == self.windows[0]:
            return self.num_blocks
        rows, copies = (self.window_rows, 1) if self.window_rows else (self.max_num_seqs, 2)
        held = rows * self.window_blocks(window, 1 + self.draft_tokens)
        return min(self.num_blocks, copies * (held + self.blocks_for(self.max_num_batched_tokens)))
