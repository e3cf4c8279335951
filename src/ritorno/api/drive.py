"""Runs an engine on the caller's thread until some replies are finished."""

from collections.abc import Callable, Sequence

from ritorno.engine.engine import Engine
from ritorno.text.replies.reply import Delta, Reply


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
