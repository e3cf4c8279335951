"""What ranks on different hosts must agree on."""

from collections.abc import Mapping
from dataclasses import fields
from importlib import metadata

from ritorno.core.config import EngineConfig
from ritorno.core.errors import ConfigError
from ritorno.core.fields import flag_name

Terms = dict[str, str]

_OF_A_HOST = """
    cpu_cache_bytes device distributed_timeout_seconds download_dir first_device given_flags
    gpu_memory_utilization hf_token local_rank master_addr master_port memory_share model
    node_rank revision threads weight_cache_bytes
    kv_offloading_size kv_transfer_config prefix_cache_bytes prefix_cache_dir tiers
"""
_OF_THE_LEADER = """
    adapters allowed_local_media_path allowed_media_domains chat_template
    chat_template_content_format default_chat_template_kwargs enable_auto_tool_choice
    enable_prompt_tokens_details enable_server_load_tracking enable_tokenizer_info_endpoint
    generation_config lora_modules override_generation_config reasoning_parser scheduling_policy
    schema_switches seed structured_outputs_config tokenizer tokenizer_revision tool_call_parser
    trust_request_mm_kwargs verify_graphs
"""


def terms_of(config: EngineConfig) -> Terms:
    """Every flag counts unless it is listed here, so that a new one cannot be forgotten."""
    free = {*_OF_A_HOST.split(), *_OF_THE_LEADER.split()}
    names = [field.name for field in fields(config) if field.name not in free]
    flags = {flag_name(name): repr(getattr(config, name)) for name in names}
    flags["having tiers behind the prefix cache"] = repr(bool(config.tiers))
    return {"the version of Ritorno": metadata.version("ritorno"), **flags}


def require_alike(leaders: Mapping[str, str], others: Mapping[str, str], rank: int) -> None:
    for name, value in leaders.items():
        if others.get(name) != value:
            raise ConfigError(
                f"rank {rank} cannot join, since {name} differs: it has {others.get(name)}, and "
                f"rank 0 has {value}"
            )
