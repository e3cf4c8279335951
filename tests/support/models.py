"""Small engines, and a reply in a form that compares bit for bit."""

from ritorno import LLM, SamplingParams
from ritorno.models.registry import FAMILIES
from tests.support.shapes import AUTHORS_LAYOUTS

# The others are wrappers or spellings of these, with nothing of their own to compute.
DISTINCT_FAMILIES = sorted(
    FAMILIES.keys()
    - {"gemma3_text", "gemma4_unified_text", "ministral3", "qwen3_5_text", "qwen3_5_moe_text"}
    - {"qwen4_text", "qwen4_moe_text", "qwen4_exp", "qwen4_exp_text", "smolvlm"}
    - {"kimi_k2", *AUTHORS_LAYOUTS}
)
NO_IMAGES = {"limit_mm_per_prompt": {"image": 0}}


def small_llm(folder, **flags):
    """It drafts only when asked to, so that tests can count its steps."""
    asks = any(flags.get(name) for name in ("speculative_config", "spec_method", "spec_model"))
    return LLM(folder, **{"num_gpu_blocks_override": 128, "threads": 2, "speculate": asks} | flags)


def exact(max_tokens=12, **fields):
    """Parameters under which a reply shows much of each row of logits."""
    defaults = {"temperature": 0.9, "seed": 1, "logprobs": 20, "ignore_eos": True}
    return SamplingParams(max_tokens=max_tokens, **defaults | fields)


def fingerprints(results):
    return [
        (result.prompt_logprobs, [(one.token_ids, one.logprobs) for one in result.outputs])
        for result in results
    ]


def logprob_errors(result, expected):
    """`expected` has a row of log probabilities for each token of the prompt and the reply."""
    positions = result.prompt_logprobs[1:] + result.outputs[0].logprobs
    errors = [
        abs(entry.logprob - row[token])
        for position, row in zip(positions, expected[:-1], strict=True)
        for token, entry in position.items()
    ]
    assert all(error == error for error in errors)
    return errors


def replays(report):
    """The graphs that were used, as {(kind, size): replays}."""
    return {(g["kind"], g["size"]): g["replays"] for g in report["graphs"] if g["replays"]}


def kv_blocks(llm):
    """The buffer of each of the target's KV caches."""
    return [
        cache.blocks
        for component in llm._engine.runner.target.components
        for cache in getattr(component, "caches", {}).values()
    ]


def state_slots(llm):
    components = llm._engine.runner.target.components
    return [slots for one in components for slots in getattr(one, "states", {}).values()]
