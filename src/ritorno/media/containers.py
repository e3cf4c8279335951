"""Opens the files that need FFmpeg: video, and audio in video's containers."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, BinaryIO

from ritorno.core.errors import RequestError

if TYPE_CHECKING:
    from av.container import InputContainer

EXTRA = "pip install 'ritorno[video]'"
# Some of FFmpeg's other formats are playlists, which name further files and hosts.
_OPTIONS = {
    "format_whitelist": "aac,amr,asf,avi,flv,gif,matroska,mov,mpeg,mpegts,ogg",
    "protocol_whitelist": "none",
}


@contextmanager
def opened_container(file: BinaryIO, if_not_installed: str) -> Iterator["InputContainer"]:
    """Whatever goes wrong with the file while it is open is a refusal."""
    try:
        import av
    except ImportError:
        raise RequestError(f"{if_not_installed}: {EXTRA}") from None
    file.seek(0)
    try:
        with av.open(file, "r", container_options=_OPTIONS, metadata_errors="replace") as container:
            yield container
    except RequestError:
        raise
    except (av.FFmpegError, OSError, ValueError) as problem:
        cause = getattr(problem, "strerror", None) or problem
        raise RequestError(f"it is damaged, or of a format that is not known: {cause}") from None
