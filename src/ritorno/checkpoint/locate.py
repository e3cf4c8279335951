"""Finds a checkpoint, and downloads it from the hub if need be."""

import glob
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.folder import MODELOPT_FILE, MODULES_FILE, FolderCheckpoint
from ritorno.checkpoint.safetensors import ADAPTER_WEIGHTS, INDEX_FILE, WHOLE_FILE, weight_files
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_TAGGED = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")
_ADAPTER_CONFIG = "adapter_config.json"
_NEEDED_FILES = ["config.json", "tokenizer.json", "tokenizer_config.json"]
_OTHER_FILES = [
    INDEX_FILE,
    MODELOPT_FILE,
    _ADAPTER_CONFIG,
    "generation_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/tool_use.jinja",
    "*processor_config.json",
    MODULES_FILE,
    "*sentence_*.json",
    "[0-9]_*/config.json",
    f"[0-9]_*/{WHOLE_FILE}",
]


@dataclass(frozen=True)
class Hub:
    """Where downloads go, and whose they are. By default the hub's own variables say so."""

    revision: str | None = None
    cache: str | None = None
    token: str | None = field(default=None, repr=False)

    @classmethod
    def of(cls, config: EngineConfig, revision: str | None) -> "Hub":
        return cls(revision, config.download_dir, config.hf_token)


_USUAL_HUB = Hub()


def locate(
    model: str,
    hub: Hub = _USUAL_HUB,
    need_weights: bool = True,
    overrides: Mapping[str, Any] | None = None,
    check: Callable[[Checkpoint], object] = lambda checkpoint: None,
) -> Checkpoint:
    """A complete copy in the hub's cache is used as it is, with no request to the network. `check`
    sees the checkpoint before any weights are downloaded, and may refuse it."""
    folder, is_downloading = Path(model).expanduser(), False
    if hub.revision and folder.exists():
        kind = "folder" if folder.is_dir() else "file"
        raise ConfigError(f"--revision applies to hub names, and {model} is a {kind}")
    if not folder.is_dir() and (model.endswith(".gguf") or _TAGGED.fullmatch(model)):
        check(file := _locate_gguf(model, hub, overrides))
        return file
    if folder.is_file():
        raise CheckpointError(
            f"{model} is a file; give a .gguf file, or the folder that holds config.json"
        )
    if folder.is_dir():
        if not (folder / "config.json").is_file() and any(folder.glob("*.gguf")):
            raise CheckpointError(f"{model} is a folder of GGUF files; give one of them")
    elif not model or model.startswith(("/", ".", "~")) or model.count("/") > 1:
        raise CheckpointError(f"the folder {model!r} does not exist")
    elif not _is_complete(folder := _cached_snapshot(model, hub), need_weights):
        logger.info("downloading %s", model)
        # The weights come last, so that their presence shows a finished download.
        folder, is_downloading = _download(model, hub, _NEEDED_FILES + _OTHER_FILES), True
    _notice_adapter(model, folder)
    if is_downloading and not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{model} has no config.json; if it has GGUF files, name one as in {model}:Q4_K_M"
        )
    check(checkpoint := FolderCheckpoint(folder, overrides))
    if is_downloading and need_weights:
        _download(model, hub, [file.name for file in weight_files(folder)])
        if not all(file.is_file() for file in weight_files(folder)):  # The index may be stale.
            _download(model, hub, [WHOLE_FILE])
    return checkpoint


def locate_tokenizer(name: str, hub: Hub) -> Checkpoint:
    """Its folder needs no config.json."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.endswith(".gguf") or _TAGGED.fullmatch(name):
            return _locate_gguf(name, hub, None)
        if not ((folder := _cached_snapshot(name, hub)) / "tokenizer.json").is_file():
            folder = _download(name, hub, _NEEDED_FILES + _OTHER_FILES)
    return FolderCheckpoint(folder)


def locate_adapter(path: str, hub: Hub) -> Path:
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise CheckpointError(f"the adapter's folder {path[:200]!r} does not exist")
    files = [_ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    folder = _cached_snapshot(path, hub)
    is_cached = all((folder / name).is_file() for name in files)
    return folder if is_cached else _download(path, hub, files)


def _locate_gguf(model: str, hub: Hub, overrides: Mapping[str, Any] | None) -> Checkpoint:
    # Only here, since importing the library would delay every other model's start.
    from ritorno.checkpoint.gguf import choice
    from ritorno.checkpoint.gguf.checkpoint import GgufCheckpoint

    if (path := Path(model).expanduser()).is_file():
        return GgufCheckpoint(path, overrides)
    if not (tagged := _TAGGED.fullmatch(model)):
        raise CheckpointError(f"the file {model!r} does not exist")
    repository, tag = tagged.groups()
    root = _cached_snapshot(repository, hub)
    cached = [str(one.relative_to(root)) for one in root.rglob("*.gguf")]
    if not (shards := choice.model_files(cached, tag)) or not {*shards} <= {*cached}:
        with _from_hub(repository):
            from huggingface_hub import list_repo_files

            names = list_repo_files(repository, revision=hub.revision, token=hub.token)
        if not (shards := choice.model_files(names, tag)):
            others = ", ".join(choice.models_in(names)) or "none"
            raise CheckpointError(f"{repository} has no GGUF file for {tag}; it has {others}")
        logger.info("downloading %s from %s", shards[0], repository)
        # The weights come last, so that their presence shows a finished download.
        for files in filter(None, (choice.vision_files(names), shards)):
            root = _download(repository, hub, [*map(glob.escape, files)])
    return GgufCheckpoint(root / shards[0], overrides, root)


def _notice_adapter(model: str, folder: Path) -> None:
    if not any((folder / name).is_file() for name in (_ADAPTER_CONFIG, ADAPTER_WEIGHTS)):
        return
    if not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{model} is an adapter alone; serve its base with --enable-lora and --lora-modules"
        )
    logger.warning("the adapter's files in %s are applied only if --lora-modules names them", model)


def _cached_snapshot(model: str, hub: Hub) -> Path:
    # The cache's documented layout. The library's own look-up would import its HTTP stack, which
    # takes a sixth of the server's start-up.
    from huggingface_hub.constants import HF_HUB_CACHE

    revision = hub.revision or "main"
    repository = (
        Path(hub.cache or HF_HUB_CACHE).expanduser() / f"models--{model.replace('/', '--')}"
    )
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if reference.is_file() else revision
    return repository / "snapshots" / commit


def _is_complete(folder: Path, need_weights: bool) -> bool:
    files = [folder / name for name in _NEEDED_FILES]
    if need_weights:
        files += weight_files(folder)
    return all(file.is_file() for file in files)


def _download(model: str, hub: Hub, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _from_hub(model):
        folder = snapshot_download(
            model,
            revision=hub.revision,
            cache_dir=hub.cache,
            token=hub.token,
            allow_patterns=patterns,
        )
        return Path(folder)


@contextmanager
def _from_hub(model: str) -> Iterator[None]:
    try:
        yield
    except Exception as problem:  # The hub's errors have no common base but this one.
        reason = " ".join(str(problem).split())
        raise CheckpointError(
            f"{model!r} is not a folder, and downloading it failed: {reason}"
        ) from None
