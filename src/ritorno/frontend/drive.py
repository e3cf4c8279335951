"""Runs an engine on the caller's thread until some replies are finished."""

from collections.abc import Generator, Sequence

from ritorno.engine.engine import Engine
from ritorno.frontend.reply import Delta, Reply


def drive(engine: Engine, replies: Sequence[Reply]) -> Generator[Delta, None, None]:
    """Yield the deltas as they come. If the caller stops early, the rest is aborted."""
    unfinished = {reply.request.id: reply for reply in replies}
    try:
        for reply in replies:
            engine.add(reply.request)
        while unfinished:
            for event in engine.step():
                if event.request_id not in unfinished:
                    continue
                delta = unfinished[event.request_id].add(event)
                if delta.finish_reason:
                    engine.abort(event.request_id)
                    del unfinished[event.request_id]
                yield delta
    finally:
        for request_id in unfinished:
            engine.abort(request_id)
