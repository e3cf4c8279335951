"""Fetches the headers of safetensors files from the hub, into files that are otherwise holes."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import huggingface_hub

from ritorno.checkpoint.safetensors import INDEX_FILE, weight_files

_ORDER_OF_INPUTS = "g_idx"  # Its values are checked as a model is declared, and holes would fail.


def fetch_headers(repository: str, token: str | None, snapshot: Path, folder: Path) -> None:
    """`snapshot` has the repository's small files."""

    def header(file: Path) -> dict[str, dict[str, Any]]:
        found = huggingface_hub.parse_safetensors_file_metadata(
            repository, file.name, revision=snapshot.name, token=token
        )
        return {
            name: {"dtype": one.dtype, "shape": one.shape, "data_offsets": one.data_offsets}
            for name, one in found.tensors.items()
            if not name.endswith(_ORDER_OF_INPUTS)
        }

    files = weight_files(snapshot)
    with ThreadPoolExecutor(8) as pool:
        headers = list(pool.map(header, files))
    if (snapshot / INDEX_FILE).is_file():
        shutil.copyfile(snapshot / INDEX_FILE, folder / INDEX_FILE)
    for file, tensors in zip(files, headers, strict=True):
        text = json.dumps(tensors).encode()
        data_bytes = max((one["data_offsets"][1] for one in tensors.values()), default=0)
        with (folder / file.name).open("wb") as hollow:
            hollow.write(len(text).to_bytes(8, "little") + text)
            hollow.truncate(hollow.tell() + data_bytes)
