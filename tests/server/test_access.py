"""Who may call the server: keys, and the origins of web pages."""

import urllib.request

import pytest

from tests.support.client import fetch
from tests.support.command import ritorno, serving

BODY = {"prompt": "a", "max_tokens": 1}


def test_api_keys_guard_everything_but_health_and_never_reach_the_log(capsys, tiny, tmp_path):
    with serving(tmp_path / "log", tiny, "--api-key", "secret", "hidden") as (url, _):
        assert fetch(f"{url}/health")[0] == 200
        for header in ("", "Bearer wrong", "Basic secret", "Bearer é"):
            assert fetch(f"{url}/v1/models", headers={"Authorization": header})[0] == 401
        assert fetch(f"{url}/graphs/recapture", {})[0] == 401
        for key in ("secret", "hidden"):
            assert fetch(f"{url}/v1/models", headers={"Authorization": f"Bearer {key}"})[0] == 200
        assert "401" in ritorno(capsys, "graphs", "report", url).err
        assert ritorno(capsys, "graphs", "report", url, "--api-key", "secret").code == 0
    log = (tmp_path / "log").read_text()
    assert "secret" not in log and "hidden" not in log


@pytest.mark.parametrize(
    "keys", [["--api-key", "secret", "hidden"], ["--api_key=secret", "hidden"]]
)
def test_a_second_key_is_not_taken_for_the_model(capsys, monkeypatch, tiny, keys):
    served = []
    monkeypatch.setattr("ritorno.server.startup.run_server", lambda *given: served.append(given))
    for arguments in (keys, [*keys, tiny], [tiny, *keys], [*keys, "--model", tiny]):
        assert ritorno(capsys, "serve", *arguments).code == 0
        [(config, _)], options = served.pop()
        assert options.access.api_keys == ["secret", "hidden"]
        assert (config.model == str(tiny)) == (tiny in arguments)


def test_a_page_from_another_origin_cannot_post(url):
    foreign = {"Origin": "https://elsewhere.example", "Content-Type": "text/plain"}
    for route in ("/v1/completions", "/reset_prefix_cache", "/graphs/recapture", "/tokenize"):
        status, data = fetch(url + route, BODY, foreign)
        assert (status, b"--allowed-origins" in data) == (403, True)
    assert fetch(f"{url}/v1/completions", BODY, {"Origin": "null"})[0] == 403
    assert fetch(f"{url}/v1/completions", BODY, {"Origin": url})[0] == 200


def test_an_allowed_origin_may_post_and_read_the_reply(tiny, tmp_path):
    origin = "https://app.example"
    with serving(tmp_path / "log", tiny, "--allowed-origins", f'["{origin}"]') as (url, _):
        route = f"{url}/v1/completions"
        asks = {"Origin": origin, "Access-Control-Request-Method": "POST"}
        with urllib.request.urlopen(
            urllib.request.Request(route, None, asks, method="OPTIONS")
        ) as reply:
            assert reply.headers["Access-Control-Allow-Origin"] == origin
        assert fetch(route, BODY, {"Origin": origin})[0] == 200
        assert fetch(route, BODY, {"Origin": f"{origin}.evil"})[0] == 403
