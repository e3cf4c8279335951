"""Finds the checkpoint that the flags name, refusing first whatever can be refused without it."""

from ritorno.checkpoint.checkpoint import Checkpoint
from ritorno.core.config import EngineConfig
from ritorno.engine.models import locate_checkpoint


def check_text_flags(config: EngineConfig) -> None:
    """Each import is made only if its flag is given, since it would delay the start."""
    if config.chat_template:
        from ritorno.text.chat.template import given_template

        given_template(config.chat_template)
    if config.tool_call_parser or config.reasoning_parser:
        from ritorno.text.dialects.catalog import choose_dialect

        choose_dialect("", config.tool_call_parser, config.reasoning_parser)
    if config.allowed_local_media_path:
        from ritorno.media.sources import MediaSources

        MediaSources(config)


def checked_checkpoint(config: EngineConfig) -> Checkpoint:
    check_text_flags(config)

    def require_fit(checkpoint: Checkpoint) -> None:
        from ritorno.engine.forecast import forecast

        forecast(config, checkpoint)

    return locate_checkpoint(config, require_fit)
