"""What `--speculative-config` asks for, and what a step costs."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import Annotated, Any, Literal

from msgspec import Meta

from ritorno.core.errors import ConfigError
from ritorno.core.fields import convert, refuse_unknown

logger = logging.getLogger(__name__)

MAX_DRAFT_TOKENS = 64

_Length = Annotated[int, Meta(ge=1, le=MAX_DRAFT_TOKENS)]
# vLLM's keys for what is fixed here: a drafter has the target's ranks, kernels and noise.
_IDLE_KEYS: Mapping[str, Any] = {
    "attention_backend": str,
    "draft_sample_method": str,
    "draft_tensor_parallel_size": int,
    "rejection_sample_method": Literal["standard", "strict", "probabilistic", "block"],
}
_KEY_TYPES: Mapping[str, Any] = {
    **_IDLE_KEYS,
    "adaptive": bool,
    "method": str,
    "model": str,
    "num_speculative_tokens": _Length,
    "prompt_lookup_max": _Length,
    "prompt_lookup_min": _Length,
    "revision": str,
    "suffix_decoding_max_cached_requests": Annotated[int, Meta(ge=0)],
    "suffix_decoding_max_spec_factor": Annotated[float, Meta(gt=0, le=MAX_DRAFT_TOKENS)],
    "suffix_decoding_max_tree_depth": _Length,
    "suffix_decoding_min_token_prob": Annotated[float, Meta(ge=0, le=1)],
}


class Method(StrEnum):
    NGRAM = "ngram"
    DRAFT_MODEL = "draft_model"
    MTP = "mtp"
    SELF = "self"
    SUFFIX = "suffix"
    EAGLE3 = "eagle3"
    DFLASH = "dflash"
    DSPARK = "dspark"


class DraftStyle(Enum):
    """How a drafter that is a network takes its passes."""

    CATCHING_UP = auto()
    """It has caches of its own, which may lag behind the target's, and drafts a token a pass."""
    SELF = auto()
    """It goes on from the target's caches and states. The target then overwrites what it cached."""
    ANCHORED = auto()
    """It caches nothing. Every pass sees the keys that the target has, from one position."""
    BLOCK = auto()
    """One pass drafts all the tokens. The target's steps fill its caches."""


_MTP_SPELLINGS = [
    f"{family}_mtp"
    for family in (
        "deepseek",
        "ernie",
        "gemma4",
        "glm4_moe",
        "glm4_moe_lite",
        "nemotron_h",
        "qwen3_5",
        "qwen3_next",
    )
]
_DEFAULT_TOKENS = {
    Method.NGRAM: 5,
    Method.DRAFT_MODEL: 3,
    Method.MTP: 1,
    Method.SELF: 8,
    Method.SUFFIX: 16,
    Method.EAGLE3: 3,
    Method.DFLASH: 7,
    Method.DSPARK: 7,
}
_NEED_A_MODEL = Method.DRAFT_MODEL, Method.EAGLE3, Method.DFLASH, Method.DSPARK
_SUFFIX_PREFIX = "suffix_decoding_"
_OWN_KEYS = {
    (Method.NGRAM,): ["prompt_lookup_min", "prompt_lookup_max"],
    (*_NEED_A_MODEL, Method.MTP): ["model", "revision"],
    (Method.SUFFIX, Method.SELF): [key for key in _KEY_TYPES if key.startswith(_SUFFIX_PREFIX)],
}
_DEFAULT_SHORTEST, _DEFAULT_LONGEST = 2, 4


@dataclass(frozen=True)
class SuffixSettings:
    """The names are vLLM's, less their prefix."""

    max_tree_depth: int = 24
    """The longest match that is looked for."""
    max_cached_requests: int = 10_000
    max_spec_factor: float = MAX_DRAFT_TOKENS
    """The most drafts for each token of the match."""
    min_token_prob: float = 0.1
    """A draft ends where a smaller share of the matches went on as it does."""


@dataclass(frozen=True)
class Speculation:
    method: Method
    tokens: int
    """The most that one request drafts in a step."""
    adaptive: bool = True
    model: str | None = None
    revision: str | None = None
    shortest_match: int = _DEFAULT_SHORTEST
    longest_match: int = _DEFAULT_LONGEST
    suffix: SuffixSettings = SuffixSettings()
    is_default: bool = False
    """If so, costs are measured, and a self-drafter is made only once the engine serves."""

    @classmethod
    def by_default(cls, method: Method) -> "Speculation":
        """No earlier reply is matched, since that could show one client what another was told."""
        own_text_only = SuffixSettings(max_cached_requests=0)
        return cls(method, _DEFAULT_TOKENS[Method.SELF], suffix=own_text_only, is_default=True)

    @classmethod
    def parse(cls, given: Mapping[str, Any], target: str | None = None) -> "Speculation":
        refuse_unknown(given, _KEY_TYPES, "key of --speculative-config")
        keys = {
            key: convert(value, _KEY_TYPES[key], key)
            for key, value in given.items()
            if value is not None
        }
        name = keys.get("method", "draft_model" if "model" in keys else None)
        if name is None:
            raise ConfigError(f"--speculative-config needs a method: {', '.join(Method)}")
        name = Method.MTP if name in _MTP_SPELLINGS else name
        if name not in list(Method):
            raise ConfigError(f"the method {name!r} is not supported, only {', '.join(Method)}")
        method = Method(name)
        if method is Method.MTP and keys.get("model", target) == target:
            if "revision" in keys:
                raise ConfigError("an MTP head is the target's own, so it can have no revision")
            keys.pop("model", None)
        for key in sorted(keys.keys() & _IDLE_KEYS):
            logger.warning("%s in --speculative-config has no effect", key)
        for owners, own_keys in _OWN_KEYS.items():
            for key in keys.keys() & own_keys if method not in owners else ():
                raise ConfigError(f"{key} belongs to the method {owners[0]}, not to {method}")
        if method in _NEED_A_MODEL and "model" not in keys:
            raise ConfigError(f"the method {method} needs a model")
        longest = keys.get(
            "prompt_lookup_max", max(_DEFAULT_LONGEST, keys.get("prompt_lookup_min", 1))
        )
        shortest = keys.get("prompt_lookup_min", min(_DEFAULT_SHORTEST, longest))
        if shortest > longest:
            raise ConfigError(
                f"prompt_lookup_min is {shortest}, above the prompt_lookup_max of {longest}"
            )
        suffix = {
            key.removeprefix(_SUFFIX_PREFIX): value
            for key, value in keys.items()
            if key.startswith(_SUFFIX_PREFIX)
        }
        return cls(
            method=method,
            tokens=keys.get("num_speculative_tokens", _DEFAULT_TOKENS[method]),
            adaptive=keys.get("adaptive", True),
            model=keys.get("model"),
            revision=keys.get("revision"),
            shortest_match=shortest,
            longest_match=longest,
            suffix=SuffixSettings(**suffix),
        )


Cost = Callable[[int], float]
"""A step's time by its tokens, in a unit that a target and its drafter share."""


@dataclass(frozen=True)
class StepCost:
    """An estimate, in units of the time that reading a byte takes."""

    dense_bytes: float
    token_cost: float
    """Of multiplying one token by all the weights that it meets."""
    expert_bytes: float = 0
    expert_share: float = 1
    """Of the experts, those that one token takes."""

    def __call__(self, tokens: int) -> float:
        if not tokens:
            return 0
        reading = self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_share) ** tokens)
        # Reading and multiplying overlap, though not perfectly where they take about as long.
        return float((reading**3 + (tokens * self.token_cost) ** 3) ** (1 / 3))


@dataclass(frozen=True)
class DrafterFacts:
    """What the scheduler must know of a drafter that is a network."""

    cost: Cost
    max_positions: int
    is_recurrent: bool
    style: DraftStyle = DraftStyle.CATCHING_UP
    reads_hidden_states: bool = False
    """If so it starts at position 1, and what it cached while drafting rests on guessed states."""
    most_drafts: int = MAX_DRAFT_TOKENS
    can_stop_early: bool = False
