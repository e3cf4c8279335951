"""The flags of vLLM 0.35's `serve` that are not honoured: those without effect, and those refused.

A name may end in a mark: `?` is a switch, `*` takes a list, and `=a|b` lists the values of a
refused flag that ask for nothing, and so are accepted. By default a refused switch is accepted when
it is off. A flag that `serve` honours is listed if the other commands and `LLM` treat it otherwise.
"""

import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass

from ritorno.core.errors import ConfigError

logger = logging.getLogger(__name__)

NO_EFFECT = {
    "Ritorno has its own kernels": """
        attention-config disable-cascade-attn? disable-flashinfer-autotune?
        enable-flash-late-interaction? enable-flashinfer-autotune? gdn-prefill-backend
        ir-op-priority jit-monitor-mode jit-monitor-verbose? kda-decode-backend kda-prefill-backend
        kernel-config linear-backend lora-split-k-reduction mamba-backend mamba-prefill-backend
        mamba-ssu-algorithm model-impl moe-backend monokernel?
        performance-mode sparse-indexer-topk-backend specialize-active-lora? use-fp64-gumbel?
    """,
    "ranks always split a model in the one way that keeps its bits": """
        all2all-backend cp-kv-cache-interleave-size cpu-distributed-timeout-seconds
        dbo-decode-token-threshold dbo-prefill-token-threshold dbo-schedule dcp-comm-backend
        dcp-kv-cache-interleave-size dcp-q-replicate? disable-custom-all-reduce?
        disable-nccl-for-dp-synchronization? dp-sync-interval elastic-ep-max-dp-size
        enable-batch-sharded-sampling? enable-dbo? enable-ep-weight-filter? enable-eplb?
        enable-hc-sp? enable-nccl-comm-suspend? eplb-config expert-placement-strategy
        fully-sharded-loras? mm-encoder-tp-mode num-redundant-experts pp-microbatch-min-tokens
        ubatch-size
    """,
    "the server and its engine share one process": """
        api-server-count enable-cumem-allocator? enable-shm-tensor-arena? mm-device-do-normalize?
        mm-hasher-algorithm mm-ipc-gpu-memory-gb mm-processor-cache-gb mm-processor-cache-type
        mm-processor-device mm-shm-cache-buffer-name mm-shm-cache-max-object-size-mb mm-tensor-ipc
        renderer-num-workers
    """,
    "the scheduler decides this itself, and no reply depends on it": """
        async-scheduling? async-scheduling-depth cache-aware-admission-threshold
        cache-aware-admission-window disable-chunked-mm-input? disable-hybrid-kv-cache-manager?
        enable-chunked-prefill? enable-extensible-kv-cache? enable-mamba-shared-prefix-checkpoint?
        encoder-cache-size kv-sharing-fast-prefill? long-prefill-token-threshold-adaptive?
        mamba-block-size max-num-active-seqs max-num-scheduled-tokens prefill-schedule-interval
        prefix-cache-retention-interval prefix-caching-hash-algo prefix-match-unit
        replayssm-buffer-len scheduler-reserve-full-isl? skip-mm-profiling?
        stream-interval swa-bounded-replay? use-replayssm? watermark
    """,
    "recurrent states are always float32, and the rest follows --dtype": """
        enable-mamba-cache-stochastic-rounding? lora-dtype mamba-cache-dtype
        mamba-cache-philox-rounds mamba-ssm-cache-dtype mm-encoder-attn-dtype
        mm-encoder-fp8-scale-path mm-encoder-fp8-scale-save-margin
    """,
    "there is one reader for each format of checkpoint": """
        allow-deprecated-quantization? checkpoint-prepare-on-startup? config-format ignore-patterns*
        max-parallel-loading-workers model-loader-extra-config pt-load-map-location
        safetensors-load-strategy safetensors-prefetch-block-size safetensors-prefetch-num-threads
        shuffle-safetensors-files? tokenizer-mode use-tqdm-on-load?
    """,
    "the prefix cache's tiers are Ritorno's own": """
        kv-offloading-backend max-async-kv-loads-per-step max-num-inflight-kv-loads
    """,
    "only serve logs requests and names models": """
        disable-log-stats? enable-log-requests? served-model-name*
    """,
    "no code from a checkpoint ever runs": "code-revision trust-remote-code?",
    "every adapter stays in memory, and all of its projections are applied": """
        enable-mixed-moe-lora-format? enable-moe-shared-loras? max-cpu-loras max-expert-lora-rank
        max-lora-cls-labels
    """,
    "the log and the metrics have one form; --log-level debug adds every step": """
        aggregate-engine-logging? cudagraph-metrics?
        enable-layerwise-nvtx-tracing? enable-log-deltas?
        enable-logging-iteration-details? enable-mfu-metrics? enable-offline-docs?
        kv-cache-metrics? kv-cache-metrics-sample log-error-stack? show-hidden-metrics-for-version
    """,
    "the feature that it tunes is not built": """
        cohere-format cohere-is-reasoning-model? offload-backend offload-num-in-group
        offload-prefetch-step
        sleep-mode-backend sleep-mode-offload-cudagraph? sleep-preserve-parameter-names*
        video-pruning-method video-pruning-rate
    """,
}

REFUSED = {
    "weights and contexts stay on their devices; use --quantization, -tp or -pp to make it fit": """
        cpu-offload-gb=0 cpu-offload-params* decode-context-parallel-size=1 offload-group-size=0
        offload-params* prefill-context-parallel-size=1
    """,
    "several engines run on Ray; give serve or run-batch -dp, and --ray-address for a cluster": """
        data-parallel-address data-parallel-backend=ray
        data-parallel-coordinator-startup-timeout-seconds data-parallel-external-lb?
        data-parallel-hybrid-lb? data-parallel-multi-port-external-lb? data-parallel-rank
        data-parallel-rpc-port data-parallel-size=1 data-parallel-size-local
        data-parallel-start-rank data-parallel-supervisor-port
        dp-supervisor-probe-failure-threshold dp-supervisor-probe-interval-s
        dp-supervisor-probe-timeout-s enable-elastic-ep? enable-fault-tolerance?
        fault-tolerance-config headless-client-handshake-address ray-workers-use-nsight?
    """,
    "only serve can be one of a model's other hosts": "headless?",
    "an image stays where its message has it, and memory is placed by NUMA node; leave it out": """
        interleave-mm-strings?=True numa-bind?=True
    """,
    "choose the cores with taskset or numactl, and the GPU with CUDA_VISIBLE_DEVICES": """
        device-ids* numa-bind-cpus* numa-bind-nodes*
    """,
    "encoders run in their engine, and what they give is shared by --kv-transfer-config": """
        ec-events-config ec-manager-config ec-transfer-config enable-scale-out? kv-events-config
        mm-encoder-only? mm-tensor-refs-config
    """,
    "send new weights to /collective_rpc or /load_weights": "weight-transfer-config",
    "there are no plug-ins; leave it out, or do this in a proxy": """
        additional-config io-processor-plugin logits-processors* middleware* model-class-overrides
        reasoning-parser-plugin scheduler-cls tool-parser-plugin tool-server worker-cls=auto
        worker-extension-cls
    """,
    "use --quantization and --kv-cache-dtype, or a checkpoint that is quantized already": """
        kv-cache-dtype-skip-layers* mm-encoder-fp8-scale-save-path quantization-config
    """,
    "change the model's config with --hf-overrides": "disable-sliding-window? hf-config-path",
    "an adapter applies to the language model, as a request's model; merge others": """
        default-mm-loras enable-tower-connector-lora?
    """,
    "use --lora-target-modules embed_tokens lm_head": """
        enable-lora-embedding-modules?
    """,
    "prompts are texts, token ids and images, and the tokenizer is always loaded; leave it out": """
        enable-mm-embeds? enable-prompt-embeds? media-io-kwargs skip-tokenizer-init? tokens-only?
    """,
    "set this in each request, or with --chat-template and --reasoning-parser": """
        anthropic-disabled-thinking-effort=auto exclude-tools-when-tool-choice-none?
        masked-token-ids* reasoning-config reasoning-effort-map response-role=assistant
        tool-strict-level trust-request-chat-template?
    """,
    "replies have only their usual fields; leave it out, and see /metrics for timings": """
        aux-output-config enable-per-request-metrics? enable-return-routed-experts?
        fingerprint-mode=full|hash fingerprint-value
        per-request-spec-decode-metrics return-sampling-mask?
    """,
    "use /metrics, --log-level, --enable-log-requests and --profiler-config": """
        activation-monitor-config collect-detailed-traces* custom-histogram-buckets
        enable-log-outputs? fail-on-environ-validation? logging-config otlp-traces-endpoint
        watchdog-config
    """,
    "the server speaks HTTP over TCP, within fixed limits; put a proxy in front of it": """
        enable-ssl-refresh? grpc? grpc-port h11-max-header-count h11-max-incomplete-event-size
        max-num-queued-reqs max-num-queued-tokens max-tokenize-tokens sse-keep-alive-interval=0 uds
    """,
    "this kind of model or sampling is not built; leave it out": """
        diffusion-config enable-trace-replay? engram-config watermark-config
    """,
}

SHORT_FORMS = dict(
    pair.split(":")
    for pair in """
    O:optimization-level ac:attention-config asc:api-server-count cc:compilation-config
    dc:diffusion-config dcp:decode-context-parallel-size dp:data-parallel-size
    dpa:data-parallel-address dpb:data-parallel-backend dpe:data-parallel-external-lb
    dph:data-parallel-hybrid-lb dpl:data-parallel-size-local dpn:data-parallel-rank
    dpm:data-parallel-multi-port-external-lb dpp:data-parallel-rpc-port dpr:data-parallel-start-rank
    ep:enable-expert-parallel n:nnodes pcp:prefill-context-parallel-size pp:pipeline-parallel-size
    q:quantization r:node-rank sc:speculative-config tp:tensor-parallel-size
    """.split()  # noqa: SIM905
)
LLAMA_CPP_FLAGS = {"-m": "--model", "-c": "--max-model-len", "--ctx-size": "--max-model-len"}

_BENCH_SERVE = {
    "its data set is not built; save the prompts as a file for --dataset-name custom": """
        bfcl-categories blazedit-max-distance blazedit-min-distance custom-ensure-client-side-data
        enable-multimodal-chat hf-name hf-output-len hf-split hf-subset no-stream self-timed
        spec-bench-category spec-bench-output-len speed-bench-category speed-bench-dataset-subset
        speed-bench-output-len timed-trace-chunk-hash-size timed-trace-sec-multiplier
    """,
    "compute it from the file of --save-result --save-detailed": """
        goodput plot-dataset-stats plot-timeline timeline-itl-thresholds
    """,
    "run the command once for each load": """
        probe-request-rate ramp-up-end-rps ramp-up-start-rps ramp-up-strategy
    """,
}
UNBUILT_BENCH_FLAGS = {
    f"--{name}": reason for reason, names in _BENCH_SERVE.items() for name in names.split()
}

_COMPILER_KEYS = """
    backend cache_dir compile_cache_save_format compile_mm_encoder compile_ranges_endpoints
    compile_sizes cudagraph_copy_inputs cudagraph_specialize_lora custom_ops debug_dump_path
    dynamic_shapes_config fast_moe_cold_start graph_opt_level inductor_compile_config
    inductor_passes ir_enable_torch_wrap level mode pass_config splitting_ops
    use_breakable_cudagraph use_inductor_graph_partition
"""
_SIZE_KEYS = """
    cudagraph_decoder_replay decode_cudagraph_capture_request_sizes
    decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
    encoder_cudagraph_max_frames_per_batch encoder_cudagraph_max_token_budget
    max_decode_cudagraph_capture_requests max_decode_cudagraph_capture_tokens
    max_prefill_cudagraph_capture_tokens prefill_cudagraph_capture_token_sizes
"""
_HONOURED_VARIABLES = """
    VLLM_ALLOW_LONG_MAX_MODEL_LEN VLLM_ALLOW_RUNTIME_LORA_UPDATING VLLM_API_KEY
    VLLM_ATTENTION_BACKEND VLLM_CPU_KVCACHE_SPACE VLLM_SERVER_DEV_MODE VLLM_USE_TRTLLM_ATTENTION
"""


@dataclass(frozen=True)
class ForeignOption:
    """An option that is not honoured."""

    reason: str
    harmless: tuple[str, ...] | None = None
    """The values that are accepted. None accepts all."""
    is_switch: bool = False
    is_list: bool = False

    def check(self, name: str, value: object) -> None:
        if self.harmless is None or str(value) in self.harmless:
            logger.warning("%s has no effect: %s", name, self.reason)
        else:  # Any value but a number may hold a secret.
            shown = f" {value}" if re.fullmatch(r"[\d.]{1,9}", str(value)) else ""
            name = f"--no-{name[2:]}" if self.is_switch and value is False else name
            raise ConfigError(f"{name}{shown} is not supported: {self.reason}")


def _foreign_flags() -> Iterator[tuple[str, ForeignOption]]:
    for table in (NO_EFFECT, REFUSED):
        for reason, words in table.items():
            for word in words.split():
                name, _, values = word.partition("=")
                is_switch, is_list = name.endswith("?"), name.endswith("*")
                harmless = tuple(filter(None, (values or "False" * is_switch).split("|")))
                option = ForeignOption(
                    reason, harmless if table is REFUSED else None, is_switch, is_list
                )
                yield name.rstrip("?*").replace("-", "_"), option


FOREIGN_FLAGS = dict(_foreign_flags())
FOREIGN_GRAPH_KEYS = dict.fromkeys(
    _COMPILER_KEYS.split(), ForeignOption("graphs are recorded, not compiled")
) | dict.fromkeys(
    _SIZE_KEYS.split(),
    ForeignOption("use cudagraph_capture_sizes and encoder_cudagraph_token_budgets", ()),
)


def check_environment() -> None:
    for name in sorted(os.environ.keys() - {*_HONOURED_VARIABLES.split()}):
        if name.startswith("VLLM_"):
            logger.warning("%s has no effect: Ritorno does not read it", name)
