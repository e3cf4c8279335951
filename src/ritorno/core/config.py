"""The flags of every command that loads a model, which are also the keywords of `LLM`."""

import logging
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, flag_name, json_object, refuse_unknown
from ritorno.core.flag_values import (
    ALIASES,
    CHECKPOINT_SCHEMES,
    fold_aliases,
    is_set,
    parse_text,
    respelled,
    with_attention_backend,
)
from ritorno.core.graph_config import GraphConfig, GraphMode
from ritorno.core.request_limits import MAX_TOP_LOGPROBS
from ritorno.core.speculation import Speculation
from ritorno.core.tier_settings import TierSettings
from ritorno.core.vllm_flags import FOREIGN_FLAGS, check_environment

logger = logging.getLogger(__name__)

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
_DEFAULT_MAX_MEDIA = {"image": 32, "video": 4, "audio": 8}

Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
StepCount = Annotated[int, Meta(ge=1, le=2**20)]
JsonObject = dict[str, Any]
LogprobsMode = Literal["raw_logprobs", "raw_logits", "processed_logprobs", "processed_logits"]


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
    kv_cache_dtype: Literal["auto", "int8", "fp8"] = _flag(
        "auto",
        "Of the KV cache: auto (as --dtype), int8, or fp8, which is int8 too but under FLASHINFER.",
        "T",
    )
    attention_backend: Literal["FLASHINFER"] | None = _flag(
        None, "FLASHINFER takes its attention kernels on a GPU, in place of Ritorno's.", "NAME"
    )
    mm_encoder_attn_backend: Literal["FLASHINFER"] | None = _flag(
        None, "The same for a vision encoder's attention.", "NAME"
    )
    pack_weights: bool | None = _flag(
        None,
        "Keep bfloat16 weights in 12 bits, with no loss. By default, where it is faster.",
        None,
    )
    weight_cache_bytes: Annotated[int, Meta(ge=0)] | None = _flag(
        None, "Disk space for loaded weights, so that the next start is quick. 20G; 0 is off."
    )
    device: str = _flag(
        "auto", "auto, cpu, cuda, hpu, xpu, mps, torch:cpu, torch:cuda or a plug-in's.", "DEVICE"
    )
    threads: Annotated[int, Meta(ge=1, le=1024)] | None = _flag(
        None, "Compute threads of each rank. By default, its share of the usable cores."
    )
    seed: int | None = _flag(None, "Seeds the requests that bring no seed of their own.")
    tensor_parallel_size: Annotated[int, Meta(ge=1, le=1024)] = _flag(
        1, "Ranks that share out each layer. Also -tp."
    )
    pipeline_parallel_size: Annotated[int, Meta(ge=1, le=1024)] = _flag(
        1, "Stages that each hold some of the layers. Also -pp."
    )
    enable_expert_parallel: bool = _flag(
        False, "Give each rank whole experts, and not a part of every one.", None
    )
    distributed_executor_backend: Literal["mp", "ray", "uni", "external_launcher"] = _flag(
        "mp", "ray starts the ranks on a running Ray cluster.", "NAME"
    )
    nnodes: Annotated[int, Meta(ge=1, le=1024)] = _flag(1, "Hosts that share the ranks equally.")
    node_rank: Annotated[int, Meta(ge=0)] = _flag(0, "This host's number. Host 0 serves.")
    master_addr: str = _flag("127.0.0.1", "Host 0's address, on a private network.", "ADDRESS")
    master_port: Annotated[int, Meta(ge=1, le=65535)] = _flag(29501, "The port where hosts meet.")
    distributed_timeout_seconds: Annotated[int, Meta(ge=1, le=10**6)] = _flag(
        600, "How long a rank waits for others to join, or to reach a collective."
    )
    max_model_len: Count | None = _flag(
        None, "Most tokens in a prompt and its reply. By default, or with auto, what fits."
    )
    max_num_seqs: StepCount | None = _flag(
        None, "Most requests in one step. By default 64, on a GPU 256, or as many states as fit."
    )
    max_num_batched_tokens: StepCount | None = _flag(
        None, "Most tokens in one step. By default 512, and on a GPU 8192."
    )
    long_prefill_token_threshold: Annotated[int, Meta(ge=0)] = _flag(
        0, "Most tokens of one prompt in one step. 0 sets no limit."
    )
    max_logprobs: Annotated[int, Meta(ge=-1, le=2**31 - 1)] = _flag(
        MAX_TOP_LOGPROBS,
        "Most alternatives that a request may ask log probabilities of. -1 is all.",
    )
    logprobs_mode: LogprobsMode = _flag(
        "raw_logprobs",
        "raw_logprobs, raw_logits, or processed_ ones, which are those that a token is drawn from.",
        "MODE",
    )
    scheduling_policy: Literal["priority", "fcfs"] = _flag(
        "priority", "With fcfs, a request that asks for a priority is refused.", "POLICY"
    )
    enable_prompt_tokens_details: bool = _flag(True, "Tell clients what was cached.", None)
    enable_tokenizer_info_endpoint: bool = _flag(True, "Serve /tokenizer_info.", None)
    enable_server_load_tracking: bool = _flag(True, "Serve /load.", None)
    generation_config: str = _flag(
        "auto", "Sampling defaults: auto (the checkpoint's), vllm (none), or a folder.", "SOURCE"
    )
    override_generation_config: JsonObject | None = _flag(
        None, 'Replaces sampling defaults, as in {"temperature": 0.5}.', "JSON"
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
    prefix_cache_dir: Annotated[str, Meta(min_length=1)] | None = _flag(
        None, "Keep prefixes on disk, where they outlive the process.", "FOLDER"
    )
    prefix_cache_bytes: Annotated[int, Meta(ge=1)] | None = _flag(
        None, "Its limit, 20G by default."
    )
    kv_offloading_size: Annotated[float, Meta(ge=0, le=2**20)] | None = _flag(
        None, "Host memory for the prefixes that leave the KV cache, in GiB.", "GIB"
    )
    kv_transfer_config: JsonObject | None = field(
        default=None,
        repr=False,
        metadata={"help": "A store that engines share prefixes through.", "metavar": "JSON"},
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
    speculate: bool = _flag(True, "On a CPU, draft tokens ahead where that is faster.", None)
    speculative_config: JsonObject | None = _flag(
        None, 'Choose the drafter, as in {"method": "ngram"}.', "JSON"
    )
    limit_mm_per_prompt: JsonObject | None = _flag(
        None,
        'Most in a prompt, as {"image": 32, "video": 4, "audio": 8}. 0 leaves an encoder unloaded.',
        "JSON",
    )
    mm_processor_kwargs: JsonObject | None = _flag(
        None, "Defaults for images and video, such as max_pixels or fps.", "JSON"
    )
    trust_request_mm_kwargs: bool = _flag(True, "Let requests set mm_processor_kwargs.", None)
    allowed_media_domains: str | list[str] | None = _flag(
        None, "Hosts that media may be fetched from, with commas between.", "HOSTS"
    )
    allowed_local_media_path: str | None = _flag(
        None, "A folder that file:// media may be read from.", "FOLDER"
    )
    chat_template: str | None = _flag(None, "A Jinja chat template, or its file.", "TEXT")
    chat_template_content_format: Literal["auto", "string", "openai"] = _flag(
        "auto", "Give the template each message's content as a string, or as parts.", "FORMAT"
    )
    default_chat_template_kwargs: JsonObject | None = _flag(
        None, 'Defaults for the template, as in {"enable_thinking": false}.', "JSON"
    )
    tool_call_parser: str | None = _flag(
        None, "How the model writes tool calls. By default the chat template shows it.", "NAME"
    )
    reasoning_parser: str | None = _flag(
        None, "How it marks its reasoning, or none. By default the chat template shows it.", "NAME"
    )
    enable_auto_tool_choice: bool = _flag(True, "Let the model choose whether to call.", None)
    structured_outputs_config: JsonObject | None = _flag(
        None, 'Applies to every JSON schema, as in {"disable_any_whitespace": true}.', "JSON"
    )
    runner: Literal["auto", "generate", "pooling"] = _flag(
        "auto", "pooling makes a language model give embeddings.", "NAME"
    )
    convert: Literal["auto", "none", "embed"] = _flag(
        "auto", "embed makes a classifier or a language model give embeddings.", "NAME"
    )
    pooler_config: JsonObject | None = _flag(
        None, 'Replaces the pooling, as in {"pooling_type": "CLS"}.', "JSON"
    )
    enable_lora: bool = _flag(False, "Make room for LoRA adapters.", None)
    lora_modules: list[str | JsonObject] | None = _flag(
        None, "The adapters to serve, each as NAME=PATH.", "ADAPTERS"
    )
    max_loras: Annotated[int, Meta(ge=1, le=1024)] = _flag(8, "Most adapters in one step.")
    max_lora_rank: Annotated[int, Meta(ge=1, le=1024)] = _flag(
        16, "The highest rank of an adapter."
    )
    lora_target_modules: list[Literal["experts", "embed_tokens", "lm_head"]] | None = _flag(
        None, "What has room for adapters, beside attention and MLP projections.", "NAMES"
    )
    revision: str | None = _flag(None, "A branch, tag or commit on the hub.", "TEXT")
    tokenizer: str | None = _flag(None, "Another tokenizer's hub name or folder.", "NAME")
    tokenizer_revision: str | None = _flag(None, "Its branch, tag or commit.", "TEXT")
    download_dir: str | None = _flag(None, "Replaces the hub's cache folder.", "FOLDER")
    hf_token: str | None = field(
        default=None, repr=False, metadata={"help": "Replaces HF_TOKEN.", "metavar": "TOKEN"}
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _flag(
        "auto", "dummy makes random weights, for benchmarks.", "FORMAT"
    )
    enable_sleep_mode: bool = _flag(
        False, "Keep the weights unpacked and out of the weight cache, for updates and sleep.", None
    )
    hf_overrides: JsonObject | None = _flag(None, "Replaces keys of config.json.", "JSON")


@dataclass(frozen=True)
class EngineConfig(EngineFlags):
    model: str = DEFAULT_MODEL
    graphs: GraphConfig = field(default_factory=GraphConfig)
    max_media: Mapping[str, int] = field(default_factory=_DEFAULT_MAX_MEDIA.copy)
    """In one prompt, by kind."""
    speculation: Speculation | None = None
    """Unless the flags choose it, it is set once the model and the device are known."""
    tiers: TierSettings = TierSettings()
    adapters: dict[str, str] = field(default_factory=dict)
    """Their paths, by name."""
    stated_scheme: str | None = None
    """Set if --quantization only names how the checkpoint is quantized already."""
    allows_long_context: bool = False
    schema_switches: frozenset[str] = frozenset()
    """The switches of `structured_outputs` that are on for every request."""
    cpu_cache_bytes: int | None = None
    given_flags: JsonObject = field(default_factory=dict, compare=False, repr=False)
    memory_share: float = 1
    """Of the default KV cache, the part that is this engine's where several share a machine."""
    local_rank: int = 0
    """This process's number among the ranks on its host."""
    first_device: int = 0
    """The accelerator of the first of those, among the ones that the process can see."""

    @property
    def loads_vision_encoder(self) -> bool:
        return bool(self.max_media["image"] or self.max_media["video"])

    @property
    def ranks(self) -> int:
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def ranks_per_host(self) -> int:
        return self.ranks // self.nnodes

    @property
    def busy_ranks_per_host(self) -> int:
        """Stages take turns, so only the ranks of one need cores of their own."""
        return min(self.tensor_parallel_size, self.ranks_per_host)

    @property
    def rank(self) -> int:
        """The ranks of one stage have consecutive numbers."""
        return self.node_rank * self.ranks_per_host + self.local_rank

    @classmethod
    def from_flags(cls, model: str, **flags: Any) -> "EngineConfig":
        """Check a user's flags. A flag that is None takes its default."""
        ours = {flag.name: flag for flag in fields(EngineFlags)}
        refuse_unknown(flags, [*ours, *ALIASES, *FOREIGN_FLAGS], "flag", [*ours, *ALIASES])
        given = {name: value for name, value in flags.items() if value is not None}
        values: dict[str, Any] = {"given_flags": given}
        for name, value in with_attention_backend(fold_aliases(given)).items():
            if name in FOREIGN_FLAGS:
                FOREIGN_FLAGS[name].check(flag_name(name), value)
            elif name == "quantization" and str(value) in CHECKPOINT_SCHEMES:
                values["stated_scheme"] = value
            elif (value := respelled(name, value)) is not None:
                if isinstance(value, str):
                    value = parse_text(value, ours[name].type, flag_name(name))
                values[name] = convert(value, ours[name].type, flag_name(name))
        check_environment()
        if values.get("kv_cache_dtype") == "fp8" and not values.get("attention_backend"):
            logger.info("--kv-cache-dtype fp8 gives the 8-bit cache, which is int8")
            values["kv_cache_dtype"] = "int8"
        values["allows_long_context"] = is_set("VLLM_ALLOW_LONG_MAX_MODEL_LEN")
        if space := os.environ.get(variable := "VLLM_CPU_KVCACHE_SPACE"):
            gibibytes = parse_text(space, float, variable)
            gibibytes = convert(gibibytes, Annotated[float, Meta(ge=0, le=2**20)], variable)
            values["cpu_cache_bytes"] = int(gibibytes * 2**30) or None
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
        max_media = _max_media(values.get("limit_mm_per_prompt", {}))
        values |= _grammar_settings(values)
        if "speculative_config" in values:
            if values.get("speculate") is False:
                raise ConfigError("--no-speculate contradicts --speculative-config")
            values["speculation"] = Speculation.parse(values["speculative_config"], str(model))
        values["adapters"] = _adapters(values.get("lora_modules", []))
        if not values.get("enable_lora"):
            for name in values.keys() & {
                "lora_modules",
                "max_loras",
                "max_lora_rank",
                "lora_target_modules",
            }:
                raise ConfigError(f"{flag_name(name)} needs --enable-lora")
        ranks = values.get("tensor_parallel_size", 1) * values.get("pipeline_parallel_size", 1)
        if values.get("enable_sleep_mode"):
            values = {"pack_weights": False, "weight_cache_bytes": 0} | values
        is_listed_on_host = not 0 <= values.get("max_logprobs", 0) <= MAX_TOP_LOGPROBS
        if is_listed_on_host and values.get("logprobs_mode", "raw_logprobs") != "raw_logprobs":
            raise ConfigError(
                f"this --logprobs-mode needs --max-logprobs of {MAX_TOP_LOGPROBS} at most"
            )
        values["tiers"] = TierSettings.parse(values, ranks)
        config = cls(model=str(model), graphs=graphs, max_media=max_media, **values)
        _check_ranks(config)
        return config


def _check_ranks(config: EngineConfig) -> None:
    ranks, hosts, launcher = config.ranks, config.nnodes, config.distributed_executor_backend
    if ranks % hosts:
        possible = ", ".join(str(count) for count in range(1, ranks + 1) if not ranks % count)
        raise ConfigError(
            f"--nnodes is {hosts}, and the tensor and pipeline sizes make {ranks} ranks, which "
            f"hosts must share equally; it can be {possible}"
        )
    if config.node_rank >= hosts:
        raise ConfigError(f"--node-rank is {config.node_rank}, and must be below --nnodes, {hosts}")
    if (launcher not in ("mp", "ray") and ranks > 1) or (launcher == "ray" and hosts > 1):
        flag = "--nnodes" if launcher == "ray" else "a parallel size above 1"
        raise ConfigError(
            f"--distributed-executor-backend {launcher} cannot go with {flag}; leave it out"
        )
    idle: dict[str, str] = {}
    if hosts == 1:
        idle |= dict.fromkeys(("master_addr", "master_port"), "--nnodes is 1")
    if ranks == 1:
        idle |= dict.fromkeys(
            ("distributed_executor_backend", "distributed_timeout_seconds"), "there is one rank"
        )
    if config.tensor_parallel_size == 1 and config.enable_expert_parallel:
        idle["enable_expert_parallel"] = "--tensor-parallel-size is 1"
    for name in sorted(idle.keys() & config.given_flags.keys()):
        logger.warning("%s has no effect: %s", flag_name(name), idle[name])


def _grammar_settings(values: JsonObject) -> JsonObject:
    """Return the fields that `--structured-outputs-config` sets."""
    given, flag = values.get("structured_outputs_config", {}), "--structured-outputs-config"
    switches = "disable_additional_properties", "disable_any_whitespace"
    others = "backend", "disable_fallback", "enable_in_reasoning", "reasoning_parser"
    refuse_unknown(given, [*switches, *others], f"key of {flag}")
    if given.get("enable_in_reasoning"):
        raise ConfigError(f"enable_in_reasoning in {flag} is not supported; grammars hold answers")
    if given.get("backend", "auto") not in ("auto", "guidance"):
        logger.warning("backend in %s has no effect: llguidance enforces every grammar", flag)
    chosen = frozenset(key for key in switches if convert(given.get(key, False), bool, key))
    parser = values.get("reasoning_parser") or given.get("reasoning_parser") or None
    if (given.get("reasoning_parser") or parser) != parser:
        raise ConfigError(f"--reasoning-parser contradicts {flag}")
    return {"schema_switches": chosen, "reasoning_parser": parser and str(parser)}


def _adapters(modules: list[str | JsonObject]) -> dict[str, str]:
    paths: dict[str, str] = {}
    for given in modules:
        if isinstance(given, str) and not given.lstrip().startswith("{"):
            name, _, path = given.partition("=")
        else:
            keys = json_object(given, "--lora-modules")
            refuse_unknown(keys, ["name", "path", "base_model_name"], "key of --lora-modules")
            name, path = (convert(keys.get(key), str, key) for key in ("name", "path"))
        if not name or not path or name in paths:
            raise ConfigError(f"--lora-modules has {given!r}; give NAME=PATH, with each name once")
        paths[name] = path
    return paths


def _max_media(limits: JsonObject) -> dict[str, int]:
    """Images and video share an encoder, which a limit of no images leaves unloaded."""
    refuse_unknown(limits, _DEFAULT_MAX_MEDIA, "key of --limit-mm-per-prompt")
    usual = _DEFAULT_MAX_MEDIA | ({"video": 0} if limits.get("image") == 0 else {})
    return {
        kind: convert(count, Annotated[int, Meta(ge=0)], f"{kind} in --limit-mm-per-prompt")
        for kind, count in (usual | limits).items()
    }
