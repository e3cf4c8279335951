"""Transcription through OpenAI's client, a batch and the command line."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

from tests.support.audio import RATE, WHISPER, recordings, saved, sentences, words_of
from tests.support.client import fetch_json, metrics
from tests.support.command import ritorno, serving, wait_for

SAID = ["he", "was", "not", "an"]


@pytest.fixture(scope="module")
def speech_url(tmp_path_factory):
    with serving(log := tmp_path_factory.mktemp("speech") / "log", WHISPER) as (url, _):
        yield url
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def audio(speech_url):
    with openai.OpenAI(base_url=f"{speech_url}/v1", api_key="unused", max_retries=0) as client:
        yield client.audio


def transcribe(audio, file=None, **fields):
    file = recordings()[1].read_bytes() if file is None else file
    return audio.transcriptions.create(model=WHISPER, file=("a.wav", file), **fields)


def test_every_format_has_the_same_text(audio):
    plain = transcribe(audio)
    assert (words_of(plain.text)[:4], plain.usage.seconds) == (SAID, 3)
    assert transcribe(audio, response_format="text", language="EN") == plain.text + "\n"
    assert transcribe(audio, response_format="srt").startswith("1\n00:00:00,000 --> 00:00:0")
    assert transcribe(audio, response_format="vtt").endswith(f"\n{plain.text}\n\n")
    whole = transcribe(audio, response_format="verbose_json", timestamp_granularities=["word"])
    type(whole).model_validate(whole.to_dict())
    assert (whole.text, whole.language, whole.duration) == (plain.text, "english", 2.99)
    assert [word.word for word in whole.words] == plain.text.split()
    translated = audio.translations.create(model=WHISPER, file=recordings()[1].read_bytes())
    assert words_of(translated.text)[:4] == SAID


def test_a_stream_and_a_busy_server_give_the_same_transcript(audio):
    data = saved(np.concatenate([*sentences(), *sentences()[:3]]), format="FLAC")
    with ThreadPoolExecutor() as pool:
        whole = pool.submit(transcribe, audio, data)
        *deltas, done = transcribe(audio, data, stream=True)
    assert "".join(one.delta for one in deltas) == done.text == whole.result().text
    assert (len(deltas) > 3, done.type) == (True, "transcript.text.done")


def test_silence_needs_no_step(audio):
    assert transcribe(audio, silence := saved(np.zeros(RATE))).text == ""
    assert [event.text for event in transcribe(audio, silence, stream=True)] == [""]


def test_a_client_that_leaves_ends_its_rounds(audio, speech_url):
    with transcribe(audio, saved(np.concatenate(sentences() * 40)), stream=True) as stream:
        next(stream)
    wait_for(lambda: fetch_json(f"{speech_url}/load")[1]["server_load"] == 0)
    assert metrics(speech_url, kind="audio")["ritorno:graph_replays_total"] < 25


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"file": b""}, "file: it is empty"),
        ({"language": "klingon"}, "'klingon' is not among"),
        ({"response_format": "diarized_json"}, "response_format: input should be"),
        ({"response_format": "srt", "stream": True}, "stream needs"),
        ({"timestamp_granularities": ["word"]}, "needs the response_format verbose_json"),
        ({"include": ["logprobs"]}, "include is not supported"),
        ({"temperature": -1}, "temperature"),
        ({"extra_body": {"top_p": 7}}, "top_p must be"),
    ],
)
def test_a_mistake_is_named(audio, fields, message):
    with pytest.raises(openai.BadRequestError, match=message):
        transcribe(audio, **fields)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\nabc', "cut short"),
        (b"no form", "not valid"),
        (b"--b\r\n\r\nabc\r\n--b--\r\n", "not valid"),
        (b'--b\r\nContent-Disposition: form-data; name="a"\r\n\r\n\xff\r\n--b--', "not valid"),
        (b'--b\r\nContent-Disposition: form-data; name="a[]"\r\n\r\n1\r\n' * 65 + b"--b--", "64"),
    ],
    ids=range(5),
)
def test_a_bad_form_is_named(speech_url, body, message):
    headers = {"Content-Type": "multipart/form-data; boundary=b"}
    status, reply = fetch_json(f"{speech_url}/v1/audio/transcriptions", body, headers)
    assert (status, message in reply["error"]["message"]) == (400, True)


def test_whisper_does_not_chat(speech_url):
    status, reply = fetch_json(f"{speech_url}/v1/completions", {"prompt": "a"})
    assert (status, "served to transcribe" in reply["error"]["message"]) == (400, True)


def test_a_batch(capsys, tmp_path):
    files = recordings()[1].read_bytes(), saved(np.zeros(9)), b"x"
    lines = [
        {
            "custom_id": str(number),
            "url": "/v1/audio/transcriptions",
            "body": {"file_url": f"data:audio/wav;base64,{base64.b64encode(data).decode()}"},
        }
        for number, data in enumerate(files)
    ]
    (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
    ritorno(capsys, "run-batch", WHISPER, "-i", tmp_path / "in", "-o", tmp_path / "out")
    records = map(json.loads, (tmp_path / "out").read_text().splitlines())
    spoken, silent, bad = (one["response"] for one in sorted(records, key=lambda r: r["custom_id"]))
    assert words_of(spoken["body"]["text"])[:4] == SAID
    assert (silent["body"]["text"], bad["status_code"]) == ("", 400)


def test_the_command_goes_on_after_a_bad_file_and_overwrites_nothing(capsys, tmp_path):
    (tmp_path / "bad.wav").write_text("no sound")
    flags = "--model", WHISPER, "--response-format", "srt", "--output-dir", tmp_path / "out"
    outcome = ritorno(capsys, "transcribe", tmp_path / "bad.wav", recordings()[1], *flags)
    assert (outcome.code, "bad.wav: it is damaged" in outcome.err) == (1, True)
    (written,) = (tmp_path / "out").iterdir()
    assert (written.name, words_of(written.read_text())[:4]) == (
        f"{recordings()[1].stem}.srt",
        SAID,
    )
    assert "may have been edited" in ritorno(capsys, "transcribe", recordings()[1], *flags).err
    outcome = ritorno(capsys, "transcribe", recordings()[1], "--model", WHISPER)
    assert (outcome.code, words_of(outcome.out)[:4]) == (0, SAID)
