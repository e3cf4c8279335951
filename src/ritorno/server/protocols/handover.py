"""vLLM's `kv_transfer_params`, by which a proxy has one engine prefill and another decode.

The caches pass through a store that both were started with, where a prompt's own tokens find them.
So nothing that a request says can make an engine connect anywhere, or read another's blocks.
"""

from ritorno.core.errors import RequestError
from ritorno.core.unused_fields import log_unused
from ritorno.server.answer import Json
from ritorno.server.served_model import ServedModel

_FIELD = "kv_transfer_params"


def answer_to(given: Json, model: ServedModel) -> Json | None:
    """Return what the proxy is to pass to the engine that decodes, if this one is to prefill."""
    tiers = model.config.tiers
    if given and not tiers.is_shared:
        log_unused([_FIELD], "the server has no store in --kv-transfer-config")
        return None
    if given.get("do_remote_prefill") and given.get("remote_engine_id") != model.cache_owner():
        log_unused([_FIELD], "the engine that prefilled has another model, build or cache flags")
    if not given.get("do_remote_decode"):
        return None
    if tiers.role == "kv_consumer":
        raise RequestError(
            "do_remote_decode needs a kv_producer, and this is a kv_consumer", _FIELD
        )
    return {
        "do_remote_prefill": True,
        "do_remote_decode": False,
        "remote_engine_id": model.cache_owner(),
    }
