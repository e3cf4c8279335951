"""Seeded requests, well and badly formed, that schemathesis makes from the bodies' schemas."""

import json

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from schemathesis import GenerationMode

from ritorno.server.routes import MODEL_ROUTES
from tests.support.client import fetch
from tests.support.command import serving
from tests.support.encoders import save_tiny_embedder, save_tiny_encoder

BODIES = {path: route.body for path, route in MODEL_ROUTES.items()}
VALID = {
    "prompt": "a",
    "input": "a",
    "max_output_tokens": 2,
    "messages": [{"role": "user", "content": "a"}],
    "max_tokens": 2,
}
VALID_PAIRS = {"query": "a", "queries": "a", "documents": ["a", "b"]}
QUICK = {"suppress_health_check": [*HealthCheck]}


@pytest.fixture(scope="module")
def url(tiny, tmp_path_factory):
    """A server with a model for each route."""
    folder = tmp_path_factory.mktemp("generated")
    models = [
        {"model": str(tiny), "max-model-len": 300},
        {"model": str(save_tiny_embedder(folder, "bert"))},
        {"model": str(save_tiny_encoder(folder / "reranker", "bert", "ForSequenceClassification"))},
    ]
    (folder / "config.yaml").write_text(json.dumps({"models": models}))
    with serving(folder / "log", "--config", folder / "config.yaml") as (url, _):
        yield url
    assert "Traceback" not in (folder / "log").read_text()


def operation(route):
    body = BODIES[route].model_json_schema(ref_template="#/components/schemas/{model}")
    post = {"requestBody": {"required": True, "content": {"application/json": {"schema": body}}}}
    document = {
        "openapi": "3.1.0",
        "info": {"title": "Ritorno", "version": "1"},
        "components": {"schemas": body.pop("$defs", {})},
        "paths": {route: {"post": post | {"responses": {"200": {"description": "Done"}}}}},
    }
    return schemathesis.openapi.from_dict(document)[route]["POST"]


@pytest.mark.parametrize("mode", [*GenerationMode], ids=lambda mode: mode.value)
@pytest.mark.parametrize("route", [*BODIES])
def test_no_body_gets_a_500(url, route, mode):
    @settings(max_examples=25, **QUICK)
    @given(operation(route).as_strategy(generation_mode=mode))
    def ask(case):
        assert case.call(base_url=url, timeout=60).status_code in (200, 400, 404)

    ask()


KEYS = "role content type text name function parameters arguments tool_calls json regex schema"
WORDS = st.sampled_from([*KEYS.split(), "user", "assistant", "tool", "required", "json_schema"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)


@pytest.mark.parametrize("route", [*BODIES][:2])
def test_no_odd_value_in_a_valid_request_gets_a_500(url, route):
    """Wholly random bodies are nearly all refused at their first field."""

    @settings(max_examples=600, **QUICK)
    @given(st.dictionaries(st.sampled_from([*BODIES[route].model_fields]), VALUES, max_size=2))
    def ask(changes):
        assert fetch(url + route, VALID | changes)[0] in (200, 400, 404)

    ask()


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/rerank", "/v1/score"])
def test_odd_values_reach_the_models_that_pool(url, route):
    fields = BODIES[route].model_fields
    valid = {key: value for key, value in (VALID | VALID_PAIRS).items() if key in fields}
    statuses = set()

    @settings(max_examples=200, **QUICK)
    @given(st.dictionaries(st.sampled_from([*fields]), VALUES, max_size=2))
    def ask(odd):
        statuses.add(fetch(url + route, valid | odd)[0])

    ask()
    assert {200, 400} <= statuses <= {200, 400, 404}
