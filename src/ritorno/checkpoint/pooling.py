"""How a checkpoint turns a text's hidden states into a vector, a score or the chances of labels.

sentence-transformers keeps this in modules.json and the files that it names. A checkpoint without
them is pooled as its architecture implies.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.model_config import ModelConfig
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError
from ritorno.core.fields import convert, refuse_unknown
from ritorno.ir.launch import Activation

Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

Task = Literal["embed", "classify", "token_embed", "token_classify"]
"""What a request may ask for, under vLLM's names."""

_TOKEN_CLASSIFIER = "ForTokenClassification"
_CLASSIFIERS = "ForSequenceClassification", _TOKEN_CLASSIFIER
_Problem = Literal["regression", "single_label_classification", "multi_label_classification"]

_OLD_MODE_KEYS = (
    "cls_token max_tokens mean_tokens mean_sqrt_len_tokens weightedmean_tokens lasttoken"
)
_FLAG_MODES: dict[str, Mode] = {"CLS": "cls", "MEAN": "mean", "LAST": "lasttoken"}
_ACTIVATIONS = {
    "Identity": Activation.NONE,
    "Tanh": Activation.TANH,
    "GELU": Activation.GELU,
    "Sigmoid": Activation.SIGMOID,
    "SiLU": Activation.SILU,
}


@dataclass(frozen=True)
class Dense:
    name: str
    """What the names of its tensors begin with."""
    inputs: int
    outputs: int
    bias: bool = True
    activation: Activation = Activation.NONE


@dataclass(frozen=True)
class Pooling:
    task: Literal["embed", "score", "classify", "token_classify"]
    """A classifier of one label scores."""
    modes: tuple[Mode, ...]
    """Their results are put side by side."""
    dense: tuple[Dense, ...] = ()
    labels: tuple[str, ...] = ()
    """A classifier's, in the order of its logits."""
    problem: _Problem = "single_label_classification"
    score_tokens: tuple[int, ...] = ()
    """A score is the first one's logit, less any second one's."""
    activates: bool = False
    """Whether a vector is normalized, or logits become probabilities."""
    pools_prompt: bool = True
    prompts: Mapping[str, str] = field(default_factory=dict)
    default_prompt: str | None = None
    max_length: int | None = None
    lower_case: bool = False
    matryoshka_dimensions: tuple[int, ...] | None = None
    """The lengths that a vector may be cut to. Empty allows any, and None allows none."""
    default_task: Task | None = None

    @property
    def request_tasks(self) -> tuple[Task, ...]:
        """The first is the usual one."""
        if self.task == "embed":
            return ("embed",) if self.modes[1:] else ("embed", "token_embed")
        if self.task == "token_classify":
            return ("token_classify",)
        return ("classify", "token_classify") if self.modes == ("lasttoken",) else ("classify",)


def read_pooling(config: EngineConfig, checkpoint: Checkpoint, is_encoder: bool) -> Pooling | None:
    """None for a model that is to generate."""
    model, modules = checkpoint.config, checkpoint.sentence_modules()
    architectures = model.get("architectures", list[str], [])
    has_classifier = any(name.endswith(_CLASSIFIERS) for name in architectures)
    if config.runner == "generate" and (is_encoder or has_classifier):
        raise ConfigError(f"--runner is generate, and {checkpoint.name} can only pool")
    is_bare = any(re.fullmatch("(?!.*LMHead|.*ChatModel).*Model", name) for name in architectures)
    is_asked = config.runner == "pooling" or config.convert == "embed"
    if config.runner == "generate" or not (
        is_encoder or has_classifier or is_bare or modules or is_asked
    ):
        if config.pooler_config:
            raise ConfigError("--pooler-config is for a model that pools; add --runner pooling")
        return None
    if checkpoint.may_lack_modules and not has_classifier:
        raise CheckpointError(
            f"the pooling of {config.model} is not known: the hub cannot be reached, and its cache "
            "may lack the model's sentence-transformers files; start once with the hub in reach, "
            f"or if there are no such files, give the folder {checkpoint.name} as the model"
        )
    values: dict[str, Any] = {"task": "embed", "activates": not modules}
    values["modes"] = ("mean",) if is_encoder else ("lasttoken",)
    if has_classifier and config.convert != "embed":
        of_tokens = any(name.endswith(_TOKEN_CLASSIFIER) for name in architectures)
        values |= _classifier(checkpoint, is_encoder, of_tokens)
    for kind, folder in modules:
        values |= _module(checkpoint, kind, folder, values)
    shared = checkpoint.settings_in("config_sentence_transformers.json")
    if values["task"] == "score":
        values["activates"] = _has_sigmoid(model, shared)
    own = checkpoint.settings_in("sentence_bert_config.json")
    stated = checkpoint.tokenizer_settings.get("model_max_length", float, 0.0)
    lengths = model.get("matryoshka_dimensions", tuple[int, ...], ())
    is_matryoshka = model.flag("is_matryoshka")
    pooling = Pooling(
        **values | _overrides(config.pooler_config or {}),
        prompts=shared.get("prompts", dict[str, str], {}),
        default_prompt=shared.get("default_prompt_name", str, "") or None,
        max_length=own.get("max_seq_length", int, int(min(stated, 2**31 - 1))) or None,
        lower_case=own.flag("do_lower_case"),
        matryoshka_dimensions=lengths if lengths or is_matryoshka else None,
    )
    if pooling.default_task not in (None, *(tasks := pooling.request_tasks)):
        raise ConfigError(f"the task in --pooler-config can only be {' or '.join(tasks)}")
    return pooling


def _classifier(checkpoint: Checkpoint, is_encoder: bool, of_tokens: bool) -> dict[str, Any]:
    model = checkpoint.config
    if names := model.get("classifier_from_token", list[str], []):
        ids = {name: token for token, name in checkpoint.read_token_names().items()}
        if len(names) > 2 or not ids.keys() >= {*names}:
            raise CheckpointError(f"classifier_from_token must be one or two tokens, not {names}")
        return {"task": "score", "score_tokens": tuple(ids[name] for name in reversed(names))}
    named = model.get("id2label", dict[str, str], {})
    count = len(named) or model.get("num_labels", Annotated[int, Meta(ge=1, le=2**20)], 2)
    if named and named.keys() != {*map(str, range(count))}:
        raise CheckpointError(f"the keys of id2label must be 0 to {count - 1}")
    return {
        "task": "token_classify" if of_tokens else "classify" if count > 1 else "score",
        "labels": tuple(named.get(str(label), f"LABEL_{label}") for label in range(count)),
        "problem": model.get("problem_type", _Problem, Pooling.problem),
        "activates": True,
        "modes": (model.get("classifier_pooling", Mode, "cls") if is_encoder else "lasttoken",),
    }


def _module(
    checkpoint: Checkpoint, kind: str, folder: str, earlier: Mapping[str, Any]
) -> dict[str, Any]:
    settings = checkpoint.settings_in(f"{folder}/config.json") if folder else ModelConfig({})
    if kind == "Transformer" and not folder:
        return {}
    if kind == "Pooling":
        if not settings.values:
            raise CheckpointError(f"modules.json names {folder}, which has no config.json")
        old = zip(get_args(Mode), _OLD_MODE_KEYS.split(), strict=True)
        listed = tuple(mode for mode, key in old if settings.flag(f"pooling_mode_{key}"))
        modes = settings.get("pooling_mode", Mode | tuple[Mode, ...], listed or "mean")
        modes = (modes,) if isinstance(modes, str) else modes
        return {"modes": modes, "pools_prompt": settings.flag("include_prompt", True)}
    if kind == "Normalize":
        return {"activates": True}
    if kind == "LogitScore":
        tokens = (settings.values.get(f"{key}_token_id") for key in ("true", "false"))
        return {"task": "score", "score_tokens": tuple(one for one in tokens if one is not None)}
    activation = settings.get("activation_function", str, "Tanh").rpartition(".")[2]
    is_plain = activation in _ACTIVATIONS and not settings.flag("use_residual")
    if kind != "Dense" or not is_plain or earlier["activates"]:
        raise CheckpointError(
            f"the sentence-transformers module {kind} in {folder!r} is not supported"
        )
    sizes = settings.size("in_features"), settings.size("out_features")
    dense = Dense(f"{folder}/linear", *sizes, settings.flag("bias", True), _ACTIVATIONS[activation])
    scores = {"task": "score"} if settings.get("module_output_name", str, "") == "scores" else {}
    return {"dense": (*earlier.get("dense", ()), dense), **scores}


def _has_sigmoid(model: ModelConfig, shared: ModelConfig) -> bool:
    name = model.get("sbert_ce_default_activation_function", str, "Sigmoid")
    name = model.section("sentence_transformers", is_optional=True).get("activation_fn", str, name)
    name = shared.get("activation_fn", str, name).rpartition(".")[2]
    if name not in ("Identity", "Sigmoid"):
        raise CheckpointError(f"the scores' activation {name} is not supported")
    return bool(name == "Sigmoid")


def _overrides(given: Mapping[str, Any]) -> dict[str, Any]:
    switches, kinds = ("use_activation", "normalize"), ("pooling_type", "seq_pooling_type")
    refuse_unknown(given, [*switches, *kinds, "task"], "key of --pooler-config")
    values: dict[str, Any] = {}
    for key, value in given.items():
        if key in switches:
            values["activates"] = convert(value, bool, key)
        elif key == "task":
            values["default_task"] = convert(value, Task, key)
        else:
            values["modes"] = (_FLAG_MODES[convert(value, Literal["CLS", "MEAN", "LAST"], key)],)
    return values
