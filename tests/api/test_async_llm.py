import asyncio
import contextlib

import pytest

from ritorno import AsyncLLM
from ritorno.core.errors import EngineError, RequestError
from tests.support.checkpoints import random_prompt, save_tiny_checkpoint
from tests.support.models import exact, fingerprints, small_llm

PROMPT = random_prompt(40)


@pytest.fixture
def llm(tiny):
    llm = AsyncLLM(tiny, num_gpu_blocks_override=128, threads=1)
    yield llm
    llm.shutdown()


async def last(outputs):
    return [output async for output in outputs][-1]


def test_requests_at_once_give_the_bits_of_llm(llm, tiny):
    prompts, params = [PROMPT, "the fox", random_prompt(3)], exact(30, n=2, stop=["e"])

    async def main():
        return await asyncio.gather(*(last(llm.generate(one, params)) for one in prompts))

    for _ in range(2):  # The second time, on another event loop.
        results = asyncio.run(main())
        assert all(one.finished for one in results)
        assert fingerprints(results) == fingerprints(small_llm(tiny).generate(prompts, params))


def test_a_frozen_request_goes_on_under_new_weights_from_its_tokens(llm, tmp_path):
    new = save_tiny_checkpoint(tmp_path, "llama", 1)

    async def main():
        await llm.pause_generation(mode="keep")
        outputs = llm.generate(PROMPT, exact(900), "a")
        first = asyncio.ensure_future(anext(outputs))
        assert not (await asyncio.wait([first], timeout=0.05))[0] and await llm.is_paused()
        await llm.resume_generation()
        await first
        await llm.pause_generation(mode="keep", clear_cache=False)
        (sequence,) = llm._engine.scheduler.running
        known = [*sequence.tokens]
        await llm.update_weights(new)
        await llm.resume_generation()
        return known, (await last(outputs)).outputs[0]

    known, output = asyncio.run(main())
    old_tokens = len(known) - len(PROMPT)
    (fresh,) = small_llm(new).generate(known, exact(900 - old_tokens))[0].outputs
    assert output.logprobs[old_tokens:] == fresh.logprobs


@pytest.mark.parametrize(("mode", "reason"), [("abort", "abort"), ("wait", "length")])
def test_a_pause_ends_requests_or_waits_for_them_and_takes_no_more(llm, mode, reason):
    async def main():
        outputs = llm.generate(PROMPT, exact(900, logprobs=None))
        await anext(outputs)
        await llm.pause_generation(mode=mode)
        (output,) = (await last(outputs)).outputs
        assert (output.finish_reason, len(output.token_ids) == 900) == (reason, mode == "wait")
        with pytest.raises(RequestError, match="paused"):
            await last(llm.generate(PROMPT, exact()))
        await llm.resume_generation()
        await llm.sleep()
        await llm.wake_up()
        assert len([one async for one in llm.generate(PROMPT, exact(), final_only=True)]) == 1

    asyncio.run(main())


def test_closing_a_stream_ends_its_request_and_a_shutdown_fails_the_rest(llm):
    async def main():
        async with contextlib.aclosing(llm.generate(PROMPT, exact(900), "a")) as outputs:
            await anext(outputs)
            with pytest.raises(RequestError, match="still running"):
                await anext(llm.generate(PROMPT, exact(), "a"))
        await llm.pause_generation(mode="keep")
        assert not llm._engine.scheduler.has_requests
        frozen = asyncio.ensure_future(last(llm.generate(PROMPT, exact(), "a")))
        await asyncio.sleep(0.05)
        llm.shutdown()
        with pytest.raises(EngineError, match="shut down"):
            await frozen

    asyncio.run(main())
