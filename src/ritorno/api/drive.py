"""Runs an engine on the caller's thread until some replies are finished."""

from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from ritorno.engine.engine import Engine
from ritorno.text.replies.reply import Delta, Reply

if TYPE_CHECKING:
    from ritorno.api.transcription import Transcription


def drive(engine: Engine, replies: Sequence[Reply], on_delta: Callable[[Delta], object]) -> None:
    """Any exception, such as Ctrl-C's, leaves the engine with no requests and ready for more."""
    engine.require_awake()
    if engine.needs_clearing:  # A second interrupt has cut the clearing short.
        engine.clear()
    unfinished = {reply.request.id: reply for reply in replies}
    try:
        engine.needs_clearing = True
        engine.add(*(reply.request for reply in replies))
        while unfinished:
            for event in engine.step():
                if event.request_id not in unfinished:
                    continue
                delta = unfinished[event.request_id].add(event)
                if delta.finish_reason:
                    engine.abort(event.request_id)
                    del unfinished[event.request_id]
                on_delta(delta)
        engine.needs_clearing = False
    except BaseException:
        engine.clear()
        raise


def drive_transcriptions(
    engine: Engine, each: Iterator["Transcription"], on_round: Callable[["Transcription"], object]
) -> None:
    """Short recordings share their rounds. Only those of the next round are in memory."""
    running: dict[Transcription, Sequence[Reply]] = {}

    def go_on(transcription: "Transcription") -> None:
        running[transcription] = transcription.next_replies()
        if not running[transcription]:
            del running[transcription]
        on_round(transcription)

    while True:
        while sum(map(len, running.values())) < engine.limits.max_num_seqs:
            if not (new := next(each, None)):
                break
            go_on(new)
        if not running:
            return
        drive(engine, [reply for own in running.values() for reply in own], lambda delta: None)
        for transcription in [*running]:
            go_on(transcription)
