"""Finds a checkpoint, and downloads it from the hub if need be."""

import glob
import logging
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatch
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.checkpoint.folder import (
    MODELOPT_FILE,
    MODULES_FILE,
    OPTIONAL_FILES,
    OTHER_TOKENIZER_FILES,
    TOKENIZER_FILES,
    WORD_PIECE_FILES,
    FolderCheckpoint,
)
from ritorno.checkpoint.gguf.architecture import Catalog
from ritorno.checkpoint.safetensors import (
    ADAPTER_WEIGHTS,
    INDEX_FILE,
    TORCH_FILE,
    TORCH_INDEX_FILE,
    WHOLE_FILE,
    weight_files,
)
from ritorno.core.config import EngineConfig
from ritorno.core.errors import CheckpointError, ConfigError

logger = logging.getLogger(__name__)

_TAGGED = re.compile(r"(\w[\w.-]*/[\w.-]+):(.+)")
_ASKING_SECONDS = 10  # A firewall may drop the request, and the cached copy may be whole.
_ADAPTER_CONFIG = "adapter_config.json"
_OPTIONAL_FILES = [*OPTIONAL_FILES, INDEX_FILE, MODELOPT_FILE, _ADAPTER_CONFIG]
_SMALL_FILES = [
    *("config.json", *TOKENIZER_FILES, *_OPTIONAL_FILES),
    *("[0-9]_*/config.json", f"[0-9]_*/{WHOLE_FILE}"),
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
Check = Callable[[Checkpoint], object]


def locate(
    model: str,
    hub: Hub = _USUAL_HUB,
    need_weights: bool = True,
    overrides: Mapping[str, Any] | None = None,
    check: Check = lambda checkpoint: None,
    gguf_catalog: Catalog | None = None,
    need_tokenizer: bool = True,
    before_weights: Check | None = None,
) -> Checkpoint:
    """A copy in the hub's cache that is known to be complete is used with no request to the
    network. `check` may refuse the checkpoint by its settings. If weights are to be downloaded, it
    comes first, and then `before_weights`, for which each file of weights is only its header.
    Without a catalog, only the tokenizer of a GGUF file can be read."""
    folder, is_downloading, is_cached = Path(model).expanduser(), False, False
    if hub.revision and folder.exists():
        kind = "folder" if folder.is_dir() else "file"
        raise ConfigError(f"--revision applies to hub names, and {model} is a {kind}")
    if not folder.is_dir() and (model.endswith(".gguf") or _TAGGED.fullmatch(model)):
        checks = (check, before_weights) if before_weights else ()
        check(file := _locate_gguf(model, hub, overrides, gguf_catalog or {}, checks))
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
    elif not _is_complete(folder := cached_snapshot(model, hub), need_weights, need_tokenizer):
        logger.info("downloading %s", model)
        # The weights come last, so that their presence shows a finished download.
        folder, is_downloading = _download_small_files(model, hub), True
    else:
        is_cached = True
    unknown = _fill_in(model, hub, folder) if is_downloading or is_cached else []
    if not (folder / "config.json").is_file() and (folder / _ADAPTER_CONFIG).is_file():
        raise CheckpointError(
            f"{model} is an adapter alone; serve its base with --enable-lora and --lora-modules"
        )
    if is_downloading and not (folder / "config.json").is_file():
        raise CheckpointError(
            f"{model} has no config.json; if it has GGUF files, name one as in {model}:Q4_K_M"
        )
    checkpoint = FolderCheckpoint(folder, overrides)
    checkpoint.may_lack_modules = MODULES_FILE in unknown
    check(checkpoint)
    if is_downloading and need_weights:
        if before_weights:
            _check_headers(model, hub, checkpoint, before_weights)
        _download_weights(model, hub, folder)
    return checkpoint


def locate_tokenizer(name: str, hub: Hub) -> Checkpoint:
    """Its folder needs no config.json."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if name.endswith(".gguf") or _TAGGED.fullmatch(name):
            return _locate_gguf(name, hub, None, {})
        if not FolderCheckpoint(folder := cached_snapshot(name, hub)).has_tokenizer():
            folder = _download_small_files(name, hub)
        _fill_in(name, hub, folder)
    return FolderCheckpoint(folder)


def texts_of(config: EngineConfig, checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint whose tokenizer and chat template are used."""
    if not (config.tokenizer or config.tokenizer_revision):
        return checkpoint
    hub = Hub.of(config, config.tokenizer_revision)
    return locate_tokenizer(config.tokenizer or config.model, hub)


def locate_adapter(path: str, hub: Hub) -> Path:
    if (folder := Path(path).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", path):
        raise CheckpointError(f"the adapter's folder {path[:200]!r} does not exist")
    files = [_ADAPTER_CONFIG, ADAPTER_WEIGHTS]
    folder = cached_snapshot(path, hub)
    is_cached = all((folder / name).is_file() for name in files)
    return folder if is_cached else _download(path, hub, files)


def _locate_gguf(
    model: str,
    hub: Hub,
    overrides: Mapping[str, Any] | None,
    catalog: Catalog,
    checks: Sequence[Check] = (),
) -> Checkpoint:
    # Only here, since importing the library would delay every other model's start.
    from ritorno.checkpoint.gguf import choice
    from ritorno.checkpoint.gguf.checkpoint import GgufCheckpoint
    from ritorno.checkpoint.gguf.remote import RemoteFiles

    if (path := Path(model).expanduser()).is_file():
        return GgufCheckpoint(path, catalog, overrides)
    if not (tagged := _TAGGED.fullmatch(model)):
        raise CheckpointError(f"the file {model!r} does not exist")
    repository, tag = tagged.groups()
    root = cached_snapshot(repository, hub)
    cached = [str(one.relative_to(root)) for one in root.rglob("*.gguf")]
    if not (shards := choice.model_files(cached, tag)) or not {*shards} <= {*cached}:
        with _from_hub(repository):
            from huggingface_hub import list_repo_files

            names = list_repo_files(repository, revision=hub.revision, token=hub.token)
        if not (shards := choice.model_files(names, tag)):
            others = ", ".join(choice.models_in(names)) or "none"
            raise CheckpointError(f"{repository} has no GGUF file for {tag}; it has {others}")
        if checks:
            with TemporaryDirectory() as temporary:
                with _from_hub(repository):
                    remote = RemoteFiles(
                        repository, hub.revision, hub.token, root := Path(temporary)
                    )
                    remote.fetch_headers(shards, choice.vision_files(names))
                for check in checks:
                    check(GgufCheckpoint(root / shards[0], catalog, overrides, root))
        logger.info("downloading %s from %s", shards[0], repository)
        # The weights come last, so that their presence shows a finished download.
        for files in filter(None, (choice.vision_files(names), shards)):
            root = _download(repository, hub, [*map(glob.escape, files)])
    return GgufCheckpoint(root / shards[0], catalog, overrides, root)


def _fill_in(model: str, hub: Hub, folder: Path) -> list[str]:
    """Fetch the small files that another program left out of a cached snapshot. Return those that
    may exist and could not be asked for."""
    # Where the hub's library notes the files that a commit does not have.
    absent = folder.parents[1] / ".no_exist" / folder.name
    optional = *_OPTIONAL_FILES, *TOKENIZER_FILES
    unknown = [
        name for name in optional if not any((at / name).exists() for at in (folder, absent))
    ]
    cached = FolderCheckpoint(folder)
    if not unknown and all(file.is_file() for file in cached.module_files()):
        return []
    try:
        with _from_hub(model):
            from huggingface_hub import model_info

            info = model_info(model, revision=folder.name, token=hub.token, timeout=_ASKING_SECONDS)
    except CheckpointError as problem:
        logger.debug("%s", problem)
        return unknown
    names = [file.rfilename for file in info.siblings or ()]
    wanted = (name for name in names if any(fnmatch(name, one) for one in _SMALL_FILES))
    if missing := [name for name in wanted if not (folder / name).exists()]:
        logger.info("downloading %s from %s", ", ".join(missing), model)
        _download(model, replace(hub, revision=folder.name), missing)
    with suppress(OSError):  # The cache may be read-only.
        for name in {*unknown} - {*names}:
            (absent / name).parent.mkdir(parents=True, exist_ok=True)
            (absent / name).touch()
    return []


def cached_snapshot(model: str, hub: Hub) -> Path:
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


def _is_complete(folder: Path, need_weights: bool, need_tokenizer: bool) -> bool:
    files = [folder / "config.json", *(weight_files(folder) if need_weights else ())]
    has_files = all(file.is_file() for file in files)
    return has_files and (not need_tokenizer or FolderCheckpoint(folder).has_tokenizer())


def _download_small_files(model: str, hub: Hub) -> Path:
    folder = _download(model, hub, _SMALL_FILES)
    if not (folder / "tokenizer.json").is_file():
        _download(model, hub, [*WORD_PIECE_FILES, *OTHER_TOKENIZER_FILES])
    return folder


def _check_headers(model: str, hub: Hub, checkpoint: FolderCheckpoint, check: Check) -> None:
    """Torch's files have no header to ask for, so a checkpoint of those comes with no weights."""
    from ritorno.checkpoint.hub_headers import fetch_headers

    with TemporaryDirectory() as temporary:
        try:
            with _from_hub(model):
                fetch_headers(model, hub.token, checkpoint.folder, Path(temporary))
        except CheckpointError as problem:
            logger.debug("%s", problem)
            shutil.rmtree(temporary)
        check(checkpoint.with_tensors_in(Path(temporary)))


def _download_weights(model: str, hub: Hub, folder: Path) -> None:
    def suffices(*patterns: str) -> bool:
        _download(model, hub, [*patterns])
        return all(file.is_file() for file in weight_files(folder))

    # An index may be stale, and an older repository has only torch's files.
    if suffices(*(file.name for file in weight_files(folder))) or suffices(WHOLE_FILE):
        return
    if not suffices(TORCH_INDEX_FILE, TORCH_FILE, f"[0-9]_*/{TORCH_FILE}"):
        suffices(*(file.name for file in weight_files(folder)))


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
        if getattr(getattr(problem, "response", None), "status_code", None) in (401, 403):
            reason = f"if it is gated or private, set HF_TOKEN to a token with access: {reason}"
        raise CheckpointError(
            f"{model!r} is not a folder, and downloading it failed: {reason}"
        ) from None
