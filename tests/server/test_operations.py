"""The log, TLS, the probes and the other flags that operators set."""

import json
import re
import ssl
import subprocess
import urllib.request

import pytest

from ritorno.server.routes import MODEL_ROUTES, SERVER_ROUTES
from tests.support.client import fetch, fetch_json
from tests.support.command import after, ritorno, serving, wait_for

KEY = {"Authorization": "Bearer s3cret-key"}
BODY = {"prompt": [5, 6], "max_tokens": 2, "ignore_eos": True}
FLAGS = """--api-key s3cret-key --hf-token hf_s3cret --public-metrics --root-path /llm/
--enable-log-requests --max-log-len 300 --disable-access-log-for-endpoints /version,/load
--enable-request-id-headers --enable-force-include-usage --return-tokens-as-token-ids
--allowed-origins https://a.example --allowed-methods GET --allow-credentials --log-level debug"""
QUICK_LOG = after(
    "import ritorno.server.observability.throughput_log as log; log.INTERVAL_SECONDS = 0.2"
)


@pytest.fixture(scope="module")
def log(tmp_path_factory):
    return tmp_path_factory.mktemp("operations") / "log"


@pytest.fixture(scope="module")
def guarded(tiny, log):
    with serving(log, tiny, *FLAGS.split(), program=QUICK_LOG) as (url, _):
        yield url
    assert not re.search("s3cret|Traceback", log.read_text())


def logged(log, pattern):
    return wait_for(lambda: re.search(pattern, log.read_text(), re.MULTILINE), 10)


def headers_of(url, method="GET", **headers):
    with urllib.request.urlopen(urllib.request.Request(url, None, headers, method=method)) as reply:
        return reply.headers


def test_each_request_gets_a_line_and_a_refusal_its_reason(guarded, log):
    fetch(f"{guarded}/version", headers=KEY)
    fetch(f"{guarded}/v1/completions?key=s3cret", BODY, KEY)
    logged(log, r'127.0.0.1 POST /v1/completions 200 \d+ ms; body: {"prompt": \[5, 6\]')
    logged(log, r"[1-9][\d.]* generated tokens/s, 0 running, 0 waiting, KV cache 0.0% in use")
    fetch(f"{guarded}/v1/completions", BODY | {"top_p": 2}, KEY)
    logged(log, r"POST /v1/completions 400 \d+ ms: top_p must be")
    fetch(f"{guarded}/v1/models", headers={"x-api-key": "s3cret-but-wrong"})
    logged(log, r"GET /v1/models 401 \d+ ms: the API key is missing")
    assert "/version" not in log.read_text()


def test_a_client_cannot_forge_a_line_or_put_a_secret_in_one(guarded, log):
    fetch(f"{guarded}/a%0Aforged%1B[0m", headers=KEY)
    logged(log, re.escape(r"GET /a\nforged\x1b[0m 404"))
    texts = {"model": "s3cret-key", "prompt": "https://me:s3cret@a.example/b?sig=s3cret&c=s3cret"}
    fetch(f"{guarded}/v1/completions", texts, KEY)
    logged(log, re.escape("https://***@a.example/b?***&***"))
    assert not re.search("^forged|s3cret|\x1b", log.read_text(), re.MULTILINE)


def test_probes_and_public_metrics_need_no_key_with_or_without_the_root_path(guarded):
    for root in (guarded, f"{guarded}/llm"):
        assert [fetch(root + path)[0] for path in ("/health", "/ping", "/metrics")] == [200] * 3
        assert fetch(f"{root}/ping", {})[0] == 200
        assert len(headers_of(f"{root}/health", "HEAD")["x-request-id"]) == 32
        assert [fetch(root + path)[0] for path in ("/load", "/openapi.json")] == [401] * 2
        assert fetch_json(f"{root}/load", headers=KEY) == (200, {"server_load": 0})


def test_openapi_describes_every_route_and_its_references_resolve(guarded):
    description = fetch_json(f"{guarded}/openapi.json", headers=KEY)[1]
    paths = {*MODEL_ROUTES, *(route.path.replace(":path", "") for route in SERVER_ROUTES)}
    assert (description["paths"].keys(), description["servers"]) == (paths, [{"url": "/llm"}])
    schemas = description["components"]["schemas"]
    assert {*re.findall(r"#/components/schemas/(\w+)", json.dumps(description))} == schemas.keys()
    assert schemas["ChatBody"]["required"] == ["messages"]


def test_flags_give_the_defaults_of_fields(guarded):
    data = fetch(f"{guarded}/v1/completions", BODY | {"stream": True, "logprobs": 0}, KEY)[1]
    first = json.loads(data.split(b"\n")[0].removeprefix(b"data: "))
    assert first["usage"]["completion_tokens"] == 1
    assert first["choices"][0]["logprobs"]["tokens"][0].startswith("token_id:")


def test_a_preflight_gets_the_methods_and_credentials_that_were_allowed(guarded):
    asked = {"Origin": "https://a.example", "Access-Control-Request-Method": "GET"}
    allowed = headers_of(f"{guarded}/v1/models", "OPTIONS", **asked)
    names = "origin", "methods", "credentials"
    assert [allowed[f"access-control-allow-{name}"] for name in names] == [*asked.values(), "true"]


def test_tls_with_a_clients_certificate(capsys, tiny, tmp_path):
    certificate, key = tmp_path / "certificate", tmp_path / "key"
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=test -addext"
    files = "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    outcome = ritorno(capsys, "serve", tiny, "--ssl-certfile", key)
    assert "cannot use --ssl-certfile and --ssl-keyfile" in outcome.err

    flags = "--ssl-certfile", certificate, "--ssl-keyfile", key, "--ssl-ca-certs", certificate
    quiet = "--disable-uvicorn-access-log", "--disable-fastapi-docs"
    with serving(tmp_path / "log", tiny, *flags, "--ssl-cert-reqs", 2, *quiet) as (url, _):
        context = ssl.create_default_context(cafile=certificate)
        request = urllib.request.Request(f"{url}/v1/completions", json.dumps(BODY).encode())
        with pytest.raises(OSError):
            urllib.request.urlopen(request, context=context)
        context.load_cert_chain(certificate, key)
        with urllib.request.urlopen(request, context=context) as reply:
            assert json.load(reply)["usage"]["total_tokens"] == 4
        with pytest.raises(OSError, match="404"):
            urllib.request.urlopen(f"{url}/openapi.json", context=context)
    assert url.startswith("https://")
    assert "POST" not in (tmp_path / "log").read_text()
