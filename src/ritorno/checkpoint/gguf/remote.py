"""Fetches the headers of GGUF files from the hub, into files that are otherwise holes."""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from ritorno.checkpoint.gguf.file import GgufFile

# The first file of a set has the vocabulary. The largest, Gemma's, takes 16 MB.
_FIRST_BYTES, _OTHER_BYTES = 32 << 20, 1 << 20
_SETTINGS = re.compile(r"rope_\w+\.weight|blk\.0\.attn_[qk]_norm\.weight")
"""The tensors that stand for keys of a config."""


@dataclass(frozen=True)
class RemoteFiles:
    repository: str
    revision: str | None
    token: str | None
    folder: Path

    def fetch_headers(self, shards: Sequence[str], others: Sequence[str]) -> None:
        names = [*shards, *others]
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(self._start, names, [_FIRST_BYTES] + [_OTHER_BYTES] * len(names)))
        for tensor in GgufFile(self.folder / shards[0]).tensors.values():
            if _SETTINGS.fullmatch(tensor.name):
                name = next(one for one in shards if self.folder / one == tensor.path)
                self._fetch(name, tensor.offset, tensor.nbytes)

    def _url(self, name: str) -> str:
        return huggingface_hub.hf_hub_url(self.repository, name, revision=self.revision)

    def _start(self, name: str, most_bytes: int) -> None:
        if not (path := self.folder / name).resolve().is_relative_to(self.folder.resolve()):
            raise ValueError(f"the file {name!r:.200} would lie outside its folder")
        size = huggingface_hub.get_hf_file_metadata(self._url(name), token=self.token).size or 0
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            file.truncate(size)
        self._fetch(name, 0, min(size, most_bytes))

    def _fetch(self, name: str, start: int, count: int) -> None:
        headers = build_hf_headers(token=self.token)
        headers["Range"] = f"bytes={start}-{start + count - 1}"
        session = huggingface_hub.get_session()
        with (
            session.stream("GET", self._url(name), headers=headers, follow_redirects=True) as reply,
            (self.folder / name).open("r+b") as file,
        ):
            reply.raise_for_status()
            file.seek(start if reply.status_code == 206 else 0)  # A mirror may send it all.
            for data in reply.iter_bytes():
                if file.write(data) and file.tell() >= start + count:
                    break
