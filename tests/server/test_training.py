"""Pausing, sleep and new weights over HTTP."""

import json

from tests.support.checkpoints import save_tiny_checkpoint
from tests.support.client import begin, fetch, fetch_json, steps
from tests.support.command import patched, serving, wait_for

BODY = {"prompt": [5] * 70, "seed": 1, "logprobs": 5, "ignore_eos": True}


def answer(url):
    status, reply = fetch_json(f"{url}/v1/completions", BODY)
    return (reply["choices"], reply["system_fingerprint"]) if status == 200 else status


def test_a_trainers_loop(tiny, tmp_path, monkeypatch):
    new = save_tiny_checkpoint(tmp_path / "new", "llama", 1)
    with serving(tmp_path / "log", new) as (url, _):
        fresh = answer(url)
        for path in ("sleep", "pause", "collective_rpc", "load_weights"):
            status, reply = fetch(f"{url}/{path}", {})
            assert (status, b"VLLM_SERVER_DEV_MODE" in reply) == (404, True)
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    with serving(tmp_path / "log", tiny, program=patched("time.sleep(0.005)")) as (url, _):

        def post(path, body=b""):
            return fetch(url + path, body)[0]

        def reload(**kwargs):
            return post("/collective_rpc", {"method": "reload_weights", "kwargs": kwargs})

        old = answer(url)
        before, running = steps(url), begin(url, BODY | {"max_tokens": 900})
        wait_for(lambda: steps(url) > before + 2)
        assert (post("/pause"), answer(url)) == (200, 503)
        (choice,) = json.loads(running.getresponse().read())["choices"]
        assert (choice["finish_reason"], bool(choice["logprobs"]["tokens"])) == ("abort", True)
        assert fetch_json(f"{url}/is_paused")[1] == {"is_paused": True}
        assert (reload(weights_path=str(new)), post("/resume"), answer(url)) == (200, 200, fresh)

        assert (post("/sleep?level=2"), answer(url), fetch(f"{url}/health")[0]) == (200, 503, 200)
        assert post("/graphs/recapture", {"cudagraph_capture_sizes": [2]}) == 503
        assert (post("/wake_up?tags=weights"), reload()) == (200, 200)
        assert fetch_json(f"{url}/is_sleeping")[1] == {"is_sleeping": True}
        assert (post("/wake_up?tags=kv_cache"), answer(url)) == (200, old)

        tensors = (new / "model.safetensors").read_bytes()
        assert [post("/load_weights", one) for one in (b"", tensors[:-1])] == [400, 400]
        assert [reload(weights_path="/none"), reload(path="a"), reload(weights_path=5)] == [400] * 3
        assert [post(one) for one in ("/sleep?level=3", "/pause?mode=a", "/wake_up?tags=a")] == [
            400
        ] * 3
        assert answer(url) == old
        assert (post("/load_weights", tensors), answer(url)) == (200, fresh)
    assert "Traceback" not in (tmp_path / "log").read_text()
