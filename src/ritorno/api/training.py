"""What the interfaces for reinforcement learning share."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ritorno.checkpoint.safetensors import WHOLE_FILE
from ritorno.checkpoint.saving import Tensors, save_tensors
from ritorno.core.messages import TokenEvent
from ritorno.text.replies.reply import Reply

GivenWeights = str | os.PathLike[str] | Tensors


@contextmanager
def folder_of(weights: GivenWeights) -> Iterator[str]:
    if isinstance(weights, str | os.PathLike):
        yield os.path.abspath(os.path.expanduser(weights))  # Other ranks may be in another folder.
        return
    with tempfile.TemporaryDirectory(prefix="ritorno-weights-") as folder:
        save_tensors(weights, Path(folder) / WHOLE_FILE)
        yield folder


def abort_event(reply: Reply) -> TokenEvent:
    """End a reply with what it has so far."""
    counts = reply.draft_tokens, reply.accepted_tokens
    return TokenEvent(reply.request.id, None, None, "abort", reply.cached_tokens, None, *counts)
