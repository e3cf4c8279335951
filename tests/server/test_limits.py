"""Each limit refuses by name, and what real users send is within them all."""

import http.client
import json
import re
import socket
import urllib.parse
from contextlib import ExitStack
from pathlib import Path

import pytest

from ritorno.core import request_limits
from tests.support.client import begin, fetch, fetch_json
from tests.support.command import after, serving, wait_for
from tests.support.heavy import CHAT, COMPLETIONS, PAST_A_LIMIT, agent_request, chat

SMALL = {"prompt": "a", "max_tokens": 1}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_a_request_past_a_limit_is_told_which(url, name):
    route, body, limit = PAST_A_LIMIT[name]
    status, reply = fetch_json(url + route, body())
    assert status == (413 if name == "body" else 400)
    assert limit in reply["error"]["message"]
    assert fetch(url + COMPLETIONS, SMALL)[0] == 200


@pytest.mark.parametrize(
    ("route", "field", "items"),
    [
        (COMPLETIONS, "prompt", [5] * 300_000 + [None]),
        (COMPLETIONS, "prompt", [1234.0] * 1_000_000),
        (COMPLETIONS, "prompt", [[None] * 1000] * 1000),
        (CHAT, "messages", [1] * 16_000),
        (CHAT, "stop", [1] * 60_000),
        (CHAT, "structured_outputs", {"choice": [1] * 1_000_000}),
        ("/detokenize", "tokens", [None] * 1_000_000),
    ],
    ids=lambda value: value if isinstance(value, str) else len(value),
)
def test_a_long_list_of_the_wrong_type_gets_one_short_error(url, route, field, items):
    status, data = fetch(url + route, chat() | {field: items})
    assert (status, json.loads(data)["error"]["param"], len(data) < 300) == (400, field, True)


def test_a_head_past_its_limit_gets_a_431(url):
    assert fetch(f"{url}/health", headers={"Cookie": "a" * 60_000})[0] == 200
    status, data = fetch(f"{url}/health", headers={"Cookie": "a" * 66_000})
    assert (status, b"65,536 bytes" in data) == (431, True)


def test_a_real_agents_request_is_far_within_the_limits(tiny, tmp_path):
    flags = "--hf-overrides.max_position_embeddings", 131_072, "--tool-call-parser", "hermes"
    body = agent_request(tools=100, turns=160)
    with serving(tmp_path / "log", tiny, *flags) as (url, _):
        assert 120_000 < fetch_json(f"{url}/tokenize", body)[1]["count"] < 131_000
        # A stream's status comes once the request is accepted, and so before the long prefill.
        connection = http.client.HTTPConnection(urllib.parse.urlsplit(url).netloc)
        connection.request(
            "POST", CHAT, json.dumps(body | {"tool_choice": "required", "stream": True})
        )
        assert connection.getresponse().status == 200
    assert 10 * len(json.dumps(body)) < request_limits.MAX_BODY_TEXT_BYTES


STUCK_ON_LONG_TEXTS = """
import sys, threading
from ritorno.text.tokenizer.tokenizer import Tokenizer
surely_exceeds = Tokenizer.surely_exceeds
def stuck(self, text, tokens):
    if len(text) > 1000:
        sys.stderr.write("stuck\\n")
        threading.Event().wait()
    return surely_exceeds(self, text, tokens)
Tokenizer.surely_exceeds = stuck
"""


def test_large_requests_are_prepared_a_few_at_a_time_and_hold_up_nothing(tiny, tmp_path):
    log = tmp_path / "log"
    with serving(log, tiny, program=after(STUCK_ON_LONG_TEXTS)) as (url, process):
        large = [begin(url, {"prompt": ["a" * 600_000] * 2}) for _ in range(12)]
        wait_for(lambda: log.read_text().count("stuck") >= 3)
        assert fetch(url + COMPLETIONS, SMALL)[0] == 200
        assert log.read_text().count("stuck") == 3
        process.terminate()
        assert [connection.getresponse().status for connection in large] == [503] * 12
        assert process.wait(25) == 0


def idle_connections(stack, url, count):
    parts = urllib.parse.urlsplit(url)
    address = parts.hostname, parts.port
    return [stack.enter_context(socket.create_connection(address, 60)) for _ in range(count)]


@pytest.mark.parametrize("hard_limit", [256, 1024])
def test_idle_connections_cannot_use_up_the_open_files(tiny, tmp_path, hard_limit):
    program = after(f"import resource as r; r.setrlimit(r.RLIMIT_NOFILE, (256, {hard_limit}))")
    with serving(tmp_path / "log", tiny, program=program) as (url, _), ExitStack() as stack:
        idle_connections(stack, url, 300)
        assert fetch(f"{url}/health")[0] == 200
        assert fetch(url + COMPLETIONS, SMALL | {"structured_outputs": {"regex": "a"}})[0] == 200
    assert ("closed the idlest" in (tmp_path / "log").read_text()) == (hard_limit == 256)


def test_a_connection_that_sends_no_whole_request_is_closed_in_time(tiny, tmp_path):
    program = after(
        "from ritorno.core import request_limits as limits\n"
        "limits.MAX_IDLE_SECONDS = limits.MAX_BODY_SECONDS = 1"
    )
    with serving(tmp_path / "log", tiny, program=program) as (url, _), ExitStack() as stack:
        silent, half_a_head, half_a_body = idle_connections(stack, url, 3)
        half_a_head.sendall(b"GET /health HTTP/1.1\r\nHo")
        half_a_body.sendall(b"POST /tokenize HTTP/1.1\r\nContent-Length: 9\r\n\r\n{")
        assert silent.recv(100) == half_a_head.recv(100) == b""
        assert half_a_body.recv(100).startswith(b"HTTP/1.1 408")
    assert "sent no request in 1 seconds" in (tmp_path / "log").read_text()


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/limits.md").read_text()
    units = {"": 1, " KiB": 1 << 10, " MiB": 1 << 20, " GiB": 1 << 30}
    stated = {
        int(digits.replace(",", "")) * units[unit]
        for digits, unit in re.findall(r"(\d[\d,]*)( [KMG]iB|)", manual)
    }
    limits = {name: value for name, value in vars(request_limits).items() if name.isupper()}
    assert {name: value for name, value in limits.items() if value not in stated} == {}
