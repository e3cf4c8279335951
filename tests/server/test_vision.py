"""Images over HTTP."""

import asyncio
import json
from types import SimpleNamespace

import openai
import pytest

from ritorno.core.errors import RequestError
from ritorno.server import engine_client
from ritorno.server.observability.metrics import Metrics
from ritorno.text.chat.conversation import Conversation
from ritorno.text.replies.reply import new_replies
from tests.support.client import fetch_json
from tests.support.command import ritorno, serving
from tests.support.models import exact, small_llm
from tests.support.vision import asking, data_url, file_bytes, picture


@pytest.fixture(scope="module")
def folder(tiny_family):
    return tiny_family("qwen2_5_vl")


@pytest.fixture(scope="module")
def url(folder, tmp_path_factory):
    log = tmp_path_factory.mktemp("vision") / "log"
    with serving(log, folder, "--num-gpu-blocks-override", 128) as (url, _):
        yield url


def test_the_openai_client_sends_an_image_and_a_bad_one_gets_a_400(url, folder):
    chat, options = asking(picture(90, 60)), {"max_pixels": 2000}
    (expected,) = small_llm(folder).chat(chat, exact(temperature=0), mm_processor_kwargs=options)
    with openai.OpenAI(base_url=f"{url}/v1", api_key="none") as client:
        create = client.chat.completions.create
        with pytest.raises(openai.BadRequestError, match="image 1: it is not a JPEG"):
            create(model=str(folder), messages=asking(data_url(b"junk")), stream=True)
        extra = {"mm_processor_kwargs": options, "ignore_eos": True}
        reply = create(
            model=str(folder), messages=chat, temperature=0, max_tokens=12, extra_body=extra
        )
    assert reply.choices[0].message.content == expected.outputs[0].text
    assert reply.usage.prompt_tokens == len(expected.prompt_token_ids)


def test_an_image_gets_the_same_reply_in_every_protocol(url):
    image, text = data_url(file_bytes(picture(90, 60))), {"type": "text", "text": "What is it?"}
    source = {"type": "base64", "media_type": "image/png", "data": image.partition(",")[2]}

    def ask(path, key, limit, *parts):
        body = {key: [{"role": "user", "content": parts}], limit: 8, "temperature": 0}
        return fetch_json(f"{url}/v1/{path}", body)[1]

    part = {"type": "image_url", "image_url": {"url": image}}
    chat = ask("chat/completions", "messages", "max_tokens", part, text)
    expected = chat["choices"][0]["message"]["content"], chat["usage"]["prompt_tokens"]
    parts = {"type": "input_image", "image_url": image}, text | {"type": "input_text"}
    reply = ask("responses", "input", "max_output_tokens", *parts)
    assert (reply["output"][0]["content"][0]["text"], reply["usage"]["input_tokens"]) == expected
    reply = ask("messages", "messages", "max_tokens", {"type": "image", "source": source}, text)
    tokens = reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
    assert (reply["content"][0]["text"], tokens) == expected


def bench(capsys, url, folder, *flags):
    common = "--base-url", url, "--model", folder, "--backend", "openai-chat", "--num-prompts", 3
    return ritorno(capsys, "bench", "serve", *common, "--input-len", 5, "--output-len", 2, *flags)


def test_bench_serve_sends_fresh_random_images(capsys, tmp_path, url, folder):
    def encoded_tokens():
        histogram = fetch_json(f"{url}/graphs")[1]["histogram"]["encoder"]
        return sum(int(tokens) * count for tokens, count in histogram.items())

    before = encoded_tokens()
    outcome = bench(
        *(capsys, url, folder, "--dataset-name", "random-mm", "--output-json", tmp_path / "out"),
        *("--random-mm-base-items-per-request", 2, "--random-mm-num-mm-items-range-ratio", 0),
        *("--random-mm-bucket-config", "{(24, 40, 1): 1.0, (8, 8, 16): 0}"),
        *("--random-mm-limit-mm-per-prompt", '{"image": 2}'),
    )
    assert outcome.code == 0
    assert json.loads((tmp_path / "out").read_text())["completed"] == 3
    assert encoded_tokens() - before == 3 * 2 * 15
    assert "encoder steps replayed" in ritorno(capsys, "graphs", "report", url).out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--random-mm-bucket-config", "{(8, 8, 16): 1}"), "video is not supported"),
        (("--random-mm-bucket-config", "8x8"), "must look like"),
        (("--random-mm-limit-mm-per-prompt", '{"image": 0}'), "allows 0"),
        (("--backend", "openai"), "needs --backend openai-chat"),
        (
            ("--dataset-name", "random", "--random-mm-base-items-per-request", 1),
            "does not apply to --dataset-name random",
        ),
    ],
)
def test_bad_random_mm_flags_are_named(capsys, url, folder, flags, message):
    outcome = bench(capsys, url, folder, "--dataset-name", "random-mm", *flags)
    assert outcome.code != 0
    assert message in outcome.err


def test_queued_images_are_bounded_in_bytes(folder, monkeypatch):
    llm = small_llm(folder)
    prompt = llm._text.chat.prompt(Conversation(asking(picture(16, 16))), 99)
    monkeypatch.setattr(
        engine_client, "MAX_QUEUED_MEDIA_BYTES", 2 * len(prompt.media[0].encoder_input)
    )
    idle = SimpleNamespace(
        **dict.fromkeys(("attach", "add", "abort"), lambda *given, **named: None)
    )

    async def queue():
        client = engine_client.EngineClient(
            llm._engine, idle, Metrics(llm._engine, "tiny", 0, False), asyncio.Event(), print
        )

        def start():
            return client.start(
                new_replies(llm._builder.build(prompt, exact(n=3)), llm._text.tokenizer)
            )

        first, _ = start(), start()
        with pytest.raises(RequestError, match="bytes of media is full") as refusal:
            start()
        assert refusal.value.status == 503
        client.abort(first)
        start()

    asyncio.run(queue())
